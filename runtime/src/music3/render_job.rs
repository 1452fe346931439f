//! Where the composer's updates about a job meet the renderer: it collects each take's frames, renders each window
//! as soon as its frames exist, and tells the caller.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result};
use m3_kernels::random;
use m3_message::{Field, Message, message};
use m3_model::Configs;

use super::compose::{Candidate, Update};
use super::devices::Devices;
use super::event::{Event, Listener, Report, Song, Stage, Times, timed};
use super::job::Job;
use super::lrc::SyncedLyrics;
use super::master::Master;
use super::outlook::{Pace, Position};
use super::recipe::{Recipe, StopReason};
use super::render::{Denoised, Overlap, Session, Sessions};
use super::trace::Trace;
use super::windows::{WINDOW_FRAMES, Window};
use crate::memory;

/// A semantic pattern of up to this many frames, repeated for [`STUCK_SECONDS`], is a loop and not music.
const STUCK_PERIOD: usize = 4;
const STUCK_SECONDS: f64 = 10.0;

struct Take {
    /// Holds the codes, and the ending once there is one.
    recipe: Recipe,
    /// The mixed states from the next window's first frame on.
    frames: VecDeque<Arc<[f32]>>,
    /// The steps that have come since the composer began. After a restart, the first of them are known already.
    steps_heard: usize,
    next_window: usize,
    /// The next window's latents, until it has been decoded.
    denoised: Option<Vec<f32>>,
    overlap: Overlap,
    dit_rows: usize,
    master: Master,
    /// Its codes to the end, if a span of them was replaced.
    chosen: Option<Candidate>,
    lyrics: Option<SyncedLyrics>,
    song: Option<Song>,
}

pub struct RenderJob<'a> {
    job: &'a Job<'a>,
    channels: usize,
    listener: &'a mut dyn Listener,
    takes: Vec<Take>,
    started: Instant,
    pace: Pace,
    /// Whether the composer has a thread of its own.
    pub overlaps: bool,
    /// The take that is being denoised, since when, and the share of its window that is done.
    under_way: Option<(usize, Instant, f64)>,
    pub times: Times,
    trace: Option<Trace>,
    traced_audio: Vec<f32>,
}

impl<'a> RenderJob<'a> {
    /// `recipe` makes a take's recipe, with no codes yet.
    pub fn new(
        job: &'a Job,
        configs: &Configs,
        recipe: impl Fn(usize) -> Recipe,
        listener: &'a mut dyn Listener,
    ) -> Self {
        let take = |index| Take {
            recipe: recipe(index),
            frames: VecDeque::new(),
            steps_heard: 0,
            next_window: 0,
            denoised: None,
            overlap: Overlap::default(),
            dit_rows: 0,
            master: Master::new(job.geometry.sample_rate()),
            chosen: None,
            lyrics: None,
            song: None,
        };
        Self {
            job,
            channels: configs.transformer.in_channels,
            listener,
            takes: (0..job.request.takes).map(take).collect(),
            started: Instant::now(),
            pace: Pace::default(),
            overlaps: false,
            under_way: None,
            times: Times::default(),
            trace: job.probe.trace.then(Trace::default),
            traced_audio: Vec::new(),
        }
    }

    fn tell(&mut self, event: Event) -> Result<()> {
        self.listener.event(event)
    }

    pub fn tell_progress(&mut self, stage: Stage, done: usize, total: usize) -> Result<()> {
        self.tell(Event::Progress { stage, done, total })?;
        let position = |(index, take): (usize, &Take)| Position {
            frames: take.recipe.frames(),
            has_ended: take.recipe.stop_reason.is_some(),
            windows: take.next_window as f64 + self.under_way.filter(|it| it.0 == index).map_or(0.0, |it| it.2),
        };
        let takes = Vec::from_iter(self.takes.iter().enumerate().map(position));
        let under_way_s = self.under_way.map_or(0.0, |(_, since, _)| since.elapsed().as_secs_f64());
        let rendering_s = self.times.flow_s + self.times.vocoder_s + under_way_s;
        let outlook = self.pace.outlook(self.job, &takes, rendering_s, self.overlaps);
        self.tell(Event::Outlook(outlook))
    }

    pub fn notify(&mut self, message: &Message) -> Result<()> {
        self.tell(Event::Message(message))
    }

    pub fn tell_notices(&mut self, configs: &Configs) -> Result<()> {
        self.job.notices(configs).iter().try_for_each(|notice| self.notify(notice))
    }

    /// Expects the composer's updates from the first on. What has been rendered stays.
    pub fn restart(&mut self) {
        self.takes.iter_mut().for_each(|take| take.steps_heard = 0);
        if let Some(trace) = &mut self.trace {
            trace.seams.retain(|name, _| name.starts_with("noise.") || name.starts_with("latents."));
        }
    }

    pub fn accept(&mut self, update: Update) -> Result<()> {
        match update {
            Update::Progress { stage, done, total } => self.tell_progress(stage, done, total),
            Update::Step { takes, codes, mixed } => {
                for take in &mut self.takes[takes] {
                    take.steps_heard += 1;
                    if take.steps_heard <= take.recipe.codes.len() {
                        continue;
                    }
                    // Step 0 only moves the model past the prompt.
                    take.frames.extend((!take.recipe.codes.is_empty()).then(|| mixed.clone()));
                    take.recipe.codes.push(codes.clone());
                }
                self.tell_composed()
            }
            Update::Chosen(candidates) => {
                for (take, candidate) in self.takes.iter_mut().zip(candidates) {
                    take.recipe.seed = candidate.seed;
                    take.chosen = Some(candidate);
                }
                Ok(())
            }
            Update::Synced { take, lyrics } => {
                self.takes[take].lyrics = Some(lyrics);
                Ok(())
            }
            Update::Notice(notice) => self.notify(&notice),
            Update::Failed(error) => Err(error),
            Update::Ended { takes, reason, times } => {
                (self.times.prefill_s, self.times.ar_s) = (times.prefill_s, times.ar_s);
                for take in takes {
                    let recipe = &mut self.takes[take].recipe;
                    // So that a replay ends there too, with any memory.
                    if let (StopReason::Duration, Some(seconds)) = (reason, self.job.bound) {
                        recipe.settings.duration = Some(seconds as f64);
                    }
                    if recipe.stop_reason.replace(reason).is_none() {
                        self.listener.event(Event::Recipe { take, recipe })?;
                    }
                }
                self.tell_composed()
            }
            Update::Seam { name, shape, values } => {
                self.trace.iter_mut().for_each(|trace| trace.append_floats(name, &shape, &values));
                Ok(())
            }
        }
    }

    fn tell_composed(&mut self) -> Result<()> {
        let done = self.takes.iter().map(|take| take.recipe.frames()).max().unwrap_or(0);
        let ended = self.takes.iter().all(|take| take.recipe.stop_reason.is_some());
        self.tell_progress(Stage::Compose, done, if ended { done } else { self.job.steps() - 1 })
    }

    /// Tells of `done` units of the current window, each window having `units`.
    fn tell_rendered(&mut self, stage: Stage, done: usize, units: usize) -> Result<()> {
        let capped = self.job.request.settings.duration.is_some();
        let windows = self.takes.iter().map(|Take { recipe, .. }| {
            self.job.geometry.count(if recipe.stop_reason.is_none() && capped {
                self.job.steps() - 1
            } else {
                recipe.frames()
            })
        });
        let total = windows.sum::<usize>() * units;
        let done = self.takes.iter().map(|take| take.next_window).sum::<usize>() * units + done;
        self.tell_progress(stage, done, total)
    }

    /// The first take with a window to render. A window waits for one frame more than it needs, which shows that it
    /// is not the last, and the last waits for any synced lyrics.
    fn next_window(&self) -> Option<(usize, Window)> {
        let is_ready = |take: &Take| {
            take.song.is_none() && (take.recipe.stop_reason.is_some() || take.frames.len() > WINDOW_FRAMES)
        };
        self.takes.iter().enumerate().filter(|(_, take)| is_ready(take)).find_map(|(index, take)| {
            let window = self.job.geometry.window(take.next_window, take.recipe.frames());
            (!window.is_last || take.lyrics.is_some() || self.job.aligner.is_none()).then_some((index, window))
        })
    }

    pub fn has_window(&self) -> bool {
        self.next_window().is_some()
    }

    /// Renders the next window that is ready. After an error it can be called again.
    pub fn render_window(
        &mut self,
        sessions: &mut Sessions,
        between_steps: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some((take, window)) = self.next_window() else { return Ok(()) };
        self.tell_unfinished_recipe(take)?;
        let session = sessions.of(self.job)?;
        let latents = match self.takes[take].denoised.take() {
            Some(latents) => latents,
            None => self.denoise(session, take, &window, between_steps)?,
        };
        let audio = timed(&mut self.times.vocoder_s, || session.decode(&window, &latents))
            .inspect_err(|_| self.takes[take].denoised = Some(latents))?;
        self.under_way = Some((take, Instant::now(), 1.0));
        self.tell_rendered(Stage::Vocoder, 1, 1)?;
        self.under_way = None;
        self.deliver(take, &window, audio)
    }

    /// Gives out the recipe of a take that is still being composed, if its seed would draw the rest.
    fn tell_unfinished_recipe(&mut self, take: usize) -> Result<()> {
        let mut recipe = self.takes[take].recipe.clone();
        if recipe.stop_reason.is_some() {
            return Ok(());
        }
        // Codes from an earlier recipe were drawn with another seed, or other weights.
        if recipe.codes.len() < self.job.known().len() {
            let known = self.takes[take].chosen.as_ref().map_or(self.job.known(), |chosen| &chosen.codes);
            (recipe.codes, recipe.stop_reason) = (known.to_vec(), self.job.known_ending());
        }
        // A shared opening is drawn with the first take's seed.
        if take > 0 && recipe.codes.len() < self.job.shared_steps() {
            return Ok(());
        }
        self.tell(Event::Recipe { take, recipe: &recipe })
    }

    fn denoise(
        &mut self,
        session: &mut Session,
        take: usize,
        window: &Window,
        between_steps: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let (start, steps) = (Instant::now(), self.job.request.settings.steps);
        let Take { frames, overlap, recipe, .. } = &mut self.takes[take];
        let frames = frames.make_contiguous()[..window.frames.len()].concat();
        let forced = self.job.probe.force.map(|trace| trace.noise(window.index, window.latents, self.channels));
        let draw = |at| random::normal(recipe.noise_seed, window.index as u32, at);
        let noise =
            forced.transpose()?.flatten().unwrap_or_else(|| (0..window.latents * self.channels).map(draw).collect());

        let mut overlap = std::mem::take(overlap);
        self.tell_rendered(Stage::Flow, 0, steps)?;
        let denoised = session.denoise(self.job, window, &frames, &noise, &mut overlap, &mut |done| {
            between_steps(self)?;
            self.under_way = Some((take, start, done as f64 / steps as f64));
            self.tell_rendered(Stage::Flow, done, steps)
        });
        self.takes[take].overlap = overlap;
        self.under_way = None;
        let Denoised { latents, rows } = denoised?;
        self.takes[take].dit_rows += rows;
        self.times.flow_s += start.elapsed().as_secs_f64();

        if let Some(trace) = &mut self.trace {
            trace.set_signal(&format!("noise.{}", window.index), self.channels, &noise);
            trace.set_signal(&format!("latents.{}", window.index), self.channels, &latents);
        }
        Ok(latents)
    }

    fn deliver(&mut self, index: usize, window: &Window, audio: Vec<f32>) -> Result<()> {
        if self.trace.is_some() {
            self.traced_audio.extend(&audio);
        }
        let take = &mut self.takes[index];
        take.next_window += 1;
        take.frames.drain(..if window.is_last { take.frames.len() } else { self.job.request.settings.hop_frames });
        let mut samples = take.master.push(audio);
        if window.is_last {
            samples.extend(take.master.finish(take.recipe.stop_reason == Some(StopReason::Duration)));
        }
        if self.times.first_audio_s == 0.0 && !samples.is_empty() {
            self.times.first_audio_s = self.started.elapsed().as_secs_f64();
        }
        self.listener.event(Event::Audio { take: index, samples: &samples })?;

        if window.is_last {
            let mut messages = take.master.warnings();
            messages.extend(stuck(&take.recipe.codes, self.job.geometry.frame_rate()));
            if take.recipe.stop_reason == Some(StopReason::Duration) {
                messages.extend(self.job.about_bound("it was cut there"));
            }
            let samples = take.master.samples();
            let (lyrics, log_likelihood) = (take.lyrics.take(), take.chosen.as_ref().and_then(|it| it.log_likelihood));
            let recipe = take.recipe.clone();
            let dit_work = take.dit_rows as f64 / (2 * recipe.settings.steps * take.next_window) as f64;
            let song = take.song.insert(Song { recipe, samples, messages, lyrics, log_likelihood, dit_work });
            self.listener.event(Event::Finished { take: index, song })?;
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.takes.iter().all(|take| take.song.is_some())
    }

    pub fn fail(self, error: Error) {
        self.job.fail();
        self.listener.outcome(Err(error));
    }

    pub fn finish(mut self, devices: &Devices) {
        if let Some(trace) = &mut self.trace {
            self.job.prompt.ids.iter().for_each(|ids| trace.append_integers("prompt_ids", ids));
            self.takes[0].recipe.codes.iter().for_each(|codes| trace.append_integers("codes", codes));
            trace.set_signal("audio", 2, &self.traced_audio);
        }
        let times = Times { wall_s: self.started.elapsed().as_secs_f64(), ..self.times };
        let songs = self.takes.into_iter().filter_map(|take| take.song).collect();
        let peak_bytes = devices.peak_bytes();
        let peak_device_bytes = memory::off_host(&devices.compose, peak_bytes);
        self.listener.outcome(Ok(Report { songs, times, peak_bytes, peak_device_bytes, trace: self.trace }));
    }
}

/// A warning, if the semantic codes go round in a short loop.
fn stuck(codes: &[Vec<u32>], frame_rate: f64) -> Option<Message> {
    let frames = (STUCK_SECONDS * frame_rate) as usize;
    let loops = |run: &[Vec<u32>], period: usize| run.iter().zip(&run[period..]).all(|(a, b)| a[0] == b[0]);
    let start = codes
        .windows(frames.max(2 * STUCK_PERIOD))
        .position(|run| (1..=STUCK_PERIOD).any(|period| loops(run, period)))?;
    let warning = format!("the song is stuck on repeated codes from {:.0} s; try another ", start as f64 / frame_rate);
    Some(message!(Quality, warning, Field::Seed))
}

#[cfg(test)]
mod tests {
    use super::stuck;

    #[test]
    fn a_long_loop_is_found_and_a_short_one_is_not() {
        let song = |repeats: u32| {
            Vec::from_iter(
                (0..600).map(|at| vec![if (100..100 + repeats).contains(&at) { at % 3 } else { at + 3 }, at]),
            )
        };
        assert!(stuck(&song(260), 25.0).unwrap().to_string().contains("from 4 s"));
        assert_eq!(stuck(&song(240), 25.0), None);
    }
}
