//! Higgs Audio, on a back end.

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use m3_audio::Signal;
use m3_message::{Field, Message, message};
use m3_model::{Family, package};
use m3_runtime::higgs::{Engine, Event, Listener, Probe, Recipe, Report, Request, Tokenizer};
use m3_runtime::music3::Devices;

use crate::{Options, Result};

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
    ) -> Result<std::path::PathBuf> {
        crate::locate::locate(model.as_ref(), Some(Family::Higgs), options, listener)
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
        let weights = package::open_higgs(dir.as_ref(), crate::variant_in(dir.as_ref(), options))?;
        ensure!(
            options.flow_device.is_none(),
            message!(Invalid, "speech runs on one GPU; leave out ", Field::FlowDevice)
        );
        let tokenizer = Arc::new(Tokenizer::load(&weights)?);
        let on = |devices: Devices| {
            Engine::with_tokenizer(tokenizer.clone(), weights.clone(), devices.compose, options.memory_limit)
                .with_kv_type(options.kv_type)
        };
        let devices = m3_hardware::open_devices_for(options, |devices| on(devices).ensure_fits(request), notify)?;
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

    pub(crate) fn beside(&mut self, running: &[&Request]) -> Result<Self> {
        self.engine.beside(running).map(|engine| Self { engine })
    }

    pub(crate) fn fits(&self, request: &Request) -> bool {
        self.engine.ensure_fits(request).is_ok()
    }

    /// Whether a recipe was begun by a request that differs from this one in nothing but its seed or its speed, and whether
    /// it was begun with these weights and this arithmetic.
    pub fn likeness(&self, recipe: &Recipe, request: &Request) -> Result<(bool, bool)> {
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

    /// The same, but it fails if there are none.
    pub fn pieces_to_say(&self, request: &Request) -> Result<Vec<String>> {
        let pieces = self.pieces(request)?;
        ensure!(
            !pieces.is_empty(),
            message!(Invalid, "the text has no words; give something to say").about(Field::Text)
        );
        Ok(pieces)
    }

    /// The model's control tags, such as `<|emotion:elation|>`.
    pub fn tags(&self) -> Vec<&str> {
        self.0.tags().collect()
    }
}
