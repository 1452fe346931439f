//! Error feedback: quantizing so that a layer's output changes least, rather than its weights.
//!
//! A row's errors `e` add `eᵀ H e` to the mean square of its output, where `H` holds the second moments of the inputs.
//! Inputs are correlated, so the columns that are still to be rounded can make up for the error of one that has been.
//! That is the method of GPTQ (Frantar and others, 2022), here within runs of [`RUN`] columns.
//!
//! [`ROWS`] rows are rounded at once, one to a lane, so a row's bytes depend neither on its neighbours nor on the CPU.
//!
//! 1. The moments are damped and factored, in `factor.rs`.
//! 2. The usual search chooses the scales, with each column weighed by what its error costs after feedback.
//! 3. The columns are rounded from the most important to the least, and each passes its error on to the rest.
//! 4. That moves the values, so steps 2 and 3 are repeated on the moved ones. Each row keeps its best pass.
//! 5. Each block's scale is fitted to its codes, and each column is rounded once more.

mod factor;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;

pub use self::factor::Factor;
use crate::DType;
use crate::blocks::Format;
use crate::lanes::{Isa, LANES, Lanes};
use crate::moments::RUN;
use crate::unpack::{Q4_0, Q4K, Q5_0, Q5K, Q6K, Q8_0};

pub const ROWS: usize = LANES;

/// Feedback moves the values off the scales that were chosen for them, so each pass chooses scales for the values that
/// the last one rounded. The best of four leaves 4% less error than the first, and more gain little.
const PASSES: usize = 4;

impl DType {
    /// Encodes whole rows with [error feedback](self), given a factor for each run of their columns. Each row's bytes
    /// depend on its own values alone, whatever the CPU. It is fastest for multiples of [`ROWS`].
    ///
    /// # Panics
    /// If the lengths disagree, or the type is not ggml's.
    pub fn quantize_with_feedback(self, values: &[f32], factors: &[Factor], out: &mut [u8]) {
        self.feed_back_on(Isa::chosen(), values, factors, out);
    }

    fn feed_back_on(self, isa: Isa, values: &[f32], factors: &[Factor], out: &mut [u8]) {
        assert_eq!(out.len(), self.row_bytes(values.len()), "bytes for {} {self} values", values.len());
        match self {
            Self::Q8_0 => quantize::<_, Q8_0>(isa, values, factors, out),
            Self::Q6K => quantize::<_, Q6K>(isa, values, factors, out),
            Self::Q5K => quantize::<_, Q5K>(isa, values, factors, out),
            Self::Q5_0 => quantize::<_, Q5_0>(isa, values, factors, out),
            Self::Q4K => quantize::<_, Q4K>(isa, values, factors, out),
            Self::Q4_0 => quantize::<_, Q4_0>(isa, values, factors, out),
            _ => self.quantize_on(isa, values, None, out),
        }
    }
}

fn quantize<const GROUP: usize, F: Format<GROUP>>(isa: Isa, values: &[f32], factors: &[Factor], out: &mut [u8]) {
    let cols: usize = factors.iter().map(Factor::columns).sum();
    assert!(values.len().is_multiple_of(cols), "the factors must span a row");
    let bytes = |cols: usize| cols / F::LEN * F::BYTES;
    for (values, out) in values.chunks(ROWS * cols).zip(out.chunks_mut(ROWS * bytes(cols))) {
        for (factor, first) in factors.iter().zip((0..).step_by(RUN)) {
            let mut tile = vec![0.0; ROWS * factor.columns()];
            for (tile, row) in tile.chunks_mut(factor.columns()).zip(values.chunks(cols)) {
                tile.copy_from_slice(&row[first..][..tile.len()]);
            }
            let blocks = Tile::<GROUP, F>::quantize(isa, factor, tile);
            for (blocks, row) in blocks.chunks(bytes(factor.columns())).zip(out.chunks_mut(bytes(cols))) {
                row[bytes(first)..][..blocks.len()].copy_from_slice(blocks);
            }
        }
    }
}

/// `Σ factors[i] * columns[i]`, in an order that no instruction set changes.
#[inline(always)]
fn dot(factors: &[f32], columns: &[Lanes]) -> Lanes {
    let mut sums = [Lanes::ZERO; 4];
    let (quads, rest) = factors.as_chunks::<4>();
    for (factors, columns) in quads.iter().zip(columns.as_chunks::<4>().0) {
        for i in 0..4 {
            sums[i] += columns[i] * factors[i];
        }
    }
    for (&factor, &column) in rest.iter().zip(&columns[4 * quads.len()..]) {
        sums[0] += column * factor;
    }
    std::hint::black_box((sums[0] + sums[1]) + (sums[2] + sums[3]))
}

/// One group's `scale * code - offset`, in each row.
#[derive(Clone, Copy)]
struct Grid {
    scale: Lanes,
    offset: Lanes,
    inverse: Lanes,
}

impl Grid {
    #[inline(always)]
    fn nearest(&self, value: Lanes, (low, high): (f32, f32)) -> Lanes {
        ((value + self.offset) * self.inverse).round_within(low, high)
    }

    #[inline(always)]
    fn value(&self, code: Lanes) -> Lanes {
        code * self.scale - self.offset
    }
}

/// One run of [`ROWS`] rows, while it is rounded.
struct Tile<'a, const GROUP: usize, F> {
    factor: &'a Factor,
    /// By column.
    weights: Vec<Lanes>,
    codes: Vec<Lanes>,
    /// By row. Only their scales count, until the codes are packed.
    blocks: Vec<u8>,
    format: PhantomData<F>,
}

impl<'a, const GROUP: usize, F: Format<GROUP>> Tile<'a, GROUP, F> {
    fn quantize(isa: Isa, factor: &'a Factor, mut values: Vec<f32>) -> Vec<u8> {
        let cols = factor.columns();
        let weights = Vec::from_iter((0..cols).map(|col| Lanes::from_fn(|row| values[row * cols + col])));
        let blocks = vec![0; ROWS * cols / F::LEN * F::BYTES];
        let mut trial_blocks = blocks.clone();
        let mut tile = Self { factor, weights, codes: vec![Lanes::ZERO; cols], blocks, format: PhantomData };
        let mut least = Lanes::splat(f32::INFINITY);
        for _ in 0..PASSES {
            F::quantize(isa, &values, Some(&factor.costs), &mut trial_blocks);
            isa.run(
                #[inline(always)]
                || tile.try_scales(&trial_blocks, &mut values, &mut least),
            );
        }
        isa.run(
            #[inline(always)]
            || tile.polish(),
        );
        let mut codes = vec![0; cols];
        for (row, blocks) in tile.blocks.chunks_mut(cols / F::LEN * F::BYTES).enumerate() {
            codes.iter_mut().zip(&tile.codes).for_each(|(code, lanes)| *code = lanes.0[row] as i8);
            codes.chunks(F::LEN).zip(blocks.chunks_mut(F::BYTES)).for_each(|(codes, block)| F::pack(codes, block));
        }
        tile.blocks
    }

    #[inline(always)]
    fn grid(blocks: &[u8], group: usize) -> Grid {
        let (mut scale, mut offset, groups) = (Lanes::ZERO, Lanes::ZERO, F::LEN / GROUP);
        for (row, blocks) in blocks.chunks_exact(blocks.len() / ROWS).enumerate() {
            (scale.0[row], offset.0[row]) = F::grid(&blocks[group / groups * F::BYTES..], group % groups);
        }
        Grid { scale, offset, inverse: scale.reciprocal() }
    }

    #[inline(always)]
    fn grids(&self, blocks: &[u8]) -> Vec<Grid> {
        Vec::from_iter((0..self.weights.len() / GROUP).map(|group| Self::grid(blocks, group)))
    }

    /// Rounds with the scales of `blocks`, the most important column first, and keeps the result in the rows where its
    /// error is the `least` so far. It leaves in `targets` the values that it rounded.
    #[inline(always)]
    fn try_scales(&mut self, blocks: &[u8], targets: &mut [f32], least: &mut Lanes) {
        let (cols, grids) = (self.weights.len(), self.grids(blocks));
        let (mut codes, mut errors, mut cost) = (vec![Lanes::ZERO; cols], vec![Lanes::ZERO; cols], Lanes::ZERO);
        for (place, &col) in self.factor.order.iter().enumerate().rev() {
            let target = self.weights[col] + dot(self.factor.shares(place), &errors[place + 1..]);
            let grid = &grids[col / GROUP];
            codes[col] = grid.nearest(target, F::CODES);
            let value = grid.value(codes[col]);
            errors[place] = self.weights[col] - value;
            cost += (target - value) * (target - value) * self.factor.costs[col];
            (0..ROWS).for_each(|row| targets[row * cols + col] = target.0[row]);
        }
        for (kept, &code) in self.codes.iter_mut().zip(&codes) {
            *kept = cost.if_less(*least, code, *kept);
        }
        let len = blocks.len() / ROWS;
        for row in (0..ROWS).filter(|&row| cost.0[row] < least.0[row]) {
            self.blocks[row * len..][..len].copy_from_slice(&blocks[row * len..][..len]);
        }
        *least = cost.min(*least);
    }

    /// Refits each block's scale to its codes, and then rounds each column again, now that all other errors are known.
    #[inline(always)]
    fn polish(&mut self) {
        let (factor, weights) = (self.factor, &self.weights);
        let (cols, mut grids) = (weights.len(), self.grids(&self.blocks));
        let mut values = Vec::from_iter((0..cols).map(|col| grids[col / GROUP].value(self.codes[col])));
        let mut errors = Vec::from_iter(weights.iter().zip(&values).map(|(&weight, &value)| weight - value));

        for block in 0..cols / F::LEN {
            // The gain leaves the error at right angles to the weights. Least squares would shrink them a little, and
            // that adds up from layer to layer, where noise averages out.
            let span = block * F::LEN..(block + 1) * F::LEN;
            let (mut along, mut whole) = (Lanes::ZERO, Lanes::ZERO);
            for col in span.clone() {
                along += weights[col] * dot(factor.moments(col), &errors);
                whole += weights[col] * dot(&factor.moments(col)[span.clone()], &values[span.clone()]);
            }
            let gains = (along * whole.reciprocal() + 1.0).clamp(0.9, 1.1);
            for (blocks, gain) in self.blocks.chunks_exact_mut(cols / F::LEN * F::BYTES).zip(gains.0) {
                F::rescale(&mut blocks[block * F::BYTES..], gain);
            }
            for (group, grid) in grids.iter_mut().enumerate().take(span.end / GROUP).skip(span.start / GROUP) {
                *grid = Self::grid(&self.blocks, group);
            }
            for col in span {
                values[col] = grids[col / GROUP].value(self.codes[col]);
                errors[col] = weights[col] - values[col];
            }
        }

        for &col in factor.order.iter().rev() {
            let (moments, grid) = (factor.moments(col), &grids[col / GROUP]);
            self.codes[col] = grid.nearest(values[col] + dot(moments, &errors) * moments[col].recip(), F::CODES);
            errors[col] = weights[col] - grid.value(self.codes[col]);
        }
    }
}
