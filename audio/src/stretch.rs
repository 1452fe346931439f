//! Changing the speed of mono speech, and not its pitch.

use std::num::NonZero;

use anyhow::{Context, Result};
use wsola::TimeStretch;

/// Takes a signal in pieces of any size, and gives the same samples whatever their sizes.
pub struct Stretcher {
    /// None at the speed of 1, which leaves every sample as it is.
    wsola: Option<TimeStretch>,
    speed: f64,
    taken: usize,
    given: usize,
    /// Output that is ahead of the input, and so might turn out to be past the end.
    ahead: Vec<f32>,
}

impl Stretcher {
    pub fn new(sample_rate: u32, speed: f32) -> Result<Self> {
        let mut wsola = TimeStretch::new(NonZero::new(sample_rate).context("no sample rate")?, NonZero::<u16>::MIN)?;
        wsola.set_tempo(speed);
        Ok(Self { wsola: (speed != 1.0).then_some(wsola), speed: speed.into(), taken: 0, given: 0, ahead: Vec::new() })
    }

    /// Returns the output that these samples complete.
    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        self.taken += samples.len();
        self.feed(samples);
        self.give(self.owed().min(self.ahead.len()))
    }

    /// The rest. In all, `n` samples give `n / speed`, rounded. The next sample begins a new signal.
    pub fn finish(&mut self) -> Vec<f32> {
        while self.ahead.len() < self.owed() {
            self.feed(&[0.0; 256]);
        }
        let rest = self.give(self.owed());
        self.wsola.iter_mut().for_each(TimeStretch::reset);
        self.ahead.clear();
        (self.taken, self.given) = (0, 0);
        rest
    }

    fn owed(&self) -> usize {
        (self.taken as f64 / self.speed).round() as usize - self.given
    }

    fn feed(&mut self, samples: &[f32]) {
        let Some(wsola) = &mut self.wsola else { return self.ahead.extend_from_slice(samples) };
        wsola.push(samples);
        let mut hop = vec![0.0; wsola.min_output_buff_size()];
        // It fails only for want of input.
        while let Ok(len) = wsola.pull(&mut hop) {
            self.ahead.extend_from_slice(&hop[..len]);
        }
    }

    fn give(&mut self, len: usize) -> Vec<f32> {
        self.given += len;
        self.ahead.drain(..len).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tone_changes_its_length_and_keeps_its_pitch_however_it_arrives() {
        let tone = Vec::from_iter((0..12_000).map(|at| (std::f32::consts::TAU * 220.0 * at as f32 / 24e3).sin() / 2.0));
        for speed in [0.25, 0.8, 1.0, 1.5, 4.0] {
            let mut stretcher = Stretcher::new(24_000, speed).unwrap();
            let [whole, in_pieces] = [12_000, 77].map(|piece| {
                let start = Vec::from_iter(tone.chunks(piece).flat_map(|piece| stretcher.push(piece)));
                [start, stretcher.finish()].concat()
            });
            assert!(whole == in_pieces && (speed != 1.0 || whole == tone), "{speed}");
            assert_eq!(whole.len(), (12_000.0 / speed).round() as usize);
            let steady = &whole[..whole.len() * 3 / 4];
            let rises = steady.windows(2).filter(|pair| pair[0] < 0.0 && pair[1] >= 0.0).count();
            let hertz = rises as f32 * 24e3 / steady.len() as f32;
            assert!((hertz - 220.0).abs() < 11.0, "{hertz} Hz at {speed}");
        }
    }
}
