//! What to make.

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::adapters::{Adapter, MAX_ADAPTERS};
use super::edit::{EarlierText, Redraw};
use super::windows::{HOP_FRAMES, WINDOW_FRAMES};
use crate::arithmetic::{DitArithmetic, KvType};
use crate::request::within;

/// The most takes of one request.
pub const MAX_TAKES: usize = 16;
pub const MAX_SECONDS: f64 = 360.0;

/// How a song is sampled and rendered. The defaults are the reference pipeline's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Cuts the song after this many seconds. With none, it runs to its stop code, for at most 360.
    pub duration: Option<f64>,
    /// Holds the stop code back until the audio lasts this many seconds. It wins over `duration`.
    pub min_duration: Option<f64>,
    /// Set by continuing, so that it adds something. Unlike `min_duration`, it gives way to `duration`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) continue_to_frame: Option<usize>,
    /// The strength of guidance on the codes.
    pub ar_guidance: f32,
    /// The candidates for each code.
    pub top_k: u32,
    /// The Euler steps of each window.
    pub steps: usize,
    /// The strength of guidance on the latents.
    pub guidance: f32,
    /// Above 1, moves steps towards the noisy end, which a short schedule needs.
    pub shift: f64,
    /// The frames from one window to the next. A longer hop means fewer windows, which overlap less.
    pub hop_frames: usize,
    /// Runs the DiT's unconditional row only every this many steps, and reuses the difference between.
    pub uncond_interval: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            duration: None,
            min_duration: None,
            continue_to_frame: None,
            ar_guidance: 1.5,
            top_k: 50,
            steps: 30,
            guidance: 1.7,
            shift: 1.0,
            hop_frames: HOP_FRAMES,
            uncond_interval: 1,
        }
    }
}

/// A trade of rendering time against faithfulness to the reference. None changes the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    Reference,
    Fast,
    Draft,
}

impl Settings {
    /// Sets `steps`, `shift`, `uncond_interval` and `hop_frames`.
    pub fn apply(&mut self, preset: Preset) {
        (self.steps, self.shift, self.uncond_interval, self.hop_frames) = match preset {
            Preset::Reference => (30, 1.0, 1, HOP_FRAMES),
            Preset::Fast => (16, 2.0, 2, HOP_FRAMES),
            Preset::Draft => (8, 3.0, 3, 150),
        };
    }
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
        within(Field::Duration, settings.duration.unwrap_or(MAX_SECONDS), 0.04..=MAX_SECONDS)?;
        within(Field::MinDuration, settings.min_duration.unwrap_or(0.0), 0.0..=MAX_SECONDS)?;
        within(Field::ArGuidance, settings.ar_guidance, 0.0..=100.0)?;
        within(Field::TopK, settings.top_k, 1..=1_000_000)?;
        within(Field::Steps, settings.steps, 1..=1000)?;
        within(Field::Guidance, settings.guidance, 0.0..=100.0)?;
        within(Field::Shift, settings.shift, 0.1..=100.0)?;
        within(Field::HopFrames, settings.hop_frames, 1..=WINDOW_FRAMES)?;
        within(Field::UncondInterval, settings.uncond_interval, 1..=1000)?;
        within(Field::Takes, self.takes, 1..=MAX_TAKES)?;
        self.redraw.iter().try_for_each(|redraw| within(Field::Candidates, redraw.candidates, 1..=MAX_TAKES))?;
        let too_many = message!(Invalid, Field::Lora, format!(" takes up to {MAX_ADAPTERS} adapters"));
        ensure!(self.adapters.len() <= MAX_ADAPTERS, too_many);
        self.adapters.iter().try_for_each(Adapter::validate)?;
        within(Field::PrefixFrames, self.prefix_frames, 0..=super::windows::MAX_FRAMES)
    }

    pub(crate) fn seed_of(&self, take: usize) -> u64 {
        self.seed.wrapping_add(take as u64)
    }

    pub(crate) fn noise_seed_of(&self, take: usize) -> u64 {
        self.noise_seed.unwrap_or(self.seed_of(take))
    }
}
