//! Orders in JSON from a user of this machine, whose fields may name files.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_audio::Cover;
use m3_files::{decode_text, read_up_to};
use m3_runtime::higgs::{self as speech, Voice, Voices};
use serde::Deserialize;
use serde_json::Value;

use super::json::{self, Fault, Object};
use super::{Content, Edit, FileOptions, Order, Source};
use crate::{Family, Recipe};

const SOURCE_FORMS: &str = "replay, continue and replace take the name of a recipe's file, or {\"recipe\": ...}";

#[derive(Default, serde::Serialize, Deserialize)]
struct Redo {
    redo: Option<Vec<usize>>,
}

impl Order {
    /// Reads an order, and the files that it names. `voices` are those that speech may name.
    pub fn read(family: Family, mut fields: Object, voices: &Voices) -> Result<Self> {
        let fields = &mut fields;
        for text in if family == Family::Higgs { &["text"][..] } else { &["caption", "lyrics"] } {
            inline_text(fields, text)?;
        }
        let mut order = Self::take(family, fields)?;
        order.file.take_cover(fields)?;
        let mut given = |name| fields.remove(name).filter(|value| !value.is_null());
        match &mut order.content {
            Content::Song(song) => {
                song.source = Edit::one_of(["replay", "continue", "replace"].map(given))?.map(source).transpose()?;
                song.offered_adapters = None;
            }
            Content::Speech(speech) => {
                speech.replay = given("replay").map(speech_recipe).transpose()?;
                speech.redo = json::take::<Redo>(fields)?.redo.into_iter().flatten().map(|it| it..=it).collect();
                speech.clip = json::take_text(fields, "voice_ref")?.map(clip).transpose()?;
                speech.voices = voices.clone();
            }
        }
        json::ensure_empty(fields, "docs/batch.md").map(|()| order)
    }
}

impl FileOptions {
    /// Takes `cover`, a file or a data URL, out of a JSON object.
    pub fn take_cover(&mut self, fields: &mut Object) -> Result<()> {
        let read = |text: String| json::data_url(&text).map_or_else(|| Cover::read(&text), |bytes| Cover::new(&bytes?));
        self.cover = json::take_text(fields, "cover")?.map(read).transpose()?;
        Ok(())
    }
}

/// Reads the text for `field`. That of speech may also be HTML or an EPUB.
pub fn read_text(file: impl std::io::Read, field: &str) -> Result<String> {
    if field == "text" { m3_text::read_file(file) } else { decode_text(&read_up_to(file, 400_000)?) }
}

/// Puts the text of any `<field>_file` in `field`.
fn inline_text(fields: &mut Object, field: &str) -> Result<()> {
    let name = format!("{field}_file");
    let Some(path) = json::take_text(fields, &name)? else { return Ok(()) };
    let both = Fault::new(&name, format!("give {field} or {name}, not both"));
    ensure!(fields.get(field).is_none_or(|text| text.is_null()), both);
    let read = || read_text(File::open(&path)?, field);
    let text = read().with_context(|| Fault::new(&name, format!("cannot read {name} {path}")))?;
    fields.insert(field.into(), text.into());
    Ok(())
}

fn source((edit, given): (Edit, Value)) -> Result<Source> {
    match (given.as_str(), given.get("recipe")) {
        (Some(path), _) => Source::read(edit, path.as_ref()),
        (_, Some(recipe)) => Ok(Source {
            edit,
            recipe: Recipe::from_json(&recipe.to_string()).context("cannot read the recipe")?,
            path: None,
            lrc: given["lrc"].as_str().map(Into::into),
        }),
        _ => bail!(SOURCE_FORMS),
    }
}

impl Source {
    /// From a recipe's file.
    pub fn read(edit: Edit, path: &Path) -> Result<Self> {
        Ok(Self { edit, recipe: Recipe::read(path)?, path: Some(path.into()), lrc: None })
    }
}

fn speech_recipe(given: Value) -> Result<speech::Recipe> {
    match (given.as_str(), given["recipe"].as_str()) {
        (Some(path), _) => speech::Recipe::read(path),
        (_, Some(text)) => speech::Recipe::from_text(text),
        _ => bail!(SOURCE_FORMS),
    }
}

fn clip(given: String) -> Result<Voice> {
    let (voice, name) = match json::data_url(&given) {
        Some(bytes) => (bytes.and_then(Voice::decode), String::new()),
        None => (Voice::read(&given), format!(" {given}")),
    };
    voice.with_context(|| Fault::new("voice_ref", format!("cannot use voice_ref{name}")))
}
