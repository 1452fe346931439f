//! A run's moments, damped and factored for feedback.

use nalgebra::DMatrix;

use crate::moments::{self, RUN};

/// Each column's own moment is raised by this share. What calibration saw of the correlations holds only in part for
/// other material, and on SmolLM2 less damping is worse even on text of the same kind.
const DAMPING: f64 = 0.2;

/// And by this share of the run's mean, since an input that calibration never woke may wake in a song.
const FLOOR: f64 = 0.01;

/// What rounding one run of columns needs.
pub struct Factor {
    /// The columns, from the least important to the most. They are rounded from the last.
    pub(super) order: Vec<usize>,
    /// For each column, what its rounding error costs once later columns have made up for it as far as they can.
    pub(super) costs: Vec<f32>,
    /// The Cholesky factor in that order, column after column, with its diagonal scaled to 1.
    shares: Vec<f32>,
    /// The whole damped matrix.
    moments: Vec<f32>,
    /// What they were divided by.
    mean: f64,
}

impl Factor {
    /// From a run's [triangle](moments) of means over some `samples`. With few of them, it tends to the plain
    /// quantizer's. It is none if no inputs could have such moments.
    pub fn new(triangle: &[f32], samples: f64) -> Option<Self> {
        let cols = (2 * triangle.len()).isqrt();
        assert_eq!(triangle.len(), moments::triangle(cols), "a whole triangle");
        let at = |i: usize, j: usize| f64::from(triangle[moments::triangle(i.max(j)) + i.min(j)]);
        let mean = (0..cols).map(|i| at(i, i)).sum::<f64>() / cols as f64;
        let unit = if mean > 0.0 { mean.recip() } else { 0.0 };
        let scarcity = RUN as f64 / samples.max(1.0);
        // Below ten samples for each column, their importance is in doubt too.
        let doubt = (scarcity - 0.1).max(0.0);
        let (raised, floor) = (1.0 + DAMPING + scarcity, FLOOR + doubt * doubt);
        let damped = |i, j| if i == j { at(i, i) * unit * raised + floor } else { at(i, j) * unit };

        let mut order = Vec::from_iter(0..cols);
        order.sort_by(|&a, &b| at(a, a).total_cmp(&at(b, b)));
        // nalgebra's is plain scalar code, with no fused operations and no threads, so every machine gets these bits.
        let lower = DMatrix::from_fn(cols, cols, |i, j| damped(order[i], order[j])).cholesky()?.unpack_dirty();
        let (mut costs, mut shares) = (vec![0.0; cols], Vec::with_capacity(cols * cols));
        for (place, column) in lower.as_slice().chunks(cols).enumerate() {
            costs[order[place]] = (column[place] * column[place]) as f32;
            shares.extend(column.iter().map(|value| (value / column[place]) as f32));
        }
        let moments = (0..cols).flat_map(|i| (0..cols).map(move |j| damped(i, j) as f32)).collect();
        Some(Self { order, costs, shares, moments, mean })
    }

    pub fn columns(&self) -> usize {
        self.order.len()
    }

    /// The mean square of the output that a run of weights, or of their errors, would give.
    pub fn energy(&self, run: &[f32]) -> f64 {
        let product = |col| self.moments(col).iter().zip(run).map(|(moment, value)| moment * value).sum::<f32>();
        self.mean * run.iter().enumerate().map(|(col, &value)| f64::from(value * product(col))).sum::<f64>()
    }

    /// How much of the error of each column after it in the order goes to the one at `place`.
    #[inline(always)]
    pub(super) fn shares(&self, place: usize) -> &[f32] {
        &self.shares[place * self.columns()..][place + 1..self.columns()]
    }

    #[inline(always)]
    pub(super) fn moments(&self, col: usize) -> &[f32] {
        &self.moments[col * self.columns()..][..self.columns()]
    }
}
