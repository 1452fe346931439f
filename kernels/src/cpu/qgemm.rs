//! The integer GEMM: [packed](super::packed) weights against activations quantized to 8 bits.
//!
//! One kernel serves two rows and two thousand. It unpacks each run of weights once, into registers, and passes every
//! row over it; the sums stay in the first-level cache.

use bytemuck::{Pod, Zeroable};
use m3_quant::unpack::{RUN, Scales};

use super::math::ROUNDER;
use super::packed::{Format, PANEL, PLANE, high_bits};
use super::simd::Simd;

/// The rows that share one unpacking of the weights. Activations are stored `[bands][runs][rows of the band]`.
pub const BAND: usize = 32;

/// How far ahead of its use a weight is fetched, in bytes.
pub const PREFETCH: usize = 8192;

/// 32 quantized activations, with the terms that their products with one format's weights need.
///
/// An integer sum that starts from the bits of [`ROUNDER`] ends as the float `ROUNDER + sum`. So one fused
/// multiply-add, with `scale` and `shift`, both converts the sum and scales it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Activations {
    quants: [i8; RUN],
    scale: f32,
    /// `-ROUNDER * scale`, exactly.
    shift: f32,
    /// The start of the integer sum, less what the weights' offset will add to it.
    start: i32,
    /// [`Scales::Halves`]: the second half's start. [`Scales::ScaleAndMin`]: the bits of minus the values' sum.
    extra: i32,
}

#[inline(always)]
fn quantize_run<S: Simd, F: Format>(values: &[f32; RUN]) -> Activations {
    // Compared as bits, NaN is the highest magnitude, and so reaches the result through the scale.
    let highest = f32::from_bits(values.iter().fold(0, |highest, value| value.abs().to_bits().max(highest)));
    // ROUNDER has two significant bits, so the scale gives up two to keep their product exact.
    let scale = f32::from_bits((highest / 127.0).to_bits() & !3);
    let inverse = if scale > 1e-30 { scale.recip() } else { 0.0 };
    let mut quants = [0; RUN];
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = (value * inverse + ROUNDER).to_bits() as i8;
    }
    let sum = |quants: &[i8]| quants.iter().map(|&quant| i32::from(quant)).sum::<i32>();
    let start = |quants: &[i8]| ROUNDER.to_bits() as i32 - F::offset::<S>() * sum(quants);
    let (start, extra) = match F::SCALES {
        Scales::Block => (start(&quants), 0),
        Scales::ScaleAndMin => (start(&quants), (-scale * sum(&quants) as f32).to_bits() as i32),
        Scales::Halves => (start(&quants[..RUN / 2]), start(&quants[RUN / 2..])),
    };
    Activations { quants, scale, shift: -ROUNDER * scale, start, extra }
}

/// Quantizes `values` into row `row` of a band of `rows`.
pub fn quantize_row<S: Simd, F: Format>(simd: S, values: &[f32], row: usize, rows: usize, band: &mut [Activations]) {
    simd.run(
        #[inline(always)]
        || {
            for (values, run) in values.as_chunks::<RUN>().0.iter().zip(band.chunks_exact_mut(rows)) {
                run[row] = quantize_run::<S, F>(values);
            }
        },
    )
}

/// The weights `4 i..4 i + 4` of a run, for the `S::LANES` outputs from `lane`.
#[inline(always)]
fn quants<S: Simd, F: Format>(simd: S, run: &[u8], lane: usize, i: usize) -> S::Ints {
    let word = simd.load_ints(&run[if F::BITS == 8 { i } else { i % 4 } * PLANE + 4 * lane..]);
    let low = if F::BITS == 8 { word } else { simd.bit_field(word, i as i32 / 4 * 4, 15) };
    if !matches!(F::BITS, 5 | 6) {
        return low;
    }
    let (plane, bit) = high_bits(F::BITS, i);
    let word = simd.load_ints(&run[plane * PLANE + 4 * lane..]);
    simd.or(low, simd.bit_field(word, bit - 4, if F::BITS == 5 { 0x10 } else { 0x30 }))
}

/// One run of the weights of `S::LANES` outputs.
#[derive(Clone, Copy)]
struct Strip<S: Simd> {
    quants: [S::Ints; 8],
    /// The run's scale, then its minimum or the scale of its second half.
    scales: [S::Floats; 2],
}

impl<S: Simd> Strip<S> {
    #[inline(always)]
    fn unpack<F: Format>(simd: S, header: &[u8], run: &[u8], lane: usize) -> Self {
        let mut unpacked = [simd.splat_int(0); 8];
        for (i, unpacked) in unpacked.iter_mut().enumerate() {
            *unpacked = quants::<S, F>(simd, run, lane, i);
        }
        let mut scales = [simd.load_f16(&header[2 * lane..]); 2];
        if F::SCALES == Scales::ScaleAndMin {
            scales[1] = simd.load_f16(&header[2 * PANEL + 2 * lane..]);
        }
        if F::SCALES != Scales::Block {
            for (plane, scale) in scales.iter_mut().enumerate() {
                *scale = simd.mul(*scale, simd.load_i8(&run[F::BITS * PLANE + plane * PANEL + lane..]));
            }
        }
        Self { quants: unpacked, scales }
    }

    /// `sums` plus the products of these weights with `x`.
    #[inline(always)]
    fn accumulate<F: Format>(&self, simd: S, x: &Activations, sums: S::Floats) -> S::Floats {
        let quads = if F::SCALES == Scales::Halves { 4 } else { 8 };
        let (scale, shift) = (simd.splat(x.scale), simd.splat(x.shift));
        let first = simd.dot(F::BITS, simd.splat_int(x.start), &self.quants[..quads], &x.quants);
        let sums = simd.mul_add(simd.mul_add(simd.cast_floats(first), scale, shift), self.scales[0], sums);
        let second = match F::SCALES {
            Scales::Block => return sums,
            Scales::ScaleAndMin => simd.cast_floats(simd.splat_int(x.extra)),
            Scales::Halves => {
                let second = simd.dot(F::BITS, simd.splat_int(x.extra), &self.quants[4..], &x.quants[RUN / 2..]);
                simd.mul_add(simd.cast_floats(second), scale, shift)
            }
        };
        simd.mul_add(second, self.scales[1], sums)
    }
}

/// Adds the products of two rows with one block of q8_0 or q4_0. It gives the bits of
/// [`Strip::accumulate`], with fewer broadcasts and no weights to hold.
#[inline(always)]
fn accumulate_pair<S: Simd, F: Format, const FETCHES: bool>(
    simd: S,
    block: &[u8],
    rows: &[Activations; 2],
    sums: &mut [[f32; PANEL]; 2],
) {
    const VECTORS: usize = 4;
    let (header, run) = block.split_at(F::HEADER_BYTES);
    if FETCHES {
        simd.prefetch(header.as_ptr().wrapping_add(PREFETCH));
    }
    for first in (0..PANEL / (VECTORS * S::LANES)).map(|group| group * VECTORS * S::LANES) {
        let products = simd.dot_pair::<VECTORS>(
            F::BITS,
            [rows[0].start, rows[1].start],
            #[inline(always)]
            |i, vector| {
                let lane = first + vector * S::LANES;
                if FETCHES && i < F::BITS && (vector * S::LANES).is_multiple_of(16) {
                    simd.prefetch(run.as_ptr().wrapping_add(PREFETCH + i * PLANE + 4 * lane));
                }
                quants::<S, F>(simd, run, lane, i)
            },
            [&rows[0].quants, &rows[1].quants],
        );
        for (index, lane) in (0..VECTORS).map(|index| (index, first + index * S::LANES)) {
            let scale = simd.load_f16(&header[2 * lane..]);
            for (row, x) in rows.iter().enumerate() {
                let product =
                    simd.mul_add(simd.cast_floats(products[row][index]), simd.splat(x.scale), simd.splat(x.shift));
                simd.store(simd.mul_add(product, scale, simd.load(&sums[row][lane..])), &mut sums[row][lane..]);
            }
        }
    }
}

fn panel_by_pairs<S: Simd, F: Format>(
    simd: S,
    weights: &[u8],
    band: &[[Activations; 2]],
    sums: &mut [[[f32; PANEL]; 2]],
) {
    simd.run(
        #[inline(always)]
        move || {
            for (block, pairs) in weights.chunks_exact(F::BLOCK_BYTES).zip(band.chunks_exact(sums.len())) {
                accumulate_pair::<S, F, true>(simd, block, &pairs[0], &mut sums[0]);
                for (rows, sums) in pairs[1..].iter().zip(&mut sums[1..]) {
                    accumulate_pair::<S, F, false>(simd, block, rows, sums);
                }
            }
        },
    )
}

/// Adds the products of one band of rows with one panel to `sums`, which has an entry for each row.
pub fn panel<S: Simd, F: Format>(simd: S, weights: &[u8], band: &[Activations], sums: &mut [[f32; PANEL]]) {
    if const { S::PAIRS_ROWS && F::RUNS == 1 && F::BITS != 5 } && sums.len().is_multiple_of(2) {
        return panel_by_pairs::<S, F>(simd, weights, band.as_chunks().0, sums.as_chunks_mut().0);
    }
    simd.run(
        #[inline(always)]
        move || {
            // A burst of prefetches stalls, so each group's share comes in two halves, with a row between them.
            let groups = PANEL / (S::STRIPS * S::LANES);
            let lines = F::BLOCK_BYTES.div_ceil(64 * F::RUNS * 2 * groups);
            let mut activations = band.chunks_exact(sums.len());
            for block in weights.chunks_exact(F::BLOCK_BYTES) {
                let (header, runs) = block.split_at(F::HEADER_BYTES);
                for (run, activations) in runs.chunks_exact(F::RUN_BYTES).zip(activations.by_ref()) {
                    for group in 0..groups {
                        let lane = group * S::STRIPS * S::LANES;
                        let mut strips = [Strip::unpack::<F>(simd, header, run, lane); 2];
                        if S::STRIPS == 2 {
                            strips[1] = Strip::unpack::<F>(simd, header, run, lane + S::LANES);
                        }
                        let fetch = |half: usize| {
                            let ahead = run.as_ptr().wrapping_add(PREFETCH + 64 * lines * (2 * group + half));
                            (0..lines).for_each(|line| simd.prefetch(ahead.wrapping_add(64 * line)));
                        };
                        for (row, (x, sums)) in activations.iter().zip(sums.iter_mut()).enumerate() {
                            if row < 2 {
                                fetch(row);
                            }
                            // With no store between the strips, they share each broadcast activation.
                            let mut totals = [simd.splat(0.0); 2];
                            for index in 0..S::STRIPS {
                                totals[index] =
                                    strips[index].accumulate::<F>(simd, x, simd.load(&sums[lane + index * S::LANES..]));
                            }
                            for (index, &total) in totals[..S::STRIPS].iter().enumerate() {
                                simd.store(total, &mut sums[lane + index * S::LANES..]);
                            }
                        }
                        if activations.len() == 1 {
                            fetch(1);
                        }
                    }
                }
            }
        },
    )
}
