//! The inner loop of the int8 GEMM, for each instruction that multiplies bytes. All give the same sums.

use std::array::from_fn;

use super::{DEPTH, SIDE};

/// `[outputs][rows]`, once it has been [put in order](Kernel::put_in_order).
#[repr(align(64))]
pub struct Sums(pub [[i32; SIDE]; SIDE]);

/// Weights that were taken out of one step of one output.
#[derive(Clone, Copy)]
pub struct Spill {
    output: u8,
    step: u8,
    codes: [i8; 4],
}

impl Spill {
    /// Leaves no pair of `codes` whose products with two unsigned bytes could pass 16 bits.
    #[inline(always)]
    pub fn take(codes: &mut [i8; 4], output: usize, step: usize) -> Option<Self> {
        let mut taken = [0; 4];
        for second in [1, 3] {
            if (i32::from(codes[second - 1]) + i32::from(codes[second])).abs() > 128 {
                taken[second] = std::mem::take(&mut codes[second]);
            }
        }
        (taken != [0; 4]).then_some(Self { output: output as u8, step: step as u8, codes: taken })
    }
}

/// One exists only if the processor has its instructions.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// The columns of a step, which lie together: 4 or 8.
    pub unit: usize,
    /// What is added to activations: 128 to make them unsigned, or 0.
    pub offset: u8,
    saturates: bool,
    multiply: unsafe fn(&[u8], &[Spill], &[u8], &mut Sums),
}

impl Kernel {
    pub fn saturates(self) -> bool {
        self.saturates
    }

    /// Adds the products of one block to `sums`.
    pub fn multiply(self, weights: &[u8], spills: &[Spill], activations: &[u8], sums: &mut Sums) {
        // SAFETY: the kernel's constructor detected its instructions.
        unsafe { (self.multiply)(weights, spills, activations, sums) }
    }

    /// A unit of 8 leaves squares of two outputs by two rows.
    pub fn put_in_order(self, sums: &mut Sums) {
        if self.unit == 8 {
            for pair in sums.0.as_chunks_mut::<2>().0 {
                let squares: [[[i32; 2]; 2]; SIDE / 2] = bytemuck::cast(*pair);
                *pair = from_fn(|output| from_fn(|row| squares[row / 2][output][row % 2]));
            }
        }
    }
}

/// An instruction that adds products of bytes to 32-bit lanes. Its methods need that instruction set.
trait Dot {
    /// Any bits are a valid one.
    type Vector: Copy;
    /// The vectors of rows that the registers hold sums for, with each vector of weights.
    const STRIP: usize;
    /// Whether they hold those of six vectors of weights, and not only of four.
    const HOLDS_SIX: bool = false;
    const UNIT: usize = 4;
    /// The bytes that make one vector of weights.
    const WEIGHT_BYTES: usize = 4;

    unsafe fn weights(bytes: &[u8]) -> Self::Vector;
    unsafe fn dot(sums: Self::Vector, activations: Self::Vector, weights: Self::Vector) -> Self::Vector;
    unsafe fn prefetch(_address: *const u8) {}
}

#[inline(always)]
fn load<D: Dot>(bytes: &[u8], index: usize) -> D::Vector {
    let size = size_of::<D::Vector>();
    // SAFETY: the slice was just cut to a vector's size, and any bits are a vector.
    unsafe { bytes[index * size..][..size].as_ptr().cast::<D::Vector>().read_unaligned() }
}

#[inline(always)]
fn store<D: Dot>(vector: D::Vector, bytes: &mut [u8], index: usize) {
    let size = size_of::<D::Vector>();
    // SAFETY: the slice was just cut to a vector's size.
    unsafe { bytes[index * size..][..size].as_mut_ptr().cast::<D::Vector>().write_unaligned(vector) }
}

/// Sums `ITEMS` vectors of weights, from the `first`, with all rows. Each turn fetches a line from both places `ahead`.
///
/// # Safety
/// The processor must have `D`'s instructions.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<D: Dot, const ITEMS: usize>(
    first: usize,
    [weights, activations]: [&[u8]; 2],
    sums: &mut [u8],
    ahead: &mut [*const u8; 2],
) {
    /// The steps of one turn of the loop. Every depth is a multiple of 32 columns.
    const UNROLLED: usize = 4;
    let (step_bytes, weight_step) = (SIDE * D::UNIT, 4 * D::WEIGHT_BYTES);
    let (vectors, strips) = (step_bytes / size_of::<D::Vector>(), step_bytes / size_of::<D::Vector>() / D::STRIP);
    let group_bytes = activations.len() / step_bytes * weight_step;
    let sums = &mut sums[first * step_bytes..][..ITEMS * step_bytes];
    // Each pair of vectors lies in one group of four.
    let mut pairs = [weights; 3];
    for pair in 0..ITEMS / 2 {
        let item = first + 2 * pair;
        let len = group_bytes - 2 * D::WEIGHT_BYTES;
        pairs[pair] = &weights[item / 4 * group_bytes + item % 4 * D::WEIGHT_BYTES..][..len];
    }
    for strip in (0..strips).map(|strip| strip * D::STRIP) {
        let mut totals = [[load::<D>(sums, 0); 4]; ITEMS];
        for i in 0..ITEMS * D::STRIP {
            totals[i / D::STRIP][i % D::STRIP] = load::<D>(sums, i / D::STRIP * vectors + strip + i % D::STRIP);
        }
        for (turn, activations) in activations.chunks_exact(UNROLLED * step_bytes).enumerate() {
            for address in &mut *ahead {
                // SAFETY: the caller's promise.
                unsafe { D::prefetch(*address) };
                *address = address.wrapping_add(16 * ITEMS / strips);
            }
            let mut weights = pairs;
            for pair in 0..ITEMS / 2 {
                weights[pair] =
                    &pairs[pair][turn * UNROLLED * weight_step..][..UNROLLED * weight_step - 2 * D::WEIGHT_BYTES];
            }
            for step in 0..UNROLLED {
                let mut rows = [totals[0][0]; 4];
                for vector in 0..D::STRIP {
                    rows[vector] = load::<D>(activations, step * vectors + strip + vector);
                }
                for item in 0..ITEMS {
                    // SAFETY: the caller's promise.
                    unsafe {
                        let weights = D::weights(&weights[item / 2][step * weight_step + item % 2 * D::WEIGHT_BYTES..]);
                        for vector in 0..D::STRIP {
                            totals[item][vector] = D::dot(totals[item][vector], rows[vector], weights);
                        }
                    }
                }
            }
        }
        for i in 0..ITEMS * D::STRIP {
            store::<D>(totals[i / D::STRIP][i % D::STRIP], sums, i / D::STRIP * vectors + strip + i % D::STRIP);
        }
    }
}

/// # Safety
/// The processor must have `D`'s instructions.
#[inline(always)]
unsafe fn multiply<D: Dot>(weights: &[u8], spills: &[Spill], activations: &[u8], sums: &mut Sums) {
    let (step_bytes, items) = (SIDE * D::UNIT, 4 * SIDE / D::UNIT);
    let vectors = step_bytes / size_of::<D::Vector>();
    let sums: &mut [u8] = bytemuck::cast_slice_mut(&mut sums.0);
    // The next block of either side.
    let mut ahead = [weights, activations].map(|block| block.as_ptr().wrapping_add(SIDE * DEPTH));
    let in_sixes = if D::HOLDS_SIX { items / 12 * 12 } else { 0 };
    // SAFETY: the caller's promise.
    unsafe {
        for first in (0..in_sixes).step_by(6) {
            tile::<D, 6>(first, [weights, activations], sums, &mut ahead);
        }
        for first in (in_sixes..items).step_by(4) {
            tile::<D, 4>(first, [weights, activations], sums, &mut ahead);
        }
    }
    for Spill { output, step, codes } in spills {
        let sums = &mut sums[usize::from(*output) * step_bytes..][..step_bytes];
        let activations = &activations[usize::from(*step) * step_bytes..][..step_bytes];
        // SAFETY: the caller's promise.
        unsafe {
            let weights = D::weights(bytemuck::cast_slice(codes));
            for vector in 0..vectors {
                store::<D>(D::dot(load::<D>(sums, vector), load::<D>(activations, vector), weights), sums, vector);
            }
        }
    }
}

#[inline(always)]
fn word(bytes: &[u8]) -> i32 {
    bytemuck::pod_read_unaligned(&bytes[..4])
}

struct Portable;

impl Dot for Portable {
    type Vector = [i32; 4];
    const STRIP: usize = 2;

    #[inline(always)]
    unsafe fn weights(bytes: &[u8]) -> [i32; 4] {
        [word(bytes); 4]
    }

    #[inline(always)]
    unsafe fn dot(sums: [i32; 4], activations: [i32; 4], weights: [i32; 4]) -> [i32; 4] {
        let byte = |word: i32, index: usize| i32::from((word >> (8 * index)) as i8);
        from_fn(|lane| sums[lane] + (0..4).map(|i| byte(activations[lane], i) * byte(weights[lane], i)).sum::<i32>())
    }
}

impl Kernel {
    pub const PORTABLE: Self = Self { unit: 4, offset: 0, saturates: false, multiply: multiply::<Portable> };
}

/// Defines a constructor of [`Kernel`] that detects some features, with the [`Dot`] that needs them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! kernel {
    ($name:ident, $detect:ident!($($feature:tt),*), offset: $offset:literal, saturates: $saturates:literal, $($item:item)*) => {
        impl Kernel {
            pub fn $name() -> Option<Self> {
                struct Instruction;
                impl Dot for Instruction { $($item)* }

                $(#[target_feature(enable = $feature)])*
                fn enabled(weights: &[u8], spills: &[Spill], activations: &[u8], sums: &mut Sums) {
                    // SAFETY: this function has the instruction's features.
                    unsafe { multiply::<Instruction>(weights, spills, activations, sums) }
                }
                let kernel = Self { unit: Instruction::UNIT, offset: $offset, saturates: $saturates, multiply: enabled };
                ($(std::arch::$detect!($feature))&&*).then_some(kernel)
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::cpu::simd::pinned;

    /// As [`pinned`].
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn pinned_wide(mut sums: __m512i) -> __m512i {
        // SAFETY: it has no instruction.
        unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sums, options(readonly, nostack, preserves_flags)) };
        sums
    }

    macro_rules! x86_kernel {
        ($name:ident, [$($feature:tt),*], $vector:ty, $splat:ident, $pinned:path, saturates: $saturates:literal, |$sums:ident, $x:ident, $w:ident| $dot:expr) => {
            kernel! {
                $name, is_x86_feature_detected!($($feature),*), offset: 128, saturates: $saturates,
                type Vector = $vector;
                // With 256 bits there are only 16 registers.
                const STRIP: usize = size_of::<$vector>() / 16;
                const HOLDS_SIX: bool = !$saturates;

                #[inline(always)]
                unsafe fn weights(bytes: &[u8]) -> $vector {
                    // SAFETY: the caller's promise.
                    unsafe { $splat(word(bytes)) }
                }

                #[inline(always)]
                unsafe fn dot($sums: $vector, $x: $vector, $w: $vector) -> $vector {
                    // SAFETY: the caller's promise.
                    unsafe { $pinned($dot) }
                }

                #[inline(always)]
                unsafe fn prefetch(address: *const u8) {
                    // SAFETY: every x86-64 processor has it, and the address need not be valid.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
                }
            }
        };
    }

    x86_kernel!(avx2, ["avx2"], __m256i, _mm256_set1_epi32, pinned, saturates: true,
        |sums, x, w| _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(x, w), _mm256_set1_epi16(1))));
    x86_kernel!(avx512bw, ["avx512bw"], __m512i, _mm512_set1_epi32, pinned_wide, saturates: true,
        |sums, x, w| _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(x, w), _mm512_set1_epi16(1))));
    x86_kernel!(avx_vnni, ["avx2", "avxvnni"], __m256i, _mm256_set1_epi32, pinned, saturates: false,
        |sums, x, w| _mm256_dpbusd_avx_epi32(sums, x, w));
    x86_kernel!(avx512_vnni, ["avx512bw", "avx512vnni"], __m512i, _mm512_set1_epi32, pinned_wide, saturates: false,
        |sums, x, w| _mm512_dpbusd_epi32(sums, x, w));
}

/// Neither instruction has a stable intrinsic.
#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;
    use std::arch::asm;

    use super::*;

    macro_rules! arm_kernel {
        ($name:ident, $feature:tt, unit: $unit:literal, |$bytes:ident| $weights:expr) => {
            #[inline]
            #[target_feature(enable = $feature)]
            fn $name(mut sums: int32x4_t, weights: int32x4_t, activations: int32x4_t) -> int32x4_t {
                // SAFETY: it touches only these registers.
                unsafe {
                    asm!(
                        concat!(stringify!($name), " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                        inout(vreg) sums, in(vreg) weights, in(vreg) activations, options(pure, nomem, nostack),
                    );
                }
                sums
            }

            kernel! {
                $name, is_aarch64_feature_detected!($feature), offset: 0, saturates: false,
                type Vector = int32x4_t;
                const STRIP: usize = 4;
                const UNIT: usize = $unit;
                const WEIGHT_BYTES: usize = $unit * $unit / 4;

                #[inline(always)]
                unsafe fn weights($bytes: &[u8]) -> int32x4_t {
                    // SAFETY: every AArch64 processor has NEON, and a load is from a slice of its width.
                    unsafe { $weights }
                }

                #[inline(always)]
                unsafe fn dot(sums: int32x4_t, activations: int32x4_t, weights: int32x4_t) -> int32x4_t {
                    // SAFETY: the caller's promise.
                    unsafe { $name(sums, weights, activations) }
                }
            }
        };
    }

    arm_kernel!(sdot, "dotprod", unit: 4, |bytes| vdupq_n_s32(word(bytes)));
    arm_kernel!(smmla, "i8mm", unit: 8, |bytes| vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())));
}
