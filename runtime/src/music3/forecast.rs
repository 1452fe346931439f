//! The work that a song takes, counted from the sizes of the weights. A device's pace turns that into a time.

use anyhow::Result;
use m3_kernels::Work;
use m3_model::config::Vocoder;
use m3_model::{Component, Weights};

use super::job::Job;
use super::schedule;
use crate::arithmetic::DitArithmetic;

/// The length that is assumed of a song which the model may end at any time.
const USUAL_SECONDS: usize = 180;

pub struct Forecast {
    /// Of each take.
    pub seconds: f64,
    pub composing: Work,
    pub rendering: Work,
}

impl Forecast {
    pub(super) fn of(job: &Job, weights: &Weights) -> Result<Self> {
        let usual = job.bound.map_or(USUAL_SECONDS, |bound| bound.min(USUAL_SECONDS)).max(job.least_seconds());
        let job = &if job.is_open() { job.cut_at(usual) } else { job.clone() };
        let step = Step::of(weights)?;
        let mut composing = Work::default();
        for part in job.audition().iter().chain([job]) {
            let known = part.known().len();
            let rows = 2 * part.takes.len();
            let drawn = (part.steps() - known) as f64;
            let each = step.work(rows, part.prompt_len() + (known + part.steps()) / 2);
            composing.step_bytes += drawn * each.step_bytes;
            composing.step_flops += drawn * each.step_flops + known as f64 * step.row_flops;
            composing.bulk_flops += 2.0 * part.prompt_len() as f64 * step.token_flops;
        }
        let seconds = (job.steps() - 1) as f64 / job.geometry.frame_rate();
        Ok(Self { seconds, composing, rendering: rendering(job, weights)? })
    }
}

/// One step of the language model and the depth decoder.
#[derive(Clone, Copy)]
pub struct Step {
    weight_bytes: f64,
    /// Of one position of one row, in f16.
    cell_bytes: f64,
    row_flops: f64,
    /// The language model's share of those.
    token_flops: f64,
}

impl Step {
    pub fn of(weights: &Weights) -> Result<Self> {
        let model = &weights.configs().language_model;
        let codebooks = weights.configs().depth_decoder.num_codebooks as f64;
        let lm = Layers::of(weights, Component::LanguageModel, "model.layers.")?;
        let depth = Layers::of(weights, Component::DepthDecoder, "layers.")?;
        Ok(Self {
            // The depth decoder's first two tokens share a pass.
            weight_bytes: lm.bytes + (codebooks - 1.0) * depth.bytes,
            cell_bytes: (4 * model.num_hidden_layers * model.num_key_value_heads * model.head_dim) as f64,
            row_flops: lm.row_flops + codebooks * depth.row_flops,
            token_flops: lm.row_flops,
        })
    }

    pub fn work(&self, rows: usize, position: usize) -> Work {
        let step_bytes = self.weight_bytes + (rows * position) as f64 * self.cell_bytes;
        Work { step_bytes, step_flops: rows as f64 * self.row_flops, ..Work::default() }
    }
}

/// The matrices of a network's repeated layers, which are nearly all of its work.
#[derive(Default)]
struct Layers {
    bytes: f64,
    row_flops: f64,
}

impl Layers {
    fn of(weights: &Weights, component: Component, prefix: &str) -> Result<Self> {
        let mut layers = Self::default();
        for (name, shape) in weights.shapes(component).filter(|(name, _)| name.starts_with(prefix)) {
            if let [outputs, inputs] = shape {
                layers.bytes += weights.tensor(component, name)?.bytes().len() as f64;
                layers.row_flops += (2 * outputs * inputs) as f64;
            }
        }
        Ok(layers)
    }
}

fn rendering(job: &Job, weights: &Weights) -> Result<Work> {
    let dit = &weights.configs().transformer;
    let layers = Layers::of(weights, Component::Transformer, "transformer_blocks.")?;
    let pair_flops = (4 * dit.num_layers * dit.num_attention_heads * dit.attention_head_dim) as f64;
    let takes = job.request.takes as f64;
    let steps = schedule::steps(&job.request.settings);
    let rows = job.solver(&steps).map_or_else(|| schedule::rows(&steps), |solver| solver.fewest_rows());
    let frames = job.steps() - 1;
    let mut work = Work::default();
    for window in (0..job.geometry.count(frames)).map(|index| job.geometry.window(index, frames)) {
        let tokens = takes * (rows * window.latents) as f64;
        let is_int8 = job.arithmetic.dit == DitArithmetic::Int8;
        *if is_int8 { &mut work.int8_flops } else { &mut work.bulk_flops } += tokens * layers.row_flops;
        work.bulk_flops += tokens * window.latents as f64 * pair_flops;
        work.convolution_flops += takes * window.kept.len() as f64 * latent_flops(&weights.configs().vocoder);
    }
    Ok(work)
}

/// Of the vocoder's blocks, for both sides.
fn latent_flops(vocoder: &Vocoder) -> f64 {
    let mut width = vocoder.decoder_hidden_dim;
    let mut samples = 1;
    let mut products = 0;
    for ratio in &vocoder.upsampling_ratios {
        width /= 2;
        samples *= ratio;
        // Two taps of twice the width reach each sample, and three residual units have seven taps and one.
        products += samples * width * width * (2 * 2 + 3 * (7 + 1));
    }
    2.0 * 2.0 * products as f64
}
