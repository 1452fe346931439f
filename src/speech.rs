//! Turns text into speech with Higgs Audio v3, in any voice or in that of a recording.
//!
//! The model is for research and non-commercial use, and cloning a voice needs the speaker's consent.
//!
//! ```no_run
//! use m3::Options;
//! use m3::speech::{Event, Request, Speaker, Voice};
//!
//! let mut speaker = Speaker::load(m3::speech::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Good morning.");
//! request.voice = Some(Voice::decode(std::fs::read("me.wav")?)?);
//!
//! let mut audio = Vec::new();
//! speaker.speak(&request, |event| {
//!     if let Event::Audio(samples) = event {
//!         audio.extend_from_slice(samples);
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), m3::Error>(())
//! ```

use std::path::{Path, PathBuf};

use anyhow::ensure;
use m3_quant::Family;
use m3_runtime::higgs::{Engine, Probe};
pub use m3_runtime::higgs::{Event, Piece, Report, Request, Times, Voice};

use crate::{Options, Result};

/// Where `m3-convert` writes Higgs Audio unless told otherwise.
pub fn default_model_dir() -> PathBuf {
    m3_quant::package::default_dir_of(Family::Higgs)
}

/// One variant of the model, on its back end.
///
/// Between requests it keeps its weights, the codes of recent clips, and the keys and values of the last voice.
pub struct Speaker {
    engine: Engine,
}

impl Speaker {
    /// Opens a package and a back end. The weights go to the device when the first request needs them.
    pub fn load(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::on(m3_convert::open_higgs(dir.as_ref(), options.variant.as_deref())?, options, &mut |_| ())
    }

    #[doc(hidden)]
    pub fn on(weights: m3_quant::higgs::Weights, options: &Options, notify: &mut dyn FnMut(&str)) -> Result<Self> {
        ensure!(options.flow_device.is_none(), "speech runs on one GPU; leave out --flow-device");
        Ok(Self { engine: Engine::new(weights, options.open_devices(notify)?.compose, options.memory_limit)? })
    }

    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The name of the variant that was opened.
    pub fn variant(&self) -> &str {
        self.engine.weights().name()
    }

    /// `cpu` or `cuda`.
    pub fn backend(&self) -> &'static str {
        self.engine.device().backend().name()
    }

    /// The samples a second of the audio, which is mono.
    pub fn sample_rate(&self) -> u32 {
        self.engine.weights().configs().codec.sample_rate as u32
    }

    /// Speaks a request's text. The samples depend on the request alone, and not on those before it.
    ///
    /// `listener` is called on this thread, at least once for every few rows. If it returns an error, such as
    /// [`Cancelled`](crate::Cancelled), the work stops and that error is returned. The speaker stays usable.
    pub fn speak(&mut self, request: &Request, mut listener: impl FnMut(Event) -> Result<()>) -> Result<Report> {
        self.engine.speak(request, Probe::default(), &mut listener)
    }
}
