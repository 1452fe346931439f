//! What the simulator's counters say about whole songs.

use m3::{Event, Request, Residency, Stage};
use m3_cuda_sim::{Config, Gpu, Report};
use m3_runtime::music3::{Engine, Probe};
use m3_test_support::common::{generate, limit_that_stages, request, weights};

use crate::{dry, simulated};

/// The counters from the end of the prompt pass to the last frame, in a run with no second thread.
pub fn composing(engine: &mut Engine, gpu: &Gpu, request: &Request) -> Report {
    let mut counted = None;
    engine.set_overlap(false);
    let listener = &mut |event: Event| {
        match event {
            Event::Progress { stage: Stage::Prompt, .. } => drop(gpu.take_report()),
            Event::Recipe { .. } if counted.is_none() => counted = Some(gpu.take_report()),
            _ => {}
        }
        Ok(())
    };
    engine.generate(request, Probe::default(), listener).unwrap();
    counted.unwrap()
}

#[test]
fn a_frame_is_one_graph_with_no_allocation_and_the_host_looks_every_eighth() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
    let [short, full, long] = [8, 15, 95].map(|frames| {
        let report = composing(&mut engine, &gpu, &request(frames));
        // Step 0 is not heard.
        assert_eq!(report.graph_launches, frames as u64 + 1);
        (report.allocations, report.host_waits)
    });
    assert_eq!(full, short);
    // A look is three reads, each a wait and a copy.
    assert_eq!(long, (short.0, short.1 + 10 * 6));
}

#[test]
fn four_takes_read_the_weights_once_for_each_frame() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &Config::default()) else { return };
    let [one, four] = [1, 4].map(|takes| {
        let mut request = request(2);
        request.takes = takes;
        let products = composing(&mut engine, &gpu, &request).kernels.into_iter();
        products.filter(|(name, _)| name.starts_with("gemv")).map(|(_, kernel)| kernel.weight_bytes_read).sum::<u64>()
    });
    assert!(one > 0 && four == one, "{four} bytes against {one}");
}

#[test]
fn the_plan_is_what_the_card_sees_allocated() {
    for (frames, takes, staged) in [(20, 1, false), (450, 1, false), (450, 4, false), (450, 1, true), (20, 16, true)] {
        let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
        let mut request = request(frames);
        request.takes = takes;
        if staged {
            let mut devices = engine.devices().clone();
            devices.memory_limit = Some(limit_that_stages(&engine, &request));
            engine = Engine::new(weights("q4_0-slim"), devices).unwrap();
        }
        // A dry card composes in no time, so only a run in turn has both halves at work at once.
        engine.set_overlap(false);
        let plan = engine.plan(&request).unwrap();
        assert_eq!(plan.residency, Some(if staged { Residency::Staged } else { Residency::Resident }));
        assert_eq!(gpu.take_report().allocations, 0);
        generate(&mut engine, &request);
        let share = gpu.take_report().peak_bytes as f64 / plan.peak_bytes() as f64;
        assert!((0.95..=1.0).contains(&share), "{takes} x {frames} frames: {share} of {plan}");
    }
}

#[test]
fn memory_does_not_grow_with_jobs_and_all_comes_back() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
    let [first, .., last] = [3, 250, 40, 333, 3].map(|frames| {
        generate(&mut engine, &request(frames));
        gpu.take_report().allocated_bytes
    });
    drop(engine);
    assert_eq!([last, gpu.take_report().allocated_bytes], [first, 0]);
}

#[test]
fn after_a_failed_allocation_in_a_staged_run_the_next_job_runs() {
    let small = Config { memory: 500 << 20, ..dry() };
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &small) else { return };
    generate(&mut engine, &request(2));
    let allocations = gpu.take_report().allocations;
    for failing in (1..=allocations).step_by(3) {
        let (mut engine, gpu) =
            simulated(weights("q4_0-slim"), &Config { fail_alloc: Some(failing), ..small.clone() }).unwrap();
        let error = engine.generate(&request(2), Probe::default(), &mut |_| Ok(())).unwrap_err();
        assert!(format!("{error:#}").contains("is out of memory"), "{error:#}");
        generate(&mut engine, &request(2));
        drop(engine);
        let report = gpu.take_report();
        assert_eq!((report.faults, report.allocated_bytes), (vec![], 0));
    }
}

#[test]
fn a_stage_is_timed_and_reported_only_once_the_card_has_finished_it() {
    let Some((mut engine, gpu)) = simulated(weights("q4_0-slim"), &dry()) else { return };
    engine.set_overlap(false);
    let listener = &mut |_: Event| {
        assert!(!gpu.take_report().busy);
        Ok(())
    };
    engine.generate(&request(230), Probe::default(), listener).unwrap();
}
