//! Turns a caption and lyrics into a song with MiniMax Music 3, on a GPU or the CPU.
//!
//! [`Model::load`] opens a package that `m3-convert` wrote. [`Model::generate`] makes the song and hands its progress,
//! its recipe and its audio to a listener, which can cancel it by returning an error. [`SongFiles`] saves them.
//!
//! ```no_run
//! use m3::{Event, Model, Options, Request, SongFiles};
//!
//! m3::isolate_drivers();
//! let mut model = Model::load(m3::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Slow indie folk, warm female vocal", "[verse]\nPaper boats along the gutter");
//! request.settings.duration = Some(30.0);
//!
//! let mut files = SongFiles::create("song.wav", Default::default(), model.signal())?;
//! model.generate(&request, |event| match event {
//!     Event::Recipe { recipe, .. } => files.save(recipe),
//!     Event::Audio { samples, .. } => files.write(samples),
//!     Event::Finished { song, .. } => files.finish_song(song).map(drop),
//!     _ => Ok(()),
//! })?;
//! # Ok::<(), m3::Error>(())
//! ```
//!
//! [`speech`] does the same for text to speech. An error that a program can act on holds a [`Message`], which has a
//! [`Kind`] and names the [`Field`] at fault.
//!
//! What this page documents stays compatible in later releases. The crates behind it are internal.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "cli")]
mod batch;
mod hardware;
#[doc(hidden)]
pub mod internal;
mod model;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod order;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod programs;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod serve;
pub mod speech;

use std::fmt;
use std::path::{Path, PathBuf};

pub use anyhow::{Error, Result};
pub use hardware::{Backend, Options, isolate_drivers};
pub use m3_kernels::Precision;
pub use m3_message::{Field, Kind, Message};
pub use m3_model::Event as Loading;
pub use m3_runtime::arithmetic::{DitArithmetic, KvType};
pub use m3_runtime::music3::text::INSTRUMENTAL;
pub use m3_runtime::music3::{
    Adapter, EarlierText, Event, Listener, Outlook, Overrides, Plan, Preset, Prompt, Recipe, RecipeTags, Report,
    Request, Residency, Settings, Song, SongFiles, Stage, Start, StopReason, SyncedLyrics, Times,
};
pub use m3_runtime::time::parse_time;
pub use model::{Model, Prompter};

/// Writing audio to files and streams.
pub mod audio {
    pub use m3_runtime::audio::{AudioWriter, Container, Cover, Format, SampleFormat, Signal, Tags, export};
}

/// The package folder that `m3-convert` writes and `m3-run` reads unless told otherwise: `m3/music3` in the user's
/// cache folder, which `XDG_CACHE_HOME` overrides on every system.
pub fn default_model_dir() -> PathBuf {
    m3_model::folders::package(m3_model::Family::Music3)
}

/// The names of the variants in a package of either model, sorted.
pub fn variants(dir: impl AsRef<Path>) -> Result<Vec<String>> {
    m3_model::package::variants(dir.as_ref())
}

/// An error for a listener to stop a request with. `error.is::<Cancelled>()` tells it from a failure.
#[derive(Clone, Copy, Debug)]
pub struct Cancelled;

impl fmt::Display for Cancelled {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("cancelled")
    }
}

impl std::error::Error for Cancelled {}
