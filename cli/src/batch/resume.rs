//! What an earlier run has left of a line, and the least work that gives each of its takes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use m3_api::order::{LoadOptions, Work};
use m3_api::session::Loaded;
use m3_api::{DitArithmetic, Model, Preset, Recipe, Request, Settings, SongCopy, message, speech};
use m3_files::{resolved, sha256_of_file};

use super::strays::Strays;
use super::task::{Plan, Task};

impl Task<'_> {
    /// Checks it against the model, and takes up what is there.
    pub fn resume(&mut self, model: &Loaded, strays: &mut Strays) -> Result<()> {
        let is_new =
            self.takes.iter().all(|take| self.own_hash(&take.files[1]).is_none_or(|it| !self.identity.matches(&it)));
        let title = self.job.tags.as_ref().and_then(|tags| tags.title.as_ref());
        let strays = if is_new { strays.find(&self.performance, &self.identity.hash, title) } else { Vec::new() };
        let other_variant = match model {
            Loaded::Songs(model) => self.resume_song(model, strays),
            Loaded::Speech(speaker) => self.resume_speech(speaker, strays)?,
        };
        if self.needs_its_job() {
            // Later, it would fail all of a group.
            return model.ensure_able(&self.job.work);
        }
        if let Some(variant) = other_variant {
            let other = format!(
                "it was made with other weights (variant {variant}); --variant makes it with those that you name"
            );
            self.reply.notice(&message!(Mismatch, other));
        }
        Ok(())
    }

    fn tell_if_stray(&mut self, take: usize, recipe: &Path) {
        if resolved(recipe) != resolved(&self.takes[take].files[1]) {
            let kept =
                format!("it keeps the performance of {}; for a new one, give another id or a seed", recipe.display());
            self.reply.notice(&message!(Other, kept));
        }
    }

    fn own_hash(&self, recipe: &Path) -> Option<String> {
        match self.job.work {
            Work::Song(_) => Recipe::read(recipe).ok()?.order_sha256,
            Work::Speech(_) => speech::Recipe::read(recipe).ok()?.order_sha256().map(Into::into),
        }
    }

    /// Whether a recipe has the performance that the line asks for as one of its takes.
    fn is_answered_by(&self, recipe: &Recipe, request: &Request, take: usize, model: &Model) -> bool {
        let Some(hash) = &recipe.order_sha256 else { return false };
        if recipe.m3_recipe > 3 {
            return self.identity.matches(hash);
        }
        // Its hash is of the whole line and of less else, so the recipe itself must tell.
        let is_asked = self.job.source.is_none()
            && request.prefix_frames == 0
            && (&recipe.caption, &recipe.lyrics, &recipe.settings)
                == (&request.caption, &request.lyrics, &in_format_3(&request.settings))
            && (self.job.has_drawn_seed || recipe.seed == self.job.work.seeds()[take])
            && request.noise_seed.unwrap_or(recipe.seed) == recipe.noise_seed
            && (recipe.literal_lyrics, recipe.precision) == (request.literal_lyrics, self.job.options.precision);
        let adapters = request
            .adapters
            .iter()
            .map(|it| (it.fingerprint().ok().map(|[file, _]| file), it.lm_strength, it.dit_strength));
        (*hash == self.identity.of_line || is_asked && model.made(recipe))
            && request.noise_seed.is_none_or(|seed| seed == recipe.noise_seed)
            && adapters.eq(recipe.adapters.iter().map(|it| (it.sha256.clone(), it.lm_strength, it.dit_strength)))
    }

    /// A song that was only begun is made again from its seed, which gives the same song.
    fn resume_song(&mut self, model: &Model, strays: Vec<PathBuf>) -> Option<String> {
        let Work::Song(request) = self.job.work.clone() else { return None };
        let mut other_variant = None;
        for number in 0..self.takes.len() {
            let read = |path: &PathBuf| {
                Some((
                    Recipe::read(path).ok().filter(|it| self.is_answered_by(it, &request, number, model))?,
                    path.clone(),
                ))
            };
            let stray = strays.get(number).filter(|_| strays.len() >= self.takes.len());
            let Some((recipe, path)) = read(&self.takes[number].files[1]).or_else(|| read(stray?)) else { continue };
            if let Work::Song(request) = &mut self.job.work
                && self.job.has_drawn_seed
            {
                request.seed = recipe.seed.wrapping_sub(number as u64);
            }
            self.takes[number].seed = Some(recipe.seed);
            self.tell_if_stray(number, &path);
            if recipe.stop_reason.is_none()
                || !is_as_insisted(&recipe, model, &request, &self.settings.asked, &self.job)
            {
                continue;
            }
            other_variant = other_variant.or((!model.made(&recipe)).then(|| recipe.variant.clone()));
            self.set_whole(number, recipe.seed, recipe.stop_reason.map_or("", |reason| reason.name()));
            self.takes[number].plan = match SongCopy::find(&recipe, &path, &self.job) {
                Some(copy) if copy.is_at(&self.takes[number].files[0]) => Plan::Skip,
                Some(copy) => Plan::Copy(copy.into()),
                None => Plan::Render(recipe.into()),
            };
        }
        other_variant
    }

    /// Speech goes on from its last piece, and the pieces that it has are not drawn again.
    fn resume_speech(&mut self, speaker: &speech::Speaker, strays: Vec<PathBuf>) -> Result<Option<String>> {
        let Work::Speech(request) = self.job.work.clone() else { return Ok(None) };
        let [audio, own, ..] = &self.takes[0].files.clone()[..] else { return Ok(None) };
        for path in [own].into_iter().chain(&strays) {
            let Ok(recipe) = speech::Recipe::read(path) else { continue };
            let is_finished = recipe.is_finished() && !recipe.has_edits();
            let Some(hash) = recipe.order_sha256() else { continue };
            let (has_its_text, has_its_weights) = speaker.likeness(&recipe, &request)?;
            let has_its_hash = self.identity.matches(hash) || hash == self.identity.of_line;
            let is_asked = match request.recipe() {
                Some(_) => has_its_hash,
                None => {
                    has_its_text
                        && (has_its_hash || has_its_weights)
                        && (self.job.has_drawn_seed || recipe.seed() == request.seed)
                }
            };
            let LoadOptions { variant, precision, kv_type, .. } = &self.settings.asked;
            let is_as_insisted = (recipe.variant() == speaker.variant()
                || variant.is_none() && self.weights.variant.is_none())
                && self.weights.precision.or(*precision).is_none_or(|it| it == recipe.precision())
                && kv_type.is_none_or(|it| it == recipe.kv_type());
            if !(is_asked && is_as_insisted && (has_its_weights || is_finished)) {
                continue;
            }
            self.tell_if_stray(0, path);
            self.job.take_up(&recipe);
            self.takes[0].seed = Some(recipe.seed());
            let mut format = self.job.format;
            format.container = Default::default();
            if is_finished {
                self.takes[0].plan = Plan::Decode;
            }
            if is_finished
                && recipe.is_at(own)
                && (recipe.format().map(|(format, _)| format), recipe.tags()) == (Some(format), self.job.tags.clone())
                && recipe.replay().speed == request.speed
                && !(request.keep_voices && recipe.hides_voices())
                && recipe.audio_sha256().is_none_or(|hash| sha256_of_file(audio).is_ok_and(|it| it == hash))
                && self.files().all(|file| file.metadata().is_ok_and(|it| it.len() > 0))
            {
                self.set_whole(0, recipe.seed(), "");
                self.takes[0].plan = Plan::Skip;
            }
            return Ok((!has_its_weights).then(|| recipe.variant().into()));
        }
        Ok(None)
    }
}

/// Whether a song has the weights and the arithmetic that the user named. The default variant changes with each
/// conversion, which must not undo a night's work.
fn is_as_insisted(recipe: &Recipe, model: &Model, request: &Request, asked: &LoadOptions, job: &m3_api::Job) -> bool {
    let made = recipe.replay();
    (asked.variant.is_none() || model.made(recipe))
        && (asked.precision.is_none() || job.options.precision == recipe.precision)
        && (request.kv_type.is_none() || request.kv_type == made.kv_type)
        && (request.dit_arithmetic.is_none_or(|it| it == DitArithmetic::Auto)
            || request.dit_arithmetic == made.dit_arithmetic)
}

/// What the same line came to when recipes had format 3, which ran every step.
fn in_format_3(settings: &Settings) -> Settings {
    let mut then = settings.clone();
    let mut fast = settings.clone();
    fast.apply(Preset::Fast);
    fast.hop_frames = settings.hop_frames;
    if fast == *settings {
        (then.step_tolerance, then.steps, then.shift, then.uncond_interval) = (None, 16, 2.0, 2);
    }
    then.step_tolerance.get_or_insert(0.0);
    then
}
