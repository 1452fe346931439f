//! Checks that every GPU back end passes. Each takes the way to put weights on the GPU.

use m3::{Precision, Residency, StopReason};
use m3_kernels::Device;
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::profile::Profile;
use m3_kernels::suite::snr_db;
use m3_measure::bench::{self, Part};
use m3_model::{Component, Weights};
use m3_runtime::music3::{Devices, Engine, Probe};

use crate::adapters;
use crate::common::{Folder, configs, edit, engine_on, generate, request, stopping_weights, traced, weights};

pub fn takes_stop_by_themselves(on_gpu: fn(Weights) -> Engine) {
    let mut weights = weights("q4_0-slim");
    // With all codes alike and a strong stop row, songs end within a few frames.
    edit(&mut weights, Component::LanguageModel, "lm_head.weight", |head| {
        let (codes, stop) = head.split_at_mut(head.len() - configs().language_model.hidden_size);
        codes.fill(0.0);
        stop.iter_mut().for_each(|value| *value *= 10.0);
    });
    let (mut engine, mut request) = (on_gpu(weights), request(6));
    (request.takes, request.settings.min_duration) = (9, Some(0.01));
    let (audio, report) = generate(&mut engine, &request);
    request.takes = 1;
    for reason in [StopReason::End, StopReason::Duration] {
        let take = report.songs.iter().rposition(|song| song.recipe.stop_reason == Some(reason)).unwrap();
        request.seed = report.songs[take].recipe.seed;
        assert!(generate(&mut engine, &request).0[0] == audio[take], "take {take}");
    }
}

pub fn openings_and_replays_are_exact(on_gpu: fn(Weights) -> Engine) {
    let (mut engine, mut request) = (on_gpu(weights("q4_0-slim")), request(6));
    let alone = generate(&mut engine, &request).0;
    (request.takes, request.prefix_frames) = (2, 3);
    let (audio, report) = generate(&mut engine, &request);
    assert!(audio[0] == alone[0] && audio[1] != alone[0]);
    assert!(generate(&mut engine, &report.songs[1].recipe.replay()).0[0] == audio[1]);
}

/// The depth decoder's tables and the longer passes over the prompt give way before the renderer has to.
pub fn tight_memory_changes_no_bit(on_gpu: fn(Weights) -> Engine) {
    // Planned for long enough to have the tables. It stops much sooner.
    let mut request = request(300);
    (request.caption, request.settings.min_duration) = ("a".repeat(80), Some(0.1));
    let engine = on_gpu(stopping_weights());
    let song = |memory_limit| {
        let devices = Devices { memory_limit, ..engine.devices().clone() };
        let (mut engine, profile) = (Engine::new(stopping_weights(), devices).unwrap(), Profile::counting());
        engine.profile(&profile);
        assert_eq!(engine.plan(&request).unwrap().residency, Some(Residency::Resident));
        (generate(&mut engine, &request).0, profile.take().keys().any(|kind| kind.section == "tables"))
    };
    let (ample, tight) = (song(None), song(Some(engine.plan(&request).unwrap().peak_bytes() - 1)));
    assert!(ample.1 && !tight.1 && ample.0 == tight.0);
}

pub fn activations_beyond_f16_agree_with_the_cpu(on_gpu: fn(Weights) -> Engine) {
    let mut weights = weights("f32");
    edit(&mut weights, Component::Transformer, "transformer_blocks.0.ff_in.bias", |bias| bias[..128].fill(1e5));
    edit(&mut weights, Component::LanguageModel, "model.layers.0.post_attention_layernorm.weight", |gains| {
        gains.iter_mut().for_each(|gain| *gain *= 400.0)
    });
    let mut exact = engine_on(weights.clone(), |options| options.precision = Precision::Exact);
    let reference = traced(&mut exact, &request(4), None);
    let ours = traced(&mut on_gpu(weights), &request(4), Some(&reference));
    // Latents this large drive the vocoder's tanh to a square wave, which says nothing about accuracy.
    assert!(reference.seams["latents.0"].floats().iter().any(|value| value.abs() > 1e4));
    for name in ["semantic_logits", "depth_logits", "frame_hiddens", "latents.0"] {
        let snr = snr_db(reference.seams[name].floats(), ours.seams[name].floats());
        assert!(snr > 40.0, "{name}: {snr:.1} dB");
    }
}

/// The tiny model is too narrow for most handovers and splits, and the op suite has no two real-width ops in a row.
pub fn a_frame_at_the_real_widths(on_gpu: fn(Weights) -> Engine) {
    let mut configs = bench::configs(Some(Part::Ar), Some(1));
    configs.depth_decoder.num_layers = 1;
    let (folder, weights) = (Folder::new(), bench::synthetic_weights(&configs, "q4_0").unwrap());
    let mut adapted = request(1);
    adapters::write_for(&weights, &folder.path("a.safetensors"), 0.3, false);
    adapted.adapters = vec![m3::Adapter::new(folder.path("a.safetensors"), 1.0)];
    let (mut cpu, mut card) =
        (engine_on(weights.clone(), |options| options.precision = Precision::Exact), on_gpu(weights));
    for request in [adapted, request(1)] {
        let reference = traced(&mut cpu, &request, None);
        let ours = traced(&mut card, &request, Some(&reference));
        for name in ["semantic_logits", "depth_logits", "frame_hiddens"] {
            let snr = snr_db(reference.seams[name].floats(), ours.seams[name].floats());
            println!("{name}: {snr:.1} dB");
            assert!(snr > 50.0, "{name}: {snr:.1} dB");
        }
    }
    let (audio, report) = generate(&mut card, &request(1));
    assert!(generate(&mut card, &report.songs[0].recipe.replay()).0 == audio);
}

/// Requires that `device` sums the moments that the CPU does, for a short song on fixed codes.
pub fn assert_moments_are_the_cpus(device: Device, least_db: f64) {
    let (weights, request) = (weights("f32"), request(3));
    let cpu = cpu::open(InstructionSet::chosen().unwrap(), Precision::Exact, None).unwrap();
    let mut force = None;
    let [expected, found] = [cpu, device].map(|device| {
        let (moments, mut totals) = (std::sync::Arc::default(), Default::default());
        let devices = Devices { overlap: false, ..Devices::on(device.observed(&moments)).unwrap() };
        let probe = Probe { force: force.as_ref(), trace: true };
        force =
            Engine::new(weights.clone(), devices).unwrap().generate(&request, probe, &mut |_| Ok(())).unwrap().trace;
        moments.collect(1.0, &mut totals).unwrap();
        totals
    });
    assert!(expected.len() > 20 && expected.keys().eq(found.keys()));
    for ((names, expected), found) in expected.iter().zip(found.values()) {
        let db = snr_db(&expected.sums, &found.sums);
        assert!(expected.samples == found.samples && db > least_db, "{names:?}: {db} dB");
    }
}
