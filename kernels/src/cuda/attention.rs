//! Launches [`Attention`], from `attention.cu`, `short_attention.cu` and `flash.cu`.

use bytemuck::{Pod, Zeroable};

use super::kernel::{Output, Rows, cell_bytes};
use super::planner::{Planner, Region};
use super::product::ProductKernel;
use super::ptx::{ATTENTION, FLASH, Kernel, SHORT};
use super::staging;
use crate::ops::{Activation, Attention, Linear, Norm, Op};
use crate::{Precision, Workload};

// As in `attention.cu`.
const THREADS: usize = 256;
const QUERIES: usize = 4;
const KEYS: usize = 4;
const MAX_SPLITS: usize = 16;
const SHARE_EXTRA: usize = 2;

/// The outputs that a warp of a GEMM holds.
const WARP_OUTPUTS: usize = 32;

/// `Attention` in `attention.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    qkv: Rows,
    rope: Rows,
    norms: [u64; 2],
    spans: u64,
    cache: u64,
    output: Output,
    queries: u64,
    shares: u64,
    arrivals: u64,
    eps: [f32; 2],
    scale: f32,
    heads: u32,
    cache_heads: u32,
    dim: u32,
    rotary: u32,
    cells: u32,
    tokens: u32,
    causal: u32,
    stores_tokens: u32,
    cell_bytes: u32,
}

fn arguments(planner: &Planner, op: &Attention) -> Arguments {
    let mut arguments = Arguments {
        qkv: planner.rows(&op.qkv),
        rope: planner.rows(&op.rope),
        spans: planner.address(&op.spans),
        cache: planner.resource(&op.cache.handle),
        scale: std::f32::consts::LOG2_E / (op.cache.head_dim as f32).sqrt(),
        heads: op.heads() as u32,
        cache_heads: op.cache.heads as u32,
        dim: op.cache.head_dim as u32,
        rotary: op.rope.as_ref().map_or(0, |rope| rope.cols as u32),
        cells: op.cache.cells as u32,
        tokens: op.tokens() as u32,
        causal: op.causal.into(),
        cell_bytes: cell_bytes(planner.precision, op.cache.head_dim, op.cache.quantized) as u32,
        ..Zeroable::zeroed()
    };
    for (index, Norm::Rms { weight, eps } | Norm::Layer { weight, eps, .. }) in op.qk_norm.iter().flatten().enumerate()
    {
        arguments.norms[index] = planner.address(weight);
        arguments.eps[index] = *eps;
    }
    arguments
}

/// The kernel for many tokens, if there is one, and the tokens that a block takes. Only the depth decoder has heads of 256,
/// and it never runs in bulk. With a quantized cache, a prompt's attention is in f32, which is little beside the long song
/// that such a cache is for.
fn flash_shape(planner: &Planner, op: &Attention) -> Option<(Kernel, usize)> {
    match op.cache.head_dim {
        _ if op.cache.quantized || (planner.precision, planner.workload) != (Precision::Fast, Workload::Bulk) => None,
        32 => Some((FLASH.kernel("flash_32"), 128)),
        64 => Some((FLASH.kernel("flash_64"), 128)),
        128 => Some((FLASH.kernel("flash_128"), 64)),
        _ => None,
    }
}

/// What a GEMM needs to prepare the heads of the next op, if that is attention and it can. The queries then take the place
/// of the product's output, which that op may overwrite anyway.
pub fn after_gemm(planner: &mut Planner, product: &Linear) -> Option<Arguments> {
    let Some(Op::Attention(op)) = planner.later.first() else { return None };
    let is_plain = product.activation == Activation::None && product.residual.is_none();
    let suits_warps = product.projections.iter().all(|projection| projection.matrix.outputs % WARP_OUTPUTS == 0)
        && op.rope.as_ref().is_none_or(|rope| rope.cols == WARP_OUTPUTS);
    let is_input = op.qkv == product.output && op.qkv.stride == op.qkv.cols;
    (is_input && is_plain && suits_warps && op.qk_norm.is_none() && flash_shape(planner, op).is_some()).then(|| {
        planner.heads_are_prepared = true;
        Arguments { queries: planner.address(&op.qkv), ..arguments(planner, op) }
    })
}

pub fn plan(planner: &mut Planner, op: &Attention) {
    let arguments = arguments(planner, op);
    // With no RoPE, a decoder has a table of positions, and so few of them.
    let is_short = op.causal && op.rope.is_none() && op.qk_norm.is_none() && !op.cache.quantized;
    match flash_shape(planner, op) {
        Some((kernel, tile)) => flash(planner, op, arguments, kernel, tile),
        None if is_short && planner.workload == Workload::Step => attend_short(planner, op, arguments),
        None => attend(planner, op, arguments),
    }
}

/// The one of a kernel's forms, for f16, f32 and q8_0, that suits the op's cache.
fn for_cache(planner: &Planner, op: &Attention, [halves, floats, codes]: [&'static str; 3]) -> Kernel {
    ATTENTION.kernel(match planner.precision {
        _ if op.cache.quantized => codes,
        Precision::Fast => halves,
        Precision::Exact => floats,
    })
}

/// Prepares the last `heads` heads of every row.
fn store_tokens(planner: &mut Planner, op: &Attention, arguments: &Arguments, heads: usize) {
    let kernel = for_cache(planner, op, ["store_tokens_f16", "store_tokens_f32", "store_tokens_q8"]);
    planner.push(kernel.call([op.qkv.rows, heads.div_ceil(THREADS / 32), 1], THREADS, arguments));
}

fn flash(planner: &mut Planner, op: &Attention, mut arguments: Arguments, kernel: Kernel, tile: usize) {
    arguments.output = staging::offer_to_gemm(planner, &op.output, op.transient);
    if std::mem::take(&mut planner.heads_are_prepared) {
        arguments.queries = planner.address(&op.qkv);
    } else {
        arguments.queries = planner.region(Region::Staged, 2 * op.output.words());
        store_tokens(planner, op, &arguments, op.heads() + 2 * op.cache.heads);
    }
    planner.push(kernel.call([op.spans.rows, op.tokens().div_ceil(tile), op.heads()], 128, &arguments));
}

fn attend_short(planner: &mut Planner, op: &Attention, mut arguments: Arguments) {
    arguments.output = staging::offer(planner, &op.output, ProductKernel::Gemv);
    let name = if planner.precision == Precision::Fast { "attend_short_f16" } else { "attend_short_f32" };
    planner.push(SHORT.kernel(name).call([op.qkv.rows, op.heads(), op.cache.head_dim / 32], 32, &arguments));
}

fn attend(planner: &mut Planner, op: &Attention, mut arguments: Arguments) {
    arguments.output = staging::offer(planner, &op.output, ProductKernel::Gemv);
    let cache = &op.cache;
    let blocks_per_sequence = (op.tokens() * op.heads() / cache.heads).div_ceil(QUERIES);
    if blocks_per_sequence == 1 {
        arguments.stores_tokens = 1;
    } else {
        store_tokens(planner, op, &arguments, 2 * cache.heads);
    }
    // A smaller cache has fewer splits only by leaving out some that would be empty, so the sums stay the same.
    let chunk = THREADS * 8 / cache.head_dim * KEYS;
    let splits = if planner.workload == Workload::Step { cache.cells.div_ceil(chunk).min(MAX_SPLITS) } else { 1 };
    let blocks = op.spans.rows * blocks_per_sequence;
    if splits > 1 {
        let shares = blocks * cache.heads * splits * QUERIES;
        arguments.shares = planner.region(Region::Shares, 4 * shares * (cache.head_dim + SHARE_EXTRA));
        arguments.arrivals = planner.region(Region::Arrivals, 4 * blocks * cache.heads);
    }
    let kernel = for_cache(planner, op, ["attend_f16", "attend_f32", "attend_q8"]);
    planner.push(kernel.call([blocks, cache.heads, splits], THREADS, &arguments));
}
