//! One job: its folder, its state, and those who watch it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use m3_quant::atomic;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::lock;
use super::metrics::{self, Metrics};
use super::record::{Record, Status};
use super::tape::Tape;
use crate::say;

pub const RECORD_FILE: &str = "job.json";
/// The recipe that a job replays or continues.
pub const SOURCE_FILE: &str = "source.json";
/// Marks a folder that goes once nothing uses it, or at the next start.
pub const DISCARD_FILE: &str = "discard";

/// What all jobs report to.
#[derive(Default)]
pub struct Bulletin {
    pub metrics: Metrics,
    /// Rings when any job changes, comes or goes.
    pub bell: watch::Sender<()>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
    pub seconds_left: Option<f64>,
}

pub struct State {
    pub record: Record,
    /// By stage.
    pub progress: BTreeMap<&'static str, Progress>,
    /// For each take that is still to be finished.
    pub tapes: Vec<Option<Tape>>,
    /// Counts the changes.
    pub revision: u64,
}

pub struct Job {
    pub id: String,
    pub folder: PathBuf,
    state: watch::Sender<State>,
    /// Held from reading the record to publishing it, so that readers of the state never wait for the disk.
    saving: Mutex<()>,
    discarded: AtomicBool,
    bulletin: Arc<Bulletin>,
}

impl Job {
    pub fn new(id: String, folder: PathBuf, record: Record, bulletin: Arc<Bulletin>) -> Self {
        let is_open = !record.status.is_over();
        if is_open {
            bulletin.metrics.add(metrics::ACCEPTED, "", 1.0);
            bulletin.metrics.add(metrics::OPEN, record.status.name(), 1.0);
        }
        let tapes = record.takes.iter().map(|take| (is_open && !take.done).then(Tape::default)).collect();
        let state = watch::Sender::new(State { record, progress: BTreeMap::new(), tapes, revision: 0 });
        let discarded = folder.join(DISCARD_FILE).exists().into();
        Self { id, folder, state, saving: Mutex::default(), discarded, bulletin }
    }

    pub fn look<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.borrow())
    }

    pub fn watch(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub fn status(&self) -> Status {
        self.look(|state| state.record.status)
    }

    pub fn metrics(&self) -> &Metrics {
        &self.bulletin.metrics
    }

    /// The job as clients see it.
    pub fn view(&self) -> Value {
        self.look(|state| {
            let mut view = json!(state.record);
            (view["id"], view["progress"]) = (json!(self.id), json!(state.progress));
            view["revision"] = json!(state.revision);
            view
        })
    }

    /// One of the files of a take, which counts from 0.
    pub fn file(&self, take: usize, extension: &str) -> PathBuf {
        self.folder.join(format!("take_{:02}.{extension}", take + 1))
    }

    pub fn audio_file(&self, take: usize) -> PathBuf {
        self.look(|state| self.file(take, state.record.request.extension()))
    }

    /// A change that need not outlive the process.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            state.revision += 1;
        });
        self.bulletin.bell.send_replace(());
    }

    /// A change that is on disk before anybody hears of it. A job that is over stays as it is, and one that cannot be
    /// saved fails.
    pub fn save(&self, change: impl FnOnce(&mut Record)) {
        let _saving = lock(&self.saving);
        let mut record = self.look(|state| state.record.clone());
        let before = record.status;
        if before.is_over() {
            return;
        }
        change(&mut record);
        if !self.discarded.load(Relaxed)
            && let Err(error) = write_record(&self.folder, &record)
        {
            (record.status, record.error) = (Status::Failed, Some(format!("{error:#}")));
        }

        let status = record.status;
        self.metrics().add(metrics::OPEN, before.name(), -1.0);
        self.metrics().add(if status.is_over() { metrics::ENDED } else { metrics::OPEN }, status.name(), 1.0);
        if status.is_over() {
            let why = record.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            say(format_args!("job {} {}{why}", self.id, status.name()));
        }
        self.update(|state| {
            for (tape, take) in state.tapes.iter_mut().zip(&record.takes) {
                tape.take_if(|_| take.done || status.is_over());
            }
            state.progress.retain(|_, _| !status.is_over());
            state.record = record;
        });
    }

    pub fn fail(&self, error: String) {
        self.save(|record| (record.status, record.error) = (Status::Failed, Some(error)));
    }

    /// The worker sees this at the job's next event. Once every take is whole, it is too late.
    pub fn cancel(&self) {
        self.save(|record| {
            if !record.takes.iter().all(|take| take.done) {
                record.status = Status::Cancelled;
            }
        });
    }

    pub fn discard(&self) -> Result<()> {
        // A rename needs no room, and a full disk is one reason to delete.
        let _saving = lock(&self.saving);
        if !self.discarded.load(Relaxed) && self.folder.exists() {
            fs::rename(self.folder.join(RECORD_FILE), self.folder.join(DISCARD_FILE))?;
        }
        self.discarded.store(true, Relaxed);
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.discarded.load(Relaxed) {
            return;
        }
        // What stays is tried again at the next start.
        let folder = std::mem::take(&mut self.folder);
        let remove = move || drop(fs::remove_dir_all(folder));
        // The last to hold a job is often the HTTP thread, which must not wait for the disk.
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}

pub fn write_record(folder: &Path, record: &Record) -> Result<()> {
    atomic::write(&folder.join(RECORD_FILE), serde_json::to_string_pretty(record)? + "\n")
}
