//! Launches [`Attention`], from `attention.cu`, `short_attention.cu` and `flash.cu`.

use bytemuck::{Pod, Zeroable};

use super::kernel::{Output, Rows, cell_bytes};
use super::planner::{Planner, Region};
use super::product::ProductKernel;
use super::ptx::{ATTENTION, FLASH, Kernel, SHORT};
use super::staging;
use crate::ops::{Attention, Norm};
use crate::{Precision, Workload};

// As in `attention.cu`.
const THREADS: usize = 256;
const QUERIES: usize = 4;
const KEYS: usize = 4;
const MAX_SPLITS: usize = 16;
const SHARE_EXTRA: usize = 2;

/// `Attention` in `attention.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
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

pub fn plan(planner: &mut Planner, op: &Attention) {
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
    // With no RoPE, a decoder has a table of positions, and so few of them.
    let is_short = op.causal && op.rope.is_none() && op.qk_norm.is_none();
    // Each with the tokens that a block takes. Only the depth decoder has heads of 256, and it never runs in bulk.
    match (planner.precision, planner.workload, op.cache.head_dim) {
        // A prompt's attention is then in f32, which is little beside the long song that such a cache is for.
        _ if op.cache.quantized => attend(planner, op, arguments),
        (Precision::Fast, Workload::Bulk, 32) => flash(planner, op, arguments, FLASH.kernel("flash_32"), 128),
        (Precision::Fast, Workload::Bulk, 64) => flash(planner, op, arguments, FLASH.kernel("flash_64"), 128),
        (Precision::Fast, Workload::Bulk, 128) => flash(planner, op, arguments, FLASH.kernel("flash_128"), 64),
        (_, Workload::Step, _) if is_short => attend_short(planner, op, arguments),
        _ => attend(planner, op, arguments),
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
    arguments.queries = planner.region(Region::Staged, 2 * op.output.words());
    store_tokens(planner, op, &arguments, op.heads() + 2 * op.cache.heads);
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
