//! The tags of a song's file.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::songs_beside;
use super::recipe::Recipe;
use super::request::Request;
use super::text;
use crate::audio::{Cover, Tags};

/// It names no variant and no version, so that equal songs stay equal files.
const NOTE: &str = "Made by an AI model: MiniMax-Music3, run by m3";

/// What a recipe keeps of its file's tags. The cover itself is in that file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RecipeTags {
    pub title: Option<String>,
    pub artist: Option<String>,
    pub album: Option<String>,
    pub cover_sha256: Option<String>,
}

impl From<&Tags> for RecipeTags {
    fn from(Tags { title, artist, album, cover, .. }: &Tags) -> Self {
        let [title, artist, album] = [title, artist, album].map(Clone::clone);
        Self { title, artist, album, cover_sha256: cover.as_ref().map(Cover::sha256) }
    }
}

impl Recipe {
    /// Its song's cover, from the audio beside the recipe's file at `path`.
    pub fn cover(&self, path: &Path) -> Option<Cover> {
        let hash = self.tags.as_ref()?.cover_sha256.as_ref()?;
        songs_beside(path).filter_map(|song| Tags::read(song).ok()?.cover).find(|cover| cover.sha256() == *hash)
    }
}

impl Request {
    /// The tags that its songs have by themselves: the lyrics, a note that a model made them, and the names in the recipe
    /// that they start from.
    pub fn tags(&self, recipe: Option<&Recipe>) -> Tags {
        let RecipeTags { title, artist, album, .. } = recipe.and_then(|it| it.tags.clone()).unwrap_or_default();
        let cleaned = text::lyrics(&self.lyrics, self.literal_lyrics).ok().map(|(lyrics, _)| lyrics);
        let lyrics = cleaned.filter(|lyrics| text::sung_lines(lyrics).next().is_some());
        let lyrics = lyrics.map(|lyrics| lyrics.trim_start_matches(text::START).trim().to_owned());
        Tags { title, artist, album, cover: None, lyrics, comment: Some(NOTE.into()) }
    }
}

/// What the recipe beside an audio file says of it, if that is the file that it made.
pub fn tags_beside(audio: &Path) -> Tags {
    let is_its_own = |recipe: &Recipe| recipe.audio_sha256 == m3_model::files::sha256_of_file(audio).ok();
    let recipe = Recipe::read(audio.with_extension("json")).ok().filter(is_its_own);
    recipe.map(|recipe| recipe.replay().tags(None)).unwrap_or_default()
}
