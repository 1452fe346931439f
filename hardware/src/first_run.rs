//! The self-test, the first time that this build meets a GPU, a driver or a shader, so that a wrong kernel gives an error
//! and never noise. If it fails, it is tried with fewer features, and what passed is remembered.

use std::collections::{BTreeMap, BTreeSet};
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
    /// Why it can be used for nothing.
    pub failure: Option<String>,
    /// Those of models that have passed, and those that rule it out only for work that needs them.
    pub shaders: BTreeSet<u64>,
    pub failed_shaders: BTreeMap<u64, String>,
    pub pace: Option<Pace>,
    /// Whether other tiles have given other bits, or may.
    pub keeps_its_tiles: bool,
}

/// Marks the error of a GPU that this process must not touch again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Lost(String);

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
            outcome.map_err(|Failure { cause, error, cases_left }| {
                // What is lost to the child is not lost to us.
                let cause = if cause == Cause::Lost { Cause::Fault } else { cause };
                Failure { cause, error: with_printed(error, &printed), cases_left }
            })
        }
    }
}

impl Trial {
    pub fn file(&self, attempt: &Attempt) -> PathBuf {
        record::path(&self.folder, [&self.gpu, &attempt.key])
    }

    pub fn verdict(&self, attempt: &Attempt) -> Verdict {
        record::read(&self.file(attempt)).unwrap_or_default()
    }

    /// Says that the wait is for a first run, unless something of the GPU's is known already.
    pub fn announce(&self, attempts: &[Attempt], notify: Notify) {
        if !attempts.iter().any(|attempt| self.file(attempt).exists()) {
            notify(&message!(Backend, format!("first run on {}: compiling and checking the kernels", self.gpu)));
        }
    }

    /// It is measured once, so that what rests on it stays as it is. None if that fails.
    pub fn pace(&self, attempt: &Attempt) -> Option<Pace> {
        let mut verdict = self.verdict(attempt);
        if verdict.pace.is_none() && verdict.failure.is_none() {
            match (self.perform)(Task::Time(attempt.setup.clone()), &mut |_| ()) {
                Ok(pace) => verdict.pace = serde_json::from_value(pace).ok(),
                // The suite would only meet the same crash, or wait out the same hang.
                Err(Failure { cause: Cause::Fault, error, .. }) if !verdict.has_passed_suite => {
                    verdict.failure = Some(format!("timing it failed: {error:#}"));
                }
                Err(_) => return None,
            }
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
    ) -> Result<&'a Attempt> {
        let Self { gpu, cost, folder, .. } = self;
        let folder = folder.display();
        let mut last_failure = None;
        let mut has_tested = false;
        for (index, attempt) in attempts.iter().enumerate() {
            let next = attempts.get(index + 1);
            let heeds_failures = self.gives_up || next.is_some();
            let verdict = self.verdict(attempt);
            if heeds_failures && verdict.failure.is_some() {
                last_failure = verdict.failure;
                continue;
            }
            let excerpts = excerpts(attempt, &mut verdict.shaders.clone());
            let mut needed = excerpts.iter().flat_map(|excerpt| &excerpt.shaders);
            if let Some(failure) = needed.find_map(|it| verdict.failed_shaders.get(it)).filter(|_| heeds_failures) {
                last_failure = Some(failure.clone());
                continue;
            }
            if !verdict.has_passed_suite || !excerpts.is_empty() {
                has_tested = true;
                match (self.test(attempt, verdict, excerpts, notify), next) {
                    (Ok(()), _) => {}
                    (Err(Failure { cause: Cause::Shortage | Cause::Stopped, error, .. }), _) => return Err(error),
                    (Err(Failure { cause: Cause::Lost, error, .. }), Some(Attempt { without, .. })) => {
                        let again = format!("{gpu} stopped answering; start m3 again, and it will try{without}");
                        bail!(error.context(Lost(again)))
                    }
                    (Err(Failure { error, .. }), _) => {
                        last_failure = Some(format!("{error:#}"));
                        continue;
                    }
                }
            }
            if let Some(why) = last_failure {
                let only = format!("{gpu} passes its self-test only{}, which {cost}", attempt.without);
                notify(&message!(Backend, only, format!(": otherwise {why}; delete {folder} to test it again")));
            }
            return Ok(attempt);
        }
        if !has_tested {
            bail!(message!(Backend, format!("{gpu} has failed its self-test (delete {folder} to test it again)")));
        }
        if !self.gives_up && attempts.iter().all(|attempt| self.verdict(attempt).failure.is_some()) {
            // No feature was to blame, so the next run starts from the top.
            for attempt in attempts {
                let _ = std::fs::remove_file(self.file(attempt));
            }
        }
        Err(self.refusal(&last_failure.unwrap_or_default()).into())
    }

    /// Keeps what it shows.
    fn test(
        &self,
        attempt: &Attempt,
        mut verdict: Verdict,
        excerpts: Vec<Excerpt>,
        notify: Notify,
    ) -> Result<(), Failure> {
        let mut shaders = Vec::from_iter(excerpts.iter().map(|excerpt| excerpt.shaders.clone()));
        let setup = attempt.setup.clone();
        let Self { tolerates_rounding, .. } = *self;
        let task = Task::Test { setup, suite: !verdict.has_passed_suite, excerpts, tolerates_rounding };
        let outcome = (self.perform)(task, notify);
        verdict.failure = None;
        match &outcome {
            Ok(_) => {}
            Err(Failure { cause: Cause::Shortage | Cause::Stopped, .. }) => return outcome.map(drop),
            Err(Failure { error, cases_left: Some(left), .. }) if *left <= shaders.len() => {
                let failed = shaders.split_off(shaders.len() - left).swap_remove(0);
                verdict.failed_shaders.extend(failed.into_iter().map(|shader| (shader, format!("{error:#}"))));
            }
            Err(Failure { error, .. }) => verdict.failure = Some(format!("{error:#}")),
        }
        if verdict.failure.is_none() {
            verdict.has_passed_suite = true;
            verdict.shaders.extend(shaders.concat());
        }
        let rounds_differently = outcome.as_ref().is_ok_and(|differs| *differs == true);
        verdict.keeps_its_tiles |= rounds_differently;
        record::write(&self.file(attempt), &verdict);
        outcome?;
        if rounds_differently {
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

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use anyhow::anyhow;
    use m3_kernels::ops::Increment;
    use m3_kernels::{Precision, Workload, cuda};

    use super::*;

    fn attempts() -> [Attempt; 2] {
        [(true, ""), (false, " without graphs")].map(|(graphs, without)| {
            let setup = Setup::Card(cuda::Options { graphs, ..cuda::Options::new(0, Precision::Fast) });
            Attempt { setup, key: without.into(), without }
        })
    }

    /// What some runs in a row end with, each of which needs one shader.
    fn runs<const N: usize>(
        gives_up: bool,
        shaders: [u64; N],
        perform: fn(Task, Notify) -> Result<Value, Failure>,
    ) -> [String; N] {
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
        let op = Increment { counters: cuda::on_paper().buffer(1, 1).unwrap() };
        shaders.map(|shader| {
            let excerpts = |_: &Attempt, seen: &mut BTreeSet<u64>| {
                Vec::from_iter(
                    seen.insert(shader).then(|| Excerpt::new("", Workload::Step, op.clone().into(), vec![shader])),
                )
            };
            match trial.first_to_pass(&attempts(), excerpts, &mut |_| ()) {
                Ok(attempt) => format!("passes{}", attempt.without),
                Err(error) => error.to_string(),
            }
        })
    }

    #[test]
    fn a_shader_that_fails_rules_out_only_the_work_that_needs_it() {
        // Shader 2 fails with graphs, and shader 3 in every way.
        let said = runs(true, [2, 1, 2, 3, 3, 1], |task, _| {
            let Task::Test { excerpts, .. } = &task else { unreachable!() };
            match (excerpts[0].shaders[0], task.subject().contains("graphs: true")) {
                (2, true) | (3, _) => Err(Failure { cases_left: Some(1), ..Cause::Fault.of(anyhow!("wrong")) }),
                _ => Ok(false.into()),
            }
        });
        assert_eq!(
            [0, 1, 2, 5].map(|run| &said[run]),
            ["passes without graphs", "passes", "passes without graphs", "passes"]
        );
        assert!(said[3].contains("do not work") && said[4].contains("has failed its self-test"), "{said:?}");
    }

    #[test]
    fn a_gpu_that_was_not_asked_for_is_tested_only_once() {
        for (gives_up, second_time) in [(false, "do not work"), (true, "has failed its self-test")] {
            let said = runs(gives_up, [1, 1], |_, _| Err(Cause::Fault.of(anyhow!("broken"))));
            assert!(said[0].contains("do not work") && said[1].contains(second_time), "{said:?}");
        }
    }

    #[test]
    fn a_test_that_was_stopped_counts_for_nothing() {
        assert_eq!(runs(true, [1, 1], |_, _| Err(Cause::Stopped.of(anyhow!("stopped")))), ["stopped"; 2]);
    }

    #[test]
    fn if_this_process_loses_the_gpu_the_next_goes_on() {
        let said = runs(false, [1, 1], |task, _| match task.subject().contains("graphs: true") {
            true => Err(Cause::Lost.of(anyhow!("lost"))),
            false => Ok(false.into()),
        });
        assert!(said[0].ends_with("it will try without graphs") && said[1] == "passes without graphs", "{said:?}");
    }
}
