//! How a product's input gets into the form that its kernel reads: from the op before, which hands it over as it
//! stores its own output, or else by a pass of its own.
//!
//! Handing over a GEMV's input with its share of the norm saves two launches a layer, at the price of a longer main
//! loop. The int8 pass stays a launch of its own, because a row's scale depends on the whole row.

use bytemuck::{Pod, Zeroable};
use m3_quant::rotated;

use super::kernel::{Output, Rows, Staged, threads_for, value_bytes};
use super::planner::{Handover, Planner, Region};
use super::product::{ProductKernel, staged_width};
use super::ptx::{INT8, ROWWISE};
use crate::ops::{Linear, Norm, Op};
use crate::{Precision, View};

/// Four `Runs` of `output.cuh` describe this many columns, in this many bytes.
const RUNS_COLUMNS: usize = 256;
const RUNS_BYTES: usize = 128;

/// A GEMV's RMS norm is shared between it and whatever writes its input. Any other norm needs the whole row first.
fn needs_whole_rows(op: &Linear, product: ProductKernel) -> bool {
    match op.norm {
        None => false,
        Some(Norm::Rms { .. }) => product != ProductKernel::Gemv,
        Some(Norm::Layer { .. }) => true,
    }
}

/// Sets `region` aside for the input of `op`.
fn reserve(planner: &mut Planner, op: &Linear, region: Region) -> Staged {
    let product = ProductKernel::of(planner, op);
    let width = staged_width(planner.precision, op);
    let stride = if product == ProductKernel::Gemv { width.next_multiple_of(RUNS_COLUMNS) } else { width };
    let values = (op.input.rows + product.spare_rows()) * stride;
    let bytes = values * value_bytes(planner.precision);
    let run_bytes = if product == ProductKernel::Gemv { values / RUNS_COLUMNS * RUNS_BYTES } else { 0 };
    let address = planner.region(region, bytes + run_bytes);
    let weight = match &op.norm {
        Some(Norm::Rms { weight, .. }) if product == ProductKernel::Gemv => planner.address(weight),
        _ => 0,
    };
    Staged { rows: Rows { address, stride: stride as u64 }, runs: address + bytes as u64, weight }
}

/// The input of `op`, and the address of its rows' scales if it has such.
pub fn input(planner: &mut Planner, op: &Linear) -> (Staged, u64) {
    if op.is_int8() {
        return quantize(planner, op);
    }
    if let Some(Handover { staged, .. }) = planner.received {
        return (staged, 0);
    }
    let product = ProductKernel::of(planner, op);
    let rows = op.input.rows;
    let cols = op.input.cols;
    let staged = reserve(planner, op, Region::Staged);
    let mut input = planner.rows(&op.input);
    if product != ProductKernel::Gemv {
        let row_scales = if product == ProductKernel::Gemm { planner.region(Region::RowScales, 4 * rows) } else { 0 };
        stage_rows(planner, &op.input, op.norm.as_ref(), staged.rows, staged.rows.stride as usize, row_scales);
        return (staged, row_scales);
    }
    if needs_whole_rows(op, product) {
        input = Rows { address: planner.region(Region::Handover, 4 * rows * cols), stride: cols as u64 };
        stage_rows(planner, &op.input, op.norm.as_ref(), input, cols, 0);
    }
    stage_runs(planner, input, [rows, cols], staged);
    (staged, 0)
}

/// An output that is not handed over.
pub fn keep(planner: &Planner, output: &View) -> Output {
    Output { values: planner.rows(output), handover: Staged::default() }
}

/// Of the two regions that inputs take turns in, the one that this op does not read.
fn free_region(planner: &Planner) -> Region {
    match planner.received {
        Some(Handover { region: Region::Handover, .. }) => Region::Staged,
        _ => Region::Handover,
    }
}

/// The output of a kernel that can write for a product of `product`, and does if the next op is one that takes it.
pub fn offer(planner: &mut Planner, output: &View, product: ProductKernel) -> Output {
    let mut offered = keep(planner, output);
    let Some(Op::Linear(next)) = planner.later.first() else { return offered };
    let takes_it = match ProductKernel::of(planner, next) {
        // Its own pass reads the halves that a GEMM would.
        ProductKernel::Int8 => product == ProductKernel::Gemm && planner.precision == Precision::Fast,
        kernel => kernel == product && staged_width(planner.precision, next) == output.cols,
    };
    if takes_it && !needs_whole_rows(next, product) && next.input == *output {
        let region = free_region(planner);
        offered.handover = reserve(planner, next, region);
        planner.handed = Some(Handover { staged: offered.handover, region });
    }
    offered
}

/// The same for a GEMM. A `transient` output that is handed over is not stored as floats too.
pub fn offer_to_gemm(planner: &mut Planner, output: &View, transient: bool) -> Output {
    let offered = offer(planner, output, ProductKernel::Gemm);
    if transient && planner.handed.is_some() { Output { values: Rows::default(), ..offered } } else { offered }
}

/// A norm's weight, bias and epsilon. The addresses are null for what it lacks.
fn norm_arguments(planner: &Planner, norm: Option<&Norm>) -> (u64, u64, f32) {
    match norm {
        None => (0, 0, 0.0),
        Some(Norm::Rms { weight, eps }) => (planner.address(weight), 0, *eps),
        Some(Norm::Layer { weight, bias, eps }) => (planner.address(weight), planner.address(bias), *eps),
    }
}

/// `Quantize` in `int8.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Quantize {
    input: Rows,
    halves: Rows,
    codes: Rows,
    row_scales: u64,
    weight: u64,
    bias: u64,
    eps: f32,
    width: u32,
    group: u32,
    gain: f32,
}

/// The input of an int8 product, and the address of its rows' scales.
fn quantize(planner: &mut Planner, op: &Linear) -> (Staged, u64) {
    let (rows, width, region) = (op.input.rows, staged_width(planner.precision, op), free_region(planner));
    let address = planner.region(region, (rows + ProductKernel::Int8.spare_rows()) * width);
    let (weight, bias, eps) = norm_arguments(planner, op.norm.as_ref());
    let group = rotated::group(op.input.cols);
    let arguments = Quantize {
        input: planner.rows(&op.input),
        halves: planner.received.map(|handover| handover.staged.rows).unwrap_or_default(),
        codes: Rows { address, stride: width as u64 / 16 },
        row_scales: planner.region(Region::RowScales, 4 * rows),
        weight,
        bias,
        eps,
        width: op.input.cols as u32,
        group: group as u32,
        gain: rotated::gain(group),
    };
    planner.push(INT8.kernel("quantize").call([rows, 1, 1], threads_for(width / 16, 1024), &arguments));
    let staged = Staged { rows: Rows { address, stride: width as u64 }, ..Staged::default() };
    planner.received = Some(Handover { staged, region });
    (staged, arguments.row_scales)
}

/// `Normalize` in `rowwise.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Normalize {
    input: Rows,
    output: Rows,
    weight: u64,
    bias: u64,
    row_scales: u64,
    eps: f32,
    width: u32,
    padded_width: u32,
    padding: u32,
}

/// Writes `norm(input)` to `width` columns of `output`: as scaled halves if there are `row_scales`.
pub fn stage_rows(
    planner: &mut Planner,
    input: &View,
    norm: Option<&Norm>,
    output: Rows,
    width: usize,
    row_scales: u64,
) {
    let (weight, bias, eps) = norm_arguments(planner, norm);
    let arguments = Normalize {
        input: planner.rows(input),
        output,
        weight,
        bias,
        row_scales,
        eps,
        width: input.cols as u32,
        padded_width: width as u32,
        padding: 0,
    };
    let threads = threads_for(input.cols.div_ceil(4), 1024);
    planner.push(ROWWISE.kernel("normalize").call([input.rows, 1, 1], threads, &arguments));
}

/// `StageRuns` in `rowwise.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct StageRuns {
    input: Rows,
    output: Staged,
    width: u32,
    padding: u32,
}

fn stage_runs(planner: &mut Planner, input: Rows, [rows, width]: [usize; 2], output: Staged) {
    let arguments = StageRuns { input, output, width: width as u32, padding: 0 };
    planner.push(ROWWISE.kernel("stage_runs").call([rows, output.rows.stride as usize / 32, 1], 32, &arguments));
}
