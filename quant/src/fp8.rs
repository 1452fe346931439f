//! The two kinds of 8-bit float in checkpoints. They are only read.

use std::sync::LazyLock;

use half::f16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8 {
    /// PyTorch's `float8_e4m3fn`, which has no infinity.
    E4M3,
    E5M2,
}

impl Fp8 {
    /// The value of each byte.
    pub fn values(self) -> &'static [f32; 256] {
        // Either is the top of an f16, whose exponent has one bit more than E4M3's, and so a bias of 8 more.
        static VALUES: LazyLock<[[f32; 256]; 2]> = LazyLock::new(|| {
            let half = |bits: usize| f16::from_bits(bits as u16).to_f32();
            let e4m3 =
                |byte| if byte & 127 == 127 { f32::NAN } else { 256.0 * half((byte & 128) << 8 | (byte & 127) << 7) };
            [std::array::from_fn(e4m3), std::array::from_fn(|byte| half(byte << 8))]
        });
        &VALUES[self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are PyTorch's.
    #[test]
    fn subnormal_ordinary_and_largest_values() {
        let values = |kind: Fp8, bytes: [usize; 5]| bytes.map(|byte| kind.values()[byte]);
        assert_eq!(values(Fp8::E4M3, [1, 9, 0x38, 0xc5, 0x7e]), [1.0 / 512.0, 9.0 / 512.0, 1.0, -3.25, 448.0]);
        assert_eq!(values(Fp8::E5M2, [1, 0x3c, 0xc5, 0x7b, 0x7c]), [1.0 / 65536.0, 1.0, -5.0, 57344.0, f32::INFINITY]);
        assert!(Fp8::E4M3.values()[0xff].is_nan());
    }
}
