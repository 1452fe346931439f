//! What to say, and how.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::audio::read::{Clip, read_mono};

/// About four hours of speech.
const MAX_TEXT_BYTES: usize = 200_000;
const MAX_TRANSCRIPT_BYTES: usize = 10_000;
/// As the model's own server has it.
const MAX_CLIP_SECONDS: usize = 100;
/// -60 dB.
const SILENT: f32 = 1e-3;

/// A recording of the voice to speak in. Cloning a voice needs its owner's consent. Clones share the samples.
#[derive(Clone)]
pub struct Voice {
    pub(super) clip: Arc<Clip>,
    /// What the recording says. It may be empty.
    pub transcript: String,
}

impl Voice {
    /// From up to 100 s of mono samples.
    pub fn new(samples: Vec<f32>, sample_rate: u32) -> Result<Self> {
        Clip::check_rate(sample_rate)?;
        let is_short = samples.len() <= MAX_CLIP_SECONDS * sample_rate as usize;
        ensure!(is_short, "it is over {MAX_CLIP_SECONDS} s long; cut a few sentences out of it");
        ensure!(samples.iter().all(|sample| sample.abs() <= 100.0), "its samples are not numbers from -1 to 1");
        ensure!(!is_silent(&samples), "it is silent; give a recording of speech");
        Ok(Self { clip: Arc::new(Clip { samples, sample_rate }), transcript: String::new() })
    }

    /// From the bytes of a WAV, FLAC or MP3 file, at any rate. Its channels are averaged.
    pub fn decode(bytes: Vec<u8>) -> Result<Self> {
        let Clip { samples, sample_rate } = read_mono(bytes, MAX_CLIP_SECONDS)?;
        Self::new(samples, sample_rate)
    }
}

/// A constant wave counts too.
pub fn is_silent(samples: &[f32]) -> bool {
    samples.iter().all(|sample| (sample - samples[0]).abs() < SILENT)
}

/// Start from [`Request::new`], and set what you need.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// It may hold control tags, such as `<|emotion:elation|>`.
    pub text: String,
    /// With none, the seed decides the voice.
    pub voice: Option<Voice>,
    pub seed: u64,
    /// 0 takes the likeliest code.
    pub temperature: f32,
    /// The candidates for each code. 0 for all.
    pub top_k: u32,
    /// The share of their probability that stays.
    pub top_p: f32,
    /// The most rows of codes, 25 a second, for each piece of the text.
    pub max_rows: usize,
    /// The most characters in a piece. A Chinese, Japanese or Korean one counts as three.
    pub piece_size: usize,
}

impl Request {
    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { text, voice: None, seed: 0, temperature: 0.8, top_k: 50, top_p: 1.0, max_rows: 2048, piece_size: 600 }
    }

    /// Checks what needs no model.
    pub fn validate(&self) -> Result<()> {
        ensure!((0.0..=10.0).contains(&self.temperature), "the temperature must be from 0 to 10");
        ensure!(self.top_p > 0.0 && self.top_p <= 1.0, "top-p must be above 0, and at most 1");
        ensure!(
            (16..=8192).contains(&self.max_rows),
            "the row limit must be from 16 to 8192; change --max-rows or max_new_tokens"
        );
        ensure!((10..=4096).contains(&self.piece_size), "the piece size must be from 10 to 4096; change --piece-size");
        let transcript = self.voice.as_ref().map_or("", |voice| &voice.transcript);
        for (what, text, limit) in
            [("text", &*self.text, MAX_TEXT_BYTES), ("transcript", transcript, MAX_TRANSCRIPT_BYTES)]
        {
            ensure!(text.len() <= limit, "the {what} has {} bytes, and the limit is {limit}; shorten it", text.len());
        }
        let is_blank = super::pieces::split(&self.text, self.piece_size).is_empty();
        ensure!(!is_blank, "the text is empty, or only sets a delivery; give something to say");
        Ok(())
    }
}
