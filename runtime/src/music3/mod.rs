//! MiniMax Music 3: a prompt format, the loops that run its five networks, and what goes in and out.

mod compose;
mod engine;
mod event;
pub mod files;
mod job;
mod plan;
mod prompt;
mod recipe;
mod render;
mod request;
mod schedule;
mod studio;
mod studios;
pub mod text;
mod trace;
mod windows;

pub use engine::{Devices, Engine};
pub use event::{Event, Listener, Report, Song, Stage, Times};
pub use job::Probe;
pub use plan::{Plan, Residency};
pub use prompt::{Prompt, Tokenizer};
pub use recipe::{Recipe, StopReason};
pub use request::{MAX_TAKES, Preset, Request, Settings};
pub use trace::{Seam, Trace};

pub use crate::memory::{DoesNotFit, Size};
