//! Damaged and unsuitable sources: the error names the file and the cure, and nothing is written.

use m3_convert::synthetic;
use m3_model::config::Json;
use m3_model::{Configs, Family, higgs};
use m3_test_support::checkpoints;
use serde_json::{Value, json};

use crate::layouts::{write_original, write_shards};
use crate::support::*;

const CONVERT: &str = "ckpt --out out";

#[test]
fn a_cut_download_a_pointer_and_a_web_page() {
    let scratch = Scratch::new();
    let whole = scratch.read(DIT);
    for (contents, cure) in [
        (&whole[..whole.len() - 1], "cut short or damaged; download it again"),
        (&whole[..100], "cut short or damaged; download it again"),
        (b"", "empty; download it again"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
    ] {
        scratch.write(DIT, contents);
        scratch.refuses(CONVERT, &["transformer", "diffusion_pytorch_model.safetensors", cure]);
    }
    let archive = std::fs::read(fixture("dav.pth")).unwrap();
    scratch.write("dav.pth", &archive[..archive.len() / 2]);
    scratch.refuses("dav.pth --out out", &["dav.pth", "download it again"]);
}

#[test]
fn a_missing_shard_component_tokenizer_or_path() {
    let scratch = Scratch::new();
    scratch.refuses("./no/such --out out", &["./no/such does not exist"]);
    scratch.refuses("ckpt/typo --out out", &["ckpt/typo does not exist"]);
    scratch.refuses(&format!("{LM} {DIT} --out out"), &["no usable rvq_depth_decoder, condition_encoder, vocoder"]);
    scratch.remove("ckpt/tokenizer");
    scratch.refuses(CONVERT, &["tokenizer.json"]);
    write_shards(&scratch, "ckpt/language_model", scratch.load(LM));
    scratch.remove(LM);
    scratch.remove("ckpt/language_model/model-00001-of-00048.safetensors");
    scratch.refuses(CONVERT, &["model-00001-of-00048.safetensors is missing", "download it"]);
}

#[test]
fn a_leftover_missing_or_misshapen_tensor() {
    let scratch = Scratch::new();
    let (sound, name) = (scratch.load(LM), "model.layers.1.mlp.up_proj.weight");
    let refuses = |name: &str, array: Option<Array>, words: &[&str]| {
        let mut tensors = sound.clone();
        tensors.remove(name);
        tensors.extend(array.map(|array| (name.into(), array)));
        scratch.save(LM, &tensors, &[]);
        scratch.refuses(CONVERT, &[&["model.safetensors", name], words].concat());
    };
    refuses(&format!("{name}_scale"), Some(Array::new(&[1], &[2.0])), &["no part of"]);
    refuses("model.layers.2.mlp.up_proj.weight", Some(sound[name].clone()), &["no place"]);
    refuses(name, None, &["missing"]);
    refuses(name, Some(sound[name].rows(0, 32)), &["[32, 256]", "[64, 256]"]);
}

#[test]
fn values_that_are_not_finite_or_do_not_fit() {
    let scratch = Scratch::new();
    let name = "transformer_blocks.0.attn.to_q.weight";
    let plant = |value: f32| {
        scratch
            .edit(DIT, |tensors| tensors.get_mut(name).unwrap().bytes[400..404].copy_from_slice(&value.to_le_bytes()))
    };
    for (value, dtype, words) in [
        (f32::NAN, "f32", "NaN"),
        (f32::INFINITY, "q4_0", "NaN"),
        (1e5, "f16", "too large"),
        (1e30, "q8_0", "too large"),
    ] {
        plant(value);
        scratch.refuses(&format!("{CONVERT} --type {dtype}"), &[name, words]);
    }
    scratch.run(&format!("{CONVERT} --keep-type {name}=f32"));
}

#[test]
fn configs_that_the_runtime_could_not_trust() {
    let scratch = Scratch::new();
    for (component, key, value) in [
        ("language_model", "num_key_value_heads", json!(0)),
        ("language_model", "num_hidden_layers", json!(1u64 << 40)),
        ("language_model", "attention_bias", json!(true)),
        ("language_model", "use_sliding_window", json!(true)),
        ("language_model", "rope_scaling", json!({"rope_type": "yarn"})),
        ("language_model", "rope_parameters", json!(5)),
        ("language_model", "rope_theta", json!("1e6")),
        ("language_model", "rope_theta", json!(10_000)),
        ("language_model", "layer_types", json!("sliding_attention")),
        ("language_model", "rms_norm_eps", json!(2.5)),
        ("language_model", "intermediate_size", json!(128)),
        ("language_model", "vocab_size", json!(400)),
        ("rvq_depth_decoder", "hidden_size", json!(512)),
        ("rvq_depth_decoder", "num_attention_heads", json!(3)),
        ("condition_encoder", "output_sampling_rate", json!(48_000)),
        ("transformer", "rotary_dim", json!(31)),
        ("transformer", "attention_head_dim", json!(128)),
        ("vocoder", "upsampling_ratios", json!([8, 8, 4, 4])),
        ("vocoder", "upsampling_ratios", json!([8, 8.5, 4, 2])),
    ] {
        let path = format!("ckpt/{component}/config.json");
        let sound = scratch.read(&path);
        scratch.edit_json(&path, |json| json[key] = value);
        scratch.refuses(CONVERT, &[&native(&path), key, "correct the config"]);
        scratch.write(&path, sound);
    }
    scratch.write(
        "ckpt/tokenizer/tokenizer.json",
        scratch.text("ckpt/tokenizer/tokenizer.json").replace("audio_cfg", "vision_pad"),
    );
    scratch.refuses(CONVERT, &["tokenizer.json", "<|audio_cfg|>"]);
}

/// The end of a path below the source, as errors show it on this system.
fn native(path: &str) -> String {
    path.replace('/', std::path::MAIN_SEPARATOR_STR)
}

#[test]
fn a_config_whose_sizes_were_saved_as_floats() {
    let scratch = Scratch::new();
    let path = "ckpt/language_model/config.json";
    scratch.edit_json(path, |json| json["head_dim"] = json!(32.0));
    scratch.refuses(CONVERT, &[&format!("{}: head_dim is 32.0, but must be a whole number", native(path))]);
    // A number that need not be whole may be spelled either way.
    scratch.edit_json(path, |json| (json["head_dim"], json["partial_rotary_factor"]) = (json!(32), json!(1)));
    scratch.run(CONVERT);
}

/// The JSON pointer of each number in a config.
fn numbers(json: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match json {
        Value::Object(keys) => keys.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(list) => list.iter().enumerate().map(|(index, value)| (index.to_string(), value)).collect(),
        _ => return Vec::from_iter(json.is_number().then(String::new)),
    };
    let below = |(key, value): (String, &Value)| numbers(value).into_iter().map(move |rest| format!("/{key}{rest}"));
    children.into_iter().flat_map(below).collect()
}

#[test]
fn every_number_of_both_families_configs_is_named_with_its_file_when_wrong() {
    let (music, speech) = (synthetic::released_configs(), synthetic::higgs::released_configs());
    let mut tried = 0;
    for (family, component) in [Family::Music3, Family::Higgs]
        .into_iter()
        .flat_map(|family| family.components().iter().map(move |&component| (family, component)))
    {
        let sound = |part| if family == Family::Higgs { speech.to_json(part) } else { music.to_json(part) };
        for pointer in numbers(&sound(component)) {
            for wrong in [json!("7"), json!(-1), json!(0), json!(0.0), json!(1u64 << 50), json!([]), json!(true)] {
                let source = |part| {
                    let mut json = sound(part);
                    if part == component {
                        *json.pointer_mut(&pointer).unwrap() = wrong.clone();
                    }
                    Ok(Json::new(format_args!("{part}.file"), json))
                };
                let error = match family {
                    Family::Music3 => Configs::from_json(source).unwrap_err(),
                    Family::Higgs => higgs::Configs::from_json(source).unwrap_err(),
                };
                let key = pointer.rsplit('/').find(|part| part.parse::<usize>().is_err()).unwrap();
                assert_mentions(&error.to_string(), &[&format!("{component}.file: "), key]);
            }
            tried += 1;
        }
    }
    assert_eq!(tried, 70);
}

/// Overwrites some text of a GGUF's header with as many other bytes.
fn patch(scratch: &Scratch, file: &str, old: &str, new: &str) {
    assert_eq!(old.len(), new.len());
    let mut bytes = scratch.read(file);
    let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).expect(old);
    bytes[start..][..new.len()].copy_from_slice(new.as_bytes());
    scratch.write(file, bytes);
}

#[test]
fn a_config_inside_a_gguf_or_beside_one() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    let file = "package/transformer_q8_0.gguf";
    let sound = scratch.read(file);
    for (new, words) in [
        (r#""ff_inner_dim":1.6"#, "ff_inner_dim is 1.6, but must be a whole number"),
        (r#""ff_inner_dim": 32"#, "ff_inner_dim is 32, but the tensors"),
        (r#""ff_inner_dia": 16"#, "missing field `ff_inner_dim`"),
        (r#""ff_inner_dim"; 16"#, "not valid JSON"),
    ] {
        patch(&scratch, file, r#""ff_inner_dim": 16"#, new);
        let words = ["m3.config in ", "transformer_q8_0.gguf: ", words];
        scratch.refuses("package --out out", &words);
        assert_mentions(&format!("{:#}", m3_model::package::open(&scratch.path("package"), None).unwrap_err()), &words);
        scratch.write(file, &sound);
    }
    scratch.edit_json("package/config/vocoder.json", |json| json["sampling_rate"] = json!(44_100.0));
    scratch.refuses("verify package", &["config/vocoder.json: sampling_rate is 44100.0"]);
}

#[test]
fn the_keys_that_are_taken_from_the_original_config() {
    let scratch = Scratch::new();
    write_original(&scratch);
    let path = "original/qwen_7B/qwen_7B/config.json";
    let sound = scratch.read(path);
    for (key, value) in
        [("rope_theta", json!("1e6")), ("decoder_num_heads", json!(1.0)), ("decoder_num_heads", json!(0))]
    {
        scratch.edit_json(path, |json| json[key] = value);
        scratch.refuses("original --out out", &[&native(path), key]);
        scratch.write(path, &sound);
    }
}

#[test]
fn the_configs_of_higgs_audio() {
    let scratch = Scratch::empty();
    let (configs, tokenizer) = (synthetic::higgs::tiny_configs(), synthetic::higgs::tiny_tokenizer());
    checkpoints::write_higgs_checkpoint(&scratch.path("ckpt"), &configs, &tokenizer, 1).unwrap();
    let path = "ckpt/config.json";
    let sound = scratch.read(path);
    for (section, key, value) in [
        ("text_config", "hidden_size", json!(256.0)),
        ("text_config", "num_key_value_heads", json!(0)),
        ("text_config", "intermediate_size", json!(32)),
        ("text_config", "vocab_size", json!(100)),
        ("text_config", "vocab_size", json!(9999)),
        ("text_config", "rope_theta", json!("1e6")),
        ("audio_encoder_config", "use_delay_pattern", json!("false")),
    ] {
        scratch.edit_json(path, |json| json[section][key] = value);
        scratch.refuses(CONVERT, &[&native(path), section, key]);
        scratch.write(path, &sound);
    }

    scratch.run("ckpt --out package");
    scratch.edit_json("package/config/codec.json", |json| json["sample_rate"] = json!(48_000));
    scratch.refuses("verify package", &["config/codec.json disagrees", "sample_rate is 48000, but the GGUF has 24000"]);
    let sound = scratch.read("package/codec.gguf");
    for (new, words) in
        [(r#""conv_dim":3.2"#, "hubert.conv_dim is 3.2"), (r#""conv_dim": 64"#, "hubert.conv_dim is 64")]
    {
        patch(&scratch, "package/codec.gguf", r#""conv_dim": 32"#, new);
        scratch.refuses("package --out out", &["m3.config in ", "codec.gguf: ", words]);
        scratch.write("package/codec.gguf", &sound);
    }
}

#[test]
fn a_pickle_that_needs_code_is_refused() {
    let scratch = Scratch::empty();
    scratch.install("with_code.pth", "model.pth");
    scratch.refuses("model.pth --out out", &["torch.nn.modules.linear.Identity", "runs no code"]);
}

/// Each name leads to a sound file, so only the check on names can refuse it.
#[test]
fn names_inside_files_cannot_leave_their_folder() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    let words = &["does not stay inside its folder"];
    for (place, name) in
        [("package/vocoder.gguf", "../package/vocoder.gguf"), (LM, "../language_model/model.safetensors")]
    {
        for name in [name.to_owned(), scratch.path(place).display().to_string()] {
            let files = scratch.tree("package");
            scratch.write(
                "ckpt/language_model/model.safetensors.index.json",
                json!({"weight_map": {"lm_head.weight": name}}).to_string(),
            );
            scratch.refuses(CONVERT, words);
            scratch.remove("ckpt/language_model/model.safetensors.index.json");

            scratch.write(
                "package/variants/q8_0.toml",
                scratch.text("package/variants/q8_0.toml").replace("\"vocoder.gguf\"", &format!("'{name}'")),
            );
            assert_mentions(
                &format!("{:#}", m3_model::package::open(&scratch.path("package"), None).unwrap_err()),
                words,
            );
            scratch.write("package/variants/q8_0.toml", &files["variants/q8_0.toml"]);

            scratch.write("package/SHA256SUMS", scratch.text("package/SHA256SUMS").replace("vocoder.gguf", &name));
            scratch.refuses("verify package", words);
            scratch.refuses("ckpt --out package", words);
            scratch.write("package/SHA256SUMS", &files["SHA256SUMS"]);
        }
    }
}
