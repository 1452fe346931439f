//! Counter-based random numbers: each is a function of a seed and of what it is for, so it is the same on every
//! back end and in whatever order or company it is computed. Changing one changes every seed's song.

use m3_quant::{DType, Tensor};

/// SplitMix64's step: a bijection in which every input bit affects every output bit.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

fn bits(seed: u64, major: u32, minor: u32, index: u64) -> u64 {
    mix(mix(mix(seed) ^ (u64::from(major) << 32 | u64::from(minor))) ^ index)
}

/// The Gumbel noise that a code's logit gets in one draw.
pub fn gumbel(seed: u64, step: u32, codebook: u32, code: u32) -> f32 {
    // 23 bits and a half are exact in f32, and keep the value strictly between 0 and 1.
    let uniform = ((bits(seed, step, codebook, code.into()) >> 41) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

/// Element `index` of a stream of standard normal noise.
pub fn normal(seed: u64, stream: u32, index: usize) -> f32 {
    // No codebook has this number, so one seed can serve both the draws and the noise.
    let bits = bits(seed, stream, u32::MAX, index as u64);
    let [radius, turn] = [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / (1u64 << 32) as f64);
    ((-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * turn).cos()) as f32
}

/// A tensor of normal noise that is quick to make at any size, as it repeats.
pub fn tensor(dtype: DType, shape: &[usize], stream: u32, centre: f32, scale: f32) -> Tensor {
    // A prime number of blocks, so that rows differ.
    const PERIOD: usize = 251 * 256;
    let len = shape.iter().product::<usize>();
    let values = Vec::from_iter((0..len.min(PERIOD)).map(|index| centre + scale * normal(0, stream, index)));
    if dtype == DType::Q8R {
        return Tensor::encode(dtype, shape, &Vec::from_iter(values.into_iter().cycle().take(len)));
    }
    let mut bytes = Tensor::encode(dtype, &[values.len()], &values).bytes().repeat(len.div_ceil(values.len()));
    bytes.truncate(dtype.row_bytes(len));
    Tensor::from_bytes(dtype, shape, bytes).expect("as many bytes as the shape needs")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mix_is_splitmix64() {
        // The first output of Vigna's reference generator from state 1234567.
        assert_eq!(mix(1234567), 6457827717110365317);
    }

    #[test]
    fn noise_is_standard_normal_and_streams_are_independent() {
        let count = 200_000;
        let mean = |f: &dyn Fn(usize) -> f32| (0..count).map(|i| f64::from(f(i))).sum::<f64>() / count as f64;
        assert!(mean(&|i| normal(7, 0, i)).abs() < 0.01);
        assert!((mean(&|i| normal(7, 0, i).powi(2)) - 1.0).abs() < 0.015);
        assert!((mean(&|i| normal(7, 0, i).powi(4)) - 3.0).abs() < 0.1);
        assert!(mean(&|i| normal(7, 0, i) * normal(7, 1, i)).abs() < 0.01);
        assert!(mean(&|i| normal(7, 0, i) * normal(8, 0, i)).abs() < 0.01);
        assert!(mean(&|i| normal(7, 0, i) * normal(7, 0, i + 1)).abs() < 0.01);
    }
}
