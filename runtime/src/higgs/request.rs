//! What to say, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use m3_message::{Field, message};
use m3_text::{Block, Book};

use super::pieces::{clean, letters};
use super::recipe::Recipe;
use super::saved_voice::SavedVoice;
use super::script::{Role, Script};
use super::voice::Voice;
use super::voices::{DEFAULT, Voices};
use crate::options::{draw_seed, options};

const MAX_TRANSCRIPT_BYTES: usize = 10_000;
/// In an ordinary reading.
const LETTERS_A_SECOND: f64 = 12.0;

options! {
    /// What was asked of some speech. What is left out comes from the recipe, or has its default.
    pub struct Overrides {
        /// What to say, as plain text, Markdown or HTML, with any control tags.
        pub text: String,
        /// A voice of the voices folder, or a stock one: default, alloy, nova, ... By default the seed decides.
        #[schemars(extend("x-value" = "NAME"))]
        pub voice: Option<String>,
        /// A recording that is encoded already: for each frame, a code for each of the 8 codebooks.
        pub reference_codes: Option<Vec<Vec<u32>>>,
        /// What the voice's recording says.
        pub reference_text: Option<String>,
        /// Decides the delivery and, if none is given, the voice. By default it is drawn.
        pub seed: Option<u64>,
        /// Put the codes of cloned voices in the recipe, so that whoever has it can speak in them.
        pub keep_voices: bool,
    }

    /// Start from [`Request::new`] or [`Recipe::replay`], and set what you need.
    #[derive(Clone)]
    pub struct Request {
        /// Plain text, Markdown or HTML. It may hold control tags, such as `<|emotion:elation|>`.
        pub text: String = String::new(),
        /// With none, the seed decides the voice.
        pub voice: Option<Voice> = None,
        /// `[Name]` at the start of a line changes to that voice, if the folder of these has it.
        pub voices: Voices = Voices::default(),
        pub seed: u64 = 0,
        /// The most pieces to draw at once, if memory allows. It changes no sample.
        pub batch: usize = 8,
        /// Whether the first piece's audio comes while it is drawn. It then cannot be redrawn if it turns out badly.
        pub live: bool = true,
        /// Whether a recipe that is saved holds the codes of cloned voices, and not only their hashes.
        pub keep_voices: bool = false,
        /// It takes the place of the text, and of the voices that it has.
        pub(super) recipe: Option<Recipe> = None,
        /// The recipe's pieces that are drawn anew.
        pub(super) redo: BTreeSet<usize> = BTreeSet::new(),
    }

    // The sampling is that of SGLang's server and of audio.cpp.
    in both {
        /// Higher is more varied, and 0 takes the likeliest code.
        temperature: f32 = 0.8, 0.0..=10.0;
        /// The candidates for each code; 0 for all.
        top_k: u32 = 30, 0..=u32::MAX;
        /// The share of their probability that stays.
        top_p: f32 = 0.8, 0.0..=1.0;
        /// The most rows of codes, 25 a second, for each piece of the text.
        max_rows: usize = 2048, 16..=8192;
        /// The most characters in a piece. A Chinese, Japanese or Korean one counts as three.
        piece_size: usize = 600, 10..=4096;
        /// Stretches the audio, at the same pitch.
        speed: f32 = 1.0, 0.25..=4.0;
    }
}

/// The voice of each role that has one.
pub type Cast = BTreeMap<Role, Voice>;

impl Request {
    /// A long novel, and some ninety hours of speech.
    pub const MAX_TEXT_BYTES: usize = 5 << 20;

    /// With seed 0 and the default settings.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// The one that it goes on from.
    pub fn recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref()
    }

    /// About how long its `pieces` take to say, in seconds.
    pub fn likely_seconds(&self, pieces: &[String]) -> f64 {
        let seconds = |text: &String| (letters(text) as f64 / LETTERS_A_SECOND).min(self.max_rows as f64 / 25.0);
        pieces.iter().map(seconds).sum::<f64>() / f64::from(self.speed)
    }

    /// Whether any of its pieces may be a heading.
    pub fn has_headings(&self) -> bool {
        match &self.recipe {
            Some(recipe) => recipe.script().pieces.iter().any(|piece| piece.heading),
            None => Book::parse(&clean(&self.text), |_| false).blocks.iter().any(|it| matches!(it, Block::Heading(_))),
        }
    }

    /// Checks what needs no model.
    pub fn validate(&self) -> Result<()> {
        self.parse().map(drop)
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        self.check_numbers()?;
        ensure!(self.top_p > 0.0, message!(Invalid, Field::TopP, " must be above 0, and at most 1"));
        ensure!((1..=32).contains(&self.batch), message!(Invalid, "a batch has from 1 to 32 pieces"));
        Ok(())
    }

    /// Checks it, and gives its pieces and their voices.
    pub(super) fn parse(&self) -> Result<(Arc<Script>, Cast)> {
        self.check_settings()?;
        if let Some(recipe) = &self.recipe {
            return Ok((recipe.script(), self.cast_of(recipe)?));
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

    /// A recipe's voices, and this request's in place of those that it needs and lacks.
    fn cast_of(&self, recipe: &Recipe) -> Result<Cast> {
        let mut cast = recipe.cast();
        for SavedVoice { name: role, clip, .. } in recipe.missing_voices() {
            if !recipe
                .script()
                .pieces
                .iter()
                .enumerate()
                .any(|(index, piece)| piece.voice == *role && self.lacks(index))
            {
                continue;
            }
            let folder = self.voices.folder()?;
            let voice = match (self.voice.clone().filter(|_| role.is_none()), role.as_ref().or(clip.as_ref())) {
                (Some(voice), _) => voice,
                (None, Some(name)) if folder.name(name).is_some() => folder.get(name)?,
                (None, Some(name)) => {
                    let missing = format!(
                        "the recipe's voice {name} is not on this machine; give a folder that has its clip with "
                    );
                    bail!(message!(Invalid, missing, Field::Voices))
                }
                (None, None) => {
                    bail!(message!(
                        Invalid,
                        "the recipe's cloned voice is not on this machine; give its clip with ",
                        Field::VoiceRef
                    ))
                }
            };
            cast.insert(role.clone(), voice);
        }
        Ok(cast)
    }

    /// The request that goes on from a recipe which this one began.
    pub fn resumed(self, recipe: &Recipe) -> Self {
        let Self { voice, voices, speed, batch, keep_voices, .. } = self;
        Self { voice, voices, speed, batch, keep_voices, ..recipe.replay() }
    }

    /// Whether a piece has yet to be drawn.
    pub(super) fn lacks(&self, piece: usize) -> bool {
        self.redo.contains(&piece) || self.recipe.as_ref().is_none_or(|recipe| recipe.draws(piece) == 0)
    }
}

impl Overrides {
    /// A checked request, in the voice of a recording, in one of `voices`, or in none. If their folder has a `default`, that
    /// is the voice when none is given.
    pub fn request_among(&self, voices: &Voices, recording: Option<Voice>) -> Result<Request> {
        let voice = self.voice_among(voices, recording)?;
        self.apply(Request { voice, voices: voices.clone(), seed: draw_seed(), ..Request::new(&self.text) })
    }

    /// That voice alone.
    pub fn voice_among(&self, voices: &Voices, recording: Option<Voice>) -> Result<Option<Voice>> {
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
        Ok(voice)
    }

    /// A request, such as a recipe's, with the numbers that these give in place of its own. It is checked.
    pub fn apply(&self, mut request: Request) -> Result<Request> {
        request.seed = self.seed.unwrap_or(request.seed);
        request.keep_voices = self.keep_voices;
        request.set_numbers(self);
        request.validate().map(|()| request)
    }
}
