//! A stack of pre-norm transformer blocks with gated MLPs. The language model, the depth decoder and the DiT are all
//! this, with other norms, names and masks.

use anyhow::Result;
use m3_kernels::ops::{Activation, Attention, Linear, Norm, Op, Projection};
use m3_kernels::{Cache, Device, Program, View};

use crate::arithmetic::KvType;

pub struct Block {
    pub attention_norm: Norm,
    pub qkv: [Projection; 3],
    pub qk_norm: Option<[Norm; 2]>,
    pub attention_out: Projection,
    pub mlp_norm: Norm,
    pub gate_up: [Projection; 2],
    pub down: Projection,
}

impl Block {
    /// Its queries, keys and values.
    pub fn project(&self, x: &View, qkv: &View) -> Linear {
        Linear::new(x, &self.qkv, qkv).norm(&self.attention_norm)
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
        [query, key, gate].map(|projection| projection.matrix.outputs)
    }

    pub fn qkv_width(&self) -> usize {
        self.blocks[0].qkv.iter().map(|projection| projection.matrix.outputs).sum()
    }

    pub fn scratch(&self, device: &Device, rows: usize) -> Result<Scratch> {
        let [queries, _, inner] = self.widths();
        Ok(Scratch { wide: device.buffer(rows, inner.max(self.qkv_width()))?, attended: device.buffer(rows, queries)? })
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
        self.forward_from(program, x, context, |qkv| self.blocks[0].project(x, qkv).into());
    }

    /// The same, with the op that gives the first block its queries, keys and values.
    pub fn forward_from(&self, program: &mut Program, x: &View, context: &Context, first: impl Fn(&View) -> Op) {
        let [queries, _, inner] = self.widths();
        let qkv = context.scratch.wide.reshape(x.rows, self.qkv_width());
        let inner = context.scratch.wide.reshape(x.rows, inner);
        let attended = context.scratch.attended.reshape(x.rows, queries);
        for (index, (block, cache)) in self.blocks.iter().zip(context.caches.iter().cycle()).enumerate() {
            program.push(if index == 0 { first(&qkv) } else { block.project(x, &qkv).into() });
            program.push(Attention {
                qkv: qkv.clone(),
                qk_norm: block.qk_norm.clone(),
                rope: context.rope.cloned(),
                cache: cache.clone(),
                spans: context.spans.clone(),
                causal: self.causal,
                output: attended.clone(),
                transient: true,
            });
            program.push(Linear::new(&attended, [&block.attention_out], x).plus(x));
            let gated = Linear::new(x, &block.gate_up, &inner).activation(Activation::SwiGlu);
            program.push(gated.norm(&block.mlp_norm).transient());
            program.push(Linear::new(&inner, [&block.down], x).plus(x));
        }
    }
}

/// The cosines and sines of [`Attention::rope`]. The angles are rounded to f32 at each step, as the reference's are:
/// at long positions that rounding is larger than any other error.
pub fn rope(device: &Device, positions: usize, rotary_dim: usize, theta: f64) -> Result<View> {
    let half = rotary_dim / 2;
    let frequency = |i: usize| (theta.powf(((2 * i) as f32 / rotary_dim as f32).into()) as f32).recip();
    let frequencies: Vec<f32> = (0..half).map(frequency).collect();
    device.derived_buffer(positions, rotary_dim, || {
        let mut table = vec![0.0; positions * rotary_dim];
        for (position, row) in table.chunks_mut(rotary_dim).enumerate() {
            for (i, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (row[i], row[half + i]) = (cos as f32, sin as f32);
            }
        }
        table
    })
}
