//! Element-wise maths, written without branches or library calls so that the compiler vectorises it.
//! All of it is inlined into a kernel that [`Simd::run`] compiles for one instruction set.

use std::f32::consts::{FRAC_1_PI, LOG2_E};

use super::simd::Simd;

/// Adding this to a small float leaves the nearest integer in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Reductions keep this many partial results whatever the instruction set, so their order is fixed.
const PARTS: usize = 16;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for &coefficient in &highest_first[1..] {
        sum = simd.fma(sum, x, coefficient);
    }
    sum
}

/// Within 2 units in the last place, for results in f32's normal range. It saturates beyond; NaN stays NaN.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    let x = x.clamp(-87.0, 88.0);
    let rounded = simd.fma(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    // ln 2 in two parts, the first so short that its product with n is exact.
    let rest = simd.fma(n, 2.121_944_4e-4, simd.fma(n, -355.0 / 512.0, x));
    let taylor = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    polynomial(simd, rest, taylor) * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: f32) -> f32 {
    x / (1.0 + exp(simd, -x))
}

/// `Φ` is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: f32) -> f32 {
    let t = simd.fma(x.abs(), 0.231_641_9, 1.0).recip();
    let series = polynomial(simd, t, [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0]);
    let tail = 0.398_942_3 * series * exp(simd, (-0.5 * x * x).max(-60.0));
    x * if x < -10.0 {
        0.0
    } else if x < 0.0 {
        tail
    } else {
        1.0 - tail
    }
}

#[inline(always)]
pub fn elu<S: Simd>(simd: S, x: f32) -> f32 {
    // The product keeps minus infinity from passing for -1.
    if x > 0.0 { x } else { simd.fma(x, 0.0, exp(simd, x) - 1.0) }
}

/// `sin²(x)`, within 1e-6 for `|x| < 1000` and bounded for every finite `x`.
#[inline(always)]
pub fn sin_squared<S: Simd>(simd: S, x: f32) -> f32 {
    let n = simd.fma(x, FRAC_1_PI, ROUNDER) - ROUNDER;
    let rest = simd.fma(n, -9.676_536e-4, simd.fma(n, -201.0 / 64.0, x)).clamp(-2.0, 2.0);
    let taylor = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    let sin = rest * polynomial(simd, rest * rest, taylor);
    sin * sin
}

/// Folds `values` into [`PARTS`] partial results, then joins those.
#[inline(always)]
fn reduce(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut parts = [start; PARTS];
    let (chunks, tail) = values.as_chunks::<PARTS>();
    for chunk in chunks {
        for (part, &value) in parts.iter_mut().zip(chunk) {
            *part = fold(*part, value);
        }
    }
    for (part, &value) in parts.iter_mut().zip(tail) {
        *part = fold(*part, value);
    }
    parts.into_iter().fold(start, join)
}

#[inline(always)]
fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, |sum, value| sum + term(value), |a, b| a + b)
}

/// Replaces scores by `exp(score - highest)`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
    let higher = |a: f32, b: f32| if b > a { b } else { a };
    let highest = reduce(scores, f32::NEG_INFINITY, higher, higher);
    for score in scores.iter_mut() {
        let relative = *score - highest;
        // Weights this small change no sum, and their products would be subnormal, which is slow.
        *score = if relative < -60.0 { 0.0 } else { exp(simd, relative) };
    }
    sum_of(scores, |weight| weight)
}

/// A [`Norm`](crate::ops::Norm) with its values at hand. A bias makes it a layer norm.
pub struct RowNorm {
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub eps: f32,
}

impl RowNorm {
    #[inline(always)]
    pub fn apply(&self, input: &[f32], output: &mut [f32]) {
        let count = input.len() as f32;
        let mean = if self.bias.is_some() { sum_of(input, |x| x) / count } else { 0.0 };
        let variance = sum_of(input, |x| (x - mean) * (x - mean)) / count;
        // A square that overflowed must not pass for a row of zeros.
        let scale = if variance.is_finite() { (variance + self.eps).sqrt().recip() } else { f32::NAN };
        for ((out, x), weight) in output.iter_mut().zip(input).zip(&self.weight) {
            *out = (x - mean) * scale * weight;
        }
        if let Some(bias) = &self.bias {
            add(output, bias);
        }
    }
}

/// Writes the norm of `input`, or with no norm a copy.
#[inline(always)]
pub fn normalize(norm: Option<&RowNorm>, input: &[f32], output: &mut [f32]) {
    match norm {
        Some(norm) => norm.apply(input, output),
        None => output[..input.len()].copy_from_slice(input),
    }
}

#[inline(always)]
pub fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

#[cfg(test)]
mod tests {
    use super::super::simd::Portable;
    use super::*;

    #[test]
    fn exp_is_within_two_ulps() {
        for x in (-86_000..87_000).map(|i| i as f32 / 1000.0) {
            let error = f64::from(exp(Portable, x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert!(exp(Portable, f32::NAN).is_nan());
    }

    #[test]
    fn sin_squared_is_accurate_nearby_and_bounded_far_away() {
        for x in (-100_000..100_000).map(|i| i as f32 / 100.0) {
            let error = f64::from(sin_squared(Portable, x)) - f64::from(x).sin().powi(2);
            assert!(error.abs() < 1e-6, "sin²({x}) is off by {error}");
        }
        for x in [1e5, -3e7, 1e12, f32::MAX] {
            assert!((0.0..1.001).contains(&sin_squared(Portable, x)), "sin²({x})");
        }
    }
}
