//! Follows a task that another process or thread is doing, tells of its progress, and gives up on a hang.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Error, anyhow};
use m3_message::message;
use serde_json::Value;

use super::task::{Cause, Failure, Reply, Task};
use super::{Notify, record};

/// How long to be silent. The driver takes longer than this to compile the largest kernels.
pub const BEAT: Duration = Duration::from_secs(5);
/// The beats without a result that count as a hang: many times what compiling takes.
const PATIENCE: u32 = 36;
/// One test that never ended may be the user's doing. So many count as a failure.
const UNFINISHED: u32 = 2;

/// `silence` says what it means that the replies have stopped before their end.
pub fn follow(
    replies: &Receiver<Reply>,
    beat: Duration,
    silence: impl FnOnce() -> Failure,
    notify: Notify,
) -> Result<Value, Failure> {
    let mut tell = |done, total| {
        notify(&message!(Backend, format!("checking the kernels: {done}/{total} cases")).counting(done, total));
    };
    let mut under_way = None;
    let mut beats = 0;
    let outcome = loop {
        match replies.recv_timeout(beat) {
            Ok(Reply::Ended(outcome)) => break outcome,
            Ok(Reply::Began { case, done, total }) => {
                // At each quarter.
                if 4 * done / total > 4 * done.saturating_sub(1) / total {
                    tell(done, total);
                }
                under_way = Some((case, done, total));
                beats = 0;
            }
            Err(RecvTimeoutError::Disconnected) => break Err(silence()),
            Err(RecvTimeoutError::Timeout) if beats == PATIENCE => {
                break Err(Cause::Lost.of(anyhow!("the driver gave no answer in {} s", (beat * PATIENCE).as_secs())));
            }
            Err(RecvTimeoutError::Timeout) => {
                if let Some((_, done, total)) = under_way {
                    tell(done, total);
                }
                beats += 1;
            }
        }
    };
    let Some((case, done, total)) = under_way else { return outcome };
    outcome.inspect(|_| tell(total, total)).map_err(|Failure { cause, error, .. }| Failure {
        cause,
        error: error.context(format!("the self-test \"{case}\" failed")),
        cases_left: Some(total - done),
    })
}

/// For want of a child. A crash then ends this process, and so is found out by a later one.
pub fn on_a_thread(task: Task, notify: Notify) -> Result<Value, Failure> {
    let file = record::path(&record::folder(), task.subject()).with_extension("started");
    let starts = record::read(&file).unwrap_or(0);
    if starts >= UNFINISHED {
        let _ = fs::remove_file(&file);
        return Err(Cause::Fault.of(anyhow!("the self-test has twice ended its process")));
    }
    record::write(&file, &(starts + 1));
    let (sender, replies) = mpsc::channel();
    let work = move || task.perform(&|reply| drop(sender.send(reply)));
    let outcome = match thread::Builder::new().spawn(work) {
        Ok(_) => follow(&replies, BEAT, || Cause::Fault.of(anyhow!("it stopped without a result")), notify),
        Err(error) => Err(Cause::Stopped.of(Error::new(error).context("cannot start a thread"))),
    };
    let _ = fs::remove_file(&file);
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_never_ends_is_a_hang_and_the_wait_is_not_silent() {
        let (sender, replies) = mpsc::channel();
        sender.send(Reply::Began { case: "second".into(), done: 1, total: 2 }).unwrap();
        let mut lines = Vec::new();
        let outcome = follow(&replies, Duration::ZERO, || unreachable!(), &mut |line| lines.push(line.to_string()));
        let Failure { cause, error, .. } = outcome.unwrap_err();
        assert!(cause == Cause::Lost && error.to_string().contains("\"second\""), "{error:#}");
        assert_eq!(lines, vec!["checking the kernels: 1/2 cases"; 1 + PATIENCE as usize]);
    }
}
