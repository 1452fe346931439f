//! The songs folder, which has a folder for each job, and the line of jobs that wait for the worker.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use axum::http::StatusCode;
use m3::Recipe;
use m3_quant::atomic;
use m3_runtime::music3::files::read_recipe;

use super::error::{Refusal, Reply};
use super::job::{Bulletin, DISCARD_FILE, Job, RECORD_FILE, SOURCE_FILE, write_record};
use super::lock;
use super::order::{Offer, Order, Submission};
use super::record::{Record, Status};
use crate::say;

/// A job that takes the process down with it must not do so for ever.
const MOST_STARTS: u32 = 5;
const ID_DIGITS: usize = 20;

#[derive(Clone)]
pub struct Ticket {
    pub job: Arc<Job>,
    pub order: Arc<Order>,
}

/// What becomes of a job's folder.
pub enum Keeping<'a> {
    /// It is listed, and outlives the process. The recipe is the one that it replays or continues.
    Kept(Option<&'a Recipe>),
    /// It goes with the request.
    Transient,
}

pub struct Queue {
    pub bulletin: Arc<Bulletin>,
    root: PathBuf,
    /// Locked for as long as the process lives.
    _claim: File,
    /// By id, and so by age.
    kept: Mutex<BTreeMap<String, Arc<Job>>>,
    waiting: Mutex<Vec<Ticket>>,
    arrival: Condvar,
    capacity: usize,
    /// The last job's time in milliseconds. Held while a job is admitted, which keeps the bound and the order exact.
    admitting: Mutex<u64>,
}

impl Queue {
    /// Reads the folder's jobs, and queues again those that were not over.
    pub fn open(root: &Path, capacity: usize, offer: &Offer) -> Result<Self> {
        let claim = fs::create_dir_all(root).and_then(|()| File::create(root.join(".lock")));
        let claim = claim.with_context(|| format!("cannot write in {}; choose another --songs", root.display()))?;
        // Some network file systems have no locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = claim.try_lock() {
            bail!("another server is using {}; choose another --songs", root.display());
        }
        let queue = Self {
            bulletin: Arc::default(),
            root: root.to_owned(),
            _claim: claim,
            kept: Mutex::default(),
            waiting: Mutex::default(),
            arrival: Condvar::new(),
            capacity,
            admitting: Mutex::default(),
        };
        let mut ids =
            Vec::from_iter(fs::read_dir(root)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok()));
        ids.retain(|id| id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        ids.sort();
        for id in ids {
            if let Err(error) = queue.recover(&id, offer) {
                say(format_args!("note: leaving out {}: {error:#}", root.join(id).display()));
            }
        }
        Ok(queue)
    }

    fn recover(&self, id: &str, offer: &Offer) -> Result<()> {
        let folder = self.root.join(id);
        if folder.join(DISCARD_FILE).exists() {
            return Ok(fs::remove_dir_all(folder)?);
        }
        let mut record = Record::read(&folder.join(RECORD_FILE)).context(RECORD_FILE)?;
        if !record.status.is_over() {
            // With every take whole, a run would make nothing, and could not be cancelled.
            let is_whole = record.takes.iter().all(|take| take.done);
            (record.status, record.notices) = (if is_whole { Status::Done } else { Status::Queued }, Vec::new());
            record.takes.iter_mut().filter(|take| !take.done).for_each(|take| take.seconds = 0.0);
        }
        for path in fs::read_dir(&folder)?.flatten().map(|entry| entry.path()) {
            if path.extension().is_some_and(|extension| extension == "partial") {
                fs::remove_file(path)?;
            }
        }
        let job = Arc::new(Job::new(id.to_owned(), folder, record.clone(), self.bulletin.clone()));
        lock(&self.kept).insert(id.to_owned(), job.clone());

        let mut order = || {
            ensure!(
                record.starts < MOST_STARTS,
                "the server stopped during this job {MOST_STARTS} times; submit it again"
            );
            let recipe = record.request.source().map(|_| read_recipe(&job.folder.join(SOURCE_FILE))).transpose()?;
            let order = record.request.order(recipe.as_ref(), offer)?;
            ensure!(order.request.takes == record.takes.len(), "{RECORD_FILE} has the wrong number of takes");
            Ok(order)
        };
        if !job.status().is_over() {
            match order() {
                Ok(order) => lock(&self.waiting).push(Ticket { job, order: order.into() }),
                Err(error) => job.fail(format!("{error:#}")),
            }
        }
        Ok(())
    }

    /// When this returns, a job that is to be kept is on disk.
    pub fn submit(&self, submission: Submission, order: Order, keeping: Keeping) -> Reply<Arc<Job>> {
        let mut millis = lock(&self.admitting);
        if lock(&self.waiting).len() >= self.capacity {
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again later"));
        }
        *millis =
            (SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64).max(*millis + 1);
        let id = format!("{:012x}{:08x}", *millis, RandomState::new().hash_one(()) as u32);
        let (folder, record) = (self.root.join(&id), Record::new(submission, &order.request, *millis / 1000));
        fill(&folder, &record, &keeping).map_err(|error| {
            let _ = fs::remove_dir_all(&folder);
            Refusal::internal(error.context("cannot store the job"))
        })?;

        let job = Arc::new(Job::new(id.clone(), folder, record, self.bulletin.clone()));
        if let Keeping::Kept(_) = keeping {
            lock(&self.kept).insert(id, job.clone());
            self.bulletin.bell.send_replace(());
        }
        lock(&self.waiting).push(Ticket { job: job.clone(), order: order.into() });
        self.arrival.notify_one();
        Ok(job)
    }

    /// An id only ever picks from the map. It never becomes a path.
    pub fn get(&self, id: &str) -> Reply<Arc<Job>> {
        lock(&self.kept).get(id).cloned().ok_or_else(|| Refusal::missing("there is no such job"))
    }

    /// The newest first.
    pub fn list(&self) -> Vec<Arc<Job>> {
        lock(&self.kept).values().rev().cloned().collect()
    }

    pub fn cancel(&self, job: &Job) {
        job.cancel();
        if job.status().is_over() {
            self.leave_line(job);
        }
    }

    pub fn delete(&self, job: &Job) -> Result<()> {
        job.discard().context("cannot delete the job")?;
        self.cancel(job);
        lock(&self.kept).remove(&job.id);
        self.bulletin.bell.send_replace(());
        Ok(())
    }

    /// Waits until there is a line, and returns it.
    pub fn line(&self) -> Vec<Ticket> {
        let line = self.arrival.wait_while(lock(&self.waiting), |line| line.is_empty());
        line.unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Fails a job, if it is still in line.
    pub fn fail_waiting(&self, id: &str, error: String) {
        let ticket = lock(&self.waiting).extract_if(.., |ticket| ticket.job.id == id).next();
        if let Some(ticket) = ticket {
            ticket.job.fail(error);
        }
    }

    pub fn leave_line(&self, job: &Job) {
        lock(&self.waiting).retain(|ticket| ticket.job.id != job.id);
    }
}

/// Makes a new job's folder.
fn fill(folder: &Path, record: &Record, keeping: &Keeping) -> Result<()> {
    fs::create_dir(folder)?;
    let Keeping::Kept(recipe) = keeping else { return Ok(fs::write(folder.join(DISCARD_FILE), "")?) };
    recipe.iter().try_for_each(|recipe| atomic::write(&folder.join(SOURCE_FILE), recipe.to_json()))?;
    write_record(folder, record)
}
