//! Adapters in every key convention, against deltas worked out here.

use crate::layouts::{comfy_pruned_text, write_comfy};
use crate::support::*;

pub const RANK: usize = 2;
pub const QUERY: &str = "model.layers.1.self_attn.q_proj.weight";
pub const FF_IN: &str = "transformer_blocks.0.ff_in.weight";

/// Multiples of 1/8, so that every sum is exact.
pub fn matrix(rows: usize, cols: usize, seed: u64) -> Array {
    let mut random = fastrand::Rng::with_seed(seed);
    Array::new(&[rows, cols], &(0..rows * cols).map(|_| f32::from(random.i8(-8..=8)) / 8.0).collect::<Vec<_>>())
}

pub fn product(left: &Array, right: &Array) -> Vec<f32> {
    let (inner, cols, a, b) = (left.shape[1], right.shape[1], left.values(), right.values());
    (0..left.shape[0] * cols)
        .map(|at| (0..inner).map(|k| a[at / cols * inner + k] * b[k * cols + at % cols]).sum())
        .collect()
}

/// An adapter of one module, with its delta.
pub fn adapter(module: &str, [up, down]: [&str; 2], [rows, cols]: [usize; 2]) -> (Tensors, Vec<f32>) {
    let (b, a) = (matrix(rows, RANK, 1), matrix(RANK, cols, 2));
    let delta = product(&b, &a);
    ([(format!("{module}.{up}.weight"), b), (format!("{module}.{down}.weight"), a)].into(), delta)
}

pub fn query_adapter() -> (Tensors, Vec<f32>) {
    adapter("base_model.model.model.layers.1.self_attn.q_proj", ["lora_B", "lora_A"], [256, 256])
}

/// Converts with these arguments: `changed`, end to end, must gain `scale * delta`, and no other tensor anything.
#[track_caller]
pub fn assert_merges(scratch: &Scratch, arguments: &str, changed: &[&str], delta: &[f32], scale: f32) -> String {
    let report = scratch.run(&format!("{arguments} --out merged --name merged --type f32 --slim-head"));
    let mut ours = scratch.gguf("merged/language_model_f32_slim.gguf");
    ours.append(&mut scratch.gguf("merged/transformer_f32.gguf"));
    let (mut base, mut delta) = (scratch.load(LM), delta.iter());
    base.append(&mut scratch.load(DIT));
    for name in changed {
        let expected: Vec<f32> =
            base[*name].values().iter().map(|value| value + scale * delta.next().unwrap()).collect();
        assert!(relative_error(&ours[*name].to_f32(), &expected) < 1e-6, "{arguments}: {name}");
    }
    assert_eq!(delta.len(), 0);
    let mut others = ours.iter().filter(|(name, _)| !changed.contains(&name.as_str()) && *name != "lm_head.weight");
    assert!(others.all(|(name, tensor)| tensor.to_f32() == base[name].values()), "{arguments} changed other tensors");
    report
}

#[test]
fn every_key_convention_binds_on_split_and_fused_bases() {
    let scratch = Scratch::new();
    write_comfy(&scratch, &comfy_pruned_text(&scratch));
    let lm = |module: &str| format!("model.layers.1.{module}_proj.weight");
    let dit = |module: &str| format!("transformer_blocks.0.{module}.weight");
    let comfy = "diffusion_model.diffusion_transformer.transformer.layers.0";
    let cases = [
        (format!("{comfy}.self_attn.to_qkv"), ["attn.to_q", "attn.to_k", "attn.to_v"].map(dit).to_vec(), [192, 64]),
        (format!("model.{comfy}.self_attn.to_out"), vec![dit("attn.to_out.0")], [64, 64]),
        (format!("{comfy}.ff.ff.0.proj"), vec![dit("ff_in")], [32, 64]),
        ("transformer.transformer_blocks.0.attn.to_k".into(), vec![dit("attn.to_k")], [64, 64]),
        ("base_model.model.proj_in".into(), vec!["proj_in.weight".into()], [64, 12]),
        ("lora_unet-transformer_blocks-0-attn-to_v".into(), vec![dit("attn.to_v")], [64, 64]),
        ("language_model.model.layers.1.mlp.down_proj".into(), vec![lm("mlp.down")], [256, 64]),
        (
            "text_encoders.model.layers.1.self_attn.qkv_proj".into(),
            ["self_attn.q", "self_attn.k", "self_attn.v"].map(lm).to_vec(),
            [384, 256],
        ),
        ("lora_te-model-layers-1-self_attn-k_proj".into(), vec![lm("self_attn.k")], [64, 256]),
    ];
    let suffixes = [["lora_B", "lora_A"], ["lora_up", "lora_down"], ["lora.up", "lora.down"]];
    for ((module, changed, shape), suffixes) in cases.iter().zip(suffixes.into_iter().cycle()) {
        let (tensors, delta) = adapter(module, suffixes, *shape);
        scratch.save("a.safetensors", &tensors, &[]);
        for base in ["ckpt", "comfy"] {
            assert_merges(
                &scratch,
                &format!("{base} --lora a.safetensors"),
                &changed.iter().map(String::as_str).collect::<Vec<_>>(),
                &delta,
                1.0,
            );
        }
    }
}

#[test]
fn alpha_comes_from_the_tensor_then_the_metadata_then_the_config() {
    let scratch = Scratch::new();
    let (mut tensors, delta) = query_adapter();
    let merges =
        |arguments: &str, scale| assert_merges(&scratch, &format!("ckpt --lora {arguments}"), &[QUERY], &delta, scale);
    scratch.save("peft/adapter_model.safetensors", &tensors, &[]);
    let norm = delta.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    assert_mentions(&merges("peft:-0.5", -0.5), &[&format!("1 tensor(s), delta norm {:.6}", norm / 2.0)]);
    merges("peft:2 --lora peft/adapter_model.safetensors", 3.0);

    scratch.write("peft/adapter_config.json", r#"{"lora_alpha": 8, "use_dora": false, "init_lora_weights": true}"#);
    merges("peft", 4.0);
    scratch
        .write("peft/adapter_config.json", r#"{"lora_alpha": 8, "alpha_pattern": {"q_proj": 2}, "use_rslora": true}"#);
    merges("peft", 2f32.sqrt());
    scratch.write("peft/adapter_config.json", r#"{"lora_alpha": 8}"#);
    scratch.save("peft/adapter_model.safetensors", &tensors, &[("ss_network_alpha", "6")]);
    merges("peft", 3.0);
    tensors.insert("base_model.model.model.layers.1.self_attn.q_proj.alpha".into(), Array::new(&[], &[1.0]));
    scratch.save("peft/adapter_model.safetensors", &tensors, &[("ss_network_alpha", "6")]);
    merges("peft", 0.5);
}

#[test]
fn gate_first_swaps_the_halves_of_ff_in() {
    let scratch = Scratch::new();
    let (tensors, mut delta) = adapter("transformer.transformer_blocks.0.ff_in", ["lora_B", "lora_A"], [32, 64]);
    scratch.save("a.safetensors", &tensors, &[("swiglu_gate_first", "false")]);
    assert_merges(&scratch, "ckpt --lora a.safetensors", &[FF_IN], &delta, 1.0);
    delta.rotate_left(16 * 64);
    for (metadata, scale) in [
        (("swiglu_gate_first", "True"), 1.0),
        (("lora_adapter_metadata", r#"{"transformer.swiglu_gate_first": true, "transformer.lora_alpha": 4}"#), 2.0),
    ] {
        scratch.save("a.safetensors", &tensors, &[metadata]);
        assert_merges(&scratch, "ckpt --lora a.safetensors", &[FF_IN], &delta, scale);
    }
}

#[test]
fn lokr_and_plain_differences() {
    let scratch = Scratch::new();
    let (outer, a, b) = (matrix(4, 8, 1), matrix(16, RANK, 2), matrix(RANK, 32, 3));
    let (w1, w2) = (outer.values(), product(&a, &b));
    let entry = |row: usize, col: usize| w1[row / 16 * 8 + col / 32] * w2[row % 16 * 32 + col % 32];
    let delta: Vec<f32> = (0..64 * 256).map(|at| entry(at / 256, at % 256)).collect();
    let alpha = Array::new(&[], &[1.0]);
    for (parts, scale) in [
        (vec![("lokr_w1", outer.clone()), ("lokr_w2_a", a), ("lokr_w2_b", b), ("alpha", alpha.clone())], 0.5),
        (vec![("lokr_w1", outer), ("lokr_w2", Array::new(&[16, 32], &w2)), ("alpha", alpha)], 1.0),
        (vec![("diff", Array::new(&[64, 256], &delta))], 1.0),
    ] {
        let tensors =
            parts.into_iter().map(|(part, array)| (format!("lycoris_layers_0_mlp_up_proj.{part}"), array)).collect();
        scratch.save("a.safetensors", &tensors, &[]);
        assert_merges(&scratch, "ckpt --lora a.safetensors", &["model.layers.0.mlp.up_proj.weight"], &delta, scale);
    }
}

#[test]
fn training_wrappers_mean_nothing_wherever_they_stand() {
    let scratch = Scratch::new();
    let (plain, delta) = query_adapter();
    let [down, up] = <[Array; 2]>::try_from(Vec::from_iter(plain.into_values())).ok().unwrap();
    for key in [
        "_orig_mod.base_model.model.model.layers.1.self_attn.q_proj.@.weight",
        "module.base_model.model._orig_mod.module.model.layers.1.self_attn.q_proj.@.default.weight",
        "model.layers.1._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn.q_proj.@.weight",
        "model.layers.1._orig_mod.self_attn.q_proj.base_layer.@.style._fsdp_wrapped_module.weight",
        "_forward_module.language_model.base_model.model.layers.1._unheard_of_module.self_attn.q_proj.@.weight",
        "lora_te__orig_mod_model_layers_1__checkpoint_wrapped_module_self_attn_q_proj.@.weight",
        "_orig_mod_model_layers_1_module_self_attn_q_proj.@.weight",
        "lora_te-module-model-layers-1-_orig_mod-self_attn-q_proj.@.weight",
    ] {
        let tensors = [(key.replace('@', "lora_B"), up.clone()), (key.replace('@', "lora_A"), down.clone())].into();
        scratch.save("a.safetensors", &tensors, &[]);
        assert_merges(&scratch, "ckpt --lora a.safetensors", &[QUERY], &delta, 1.0);
    }
}

#[test]
fn wrappers_hide_no_alpha_and_open_no_other_network() {
    let scratch = Scratch::new();
    let module = "_orig_mod.transformer.transformer_blocks.0._checkpoint_wrapped_module.ff_in";
    let (mut tensors, delta) = adapter(module, ["lora_B", "lora_A"], [32, 64]);
    for (settings, scale) in [
        (r#"{"transformer.lora_alpha": 4}"#, 2.0),
        (r#"{"lora_alpha": 4, "alpha_pattern": {"transformer_blocks.0.ff_in": 6}}"#, 3.0),
        (r#"{"lora_alpha": 4, "alpha_pattern": {"0._orig_mod.ff_in": 8}}"#, 4.0),
    ] {
        scratch.save("a.safetensors", &tensors, &[("lora_adapter_metadata", settings)]);
        assert_merges(&scratch, "ckpt --lora a.safetensors", &[FF_IN], &delta, scale);
    }
    tensors.insert("transformer.transformer_blocks.0.ff_in.alpha".into(), Array::new(&[], &[1.0]));
    scratch.save("a.safetensors", &tensors, &[]);
    assert_merges(&scratch, "ckpt --lora a.safetensors", &[FF_IN], &delta, 0.5);

    let (tensors, _) =
        adapter("_orig_mod.model.audio_decoder.layers.0.self_attn.q_proj", ["lora_B", "lora_A"], [256; 2]);
    scratch.save("a.safetensors", &tensors, &[]);
    scratch.refuses("ckpt --out out --lora a.safetensors", &["audio_decoder.layers.0.self_attn.q_proj is not a layer"]);
}

fn vector(len: usize) -> Array {
    Array::new(&[len], &matrix(len, 1, 7).values())
}

#[test]
fn whole_differences_of_biases_norms_and_tables_are_added() {
    let scratch = Scratch::new();
    let comfy = "diffusion_model.diffusion_transformer.transformer.layers.0";
    for (key, changed, difference) in [
        (format!("{comfy}.ff.ff.0.proj.diff_b"), "transformer_blocks.0.ff_in.bias", vector(32)),
        (format!("{comfy}.pre_norm.diff"), "transformer_blocks.0.norm1.weight", vector(64)),
        (format!("{comfy}.pre_norm.beta.diff"), "transformer_blocks.0.norm1.bias", vector(64)),
        (format!("{comfy}.ff_norm.gamma.diff"), "transformer_blocks.0.norm2.weight", vector(64)),
        ("lycoris_transformer_blocks_0_norm2.w_norm".into(), "transformer_blocks.0.norm2.weight", vector(64)),
        ("lycoris_transformer_blocks_0_norm2.b_norm".into(), "transformer_blocks.0.norm2.bias", vector(64)),
        ("transformer.time_embed.linear_2.bias.diff".into(), "time_embed.linear_2.bias", vector(64)),
        (
            "postprocess_conv.weight.diff".into(),
            "postprocess_conv.weight",
            Array::new(&[4, 4, 1], &vector(16).values()),
        ),
        ("text_encoders.model.norm.diff".into(), "model.norm.weight", vector(256)),
        ("model.embed_tokens.diff".into(), "model.embed_tokens.weight", matrix(FIRST_CODE + CODES, 256, 3)),
    ] {
        let delta = difference.values();
        scratch.save("a.safetensors", &[(key, difference)].into(), &[]);
        assert_merges(&scratch, "ckpt --lora a.safetensors:0.5", &[changed], &delta, 0.5);
    }
}

#[test]
fn alpha_scales_the_up_projections_bias_but_no_difference() {
    let scratch = Scratch::new();
    let module = "transformer.transformer_blocks.0.ff_in";
    let changed = [FF_IN, "transformer_blocks.0.ff_in.bias"];
    for (key, bias_scale) in [("diff_b", 1.0), ("lora_B.bias", 3.0), ("lora_B.default.bias", 3.0)] {
        let (mut tensors, weights) = adapter(module, ["lora_B", "lora_A"], [32, 64]);
        tensors.insert(format!("{module}.alpha"), Array::new(&[], &[3.0 * RANK as f32]));
        tensors.insert(format!("{module}.{key}"), vector(32));
        let mut delta = [
            Vec::from_iter(weights.iter().map(|value| 3.0 * value)),
            Vec::from_iter(vector(32).values().iter().map(|value| bias_scale * value)),
        ];
        scratch.save("a.safetensors", &tensors, &[]);
        assert_merges(&scratch, "ckpt --lora a.safetensors:2", &changed, &delta.concat(), 2.0);

        delta[0].rotate_left(16 * 64);
        delta[1].rotate_left(16);
        scratch.save("a.safetensors", &tensors, &[("swiglu_gate_first", "true")]);
        assert_merges(&scratch, "ckpt --lora a.safetensors", &changed, &delta.concat(), 1.0);
    }
}

#[test]
fn a_slim_head_takes_its_rows_of_the_full_heads_difference() {
    let scratch = Scratch::new();
    let difference = matrix(FIRST_CODE + CODES, 256, 5);
    let base = scratch.load(LM)["lm_head.weight"].values();
    let full = Vec::from_iter(base.iter().zip(difference.values()).map(|(base, delta)| base + delta));
    let slim = [&full[FIRST_CODE * 256..], &full[STOP * 256..][..256]].concat();
    scratch.save("a.safetensors", &[("lm_head.diff".into(), difference)].into(), &[]);
    scratch.run("ckpt --lora a.safetensors --type f32 --out full");
    scratch.run("ckpt --lora a.safetensors --type f32 --out slim --slim-head");
    assert!(scratch.gguf("full/language_model_f32.gguf")["lm_head.weight"].to_f32() == full);
    assert!(scratch.gguf("slim/language_model_f32_slim.gguf")["lm_head.weight"].to_f32() == slim);
}

#[test]
fn the_delta_is_merged_before_quantizing_even_into_blocks_of_the_same_type() {
    let scratch = Scratch::new();
    let (tensors, delta) = query_adapter();
    scratch.save("a.safetensors", &tensors, &[]);
    scratch.run("ckpt --out base");
    scratch.run("base --out merged --lora a.safetensors");
    let [base, merged] =
        ["base", "merged"].map(|out| scratch.gguf(&format!("{out}/language_model_q8_0.gguf"))[QUERY].to_f32());
    assert!(relative_error(&merged, &base.iter().zip(delta).map(|(a, b)| a + b).collect::<Vec<_>>()) < 0.01);
}

#[test]
fn every_key_binds_or_the_run_fails() {
    let scratch = Scratch::new();
    let module = "base_model.model.model.layers.1.self_attn.q_proj";
    let refuses = |key: &str, array: Array, words: &str| {
        let (mut tensors, _) = query_adapter();
        tensors.insert(key.replace('@', module), array);
        scratch.save("a.safetensors", &tensors, &[]);
        scratch.refuses("ckpt --out out --lora a.safetensors", &["a.safetensors", words]);
    };
    let any = || matrix(RANK, 256, 1);
    refuses("model.layers.7.self_attn.q_proj.lora_A.weight", any(), "layers.7.self_attn.q_proj is not a layer");
    refuses("model.layers.0.self_attn.q_proj.lora_A.weight", any(), "missing");
    refuses("@.lora_B.weight", any(), "do not give the model's [256, 256]");
    refuses("@.lora_B.weight", Array::new(&[256, RANK], &[0.0; 256 * RANK]), "all zeros");
    refuses("@.lora_B.weight", Array::new(&[256, RANK], &[f32::NAN; 256 * RANK]), "NaN");
    refuses("@.lora_B.bias", any(), "lora_B.bias");
    refuses("@.diff_b", vector(256), "q_proj.diff_b changes a bias, but the model's");
    refuses("transformer_blocks.0.ff_in.diff_b", vector(31), "[31, 1], but the model's tensor is [32, 1]");
    refuses("transformer_blocks.0.ff_in.diff_b", Array::new(&[32], &[f32::NAN; 32]), "ff_in.diff_b holds NaN");
    refuses("transformer_blocks.0.ff_in.lora_B.bias", vector(32), "lora_B.bias comes without its matrices");
    refuses("_orig_mod.@.lora_A.weight", any(), "two spellings");
    refuses("@.dora_scale", matrix(1, 256, 1), "a length for each of 256 rows");
    refuses("@.lora_magnitude_vector", any(), "a length for each of 256 rows");
    refuses("@.hada_w1_a", any(), "missing");
    refuses("@.hada_t1", any(), "Tucker");
    refuses("@.lora_E", any(), "q_proj.lora_E is not one of");
    refuses("hot_step.artist_token.vec", any(), "a trained token");
    refuses("hot_step.prefix.L0.k", any(), "a trained prefix");
    refuses("hot_step.param_method", Array::new(&[1], &[5.0]), "param_method is 5");
    refuses("hot_step.param_method", Array::new(&[1], &[1.0]), "its settings are of DoRA");
    refuses("hot_step.pissa.meta", any(), "six numbers");
    scratch.save("a.safetensors", &query_adapter().0, &[]);
    scratch.refuses("ckpt a.safetensors --out out", &["give it with --lora"]);
    scratch.write("adapter_config.json", r#"{"init_lora_weights": "pissa_niter_4"}"#);
    scratch.refuses("ckpt --out out --lora a.safetensors", &["PiSSA"]);
}
