//! The one layout of weights that every shader reads: the file's own integers and scales, in another order.
//!
//! A matrix is a series of strips of four rows, so that a vector's four lanes decode four rows at once. An octet is
//! eight columns. A strip has these parts, each for all its octets in turn:
//!
//! | Part | Words | Content |
//! |---|---|---|
//! | planes | 4 an octet, each | a word of each row. Of 5- and 6-bit codes, the low four bits |
//! | high bits | 1 an octet, each | one more bit of each code; row `r` starts at bit `4r` |
//! | scales | 2 for 32 columns | each row's `d`; or a K-quant's two small scales, a word of each |
//! | headers | 2 or 4 for 256 columns | a K-quant's `d` of each row, then any `dmin` |
//!
//! Neighbouring columns lie 16 bits apart in a word, so one mask yields a pair of halves. Padding is zeros.
//!
//! A strip of q8_r is simpler: a word of each row for each four columns, and then the rows' scales.
//!
//! Weights are uploaded in pieces of 32 MiB and their pages released, so unified memory holds them once.

use std::ops::Range;

use anyhow::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use m3_quant::unpack::{RUN, Run, Scales, Unpack};
use m3_quant::{DType, Tensor, with_format};
use rayon::prelude::*;

use super::dispatch::Grid;
use super::form::{Form, runs};
use crate::packing::{PIECE_BYTES, gather, held_as};
use crate::resource::Handle;
use crate::{Matrix, Table};

pub const STRIP: usize = 4;

/// What weights.wgsl needs to know of a type.
#[derive(Clone, Copy)]
pub struct Format {
    pub bits: usize,
    pub planes: usize,
    pub high_bits: usize,
    /// Empty for floats.
    pub scales: &'static str,
    header_words: usize,
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        if dtype.is_quantized() {
            return with_format!(dtype, of_blocks());
        }
        let bits = 8 * dtype.block_bytes();
        Self { bits, planes: bits / 4, high_bits: 0, scales: "", header_words: 0 }
    }
}

fn of_blocks<F: Unpack>() -> Format {
    let (scales, header_words) = match F::SCALES {
        Scales::Block => ("block", 0),
        Scales::Halves => ("halves", 2),
        Scales::ScaleAndMin => ("scale_and_min", 4),
    };
    Format { bits: F::BITS, planes: F::BITS / 4, high_bits: F::BITS % 4, scales, header_words }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub dtype: DType,
    pub octets: usize,
    /// The rows of each part but the last.
    pub part_rows: usize,
    rows: usize,
    strip_words: usize,
}

impl Layout {
    pub fn new(form: &Form, dtype: DType, rows: usize, cols: usize) -> Self {
        let octets = cols.next_multiple_of(RUN) / 8;
        let strip_words = if dtype == DType::Q8R {
            cols + STRIP
        } else {
            let format = Format::of(dtype);
            let scale_words = if dtype.is_quantized() { octets / 2 + octets / 32 * format.header_words } else { 0 };
            ((4 * format.planes + format.high_bits) * octets + scale_words).next_multiple_of(4)
        };
        Self { dtype, octets, part_rows: STRIP * form.per_part(strip_words), rows, strip_words }
    }

    pub fn of_matrix(form: &Form, matrix: &Matrix) -> Self {
        Self::new(form, held_as(matrix.dtype, form.precision), matrix.outputs, matrix.inputs)
    }

    pub fn of_table(form: &Form, table: &Table) -> Self {
        Self::new(form, table.dtype, table.rows, table.width)
    }

    /// The rows of each part.
    pub fn parts(self) -> impl Iterator<Item = Range<usize>> {
        runs(self.rows, self.part_rows)
    }

    pub fn words(&self, rows: usize) -> usize {
        rows.div_ceil(STRIP) * self.strip_words
    }

    /// The strips of some rows that lie in one part.
    pub fn strips(&self, handle: &Handle, rows: &Range<usize>) -> Grid {
        Grid::of_parts(handle, self.part_rows / STRIP, rows.start / STRIP..rows.end.div_ceil(STRIP), self.strip_words)
    }

    /// Packs the rows of one part on every core, and hands each piece to `send` with its offset in words.
    pub fn pack(&self, part: &Tensor, mut send: impl FnMut(usize, &[u32]) -> Result<()>) -> Result<()> {
        let source = part.dtype();
        let row_bytes = source.row_bytes(part.shape()[1]);
        let rows_at_once = STRIP * PIECE_BYTES.div_ceil(4 * self.strip_words);
        for (index, rows) in part.bytes().chunks(rows_at_once * row_bytes).enumerate() {
            let mut piece = vec![0; self.words(rows.len() / row_bytes)];
            piece.par_chunks_mut(self.strip_words).zip(rows.par_chunks(STRIP * row_bytes)).for_each(|(strip, rows)| {
                for (lane, row) in rows.chunks(row_bytes).enumerate() {
                    if source == DType::Q8R {
                        let words = row.as_chunks().0.iter().zip(strip.chunks_mut(STRIP));
                        words.for_each(|(&codes, words)| words[lane] = u32::from_le_bytes(codes));
                    } else if source.is_quantized() {
                        with_format!(source, pack_blocks(self, row, lane, strip));
                    } else {
                        self.pack_floats(source, row, lane, strip);
                    }
                }
            });
            for (row, scale) in part.scales().skip(index * rows_at_once).take(rows_at_once).enumerate() {
                piece[self.words(row + 1) - STRIP + row % STRIP] = scale.to_bits();
            }
            send(self.words(index * rows_at_once), &piece)?;
        }
        Ok(())
    }

    fn pack_floats(&self, source: DType, row: &[u8], lane: usize, strip: &mut [u32]) {
        let planes = Format::of(self.dtype).planes;
        let mut words = vec![0; planes * self.octets];
        if source == self.dtype {
            bytemuck::cast_slice_mut(&mut words)[..row.len()].copy_from_slice(row);
        } else {
            let mut values = vec![0.0; row.len() / source.block_bytes()];
            source.dequantize(row, &mut values);
            bytemuck::cast_slice_mut::<_, f16>(&mut words)[..values.len()].convert_from_f32_slice(&values);
        }
        for (octet, words) in words.chunks(planes).enumerate() {
            for (plane, &word) in words.iter().enumerate() {
                strip[4 * (plane * self.octets + octet) + lane] = word;
            }
        }
    }
}

fn pack_blocks<F: Unpack>(layout: &Layout, row: &[u8], lane: usize, strip: &mut [u32]) {
    let (Format { planes, high_bits, header_words, .. }, octets) = (of_blocks::<F>(), layout.octets);
    let (codes, rest) = strip.split_at_mut((4 * planes + high_bits) * octets);
    let (scales, headers) = bytemuck::cast_slice_mut::<_, u8>(rest).split_at_mut(2 * octets);
    for (index, block) in row.chunks_exact(layout.dtype.block_bytes()).enumerate() {
        let halves = &block[F::D_AT..];
        for within in 0..F::RUNS {
            let (run, Run(values, small)) = (index * F::RUNS + within, F::run(block, within));
            for (octet, &values) in (4 * run..).zip(values.as_chunks().0) {
                pack_octet::<F>(values, lane, octet, octets, codes);
            }
            let scales = &mut scales[8 * run..][..8];
            match F::SCALES {
                Scales::Block => scales[2 * lane..][..2].copy_from_slice(&halves[..2]),
                Scales::ScaleAndMin => [scales[lane], scales[4 + lane]] = small,
                Scales::Halves => [scales[lane], scales[4 + lane]] = small.map(|scale| scale ^ 0x80),
            }
        }
        for (which, half) in halves.chunks(2).take(header_words / 2).enumerate() {
            headers[4 * header_words * index + 8 * which + 2 * lane..][..2].copy_from_slice(half);
        }
    }
}

#[inline(always)]
fn pack_octet<F: Unpack>(values: [u8; 8], lane: usize, octet: usize, octets: usize, codes: &mut [u32]) {
    if F::BITS == 8 {
        for (plane, &[a, b, c, d]) in values.as_chunks().0.iter().enumerate() {
            codes[4 * (plane * octets + octet) + lane] = u32::from_le_bytes([a, c, b, d]) ^ 0x8080_8080;
        }
        return;
    }
    let values = u64::from_le_bytes(values);
    codes[4 * octet + lane] = gather(values, 4);
    for bit in 4..F::BITS {
        codes[bit * octets + octet] |= gather(values >> bit, 1) << (4 * lane);
    }
}
