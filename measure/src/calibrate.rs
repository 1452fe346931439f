//! Running some songs, and summing the second moments of each matrix's inputs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use m3_api::{Options, Preset};
use m3_kernels::moments::Moments;
use m3_model::package;
use m3_runtime::music3::{Devices, Engine};

use crate::material::{Material, Song};
use crate::{Listener, Step, prompts};

/// Enough to see the whole range of noise levels.
const STEPS: usize = 8;

/// The long song's length, and how many of the others it counts for.
const LONG_SECONDS: f64 = 240.0;
const LONG_WORTH: f64 = 3.0;

/// The bytes of an importance file, for the variant in `dir` that `options` name.
pub fn calibrate(dir: &Path, options: &Options, material: &Material, listener: Listener) -> Result<Vec<u8>> {
    let weights = package::open(dir, options.variant.as_deref())?;
    let songs = material.songs(prompts::for_calibration(), &weights)?;

    let moments = Arc::new(Moments::default());
    let observed = |devices: Devices| {
        let [compose, render] = [&devices.compose, &devices.render].map(|device| device.observed(&moments));
        Engine::new(weights.clone(), Devices { compose, render, overlap: false, ..devices })
    };
    let fits = |devices| Song::check_all(&songs, &observed(devices)?);
    let mut engine = observed(m3_hardware::open_devices_for(options, fits, |notice| listener(Step::Notice(notice)))?)?;
    Song::check_all(&songs, &engine)?;
    let mut totals = BTreeMap::new();
    for mut song in songs {
        // Both guidance rows at every step, and the steps evenly spaced.
        song.request.settings.apply(Preset::Reference);
        song.request.settings.steps = material.steps.unwrap_or(STEPS);
        song.run(&mut engine, false, listener)?;
        moments.collect(1.0, &mut totals)?;
    }
    if material.recipes.is_empty() {
        let seconds = compose_long_song(&mut engine, material.duration.unwrap_or(LONG_SECONDS), listener)?;
        moments.collect((LONG_WORTH * material.seconds() / seconds).min(1.0) as f32, &mut totals)?;
    }

    drop(engine);
    m3_convert::moments_file(totals, &weights)
}

/// It is not rendered, as the DiT's windows are alike wherever they lie. Returns its seconds, which memory may limit.
fn compose_long_song(engine: &mut Engine, wanted: f64, listener: Listener) -> Result<f64> {
    let mut request = prompts::long_song();
    let Some(longest) = engine.longest_duration(&request)? else {
        listener(Step::Notice(&"the long song is left out, as memory has no room for it".into()));
        return Ok(wanted);
    };
    let seconds = wanted.min(longest as f64 - 0.5);
    (request.settings.duration, request.settings.min_duration) = (Some(seconds), Some((seconds - 0.04).max(0.0)));
    listener(Step::Begin(format!("{}: a long song, of {seconds} s", engine.weights().name())));
    engine
        .compose(&request, |stage, done, total| listener(Step::Progress(stage, done, total)))
        .context("running the long song")?;
    Ok(seconds)
}
