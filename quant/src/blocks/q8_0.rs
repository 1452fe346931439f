//! Q8_0: 32 values as `d * code`, in 8.5 bits each.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..2 | `d`, f16 |
//! | 2..34 | the codes, i8 |

use super::unpack::{Run, Scales, Unpack, field};
use super::{Format, nearest_codes, read_f16, write_f16};
use crate::fit::{Groups, Weighting, spread};

/// No -128: dot products that move signs between their operands cannot negate it.
const CODES: (f32, f32) = (-127.0, 127.0);
const PEAKS: [f32; 3] = spread(127.0, 125.0);

pub struct Q8_0;

impl Format<32> for Q8_0 {
    const LEN: usize = 32;
    const BYTES: usize = 34;
    const CODES: (f32, f32) = CODES;

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        let d = read_f16(block);
        for (out, &code) in out.iter_mut().zip(&block[2..34]) {
            *out = d * f32::from(code as i8);
        }
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        block[2..].copy_from_slice(bytemuck::cast_slice(codes));
    }

    #[inline(always)]
    fn encode(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
        let scales = groups.fit_scale(CODES, &PEAKS).0;
        for ((block, values), scale) in out.chunks_exact_mut(Self::BYTES).zip(values.chunks_exact(32)).zip(scales) {
            Self::pack(&nearest_codes::<32>(values, write_f16(scale, block), 0.0, CODES), block);
        }
    }
}

impl Unpack for Q8_0 {
    const BITS: usize = 8;
    const SCALES: Scales = Scales::Block;

    #[inline(always)]
    fn run(block: &[u8], _: usize) -> Run {
        Run(field(&block[2..], 0, 255), [0; 2])
    }
}
