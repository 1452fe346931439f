//! All of the `m3-music` crate, which exports it as `m3`. The front ends are built on this alone.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod audio;
#[cfg(feature = "convert")]
pub mod demo;
mod files;
#[cfg(feature = "hub")]
mod locate;
mod model;
pub mod order;
mod preview;
pub mod session;
mod speaker;
pub mod speech;

use std::path::{Path, PathBuf};

pub use anyhow::{Error, Result};
pub use m3_hardware::survey::{Processor, survey};
pub use m3_hardware::{Options, isolate_drivers};
pub use m3_kernels::Precision;
pub use m3_message::{Field, Kind, Message, message};
pub use m3_model::{Event as Loading, Family};
pub use m3_runtime::arithmetic::{Backend, DitArithmetic, KvType};
pub use m3_runtime::memory::Size;
pub use m3_runtime::music3::text::INSTRUMENTAL;
pub use m3_runtime::music3::{
    Adapter, Caption, EarlierText, Event, Listener, Outlook, Overrides, Plan, Preset, Prompt, Recipe, RecipeTags,
    Report, Request, Residency, Settings, Song, SongSection, Stage, Start, StopReason, SyncedLyrics, Times,
};
pub use m3_runtime::time::{Clock, parse_time};

pub use self::files::{Destination, SongCopy, SongFiles, TakeFiles, TakeWriter};
pub use self::model::{Model, Prompter};
pub use self::order::{Job, Order};
pub use self::preview::Preview;
pub use self::session::Session;

/// For a program that cannot be started again as it is, such as Python: see [`isolate_drivers`].
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub mod drivers {
    pub use m3_hardware::child::{answer, start_with};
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

/// What users must be told of a family's real model.
pub fn licence(family: Family) -> &'static str {
    match family {
        Family::Music3 => "Made with MiniMax-Music3, under the MiniMax-Music3 Community License.",
        Family::Higgs => {
            "Built with Higgs TTS 3 licensed from Boson AI USA, Inc., for research and non-commercial use only."
        }
    }
}

/// The variant of a package that some options come to. With none, the one that was converted last.
fn variant_in<'a>(dir: &Path, options: &'a Options) -> Option<&'a str> {
    let is_there = |name: &&String| variants(dir).is_ok_and(|names| names.contains(name));
    options.variant.as_ref().or_else(|| options.preferred_variant.as_ref().filter(is_there)).map(String::as_str)
}

/// An error for a listener to stop a request with. `error.is::<Cancelled>()` tells it from a failure.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("cancelled")]
pub struct Cancelled;
