//! Spectra of audio, and a distance between two songs that does not depend on their phases.

use std::f32::consts::PI;

use realfft::RealFftPlanner;

const WINDOW: usize = 2048;
const HOP: usize = 512;
const BANDS: usize = 80;

/// Bands further below the reference's loudest than this count as equally silent.
const RANGE_DB: f64 = 80.0;

/// The power in each bin of each Hann window of `len` samples, one every `hop`.
pub fn powers(samples: &[f32], len: usize, hop: usize) -> impl Iterator<Item = Vec<f32>> {
    let transform = RealFftPlanner::new().plan_fft_forward(len);
    let hann: Vec<f32> = (0..len).map(|index| (PI * index as f32 / len as f32).sin().powi(2)).collect();
    samples.windows(len).step_by(hop).map(move |window| {
        let mut windowed: Vec<f32> = window.iter().zip(&hann).map(|(sample, weight)| sample * weight).collect();
        let mut bins = transform.make_output_vec();
        transform.process(&mut windowed, &mut bins).expect("the buffers are of the planned length");
        bins.iter().map(|bin| bin.norm_sqr()).collect()
    })
}

/// Each window's power in triangular bands, evenly spaced in mels from 0 to half the rate.
fn mel_powers(samples: &[f32], rate: usize) -> Vec<f64> {
    let mel = |bin: usize| (bin as f64 * rate as f64 / WINDOW as f64 / 700.0).ln_1p();
    let places: Vec<f64> = (0..=WINDOW / 2).map(|bin| mel(bin) / mel(WINDOW / 2) * (BANDS + 1) as f64).collect();
    let bands = |bins: Vec<f32>| {
        // With a spare band at each end, for the outer slopes.
        let mut bands = [0.0; BANDS + 3];
        for (power, place) in bins.into_iter().zip(&places) {
            bands[*place as usize] += f64::from(power) * (1.0 - place.fract());
            bands[*place as usize + 1] += f64::from(power) * place.fract();
        }
        bands.into_iter().skip(1).take(BANDS)
    };
    powers(samples, WINDOW, HOP).flat_map(bands).collect()
}

/// The difference in dB of each band of each window that both have.
pub fn mel_differences(reference: &[f32], variant: &[f32], rate: usize) -> impl Iterator<Item = f64> + use<> {
    let (reference, variant) = (mel_powers(reference, rate), mel_powers(variant, rate));
    let floor = reference.iter().copied().fold(1e-20, f64::max) * 10f64.powf(-RANGE_DB / 10.0);
    reference.into_iter().zip(variant).map(move |(a, b)| 10.0 * (a.max(floor) / b.max(floor)).log10().abs())
}
