//! The prompt: `<|tts|>` [`<|ref_text|>` transcript] [`<|ref_audio|>` rows] `<|text|>` text `<|audio|>`.
//!
//! All that depends on the voice comes before all that depends on the text, so its keys and values can be kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use m3_audio::read::Clip;
use m3_message::{Field, message};
use m3_model::higgs::Weights;

use super::delay::{Codes, Pattern};
use super::pieces::clean;
use super::request::{Cast, Request};
use super::script::Script;
use super::tags;
use super::voice::{MAX_CLIP_SECONDS, Reference, Source};
use crate::tokenizer::PlainTokenizer;

/// One position's input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token {
    Text(u32),
    Row(Codes),
}

pub struct Tokenizer {
    plain: PlainTokenizer,
    /// Only those of the form `<|kind:name|>` are taken from users' text.
    added: BTreeMap<String, u32>,
    pub(super) pattern: Pattern,
    frame_rate: usize,
}

impl Tokenizer {
    pub fn load(weights: &Weights) -> Result<Self> {
        let (plain, added) = PlainTokenizer::parse(weights.tokenizer_json())?;
        let fits = plain.len <= weights.configs().language_model.vocab_size;
        ensure!(fits, "the tokenizer has too many tokens for this language model; convert the model again");
        let codec = &weights.configs().codec;
        Ok(Self { plain, added, pattern: Pattern::new(codec), frame_rate: codec.frame_rate() })
    }

    /// The model's control tags.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.added.keys().filter_map(|token| tags::leading(token))
    }

    /// Checks a request, and gives the pieces that its text is spoken in.
    pub fn pieces(&self, request: &Request) -> Result<Vec<String>> {
        Ok(self.parse(request)?.0.pieces.iter().map(|piece| piece.text.clone()).collect())
    }

    /// Also checks what [`Request::validate`] cannot: tags and codes.
    pub(super) fn parse(&self, request: &Request) -> Result<(Arc<Script>, Cast)> {
        let (script, cast) = request.parse()?;
        let texts = script.pieces.iter().map(|piece| &piece.text).chain(cast.values().map(|voice| &voice.transcript));
        for (_, tag) in texts.chain([&request.text]).flat_map(|text| tags::all(text)) {
            self.tag(tag)?;
        }
        for voice in cast.values().filter(|_| request.recipe.is_none()) {
            if let Source::Codes(frames) = &voice.source {
                let seconds = frames.len() as f64 / self.frame_rate as f64;
                let checked = self.pattern.check(frames).and(Clip::check_length(seconds, MAX_CLIP_SECONDS));
                checked.context(message!(Invalid, "cannot use reference_codes"))?;
            }
        }
        Ok((script, cast))
    }

    /// A `reference` is a transcript, which may be empty, and the delayed rows of its audio.
    pub fn prompt(&self, reference: Option<(&str, &[Codes])>, text: &str) -> Result<Vec<Token>> {
        Ok([self.before_text(reference)?, self.own_part(text)?].concat())
    }

    /// The part of a prompt that all pieces in one voice share.
    pub(super) fn shared_part(&self, reference: Option<&Reference>) -> Result<Arc<[Token]>> {
        let Some(Reference { transcript, codes }) = reference else { return Ok(self.before_text(None)?.into()) };
        self.pattern.check(codes).context("cannot use a voice's codes")?;
        Ok(self.before_text(Some((transcript, &self.pattern.delay(codes))))?.into())
    }

    fn before_text(&self, reference: Option<(&str, &[Codes])>) -> Result<Vec<Token>> {
        let mut tokens = vec![self.control("<|tts|>")?];
        if let Some((transcript, rows)) = reference {
            let transcript = self.encode(&clean(transcript))?;
            if !transcript.is_empty() {
                tokens.push(self.control("<|ref_text|>")?);
                tokens.extend(transcript);
            }
            tokens.push(self.control("<|ref_audio|>")?);
            tokens.extend(rows.iter().cloned().map(Token::Row));
        }
        tokens.push(self.control("<|text|>")?);
        Ok(tokens)
    }

    /// The rest of a prompt.
    pub(super) fn own_part(&self, text: &str) -> Result<Vec<Token>> {
        Ok([self.encode(text)?, vec![self.control("<|audio|>")?]].concat())
    }

    fn control(&self, token: &str) -> Result<Token> {
        Ok(Token::Text(*self.added.get(token).with_context(|| format!("the tokenizer has no {token}"))?))
    }

    fn encode(&self, text: &str) -> Result<Vec<Token>> {
        let (mut ids, mut done) = (Vec::new(), 0);
        for (at, tag) in tags::all(text) {
            ids.extend(self.plain.encode(&text[done..at])?);
            ids.push(self.tag(tag)?);
            done = at + tag.len();
        }
        ids.extend(self.plain.encode(&text[done..])?);
        Ok(ids.into_iter().map(Token::Text).collect())
    }

    /// A misspelt tag would be read aloud, so it is refused.
    fn tag(&self, tag: &str) -> Result<u32> {
        if let Some(&id) = self.added.get(tag) {
            return Ok(id);
        }
        let mut others = Vec::from_iter(self.tags().filter(|other| other.split(':').next() == tag.split(':').next()));
        if others.is_empty() {
            others.extend(self.tags());
        }
        bail!(
            message!(Invalid, format!("the model has no control tag {tag}; it has {}", others.join(" ")))
                .about(Field::Text)
        )
    }
}
