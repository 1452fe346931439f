//! One job: its folder, its state, and those who watch it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Error, Result};
use axum::http::StatusCode;
use m3_api::Outlook;
use m3_api::order::json;
use m3_api::speech::Piece;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::board::Board;
use super::error::{self, Refusal, Trouble, Wording};
use super::lock;
use super::record::{Record, Status};
use super::search::Searchable;
use super::tape::Tape;

/// Marks a folder that goes once nothing uses it, or at the next start.
pub const DISCARD_FILE: &str = "discard";

#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
    /// At the pace so far.
    pub seconds_left: Option<f64>,
}

/// As OpenAI counts it: the tokens of the prompts, and the rows that were drawn.
#[derive(Clone, Copy, Serialize)]
pub struct Usage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    /// None for a song.
    pub fn of(pieces: &[Piece]) -> Option<Self> {
        let input_tokens = pieces.iter().map(|piece| piece.prompt_tokens).sum();
        let output_tokens = pieces.iter().map(|piece| piece.rows).sum();
        pieces.first().map(|_| Self { input_tokens, output_tokens, total_tokens: input_tokens + output_tokens })
    }
}

/// A job as clients see it.
#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct View {
    id: String,
    #[serde(flatten)]
    record: Record,
    /// By stage, while it runs: load, prompt, audition, compose, lyrics, flow and vocoder, or speak.
    progress: BTreeMap<&'static str, Progress>,
    outlook: Option<Outlook>,
    /// Its place in line while it waits, from 1.
    position: Option<usize>,
    /// Rises with each change, until the server restarts.
    revision: u64,
}

#[derive(Default)]
pub struct State {
    pub record: Record,
    pub text: Searchable,
    /// By stage.
    pub progress: BTreeMap<&'static str, Progress>,
    /// All the stages in one figure.
    pub outlook: Option<Outlook>,
    /// For each take that is still to be finished.
    pub tapes: Vec<Option<Tape>>,
    /// Its place in line while it waits, from 1.
    pub position: usize,
    /// Counts the changes.
    pub revision: u64,
    /// Why it failed, for a caller that waits.
    pub failure: Option<Refusal>,
    /// Of speech, once it is whole.
    pub usage: Option<Usage>,
}

/// What a request to the speech route has in place of a folder. Its files have no names, so none is ever left behind.
pub struct Call {
    pub is_streamed: bool,
    /// Its clip.
    pub attachment: Option<Mutex<File>>,
}

pub struct Job {
    pub id: String,
    /// For a call, the place for its files.
    pub folder: PathBuf,
    pub call: Option<Call>,
    pub board: Arc<Board>,
    state: watch::Sender<State>,
    /// Held from reading the record to publishing it, so that readers of the state never wait for the disk.
    saving: Mutex<()>,
    discarded: AtomicBool,
}

impl Job {
    pub fn new(id: String, folder: PathBuf, call: Option<Call>, record: Record, board: Arc<Board>) -> Arc<Self> {
        let tapes =
            record.takes.iter().map(|take| (!record.status.is_over() && !take.done).then(Tape::default)).collect();
        let text = if call.is_some() { Searchable::default() } else { Searchable::of(&record.request) };
        let state = watch::Sender::new(State { record, text, tapes, ..State::default() });
        Arc::new(Self { id, folder, call, board, state, saving: Mutex::default(), discarded: false.into() })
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

    pub fn wording(&self) -> Wording {
        if self.call.is_some() { error::in_speech } else { error::in_job }
    }

    pub fn view(&self) -> View {
        self.look(|state| View {
            id: self.id.clone(),
            record: state.record.clone(),
            progress: state.progress.clone(),
            outlook: state.outlook,
            position: (state.record.status == Status::Queued).then_some(state.position),
            revision: state.revision,
        })
    }

    /// The fields of its request that `T` has.
    pub fn request<T: DeserializeOwned>(&self) -> Result<T> {
        self.look(|state| json::read(&state.record.request))
    }

    /// One of the files of a take, which counts from 0.
    pub fn file(&self, take: usize, extension: &str) -> PathBuf {
        self.folder.join(take_file(take, extension))
    }

    /// A file that came with it. It waits on disk, so that a long line takes little memory.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match &self.call {
            Some(Call { attachment: Some(file), .. }) => {
                let mut file = lock(file);
                file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
            }
            None if self.folder.join(name).exists() => {
                bytes = fs::read(self.folder.join(name)).context(name.to_owned())?
            }
            _ => return Ok(None),
        }
        Ok(Some(bytes))
    }

    /// A change that need not outlive the process.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            state.revision += 1;
        });
        if self.call.is_none() {
            self.board.changed(&self.id);
        }
    }

    /// Sets its place in line. Returns whether that is news.
    pub fn move_to(&self, place: usize) -> bool {
        self.state.send_if_modified(|state| std::mem::replace(&mut state.position, place) != place)
    }

    /// A change that is on disk before anybody hears of it, or else is not made. A job that is over stays as it is.
    pub fn save(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.change(change, |saved| saved)
    }

    /// A change to what the user keeps with a job, which can be made at any time.
    pub fn amend(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let _guards = (self.board.open.read(), lock(&self.saving));
        let mut record = self.look(|state| state.record.clone());
        change(&mut record);
        self.write(&record)?;
        let text = Searchable::of(&record.request);
        // Not the whole record, as the worker may have added to it meanwhile.
        self.update(|state| {
            state.text = text;
            (state.record.request, state.record.trashed) = (record.request, record.trashed);
            state.record.takes.iter_mut().zip(record.takes).for_each(|(take, new)| take.favourite = new.favourite);
        });
        Ok(())
    }

    /// `judge` decides whether a failure to write the record stops the change.
    fn change(&self, change: impl FnOnce(&mut Record), judge: impl FnOnce(Result<()>) -> Result<()>) -> Result<()> {
        let _guards = (self.board.open.read(), lock(&self.saving));
        let mut record = self.look(|state| state.record.clone());
        let before = record.status;
        if before.is_over() {
            return Ok(());
        }
        change(&mut record);
        judge(self.write(&record))?;

        let status = record.status;
        if status.is_over() {
            self.board.metrics.ended.with_label_values(&[status.name()]).inc();
            let why = record.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            (self.board.log)(&format!("job {} {}{why}", self.id, status.name()));
        }
        self.update(|state| {
            for (tape, take) in state.tapes.iter_mut().zip(&record.takes) {
                // A call's tape is its answer. Dropping any other tells its readers that no more will come.
                tape.take_if(|_| if take.done { self.call.is_none() } else { status.is_over() });
                tape.iter_mut()
                    .filter(|_| before == Status::Running && status == Status::Queued)
                    .for_each(|it| *it = Tape::default());
            }
            state.progress.retain(|_, _| status == Status::Running);
            state.outlook.take_if(|_| status != Status::Running);
            state.record = record;
        });
        self.board.line_up(Vec::new());
        Ok(())
    }

    fn write(&self, record: &Record) -> Result<()> {
        if self.call.is_some() || self.discarded.load(Relaxed) { Ok(()) } else { record.write(&self.folder) }
    }

    /// `failed` is final, so a job is put back in line if the cause may pass, or if the disk has no room to record it.
    pub fn fail(&self, error: Error) {
        let trouble = Trouble::of(&error);
        let refusal = Refusal::of(error, StatusCode::INTERNAL_SERVER_ERROR, self.wording());
        let why = refusal.message.clone();
        if trouble.is_some() {
            self.board.set_trouble(trouble, &format!("jobs wait: {why}"));
        }
        if trouble.is_some() && self.call.is_none() {
            let wait = |record: &mut Record| {
                record.undo_start();
                match record.is_whole() {
                    true => record.status = Status::Done,
                    false => record.notices = vec![format!("waiting to try again: {why}")],
                }
            };
            return drop(self.change(wait, |_| Ok(())));
        }
        self.update(|state| state.failure = Some(refusal));
        let fail = |record: &mut Record| (record.status, record.error) = (Status::Failed, Some(why));
        let unless_short =
            |saved: Result<()>| saved.or_else(|error| Trouble::of(&error).map_or(Ok(()), |_| Err(error)));
        self.change(fail, unless_short).unwrap_or_else(|error| self.fail(error));
    }

    /// The worker sees this at the job's next event. Once every take is whole, it is too late.
    pub fn cancel(&self) -> Result<()> {
        self.save(|record| {
            if !record.is_whole() {
                record.status = Status::Cancelled;
            }
        })
    }

    /// For a clean stop, which is no sign that the job is to blame.
    pub fn put_aside(&self) {
        let mut record = self.look(|state| state.record.clone());
        record.undo_start();
        if self.call.is_none() {
            // If this fails, the next start sees to it.
            let _ = remove_partial_files(&self.folder).and_then(|()| self.write(&record));
        }
    }

    pub fn discard(&self) -> Result<()> {
        // A rename needs no room, and a full disk is one reason to delete.
        let _saving = lock(&self.saving);
        if !self.discarded.load(Relaxed) && self.folder.exists() {
            fs::rename(self.folder.join(Record::FILE), self.folder.join(DISCARD_FILE))?;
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

pub fn take_file(take: usize, extension: &str) -> String {
    format!("take_{:02}.{extension}", take + 1)
}

/// Locks and unfinished files are hidden, and no others are.
pub fn remove_partial_files(folder: &Path) -> Result<()> {
    let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.is_file() && m3_files::name_of(path).starts_with('.')).try_for_each(fs::remove_file)?)
}
