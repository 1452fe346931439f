//! What all jobs report to: the line, the server's health, and the changes that listeners have yet to hear of.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use axum::response::sse::Event;
use tokio::sync::{Notify, watch};

use super::error::Trouble;
use super::job::Job;
use super::lock;
use super::metrics::Metrics;
use super::record::Status;

/// The least time between two events about a job.
pub const PAUSE: Duration = Duration::from_millis(100);

/// Further back, a step forward is no event, or each job that ends would send every listener the whole line.
const ANNOUNCED_PLACES: usize = 64;

pub struct Board {
    pub metrics: Metrics,
    pub log: fn(&str),
    /// Held for reading while a job is saved, and for writing, for good, once the server stops.
    pub open: RwLock<()>,
    line: Mutex<Line>,
    work: Condvar,
    changes: Mutex<Changes>,
    bell: Notify,
    pub tick: watch::Sender<()>,
}

#[derive(Default)]
struct Line {
    /// Those that wait or run, the oldest first.
    jobs: Vec<Arc<Job>>,
    trouble: Option<Trouble>,
}

/// Each job's last change, by a rising number. So a listener's work follows the changes and not the library, and a slow
/// one skips some and loses nothing.
#[derive(Default)]
struct Changes {
    count: u64,
    by_number: BTreeMap<u64, Arc<Change>>,
    numbers: HashMap<String, u64>,
}

pub struct Change {
    pub id: String,
    /// Made by the first listener that needs it.
    pub event: OnceLock<Event>,
}

impl Board {
    pub fn new(log: fn(&str)) -> Self {
        let (open, line, work, changes, bell, tick) = Default::default();
        Self { metrics: Metrics::new(), log, open, line, work, changes, bell, tick }
    }

    pub fn jobs(&self, status: Status) -> Vec<Arc<Job>> {
        lock(&self.line).jobs.iter().filter(|job| job.status() == status).cloned().collect()
    }

    /// Adds jobs to the line, drops those that are over, and tells each that waits its place.
    pub fn line_up(&self, new: Vec<Arc<Job>>) {
        let mut line = lock(&self.line);
        self.metrics.accepted.inc_by(new.len() as f64);
        line.jobs.extend(new);
        line.jobs.retain(|job| !job.status().is_over());
        for (place, job) in (1..).zip(line.jobs.iter().filter(|job| job.status() == Status::Queued)) {
            if job.move_to(place) && place <= ANNOUNCED_PLACES {
                job.update(|_| ());
            }
        }
        self.work.notify_one();
    }

    /// Waits until a job waits, or there is trouble to see to.
    pub fn wait(&self) -> Option<Trouble> {
        let is_idle =
            |line: &mut Line| line.trouble.is_none() && line.jobs.iter().all(|job| job.status() != Status::Queued);
        self.work.wait_while(lock(&self.line), is_idle).unwrap_or_else(PoisonError::into_inner).trouble
    }

    pub fn trouble(&self) -> Option<Trouble> {
        lock(&self.line).trouble
    }

    pub fn set_trouble(&self, trouble: Option<Trouble>, why: &str) {
        if std::mem::replace(&mut lock(&self.line).trouble, trouble) != trouble {
            (self.log)(why);
        }
        self.work.notify_one();
    }

    /// From now on nothing is saved, and the jobs that run are as if they had not begun.
    pub fn close(&self) {
        std::mem::forget(self.open.write());
        self.jobs(Status::Running).iter().for_each(|job| job.put_aside());
    }

    pub fn changed(&self, id: &str) {
        let Changes { count, by_number, numbers } = &mut *lock(&self.changes);
        if self.tick.is_closed() {
            (*by_number, *numbers) = Default::default();
            return;
        }
        *count += 1;
        numbers.insert(id.into(), *count).and_then(|earlier| by_number.remove(&earlier));
        by_number.insert(*count, Arc::new(Change { id: id.into(), event: OnceLock::new() }));
        self.bell.notify_one();
    }

    /// The changes after number `heard`, and the number of the last.
    pub fn changes(&self, heard: u64) -> (Vec<Arc<Change>>, u64) {
        let changes = lock(&self.changes);
        (changes.by_number.range(heard.saturating_add(1)..).map(|(_, change)| change.clone()).collect(), changes.count)
    }

    /// Wakes the listeners a pause after a change, so that whoever caused it has had its answer first.
    pub async fn announce_changes(self: Arc<Self>) {
        loop {
            self.bell.notified().await;
            tokio::time::sleep(PAUSE).await;
            self.tick.send_replace(());
        }
    }
}
