//! `q8_r`: a row is rotated in groups of columns, and then has 8-bit codes and one f32 scale.
//!
//! The rotation spreads an outlier over its group, which is what makes one scale enough. Two rows that are rotated
//! alike keep their dot product, so the int8 kernels quantize activations in just this way.
//!
//! The matrix is that of ComfyUI's `int8_convrot`: the Kronecker power of the 4 x 4 matrix that is 1/2 everywhere but
//! -1/2 on the anti-diagonal. It is its own inverse. The usual (Sylvester) Hadamard matrix is not the same.

use crate::lanes::{LANES, Lanes, ROUNDER};

/// The columns that are rotated together in a row of `cols`: 256, or else the largest power of 4 that divides it.
pub const fn group(cols: usize) -> usize {
    let bits = cols.trailing_zeros() & !1;
    if bits < 8 { 1 << bits } else { 256 }
}

/// What makes a rotation of sums and differences keep a row's length.
pub fn gain(group: usize) -> f32 {
    1.0 / group.isqrt() as f32
}

/// The rotation, but for its [`gain`]. The GPUs' kernels add in this order too.
#[inline(always)]
fn spread(values: &mut [f32], group: usize) {
    #[inline(always)]
    fn pass(values: &mut [f32], stride: usize) {
        for quad in values.chunks_exact_mut(4 * stride) {
            let (ab, cd) = quad.split_at_mut(2 * stride);
            let ((a, b), (c, d)) = (ab.split_at_mut(stride), cd.split_at_mut(stride));
            for i in 0..stride {
                let (front, back) = ([a[i] + b[i], a[i] - b[i]], [c[i] + d[i], c[i] - d[i]]);
                [a[i], b[i]] = [front[0] + back[1], front[0] - back[1]];
                [c[i], d[i]] = [back[0] + front[1], back[0] - front[1]];
            }
        }
    }
    /// The same for a stride within a vector, as shuffles.
    #[inline(always)]
    fn short_pass<const STRIDE: usize>(x: Lanes) -> Lanes {
        let sign = Lanes::from_fn(|i| if i & STRIDE == 0 { 1.0 } else { -1.0 });
        let pairs = Lanes::from_fn(|i| x.0[i & !STRIDE]) + sign * Lanes::from_fn(|i| x.0[i | STRIDE]);
        Lanes::from_fn(|i| pairs.0[i & !STRIDE]) + sign * Lanes::from_fn(|i| pairs.0[(i | STRIDE) ^ (2 * STRIDE)])
    }
    if group < LANES {
        return (0..group.ilog(4)).for_each(|_| pass(values, 1));
    }
    for vector in values.as_chunks_mut::<LANES>().0 {
        // Otherwise LLVM vectorises across the turns of this loop, with gathers.
        std::hint::black_box(());
        *vector = short_pass::<4>(short_pass::<1>(Lanes(*vector))).0;
    }
    for digit in 2..group.ilog(4) {
        // A constant stride lets the shortest pass be vectorised too.
        if digit == 2 { pass(values, 16) } else { pass(values, 4usize.pow(digit)) }
    }
}

/// Writes a row's signed codes and returns its scale, which is not finite if a value is not. It spoils `row`.
#[inline(always)]
pub fn quantize(row: &mut [f32], codes: &mut [u8]) -> f32 {
    let group = group(row.len());
    spread(row, group);
    // Compared as bits, NaN is the highest magnitude.
    let peak = f32::from_bits(row.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)));
    let step = peak * (1.0 / 127.0);
    let inverse = if step > 1e-30 { 1.0 / step } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(row) {
        *code = (*value * inverse + ROUNDER).to_bits() as u8;
    }
    step * gain(group)
}

/// Decodes a row that was rotated in groups of `group`, a power of 4.
#[inline(always)]
pub fn dequantize(codes: &[u8], scale: f32, group: usize, row: &mut [f32]) {
    row.iter_mut().zip(codes).for_each(|(value, &code)| *value = f32::from(code as i8));
    // Rotating whole numbers is exact, which leaves the product as the only rounding.
    spread(row, group);
    let gain = gain(group);
    row.iter_mut().for_each(|value| *value = *value * gain * scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    const CODES: [i8; 8] = [18, -36, 54, 0, 18, 127, -18, -18];

    fn decode(codes: &[i8], scale: f32) -> Vec<f32> {
        let mut row = vec![f32::NAN; codes.len()];
        dequantize(bytemuck::cast_slice(codes), scale, group(codes.len()), &mut row);
        row
    }

    /// The expected values here and below are comfy-kitchen 0.2.44's.
    #[test]
    fn groups_of_4() {
        let mut codes = [0; 8];
        let scale = quantize(&mut [0.25, -0.5, 0.75, 0.0, 1.0, 1.0, -1.0, 0.5], &mut codes);
        assert_eq!((bytemuck::cast(codes), scale), (CODES, 0.013_779_527_5));
        let decoded = decode(&CODES, scale);
        let expected = [0.248031, -0.496063, 0.744094, 0.0, 0.999016, 0.999016, -0.999016, 0.502953];
        assert!(decoded.iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6), "{decoded:?}");
    }

    #[test]
    fn groups_of_256() {
        let decoded = decode(&Vec::from_iter((0..512).map(|i| ((37 * i + 11) % 255 - 127) as i8)), 1.0 / 64.0);
        let picked = [0, 1, 2, 3, 17, 255, 256, 511].map(|i| decoded[i] * 1024.0);
        assert_eq!(picked, [184.0, 776.0, 858.0, -590.0, -972.0, 694.0, 11.0, -499.0]);
    }

    #[test]
    fn a_width_that_256_does_not_divide_takes_a_shorter_rotation() {
        assert_eq!([32, 96, 128, 576, 1536, 8192].map(group), [16, 16, 64, 64, 256, 256]);
    }
}
