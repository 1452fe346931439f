//! `m3-run batch`: requests in JSON lines, made in groups by a model that stays loaded.
//!
//! It keeps no state of its own. Each recipe notes the hash of the line that it answers, so the files themselves say
//! what is done, however the last run ended.

mod answers;
mod identity;
mod input;
mod names;
mod resume;
mod strays;
mod task;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use m3_api::order::LoadOptions;
use m3_api::order::json::Object;
use m3_api::session::Package;
use m3_api::speech::Voices;
use m3_api::{Destination, Kind, Session};
use m3_files::resolved;
use serde_json::json;

use self::answers::{Answers, Reply};
pub use self::input::read;
use self::input::{Input, Line};
use self::names::{Names, audio_of};
use self::strays::Strays;
use self::task::Task;
use crate::interrupt::stop_if_interrupted;
use crate::terminal::say;

/// How long a wait for input goes on before it looks for an interrupt.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Settings {
    pub voices: Voices,
    /// What the user named of the weights and the arithmetic.
    pub asked: LoadOptions,
    pub dry_run: bool,
    pub overwrite: bool,
    pub folder: PathBuf,
    /// The most takes in a group.
    pub most_takes: usize,
}

/// A line, and the end of its default name.
struct Waiting(Line, String);

struct Batch<'a> {
    settings: &'a Settings,
    answers: &'a Answers,
    pipe: Option<Receiver<Line>>,
    /// Those of a file, or one that could not join the last group and leads the next.
    held: VecDeque<Waiting>,
    names: Names,
    strays: Strays,
    /// In a dry run, the files that would have been written by now, and whether with another performance.
    unwritten: HashMap<PathBuf, bool>,
    session: Session,
}

/// Answers each line until the input ends. It fails if any line did.
pub fn run(package: Package, settings: &Settings, input: Input) -> Result<()> {
    let answers = Answers::default();
    let session = Session::open(package, |notice| answers.notice(notice))?;
    let mut ready = json!(session.loaded().map(|model| model.about()));
    ready["event"] = "ready".into();
    answers.say(&ready);
    let outcome = Batch::new(settings, &answers, session, input).run();
    let (made, skipped, failed) = (answers.made.get(), answers.skipped.get(), answers.failed.get());
    answers.say(&json!({"event": "end", "made": made, "skipped": skipped, "failed": failed}));
    outcome.context("the batch has stopped, and the same command goes on with it")?;
    if made + skipped + failed == 0 {
        say("note: there were no requests");
    }
    ensure!(failed == 0, "{failed} of {} requests failed", made + skipped + failed);
    Ok(())
}

impl<'a> Batch<'a> {
    fn new(settings: &'a Settings, answers: &'a Answers, session: Session, input: Input) -> Self {
        let (pipe, held, names, strays, unwritten) = Default::default();
        let mut batch = Self { settings, answers, pipe, held, names, strays, unwritten, session };
        match input {
            Input::Pipe(pipe) => batch.pipe = Some(pipe),
            Input::File(lines) => {
                batch.held = lines.into_iter().map(|line| batch.named(line)).collect();
                batch.strays = Strays::under(&settings.folder);
            }
        }
        let family = batch.session.package().family;
        for Waiting(line, name) in &batch.held {
            let Ok(fields) = &line.fields else { continue };
            for audio in audio_of(fields, name, family, &settings.folder) {
                batch.strays.plan(family, fields, &audio);
            }
        }
        batch
    }

    fn named(&mut self, line: Line) -> Waiting {
        let name = line.fields.as_ref().map(|fields| self.names.tell_apart(fields)).unwrap_or_default();
        Waiting(line, name)
    }

    fn run(mut self) -> Result<()> {
        loop {
            let group = self.gather()?;
            let Some(model) = self.session.loaded().filter(|_| !group.is_empty()) else { return Ok(()) };
            let failed = self.answers.failed.get();
            let mut group = Vec::from_iter(group.into_iter().filter_map(|task| task.start(model.signal())));
            self.session.run_group(&mut group, |notice| self.answers.notice(notice))?;
            self.session.check().context("the GPU is lost to this process")?;
            // A file of the model may have been written over.
            if self.answers.failed.get() > failed {
                self.session.unload();
            }
        }
    }

    /// The next line. Only if it `waits` does none mean the end of the input.
    fn next(&mut self, waits: bool) -> Result<Option<Waiting>> {
        loop {
            stop_if_interrupted()?;
            let Some(pipe) = self.pipe.as_ref().filter(|_| self.held.is_empty()) else {
                return Ok(self.held.pop_front());
            };
            match pipe.recv_timeout(if waits { PATIENCE } else { Duration::ZERO }) {
                Ok(line) => return Ok(Some(self.named(line))),
                Err(RecvTimeoutError::Timeout) if waits => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// Waits for a line that has work in it, and adds those after it that are there already and can go with it. Lines
    /// that are bad or done are answered on the way.
    fn gather(&mut self) -> Result<Vec<Task<'a>>> {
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
            let unwritten =
                |source: &Path| self.unwritten.get(&resolved(source)).map(|&is_new| is_new || !source.exists());
            let has_new_source = task::sources(fields).filter_map(unwritten).max();
            // What it starts from cannot be read yet.
            if has_new_source == Some(true) {
                let family = self.session.package().family;
                let with_recipe = |audio: PathBuf| [Destination::recipe_of(family, &audio), audio];
                let files = audio_of(fields, &name, family, &self.settings.folder).into_iter().flat_map(with_recipe);
                self.foretell(&mut reply(), "make", files.collect());
                continue;
            }
            match self.admit(fields, &name, reply(), &group) {
                Err(error) => reply().fail(&error, Kind::Invalid),
                Ok(Some(mut task)) if self.settings.dry_run => {
                    let (action, files) = match task.action() {
                        // It may inherit the tags or the level that change.
                        "skip" if has_new_source.is_some() => ("rewrite", task.files().map(Into::into).collect()),
                        action => (action, task.changed_files().cloned().collect()),
                    };
                    self.foretell(&mut task.reply, action, files);
                }
                Ok(Some(mut task)) => {
                    let signal = self.session.loaded().context("no model is loaded")?.signal();
                    match task.rewrite(&mut self.session, signal) {
                        Err(error) => task.reply.fail(&error, Kind::Other),
                        Ok(()) if task.needs_its_job() => group.push(task),
                        Ok(()) => task.end((task.action() != "skip").then(|| json!({}))),
                    }
                }
                Ok(None) => {
                    self.held.push_front(Waiting(line, name));
                    break;
                }
            }
        }
        Ok(group)
    }

    fn foretell(&mut self, reply: &mut Reply, action: &str, files: Vec<PathBuf>) {
        reply.plan(action, files.iter());
        self.unwritten.extend(files.iter().map(|file| (resolved(file), action == "make")));
    }

    /// None if the line must wait until `group` is made.
    fn admit(&mut self, fields: &Object, name: &str, reply: Reply<'a>, group: &[Task]) -> Result<Option<Task<'a>>> {
        let in_work = Vec::from_iter(group.iter().flat_map(Task::files).map(resolved));
        let is_in_work = |path: &Path| in_work.contains(&resolved(path));
        if task::sources(fields).any(is_in_work) {
            return Ok(None);
        }
        let mut task = Task::read(fields, name, reply, self.session.package(), self.settings)?;
        if !group.is_empty() && (!self.session.holds(&task.job.options) || task.files().any(is_in_work)) {
            return Ok(None);
        }
        self.names.ensure_free(&task)?;
        let model = self.session.load(&task.job.options, |notice| self.answers.notice(notice))?;
        task.resume(model, &mut self.strays)?;
        let jobs = Vec::from_iter(group.iter().map(|task| &task.job));
        if !jobs.is_empty()
            && task.needs_its_job()
            && !self.session.can_join(&jobs, &task.job, self.settings.most_takes)
        {
            return Ok(None);
        }
        self.names.claim(&task);
        task.takes.iter().filter_map(|take| take.seed).for_each(|seed| self.strays.take(&task.identity.hash, seed));
        Ok(Some(task))
    }
}
