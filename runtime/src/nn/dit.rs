//! The flow-matching DiT: from noisy latents, a time and a condition to a velocity.
//!
//! The reference's input layer is `proj_in((1 + preprocess_conv) [latents, zeros, condition])`. That is linear, so it
//! splits in two. The latents' share folds into one narrow matrix. The condition's share is constant through a window
//! and zero for the unconditional row, so it is computed once, before the condition is stretched to the latent rate.

use std::f32::consts::TAU;

use anyhow::Result;
use m3_kernels::ops::{Activation, Linear, MAX_INT8_INPUTS, Projection, Span};
use m3_kernels::{Cache, Device, Program, View};
use m3_model::config::Transformer;
use m3_quant::Tensor;
use rayon::prelude::*;

use super::Loader;
use super::stack::{Block, Context, Scratch, Stack, rope};

/// In no config: the reference fixes them.
const EPS: f32 = 1e-5;
const ROPE_THETA: f64 = 10_000.0;

pub struct Dit {
    stack: Stack,
    rotary_dim: usize,
    frequencies: Vec<f32>,
    time_embed: [Projection; 2],
    preprocess: Projection,
    proj_in: Projection,
    latents_in: Projection,
    proj_out: Projection,
    postprocess: Projection,
}

/// The DiT's working memory, for up to some number of latents.
pub struct Workspace {
    time: View,
    x: View,
    projected: View,
    scratch: Scratch,
    cache: Cache,
    spans: View,
    rope: View,
}

/// What one forward pass reads.
pub struct Inputs<'a> {
    /// `[latents, channels]`
    pub latents: &'a View,
    /// `[latents, hidden]`: the condition's share, stretched to the latent rate.
    pub share: &'a View,
    /// `[1 or 2, fourier_embedding_dim]`: [`Dit::time_features`], for each row to run. The second is unconditional.
    pub times: &'a View,
}

impl Dit {
    fn block_matrices(model: &Loader, config: &Transformer) -> Vec<Tensor> {
        let names = ["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff_in", "ff_out"];
        let blocks = (0..config.num_layers).map(|index| model.at("transformer_blocks").at(index));
        blocks.flat_map(|block| names.map(|name| block.at(name).tensor("weight"))).flatten().collect()
    }

    /// Whether most of the blocks' weights are quantized, and all are narrow enough for int8.
    pub fn suits_int8(model: &Loader, config: &Transformer) -> bool {
        let matrices = Self::block_matrices(model, config);
        matrices.iter().all(|matrix| matrix.shape()[1] <= MAX_INT8_INPUTS)
            && holds_for_most(&matrices, |matrix| matrix.dtype().is_quantized())
    }

    /// Whether most of the blocks' weights have under 6 bits.
    pub fn is_coarse(model: &Loader, config: &Transformer) -> bool {
        holds_for_most(&Self::block_matrices(model, config), |matrix| 8 * matrix.bytes().len() < 6 * weights_of(matrix))
    }

    /// With `int8`, the blocks multiply in int8. The layers before and after them never do.
    pub fn load(model: &Loader, config: &Transformer, int8: bool) -> Result<Self> {
        let channels = config.in_channels;
        let hidden = config.num_attention_heads * config.attention_head_dim;
        let block = |index: usize| {
            let block = model.at("transformer_blocks").at(index).with_int8(int8);
            let attention = |name| block.at("attn").layer(name);
            // Unlike the language model's, this gate is the second half.
            let [up, gate] = block.split_layer("ff_in")?;
            Ok(Block {
                attention_norm: block.layer_norm("norm1", EPS)?,
                qkv: [attention("to_q")?, attention("to_k")?, attention("to_v")?],
                qk_norm: None,
                attention_out: attention("to_out.0")?,
                mlp_norm: block.layer_norm("norm2", EPS)?,
                gate_up: [gate, up],
                down: block.layer("ff_out")?,
            })
        };
        let blocks = (0..config.num_layers).map(block).collect::<Result<_>>()?;

        let pointwise = |name| model.tensor(name).map(|conv| conv.reshape(&conv.shape()[..2]));
        let preprocess = pointwise("preprocess_conv.weight")?;
        let proj_in = model.tensor("proj_in.weight")?;
        let latents_in =
            model.device.derived_matrix(hidden, channels, || fold_input(&proj_in, &preprocess, channels))?;
        Ok(Self {
            stack: Stack::new(blocks, config.attention_head_dim, false),
            rotary_dim: config.rotary_dim,
            frequencies: model.tensor("time_proj.weight")?.to_f32(),
            time_embed: [model.biased_linear("time_embed.linear_1")?, model.biased_linear("time_embed.linear_2")?],
            preprocess: model.projection("preprocess_conv", preprocess)?,
            proj_in: model.projection("proj_in", proj_in)?,
            latents_in: Projection { matrix: latents_in, bias: None },
            proj_out: model.linear("proj_out")?,
            postprocess: model.projection("postprocess_conv", pointwise("postprocess_conv.weight")?)?,
        })
    }

    pub fn hidden(&self) -> usize {
        self.proj_in.matrix.outputs
    }

    /// The width of `[latents, zeros, condition]`.
    pub fn input_width(&self) -> usize {
        self.proj_in.matrix.inputs
    }

    pub fn workspace(&self, device: &Device, latents: usize) -> Result<Workspace> {
        let tokens = 1 + latents;
        Ok(Workspace {
            time: device.buffer(2, self.hidden())?,
            x: device.buffer(2 * tokens, self.hidden())?,
            projected: device.buffer(2 * tokens, self.proj_out.matrix.outputs)?,
            scratch: self.stack.scratch(device, 2 * tokens)?,
            cache: self.stack.cache(device, 2 * tokens)?,
            spans: device.upload(&[Span::own(0, 0), Span::own(tokens, 0)], Span::WORDS)?,
            rope: rope(device, tokens, self.rotary_dim, ROPE_THETA)?,
        })
    }

    /// The Fourier features of a time: 0 is noise, 1 is data.
    pub fn time_features(&self, time: f32) -> Vec<f32> {
        let angles = self.frequencies.iter().map(|frequency| TAU * time * frequency);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
    }

    /// The input layer on rows `[zeros, zeros, condition]`. `between` has their shape.
    pub fn condition_share(&self, program: &mut Program, padded: &View, between: &View, share: &View) {
        program.push(Linear::new(padded, [&self.preprocess], between).plus(padded));
        program.push(Linear::new(between, [&self.proj_in], share));
    }

    /// Returns each row's velocity, `[latents, channels]`, in `output`, which has room for `2 * (1 + latents)` rows. The
    /// first starts at its row 1.
    pub fn forward(&self, program: &mut Program, inputs: &Inputs, work: &Workspace, output: &View) -> Vec<View> {
        let (rows, tokens) = (inputs.times.rows, 1 + inputs.latents.rows);
        let [x, projected, output] = [&work.x, &work.projected, output].map(|view| view.slice_rows(0..rows * tokens));
        // The time is one more token, ahead of the latents.
        let latents_of = |view: &View, row: usize| view.slice_rows(row * tokens + 1..(row + 1) * tokens);

        let time = work.time.slice_rows(0..rows);
        program.push(Linear::new(inputs.times, [&self.time_embed[0]], &time).activation(Activation::Silu));
        program.push(Linear::new(&time, [&self.time_embed[1]], &x.every(0, tokens)).few_rows());
        for row in 0..rows {
            let latents = Linear::new(inputs.latents, [&self.latents_in], &latents_of(&x, row));
            program.push(if row == 0 { latents.plus(inputs.share) } else { latents });
        }

        let (caches, spans) = (std::slice::from_ref(&work.cache), work.spans.slice_rows(0..rows));
        self.stack.forward(
            program,
            &x,
            &Context { caches, spans: &spans, rope: Some(&work.rope), scratch: &work.scratch },
        );

        program.push(Linear::new(&x, [&self.proj_out], &projected));
        program.push(Linear::new(&projected, [&self.postprocess], &output).plus(&projected));
        (0..rows).map(|row| latents_of(&output, row)).collect()
    }
}

fn weights_of(matrix: &Tensor) -> usize {
    matrix.shape().iter().product()
}

fn holds_for_most(matrices: &[Tensor], test: impl Fn(&Tensor) -> bool) -> bool {
    let passing: usize = matrices.iter().filter(|matrix| test(matrix)).map(weights_of).sum();
    2 * passing > matrices.iter().map(weights_of).sum()
}

/// The first `channels` columns of `proj_in · (1 + preprocess)`.
fn fold_input(proj_in: &Tensor, preprocess: &Tensor, channels: usize) -> Vec<f32> {
    let wide = preprocess.shape()[0];
    let narrow: Vec<f32> = preprocess.to_f32().chunks(wide).flat_map(|row| &row[..channels]).copied().collect();
    let fold_row = |row: &[f32]| {
        let mut sums = row[..channels].to_vec();
        for (weight, terms) in row.iter().zip(narrow.chunks_exact(channels)) {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
        }
        sums
    };
    proj_in.to_f32().par_chunks(wide).flat_map_iter(fold_row).collect()
}
