//! A model that is loaded when it is needed, and that tasks take turns on.

use std::path::{self, PathBuf};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread;

use anyhow::{Result, bail, ensure};
use m3::internal::{Family, demo, locate_to_run, terminal};
use m3::order::fields::{self, Fault, Object};
use m3::order::{self, Arithmetic, SongOrder, SpeechOrder, events};
use m3::speech::{self, Speaker, Voice, Voices};
use m3::{Backend, DitArithmetic, Event, Kind, KvType, Message, Model, Options, Precision};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::save::{MadeSong, MadeSpeech};
use crate::task::{Outbox, PATIENCE, Task, is_forked};
use crate::{as_keyword, floats};

/// The keywords of `Model` and `Speaker`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keywords {
    demo: bool,
    voices: Option<PathBuf>,
    variant: Option<String>,
    no_download: bool,
    backend: Option<String>,
    precision: Option<Arithmetic>,
    dit_arithmetic: DitArithmetic,
    kv_type: KvType,
    threads: Option<usize>,
    device: Option<usize>,
    flow_device: Option<usize>,
    memory_limit: Option<Value>,
}

impl Keywords {
    fn options(&self) -> Result<Options> {
        let size = |size: &Value| {
            let bytes = terminal::parse_size(&size.as_str().map_or_else(|| size.to_string(), Into::into));
            bytes.map_err(|why| Fault::new("memory_limit", format!("memory_limit: {why}")))
        };
        let threads = Fault::new("threads", "threads must be from 1 to 1024");
        ensure!(self.threads.is_none_or(|count| (1..=1024).contains(&count)), threads);
        let mut options = Options::default();
        options.backend = match self.backend.as_deref() {
            None | Some("auto") => Backend::Auto,
            Some("cpu") => Backend::Cpu,
            Some("cuda") => Backend::Cuda,
            Some("wgpu") => Backend::Wgpu,
            Some(_) => bail!(Fault::new("backend", "backend must be one of: auto, cpu, cuda, wgpu")),
        };
        options.variant = self.variant.clone();
        options.no_download = self.no_download;
        options.precision = self.precision.map(Into::into).unwrap_or_default();
        options.dit_arithmetic = self.dit_arithmetic;
        options.kv_type = self.kv_type;
        options.threads = self.threads;
        options.device = self.device;
        options.flow_device = self.flow_device;
        options.memory_limit = self.memory_limit.as_ref().map(size).transpose()?;
        Ok(options)
    }
}

enum Loaded {
    Songs(Box<Model>),
    Speech(Box<Speaker>),
}

#[derive(Default)]
struct State {
    speaks: bool,
    dir: PathBuf,
    options: Options,
    voices: Voices,
    loaded: Option<Loaded>,
    /// The demo's package lasts as long as its folder is held.
    demo: Option<TempDir>,
}

impl State {
    /// Paths are made absolute, as the model may be loaded again after a `chdir`.
    fn locate(&mut self, model: Option<PathBuf>, keywords: &Keywords, outbox: &Outbox) -> Result<()> {
        let both = Fault::new("demo", "give a model or demo=True, not both");
        ensure!(!keywords.demo || model.is_none(), both);
        self.options = keywords.options()?;
        if let Some(folder) = &keywords.voices {
            self.voices = Voices::open(path::absolute(folder)?)?;
        }
        self.demo = keywords.demo.then(if self.speaks { demo::speech_package } else { demo::package }).transpose()?;
        let name = self.demo.as_ref().map(|folder| folder.path().to_owned()).or(model);
        self.dir = path::absolute(match self.speaks {
            true => {
                Speaker::locate(name.unwrap_or_else(speech::default_model_dir), &mut self.options, outbox.loading())
            }
            false => {
                let name = name.unwrap_or_else(m3::default_model_dir);
                locate_to_run(&name, Some(Family::Music3), &mut self.options, outbox.loading())
            }
        }?)?;
        Ok(())
    }

    fn model(&mut self, outbox: &Outbox) -> Result<&mut Loaded> {
        let notify = |notice: &Message| outbox.notice(notice);
        let loaded = match self.loaded.take() {
            Some(loaded) => loaded,
            None if self.speaks => Loaded::Speech(Speaker::load_with(&self.dir, &self.options, notify)?.into()),
            None => Loaded::Songs(Model::load_with(&self.dir, &self.options, notify)?.into()),
        };
        Ok(self.loaded.insert(loaded))
    }

    fn make(&mut self, mut fields: Object, clip: Option<(Vec<f32>, u32)>, outbox: &Outbox) -> Result<()> {
        let (voices, precision) = (self.voices.clone(), self.options.precision);
        match self.model(outbox)? {
            Loaded::Songs(model) => sing(model, precision, SongOrder::read(fields)?, outbox),
            Loaded::Speech(speaker) => {
                let is_live = fields.remove("live") == Some(true.into());
                let voice = clip.map(|(samples, rate)| Voice::new(samples, rate)).transpose();
                let voice = voice.map_err(|error| error.context(Fault::new("voice_ref", "cannot use voice_ref")))?;
                let mut order = SpeechOrder::read(fields, &voices, voice)?;
                order.check(&speaker.prompter())?;
                order.request.live = is_live;
                speak(speaker, &order.request, outbox)
            }
        }
    }
}

fn sing(model: &mut Model, precision: Precision, order: SongOrder, outbox: &Outbox) -> Result<()> {
    if let Some(recipe) = order.source.as_ref().map(|source| &source.recipe) {
        let other = format!("the recipe was made with precision={}, so the samples will differ", recipe.precision);
        let other = (recipe.arithmetic() != precision).then(|| other.into());
        order::difference(model, recipe).or(other).iter().for_each(|notice| outbox.notice(notice));
    }
    let mut teller = events::SongTeller::default();
    let report = model.generate(&order.request, |event| {
        match event {
            Event::Audio { take, samples } => outbox.audio(take, samples),
            Event::Finished { take, song } => {
                song.messages.iter().for_each(|notice| outbox.notice(notice));
                let made = MadeSong {
                    recipe: song.recipe.to_json(),
                    lrc: song.lyrics.as_ref().map(ToString::to_string),
                    source: serde_json::to_string(&order.source)?,
                };
                outbox.send(json!({"event": "take", "take": take, "seed": song.recipe.seed, "made": made}));
            }
            _ => teller.tell(&event, as_keyword).into_iter().for_each(|said| outbox.send(said)),
        }
        outbox.ensure_wanted()
    });
    report.map(drop)
}

fn speak(speaker: &mut Speaker, request: &speech::Request, outbox: &Outbox) -> Result<()> {
    let mut recipe = String::new();
    let report = speaker.speak(request, |event| {
        match event {
            speech::Event::Audio(samples) => outbox.audio(0, samples),
            speech::Event::Recipe(lines) => recipe += lines,
            _ => events::of_speech(&event, as_keyword).into_iter().for_each(|said| outbox.send(said)),
        }
        outbox.ensure_wanted()
    })?;
    let made = MadeSpeech { recipe, speed: request.speed, pieces: report.pieces };
    outbox.send(json!({"event": "take", "take": 0, "seed": request.seed, "made": made}));
    Ok(())
}

/// [`load`](Self::load) comes first.
#[pyclass(frozen, module = "m3._native")]
pub struct Slot(Arc<Mutex<State>>);

impl Drop for Slot {
    fn drop(&mut self) {
        let state = std::mem::take(&mut self.0);
        if is_forked() {
            return std::mem::forget(state);
        }
        // Freeing a card's memory makes it the thread's current one, which on this thread is PyTorch's choice.
        let _ = thread::Builder::new().spawn(move || drop(state)).map(thread::JoinHandle::join);
    }
}

impl Slot {
    fn in_turn(&self, work: impl FnOnce(&mut State, &Outbox) -> Result<Value> + Send + 'static) -> PyResult<Task> {
        let state = self.0.clone();
        Task::spawn(Kind::Invalid, move |outbox| {
            let mut state = loop {
                match state.try_lock() {
                    Ok(held) => break held,
                    Err(TryLockError::WouldBlock) => outbox.ensure_wanted().map(|()| thread::sleep(PATIENCE))?,
                    // A panic may have left the model in any state.
                    Err(TryLockError::Poisoned(poisoned)) => {
                        poisoned.into_inner().loaded = None;
                        state.clear_poison();
                    }
                }
            };
            let outcome = work(&mut state, outbox);
            let is_stale = outcome.as_ref().is_err_and(|error| Message::kind_of(error) == Some(Kind::Overwritten));
            state.loaded.take_if(|_| is_stale);
            outcome
        })
    }
}

#[pymethods]
impl Slot {
    #[new]
    fn new(speaks: bool) -> Self {
        Self(Arc::new(State { speaks, ..State::default() }.into()))
    }

    /// The result is the variant, the back end, the device and the sample rate.
    fn load(&self, model: Option<PathBuf>, keywords: String) -> PyResult<Task> {
        self.in_turn(move |state, outbox| {
            state.locate(model, &fields::read(&fields::parse(keywords.as_bytes())?)?, outbox)?;
            let about = match state.model(outbox)? {
                Loaded::Songs(it) => json!([it.variant(), it.backend(), it.device(), it.sample_rate()]),
                Loaded::Speech(it) => json!([it.variant(), it.backend(), it.device(), it.sample_rate()]),
            };
            let toy = match state.model(outbox)? {
                Loaded::Songs(it) => it.toy_notice(),
                Loaded::Speech(it) => it.toy_notice(),
            };
            if let Some(notice) = toy {
                outbox.notice(&Message::from(notice));
            }
            // The same again after `unload`, whatever has been converted since.
            state.options.variant = about[0].as_str().map(Into::into);
            Ok(about)
        })
    }

    fn unload(&self) -> PyResult<Task> {
        self.in_turn(|state, _| {
            state.loaded = None;
            Ok(Value::Null)
        })
    }

    /// `clip` is a voice's mono samples, and their rate.
    fn make(&self, fields: String, clip: Option<(Vec<u8>, u32)>) -> PyResult<Task> {
        let clip = clip.map(|(bytes, rate)| (floats(&bytes), rate));
        self.in_turn(move |state, outbox| {
            state.make(fields::parse(fields.as_bytes())?, clip, outbox).map(|()| Value::Null)
        })
    }
}
