//! From the options that a user gave, and any recipe, to a request.

use anyhow::{Result, bail, ensure};
use m3_message::{Field, message};

use super::options::Overrides;
use super::recipe::Recipe;
use super::request::Request;
use super::text::{self, INSTRUMENTAL};
use crate::options::draw_seed;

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

impl Overrides {
    /// A request, checked as far as it can be without a model. New lyrics for a part are [put in their place](Self::place).
    pub fn request(&self, start: Start) -> Result<Request> {
        let mut placed = self.clone();
        placed.place(start, None)?;
        placed.request_as_given(start)
    }

    fn request_as_given(&self, start: Start) -> Result<Request> {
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
                recipe.keep_text(&mut request, frames);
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
        if let Start::Replay(recipe) | Start::Continue(recipe) | Start::Replace(recipe) = start {
            request.literal_lyrics &= request.lyrics.lines().eq(recipe.lyrics.lines());
        }
        request.literal_lyrics |= self.literal_lyrics;
        request.validate()?;
        let [tolerance, interval] = ["step_tolerance", "uncond_interval"].map(Field::named);
        ensure!(
            request.settings.uncond_interval == 1 || self.step_tolerance.is_none_or(|it| it == 0.0),
            message!(Invalid, tolerance, " decides when the unconditional row runs; with it, give ", (interval, 1))
        );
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
        let seed = (Field::Seed, self.seed.is_some());
        let takes = (Field::Takes, self.takes.is_some());
        let prefix = (Field::PrefixFrames, self.prefix_frames.is_some());
        let duration = (Field::Duration, self.duration.is_some());
        let least = (Field::MinDuration, self.min_duration.is_some());
        let from = (Field::From, self.from.is_some());
        let to = (Field::To, self.to.is_some());
        let extend = (Field::Extend, self.extend.is_some());
        let candidates = (Field::Candidates, self.candidates.is_some());
        let (own, unsuited) = match start {
            Start::Afresh => (None, vec![from, to, extend, candidates]),
            Start::Replay(_) => (Some(Field::Replay), vec![seed, takes, prefix, from, to, extend, candidates]),
            Start::Continue(_) => (Some(Field::Continue), vec![to, candidates]),
            Start::Replace(_) => (Some(Field::Replace), vec![prefix, duration, least, extend]),
        };
        if let Some((field, _)) = unsuited.into_iter().find(|&(_, is_given)| is_given) {
            let needs = message!(Invalid, field, " needs a recipe to ");
            bail!(match (own, field) {
                (Some(own), _) => message!(Invalid, own, " cannot go with ", field).about(field),
                (None, Field::From) => needs.then(Field::Continue).then(" or to ").then(Field::Replace),
                (None, Field::Extend) => needs.then(Field::Continue),
                (None, _) => needs.then(Field::Replace),
            });
        }
        let both = message!(Invalid, "give ", Field::From, " or ", Field::PrefixFrames, ", not both");
        ensure!(self.from.is_none() || self.prefix_frames.is_none(), both);
        Ok(())
    }

    fn apply(&self, request: &mut Request) {
        fn set<T: Clone>(field: &mut T, option: &Option<T>) {
            if let Some(value) = option {
                field.clone_from(value);
            }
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
        if let Some(preset) = self.preset {
            settings.apply(preset);
        }
        settings.step_tolerance = self.step_tolerance.or(settings.step_tolerance);
        settings.set_numbers(self);
    }
}
