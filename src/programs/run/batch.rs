//! `m3-run batch`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use m3_model::Family;

use super::args::{Hardware, Model};
use super::destinations::check_folder;
use super::interrupt::{catch_interrupts, stop_if_interrupted};
use crate::batch::{self, Settings};
use crate::internal::terminal::inform;
use crate::serve::{CONSENT, SONG_LICENCE, SPEECH_LICENCE};
use crate::speech::Voices;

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
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    hardware: Hardware,
}

pub fn run(args: &Args) -> Result<()> {
    let lines = batch::read(&args.requests)?;
    let folder = args.out_dir.clone().unwrap_or_default();
    check_folder(&folder)?;
    let voices = args.voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
    let mut options = args.hardware.options(&args.model.variant);
    let (package, demo) = args.model.locate_either(args.speech || args.voices.is_some(), &mut options)?;
    let toy = m3_model::package::toy_notice(&package, options.variant.as_deref());
    match m3_model::package::family(&package) {
        Family::Music3 => inform(toy.unwrap_or(SONG_LICENCE)),
        Family::Higgs => inform(format_args!("{} {CONSENT}", toy.unwrap_or(SPEECH_LICENCE))),
    }
    catch_interrupts();
    let settings = Settings {
        package,
        voices,
        options,
        insists_on_variant: args.model.variant.is_some(),
        is_demo: demo.is_some(),
        folder,
        most_takes: args.batch,
        ensure_wanted: stop_if_interrupted,
    };
    batch::run(&settings, lines)
}
