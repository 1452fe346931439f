//! `m3-run calibrate`: runs some songs, and writes the second moments of each matrix's inputs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use m3_kernels::moments::Moments;
use m3_model::files::check_writable;
use m3_model::{Family, package};
use m3_quant::atomic;
use m3_runtime::music3::{Devices, Engine};

use super::args::Hardware;
use super::material::{self, Song};
use super::print;
use super::progress::Progress;
use crate::Preset;
use crate::internal::prompts;
use crate::internal::terminal::{note, say};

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

/// The long song's length, and how many of the others it counts for.
const LONG_SECONDS: f64 = 240.0;
const LONG_WORTH: f64 = 3.0;

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or("importance.safetensors".into());
    ensure!(args.out.is_some() || !out.exists(), "{} exists; give --out", out.display());
    check_writable(&out).context("--out")?;
    let (dir, variant) = args.material.locate(Some(Family::Music3), args.variant.as_deref(), &args.hardware)?;
    let weights = package::open(&dir, variant.as_deref())?;
    let songs = args.material.songs(prompts::for_calibration(), &weights)?;

    let moments = Arc::new(Moments::default());
    let observed = |devices: Devices| {
        let [compose, render] = [&devices.compose, &devices.render].map(|device| device.observed(&moments));
        Engine::new(weights.clone(), Devices { compose, render, overlap: false, ..devices })
    };
    let fits = |devices| Song::check_all(&songs, &observed(devices)?);
    let mut options = args.hardware.options(&None);
    // So that what is measured does not depend on what `auto` takes on this device.
    options.dit_arithmetic = args.hardware.dit_arithmetic.unwrap_or(crate::DitArithmetic::Stored);
    let mut engine = observed(options.open_devices_for(fits, note)?)?;
    Song::check_all(&songs, &engine)?;
    let mut totals = BTreeMap::new();
    for mut song in songs {
        // Both guidance rows at every step, and the steps evenly spaced.
        song.request.settings.apply(Preset::Reference);
        song.request.settings.steps = args.material.steps.unwrap_or(STEPS);
        song.run(&mut engine, false)?;
        moments.collect(1.0, &mut totals)?;
    }
    if args.material.recipes.is_empty() {
        let seconds = compose_long_song(&mut engine, args.material.duration.unwrap_or(LONG_SECONDS))?;
        moments.collect((LONG_WORTH * args.material.seconds() / seconds).min(1.0) as f32, &mut totals)?;
    }

    drop(engine);
    atomic::write(&out, m3_convert::moments_file(totals, &weights)?)?;
    print(out.display())
}

/// It is not rendered, as the DiT's windows are alike wherever they lie. Returns its seconds, which memory may limit.
fn compose_long_song(engine: &mut Engine, wanted: f64) -> Result<f64> {
    let mut request = prompts::long_song();
    let Some(longest) = engine.longest_duration(&request)? else {
        say("note: the long song is left out, as memory has no room for it");
        return Ok(wanted);
    };
    let seconds = wanted.min(longest as f64 - 0.5);
    (request.settings.duration, request.settings.min_duration) = (Some(seconds), Some((seconds - 0.04).max(0.0)));
    say(format_args!("{}: a long song, of {seconds} s", engine.weights().name()));
    let mut progress = Progress::default();
    engine
        .compose(&request, |stage, done, total| progress.update(stage, done, total))
        .context("running the long song")?;
    Ok(seconds)
}
