//! MiniMax Music 3, on a back end.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use m3_audio::Signal;
use m3_message::{Field, Kind, Message};
use m3_model::{Weights, package};
use m3_runtime::music3::{Engine, Probe, Tokenizer};

use crate::{Error, Event, Listener, Options, Plan, Preview, Prompt, Recipe, Report, Request, Result, SyncedLyrics};

/// The hashes that stored recipes have for the built-in toy's quantized files. The same tensors now have one more key.
const FORMER_TOY_FILES: [(&str, &str); 3] = [
    ("language_model_q8_0_slim.gguf", "38bb38749c6f5db1d4829c65b01d1b2d18cb7a33f7969a78c7024d2ddc581980"),
    ("rvq_depth_decoder_q8_0.gguf", "54e2b1c2718c49e694f1972bd257f1fe1c6e138b85e7950f32c860c2004458a9"),
    ("transformer_q8_0.gguf", "74a132c4b28e81b099894e08451e189275a05e28621ef30d6230384371122cef"),
];

/// One variant of the model, on its back end.
///
/// It can make any number of songs, one request or one batch at a time. Between them it keeps its weights, if they
/// fit, and what the next prompt may have in common with the last.
pub struct Model {
    dir: PathBuf,
    engine: Engine,
}

impl Model {
    /// Finds the package that `model` names, and sets `options.variant` to the variant to [`load`](Self::load).
    ///
    /// `model` is a folder, `OWNER/NAME[@REVISION][:VARIANT]`, or the address of a page on the hub. From the hub, one
    /// variant is fetched unless it is in the cache; with none named, the best that fits the device.
    #[cfg(feature = "hub")]
    pub fn locate(
        model: impl AsRef<Path>,
        options: &mut Options,
        listener: impl FnMut(crate::Loading),
    ) -> Result<PathBuf> {
        crate::locate::locate(model.as_ref(), Some(m3_model::Family::Music3), options, listener)
    }

    /// Opens a package and a back end. The weights go to the device when the first request needs them.
    pub fn load(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::load_with(dir, options, |_| ())
    }

    /// Does the same, and tells `notify` what the user should know, such as that a first run is checking the GPU.
    pub fn load_with(dir: impl AsRef<Path>, options: &Options, notify: impl FnMut(&Message)) -> Result<Self> {
        Self::load_for(dir, options, &Request::new("a song", crate::INSTRUMENTAL), notify)
    }

    /// Does the same for a known request, where the others count on one take of any length. Its shaders join the
    /// self-test, and [`Backend::Auto`](crate::Backend::Auto) passes over a wgpu adapter on which it does not fit.
    pub fn load_for(
        dir: impl AsRef<Path>,
        options: &Options,
        request: &Request,
        notify: impl FnMut(&Message),
    ) -> Result<Self> {
        let weights = package::open(dir.as_ref(), crate::variant_in(dir.as_ref(), options))?;
        Ok(Self { dir: dir.as_ref().into(), engine: open_engine(weights, options, request, notify)? })
    }

    /// The name of the variant that was opened.
    pub fn variant(&self) -> &str {
        self.engine.weights().name()
    }

    /// What to tell users in place of the real model's licence, if this is the built-in toy or a package made from it.
    pub fn toy_notice(&self) -> Option<&'static str> {
        m3_model::toy::notice(m3_model::Family::Music3, &self.engine.weights().configs().language_model)
    }

    /// `cpu`, `cuda` or `wgpu`.
    pub fn backend(&self) -> &'static str {
        self.engine.devices().compose.backend().name()
    }

    /// The processor or the cards, in words for the user.
    pub fn device(&self) -> String {
        self.engine.devices().description()
    }

    /// The samples a second of each of the audio's two channels.
    pub fn sample_rate(&self) -> u32 {
        self.engine.weights().configs().vocoder.sampling_rate as u32
    }

    /// The rate and the channels of its audio, for writing it to a file.
    pub fn signal(&self) -> Signal {
        Signal { sample_rate: self.sample_rate(), channels: 2 }
    }

    /// Whether these are the weights that made a song. With any others, its replay sounds a little different.
    pub fn made(&self, recipe: &Recipe) -> bool {
        let is_toy = self.toy_notice().is_some() && self.engine.weights().name() == recipe.variant;
        let was = |name: &str, hash: &str| is_toy && FORMER_TOY_FILES.contains(&(name, hash));
        // A file may have been renamed since.
        self.engine.weights().files().all(|file| match &file.sha256 {
            Some(own) => recipe.files.values().flatten().any(|hash| hash == own || was(&file.name, hash)),
            None => recipe.files.get(&file.name) == Some(&None),
        })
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

    /// The same, with the time that it would take.
    pub fn preview(&self, request: &Request) -> Result<Preview> {
        Preview::new(&self.engine, request, None)
    }

    /// Fails as [`generate`](Self::generate) would if a request does not fit in memory, naming what would.
    pub fn ensure_fits(&self, request: &Request) -> Result<()> {
        self.engine.ensure_fits(request).map_err(|error| self.with_variants_that_fit(error, request))
    }

    /// Makes a request's songs.
    ///
    /// `listener` is called on this thread, at least once for each frame and each denoising step. If it returns an
    /// error, such as [`Cancelled`](crate::Cancelled), the work stops and that error is returned. The model stays usable
    /// after any error but [`Kind::Overwritten`], unless [`check`](Self::check) fails.
    pub fn generate(&mut self, request: &Request, mut listener: impl FnMut(Event) -> Result<()>) -> Result<Report> {
        let report = self.engine.generate(request, Probe::default(), &mut listener);
        report.map_err(|error| self.with_variants_that_fit(error, request))
    }

    fn with_variants_that_fit(&self, error: Error, request: &Request) -> Error {
        let Some(refusal) = error.downcast_ref::<Message>().filter(|it| it.kind() == Kind::DoesNotFit) else {
            return error;
        };
        let plan =
            |name| Engine::new(package::open(&self.dir, Some(name))?, self.engine.devices().clone())?.plan(request);
        let variants = package::variants(&self.dir).unwrap_or_default();
        let fitting = Vec::from_iter(
            variants.iter().map(String::as_str).filter(|name| plan(name).is_ok_and(|it| it.residency.is_some())),
        );
        match fitting.is_empty() {
            true => error,
            false => refusal.clone().then("; ").then((Field::Variant, fitting.join(" or "))).then(" would fit").into(),
        }
    }

    /// Times the lines of a finished song, without rendering it. `listener` hears its progress, and can cancel it.
    pub fn sync_lyrics(
        &mut self,
        recipe: &Recipe,
        mut listener: impl FnMut(Event) -> Result<()>,
    ) -> Result<SyncedLyrics> {
        self.engine.sync_lyrics(recipe, &mut listener)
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

/// For m3's own measuring tools. The engine is not part of the stable API.
impl AsMut<Engine> for Model {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// Puts some weights on the back end that `options` come to for a request.
pub(crate) fn open_engine(
    weights: Weights,
    options: &Options,
    request: &Request,
    notify: impl FnMut(&Message),
) -> Result<Engine> {
    let tokenizer = Arc::new(Tokenizer::load(&weights)?);
    let on = |devices| Engine::with_tokenizer(tokenizer.clone(), weights.clone(), devices);
    m3_hardware::open_devices_for(options, |devices| on(devices).ensure_fits(request), notify).map(on)
}

/// A model's tokenizer. Clones are cheap.
#[derive(Clone)]
pub struct Prompter(Arc<Tokenizer>);

impl Prompter {
    /// A request's text as the model will see it.
    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.0.prompt(&request.caption, &request.lyrics, request.literal_lyrics)
    }
}
