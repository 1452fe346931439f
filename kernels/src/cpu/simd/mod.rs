//! The few vector operations that the CPU kernels are written in, with one file for each instruction set.
//!
//! A value of a [`Simd`] type exists only if the processor has that instruction set, so its methods are safe.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::array::from_fn;

use bytemuck::Pod;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::{Avx2, pinned},
    avx512::Avx512,
};

/// Loads and stores take the leading elements of their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    /// The 32-bit lanes of a vector.
    const LANES: usize;
    /// The vectors across a tile of the float GEMM, at most 4: as many as the registers hold beside six rows.
    const TILE_VECTORS: usize;
    const TILE_COLS: usize = Self::LANES * Self::TILE_VECTORS;
    /// The vectors of unpacked weights that the integer GEMM holds at once, 1 or 2.
    const STRIPS: usize;
    /// Whether [`dot_pair`](Self::dot_pair) is faster than holding unpacked weights, as it is with few registers.
    const PAIRS_ROWS: bool = false;
    /// What [`dot`](Self::dot) wants added to 8-bit weights: 128 if it takes them unsigned, otherwise 0.
    const Q8_OFFSET: i32;

    type Floats: Copy;
    /// 32-bit integers, or four bytes in each lane.
    type Ints: Copy;

    /// Runs `kernel` with this instruction set enabled. Mark it, and all that it calls, `#[inline(always)]`.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// `a * b + c`, fused where that is fast. For plain loops that the compiler vectorises.
    #[inline(always)]
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// Starts to fetch the cache line at an address, which need not be valid.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn load_f32(self, bytes: &[u8]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats;
    fn load_i8(self, bytes: &[u8]) -> Self::Floats;
    fn store(self, vector: Self::Floats, values: &mut [f32]);
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn sum(self, vector: Self::Floats) -> f32;

    /// The same sums. Where registers are few, the compiler may not put off computing them.
    #[inline(always)]
    fn pin(self, sums: Self::Floats) -> Self::Floats {
        sums
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        self.load_f32(bytemuck::cast_slice(&values[..Self::LANES]))
    }

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, bytes: &[u8]) -> Self::Ints;
    /// The same bits.
    fn cast_floats(self, vector: Self::Ints) -> Self::Floats;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Shifts each lane right (left if `shift` is negative), then keeps the bits of `mask` in each byte.
    fn bit_field(self, vector: Self::Ints, shift: i32, mask: u8) -> Self::Ints;

    /// In each lane, `start + Σᵢ Σⱼ (byte j of weights[i]) * activations[4 i + j]`, exactly.
    ///
    /// Weights of fewer than 8 `bits` are unsigned; for 8, see [`Q8_OFFSET`](Self::Q8_OFFSET). No activation is -128.
    /// There are 4 or 8 vectors of weights.
    fn dot(self, bits: usize, start: Self::Ints, weights: &[Self::Ints], activations: &[i8]) -> Self::Ints;

    /// [`dot`](Self::dot) for two rows of 32 activations and `VECTORS` vectors of outputs, whose weights have 4 or 8
    /// bits. `weights` gives them by their index `i` and their vector, and is called once for each.
    #[inline(always)]
    fn dot_pair<const VECTORS: usize>(
        self,
        bits: usize,
        starts: [i32; 2],
        weights: impl Fn(usize, usize) -> Self::Ints,
        activations: [&[i8; 32]; 2],
    ) -> [[Self::Ints; VECTORS]; 2] {
        let weights: [[_; 8]; VECTORS] = from_fn(|vector| from_fn(|i| weights(i, vector)));
        from_fn(|row| weights.map(|weights| self.dot(bits, self.splat_int(starts[row]), &weights, activations[row])))
    }
}

/// A type in which a kernel's operand is stored.
pub trait Element: Pod + Send + Sync {
    const BYTES: usize;

    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats;
}

macro_rules! element {
    ($type:ty, $load:ident) => {
        impl Element for $type {
            const BYTES: usize = size_of::<$type>();

            #[inline(always)]
            fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
                simd.$load(bytes)
            }
        }
    };
}

element!(f32, load_f32);
element!(half::f16, load_f16);
element!(half::bf16, load_bf16);

/// Four activations as one word, to broadcast.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn quad(activations: &[i8], index: usize) -> i32 {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&activations[4 * index..][..4]))
}

/// Defines methods whose bodies are intrinsics of the instruction set that `self` stands for.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($self:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: `self` exists only if the processor has the instruction set. Every load and store is
            // unaligned, through a pointer into a slice that was just cut to the width of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
