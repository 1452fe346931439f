//! From a caption and lyrics to the two rows of token ids that guidance compares.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use m3_message::{Field, Message, message};
use m3_model::Weights;

use super::text;
use crate::tokenizer::PlainTokenizer;

/// The longest prompt that the model takes.
pub const MAX_TOKENS: usize = 5000;

/// A request's text, as the model will see it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// The cleaned caption and lyrics, in the model's template.
    pub text: String,
    /// The conditional row of token ids, then the unconditional one, which is as long.
    pub ids: [Vec<u32>; 2],
    /// What the user should know about the cleaning.
    pub messages: Vec<Message>,
    /// The cleaned lyrics, and their tokens' positions.
    pub(super) lyrics: (String, Range<usize>),
}

pub struct Tokenizer {
    plain: PlainTokenizer,
    /// The control tokens before the caption, between it and the lyrics, and after those: their text, and their ids.
    template: [(String, Vec<u32>); 3],
    unconditional: u32,
    /// The row of the embedding and of the full head that is the stop code.
    pub stop: usize,
    /// The row of semantic code 0, which follows the last token.
    pub first_code: usize,
}

impl Tokenizer {
    pub fn load(weights: &Weights) -> Result<Self> {
        let (plain, added) = PlainTokenizer::parse(weights.tokenizer_json())?;
        let id = |token: &str| added.get(token).copied().with_context(|| format!("the tokenizer has no {token}"));
        let part =
            |tokens: &[&str]| anyhow::Ok((tokens.concat(), tokens.iter().copied().map(id).collect::<Result<_>>()?));
        let template = [
            part(&["<|im_start|>", "<|caption_start|>"])?,
            part(&["<|caption_end|>", "<|lyrics_start|>"])?,
            part(&["<|lyrics_end|>", "<|im_end|>", "<|audio_start|>"])?,
        ];
        let (unconditional, stop) = (id("<|audio_cfg|>")?, id("<|audio_end|>")? as usize);
        let first_code = plain.len;
        let config = &weights.configs().language_model;
        ensure!(
            first_code + config.semantic_vocab_size <= config.vocab_size,
            "the tokenizer has {first_code} tokens, too many for this language model; convert the model again"
        );
        Ok(Self { plain, template, unconditional, stop, first_code })
    }

    pub(super) fn token_ends(&self, text: &str) -> Result<Vec<usize>> {
        self.plain.ends(text)
    }

    /// See [`Request::literal_lyrics`](super::Request::literal_lyrics).
    pub fn prompt(&self, caption: &str, lyrics: &str, literal_lyrics: bool) -> Result<Prompt> {
        let mut messages = Vec::new();
        if lyrics.contains(r"\n") && !lyrics.trim().contains('\n') {
            let escape = r"`\n` in the lyrics is two characters, not a line break; use real ones";
            messages.push(message!(Text, escape).about(Field::Lyrics));
        }
        let (caption, (lyrics, changes)) = (text::caption(caption)?, text::lyrics(lyrics, literal_lyrics)?);
        messages.extend(changes);
        let (mut text, mut ids, mut spans) = (String::new(), Vec::new(), Vec::new());
        for ((control, control_ids), words) in self.template.iter().zip([&caption, &lyrics, ""]) {
            text.extend([control, words]);
            ids.extend(control_ids);
            let first = ids.len();
            ids.extend(self.plain.encode(words)?);
            spans.push(first..ids.len());
        }
        let too_long =
            || format!("the caption and lyrics come to {} tokens, and the model takes {MAX_TOKENS}", ids.len());
        ensure!(ids.len() <= MAX_TOKENS, message!(Invalid, too_long(), "; shorten them").about(Field::Lyrics));
        let mut unconditional = ids.clone();
        unconditional[1..ids.len() - 2].fill(self.unconditional);
        Ok(Prompt { text, ids: [ids, unconditional], messages, lyrics: (lyrics, spans.swap_remove(1)) })
    }
}
