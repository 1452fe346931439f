//! A line that has been read and checked, and its files while it is made.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3_api::audio::Signal;
use m3_api::order::json::{self, Fault, Object, in_job};
use m3_api::order::{WeightOptions, Work};
use m3_api::session::{Event, Listener, Package, Part, Summary, answers};
use m3_api::{Destination, Job, Kind, Order, Recipe, Session, SongCopy, TakeFiles};
use m3_files::{create_folder, folder_of, resolved};
use serde_json::{Value, json};

use super::Settings;
use super::answers::Reply;
use super::identity::{Identity, of_performance};
use super::names::audio_of;
use crate::interrupt::stop_if_interrupted;

pub struct Task<'a> {
    pub reply: Reply<'a>,
    pub job: Job,
    /// Those that the line names.
    pub weights: WeightOptions,
    pub identity: Identity,
    /// See [`of_performance`].
    pub performance: String,
    pub takes: Vec<Take>,
    pub settings: &'a Settings,
}

#[derive(Default)]
pub struct Take {
    /// The audio, the recipe, and any lyrics or subtitles. No other line may have them.
    pub files: Vec<PathBuf>,
    pub plan: Plan,
    /// That of the earlier take which it goes on from.
    pub seed: Option<u64>,
    /// While it is made.
    open: Option<TakeFiles>,
    /// Its entry in the answer.
    whole: Option<Value>,
}

/// What a take needs.
#[derive(Default)]
pub enum Plan {
    /// It is there already.
    Skip,
    /// An earlier song's audio will do.
    Copy(Box<SongCopy>),
    /// An earlier song's codes will.
    Render(Box<Recipe>),
    /// Earlier speech's codes will, which the job has.
    Decode,
    #[default]
    Make,
}

/// The files that a line reads, and that an earlier line may make.
pub fn sources(fields: &Object) -> impl Iterator<Item = &Path> {
    let given = ["replay", "continue", "replace", "voice_ref"].into_iter().filter_map(|it| fields.get(it)?.as_str());
    given.filter(|text| !text.starts_with("data:")).map(Path::new)
}

impl<'a> Task<'a> {
    /// `name` ends the default name of its file.
    pub fn read(
        line: &Object,
        name: &str,
        reply: Reply<'a>,
        package: &Package,
        settings: &'a Settings,
    ) -> Result<Self> {
        let mut fields = line.clone();
        fields.remove("id");
        let out = json::take_text(&mut fields, "out")?;
        let mut order = Order::read(package.family, fields, &settings.voices)?;
        let audio = audio_of(line, name, package.family, &settings.folder);
        let named = out.map_or(audio[0].clone(), |out| settings.folder.join(out));
        order.file.name_file(&named)?;
        let cover = order.file.given_tags()?.and_then(|tags| tags.cover).map(|cover| cover.sha256());
        let weights = order.weights.clone();
        let mut job = package.resolve(order)?;
        let identity = Identity::of(line, &job, cover, package.is_demo())?;
        job.order_sha256 = Some(identity.hash.clone());

        let take = |audio: &PathBuf| Take { files: TakeFiles::names(&job, audio), ..Take::default() };
        let takes = audio.iter().map(take).collect();
        let task = Self { reply, job, weights, identity, performance: of_performance(line), takes, settings };
        let is_source = |file| sources(line).any(|source| resolved(source) == resolved(file));
        let in_place = "the line would replace the file that it starts from, and so could not run twice; change out";
        ensure!(!task.files().any(is_source), Fault::new("out", in_place));
        Ok(task)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.takes.iter().flat_map(|take| &take.files).map(PathBuf::as_path)
    }

    pub fn set_whole(&mut self, take: usize, seed: u64, stop_reason: &str) {
        let take = &mut self.takes[take];
        let name = |index: usize| take.files.get(index).map(|file| file.display().to_string());
        take.whole = Some(match self.job.work {
            Work::Song(_) => {
                json!({"audio": name(0), "recipe": name(1), "lrc": name(2), "seed": seed, "stop_reason": stop_reason})
            }
            Work::Speech(_) => json!({"audio": name(0), "recipe": name(1), "subtitles": name(2), "seed": seed}),
        });
    }

    /// Whether some take can only come of running the line's job.
    pub fn needs_its_job(&self) -> bool {
        self.takes.iter().any(|take| matches!(take.plan, Plan::Make | Plan::Decode))
    }

    /// As a dry run says it.
    pub fn action(&self) -> &'static str {
        match () {
            _ if self.takes.iter().all(|take| matches!(take.plan, Plan::Skip)) => "skip",
            _ if self.takes.iter().any(|take| matches!(take.plan, Plan::Make)) => "make",
            _ => "rewrite",
        }
    }

    /// Those that would be written.
    pub fn changed_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.takes.iter().filter(|take| !matches!(take.plan, Plan::Skip)).flat_map(|take| &take.files)
    }

    fn destination(&self, take: usize) -> Result<Destination> {
        let audio = &self.takes[take].files[0];
        create_folder(folder_of(audio))?;
        Destination::new(self.job.work.family(), audio, self.settings.overwrite)
    }

    /// Writes the takes whose songs are there already, in other files.
    pub fn rewrite(&mut self, session: &mut Session, signal: Signal) -> Result<()> {
        for number in 0..self.takes.len() {
            match (&self.takes[number].plan, &self.job.work) {
                (Plan::Copy(copy), _) => {
                    copy.write(&self.job, self.destination(number)?)?
                        .iter()
                        .for_each(|notice| self.reply.notice(notice));
                }
                (Plan::Render(recipe), Work::Song(asked)) => {
                    let mut request = recipe.replay();
                    request.lrc = asked.lrc;
                    request.adapters = asked.adapters.clone();
                    let mut job = self.job.clone();
                    job.work = Work::Song(request);
                    // It is to sound as it did, whatever the default variant has become.
                    job.options.precision = recipe.precision;
                    if self.settings.asked.variant.is_none() && session.package().variants()?.contains(&recipe.variant)
                    {
                        job.options.variant = Some(recipe.variant.clone());
                    }
                    self.takes[number].open = Some(TakeFiles::create(self.destination(number)?, &job, signal)?);
                    session.run(&job, |event| match event {
                        Event::Take(_, part) => self.event(Event::Take(number, part)),
                        event => self.event(event),
                    })?;
                    self.takes[number].open = None;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Opens the files of each take that its job is to give. If that fails, the task is over.
    pub fn start(mut self, signal: Signal) -> Option<(Job, Self)> {
        self.reply.say(json!({"event": "start"}));
        let opened = (0..self.takes.len()).try_for_each(|number| {
            if matches!(self.takes[number].plan, Plan::Make | Plan::Decode) {
                self.takes[number].open = Some(TakeFiles::create(self.destination(number)?, &self.job, signal)?);
            }
            Ok(())
        });
        opened.map_err(|error| self.reply.fail(&error, Kind::Output)).ok().map(|()| (self.job.clone(), self))
    }

    /// With the seconds of each stage, or with none if all was there already.
    pub fn end(&mut self, times: Option<Value>) {
        self.reply.done(self.takes.iter().filter_map(|take| take.whole.clone()).collect(), times);
    }
}

impl Listener for Task<'_> {
    fn event(&mut self, event: Event) -> Result<()> {
        if let Some(answer) = answers::event(event, in_job) {
            self.reply.say(answer);
            return stop_if_interrupted();
        }
        let Event::Take(number, part) = event else { return Ok(()) };
        let Some(files) = &mut self.takes[number].open else { return Ok(()) };
        let notices = files.write(part)?;
        if let Part::Finished(take) = part {
            notices.iter().chain(&take.warnings).for_each(|notice| self.reply.notice(notice));
            self.set_whole(number, take.seed, take.stop_reason);
        }
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Summary>) {
        // First, so that a full disk has its room back.
        for take in &mut self.takes {
            take.open = None;
        }
        match outcome {
            Ok(summary) => self.end(Some(summary.times)),
            Err(error) => self.reply.fail(&error, Kind::Other),
        }
    }
}
