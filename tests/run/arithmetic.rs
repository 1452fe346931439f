//! `--dit-arithmetic`, `--kv-type`, and the tables that stand in for the depth decoder's first products.

use m3::{DitArithmetic, KvType, Request, Residency};
use m3_kernels::profile::Profile;
use m3_test_support::common::*;
use m3_test_support::listener::*;

#[test]
fn auto_takes_int8_for_a_quantized_dit_in_fast_and_the_recipe_says_so() {
    let folder = Folder::new();
    for (words, arithmetic, kv_type) in [
        ("", "int8", "f16"),
        ("--dit-arithmetic stored", "stored", "f16"),
        ("--precision exact", "stored", "f16"),
        ("--variant f32 --kv-type q8_0", "stored", "q8_0"),
        ("--variant f32 --precision exact --dit-arithmetic int8", "int8", "f16"),
    ] {
        folder.run(&format!("{words} --out a.wav --metrics metrics.json"));
        for file in [folder.json("a.json"), folder.json("metrics.json")] {
            assert!(file["dit_arithmetic"] == arithmetic && file["kv_type"] == kv_type, "{words}: {file}");
        }
        folder.run("--replay a.json --out b.wav");
        assert!(folder.read("b.wav") == folder.read("a.wav"), "{words}");
    }
    folder.run("--out fast.wav");
    contains(&folder.run("--replay fast.json --precision exact --out b.wav"), "the DiT multiplies in int8");
    assert!(!folder.run("--replay fast.json --out b.wav").contains("int8"));
    for change in ["--dit-arithmetic stored", "--kv-type q8_0"] {
        let said = folder.run(&format!("--replay a.json --sample-format s16 --out b.wav {change}"));
        assert!(folder.read("b.wav") != folder.read("a.wav") && !said.contains("audio_sha256"), "{change}");
    }
}

#[test]
fn a_recipe_of_format_1_keeps_its_arithmetic() {
    let folder = Folder::new();
    folder.run("--dit-arithmetic stored --out a.wav");
    let mut recipe = folder.json("a.json");
    recipe.as_object_mut().unwrap().retain(|key, _| key != "dit_arithmetic" && key != "kv_type");
    recipe["m3_recipe"] = 1.into();
    folder.write("old.json", recipe.to_string());
    folder.run("--replay old.json --out b.wav");
    assert!(folder.read("b.wav") == folder.read("a.wav") && folder.json("b.json") == folder.json("a.json"));
}

#[test]
fn a_q8_r_package_gives_the_song_of_converting_as_it_loads() {
    let folder = Folder::new();
    let mut options = m3_convert::Options::new([&*PACKAGE], folder.path("own"));
    (options.spec, options.dit_type) = ("f32".into(), Some("q8_r".parse().unwrap()));
    m3_convert::convert(&options, |_| {}).unwrap();
    let song = |words: &str| {
        folder.run(&format!("{words} --sample-format f32 --out a.wav"));
        folder.samples("a.wav")
    };
    assert!(song("--model own") == song("--variant f32 --dit-arithmetic int8"));
    let original = song("--variant f32 --precision exact");
    for words in ["--model own --precision exact", "--model own --dit-arithmetic stored"] {
        let snr = m3_kernels::suite::snr_db(&original, &song(words));
        assert!((35.0..70.0).contains(&snr), "{words}: {snr:.1} dB");
    }
}

#[test]
fn requests_of_different_arithmetic_share_a_batch_and_a_model() {
    let mut engine = engine(weights("q4_0-slim"));
    let kinds = [(None, None), (Some(DitArithmetic::Stored), None), (None, Some(KvType::Q8_0)), (None, None)];
    let mut batch = kinds.map(|kind| {
        let mut request = request(5);
        (request.dit_arithmetic, request.kv_type) = kind;
        entry(request, None)
    });
    engine.generate_batch(&mut batch);
    let audio = |index: usize| &batch[index].1.audio[0];
    assert!(audio(0) == audio(3) && audio(0) != audio(1) && audio(0) != audio(2));
    batch.into_iter().for_each(|entry| equals_a_run_alone(&mut engine_on(weights("q4_0-slim"), |_| ()), entry));
}

/// The song, and whether the tables were filled for it.
fn with_memory(limit: Option<u64>, request: &Request) -> (Vec<Vec<f32>>, bool) {
    let (mut engine, profile) = (engine_on(stopping_weights(), |it| it.memory_limit = limit), Profile::counting());
    engine.profile(&profile);
    (generate(&mut engine, request).0, profile.take().keys().any(|kind| kind.section == "tables"))
}

#[test]
fn the_tables_change_no_bit_and_give_way_when_memory_is_tight() {
    // Planned for so long that composing needs more memory than rendering. The takes stop much sooner.
    let mut request = request(8000);
    (request.takes, request.settings.min_duration, request.caption) = (4, Some(0.5), "a".repeat(200));
    let plan = engine(stopping_weights()).plan(&request).unwrap();
    assert!(plan.compose_bytes > plan.render_bytes, "{plan}");
    let (ample, tight) = (with_memory(None, &request), with_memory(Some(plan.compose_bytes - 1), &request));
    assert!(ample.1 && !tight.1 && ample.0 == tight.0);
}

#[test]
fn a_refusal_names_the_smaller_cache_if_that_would_fit() {
    let mut request = request(8000);
    (request.takes, request.kv_type) = (16, Some(KvType::Q8_0));
    let needed = engine(weights("q4_0-slim")).plan(&request).unwrap().compose_bytes;
    let small = engine_on(weights("q4_0-slim"), |options| options.memory_limit = Some(needed));
    assert_eq!(small.plan(&request).unwrap().residency, Some(Residency::Staged));
    request.kv_type = None;
    contains(&small.ensure_fits(&request).unwrap_err().to_string(), "kv_type q8_0 would fit");
}

#[test]
fn eval_compares_the_two_arithmetics() {
    let folder = Folder::new();
    let snr = |words: &str| {
        let mut eval = folder.bare("eval --reference q4_0 --variant q4_0 --duration 0.3 --steps 1 --json --model");
        eval.arg(&*PACKAGE).args(words.split_whitespace());
        let results: serde_json::Value = serde_json::from_slice(&ends_with(0, &mut eval).stdout).unwrap();
        results["latent_snr_db"].as_f64().unwrap()
    };
    assert!((28.0..70.0).contains(&snr("--dit-arithmetic int8")));
    assert!((28.0..100.0).contains(&snr("--kv-type q8_0")));
    assert_eq!(snr("--dit-arithmetic int8 --reference-dit-arithmetic int8"), 200.0);
}
