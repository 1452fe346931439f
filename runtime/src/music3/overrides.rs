//! From the options that a user gave, and any recipe, to a request.

use anyhow::{Result, bail, ensure};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::adapters::{self, Adapter};
use super::recipe::Recipe;
use super::request::{Preset, Request};
use super::text::{self, INSTRUMENTAL};
use crate::arithmetic::{DitArithmetic, KvType};
use crate::request::draw_seed;
use crate::time;

/// What a song starts from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Start<'a> {
    /// Its text alone.
    Afresh,
    /// All of a recipe's codes. See [`Recipe::replay`].
    Replay(&'a Recipe),
    /// A recipe's codes up to `from`, or its first `prefix_frames`, or all of them, and then a new seed. It adds at least
    /// a frame, and at least 10 s after an ending.
    Continue(&'a Recipe),
    /// A recipe's codes, but for those between `from` and `to`. See [`Recipe::replace`].
    Replace(&'a Recipe),
}

impl<'a> Start<'a> {
    /// The recipe, if there is one.
    pub fn recipe(self) -> Option<&'a Recipe> {
        match self {
            Self::Afresh => None,
            Self::Replay(recipe) | Self::Continue(recipe) | Self::Replace(recipe) => Some(recipe),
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
    pub literal_lyrics: bool,
    /// JSON may give any time as text, such as `1:30`.
    #[serde(deserialize_with = "time::optional")]
    pub duration: Option<f64>,
    #[serde(deserialize_with = "time::optional")]
    pub min_duration: Option<f64>,
    /// Where new codes begin, in a song that is continued or has a span replaced. Any new text holds from there on.
    #[serde(deserialize_with = "time::optional")]
    pub from: Option<f64>,
    /// Where a replaced span ends.
    #[serde(deserialize_with = "time::optional")]
    pub to: Option<f64>,
    /// The seconds that continuing adds. With a longer `duration`, the least that it adds.
    #[serde(deserialize_with = "time::optional")]
    pub extend: Option<f64>,
    /// The versions of a replaced span to draw and rank.
    pub candidates: Option<usize>,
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
    /// In place of any that the recipe has. JSON gives each as text, such as `warm.safetensors:0.8`.
    #[serde(with = "adapters::typed")]
    pub lora: Option<Vec<Adapter>>,
    pub lrc: bool,
}

impl Overrides {
    /// A request, checked as far as it can be without a model.
    pub fn request(&self, start: Start) -> Result<Request> {
        ensure!(
            !self.instrumental || self.lyrics.is_none(),
            message!(Invalid, "give ", Field::Lyrics, " or ", Field::Instrumental, ", not both")
        );
        self.check_they_suit(start)?;
        let seed = self.seed.unwrap_or_else(draw_seed);
        let mut request = match start {
            Start::Afresh => Request { seed, prefix_frames: self.prefix_frames.unwrap_or(0), ..Request::new("", "") },
            Start::Replay(recipe) => recipe.replay(),
            Start::Continue(recipe) => {
                let from = self.from.map(|seconds| recipe.frame_at(Field::From, seconds)).transpose()?;
                let frames = from.or(self.prefix_frames).unwrap_or(recipe.frames());
                let mut request = recipe.opening(frames, seed)?;
                if self.from.is_some() || self.extend.is_some() {
                    recipe.keep_text(&mut request, frames);
                }
                request
            }
            Start::Replace(recipe) => {
                let Some((from, to)) = self.from.zip(self.to) else {
                    let missing = if self.from.is_none() { Field::From } else { Field::To };
                    bail!(message!(Invalid, Field::Replace, " needs ", Field::From, " and ", Field::To).about(missing))
                };
                recipe.replace(from, to, seed, self.candidates)?
            }
        };
        self.apply(&mut request);
        if let Some(recipe) = start.recipe() {
            let differs = |ours: &str, theirs: &str| !ours.lines().eq(theirs.lines());
            request.literal_lyrics &= !differs(&request.lyrics, &recipe.lyrics);
            let is_new = differs(&request.lyrics, &recipe.lyrics) || differs(&request.caption, &recipe.caption);
            request.earlier_text.retain(|_| !(is_new && matches!(start, Start::Replay(_))));
        }
        request.literal_lyrics |= self.literal_lyrics;
        request.validate()?;
        if let Start::Continue(recipe) = start {
            recipe.make_room(&mut request, self.extend)?;
        }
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
        text::caption(&request.caption).and(text::lyrics(&request.lyrics, request.literal_lyrics))?;
        Ok(request)
    }

    fn check_they_suit(&self, start: Start) -> Result<()> {
        use Field::*;
        let given = [
            (Seed, self.seed.is_some()),
            (Takes, self.takes.is_some()),
            (PrefixFrames, self.prefix_frames.is_some()),
            (Duration, self.duration.is_some()),
            (MinDuration, self.min_duration.is_some()),
            (From, self.from.is_some()),
            (To, self.to.is_some()),
            (Extend, self.extend.is_some()),
            (Candidates, self.candidates.is_some()),
        ];
        let (own, unsuited): (_, &[Field]) = match start {
            Start::Afresh => (None, &[From, To, Extend, Candidates]),
            Start::Replay(_) => (Some(Replay), &[Seed, Takes, PrefixFrames, From, To, Extend, Candidates]),
            Start::Continue(_) => (Some(Continue), &[To, Candidates]),
            Start::Replace(_) => (Some(Replace), &[PrefixFrames, Duration, MinDuration, Extend]),
        };
        if let Some(field) = unsuited.iter().copied().find(|&field| given.contains(&(field, true))) {
            bail!(match (own, field) {
                (Some(own), _) => message!(Invalid, own, " cannot go with ", field).about(field),
                (None, From) => message!(Invalid, From, " needs a recipe to ", Continue, " or to ", Replace),
                (None, Extend) => message!(Invalid, Extend, " needs a recipe to ", Continue),
                (None, _) => message!(Invalid, field, " needs a recipe to ", Replace),
            });
        }
        let both = message!(Invalid, "give ", From, " or ", PrefixFrames, ", not both");
        ensure!(self.from.is_none() || self.prefix_frames.is_none(), both);
        Ok(())
    }

    fn apply(&self, request: &mut Request) {
        fn set<T: Clone>(field: &mut T, option: &Option<T>) {
            option.iter().for_each(|value| field.clone_from(value));
        }
        set(&mut request.caption, &self.caption);
        set(&mut request.lyrics, &self.lyrics);
        set(&mut request.lyrics, &self.instrumental.then(|| INSTRUMENTAL.to_owned()));
        set(&mut request.takes, &self.takes);
        set(&mut request.adapters, &self.lora);
        request.lrc = self.lrc;
        request.noise_seed = self.noise_seed.or(request.noise_seed);
        request.dit_arithmetic = self.dit_arithmetic.or(request.dit_arithmetic);
        request.kv_type = self.kv_type.or(request.kv_type);

        let settings = &mut request.settings;
        settings.duration = self.duration.or(settings.duration);
        // The recipe's least length was for the song as it stood.
        settings.min_duration.take_if(|_| self.to.is_none() && self.from.or(self.extend).is_some());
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
