//! NEON with the dot-product extension: Apple Silicon, and Arm's cores from the Cortex-A75 and Neoverse N1.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "neon,dotprod")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Adds to each lane the dot product of its four weights with quad `QUAD` of the activations. Like the other
/// instructions written out here, it has no stable intrinsic.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const QUAD: usize>(mut sums: int32x4_t, weights: int32x4_t, activations: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums, in(vreg) weights, in(vreg) activations, const QUAD,
            options(pure, nomem, nostack),
        );
    }
    sums
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const STRIPS: usize = 2;
    const Q8_OFFSET: i32 = 0;

    type Floats = float32x4_t;
    type Ints = int32x4_t;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only if the processor has these features.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn prefetch(self, address: *const u8) {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }

        fn splat(self, value: f32) -> float32x4_t {
            vdupq_n_f32(value)
        }

        fn load_f32(self, bytes: &[u8]) -> float32x4_t {
            vreinterpretq_f32_u8(vld1q_u8(bytes[..16].as_ptr()))
        }

        fn load_f16(self, bytes: &[u8]) -> float32x4_t {
            let narrow = vld1_u8(bytes[..8].as_ptr());
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            wide
        }

        fn load_bf16(self, bytes: &[u8]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(bytes[..8].as_ptr()))))
        }

        fn load_i8(self, bytes: &[u8]) -> float32x4_t {
            let quad = vdup_n_s32(bytes[..4].as_ptr().cast::<i32>().read_unaligned());
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(quad)))))
        }

        fn store(self, vector: float32x4_t, values: &mut [f32]) {
            vst1q_f32(values[..4].as_mut_ptr(), vector)
        }

        fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vmulq_f32(a, b)
        }

        fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }

        fn sum(self, vector: float32x4_t) -> f32 {
            vaddvq_f32(vector)
        }

        fn splat_int(self, value: i32) -> int32x4_t {
            vdupq_n_s32(value)
        }

        fn load_ints(self, bytes: &[u8]) -> int32x4_t {
            vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr()))
        }

        fn cast_floats(self, vector: int32x4_t) -> float32x4_t {
            vreinterpretq_f32_s32(vector)
        }

        fn or(self, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vorrq_s32(a, b)
        }

        fn bit_field(self, vector: int32x4_t, shift: i32, mask: u8) -> int32x4_t {
            let shifted = vshlq_u32(vreinterpretq_u32_s32(vector), vdupq_n_s32(-shift));
            vreinterpretq_s32_u8(vandq_u8(vreinterpretq_u8_u32(shifted), vdupq_n_u8(mask)))
        }

        fn dot(self, _bits: usize, start: int32x4_t, weights: &[int32x4_t], activations: &[i8]) -> int32x4_t {
            let mut total = start;
            for (index, &[a, b, c, d]) in weights.as_chunks::<4>().0.iter().enumerate() {
                let x = vld1q_s8(activations[16 * index..][..16].as_ptr());
                total = sdot::<3>(sdot::<2>(sdot::<1>(sdot::<0>(total, a, x), b, x), c, x), d, x);
            }
            total
        }
    }
}
