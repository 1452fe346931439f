//! A voice to speak in.

use std::fs::File;
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use m3_audio::read::{Clip, read_clip};
use m3_files::read_up_to;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::delay::Codes;

/// As the model's own server has it.
pub const MAX_CLIP_SECONDS: usize = 100;
/// A pipe cannot be read twice, so it is held in memory. 100 s of 32-bit stereo at 192 kHz are less.
const MAX_PIPED_BYTES: u64 = 160 << 20;
/// -60 dB.
const SILENT: f32 = 1e-3;

/// A recording of the voice to speak in. Cloning a voice needs its owner's consent. Clones share the samples.
#[derive(Clone)]
pub struct Voice {
    pub(super) source: Source,
    /// In its folder.
    pub(super) name: Option<String>,
    /// What the recording says. It may be empty.
    pub transcript: String,
}

#[derive(Clone)]
pub enum Source {
    Clip(Arc<Clip>),
    Codes(Arc<[Codes]>),
    /// The model makes its own recording, with a seed that comes from this name.
    Stock(&'static str),
}

/// A voice as the model hears it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reference {
    pub transcript: String,
    pub codes: Vec<Codes>,
}

impl Voice {
    /// From up to 100 s of mono samples.
    pub fn new(samples: Vec<f32>, sample_rate: u32) -> Result<Self> {
        Clip::check_rate(sample_rate)?;
        Clip::check_length(samples.len() as f64 / f64::from(sample_rate), MAX_CLIP_SECONDS)?;
        ensure!(samples.iter().all(|sample| sample.abs() <= 100.0), "its samples are not numbers from -1 to 1");
        ensure!(!is_silent(&samples), "it is silent; give a recording of speech");
        Ok(Self::of(Source::Clip(Arc::new(Clip { samples, sample_rate }))))
    }

    /// From the bytes of a WAV, FLAC, MP3, M4A, Ogg, Opus or WebM file, at any rate. Its channels are averaged.
    pub fn decode(bytes: Vec<u8>) -> Result<Self> {
        read_clip(Cursor::new(bytes), MAX_CLIP_SECONDS).and_then(|clip| Self::new(clip.samples, clip.sample_rate))
    }

    /// From such a file. One that is too long is refused without being read.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return Self::decode(read_up_to(file, MAX_PIPED_BYTES)?);
        }
        read_clip(file, MAX_CLIP_SECONDS).and_then(|clip| Self::new(clip.samples, clip.sample_rate))
    }

    /// From a recording that the codec has encoded already: for each frame, 25 a second, a code for each codebook.
    pub fn from_codes(frames: Vec<Vec<u32>>) -> Self {
        Self::of(Source::Codes(frames.into()))
    }

    /// Whether it is of a recording, and not one of the model's own making.
    pub fn is_cloned(&self) -> bool {
        !matches!(self.source, Source::Stock(_))
    }

    pub(super) fn of(source: Source) -> Self {
        Self { source, name: None, transcript: String::new() }
    }
}

impl Source {
    pub fn hash(&self) -> [u8; 32] {
        let hasher = match self {
            Self::Clip(clip) => Sha256::new_with_prefix(clip.sample_rate.to_le_bytes())
                .chain_update(bytemuck::cast_slice::<f32, u8>(&clip.samples)),
            Self::Codes(frames) => Sha256::new_with_prefix(bytemuck::cast_slice::<u32, u8>(&frames.concat())),
            Self::Stock(name) => Sha256::new_with_prefix(name),
        };
        hasher.finalize().into()
    }
}

/// A constant wave counts too.
pub fn is_silent(samples: &[f32]) -> bool {
    samples.iter().all(|sample| (sample - samples[0]).abs() < SILENT)
}
