//! What must not change a song on a card, and what must stop one.

use m3::{Event, Precision, Residency, Stage};
use m3_cuda_sim::{Config, Gpu};
use m3_kernels::cuda::Options;
use m3_model::Weights;
use m3_runtime::music3::{Engine, Probe};
use m3_test_support::common::{generate, limit_that_stages, request, weights};
use m3_test_support::{adapters, editing, gpu, listener, solver};

use crate::{engine_with, options};

fn on_card(weights: Weights) -> Engine {
    engine_with(weights, options(Gpu::new(&Config::default()).as_ref()))
}

#[test]
fn a_run_time_adapter_equals_the_merged_one() {
    adapters::equals_the_merged_one(|weights| {
        let gpu = Gpu::new(&Config::default());
        engine_with(weights, Options { precision: Precision::Exact, ..options(gpu.as_ref()) })
    });
    adapters::meets_the_cpu(on_card);
}

#[test]
fn edits_and_synced_lyrics_meet_the_cpu() {
    editing::meets_the_cpu(on_card);
}

#[test]
fn the_solver_decides_alike_however_it_is_run() {
    solver::decides_alike_however_it_is_run(on_card, 2);
}

#[test]
fn graphs_and_dependent_launches_change_no_bit() {
    let gpu = Gpu::new(&Config::default());
    let song = |graphs, overlap| {
        let mut engine = engine_with(weights("q4_0-slim"), Options { graphs, overlap, ..options(gpu.as_ref()) });
        let audio = generate(&mut engine, &request(10)).0;
        if let Some(report) = gpu.as_ref().map(Gpu::take_report) {
            let overlapped = report.grids.iter().any(|launch| launch.overlapped);
            assert_eq!((report.graph_launches > 0, overlapped), (graphs, overlap));
        }
        audio
    };
    let plain = song(false, false);
    assert!(song(true, true) == plain && song(false, true) == plain);
}

#[test]
fn rendering_while_composing_gives_the_samples_of_a_serial_run() {
    let mut engine = on_card(weights("q4_0-slim"));
    // The first window can start after 201 frames.
    let (mut request, mut overlapped, mut order) = (request(220), Vec::new(), Vec::new());
    request.settings.min_duration = Some(8.7);
    let listener = &mut |event: Event| {
        match event {
            Event::Audio { samples, .. } => overlapped.extend_from_slice(samples),
            Event::Progress { stage, .. } => order.push(stage),
            _ => {}
        }
        Ok(())
    };
    engine.generate(&request, Probe::default(), listener).unwrap();
    assert!(order.windows(2).any(|pair| pair == [Stage::Flow, Stage::Compose]));

    let mut devices = engine.devices().clone();
    devices.memory_limit = Some(limit_that_stages(&engine, &request));
    let mut staged = Engine::new(weights("q4_0-slim"), devices).unwrap();
    assert_eq!(staged.plan(&request).unwrap().residency, Some(Residency::Staged));
    assert!(generate(&mut staged, &request).0[0] == overlapped);
}

#[test]
fn each_take_stops_by_itself_and_equals_a_run_of_its_own() {
    gpu::takes_stop_by_themselves(on_card);
}

#[test]
fn tight_memory_changes_no_bit() {
    gpu::tight_memory_changes_no_bit(on_card);
}

#[test]
fn a_shared_opening_and_a_replay_are_exact() {
    gpu::openings_and_replays_are_exact(on_card);
}

#[test]
fn each_request_of_a_batch_equals_a_run_of_its_own() {
    listener::a_batch_equals_runs_alone(&mut on_card(weights("q4_0-slim")), 7);
}

#[test]
fn a_job_does_not_hear_the_ones_before() {
    listener::jobs_do_not_hear_each_other(&mut on_card(weights("q4_0-slim")), 3);
}

#[test]
fn a_non_finite_value_in_any_stage_is_an_error_that_names_it() {
    listener::a_non_finite_value_names_its_stage(on_card, 1);
}

#[test]
fn activations_beyond_f16_agree_with_the_cpu() {
    gpu::activations_beyond_f16_agree_with_the_cpu(on_card);
}

#[test]
#[ignore = "takes a minute on the simulator, so CI runs it as a step of its own"]
fn a_frame_at_the_real_widths_meets_the_cpu_and_replays_to_the_bit() {
    gpu::a_frame_at_the_real_widths(on_card);
}
