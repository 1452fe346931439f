//! Q4_0: 32 values as `d * (code - 8)`, in 4.5 bits each.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..2 | `d`, f16 |
//! | 2..18 | byte `i` holds code `i` in its low half and code `i + 16` in its high half |

use super::unpack::{Run, Scales, Unpack, split_nibbles};
use super::{Format, nearest_codes, read_f16, write_f16};
use crate::fit::{Groups, Weighting, spread};

const CODES: (f32, f32) = (-8.0, 7.0);
const PEAKS: [f32; 7] = spread(-7.0, -8.8);

pub struct Q4_0;

impl Format<32> for Q4_0 {
    const LEN: usize = 32;
    const BYTES: usize = 18;
    const CODES: (f32, f32) = CODES;

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        let d = read_f16(block);
        for (half, out) in out.chunks_exact_mut(16).enumerate() {
            for (out, &byte) in out.iter_mut().zip(&block[2..18]) {
                *out = d * (i32::from(byte >> (4 * half) & 15) - 8) as f32;
            }
        }
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        for i in 0..16 {
            block[2 + i] = codes[i].wrapping_add(8) as u8 | (codes[i + 16].wrapping_add(8) as u8) << 4;
        }
    }

    #[inline(always)]
    fn encode(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
        let [fitted, unbiased] = groups.fit_unbiased_scale(CODES, &PEAKS);
        let scales = fitted.0.into_iter().zip(unbiased.0);
        for ((block, values), (fitted, unbiased)) in
            out.chunks_exact_mut(Self::BYTES).zip(values.chunks_exact(32)).zip(scales)
        {
            let codes: [i8; 32] = nearest_codes(values, write_f16(fitted, block), 0.0, CODES);
            write_f16(unbiased, block);
            Self::pack(&codes, block);
        }
    }
}

impl Unpack for Q4_0 {
    const BITS: usize = 4;
    const SCALES: Scales = Scales::Block;

    #[inline(always)]
    fn run(block: &[u8], _: usize) -> Run {
        Run(split_nibbles(&block[2..]), [0; 2])
    }
}
