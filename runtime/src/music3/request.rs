//! What to make.

use std::ops::Range;

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::adapters::{Adapter, MAX_ADAPTERS};
use super::options::{MAX_TAKES, Settings};
use super::text;
use super::windows::MAX_FRAMES;
use crate::arithmetic::{DitArithmetic, KvType};

pub const MAX_SECONDS: f64 = 360.0;

/// The text that a song's opening was made with, before an edit changed it. Rendering that part with it keeps its sound.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EarlierText {
    /// It holds up to this frame.
    pub frames: usize,
    pub caption: String,
    pub lyrics: String,
    pub literal_lyrics: bool,
}

/// A span to draw again.
#[derive(Clone, Debug, PartialEq)]
pub struct Redraw {
    pub frames: Range<usize>,
    pub candidates: usize,
}

/// One song, or several takes of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// A description of the music.
    pub caption: String,
    /// The words, under section tags such as `[verse]`.
    pub lyrics: String,
    pub settings: Settings,
    /// Decides the codes. Take `k`, from 0, uses `seed + k`.
    pub seed: u64,
    /// Decides the noise that rendering starts from. With none, each take uses its own seed.
    pub noise_seed: Option<u64>,
    /// Songs to make in one pass over the weights, from 1 to 16. Each equals a request of its own with its seed.
    pub takes: usize,
    /// The opening frames that all takes share with the first.
    pub prefix_frames: usize,
    /// With none, the one that the model was loaded with. A recipe's request has the recipe's own.
    pub dit_arithmetic: Option<DitArithmetic>,
    /// Likewise.
    pub kv_type: Option<KvType>,
    /// Up to 8, which add up.
    pub adapters: Vec<Adapter>,
    /// Whether each [`Song`](super::Song) comes with synced lyrics. That changes no sample.
    pub lrc: bool,
    /// Whether time stamps, headings and the like stay in the lyrics, where the model sings them.
    pub literal_lyrics: bool,
    /// In the song's order.
    pub(crate) earlier_text: Vec<EarlierText>,
    /// The span of the known codes that is drawn again.
    pub(crate) redraw: Option<Redraw>,
    /// Codes from a recipe, for each step that is already decided.
    pub(crate) known: Vec<Vec<u32>>,
    /// Whether the stop code followed them.
    pub(crate) known_to_end: bool,
}

impl Request {
    /// One take, with seed 0 and the default settings.
    pub fn new(caption: impl Into<String>, lyrics: impl Into<String>) -> Self {
        Self {
            caption: caption.into(),
            lyrics: lyrics.into(),
            settings: Settings::default(),
            seed: 0,
            noise_seed: None,
            takes: 1,
            prefix_frames: 0,
            dit_arithmetic: None,
            kv_type: None,
            adapters: Vec::new(),
            lrc: false,
            literal_lyrics: false,
            earlier_text: Vec::new(),
            redraw: None,
            known: Vec::new(),
            known_to_end: false,
        }
    }

    /// Checks every number against its limits. An error is a [`Message`](m3_message::Message) with the field.
    pub fn validate(&self) -> Result<()> {
        let settings = &self.settings;
        Field::Duration.check(settings.duration.unwrap_or(MAX_SECONDS), 0.04..=MAX_SECONDS)?;
        Field::MinDuration.check(settings.min_duration.unwrap_or(0.0), 0.0..=MAX_SECONDS)?;
        Field::named("step_tolerance").check(settings.step_tolerance.unwrap_or(0.0), 0.0..=1.0)?;
        settings.check_numbers()?;
        Field::Takes.check(self.takes, 1..=MAX_TAKES)?;
        if let Some(redraw) = &self.redraw {
            Field::Candidates.check(redraw.candidates, 1..=MAX_TAKES)?;
        }
        let too_many = message!(Invalid, Field::Lora, format!(" takes up to {MAX_ADAPTERS} adapters"));
        ensure!(self.adapters.len() <= MAX_ADAPTERS, too_many);
        self.adapters.iter().try_for_each(Adapter::validate)?;
        Field::PrefixFrames.check(self.prefix_frames, 0..=MAX_FRAMES)
    }

    /// The lyrics as the model sees them, if any line is sung.
    pub fn sung_lyrics(&self) -> Option<String> {
        let (lyrics, _) = text::lyrics(&self.lyrics, self.literal_lyrics).ok()?;
        text::sung_lines(&lyrics).next()?;
        Some(lyrics.trim_start_matches(text::START).trim().to_owned())
    }

    pub(crate) fn seed_of(&self, take: usize) -> u64 {
        self.seed.wrapping_add(take as u64)
    }

    pub(crate) fn noise_seed_of(&self, take: usize) -> u64 {
        self.noise_seed.unwrap_or(self.seed_of(take))
    }
}
