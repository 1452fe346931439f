//! What an adapter adds to one tensor, a few rows at a time.

use std::ops::Range;
use std::sync::Arc;

use m3_quant::Tensor;

use super::matrix::Matrix;
use super::start::Start;
use crate::rows::sum_of_squares;

/// The matrix that an adapter's tensors stand for.
pub enum Term {
    LowRank {
        up: Matrix,
        down: Matrix,
    },
    Kronecker {
        outer: Matrix,
        inner: Matrix,
    },
    /// Two products of an up and a down, multiplied value by value.
    Hadamard([(Matrix, Matrix); 2]),
    /// As large as the tensor itself, so it stays in its file.
    Dense(Tensor),
}

impl Term {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::LowRank { up, down } | Self::Hadamard([(up, down), _]) => [up.rows(), down.cols],
            Self::Kronecker { outer, inner } => [outer.rows() * inner.rows(), outer.cols * inner.cols],
            Self::Dense(tensor) => [tensor.shape()[0], tensor.shape()[1..].iter().product()],
        }
    }

    /// Whether `test` holds for some row of a dense term, which is never decoded whole.
    pub fn any_row(tensor: &Tensor, test: impl Fn(&[f32]) -> bool) -> bool {
        (0..tensor.shape()[0]).any(|row| test(&tensor.slice_rows(row..row + 1).to_f32()))
    }

    fn is_zero(&self) -> bool {
        match self {
            Self::LowRank { up: a, down: b } | Self::Kronecker { outer: a, inner: b } => a.is_zero() || b.is_zero(),
            Self::Hadamard(pairs) => pairs.iter().any(|(up, down)| up.is_zero() || down.is_zero()),
            Self::Dense(tensor) => !Self::any_row(tensor, |row| row.iter().any(|&value| value != 0.0)),
        }
    }

    fn compute(&self, rows: impl Iterator<Item = usize> + Clone, out: &mut [f32]) {
        let [_, width] = self.shape();
        match self {
            Self::LowRank { up, down } => up.rows_times(rows, down, out),
            Self::Kronecker { outer, inner } => {
                for (row, out) in rows.zip(out.chunks_mut(width)) {
                    for (factor, out) in outer.row(row / inner.rows()).iter().zip(out.chunks_mut(inner.cols)) {
                        out.iter_mut().zip(inner.row(row % inner.rows())).for_each(|(out, term)| *out = factor * term);
                    }
                }
            }
            Self::Hadamard([first, second]) => {
                let mut factors = vec![0.0; out.len()];
                first.0.rows_times(rows.clone(), &first.1, out);
                second.0.rows_times(rows, &second.1, &mut factors);
                out.iter_mut().zip(factors).for_each(|(out, factor)| *out *= factor);
            }
            Self::Dense(tensor) => {
                for (row, out) in rows.zip(out.chunks_mut(width)) {
                    tensor.dtype().dequantize(tensor.slice_rows(row..row + 1).bytes(), out);
                }
            }
        }
    }
}

/// How a scaled term T changes the weights W.
#[derive(Clone)]
pub enum Join {
    /// W + T.
    Add,
    /// HiRA: W + W T, value by value.
    Multiply,
    /// DoRA: each row of W + T, brought to one of these lengths.
    Rescale(Arc<[f32]>),
}

#[derive(Clone)]
pub struct Delta {
    /// Shared by the parts of a fused module.
    pub(super) term: Arc<Term>,
    /// The adapter's own, for the term.
    pub(super) scale: f32,
    /// The user's, for the whole change.
    pub(super) strength: f32,
    pub(super) join: Join,
    /// What training took out of the weights, until [`against`](Self::against) has put that into the term.
    pub(super) start: Option<Start>,
    /// The term's row for the tensor's row 0. Rows wrap around, so half of them swaps the halves.
    pub(super) first_row: usize,
    /// A row of the tensor that is out of that order, and the term's row for it: a slim head's row for stop.
    pub(super) stray_row: Option<[usize; 2]>,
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
        let scale = self.delta.strength * self.delta.scale;
        self.up.row(self.delta.source_row(row)).iter().map(move |value| scale * value)
    }
}

impl Delta {
    fn source_row(&self, row: usize) -> usize {
        match self.stray_row {
            Some([stray, source]) if row == stray => source,
            _ => (self.first_row + row) % self.term.shape()[0],
        }
    }

    pub(super) fn is_zero(&self) -> bool {
        !matches!(self.join, Join::Rescale(_)) && (self.scale == 0.0 || self.term.is_zero())
    }

    pub(super) fn settings(&self) -> String {
        let multiplies = matches!(self.join, Join::Multiply);
        format!(" {} {} {multiplies} {:?} {}", self.strength, self.scale, self.start, self.first_row)
    }

    /// The delta to use with a tensor. Only one that [has a start](Start) calls `weights`, for all the tensor's values.
    /// Without them it has the right shapes, as a dry run needs, but not the right values.
    pub fn against(&self, weights: impl FnOnce() -> Option<Vec<f32>>) -> Self {
        let (Some(start), Term::LowRank { up, down }) = (self.start, &*self.term) else { return self.clone() };
        let zeros = |like: &Matrix| Matrix::from_fn(like.shape(), |_, _| 0.0);
        let (left, right) = match weights() {
            Some(values) => start.factors(&Matrix { cols: down.cols, values }, up.cols, self.scale),
            None => (zeros(up), zeros(down)),
        };
        let tensor_row = |row| (row + up.rows() - self.first_row) % up.rows();
        let left = Matrix::from_fn(left.shape(), |row, col| -left.row(tensor_row(row))[col]);
        let up = Matrix::from_fn(up.shape(), |row, col| self.scale * up.row(row)[col]);
        let term = Term::LowRank { up: up.beside(&left), down: down.above(&right) };
        Self { term: term.into(), scale: 1.0, start: None, ..self.clone() }
    }

    /// If it can run beside its matrix, as two thin products.
    pub fn factors(&self) -> Option<Factors<'_>> {
        match (&*self.term, &self.join) {
            (Term::LowRank { up, down }, Join::Add) => Some(Factors { delta: self, up, down }),
            _ => None,
        }
    }

    /// What it adds to some `rows` of a tensor, which has these `weights` there before any adapter.
    pub fn compute(&self, rows: Range<usize>, weights: &[f32], out: &mut [f32]) {
        assert!(self.start.is_none(), "a delta is first set against its tensor");
        let rows = rows.map(|row| self.source_row(row));
        self.term.compute(rows.clone(), out);
        let (scale, [_, width]) = (self.strength * self.scale, self.term.shape());
        match &self.join {
            Join::Add => out.iter_mut().for_each(|value| *value *= scale),
            Join::Multiply => out.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight),
            Join::Rescale(lengths) => {
                for ((row, out), weights) in rows.zip(out.chunks_mut(width)).zip(weights.chunks(width)) {
                    out.iter_mut().zip(weights).for_each(|(value, weight)| *value = weight + self.scale * *value);
                    let length = sum_of_squares(out).sqrt() as f32;
                    let gain = if length > 0.0 { lengths[row] / length } else { 0.0 };
                    out.iter_mut().zip(weights).for_each(|(sum, weight)| *sum = self.strength * (gain * *sum - weight));
                }
            }
        }
    }
}
