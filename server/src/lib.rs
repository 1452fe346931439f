//! The server behind `m3-run serve`: the speech route, a job queue, and a page, for either family of model.
//!
//! ```text
//! routes ── a checked job ──> Queue ── a batch ──> Worker ── events ──> Recorder ──> Job: state, files, tapes ──> routes
//! ```
//!
//! One thread speaks HTTP, and one runs the model. The model's thread writes only to memory and to files, never to a
//! client, so no client can hold it up. A request to the speech route is a job too, but one that is not kept.

#![forbid(unsafe_code)]

mod board;
mod calls;
mod catalogue;
mod connections;
mod error;
mod guard;
mod job;
mod metrics;
mod orders;
mod page;
mod queue;
mod record;
mod recorder;
mod routes;
mod search;
mod tape;
mod worker;

use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, anyhow};
use m3_api::order::json::in_job;
use m3_api::session::Package;
use m3_api::speech::Voices;
use m3_api::{Message, Session};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;

use self::catalogue::Catalogue;
use self::guard::Guard;
use self::queue::Queue;
use self::worker::{Worker, note};

/// Threads for what the HTTP thread must not wait for: the disk and the tokenizer.
const BLOCKING_THREADS: usize = 8;
const EXPORTS_AT_ONCE: usize = 2;

/// What to serve, and to whom.
pub struct Settings {
    pub package: Package,
    /// The adapters' folder and the voices, which jobs may use by name.
    pub adapters: Option<PathBuf>,
    pub voices: Voices,
    /// For jobs and their files.
    pub folder: PathBuf,
    pub key: Option<String>,
    /// The names that the server answers to, and the origins whose pages may call it.
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
    /// The most jobs that wait, and the most takes in a batch.
    pub queue: usize,
    pub batch: usize,
    /// Whether a song that the speech route is given no seed for gets a drawn one, and not 0.
    pub random_seeds: bool,
    pub log: fn(&str),
}

/// What the routes share.
struct Shared {
    guard: Guard,
    catalogue: Catalogue,
    queue: Queue,
    random_seeds: bool,
    /// Reading a clip takes several times its size in memory, which the allocator then keeps for that thread. So large
    /// bodies take turns on one thread.
    large_bodies: Runtime,
    /// A book's takes minutes, which no other request must wait for.
    exports: Runtime,
}

pub struct Server {
    shared: Arc<Shared>,
    worker: Worker,
    /// Brings the reason to stop.
    end: (mpsc::UnboundedSender<Result<()>>, mpsc::UnboundedReceiver<Result<()>>),
}

impl Server {
    /// Loads the model, tries it, and reads the folder's jobs.
    pub fn open(settings: Settings) -> Result<Self> {
        let Settings { package, adapters, voices, log, .. } = &settings;
        // The folder's owner should hear of a bad clip before a client does.
        for error in voices.cloned_names()?.iter().filter_map(|name| voices.get(name).err()) {
            log(&format!("note: {}", Message::word_error(&error, in_job)));
        }
        let mut session = Session::open(package.clone(), note(*log))?;
        let package = session.package().clone();
        let model = session.load(&package.default_options(), note(*log))?;
        let catalogue = Catalogue::try_out(package, model, adapters.clone(), voices.clone());
        let catalogue = catalogue.context("the model cannot make audio")?;
        let queue = Queue::open(&settings, catalogue.speaks())?;
        log(catalogue.notice.as_deref().unwrap_or(catalogue.package.notice()));
        log(&format!(
            "variant {} on {}; jobs in {}",
            catalogue.about.variant,
            catalogue.about.backend,
            queue.root.display()
        ));
        let worker = Worker { session, most_takes: settings.batch, log: *log };
        let guard = Guard { key: settings.key, names: settings.hosts, origins: settings.origins };
        let large_bodies = Builder::new_current_thread().max_blocking_threads(1).build()?;
        let exports = Builder::new_current_thread().max_blocking_threads(EXPORTS_AT_ONCE).build()?;
        let shared =
            Arc::new(Shared { guard, catalogue, queue, random_seeds: settings.random_seeds, large_bodies, exports });
        Ok(Self { shared, worker, end: mpsc::unbounded_channel() })
    }

    /// What makes [`run`](Self::run) return.
    pub fn stopper(&self) -> impl Fn() + Send + use<> {
        let end = self.end.0.clone();
        move || drop(end.send(Ok(())))
    }

    /// Serves until it is stopped, or the GPU is lost. The process should then end.
    pub fn run(self, listener: TcpListener) -> Result<()> {
        let Self { shared, worker, end: (end, mut ended) } = self;
        let runtime = Builder::new_current_thread().max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
        let for_worker = shared.clone();
        thread::Builder::new().name("model".into()).spawn(move || {
            let outcome =
                catch_unwind(AssertUnwindSafe(|| worker.run(&for_worker.queue, &for_worker.catalogue).map(drop)));
            end.send(outcome.unwrap_or_else(|_| Err(anyhow!("m3 panicked, which is a bug"))))
        })?;
        let outcome = runtime.block_on(async {
            listener.set_nonblocking(true)?;
            tokio::spawn(connections::accept(
                tokio::net::TcpListener::from_std(listener)?,
                routes::router(shared.clone()),
            ));
            tokio::spawn(shared.queue.board.clone().announce_changes());
            ended.recv().await.unwrap_or(Ok(()))
        });
        shared.queue.board.close();
        // Dropping its tasks would cancel their jobs, which the closed board now waits on for ever.
        std::mem::forget(runtime);
        outcome
    }
}

/// A panic fails one request, and must not fail all that come after.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
