//! What holds on every back end when the DiT runs at only some steps.

use m3::Residency;
use m3_kernels::suite::snr_db;
use m3_model::Weights;
use m3_runtime::music3::Engine;

use crate::common::{generate, limit_that_stages, request, weights};
use crate::listener::{entry, equals_a_run_alone};

/// A staged, a grouped and a replayed song each equal the plain one, which is close to running every step.
pub fn decides_alike_however_it_is_run(engine: fn(Weights) -> Engine, frames: usize) {
    let mut engine = engine(weights("q4_0-slim"));
    let mut request = request(frames);
    (request.settings.steps, request.settings.step_tolerance) = (12, Some(0.1));
    request.settings.min_duration = Some((frames - 1) as f64 / 25.0);
    let (audio, report) = generate(&mut engine, &request);
    assert!(report.songs[0].dit_work < 0.8, "{}", report.songs[0].dit_work);
    assert!(generate(&mut engine, &report.songs[0].recipe.replay()).0 == audio);

    let mut devices = engine.devices().clone();
    devices.memory_limit = Some(limit_that_stages(&engine, &request));
    let mut staged = Engine::new(engine.weights().clone(), devices).unwrap();
    assert_eq!(staged.plan(&request).unwrap().residency, Some(Residency::Staged));
    assert!(generate(&mut staged, &request).0 == audio);

    let mut every_step = request.clone();
    every_step.settings.step_tolerance = Some(0.0);
    let mut batch = [every_step, request].map(|request| entry(request, None));
    engine.generate_batch(&mut batch);
    let [(_, every_step), grouped] = batch;
    equals_a_run_alone(&mut engine, grouped);
    let decibels = snr_db(&every_step.audio[0], &audio[0]);
    assert!((20.0..80.0).contains(&decibels), "{decibels} dB");
}
