//! Turns a caption and lyrics into a song with MiniMax Music 3, on CUDA or the CPU.
//!
//! [`Model::load`] opens a package that `m3-convert` wrote. [`Model::generate`] makes the song and hands its progress
//! and its audio to a listener, which can cancel it by returning an error.
//!
//! ```no_run
//! use m3::{Event, Model, Options, Request};
//!
//! let mut model = Model::load(m3::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Slow indie folk, warm female vocal", "[verse]\nPaper boats along the gutter");
//! request.settings.duration = Some(30.0);
//!
//! let mut audio = Vec::new();
//! model.generate(&request, |event| {
//!     if let Event::Audio { samples, .. } = event {
//!         audio.extend_from_slice(samples);
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), m3::Error>(())
//! ```
//!
//! [`speech`] does the same for text to speech.
//!
//! What this page documents stays compatible in later releases. The crates behind it are internal.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod hardware;
#[doc(hidden)]
pub mod internal;
pub mod speech;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use anyhow::{Error, Result};
pub use hardware::{Backend, Options};
pub use m3_kernels::Precision;
pub use m3_quant::package::default_dir as default_model_dir;
pub use m3_runtime::music3::text::INSTRUMENTAL;
use m3_runtime::music3::{Engine, Probe, Tokenizer};
pub use m3_runtime::music3::{
    Event, Listener, Plan, Preset, Prompt, Recipe, Report, Request, Residency, Settings, Song, Stage, StopReason, Times,
};

/// One variant of the model, on its back end.
///
/// It can make any number of songs, one request or one batch at a time. Between them it keeps its weights, if they
/// fit, and what the next prompt may have in common with the last.
pub struct Model {
    engine: Engine,
}

impl Model {
    /// Opens a package and a back end. The weights go to the device when the first request needs them.
    pub fn load(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let weights = m3_convert::open(dir.as_ref(), options.variant.as_deref())?;
        Ok(Self { engine: Engine::new(weights, options.open_devices(&mut |_| ())?)? })
    }

    /// The name of the variant that was opened.
    pub fn variant(&self) -> &str {
        self.engine.weights().name()
    }

    /// `cpu` or `cuda`.
    pub fn backend(&self) -> &'static str {
        self.engine.devices().compose.backend().name()
    }

    /// The samples a second of each of the audio's two channels.
    pub fn sample_rate(&self) -> u32 {
        self.engine.weights().configs().vocoder.sampling_rate as u32
    }

    /// A request's text as the model will see it.
    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.engine.prompt(request)
    }

    /// Does what [`prompt`](Self::prompt) does, for other threads while the model is busy.
    pub fn prompter(&self) -> Prompter {
        Prompter(self.engine.tokenizer().clone())
    }

    /// The memory that a request needs, and whether it fits. Allocates nothing on the device.
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        self.engine.plan(request)
    }

    /// Makes a request's songs.
    ///
    /// `listener` is called on this thread, at least once for each frame and each denoising step. If it returns an
    /// error, such as [`Cancelled`], the work stops and that error is returned. The model stays usable after any error,
    /// unless [`check`](Self::check) fails.
    pub fn generate(&mut self, request: &Request, mut listener: impl FnMut(Event) -> Result<()>) -> Result<Report> {
        self.engine.generate(request, Probe::default(), &mut listener)
    }

    /// Fails if a GPU has had a fault, after which its driver refuses all work until the process ends.
    pub fn check(&self) -> Result<()> {
        let devices = self.engine.devices();
        devices.compose.finish().and(devices.render.finish())
    }

    /// The memory that some requests need as one batch, and whether it fits.
    pub fn plan_batch<'a>(&self, requests: impl IntoIterator<Item = &'a Request>) -> Result<Plan> {
        self.engine.plan_batch(requests)
    }

    /// Makes several requests' songs, composing them all in one pass over the weights.
    ///
    /// Each request gives the samples that it gives alone, bit for bit, and ends, fails or is cancelled by itself.
    /// Listeners are called on this thread. If the batch does not fit in memory, all its requests fail: ask
    /// [`plan_batch`](Self::plan_batch) first.
    pub fn generate_batch(&mut self, batch: &mut [(Request, impl Listener)]) {
        self.engine.generate_batch(batch);
    }
}

/// A model's tokenizer. Clones are cheap.
#[derive(Clone)]
pub struct Prompter(Arc<Tokenizer>);

impl Prompter {
    /// A request's text as the model will see it.
    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.0.prompt(&request.caption, &request.lyrics)
    }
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
