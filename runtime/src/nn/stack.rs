//! A stack of pre-norm transformer blocks with gated MLPs. The language model, the depth decoder and the DiT are all
//! this, with other norms, names and masks.

use std::slice::from_ref;

use anyhow::Result;
use m3_kernels::ops::{Activation, Attention, Linear, Norm};
use m3_kernels::{Cache, Device, Program, View};

use super::overlay::{BypassScratch, Layer, has_bypass, push_product};
use crate::arithmetic::KvType;

pub struct Block {
    pub attention_norm: Norm,
    pub qkv: [Layer; 3],
    pub qk_norm: Option<[Norm; 2]>,
    pub attention_out: Layer,
    pub mlp_norm: Norm,
    pub gate_up: [Layer; 2],
    pub down: Layer,
}

impl Block {
    /// Its queries, keys and values, without any adapter's share.
    pub fn project(&self, x: &View, qkv: &View) -> Linear {
        Layer::product(x, &self.qkv, qkv).norm(&self.attention_norm)
    }

    /// The layers of each product, and whether it is gated.
    fn products(&self) -> [(&[Layer], bool); 4] {
        [
            (&self.qkv, false),
            (from_ref(&self.attention_out), false),
            (&self.gate_up, true),
            (from_ref(&self.down), false),
        ]
    }
}

pub struct Stack {
    pub blocks: Vec<Block>,
    pub head_dim: usize,
    pub causal: bool,
    /// Of the caches that it makes.
    pub kv_type: KvType,
}

/// The values between a block's ops, for up to some number of rows.
pub struct Scratch {
    /// Queries, keys and values; then the MLP's inner values.
    wide: View,
    attended: View,
    bypasses: Option<BypassScratch>,
}

/// Where a forward pass finds earlier tokens, and keeps its own.
pub struct Context<'a> {
    /// One for each block. A stack that remembers nothing between passes may have one for all.
    pub caches: &'a [Cache],
    pub spans: &'a View,
    pub rope: Option<&'a View>,
    pub scratch: &'a Scratch,
}

impl Stack {
    pub fn new(blocks: Vec<Block>, head_dim: usize, causal: bool) -> Self {
        Self { blocks, head_dim, causal, kv_type: KvType::F16 }
    }

    /// The widths of the queries, of the keys or values, and of the MLP.
    fn widths(&self) -> [usize; 3] {
        let Block { qkv: [query, key, _], gate_up: [gate, _], .. } = &self.blocks[0];
        [query, key, gate].map(Layer::outputs)
    }

    pub fn qkv_width(&self) -> usize {
        self.blocks[0].qkv.iter().map(Layer::outputs).sum()
    }

    pub fn scratch(&self, device: &Device, rows: usize) -> Result<Scratch> {
        let [queries, _, inner] = self.widths();
        Ok(Scratch {
            wide: device.buffer(rows, inner.max(self.qkv_width()))?,
            attended: device.buffer(rows, queries)?,
            bypasses: BypassScratch::new(device, rows, self.blocks.iter().flat_map(Block::products))?,
        })
    }

    /// One block's cache.
    pub fn cache(&self, device: &Device, cells: usize) -> Result<Cache> {
        device.cache(cells, self.widths()[1] / self.head_dim, self.head_dim, self.kv_type == KvType::Q8_0)
    }

    pub fn caches(&self, device: &Device, cells: usize) -> Result<Vec<Cache>> {
        self.blocks.iter().map(|_| self.cache(device, cells)).collect()
    }

    /// Passes `x`, `[sequences * tokens, hidden]`, through every block, in place.
    pub fn forward(&self, program: &mut Program, x: &View, context: &Context) {
        for index in 0..self.blocks.len() {
            self.project(program, index, x, context);
            self.finish_block(program, index, x, context);
        }
    }

    /// Where a block's queries, keys and values are, between the two halves of its pass.
    pub fn qkv(&self, x: &View, context: &Context) -> View {
        context.scratch.wide.reshape(x.rows, self.qkv_width())
    }

    /// The first half of a block's pass, which fills [`qkv`](Self::qkv).
    pub fn project(&self, program: &mut Program, index: usize, x: &View, context: &Context) {
        let block = &self.blocks[index];
        push_product(program, block.project(x, &self.qkv(x, context)), &block.qkv, context.scratch.bypasses.as_ref());
    }

    /// The second half.
    pub fn finish_block(&self, program: &mut Program, index: usize, x: &View, context: &Context) {
        let (block, Scratch { wide, attended, bypasses }) = (&self.blocks[index], context.scratch);
        let [queries, _, inner] = self.widths();
        let (attended, inner) = (attended.reshape(x.rows, queries), wide.reshape(x.rows, inner));
        let [_, out, gate_up, down] = block.products().map(|(layers, _)| layers);
        program.push(Attention {
            qkv: self.qkv(x, context),
            qk_norm: block.qk_norm.clone(),
            rope: context.rope.cloned(),
            cache: context.caches[index % context.caches.len()].clone(),
            spans: context.spans.clone(),
            causal: self.causal,
            output: attended.clone(),
            transient: !has_bypass(out),
        });
        let gated = Layer::product(x, gate_up, &inner).activation(Activation::SwiGlu).norm(&block.mlp_norm);
        for (product, layers) in [
            (Layer::product(&attended, out, x).plus(x), out),
            (Linear { transient: !has_bypass(down), ..gated }, gate_up),
            (Layer::product(&inner, down, x).plus(x), down),
        ] {
            push_product(program, product, layers, bypasses.as_ref());
        }
    }
}

/// The cosines and sines of [`Attention::rope`].
pub fn rope(device: &Device, positions: usize, rotary_dim: usize, theta: f64) -> Result<View> {
    device.derived_buffer(positions, rotary_dim, || rope_table(positions, rotary_dim, theta))
}

/// The angles are rounded to f32 at each step, as the reference's are: at long positions that rounding is larger than
/// any other error.
pub fn rope_table(positions: usize, rotary_dim: usize, theta: f64) -> Vec<f32> {
    let half = rotary_dim / 2;
    let frequency = |i: usize| (theta.powf(((2 * i) as f32 / rotary_dim as f32).into()) as f32).recip();
    let frequencies: Vec<f32> = (0..half).map(frequency).collect();
    let mut table = vec![0.0; positions * rotary_dim];
    for (position, row) in table.chunks_mut(rotary_dim).enumerate() {
        for (i, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            (row[i], row[half + i]) = (cos as f32, sin as f32);
        }
    }
    table
}
