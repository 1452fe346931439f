//! Plans a [`Linear`] with gemv.wgsl, gemm.wgsl or gemm_int8.wgsl.

use std::ops::Range;

use m3_quant::{DType, rotated};

use super::dispatch::{Dispatch, Grid, Scratch};
use super::form::{Form, MOST_GROUPS, WORK_OF_A_BYTE, pieces};
use super::planner::Planner;
use super::rowwise::normalizing;
use super::shader::Element::{Float, Integer, Packed, Quad};
use super::weights::{Layout, STRIP};
use crate::ops::{Activation, Linear, Norm};
use crate::{View, Workload};

/// A GEMV of so many outputs has workgroups enough for any GPU, even if each takes eight strips and not four.
const MANY_OUTPUTS: usize = 6144;
/// The rows and the columns of a GEMM's tile when there are few rows.
const SMALL_TILE: [usize; 2] = [32, 64];
/// A multiple of every tile's rows.
const MOST_ROWS: usize = 128;
/// As in gemm_int8.wgsl.
const INT8_STRIPS: usize = 32;

/// Some columns of the output, with what they are made from: one part of a matrix, or of a gate and of its partner.
struct Product {
    cols: Range<usize>,
    factors: Vec<Factor>,
}

struct Factor {
    dtype: DType,
    strips: Grid,
    bias: Option<View>,
}

impl Product {
    fn all_of(form: &Form, op: &Linear) -> Vec<Self> {
        let (mut products, mut first_col) = (Vec::new(), 0);
        for projections in op.projections.chunks(if is_gated(op) { 2 } else { 1 }) {
            let layouts = Vec::from_iter(projections.iter().map(|it| Layout::of_matrix(form, &it.matrix)));
            let finest = layouts.iter().min_by_key(|layout| layout.part_rows).expect("a projection");
            for rows in finest.parts() {
                let factors = projections.iter().zip(&layouts).map(|(projection, layout)| Factor {
                    dtype: layout.dtype,
                    strips: layout.strips(&projection.matrix.handle, &rows),
                    bias: projection.bias.as_ref().map(|bias| bias.slice_cols(rows.clone())),
                });
                products.push(Self { cols: first_col + rows.start..first_col + rows.end, factors: factors.collect() });
            }
            first_col += projections[0].matrix.outputs;
        }
        products
    }

    /// The workgroups along its columns, if each takes so many `strips` of its matrices together.
    fn groups(&self, strips: usize) -> usize {
        self.cols.len().div_ceil(STRIP * strips / self.factors.len())
    }

    fn work(&self, rows: usize, inputs: usize) -> u64 {
        let bytes = self.factors.iter().map(|factor| 4 * factor.strips.rows * factor.strips.cols).sum::<usize>();
        (2 * rows * inputs * self.cols.len() * self.factors.len()).max(WORK_OF_A_BYTE * bytes) as u64
    }
}

fn is_gated(op: &Linear) -> bool {
    op.activation == Activation::SwiGlu
}

/// Of all its matrices.
fn outputs_of(op: &Linear) -> usize {
    op.projections.iter().map(|projection| projection.matrix.outputs).sum()
}

pub fn plan(planner: &mut Planner, op: &Linear, workload: Workload) {
    let (form, is_step) = (planner.form, (workload == Workload::Step || op.few_rows) && !op.is_int8());
    let products = Product::all_of(form, op);
    let views = [&op.input, &op.output].into_iter().chain(&op.residual);
    let stride = views.map(|view| view.stride).fold(op.input.cols, usize::max);
    let most = form.most_rows(stride, 2 * (op.input.cols * outputs_of(op)) as u64).min(MOST_GROUPS);
    for rows in pieces(op.input.rows, most, if is_step { form.tiling.gemv_rows } else { MOST_ROWS }) {
        let piece = Piece { form, op, rows };
        match is_step {
            true => piece.gemv(planner, &products),
            false if op.is_int8() => piece.gemm_int8(planner, &products),
            false => piece.gemm(planner, &products),
        }
    }
}

/// Some rows of the op.
struct Piece<'a> {
    form: &'a Form,
    op: &'a Linear,
    rows: Range<usize>,
}

impl Piece<'_> {
    fn input(&self) -> View {
        self.op.input.slice_rows(self.rows.clone())
    }

    /// The input past its norm, if it has one.
    fn normalized(&self, planner: &mut Planner) -> Grid {
        let Some(norm) = &self.op.norm else { return self.input().into() };
        let staged = Grid::scratch(Scratch::Values, self.rows.len(), self.op.input.cols);
        planner.dispatches.push(normalizing(self.form, self.input(), Some(norm)).write("output", Quad, staged.clone()));
        staged
    }

    fn gemv(&self, planner: &mut Planner, products: &[Product]) {
        let (input, gain, eps) = match &self.op.norm {
            Some(Norm::Rms { weight, eps }) => (self.input().into(), Some(weight.clone()), *eps),
            _ => (self.normalized(planner), None, 0.0),
        };
        // The sums of 32 rows have no room beside a patch of f32 weights, or in workgroup memory unless subgroups add them first.
        let has_floats = products.iter().flat_map(|product| &product.factors).any(|factor| factor.dtype == DType::F32);
        let most_rows = self.form.tiling.gemv_rows.min(if has_floats || self.form.cluster() == 1 { 16 } else { 32 });
        let tile = self.rows.len().next_power_of_two().min(most_rows);
        // A second strip halves the reads of the inputs, but many rows need the registers that it would take.
        let strips = if 4 * tile <= most_rows { self.form.tiling.gemv_strips } else { 1 };
        // Every workgroup reads all the inputs.
        let group_strips = if outputs_of(self.op) >= MANY_OUTPUTS { 4 * strips } else { 4 };
        let most = if is_gated(self.op) { 1 } else { crate::ops::MAX_PROJECTIONS };
        for products in products.chunks(most) {
            planner.pack(products.len(), |some| {
                let products = &products[some];
                let mut dispatch = Dispatch::new("gemv", "gemv", 64 * group_strips / strips)
                    .constant("ROWS", tile)
                    .constant("STRIPS", strips)
                    .constant("CLUSTER", self.form.cluster())
                    .float("eps", eps)
                    .read("input", Quad, input.clone())
                    .reads("gain", Quad, gain.clone());
                let mut groups = 0;
                for (index, product) in products.iter().enumerate() {
                    dispatch = dispatch.number(format!("first_group_{index}"), groups);
                    groups += product.groups(group_strips);
                }
                self.with_products(dispatch, products, [self.rows.len().div_ceil(tile), groups, 1])
            });
        }
    }

    fn gemm_tile(&self) -> [usize; 2] {
        if self.rows.len() > 3 * SMALL_TILE[0] { self.form.tiling.gemm } else { SMALL_TILE }
    }

    fn gemm_int8(&self, planner: &mut Planner, products: &[Product]) {
        let (rows, cols) = (self.rows.len(), self.op.input.cols);
        let [tile, _] = self.gemm_tile();
        let (codes, scales) = (Grid::scratch(Scratch::Values, rows, cols / 4), Grid::scratch(Scratch::Scales, rows, 1));
        let quantizing = normalizing(self.form, self.input(), self.op.norm.as_ref())
            .constant("GROUP", rotated::group(cols))
            .float("rotation_gain", rotated::gain(rotated::group(cols)))
            .write("output", Integer, codes.clone())
            .write("row_scale", Float, scales.clone());
        planner.dispatches.push(quantizing);
        for product in products.chunks(1) {
            let dispatch = Dispatch::new("gemm_int8", "gemm_int8", 256)
                .constant("ROWS", tile)
                .read("input", Packed, codes.clone())
                .read("row_scale", Float, scales.clone());
            let groups = [rows.div_ceil(tile), product[0].groups(INT8_STRIPS), 1];
            planner.dispatches.push(self.with_products(dispatch, product, groups));
        }
    }

    fn gemm(&self, planner: &mut Planner, products: &[Product]) {
        let (form, rows) = (self.form, self.rows.len());
        let (element, input, scales) = if form.halves {
            let staged = Grid::scratch(Scratch::Values, rows, self.op.input.cols / 2);
            let scales = Grid::scratch(Scratch::Scales, rows, 1);
            let staging = normalizing(form, self.input(), self.op.norm.as_ref());
            planner.dispatches.push(staging.write("output", Packed, staged.clone()).write(
                "row_scale",
                Float,
                scales.clone(),
            ));
            (Packed, staged, Some(scales))
        } else {
            (Quad, self.normalized(planner), None)
        };
        let [tile, cols] = self.gemm_tile();
        for product in products.chunks(1) {
            let dispatch = Dispatch::new("gemm", "gemm", 2 * cols)
                .constant("ROWS", tile)
                .constant("COLS", cols)
                .with_halves_and_matrices(form)
                .read("input", element, input.clone())
                .reads("row_scale", Float, scales.clone());
            let groups = [rows.div_ceil(tile), product[0].groups(cols / STRIP), 1];
            planner.dispatches.push(self.with_products(dispatch, product, groups));
        }
    }

    /// Adds what weights.wgsl and finish.wgsl need.
    fn with_products(&self, dispatch: Dispatch, products: &[Product], groups: [usize; 3]) -> Dispatch {
        let Self { op, rows, .. } = self;
        let repeats = op.residual.as_ref().is_some_and(|residual| residual.rows < op.output.rows);
        let residual = op.residual.as_ref().map(|it| if repeats { it.clone() } else { it.slice_rows(rows.clone()) });
        let mut dispatch = dispatch
            .constant("PRODUCTS", products.len())
            .constant("GATED", is_gated(op))
            .constant("SILU", op.activation != Activation::None)
            .number("rows", rows.len())
            .number("octets", op.input.cols / 8)
            .number("first_residual", if repeats { rows.start } else { 0 })
            .number("residual_rows", residual.as_ref().map_or(1, |residual| residual.rows));
        for (index, Product { cols, factors }) in products.iter().enumerate() {
            for (matrix, Factor { dtype, strips, bias }) in (index..).zip(factors) {
                dispatch = dispatch.weights(*dtype, strips.clone()).reads(format!("bias_{matrix}"), Quad, bias.clone());
            }
            dispatch = dispatch
                .reads(format!("residual_{index}"), Quad, residual.as_ref().map(|it| it.slice_cols(cols.clone())))
                .write(format!("output_{index}"), Quad, op.output.slice_rows(rows.clone()).slice_cols(cols.clone()));
        }
        dispatch.sized(groups, products.iter().map(|product| product.work(rows.len(), op.input.cols)).sum())
    }
}
