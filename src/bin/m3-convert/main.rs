//! `m3-convert`: parses the command line, shows progress and sets the exit status.

mod args;
mod progress;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::{Args, Command};
use crate::progress::Progress;

fn main() -> ExitCode {
    match run(Args::parse()).and_then(|results| print(&results)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // With stderr closed too, the exit status is all that is left to say it with.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<String> {
    if let Some(threads) = args.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global().context("--threads")?;
    }
    let mut progress = Progress::default();
    let listener = |event| progress.show(event);
    Ok(match &args.command {
        Some(Command::Verify { dir, against }) => m3_convert::verify(dir, against.as_deref(), listener)?.to_string(),
        Some(Command::Inspect { path, json: true }) => {
            serde_json::to_string_pretty(&m3_convert::inspect(path, listener)?)? + "\n"
        }
        Some(Command::Inspect { path, json: false }) => m3_convert::inspect(path, listener)?.to_string(),
        None if args.dry_run => m3_convert::dry_run(&args.options(), listener)?.to_string(),
        None => m3_convert::convert(&args.options(), listener)?.to_string(),
    })
}

fn print(results: &str) -> Result<()> {
    match io::stdout().write_all(results.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}
