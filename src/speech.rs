//! Turns text into speech with Higgs Audio v3, in any voice or in that of a recording.
//!
//! The model is for research and non-commercial use, and cloning a voice needs the speaker's consent.
//!
//! [`SpeechFiles`] saves the audio, and beside it a [`Recipe`] from which speech that was stopped goes on.
//!
//! ```no_run
//! use m3::Options;
//! use m3::speech::{Request, Speaker, SpeechFiles, Voice};
//!
//! m3::isolate_drivers();
//! let mut speaker = Speaker::load(m3::speech::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Good morning.");
//! request.voice = Some(Voice::read("me.m4a")?);
//! request.live = false;
//!
//! let mut files = SpeechFiles::create("morning.wav", Default::default(), speaker.signal(), &request)?;
//! speaker.speak(&request, |event| files.write(&event))?;
//! files.finish()?;
//! # Ok::<(), m3::Error>(())
//! ```

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::ensure;
use m3_message::{Field, Message, message};
use m3_model::{Family, folders, package};
use m3_runtime::higgs::{Engine, Probe, Tokenizer};
pub use m3_runtime::higgs::{
    Event, Listener, Overrides, Piece, Recipe, Report, Request, SpeechFiles, Times, Voice, Voices,
};
use m3_runtime::music3::Devices;

use crate::audio::Signal;
use crate::{Options, Result};

/// Where `m3-convert` writes Higgs Audio unless told otherwise.
pub fn default_model_dir() -> PathBuf {
    folders::package(Family::Higgs)
}

/// One variant of the model, on its back end.
///
/// Between requests it keeps its weights, the codes of recent clips, and the keys and values of the last few voices.
pub struct Speaker {
    engine: Engine,
}

impl Speaker {
    /// Does for speech what [`Model::locate`](crate::Model::locate) does for songs.
    #[cfg(feature = "hub")]
    pub fn locate(
        model: impl AsRef<Path>,
        options: &mut Options,
        listener: impl FnMut(crate::Loading),
    ) -> Result<PathBuf> {
        crate::internal::locate(model.as_ref(), Some(Family::Higgs), options, listener)
    }

    /// Opens a package and a back end. The weights go to the device when the first request needs them.
    pub fn load(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::load_with(dir, options, |_| ())
    }

    /// Does the same, and tells `notify` what the user should know.
    pub fn load_with(dir: impl AsRef<Path>, options: &Options, notify: impl FnMut(&Message)) -> Result<Self> {
        Self::load_for(dir, options, &Request::new("Hello."), notify)
    }

    /// Does the same for a known request, as [`Model::load_for`](crate::Model::load_for) does.
    pub fn load_for(
        dir: impl AsRef<Path>,
        options: &Options,
        request: &Request,
        notify: impl FnMut(&Message),
    ) -> Result<Self> {
        let weights = package::open_higgs(dir.as_ref(), options.variant_in(dir.as_ref()))?;
        ensure!(
            options.flow_device.is_none(),
            message!(Invalid, "speech runs on one GPU; leave out ", Field::FlowDevice)
        );
        let tokenizer = Arc::new(Tokenizer::load(&weights)?);
        let on = |devices: Devices| {
            Engine::with_tokenizer(tokenizer.clone(), weights.clone(), devices.compose, options.memory_limit)
                .with_kv_type(options.kv_type)
        };
        let devices = options.open_devices_for(|devices| on(devices).ensure_fits(request), notify)?;
        Ok(Self { engine: on(devices) })
    }

    /// The name of the variant that was opened.
    pub fn variant(&self) -> &str {
        self.engine.weights().name()
    }

    /// Does for speech what [`Model::toy_notice`](crate::Model::toy_notice) does for songs.
    pub fn toy_notice(&self) -> Option<&'static str> {
        m3_model::toy::notice(Family::Higgs, &self.engine.weights().configs().language_model)
    }

    /// `cpu`, `cuda` or `wgpu`.
    pub fn backend(&self) -> &'static str {
        self.engine.device().backend().name()
    }

    /// The samples a second of the audio, which is mono.
    pub fn sample_rate(&self) -> u32 {
        self.engine.weights().configs().codec.sample_rate as u32
    }

    /// The rate and the channel of its audio, for writing it to a file.
    pub fn signal(&self) -> Signal {
        Signal { sample_rate: self.sample_rate(), channels: 1 }
    }

    /// The processor or the card, in words for the user.
    pub fn device(&self) -> String {
        self.engine.device().backend().description()
    }

    /// For checking requests on other threads while the speaker is busy.
    pub fn prompter(&self) -> Prompter {
        Prompter(self.engine.tokenizer().clone())
    }

    /// Fails if a GPU has had a fault, after which its driver refuses all work until the process ends.
    pub fn check(&self) -> Result<()> {
        self.engine.device().finish()
    }

    /// Speaks a request's text. The samples depend on the request alone, and not on those before it.
    ///
    /// `listener` is called on this thread, at least once for every few rows. If it returns an error, such as
    /// [`Cancelled`](crate::Cancelled), the work stops and that error is returned. The speaker stays usable.
    pub fn speak(&mut self, request: &Request, mut listener: impl FnMut(Event) -> Result<()>) -> Result<Report> {
        self.engine.speak(request, Probe::default(), &mut listener)
    }

    /// Speaks several requests with one pass over the weights for each row. Each gets the samples that it has alone, and
    /// its outcome as soon as it is over.
    pub fn speak_batch(&mut self, requests: &mut [(Request, impl Listener)]) {
        let requests = requests.iter_mut().map(|(request, listener)| (&*request, listener as &mut dyn Listener));
        self.engine.speak_batch(requests.collect(), Probe::default());
    }

    /// Whether these weights and this arithmetic began a recipe, for a request that differs from this one in nothing but
    /// its seed or its speed.
    pub fn began(&self, recipe: &Recipe, request: &Request) -> Result<bool> {
        Ok(self.likeness(recipe, request)? == (true, true))
    }

    /// The two halves of that: whether the request is the recipe's, and whether the weights and the arithmetic are.
    pub(crate) fn likeness(&self, recipe: &Recipe, request: &Request) -> Result<(bool, bool)> {
        self.engine.likeness(recipe, request)
    }
}

/// A speaker's tokenizer. Clones are cheap.
#[derive(Clone)]
pub struct Prompter(Arc<Tokenizer>);

impl Prompter {
    /// Checks a request and its control tags, and gives the pieces that its text is spoken in.
    pub fn pieces(&self, request: &Request) -> Result<Vec<String>> {
        self.0.pieces(request)
    }

    /// The model's control tags, such as `<|emotion:elation|>`.
    pub fn tags(&self) -> Vec<&str> {
        self.0.tags().collect()
    }
}
