//! `m3-run batch`: requests in JSON lines, made in groups by a model that stays loaded.
//!
//! It keeps no state of its own. Each recipe notes the hash of the line that it answers, so the files themselves say
//! what is done, however the last run ended.

mod answers;
mod input;
mod job;
mod names;
mod songs;
mod speech;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use m3_model::Family;
use serde_json::json;

use self::answers::{Answers, Reply};
pub use self::input::{Line, read};
use self::job::{Job, Maker};
use self::names::{Names, resolved};
use crate::internal::terminal::say;
use crate::order::fields::Object;
use crate::speech::Voices;
use crate::{Kind, Options};

/// How long a wait for input goes on before it looks for an interrupt.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Settings {
    pub package: PathBuf,
    pub voices: Voices,
    /// Their variant and precision are for lines that name none.
    pub options: Options,
    /// Whether the user named the variant. The default one changes with each conversion, which must not undo a night's work.
    pub insists_on_variant: bool,
    /// What the toy has made is not done for any other model.
    pub is_demo: bool,
    pub folder: PathBuf,
    /// The most takes in a group.
    pub most_takes: usize,
    /// Fails once the user has asked to stop.
    pub ensure_wanted: fn() -> Result<()>,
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
        Family::Music3 => Batch::<crate::Model>::open(settings, &answers, lines)?.run(),
        Family::Higgs => Batch::<crate::speech::Speaker>::open(settings, &answers, lines)?.run(),
    };
    let (made, skipped, failed) = (answers.made.get(), answers.skipped.get(), answers.failed.get());
    answers.say(&json!({"event": "end", "made": made, "skipped": skipped, "failed": failed}));
    outcome.context("the batch has stopped, and the same command goes on with it")?;
    if made + skipped + failed == 0 {
        say("note: there were no requests");
    }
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
            let failed = self.answers.failed.get();
            model.make(group);
            model.check().context("the GPU is lost to this process")?;
            // A file of the model may have been written over.
            self.loaded.take_if(|_| self.answers.failed.get() > failed);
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
    fn gather(&mut self) -> Result<Vec<Job<'a, M>>> {
        let (mut group, answers) = (Vec::new(), self.answers);
        while let Some(Waiting(line, name)) = self.next(group.is_empty())? {
            let id = line.fields.as_ref().ok().and_then(|fields| fields.get("id").cloned()).unwrap_or_default();
            let reply = || Reply::new(answers, line.number, id.clone());
            let fields = match &line.fields {
                Ok(fields) => fields,
                Err(error) => {
                    reply().fail(error, Kind::Invalid);
                    continue;
                }
            };
            match self.admit(fields, &name, reply(), &group) {
                Err(error) => reply().fail(&error, Kind::Invalid),
                Ok(Some(mut job)) if job.is_whole() => job.end(Ok(None)),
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
    fn admit(&mut self, fields: &Object, name: &str, reply: Reply<'a>, group: &[Job<M>]) -> Result<Option<Job<'a, M>>> {
        let is_in_work = |path: &Path| {
            let path = resolved(path);
            group.iter().flat_map(Job::files).any(|file| resolved(file) == path)
        };
        if job::sources(fields).any(is_in_work) {
            return Ok(None);
        }
        let mut job = Job::read(fields, name, reply, self.settings)?;
        let options = self.options_for(&job)?;
        let is_loaded =
            |(_, held): &(M, Options)| (&held.variant, held.precision) == (&options.variant, options.precision);
        let takes: usize = group.iter().chain([&job]).map(|job| job.takes.len()).sum();
        let can_join = takes <= self.settings.most_takes
            && self.loaded.as_ref().is_some_and(is_loaded)
            && !job.files().any(is_in_work);
        if !group.is_empty() && !can_join {
            return Ok(None);
        }
        self.names.ensure_free(&job.takes, &job.hash)?;

        // One model at a time: the last goes before the next comes.
        let held = self.loaded.take().filter(is_loaded).map(|(model, _)| model);
        let model = held.map_or_else(|| M::load(self.settings, &options, self.answers), Ok)?;
        let (model, _) = self.loaded.insert((model, options));
        model.resume(&mut job, self.settings)?;
        if !group.is_empty() && !job.is_whole() && !model.fits(group, &job) {
            return Ok(None);
        }
        self.names.claim(&job.takes, &job.hash, job.reply.line);
        Ok(Some(job))
    }

    /// As on the server, a line's own weights come first, and then its recipe's.
    fn options_for(&self, job: &Job<M>) -> Result<Options> {
        let (variant, precision) = job.common.weights(M::outline(&job.order).recipe, &self.variants)?;
        Ok(Options {
            variant: Some(variant.unwrap_or_else(|| self.variant.clone())),
            precision: precision.unwrap_or(self.settings.options.precision),
            ..self.settings.options.clone()
        })
    }
}
