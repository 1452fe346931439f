//! The jobs of a batch, as they wait to be rendered. They take turns at the renderer, and one's error is never another's.

use std::sync::mpsc::Receiver;

use anyhow::{Error, Result, ensure};
use m3_message::{Kind, Message, message};

use super::compose::Update;
use super::devices::Devices;
use super::event::Stage;
use super::job::Job;
use super::render::Sessions;
use super::render_job::RenderJob;

/// What becomes of a job for which the device has no memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    Fails,
    WillPause,
    /// Every job waits for a restart, and hears nothing until then.
    Paused,
}

pub struct RenderQueue<'a> {
    /// By job. None once the job is over, and while it is being worked on.
    open: Vec<Option<RenderJob<'a>>>,
    devices: Devices,
    shortage: Shortage,
}

impl<'a> RenderQueue<'a> {
    pub fn new(queue: impl Iterator<Item = RenderJob<'a>>, devices: Devices) -> Self {
        Self { open: queue.map(Some).collect(), devices, shortage: Shortage::Fails }
    }

    pub fn pause_on_shortage(&mut self) {
        self.shortage = Shortage::WillPause;
    }

    pub fn is_paused(&self) -> bool {
        self.shortage == Shortage::Paused
    }

    /// Makes the open jobs ready to be composed from the start again, and has the composer leave out the others.
    pub fn restart(&mut self, jobs: &[Job]) -> Result<()> {
        self.shortage = Shortage::Fails;
        jobs.iter().filter(|job| self.open[job.index].is_none()).for_each(Job::fail);
        self.each(|rendering| {
            rendering.restart();
            rendering.overlaps = false;
            rendering.notify(&message!(
                OutOfMemory,
                "the device has less free memory than it reported, so the song goes on with one half of the model \
                 loaded at a time",
            ))
        })
    }

    /// Works on a job that is not over, and ends it if that fails or completes it.
    fn with(&mut self, job: usize, work: impl FnOnce(&mut Self, &mut RenderJob<'a>) -> Result<()>) {
        let paused = self.is_paused();
        let Some(mut rendering) = self.open[job].take_if(|_| !paused) else { return };
        match work(self, &mut rendering) {
            Ok(()) if rendering.is_done() => rendering.finish(&self.devices),
            Ok(()) => self.open[job] = Some(rendering),
            Err(error) if self.shortage != Shortage::Fails && Message::kind_of(&error) == Some(Kind::OutOfMemory) => {
                self.shortage = Shortage::Paused;
                self.open[job] = Some(rendering);
            }
            Err(error) => rendering.fail(error),
        }
    }

    /// Fails if that leaves no job to work for.
    pub fn each(&mut self, mut work: impl FnMut(&mut RenderJob) -> Result<()>) -> Result<()> {
        (0..self.open.len()).for_each(|job| self.with(job, |_, rendering| work(rendering)));
        ensure!(self.open.iter().any(Option::is_some), "every job is over");
        Ok(())
    }

    /// Tells every job that `halves` of the model are loaded, the last in `seconds`.
    pub fn tell_loaded(&mut self, halves: usize, seconds: f64) -> Result<()> {
        self.each(|rendering| {
            rendering.times.load_s += seconds;
            rendering.tell_progress(Stage::Load, halves, 2)
        })
    }

    pub fn accept(&mut self, job: usize, update: Update) {
        self.with(job, |_, rendering| rendering.accept(update));
    }

    pub fn has_window(&self) -> bool {
        !self.is_paused() && self.open.iter().flatten().any(RenderJob::has_window)
    }

    /// Renders every window that is ready, the earliest job's first. Between steps it takes in what a composer on
    /// another thread has sent.
    pub fn render(&mut self, sessions: &mut Sessions, inbox: Option<&Receiver<(usize, Update)>>) {
        while !self.is_paused()
            && let Some(job) =
                self.open.iter().position(|rendering| rendering.as_ref().is_some_and(RenderJob::has_window))
        {
            self.with(job, |others, rendering| {
                rendering.render_window(sessions, &mut |rendering| {
                    for (to, update) in inbox.into_iter().flat_map(Receiver::try_iter) {
                        if to == job { rendering.accept(update)? } else { others.accept(to, update) }
                    }
                    Ok(())
                })
            });
        }
    }

    /// Ends the jobs that are left with an error that they have in common.
    pub fn fail(self, error: Error) {
        let mut queue = self.open.into_iter().flatten();
        let Some(first) = queue.next() else { return };
        let copy = Message::copy_of(&error);
        first.fail(error);
        queue.for_each(|rendering| rendering.fail(Message::copy_of(&copy)));
    }
}
