//! Adapters at run time.

use m3::{Adapter, DitArithmetic, Precision};
use m3_model::Component;
use m3_quant::{DType, Tensor};
use m3_runtime::music3::{Engine, Trace};
use m3_test_support::adapters::{self, distance};
use m3_test_support::common::*;
use m3_test_support::listener::{entry, equals_a_run_alone};

fn exact(weights: m3_model::Weights) -> Engine {
    engine_on(weights, |options| options.precision = Precision::Exact)
}

#[test]
fn a_run_time_adapter_equals_the_merged_one() {
    adapters::equals_the_merged_one(exact);
    adapters::meets_the_cpu(engine);
}

/// What a change does to a seam.
fn effect(before: &Trace, after: &Trace, seam: &str) -> Vec<f32> {
    after.seams[seam].floats().iter().zip(before.seams[seam].floats()).map(|(after, before)| after - before).collect()
}

/// The figures in docs/dev/accuracy.md.
#[test]
fn quantized_weights_keep_a_small_delta_that_quantizing_again_would_swallow() {
    let (folder, plain, base) = (Folder::new(), request(8), weights("q4_0"));
    let mut adapted = plain.clone();
    adapted.adapters = vec![Adapter::new(folder.path("a.safetensors"), 1.0)];
    for (size, everything) in [(0.01, false), (0.01, true)] {
        adapters::write(&folder.path("a.safetensors"), size, everything);
        // The q4_0 values plus the delta: in f32, and in the tensors' own types again.
        let (original, merged) = (weights("f32"), adapters::merged(&folder, &[("a.safetensors", 1.0)]));
        let (mut ideal, mut requantized) = (base.clone(), base.clone());
        for component in [Component::LanguageModel, Component::Transformer] {
            for (name, shape) in base.shapes(component) {
                let [own, before, after] = [&base, &original, &merged].map(|it| it.tensor(component, name).unwrap());
                let delta = after.to_f32().into_iter().zip(before.to_f32()).map(|(after, before)| after - before);
                let sum = Vec::from_iter(own.to_f32().into_iter().zip(delta).map(|(own, delta)| own + delta));
                ideal.insert(component, name, Tensor::encode(DType::F32, shape, &sum));
                requantized.insert(component, name, Tensor::encode(own.dtype(), shape, &sum));
            }
        }
        let before = traced(&mut exact(base.clone()), &plain, None);
        let [ideal, requantized, ours] = [(ideal, &plain), (requantized, &plain), (base.clone(), &adapted)]
            .map(|(weights, request)| traced(&mut exact(weights), request, Some(&before)));
        for seam in ["frame_hiddens", "latents.0"] {
            let ideal = effect(&before, &ideal, seam);
            let dot = |other: &[f32]| ideal.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
            let [ours, requantized] = [&ours, &requantized].map(|it| dot(&effect(&before, it, seam)) / dot(&ideal));
            println!("{seam}, merged parts {everything}: ours keeps {ours:.3}, quantizing again {requantized:.3}");
            assert!((ours - 1.0).abs() < 0.05 && (everything || requantized < 0.5), "{seam}: {ours}, {requantized}");
        }
    }
}

#[test]
fn each_network_has_its_own_strength() {
    let (folder, mut request, mut engine) = (Folder::new(), request(5), engine(weights("q4_0-slim")));
    adapters::write(&folder.path("a.safetensors"), 0.5, true);
    request.dit_arithmetic = Some(DitArithmetic::Int8);
    let plain = traced(&mut engine, &request, None);
    let mut with = |strengths: &str| {
        request.adapters = vec![format!("{}:{strengths}", folder.path("a.safetensors").display()).parse().unwrap()];
        traced(&mut engine, &request, Some(&plain))
    };
    let [none, dit, lm, both] = ["0", "0:1", "1:0", "1"].map(&mut with);
    let same = |a: &Trace, b: &Trace, seam: &str| a.seams[seam].words == b.seams[seam].words;
    assert!(same(&plain, &none, "audio"));
    assert!(same(&plain, &dit, "semantic_logits") && distance(&plain, &dit, "latents.0") < 25.0);
    assert!(same(&both, &lm, "semantic_logits") && distance(&plain, &lm, "semantic_logits") < 25.0);
    assert!(!same(&both, &lm, "audio"));
}

#[test]
fn no_request_hears_the_adapters_or_the_kept_prompt_of_another() {
    let folder = Folder::new();
    adapters::write(&folder.path("a.safetensors"), 0.5, false);
    let at = |strength: Option<f32>| {
        let mut request = request(4);
        request.adapters.extend(strength.map(|strength| Adapter::new(folder.path("a.safetensors"), strength)));
        request
    };
    let mut used = engine(weights("q4_0-slim"));
    let mut batch = [None, Some(1.0), Some(0.5), None, Some(1.0)].map(|strength| entry(at(strength), None));
    used.generate_batch(&mut batch);
    batch.into_iter().for_each(|entry| equals_a_run_alone(&mut engine(weights("q4_0-slim")), entry));

    // A file that is trained further is read again.
    let before = generate(&mut used, &at(Some(1.0))).0;
    adapters::write(&folder.path("a.safetensors"), 0.5, true);
    let (after, report) = generate(&mut used, &at(Some(1.0)));
    assert!(after != before && after == generate(&mut engine(weights("q4_0-slim")), &at(Some(1.0))).0);
    assert!(report.peak_bytes <= used.plan(&at(Some(1.0))).unwrap().peak_bytes() * 11 / 10);
}

#[test]
fn a_recipe_names_its_adapters_and_checks_them() {
    let folder = Folder::new();
    adapters::write(&folder.path("warm.safetensors"), 0.5, false);
    folder.run("--lora warm.safetensors:0.8:0.25 --out a.wav");
    let recorded = &folder.json("a.json")["adapters"][0];
    assert_eq!(recorded["sha256"], m3_files::sha256(folder.read("warm.safetensors")));
    assert!(recorded["lm_strength"] == 0.8 && recorded["dit_strength"] == 0.25);
    folder.run("--replay a.json --out b.wav");
    assert!(folder.read("a.wav") == folder.read("b.wav"));
    folder.run("--replay a.json --no-lora --out b.wav");
    assert!(folder.read("a.wav") != folder.read("b.wav") && folder.json("b.json")["adapters"].is_null());

    std::fs::rename(folder.path("warm.safetensors"), folder.path("moved.safetensors")).unwrap();
    folder.refuses("--replay a.json", 1, "is missing; give its place with --lora FILE:0.8:0.25");
    folder.run("--replay a.json --lora moved.safetensors:0.8:0.25 --out b.wav");
    assert!(folder.read("a.wav") == folder.read("b.wav"));
    std::fs::create_dir(folder.path("sent")).unwrap();
    folder.write("sent/a.json", folder.read("a.json"));
    folder.write("sent/warm.safetensors", folder.read("moved.safetensors"));
    folder.run("--replay sent/a.json --out b.wav");
    assert!(folder.read("a.wav") == folder.read("b.wav"));
    folder.write("lm.safetensors", include_bytes!("warm.safetensors"));
    contains(&folder.run("--lora lm.safetensors:0:1 --out b.wav"), "changes only the language model");
    adapters::write(&folder.path("warm.safetensors"), 0.6, false);
    std::fs::remove_dir_all(folder.path("sent")).unwrap();
    folder.refuses("--replay a.json", 1, "not the adapter that the recipe was made with");
    folder.refuses("--lora a.json", 1, "cannot use --lora a.json");
    folder.refuses("--lora warm.safetensors:0,8", 1, "no such file");
    folder.refuses("--lora warm.safetensors:nan", 2, "strengths from");
}

#[test]
fn a_recipe_does_not_tell_where_its_adapter_is_and_yet_finds_it() {
    let [folder, home] = [Folder::new(), Folder::new()];
    std::fs::create_dir_all(home.path("ann/peft")).unwrap();
    adapters::write(&home.path("ann/peft/adapter_model.safetensors"), 0.5, false);
    home.write("ann/peft/adapter_config.json", r#"{"r": 4, "lora_alpha": 4}"#);
    folder.run(&format!("--lora {} --out a.wav", home.path("ann/peft/adapter_model.safetensors").display()));
    assert_eq!(folder.json("a.json")["adapters"][0]["path"], "peft");
    home.write("ann/peft/adapter_config.json", r#"{"r": 4, "lora_alpha": 8}"#);
    folder.refuses("--replay a.json", 1, "not the adapter that the recipe was made with");
    home.write("ann/peft/adapter_config.json", "{\r\n\"lora_alpha\":4, \"r\":4}");
    folder.run("--replay a.json --out b.wav");
    assert!(folder.read("a.wav") == folder.read("b.wav") && folder.read("a.json") == folder.read("b.json"));
}

#[test]
fn a_training_runs_song_keeps_its_step_and_is_told_of_the_trigger() {
    let folder = Folder::new();
    let save = |step: u32, size| {
        std::fs::create_dir_all(folder.path(&format!("run/ckpt-{step}"))).unwrap();
        let file = format!("run/ckpt-{step}/adapter_model.safetensors");
        adapters::write(&folder.path(&file), size, false);
        folder.write(&(file + ".json"), r#"{"trigger": "TinRoof"}"#);
    };
    save(50, 0.3);
    let said = folder.run("--lora run:0.5 --caption tinroofs --duration 0.4 --out a.wav");
    assert!(said.contains("taking the adapter ckpt-50") && said.contains("trigger \"TinRoof\""), "{said}");
    save(100, 0.4);
    folder.run("--replay a.json --out b.wav");
    assert!(folder.read("a.wav") == folder.read("b.wav"));
    folder.write("run/ckpt-50/adapter_config.json", r#"{"lora_alpha": 64}"#);
    folder.refuses("--replay a.json --out b.wav", 1, "is not the adapter that the recipe was made with");
    let said = folder.run("--lora run --caption tinroof --duration 0.4 --out c.wav");
    assert!(said.contains("ckpt-100") && !said.contains("trigger"), "{said}");
}
