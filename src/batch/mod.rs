//! `m3-run batch`: requests in JSON lines, made in groups by a model that stays loaded.
//!
//! It keeps no state of its own. Each recipe notes the hash of the line that it answers, so the files themselves say
//! what is done, however the last run ended.

mod answers;
mod input;
mod names;
mod songs;
mod speech;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use m3_model::files::{create_folder, folder_of, sha256};
use serde_json::{Value, json};

use self::answers::{Answers, Reply};
pub use self::input::{Line, read};
use self::names::{Names, Pair, hash_of, resolved};
use crate::audio::Tags;
use crate::order::Common;
use crate::order::fields::{self, Object};
use crate::speech::Voices;
use crate::{Kind, Options, Recipe};

/// How long a wait for input goes on before it looks for an interrupt.
const PATIENCE: Duration = Duration::from_millis(100);
/// The fields that may name a file which an earlier line makes.
const SOURCES: [&str; 4] = ["replay", "continue", "replace", "voice_ref"];

pub struct Settings {
    pub package: PathBuf,
    pub voices: Voices,
    /// Their variant and precision are for lines that name none.
    pub options: Options,
    pub folder: PathBuf,
    /// The most takes in a group.
    pub most_takes: usize,
    /// Fails once the user has asked to stop.
    pub ensure_wanted: fn() -> Result<()>,
}

/// All that a batch must know of a family of models.
trait Maker: Sized {
    type Order;
    /// The start of a default name.
    const NOUN: &str;

    fn load(settings: &Settings, options: &Options, answers: &Answers) -> Result<Self>;

    /// The variant, the back end, the device and the sample rate.
    fn about(&self) -> (&str, &str, String, u32);

    /// Fails if the GPU is lost.
    fn check(&self) -> Result<()>;

    fn read(fields: Object, settings: &Settings) -> Result<Self::Order>;

    fn outline(order: &Self::Order) -> Outline<'_>;

    fn recipe_path(audio: &Path) -> PathBuf;

    /// Checks a job against the model, and takes up whatever an earlier run has left of it.
    fn resume(&self, job: &mut Job<Self::Order>, options: &Options) -> Result<()>;

    /// Whether a job can join some others at no cost in memory that would slow them.
    fn fits(&self, group: &[Job<Self::Order>], job: &Job<Self::Order>) -> bool;

    /// Brings each job to its end. Returns whether the model can still be used.
    fn make(&mut self, group: Vec<Job<Self::Order>>, settings: &Settings) -> bool;
}

struct Outline<'a> {
    takes: usize,
    /// Its weights and its format come before the batch's.
    recipe: Option<&'a Recipe>,
    /// What the order has read from other files, so that a change to them is a change to the line.
    inputs: Value,
}

/// A line that has been read and checked.
struct Job<'a, Order> {
    reply: Reply<'a>,
    order: Order,
    common: Common,
    tags: Option<Tags>,
    /// What its recipes are known by.
    hash: String,
    takes: Vec<Take>,
    files: Vec<Pair>,
}

struct Take {
    audio: PathBuf,
    /// Whether this same line began the files that are there.
    is_own: bool,
    /// Its entry in the answer, once it is whole.
    whole: Option<Value>,
}

impl<Order> Job<'_, Order> {
    fn start(&mut self) -> Result<()> {
        self.reply.say(json!({"event": "start"}));
        create_folder(folder_of(&self.takes[0].audio))
    }

    /// Returns whether the model can still be used.
    fn end(&mut self, times: Result<Value>) -> bool {
        let is_stale = times.as_ref().is_err_and(|it| crate::Message::kind_of(it) == Some(Kind::Overwritten));
        match times {
            Ok(times) => self.reply.done(self.whole_takes(), Some(times)),
            Err(error) => self.reply.fail(&error, Kind::Other),
        }
        !is_stale
    }

    fn whole_takes(&self) -> Vec<Value> {
        self.takes.iter().filter_map(|take| take.whole.clone()).collect()
    }
}

/// A line, and the end of its default name.
struct Waiting(Line, String);

struct Batch<'a, M> {
    settings: &'a Settings,
    answers: &'a Answers,
    lines: Receiver<Line>,
    /// One that could not join the last group, and leads the next.
    held: Option<Waiting>,
    names: Names,
    /// For lines that name none, and all that the package has.
    variant: String,
    variants: Vec<String>,
    loaded: Option<(M, Options)>,
}

/// Answers each line until the input ends. It fails if any line did.
pub fn run(settings: &Settings, lines: Receiver<Line>) -> Result<()> {
    let answers = Answers::default();
    let outcome = match m3_model::package::family(&settings.package) {
        m3_model::Family::Music3 => Batch::<crate::Model>::open(settings, &answers, lines)?.run(),
        m3_model::Family::Higgs => Batch::<crate::speech::Speaker>::open(settings, &answers, lines)?.run(),
    };
    let (made, skipped, failed) = (answers.made.get(), answers.skipped.get(), answers.failed.get());
    answers.say(&json!({"event": "end", "made": made, "skipped": skipped, "failed": failed}));
    outcome.context("the batch has stopped, and the same command goes on with it")?;
    ensure!(failed == 0, "{failed} of {} requests failed", made + skipped + failed);
    Ok(())
}

impl<'a, M: Maker> Batch<'a, M> {
    fn open(settings: &'a Settings, answers: &'a Answers, lines: Receiver<Line>) -> Result<Self> {
        let model = M::load(settings, &settings.options, answers)?;
        let (variant, backend, device, sample_rate) = model.about();
        answers.say(&json!({
            "event": "ready", "variant": variant, "backend": backend, "device": device, "sample_rate": sample_rate,
        }));
        let variant = variant.to_owned();
        let options = Options { variant: Some(variant.clone()), ..settings.options.clone() };
        let variants = crate::variants(&settings.package)?;
        let loaded = Some((model, options));
        Ok(Self { settings, answers, lines, held: None, names: Names::default(), variant, variants, loaded })
    }

    fn run(mut self) -> Result<()> {
        loop {
            let group = self.gather()?;
            let Some((model, _)) = self.loaded.as_mut().filter(|_| !group.is_empty()) else { return Ok(()) };
            let is_usable = model.make(group, self.settings);
            model.check().context("the GPU is lost to this process")?;
            self.loaded.take_if(|_| !is_usable);
        }
    }

    /// The next line. Only if it `waits` does none mean the end of the input.
    fn next(&mut self, waits: bool) -> Result<Option<Waiting>> {
        loop {
            (self.settings.ensure_wanted)()?;
            if self.held.is_some() {
                return Ok(self.held.take());
            }
            match self.lines.recv_timeout(if waits { PATIENCE } else { Duration::ZERO }) {
                Ok(line) => {
                    let name = line.fields.as_ref().map(|fields| self.names.tell_apart(fields)).unwrap_or_default();
                    return Ok(Some(Waiting(line, name)));
                }
                Err(RecvTimeoutError::Timeout) if waits => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// Waits for a line that has work in it, and adds those after it that are there already and can go with it. Lines
    /// that are bad or done are answered on the way.
    fn gather(&mut self) -> Result<Vec<Job<'a, M::Order>>> {
        let mut group = Vec::new();
        while let Some(Waiting(line, name)) = self.next(group.is_empty())? {
            let id = line.fields.as_ref().ok().and_then(|fields| fields.get("id").cloned()).unwrap_or_default();
            let reply = || Reply::new(self.answers, line.number, id.clone());
            let (mut refusal, reply) = (reply(), reply());
            let admitted = match &line.fields {
                Ok(fields) => self.admit(fields.clone(), &name, reply, &group),
                Err(error) => Err(crate::Message::copy_of(error)),
            };
            match admitted {
                Err(error) => refusal.fail(&error, Kind::Invalid),
                Ok(Some(mut job)) if job.takes.iter().all(|take| take.whole.is_some()) => {
                    job.reply.done(job.whole_takes(), None)
                }
                Ok(Some(job)) => group.push(job),
                Ok(None) => {
                    self.held = Some(Waiting(line, name));
                    break;
                }
            }
        }
        Ok(group)
    }

    /// None if the line must wait until `group` is made.
    fn admit(
        &mut self,
        mut fields: Object,
        name: &str,
        reply: Reply<'a>,
        group: &[Job<M::Order>],
    ) -> Result<Option<Job<'a, M::Order>>> {
        let is_in_work = |path: &Path| {
            let path = resolved(path);
            group.iter().flat_map(|job| job.files.as_flattened()).any(|file| resolved(file) == path)
        };
        let sources = SOURCES.iter().filter_map(|&name| fields.get(name)?.as_str());
        let sources = Vec::from_iter(sources.filter(|text| !text.starts_with("data:")).map(PathBuf::from));
        if sources.iter().any(|path| is_in_work(path)) {
            return Ok(None);
        }

        fields.remove("id");
        let out = fields::take_text(&mut fields, "out")?;
        let asked = hash_of(&fields);
        let mut common = Common::take(&mut fields)?;
        let order = M::read(fields, self.settings)?;
        let Outline { takes, recipe, inputs } = M::outline(&order);
        let default = || format!("{}-{name}.{}", M::NOUN, common.format().container.extension());
        let out = self.settings.folder.join(out.unwrap_or_else(default));
        common.name_file(&out)?;
        recipe.map_or(common.format(), |recipe| recipe.complete(common.format())).validate()?;
        let tags = common.local_tags()?;
        let cover = tags.as_ref().and_then(|tags| tags.cover.as_ref()).map(|cover| sha256(cover.bytes()));
        let hash = sha256(json!([asked, common.format, inputs, cover]).to_string());

        let audio = names::of_takes(&out, takes);
        let files = Vec::from_iter(audio.iter().map(|audio| [audio.clone(), M::recipe_path(audio)]));
        let is_source = |file: &PathBuf| sources.iter().any(|source| resolved(source) == resolved(file));
        let in_place = "the line would replace the file that it starts from, and so could not run twice; change out";
        ensure!(!files.as_flattened().iter().any(is_source), fields::Fault::new("out", in_place));
        let options = self.options_for(&common, recipe)?;
        let is_loaded =
            |(_, held): &(M, Options)| (&held.variant, held.precision) == (&options.variant, options.precision);
        let is_full = group.iter().map(|job| job.takes.len()).sum::<usize>() + takes > self.settings.most_takes;
        let clashes = files.as_flattened().iter().any(|file| is_in_work(file));
        if !group.is_empty() && (is_full || clashes || !self.loaded.as_ref().is_some_and(is_loaded)) {
            return Ok(None);
        }
        self.names.ensure_free(&files, &hash)?;

        // One model at a time: the last goes before the next comes.
        let held = self.loaded.take().filter(is_loaded).map(|(model, _)| model);
        let model = held.map_or_else(|| M::load(self.settings, &options, self.answers), Ok)?;
        let (model, options) = self.loaded.insert((model, options));
        let takes = Vec::from_iter(audio.into_iter().map(|audio| Take { audio, is_own: false, whole: None }));
        let mut job = Job { reply, order, common, tags, hash, takes, files };
        model.resume(&mut job, options)?;
        let has_work = job.takes.iter().any(|take| take.whole.is_none());
        if has_work && !group.is_empty() && !model.fits(group, &job) {
            return Ok(None);
        }
        self.names.claim(&job.files, &job.hash, job.reply.line);
        Ok(Some(job))
    }

    /// As on the server, a line's own weights come first, and then its recipe's.
    fn options_for(&self, common: &Common, recipe: Option<&Recipe>) -> Result<Options> {
        let (variant, precision) = common.weights(recipe, &self.variants)?;
        Ok(Options {
            variant: Some(variant.unwrap_or_else(|| self.variant.clone())),
            precision: precision.unwrap_or(self.settings.options.precision),
            ..self.settings.options.clone()
        })
    }
}
