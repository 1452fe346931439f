//! A child process that meets a GPU's driver first, so that a crash or a hang is not the user's.
//!
//! It reads one [`Task`] as a line of JSON, and answers in lines that start with [`MARK`]. All else that it prints is the
//! driver's.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::anyhow;
use serde_json::Value;

use super::choice::Stopped;
use super::task::{Cause, Failure, Reply, Task};
use super::watch::{BEAT, follow};
use super::{Notify, record};

const MARK: &str = "\u{1}m3 ";
/// For a child to say that it is one, even on a machine that is swapping.
const START: Duration = Duration::from_secs(60);
/// For it to end by itself, which lets a driver save its compiled shaders.
const GRACE: Duration = Duration::from_secs(2);
/// Of what the driver prints, the last so many lines are kept.
const KEPT_LINES: usize = 8;

static COMMAND: OnceLock<(OsString, Vec<OsString>)> = OnceLock::new();

/// Names a program that calls [`answer`] when it is given `arguments`.
pub fn start_with(program: OsString, arguments: Vec<OsString>) {
    let _ = COMMAND.set((program, arguments));
}

/// The whole life of a child.
pub fn answer() -> ! {
    // In one write, so that nothing of the driver's gets into the line.
    let say = |line: String| drop(io::stdout().write_all(format!("{MARK}{line}\n").as_bytes()));
    say(record::build());
    let task = io::stdin().lines().next().and_then(|line| serde_json::from_str::<Task>(&line.ok()?).ok());
    // The input ends with the parent, and nobody else would end a child that hangs.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    });
    let Some(task) = task else { process::exit(2) };
    task.perform(&|reply| say(serde_json::to_string(&reply).expect("plain data")));
    process::exit(0)
}

pub struct Answer {
    pub outcome: Result<Value, Failure>,
    /// By the driver.
    pub printed: String,
}

/// None if there is no child to ask.
pub fn ask(task: &Task, notify: Notify) -> Option<Answer> {
    let mut child = Running::start()?;
    writeln!(child.process.stdin.as_mut()?, "{}", serde_json::to_string(task).ok()?).ok()?;
    let outcome = follow(&child.replies, BEAT, || death(end(&mut child.process)), notify);
    let _ = child.replies.recv_timeout(GRACE);
    let printed = child.printed.lock().unwrap_or_else(PoisonError::into_inner).join("; ");
    Some(Answer { outcome, printed })
}

struct Running {
    process: Child,
    replies: Receiver<Reply>,
    printed: Arc<Mutex<Vec<String>>>,
}

impl Running {
    /// None unless it greets us as this very build: the program may have been replaced since we started.
    fn start() -> Option<Self> {
        let (program, arguments) = COMMAND.get()?;
        let (output, writer) = io::pipe().ok()?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(writer.try_clone().ok()?).stderr(writer);
        // `CREATE_NO_WINDOW`: a program with no console would have one flash up.
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(&mut command, 0x0800_0000);
        let (sender, replies) = mpsc::channel();
        let child = Self { process: command.spawn().ok()?, replies, printed: Arc::default() };
        // It holds the pipe open.
        drop(command);

        let (greeter, greeting) = mpsc::channel();
        let printed = child.printed.clone();
        thread::Builder::new().spawn(move || listen(output, &greeter, &sender, &printed)).ok()?;
        (greeting.recv_timeout(START).ok()? == record::build()).then_some(child)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A process that is stuck in the driver may outlast a kill, so this does not wait for long.
        if self.process.kill().is_ok() {
            end(&mut self.process);
        }
    }
}

fn end(process: &mut Child) -> Option<ExitStatus> {
    const TRIES: u32 = 400;
    for _ in 0..TRIES {
        match process.try_wait().ok()? {
            None => thread::sleep(GRACE / TRIES),
            status => return status,
        }
    }
    None
}

fn listen(output: io::PipeReader, greeter: &Sender<String>, replies: &Sender<Reply>, printed: &Mutex<Vec<String>>) {
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let (theirs, ours) = line.split_once(MARK).unwrap_or((&line, ""));
        let mut printed = printed.lock().unwrap_or_else(PoisonError::into_inner);
        let theirs = String::from_iter(theirs.trim().chars().take(300));
        if !theirs.is_empty() && !printed.contains(&theirs) {
            printed.push(theirs);
            let excess = printed.len().saturating_sub(KEPT_LINES);
            printed.drain(..excess);
        }
        match serde_json::from_str(ours) {
            Ok(reply) => drop(replies.send(reply)),
            Err(_) if !ours.is_empty() => drop(greeter.send(ours.trim_end().into())),
            Err(_) => {}
        }
    }
}

fn death(status: Option<ExitStatus>) -> Failure {
    let how = status.map_or("with no status".into(), |status| status.to_string());
    match status.is_some_and(is_from_outside) {
        true => Cause::Stopped.of(Stopped(how).into()),
        false => Cause::Fault.of(anyhow!("the driver crashed ({how})")),
    }
}

/// A hang-up, Ctrl-C, Ctrl-\, a kill such as that for lack of memory, or a request to end.
#[cfg(unix)]
fn is_from_outside(status: ExitStatus) -> bool {
    matches!(std::os::unix::process::ExitStatusExt::signal(&status), Some(1 | 2 | 3 | 9 | 15))
}

/// `STATUS_CONTROL_C_EXIT`, or what the Task Manager gives.
#[cfg(not(unix))]
fn is_from_outside(status: ExitStatus) -> bool {
    matches!(status.code().map(i32::cast_unsigned), Some(0xC000_013A | 1))
}
