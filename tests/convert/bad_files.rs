//! Damaged and unsuitable sources: the error names the file and the cure, and nothing is written.

use serde_json::json;

use crate::layouts::write_shards;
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
        ("rvq_depth_decoder", "hidden_size", json!(512)),
        ("transformer", "rotary_dim", json!(31)),
        ("vocoder", "upsampling_ratios", json!([8, 8, 4, 4])),
    ] {
        let path = format!("ckpt/{component}/config.json");
        let sound = scratch.read(&path);
        scratch.edit_json(&path, |json| json[key] = value);
        scratch.refuses(CONVERT, &[key]);
        scratch.write(&path, sound);
    }
    scratch.write(
        "ckpt/tokenizer/tokenizer.json",
        scratch.text("ckpt/tokenizer/tokenizer.json").replace("audio_cfg", "vision_pad"),
    );
    scratch.refuses(CONVERT, &["tokenizer.json", "<|audio_cfg|>"]);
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
            assert_mentions(&format!("{:#}", m3_convert::open(&scratch.path("package"), None).unwrap_err()), words);
            scratch.write("package/variants/q8_0.toml", &files["variants/q8_0.toml"]);

            scratch.write("package/SHA256SUMS", scratch.text("package/SHA256SUMS").replace("vocoder.gguf", &name));
            scratch.refuses("verify package", words);
            scratch.refuses("ckpt --out package", words);
            scratch.write("package/SHA256SUMS", &files["SHA256SUMS"]);
        }
    }
}
