//! The released model's shapes, in q4_0 with the slim head, on a card that runs nothing.

use std::collections::BTreeSet;

use m3::{DitArithmetic, KvType, Request, Residency};
use m3_cuda_sim::Config;
use m3_kernels::cuda;
use m3_kernels::profile::{Profile, Tally};
use m3_measure::bench::{Part, configs, synthetic_weights};
use m3_model::Family;
use m3_model::design::Design;
use m3_runtime::estimate;
use m3_runtime::music3::{Devices, Engine, Forecast};
use m3_test_support::common::{generate, request};

use crate::counts::composing;
use crate::{dry, simulated};

const GIB: u64 = 1 << 30;

/// With a prompt of about a thousand tokens: the test tokenizer has one for each byte.
fn song(seconds: usize) -> Request {
    let mut request = request(25 * seconds);
    request.caption = "a".repeat(1000);
    request
}

#[test]
fn a_minute_is_resident_with_a_gibibyte_to_spare_and_five_are_staged_in_seven_and_a_half() {
    let weights = synthetic_weights(&configs(None, None), "q4_0").unwrap();
    for (seconds, arithmetic, memory, residency) in [
        (60, DitArithmetic::Stored, 33 * GIB / 4, Residency::Resident),
        (60, DitArithmetic::Stored, 8 * GIB, Residency::Staged),
        // In int8 the DiT takes a gibibyte more.
        (60, DitArithmetic::Auto, 37 * GIB / 4, Residency::Resident),
        (60, DitArithmetic::Auto, 9 * GIB, Residency::Staged),
        (300, DitArithmetic::Auto, 15 * GIB / 2, Residency::Staged),
    ] {
        let Some((engine, _)) = simulated(weights.clone(), &Config { memory, ..dry() }) else { return };
        let mut request = song(seconds);
        request.dit_arithmetic = Some(arithmetic);
        let plan = engine.plan(&request).unwrap();
        println!("{seconds} s: {plan}");
        assert_eq!(plan.residency, Some(residency), "{seconds} s: {plan}");
    }
}

#[test]
fn five_minutes_fit_a_card_of_6_gb_with_the_8_bit_cache() {
    for (spec, limit) in
        [("q4_0-depth-q4_k", 11 * GIB / 2), ("q4_0-depth-q6_k", 57 * GIB / 10), ("q4_0", 58 * GIB / 10)]
    {
        let weights = synthetic_weights(&configs(None, None), spec).unwrap();
        let Some((engine, _)) = simulated(weights.clone(), &dry()) else { return };
        let devices = Devices { memory_limit: Some(limit), kv_type: KvType::Q8_0, ..engine.devices().clone() };
        let plan = Engine::new(weights, devices).unwrap().plan(&song(300)).unwrap();
        println!("{spec}: {plan}");
        assert_eq!(plan.residency, Some(Residency::Staged), "{spec}: {plan}");
    }
}

#[test]
fn the_tables_spare_a_frame_400_mb_of_weights() {
    let weights = synthetic_weights(&configs(Some(Part::Ar), Some(1)), "q4_0").unwrap();
    let Some((mut engine, gpu)) = simulated(weights, &Config { sampled: true, ..dry() }) else { return };
    let [without, with] = [7, 263].map(|frames| {
        let mut request = request(frames);
        (request.settings.hop_frames, request.dit_arithmetic) = (200, Some(DitArithmetic::Stored));
        let report = composing(&mut engine, &gpu, &request);
        report.weight_bytes_read() / report.graph_launches
    });
    println!("{without} bytes without, {with} with");
    assert!(with + 400_000_000 <= without, "{with} bytes against {without}");
}

#[test]
fn the_converters_estimate_is_enough_and_not_5_percent_too_much() {
    for (spec, seconds) in [("q4_0", 60), ("q5_k", 180), ("f16", 350)] {
        let weights = synthetic_weights(&configs(None, None), spec).unwrap();
        let types = |component, name: &str, _: &[usize]| weights.tensor(component, name).unwrap().dtype();
        let design = Design::released(Family::Music3, true);
        let usage = estimate::Usage { seconds: seconds as f64, ..Default::default() };
        let estimate = estimate::peak_bytes(&cuda::on_paper(), &design, &types, usage).unwrap();
        let Some((engine, _)) = simulated(weights.clone(), &Config { memory: 48 * GIB, ..dry() }) else { return };
        for (limit, residency) in [(estimate, Residency::Resident), (estimate / 100 * 95, Residency::Staged)] {
            let devices = Devices { memory_limit: Some(limit), ..engine.devices().clone() };
            let plan = Engine::new(weights.clone(), devices).unwrap().plan(&song(seconds)).unwrap();
            assert_eq!(plan.residency, Some(residency), "{spec}: {plan}");
        }
    }
}

#[test]
fn every_product_attention_convolution_and_embedding_fills_132_multiprocessors() {
    let weights = synthetic_weights(&configs(None, Some(1)), "q4_0").unwrap();
    let Some((mut engine, gpu)) = simulated(weights, &dry()) else { return };
    generate(&mut engine, &song(12));
    let grids = gpu.take_report().grids;
    let small = grids.iter().filter(|launch| launch.blocks < 132).map(|launch| (&*launch.kernel, launch.blocks));
    // These have a few rows or words to work on.
    let expected = [
        // In a frame: the draws, the states' norms and mix, the copies for the host, and the counters.
        vec![("sample", 1), ("normalize", 2), ("normalize", 16), ("blend", 16)],
        vec![("copy", 1), ("copy", 16), ("increment", 1), ("increment", 2)],
        // And two rows from each of the depth decoder's tables.
        vec![("copy", 32), ("copy", 96)],
        // In a step of the DiT: the time's 256 features.
        vec![("stage_runs", 16)],
    ];
    assert_eq!(BTreeSet::from_iter(small), BTreeSet::from_iter(expected.concat()));

    let frames = composing(&mut engine, &gpu, &request(7));
    let each = |launches: u64| launches / frames.graph_launches;
    let small = ["sample", "normalize", "blend", "copy", "increment"].map(|name| each(frames.kernels[name].launches));
    assert_eq!(small, [8, 2, 1, 2, 2]);
    // Five for each layer; then embeddings, projections, heads, inputs that no kernel can hand over, and those.
    assert_eq!(each(frames.launches), 5 * (1 + 7 * 4) + 8 + 7 + 8 + 3 + 15);
}

#[test]
fn the_forecast_counts_the_work_that_a_song_is_seen_to_take() {
    let weights = synthetic_weights(&configs(None, Some(2)), "q4_0").unwrap();
    let Some((engine, _)) = simulated(weights.clone(), &dry()) else { return };
    let profile = Profile::counting();
    let mut engine = Engine::new(weights, engine.devices().clone().profiled(&profile)).unwrap();
    let mut request = song(9);
    (request.takes, request.settings.steps, request.settings.uncond_interval) = (2, 5, 2);
    request.dit_arithmetic = Some(DitArithmetic::Stored);
    let Forecast { composing, rendering, .. } = engine.forecast(&request).unwrap();
    generate(&mut engine, &request);
    let tallies = profile.take();
    let seen = |sections: &[&str], amount: fn(&Tally) -> u64| {
        tallies.iter().filter(|(kind, _)| sections.contains(&kind.section)).map(|it| amount(it.1)).sum::<u64>() as f64
    };
    for (name, ratio) in [
        ("prompt", composing.bulk_flops / seen(&["prompt"], |it| it.flops)),
        ("bytes", composing.step_bytes / seen(&["LM", "depth"], |it| it.bytes)),
        ("steps", composing.step_flops / seen(&["LM", "depth"], |it| it.flops)),
        ("DiT", rendering.bulk_flops / seen(&["DiT"], |it| it.flops)),
        ("vocoder", rendering.convolution_flops / seen(&["vocoder"], |it| it.flops)),
    ] {
        // It leaves out the heads and the other layers that come once, which count for more beside two layers than 36.
        assert!((0.9..1.05).contains(&ratio), "{name}: {ratio}");
    }
}
