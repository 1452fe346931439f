//! Turns text into speech with Higgs Audio v3, in any voice or in that of a recording.
//!
//! The model is for research and non-commercial use, and cloning a voice needs the speaker's consent.
//!
//! [`SpeechFiles`] saves the audio, and beside it a [`Recipe`] from which speech that was stopped goes on.

pub use m3_runtime::higgs::{
    Event, Listener, Overrides, Piece, Recipe, Report, Request, SubtitleFormat, Times, Voice, Voices, hide_voices,
};

pub use crate::files::SpeechFiles;
pub use crate::speaker::{Prompter, Speaker};

/// What to tell anyone who may clone a voice.
pub const CONSENT: &str = "Clone a voice only with the speaker's explicit consent.";

/// Where `m3-convert` writes Higgs Audio unless told otherwise.
pub fn default_model_dir() -> std::path::PathBuf {
    m3_model::folders::package(m3_model::Family::Higgs)
}
