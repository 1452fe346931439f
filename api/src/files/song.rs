//! A song's recipe and lyrics on disk, and those of any song that they replace.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use m3_files::atomic;

use super::{Destination, Draft};
use crate::order::Job;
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
        match &self.held {
            Some(held) if is_same_song(held, &recipe) && held.codes.len() >= recipe.codes.len() => {}
            held => {
                if !self.is_saved && held.as_ref().is_some_and(|held| !is_same_song(held, &recipe)) {
                    destination.keep(&destination.recipe.clone())?;
                }
                atomic::write(destination.recipe(), recipe.to_json())?;
                self.is_saved = true;
            }
        }
        Ok(())
    }

    /// Keeps the earlier recipe, unless the finished song is that one again, or the rest of it.
    pub fn make_way(
        &self,
        recipe: &Recipe,
        hash: Option<&String>,
        job: &Job,
        destination: &mut Destination,
    ) -> Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        let is_given_again = match &held.audio_sha256 {
            Some(earlier) => Some(earlier) == hash && held.codes == recipe.codes,
            None => is_same_song(held, &stored(recipe, None, job)) && held.codes.len() <= recipe.codes.len(),
        };
        match (is_given_again, self.is_saved) {
            (true, _) => destination.forget(),
            (false, false) => destination.keep(&destination.recipe.clone()),
            // Its file has changed, and was copied first unless this song was going on from it.
            (false, true) => Ok(()),
        }
    }

    /// Saves the recipe with its audio's hash, and any lyrics. Those of another song go with that song.
    pub fn finish(
        &self,
        recipe: &Recipe,
        hash: Option<String>,
        lrc: Option<&str>,
        job: &Job,
        destination: &mut Destination,
    ) -> Result<()> {
        atomic::write(destination.recipe(), stored(recipe, hash, job).to_json())?;
        let path = destination.recipe().with_extension("lrc");
        match &self.held {
            Some(held) if held.codes != recipe.codes => {
                destination.keep(&path).and_then(|()| m3_files::remove(&path))?
            }
            Some(_) if !destination.kept.is_empty() => destination.keep(&path)?,
            _ => {}
        }
        let Some(lrc) = lrc else { return Ok(()) };
        let mut draft = Draft::create(&path)?;
        draft.file.write_all(lrc.as_bytes())?;
        draft.commit(Some(destination))
    }

    /// A warning, if a replay differs from the original in its audio and in nothing that would explain that.
    pub fn mismatch(&self, recipe: &Recipe, hash: Option<&String>, job: &Job) -> Option<Message> {
        let expected = job.origin.expected(job.format.container)?;
        let misses = hash? != expected.audio_sha256.as_ref()?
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
    (essence.stop_reason, essence.audio_sha256, essence.codes) = Default::default();
    essence
}

/// Whether two recipes are of one song, however far each has come.
fn is_same_song(first: &Recipe, second: &Recipe) -> bool {
    essence(first) == essence(second) && first.codes.iter().zip(&second.codes).all(|(first, second)| first == second)
}
