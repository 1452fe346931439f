//! MiniMax Music 3: a prompt format, the loops that run its five networks, and what goes in and out.

mod adapters;
mod compose;
mod devices;
mod edit;
mod engine;
mod event;
mod files;
mod forecast;
mod job;
mod lrc;
mod outlook;
mod overrides;
mod pasted;
mod plan;
mod prompt;
mod recipe;
mod render;
mod render_job;
mod render_queue;
mod request;
mod schedule;
mod tags;
pub mod text;
mod timed_text;
mod trace;
mod windows;

pub use adapters::Adapter;
pub use devices::Devices;
pub use edit::EarlierText;
pub use engine::Engine;
pub use event::{Event, Listener, Report, Song, Stage, Times};
pub use files::SongFiles;
pub use forecast::Forecast;
pub use job::Probe;
pub use lrc::SyncedLyrics;
pub use outlook::Outlook;
pub use overrides::{Overrides, Start};
pub use plan::{Plan, Residency};
pub use prompt::{Prompt, Tokenizer};
pub use recipe::{Recipe, StopReason};
pub use request::{MAX_TAKES, Preset, Request, Settings};
pub use tags::RecipeTags;
pub(crate) use tags::tags_beside;
pub use trace::{Seam, Trace};

pub use crate::memory::Size;
