//! `m3-run batch`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use m3_api::Family;

use super::args::{Hardware, Model};
use super::destinations::check_folder;
use super::interrupt::{catch_interrupts, stop_if_interrupted};
use crate::batch::{self, Settings};
use crate::terminal::inform;
use m3_api::speech::{CONSENT, Voices};

const HELP: &str = r#"A request has the song's options as fields, with _ for -, or with --speech those of `m3-run speak`. It may also have
"out", its file in --out-dir, and "id", which its answers repeat. Each answer is a line of JSON on standard output.
Run again, the same command skips what is done.

Examples:
  m3-run batch songs.jsonl --out-dir songs
  echo '{"caption": "A music box", "instrumental": true, "duration": 5, "out": "box.flac"}' | m3-run batch - --demo"#;

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// One JSON object a line, or a file with one object or an array of them; - for standard input
    #[arg(value_name = "FILE")]
    requests: PathBuf,
    /// The folder for the audio and the recipes [default: the current one]
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
    /// Make Higgs Audio's speech, and not songs; with --model, its package decides
    #[arg(long)]
    speech: bool,
    /// A folder of clips, NAME.wav or the like, each with any words in NAME.txt; it implies --speech
    #[arg(long, value_name = "DIR")]
    voices: Option<PathBuf>,
    /// The most takes to make at once, if memory allows; it changes no sample
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=32))]
    batch: usize,
    /// Discard any file that a line replaces, which otherwise moves to m3-replaced/ beside it
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    model: Model,
    #[command(flatten, next_help_heading = "Hardware")]
    hardware: Hardware,
}

pub fn run(args: &Args) -> Result<()> {
    let lines = batch::read(&args.requests)?;
    let folder = args.out_dir.clone().unwrap_or_default();
    check_folder(&folder)?;
    let voices = args.voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
    let package = args.model.find(args.speech || args.voices.is_some(), &args.hardware)?;
    match package.family {
        Family::Music3 => inform(package.notice()),
        Family::Higgs => inform(format_args!("{} {CONSENT}", package.notice())),
    }
    catch_interrupts();
    let settings = Settings {
        voices,
        insists_on_variant: args.model.variant.is_some(),
        overwrite: args.overwrite,
        folder,
        most_takes: args.batch,
        ensure_wanted: stop_if_interrupted,
    };
    batch::run(package, &settings, lines)
}
