//! Specs, the flags that override them, and `--dry-run`.

use m3_convert::synthetic;
use m3_model::Component;
use m3_quant::DType;

use crate::support::*;

#[test]
fn shipped_specs_keep_the_sensitive_tensors_precise() {
    assert_eq!(m3_convert::shipped_specs().count(), DType::GGML.len() + 4);
    for spec in m3_convert::shipped_specs() {
        let (lm, depth, dit) = match spec {
            "q4_0-depth-q4_k" => ("q4_0", "q4_k", "q4_0"),
            "q4_0-depth-q6_k" => ("q4_0", "q6_k", "q4_0"),
            "ar-q8" => ("q8_0", "q8_0", "f16"),
            "ar-q4" => ("q4_0", "q8_0", "f16"),
            _ => (spec, if spec.starts_with('q') { "q8_0" } else { spec }, spec),
        };
        for tensor in synthetic::tensors(&synthetic::released_configs(), spec, true).unwrap() {
            let is_layer = ["layers.", "transformer_blocks."].iter().any(|part| tensor.name.contains(part));
            let expected = match (tensor.component, tensor.shape.len()) {
                (Component::LanguageModel, 2) if is_layer => lm,
                (Component::DepthDecoder, 2) if is_layer => depth,
                (Component::Transformer, 2) if is_layer => dit,
                (Component::LanguageModel | Component::DepthDecoder, 2) => {
                    assert!(tensor.dtype.row_bytes(256) >= DType::Q8_0.row_bytes(256), "{spec}: {}", tensor.name);
                    continue;
                }
                _ => "f32",
            };
            assert_eq!(tensor.dtype.to_string(), expected, "{spec}: {}", tensor.name);
        }
    }
}

#[test]
fn flags_come_before_a_spec_and_a_spec_before_its_parents() {
    let scratch = Scratch::new();
    scratch.write("specs/parent.toml", "inherits = 'q4_0'\n[[language_model.rules]]\nmatch = '*.mlp.*'\ntype = 'q5_0'");
    scratch.write(
        "specs/mine.toml",
        "inherits = 'parent.toml'\n[language_model]\nrules = [{ match = '*.1.mlp.*', type = 'f16' }]",
    );
    let options = "ckpt --out out --spec specs/mine.toml --depth-type q5_k --dit-type bf16 --keep-type language_model/*.up_proj.*=q6_k";
    let plan = scratch.run(&format!("{options} --dry-run"));
    assert_mentions(
        &plan,
        &["mine.toml: rule 1 (`*.1.mlp.*`)", "parent.toml: rule 1", "q4_0.toml: type", "--depth-type", "Variant mine"],
    );
    assert!(!scratch.path("out").exists());

    let report = scratch.run(options);
    let (lm, depth) = (scratch.gguf("out/language_model_q4_0.gguf"), scratch.gguf("out/rvq_depth_decoder_q5_k.gguf"));
    let types = ["1.mlp.up_proj", "1.mlp.gate_proj", "0.mlp.gate_proj", "0.self_attn.q_proj"]
        .map(|name| lm[&format!("model.layers.{name}.weight")].dtype());
    assert_eq!(types, [DType::Q6K, DType::F16, DType::Q5_0, DType::Q4_0]);
    assert_eq!(depth["layers.0.up_proj.weight"].dtype(), DType::Q5K);
    for line in plan.lines().filter(|line| line.contains(".gguf")) {
        let (name, size) = line.split_once("  ").unwrap();
        assert!(report.lines().any(|line| line.starts_with(name) && line.contains(size)), "{line}\n{report}");
    }
}

#[test]
fn a_rule_that_does_nothing_and_an_unknown_key_are_errors() {
    let scratch = Scratch::new();
    for (text, words) in [
        (
            "inherits = 'q4_k'\n[language_model]\nrules = [{ match = '*lm_haed*', type = 'f16' }]",
            "rule 1 (`*lm_haed*`) matches no tensor",
        ),
        (
            "inherits = 'q4_k'\n[vocoder]\nrules = [{ match = '*', type = 'f16' }, { match = '*.bias', type = 'f32' }]",
            "rule 2 (`*.bias`) never applies",
        ),
        ("inherits = 'q4_k'\n[vocoder]\nrules = [{ match = '*' }]", "`type` or `at_least`"),
        ("inherits = 'q4_k'\n[vocoder]\ntpye = 'f16'", "tpye"),
        ("inherits = 'q4_k'\n[dit]\ntype = 'f16'", "dit"),
        ("inherits = 'q4_k'\n[vocoder]\ntype = 'q3_k'", "q3_k"),
        ("inherits = 'mine.toml'", "inherits from itself"),
        ("version = 2", "version is 2"),
        ("[vocoder]\ntype = 'f16'", "no type"),
    ] {
        scratch.write("mine.toml", text);
        scratch.refuses("ckpt --out out --spec mine.toml", &["mine.toml", words]);
    }
    scratch.refuses("ckpt --out out --keep-type nothing*=f16", &["--keep-type `nothing*` matches no tensor"]);
    scratch.refuses("ckpt --out out --spec q4", &["q4_0-depth-q4_k"]);
}

#[test]
fn rows_that_fit_no_block_fall_back_with_a_notice() {
    let scratch = Scratch::new();
    let notices = scratch.run("ckpt --out out --type q4_k --depth-type q6_k --keep-type vocoder/*=q4_0");
    assert_mentions(&notices, &["q8_0, as rows of 128 are not whole q6_k blocks", "only matrices can be q4_0"]);
    let dit = scratch.gguf("out/transformer_q4_k.gguf");
    assert_eq!(
        ["ff_in", "ff_out"].map(|name| dit[&format!("transformer_blocks.0.{name}.weight")].dtype()),
        [DType::Q5_0, DType::F16]
    );
    assert!(scratch.gguf("out/vocoder.gguf").values().all(|tensor| tensor.dtype() == DType::F32));
}

#[test]
fn wrong_usage_exits_with_2() {
    let scratch = Scratch::empty();
    for arguments in [
        "--type q3_k",
        "--type f16 --spec f16",
        "--keep-type f16",
        "--name ../up",
        "--threads 0",
        "--lora a:inf",
        "verify",
        "--slim",
    ] {
        assert_mentions(&scratch.exits(2, arguments), &["error"]);
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let scratch = Scratch::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = scratch.command(BINARY).args(["ckpt", "--dry-run", "--type", "f16"]).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
