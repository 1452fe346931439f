//! The quick self-test, the first time that this build meets a GPU and a driver, so that a wrong kernel gives an error
//! and never noise. If it fails, it is tried with fewer features, and what passed is remembered.

use std::fs;
use std::path::Path;

use anyhow::Result;
use m3_kernels::Device;
use m3_message::{Field, Kind, Message, message};

use super::watch::{self, Failure};
use super::{Notify, record};

/// A driver's compiler can take the process down with it. One unfinished test may be the user's doing; two count as a
/// failure.
const UNFINISHED: f64 = 2.0;

/// One way to use a GPU.
pub struct Attempt<'a> {
    /// Its settings. A pass with a feature turned off says nothing of a run with it on.
    pub key: String,
    /// What it leaves out, in words that follow a verb.
    pub without: &'static str,
    pub open: Box<dyn Fn() -> Result<Device> + 'a>,
}

pub struct Trial<'a> {
    /// The GPU, opened in any way. While it is held, the driver need not start again.
    pub held: Device,
    /// The best first.
    pub attempts: Vec<Attempt<'a>>,
    /// What it means to use a later attempt, in words that follow "which".
    pub cost: &'static str,
    /// The back end to turn to if none passes.
    pub way_out: &'static str,
    /// The options with which `m3-run selftest` reports on this GPU.
    pub report: String,
    /// Whether it is remembered that none passed.
    pub gives_up: bool,
    /// Whether it is only a notice if a row's last bits depend on the rows that go with it.
    pub tolerates_rounding: bool,
}

impl Trial<'_> {
    /// Opens the GPU in the first way that passes. `folder` holds the records.
    pub fn open(&self, folder: &Path, notify: Notify) -> Result<Device> {
        let gpu = self.held.backend().description();
        let file = |attempt: &Attempt, kind: &str| record::path(folder, [&gpu, &attempt.key]).with_extension(kind);
        let mut attempts = self.attempts.iter().peekable();
        let passed = loop {
            let Some(attempt) = attempts.next() else {
                let failed = format!("{gpu} has failed its self-test (delete {} to test it again)", folder.display());
                return Err(message!(Backend, failed).into());
            };
            let [passed, failed, started] = ["", "failed", "started"].map(|kind| file(attempt, kind));
            let starts = record::number(&started).unwrap_or(0.0);
            if passed.exists() {
                break attempt;
            } else if (self.gives_up || attempts.peek().is_some()) && (failed.exists() || starts >= UNFINISHED) {
                continue;
            }

            notify(&message!(
                Backend,
                format!("first run on {gpu}: compiling and checking the kernels{}", attempt.without)
            ));
            record::write(&started, &(starts + 1.0).to_string());
            let outcome = (attempt.open)()
                .map_err(Failure::Error)
                .and_then(|it| watch::self_test(it, self.tolerates_rounding, notify));
            let _ = fs::remove_file(&started);
            // After a kernel's fault, CUDA refuses every call until the process ends.
            let (error, is_usable) = match outcome {
                Ok(()) => {
                    record::write(&passed, &gpu);
                    break attempt;
                }
                Err(Failure::Error(error)) if Message::kind_of(&error) == Some(Kind::OutOfMemory) => return Err(error),
                Err(Failure::Error(error)) => (error, self.held.finish().is_ok()),
                Err(Failure::Hang(error)) => {
                    // Dropping it would wait for the GPU.
                    std::mem::forget(self.held.clone());
                    (error, false)
                }
            };
            // Written at once, since after a fault or a hang only the next process can go on with the search.
            record::write(&failed, &gpu);
            let Some(next) = attempts.peek() else {
                if !self.gives_up {
                    // No feature was to blame, so the next run starts from the top.
                    self.attempts.iter().for_each(|attempt| drop(fs::remove_file(file(attempt, "failed"))));
                }
                let wrong = format!("the kernels do not work on {gpu}: {error:#}; use ");
                let ticket =
                    format!(", and please send the output of `m3-run selftest {}` with a bug ticket", self.report);
                return Err(message!(Backend, wrong, (Field::Backend, self.way_out), ticket).into());
            };
            if !is_usable {
                return Err(
                    error.context(format!("{gpu} stopped answering; start m3 again, and it will try{}", next.without))
                );
            }
            notify(&message!(Backend, format!("{error:#}; trying again{}", next.without)));
        };
        if !passed.without.is_empty() {
            let (without, cost, folder) = (passed.without, self.cost, folder.display());
            notify(&message!(
                Backend,
                format!("{gpu} passes its self-test only{without}, which {cost}; delete {folder} to test it again")
            ));
        }
        (passed.open)()
    }
}

#[cfg(test)]
mod tests {
    use m3_kernels::Precision;
    use m3_kernels::cpu::{self, InstructionSet};

    use super::*;

    fn open() -> Result<Device> {
        cpu::open(InstructionSet::chosen()?, Precision::Fast, None)
    }

    fn trial(attempts: Vec<Attempt>, gives_up: bool) -> Trial {
        let (held, report) = (open().unwrap(), String::new());
        Trial { held, attempts, cost: "is slower", way_out: "cpu", report, gives_up, tolerates_rounding: false }
    }

    #[test]
    fn a_gpu_that_was_not_asked_for_is_tested_only_once() {
        for (gives_up, second_time) in [(false, "do not work"), (true, "has failed its self-test")] {
            let broken = Attempt { key: "all".into(), without: "", open: Box::new(|| anyhow::bail!("broken")) };
            let (trial, folder) = (trial(vec![broken], gives_up), tempfile::tempdir().unwrap());
            let said = [(); 2].map(|()| trial.open(folder.path(), &mut |_| ()).err().unwrap().to_string());
            assert!(said[0].contains("do not work") && said[1].contains(second_time), "{said:?}");
        }
    }

    #[test]
    fn a_feature_that_twice_ends_the_process_is_left_out() {
        let attempts = vec![
            Attempt { key: "all".into(), without: "", open: Box::new(|| std::panic::resume_unwind(Box::new(()))) },
            Attempt { key: "few".into(), without: " without it", open: Box::new(open) },
        ];
        let trial = trial(attempts, false);
        let (folder, mut said) = (tempfile::tempdir().unwrap(), String::new());
        let survived = [(); 3].map(|()| {
            let run = || trial.open(folder.path(), &mut |notice| said = notice.to_string()).unwrap();
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).is_ok()
        });
        assert!(survived == [false, false, true] && said.contains("only without it, which is slower"), "{said}");
    }
}
