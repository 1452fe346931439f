//! The integer GEMM: [packed](super::packed) weights against activations quantized to 8 bits.
//!
//! One kernel serves two rows and two thousand. It unpacks each run of weights once, into registers, and passes every
//! row over it; the sums stay in the first-level cache.

use bytemuck::{Pod, Zeroable};
use m3_quant::unpack::{RUN, Scales};

use super::math::ROUNDER;
use super::packed::{Format, PANEL, PLANE, Panel, high_bits};
use super::simd::Simd;

/// The rows that share one unpacking of the weights. Activations are stored `[bands][runs][rows of the band]`.
pub const BAND: usize = 32;

/// How far ahead of their use all streams together are fetched, in bytes.
pub const PREFETCH: usize = 4096;

/// One run's planes.
type Planes<'a> = [&'a [u8; PLANE]; 8];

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

#[inline(always)]
fn planes_of<'a, F: Format>(panel: &Panel<'a>, run: usize) -> Planes<'a> {
    let mut planes = [&panel.planes[0][run]; 8];
    for (plane, stream) in planes.iter_mut().zip(panel.planes).take(F::BITS) {
        *plane = &stream[run];
    }
    planes
}

/// Starts to fetch what a stream has a few runs after `bytes`, of which each run has `stride`.
#[inline(always)]
fn fetch<S: Simd, F: Format>(simd: S, bytes: &[u8], stride: usize) {
    simd.prefetch(bytes.as_ptr().wrapping_add(PREFETCH / (F::BITS * PLANE) * stride));
}

/// The weights `4 i..4 i + 4` of a run, for the `S::LANES` outputs from `lane`.
#[inline(always)]
fn quants<S: Simd, F: Format>(simd: S, run: Planes, lane: usize, i: usize) -> S::Ints {
    let word = simd.load_ints(&run[if F::BITS == 8 { i } else { i % 4 }][4 * lane..]);
    let low = if F::BITS == 8 { word } else { simd.bit_field(word, i as i32 / 4 * 4, 15) };
    if !matches!(F::BITS, 5 | 6) {
        return low;
    }
    let (plane, bit) = high_bits(F::BITS, i);
    let word = simd.load_ints(&run[plane][4 * lane..]);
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
    fn unpack<F: Format>(simd: S, [header, run_scales]: [&[u8]; 2], run: Planes, lane: usize) -> Self {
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
                *scale = simd.mul(*scale, simd.load_i8(&run_scales[plane * PANEL + lane..]));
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
    header: &[u8],
    run: Planes,
    rows: &[Activations; 2],
    sums: &mut [[f32; PANEL]; 2],
) {
    const VECTORS: usize = 4;
    if FETCHES {
        fetch::<S, F>(simd, header, F::HEADER_BYTES);
    }
    for first in (0..PANEL / (VECTORS * S::LANES)).map(|group| group * VECTORS * S::LANES) {
        let products = simd.dot_pair::<VECTORS>(
            F::BITS,
            [rows[0].start, rows[1].start],
            #[inline(always)]
            |i, vector| {
                let lane = first + vector * S::LANES;
                if FETCHES && i < F::BITS && (vector * S::LANES).is_multiple_of(16) {
                    fetch::<S, F>(simd, &run[i][4 * lane..], PLANE);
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
    weights: &Panel,
    band: &[[Activations; 2]],
    sums: &mut [[[f32; PANEL]; 2]],
) {
    simd.run(
        #[inline(always)]
        move || {
            let blocks = weights.headers.chunks_exact(F::HEADER_BYTES).zip(band.chunks_exact(sums.len()));
            for (index, (header, pairs)) in blocks.enumerate() {
                let run = planes_of::<F>(weights, index);
                accumulate_pair::<S, F, true>(simd, header, run, &pairs[0], &mut sums[0]);
                for (rows, sums) in pairs[1..].iter().zip(&mut sums[1..]) {
                    accumulate_pair::<S, F, false>(simd, header, run, rows, sums);
                }
            }
        },
    )
}

/// Adds the products of one band of rows with one panel to `sums`, which has an entry for each row.
pub fn panel<S: Simd, F: Format>(simd: S, weights: &Panel, band: &[Activations], sums: &mut [[f32; PANEL]]) {
    if const { S::PAIRS_ROWS && F::RUNS == 1 && F::BITS != 5 } && sums.len().is_multiple_of(2) {
        return panel_by_pairs::<S, F>(simd, weights, band.as_chunks().0, sums.as_chunks_mut().0);
    }
    simd.run(
        #[inline(always)]
        move || {
            let groups = PANEL / (S::STRIPS * S::LANES);
            let mut activations = band.chunks_exact(sums.len());
            for (block, header) in weights.headers.chunks_exact(F::HEADER_BYTES).enumerate() {
                for (run, activations) in (0..F::RUNS).zip(activations.by_ref()) {
                    let scales = [header, &header[F::BLOCK_SCALE_BYTES + run * F::RUN_SCALE_BYTES..]];
                    let planes = planes_of::<F>(weights, block * F::RUNS + run);
                    if 64 * run < F::BLOCK_SCALE_BYTES {
                        fetch::<S, F>(simd, &header[64 * run..], F::HEADER_BYTES);
                    }
                    if F::RUNS > 1 {
                        fetch::<S, F>(simd, scales[1], F::HEADER_BYTES / F::RUNS);
                    }
                    for group in 0..groups {
                        let lane = group * S::STRIPS * S::LANES;
                        let mut strips = [Strip::unpack::<F>(simd, scales, planes, lane); 2];
                        if S::STRIPS == 2 {
                            strips[1] = Strip::unpack::<F>(simd, scales, planes, lane + S::LANES);
                        }
                        // A burst of prefetches stalls, so each group's share comes in two halves, with a row between them.
                        let fetch_half = |half: usize| {
                            for (index, plane) in planes[..F::BITS].iter().enumerate() {
                                if index % groups == group {
                                    fetch::<S, F>(simd, &plane[64 * half..], PLANE);
                                }
                            }
                        };
                        for (row, (x, sums)) in activations.iter().zip(sums.iter_mut()).enumerate() {
                            if row < 2 {
                                fetch_half(row);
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
                            fetch_half(1);
                        }
                    }
                }
            }
        },
    )
}
