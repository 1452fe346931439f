//! The hash by which a recipe is known as the answer to a line.

use std::collections::BTreeMap;

use anyhow::Result;
use m3_api::order::json::{self, Object};
use m3_api::order::{FileOptions, Work};
use m3_api::{Adapter, Job, Recipe, Settings};
use m3_files::sha256;
use serde_json::{Value, json};

/// With those of [`FileOptions`], the fields that leave a line's performance as it is.
const OF_FILES: [&str; 7] = ["id", "out", "cover", "lrc", "subtitles", "speed", "keep_voices"];

/// These count by what they come to. With more takes, the first ones stay.
const INDIRECT: [&str; 4] = ["caption_file", "lyrics_file", "lora", "takes"];

/// The digits of a hash that stand for the performance. The rest stand for the line's `id`.
const DIGITS: usize = 48;

pub struct Identity {
    /// What a recipe notes.
    pub hash: String,
    /// Of the whole line. Recipes of songs up to format 3, and of speech in format 1, note this.
    pub of_line: String,
}

impl Identity {
    /// Both take in what the line has read from other files. The recipe of speech has a hash of its own for the text and
    /// the voices.
    pub fn of(line: &Object, job: &Job, cover: Option<String>, is_demo: bool) -> Result<Self> {
        let source = job.source.as_ref().map(|source| &source.recipe);
        let (inputs, more) = match &job.work {
            Work::Song(request) => {
                let of_adapter = |it: &Adapter| Ok((it.fingerprint()?, it.lm_strength, it.dit_strength));
                let adapters = request.adapters.iter().map(of_adapter).collect::<Result<Vec<_>>>();
                let inputs = json!([request.caption, request.lyrics, source.map(|it| (&it.codes, settings_of(it)))]);
                // The engine says more of an adapter that cannot be read.
                (inputs, json!([adapters.ok(), source.map(sound_of)]))
            }
            Work::Speech(request) => {
                let source = request.recipe().map(|recipe| recipe.with_lines(|lines| m3_files::sha256_of(lines)));
                (Value::Null, json!(source.transpose()?))
            }
        };
        let asked = hash_of(line.iter().filter(|(name, _)| *name != "id" && *name != "out"));
        let performance = sha256(json!([of_performance(line), inputs, more, is_demo]).to_string());
        let id = sha256(json!(line.get("id")).to_string());
        Ok(Self {
            hash: format!("{}{}", &performance[..DIGITS], &id[DIGITS..]),
            of_line: sha256(json!([asked, job.format.container, inputs, cover, is_demo]).to_string()),
        })
    }

    /// Whether a recipe that notes `hash` has this line's performance.
    pub fn matches(&self, hash: &str) -> bool {
        hash.starts_with(&self.hash[..DIGITS])
    }
}

/// What decides it, beside the codes and the settings.
fn sound_of(recipe: &Recipe) -> Value {
    let Recipe { seed, noise_seed, variant, precision, stop_reason, earlier_text, literal_lyrics, .. } = recipe;
    let strengths = Vec::from_iter(recipe.adapters.iter().map(|it| [it.lm_strength, it.dit_strength]));
    let arithmetic = json!([variant, precision, recipe.dit_arithmetic, recipe.kv_type]);
    json!([
        seed,
        noise_seed,
        stop_reason,
        recipe.caption,
        recipe.lyrics,
        earlier_text,
        literal_lyrics,
        strengths,
        arithmetic
    ])
}

/// Of the fields that decide a line's performance.
pub fn of_performance(line: &Object) -> String {
    let of_files = json::object(FileOptions::default());
    let counts = |name: &str| !(of_files.contains_key(name) || OF_FILES.contains(&name) || INDIRECT.contains(&name));
    hash_of(line.iter().filter(|(name, _)| counts(name)))
}

/// A setting that a later release adds counts only if it is used, so that the lines which are done stay so.
fn settings_of(recipe: &Recipe) -> Object {
    const FIRST: &str = "duration min_duration ar_guidance top_k steps guidance shift hop_frames uncond_interval";
    let unused = json!(serde_json::from_str::<Settings>("{}").ok());
    let mut settings = json::object(&recipe.settings);
    settings.retain(|name, value| FIRST.split(' ').any(|first| first == name) || unused[name] != *value);
    settings
}

/// Of the fields that say something, in any order.
pub fn hash_of<'a>(fields: impl IntoIterator<Item = (&'a String, &'a Value)>) -> String {
    let given = BTreeMap::from_iter(fields.into_iter().filter(|(_, value)| !value.is_null()));
    sha256(serde_json::to_vec(&given).expect("it came from JSON"))
}
