//! Higgs Audio v3: text to speech, in any voice or in that of a clip.
//!
//! ```text
//! text ─ markdown ─ script ─ pieces ─┬─ lanes of one step ─ takes ─ reading ─ codec ─ events ─ files
//! voices ─ references ─ kv_cache ────┘                        └─ recipe ─┘
//! ```

mod batch;
mod codec;
mod delay;
mod engine;
mod files;
mod kv_cache;
mod markdown;
mod pieces;
mod plan;
mod playback;
mod prompt;
mod reading;
mod recipe;
mod report;
mod request;
mod script;
mod step;
mod subtitles;
mod tags;
mod talker;
mod voice;
mod voices;

pub use engine::{Engine, Probe};
pub use files::SpeechFiles;
pub use prompt::{Token, Tokenizer};
pub use recipe::Recipe;
pub use report::{Event, Listener, Piece, Report, Times, Trace};
pub use request::{Overrides, Request};
pub use voice::Voice;
pub use voices::Voices;
