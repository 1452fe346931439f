//! What an adapter adds to one tensor, a few rows at a time. Sums run in a fixed order, to the same bits anywhere.

use std::ops::Range;
use std::sync::Arc;

/// Row-major values.
pub struct Matrix {
    pub cols: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    /// `self * right`.
    pub fn times(&self, right: &Self) -> Self {
        let mut values = vec![0.0; self.rows() * right.cols];
        multiply(&(0..self.rows()).map(|row| self.row(row)).collect::<Vec<_>>(), right, &mut values);
        Self { cols: right.cols, values }
    }
}

/// `out = left * right`, in strips narrow enough that the sums stay in registers and `right`'s share in cache.
fn multiply(left: &[&[f32]], right: &Matrix, out: &mut [f32]) {
    fn strip<const WIDTH: usize>(left: &[&[f32]], right: &Matrix, start: usize, out: &mut [f32]) {
        let strip: Vec<[f32; WIDTH]> =
            right.values.chunks(right.cols).map(|row| row[start..].as_chunks().0[0]).collect();
        for (factors, out) in left.iter().zip(out.chunks_mut(right.cols)) {
            let mut sums = [0.0; WIDTH];
            for (factor, terms) in factors.iter().zip(&strip) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
            }
            out[start..][..WIDTH].copy_from_slice(&sums);
        }
    }
    let wide = right.cols / 32 * 32;
    (0..wide).step_by(32).for_each(|start| strip::<32>(left, right, start, out));
    (wide..right.cols).for_each(|start| strip::<1>(left, right, start, out));
}

pub enum Term {
    LowRank {
        up: Matrix,
        down: Matrix,
    },
    Kronecker {
        outer: Matrix,
        inner: Matrix,
    },
    /// As large as the tensor itself, so it stays in its file.
    Dense(m3_quant::Tensor),
}

impl Term {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::LowRank { up, down } => [up.rows(), down.cols],
            Self::Kronecker { outer, inner } => [outer.rows() * inner.rows(), outer.cols * inner.cols],
            Self::Dense(tensor) => [tensor.shape()[0], tensor.shape()[1..].iter().product()],
        }
    }

    /// Whether `test` holds for some row of a dense term, which is never decoded whole.
    pub fn any_row(tensor: &m3_quant::Tensor, test: impl Fn(&[f32]) -> bool) -> bool {
        (0..tensor.shape()[0]).any(|row| test(&tensor.slice_rows(row..row + 1).to_f32()))
    }

    pub fn is_zero(&self) -> bool {
        let is_zero = |values: &[f32]| values.iter().all(|&value| value == 0.0);
        match self {
            Self::LowRank { up: a, down: b } | Self::Kronecker { outer: a, inner: b } => {
                is_zero(&a.values) || is_zero(&b.values)
            }
            Self::Dense(tensor) => !Self::any_row(tensor, |row| !is_zero(row)),
        }
    }
}

pub struct Delta {
    /// Shared by the parts of a fused module.
    pub term: Arc<Term>,
    pub scale: f32,
    /// The term's row for the tensor's row 0. Rows wrap around, so half of them swaps the halves.
    pub first_row: usize,
    /// A row of the tensor that is out of that order, and the term's row for it: a slim head's row for stop.
    pub stray_row: Option<[usize; 2]>,
}

/// A low-rank delta, as `up * down`.
pub struct Factors<'a> {
    delta: &'a Delta,
    up: &'a Matrix,
    down: &'a Matrix,
}

impl Factors<'_> {
    pub fn rank(&self) -> usize {
        self.up.cols
    }

    /// `[rank, inputs]`
    pub fn down(&self) -> &[f32] {
        &self.down.values
    }

    /// For one of the tensor's rows, with the scale in it.
    pub fn up(&self, row: usize) -> impl Iterator<Item = f32> {
        self.up.row(self.delta.source_row(row)).iter().map(|value| self.delta.scale * value)
    }
}

impl Delta {
    fn source_row(&self, row: usize) -> usize {
        match self.stray_row {
            Some([stray, source]) if row == stray => source,
            _ => (self.first_row + row) % self.term.shape()[0],
        }
    }

    pub fn factors(&self) -> Option<Factors<'_>> {
        if let Term::LowRank { up, down } = &*self.term { Some(Factors { delta: self, up, down }) } else { None }
    }

    pub fn compute(&self, rows: Range<usize>, out: &mut [f32]) {
        let [_, width] = self.term.shape();
        let rows = rows.map(|row| self.source_row(row));
        match &*self.term {
            Term::LowRank { up, down } => multiply(&rows.map(|row| up.row(row)).collect::<Vec<_>>(), down, out),
            Term::Kronecker { outer, inner } => {
                for (row, out) in rows.zip(out.chunks_mut(width)) {
                    for (factor, out) in outer.row(row / inner.rows()).iter().zip(out.chunks_mut(inner.cols)) {
                        out.iter_mut().zip(inner.row(row % inner.rows())).for_each(|(out, term)| *out = factor * term);
                    }
                }
            }
            Term::Dense(tensor) => {
                for (row, out) in rows.zip(out.chunks_mut(width)) {
                    tensor.dtype().dequantize(tensor.slice_rows(row..row + 1).bytes(), out);
                }
            }
        }
        out.iter_mut().for_each(|value| *value *= self.scale);
    }
}
