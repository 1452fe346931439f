//! Rendering: the condition encoder, the DiT and the vocoder turn one window of frames into audio.

use std::ops::Range;

use anyhow::Result;
use m3_kernels::ops::Blend;
use m3_kernels::{Device, Prepared, Program, View, Workload};
use m3_model::{Component, Configs, Weights};

use super::event::non_finite;
use super::job::Job;
use super::schedule::{self, Step};
use super::solver::{Run, Solver};
use super::windows::Window;
use crate::arithmetic::DitArithmetic;
use crate::nn::condition::{Encoder, nearest_frame};
use crate::nn::dit::{self, Dit};
use crate::nn::overlay::Overlay;
use crate::nn::{Loader, dac};

/// The share of its noise that a pinned latent keeps at time 1, in the reference.
const LEAST_NOISE: f64 = 1e-6;

const VOCODER_NAMES: dac::Names = dac::Names {
    projection: "dec_in_proj",
    first: "conv_in",
    blocks: "blocks",
    last_snake: "snake_out",
    last: "conv_out",
};

pub struct Renderer {
    device: Device,
    configs: Configs,
    pub arithmetic: DitArithmetic,
    pub overlay: Overlay,
    encoder: Encoder,
    dit: Dit,
    vocoder: dac::Decoder,
}

/// What a window hands to the next: some of its latents, and their share of the condition.
#[derive(Default)]
pub struct Overlap {
    latents: Vec<f32>,
    share: Vec<f32>,
}

/// A window's latents, `[latents, channels]`, and the rows that went through the DiT for them.
pub struct Denoised {
    pub latents: Vec<f32>,
    pub rows: usize,
}

/// Hears how many of a window's steps are done.
type OnStep<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// One job's buffers, sized for its longest window, and the programs for the last window's shape.
pub struct Session<'a> {
    renderer: &'a Renderer,
    guidance: f32,
    /// `[frames, condition_hidden_dim]`
    mixed: View,
    /// `[frames, input_width]`, both: the condition behind zeros, and room for what the first layer makes of it.
    padded: View,
    between: View,
    /// `[frames, hidden]`: the condition's share of the DiT's input, before it is stretched to the latents.
    frame_share: View,
    /// `[latents, hidden]`
    share: View,
    /// `[latents, channels]`, all four. The first two hold the pinned latents' noise, and their target.
    pins: [View; 2],
    latents: View,
    difference: View,
    velocities: View,
    times: View,
    /// Pairs of weights: of the pin, of the difference of the rows, and then three of the Euler step.
    weights: View,
    dit: dit::Workspace,
    vocoder: [View; 2],
    /// `[2 * samples, 1]`
    audio: View,
    conditioning: Cached<usize>,
    /// With the conditional row alone, and with both.
    stepping: [Cached<(usize, usize)>; 2],
    decoding: Cached<(usize, Range<usize>)>,
}

/// The session of the job that rendered last. Jobs that take turns get a new one each time: that is quick beside a
/// window, needs the memory of only one, and leaves nothing of one job for the next to read.
pub struct Sessions<'a> {
    renderer: &'a Renderer,
    last: Option<(usize, Session<'a>)>,
}

impl<'a> Sessions<'a> {
    pub fn new(renderer: &'a Renderer) -> Self {
        Self { renderer, last: None }
    }

    pub fn of(&mut self, job: &Job) -> Result<&mut Session<'a>> {
        let last = self.last.take().filter(|(index, _)| *index == job.index);
        let session = last.map_or_else(|| self.renderer.session(job), |(_, session)| Ok(session))?;
        Ok(&mut self.last.insert((job.index, session)).1)
    }
}

/// The program for the last shape that was asked for. Most windows have the same shape.
struct Cached<Shape>(Option<(Shape, Prepared)>);

impl<Shape: PartialEq> Cached<Shape> {
    fn run(&mut self, device: &Device, shape: Shape, record: impl FnOnce(&mut Program)) -> Result<()> {
        let prepared = match self.0.take().filter(|(known, _)| *known == shape) {
            Some((_, prepared)) => prepared,
            None => {
                let mut program = Program::new(Workload::Bulk);
                record(&mut program);
                device.prepare(program)?
            }
        };
        self.0.insert((shape, prepared)).1.run()
    }
}

impl Renderer {
    pub fn load(device: &Device, weights: &Weights, job: &Job) -> Result<Self> {
        let (arithmetic, overlay) = (job.arithmetic.dit, &job.overlays.dit);
        let (configs, loader) = (weights.configs(), |component| Loader::new(device, weights, component));
        Ok(Self {
            device: device.clone(),
            configs: configs.clone(),
            arithmetic,
            overlay: overlay.clone(),
            encoder: Encoder::load(&loader(Component::ConditionEncoder))?,
            dit: Dit::load(
                &loader(Component::Transformer).with_overlay(overlay),
                &configs.transformer,
                arithmetic == DitArithmetic::Int8,
            )?,
            vocoder: dac::Decoder::load(
                &loader(Component::Vocoder),
                &VOCODER_NAMES,
                &configs.vocoder.upsampling_ratios,
            )?,
        })
    }

    fn session(&self, job: &Job) -> Result<Session<'_>> {
        let (device, dit, config) = (&self.device, &self.dit, &self.configs.transformer);
        let Window { frames, latents, .. } = job.geometry.window(0, job.steps() - 1);
        let per_frame = |width| device.buffer(frames.len(), width);
        let per_latent = || device.buffer(latents, config.in_channels);
        Ok(Session {
            renderer: self,
            guidance: job.request.settings.guidance,
            mixed: per_frame(self.configs.condition_encoder.condition_hidden_dim)?,
            padded: per_frame(dit.input_width())?,
            between: per_frame(dit.input_width())?,
            frame_share: per_frame(dit.hidden())?,
            share: device.buffer(latents, dit.hidden())?,
            pins: [per_latent()?, per_latent()?],
            latents: per_latent()?,
            difference: per_latent()?,
            velocities: device.buffer(2 * (1 + latents), config.in_channels)?,
            times: device.buffer(2, config.fourier_embedding_dim)?,
            weights: device.buffer(1, 7)?,
            dit: dit.workspace(device, latents)?,
            vocoder: self.vocoder.workspace(device, latents)?,
            audio: device.buffer(2 * latents * job.geometry.samples_per_latent(), 1)?,
            conditioning: Cached(None),
            stepping: [Cached(None), Cached(None)],
            decoding: Cached(None),
        })
    }

    /// Allocates and prepares what a job's longest window needs, for a dry run to count.
    pub fn rehearse(&self, job: &Job) -> Result<()> {
        let (mut session, window) = (self.session(job)?, job.geometry.window(0, job.steps() - 1));
        session.condition(&window, &vec![0.0; session.mixed.words()])?;
        let mut steps = schedule::steps(&job.request.settings);
        if job.solver(&steps).is_some_and(|solver| solver.fewest_rows() < schedule::rows(&steps)) {
            steps.push(Step { both_rows: false, ..steps[0] });
        }
        steps.sort_by_key(|step| step.both_rows);
        steps.dedup_by_key(|step| step.both_rows);
        steps.into_iter().try_for_each(|step| session.step(step, window.latents, 0))?;
        session.decode(&window, &vec![0.0; session.latents.words()]).map(drop)
    }
}

impl Session<'_> {
    /// From a window's mixed states and noise to its latents.
    pub fn denoise(
        &mut self,
        job: &Job,
        window: &Window,
        frames: &[f32],
        noise: &[f32],
        overlap: &mut Overlap,
        on_step: OnStep,
    ) -> Result<Denoised> {
        let device = &self.renderer.device;
        let (channels, hidden) = (self.latents.cols, self.share.cols);
        let pinned = overlap.latents.len() / channels;

        let mut share = self.condition(window, frames)?;
        share[..pinned * hidden].copy_from_slice(&overlap.share);
        device.write(&self.share.slice_rows(0..window.latents), &share)?;
        device.write(&self.latents.slice_rows(0..window.latents), noise)?;
        if pinned > 0 {
            device.write(&self.pins[0].slice_rows(0..pinned), &noise[..pinned * channels])?;
            device.write(&self.pins[1].slice_rows(0..pinned), &overlap.latents)?;
        }

        let steps = schedule::steps(&job.request.settings);
        let mut denoised = match job.solver(&steps) {
            Some(solver) => self.solve(&solver, &noise[pinned * channels..], pinned..window.latents, on_step)?,
            None => self.run_every_step(&steps, pinned..window.latents, on_step)?,
        };
        denoised.latents.splice(..0, overlap.latents.iter().copied());
        let rows = |values: &[f32], width: usize| {
            values[window.handed_on.start * width..window.handed_on.end * width].to_vec()
        };
        *overlap = Overlap { latents: rows(&denoised.latents, channels), share: rows(&share, hidden) };
        Ok(denoised)
    }

    /// Gives the latents that are `free`, and so not pinned.
    fn run_every_step(&mut self, steps: &[Step], free: Range<usize>, on_step: OnStep) -> Result<Denoised> {
        let mut latents = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            self.step(*step, free.end, free.start)?;
            // A step takes far longer than this read, and a bad one should not cost the rest.
            latents = read_finite(&self.renderer.device, &self.latents.slice_rows(free.clone()), "DiT")?;
            on_step(index + 1)?;
        }
        Ok(Denoised { latents, rows: schedule::rows(steps) })
    }

    /// Likewise. The solver takes a step's velocities, and has no use for the latents that the device makes of them.
    fn solve(&mut self, solver: &Solver, noise: &[f32], free: Range<usize>, on_step: OnStep) -> Result<Denoised> {
        let device = &self.renderer.device;
        let mut rows = 0;
        let mut done = 0;
        let latents = solver.solve(noise, |Run { index, latents, is_guided }| {
            device.write(&self.latents.slice_rows(free.clone()), latents)?;
            self.step(Step { both_rows: is_guided, ..solver.steps[index] }, free.end, free.start)?;
            let mut terms =
                vec![read_finite(device, &self.velocities.slice_rows(1 + free.start..1 + free.end), "DiT")?];
            if is_guided {
                let difference = read_finite(device, &self.difference.slice_rows(free.clone()), "DiT")?;
                terms.push(difference.into_iter().map(|value| (self.guidance - 1.0) * value).collect());
            }
            rows += terms.len();
            // The solver may go back.
            done = done.max(index + 1);
            on_step(done).map(|()| terms)
        })?;
        Ok(Denoised { latents, rows })
    }

    /// The condition's share of the DiT's input, `[latents, hidden]`.
    fn condition(&mut self, window: &Window, mixed: &[f32]) -> Result<Vec<f32>> {
        let Renderer { device, encoder, dit, .. } = self.renderer;
        let frames = window.frames.len();
        let [input, padded, between, share] =
            [&self.mixed, &self.padded, &self.between, &self.frame_share].map(|view| view.slice_rows(0..frames));
        device.write(&input, mixed)?;
        self.conditioning.run(device, frames, |program| {
            program.enter("condition");
            encoder.forward(program, &input, &padded.slice_cols(2 * self.latents.cols..padded.cols));
            dit.condition_share(program, &padded, &between, &share);
        })?;
        read_finite(device, &padded, "condition encoder")?;
        let values = read_finite(device, &share, "DiT")?;
        let row = |latent| &values[nearest_frame(latent, window.latents, frames) * share.cols..][..share.cols];
        Ok(Vec::from_iter((0..window.latents).map(row)).concat())
    }

    fn step(&mut self, Step { time, length, both_rows }: Step, latents: usize, pinned: usize) -> Result<()> {
        let Renderer { device, dit, .. } = self.renderer;
        let noise_left = 1.0 - (1.0 - LEAST_NOISE) as f32 * time;
        device.write(&self.weights, &[noise_left, time, 1.0, -1.0, 1.0, length, length * (self.guidance - 1.0)])?;
        device.write(&self.times, &dit.time_features(time).repeat(2))?;
        self.stepping[usize::from(both_rows)].run(device, (latents, pinned), |program| {
            program.enter("DiT");
            let blend = |terms: Vec<View>, first_weight: usize, output: &View| {
                let weights = self.weights.slice_cols(first_weight..first_weight + terms.len());
                Blend { terms, weights, output: output.clone() }
            };
            let [x, share, difference] =
                [&self.latents, &self.share, &self.difference].map(|view| view.slice_rows(0..latents));
            if pinned > 0 {
                let pins = self.pins.iter().map(|view| view.slice_rows(0..pinned));
                program.push(blend(pins.collect(), 0, &x.slice_rows(0..pinned)));
            }
            let inputs = dit::Inputs {
                latents: &x,
                share: &share,
                times: &self.times.slice_rows(0..1 + usize::from(both_rows)),
            };
            let velocities = dit.forward(program, &inputs, &self.dit, &self.velocities);
            if both_rows {
                program.push(blend(velocities.clone(), 2, &difference));
            }
            // The guided velocity is conditional + (guidance - 1) * (conditional - unconditional).
            program.push(blend(vec![x.clone(), velocities[0].clone(), difference], 4, &x));
        })
    }

    /// The audio of a window's kept span: left and right in turn.
    pub fn decode(&mut self, window: &Window, latents: &[f32]) -> Result<Vec<f32>> {
        let Renderer { device, vocoder, configs, .. } = self.renderer;
        let hop = configs.condition_encoder.output_hop_length;
        let samples = window.kept.start * hop..window.kept.end * hop;
        let (input, audio) = (self.latents.slice_rows(0..window.latents), self.audio.slice_rows(0..2 * samples.len()));
        device.write(&input, latents)?;
        self.decoding.run(device, (window.latents, window.kept.clone()), |program| {
            program.enter("vocoder");
            // Each half of the channels is one side of the stereo image.
            for (side, channels) in [0..input.cols / 2, input.cols / 2..input.cols].into_iter().enumerate() {
                vocoder.forward(
                    program,
                    &input.slice_cols(channels),
                    samples.clone(),
                    &self.vocoder,
                    &audio.every(side, 2),
                );
            }
        })?;
        // The tanh comes after the check, because it would make a full-scale sample of an infinity.
        Ok(read_finite(device, &audio, "vocoder")?.into_iter().map(f32::tanh).collect())
    }
}

fn read_finite(device: &Device, view: &View, stage: &str) -> Result<Vec<f32>> {
    let values: Vec<f32> = device.read(view)?;
    if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err(non_finite(stage)) }
}
