//! What must not change a song on an adapter, and what must stop one.

use m3::{Event, Kind, Message, Precision, Residency, Stage};
use m3_kernels::ops::{Activate, Function};
use m3_kernels::suite::snr_db;
use m3_kernels::wgpu::{self, Bounds, Form, Wgpu};
use m3_kernels::{Device, Program, Workload};
use m3_model::Weights;
use m3_runtime::music3::{Devices, Engine, Probe};
use m3_test_support::common::{self, generate, limit_that_stages, request, stopping_weights, traced, weights};
use m3_test_support::wgpu::{adapter, device};
use m3_test_support::{adapters, editing, gpu, listener, solver};

fn engine_with(weights: Weights, device: Device) -> Engine {
    Engine::new(weights, Devices::on(device).unwrap()).unwrap()
}

fn engine(weights: Weights) -> Engine {
    engine_with(weights, device(Precision::Fast).unwrap())
}

macro_rules! checks {
    ($($(#[$attribute:meta])* $name:ident: $check:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            if adapter().is_some() {
                $check;
            }
        }
    )*};
}

checks! {
    each_take_stops_by_itself_and_equals_a_run_of_its_own: gpu::takes_stop_by_themselves(engine);
    calibration_sums_what_the_cpu_does: gpu::assert_moments_are_the_cpus(device(Precision::Fast).unwrap(), 40.0);
    a_run_time_adapter_equals_the_merged_one:
        adapters::equals_the_merged_one(|weights| engine_with(weights, device(Precision::Exact).unwrap()));
    an_adapter_beside_quantized_weights_meets_the_cpu: adapters::meets_the_cpu(engine);
    edits_and_synced_lyrics_meet_the_cpu: editing::meets_the_cpu(engine);
    the_solver_decides_alike_however_it_is_run: solver::decides_alike_however_it_is_run(engine, 2);
    tight_memory_changes_no_bit: gpu::tight_memory_changes_no_bit(engine);
    a_shared_opening_and_a_replay_are_exact: gpu::openings_and_replays_are_exact(engine);
    each_request_of_a_batch_equals_a_run_of_its_own:
        listener::a_batch_equals_runs_alone(&mut engine(weights("q4_0-slim")), 7);
    a_job_does_not_hear_the_ones_before: listener::jobs_do_not_hear_each_other(&mut engine(weights("q4_0-slim")), 3);
    a_non_finite_value_in_any_stage_is_an_error_that_names_it: listener::a_non_finite_value_names_its_stage(engine, 1);
    activations_beyond_f16_agree_with_the_cpu: gpu::activations_beyond_f16_agree_with_the_cpu(engine);
    #[ignore = "takes minutes on lavapipe; tools/check-wgpu runs it"]
    a_frame_at_the_real_widths_meets_the_cpu_and_replays_to_the_bit: gpu::a_frame_at_the_real_widths(engine);
}

#[test]
fn a_staged_run_gives_the_samples_of_a_resident_one_and_keeps_to_its_plan() {
    let Some(device) = device(Precision::Fast) else { return };
    let (mut resident, request) = (engine(weights("q4_0-slim")), request(5));
    let limit = limit_that_stages(&resident, &request);
    let devices = Devices { memory_limit: Some(limit), ..Devices::on(device.clone()).unwrap() };
    let mut staged = Engine::new(weights("q4_0-slim"), devices).unwrap();
    let plan = staged.plan(&request).unwrap();
    assert_eq!(plan.residency, Some(Residency::Staged));
    assert!(generate(&mut staged, &request).0 == generate(&mut resident, &request).0);
    assert!((0.95..=1.0).contains(&(device.peak_bytes() as f64 / plan.peak_bytes() as f64)), "{plan}");
    drop(staged);
    assert_eq!(device.live_bytes(), 0);
}

#[test]
fn a_seed_has_the_noise_that_it_has_on_the_cpu_and_draws_the_same_codes() {
    let Some(device) = device(Precision::Exact) else { return };
    let cpu = common::engine_on(weights("f32"), |options| options.precision = Precision::Exact);
    let [ours, expected] = [engine_with(weights("f32"), device), cpu].map(|mut it| traced(&mut it, &request(6), None));
    assert_eq!(ours.seams["codes"].words, expected.seams["codes"].words);
    assert!(snr_db(expected.seams["noise.0"].floats(), ours.seams["noise.0"].floats()) > 120.0);
}

#[test]
#[ignore = "compiles a song's shaders twice more; tools/check-wgpu runs it"]
fn splitting_weights_caches_and_submissions_changes_no_bit() {
    let Some(adapter) = adapter() else { return };
    // The song stops early, but its cache has room for all these frames, and so for only one head in a binding.
    let (form, mut request) = (adapter.form(Precision::Fast).unwrap(), request(1200));
    request.takes = 2;
    let bounds = Bounds { binding_bytes: 1 << 20, bindings: 8, submission_work: 1 << 20, ..form.bounds };
    let [whole, split] = [form, Form { bounds, ..form }]
        .map(|form| generate(&mut engine_with(stopping_weights(), wgpu::open(&adapter, form).unwrap()), &request).0);
    assert!(whole == split);
}

#[test]
fn a_lost_adapter_is_an_error_in_any_stage_and_a_finished_recipe_is_not_lost_with_it() {
    let Some(adapter) = adapter() else { return };
    for (lost_in, expected_recipes) in [(Stage::Compose, 0), (Stage::Flow, 1)] {
        let gpu = Wgpu::open(&adapter, adapter.form(Precision::Fast).unwrap()).unwrap();
        let (mut engine, mut recipes) = (engine_with(weights("q4_0-slim"), gpu.device()), 0);
        let listener = &mut |event: Event| {
            match event {
                Event::Progress { stage, .. } if stage == lost_in => gpu.destroy(),
                Event::Recipe { .. } => recipes += 1,
                _ => {}
            }
            Ok(())
        };
        let error = engine.generate(&request(20), Probe::default(), listener).unwrap_err();
        assert!(
            Message::kind_of(&error) == Some(Kind::Backend) && format!("{error:#}").contains(" was lost "),
            "{error:#}"
        );
        assert_eq!(recipes, expected_recipes);
        // The server asks this, to know whether it can go on.
        assert!(gpu.device().finish().is_err());
    }
}

#[test]
fn what_an_adapter_cannot_hold_or_bind_is_a_lack_of_memory() {
    let Some(adapter) = adapter() else { return };
    let device = wgpu::open(&adapter, Form::plain(Precision::Fast)).unwrap();
    let (row, mut program) = (device.buffer(1, 40 << 20).unwrap(), Program::new(Workload::Bulk));
    program.push(Activate { input: row.clone(), function: Function::Elu, output: row });
    let refusals =
        [(device.buffer(2, 40 << 20).err(), "holds none over"), (device.prepare(program).err(), "binds at most")];
    for (error, words) in refusals {
        let error = error.unwrap();
        assert!(Message::kind_of(&error) == Some(Kind::OutOfMemory) && error.to_string().contains(words), "{error:#}");
    }
    device.finish().unwrap();
}
