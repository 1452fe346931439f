//! One model in every checkpoint layout must give one package.

use m3_quant::{DType, Tensor};
use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

/// The language model and the depth decoder under their original names.
fn original_text(scratch: &Scratch) -> Tensors {
    let mut tensors = scratch.load(LM);
    for (mut name, array) in scratch.load(DEPTH) {
        for (new, old) in [
            ("to_out", "o_proj"),
            ("to_q", "q_proj"),
            ("to_k", "k_proj"),
            ("to_v", "v_proj"),
            (".attn.", ".self_attn."),
        ] {
            name = name.replace(new, old);
        }
        for module in ["gate_proj", "up_proj", "down_proj"] {
            name = name.replace(module, &format!("mlp.{module}"));
        }
        let name =
            format!("model.audio_decoder.{name}").replace("audio_decoder.audio_embeddings", "audio_extra_embedding");
        tensors.insert(name, array);
    }
    tensors
}

fn comfy_text(scratch: &Scratch) -> Tensors {
    let mut tensors = original_text(scratch);
    let head = tensors.remove("lm_head.weight").unwrap();
    tensors.insert("model.lm_head.weight".into(), head);
    tensors.insert("tokenizer_json".into(), Array::text(&scratch.text("ckpt/tokenizer/tokenizer.json")));
    tensors
}

pub fn comfy_pruned_text(scratch: &Scratch) -> Tensors {
    let mut tensors = comfy_text(scratch);
    let layers: Vec<String> =
        tensors.keys().filter_map(|name| name.strip_suffix("input_layernorm.weight")).map(Into::into).collect();
    for layer in layers {
        for (fused, module, parts) in [("qkv", "self_attn", &["q", "k", "v"][..]), ("gate_up", "mlp", &["gate", "up"])]
        {
            let name = |part| format!("{layer}{module}.{part}_proj.weight");
            let parts: Vec<_> = parts.iter().map(|part| tensors.remove(&name(part)).unwrap()).collect();
            tensors.insert(name(&fused), Array::stack(&parts));
        }
    }
    let [embedding, head] =
        ["model.embed_tokens.weight", "model.lm_head.weight"].map(|name| tensors.remove(name).unwrap());
    tensors.insert("model.embed_tokens_prefill.weight".into(), embedding.rows(0, FIRST_CODE));
    tensors.insert("model.embed_tokens_audio.weight".into(), embedding.rows(FIRST_CODE, CODES));
    tensors.insert(
        "model.lm_head_pruned.weight".into(),
        Array::stack(&[head.rows(STOP, 1), head.rows(FIRST_CODE, CODES)]),
    );
    tensors
}

pub fn write_comfy(scratch: &Scratch, text: &Tensors) {
    scratch.save("comfy/text_encoders/nested/text.safetensors", text, &[]);
    scratch.install("comfy_dit.safetensors", "comfy/diffusion_models/dit.safetensors");
    scratch.install("comfy_dav.safetensors", "comfy/vae/dav.safetensors");
}

/// Splits tensors over two shards and an index, in the middle of layers.
pub fn write_shards(scratch: &Scratch, folder: &str, tensors: Tensors) {
    let shard = |index: usize| format!("model-0000{}-of-00048.safetensors", index % 2);
    let weight_map: serde_json::Value =
        tensors.keys().enumerate().map(|(index, name)| (name.clone(), shard(index))).collect();
    scratch.write(&format!("{folder}/model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string());
    for half in 0..2 {
        scratch.save(
            &format!("{folder}/{}", shard(half)),
            &tensors.clone().into_iter().skip(half).step_by(2).collect(),
            &[],
        );
    }
}

pub fn write_original(scratch: &Scratch) {
    write_shards(scratch, "original/qwen_7B/qwen_7B", original_text(scratch));
    let config = json!({"model_type": "mixtral", "decoder_num_heads": 1, "sliding_window": 4096, "rope_theta": 1e6});
    scratch.write("original/qwen_7B/qwen_7B/config.json", config.to_string());
    scratch.write(
        "original/qwen_7B/qwen3-8B-tokenizer-music/tokenizer.json",
        scratch.read("ckpt/tokenizer/tokenizer.json"),
    );
    for name in ["flowmatching_vae.pth", "dav.pth"] {
        scratch.install(name, &format!("original/{name}"));
    }
}

#[test]
fn every_float_layout_gives_the_same_bytes() {
    let scratch = Scratch::new();
    write_original(&scratch);
    write_comfy(&scratch, &comfy_text(&scratch));
    scratch.save("pruned.safetensors", &comfy_pruned_text(&scratch), &[]);
    scratch.install("dav_wrapped.pth", "no_extension");
    let sources = ["original", "comfy", "pruned.safetensors comfy/vae comfy/diffusion_models", "no_extension ckpt"];
    for dtype in ["f32", "q4_k"] {
        scratch.run(&format!("ckpt --out {dtype} --type {dtype} --slim-head"));
        for (index, source) in sources.iter().enumerate() {
            scratch.run(&format!("{source} --out {dtype}-{index} --type {dtype} --slim-head"));
            scratch.assert_same(&format!("{dtype}-{index}"), dtype);
        }
    }
    let source = scratch.load(DIT);
    assert!(scratch.gguf("f32/transformer_f32.gguf").iter().all(|(name, tensor)| tensor.bytes() == source[name].bytes));
}

#[test]
fn a_full_head_from_a_pruned_source_has_its_rows_in_place() {
    let scratch = Scratch::new();
    write_comfy(&scratch, &comfy_pruned_text(&scratch));
    assert_mentions(&scratch.run("comfy --out out --type bf16"), &["--slim-head", "RoPE base (1000000)"]);
    let (head, original) =
        (&scratch.gguf("out/language_model_bf16.gguf")["lm_head.weight"], &scratch.load(LM)["lm_head.weight"]);
    for row in 0..FIRST_CODE + CODES {
        let expected = if row == STOP || row >= FIRST_CODE { original.rows(row, 1).bytes } else { vec![0; 512] };
        assert!(head.slice_rows(row..row + 1).bytes() == expected, "row {row}");
    }
}

/// Encodes as `int8_convrot`, with the rotation in its closed form, which the converter does not use.
fn to_int8(tensors: &mut Tensors, ending: &str, group: usize, marker: &str) {
    let modules: Vec<String> =
        tensors.keys().filter(|name| name.ends_with(ending)).map(|name| name.replace(".weight", "")).collect();
    let sign =
        |i: usize, j: usize| (0..4).filter(|digit| (i >> (2 * digit) & 3) + (j >> (2 * digit) & 3) == 3).count() % 2;
    let matrix: Vec<f32> =
        (0..group * group).map(|at| [1.0, -1.0][sign(at / group, at % group)] / (group as f32).sqrt()).collect();
    for module in modules {
        let weight = &tensors[&format!("{module}.weight")];
        let (shape, values, mut codes, mut scales) = (weight.shape.clone(), weight.values(), Vec::new(), Vec::new());
        for row in values.chunks(shape[1]) {
            let dot = |run: &[f32], column: &[f32]| run.iter().zip(column).map(|(a, b)| a * b).sum::<f32>();
            let rotated: Vec<f32> =
                row.chunks(group).flat_map(|run| matrix.chunks(group).map(move |column| dot(run, column))).collect();
            let scale = rotated.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
            codes.extend(rotated.iter().map(|value| (value / scale).round() as i8 as u8));
            scales.push(scale);
        }
        tensors.insert(format!("{module}.weight_scale"), Array::new(&[shape[0], 1], &scales));
        tensors.insert(format!("{module}.weight"), Array { dtype: Dtype::I8, shape, bytes: codes });
        tensors.insert(format!("{module}.comfy_quant"), Array::text(marker));
    }
}

fn int8_text(scratch: &Scratch) -> Tensors {
    let mut text = comfy_pruned_text(scratch);
    to_int8(&mut text, "qkv_proj.weight", 256, r#"{"format": "int8_tensorwise", "convrot": true}"#);
    to_int8(
        &mut text,
        "gate_up_proj.weight",
        64,
        r#"{"format": "int8_tensorwise", "params": {"convrot": true, "convrot_groupsize": 64}}"#,
    );
    to_int8(&mut text, "down_proj.weight", 1, r#"{"format": "int8_tensorwise"}"#);
    text
}

#[test]
fn int8_convrot_decodes_to_within_one_percent() {
    let scratch = Scratch::new();
    write_comfy(&scratch, &int8_text(&scratch));
    scratch.run("comfy --out out --type f32");
    for (file, source) in [("out/language_model_f32.gguf", LM), ("out/rvq_depth_decoder_f32.gguf", DEPTH)] {
        let (ours, original) = (scratch.gguf(file), scratch.load(source));
        for (name, tensor) in ours.iter().filter(|(name, _)| name.contains("layers") && !name.contains("norm")) {
            let error = relative_error(&tensor.to_f32(), &original[name].values());
            let was_int8 = !name.contains("o_proj") && !name.contains("to_out");
            assert!(if was_int8 { (0.002..0.01).contains(&error) } else { error == 0.0 }, "{name}: {error}");
        }
    }
}

#[test]
fn an_int8_convrot_dit_is_copied_into_q8_r() {
    let scratch = Scratch::new();
    write_comfy(&scratch, &comfy_pruned_text(&scratch));
    let mut dit = scratch.load("comfy/diffusion_models/dit.safetensors");
    to_int8(
        &mut dit,
        "to_qkv.weight",
        64,
        r#"{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 64}"#,
    );
    scratch.save("comfy/diffusion_models/dit.safetensors", &dit, &[]);
    let said = scratch.run("comfy --out out --type f32 --dit-type q8_r");
    assert!(said.contains("audio.cpp does not read q8_r") && !said.contains("quantized again"), "{said}");
    scratch.run("verify out");

    let ours = m3_model::package::open(&scratch.path("out"), None).unwrap();
    let parts = ["q", "k", "v"].map(|part| format!("transformer_blocks.0.attn.to_{part}.weight"));
    let parts = parts.map(|name| ours.tensor(m3_model::Component::Transformer, &name).unwrap());
    let theirs = |end: &str| &dit.iter().find(|(name, _)| name.ends_with(end)).unwrap().1.bytes;
    assert!(parts.each_ref().map(|part| part.bytes()).concat() == *theirs("to_qkv.weight"));
    assert!(parts.each_ref().map(|part| part.scale_bytes()).concat() == *theirs("to_qkv.weight_scale"));

    // Our own file is a source too.
    scratch.run("out --out again --type f32 --dit-type q8_r");
    assert!(scratch.read("again/transformer_q8_r.gguf") == scratch.read("out/transformer_q8_r.gguf"));
    assert_mentions(&scratch.exits(1, "comfy --out out --keep-type *q_proj*=q8_r"), &["only the DiT"]);
}

#[test]
fn scales_are_never_ignored_and_other_formats_are_named() {
    let scratch = Scratch::new();
    let (text, module) = (int8_text(&scratch), "model.layers.1.self_attn.qkv_proj");
    let refuses = |part: &str, replacement: Option<&str>, words: &[&str]| {
        let mut text = text.clone();
        text.remove(&format!("{module}.{part}"));
        text.extend(replacement.map(|replacement| (format!("{module}.{part}"), Array::text(replacement))));
        write_comfy(&scratch, &text);
        scratch.refuses("comfy --out out", &[&["text.safetensors", module], words].concat());
    };
    refuses("comfy_quant", Some(r#"{"format": "nvfp4"}"#), &["nvfp4"]);
    refuses(
        "comfy_quant",
        Some(r#"{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 32}"#),
        &["power of 4"],
    );
    refuses("comfy_quant", None, &["int8"]);
    refuses("weight_scale", None, &["weight_scale"]);
}

#[test]
fn the_most_precise_file_is_taken_unless_another_is_named() {
    let scratch = Scratch::new();
    write_comfy(&scratch, &comfy_text(&scratch));
    // As ComfyUI saves it again, and under a name that sorts first.
    let halve = |(name, array): (String, Array)| {
        let bytes =
            Tensor::encode(DType::F16, &array.shape, &array.values().iter().map(|value| -value).collect::<Vec<_>>())
                .bytes()
                .to_vec();
        (format!("model.diffusion_model.{name}"), Array { dtype: Dtype::F16, shape: array.shape, bytes })
    };
    let half = scratch.load("comfy/diffusion_models/dit.safetensors").into_iter().map(halve).collect();
    scratch.save("comfy/diffusion_models/a.safetensors", &half, &[]);
    scratch.save("comfy/unet/other.safetensors", &[("unet.weight".into(), Array::new(&[1], &[1.0]))].into(), &[]);

    let first_value = |out: &str| scratch.gguf(&format!("{out}/transformer_f32.gguf"))["proj_in.weight"].to_f32()[0];
    let original = scratch.load(DIT)["proj_in.weight"].values()[0];
    assert_mentions(
        &scratch.run("comfy --out best --type f32"),
        &["dit.safetensors (f32), not", "a.safetensors (f16)"],
    );
    assert_eq!(first_value("best"), original);
    scratch.run("comfy comfy/diffusion_models/a.safetensors --out named --type f32");
    assert_eq!(first_value("named"), -original);
}

#[cfg(unix)]
#[test]
fn shards_parametrizations_and_links_change_nothing() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out plain");
    write_shards(&scratch, "ckpt/language_model", scratch.load(LM));
    scratch.remove(LM);
    scratch.edit(VOCODER, |tensors| {
        let respell = |name: &str| {
            name.replace("weight_g", "parametrizations.weight.original0")
                .replace("weight_v", "parametrizations.weight.original1")
        };
        *tensors = tensors.iter().map(|(name, array)| (respell(name), array.clone())).collect();
    });
    std::fs::rename(scratch.path(DIT), scratch.path("blob")).unwrap();
    for (target, link) in [("blob", DIT), ("ckpt", "ckpt/loop"), ("ckpt", "link")] {
        std::os::unix::fs::symlink(scratch.path(target), scratch.path(link)).unwrap();
    }
    scratch.run("link --out linked");
    scratch.assert_same("linked", "plain");
    scratch.remove("ckpt/language_model/model.safetensors.index.json");
    scratch.run("link --out unindexed");
    scratch.assert_same("unindexed", "plain");
}

#[test]
fn each_spelling_of_the_rope_base_is_read() {
    let scratch = Scratch::new();
    let theta =
        |out: &str| m3_model::package::open(&scratch.path(out), None).unwrap().configs().language_model.rope_theta;
    let config = "ckpt/language_model/config.json";
    scratch.edit_json(config, |json| json["rope_parameters"]["rope_theta"] = json!(500));
    scratch.run("ckpt --out nested");
    scratch.edit_json(config, |json| json["rope_theta"] = json!(700.5));
    scratch.refuses("ckpt --out out", &["two RoPE bases"]);
    scratch.edit_json(config, |json| json["rope_parameters"] = json!(null));
    scratch.run("ckpt --out flat");
    write_original(&scratch);
    scratch.edit_json("original/qwen_7B/qwen_7B/config.json", |json| json["rope_theta"] = json!(900));
    scratch.run("original --out stated");
    assert_eq!(["nested", "flat", "stated"].map(theta), [500.0, 700.5, 900.0]);
    scratch.edit_json(config, |json| json["rope_theta"] = json!(null));
    scratch.refuses("ckpt --out out", &["rope_theta"]);
}
