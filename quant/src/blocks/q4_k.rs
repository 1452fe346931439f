//! Q4_K: 256 values in 4.5 bits each.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..16 | the [`two_level`] header |
//! | 16..144 | the codes; each run of 32 bytes holds one group in its low halves and the next in its high halves |

use super::Format;
use super::two_level::{self, HEADER};
use super::unpack::{RUN, Run, Scales, Unpack, field};
use crate::fit::{Groups, Weighting};

pub struct Q4K;

impl Format<32> for Q4K {
    const LEN: usize = 256;
    const BYTES: usize = 144;
    const CODES: (f32, f32) = (0.0, 15.0);

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        for (group, (out, (scale, offset))) in out.chunks_exact_mut(32).zip(two_level::read_header(block)).enumerate() {
            for (out, &byte) in out.iter_mut().zip(&block[HEADER + group / 2 * 32..][..32]) {
                *out = scale * (i32::from(byte) >> (group % 2 * 4) & 15) as f32 - offset;
            }
        }
    }

    #[inline(always)]
    fn grid(block: &[u8], group: usize) -> (f32, f32) {
        two_level::grid(block, group)
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        two_level::write_low_bits(codes, &mut block[HEADER..]);
    }

    fn rescale(block: &mut [u8], gain: f32) {
        two_level::rescale(block, gain);
    }

    #[inline(always)]
    fn encode(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
        two_level::encode::<Self>(groups, values, out);
    }
}

impl Unpack for Q4K {
    const BITS: usize = 4;
    const SCALES: Scales = Scales::ScaleAndMin;

    #[inline(always)]
    fn run(block: &[u8], run: usize) -> Run {
        Run(field(&block[HEADER + run / 2 * RUN..], 4 * (run % 2), 15), two_level::scale_and_min(block, run))
    }
}
