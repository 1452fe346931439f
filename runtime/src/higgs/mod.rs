//! Higgs Audio v3: text to speech, in any voice or in that of a clip.
//!
//! ```text
//! text ── blocks ── script ─ pieces ─┬─ lanes of one step ─ takes ─ reading ─ codec ─ events
//! voices ─ references ─ kv_cache ────┘                        └─ recipe ─┘
//! ```

mod batch;
mod chapters;
mod codec;
mod delay;
mod engine;
mod journal;
mod kv_cache;
mod pieces;
mod playback;
mod prompt;
mod reading;
mod recipe;
mod report;
mod request;
mod saved_voice;
mod script;
mod step;
mod subtitles;
mod tags;
mod talker;
mod voice;
mod voices;

pub use chapters::Chapters;
pub use engine::Engine;
pub use journal::Journal;
pub use prompt::{Token, Tokenizer};
pub use recipe::{Output, Recipe};
pub use report::{Event, Listener, Piece, Probe, Report, Times, Trace};
pub use request::{Overrides, Request};
pub use saved_voice::hide_voices;
pub use subtitles::{SubtitleFormat, Subtitles};
pub use voice::Voice;
pub use voices::Voices;
