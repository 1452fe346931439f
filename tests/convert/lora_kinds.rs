//! Adapters as their trainers leave them. `tools/check_adapters.py` holds the formulas to PEFT's own.

use crate::lora::*;
use crate::mock_hub::MockHub;
use crate::support::*;

const MODULE: &str = "base_model.model.model.layers.1.self_attn.q_proj";
const FILE: &str = "run/adapter_model.safetensors";
const CONFIG: &str = "run/adapter_config.json";

fn marked(mut tensors: Tensors, method: f32) -> Tensors {
    tensors.insert("hot_step.param_method".into(), Array::new(&[1], &[method]));
    tensors
}

fn zipped(left: &[f32], right: &[f32], join: impl Fn(f32, f32) -> f32) -> Vec<f32> {
    left.iter().zip(right).map(|(&left, &right)| join(left, right)).collect()
}

#[test]
fn hot_steps_marker_gives_the_kind_and_a_config_must_agree() {
    let scratch = Scratch::new();
    let ((mut tensors, delta), weights) = (query_adapter(), scratch.load(LM)[QUERY].values());
    let merges =
        |delta: &[f32], scale: f32| assert_merges(&scratch, "ckpt --lora run:0.5", &[QUERY], delta, 0.5 * scale);
    scratch.save(FILE, &marked(tensors.clone(), 0.0), &[]);
    merges(&delta, 1.0);

    let multiplied = zipped(&weights, &delta, |weight, delta| weight * delta);
    scratch.save(FILE, &marked(tensors.clone(), 2.0), &[]);
    merges(&multiplied, 1.0);
    scratch.write(CONFIG, r#"{"peft_type": "HIRA", "lora_alpha": 6}"#);
    merges(&multiplied, 3.0);
    scratch.write(CONFIG, r#"{"peft_type": "LORA"}"#);
    scratch.refuses("ckpt --out out --lora run", &["marked as HiRA, but its config is of LoRA"]);

    // A strength scales the whole change, and not the term inside it.
    let sums = zipped(&weights, &delta, |weight, delta| weight + delta);
    let length = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>().sqrt();
    let rescaled = Vec::from_iter(sums.chunks(256).flat_map(|row| row.iter().map(move |it| 2.0 * it / length(row))));
    tensors.insert(format!("{MODULE}.dora_scale"), Array::new(&[256, 1], &[2.0; 256]));
    scratch.save(FILE, &marked(tensors, 1.0), &[]);
    scratch.write(CONFIG, r#"{"peft_type": "LORA", "use_dora": true}"#);
    merges(&zipped(&rescaled, &weights, |new, old| new - old), 1.0);
}

#[test]
fn a_pissa_delta_needs_the_very_factors_that_it_started_from() {
    let scratch = Scratch::new();
    const FACTORS: &str = "models/mm3/base.pissa-r2.safetensors";
    let save_factors = |seed| {
        let (up, down) = (matrix(256, RANK, seed), matrix(RANK, 256, 8));
        let meta = Array::new(&[10], &[1.0, 2.0, 10.0, 1.0, 0.0, 2.0, 7.0, 9.0, 0.0, 0.0]);
        let site = |name| format!("pissa.L1.self_attn.q_proj.{name}");
        let tensors = [(site("B0"), up.clone()), (site("A0"), down.clone()), ("pissa.meta".into(), meta)];
        scratch.save(FACTORS, &tensors.into(), &[]);
        (up, down)
    };
    let mut tensors = marked(query_adapter().0, 4.0);
    tensors.insert("hot_step.pissa.meta".into(), Array::new(&[6], &[2.0, 4.0, 0.0, 2.0, 7.0, 9.0]));
    scratch.save(FILE, &tensors, &[]);
    scratch.write(CONFIG, r#"{"peft_type": "LORA", "hot_step_pissa_residual": "base.pissa-r2.safetensors"}"#);
    scratch.refuses("ckpt --out out --lora run", &["copy base.pissa-r2.safetensors from"]);

    // At a scale of 4, training began at half of each factor. It ended with s (B A - B0 A0), and saved A - A0 and s (B - B0).
    let (first_up, first_down) = save_factors(7);
    let trained = |first: &Array, name: &str, share: f32| {
        let moved = tensors[&format!("{MODULE}.{name}.weight")].values();
        Array::new(&first.shape, &zipped(&first.values(), &moved, |first, moved| first / 2.0 + share * moved))
    };
    let ended = product(&trained(&first_up, "lora_B", 0.25), &trained(&first_down, "lora_A", 1.0));
    let delta = zipped(&ended, &product(&first_up, &first_down), |ended, began| 4.0 * ended - began);
    assert_merges(&scratch, "ckpt --lora run", &[QUERY], &delta, 1.0);

    let hash = twox_hash::XxHash64::oneshot(0, &scratch.read(FACTORS)).to_le_bytes();
    let words = hash.as_chunks().0.iter().map(|word| f32::from(u16::from_le_bytes(*word)));
    let fingerprint = Array::new(&[5], &Vec::from_iter([1.0].into_iter().chain(words)));
    tensors.insert("hot_step.pissa.fingerprint".into(), fingerprint);
    scratch.save(FILE, &tensors, &[]);
    assert_merges(&scratch, "ckpt --lora run", &[QUERY], &delta, 1.0);
    save_factors(9);
    scratch.refuses("ckpt --out out --lora run", &["base.pissa-r2.safetensors has other factors"]);
}

#[test]
fn starting_factors_come_off_the_rows_that_they_were_taken_from() {
    let scratch = Scratch::new();
    // An adapter that has not moved from OLoRA's start changes nothing. With a rank of 1, that is the first column.
    let mut weights = scratch.load(DIT)[FF_IN].values();
    weights.rotate_left(16 * 64);
    let column = Vec::from_iter(weights.iter().step_by(64).copied());
    let squares = column.iter().map(|value| value * value).sum::<f32>();
    let unit = Array::new(&[1, 32], &Vec::from_iter(column.iter().map(|value| value / squares)));
    let down = Array::new(&[1, 64], &product(&unit, &Array::new(&[32, 64], &weights)));
    let key = |name| format!("transformer_blocks.0.ff_in.lora_{name}.weight");
    scratch.save(FILE, &[(key("B"), Array::new(&[32, 1], &column)), (key("A"), down)].into(), &[]);
    scratch.write(CONFIG, r#"{"init_lora_weights": "OLoRA", "lora_alpha": 2, "swiglu_gate_first": true}"#);
    assert_merges(&scratch, "ckpt --lora run", &[FF_IN], &[0.0; 32 * 64], 1.0);

    let fused = "diffusion_model.diffusion_transformer.transformer.layers.0.self_attn.to_qkv";
    scratch.save(FILE, &adapter(fused, ["lora_B", "lora_A"], [192, 64]).0, &[]);
    scratch.refuses("ckpt --out out --lora run", &["does not have whole"]);
}

#[test]
fn the_first_pattern_that_matches_the_models_own_name_gives_alpha() {
    let scratch = Scratch::new();
    let (tensors, delta) = query_adapter();
    scratch.save(FILE, &tensors, &[]);
    for (patterns, scale) in [
        (r#"{"q_proj": 4, "1.self_attn.q_proj": 6}"#, 2.0),
        (r#"{"^q_proj": 4, "_proj": 4, "layers.1": 4, "Q_PROJ": 4, "^base_model.*": 4}"#, 1.0),
        (r#"{"^model\\.layers\\.[13]\\.\\D+": 6}"#, 3.0),
        (r#"{"k_proj|q_proj": 8}"#, 4.0),
    ] {
        scratch.write(CONFIG, format!(r#"{{"lora_alpha": 2, "alpha_pattern": {patterns}}}"#));
        assert_merges(&scratch, "ckpt --lora run", &[QUERY], &delta, scale);
    }
}

#[test]
fn a_setting_that_is_not_known_to_be_harmless_is_refused_by_name() {
    let scratch = Scratch::new();
    let (tensors, delta) = query_adapter();
    scratch.save(FILE, &tensors, &[("ss_optimizer", "AdamW"), ("is_chiral", "true")]);
    scratch.write(CONFIG, r#"{"use_future": false, "future_config": null, "futures": [], "lora_dropout": 0.1}"#);
    assert_merges(&scratch, "ckpt --lora run", &[QUERY], &delta, 1.0);
    for (config, words) in [
        (r#"{"use_future": true}"#, "it sets use_future"),
        (r#"{"future_scale": 0}"#, "it sets future_scale"),
        (r#"{"peft_type": "VERA"}"#, "\"VERA\""),
        (r#"{"init_lora_weights": "loftq"}"#, "\"loftq\""),
        (r#"{"use_rslora": "true"}"#, "must be true or false"),
        (r#"{"lora_alpha": "many"}"#, "lora_alpha is no number"),
        (r#"{"alpha_pattern": {"(": 2}}"#, "alpha_pattern"),
        ("[1]", "adapter_config.json is not a JSON object"),
    ] {
        scratch.write(CONFIG, config);
        scratch.refuses("ckpt --out out --lora run", &[words]);
    }
    scratch.remove(CONFIG);
    for metadata in [("use_pissa", "True"), ("lora_adapter_metadata", r#"{"transformer.use_pissa": 2}"#)] {
        scratch.save(FILE, &tensors, &[metadata]);
        scratch.refuses("ckpt --out out --lora run", &["use_pissa"]);
    }
}

#[test]
fn a_training_run_gives_its_last_step_with_its_advice_and_can_be_rebuilt_after_more() {
    let scratch = Scratch::new();
    let (tensors, delta) = query_adapter();
    let step = |step: u32| format!("run/checkpoint-{step}/pytorch_lora_weights.safetensors");
    scratch.save(&step(90), &tensors, &[("alpha", "8")]);
    scratch.save(&step(100), &tensors, &[("modelspec.trigger_phrase", "tin\nroof")]);
    scratch.write(&(step(100) + ".json"), r#"{"recommendedScales": {"scaleMlp": 0.5, "scaleAttn": 1}}"#);
    let said = assert_merges(&scratch, "ckpt --lora run", &[QUERY], &delta, 1.0);
    assert_mentions(&said, &["taking the adapter checkpoint-100", "trigger \"tin roof\"", "of 0.5 in the MLPs;"]);
    scratch.save(&step(110), &tensors, &[("alpha", "4")]);
    scratch.run("rebuild merged --out again --source ckpt");

    scratch.save("run/other/adapter_model.safetensors", &tensors, &[]);
    scratch.refuses("ckpt --out out --lora run", &["4 adapters", "other/adapter_model.safetensors"]);
    scratch.write("empty/optimizer.bin", "");
    scratch.refuses("ckpt --out out --lora empty", &["empty", "there is no adapter"]);
}

#[test]
fn one_adapter_of_a_repository_is_fetched_once_with_its_config() {
    let mut scratch = Scratch::new();
    let (tensors, delta) = query_adapter();
    for (name, alpha) in [("male", 4), ("female", 6)] {
        scratch.save(&format!("hub/weights/{name}/{name}_step20.safetensors"), &tensors, &[]);
        scratch.write(&format!("hub/weights/{name}/adapter_config.json"), format!(r#"{{"lora_alpha": {alpha}}}"#));
        scratch.write(&format!("hub/comfyui/{name}_step20_comfyui.safetensors"), "");
    }
    let hub = MockHub::serve(scratch.tree("hub"));
    let token = ("HF_TOKEN", "test-token".into());
    scratch.environment.extend([("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.endpoint.clone()), token]);
    let id = "MiniMaxAI/MiniMax-Music3";
    scratch.refuses(&format!("ckpt --out out --lora {id}"), &[":WORDS", "weights/male/male_step20.safetensors"]);
    scratch.refuses(&format!("ckpt --out out --lora {id}:ale"), &["no adapter has ale"]);
    assert_merges(&scratch, &format!("ckpt --lora {id}:male:0.5"), &[QUERY], &delta, 1.0);
    assert_eq!(hub.fetched().len(), 2);
    let link = format!("{}/{id}/blob/main/weights/female/female_step20.safetensors", hub.endpoint);
    assert_merges(&scratch, &format!("ckpt --lora {link}"), &[QUERY], &delta, 3.0);

    hub.state().requests.clear();
    assert_merges(&scratch, &format!("ckpt --lora {id}:male"), &[QUERY], &delta, 2.0);
    assert!(hub.state().requests.is_empty());
}
