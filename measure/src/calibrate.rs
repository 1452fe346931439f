//! Running some songs, and summing the second moments of each matrix's inputs. Then the matrices' costs are measured.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use m3_api::{Options, Preset};
use m3_convert::importance::{self, Importance};
use m3_kernels::moments::Moments;
use m3_model::package;
use m3_quant::Bytes;
use m3_runtime::music3::{Devices, Engine};

use crate::material::{Material, Song};
use crate::{Listener, Step, costs, prompts};

/// Enough to see the whole range of noise levels.
const STEPS: usize = 8;

/// The long song's length, and how many of the others it counts for.
const LONG_SECONDS: f64 = 240.0;
const LONG_WORTH: f64 = 3.0;

/// Measures the variant in `dir` that `options` name. `keep` is given the bytes of an importance file as soon as there are
/// moments, so that a failure or an interruption later loses nothing; and again if costs are added.
pub fn calibrate(
    dir: &Path,
    options: &Options,
    material: &Material,
    has_costs: bool,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
    listener: Listener,
) -> Result<()> {
    let weights = package::open(dir, options.variant.as_deref())?;
    let mut songs = material.songs(prompts::for_calibration(), &weights)?;

    let moments = Arc::new(Moments::default());
    let observed = |devices: Devices| {
        let [compose, render] = [&devices.compose, &devices.render].map(|device| device.observed(&moments));
        Engine::new(weights.clone(), Devices { compose, render, overlap: false, ..devices })
    };
    let fits = |devices| Song::check_all(&songs, &observed(devices)?);
    let devices = m3_hardware::open_devices_for(options, fits, |notice| listener(Step::Notice(notice)))?;
    let mut engine = observed(devices.clone())?;
    Song::check_all(&songs, &engine)?;
    let mut totals = BTreeMap::new();
    for song in &mut songs {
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

    drop((engine, moments));
    let file = Bytes::from(importance::moments_file(totals, &weights)?);
    keep(&file)?;
    // The first of the longest.
    let song =
        songs.into_iter().rev().max_by_key(|song| song.codes.as_ref().map(|codes| codes.seams["codes"].shape[0]));
    let Some(song) = song.filter(|_| has_costs) else { return Ok(()) };
    let costs = costs::measure(&mut Engine::new(weights, devices)?, song, &Importance::parse(&file)?, listener);
    let whole = costs.and_then(|costs| (!costs.is_empty()).then(|| importance::with_costs(&file, &costs)).transpose());
    let whole = whole.context("the file was written and serves for --imatrix, but has no costs")?;
    whole.map_or(Ok(()), |bytes| keep(&bytes))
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
