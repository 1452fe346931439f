//! AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, intrinsics, quad};

#[derive(Clone, Copy)]
pub struct Avx2 {
    /// Whether to prefetch into the first-level cache, which streams faster on AMD, or the second, on Intel.
    fetch_near: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        // Only AMD has SSE4a.
        present.then(|| Self { fetch_near: is_x86_feature_detected!("sse4a") })
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Has `sums` computed by here. Otherwise the compiler regroups and delays the sums of an unrolled loop, until they no
/// longer fit the registers.
#[inline]
#[target_feature(enable = "avx2")]
pub fn pinned(mut sums: __m256i) -> __m256i {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sums, options(readonly, nostack, preserves_flags)) };
    sums
}

/// The products of each two bytes, added in 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn pairs(bits: usize, weights: __m256i, activations: __m256i) -> __m256i {
    match bits {
        // The instruction wants one unsigned operand, so the sign moves to the other.
        8 => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations, weights)),
        _ => _mm256_maddubs_epi16(weights, activations),
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_widened(total: __m256i, narrow: __m256i) -> __m256i {
    _mm256_add_epi32(total, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)))
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const STRIPS: usize = 1;
    const PAIRS_ROWS: bool = true;
    const Q8_OFFSET: i32 = 0;

    type Floats = __m256;
    type Ints = __m256i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only if the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn dot_pair<const VECTORS: usize>(
        self,
        bits: usize,
        starts: [i32; 2],
        weights: impl Fn(usize, usize) -> __m256i,
        activations: [&[i8; 32]; 2],
    ) -> [[__m256i; VECTORS]; 2] {
        let starts = [self.splat_int(starts[0]), self.splat_int(starts[1])];
        let mut sums =
            if bits == 8 { [[starts[0]; VECTORS], [starts[1]; VECTORS]] } else { [[self.splat_int(0); VECTORS]; 2] };
        // SAFETY: `self` exists only if the processor has AVX2.
        unsafe {
            macro_rules! quads {
                ($($i:literal)*) => {$(
                    let quads = [self.splat_int(quad(activations[0], $i)), self.splat_int(quad(activations[1], $i))];
                    for vector in 0..VECTORS {
                        let weights = weights($i, vector);
                        for row in 0..2 {
                            let (sums, pairs) = (&mut sums[row][vector], pairs(bits, weights, quads[row]));
                            *sums = pinned(if bits == 8 { add_widened(*sums, pairs) } else { _mm256_add_epi16(*sums, pairs) });
                        }
                    }
                )*};
            }
            // Written out, as the loop is too long for the compiler to unroll. Nibbles of one word come together.
            quads!(0 4 1 5 2 6 3 7);
            for i in 0..if bits == 8 { 0 } else { 2 * VECTORS } {
                sums[i / VECTORS][i % VECTORS] = add_widened(starts[i / VECTORS], sums[i / VECTORS][i % VECTORS]);
            }
        }
        sums
    }

    intrinsics! {
        fn prefetch(self, address: *const u8) {
            match self.fetch_near {
                true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            }
        }

        fn splat(self, value: f32) -> __m256 {
            _mm256_set1_ps(value)
        }

        fn load_f32(self, bytes: &[u8]) -> __m256 {
            _mm256_loadu_ps(bytes[..32].as_ptr().cast())
        }

        fn load_f16(self, bytes: &[u8]) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()))
        }

        fn load_bf16(self, bytes: &[u8]) -> __m256 {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
        }

        fn load_i8(self, bytes: &[u8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes[..8].as_ptr())))
        }

        fn store(self, vector: __m256, values: &mut [f32]) {
            _mm256_storeu_ps(values[..8].as_mut_ptr(), vector)
        }

        fn mul(self, a: __m256, b: __m256) -> __m256 {
            _mm256_mul_ps(a, b)
        }

        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
            _mm256_fmadd_ps(a, b, c)
        }

        fn pin(self, sums: __m256) -> __m256 {
            _mm256_castsi256_ps(pinned(_mm256_castps_si256(sums)))
        }

        fn sum(self, vector: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn splat_int(self, value: i32) -> __m256i {
            _mm256_set1_epi32(value)
        }

        fn load_ints(self, bytes: &[u8]) -> __m256i {
            _mm256_loadu_si256(bytes[..32].as_ptr().cast())
        }

        fn cast_floats(self, vector: __m256i) -> __m256 {
            _mm256_castsi256_ps(vector)
        }

        fn or(self, a: __m256i, b: __m256i) -> __m256i {
            _mm256_or_si256(a, b)
        }

        fn bit_field(self, vector: __m256i, shift: i32, mask: u8) -> __m256i {
            let count = _mm_cvtsi32_si128(shift.abs());
            let shifted = if shift < 0 { _mm256_sll_epi32(vector, count) } else { _mm256_srl_epi32(vector, count) };
            _mm256_and_si256(shifted, _mm256_set1_epi8(mask as i8))
        }

        fn dot(self, bits: usize, start: __m256i, weights: &[__m256i], activations: &[i8]) -> __m256i {
            // Narrow weights give small products: add as many as 16 bits hold before paying to widen them.
            let run = (128 >> bits).clamp(1, weights.len());
            let mut total = start;
            for first in (0..weights.len() / run).map(|index| index * run) {
                let mut narrow = _mm256_setzero_si256();
                for (index, &weight) in (first..).zip(&weights[first..first + run]) {
                    let activation = _mm256_set1_epi32(quad(activations, index));
                    narrow = _mm256_add_epi16(narrow, pairs(bits, weight, activation));
                }
                total = add_widened(total, narrow);
            }
            total
        }
    }
}
