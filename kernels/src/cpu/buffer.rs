//! Buffers, and safe access to them from many threads: an op cuts its output into tiles that do not overlap.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::math::RowNorm;
use crate::View;
use crate::ops::Norm;

/// The lock is never contended: it is there to let a shared handle lend its words mutably.
pub struct Buffer(RwLock<Vec<f32>>);

impl Buffer {
    pub fn new(words: usize) -> Self {
        Self(RwLock::new(vec![0.0; words]))
    }
}

/// A view, open for reading.
pub struct Input<'a> {
    words: RwLockReadGuard<'a, Vec<f32>>,
    view: &'a View,
}

impl<'a> Input<'a> {
    pub fn new(view: &'a View) -> Self {
        Self { words: view.buffer.get::<Buffer>().0.read().unwrap_or_else(PoisonError::into_inner), view }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.words[self.view.offset + row * self.view.stride..][..self.view.cols]
    }

    /// A contiguous view, whole.
    pub fn all(&self) -> &[f32] {
        &self.words[self.view.extent()]
    }

    /// A row of a column of integers.
    pub fn integer(&self, row: usize) -> u32 {
        self.row(row)[0].to_bits()
    }
}

/// A view, open for writing.
pub struct Output<'a> {
    words: RwLockWriteGuard<'a, Vec<f32>>,
    view: &'a View,
}

/// One task's part of an output.
pub struct Tile<'a> {
    pub first_row: usize,
    /// Which of the column ranges that the output was cut by.
    pub part: usize,
    pub rows: Vec<&'a mut [f32]>,
}

impl<'a> Output<'a> {
    pub fn new(view: &'a View) -> Self {
        Self { words: view.buffer.get::<Buffer>().0.write().unwrap_or_else(PoisonError::into_inner), view }
    }

    /// A contiguous view, whole.
    pub fn all(&mut self) -> &mut [f32] {
        &mut self.words[self.view.extent()]
    }

    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let View { cols, stride, .. } = *self.view;
        self.words[self.view.extent()].chunks_mut(stride).map(move |row| &mut row[..cols])
    }

    /// Cuts the view into bands of the given heights, and each band into parts of the given widths.
    pub fn tiles(&mut self, heights: impl IntoIterator<Item = usize>, widths: &[usize]) -> Vec<Tile<'_>> {
        let (mut rows, mut tiles, mut first_row) = (self.rows(), Vec::new(), 0);
        for height in heights {
            let band = tiles.len();
            tiles.extend((0..widths.len()).map(|part| Tile { first_row, part, rows: Vec::with_capacity(height) }));
            for mut rest in rows.by_ref().take(height) {
                for (tile, &width) in tiles[band..].iter_mut().zip(widths) {
                    tile.rows.push(rest.split_off_mut(..width).expect("the widths add up to the view's"));
                }
            }
            first_row += height;
        }
        tiles
    }
}

/// `0..total` in pieces of `size`, the last perhaps shorter.
pub fn pieces(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..total).step_by(size).map(move |start| start..(start + size).min(total))
}

/// A copy of a one-row view.
pub fn vector(view: &View) -> Vec<f32> {
    Input::new(view).all().to_vec()
}

pub fn row_norm(norm: &Norm) -> RowNorm {
    match norm {
        Norm::Rms { weight, eps } => RowNorm { weight: vector(weight), bias: None, eps: *eps },
        Norm::Layer { weight, bias, eps } => RowNorm { weight: vector(weight), bias: Some(vector(bias)), eps: *eps },
    }
}

/// What an op adds its results to.
pub enum Residual<'a> {
    Nothing,
    Output,
    Rows(Input<'a>),
}

impl<'a> Residual<'a> {
    pub fn new(residual: Option<&'a View>, output: &View) -> Self {
        match residual {
            None => Self::Nothing,
            Some(view) if view == output => Self::Output,
            Some(view) => Self::Rows(Input::new(view)),
        }
    }

    /// Writes `results` plus the residual to `output`, which is the part of `row` from column `first_col`.
    #[inline(always)]
    pub fn write(&self, results: &[f32], row: usize, first_col: usize, output: &mut [f32]) {
        let results = &results[..output.len()];
        match self {
            Self::Nothing => return output.copy_from_slice(results),
            Self::Output => {}
            Self::Rows(input) => {
                output.copy_from_slice(&input.row(row % input.view.rows)[first_col..][..results.len()])
            }
        }
        super::math::add(output, results);
    }
}

/// Floats that start on a cache line, so that no vector load spans two.
#[derive(Default)]
pub struct Aligned(Vec<f32>);

impl Aligned {
    /// At least `len` values, whatever an earlier use left in them.
    pub fn get(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + 15 {
            self.0 = vec![0.0; len + 15];
        }
        let start = self.start();
        &mut self.0[start..][..len]
    }

    pub fn zeroed(&mut self, len: usize) -> &mut [f32] {
        let values = self.get(len);
        values.fill(0.0);
        values
    }

    /// What [`get`](Self::get) last gave, and perhaps more.
    pub fn values(&self) -> &[f32] {
        &self.0[self.start()..]
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>()
    }
}
