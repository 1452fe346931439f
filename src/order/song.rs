//! An order for a song.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use m3_message::message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{self, Fault, Object};
use super::{MANUAL, read_text_file};
use crate::audio::{Format, Tags};
use crate::{Field, Message, Model, Overrides, Recipe, Request, SongFiles, Start};

/// A song's own fields. `S` says where a recipe is.
#[derive(Serialize, Deserialize)]
pub struct SongFields<S> {
    #[serde(flatten)]
    pub overrides: Overrides,
    pub replay: Option<S>,
    #[serde(rename = "continue")]
    pub resume: Option<S>,
    pub replace: Option<S>,
}

impl<S> Default for SongFields<S> {
    fn default() -> Self {
        Self { overrides: Overrides::default(), replay: None, resume: None, replace: None }
    }
}

impl<S> SongFields<S> {
    pub fn source(&self) -> Result<Option<&S>> {
        let mut sources = [&self.replay, &self.resume, &self.replace].into_iter().flatten();
        let first = sources.next();
        ensure!(sources.next().is_none(), "replay cannot go with continue, nor either with replace");
        Ok(first)
    }

    /// `recipe` is that of the source.
    pub fn start<'a>(&self, recipe: Option<&'a Recipe>) -> Start<'a> {
        match recipe {
            Some(recipe) if self.replay.is_some() => Start::Replay(recipe),
            Some(recipe) if self.replace.is_some() => Start::Replace(recipe),
            Some(recipe) => Start::Continue(recipe),
            None => Start::Afresh,
        }
    }
}

/// The song that another starts from.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub recipe: Recipe,
    /// The recipe's file, beside which its song's cover and adapters may be.
    pub path: Option<PathBuf>,
    pub is_replayed: bool,
}

impl Source {
    /// From the name of a file, or from `{"recipe": ...}`.
    fn read(given: &Value, is_replayed: bool) -> Result<Self> {
        let (recipe, path) = match (given.as_str(), given.get("recipe")) {
            (Some(path), _) => (Recipe::read(path)?, Some(std::path::absolute(path)?)),
            (_, Some(recipe)) => (Recipe::from_json(&recipe.to_string()).context("cannot read the recipe")?, None),
            _ => bail!("replay, continue and replace take the name of a recipe's file, or {{\"recipe\": ...}}"),
        };
        Ok(Self { recipe, path, is_replayed })
    }
}

/// A checked request, with all that its fields name read from disk.
pub struct SongOrder {
    pub request: Request,
    pub source: Option<Source>,
    /// Whether the seed was drawn, and the takes count up from it. A later run may then take up an earlier one's.
    pub has_drawn_seed: bool,
}

impl SongOrder {
    /// From the fields that are left when the [`Common`](super::Common) ones have been taken.
    pub fn read(mut fields: Object) -> Result<Self> {
        read_text_file(&mut fields, "caption")?;
        read_text_file(&mut fields, "lyrics")?;
        let song: SongFields<Value> = fields::read_known(&fields, MANUAL)?;
        let source = song.source()?.map(|given| Source::read(given, song.replay.is_some())).transpose()?;
        let mut request = song.overrides.request(song.start(source.as_ref().map(|source| &source.recipe)))?;
        let folder = source.as_ref().and_then(|source| source.path.as_deref()?.parent());
        for adapter in &mut request.adapters {
            folder.iter().for_each(|folder| adapter.look_in(folder));
            let missing = format!("cannot use lora {}: there is no such file", adapter.path.display());
            ensure!(adapter.path.exists(), Fault::new("lora", missing));
        }
        let has_drawn_seed = song.overrides.seed.is_none() && song.replay.is_none() && song.replace.is_none();
        Ok(Self { request, source, has_drawn_seed })
    }
}

/// A take's files, as `create` opens them. What `format` and the `given` tags leave open comes from the source.
pub fn song_files(
    format: Format,
    given: Option<&Tags>,
    request: &Request,
    source: Option<&Source>,
    create: impl FnOnce(Format) -> Result<SongFiles>,
) -> Result<SongFiles> {
    let recipe = source.map(|source| &source.recipe);
    let mut files = create(recipe.map_or(format, |recipe| recipe.complete(format)))?;
    source.iter().filter(|it| it.is_replayed).for_each(|it| files.expect(&it.recipe, it.path.as_deref()));
    given.iter().try_for_each(|tags| files.tag(tags, request, recipe))?;
    Ok(files)
}

/// Gives `tags` the cover of a recipe's song, if they have none. Returns a notice if that is not beside the recipe.
pub fn inherit_cover(tags: &mut Tags, recipe: &Recipe, path: Option<&Path>) -> Option<Message> {
    tags.cover = tags.cover.take().or_else(|| recipe.cover(path?));
    let is_lost = tags.cover.is_none() && recipe.tags.as_ref().is_some_and(|tags| tags.cover_sha256.is_some());
    let lost = "the song had a cover, but its audio is not beside the recipe; give the image with ";
    is_lost.then(|| message!(Output, lost, Field::Cover))
}

/// A notice, if `model` will not give a recipe's own samples.
pub fn difference(model: &Model, recipe: &Recipe) -> Option<Message> {
    let Recipe { variant, backend, .. } = recipe;
    if !model.made(recipe) {
        let other = format!("the recipe was made with other weights (variant {variant}), so the sound will differ");
        return Some(message!(Mismatch, other));
    }
    (backend != model.backend()).then(|| {
        let backend = (Field::Backend, backend);
        message!(Mismatch, "the recipe was made with ", backend, ", so the samples will differ slightly")
    })
}
