//! The last touches to a stream of stereo samples: a fade where a cap cut the song, and a watch on its level.

use m3_message::{Field, Message, message};

const FADE_SECONDS: usize = 1;
/// -60 dB. Measured about the mean, so that a constant wave counts as silence too.
const SILENT: f64 = 1e-3;
const FULL_SCALE: f32 = 0.999;
const CLIPPED_SHARE: f64 = 0.01;

pub struct Master {
    /// The values of a fade.
    fade: usize,
    /// The latest values, held back in case they are the last.
    held: Vec<f32>,
    values: usize,
    clipped: usize,
    /// For each side, the sum of its samples and of their squares.
    sums: [[f64; 2]; 2],
}

impl Master {
    pub fn new(sample_rate: usize) -> Self {
        Self { fade: 2 * FADE_SECONDS * sample_rate, held: Vec::new(), values: 0, clipped: 0, sums: [[0.0; 2]; 2] }
    }

    /// Takes more audio, and returns what is safe to play.
    pub fn push(&mut self, audio: Vec<f32>) -> Vec<f32> {
        for pair in audio.chunks_exact(2) {
            for (&sample, [sum, squares]) in pair.iter().zip(&mut self.sums) {
                self.clipped += usize::from(sample.abs() >= FULL_SCALE);
                *sum += f64::from(sample);
                *squares += f64::from(sample).powi(2);
            }
        }
        self.values += audio.len();
        let mut ready = [std::mem::take(&mut self.held), audio].concat();
        self.held = ready.split_off(ready.len().saturating_sub(self.fade));
        ready
    }

    /// The rest. A fade takes a second, or a quarter of a shorter song.
    pub fn finish(&mut self, fade_out: bool) -> Vec<f32> {
        let mut rest = std::mem::take(&mut self.held);
        let samples = if fade_out { rest.len().min(self.values / 4) / 2 } else { 0 };
        for (left, pair) in rest.rchunks_exact_mut(2).take(samples).enumerate() {
            let gain = (std::f32::consts::FRAC_PI_2 * left as f32 / samples as f32).sin().powi(2);
            pair.iter_mut().for_each(|sample| *sample *= gain);
        }
        rest
    }

    /// The samples of each side so far.
    pub fn samples(&self) -> usize {
        self.values / 2
    }

    pub fn warnings(&self) -> Vec<Message> {
        let count = self.samples() as f64;
        let silent = self.sums.iter().all(|[sum, squares]| squares / count - (sum / count).powi(2) < SILENT * SILENT);
        let share = self.clipped as f64 / self.values as f64;
        let how_much = format!("{:.0}% of the samples are clipped; try a lower ", 100.0 * share);
        let clipped = message!(Quality, how_much, Field::Guidance, ", or another ", Field::Seed);
        let cure = ", or check the package with `m3-convert verify`";
        let silence = message!(Quality, "the song is silent; try another ", Field::Seed, cure);
        [silent.then_some(silence), (share > CLIPPED_SHARE).then_some(clipped)].into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn master(audio: &[f32], piece: usize, fade_out: bool) -> (Vec<f32>, Vec<String>) {
        let mut master = Master::new(100);
        let mut output: Vec<f32> = audio.chunks(piece).flat_map(|piece| master.push(piece.to_vec())).collect();
        output.extend(master.finish(fade_out));
        (output, Vec::from_iter(master.warnings().iter().map(|warning| warning.worded(Field::as_flag))))
    }

    #[test]
    fn a_fade_covers_the_last_second_however_the_audio_arrives() {
        let audio = vec![0.5; 2000];
        assert_eq!(master(&audio, 30, false).0, audio);
        let faded = master(&audio, 2000, true).0;
        assert_eq!(faded, master(&audio, 30, true).0);
        assert_eq!((&faded[..1800], &faded[1998..]), (&audio[..1800], &[0.0; 2][..]));
        assert!(faded[1798..].is_sorted_by(|a, b| a >= b) && faded[1800] < 0.5);
    }

    #[test]
    fn silence_a_constant_wave_and_clipping_are_noticed() {
        let tone = |gain: f32| Vec::from_iter((0..2000).map(|at| (gain * (at as f32 / 9.0).sin()).clamp(-1.0, 1.0)));
        assert_eq!(master(&tone(0.5), 500, true).1, [""; 0]);
        assert!(master(&tone(1e-4), 500, true).1[0].contains("silent"));
        assert!(master(&[0.4; 2000], 500, true).1[0].contains("silent"));
        assert!(master(&tone(2.0), 500, true).1[0].contains("clipped"));
    }
}
