//! The whole pipeline: it plans memory, loads the model's halves, and runs them in turn or side by side.

use std::sync::{Arc, mpsc};
use std::{fmt, thread};

use anyhow::{Result, anyhow, bail};
use m3_kernels::profile::Profile;
use m3_kernels::{Device, Precision};
use m3_quant::Weights;

use super::compose::Composer;
use super::event::{Event, Report, Stage, Times, timed};
use super::job::{Job, Probe};
use super::plan::{Plan, Residency};
use super::prompt::{Prompt, Tokenizer};
use super::recipe::{FORMAT, Recipe};
use super::render::Renderer;
use super::request::Request;
use super::studio::{Listener, Studio};

/// Free memory that a plan leaves alone, for the driver's own modules and graphs, or for the rest of the process.
const RESERVE: u64 = 192 << 20;

/// The error for a request that needs more memory than there is.
#[derive(Debug)]
pub struct DoesNotFit(pub String);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for DoesNotFit {}

/// The queues that compose and render.
#[derive(Clone)]
pub struct Devices {
    pub compose: Device,
    pub render: Device,
    /// Whether they are different cards. If not, `render` is a fork of `compose`.
    pub two_cards: bool,
    /// Whether to compose on a second thread while rendering, rather than in turn. The samples are the same.
    pub overlap: bool,
    /// The most memory to use on each.
    pub memory_limit: Option<u64>,
}

impl Devices {
    /// Two queues on one processor.
    pub fn on(device: Device) -> Result<Self> {
        let overlap = device.backend().is_asynchronous();
        Ok(Self { overlap, render: device.fork()?, compose: device, two_cards: false, memory_limit: None })
    }

    /// The same queues, with their work tallied in `profile`.
    pub fn profiled(self, profile: &Arc<Profile>) -> Self {
        Self { compose: self.compose.profiled(profile), render: self.render.profiled(profile), ..self }
    }

    fn available(&self, device: &Device) -> Result<Option<u64>> {
        let free = device.backend().free_bytes()?.map(|free| (free + device.live_bytes()).saturating_sub(RESERVE));
        Ok(free.into_iter().chain(self.memory_limit).min())
    }

    fn peak_bytes(&self) -> u64 {
        self.compose.peak_bytes() + if self.two_cards { self.render.peak_bytes() } else { 0 }
    }
}

/// One variant on its devices. Weights go to the devices when a request first needs them, and stay if they fit.
pub struct Engine {
    weights: Weights,
    tokenizer: Tokenizer,
    devices: Devices,
    composer: Option<Composer>,
    renderer: Option<Renderer>,
}

impl Engine {
    pub fn new(weights: Weights, devices: Devices) -> Result<Self> {
        Ok(Self { tokenizer: Tokenizer::load(&weights)?, weights, devices, composer: None, renderer: None })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn set_overlap(&mut self, overlap: bool) {
        self.devices.overlap = overlap;
    }

    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.tokenizer.prompt(&request.caption, &request.lyrics)
    }

    fn job<'a>(&self, request: &'a Request, probe: Probe<'a>) -> Result<Job<'a>> {
        Job::new(request, probe, self.weights.configs(), &self.tokenizer)
    }

    /// Also checks the request, and every tensor's name and shape.
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        self.plan_job(&self.job(request, Probe::default())?)
    }

    fn plan_job(&self, job: &Job) -> Result<Plan> {
        let devices = &self.devices;
        let (compose, render) = (devices.compose.dry_run(), devices.render.dry_run());
        Composer::load(&compose, &self.weights, &self.tokenizer)?.rehearse(job)?;
        Renderer::load(&render, &self.weights)?.rehearse(job)?;
        let available = [devices.available(&devices.compose)?, devices.available(&devices.render)?];
        Ok(Plan::new([compose.peak_bytes(), render.peak_bytes()], available, devices.two_cards))
    }

    /// The longest whole number of seconds at which a request would fit.
    pub fn longest_duration(&self, request: &Request) -> Result<Option<usize>> {
        let (mut job, mut range) = (self.job(request, Probe::default())?, 0..361usize);
        while range.len() > 1 {
            let seconds = range.start.midpoint(range.end);
            job.max_frames = ((seconds as f64 * job.geometry.frame_rate()) as usize).max(1);
            *if self.plan_job(&job)?.residency.is_some() { &mut range.start } else { &mut range.end } = seconds;
        }
        Ok((range.start > 0).then_some(range.start))
    }

    /// Why a request cannot run, and what would.
    pub fn refusal(&self, request: &Request, plan: &Plan) -> Result<String> {
        let shorter = self.longest_duration(request)?.map(|seconds| match request.settings.min_duration {
            Some(least) if least >= seconds as f64 => format!("--duration {seconds} would fit, without --min-duration"),
            _ => format!("--duration {seconds} would fit"),
        });
        let fewer = (request.takes > 1).then(|| "fewer --takes need less".to_owned());
        let smallest = "the smallest variant comes from `m3-convert --spec q4_0-depth-q4_k --slim-head`".to_owned();
        let cures: Vec<String> = [shorter, fewer, Some(smallest)].into_iter().flatten().collect();
        Ok(format!("not enough memory: variant {} {plan}; {}", self.weights.name(), cures.join("; ")))
    }

    pub fn generate(&mut self, request: &Request, probe: Probe, listener: &mut Listener) -> Result<Report> {
        let job = self.job(request, probe)?;
        let plan = self.plan_job(&job)?;
        let Some(residency) = plan.residency else { bail!(DoesNotFit(self.refusal(request, &plan)?)) };

        let mut listener = |event: Event| listener(event);
        let mut studio = Studio::new(&job, self.weights.configs(), |take| self.recipe(request, take), &mut listener);
        job.notices(self.weights.configs()).iter().try_for_each(|notice| studio.tell(Event::Notice(notice)))?;
        let composing = match residency {
            Residency::Resident => self.run_resident(&job, &mut studio)?,
            Residency::Staged => self.run_staged(&job, &mut studio)?,
        };
        let (songs, times, trace) = studio.finish();
        let times = Times { prefill_s: composing.prefill_s, ar_s: composing.ar_s, ..times };
        Ok(Report { songs, times, peak_bytes: self.devices.peak_bytes(), trace })
    }

    /// Takes a half of the model from its slot, or loads it.
    fn load<T>(studio: &mut Studio, half: usize, held: Option<T>, load: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(held) = held {
            return Ok(held);
        }
        studio.tell(Event::Progress { stage: Stage::Load, done: half, total: 2 })?;
        let loaded = timed(&mut studio.times.load_s, load)?;
        studio.tell(Event::Progress { stage: Stage::Load, done: half + 1, total: 2 })?;
        Ok(loaded)
    }

    fn composer(&mut self, studio: &mut Studio) -> Result<Composer> {
        let device = &self.devices.compose;
        let load =
            || Composer::load(device, &self.weights, &self.tokenizer).and_then(|half| device.finish().map(|()| half));
        Self::load(studio, 0, self.composer.take(), load)
    }

    fn renderer(&mut self, studio: &mut Studio) -> Result<Renderer> {
        let device = &self.devices.render;
        let load = || Renderer::load(device, &self.weights).and_then(|half| device.finish().map(|()| half));
        Self::load(studio, 1, self.renderer.take(), load)
    }

    fn run_staged(&mut self, job: &Job, studio: &mut Studio) -> Result<Times> {
        self.renderer = None;
        let times = self.composer(studio)?.compose(job, &mut |message| studio.accept(message))?;
        let renderer = self.renderer(studio)?;
        studio.render(&mut renderer.session(job)?, None)?;
        Ok(times)
    }

    fn run_resident(&mut self, job: &Job, studio: &mut Studio) -> Result<Times> {
        let mut composer = self.composer(studio)?;
        // The plan counts on this job's cache, which may be smaller than the last one's.
        composer.shrink()?;
        let renderer = self.renderer(studio)?;
        let composer = self.composer.insert(composer);
        let mut session = self.renderer.insert(renderer).session(job)?;

        if !self.devices.overlap {
            return composer
                .compose(job, &mut |message| studio.accept(message).and_then(|()| studio.render(&mut session, None)));
        }
        thread::scope(|scope| {
            let (outbox, inbox) = mpsc::channel();
            let worker = scope.spawn(move || {
                // If the inbox is gone the caller has stopped, and has an error of its own to return.
                let times =
                    composer.compose(job, &mut |message| outbox.send(Ok(message)).map_err(|_| anyhow!("stopped")));
                times.map_err(|error| outbox.send(Err(error))).unwrap_or_default()
            });
            for message in &inbox {
                studio.accept(message?)?;
                studio.render(&mut session, Some(&inbox))?;
            }
            Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn recipe(&self, request: &Request, take: usize) -> Recipe {
        let backend = self.devices.compose.backend();
        Recipe {
            m3_recipe: FORMAT,
            made_by: format!("m3 {}", env!("CARGO_PKG_VERSION")),
            caption: request.caption.clone(),
            lyrics: request.lyrics.clone(),
            settings: request.settings.clone(),
            seed: request.seed_of(take),
            noise_seed: request.noise_seed_of(take),
            variant: self.weights.name().to_owned(),
            files: self.weights.files().map(|file| (file.name.clone(), file.sha256.clone())).collect(),
            backend: backend.name().to_owned(),
            precision: if backend.precision() == Precision::Fast { "fast" } else { "exact" }.to_owned(),
            stop_reason: None,
            sample_format: None,
            normalize_db: None,
            audio_sha256: None,
            codes: Vec::new(),
        }
    }
}
