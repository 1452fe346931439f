//! Recipes: all that it takes to make a song again, as JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3_audio::{Cover, Format, PEAK_LEVELS, SampleFormat, Tags};
use m3_files::{decode_text, read_up_to};
use m3_kernels::Precision;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::adapters::Adapter;
use super::options::Settings;
use super::request::{EarlierText, Request};
use super::text;
use super::windows::MAX_FRAMES;
use crate::arithmetic::{Backend, DitArithmetic, KvType};

pub(crate) const FORMAT: u32 = 4;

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

impl StopReason {
    /// As JSON spells it.
    pub fn name(self) -> &'static str {
        if self == Self::End { "end" } else { "duration" }
    }
}

/// What a recipe keeps of its file's tags. The cover itself is in that file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RecipeTags {
    pub title: Option<String>,
    pub artist: Option<String>,
    pub album: Option<String>,
    pub cover_sha256: Option<String>,
    /// See [`Tags::more`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more: Vec<(String, String)>,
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
    /// See [`Request::literal_lyrics`]. A recipe of format 1 or 2 lacks it, and its lyrics are literal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub literal_lyrics: bool,
    /// What an edit with new text has left of the old, in the song's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_text: Vec<EarlierText>,
    pub settings: Settings,
    pub seed: u64,
    pub noise_seed: u64,
    pub variant: String,
    /// The SHA-256 of each of the variant's files, where the package lists it.
    pub files: BTreeMap<String, Option<String>>,
    /// `OWNER/NAME@COMMIT`, if they came from the hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hub: Option<String>,
    /// Those that were used at run time, each with its hash. A path that could tell of its user is cut to its name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<Adapter>,
    pub backend: Backend,
    pub precision: Precision,
    /// The one that was used, and so never `Auto`. A recipe of format 1 has none, and was made with `Stored`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dit_arithmetic: Option<DitArithmetic>,
    /// A recipe of format 1 has none, and was made with `F16`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_type: Option<KvType>,
    /// None while the song is still being composed.
    pub stop_reason: Option<StopReason>,
    /// The sample format of the audio file, the peak it was normalised to in dBFS, and its SHA-256. The program that
    /// writes the file fills them in.
    pub sample_format: Option<SampleFormat>,
    pub normalize_db: Option<f32>,
    pub audio_sha256: Option<String>,
    /// The file's, if it is not the model's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_rate: Option<u32>,
    /// The loudness that the file was brought to, and any ceiling that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loudness_lufs: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub true_peak_db: Option<f32>,
    /// None if the file has no tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<RecipeTags>,
    /// Of the line that `m3-run batch` made it for, by which a later run knows that the line is done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_sha256: Option<String>,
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
            Some(1..=4) => {}
            Some(format) => bail!("it has recipe format {format}, and this release reads up to {FORMAT}; update m3"),
        }
        // From the text again, so that an error gives its line.
        let mut recipe: Self = serde_json::from_str(json)?;
        let cleaned = |literal| text::lyrics(&recipe.lyrics, literal).ok().map(|(lyrics, _)| lyrics);
        recipe.literal_lyrics |= recipe.m3_recipe < 3 && cleaned(true) != cleaned(false);
        ensure!(recipe.frames() <= MAX_FRAMES, "it has {} frames, and the limit is {MAX_FRAMES}", recipe.frames());
        ensure!(recipe.stop_reason.is_none() || recipe.frames() > 0, "it has an ending, but no frames");
        ensure!(
            recipe.normalize_db.is_none_or(|db| PEAK_LEVELS.contains(&db)),
            "its normalize_db is not from -60 to 0"
        );
        // As text, since the fault is in the file and not in any option.
        let checked = recipe.replay().validate().and(recipe.format().validate());
        checked.map_err(|error| anyhow!("its settings are out of range: {error}"))?;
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

    /// The samples, the rate and the level of its audio. A recipe does not say what kind of file that is.
    pub fn format(&self) -> Format {
        let mut format = Format::default();
        format.samples = self.sample_format;
        format.sample_rate = self.sample_rate;
        format.normalize = self.normalize_db;
        format.loudness = self.loudness_lufs;
        format.true_peak = self.true_peak_db;
        format
    }

    /// The same song, as a file of this format and with these tags.
    pub fn stored_as(self, format: Format, tags: Option<&Tags>) -> Self {
        let record = |Tags { title, artist, album, cover, more, .. }| RecipeTags {
            more,
            title,
            artist,
            album,
            cover_sha256: cover.as_ref().map(Cover::sha256),
        };
        Self {
            sample_format: Some(format.samples.unwrap_or_default()),
            sample_rate: format.sample_rate,
            normalize_db: format.normalize,
            loudness_lufs: format.loudness,
            true_peak_db: format.true_peak,
            tags: tags.cloned().map(record),
            ..self
        }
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
            adapters: self.adapters.clone(),
            literal_lyrics: self.literal_lyrics,
            earlier_text: self.earlier_text.clone(),
            known: self.codes.clone(),
            known_to_end: self.stop_reason == Some(StopReason::End),
            ..Request::new(&self.caption, &self.lyrics)
        }
    }
}
