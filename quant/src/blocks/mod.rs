//! ggml's block formats, one to a module, and the loops that they share.

pub mod float;
pub mod q4_0;
pub mod q4_k;
pub mod q5_0;
pub mod q5_k;
pub mod q6_k;
pub mod q8_0;
mod two_level;
pub mod unpack;

use half::f16;

use crate::fit::{Groups, Importance, Uniform, Weighting};
use crate::lanes::{Isa, LANES, ROUNDER, max, min, reciprocal};

/// A block format whose values share a scale in groups of `GROUP`.
#[cfg_attr(not(feature = "feedback"), allow(dead_code))]
pub trait Format<const GROUP: usize> {
    /// Values in a block.
    const LEN: usize;
    /// Bytes in a block.
    const BYTES: usize;
    /// The least and the greatest code.
    const CODES: (f32, f32);

    fn decode(block: &[u8], out: &mut [f32]);

    /// The `(scale, offset)` with which one of a block's groups decodes, as `scale * code - offset`.
    #[inline(always)]
    fn grid(block: &[u8], _group: usize) -> (f32, f32) {
        (read_f16(block), 0.0)
    }

    /// Stores a block's codes, and leaves its scales alone.
    fn pack(codes: &[i8], block: &mut [u8]);

    /// Multiplies all of a block's grids, as nearly as f16 allows.
    fn rescale(block: &mut [u8], gain: f32) {
        write_f16(read_f16(block) * gain, block);
    }

    /// Encodes the blocks of one tile: `values`, which are also the sixteen `groups`. `out` may hold fewer blocks.
    fn encode(groups: &Groups<GROUP, impl Weighting>, values: &[f32], out: &mut [u8]);

    fn dequantize(isa: Isa, bytes: &[u8], out: &mut [f32]) {
        isa.run(
            #[inline(always)]
            || {
                for (block, out) in bytes.chunks_exact(Self::BYTES).zip(out.chunks_exact_mut(Self::LEN)) {
                    Self::decode(block, out);
                }
            },
        );
    }

    fn quantize(isa: Isa, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        let tile = LANES * GROUP;
        let mut columns = importance.map(|importance| importance.iter().copied().cycle());
        let (mut padded, mut weights) = (Vec::new(), Vec::new());
        for (mut values, out) in values.chunks(tile).zip(out.chunks_mut(tile / Self::LEN * Self::BYTES)) {
            if values.len() < tile {
                padded.extend(values);
                padded.resize(tile, 0.0);
                values = &padded;
            }
            if let Some(columns) = &mut columns {
                weights.clear();
                weights.extend(columns.take(tile));
                isa.run(
                    #[inline(always)]
                    || Self::encode(&Groups::new(values, Importance::<GROUP>::new(&weights)), values, out),
                );
            } else {
                isa.run(
                    #[inline(always)]
                    || Self::encode(&Groups::new(values, Uniform), values, out),
                );
            }
        }
    }
}

#[inline(always)]
fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores the nearest finite f16 at the start of `out`, and returns it.
#[inline(always)]
fn write_f16(value: f32, out: &mut [u8]) -> f32 {
    let stored = f16::from_f32(min(max(value, -65504.0), 65504.0));
    out[..2].copy_from_slice(&stored.to_le_bytes());
    stored.to_f32()
}

/// Stores the unit that a block's integer scales multiply. It is often subnormal in f16, where the steps are coarse:
/// rounded down, it would leave the largest scale out of reach, so there it is rounded up.
#[inline(always)]
fn write_unit(value: f32, out: &mut [u8]) -> f32 {
    let is_subnormal = value != 0.0 && value.abs() < f16::MIN_POSITIVE.to_f32_const();
    let half_step = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() / 2.0;
    write_f16(if is_subnormal { value + half_step.copysign(value) } else { value }, out)
}

/// The codes in `low..=high` that bring `scale * code - offset` nearest to `values`.
#[inline(always)]
fn nearest_codes<const N: usize>(values: &[f32], scale: f32, offset: f32, (low, high): (f32, f32)) -> [i8; N] {
    let gain = reciprocal(scale);
    let mut codes = [0; N];
    for (code, value) in codes.iter_mut().zip(&values[..N]) {
        *code = (min(max((value + offset) * gain, low), high) + ROUNDER).to_bits() as i8;
    }
    codes
}

#[cfg(test)]
mod tests;
