//! Has a child try any shader that turns up after the self-test, as one for a later request's number of takes does.

use std::collections::BTreeSet;
use std::slice;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail};
use m3_kernels::Program;
use m3_kernels::wgpu::{self, Form, Tiling};
use m3_message::message;
use serde_json::Value;

use super::first_run::{Attempt, Trial};
use super::task::{Cause, Failure, Task};
use super::tuning::Tuner;
use super::{Notify, child, record};

pub struct Guard {
    pub trial: Trial,
    pub attempt: Attempt,
    /// The attempt's form, in the fastest tiling.
    pub tuned: Form,
    pub has_fallback: bool,
    /// The shaders that have passed, or that could not be tried.
    pub seen: Mutex<BTreeSet<u64>>,
}

/// None if there can be no child.
pub fn ask(task: &Task, notify: Notify) -> Option<Result<Value, Failure>> {
    child::ask(task, notify).map(|answer| answer.outcome)
}

impl Guard {
    /// Gives the tiling in which the program is to run.
    pub fn check(&self, program: &Program) -> Result<Tiling> {
        let (_, _, usual) = self.attempt.setup.adapter();
        self.test(program, usual)?;
        let tuner = Tuner { trial: &self.trial, attempt: &self.attempt, ask };
        let is_tuned =
            self.tuned != usual && tuner.changes_no_bit(self.tuned, slice::from_ref(program), &mut |_| ())?;
        Ok(if is_tuned { self.tuned } else { usual }.tiling)
    }

    fn test(&self, program: &Program, form: Form) -> Result<()> {
        let Self { trial, attempt, .. } = self;
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let excerpts = wgpu::excerpts(&form, [program], &mut seen.clone());
        let shaders = Vec::from_iter(excerpts.iter().flat_map(|excerpt| excerpt.shaders.clone()));
        if shaders.is_empty() {
            return Ok(());
        }
        let task = Task::Test { setup: attempt.setup.clone(), suite: false, excerpts, tolerates_rounding: true };
        let outcome = ask(&task, &mut |_| ());
        let mut verdict = trial.verdict(attempt);
        match outcome {
            Some(Ok(_)) => {
                verdict.shaders.extend(&shaders);
                record::write(&trial.file(attempt), &verdict);
            }
            Some(Err(Failure { cause: Cause::Stopped, error, .. })) => return Err(error),
            Some(Err(Failure { cause: Cause::Fault, error, .. })) => {
                let refusal = message!(Backend, format!("a shader does not work on {}", trial.gpu)).because(&error);
                if !self.has_fallback {
                    bail!(refusal);
                }
                // The next start will not know of this request either, so the whole form must go.
                verdict.failure = Some(format!("{error:#}"));
                record::write(&trial.file(attempt), &verdict);
                bail!(refusal.then("; start m3 again, and it will go on with simpler shaders"));
            }
            // Beside the model, a child may find no memory, and on Metal that shows as a lost device. The suite's word must do.
            Some(Err(_)) | None => {}
        }
        seen.extend(shaders);
        Ok(())
    }
}
