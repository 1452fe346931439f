//! `m3-convert`: parses the command line, shows progress and sets the exit status.

mod args;

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, FromArgMatches};
use m3_api::demo;
use m3_convert::{Event, Rebuild};
use serde::Serialize;

use self::args::{Args, Command};
use crate::terminal::{escaped, say, show_loading, worded};

/// Runs the program, whose name is the first of `words`, and returns its exit status.
pub fn main(words: Vec<OsString>, version: &'static str) -> u8 {
    let Err(error) = call(words, version, show_loading()).and_then(|results| print(&results)) else { return 0 };
    if let Some(misuse) = error.downcast_ref::<clap::Error>() {
        misuse.exit();
    }
    say(format_args!("error: {}", worded(&error)));
    1
}

/// Does the program's work, and returns what it would print. A fault in the `words` is a [`clap::Error`].
pub fn call(words: Vec<OsString>, version: &'static str, listener: impl FnMut(Event) + Send) -> Result<String> {
    let args = Args::from_arg_matches(&Args::command().version(version).try_get_matches_from(words)?)?;
    let threads = rayon::ThreadPoolBuilder::new().num_threads(args.threads.unwrap_or(0).into()).build();
    threads.context("--threads")?.install(|| run(args, listener))
}

fn run(args: Args, listener: impl FnMut(Event)) -> Result<String> {
    Ok(match &args.command {
        Some(Command::Verify { dir, variant, against, same_tensors }) => {
            let verified = m3_convert::verify(dir, variant.as_deref(), against.as_deref(), listener)?;
            let same = same_tensors.as_ref().map(|earlier| m3_convert::same_tensors(dir, earlier, variant.as_deref()));
            let lines =
                same.transpose()?.into_iter().flatten().map(|name| format!("ok: variant {name}: the same tensors\n"));
            verified.to_string() + &String::from_iter(lines)
        }
        Some(Command::Rebuild { package, out, source, lora, variant }) => {
            // The toy's source is built in.
            let is_toy = source.is_empty() && m3_convert::is_local_toy(package);
            let demo = is_toy.then(demo::checkpoint).transpose()?;
            let asked = Rebuild {
                package: package.clone(),
                out: out.clone(),
                sources: source.iter().cloned().chain(demo.iter().map(|demo| demo.path().into())).collect(),
                adapters: lora.clone(),
                variant: variant.clone(),
            };
            m3_convert::rebuild(&asked, listener)?.to_string()
        }
        Some(Command::Inspect { path, svg, json }) => match (m3_convert::CostMap::read(path)?, svg) {
            (None, None) => show(m3_convert::inspect(path, listener)?, *json)?,
            (None, Some(_)) => bail!("--svg draws an importance file, and {} is not one", path.display()),
            (Some(costs), None) => show(costs, *json)?,
            (Some(costs), Some(svg)) => {
                ensure!(!svg.exists(), "{} exists; give another --svg", svg.display());
                m3_files::atomic::write(svg, costs.svg()?)?;
                show(costs, *json)?
            }
        },
        Some(Command::List { dir, json }) => show(m3_convert::list(dir.as_deref())?, *json)?,
        Some(Command::Remove { variant, out }) => m3_convert::remove(variant, out.as_deref())?.to_string(),
        None => convert(args, listener)?,
    })
}

fn show(results: impl Display + Serialize, as_json: bool) -> Result<String> {
    Ok(if as_json { serde_json::to_string_pretty(&results)? + "\n" } else { results.to_string() })
}

/// One entry for each variant.
#[derive(Serialize)]
struct Variants<T> {
    version: u32,
    variants: Vec<T>,
}

impl<T: Display> Display for Variants<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.variants.iter().map(T::to_string)).join("\n"))
    }
}

fn convert(args: Args, mut listener: impl FnMut(Event)) -> Result<String> {
    let (is_demo, dry_run, json) = (args.demo, args.dry_run, args.json);
    let mut variants = args.options()?;
    let demo = is_demo.then(demo::checkpoint).transpose()?;
    if let Some(demo) = &demo {
        variants.iter_mut().for_each(|options| options.sources.push(demo.path().into()));
    }
    if dry_run {
        let plans = variants.iter().map(|options| m3_convert::dry_run(options, &mut listener));
        return show(Variants { version: 1, variants: plans.collect::<Result<_>>()? }, json);
    }
    show(Variants { version: 1, variants: m3_convert::convert_all(&variants, listener)? }, json)
}

fn print(results: &str) -> Result<()> {
    match io::stdout().write_all(escaped(results).as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}
