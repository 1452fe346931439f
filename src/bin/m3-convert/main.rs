//! `m3-convert`: parses the command line, shows progress and sets the exit status.

mod args;
mod progress;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use m3::internal::demo;
use m3_convert::Event;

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
        None => convert(args, listener)?,
    })
}

fn convert(args: Args, mut listener: impl FnMut(Event)) -> Result<String> {
    let (demo, dry_run) = (args.demo.then(demo::checkpoint).transpose()?, args.dry_run);
    let mut options = args.options();
    if let Some(demo) = &demo {
        listener(Event::Notice(demo::NOTICE.into()));
        options.sources.push(demo.path().into());
    }
    if dry_run {
        return Ok(m3_convert::dry_run(&options, listener)?.to_string());
    }
    Ok(m3_convert::convert(&options, listener)?.to_string())
}

fn print(results: &str) -> Result<()> {
    match io::stdout().write_all(results.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}
