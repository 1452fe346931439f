//! The GEMM for q8_r matrices. Each row of either side has one scale, so a whole dot product is summed in integers.
//!
//! Rows of activations lie across the vector lanes, and weights are broadcast. A [`Kernel`] multiplies a block of
//! [`SIDE`] rows by as many outputs, [`DEPTH`] columns deep, which fits the first-level cache.
//!
//! Without VNNI, x86 adds each two products in 16 bits, which saturates if two neighbouring weights add up to more than
//! 128. Under 1% of the pairs of a rotated matrix do. Packing takes the second weight of such a pair out of the matrix,
//! and the kernel adds those [`Spill`]s afterwards. The sums are exact, at nearly the speed of a kernel that saturates.

mod kernel;

use std::ops::Range;

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use m3_quant::{Tensor, rotated};
use memmap2::MmapMut;
use rayon::prelude::*;

pub use self::kernel::Kernel;
use self::kernel::{Spill, Sums};
use super::buffer::{Aligned, Input};
use super::gemm::Strided;
use super::math::{self, RowNorm};
use super::packed::large_pages;
use super::simd::Simd;

pub const SIDE: usize = 64;
const DEPTH: usize = 256;

/// A matrix as `[panels of SIDE outputs][blocks of DEPTH][groups of `unit` outputs][steps][outputs of the group][unit]`.
pub struct Weights {
    codes: MmapMut,
    panels: Vec<Panel>,
}

struct Panel {
    scales: [f32; SIDE],
    /// What the kernel's offset of the activations adds to each output's sum.
    excess: [i32; SIDE],
    /// For each block.
    spills: Vec<Vec<Spill>>,
}

impl Weights {
    /// With room for the usual share of spills.
    pub fn bytes(kernel: Kernel, outputs: usize, inputs: usize) -> usize {
        outputs.next_multiple_of(SIDE) * (inputs + 8 + if kernel.saturates() { inputs / 32 } else { 0 })
    }

    pub fn pack(kernel: Kernel, tensor: &Tensor) -> Result<Self> {
        let (outputs, inputs) = (tensor.shape()[0], tensor.shape()[1]);
        let codes = large_pages(outputs.next_multiple_of(SIDE) * inputs);
        let mut codes = codes.context("out of memory for the weights; use a smaller variant")?;
        let panels = codes.par_chunks_mut(SIDE * inputs).enumerate().map(|(index, packed)| {
            let rows = tensor.slice_rows(index * SIDE..outputs.min((index + 1) * SIDE));
            match kernel.unit {
                4 => Panel::pack::<4>(kernel, &rows, cast_slice_mut(packed)),
                _ => Panel::pack::<8>(kernel, &rows, cast_slice_mut(packed)),
            }
        });
        let panels = panels.collect();
        tensor.release();
        Ok(Self { codes, panels })
    }
}

impl Panel {
    fn pack<const UNIT: usize>(kernel: Kernel, rows: &Tensor, packed: &mut [i8]) -> Self {
        let inputs = rows.shape()[1];
        let mut panel = Self { scales: [0.0; SIDE], excess: [0; SIDE], spills: vec![vec![]; inputs.div_ceil(DEPTH)] };
        for (output, (row, scale)) in cast_slice::<_, i8>(rows.bytes()).chunks(inputs).zip(rows.scales()).enumerate() {
            panel.scales[output] = scale;
            panel.excess[output] = i32::from(kernel.offset) * row.iter().map(|&code| i32::from(code)).sum::<i32>();
            let blocks = packed.chunks_mut(SIDE * DEPTH).zip(&mut panel.spills);
            for (codes, (block, spills)) in row.chunks(DEPTH).zip(blocks) {
                let group = block[output / UNIT * UNIT * codes.len()..].as_chunks_mut::<UNIT>().0;
                for (step, codes) in codes.as_chunks::<UNIT>().0.iter().enumerate() {
                    let place = &mut group[step * UNIT + output % UNIT];
                    *place = *codes;
                    if let Some(spill) = place
                        .first_chunk_mut()
                        .filter(|_| kernel.saturates())
                        .and_then(|codes| Spill::take(codes, output, step))
                    {
                        spills.push(spill);
                    }
                }
            }
        }
        panel.spills.iter_mut().for_each(Vec::shrink_to_fit);
        panel
    }
}

/// An op's input, as `[bands of SIDE rows][steps][rows of the band][unit]`. The last band's other rows hold anything.
#[derive(Default)]
pub struct Activations {
    codes: Aligned,
    scales: Vec<[f32; SIDE]>,
    inputs: usize,
}

impl Activations {
    pub fn bytes(rows: usize, inputs: usize) -> usize {
        rows.next_multiple_of(SIDE) * (inputs + 4)
    }

    /// Normalises, rotates and quantizes each row while it is in the cache.
    pub fn stage<S: Simd>(&mut self, simd: S, kernel: Kernel, input: &Input, rows: usize, norm: Option<&RowNorm>) {
        let (inputs, bands) = (input.row(0).len(), rows.div_ceil(SIDE));
        self.inputs = inputs;
        self.scales.resize(bands, [0.0; SIDE]);
        let codes: &mut [[u8; 4]] = cast_slice_mut(self.codes.get(bands * SIDE * inputs / 4));
        let bands = codes.par_chunks_mut(SIDE * inputs / 4).zip(&mut self.scales).enumerate();
        bands.for_each_init(<[Aligned; 2]>::default, |[values, codes], (index, (band, scales))| {
            let (values, codes) = (values.get(inputs), cast_slice_mut::<_, u8>(codes.get(inputs / 4)));
            for (row, scale) in scales.iter_mut().enumerate().take(rows - index * SIDE) {
                simd.run(
                    #[inline(always)]
                    || {
                        math::normalize(norm, input.row(index * SIDE + row), values);
                        *scale = rotated::quantize(values, codes);
                        codes.iter_mut().for_each(|code| *code ^= kernel.offset);
                    },
                );
                match kernel.unit {
                    4 => scatter::<4>(codes, row, cast_slice_mut(band)),
                    _ => scatter::<8>(codes, row, cast_slice_mut(band)),
                }
            }
        });
    }
}

fn scatter<const UNIT: usize>(codes: &[u8], row: usize, band: &mut [u8]) {
    let steps = band.as_chunks_mut::<UNIT>().0.as_chunks_mut::<SIDE>().0;
    steps.iter_mut().zip(codes.as_chunks().0).for_each(|(step, codes)| step[row] = *codes);
}

/// Computes `[rows, cols]` of the product. Both start at multiples of [`SIDE`], and `results` has whole panels.
pub fn project<S: Simd>(
    simd: S,
    kernel: Kernel,
    activations: &Activations,
    weights: &Weights,
    [rows, cols]: [Range<usize>; 2],
    results: Strided<&mut [f32]>,
) {
    let len = SIDE * activations.inputs;
    for (band, results) in (rows.start / SIDE..).zip(results.data.chunks_mut(SIDE * results.stride)) {
        let codes = &cast_slice::<_, u8>(activations.codes.values())[band * len..][..len];
        let stride = cols.len().next_multiple_of(SIDE);
        for (place, index) in (cols.start / SIDE..cols.end.div_ceil(SIDE)).enumerate() {
            let (panel, mut sums) = (&weights.panels[index], Sums([[0; SIDE]; SIDE]));
            let blocks = weights.codes[index * len..][..len].chunks(SIDE * DEPTH).zip(codes.chunks(SIDE * DEPTH));
            for ((weights, activations), spills) in blocks.zip(&panel.spills) {
                kernel.multiply(weights, spills, activations, &mut sums);
            }
            kernel.put_in_order(&mut sums);
            simd.run(
                #[inline(always)]
                || {
                    for ((sums, scale), excess) in sums.0.iter_mut().zip(panel.scales).zip(panel.excess) {
                        for (sum, row_scale) in sums.iter_mut().zip(&activations.scales[band]) {
                            *sum = ((*sum - excess) as f32 * (row_scale * scale)).to_bits() as i32;
                        }
                    }
                },
            );
            for (row, results) in (0..SIDE).zip(results.chunks_exact_mut(stride)) {
                for (result, sums) in results[place * SIDE..][..SIDE].iter_mut().zip(&sums.0) {
                    *result = f32::from_bits(sums[row] as u32);
                }
            }
        }
    }
}
