//! The self-test, the first time that this build meets a GPU, a driver or a shader, so that a wrong kernel gives an error
//! and never noise. If it fails, it is tried with fewer features, and what passed is remembered.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use m3_kernels::Pace;
use m3_kernels::suite::Excerpt;
use m3_message::{Field, Message, message};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::child::{self, Answer};
use super::probe::with_printed;
use super::task::{Cause, Failure, Setup, Task};
use super::{Notify, record, watch};

/// One way to use a GPU.
#[derive(Clone)]
pub struct Attempt {
    pub setup: Setup,
    /// Its settings. A pass with a feature turned off says nothing of a run with it on.
    pub key: String,
    /// What it leaves out, in words that follow a verb.
    pub without: &'static str,
}

/// What is known of an attempt.
#[derive(Default, Serialize, Deserialize)]
pub struct Verdict {
    pub has_passed_suite: bool,
    /// Those of models that have passed too.
    pub shaders: BTreeSet<u64>,
    pub failure: Option<String>,
    pub pace: Option<Pace>,
}

/// Marks the error of a GPU that this process must not touch again.
#[derive(Debug)]
pub struct Lost(String);

impl fmt::Display for Lost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Trial {
    /// The GPU and its driver, in words.
    pub gpu: String,
    /// Where the verdicts are kept.
    pub folder: PathBuf,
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
    /// Always [`perform`], but in tests.
    pub perform: fn(Task, Notify) -> Result<Value, Failure>,
}

/// In a child, unless there is none or the GPU is not to be had there, as when it has no room for a second process.
pub fn perform(task: Task, notify: Notify) -> Result<Value, Failure> {
    match child::ask(&task, notify) {
        None | Some(Answer { outcome: Err(Failure { cause: Cause::Closed | Cause::Shortage, .. }), .. }) => {
            watch::on_a_thread(task, notify)
        }
        Some(Answer { outcome, printed }) => {
            outcome.map_err(|failure| Failure { error: with_printed(failure.error, &printed), ..failure })
        }
    }
}

impl Trial {
    pub fn file(&self, attempt: &Attempt) -> PathBuf {
        record::path(&self.folder, [&self.gpu, &attempt.key])
    }

    fn verdict(&self, attempt: &Attempt) -> Verdict {
        record::read(&self.file(attempt)).unwrap_or_default()
    }

    /// It is measured once, so that what rests on it stays as it is. None if that fails.
    pub fn pace(&self, attempt: &Attempt) -> Option<Pace> {
        let mut verdict = self.verdict(attempt);
        if verdict.pace.is_none() && verdict.failure.is_none() {
            let measured = (self.perform)(Task::Time(attempt.setup.clone()), &mut |_| ());
            verdict.pace = serde_json::from_value(measured.ok()?).ok();
            record::write(&self.file(attempt), &verdict);
        }
        verdict.pace
    }

    /// The first of `attempts` that passes. `excerpts` gives the ops that would run an attempt's unseen shaders.
    pub fn first_to_pass<'a>(
        &self,
        attempts: &'a [Attempt],
        excerpts: impl Fn(&Attempt, &mut BTreeSet<u64>) -> Vec<Excerpt>,
        notify: Notify,
    ) -> Result<(&'a Attempt, Verdict)> {
        let Self { gpu, cost, folder, .. } = self;
        let folder = folder.display();
        let mut failures = Vec::new();
        let mut has_tested = false;
        for (index, attempt) in attempts.iter().enumerate() {
            let next = attempts.get(index + 1);
            let mut verdict = self.verdict(attempt);
            if let Some(failure) = verdict.failure.take().filter(|_| self.gives_up || next.is_some()) {
                failures.push(failure);
                continue;
            }
            let excerpts = excerpts(attempt, &mut verdict.shaders);
            if !verdict.has_passed_suite || !excerpts.is_empty() {
                let has_begun = std::mem::replace(&mut has_tested, true);
                if !has_begun && !verdict.has_passed_suite {
                    notify(&message!(Backend, format!("first run on {gpu}: compiling and checking the kernels")));
                }
                match (self.test(attempt, &mut verdict, excerpts, notify), next) {
                    (Ok(()), _) => {}
                    (Err(Failure { cause: Cause::Shortage | Cause::Stopped, error }), _) => return Err(error),
                    (Err(Failure { cause: Cause::Lost, error }), Some(Attempt { without, .. })) => {
                        bail!(error.context(Lost(format!(
                            "{gpu} stopped answering; start m3 again, and it will try{without}"
                        ))))
                    }
                    (Err(Failure { error, .. }), _) => {
                        failures.push(format!("{error:#}"));
                        continue;
                    }
                }
            }
            if let Some(why) = failures.last() {
                let only = format!("{gpu} passes its self-test only{}, which {cost}", attempt.without);
                notify(&message!(Backend, only, format!(": otherwise {why}; delete {folder} to test it again")));
            }
            return Ok((attempt, verdict));
        }
        if !has_tested {
            bail!(message!(Backend, format!("{gpu} has failed its self-test (delete {folder} to test it again)")));
        }
        if !self.gives_up {
            // No feature was to blame, so the next run starts from the top.
            for attempt in attempts {
                let _ = std::fs::remove_file(self.file(attempt));
            }
        }
        Err(self.refusal(&failures.pop().unwrap_or_default()).into())
    }

    /// Keeps the verdict, if there is one.
    fn test(
        &self,
        attempt: &Attempt,
        verdict: &mut Verdict,
        excerpts: Vec<Excerpt>,
        notify: Notify,
    ) -> Result<(), Failure> {
        let Self { tolerates_rounding, .. } = *self;
        let task =
            Task::Test { setup: attempt.setup.clone(), suite: !verdict.has_passed_suite, excerpts, tolerates_rounding };
        let rounds_differently = (self.perform)(task, notify).inspect_err(|failure| {
            if !matches!(failure.cause, Cause::Shortage | Cause::Stopped) {
                record::write(&self.file(attempt), &Verdict::of(failure));
            }
        })?;
        verdict.has_passed_suite = true;
        record::write(&self.file(attempt), verdict);
        if rounds_differently == true {
            let varies =
                "this driver's rounding depends on the size of a batch, so a seed may give another song among takes";
            notify(&message!(Backend, varies));
        }
        Ok(())
    }

    fn refusal(&self, failure: &str) -> Message {
        let wrong = format!("the kernels do not work on {}: {failure}; use ", self.gpu);
        let ticket = format!(", and please send the output of `m3-run selftest {}` with a bug ticket", self.report);
        message!(Backend, wrong, (Field::Backend, self.way_out), ticket)
    }
}

impl Verdict {
    pub fn of(failure: &Failure) -> Self {
        Self { failure: Some(format!("{:#}", failure.error)), ..Self::default() }
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use anyhow::anyhow;
    use m3_kernels::{Precision, cuda};

    use super::*;

    fn attempts() -> [Attempt; 2] {
        [(true, ""), (false, " without graphs")].map(|(graphs, without)| {
            let setup = Setup::Card(cuda::Options { graphs, ..cuda::Options::new(0, Precision::Fast) });
            Attempt { setup, key: without.into(), without }
        })
    }

    /// What two runs in a row end with.
    fn twice(gives_up: bool, perform: fn(Task, Notify) -> Result<Value, Failure>) -> [String; 2] {
        let folder = tempfile::tempdir().unwrap();
        let trial = Trial {
            gpu: "a GPU".into(),
            folder: folder.path().into(),
            cost: "is slower",
            way_out: "cpu",
            report: String::new(),
            gives_up,
            tolerates_rounding: false,
            perform,
        };
        [(); 2].map(|()| match trial.first_to_pass(&attempts(), |_, _| Vec::new(), &mut |_| ()) {
            Ok((attempt, _)) => format!("passes{}", attempt.without),
            Err(error) => error.to_string(),
        })
    }

    #[test]
    fn a_gpu_that_was_not_asked_for_is_tested_only_once() {
        for (gives_up, second_time) in [(false, "do not work"), (true, "has failed its self-test")] {
            let said = twice(gives_up, |_, _| Err(Cause::Fault.of(anyhow!("broken"))));
            assert!(said[0].contains("do not work") && said[1].contains(second_time), "{said:?}");
        }
    }

    #[test]
    fn a_test_that_was_stopped_counts_for_nothing() {
        assert_eq!(twice(true, |_, _| Err(Cause::Stopped.of(anyhow!("stopped")))), ["stopped"; 2]);
    }

    #[test]
    fn if_this_process_loses_the_gpu_the_next_goes_on() {
        let said = twice(false, |task, _| match task.subject().contains("graphs: true") {
            true => Err(Cause::Lost.of(anyhow!("lost"))),
            false => Ok(false.into()),
        });
        assert!(said[0].ends_with("it will try without graphs") && said[1] == "passes without graphs", "{said:?}");
    }
}
