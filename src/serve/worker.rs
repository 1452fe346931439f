//! The thread that owns the model. It takes as much of the line as can go in one batch, runs it, and comes back.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::error::Trouble;
use super::families::{self, About, Common, Loaded, Offer};
use super::job::Job;
use super::queue::Queue;
use super::record::Status;
use super::{Settings, Sources};
use crate::{Field, Message, Options, Precision};

/// A job that has begun this often runs alone, so that one which kills the process does not use up the others' starts.
const SUSPECT_STARTS: u32 = 2;
/// The first and the longest wait before trouble is looked at again.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(5)];
/// The least and the most that the disk must take before jobs that ran out of room are tried again.
const PROBE_BYTES: [u64; 2] = [1 << 20, 1 << 30];

pub struct Worker {
    about: &'static About,
    sources: Sources,
    /// Its variant and its precision are those of the model that was wanted last.
    options: Options,
    most_takes: usize,
    log: fn(&str),
    loaded: Option<Box<dyn Loaded>>,
}

impl Worker {
    /// Loads the model and makes a moment of audio, so that what cannot work fails now, and not for the first client.
    pub fn start(settings: &Settings) -> Result<(Self, Offer)> {
        let Settings { sources, options, batch: most_takes, log, .. } = settings;
        let about = families::of(&sources.package);
        let mut worker = Self {
            about,
            sources: sources.clone(),
            options: options.clone(),
            most_takes: *most_takes,
            log: *log,
            loaded: None,
        };
        let mut offer = worker
            .model((options.variant.clone(), options.precision))?
            .try_out()
            .context("the model cannot make audio")?;
        offer.variants.extend(crate::variants(&sources.package)?.into_iter().filter({
            let own = offer.variants[0].clone();
            move |name| *name != own
        }));
        (offer.precision, offer.notice) = (options.precision, settings.notice.or(offer.notice));
        worker.options.variant = Some(offer.variants[0].clone());
        Ok((worker, offer))
    }

    /// Ends only if the GPU is lost. Going on would fail every job in line, while looking healthy.
    pub fn run(mut self, queue: &Queue) -> Result<Infallible> {
        let default = (self.options.variant.clone(), self.options.precision);
        let (mut pause, mut room, mut stuck) = (PAUSES[0], PROBE_BYTES[0], None);
        loop {
            self.check()?;
            let Some(trouble) = queue.board.wait() else {
                self.check()?;
                self.serve(queue);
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
                    self.loaded = None;
                    self.model(first.map_or(default.clone(), |job| weights(&job))).is_ok()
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
        let checked = self.loaded.iter().try_for_each(|model| model.check());
        checked.context("the GPU is lost to this process; start the server again, and the jobs that wait will run")
    }

    fn model(&mut self, (variant, precision): Weights) -> Result<&mut Box<dyn Loaded>> {
        // One model at a time: the last goes before the next comes.
        self.loaded.take_if(|_| (&self.options.variant, self.options.precision) != (&variant, precision));
        (self.options.variant, self.options.precision) = (variant, precision);
        let notify = &mut |notice: &Message| (self.log)(&format!("note: {}", notice.worded(Field::as_flag)));
        let model = self.loaded.take().map_or_else(|| (self.about.load)(&self.sources, &self.options, notify), Ok)?;
        Ok(self.loaded.insert(model))
    }

    fn serve(&mut self, queue: &Queue) {
        let line = queue.board.jobs(Status::Queued);
        let Some(first) = line.first().cloned() else { return };
        let started = Instant::now();
        let result = catch_unwind(AssertUnwindSafe(|| {
            let most_takes = self.most_takes;
            let model = self.model(weights(&first))?;
            let batch = choose(model.as_ref(), line, most_takes);
            queue.board.metrics.batches.with_label_values(&[batch.len().to_string()]).inc();
            model.run(batch);
            Ok(())
        }));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("m3 panicked, which is a bug"))) {
            // Whatever went wrong, the line moves on, with a model that is loaded afresh.
            self.loaded.take_if(|model| model.check().is_ok());
            first.fail(error);
        }
        queue.board.metrics.busy.inc_by(started.elapsed().as_secs_f64());
    }
}

/// A variant and its arithmetic. Only jobs that agree on these can share a batch.
type Weights = (Option<String>, Precision);

fn weights(job: &Job) -> Weights {
    let common = Common::of(job).unwrap_or_default();
    (common.variant, common.precision.map_or(Precision::Fast, Into::into))
}

/// The first in line, so that nobody starves, and whoever else can join it with the same weights and memory plan.
fn choose(model: &dyn Loaded, mut batch: Vec<Arc<Job>>, most_takes: usize) -> Vec<Arc<Job>> {
    let takes = |batch: &[Arc<Job>]| batch.iter().map(|job| job.look(|state| state.record.takes.len())).sum::<usize>();
    let shares = |job: &Job| job.look(|state| state.record.starts) < SUSPECT_STARTS;
    let (first, wanted) = (batch[0].clone(), weights(&batch[0]));
    let others = batch.split_off(1).into_iter().filter(|job| shares(&first) && shares(job) && weights(job) == wanted);
    // Each plan is a dry run, so a long line is not searched to its end.
    let others = Vec::from_iter(others.take(2 * most_takes));
    let Some(alone) = others.first().and_then(|_| model.residency(&batch)) else { return batch };
    for job in others {
        batch.push(job);
        if takes(&batch) > most_takes || model.residency(&batch) != Some(alone) {
            batch.pop();
        }
    }
    batch
}
