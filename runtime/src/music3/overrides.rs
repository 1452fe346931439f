//! From the options that a user gave, and any recipe, to a request.

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use super::request::{Preset, Request};
use super::text::{self, INSTRUMENTAL};
use crate::arithmetic::{DitArithmetic, KvType};
use crate::request::draw_seed;

/// What a song starts from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Start<'a> {
    /// Its text alone.
    Afresh,
    /// All of a recipe's codes. See [`Recipe::replay`].
    Replay(&'a Recipe),
    /// A recipe's first `prefix_frames`, or all of them, and then a new seed. See [`Recipe::continue_from`].
    Continue(&'a Recipe),
}

impl<'a> Start<'a> {
    /// The recipe, if there is one.
    pub fn recipe(self) -> Option<&'a Recipe> {
        match self {
            Self::Afresh => None,
            Self::Replay(recipe) | Self::Continue(recipe) => Some(recipe),
        }
    }
}

/// A request's options as a front end collects them. Each is the field of that name in [`Request`] or in its
/// [`Settings`](super::Settings). What is left out comes from the recipe, or has its default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Overrides {
    pub caption: Option<String>,
    pub lyrics: Option<String>,
    /// In place of `lyrics`: section tags with no words.
    pub instrumental: bool,
    pub duration: Option<f64>,
    pub min_duration: Option<f64>,
    /// With none, one is drawn.
    pub seed: Option<u64>,
    pub takes: Option<usize>,
    pub prefix_frames: Option<usize>,
    pub ar_guidance: Option<f32>,
    pub top_k: Option<u32>,
    /// The fields that it sets can still be given.
    pub preset: Option<Preset>,
    pub steps: Option<usize>,
    pub shift: Option<f64>,
    pub guidance: Option<f32>,
    pub uncond_interval: Option<usize>,
    pub hop_frames: Option<usize>,
    pub noise_seed: Option<u64>,
    pub dit_arithmetic: Option<DitArithmetic>,
    pub kv_type: Option<KvType>,
}

impl Overrides {
    /// A request, checked as far as it can be without a model.
    pub fn request(&self, start: Start) -> Result<Request> {
        ensure!(
            !self.instrumental || self.lyrics.is_none(),
            message!(Invalid, "give ", Field::Lyrics, " or ", Field::Instrumental, ", not both")
        );
        let seed = self.seed.unwrap_or_else(draw_seed);
        let mut request = match start {
            Start::Afresh => Request { seed, prefix_frames: self.prefix_frames.unwrap_or(0), ..Request::new("", "") },
            Start::Continue(recipe) => recipe.continue_from(self.prefix_frames.unwrap_or(recipe.frames()), seed)?,
            Start::Replay(recipe) => {
                let given = [
                    (Field::Seed, self.seed.is_some()),
                    (Field::Takes, self.takes.is_some()),
                    (Field::PrefixFrames, self.prefix_frames.is_some()),
                ];
                for (field, is_given) in given {
                    ensure!(!is_given, message!(Invalid, Field::Replay, " cannot go with ", field).about(field));
                }
                recipe.replay()
            }
        };
        self.apply(&mut request);
        request.validate()?;
        ensure!(
            request.takes > 1 || request.prefix_frames == 0,
            message!(
                Invalid,
                Field::PrefixFrames,
                " needs several ",
                Field::Takes,
                " to share it, or a recipe to ",
                Field::Continue
            )
        );
        text::caption(&request.caption).and(text::lyrics(&request.lyrics))?;
        Ok(request)
    }

    fn apply(&self, request: &mut Request) {
        fn set<T: Clone>(field: &mut T, option: &Option<T>) {
            option.iter().for_each(|value| field.clone_from(value));
        }
        set(&mut request.caption, &self.caption);
        set(&mut request.lyrics, &self.lyrics);
        set(&mut request.lyrics, &self.instrumental.then(|| INSTRUMENTAL.to_owned()));
        set(&mut request.takes, &self.takes);
        request.noise_seed = self.noise_seed.or(request.noise_seed);
        request.dit_arithmetic = self.dit_arithmetic.or(request.dit_arithmetic);
        request.kv_type = self.kv_type.or(request.kv_type);

        let settings = &mut request.settings;
        settings.duration = self.duration.or(settings.duration);
        settings.min_duration = self.min_duration.or(settings.min_duration);
        set(&mut settings.ar_guidance, &self.ar_guidance);
        set(&mut settings.top_k, &self.top_k);
        self.preset.into_iter().for_each(|preset| settings.apply(preset));
        set(&mut settings.steps, &self.steps);
        set(&mut settings.shift, &self.shift);
        set(&mut settings.guidance, &self.guidance);
        set(&mut settings.uncond_interval, &self.uncond_interval);
        set(&mut settings.hop_frames, &self.hop_frames);
    }
}
