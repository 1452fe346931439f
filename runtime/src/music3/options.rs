//! A song's options. Their doc comments are also their help, in which a name in backticks becomes a flag.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::adapters::{self, Adapter, MAX_ADAPTERS};
use super::solver::{COARSE_TOLERANCE, TOLERANCE};
use super::windows::{HOP_FRAMES, MAX_FRAMES, WINDOW_FRAMES};
use crate::arithmetic::{DitArithmetic, KvType};
use crate::options::options;
use crate::time::Time;

/// The most takes of one request.
pub const MAX_TAKES: usize = 16;
/// For a replaced span, by default.
pub const CANDIDATES: usize = 8;

options! {
    /// What was asked of a song. What is left out comes from the recipe, or has its default.
    pub struct Overrides {
        /// The music: genre, mood, tempo, voice, instruments.
        pub caption: Option<String>,
        /// The words, under section tags such as [verse] and [chorus].
        pub lyrics: Option<String>,
        /// No words.
        pub instrumental: bool,
        /// Keep time stamps, headings and the like in the lyrics, where the model sings them.
        pub literal_lyrics: bool,
        /// Cut the song, with a fade, at this time. By default it runs to its end, for at most 6:00 or what memory holds.
        #[serde(with = "Time")]
        pub duration: Option<f64>,
        /// Do not let the song end before this time.
        #[serde(with = "Time")]
        pub min_duration: Option<f64>,
        /// Where the new part begins, such as 45 or 1:05.
        #[serde(with = "Time")]
        pub from: Option<f64>,
        /// Where the replaced span ends.
        #[serde(with = "Time")]
        pub to: Option<f64>,
        /// The place of new lyrics, such as chorus:2, or all. With synced lyrics beside the recipe, it gives `from` and `to`.
        #[schemars(extend("x-value" = "NAME[:N]"))]
        pub section: Option<String>,
        /// How much `continue` adds; with a longer `duration`, the least that it adds.
        #[serde(with = "Time")]
        pub extend: Option<f64>,
        /// The versions of the span that `replace` draws, and ranks by how well the song goes on after each.
        #[schemars(range(min = 1, max = MAX_TAKES), extend("default" = CANDIDATES))]
        pub candidates: Option<usize>,
        /// Decides the song. By default it is drawn.
        pub seed: Option<u64>,
        /// Songs to make at once; with `replace`, the best so many.
        #[schemars(range(min = 1, max = MAX_TAKES), extend("default" = 1))]
        pub takes: Option<usize>,
        /// The opening frames, 25 a second, that takes share or that `continue` keeps.
        #[schemars(range(max = MAX_FRAMES))]
        pub prefix_frames: Option<usize>,
        /// Sets `step_tolerance`, `steps`, `shift`, `uncond_interval` and `hop_frames` together.
        #[schemars(extend("default" = Preset::Standard))]
        pub preset: Option<Preset>,
        /// The error, as a share of the latents, up to which steps are filled in without the DiT. 0 runs every step. By
        /// default it is 0.01; 0.02 for a DiT of under 6 bits; and 0 in the exact precision.
        #[schemars(range(min = 0.0, max = 1.0))]
        pub step_tolerance: Option<f64>,
        /// Decides the rendering's noise. By default it is the take's seed.
        pub noise_seed: Option<u64>,
        /// How the DiT multiplies. By default as the recipe says, or as the model was loaded.
        pub dit_arithmetic: Option<DitArithmetic>,
        /// The language model's KV cache. By default as the recipe says, or as the model was loaded.
        pub kv_type: Option<KvType>,
        /// Adapters, in place of a recipe's. Each is FILE, FILE:STRENGTH, or FILE:LM:DIT for a strength in each network. A
        /// trainer's folder or a hub id may stand for the file.
        #[serde(with = "adapters::typed")]
        #[schemars(with = "Option<Vec<String>>", length(max = MAX_ADAPTERS), extend("x-value" = "FILE[:STRENGTH]"))]
        pub lora: Option<Vec<Adapter>>,
        /// Also make synced lyrics. Their timing is unverified.
        pub lrc: bool,
    }

    /// How a song is sampled and rendered. The defaults are the reference pipeline's, but for `step_tolerance`.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    // A recipe from before a number was declared has its default, which must therefore change nothing.
    #[serde(default, deny_unknown_fields)]
    pub struct Settings {
        /// Cuts the song after this many seconds. With none, it runs to its stop code, for at most 360.
        pub duration: Option<f64> = None,
        /// Holds the stop code back until the audio lasts this many seconds. It wins over `duration`.
        pub min_duration: Option<f64> = None,
        /// See [`Overrides::step_tolerance`]. A recipe has the one that was used, or else ran every step.
        #[serde(default = "every_step")]
        pub step_tolerance: Option<f64> = None,
        /// Set by continuing, so that it adds something. Unlike `min_duration`, it gives way to `duration`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(crate) continue_to_frame: Option<usize> = None,
    }

    in both {
        /// How closely the codes follow the text.
        ar_guidance: f32 = 1.5, 0.0..=100.0;
        /// The candidates for each code.
        top_k: u32 = 50, 1..=1_000_000;
        /// Denoising steps for each window.
        steps: usize = 30, 1..=1000;
        /// How closely the sound follows the codes.
        guidance: f32 = 1.7, 0.0..=100.0;
        /// Above 1, spend more steps at high noise, which a short schedule needs.
        shift: f64 = 1.0, 0.1..=100.0;
        /// Frames from one 200-frame window to the next. A longer hop means fewer windows, which overlap less.
        hop_frames: usize = HOP_FRAMES, 1..=WINDOW_FRAMES;
        /// Run the unconditional half of guidance only every so many steps, and reuse the difference between. Above 1, every
        /// step is run.
        uncond_interval: usize = 1, 1..=1000;
    }
}

fn every_step() -> Option<f64> {
    Some(0.0)
}

/// A trade of rendering time against faithfulness to the reference. None changes the codes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    Reference,
    Standard,
    Fast,
    Draft,
}

impl Settings {
    /// Those that a variant may get for a `step_tolerance` of none, in the fast precision.
    pub const USUAL_TOLERANCES: [f64; 2] = [TOLERANCE, COARSE_TOLERANCE];

    /// Sets `step_tolerance`, `steps`, `shift`, `uncond_interval` and `hop_frames`.
    pub fn apply(&mut self, preset: Preset) {
        (self.step_tolerance, self.steps, self.shift, self.uncond_interval, self.hop_frames) = match preset {
            Preset::Reference => (Some(0.0), 30, 1.0, 1, HOP_FRAMES),
            Preset::Standard => (None, 30, 1.0, 1, HOP_FRAMES),
            Preset::Fast => (Some(0.05), 30, 1.0, 1, HOP_FRAMES),
            // With so few runs, a few plain steps end closer than the solver does.
            Preset::Draft => (Some(0.0), 8, 3.0, 3, 150),
        };
    }
}
