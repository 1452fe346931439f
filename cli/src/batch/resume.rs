//! What an earlier run has left of a line: takes that are whole, and those that it began.

use anyhow::Result;
use m3_api::order::Work;
use m3_api::session::Loaded;
use m3_api::{Recipe, message, speech};
use m3_files::sha256_of_file;

use super::task::Task;

impl Task<'_> {
    /// Checks it against the model, and takes up what is there. If `insists` on these weights, any others' work is not done.
    pub fn resume(&mut self, model: &Loaded, insists: bool) -> Result<()> {
        let other_variant = match model {
            Loaded::Songs(model) => self.resume_song(model, insists),
            Loaded::Speech(speaker) => self.resume_speech(speaker, insists)?,
        };
        if !self.is_whole() {
            // Later, it would fail all of a group.
            return model.ensure_able(&self.job.work);
        }
        if let Some(variant) = other_variant {
            let other =
                format!("it is done, but with other weights (variant {variant}); delete its audio to make it again");
            self.reply.notice(&message!(Mismatch, other));
        }
        Ok(())
    }

    /// A song that was begun is made again from its seed, which gives the same song.
    fn resume_song(&mut self, model: &m3_api::Model, insists: bool) -> Option<String> {
        let mut other_variant = None;
        for number in 0..self.takes.len() {
            let [audio, recipe, lyrics @ ..] = &self.takes[number].files[..] else { continue };
            let Some(recipe) = Recipe::read(recipe).ok().filter(|it| it.order_sha256 == self.job.order_sha256) else {
                continue;
            };
            if let Work::Song(request) = &mut self.job.work
                && self.job.has_drawn_seed
            {
                request.seed = recipe.seed.wrapping_sub(number as u64);
            }
            if (model.made(&recipe) || !insists)
                && sha256_of_file(audio).is_ok_and(|hash| Some(hash) == recipe.audio_sha256)
                && lyrics.iter().all(|it| it.exists())
            {
                self.set_whole(number, recipe.seed, recipe.stop_reason.map_or("", |reason| reason.name()));
            }
            other_variant = other_variant.or((!model.made(&recipe)).then_some(recipe.variant));
        }
        other_variant
    }

    /// Speech that was begun goes on from its last piece.
    fn resume_speech(&mut self, speaker: &speech::Speaker, insists: bool) -> Result<Option<String>> {
        let saved = speech::Recipe::read(&self.takes[0].files[1]).ok();
        let saved = saved.filter(|recipe| recipe.order_sha256() == self.job.order_sha256.as_deref());
        let (Some(recipe), Work::Speech(request)) = (saved, &self.job.work) else { return Ok(None) };
        let (has_its_text, has_its_weights) = speaker.likeness(&recipe, request)?;
        let is_asked = has_its_text || request.recipe().is_some();
        if is_asked && has_its_weights {
            self.job.take_up(&recipe);
        }
        if is_asked
            && (recipe.variant() == speaker.variant() || !insists)
            && recipe.is_finished()
            && self.files().all(|file| file.metadata().is_ok_and(|it| it.len() > 0))
        {
            self.set_whole(0, recipe.replay().seed, "");
        }
        Ok((!has_its_weights).then(|| recipe.variant().into()))
    }
}
