//! Q5_K: 256 values in 5.5 bits each.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..16 | the [`two_level`] header |
//! | 16..48 | bit `g` of byte `i` is the top bit of code `i` of group `g` |
//! | 48..176 | the low four bits, packed as in Q4_K |

use super::Format;
use super::two_level::{self, HEADER};
use super::unpack::{RUN, Run, Scales, Unpack, field, join};
use crate::fit::{Groups, Weighting};

const LOW_BITS: usize = HEADER + 32;

pub struct Q5K;

impl Format<32> for Q5K {
    const LEN: usize = 256;
    const BYTES: usize = 176;
    const CODES: (f32, f32) = (0.0, 31.0);

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        for (group, (out, (scale, offset))) in out.chunks_exact_mut(32).zip(two_level::read_header(block)).enumerate() {
            let (low, high) = (&block[LOW_BITS + group / 2 * 32..][..32], &block[HEADER..LOW_BITS]);
            for i in 0..32 {
                let code = i32::from(low[i]) >> (group % 2 * 4) & 15 | (i32::from(high[i]) >> group & 1) << 4;
                out[i] = scale * code as f32 - offset;
            }
        }
    }

    #[inline(always)]
    fn grid(block: &[u8], group: usize) -> (f32, f32) {
        two_level::grid(block, group)
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        let mut top_bits = [0; 32];
        for (group, codes) in codes.as_chunks::<32>().0.iter().enumerate() {
            for i in 0..32 {
                top_bits[i] |= codes[i] as u8 >> 4 << group;
            }
        }
        block[HEADER..LOW_BITS].copy_from_slice(&top_bits);
        two_level::write_low_bits(codes, &mut block[LOW_BITS..]);
    }

    fn rescale(block: &mut [u8], gain: f32) {
        two_level::rescale(block, gain);
    }

    #[inline(always)]
    fn encode(groups: &Groups<32, impl Weighting>, values: &[f32], out: &mut [u8]) {
        two_level::encode::<Self>(groups, values, out);
    }
}

impl Unpack for Q5K {
    const BITS: usize = 5;
    const SCALES: Scales = Scales::ScaleAndMin;

    #[inline(always)]
    fn run(block: &[u8], run: usize) -> Run {
        let low = field(&block[LOW_BITS + run / 2 * RUN..], 4 * (run % 2), 15);
        Run(join(low, field(&block[HEADER..], run, 1)), two_level::scale_and_min(block, run))
    }
}
