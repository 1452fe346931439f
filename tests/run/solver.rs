//! Running the DiT at only some steps.

use m3::Preset;
use m3_convert::synthetic;
use m3_kernels::suite::snr_db;
use m3_test_support::common::*;
use m3_test_support::{checkpoints, solver};

#[test]
fn staging_grouping_and_replaying_change_no_bit_of_two_windows() {
    solver::decides_alike_however_it_is_run(engine, 210);
}

#[test]
fn untrained_dits_stay_within_36_db_of_every_step() {
    for (seed, (layers, heads, head_dim)) in (0..).zip([(1, 2, 32), (3, 4, 32), (6, 1, 64), (12, 2, 32)]) {
        let (folder, mut configs) = (Folder::new(), configs());
        let dit = &mut configs.transformer;
        (dit.num_layers, dit.num_attention_heads, dit.attention_head_dim) = (layers, heads, head_dim);
        checkpoints::write_checkpoint(&folder.path("checkpoint"), &configs, &synthetic::tiny_tokenizer(), seed)
            .unwrap();
        convert(&folder.path("checkpoint"), &folder.path("package"), &[("f32", false)]);
        let mut engine = engine(m3_model::package::open(&folder.path("package"), None).unwrap());
        let mut latents = |preset, tolerance: Option<f64>| {
            let mut request = request(12);
            request.settings.apply(preset);
            request.settings.step_tolerance = tolerance.or(request.settings.step_tolerance);
            traced(&mut engine, &request, None).seams["latents.0"].floats().to_vec()
        };
        let every_step = latents(Preset::Reference, None);
        for tolerance in [None, Some(m3_runtime::music3::solver::COARSE_TOLERANCE)] {
            let decibels = snr_db(&every_step, &latents(Preset::Standard, tolerance));
            println!("{layers} layers, {tolerance:?}: {decibels:.1} dB");
            assert!(decibels >= 36.0);
        }
    }
}

#[test]
fn the_tolerance_follows_the_variant_and_the_precision_unless_it_is_given() {
    let folder = Folder::new();
    for (words, tolerance) in [
        ("--variant f32", 0.01),
        ("--variant q4_0", 0.02),
        ("--precision exact", 0.0),
        ("--preset reference", 0.0),
        ("--step-tolerance 0", 0.0),
        ("--precision exact --preset reference --step-tolerance 0.03", 0.03),
    ] {
        folder.run(&format!("{words} --steps 30 --out song.wav --metrics metrics.json"));
        assert_eq!(folder.json("song.json")["settings"]["step_tolerance"], tolerance, "{words}");
        assert_eq!(folder.json("metrics.json")["dit_work"] == 1.0, tolerance == 0.0, "{words}");
    }
    folder.run("--replay song.json --uncond-interval 2 --out reused.wav");
    assert_eq!(folder.json("reused.json")["settings"]["step_tolerance"], 0.0);
    folder.refuses("--replay reused.json --step-tolerance 0.1", 2, "give --uncond-interval 1");
    folder.run("--out usual.wav");
    contains(&folder.run("--replay usual.json --precision exact --out exact.wav"), "--step-tolerance 0 runs them all");
    folder.refuses("--step-tolerance 2", 2, "--step-tolerance is 2; give a value from 0 to 1");
}

#[test]
fn dit_work_counts_the_rows_that_ran() {
    let mut engine = engine(weights("f32"));
    let profile = m3_kernels::profile::Profile::counting();
    engine.profile(&profile);
    let mut work = |preset, guidance| {
        let mut request = request(210);
        request.settings.apply(preset);
        (request.settings.steps, request.settings.guidance, request.settings.min_duration) = (10, guidance, Some(8.3));
        let dit_work = generate(&mut engine, &request).1.songs[0].dit_work;
        let tallies = profile.take().into_iter().filter(|(kind, _)| kind.section == "DiT");
        (dit_work, tallies.map(|(_, tally)| tally.flops as f64).sum::<f64>())
    };
    let (all, all_flops) = work(Preset::Reference, 1.7);
    for (some, flops) in [work(Preset::Fast, 1.7), work(Preset::Fast, 1.0)] {
        assert!(all == 1.0 && some < 0.9 && (some - flops / all_flops).abs() < 0.02, "{some}, {}", flops / all_flops);
    }
}
