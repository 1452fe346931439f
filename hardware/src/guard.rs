//! Has a child try any shader that turns up after the self-test, as one for a later request's number of takes does.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail};
use m3_kernels::Program;
use m3_kernels::wgpu::{self, Form};
use m3_message::message;

use super::first_run::{Attempt, Trial};
use super::task::{Cause, Failure, Task};
use super::{child, record};

pub struct Guard {
    pub trial: Trial,
    pub attempt: Attempt,
    pub form: Form,
    pub has_fallback: bool,
    /// The shaders that have passed, or that could not be tried.
    pub seen: Mutex<BTreeSet<u64>>,
}

impl Guard {
    pub fn check(&self, program: &Program) -> Result<()> {
        let Self { trial, attempt, .. } = self;
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let excerpts = wgpu::excerpts(&self.form, [program], &mut seen.clone());
        let shaders = Vec::from_iter(excerpts.iter().flat_map(|excerpt| excerpt.shaders.clone()));
        if shaders.is_empty() {
            return Ok(());
        }
        let task = Task::Test { setup: attempt.setup.clone(), suite: false, excerpts, tolerates_rounding: true };
        let outcome = child::ask(&task, &mut |_| ()).map(|answer| answer.outcome);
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
