//! From the frames of one piece after another to the request's audio.

use anyhow::Result;
use m3_audio::stretch::Stretcher;

use super::codec::Decoder;
use super::delay::Codes;
use super::voice::is_silent;

/// The frames of the first and of the largest stretch of audio. While a piece is drawn, each is as long as all before
/// it, so playback can keep up once drawing is twice as fast as speech.
pub const STREAMED: [usize; 2] = [8, 64];

/// Each piece is stretched by itself, so that no other piece has a part in its samples.
pub struct Playback {
    sample_rate: u32,
    speed: f32,
    stretcher: Stretcher,
    /// The frames of the current piece that have been played.
    played: usize,
    /// Whether any of the audio was not silent.
    pub heard: bool,
}

impl Playback {
    pub fn new(sample_rate: u32, speed: f32) -> Result<Self> {
        Ok(Self { sample_rate, speed, stretcher: Stretcher::new(sample_rate, speed)?, played: 0, heard: false })
    }

    pub fn seconds(&self, samples: usize) -> f64 {
        samples as f64 / f64::from(self.sample_rate)
    }

    pub fn pause(&self, seconds: f32) -> Vec<f32> {
        vec![0.0; (seconds / self.speed * self.sample_rate as f32).round() as usize]
    }

    /// The frames that a piece has before any of it is played while it is drawn.
    pub fn head_start(decoder: &Decoder) -> usize {
        STREAMED[0] + decoder.context()
    }

    /// More of a piece that is still being drawn, if enough has been.
    pub fn live(&mut self, decoder: &Decoder, frames: &[Codes]) -> Result<Option<Vec<f32>>> {
        let end = self.played + self.played.clamp(STREAMED[0], STREAMED[1]);
        (frames.len() >= end + decoder.context()).then(|| self.play(decoder, frames, end, false)).transpose()
    }

    /// Up to `most` more frames of a whole piece. None when it is over, and the next may begin.
    pub fn rest(&mut self, decoder: &Decoder, frames: &[Codes], is_cut: bool, most: usize) -> Result<Option<Vec<f32>>> {
        if self.played == frames.len() {
            self.played = 0;
            return Ok(None);
        }
        let end = frames.len().min(self.played.saturating_add(most));
        let mut audio = self.play(decoder, frames, end, is_cut && end == frames.len())?;
        if end == frames.len() {
            audio.extend(self.stretcher.finish());
        }
        Ok(Some(audio))
    }

    fn play(&mut self, decoder: &Decoder, frames: &[Codes], end: usize, fades: bool) -> Result<Vec<f32>> {
        let mut audio = decoder.decode(frames, self.played..end)?;
        if fades {
            // Over the last frame, so that the cut makes no click.
            let hop = audio.len() / (end - self.played);
            audio.iter_mut().rev().take(hop).enumerate().for_each(|(left, sample)| *sample *= left as f32 / hop as f32);
        }
        self.played = end;
        self.heard |= !is_silent(&audio);
        Ok(self.stretcher.push(&audio))
    }
}
