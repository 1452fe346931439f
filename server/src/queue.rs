//! The folder that has a folder for each job, and the way into the line.

use std::collections::BTreeMap;
use std::fs::{self};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::StatusCode;
use m3_files::{Lock, atomic};

use super::board::Board;
use super::error::{Refusal, Reply, Trouble};
use super::job::{Call, DISCARD_FILE, Job, State, remove_partial_files};
use super::record::{Admitted, Record, Status};
use super::{Settings, lock};

/// A job that takes the process down with it must not do so for ever.
const MOST_STARTS: u32 = 5;
const ID_DIGITS: usize = 20;

pub struct Queue {
    pub board: Arc<Board>,
    pub root: PathBuf,
    /// Locked for as long as the process lives.
    claim: OnceLock<Lock>,
    /// By id, and so by age.
    kept: Mutex<BTreeMap<String, Arc<Job>>>,
    capacity: usize,
    /// The last job's time in milliseconds. Held while a job is admitted, which keeps the bound and the order exact.
    admitting: Mutex<u64>,
}

impl Queue {
    pub fn open(settings: &Settings, speaks: bool) -> Result<Self> {
        let root = if speaks { settings.folder.join("speech") } else { settings.folder.clone() };
        let (claim, kept, admitting) = Default::default();
        let queue =
            Self { board: Board::new(settings.log).into(), root, claim, kept, capacity: settings.queue, admitting };
        // Speech is mostly served with no jobs, and then needs no folder that is its own, or can be written.
        if !speaks {
            queue.claim()?;
        } else if queue.root.exists() {
            queue.claim().unwrap_or_else(|error| (settings.log)(&format!("note: {error:#}")));
        }
        Ok(queue)
    }

    /// Takes the folder, reads its jobs, and queues again those that were not over.
    fn claim(&self) -> Result<()> {
        if self.claim.get().is_some() {
            return Ok(());
        }
        let root = self.root.display();
        let held = fs::create_dir_all(&self.root).and_then(|()| Lock::take(self.root.join(".lock")));
        let held = held.with_context(|| format!("cannot write in {root}; choose another --songs"))?;
        let held = held.with_context(|| format!("another server is using {root}; choose another --songs"))?;
        let mut ids =
            Vec::from_iter(fs::read_dir(&self.root)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok()));
        ids.retain(|id| id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        // The oldest first, as an edit's song is its parent's.
        ids.sort();
        self.claim.get_or_init(|| held);
        for id in ids {
            if let Err(error) = self.recover(&id) {
                (self.board.log)(&format!("note: leaving out {}: {error:#}", self.root.join(id).display()));
            }
        }
        let open = Vec::from_iter(lock(&self.kept).values().filter(|job| !job.status().is_over()).cloned());
        self.board.line_up(open.clone());
        for job in open.iter().filter(|job| job.look(|state| state.record.starts) >= MOST_STARTS) {
            job.fail(anyhow!("the server stopped during this job {MOST_STARTS} times; submit it again"));
        }
        Ok(())
    }

    fn recover(&self, id: &str) -> Result<()> {
        let folder = self.root.join(id);
        if folder.join(DISCARD_FILE).exists() {
            return Ok(fs::remove_dir_all(folder)?);
        }
        let mut record = Record::read(&folder).context(Record::FILE)?;
        if !record.status.is_over() {
            record.rewind();
            // With every take whole, a run would make nothing, and could not be cancelled.
            record.status = if record.is_whole() { Status::Done } else { Status::Queued };
        }
        if record.song.is_empty() {
            record.song = self.song_of(id, &record);
            // An edit of an edit could not work it out again once its parent is gone. If this fails, the next start tries.
            if record.parent().is_some_and(|parent| parent != record.song) {
                let _ = record.write(&folder);
            }
        }
        remove_partial_files(&folder)?;
        lock(&self.kept).insert(id.into(), Job::new(id.into(), folder, None, record, self.board.clone()));
        Ok(())
    }

    fn song_of(&self, id: &str, record: &Record) -> String {
        let parent = record.parent().unwrap_or(id);
        self.get(parent).map_or(parent.into(), |job| job.look(|state| state.record.song.clone()))
    }

    /// The job that this very submission has made before, unless that is in the trash.
    pub fn earlier(&self, submission: &Option<String>) -> Option<Arc<Job>> {
        submission.as_ref().and_then(|_| {
            self.list(None, 1, |State { record, .. }| record.submission == *submission && !record.trashed).pop()
        })
    }

    /// The place for files with no name.
    pub fn scratch(&self) -> PathBuf {
        self.claim.get().map_or_else(std::env::temp_dir, |_| self.root.clone())
    }

    /// Fails while there is no room for so many bytes.
    pub fn probe(&self, bytes: u64) -> io::Result<u64> {
        io::copy(&mut io::repeat(1).take(bytes), &mut tempfile::tempfile_in(self.scratch())?)
    }

    /// A job is on disk when this returns. `is_streamed` is for a call to the speech route, which is not kept.
    pub fn submit(&self, admitted: Admitted, is_streamed: Option<bool>) -> Reply<Arc<Job>> {
        self.admit(admitted, is_streamed).map_err(|error| {
            if let Some(trouble) = Trouble::of(&error) {
                self.board.set_trouble(Some(trouble), &format!("jobs wait: {error:#}"));
            }
            Refusal::internal(error)
        })
    }

    fn admit(
        &self,
        Admitted { fields, seeds, mut attachments, submission, song }: Admitted,
        is_streamed: Option<bool>,
    ) -> Result<Arc<Job>> {
        let mut millis = lock(&self.admitting);
        if let Some(job) = self.earlier(&submission) {
            return Ok(job);
        }
        let full = Refusal::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again later");
        ensure!(self.board.jobs(Status::Queued).len() < self.capacity, full);
        // A job can wait for trouble to pass, but a caller is better off elsewhere.
        if let Some(trouble) = is_streamed.and(self.board.trouble()) {
            bail!(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, trouble.reason()));
        }
        *millis =
            (SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64).max(*millis + 1);
        let id = format!("{:012x}{:08x}", *millis, fastrand::u32(..));
        let mut record = Record::new(fields, seeds, *millis / 1000);
        (record.song, record.submission) = (song.unwrap_or_else(|| self.song_of(&id, &record)), submission);
        let job = if let Some(is_streamed) = is_streamed {
            let keep = |(_, bytes): (_, Vec<u8>)| {
                tempfile::tempfile_in(self.scratch()).and_then(|mut file| file.write_all(&bytes).map(|()| file.into()))
            };
            let call = Call {
                is_streamed,
                attachment: attachments.pop().map(keep).transpose().context("cannot store the clip")?,
            };
            Job::new(id, self.scratch(), Some(call), record, self.board.clone())
        } else {
            self.claim()?;
            let folder = self.root.join(&id);
            let filled = fill(&folder, &record, attachments).inspect_err(|_| drop(fs::remove_dir_all(&folder)));
            filled.context("cannot store the job")?;
            let job = Job::new(id.clone(), folder, None, record, self.board.clone());
            lock(&self.kept).insert(id, job.clone());
            job
        };
        self.board.line_up(vec![job.clone()]);
        Ok(job)
    }

    /// An id only ever picks from the map. It never becomes a path.
    pub fn get(&self, id: &str) -> Reply<Arc<Job>> {
        lock(&self.kept).get(id).cloned().ok_or_else(|| Refusal::missing("there is no such job"))
    }

    /// A job, and the index of its take with this number. Clients count from 1, as the files do.
    pub fn take(&self, id: &str, number: Option<usize>) -> Reply<(Arc<Job>, usize)> {
        let job = self.get(id)?;
        let takes = job.look(|state| state.record.takes.len());
        let number = number.filter(|number| (1..=takes).contains(number));
        Ok((
            job,
            number.ok_or_else(|| Refusal::missing(format!("the job's takes are numbered from 1 to {takes}")))? - 1,
        ))
    }

    /// The newest first.
    pub fn list(&self, before: Option<String>, count: usize, is_wanted: impl Fn(&State) -> bool) -> Vec<Arc<Job>> {
        // Every id sorts before a letter that is no digit.
        let jobs = Vec::from_iter(lock(&self.kept).range(..before.unwrap_or("z".into())).map(|(_, job)| job.clone()));
        jobs.into_iter().rev().filter(|job| job.look(&is_wanted)).take(count).collect()
    }

    pub fn delete(&self, job: &Job) -> Result<()> {
        job.discard().and_then(|()| job.cancel()).context("cannot delete the job")?;
        lock(&self.kept).remove(&job.id);
        self.board.changed(&job.id);
        Ok(())
    }
}

fn fill(folder: &Path, record: &Record, attachments: Vec<(&str, Vec<u8>)>) -> Result<()> {
    fs::create_dir(folder)?;
    for (name, bytes) in attachments {
        atomic::write(&folder.join(name), bytes)?;
    }
    record.write(folder)
}
