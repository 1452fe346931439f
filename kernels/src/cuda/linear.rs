//! Launches [`Linear`]: a pass that normalises and stages the input, unless it was handed over, and then a product
//! from `gemv.cu` or `gemm.cu`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::card::Card;
use super::kernel::{Call, Kernel, Module, Output, Rows, module};
use super::plan::{Planner, Region};
use super::weights::{BAND, Layout, TILE, Weights};
use super::{held_as, rowwise, value_bytes};
use crate::ops::{Activation, Linear, MAX_PROJECTIONS, Projection};
use crate::{Matrix, Precision, Workload};

static GEMV: Module = module!("gemv", 75, 80, 90);
static GEMM: Module = module!("gemm", 75, 80);

/// Kernels that give the same bits, each with the rows that a block takes.
type Shapes = [(Kernel, usize); 3];
static GEMV_SHAPES: Shapes = [(GEMV.kernel("gemv_8"), 8), (GEMV.kernel("gemv_16"), 16), (GEMV.kernel("gemv_32"), 32)];
static GEMM_SHAPES: Shapes = [(GEMM.kernel("gemm_96"), 96), (GEMM.kernel("gemm_88"), 88), (GEMM.kernel("gemm_72"), 72)];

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
    residual: Rows,
    output: Output,
    rows: u32,
    residual_rows: u32,
    input_tiles: u32,
    activation: u32,
}

fn layout(precision: Precision, matrix: &Matrix) -> Layout {
    Layout::new(held_as(matrix.dtype, precision), matrix.outputs, matrix.inputs)
}

/// The columns of the staged input: those of the matrix with the most padding.
pub fn staged_width(precision: Precision, op: &Linear) -> usize {
    op.projections.iter().map(|projection| layout(precision, &projection.matrix).width()).max().unwrap_or(0)
}

pub fn staged_bytes(planner: &Planner, op: &Linear) -> usize {
    // The GEMM's last block reads whole tiles of rows.
    let spare_rows = if uses_gemm(planner, op) { GEMM_SHAPES[0].1 } else { 0 };
    (op.input.rows + spare_rows) * staged_width(planner.precision, op) * value_bytes(planner.precision)
}

/// The GEMV serves any op, and so takes the rare ones that would only make the GEMM longer. The choice never depends
/// on the rows, as the two round differently.
fn uses_gemm(planner: &Planner, op: &Linear) -> bool {
    let dtype = |index: usize| held_as(op.projections[index].matrix.dtype, planner.precision);
    let common = match op.activation {
        Activation::None => true,
        Activation::Silu => false,
        Activation::SwiGlu => dtype(0) == dtype(1) && op.residual.is_none(),
    };
    common && planner.precision == Precision::Fast && planner.workload == Workload::Bulk
}

pub fn plan(planner: &mut Planner, op: &Linear) -> Result<()> {
    let (gated, rows) = (op.activation == Activation::SwiGlu, op.input.rows);
    let (input, row_scales) = stage(planner, op);
    let output = match gated {
        true => planner.offer(&op.output),
        false => Output { values: planner.rows(&op.output), handover: Rows::default() },
    };
    let gemm = uses_gemm(planner, op);
    let bands_per_block = if gemm { 8 >> usize::from(gated) } else { 1 };
    let (projections, blocks) = divide(planner, op, bands_per_block);
    let arguments = Arguments {
        projections,
        input,
        row_scales,
        residual: planner.rows(&op.residual),
        output,
        rows: rows as u32,
        residual_rows: op.residual.as_ref().map_or(1, |residual| residual.rows as u32),
        input_tiles: op.input.cols.div_ceil(TILE) as u32,
        activation: op.activation as u32,
    };

    // A GEMV's warp takes at least 256 columns.
    let warps = if gemm { 4 } else { (op.input.cols.div_ceil(4 * TILE) << usize::from(gated)).min(8) };
    let call = |(kernel, tile): (Kernel, usize), arguments: &Arguments| {
        kernel.call([rows.div_ceil(tile), blocks, 1], 32 * warps, arguments)
    };
    let shape = match planner.precision {
        Precision::Exact => (GEMV.kernel("gemv_exact"), 8),
        Precision::Fast if gemm => GEMM_SHAPES[choose_shape(planner, op, arguments, call)?],
        Precision::Fast => GEMV_SHAPES.into_iter().find(|(_, tile)| rows <= *tile).unwrap_or(GEMV_SHAPES[2]),
    };
    planner.push(call(shape, &arguments));
    Ok(())
}

/// The staged input, with a stride in bytes, and the address of its rows' scales.
fn stage(planner: &mut Planner, op: &Linear) -> (Rows, u64) {
    if let Some(Rows { address, stride }) = planner.received {
        return (Rows { address, stride: 2 * stride }, 0);
    }
    let width = staged_width(planner.precision, op);
    let address = planner.region(Region::Staged, staged_bytes(planner, op));
    let staged = Rows { address, stride: (width * value_bytes(planner.precision)) as u64 };
    let row_scales = match planner.precision {
        Precision::Fast => planner.region(Region::RowScales, 4 * op.input.rows),
        Precision::Exact => 0,
    };
    rowwise::stage(planner, &op.input, op.norm.as_ref(), staged, width, row_scales);
    (staged, row_scales)
}

/// Deals the projections' bands to blocks, and counts those. Under SwiGLU the gate's blocks do both matrices.
fn divide(planner: &Planner, op: &Linear, bands_per_block: usize) -> ([ProjectionArguments; MAX_PROJECTIONS], usize) {
    let mut all = [ProjectionArguments { first_block: u32::MAX, ..Zeroable::zeroed() }; MAX_PROJECTIONS];
    let (mut columns, mut blocks) = (0, 0);
    for (index, (arguments, projection)) in all.iter_mut().zip(&op.projections).enumerate() {
        let (matrix, layout) = (&projection.matrix, layout(planner.precision, &projection.matrix));
        arguments.weights = layout.at(planner.resource(&matrix.handle));
        arguments.bias = planner.address(&projection.bias);
        (arguments.outputs, arguments.bands) = (matrix.outputs as u32, layout.bands as u32);
        if index == 0 || op.activation != Activation::SwiGlu {
            (arguments.first_column, arguments.first_block) = (columns as u32, blocks as u32);
            columns += matrix.outputs;
            blocks += matrix.outputs.div_ceil(BAND * bands_per_block);
        }
    }
    (all, blocks)
}

/// The GEMM shape that is fastest on this card: timed once for each large problem, and otherwise the least padded.
fn choose_shape(
    planner: &Planner,
    op: &Linear,
    mut arguments: Arguments,
    call: impl Fn((Kernel, usize), &Arguments) -> Call,
) -> Result<usize> {
    let (rows, shapes) = (op.input.rows, 0..GEMM_SHAPES.len());
    if planner.is_measuring() || op.output.words() * op.input.cols < WORTH_TIMING {
        return Ok(shapes.min_by_key(|shape| rows.next_multiple_of(GEMM_SHAPES[*shape].1)).unwrap_or(0));
    }
    // Rows count only through the grids that they make, so prompts and windows of all lengths are few problems.
    let blocks = GEMM_SHAPES.map(|(_, tile)| rows.div_ceil(tile));
    let mut problem = format!("{blocks:?} blocks, {} inputs", op.input.cols);
    for Projection { matrix, .. } in &op.projections {
        problem += &format!(", {} {}", matrix.outputs, held_as(matrix.dtype, planner.precision));
    }
    // With no outputs the kernel does all its arithmetic and stores nothing, so no resource changes.
    arguments.projections.iter_mut().for_each(|projection| projection.outputs = 0);
    planner.cuda.tuner.choose(&planner.cuda.stream, problem, GEMM_SHAPES.map(|shape| call(shape, &arguments)).into())
}

/// The name of the file that holds a card's choices. Another driver or other kernels get another file.
pub fn tuning_file(card: &Card) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one((card.to_string(), GEMM.builds)))
}
