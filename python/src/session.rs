//! A model that is loaded when it is needed, and that tasks take turns on.

use std::path::{self, PathBuf};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread;

use anyhow::{Context, Result, ensure};
use m3::order::json::{self, Fault, Object};
use m3::order::{Content, Work};
use m3::session::{Event, ModelName, Package, Part, answers};
use m3::speech::{Voice, Voices};
use m3::{Family, Kind, Message, Order};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::save::Made;
use crate::task::{Outbox, PATIENCE, Task, is_forked};
use crate::{as_keyword, floats};

#[derive(Default)]
struct State {
    session: Option<m3::Session>,
    voices: Voices,
}

impl State {
    fn open(&mut self, family: Family, model: Option<PathBuf>, mut keywords: Object, outbox: &Outbox) -> Result<Value> {
        let is_demo = keywords.get("demo") == Some(&true.into());
        ensure!(!is_demo || model.is_none(), Fault::new("demo", "give a model or demo=True, not both"));
        let name =
            if is_demo { ModelName::Demo } else { model.as_deref().map_or(ModelName::Default, ModelName::Named) };
        let load = json::read(&keywords)?;
        // Paths are made absolute, as they are read again later, perhaps after a `chdir`.
        if let Some(folder) = json::take_text(&mut keywords, "voices")? {
            self.voices = Voices::open(path::absolute(folder)?)?;
        }
        let mut package = Package::find(name, Some(family), &load, outbox.loading())?;
        package.dir = path::absolute(&package.dir)?;
        let session = self.session.insert(m3::Session::open(package, |notice| outbox.notice(notice))?);
        if let Some(notice) = session.package().toy_notice() {
            outbox.notice(&Message::from(notice));
        }
        Ok(json!(session.loaded().map(|model| model.about())))
    }

    fn make(&mut self, mut fields: Object, clip: Option<(Vec<f32>, u32)>, outbox: &Outbox) -> Result<()> {
        let session = self.session.as_mut().context("no model is open")?;
        let is_live = fields.remove("live") == Some(true.into());
        let mut order = Order::read(session.package().family, fields, &self.voices)?;
        if let (Content::Speech(speech), Some((samples, rate))) = (&mut order.content, clip) {
            speech.clip = Some(Voice::new(samples, rate).context(Fault::new("voice_ref", "cannot use voice_ref"))?);
        }
        let mut job = session.package().resolve(order)?;
        if let Work::Speech(request) = &mut job.work {
            request.live = is_live;
        }
        let mut lines = String::new();
        let summary = session.run(&job, |event| {
            match event {
                Event::Take(take, Part::Audio(samples)) => outbox.audio(take, samples),
                Event::Take(_, Part::Lines(more)) => lines += more,
                Event::Take(number, Part::Finished(take)) => {
                    take.warnings.iter().for_each(|notice| outbox.notice(notice));
                    let made = Made::new(&job, take, std::mem::take(&mut lines))?;
                    outbox.send(json!({"event": "take", "take": number, "seed": take.seed, "made": made}));
                }
                _ => answers::event(event, as_keyword).map_or((), |answer| outbox.send(answer)),
            }
            outbox.ensure_wanted()
        });
        summary.map(drop)
    }

    fn unload(&mut self) {
        if let Some(session) = &mut self.session {
            session.unload();
        }
    }
}

/// [`load`](Self::load) comes first.
#[pyclass(frozen, module = "m3._native")]
pub struct Session(Arc<Mutex<State>>);

impl Drop for Session {
    fn drop(&mut self) {
        let state = std::mem::take(&mut self.0);
        if is_forked() {
            return std::mem::forget(state);
        }
        // Freeing a card's memory makes it the thread's current one, which on this thread is PyTorch's choice.
        let _ = thread::Builder::new().spawn(move || drop(state)).map(thread::JoinHandle::join);
    }
}

impl Session {
    fn in_turn(&self, work: impl FnOnce(&mut State, &Outbox) -> Result<Value> + Send + 'static) -> PyResult<Task> {
        let state = self.0.clone();
        Task::spawn(Kind::Invalid, move |outbox| {
            let mut state = loop {
                match state.try_lock() {
                    Ok(held) => break held,
                    Err(TryLockError::WouldBlock) => outbox.ensure_wanted().map(|()| thread::sleep(PATIENCE))?,
                    // A panic may have left the model in any state.
                    Err(TryLockError::Poisoned(poisoned)) => {
                        poisoned.into_inner().unload();
                        state.clear_poison();
                    }
                }
            };
            let outcome = work(&mut state, outbox);
            if outcome.as_ref().is_err_and(|error| Message::kind_of(error) == Some(Kind::Overwritten)) {
                state.unload();
            }
            outcome
        })
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    /// The result has the variant, the back end, the device and the sample rate.
    fn load(&self, speaks: bool, model: Option<PathBuf>, keywords: String) -> PyResult<Task> {
        let family = if speaks { Family::Higgs } else { Family::Music3 };
        self.in_turn(move |state, outbox| state.open(family, model, json::parse(keywords.as_bytes())?, outbox))
    }

    fn unload(&self) -> PyResult<Task> {
        self.in_turn(|state, _| {
            state.unload();
            Ok(Value::Null)
        })
    }

    /// `clip` is a voice's mono samples, and their rate.
    fn make(&self, fields: String, clip: Option<(Vec<u8>, u32)>) -> PyResult<Task> {
        let clip = clip.map(|(bytes, rate)| (floats(&bytes), rate));
        self.in_turn(move |state, outbox| {
            state.make(json::parse(fields.as_bytes())?, clip, outbox).map(|()| Value::Null)
        })
    }
}
