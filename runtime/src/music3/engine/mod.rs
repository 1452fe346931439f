//! The whole pipeline: it loads the model's halves, and runs them in turn or side by side.

mod planning;

use std::sync::{Arc, mpsc};
use std::{slice, thread};

use anyhow::{Result, anyhow, ensure};
use m3_kernels::profile::Profile;
use m3_kernels::{Device, Precision};
use m3_message::{Kind, Message, message};
use m3_model::{Component, Weights};
use m3_quant::Tensor;

use super::adapters::AdapterCache;
use super::compose::{Composer, Room, Update};
use super::devices::Devices;
use super::event::{Event, Guarded, Listener, Report, Stage, alone, timed};
use super::forecast::Forecast;
use super::job::{Arithmetic, Job, Probe};
use super::lrc::SyncedLyrics;
use super::options::Settings;
use super::plan::{Plan, Residency};
use super::prompt::{Prompt, Tokenizer};
use super::recipe::{FORMAT, Recipe, StopReason};
use super::render::{Renderer, Sessions};
use super::render_job::RenderJob;
use super::render_queue::RenderQueue;
use super::request::Request;
use super::solver;
use crate::arithmetic::{Backend, DitArithmetic};
use crate::nn::Loader;
use crate::nn::dit::Dit;

/// One variant on its devices. Weights go to the devices when a request first needs them, and stay if they fit.
pub struct Engine {
    weights: Weights,
    tokenizer: Arc<Tokenizer>,
    devices: Devices,
    adapters: AdapterCache,
    composer: Option<Composer>,
    renderer: Option<Renderer>,
    /// The bytes that seemed dependable and were not, as runs that ran out of memory have shown.
    overstated_bytes: u64,
}

impl Engine {
    pub fn new(weights: Weights, devices: Devices) -> Result<Self> {
        Ok(Self::with_tokenizer(Tokenizer::load(&weights)?.into(), weights, devices))
    }

    /// The weights' own, which is slow to load.
    pub fn with_tokenizer(tokenizer: Arc<Tokenizer>, weights: Weights, devices: Devices) -> Self {
        Self {
            tokenizer,
            weights,
            devices,
            adapters: AdapterCache::default(),
            composer: None,
            renderer: None,
            overstated_bytes: 0,
        }
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Tallies each op of later requests in `profile`. The halves then take turns, so that each op has the device to itself.
    pub fn profile(&mut self, profile: &Arc<Profile>) {
        self.devices = Devices { overlap: false, ..self.devices.clone().profiled(profile) };
        (self.composer, self.renderer) = (None, None);
    }

    /// Puts another tensor in one's place. The half that has it is loaded again when it is next needed.
    pub fn replace(&mut self, component: Component, name: &str, tensor: Tensor) {
        self.weights.insert(component, name, tensor);
        match component {
            Component::LanguageModel | Component::DepthDecoder => self.composer = None,
            Component::Transformer => self.renderer = None,
            _ => (self.composer, self.renderer) = (None, None),
        }
    }

    pub fn set_overlap(&mut self, overlap: bool) {
        self.devices.overlap = overlap;
    }

    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.tokenizer.prompt(&request.caption, &request.lyrics, request.literal_lyrics)
    }

    /// `Auto` never looks at the memory, so that staged and resident songs are the same.
    fn arithmetic(&self, request: &Request) -> Arithmetic {
        let Devices { render, dit_arithmetic, kv_type, .. } = &self.devices;
        let dit = match request.dit_arithmetic.unwrap_or(*dit_arithmetic) {
            DitArithmetic::Auto => {
                let model = Loader::new(render, &self.weights, Component::Transformer);
                let gains = render.precision() == Precision::Fast
                    && render.backend().capabilities().arithmetic.int8_is_faster
                    && Dit::suits_int8(&model, &self.weights.configs().transformer);
                if gains { DitArithmetic::Int8 } else { DitArithmetic::Stored }
            }
            chosen => chosen,
        };
        Arithmetic { dit, kv_type: request.kv_type.unwrap_or(*kv_type) }
    }

    /// A batch in groups of the same arithmetic and adapters, which run in turn.
    fn groups<T>(&self, mut batch: Vec<T>, request: impl Fn(&T) -> &Request) -> Vec<Vec<T>> {
        let mut groups = Vec::new();
        let key = |item: &T| (self.arithmetic(request(item)), request(item).adapters.clone());
        while let Some(first) = batch.first().map(key) {
            groups.push(batch.extract_if(.., |item| key(item) == first).collect());
        }
        groups
    }

    fn job<'a>(&self, index: usize, request: &'a Request, probe: Probe<'a>) -> Result<Job<'a>> {
        request.validate()?;
        let overlays = self.adapters.bind(request, &self.weights, &self.tokenizer)?;
        let tolerance = self.step_tolerance(&request.settings);
        Job::new(index, request, probe, (self.arithmetic(request), tolerance), overlays, &self.weights, &self.tokenizer)
    }

    /// By default it is below the error that the variant has anyway, unless that is less than q8_0's.
    fn step_tolerance(&self, settings: &Settings) -> f64 {
        let model = Loader::new(&self.devices.render, &self.weights, Component::Transformer);
        match settings.step_tolerance {
            _ if settings.uncond_interval > 1 => 0.0,
            Some(tolerance) => tolerance,
            None if self.devices.render.precision() == Precision::Exact => 0.0,
            None if Dit::is_coarse(&model, &self.weights.configs().transformer) => solver::COARSE_TOLERANCE,
            None => solver::TOLERANCE,
        }
    }

    /// The work of a request. A song whose length is open is taken to be of a usual one, if memory allows.
    pub fn forecast(&self, request: &Request) -> Result<Forecast> {
        let mut job = self.job(0, request, Probe::default())?;
        self.fit(slice::from_mut(&mut job))?;
        Forecast::of(&job, &self.weights)
    }

    pub fn generate(
        &mut self,
        request: &Request,
        probe: Probe,
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<Report> {
        alone(listener, |listener| self.run(vec![(request, probe, listener)]))
    }

    /// Composes a request and renders nothing, for calibration. `progress` hears the stage, what is done, and the total.
    pub fn compose(&mut self, request: &Request, mut progress: impl FnMut(Stage, usize, usize)) -> Result<()> {
        let mut jobs = [self.job(0, request, Probe::default())?];
        let room = self.plan_that_fits(&mut jobs)?.room;
        let (mut composer, mut outcome) = (self.composer_alone(&jobs[0])?, Ok(()));
        let mut steps = 0..;
        composer.compose(&jobs, room, &mut |_, update| {
            match update {
                Update::Progress { stage, done, total } => progress(stage, done, total),
                Update::Step { .. } => {
                    steps.next().into_iter().for_each(|done| progress(Stage::Compose, done, jobs[0].max_frames))
                }
                Update::Failed(error) => outcome = Err(error),
                _ => {}
            }
            Ok(())
        })?;
        outcome.and(self.weights.watch().check())
    }

    /// Takes the composer, with the renderer out of its way.
    fn composer_alone(&mut self, job: &Job) -> Result<Composer> {
        self.renderer = None;
        let held = self.composer.take().filter(|composer| composer.overlay == job.overlays.lm);
        held.map_or_else(|| Composer::load(&self.devices.compose, &self.weights, &self.tokenizer, &job.overlays.lm), Ok)
    }

    pub fn sync_lyrics(
        &mut self,
        recipe: &Recipe,
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<SyncedLyrics> {
        self.watch_lyrics(recipe, listener).map(|(lyrics, _)| lyrics)
    }

    /// Also returns the attention that the times come from, `[frames, lyric tokens]`.
    pub fn watch_lyrics(
        &mut self,
        recipe: &Recipe,
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<(SyncedLyrics, Vec<f32>)> {
        ensure!(recipe.stop_reason.is_some(), message!(Invalid, "the recipe's song is not finished; render it first"));
        let request = Request { lrc: true, ..recipe.replay() };
        let mut job = self.job(0, &request, Probe::default())?;
        let room = self.plan_that_fits(slice::from_mut(&mut job))?.room;
        let aligner = job.aligner.as_ref().expect("for lrc");
        let progress = |done, total| listener(Event::Progress { stage: Stage::Lyrics, done, total });
        let composer = self.composer_alone(&job)?;
        let attention = self.composer.insert(composer).attention(&job, aligner, job.known(), room, progress)?;
        self.weights.watch().check()?;
        Ok((aligner.align(&attention, recipe.stop_reason == Some(StopReason::End), &job.geometry), attention))
    }

    pub fn generate_batch(&mut self, batch: &mut [(Request, impl Listener)]) {
        let batch = batch.iter_mut().map(|(request, listener)| (&*request, Probe::default(), listener as _));
        self.groups(batch.collect(), |(request, ..)| request).into_iter().for_each(|group| self.run(group));
    }

    /// The requests have the same arithmetic and adapters.
    fn run(&mut self, batch: Vec<(&Request, Probe, &mut dyn Listener)>) {
        let files = self.weights.watch();
        let (mut jobs, mut listeners) = (Vec::new(), Vec::new());
        for (request, probe, listener) in batch {
            match self.job(jobs.len(), request, probe) {
                Ok(job) => {
                    jobs.push(job);
                    listeners.push(Guarded { files: &files, listener });
                }
                Err(error) => listener.outcome(Err(error)),
            }
        }
        let plan = self.plan_that_fits(&mut jobs);
        let queue = jobs.iter().zip(&mut listeners).map(|(job, listener)| {
            RenderJob::new(job, self.weights.configs(), |take| self.recipe(job, take), listener)
        });
        let mut queue = RenderQueue::new(queue, self.devices.clone());
        let result = plan.and_then(|plan| {
            queue.each(|rendering| rendering.tell_notices(self.weights.configs()))?;
            let Job { arithmetic, overlays, .. } = &jobs[0];
            self.composer.take_if(|composer| composer.overlay != overlays.lm);
            self.renderer.take_if(|renderer| renderer.arithmetic != arithmetic.dit || renderer.overlay != overlays.dit);
            match plan.residency {
                Some(Residency::Resident) if self.devices.two_cards => self.run_resident(&jobs, plan.room, &mut queue),
                Some(Residency::Resident) => self.run_resident_or_staged(&jobs, &plan, &mut queue),
                _ => self.run_staged(&jobs, plan.room, &mut queue),
            }
        });
        if let Err(error) = result {
            queue.fail(error);
        }
    }

    /// Takes a half of the model from its slot, or loads it.
    fn load<T>(queue: &mut RenderQueue, half: usize, held: Option<T>, load: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(held) = held {
            return Ok(held);
        }
        let mut seconds = 0.0;
        queue.tell_loaded(half, seconds)?;
        let loaded = timed(&mut seconds, load)?;
        queue.tell_loaded(half + 1, seconds)?;
        Ok(loaded)
    }

    fn composer(&mut self, jobs: &[Job], queue: &mut RenderQueue) -> Result<Composer> {
        let device = &self.devices.compose;
        let load = || {
            Composer::load(device, &self.weights, &self.tokenizer, &jobs[0].overlays.lm)
                .and_then(|half| device.finish().map(|()| half))
        };
        Self::load(queue, 0, self.composer.take(), load)
    }

    fn renderer<'a>(
        slot: &'a mut Option<Renderer>,
        device: &Device,
        weights: &Weights,
        jobs: &[Job],
        queue: &mut RenderQueue,
    ) -> Result<&'a Renderer> {
        let load = || Renderer::load(device, weights, &jobs[0]).and_then(|half| device.finish().map(|()| half));
        let renderer = Self::load(queue, 1, slot.take(), load)?;
        Ok(slot.insert(renderer))
    }

    fn run_staged(&mut self, jobs: &[Job], room: Room, queue: &mut RenderQueue) -> Result<()> {
        self.renderer = None;
        self.composer(jobs, queue)?.compose(jobs, room, &mut |job, update| {
            queue.accept(job.index, update);
            job.ensure_wanted()
        })?;
        let mut slot = None;
        let renderer = Self::renderer(&mut slot, &self.devices.render, &self.weights, jobs, queue)?;
        queue.render(&mut Sessions::new(renderer), None);
        Ok(())
    }

    /// If memory runs out, the jobs are composed again with the renderer out of the way. They draw the same codes, so
    /// each goes on from the window that it had reached.
    fn run_resident_or_staged(&mut self, jobs: &[Job], plan: &Plan, queue: &mut RenderQueue) -> Result<()> {
        queue.pause_on_shortage();
        let result = self.run_resident(jobs, plan.room, queue);
        if !queue.is_paused() && !result.as_ref().is_err_and(|error| Message::kind_of(error) == Some(Kind::OutOfMemory))
        {
            return result;
        }
        // Later requests of this size are staged from the start, until more memory is free.
        self.overstated_bytes += self.dependable()?.map_or(0, |bytes| (bytes + 1).saturating_sub(plan.peak_bytes()));
        queue.restart(jobs)?;
        // The same room, so that the codes are the same even where a driver's rounding depends on the rows in a pass.
        self.run_staged(jobs, plan.room, queue)
    }

    fn run_resident(&mut self, jobs: &[Job], room: Room, queue: &mut RenderQueue) -> Result<()> {
        let mut composer = self.composer(jobs, queue)?;
        // The plan counts on this batch's cache, which may be smaller than the last one's.
        composer.shrink()?;
        let composer = self.composer.insert(composer);
        let (device, weights) = (&self.devices.render, &self.weights);

        if !self.devices.overlap {
            // The renderer waits for the first window, so that the prompt need not wait for it.
            let (mut slot, mut sessions) = (Some(&mut self.renderer), None);
            return composer.compose(jobs, room, &mut |job, update| {
                queue.accept(job.index, update);
                if let Some(slot) = slot.take_if(|_| queue.has_window()) {
                    sessions = Some(Sessions::new(Self::renderer(slot, device, weights, jobs, queue)?));
                }
                sessions.iter_mut().for_each(|sessions| queue.render(sessions, None));
                ensure!(!queue.is_paused(), "stopped");
                job.ensure_wanted()
            });
        }
        let mut sessions = Sessions::new(Self::renderer(&mut self.renderer, device, weights, jobs, queue)?);
        queue.each(|rendering| {
            rendering.overlaps = true;
            Ok(())
        })?;
        thread::scope(|scope| {
            let (outbox, inbox) = mpsc::channel::<(usize, Update)>();
            let worker = scope.spawn(move || {
                composer.compose(jobs, room, &mut |job, update| {
                    // The inbox is gone if memory has run out, or a listener has panicked.
                    outbox.send((job.index, update)).map_err(|_| anyhow!("stopped"))?;
                    job.ensure_wanted()
                })
            });
            for (job, update) in &inbox {
                queue.accept(job, update);
                queue.render(&mut sessions, Some(&inbox));
                if queue.is_paused() {
                    break;
                }
            }
            drop(inbox);
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn recipe(&self, job: &Job, take: usize) -> Recipe {
        let Job { request, arithmetic, overlays, earlier_text, .. } = job;
        Recipe {
            m3_recipe: FORMAT,
            made_by: format!("m3 {}", env!("CARGO_PKG_VERSION")),
            caption: request.caption.clone(),
            lyrics: request.lyrics.clone(),
            literal_lyrics: request.literal_lyrics,
            earlier_text: earlier_text.iter().map(|(text, _)| text.clone()).collect(),
            settings: Settings { step_tolerance: Some(job.step_tolerance), ..request.settings.clone() },
            seed: request.seed_of(take),
            noise_seed: request.noise_seed_of(take),
            variant: self.weights.name().to_owned(),
            files: self.weights.files().map(|file| (file.name.clone(), file.sha256.clone())).collect(),
            hub: self.weights.hub_address(),
            adapters: overlays.records.clone(),
            backend: Backend::of(&self.devices.compose),
            precision: self.devices.compose.precision(),
            dit_arithmetic: Some(arithmetic.dit),
            kv_type: Some(arithmetic.kv_type),
            stop_reason: None,
            sample_format: None,
            normalize_db: None,
            audio_sha256: None,
            sample_rate: None,
            loudness_lufs: None,
            true_peak_db: None,
            tags: None,
            order_sha256: None,
            codes: Vec::new(),
        }
    }
}
