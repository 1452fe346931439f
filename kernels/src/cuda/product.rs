//! Which kernel computes a [`Linear`], and the input that it expects. The op before may write that input.
//!
//! The exact precision is for checking. It uses f32 forms of decoding's kernels for any number of rows, and no tensor
//! cores but for int8.

use super::planner::Planner;
use super::ptx::{GEMM, GEMV, INT8, Kernel};
use super::weights::Layout;
use crate::ops::{Activation, Linear};
use crate::packing::held_as;
use crate::{Matrix, Precision, Workload};

/// A kernel, and the rows that a block takes. Those of one [`ProductKernel`] give the same bits.
pub type Shape = (Kernel, usize);
pub static GEMV_SHAPES: [Shape; 3] =
    [(GEMV.kernel("gemv_8"), 8), (GEMV.kernel("gemv_16"), 16), (GEMV.kernel("gemv_32"), 32)];
pub static GEMM_SHAPES: [Shape; 3] =
    [(GEMM.kernel("gemm_96"), 96), (GEMM.kernel("gemm_88"), 88), (GEMM.kernel("gemm_72"), 72)];
pub static LOW_GEMM: Shape = (GEMM.kernel("gemm_8"), 8);
pub static INT8_SHAPES: [Shape; 4] = [
    (INT8.kernel("int8_96"), 96),
    (INT8.kernel("int8_88"), 88),
    (INT8.kernel("int8_120"), 120),
    (INT8.kernel("int8_72"), 72),
];

/// The warps of a block of either GEMM. Each takes two bands.
pub fn gemm_warps((_, rows): Shape) -> usize {
    if rows == INT8_SHAPES[2].1 { 8 } else { 4 }
}

/// The kind of kernel that computes a product. The kinds round differently, so the choice never depends on the rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProductKernel {
    Exact,
    Gemv,
    Gemm,
    Int8,
}

impl ProductKernel {
    /// The GEMV serves any op, and so takes the rare ones that would only make the GEMM longer.
    pub fn of(planner: &Planner, op: &Linear) -> Self {
        let dtype = |index: usize| held_as(op.projections[index].matrix.dtype, planner.precision);
        let common = match op.activation {
            Activation::None => true,
            Activation::Silu => false,
            Activation::SwiGlu => dtype(0) == dtype(1) && op.residual.is_none(),
        };
        match planner.precision {
            _ if op.is_int8() => Self::Int8,
            Precision::Exact => Self::Exact,
            Precision::Fast if common && planner.workload == Workload::Bulk && !op.few_rows => Self::Gemm,
            Precision::Fast => Self::Gemv,
        }
    }

    /// The GEMM's last block reads whole tiles of rows.
    pub fn spare_rows(self) -> usize {
        match self {
            Self::Gemm => GEMM_SHAPES[0].1,
            Self::Int8 => INT8_SHAPES[2].1,
            Self::Exact | Self::Gemv => 0,
        }
    }
}

pub fn layout(precision: Precision, matrix: &Matrix) -> Layout {
    Layout::new(held_as(matrix.dtype, precision), matrix.outputs, matrix.inputs)
}

/// The columns of the staged input: those of the matrix with the most padding.
pub fn staged_width(precision: Precision, op: &Linear) -> usize {
    op.projections.iter().map(|projection| layout(precision, &projection.matrix).width()).max().unwrap_or(0)
}
