//! [`Conv`]: a GEMM for each tap, over rows of the input that are shifted, never copied out tap by tap.

use m3_quant::Tensor;
use rayon::prelude::*;

use super::buffer::{Aligned, Input, Output, Residual, Tile, pieces, vector};
use super::gemm::{DEPTH_BLOCK, ROW_PADDING, Strided, gemm, pack_panel};
use super::math;
use super::simd::Simd;
use crate::ops::Conv;

/// The largest tile: its slab of input and its results stay in the second-level cache.
const TILE: [usize; 2] = [192, 384];

/// A filter as panels `[taps * inputs, S::TILE_COLS]`.
pub struct Panels(Aligned);

impl Panels {
    pub fn new<S: Simd>(filter: &Tensor) -> Self {
        let (outputs, depth) = (filter.shape()[0], filter.shape()[1] * filter.shape()[2]);
        let (weights, mut panels) = (filter.to_f32(), Aligned::default());
        let packed = panels.get(outputs.next_multiple_of(S::TILE_COLS) * depth);
        packed.par_chunks_mut(S::TILE_COLS * depth).zip(weights.par_chunks(S::TILE_COLS * depth)).for_each(
            |(panel, weights)| pack_panel::<S>(Strided { data: weights, stride: depth }, weights.len() / depth, panel),
        );
        Self(panels)
    }
}

pub fn run<S: Simd>(simd: S, op: &Conv) {
    let (taps, inputs) = (op.filter.taps, op.filter.inputs);
    let panels = op.filter.handle.get::<Panels>().0.values();
    let (input, bias) = (Input::new(&op.input), vector(&op.bias));
    let snake = op.snake.as_ref().map(|alpha| Snake::new(vector(alpha)));
    let residual = Residual::new(op.residual.as_ref(), &op.output);

    let parts: Vec<_> = pieces(op.output.cols, TILE[1]).collect();
    let widths: Vec<usize> = parts.iter().map(|cols| cols.len()).collect();
    let mut output = Output::new(&op.output);
    let tiles = output.tiles(pieces(op.output.rows, TILE[0]).map(|rows| rows.len()), &widths);
    tiles.into_par_iter().for_each_init(<[Aligned; 2]>::default, |[slab, results], Tile { first_row, part, rows }| {
        let cols = parts[part].clone();
        let stride = cols.len().next_multiple_of(S::LANES);
        let results = results.get(rows.len() * stride);
        for results in results.chunks_exact_mut(stride) {
            results[..cols.len()].copy_from_slice(&bias[cols.clone()]);
        }

        for channels in pieces(inputs, DEPTH_BLOCK) {
            let slab_stride = channels.len() + ROW_PADDING;
            let slab = slab.get((rows.len() + (taps - 1) * op.dilation) * slab_stride);
            for (row, staged) in slab.chunks_exact_mut(slab_stride).enumerate() {
                let staged = &mut staged[..channels.len()];
                match ((first_row + row).checked_add_signed(op.origin).filter(|&row| row < op.input.rows), &snake) {
                    (None, _) => staged.fill(0.0),
                    (Some(row), None) => staged.copy_from_slice(&input.row(row)[channels.clone()]),
                    (Some(row), Some(snake)) => snake.apply(simd, input.row(row), channels.start, staged),
                }
            }
            for strip in pieces(stride, S::TILE_COLS) {
                let panel = &panels[(cols.start + strip.start) * taps * inputs..];
                for tap in 0..taps {
                    let a = Strided { data: &slab[tap * op.dilation * slab_stride..], stride: slab_stride };
                    let weights = &panel[(tap * inputs + channels.start) * S::TILE_COLS..];
                    let c = Strided { data: &mut results[strip.start..], stride };
                    gemm(simd, [rows.len(), strip.len(), channels.len()], a, weights, c);
                }
            }
        }

        for (row, (output, results)) in rows.into_iter().zip(results.chunks_exact(stride)).enumerate() {
            residual.write(results, first_row + row, cols.start, output);
        }
    });
}

struct Snake {
    alpha: Vec<f32>,
    inverse: Vec<f32>,
}

impl Snake {
    fn new(alpha: Vec<f32>) -> Self {
        Self { inverse: alpha.iter().map(|alpha| (alpha + 1e-9).recip()).collect(), alpha }
    }

    /// Fills `output` from the channels of `row` that start at `first`.
    fn apply<S: Simd>(&self, simd: S, row: &[f32], first: usize, output: &mut [f32]) {
        simd.run(
            #[inline(always)]
            || {
                let channels = row[first..].iter().zip(&self.alpha[first..]).zip(&self.inverse[first..]);
                for (output, ((&x, alpha), &inverse)) in output.iter_mut().zip(channels) {
                    *output = simd.fma(inverse, math::sin_squared(simd, alpha * x), x);
                }
            },
        )
    }
}
