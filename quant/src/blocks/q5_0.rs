//! Q5_0: 32 values as `d * (code - 16)`, in 5.5 bits each.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..2 | `d`, f16 |
//! | 2..6 | a u32 whose bit `i` is the top bit of code `i` |
//! | 6..22 | the low four bits, packed as in Q4_0 |

use super::unpack::{Run, Scales, Unpack, join, split_nibbles};
use super::{Format, nearest_codes, read_f16, write_f16};
use crate::fit::{Groups, Weighting, spread};

const CODES: (f32, f32) = (-16.0, 15.0);
const PEAKS: [f32; 16] = spread(-13.9, -17.0);

pub struct Q5_0;

impl Format<32> for Q5_0 {
    const LEN: usize = 32;
    const BYTES: usize = 22;
    const CODES: (f32, f32) = CODES;

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        let d = read_f16(block);
        let top_bits = u32::from_le_bytes([block[2], block[3], block[4], block[5]]);
        for (half, out) in out.chunks_exact_mut(16).enumerate() {
            for (i, (out, &byte)) in out.iter_mut().zip(&block[6..22]).enumerate() {
                let bias = if top_bits & 1 << (16 * half + i) == 0 { 16 } else { 0 };
                *out = d * (i32::from(byte >> (4 * half) & 15) - bias) as f32;
            }
        }
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        // Adding 16 leaves a signed code's low bits alone, and sets the top bit unless the code is negative.
        let mut top_bits = 0u32;
        for (i, &code) in codes[..32].iter().enumerate() {
            top_bits |= u32::from(code >= 0) << i;
        }
        block[2..6].copy_from_slice(&top_bits.to_le_bytes());
        for i in 0..16 {
            block[6 + i] = codes[i] as u8 & 15 | (codes[i + 16] as u8) << 4;
        }
    }

    #[inline(always)]
    fn encode(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
        let scales = groups.fit_scale(CODES, &PEAKS).0;
        for ((block, values), scale) in out.chunks_exact_mut(Self::BYTES).zip(values.chunks_exact(32)).zip(scales) {
            Self::pack(&nearest_codes::<32>(values, write_f16(scale, block), 0.0, CODES), block);
        }
    }
}

impl Unpack for Q5_0 {
    const BITS: usize = 5;
    const SCALES: Scales = Scales::Block;

    #[inline(always)]
    fn run(block: &[u8], _: usize) -> Run {
        let high = std::array::from_fn(|i| block[2 + i / 8] >> (i % 8) & 1);
        Run(join(split_nibbles(&block[6..]), high), [0; 2])
    }
}
