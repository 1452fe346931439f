//! Work on a thread of its own, which never touches the interpreter. Python waits for its events without the GIL, and
//! so can answer Ctrl-C at once.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Result, anyhow, ensure};
use m3::session::answers;
use m3::{Cancelled, Kind, Loading, Message};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::as_keyword;

/// How long a wait goes on before it looks for a signal, or for the wish to stop.
pub const PATIENCE: Duration = Duration::from_millis(20);
/// As a program's main thread has.
const STACK_BYTES: usize = 8 << 20;

const FORKED: &str = "m3 cannot be used after a fork of a process that has used it; start processes with \
                      multiprocessing.get_context(\"spawn\")";

/// A fork copies neither the thread pools' threads nor a GPU's context, so any work would wait for ever.
pub fn is_forked() -> bool {
    static FIRST_USER: LazyLock<u32> = LazyLock::new(process::id);
    *FIRST_USER != process::id()
}

/// JSON, and the bytes of any samples.
type Event = (String, Vec<u8>);

/// The worker's end. It never blocks, so a reader that has paused cannot keep a model from other callers.
pub struct Outbox {
    sender: Sender<Event>,
    is_stopped: Arc<AtomicBool>,
}

impl Outbox {
    pub fn ensure_wanted(&self) -> Result<()> {
        ensure!(!self.is_stopped.load(Relaxed), Cancelled);
        Ok(())
    }

    fn send_with(&self, event: Value, bytes: Vec<u8>) {
        // With no reader, the task has been stopped, which the work learns from `ensure_wanted`.
        let _ = self.sender.send((event.to_string(), bytes));
    }

    pub fn send(&self, event: Value) {
        self.send_with(event, Vec::new());
    }

    pub fn audio(&self, take: usize, samples: &[f32]) {
        self.send_with(
            json!({"event": "audio", "take": take}),
            samples.iter().flat_map(|it| it.to_ne_bytes()).collect(),
        );
    }

    pub fn notice(&self, notice: &Message) {
        self.send(answers::notice(notice, as_keyword));
    }

    /// Passes on a download or a conversion. Their listeners cannot fail, so this stops them by unwinding, which leaves
    /// what a kill would: files that the next run goes on from.
    pub fn loading(&self) -> impl FnMut(Loading) + Send {
        let (mut stage, mut done, mut total) = ("fetch", 0, 0);
        move |event| {
            if self.ensure_wanted().is_err() {
                panic::resume_unwind(Box::new(Cancelled));
            }
            match event {
                Loading::Notice(notice) | Loading::Warning(notice) => return self.notice(&notice),
                Loading::Begin { task, bytes } => {
                    stage = if task == "Fetching" { "fetch" } else { "convert" };
                    (done, total) = (0, bytes);
                }
                Loading::Advance { bytes, .. } if total > 0 => done += bytes,
                _ => return,
            }
            self.send(answers::progress(stage, done, total, Some(done as f64 / total as f64), None));
        }
    }
}

/// Its last event is a `result` or an `error`.
#[pyclass(frozen, weakref, module = "m3._native")]
pub struct Task {
    events: Mutex<Receiver<Event>>,
    is_stopped: Arc<AtomicBool>,
}

impl Task {
    /// `kind` is for an error that has none of its own.
    pub fn spawn(kind: Kind, work: impl FnOnce(&Outbox) -> Result<Value> + Send + 'static) -> PyResult<Self> {
        let (sender, events) = mpsc::channel();
        let is_stopped = Arc::<AtomicBool>::default();
        let outbox = Outbox { sender, is_stopped: is_stopped.clone() };
        let task = Self { events: events.into(), is_stopped };
        if is_forked() {
            outbox.send(answers::error(&anyhow!(FORKED), Kind::Backend, as_keyword));
            return Ok(task);
        }
        thread::Builder::new().name("m3".into()).stack_size(STACK_BYTES).spawn(move || {
            outbox.send(match panic::catch_unwind(AssertUnwindSafe(|| work(&outbox))) {
                Ok(Ok(result)) => json!({"event": "result", "result": result}),
                Ok(Err(error)) => answers::error(&error, kind, as_keyword),
                Err(_) => answers::error(&anyhow!("m3 panicked, which is a bug"), Kind::Other, as_keyword),
            })
        })?;
        Ok(task)
    }
}

#[pymethods]
impl Task {
    /// Waits for an event. None once the work has ended.
    fn next(&self, py: Python) -> PyResult<Option<Event>> {
        loop {
            match py.detach(|| self.events.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(PATIENCE)) {
                Ok(event) => return Ok(Some(event)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            }
        }
    }

    /// Has the work end after its step, with an error.
    fn cancel(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Does the same and waits for it, unless Ctrl-C comes again.
    fn stop(&self, py: Python) -> PyResult<()> {
        self.cancel();
        while self.next(py)?.is_some() {}
        Ok(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.cancel();
    }
}
