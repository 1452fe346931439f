//! Launches [`Linear`], from `gemv.cu`, `gemm.cu` or `int8.cu`.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::kernel::{Call, Output, Rows, value_bytes};
use super::planner::{Planner, Region};
use super::product::{GEMM_SHAPES, GEMV_SHAPES, INT8_SHAPES, LOW_GEMM, ProductKernel, Shape, gemm_warps, layout};
use super::ptx::GEMV;
use super::weights::{BAND, TILE, Weights};
use super::{attention, staging};
use crate::Precision;
use crate::ops::{Activation, Linear, MAX_PROJECTIONS, Norm, Op, Projection};
use crate::packing::held_as;

// As in `gemv.cu`.
const MAX_WARPS: usize = 8;
const MAX_SPLITS: usize = 4;
const SHARE_BYTES: usize = 8;

/// The multiprocessors of an H100. Not those of the card at hand, as the order of sums must not depend on it, nor
/// which kernels the self-test reaches.
const FULL_GRID: usize = 132;

/// What a GEMV fetches of the next one's weights, for each multiprocessor: about 2 µs of a card's bandwidth.
const FETCHED_AHEAD: usize = 16 << 10;

/// As many as the DiT's last projection has.
const MANY_WEIGHTS: usize = 1 << 18;

/// Below this many multiply-adds, timing the shapes would cost more than the best one saves.
const WORTH_TIMING: usize = 1 << 30;

/// `Projection` in `linear.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ProjectionArguments {
    weights: Weights,
    bias: u64,
    outputs: u32,
    bands: u32,
    first_column: u32,
    first_block: u32,
}

/// `Linear` in `linear.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    projections: [ProjectionArguments; MAX_PROJECTIONS],
    input: Rows,
    row_scales: u64,
    runs: u64,
    shares: u64,
    arrivals: u64,
    next_weights: u64,
    next_bytes: u64,
    norm_width: u32,
    eps: f32,
    residual: Rows,
    output: Output,
    rows: u32,
    residual_rows: u32,
    input_tiles: u32,
    activation: u32,
}

/// `Gemm` in `gemm.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GemmArguments {
    linear: Arguments,
    attention: attention::Arguments,
}

pub fn plan(planner: &mut Planner, op: &Linear) -> Result<()> {
    let product = ProductKernel::of(planner, op);
    let gated = op.activation == Activation::SwiGlu;
    let (input, row_scales) = staging::input(planner, op);
    let output = match product {
        // A GEMV's bands must be the runs of its output, which those of a second projection need not be.
        ProductKernel::Gemv if gated || op.projections.len() == 1 => staging::offer(planner, &op.output, product),
        ProductKernel::Gemm | ProductKernel::Int8 if gated => staging::offer_to_gemm(planner, &op.output, op.transient),
        _ => staging::keep(planner, &op.output),
    };
    let (value_bytes, input_tiles) = match product {
        ProductKernel::Int8 => (1, layout(planner.precision, &op.projections[0].matrix).tiles),
        _ => (value_bytes(planner.precision), op.input.cols.div_ceil(TILE)),
    };
    let arguments = Arguments {
        input: Rows { stride: input.rows.stride * value_bytes as u64, ..input.rows },
        row_scales,
        runs: input.runs,
        residual: planner.rows(&op.residual),
        output,
        rows: op.input.rows as u32,
        residual_rows: op.residual.as_ref().map_or(1, |residual| residual.rows as u32),
        input_tiles: input_tiles as u32,
        activation: op.activation as u32,
        ..Zeroable::zeroed()
    };
    let call = match product {
        ProductKernel::Gemm | ProductKernel::Int8 => gemm(planner, op, arguments)?,
        ProductKernel::Gemv | ProductKernel::Exact => gemv(planner, op, arguments),
    };
    planner.push(call);
    Ok(())
}

fn gemv(planner: &mut Planner, op: &Linear, arguments: Arguments) -> Call {
    let (projections, bands) = divide(planner, op, 1);
    let mut arguments = Arguments { projections, ..arguments };
    let rows = op.input.rows;
    let matrices = 1 + usize::from(op.activation == Activation::SwiGlu);
    let chunks = layout(planner.precision, &op.projections[0].matrix).chunks;
    let threads = |splits: usize| 32 * (matrices * chunks.div_ceil(splits)).min(MAX_WARPS);
    if planner.precision == Precision::Exact {
        return GEMV.kernel("gemv_exact").call([rows.div_ceil(8), bands, 1], threads(1), &arguments);
    }

    if let Some(Norm::Rms { eps, .. }) = op.norm {
        arguments.norm_width = op.input.cols as u32;
        arguments.eps = eps;
    }
    let next = planner.later.iter().find_map(|op| if let Op::Linear(op) = op { op.projections.first() } else { None });
    if let Some(Projection { matrix, .. }) = next.filter(|_| planner.placement.is_some_and(|it| !it.overlap)) {
        let bytes = layout(planner.precision, matrix).bytes().min(FETCHED_AHEAD * planner.chip.multiprocessors);
        (arguments.next_weights, arguments.next_bytes) = (planner.resource(&matrix.handle), bytes as u64);
    }
    let (kernel, tile) = GEMV_SHAPES.into_iter().find(|(_, tile)| rows <= *tile).unwrap_or(GEMV_SHAPES[2]);
    // A split of less than two chunks would not pay for the merge.
    let splits = FULL_GRID.div_ceil(bands).next_power_of_two().min(chunks / 2).clamp(1, MAX_SPLITS);
    if splits > 1 {
        arguments.shares = planner.region(Region::Shares, splits * rows * bands * BAND * SHARE_BYTES);
        arguments.arrivals = planner.region(Region::Arrivals, 4 * rows.div_ceil(tile) * bands);
    }
    kernel.call([rows.div_ceil(tile), bands, splits], threads(splits), &arguments)
}

/// Deals the projections' bands to blocks, and counts those. Under SwiGLU the gate's blocks do both matrices.
fn divide(planner: &Planner, op: &Linear, bands_per_block: usize) -> ([ProjectionArguments; MAX_PROJECTIONS], usize) {
    let mut all = [ProjectionArguments { first_block: u32::MAX, ..Zeroable::zeroed() }; MAX_PROJECTIONS];
    let mut columns = 0;
    let mut blocks = 0;
    for (index, (arguments, projection)) in all.iter_mut().zip(&op.projections).enumerate() {
        let matrix = &projection.matrix;
        let layout = layout(planner.precision, &projection.matrix);
        arguments.weights = layout.at(planner.resource(&matrix.handle));
        arguments.bias = planner.address(&projection.bias);
        arguments.outputs = matrix.outputs as u32;
        arguments.bands = layout.bands as u32;
        if index == 0 || op.activation != Activation::SwiGlu {
            arguments.first_column = columns as u32;
            arguments.first_block = blocks as u32;
            columns += matrix.outputs;
            blocks += matrix.outputs.div_ceil(BAND * bands_per_block);
        }
    }
    (all, blocks)
}

/// A large product takes the shape that is fastest on this card, timed once. A small one takes the least padded shape
/// of those that fill a card.
///
/// The timing takes up to 16 launches, with the other stream idle. An int8 shape that would leave over a fifth of the
/// multiprocessors empty is not tried, unless all would.
fn gemm(planner: &mut Planner, op: &Linear, arguments: Arguments) -> Result<Call> {
    let attention = attention::after_gemm(planner, op).unwrap_or_else(Zeroable::zeroed);
    let rows = op.input.rows;
    let divided = |shape| divide(planner, op, gemm_warps(shape) << usize::from(op.activation != Activation::SwiGlu));
    let grid = |shape: Shape| rows.div_ceil(shape.1) * divided(shape).1;
    // An idle call has no outputs. It does all its arithmetic and stores nothing, so no resource changes.
    let call = |shape: Shape, is_idle: bool| {
        let (mut projections, blocks) = divided(shape);
        projections.iter_mut().filter(|_| is_idle).for_each(|projection| projection.outputs = 0);
        shape.0.call(
            [rows.div_ceil(shape.1), blocks, 1],
            32 * gemm_warps(shape),
            &GemmArguments { linear: Arguments { projections, ..arguments }, attention },
        )
    };
    let mut shapes = if op.is_int8() { INT8_SHAPES.to_vec() } else { GEMM_SHAPES.to_vec() };
    // A tiny product is quick in any shape. It keeps a tall one, so that the self-test reaches those cheaply.
    let is_tiny = op.output.cols * op.input.cols < MANY_WEIGHTS && grid(LOW_GEMM) < FULL_GRID / 2;
    if !op.is_int8() && !is_tiny && shapes.iter().all(|shape| grid(*shape) < FULL_GRID) {
        shapes.insert(0, LOW_GEMM);
    }
    let Some(placement) = planner.placement.filter(|_| op.output.words() * op.input.cols >= WORTH_TIMING) else {
        let best = shapes.into_iter().min_by_key(|shape| (grid(*shape) < FULL_GRID, rows.next_multiple_of(shape.1)));
        return Ok(call(best.unwrap_or(LOW_GEMM), false));
    };
    let nearly_fills = |shape: &Shape| 5 * grid(*shape) >= 4 * planner.chip.multiprocessors;
    if op.is_int8() && shapes.iter().any(nearly_fills) {
        shapes.retain(nearly_fills);
    }
    // Rows count only through the grids that they make, so prompts and windows of all lengths are few problems.
    let heights = Vec::from_iter(shapes.iter().map(|(_, tile)| rows.div_ceil(*tile)));
    let mut problem = format!("{heights:?} blocks, {} inputs", op.input.cols);
    for Projection { matrix, .. } in &op.projections {
        problem += &format!(", {} {}", matrix.outputs, held_as(matrix.dtype, planner.precision));
    }
    let calls = shapes.iter().map(|shape| call(*shape, true)).collect();
    Ok(call(shapes[placement.tuner.choose(placement.stream, problem, calls)?], false))
}
