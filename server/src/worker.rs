//! The thread that owns the model. It takes as much of the line as can go in one batch, runs it, and comes back.
//! Between the pieces of a long text, it also runs the short ones that wait.

use std::cell::RefCell;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use m3_api::order::{self, WeightOptions};
use m3_api::session::{Event, Listener, Summary};
use m3_api::{Field, Message, Session};

use super::catalogue::Catalogue;
use super::error::Trouble;
use super::job::Job;
use super::queue::Queue;
use super::record::Status;
use super::recorder::Recorder;

/// A job that has begun this often runs alone, so that one which kills the process does not use up the others' starts.
const SUSPECT_STARTS: u32 = 2;
/// The first and the longest wait before trouble is looked at again.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(5)];
/// The least and the most that the disk must take before jobs that ran out of room are tried again.
const PROBE_BYTES: [u64; 2] = [1 << 20, 1 << 30];

/// About a minute of speech, in characters. A text of up to so many does not wait for the end of a longer one.
const SHORT_TEXT: usize = 1000;

pub struct Worker {
    pub session: Session,
    pub most_takes: usize,
    pub log: fn(&str),
}

/// Logs what is said while a model loads.
pub fn note(log: fn(&str)) -> impl Fn(&Message) {
    move |notice| log(&format!("note: {}", notice.worded(Field::as_flag)))
}

impl Worker {
    /// Ends only if the GPU is lost. Going on would fail every job in line, while looking healthy.
    pub fn run(mut self, queue: &Queue, catalogue: &Catalogue) -> Result<Infallible> {
        let (mut pause, mut room, mut stuck) = (PAUSES[0], PROBE_BYTES[0], None);
        loop {
            self.check()?;
            let Some(trouble) = queue.board.wait() else {
                self.check()?;
                self.serve(queue, catalogue);
                pause = if queue.board.trouble().is_none() { PAUSES[0] } else { pause };
                continue;
            };
            std::thread::sleep(pause);
            pause = PAUSES[1].min(2 * pause);
            let first = queue.board.jobs(Status::Queued).into_iter().next();
            let id = first.as_ref().map(|job| job.id.clone());
            if std::mem::replace(&mut stuck, id) != stuck {
                room = PROBE_BYTES[0];
            }
            let has_passed = match trouble {
                Trouble::Shortage => queue.probe(room).is_ok(),
                Trouble::Overwritten => {
                    self.session.unload();
                    let wanted = first.and_then(|job| catalogue.resolve(&job).ok()).map(|job| job.options);
                    self.session.load(&wanted.unwrap_or(catalogue.package.default_options()), note(self.log)).is_ok()
                }
            };
            if has_passed {
                // If the same job runs out again, that was not enough for it.
                room = PROBE_BYTES[1].min(2 * room);
                queue.board.set_trouble(None, "trying the jobs again");
            }
        }
    }

    fn check(&self) -> Result<()> {
        let checked = self.session.check();
        checked.context("the GPU is lost to this process; start the server again, and the jobs that wait will run")
    }

    fn serve(&mut self, queue: &Queue, catalogue: &Catalogue) {
        let line = queue.board.jobs(Status::Queued);
        let Some(first) = line.first() else { return };
        let started = Instant::now();
        let result = catch_unwind(AssertUnwindSafe(|| {
            let batch = self.choose(&line, catalogue)?;
            let has_long = batch.iter().any(|(job, _)| !is_short(job));
            let group = Vec::from_iter(batch.iter().map(|(_, resolved)| resolved));
            let session = has_long.then(|| self.session.beside(&group)).flatten();
            let second = RefCell::new(session.map(|session| Self { session, ..*self }));
            self.run_batch(batch, queue, &|| second.borrow_mut().iter_mut().for_each(|it| it.let_in(queue, catalogue)))
        }));
        let panicked = |_| {
            // The line moves on, with a model that is loaded afresh.
            if self.session.check().is_ok() {
                self.session.unload();
            }
            Err(anyhow!("m3 panicked, which is a bug"))
        };
        if let Err(error) = result.unwrap_or_else(panicked) {
            first.fail(error);
        }
        queue.board.metrics.busy.inc_by(started.elapsed().as_secs_f64());
    }

    fn run_batch(&mut self, batch: Batch, queue: &Queue, between_pieces: &dyn Fn()) -> Result<()> {
        queue.board.metrics.batches.with_label_values(&[batch.len().to_string()]).inc();
        let signal = self.session.loaded().context("no model is loaded")?.signal();
        let start = |(job, resolved): (&Arc<Job>, order::Job)| {
            let recorder = Recorder::start(job, &resolved, signal).map_err(|error| job.fail(error)).ok()?;
            Some((resolved, Pausing { recorder, between_pieces, done: 0 }))
        };
        self.session.run_group(&mut Vec::from_iter(batch.into_iter().filter_map(start)), note(self.log))
    }

    /// Runs one batch of short texts, so that the long one gets on too.
    fn let_in(&mut self, queue: &Queue, catalogue: &Catalogue) {
        let line = if queue.board.trouble().is_none() { queue.board.jobs(Status::Queued) } else { Vec::new() };
        let batch = self.fill(Vec::new(), line.iter().filter(|job| is_short(job) && shares(job)), catalogue);
        if let Some(&(first, _)) = batch.first() {
            self.run_batch(batch, queue, &|| ()).unwrap_or_else(|error| first.fail(error));
        }
    }

    /// The first in line, so that nobody starves, and whoever else can join it with the same weights and memory plan.
    fn choose<'a>(&mut self, line: &'a [Arc<Job>], catalogue: &Catalogue) -> Result<Batch<'a>> {
        let first = catalogue.resolve(&line[0])?;
        self.session.load(&first.options, note(self.log))?;
        let weights = |job: &Job| job.request::<WeightOptions>().ok();
        let wanted = weights(&line[0]);
        let others = line[1..].iter().filter(|job| shares(&line[0]) && shares(job) && weights(job) == wanted);
        Ok(self.fill(vec![(&line[0], first)], others, catalogue))
    }

    fn fill<'a>(
        &self,
        mut batch: Batch<'a>,
        others: impl Iterator<Item = &'a Arc<Job>>,
        catalogue: &Catalogue,
    ) -> Batch<'a> {
        // Each plan is a dry run, so a long line is not searched to its end.
        for job in others.take(2 * self.most_takes) {
            let group = Vec::from_iter(batch.iter().map(|(_, resolved)| resolved));
            let can_join = |resolved: &order::Job| self.session.can_join(&group, resolved, self.most_takes);
            batch.extend(catalogue.resolve(job).ok().filter(can_join).map(|resolved| (job, resolved)));
        }
        batch
    }
}

type Batch<'a> = Vec<(&'a Arc<Job>, order::Job)>;

fn shares(job: &Job) -> bool {
    job.look(|state| state.record.starts) < SUSPECT_STARTS
}

fn is_short(job: &Job) -> bool {
    job.look(|state| state.record.request.get("text")?.as_str().map(|text| text.chars().nth(SHORT_TEXT).is_none()))
        .unwrap_or(false)
}

/// A job's recorder, which gives way to other work whenever the job has got further.
struct Pausing<'a> {
    recorder: Recorder,
    between_pieces: &'a dyn Fn(),
    done: usize,
}

impl Listener for Pausing<'_> {
    fn event(&mut self, event: Event) -> Result<()> {
        if let Event::Progress(progress) = &event
            && std::mem::replace(&mut self.done, progress.done) < progress.done
        {
            (self.between_pieces)();
        }
        self.recorder.event(event)
    }

    fn outcome(&mut self, outcome: Result<Summary>) {
        self.recorder.outcome(outcome);
    }
}
