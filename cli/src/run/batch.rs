//! `m3-run batch`.

use std::path::PathBuf;

use anyhow::Result;
use m3_api::Family;
use m3_api::speech::CONSENT;

use super::args::Resident;
use super::destinations::check_folder;
use crate::batch::{self, Settings};
use crate::interrupt::catch_interrupts;
use crate::terminal::inform;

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
    /// Discard any file that a line replaces, which otherwise moves to m3-replaced/ beside it
    #[arg(long)]
    overwrite: bool,
    /// Say what would be made, skipped and replaced; write nothing, and download nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    resident: Resident,
}

pub fn run(args: &Args) -> Result<()> {
    let lines = batch::read(&args.requests)?;
    let folder = args.out_dir.clone().unwrap_or_default();
    check_folder(&folder)?;
    let (package, voices) = args.resident.find(args.dry_run)?;
    match package.family {
        Family::Music3 => inform(package.notice()),
        Family::Higgs => inform(format_args!("{} {CONSENT}", package.notice())),
    }
    catch_interrupts();
    let settings = Settings {
        voices,
        asked: args.resident.model.load_options(&args.resident.hardware),
        dry_run: args.dry_run,
        overwrite: args.overwrite,
        folder,
        most_takes: args.resident.batch,
    };
    batch::run(package, &settings, lines)
}
