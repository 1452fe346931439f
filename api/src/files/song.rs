//! A song's recipe and lyrics on disk, and those of any song that they replace.

use std::path::Path;

use anyhow::{Result, bail};
use m3_files::atomic;

use super::{Destination, Draft};
use crate::order::Job;
use crate::session::Take;
use crate::{Field, Message, Recipe, message};

#[derive(Default)]
pub struct SongRecipe {
    /// The one that had this name.
    held: Option<Recipe>,
    pub is_saved: bool,
}

impl SongRecipe {
    pub fn open(path: &Path) -> Result<Self> {
        let exists = path.metadata().is_ok_and(|metadata| metadata.len() > 0);
        let Ok(held) = exists.then(|| Recipe::read(path)).transpose() else {
            let clash = format!("the song's recipe would replace {}, which is not a recipe", path.display());
            bail!(message!(Output, clash, "; choose another ", Field::Out))
        };
        Ok(Self { held, is_saved: false })
    }

    /// Writes the recipe so far, unless the file has that much of this song already.
    pub fn save(&mut self, recipe: &Recipe, job: &Job, destination: &mut Destination) -> Result<()> {
        let recipe = stored(recipe, None, job);
        let same = self.held.as_ref().filter(|held| is_same_song(held, &recipe));
        if same.is_some_and(|held| held.codes.len() >= recipe.codes.len()) {
            return Ok(());
        }
        if same.is_none_or(|held| held.audio_sha256.is_some()) {
            make_way(destination)?;
        }
        if self.held.as_ref().is_some_and(|held| !held.codes.starts_with(&recipe.codes)) {
            remove_lyrics(destination)?;
        }
        self.is_saved = true;
        atomic::write(destination.recipe(), recipe.to_json())
    }

    /// Gives the audio its name, and saves the recipe with its hash, and any lyrics.
    pub fn finish(
        &self,
        take: &Take,
        mut audio: Option<Draft>,
        job: &Job,
        destination: &mut Destination,
    ) -> Result<()> {
        let Some(recipe) = &take.recipe else { return Ok(()) };
        let recipe = stored(recipe, audio.as_mut().map(Draft::sha256).transpose()?, job);
        match &self.held {
            Some(held) if held.codes == recipe.codes && held.audio_sha256 == recipe.audio_sha256 && audio.is_some() => {
                // First, so that a finished recipe is on disk at every moment.
                atomic::write(destination.recipe(), recipe.to_json())?;
                destination.forget()?;
            }
            // It is the rest of that song.
            Some(held) if held.audio_sha256.is_none() && is_same_song(held, &recipe) => {}
            _ => make_way(destination)?,
        }
        if self.held.as_ref().is_some_and(|held| held.codes != recipe.codes) {
            remove_lyrics(destination)?;
        }
        audio.map_or(Ok(()), |audio| audio.commit(Some(destination)))?;
        atomic::write(destination.recipe(), recipe.to_json())?;
        let Some(lrc) = &take.lrc else { return Ok(()) };
        Draft::of(&destination.recipe().with_extension("lrc"), lrc.as_bytes())?.commit(Some(destination))
    }

    /// A warning, if a replay differs from the original in its audio and in nothing that would explain that.
    pub fn mismatch(recipe: &Recipe, audio: &mut Draft, job: &Job) -> Option<Message> {
        let expected = job.origin.expected(job.format.container)?;
        let misses = audio.sha256().ok()? != *expected.audio_sha256.as_ref()?
            && essence(expected) == essence(&stored(recipe, None, job))
            && (expected.stop_reason, &expected.codes) == (recipe.stop_reason, &recipe.codes);
        misses.then(|| {
            message!(
                Mismatch,
                "the settings and the variant are the recipe's, yet the audio misses its audio_sha256. Unless the song \
                 was made on another machine or GPU, by another build of m3 or as another kind of file, a weight file is \
                 damaged, which `m3-convert verify` would show"
            )
        })
    }
}

fn make_way(destination: &mut Destination) -> Result<()> {
    destination.make_way(|file| file.extension().is_some_and(|ending| ending == "json" || ending == "lrc"))
}

/// They are another song's.
fn remove_lyrics(destination: &mut Destination) -> Result<()> {
    let path = destination.recipe().with_extension("lrc");
    destination.keep(&path).and_then(|()| m3_files::remove(&path))
}

fn stored(recipe: &Recipe, audio_sha256: Option<String>, job: &Job) -> Recipe {
    let mut recipe = recipe.clone().stored_as(job.format, job.tags.as_ref());
    recipe.audio_sha256 = audio_sha256;
    recipe.order_sha256 = job.order_sha256.clone();
    recipe
}

/// What decides a recipe's file, beside its codes, whichever release wrote it.
fn essence(recipe: &Recipe) -> Recipe {
    let request = recipe.replay();
    let mut essence = recipe.clone();
    essence.dit_arithmetic = request.dit_arithmetic;
    essence.kv_type = request.kv_type;
    (essence.m3_recipe, essence.made_by, essence.order_sha256) = Default::default();
    essence.hub = None;
    essence.adapters.iter_mut().for_each(|adapter| adapter.path.clear());
    (essence.stop_reason, essence.audio_sha256, essence.codes) = Default::default();
    essence
}

/// Whether two recipes are of one song, however far each has come.
fn is_same_song(first: &Recipe, second: &Recipe) -> bool {
    essence(first) == essence(second) && first.codes.iter().zip(&second.codes).all(|(first, second)| first == second)
}
