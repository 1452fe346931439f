//! Changing the sample rate with a Hann-windowed sinc, as `torchaudio.functional.resample` does.

use std::f64::consts::PI;

/// The cutoff, as a share of the lower rate's Nyquist frequency.
const ROLLOFF: f64 = 0.99;

/// Takes a signal in pieces of any size, and gives the same samples whatever their sizes.
pub struct Resampler {
    channels: usize,
    /// The two rates, in lowest terms.
    from: usize,
    to: usize,
    cutoff: f64,
    crossings: f64,
    /// The taps on each side of an output sample.
    reach: usize,
    /// `[to, 2 * reach]`: a filter for each place between two input samples that an output can have. They are made in
    /// the order of their use, so that a short file at an odd rate does not ask for a large table.
    filters: Vec<f32>,
    /// The input from the next output's first tap on.
    pending: Vec<f32>,
    /// That output's place after its input sample, in `1 / to` of a sample.
    phase: usize,
    /// That output's filter.
    turn: usize,
}

impl Resampler {
    /// `zero_crossings` is torchaudio's `lowpass_filter_width`, whose default is 6. More give a steeper filter.
    pub fn new(from: u32, to: u32, channels: usize, zero_crossings: usize) -> Self {
        let common = gcd(from, to);
        let (from, to, crossings) = ((from / common) as usize, (to / common) as usize, zero_crossings as f64);
        let cutoff = ROLLOFF * from.min(to) as f64 / from as f64;
        let reach = (crossings / cutoff).ceil() as usize;
        let pending = vec![0.0; (reach - 1) * channels];
        Self { channels, from, to, cutoff, crossings, reach, filters: Vec::new(), pending, phase: 0, turn: 0 }
    }

    fn tap(&self, index: usize) -> f32 {
        let distance = (index + 1) as f64 - self.reach as f64 - self.phase as f64 / self.to as f64;
        let angle = PI * (distance * self.cutoff).clamp(-self.crossings, self.crossings);
        let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
        (self.cutoff * sinc * (angle / self.crossings / 2.0).cos().powi(2)) as f32
    }

    /// Takes each channel's sample in turn, and returns the output that they complete.
    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        if self.from == self.to {
            return samples.to_vec();
        }
        self.pending.extend_from_slice(samples);
        let (taps, channels, mut first, mut output) = (2 * self.reach, self.channels, 0, Vec::new());
        while let Some(input) = self.pending.get(first * channels..(first + taps) * channels) {
            if self.filters.len() == self.turn * taps {
                self.filters.extend(Vec::from_iter((0..taps).map(|index| self.tap(index))));
            }
            let filter = &self.filters[self.turn * taps..][..taps];
            self.turn = (self.turn + 1) % self.to;
            for channel in 0..channels {
                output.push(input.chunks_exact(channels).zip(filter).map(|(frame, tap)| frame[channel] * tap).sum());
            }
            first += (self.phase + self.from) / self.to;
            self.phase = (self.phase + self.from) % self.to;
        }
        self.pending.drain(..first * channels);
        output
    }

    /// The rest. In all, `n` samples give `n * to / from`, rounded up.
    pub fn finish(mut self) -> Vec<f32> {
        if self.from == self.to { Vec::new() } else { self.push(&vec![0.0; self.reach * self.channels]) }
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A tone on the left, and silence on the right.
    fn tone(hertz: f64, rate: u32, samples: usize) -> Vec<f32> {
        (0..samples).flat_map(|at| [(2.0 * PI * hertz * at as f64 / f64::from(rate)).sin() as f32, 0.0]).collect()
    }

    fn resample(input: &[f32], to: u32, piece: usize) -> Vec<f32> {
        let mut resampler = Resampler::new(44100, to, 2, 32);
        let start: Vec<f32> = input.chunks(2 * piece).flat_map(|piece| resampler.push(piece)).collect();
        [start, resampler.finish()].concat()
    }

    #[test]
    fn a_tone_keeps_its_level_and_phase_and_one_above_the_new_limit_goes() {
        for (to, hertz, left) in [(32000, 1e3, 1e3), (32000, 14e3, 14e3), (32000, 19e3, 0.0), (48000, 15e3, 15e3)] {
            let output = resample(&tone(hertz, 44100, 2000), to, 2000);
            let errors = output.iter().zip(tone(left, to, 1300)).skip(200).map(|(a, b)| (a - b).abs());
            let worst = errors.fold(0.0, f32::max);
            assert!(worst < 1e-3, "{hertz} Hz at {to}: {worst}");
        }
    }

    #[test]
    fn the_length_is_rounded_up_and_pieces_make_no_difference() {
        for (to, samples) in [8000, 32000, 44100, 48000].into_iter().flat_map(|to| [0, 1, 441, 500].map(|n| (to, n))) {
            let input = tone(3e3, 44100, samples);
            let whole = resample(&input, to, 500);
            assert_eq!(whole.len(), 2 * (samples * to as usize).div_ceil(44100));
            assert_eq!(whole, resample(&input, to, 7));
        }
    }
}
