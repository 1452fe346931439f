//! `m3-run calibrate`: runs some songs, and writes an importance file.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use m3_api::{Destination, DitArithmetic, Family};
use m3_files::check_writable;

use super::args::Hardware;
use super::print;
use super::progress::Progress;
use crate::terminal::{note, show_loading};

#[derive(clap::Args)]
pub struct Args {
    /// The variant to measure; take the widest that runs [default: the last converted]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The importance file to write [default: importance.safetensors, if that is free]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Discard any file that it replaces, which otherwise moves to m3-replaced/ beside it
    #[arg(long)]
    overwrite: bool,
    /// Leave out what each matrix costs, which only --fit and --fit-size use
    #[arg(long)]
    no_costs: bool,
    #[command(flatten)]
    material: m3_measure::Material,
    #[command(flatten, next_help_heading = "Hardware")]
    hardware: Hardware,
}

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or("importance.safetensors".into());
    ensure!(args.out.is_some() || !out.exists(), "{} exists; give --out", out.display());
    check_writable(&out).context("--out")?;
    let mut options = args.hardware.options();
    options.variant = args.variant.clone();
    // So that what is measured does not depend on what `auto` takes on this device.
    options.dit_arithmetic = args.hardware.dit_arithmetic.unwrap_or(DitArithmetic::Stored);
    let dir = args.material.locate(Some(Family::Music3), &mut options, show_loading())?;
    let mut progress = Progress::default();
    let mut overwrite = args.overwrite;
    let keep = |bytes: &[u8]| {
        // The second time, the file there is our own.
        Destination::replace(&out, bytes, std::mem::replace(&mut overwrite, true))?.iter().for_each(note);
        Ok(())
    };
    m3_measure::calibrate(&dir, &options, &args.material, !args.no_costs, keep, &mut move |step| {
        progress.follow(step)
    })?;
    print(out.display())
}
