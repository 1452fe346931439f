//! MiniMax Music 3: a prompt format, the loops that run its five networks, and what goes in and out.

mod adapters;
mod compose;
mod devices;
mod edit;
mod engine;
mod event;
mod forecast;
mod job;
mod lrc;
mod master;
mod options;
mod outlook;
mod overrides;
mod pasted;
mod patterns;
mod plan;
mod prompt;
mod recipe;
mod render;
mod render_job;
mod render_queue;
mod request;
pub mod schedule;
pub mod solver;
pub mod text;
mod timed_text;
mod trace;
mod windows;

pub use adapters::Adapter;
pub use devices::Devices;
pub use engine::Engine;
pub use event::{Event, Listener, Report, Song, Stage, Times};
pub use forecast::Forecast;
pub use job::Probe;
pub use lrc::SyncedLyrics;
pub use options::{MAX_TAKES, Overrides, Preset, Settings};
pub use outlook::Outlook;
pub use overrides::Start;
pub use plan::{Plan, Residency};
pub(crate) use prompt::MAX_TOKENS;
pub use prompt::{Prompt, Tokenizer};
pub use recipe::{Recipe, RecipeTags, StopReason};
pub use request::{EarlierText, Request};
pub use trace::{Seam, Trace};

pub use crate::memory::Size;
