//! Small dense matrices. Sums run in a fixed order, to the same bits anywhere.

/// Row-major values.
pub struct Matrix {
    pub cols: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn from_fn([rows, cols]: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Self {
        Self { cols, values: (0..rows * cols).map(|at| value(at / cols, at % cols)).collect() }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows(), self.cols]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn is_zero(&self) -> bool {
        self.values.iter().all(|&value| value == 0.0)
    }

    pub fn scaled(mut self, factor: f32) -> Self {
        self.values.iter_mut().for_each(|value| *value *= factor);
        self
    }

    /// With the columns of `right` after its own.
    pub fn beside(&self, right: &Self) -> Self {
        let values = (0..self.rows()).flat_map(|row| [self.row(row), right.row(row)]).flatten().copied().collect();
        Self { cols: self.cols + right.cols, values }
    }

    /// With the rows of `below` after its own.
    pub fn above(&self, below: &Self) -> Self {
        Self { cols: self.cols, values: [&self.values[..], &below.values].concat() }
    }

    /// `self * right`.
    pub fn times(&self, right: &Self) -> Self {
        let mut values = vec![0.0; self.rows() * right.cols];
        self.rows_times(0..self.rows(), right, &mut values);
        Self { cols: right.cols, values }
    }

    /// Some rows of `self * right`, in strips narrow enough that the sums stay in registers and `right`'s share in cache.
    pub fn rows_times(&self, rows: impl Iterator<Item = usize>, right: &Self, out: &mut [f32]) {
        let left = Vec::from_iter(rows.map(|row| self.row(row)));
        let wide = right.cols / 32 * 32;
        (0..wide).step_by(32).for_each(|start| strip::<32>(&left, right, start, out));
        (wide..right.cols).for_each(|start| strip::<1>(&left, right, start, out));
    }
}

fn strip<const WIDTH: usize>(left: &[&[f32]], right: &Matrix, start: usize, out: &mut [f32]) {
    let strip: Vec<[f32; WIDTH]> = right.values.chunks(right.cols).map(|row| row[start..].as_chunks().0[0]).collect();
    for (factors, out) in left.iter().zip(out.chunks_mut(right.cols)) {
        let mut sums = [0.0; WIDTH];
        for (factor, terms) in factors.iter().zip(&strip) {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
        out[start..][..WIDTH].copy_from_slice(&sums);
    }
}
