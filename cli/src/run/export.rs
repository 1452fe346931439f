//! `m3-run export`: another format, level or tags for a finished file.

use std::path::PathBuf;

use anyhow::Result;
use m3_api::{Destination, Family};

use super::destinations::{all_differ, container, is_stream};
use super::{finishing, misuse, print, usage};
use crate::terminal::tell;

const EXAMPLES: &str = "Examples:
  m3-run export song.wav --out single.flac --loudness -14 --title \"Tin Roof\" --artist \"Me\" --cover cover.jpg
  m3-run export single.flac --out single.mp3";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file to read. Whatever no option changes is carried over
    audio: PathBuf,
    /// The file to write, whose extension decides its kind; it may be the same file
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    finishing: finishing::Args,
}

pub fn run(args: &Args) -> Result<()> {
    if is_stream(&args.out) {
        return Err(usage("export writes a file; give --out a name"));
    }
    let mut file = args.finishing.read(false)?;
    file.format = Some(container(&args.out)?);
    let format = file.given_format();
    let tags = format.validate().and_then(|()| file.given_tags()).map_err(misuse)?;
    all_differ([args.out.as_path()].into_iter(), args.finishing.cover.iter())?;
    let destination = Destination::new(Family::Higgs, &args.out, args.finishing.overwrite)?;
    destination.export(&args.audio, format, tags.as_ref())?.iter().for_each(tell);
    print(args.out.display())
}
