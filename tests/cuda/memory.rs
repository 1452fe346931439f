//! Cards that have less memory than they report, or that others use too.

use m3::{Event, Request, Residency, Stage};
use m3_cuda_sim::Config;
use m3_kernels::{Device, Pace, View, Work, cuda};
use m3_runtime::music3::{Devices, Engine, Probe};
use m3_test_support::common::{generate, request, weights};

use crate::{dry, options, simulated};

/// The audio of one take, and how much of it had come when the run turned to staging, if it did.
fn run(engine: &mut Engine, request: &Request) -> (Vec<f32>, Option<usize>) {
    let (mut audio, mut turned) = (Vec::new(), None);
    let listener = &mut |event: Event| {
        match event {
            Event::Audio { samples, .. } => audio.extend_from_slice(samples),
            Event::Message(notice) if notice.to_string().contains("one half of the model") => {
                turned = Some(audio.len())
            }
            _ => {}
        }
        Ok(())
    };
    engine.generate(request, Probe::default(), listener).unwrap();
    (audio, turned)
}

#[test]
fn a_resident_run_that_runs_out_goes_on_staged_and_the_next_starts_so() {
    let Some((mut engine, _)) = simulated(weights("q4_0-slim"), &Config::default()) else { return };
    let (request, memory) = (request(3), Config::default().memory);
    let plan = engine.plan(&request).unwrap();
    let expected = generate(&mut engine, &request).0.remove(0);

    let config = Config { withheld: memory - plan.compose_bytes.max(plan.render_bytes), ..Config::default() };
    for overlap in [true, false] {
        let (mut engine, _) = simulated(weights("q4_0-slim"), &config).unwrap();
        engine.set_overlap(overlap);
        assert_eq!(engine.plan(&request).unwrap().residency, Some(Residency::Resident));
        assert!(run(&mut engine, &request) == (expected.clone(), Some(0)));
        assert_eq!(engine.plan(&request).unwrap().residency, Some(Residency::Staged));
    }
}

#[test]
fn any_allocation_of_a_resident_run_may_fail_and_every_sample_comes_once() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
    engine.set_overlap(false);
    let samples = run(&mut engine, &request(230)).0.len();
    let (allocations, mut latest) = (gpu.take_report().allocations, 0);
    // The last ones are made between windows.
    for failing in (1..allocations - 4).step_by(11).chain(allocations - 4..=allocations) {
        let config = Config { fail_alloc: Some(failing), ..dry() };
        let (mut engine, gpu) = simulated(weights("q4_0-slim"), &config).unwrap();
        engine.set_overlap(failing % 2 == 0 && failing < allocations - 4);
        let (audio, turned) = run(&mut engine, &request(230));
        assert_eq!(audio.len(), samples, "allocation {failing}");
        latest = latest.max(turned.unwrap());
        drop(engine);
        let report = gpu.take_report();
        assert_eq!((report.faults, report.allocated_bytes), (vec![], 0));
    }
    assert!(latest > 0, "no allocation failed after the first window");
}

#[test]
fn a_song_that_turns_to_staging_between_windows_keeps_its_samples() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &Config::default()) else { return };
    let mut request = request(205);
    request.settings.min_duration = Some(8.15);
    engine.set_overlap(false);
    let expected = run(&mut engine, &request).0;

    let config = Config { fail_alloc: Some(gpu.take_report().allocations), ..Config::default() };
    let (mut engine, _) = simulated(weights("q4_0-slim"), &config).unwrap();
    engine.set_overlap(false);
    let (audio, turned) = run(&mut engine, &request);
    assert!(turned > Some(0) && audio == expected, "{turned:?}");
}

#[test]
fn any_module_or_graph_of_a_resident_run_may_find_no_room() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
    engine.set_overlap(false);
    let samples = run(&mut engine, &request(3)).0.len();
    let loads = gpu.take_report().loads;
    assert!(loads > 3);
    for failing in 1..=loads {
        let (mut engine, _) = simulated(weights("q4_0-slim"), &Config { fail_load: Some(failing), ..dry() }).unwrap();
        engine.set_overlap(false);
        let (audio, turned) = run(&mut engine, &request(3));
        assert_eq!((audio.len(), turned), (samples, Some(0)), "load {failing}");
    }
}

/// Takes all but `left` bytes of the card, as another program might.
fn crowd(other: &Device, left: u64) -> View {
    other.buffer(1, (other.backend().free_bytes().unwrap().unwrap() - left) as usize / 4).unwrap()
}

#[test]
fn an_unloaded_model_leaves_nothing_in_a_pool_that_keeps_all() {
    let config = Config { pool_keeps: true, ..dry() };
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &config) else { return };
    run(&mut engine, &request(3));
    let device = &engine.devices().compose;
    assert_eq!(device.backend().free_bytes().unwrap(), Some(config.memory - gpu.take_report().allocated_bytes));
    drop(engine);
    let report = gpu.take_report();
    assert_eq!((report.allocated_bytes, report.kept_bytes), (0, 0));
}

#[test]
fn a_run_turns_to_staging_rather_than_spill_to_the_host() {
    let config = Config { spills: true, memory: 2 << 30, ..dry() };
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &config) else { return };
    let (other, plan) = (cuda::open(options(Some(&gpu))).unwrap(), engine.plan(&request(3)).unwrap());
    let (mut taken, mut has_turned) = (None, false);
    let listener = &mut |event: Event| {
        taken.get_or_insert_with(|| crowd(&other, plan.compose_bytes.max(plan.render_bytes)));
        has_turned |= matches!(event, Event::Message(notice) if notice.to_string().contains("one half of the model"));
        Ok(())
    };
    engine.generate(&request(3), Probe::default(), listener).unwrap();
    assert_eq!((gpu.take_report().spilled_bytes, has_turned), (0, true));
}

#[test]
fn slow_composing_on_a_full_card_is_told_once_with_its_cause() {
    // No run can keep the first pace, and any keeps the second.
    for (step_bytes, left, expected) in [(1e30, 100 << 20, 1), (1e30, 1 << 30, 0), (1.0, 100 << 20, 0)] {
        let Some(gpu) = m3_cuda_sim::Gpu::or_skip(&Config { memory: 2 << 30, ..dry() }) else { return };
        let [card, other] = [(); 2].map(|()| cuda::open(options(Some(&gpu))).unwrap());
        let card = card.with_pace(Some(Pace(Work { step_bytes, step_flops: 1e30, ..Pace::SLOWEST.0 })));
        let mut engine = Engine::new(weights("q4_0-slim"), Devices::on(card).unwrap()).unwrap();
        engine.set_overlap(false);
        let (mut taken, mut told) = (None, 0);
        let listener = &mut |event: Event| {
            match event {
                Event::Progress { stage: Stage::Compose, .. } => {
                    taken.get_or_insert_with(|| crowd(&other, left));
                }
                Event::Message(notice) if notice.to_string().contains("moved part of the model to the host") => {
                    told += 1
                }
                _ => {}
            }
            Ok(())
        };
        engine.generate(&request(150), Probe::default(), listener).unwrap();
        assert_eq!(told, expected, "{step_bytes} bytes a second, with {left} left");
    }
}
