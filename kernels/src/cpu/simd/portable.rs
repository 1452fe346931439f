//! Plain arrays, for any processor. The compiler vectorises what the target's baseline allows.

use std::array::from_fn;

use half::{bf16, f16};

use super::Simd;

const LANES: usize = 4;

#[derive(Clone, Copy)]
pub struct Portable;

#[inline(always)]
fn lanes<const BYTES: usize, T>(bytes: &[u8], decode: impl Fn([u8; BYTES]) -> T) -> [T; LANES] {
    let (elements, _) = bytes[..LANES * BYTES].as_chunks::<BYTES>();
    from_fn(|lane| decode(elements[lane]))
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = 2;
    const STRIPS: usize = 1;
    const Q8_OFFSET: i32 = 0;

    type Floats = [f32; LANES];
    type Ints = [i32; LANES];

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    /// Not fused: without the instruction, `mul_add` is a slow library call.
    #[inline(always)]
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Self::Floats {
        lanes(bytes, f32::from_le_bytes)
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::Floats {
        lanes(bytes, |element| f16::from_le_bytes(element).to_f32())
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats {
        lanes(bytes, |element| bf16::from_le_bytes(element).to_f32())
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> Self::Floats {
        lanes(bytes, |element| i8::from_le_bytes(element).into())
    }

    #[inline(always)]
    fn store(self, vector: Self::Floats, values: &mut [f32]) {
        values[..LANES].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| self.fma(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn sum(self, vector: Self::Floats) -> f32 {
        vector.iter().sum()
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8]) -> Self::Ints {
        lanes(bytes, i32::from_le_bytes)
    }

    #[inline(always)]
    fn cast_floats(self, vector: Self::Ints) -> Self::Floats {
        bytemuck::cast(vector)
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline(always)]
    fn bit_field(self, vector: Self::Ints, shift: i32, mask: u8) -> Self::Ints {
        let shifted = |lane: u32| if shift < 0 { lane << -shift } else { lane >> shift };
        vector.map(|lane| shifted(lane as u32) as i32 & i32::from_le_bytes([mask; 4]))
    }

    #[inline(always)]
    fn dot(self, _bits: usize, start: Self::Ints, weights: &[Self::Ints], activations: &[i8]) -> Self::Ints {
        let mut total = start;
        for (vector, quad) in weights.iter().zip(activations.as_chunks::<4>().0) {
            for (byte, &activation) in quad.iter().enumerate() {
                for lane in 0..LANES {
                    total[lane] += i32::from((vector[lane] >> (8 * byte)) as i8) * i32::from(activation);
                }
            }
        }
        total
    }
}
