//! OLoRA and PiSSA start training from a part of the weights, which they take out of them. Their files hold only the
//! trained factors, so that part is worked out again here. Sums are in f64 and in a fixed order.

use nalgebra::DMatrix;
use rayon::prelude::*;

use super::matrix::Matrix;

/// A singular vector has converged when its residual is this share of the smallest value that is wanted.
const TOLERANCE: f64 = 1e-7;
/// What is left of a vector that lay wholly in a basis, as a share of its length.
const NOTHING: f64 = 1e-10;
/// The rows that one thread takes at a time.
const ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// The first columns of Q and rows of R in the weights' QR decomposition, times the adapter's scale.
    Olora,
    /// The weights' singular value decomposition, cut to the rank.
    Pissa,
}

impl Start {
    /// That part of `weights`, as `[rows, rank]` times `[rank, cols]`.
    pub fn factors(self, weights: &Matrix, rank: usize, scale: f32) -> (Matrix, Matrix) {
        let [rows, cols] = weights.shape();
        // A rank beyond the matrix's own adds zeros.
        let at =
            |vectors: &[Vec<f64>], index: usize, place: usize| vectors.get(index).map_or(0.0, |it| it[place] as f32);
        match self {
            Self::Olora => {
                let mut basis = Vec::new();
                for col in 0..rank.min(cols) {
                    let mut column = Vec::from_iter((0..rows).map(|row| f64::from(weights.row(row)[col])));
                    if orthonormalise(&mut column, &basis).is_some() {
                        basis.push(column);
                    }
                }
                let right = Matrix::from_fn([rank, rows], |index, row| at(&basis, index, row)).times(weights);
                (Matrix::from_fn([rows, rank], |row, index| at(&basis, index, row)).scaled(scale), right)
            }
            Self::Pissa => {
                let basis = right_singular_vectors(weights, rank.min(cols));
                let left = Matrix::from_fn([rows, rank], |row, index| {
                    basis.get(index).map_or(0.0, |vector| dot(weights.row(row), vector) as f32)
                });
                (left, Matrix::from_fn([rank, cols], |index, col| at(&basis, index, col)))
            }
        }
    }
}

/// Those of the `count` largest singular values, by Lanczos's method on WᵀW. It reads W some hundreds of times, where a
/// whole decomposition of the largest matrices would take a hundred times the arithmetic.
fn right_singular_vectors(weights: &Matrix, count: usize) -> Vec<Vec<f64>> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut fresh = |basis: &[Vec<f64>]| loop {
        let mut vector = Vec::from_iter((0..weights.cols).map(|_| random.f64() - 0.5));
        if orthonormalise(&mut vector, basis).is_some() {
            break vector;
        }
    };
    // In the basis, WᵀW is tridiagonal.
    let (mut diagonal, mut beside) = (Vec::new(), Vec::new());
    let (mut basis, mut next_check) = (vec![fresh(&[])], 2 * count + 16);
    loop {
        let (size, last) = (basis.len(), &basis[basis.len() - 1]);
        let mut next = gram_times(weights, last);
        diagonal.push(dot(&next, last));
        if !diagonal[size - 1].is_finite() {
            // Damaged weights are reported where they are used.
            return vec![next];
        }
        let length = orthonormalise(&mut next, &basis);
        beside.push(length.unwrap_or(0.0));
        if size == next_check.min(weights.cols) {
            next_check += next_check / 4;
            let eigen = DMatrix::from_fn(size, size, |row, col| match row.abs_diff(col) {
                0 => diagonal[row],
                1 => beside[row.min(col)],
                _ => 0.0,
            })
            .symmetric_eigen();
            let mut order = Vec::from_iter(0..size);
            order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
            order.truncate(count);
            let least = eigen.eigenvalues[order[count - 1]].max(NOTHING * eigen.eigenvalues[order[0]]);
            let residual = |index: usize| beside[size - 1] * eigen.eigenvectors[(size - 1, index)].abs();
            if size == weights.cols || order.iter().all(|&index| residual(index) <= TOLERANCE * least) {
                let combined = |&index: &usize| {
                    let mut sum = vec![0.0; weights.cols];
                    let shares = eigen.eigenvectors.column(index);
                    basis.iter().zip(&shares).for_each(|(vector, &share)| add(&mut sum, share, vector));
                    sum
                };
                return order.par_iter().map(combined).collect();
            }
        }
        basis.push(if length.is_some() { next } else { fresh(&basis) });
    }
}

/// WᵀW times a vector, in one pass over W.
fn gram_times(weights: &Matrix, vector: &[f64]) -> Vec<f64> {
    let share = |rows: &[f32]| {
        let mut sum = vec![0.0; weights.cols];
        rows.chunks(weights.cols).for_each(|row| add(&mut sum, dot(row, vector), row));
        sum
    };
    let shares: Vec<_> = weights.values.par_chunks(ROWS * weights.cols).map(share).collect();
    let mut sum = vec![0.0; weights.cols];
    shares.iter().for_each(|share| add(&mut sum, 1.0, share));
    sum
}

/// Makes a vector a unit one at right angles to `basis`, and gives the length that it then had. None if it lay in the
/// basis. The second pass takes off what rounding left of the first.
fn orthonormalise(vector: &mut [f64], basis: &[Vec<f64>]) -> Option<f64> {
    let before = dot(vector, vector).sqrt();
    for other in basis.iter().chain(basis) {
        add(vector, -dot(other, vector), other);
    }
    let length = dot(vector, vector).sqrt();
    vector.iter_mut().for_each(|value| *value /= length);
    (length > NOTHING * before).then_some(length)
}

fn dot<T: Copy + Into<f64>>(left: &[T], right: &[f64]) -> f64 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        (0..8).for_each(|lane| sums[lane] += left[lane].into() * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(&left, right)| left.into() * right)).sum()
}

fn add<T: Copy + Into<f64>>(sum: &mut [f64], factor: f64, terms: &[T]) {
    sum.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += factor * term.into());
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random matrices have the hardest spectrum, with next to no gap between one value and the next.
    #[test]
    fn the_parts_are_those_of_a_whole_decomposition() {
        for (seed, [rows, cols], rank) in [(1, [300, 200], 8), (2, [40, 260], 16), (3, [9, 5], 7), (4, [6, 30], 8)] {
            let mut random = fastrand::Rng::with_seed(seed);
            let weights = Matrix { cols, values: (0..rows * cols).map(|_| random.f32() - 0.5).collect() };
            let whole = DMatrix::from_row_slice(rows, cols, &weights.values).cast::<f64>();
            let kept = rank.min(rows).min(cols);
            let (q, r) = whole.clone().qr().unpack();
            let mut svd = whole.svd(true, true);
            svd.singular_values.iter_mut().skip(kept).for_each(|value| *value = 0.0);
            for (start, expected) in
                [(Start::Olora, q.columns(0, kept) * r.rows(0, kept) * 2.0), (Start::Pissa, svd.recompose().unwrap())]
            {
                let (left, right) = start.factors(&weights, rank, 2.0);
                let found = DMatrix::from_row_slice(rows, cols, &left.times(&right).values).cast::<f64>();
                assert!((found - &expected).norm() < 1e-5 * expected.norm(), "{start:?} of {rows} by {cols}");
            }
        }
    }

    #[test]
    fn weights_of_zeros_or_that_are_not_finite_do_not_hang() {
        for value in [0.0, f32::NAN, f32::INFINITY] {
            let (left, right) = Start::Pissa.factors(&Matrix::from_fn([40, 60], |_, _| value), 4, 1.0);
            assert_eq!(left.times(&right).is_zero(), value == 0.0);
        }
    }
}
