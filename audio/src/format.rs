//! How audio is stored.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use m3_message::{Field, message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::opus;

/// What a song may be normalised to, in dBFS.
pub const PEAK_LEVELS: RangeInclusive<f32> = -60.0..=0.0;
/// In LUFS.
pub const LOUDNESS_LEVELS: RangeInclusive<f32> = -60.0..=-5.0;
/// On the true peak, in dBTP.
pub const CEILINGS: RangeInclusive<f32> = -9.0..=0.0;
/// What audio may be resampled to, in Hz.
pub const RATES: [u32; 13] =
    [8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 88_200, 96_000, 176_400, 192_000, 352_800, 384_000];

/// The samples that a model gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// Of each channel.
    pub sample_rate: u32,
    /// 1 or 2. Their samples come in turn.
    pub channels: u16,
}

/// A kind of audio file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Container {
    #[default]
    Wav,
    Flac,
    /// At a constant 128 kbit/s a channel.
    Mp3,
    /// Bare little-endian samples.
    Pcm,
    /// In Ogg, at 64 kbit/s a channel.
    Opus,
    /// AAC-LC in ADTS, at up to 128 kbit/s a channel.
    Aac,
    /// The same in MP4, which has the exact start and length, and the tags that Apple's players read.
    M4a,
}

impl Container {
    /// Those that players know by their extension.
    pub const FILES: &[Self] = &[Self::Wav, Self::Flac, Self::Mp3, Self::Opus, Self::Aac, Self::M4a];

    /// By a file's extension.
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default();
        match Self::FILES.iter().find(|container| extension.eq_ignore_ascii_case(container.extension())) {
            Some(container) => Ok(*container),
            None => {
                let kinds = ".wav, .flac or .mp3, or in .opus, .aac or .m4a";
                bail!(message!(Output, Field::Out, format!(": {} must end in {kinds}", path.display())))
            }
        }
    }

    /// Without the dot.
    pub fn extension(self) -> &'static str {
        self.into()
    }

    /// Whether its start can be sent before its end is known.
    pub fn can_stream(self) -> bool {
        matches!(self, Self::Wav | Self::Pcm)
    }

    /// Whether it can be asked for these samples.
    pub(crate) fn holds(self, samples: SampleFormat) -> bool {
        self.can_stream() || (self == Self::Flac && samples != SampleFormat::F32)
    }
}

/// How one sample is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SampleFormat {
    #[default]
    S16,
    S24,
    F32,
}

impl SampleFormat {
    /// As options and recipes spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Of one sample.
    pub fn bits(self) -> u16 {
        match self {
            Self::S16 => 16,
            Self::S24 => 24,
            Self::F32 => 32,
        }
    }

    /// The nearest integer sample.
    pub(super) fn round(self, sample: f32) -> i32 {
        let full_scale = (1u32 << (self.bits() - 1)) as f32;
        (sample * full_scale).round().clamp(-full_scale, full_scale - 1.0) as i32
    }
}

/// How to store audio. Start from the default, a 16-bit WAV at the model's own rate, and set what you need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Format {
    #[serde(skip)]
    pub container: Container,
    /// With none, 16 bits. MP3, Opus, AAC and M4A take none.
    #[serde(rename = "sample_format")]
    pub samples: Option<SampleFormat>,
    /// With none, the signal's, or 48,000 if this kind of file cannot hold that.
    pub sample_rate: Option<u32>,
    /// The level to scale the highest sample to, in dBFS, from -60 to 0.
    pub normalize: Option<f32>,
    /// In place of that, the integrated loudness to bring the audio to, in LUFS, from -60 to -5.
    pub loudness: Option<f32>,
    /// With `loudness`, the ceiling that a limiter keeps the true peak under, in dBTP, from -9 to 0. With none, -1.
    pub true_peak: Option<f32>,
}

impl Format {
    /// Whether it needs all the audio before it can write any.
    pub fn sets_level(&self) -> bool {
        self.normalize.is_some() || self.loudness.is_some()
    }

    /// This, with the samples, the rate and the level of `earlier` where it gives none and its kind of file can have them.
    pub fn or(self, earlier: Self) -> Self {
        let can_have_rate = |&rate: &u32| Self { sample_rate: Some(rate), ..self }.validate_rate().is_ok();
        let Self { normalize, loudness, .. } = if self.sets_level() { self } else { earlier };
        Self {
            container: self.container,
            samples: self.samples.or(earlier.samples.filter(|&samples| self.container.holds(samples))),
            sample_rate: self.sample_rate.or(earlier.sample_rate.filter(can_have_rate)),
            normalize,
            loudness,
            true_peak: self.true_peak.or(loudness.and(earlier.true_peak)),
        }
    }

    /// The sample rate that a signal is stored at.
    pub fn rate_for(&self, signal: Signal) -> u32 {
        const MPEG_RATES: [u32; 9] = [8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000];
        let fits = match self.container {
            Container::Opus => opus::RATES.contains(&signal.sample_rate),
            Container::Mp3 | Container::Aac | Container::M4a => MPEG_RATES.contains(&signal.sample_rate),
            _ => true,
        };
        self.sample_rate.unwrap_or(if fits { signal.sample_rate } else { 48_000 })
    }

    /// Checks that its parts go together.
    pub fn validate(&self) -> Result<()> {
        if let Some(samples) = self.samples.filter(|&samples| !self.container.holds(samples)) {
            bail!(message!(
                Invalid,
                "this kind of file cannot hold ",
                (Field::SampleFormat, samples.name()),
                "; use WAV"
            ));
        }
        let level = message!(Invalid, Field::Normalize, " must be a level from -60 to 0");
        ensure!(self.normalize.is_none_or(|db| PEAK_LEVELS.contains(&db)), level);
        self.loudness.map_or(Ok(()), |lufs| Field::Loudness.check(lufs, LOUDNESS_LEVELS))?;
        self.true_peak.map_or(Ok(()), |db| Field::TruePeak.check(db, CEILINGS))?;
        let both = message!(Invalid, "give ", Field::Loudness, " or ", Field::Normalize, ", not both");
        ensure!(self.normalize.is_none() || self.loudness.is_none(), both);
        let alone = message!(Invalid, Field::TruePeak, " is the ceiling for ", Field::Loudness, "; give that too");
        ensure!(self.true_peak.is_none() || self.loudness.is_some(), alone);
        self.validate_rate()
    }

    fn validate_rate(&self) -> Result<()> {
        let rates: &[u32] = match self.container {
            Container::Mp3 => &[24_000, 32_000, 44_100, 48_000],
            Container::Opus => opus::RATES,
            Container::Aac | Container::M4a => &RATES[..RATES.partition_point(|&rate| rate <= 96_000)],
            _ => &RATES,
        };
        let rate = message!(Invalid, Field::SampleRate, format!(" must be one of {rates:?} for this kind of file"));
        ensure!(self.sample_rate.is_none_or(|rate| rates.contains(&rate)), rate);
        Ok(())
    }
}
