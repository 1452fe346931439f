//! `m3-run`: turns a caption and lyrics into a song.

mod args;
mod batch;
mod bench;
mod calibrate;
mod commands;
mod destinations;
mod devices;
mod eval;
mod export;
mod finishing;
mod flags;
mod help;
mod metrics;
mod preview;
mod progress;
mod serve;
mod song;
mod speak;
mod text;

use std::ffi::OsString;
use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use m3_measure::{Usage, misuse, selftest, usage};

use self::commands::{Cli, Command};
use crate::terminal::{be_quiet, escaped, note, say, worded};

/// A result, on standard output.
fn print(line: impl fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{}", escaped(line)).context("cannot write to stdout")
}

fn run(cli: Cli, version: &str) -> Result<()> {
    if cli.quiet {
        be_quiet();
    }
    match cli.command {
        None => song::run(&cli.song),
        Some(Command::Caption { fields }) => print(fields.text().map_err(misuse)?),
        Some(Command::Serve(args)) => serve::run(&args),
        Some(Command::Batch(args)) => batch::run(&args),
        Some(Command::Speak(args)) => speak::run(&args),
        Some(Command::Export(args)) => export::run(&args),
        Some(Command::Devices { json, hardware }) => devices::run(json, &hardware),
        Some(Command::Selftest { quick, hardware }) => selftest::run(&hardware, quick, version, note, print),
        Some(Command::Bench(args)) => bench::run(&args),
        Some(Command::Eval(args)) => eval::run(&args),
        Some(Command::Calibrate(args)) => calibrate::run(&args),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command().version(version.to_owned()), "m3-run", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

/// The interrupt handler takes hang-ups too, which would undo `nohup`. Threads inherit the mask, so this comes first.
#[cfg(unix)]
fn outlive_the_terminal_if_logging() {
    use nix::sys::signal::{SigSet, Signal};

    if !io::IsTerminal::is_terminal(&io::stderr()) {
        let _ = SigSet::from(Signal::SIGHUP).thread_block();
    }
}

/// Runs the program, whose name is the first of `words`, and returns its exit status.
pub fn main(words: Vec<OsString>, version: &'static str) -> u8 {
    #[cfg(unix)]
    outlive_the_terminal_if_logging();
    let cli = Cli::from_arg_matches(&help::command(&words).version(version).get_matches_from(words))
        .unwrap_or_else(|error| error.exit());
    let Err(error) = run(cli, version) else { return 0 };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    say(format_args!("error: {}", worded(&error)));
    if error.is::<Usage>() { 2 } else { 1 }
}
