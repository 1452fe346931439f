//! This process loads a driver, or opens a device, only once a child has done so and lived.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Error, Result};
use m3_message::{Field, Message, message};

use super::child::{self, Answer};
use super::choice::Stopped;
use super::task::{Cause, Failure, Setup, Task};

/// Makes a `call` to the driver of `setup`, unless that crashes as it opens.
pub fn guarded<T>(setup: &Setup, call: impl FnOnce() -> Result<T>) -> Result<T> {
    /// What each device's driver printed.
    static OPENED: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
    // Held to the end, as only one thread at a time can set standard error aside.
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    let task = Task::Open(setup.clone());
    let printed = match opened.get(&task.subject()) {
        Some(printed) => printed.clone(),
        None => survives(&task)?,
    };
    opened.insert(task.subject(), printed.clone());
    let outcome = if printed.is_empty() { call() } else { quietly(call) };
    outcome.map_err(|error| with_printed(error, &printed))
}

/// A plain refusal passes, since this process then gets one of its own, with its kind and its fields.
fn survives(task: &Task) -> Result<String> {
    match child::ask(task, &mut |_| ()) {
        Some(Answer { outcome: Err(Failure { cause: Cause::Fault | Cause::Lost, error, .. }), printed }) => {
            let crash = message!(Backend, "cannot open the GPU").because(&error);
            Err(with_printed(crash.then("; update its driver, or use ").then((Field::Backend, "cpu")).into(), &printed))
        }
        Some(Answer { outcome: Err(Failure { cause: Cause::Stopped, error, .. }), .. }) => Err(error),
        answer => Ok(answer.map(|answer| answer.printed).unwrap_or_default()),
    }
}

pub fn with_printed(error: Error, printed: &str) -> Error {
    match Message::copy_of(&error).downcast::<Message>() {
        Ok(message) if !printed.is_empty() && !error.is::<Stopped>() => {
            message.then(format!(" (the driver printed: {printed})")).into()
        }
        _ => error,
    }
}

/// Discards standard error meanwhile. That of other threads goes with it, so this is only for a driver that is known to print.
#[cfg(unix)]
fn quietly<T>(call: impl FnOnce() -> T) -> T {
    use std::os::fd::{AsFd, OwnedFd};

    use nix::unistd::dup2_stderr;

    struct Aside(OwnedFd);

    impl Drop for Aside {
        fn drop(&mut self) {
            let _ = dup2_stderr(&self.0);
        }
    }

    let set_aside = || {
        let aside = Aside(std::io::stderr().as_fd().try_clone_to_owned().ok()?);
        dup2_stderr(std::fs::File::options().write(true).open("/dev/null").ok()?).ok().map(|()| aside)
    };
    let _aside = set_aside();
    call()
}

/// Windows' drivers print to the debugger.
#[cfg(not(unix))]
fn quietly<T>(call: impl FnOnce() -> T) -> T {
    call()
}
