//! What to say, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use super::script::{Role, Script};
use super::voice::Voice;
use super::voices::{DEFAULT, Voices};
use crate::request::{draw_seed, within};

const MAX_TRANSCRIPT_BYTES: usize = 10_000;

/// Start from [`Request::new`] or [`Recipe::replay`], and set what you need.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// Plain text or Markdown. It may hold control tags, such as `<|emotion:elation|>`.
    pub text: String,
    /// With none, the seed decides the voice.
    pub voice: Option<Voice>,
    /// `[Name]` at the start of a line changes to that voice, if the folder of these has it.
    pub voices: Voices,
    pub seed: u64,
    /// 0 takes the likeliest code.
    pub temperature: f32,
    /// The candidates for each code. 0 for all.
    pub top_k: u32,
    /// The share of their probability that stays.
    pub top_p: f32,
    /// The most rows of codes, 25 a second, for each piece of the text.
    pub max_rows: usize,
    /// The most characters in a piece. A Chinese, Japanese or Korean one counts as three.
    pub piece_size: usize,
    /// From 0.25 to 4. The pitch stays.
    pub speed: f32,
    /// The most pieces to draw at once, if memory allows. It changes no sample.
    pub batch: usize,
    /// Whether the first piece's audio comes while it is drawn. It then cannot be redrawn if it turns out badly.
    pub live: bool,
    /// It takes the place of the text and the voices.
    pub(super) recipe: Option<Recipe>,
    /// The recipe's pieces that are drawn anew.
    pub(super) redo: BTreeSet<usize>,
}

/// The voice of each role that has one.
pub type Cast = BTreeMap<Role, Voice>;

impl Request {
    /// A long novel, and some ninety hours of speech.
    pub const MAX_TEXT_BYTES: usize = 5 << 20;

    /// With the sampling that SGLang's server and audio.cpp use.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            voice: None,
            voices: Voices::default(),
            seed: 0,
            temperature: 0.8,
            top_k: 30,
            top_p: 0.8,
            max_rows: 2048,
            piece_size: 600,
            speed: 1.0,
            batch: 8,
            live: true,
            recipe: None,
            redo: BTreeSet::new(),
        }
    }

    /// Checks what needs no model.
    pub fn validate(&self) -> Result<()> {
        self.parse().map(drop)
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        within(Field::Temperature, self.temperature, 0.0..=10.0)?;
        ensure!(
            self.top_p > 0.0 && self.top_p <= 1.0,
            message!(Invalid, Field::TopP, " must be above 0, and at most 1")
        );
        let rows = message!(Invalid, "the row limit must be from 16 to 8192; change ", Field::MaxRows);
        ensure!((16..=8192).contains(&self.max_rows), rows);
        within(Field::PieceSize, self.piece_size, 10..=4096)?;
        within(Field::Speed, self.speed, 0.25..=4.0)?;
        ensure!((1..=32).contains(&self.batch), message!(Invalid, "a batch has from 1 to 32 pieces"));
        Ok(())
    }

    /// Checks it, and gives its pieces and their voices.
    pub(super) fn parse(&self) -> Result<(Arc<Script>, Cast)> {
        self.check_settings()?;
        if let Some(recipe) = &self.recipe {
            return Ok((recipe.script(), recipe.cast()));
        }
        let check_size = |what: &str, field, len: usize, limit: usize| {
            let too_long = || format!("the {what} has {len} bytes, and the limit is {limit}; shorten it");
            ensure!(len <= limit, message!(Invalid, too_long()).about(field));
            Ok(())
        };
        check_size("text", Field::Text, self.text.len(), Self::MAX_TEXT_BYTES)?;
        let folder = self.voices.folder()?;
        let script = Script::parse(&self.text, self.piece_size, &folder)?;
        let mut cast = Cast::new();
        for role in BTreeSet::from_iter(script.pieces.iter().map(|piece| &piece.voice)) {
            let Some(voice) = role.as_ref().map(|name| folder.get(name)).transpose()?.or(self.voice.clone()) else {
                continue;
            };
            let what = role.as_ref().map_or("transcript".into(), |name| format!("transcript of {name}"));
            check_size(&what, Field::ReferenceText, voice.transcript.len(), MAX_TRANSCRIPT_BYTES)?;
            cast.insert(role.clone(), voice);
        }
        Ok((script.into(), cast))
    }

    /// Whether a piece has yet to be drawn.
    pub(super) fn lacks(&self, piece: usize) -> bool {
        self.redo.contains(&piece) || self.recipe.as_ref().is_none_or(|recipe| recipe.draws(piece) == 0)
    }
}

/// A request's options as a front end collects them. What is left out has its default, and the seed is drawn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Overrides {
    pub text: String,
    /// A voice's name. A recording comes before it.
    pub voice: Option<String>,
    /// A recording, as [`Voice::from_codes`] takes it. It comes before any other.
    pub reference_codes: Option<Vec<Vec<u32>>>,
    /// What the voice's recording says.
    pub reference_text: Option<String>,
    pub seed: Option<u64>,
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub max_rows: Option<usize>,
    pub piece_size: Option<usize>,
    pub speed: Option<f32>,
}

impl Overrides {
    /// A checked request, in the voice of a recording, in a stock one, or in none.
    pub fn request(&self, voice: Option<Voice>) -> Result<Request> {
        self.request_among(&Voices::default(), voice)
    }

    /// The same, with names from `voices`. If their folder has a `default`, that is the voice when none is given.
    pub fn request_among(&self, voices: &Voices, recording: Option<Voice>) -> Result<Request> {
        let named = || match &self.voice {
            Some(name) => voices.get(name).map(Some),
            None => voices.folder()?.name(DEFAULT).map(|name| voices.get(name)).transpose(),
        };
        let recording = self.reference_codes.clone().map(Voice::from_codes).or(recording);
        let mut voice = recording.map_or_else(named, |voice| Ok(Some(voice)))?;
        if let Some(transcript) = &self.reference_text {
            let alone = || message!(Invalid, Field::ReferenceText, " needs the recording that it is the words of");
            voice.as_mut().filter(|voice| voice.is_cloned()).ok_or_else(alone)?.transcript = transcript.clone();
        }
        self.apply(Request { voice, voices: voices.clone(), seed: draw_seed(), ..Request::new(&self.text) })
    }

    /// A request, such as a recipe's, with the numbers that these give in place of its own. It is checked.
    pub fn apply(&self, request: Request) -> Result<Request> {
        let request = Request {
            seed: self.seed.unwrap_or(request.seed),
            temperature: self.temperature.unwrap_or(request.temperature),
            top_k: self.top_k.unwrap_or(request.top_k),
            top_p: self.top_p.unwrap_or(request.top_p),
            max_rows: self.max_rows.unwrap_or(request.max_rows),
            piece_size: self.piece_size.unwrap_or(request.piece_size),
            speed: self.speed.unwrap_or(request.speed),
            ..request
        };
        request.validate().map(|()| request)
    }
}
