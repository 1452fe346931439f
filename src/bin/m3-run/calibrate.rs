//! `m3-run calibrate`: runs some songs, and writes how large each matrix's inputs were.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use m3::Preset;
use m3::internal::prompts;
use m3::internal::terminal::note;
use m3_kernels::moments::Moments;
use m3_model::files::check_writable;
use m3_quant::atomic;
use m3_runtime::music3::{Devices, Engine};

use crate::args::Hardware;
use crate::material::{self, Song};
use crate::print;

#[derive(clap::Args)]
pub struct Args {
    /// The variant to measure; take the widest that runs [default: the last converted]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The importance file to write [default: importance.safetensors, if that is free]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    material: material::Args,
    #[command(flatten)]
    hardware: Hardware,
}

/// Enough to see the whole range of noise levels.
const STEPS: usize = 8;

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or("importance.safetensors".into());
    ensure!(args.out.is_some() || !out.exists(), "{} exists; give --out", out.display());
    check_writable(&out).context("--out")?;
    let weights = args.material.open(args.variant.as_deref(), &args.hardware)?;
    let songs = args.material.songs(prompts::for_calibration(), &weights)?;

    let moments = Arc::new(Moments::default());
    let fits = |devices| Song::check_all(&songs, &Engine::new(weights.clone(), devices)?);
    let mut options = args.hardware.options(&None);
    // So that what is measured does not depend on what `auto` takes on this device.
    options.dit_arithmetic = args.hardware.dit_arithmetic.unwrap_or(m3::DitArithmetic::Stored);
    let devices = options.open_devices_for(fits, note)?;
    let [compose, render] = [&devices.compose, &devices.render].map(|device| device.observed(&moments));
    let mut engine = Engine::new(weights, Devices { compose, render, overlap: false, ..devices })?;
    Song::check_all(&songs, &engine)?;
    for mut song in songs {
        // Both guidance rows at every step, and the steps evenly spaced.
        song.request.settings.apply(Preset::Reference);
        song.request.settings.steps = args.material.steps.unwrap_or(STEPS);
        song.run(&mut engine, false)?;
    }

    atomic::write(&out, m3_convert::importance_file(&moments.mean_squares())?)?;
    print(out.display())
}
