//! The thread that owns the model. It takes as much of the line as can go in one batch, runs it, and comes back.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use m3_api::order::{self, WeightOptions};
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
            queue.board.metrics.batches.with_label_values(&[batch.len().to_string()]).inc();
            let signal = self.session.loaded().context("no model is loaded")?.signal();
            let start = |(job, resolved): (&Arc<Job>, order::Job)| {
                let recorder = Recorder::start(job, &resolved, signal).map_err(|error| job.fail(error)).ok()?;
                Some((resolved, recorder))
            };
            self.session.run_group(&mut Vec::from_iter(batch.into_iter().filter_map(start)), note(self.log))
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

    /// The first in line, so that nobody starves, and whoever else can join it with the same weights and memory plan.
    fn choose<'a>(&mut self, line: &'a [Arc<Job>], catalogue: &Catalogue) -> Result<Vec<(&'a Arc<Job>, order::Job)>> {
        let first = catalogue.resolve(&line[0])?;
        self.session.load(&first.options, note(self.log))?;
        let mut batch = vec![(&line[0], first)];
        let shares = |job: &Job| job.look(|state| state.record.starts) < SUSPECT_STARTS;
        let weights = |job: &Job| job.request::<WeightOptions>().ok();
        let wanted = weights(&line[0]);
        let others = line[1..].iter().filter(|job| shares(&line[0]) && shares(job) && weights(job) == wanted);
        // Each plan is a dry run, so a long line is not searched to its end.
        for job in others.take(2 * self.most_takes) {
            let group = Vec::from_iter(batch.iter().map(|(_, resolved)| resolved));
            let can_join = |resolved: &order::Job| self.session.can_join(&group, resolved, self.most_takes);
            batch.extend(catalogue.resolve(job).ok().filter(can_join).map(|resolved| (job, resolved)));
        }
        Ok(batch)
    }
}
