//! AVX-512 with VNNI: Intel servers from Cascade Lake, AMD from Zen 4.

use std::arch::x86_64::*;

use super::{Avx2, Simd, intrinsics, quad};

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const STRIPS: usize = 2;
    const Q8_OFFSET: i32 = 128;

    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only if the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    intrinsics! {
        fn splat(self, value: f32) -> __m512 {
            _mm512_set1_ps(value)
        }

        fn load_f32(self, bytes: &[u8]) -> __m512 {
            _mm512_loadu_ps(bytes[..64].as_ptr().cast())
        }

        fn load_f16(self, bytes: &[u8]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast()))
        }

        fn load_bf16(self, bytes: &[u8]) -> __m512 {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }

        fn load_i8(self, bytes: &[u8]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())))
        }

        fn store(self, vector: __m512, values: &mut [f32]) {
            _mm512_storeu_ps(values[..16].as_mut_ptr(), vector)
        }

        fn mul(self, a: __m512, b: __m512) -> __m512 {
            _mm512_mul_ps(a, b)
        }

        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn sum(self, vector: __m512) -> f32 {
            _mm512_reduce_add_ps(vector)
        }

        fn splat_int(self, value: i32) -> __m512i {
            _mm512_set1_epi32(value)
        }

        fn load_ints(self, bytes: &[u8]) -> __m512i {
            _mm512_loadu_si512(bytes[..64].as_ptr().cast())
        }

        fn cast_floats(self, vector: __m512i) -> __m512 {
            _mm512_castsi512_ps(vector)
        }

        fn or(self, a: __m512i, b: __m512i) -> __m512i {
            _mm512_or_si512(a, b)
        }

        fn bit_field(self, vector: __m512i, shift: i32, mask: u8) -> __m512i {
            let count = _mm_cvtsi32_si128(shift.abs());
            let shifted = if shift < 0 { _mm512_sll_epi32(vector, count) } else { _mm512_srl_epi32(vector, count) };
            _mm512_and_si512(shifted, _mm512_set1_epi8(mask as i8))
        }

        fn dot(self, _bits: usize, start: __m512i, weights: &[__m512i], activations: &[i8]) -> __m512i {
            let mut total = start;
            for (index, &weight) in weights.iter().enumerate() {
                total = _mm512_dpbusd_epi32(total, weight, _mm512_set1_epi32(quad(activations, index)));
            }
            total
        }
    }
}
