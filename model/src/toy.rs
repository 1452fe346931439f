//! The built-in toy models, and what their users must be told in place of the real models' terms.
//!
//! A toy is known by the sizes of its language model. They outlast any conversion, by any release, where a mark in the
//! files would be missing from the packages that people have.

use crate::Family;
use crate::config::LanguageModel;

const SONG_NOTICE: &str = "The demo model is a toy: a music box that knows the caption words slow, fast, major and \
    minor, and does not sing. For MiniMax-Music3 itself, run `m3-convert --type q4_0 --slim-head`.";

const SPEECH_NOTICE: &str = "The demo model is a toy, and this is not speech: it hums at random for as long as the \
    text would take, over one low note for each voice. For Higgs Audio itself, which is for non-commercial use, run \
    `m3-convert bosonai/higgs-tts-3-4b`.";

/// `None` unless this is the language model of the family's toy.
pub fn notice(family: Family, model: &LanguageModel) -> Option<&'static str> {
    let sizes = [
        model.vocab_size,
        model.hidden_size,
        model.intermediate_size,
        model.num_hidden_layers,
        model.num_attention_heads,
        model.num_key_value_heads,
        model.head_dim,
    ];
    match (family, sizes) {
        (Family::Music3, [410, 256, 256, 2, 4, 1, 64]) => Some(SONG_NOTICE),
        (Family::Higgs, [400, 64, 32, 2, 2, 2, 32]) => Some(SPEECH_NOTICE),
        _ => None,
    }
}
