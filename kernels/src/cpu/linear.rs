//! [`Linear`]: stage the normalised input once, then compute tiles of the output in parallel.
//!
//! The norm, the bias, SwiGLU and the residual are part of the product, and not passes of their own.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Zeroable;
use half::{bf16, f16};
use m3_quant::unpack::RUN;
use m3_quant::{DType, Tensor, with_format};
use rayon::prelude::*;

use super::buffer::{Aligned, Input, Output, Residual, Tile, pieces, row_norm, vector};
use super::gemm::{DEPTH_BLOCK, ROW_PADDING, Strided, dots, gemm, pack_panel};
use super::int8;
use super::math::{self, RowNorm};
use super::packed::{Layout, PANEL, Weights};
use super::qgemm::{Activations, BAND, panel, quantize_row};
use super::simd::{Element, Simd};
use crate::ops::{Activation, Linear};
use crate::{Precision, Workload};

/// A tile's width is a multiple of this, and so of every kernel's own width.
const COLUMN_UNIT: usize = 64;

/// The staged input, kept between ops to save allocations.
#[derive(Default)]
pub struct Staging {
    floats: Aligned,
    /// For each projection; a later one of the same type uses the earlier one's.
    quantized: [Vec<Activations>; crate::ops::MAX_PROJECTIONS],
    rotated: int8::Activations,
}

/// Whether a matrix goes through the integer GEMM.
pub fn is_integer(dtype: DType, precision: Precision) -> bool {
    dtype.is_quantized() && precision == Precision::Fast
}

/// The bytes that [`Staging`] grows to for an op: its floats, its quantized activations and its rotated ones.
pub fn staging_bytes(op: &Linear, precision: Precision) -> [usize; 3] {
    if op.is_int8() {
        return [0, 0, int8::Activations::bytes(op.input.rows, op.input.cols)];
    }
    let dtypes = Vec::from_iter(op.projections.iter().map(|projection| projection.matrix.dtype));
    let is_staged =
        |&(index, dtype): &(usize, &DType)| is_integer(*dtype, precision) && !dtypes[..index].contains(dtype);
    let floats = op.input.rows * (op.input.cols + ROW_PADDING) * size_of::<f32>();
    let quantized = op.input.words() / RUN * size_of::<Activations>();
    [
        floats * usize::from(dtypes.iter().any(|&dtype| !is_integer(dtype, precision))),
        quantized * dtypes.iter().enumerate().filter(is_staged).count(),
        0,
    ]
}

/// A projection's operands, in the form that its kernel takes.
enum Operands<'a> {
    Integer { dtype: DType, inputs: usize, layout: Layout, weights: &'a [u8], activations: &'a [Activations] },
    Rotated { kernel: int8::Kernel, weights: &'a int8::Weights, activations: &'a int8::Activations },
    Float { workload: Workload, weights: &'a Tensor, input: Strided<&'a [f32]> },
}

/// One thread's working memory.
#[derive(Default)]
struct Scratch {
    results: [Aligned; 2],
    decoded: Aligned,
    panels: Aligned,
}

pub fn run<S: Simd>(
    simd: S,
    int8: int8::Kernel,
    op: &Linear,
    workload: Workload,
    precision: Precision,
    staging: &mut Staging,
) -> Result<()> {
    let operands = match op.is_int8() {
        true => stage_rotated(simd, int8, op, &mut staging.rotated),
        false => stage(simd, op, workload, precision, staging)?,
    };
    let biases: Vec<_> = op.projections.iter().map(|projection| projection.bias.as_ref().map(vector)).collect();
    let gated = op.activation == Activation::SwiGlu;

    // Each part is some columns of one projection, or of both when they are gated.
    let (height, width) = tile_shape(op, &operands[0]);
    let mut parts = Vec::new();
    let mut first_col = 0;
    for (index, projection) in op.projections.iter().enumerate().take(if gated { 1 } else { usize::MAX }) {
        parts.extend(pieces(projection.matrix.outputs, width).map(|cols| (index, first_col + cols.start, cols)));
        first_col += projection.matrix.outputs;
    }
    let widths: Vec<usize> = parts.iter().map(|(_, _, cols)| cols.len()).collect();

    let residual = Residual::new(op.residual.as_ref(), &op.output);
    let mut output = Output::new(&op.output);
    let tiles = output.tiles(pieces(op.output.rows, height).map(|rows| rows.len()), &widths);
    tiles.into_par_iter().for_each_init(Scratch::default, |scratch, Tile { first_row, part, mut rows }| {
        let (first, first_col, cols) = parts[part].clone();
        let projections = first..first + 1 + usize::from(gated);
        for (slot, index) in projections.clone().enumerate() {
            project(simd, &operands[index], first_row..first_row + rows.len(), cols.clone(), scratch, slot);
        }
        let (stride, len) = (padded(&cols), rows.len() * padded(&cols));
        let mut results = scratch.results.each_mut().map(|results| results.get(len).chunks_exact_mut(stride));
        simd.run(
            #[inline(always)]
            || {
                for (row, output) in rows.iter_mut().enumerate() {
                    let mut values = results.each_mut().map(|rows| rows.next().expect("a result for each row"));
                    for (values, bias) in values.iter_mut().zip(&biases[projections.clone()]) {
                        if let Some(bias) = bias {
                            math::add(values, &bias[cols.clone()]);
                        }
                    }
                    let [values, up] = values;
                    activate(simd, op.activation, values, up);
                    residual.write(values, first_row + row, first_col, output);
                }
            },
        );
    });
    Ok(())
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, values: &mut [f32], up: &[f32]) {
    if activation == Activation::None {
        return;
    }
    for value in values.iter_mut() {
        *value = math::silu(simd, *value);
    }
    if activation == Activation::SwiGlu {
        for (value, up) in values.iter_mut().zip(up) {
            *value *= up;
        }
    }
}

fn padded(cols: &Range<usize>) -> usize {
    cols.len().next_multiple_of(COLUMN_UNIT)
}

/// Tiles as large as the second-level cache likes, but enough of them to keep every thread busy.
fn tile_shape(op: &Linear, operands: &Operands) -> (usize, usize) {
    let (tallest, unit) = match operands {
        Operands::Integer { .. } => (256, BAND),
        Operands::Rotated { .. } => (256, int8::SIDE),
        // The float GEMM decodes and transposes its weights again for each tile, so its tiles are taller.
        Operands::Float { .. } => (768, BAND),
    };
    let bands = op.output.rows.div_ceil(tallest);
    let height = op.output.rows.div_ceil(bands).next_multiple_of(unit);
    let parts = (8 * rayon::current_num_threads()).div_ceil(bands);
    (height, (op.output.cols / parts).next_multiple_of(COLUMN_UNIT).clamp(COLUMN_UNIT, 2 * COLUMN_UNIT))
}

fn stage_rotated<'a, S: Simd>(
    simd: S,
    kernel: int8::Kernel,
    op: &'a Linear,
    activations: &'a mut int8::Activations,
) -> Vec<Operands<'a>> {
    activations.stage(simd, kernel, &Input::new(&op.input), op.input.rows, op.norm.as_ref().map(row_norm).as_ref());
    let (activations, matrices) = (&*activations, op.projections.iter().map(|projection| &projection.matrix));
    matrices.map(|matrix| Operands::Rotated { kernel, weights: matrix.handle.get(), activations }).collect()
}

fn stage<'a, S: Simd>(
    simd: S,
    op: &'a Linear,
    workload: Workload,
    precision: Precision,
    staging: &'a mut Staging,
) -> Result<Vec<Operands<'a>>> {
    let (input, norm) = (Input::new(&op.input), op.norm.as_ref().map(row_norm));
    let (rows, inputs) = (op.input.rows, op.input.cols);
    let dtypes: Vec<DType> = op.projections.iter().map(|projection| projection.matrix.dtype).collect();
    let slot = |dtype| dtypes.iter().position(|&other| other == dtype).expect("the type of a projection");
    let (stride, runs) = (inputs + ROW_PADDING, rows * inputs / RUN);

    if dtypes.iter().any(|&dtype| !is_integer(dtype, precision)) {
        let staged = staging.floats.get(rows * stride).par_chunks_exact_mut(stride).with_min_len(8);
        staged.enumerate().for_each(|(row, staged)| normalize(simd, norm.as_ref(), input.row(row), staged));
    }
    for (index, &dtype) in dtypes.iter().enumerate() {
        if is_integer(dtype, precision) && slot(dtype) == index {
            let staged = &mut staging.quantized[index];
            staged.resize(staged.len().max(runs), Activations::zeroed());
            let bands = staged[..runs].par_chunks_mut(BAND * inputs / RUN).enumerate();
            bands.for_each_init(Aligned::default, |normed, (index, band)| {
                let (normed, height) = (normed.get(inputs), band.len() * RUN / inputs);
                for row in 0..height {
                    let mut values = input.row(index * BAND + row);
                    if norm.is_some() {
                        normalize(simd, norm.as_ref(), values, normed);
                        values = normed;
                    }
                    with_format!(dtype, quantize_row::<S>(simd, values, row, height, band));
                }
            });
        }
    }

    let staging = &*staging;
    let operands = op.projections.iter().zip(&dtypes).map(|(projection, &dtype)| {
        let weights = projection.matrix.handle.get::<Weights>();
        Ok(if is_integer(dtype, precision) {
            let activations = &staging.quantized[slot(dtype)][..runs];
            Operands::Integer { dtype, inputs, layout: weights.layout(), weights: weights.packed(simd)?, activations }
        } else {
            let input = Strided { data: staging.floats.values(), stride };
            Operands::Float { workload, weights: &weights.tensor, input }
        })
    });
    operands.collect()
}

pub fn normalize<S: Simd>(simd: S, norm: Option<&RowNorm>, input: &[f32], output: &mut [f32]) {
    simd.run(
        #[inline(always)]
        || math::normalize(norm, input, output),
    )
}

/// Computes `[rows, cols]` of a projection into `scratch.results[slot]`.
fn project<S: Simd>(
    simd: S,
    operands: &Operands,
    rows: Range<usize>,
    cols: Range<usize>,
    scratch: &mut Scratch,
    slot: usize,
) {
    let stride = padded(&cols);
    let Scratch { results, decoded, panels } = scratch;
    let (results, len) = (&mut results[slot], rows.len() * stride);
    // Only the float GEMM adds to what is there.
    let data = if matches!(operands, Operands::Float { .. }) { results.zeroed(len) } else { results.get(len) };
    let results = Strided { data, stride };
    match *operands {
        Operands::Integer { dtype, inputs, layout, weights, activations } => {
            let runs = inputs / RUN;
            let bands = activations[rows.start * runs..rows.end * runs].chunks(BAND * runs);
            for (band, results) in bands.zip(results.data.chunks_mut(BAND * stride)) {
                for (index, first) in cols.clone().step_by(PANEL).enumerate() {
                    let sums = decoded.zeroed(band.len() / runs * PANEL).as_chunks_mut().0;
                    with_format!(dtype, panel::<S>(simd, &layout.panel(weights, first / PANEL), band, sums));
                    for (sums, results) in sums.iter().zip(results.chunks_exact_mut(stride)) {
                        results[index * PANEL..][..PANEL].copy_from_slice(sums);
                    }
                }
            }
        }
        Operands::Rotated { kernel, weights, activations } => {
            int8::project(simd, kernel, activations, weights, [rows, cols], results);
        }
        Operands::Float { workload, weights, input } => {
            let input = Strided { data: &input.data[rows.start * input.stride..rows.end * input.stride], ..input };
            let weights = weights.slice_rows(cols);
            match workload {
                Workload::Step => project_by_dots(simd, input, &weights, results, decoded),
                Workload::Bulk => project_by_gemm(simd, input, &weights, results, decoded, panels),
            }
        }
    }
}

/// Reads float weights straight from their file; quantized ones are decoded four rows at a time.
fn project_by_dots<S: Simd>(
    simd: S,
    input: Strided<&[f32]>,
    weights: &Tensor,
    results: Strided<&mut [f32]>,
    decoded: &mut Aligned,
) {
    let (dtype, inputs) = (weights.dtype(), weights.shape()[1]);
    for (index, mut bytes) in weights.bytes().chunks(4 * dtype.row_bytes(inputs)).enumerate() {
        if dtype.is_quantized() {
            let values = decoded.get(bytes.len() / dtype.row_bytes(inputs) * inputs);
            dtype.dequantize(bytes, values);
            bytes = bytemuck::cast_slice(values);
        }
        let results = Strided { data: &mut results.data[4 * index..], stride: results.stride };
        match dtype {
            DType::F16 => four_outputs::<S, f16>(simd, input, inputs, bytes, results),
            DType::BF16 => four_outputs::<S, bf16>(simd, input, inputs, bytes, results),
            _ => four_outputs::<S, f32>(simd, input, inputs, bytes, results),
        }
    }
}

fn four_outputs<S: Simd, E: Element>(
    simd: S,
    input: Strided<&[f32]>,
    inputs: usize,
    weights: &[u8],
    results: Strided<&mut [f32]>,
) {
    // At an edge the kernel repeats a row, and the extra results are dropped.
    let mut weight_rows = weights.chunks_exact(inputs * E::BYTES).cycle();
    let weights = std::array::from_fn(|_| weight_rows.next().expect("a row of weights"));
    let mut results = results.data.chunks_mut(results.stride);
    for pair in input.data.chunks(2 * input.stride) {
        let rows = [&pair[..inputs], &pair[pair.len() - input.stride..][..inputs]];
        for (sums, results) in dots::<S, E>(simd, rows, weights).iter().zip(results.by_ref()) {
            results[..4].copy_from_slice(sums);
        }
    }
}

fn project_by_gemm<S: Simd>(
    simd: S,
    input: Strided<&[f32]>,
    weights: &Tensor,
    results: Strided<&mut [f32]>,
    decoded: &mut Aligned,
    panels: &mut Aligned,
) {
    /// The rows that pass over all the panels before the next ones do.
    const ROWS: usize = 96;
    let (dtype, outputs, inputs) = (weights.dtype(), weights.shape()[0], weights.shape()[1]);
    let stride = DEPTH_BLOCK + ROW_PADDING;
    let decoded = decoded.get(S::TILE_COLS * stride);
    for depth in pieces(inputs, DEPTH_BLOCK) {
        let panel_len = depth.len() * S::TILE_COLS;
        let panels = panels.get(outputs.div_ceil(S::TILE_COLS) * panel_len);
        let weight_rows = weights.bytes().chunks(S::TILE_COLS * dtype.row_bytes(inputs));
        for (panel, weight_rows) in panels.chunks_exact_mut(panel_len).zip(weight_rows) {
            let weight_rows = weight_rows.chunks_exact(dtype.row_bytes(inputs));
            let count = weight_rows.len();
            for (row, decoded) in weight_rows.zip(decoded.chunks_exact_mut(stride)) {
                let bytes = &row[dtype.row_bytes(depth.start)..dtype.row_bytes(depth.end)];
                dtype.dequantize(bytes, &mut decoded[..depth.len()]);
            }
            pack_panel::<S>(Strided { data: decoded, stride }, count, panel);
        }
        for rows in pieces(input.data.len() / input.stride, ROWS) {
            for (index, panel) in panels.chunks_exact(panel_len).enumerate() {
                let a = Strided { data: &input.data[rows.start * input.stride + depth.start..], ..input };
                let at = rows.start * results.stride + index * S::TILE_COLS;
                let c = Strided { data: &mut results.data[at..], stride: results.stride };
                gemm(simd, [rows.len(), S::TILE_COLS, depth.len()], a, panel, c);
            }
        }
    }
}
