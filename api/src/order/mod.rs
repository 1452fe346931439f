//! What was asked for, and what comes of it.
//!
//! ```text
//! flags ─┐
//! JSON ──┼─> Order ──resolve──> Job ──Session──> events ──TakeFiles──> audio, recipe, lyrics
//! kwargs ┘
//! ```

mod job;
pub mod json;
mod local;
mod options;
mod origin;

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Result;
use m3_runtime::higgs::{self as speech, SubtitleFormat, Voice, Voices};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::job::{Job, Work};
use self::json::Object;
pub use self::local::read_text;
pub use self::options::{FileOptions, LoadOptions, WeightOptions, parse_size};
pub use self::origin::Origin;
pub(crate) use self::origin::songs_beside;
use crate::{Adapter, Family, Overrides, Recipe};

/// What was asked for, with all that it names already read. Any of it may be left out.
#[derive(Clone)]
pub struct Order {
    /// The song or the speech.
    pub content: Content,
    /// The weights to make it with.
    pub weights: WeightOptions,
    /// The file to make of it.
    pub file: FileOptions,
}

/// The part of an order that differs between the families.
#[derive(Clone)]
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Content {
    Song(SongOrder),
    Speech(SpeechOrder),
}

/// An order for a song.
#[derive(Clone, Default)]
pub struct SongOrder {
    /// Its options.
    pub overrides: Overrides,
    /// The song that it starts from.
    pub source: Option<Source>,
    /// The adapters to pick from by name, so that a stranger's text never becomes a path. With none, any file will do.
    pub offered_adapters: Option<Vec<Adapter>>,
}

/// An earlier song, and what to do with it.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Source {
    pub edit: Edit,
    pub recipe: Recipe,
    /// The recipe's file, beside which its song's audio, cover and adapters may be.
    pub path: Option<PathBuf>,
    /// Its synced lyrics, as LRC. With none, any beside the recipe's file are used.
    pub lrc: Option<String>,
}

/// What can be done with an earlier song. [`Start`](crate::Start) explains each.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Edit {
    Replay,
    Continue,
    Replace,
}

impl Edit {
    /// The one of `replay`, `continue` and `replace` that was given.
    pub fn one_of<T>(given: [Option<T>; 3]) -> Result<Option<(Self, T)>> {
        let edits = [Self::Replay, Self::Continue, Self::Replace].into_iter().zip(given);
        let mut edits = edits.filter_map(|(edit, source)| Some((edit, source?)));
        let first = edits.next();
        anyhow::ensure!(edits.next().is_none(), "replay cannot go with continue, nor either with replace");
        Ok(first)
    }
}

/// An order for speech.
#[derive(Clone, Default)]
pub struct SpeechOrder {
    /// Its options.
    pub overrides: speech::Overrides,
    /// Those that it may name.
    pub voices: Voices,
    /// A recording of the voice to clone.
    pub clip: Option<Voice>,
    /// A recipe to finish or to write again, in place of the text and the voices.
    pub replay: Option<speech::Recipe>,
    /// The recipe's pieces to draw anew, from 1.
    pub redo: Vec<RangeInclusive<usize>>,
    /// Subtitles to write beside the audio.
    pub subtitles: Option<SubtitleFormat>,
}

/// The field that asks for subtitles.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct SubtitleOptions {
    /// Also write subtitles, beside the audio.
    pub subtitles: Option<SubtitleFormat>,
}

impl Order {
    /// Takes the options out of a JSON object, and leaves any other fields. Nothing in them can make it open a file, so
    /// they may be a stranger's.
    pub fn take(family: Family, fields: &mut Object) -> Result<Self> {
        let content = match family {
            Family::Music3 => {
                let overrides = json::take(fields)?;
                Content::Song(SongOrder { overrides, source: None, offered_adapters: Some(Vec::new()) })
            }
            Family::Higgs => {
                let SubtitleOptions { subtitles } = json::take(fields)?;
                Content::Speech(SpeechOrder { overrides: json::take(fields)?, subtitles, ..SpeechOrder::default() })
            }
        };
        Ok(Self { content, weights: json::take(fields)?, file: json::take(fields)? })
    }

    /// What [`take`](Self::take) reads, with null for each option that is left out.
    pub fn fields(&self) -> Object {
        let mut fields = match &self.content {
            Content::Song(song) => json::object(&song.overrides),
            Content::Speech(speech) => json::object(&speech.overrides),
        };
        if let Content::Speech(speech) = &self.content {
            fields.extend(json::object(SubtitleOptions { subtitles: speech.subtitles }));
        }
        fields.extend(json::object(&self.weights).into_iter().chain(json::object(&self.file)));
        fields
    }
}
