//! The released model's shapes, in q4_0 with the slim head, on a card that runs nothing.

use std::collections::BTreeSet;

use m3::internal::bench::{configs, synthetic_weights};
use m3::{Request, Residency};
use m3_cuda_sim::Config;
use m3_runtime::music3::{Devices, Engine};

use crate::common::{generate, request};
use crate::{dry, simulated};

const GIB: u64 = 1 << 30;

/// With a prompt of about a thousand tokens: the test tokenizer has one for each byte.
fn song(seconds: usize) -> Request {
    let mut request = request(25 * seconds);
    request.caption = "a".repeat(1000);
    request
}

#[test]
fn a_minute_is_resident_in_8_gib_and_five_are_staged_in_seven_and_a_half() {
    let weights = synthetic_weights(&configs(None, None), "q4_0").unwrap();
    for (seconds, memory, residency) in [(60, 8 * GIB, Residency::Resident), (300, 15 * GIB / 2, Residency::Staged)] {
        let Some((engine, _)) = simulated(weights.clone(), &Config { memory, ..dry() }) else { return };
        let plan = engine.plan(&song(seconds)).unwrap();
        println!("{seconds} s: {plan}");
        assert_eq!(plan.residency, Some(residency), "{seconds} s: {plan}");
    }
}

#[test]
fn the_converters_estimate_is_enough_and_not_5_percent_too_much() {
    for (spec, seconds) in [("q4_0", 60), ("q5_k", 180), ("f16", 350)] {
        let estimate = m3_convert::synthetic::device_bytes(&configs(None, None), spec, seconds as f64).unwrap();
        let weights = synthetic_weights(&configs(None, None), spec).unwrap();
        let Some((engine, _)) = simulated(weights.clone(), &Config { memory: 48 * GIB, ..dry() }) else { return };
        for (limit, residency) in [(estimate, Residency::Resident), (estimate / 100 * 95, Residency::Staged)] {
            let devices = Devices { memory_limit: Some(limit), ..engine.devices().clone() };
            let plan = Engine::new(weights.clone(), devices).unwrap().plan(&song(seconds)).unwrap();
            assert_eq!(plan.residency, Some(residency), "{spec}: {plan}");
        }
    }
}

#[test]
fn the_heavy_kernels_fill_132_multiprocessors() {
    let weights = synthetic_weights(&configs(None, Some(1)), "q4_0").unwrap();
    let Some((mut engine, gpu)) = simulated(weights, &dry()) else { return };
    generate(&mut engine, &song(12));
    let grids = gpu.take_report().grids;
    let small = grids.iter().filter(|launch| launch.blocks < 132).map(|launch| (&*launch.kernel, launch.blocks));
    // These have no more work to share out than this.
    let expected = [
        // A row or two each.
        vec![("normalize", 2), ("normalize", 4), ("sample", 1), ("embed", 16), ("blend", 16)],
        vec![("copy", 1), ("copy", 16), ("increment", 1), ("increment", 2)],
        // The depth decoder's attention to eight positions, and its heads.
        vec![("attend_f16", 32), ("gemv_8", 64)],
        // Around the DiT's layers: the condition's share, the time embedding, and the projections in and out.
        vec![("gemm_72", 48), ("gemm_72", 54), ("gemv_8", 128), ("gemm_88", 128), ("gemm_72", 16), ("gemm_88", 16)],
    ];
    assert_eq!(BTreeSet::from_iter(small), BTreeSet::from_iter(expected.concat()));
}
