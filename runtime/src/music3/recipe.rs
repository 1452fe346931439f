//! Recipes: all that it takes to make a song again, as JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3_kernels::Precision;
use m3_message::{Field, message};
use m3_model::files::{decode_text, read_up_to};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::request::{Request, Settings};
use super::windows::MAX_FRAMES;
use crate::arithmetic::{DitArithmetic, KvType};
use crate::audio::{Format, PEAK_LEVELS, SampleFormat};

pub(crate) const FORMAT: u32 = 2;

/// A recipe of 9,000 frames is under 1 MB.
const MAX_BYTES: u64 = 16 << 20;

/// Why a song ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StopReason {
    /// The model drew its stop code.
    End,
    /// The song reached the longest duration allowed, and fades out.
    Duration,
}

/// One take's text, settings, seeds and codes, and what it was made with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// The version of this format.
    pub m3_recipe: u32,
    /// The version of m3 that wrote it.
    pub made_by: String,
    pub caption: String,
    pub lyrics: String,
    pub settings: Settings,
    pub seed: u64,
    pub noise_seed: u64,
    pub variant: String,
    /// The SHA-256 of each of the variant's files, where the package lists it.
    pub files: BTreeMap<String, Option<String>>,
    pub backend: String,
    pub precision: String,
    /// The one that was used, and so never `Auto`. A recipe of format 1 has none, and was made with `Stored`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dit_arithmetic: Option<DitArithmetic>,
    /// A recipe of format 1 has none, and was made with `F16`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_type: Option<KvType>,
    /// None while the song is still being composed.
    pub stop_reason: Option<StopReason>,
    /// The sample format of the audio file, the peak it was normalised to in dBFS, and its SHA-256. The program that
    /// writes the file fills them in.
    pub sample_format: Option<String>,
    pub normalize_db: Option<f32>,
    pub audio_sha256: Option<String>,
    /// The codes of each step. Step 0 is never heard, so there is one more than there are frames.
    pub codes: Vec<Vec<u32>>,
}

impl Recipe {
    /// Reads a recipe of this or any earlier release.
    pub fn from_json(json: &str) -> Result<Self> {
        let json = json.trim_start_matches('\u{feff}');
        let value: Value = serde_json::from_str(json).context("it is not valid JSON")?;
        match value["m3_recipe"].as_u64() {
            None => bail!("it is not a recipe; give the .json file that m3-run wrote beside a song"),
            Some(1 | 2) => {}
            Some(format) => bail!("it has recipe format {format}, and this release reads up to {FORMAT}; update m3"),
        }
        // From the text again, so that an error gives its line.
        let recipe: Self = serde_json::from_str(json)?;
        ensure!(recipe.frames() <= MAX_FRAMES, "it has {} frames, and the limit is {MAX_FRAMES}", recipe.frames());
        ensure!(recipe.stop_reason.is_none() || recipe.frames() > 0, "it has an ending, but no frames");
        ensure!(
            recipe.normalize_db.is_none_or(|db| PEAK_LEVELS.contains(&db)),
            "its normalize_db is not from -60 to 0"
        );
        // As text, since the fault is in the file and not in any option.
        recipe.replay().validate().map_err(|error| anyhow!("its settings are out of range: {error}"))?;
        Ok(recipe)
    }

    /// Indented JSON, with each step's codes on one line.
    pub fn to_json(&self) -> String {
        let head = serde_json::to_string_pretty(&Self { codes: Vec::new(), ..self.clone() }).expect("plain data");
        let steps: Vec<String> = self.codes.iter().map(|codes| format!("\n    {codes:?}")).collect();
        format!("{}{}\n  ]\n}}\n", head.strip_suffix("]\n}").expect("the codes come last"), steps.join(","))
    }

    /// Reads a recipe's file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let read = || Self::from_json(&decode_text(&read_up_to(File::open(&path)?, MAX_BYTES)?)?);
        read().with_context(|| format!("cannot read the recipe {}", path.as_ref().display()))
    }

    /// The arithmetic that made it, which a replay needs in order to give the same samples.
    pub fn arithmetic(&self) -> Precision {
        if self.precision == "exact" { Precision::Exact } else { Precision::Fast }
    }

    /// `format`, with this recipe's samples and level where it gives none, so that a replay is the same file.
    pub fn complete(&self, format: Format) -> Format {
        let is_own = |samples: &SampleFormat| self.sample_format.as_deref() == Some(samples.name());
        let samples = SampleFormat::ALL.iter().copied().find(is_own).filter(|&samples| format.container.holds(samples));
        Format { samples: format.samples.or(samples), normalize: format.normalize.or(self.normalize_db), ..format }
    }

    pub fn frames(&self) -> usize {
        self.codes.len().saturating_sub(1)
    }

    /// A request for this song again. Its codes are not drawn anew, so it is the same song with any variant or
    /// rendering settings. If it was unfinished, or is given a longer duration, it goes on as it would have.
    pub fn replay(&self) -> Request {
        Request {
            settings: self.settings.clone(),
            seed: self.seed,
            noise_seed: Some(self.noise_seed),
            dit_arithmetic: self.dit_arithmetic.or(Some(DitArithmetic::Stored)),
            kv_type: self.kv_type.or(Some(KvType::F16)),
            known: self.codes.clone(),
            known_to_end: self.stop_reason == Some(StopReason::End),
            ..Request::new(&self.caption, &self.lyrics)
        }
    }

    /// A request that keeps this song's first `frames` and goes on with another seed, to the stop code.
    /// It keeps the noise seed, so that the kept part sounds the same up to its last windows.
    pub fn continue_from(&self, frames: usize, seed: u64) -> Result<Request> {
        let too_many = || format!(" is {frames}, but the recipe has only {}", self.frames());
        ensure!(frames <= self.frames(), message!(Invalid, Field::PrefixFrames, too_many()));
        let mut request = Request { seed, known_to_end: false, ..self.replay() };
        request.known.truncate(frames + 1);
        request.settings.duration = None;
        Ok(request)
    }
}
