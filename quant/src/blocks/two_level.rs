//! What Q4_K and Q5_K share: eight groups of 32 values as `d * scale * code - dmin * min`, under one header.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..2, 2..4 | `d` and `dmin`, f16 |
//! | 4..8, 8..12 | the 6-bit scales and mins of groups 0..4, under the top two bits of those of groups 4..8 |
//! | 12..16 | the low four bits of the scales (low half) and mins (high half) of groups 4..8 |

use super::{Format, nearest_codes, read_f16, write_f16, write_unit};
use crate::fit::{Best, Grid, Groups, Weighting};
use crate::lanes::{Lanes, max};

pub const HEADER: usize = 16;

/// How far the extreme values overhang the grid in each first trial, in steps.
const OVERHANGS: [(f32, f32); 7] =
    [(0.0, 0.0), (0.1, 0.45), (0.45, 0.1), (-0.35, 0.0), (0.0, -0.35), (-0.3, 0.4), (0.4, -0.3)];

/// The 6-bit scales and mins that are tried, as distances from the best real ones.
const NEIGHBOURS: [(f32, f32); 4] = [(-0.5, -0.5), (-0.5, 0.5), (0.5, -0.5), (0.5, 0.5)];

/// Each group's `(d * scale, dmin * min)`.
#[inline(always)]
pub fn read_header(block: &[u8]) -> [(f32, f32); 8] {
    let (d, dmin, packed) = (read_f16(block), read_f16(&block[2..]), &block[4..HEADER]);
    let mut grids = [(0.0, 0.0); 8];
    for i in 0..4 {
        let (scale, min, low_bits) = (packed[i], packed[i + 4], packed[i + 8]);
        grids[i] = (d * f32::from(scale & 63), dmin * f32::from(min & 63));
        grids[i + 4] =
            (d * f32::from(low_bits & 15 | scale >> 6 << 4), dmin * f32::from(low_bits >> 4 | min >> 6 << 4));
    }
    grids
}

/// The six-bit scale and minimum of one group.
#[inline(always)]
pub fn scale_and_min(block: &[u8], group: usize) -> [u8; 2] {
    let bytes = &block[4..];
    if group < 4 {
        [bytes[group] & 63, bytes[group + 4] & 63]
    } else {
        [bytes[group + 4] & 15 | bytes[group - 4] >> 6 << 4, bytes[group + 4] >> 4 | bytes[group] >> 6 << 4]
    }
}

/// One group's entry of [`read_header`].
#[inline(always)]
pub fn grid(block: &[u8], group: usize) -> (f32, f32) {
    let [scale, min] = scale_and_min(block, group);
    (read_f16(block) * f32::from(scale), read_f16(&block[2..]) * f32::from(min))
}

pub fn rescale(block: &mut [u8], gain: f32) {
    for unit in block[..4].chunks_exact_mut(2) {
        write_f16(read_f16(unit) * gain, unit);
    }
}

/// Fits the two blocks of a tile to codes in `0..=top`, and returns their headers.
#[inline(always)]
pub fn fit_headers(groups: &Groups<32, impl Weighting>, top: f32) -> [[u8; HEADER]; 2] {
    let ideal = groups.fit_grid(top, &OVERHANGS);
    let mut headers = [[0; HEADER]; 2];
    let (mut d, mut dmin) = (Lanes::ZERO, Lanes::ZERO);
    for (block, header) in headers.iter_mut().enumerate() {
        let lanes = 8 * block..8 * block + 8;
        let unit = |ideal: &Lanes| ideal.0[lanes.clone()].iter().copied().fold(0.0, max) / 63.0;
        d.0[lanes.clone()].fill(write_unit(unit(&ideal.scale), header));
        dmin.0[lanes.clone()].fill(write_unit(unit(&ideal.offset), &mut header[2..]));
    }

    let mut best = Best::new();
    for (scale_step, min_step) in NEIGHBOURS {
        let scale = (ideal.scale * d.reciprocal() + scale_step).round_within(0.0, 63.0);
        // Stretch the grid about its middle, where most values lie.
        let offset = ideal.offset + (d * scale - ideal.scale) * (top / 2.0);
        let min = (offset * dmin.reciprocal() + min_step).round_within(0.0, 63.0);
        best.offer(groups.error(Grid { scale: d * scale, offset: dmin * min }, (0.0, top)), [scale, min]);
    }

    let [scales, mins] = best.choice();
    for (block, header) in headers.iter_mut().enumerate() {
        for i in 0..4 {
            let pair = |lanes: &Lanes| (lanes.0[8 * block + i] as u8, lanes.0[8 * block + i + 4] as u8);
            let ((scale, later_scale), (min, later_min)) = (pair(&scales), pair(&mins));
            header[4 + i] = scale | later_scale >> 4 << 6;
            header[8 + i] = min | later_min >> 4 << 6;
            header[12 + i] = later_scale & 15 | later_min << 4;
        }
    }
    headers
}

/// The codes of a block's groups under its `header`.
#[inline(always)]
pub fn codes(header: &[u8], values: &[f32], top: f32) -> [[i8; 32]; 8] {
    let mut codes = [[0; 32]; 8];
    for ((codes, values), (scale, offset)) in codes.iter_mut().zip(values.chunks_exact(32)).zip(read_header(header)) {
        *codes = nearest_codes(values, scale, offset, (0.0, top));
    }
    codes
}

/// Packs the low four bits of groups `2k` and `2k + 1` into the low and high halves of bytes `32k..32k + 32`.
#[inline(always)]
pub fn write_low_bits(codes: &[i8], out: &mut [u8]) {
    for (out, pair) in out.chunks_exact_mut(32).zip(codes.as_chunks::<64>().0) {
        for i in 0..32 {
            out[i] = pair[i] as u8 & 15 | (pair[32 + i] as u8) << 4;
        }
    }
}

#[inline(always)]
pub fn encode<F: Format<32>>(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
    let headers = fit_headers(groups, F::CODES.1);
    for ((block, values), header) in out.chunks_exact_mut(F::BYTES).zip(values.chunks_exact(256)).zip(headers) {
        block[..HEADER].copy_from_slice(&header);
        F::pack(codes(&header, values, F::CODES.1).as_flattened(), block);
    }
}
