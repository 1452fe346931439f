//! Q6_K: sixteen groups of 16 values as `d * scale * (code - 32)`, in 6.5625 bits each.
//!
//! Each half of the block is four quarters of 32 values.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0..128 | low four bits, 64 bytes a half: quarters 0 and 1 in the low halves of the bytes, 2 and 3 in the high |
//! | 128..192 | top two bits, 32 bytes a half: quarter `k` in bits `2k` and `2k + 1` |
//! | 192..208 | the scales, i8 |
//! | 208..210 | `d`, f16 |

use super::unpack::{RUN, Run, Scales, Unpack, field, join};
use super::{Format, nearest_codes, read_f16, write_f16, write_unit};
use crate::fit::{Best, Grid, Groups, Weighting, spread};
use crate::lanes::{Lanes, reciprocal};

const CODES: (f32, f32) = (-32.0, 31.0);
const PEAKS: [f32; 8] = spread(-28.7, -32.2);
const HIGH_BITS: usize = 128;
const SCALES: usize = 192;
const D: usize = 208;

pub struct Q6K;

/// Where a group's low and high bits start, each as a byte and a shift.
#[inline(always)]
fn locate(group: usize) -> [(usize, usize); 2] {
    let (half, quarter, start) = (group / 8, group / 2 % 4, group % 2 * 16);
    [(64 * half + quarter % 2 * 32 + start, quarter / 2 * 4), (HIGH_BITS + 32 * half + start, 2 * quarter)]
}

impl Format<16> for Q6K {
    const LEN: usize = 256;
    const BYTES: usize = 210;
    const CODES: (f32, f32) = CODES;

    #[inline(always)]
    fn decode(block: &[u8], out: &mut [f32]) {
        let d = read_f16(&block[D..]);
        for (group, out) in out.chunks_exact_mut(16).enumerate() {
            let scale = d * f32::from(block[SCALES + group] as i8);
            let [(low, low_shift), (high, high_shift)] = locate(group);
            let (low, high) = (&block[low..][..16], &block[high..][..16]);
            for i in 0..16 {
                let code = i32::from(low[i]) >> low_shift & 15 | (i32::from(high[i]) >> high_shift & 3) << 4;
                out[i] = scale * (code - 32) as f32;
            }
        }
    }

    #[inline(always)]
    fn grid(block: &[u8], group: usize) -> (f32, f32) {
        (read_f16(&block[D..]) * f32::from(block[SCALES + group] as i8), 0.0)
    }

    #[inline(always)]
    fn pack(codes: &[i8], block: &mut [u8]) {
        block[..SCALES].fill(0);
        for (group, &codes) in codes.as_chunks::<16>().0.iter().enumerate() {
            let [(low, low_shift), (high, high_shift)] = locate(group);
            for (byte, code) in block[low..][..16].iter_mut().zip(codes) {
                *byte |= (code as u8 & 15) << low_shift;
            }
            for (byte, code) in block[high..][..16].iter_mut().zip(codes) {
                *byte |= (code.wrapping_add(32) as u8 >> 4) << high_shift;
            }
        }
    }

    fn rescale(block: &mut [u8], gain: f32) {
        write_f16(read_f16(&block[D..]) * gain, &mut block[D..]);
    }

    #[inline(always)]
    fn encode(groups: &Groups<16, impl Weighting>, values: &[f32], block: &mut [u8]) {
        let ideal = groups.fit_scale(CODES, &PEAKS);
        let largest = ideal.0.into_iter().fold(0.0f32, |a, b| if b.abs() > a.abs() { b } else { a });
        let d = write_unit(largest / -128.0, &mut block[D..]);

        let mut best = Best::new();
        for step in [-0.5, 0.5] {
            let scale = (ideal * reciprocal(d) + step).round_within(-128.0, 127.0);
            best.offer(groups.error(Grid { scale: scale * d, offset: Lanes::ZERO }, CODES), [scale]);
        }

        let mut codes = [[0; 16]; 16];
        for (group, (values, scale)) in values.chunks_exact(16).zip(best.choice()[0].0).enumerate() {
            block[SCALES + group] = scale as i8 as u8;
            codes[group] = nearest_codes(values, d * scale, 0.0, CODES);
        }
        Self::pack(codes.as_flattened(), block);
    }
}

impl Unpack for Q6K {
    const BITS: usize = 6;
    const SCALES: Scales = Scales::Halves;
    const D_AT: usize = D;

    #[inline(always)]
    fn run(block: &[u8], run: usize) -> Run {
        let half = run / 4;
        let quarter = run % 4;
        let low = field(&block[64 * half + RUN * (quarter % 2)..], 4 * (quarter / 2), 15);
        let high = field(&block[HIGH_BITS + RUN * half..], 2 * quarter, 3);
        Run(join(low, high), [block[SCALES + 2 * run], block[SCALES + 2 * run + 1]])
    }
}
