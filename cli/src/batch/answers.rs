//! What a batch says, on standard output: one JSON object a line.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use m3_api::order::json::in_job;
use m3_api::session::answers;
use m3_api::{Error, Kind, Message};
use serde_json::{Value, json};

use crate::terminal::{escaped, say};

/// Between two lines of one request's progress.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Answers {
    is_closed: Cell<bool>,
    pub made: Cell<usize>,
    pub skipped: Cell<usize>,
    pub failed: Cell<usize>,
}

impl Answers {
    /// If nobody is reading any more, the songs are still wanted.
    pub fn say(&self, event: &Value) {
        if !self.is_closed.get()
            && let Err(error) = writeln!(io::stdout(), "{}", escaped(event))
        {
            self.is_closed.set(true);
            say(format_args!("note: cannot write to standard output ({error}); the batch goes on"));
        }
        if self.is_closed.get() && event["event"] == "error" {
            say(format_args!("error: line {}: {}", event["line"], event["message"].as_str().unwrap_or_default()));
        }
    }

    pub fn notice(&self, notice: &Message) {
        self.say(&answers::notice(notice, in_job));
    }
}

/// Answers one line.
pub struct Reply<'a> {
    answers: &'a Answers,
    pub line: usize,
    /// The line's own, of any type.
    id: Value,
    last_progress: Option<Instant>,
}

impl<'a> Reply<'a> {
    pub fn new(answers: &'a Answers, line: usize, id: Value) -> Self {
        Self { answers, line, id, last_progress: None }
    }

    pub fn say(&mut self, mut event: Value) {
        if event["event"] == "progress" {
            if self.last_progress.is_some_and(|last| last.elapsed() < PROGRESS_EVERY) {
                return;
            }
            self.last_progress = Some(Instant::now());
        }
        event["line"] = self.line.into();
        if !self.id.is_null() {
            event["id"] = self.id.clone();
        }
        self.answers.say(&event);
    }

    pub fn notice(&mut self, notice: &Message) {
        self.say(answers::notice(notice, in_job));
    }

    /// With no `times`, all was there already.
    pub fn done(&mut self, takes: Vec<Value>, times: Option<Value>) {
        let count = if times.is_some() { &self.answers.made } else { &self.answers.skipped };
        count.update(|count| count + 1);
        self.say(json!({"event": "done", "skipped": times.is_none(), "takes": takes, "times": times}));
    }

    /// For a dry run: what would be done, and the files that would be written.
    pub fn plan<'p>(&mut self, action: &str, files: impl Iterator<Item = &'p PathBuf> + Clone) {
        let count = if action == "skip" { &self.answers.skipped } else { &self.answers.made };
        count.update(|count| count + 1);
        let name = |file: &PathBuf| file.display().to_string();
        let replaces = Vec::from_iter(files.clone().filter(|file| file.exists()).map(name));
        self.say(
            json!({"event": "plan", "action": action, "writes": Vec::from_iter(files.map(name)), "replaces": replaces}),
        );
    }

    /// `kind` is for an error that has none of its own.
    pub fn fail(&mut self, error: &Error, kind: Kind) {
        self.answers.failed.update(|count| count + 1);
        self.say(answers::error(error, kind, in_job));
    }
}
