//! Runs the quick self-test on a thread of its own, so that the caller can tell of its progress and give up on a hang.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use m3_kernels::Device;
use m3_kernels::suite::{self, RoundsDifferently, Scope};
use m3_message::message;

use super::Notify;

/// How long to be silent. The driver takes longer than this to compile the largest kernels.
const BEAT: Duration = Duration::from_secs(5);
/// The beats without a result that count as a hang: many times what compiling takes.
const PATIENCE: u32 = 36;

pub enum Failure {
    Error(Error),
    /// The device is still at work, and can serve this process no further.
    Hang(Error),
}

pub fn self_test(device: Device, tolerates_rounding: bool, notify: Notify) -> Result<(), Failure> {
    // Whole programs come last in the suite, and are what graphs and overlap can break.
    let cases = Vec::from_iter(suite::cases(Scope::Quick).into_iter().rev());
    let names = Vec::from_iter(cases.iter().map(|case| case.name.clone()));
    let (sender, results) = mpsc::channel();
    let work = move || {
        let mut rounds_differently = false;
        for case in cases {
            let mut result = case.run(&device).map(drop);
            if tolerates_rounding && result.as_ref().is_err_and(|error| error.is::<RoundsDifferently>()) {
                (result, rounds_differently) = (Ok(()), true);
            }
            let failed = result.is_err();
            if sender.send(result).is_err() || failed {
                break;
            }
        }
        rounds_differently
    };
    let worker = thread::Builder::new().spawn(work).context("cannot start a thread").map_err(Failure::Error)?;
    let outcome = follow(&names, &results, BEAT, notify);
    // Joined so that its memory is free again. A panic has shown already, as a missing result.
    if !matches!(outcome, Err(Failure::Hang(_))) && worker.join().unwrap_or(false) && outcome.is_ok() {
        let varies =
            "this driver's rounding depends on the size of a batch, so a seed may give another song among takes";
        notify(&message!(Backend, varies));
    }
    outcome
}

fn follow(names: &[String], results: &Receiver<Result<()>>, beat: Duration, notify: Notify) -> Result<(), Failure> {
    let mut tell = |done: usize| {
        let total = names.len();
        notify(&message!(Backend, format!("checking the kernels: {done}/{total} cases")).counting(done, total))
    };
    for (done, name) in names.iter().enumerate() {
        let failed = |error: Error| error.context(format!("the self-test \"{name}\" failed"));
        let mut beats = 0;
        let result = loop {
            match results.recv_timeout(beat) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Disconnected) => break Err(anyhow!("it stopped without a result")),
                Err(RecvTimeoutError::Timeout) if beats < PATIENCE => tell(done),
                Err(RecvTimeoutError::Timeout) => {
                    return Err(Failure::Hang(failed(anyhow!("it did not end in {} s", (beat * PATIENCE).as_secs()))));
                }
            }
            beats += 1;
        };
        result.map_err(|error| Failure::Error(failed(error)))?;
        // At each quarter.
        if 4 * (done + 1) / names.len() > 4 * done / names.len() {
            tell(done + 1);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_never_ends_is_a_hang_and_the_wait_is_not_silent() {
        let (sender, results) = mpsc::channel();
        sender.send(Ok(())).unwrap();
        let mut lines = Vec::new();
        let names = ["first", "second"].map(String::from);
        let outcome = follow(&names, &results, Duration::ZERO, &mut |line| lines.push(line.to_string()));
        assert!(matches!(outcome, Err(Failure::Hang(error)) if error.to_string().contains("\"second\"")));
        assert_eq!(lines, vec!["checking the kernels: 1/2 cases"; 1 + PATIENCE as usize]);
    }
}
