//! What a publisher needs: many variants in one run, a gate that order does not move, and files that tell their origin.

use std::fs;

use m3_files::sha256;
use m3_quant::Bytes;
use m3_quant::gguf::Gguf;
use serde_json::Value;

use crate::support::*;

fn json(scratch: &Scratch, arguments: &str) -> Value {
    let output = scratch.command(BINARY).args(arguments.split(' ')).arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn key(scratch: &Scratch, file: &str, key: &str) -> Option<String> {
    Gguf::parse(&Bytes::from(scratch.read(file))).unwrap().text(key).map(String::from)
}

#[test]
fn several_types_give_what_one_run_each_does_in_any_order() {
    let scratch = Scratch::new();
    let planned = json(&scratch, "ckpt --out all --type q8_0,Q6_K,q4_0,q8_0 --slim-head --dry-run");
    assert!(!scratch.path("all").exists());
    let report = json(&scratch, "ckpt --out all --type q8_0,Q6_K,q4_0,q8_0 --slim-head");
    let variants = report["variants"].as_array().unwrap();
    assert_eq!(Vec::from_iter(variants.iter().map(|it| &it["name"])), ["q8_0-slim", "q6_k-slim", "q4_0-slim"]);
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(variant["bytes"], planned["variants"][index]["bytes"]);
        for file in variant["files"].as_array().unwrap() {
            let bytes = scratch.read(&format!("all/{}", file["name"].as_str().unwrap()));
            assert!(file["sha256"] == sha256(&bytes) && file["bytes"] == bytes.len(), "{file}");
        }
        assert_eq!(variant["files"][4]["reused"], index > 0);
    }
    assert!((0.05..0.1).contains(&variants[2]["files"][0]["rms_error"]["q4_0"].as_f64().unwrap()));

    for dtype in ["q4_0", "q8_0", "q6_k"] {
        scratch.run(&format!("ckpt --out each --type {dtype} --slim-head"));
    }
    assert_eq!(scratch.text("each/SHA256SUMS"), scratch.text("all/SHA256SUMS"));
    assert_eq!(
        [scratch.text("all/variants/LATEST"), scratch.text("each/variants/LATEST")],
        ["q4_0-slim\n", "q6_k-slim\n"]
    );
    scratch.run("verify each --against all/SHA256SUMS");
    scratch.write("each/variants/LATEST", "q3");
    scratch.refuses("verify each", &["variants/LATEST names `q3`"]);
}

#[test]
fn several_types_are_all_checked_before_any_is_written() {
    let scratch = Scratch::new();
    assert_mentions(&scratch.exits(2, "ckpt --out out --type q8_0,q4_0 --name mine"), &["--name"]);
    assert_mentions(&scratch.exits(2, "ckpt --out out --type q8_0,q3"), &["q3"]);
    scratch.refuses("ckpt --out out --type q8_0,q4_0 --keep-type nothing=f32", &["nothing"]);
}

/// A limit on the size of files stops the run at the second type's depth decoder.
#[cfg(unix)]
#[test]
fn an_interrupted_list_keeps_the_finished_files_of_a_later_type() {
    let scratch = Scratch::new();
    let arguments = "ckpt --out out --type q8_0,f32 --lm-type q4_0 --slim-head";
    let script = format!("ulimit -c 0; ulimit -f 1200; exec \"$0\" {arguments}");
    assert!(!scratch.command("sh").args(["-c", &script, BINARY]).output().unwrap().status.success());
    scratch.run("verify out --variant q8_0-lm-q4_0-slim");
    let said = scratch.run(arguments);
    assert!(said.contains("resuming: language_model") && !scratch.path("out/.m3-staging").exists(), "{said}");
}

#[test]
fn types_that_share_files_are_not_said_to_be_resuming() {
    let scratch = Scratch::new();
    // The second run finds every file in the package.
    for _ in 0..2 {
        let said = scratch.run("ckpt --out out --type q8_0,q6_k,q4_0");
        assert!(!said.contains("resuming") && !scratch.path("out/.m3-staging").exists(), "{said}");
    }
}

#[test]
fn a_file_names_its_licence_its_source_and_the_adapters_that_changed_it() {
    let scratch = Scratch::new();
    let delta = Array::new(&[256, 256], &[0.01; 256 * 256]);
    scratch.save("jazz.safetensors", &[("model.layers.0.self_attn.q_proj.diff".into(), delta)].into(), &[]);
    scratch.run("ckpt --out out --type f32 --lora jazz.safetensors:0.5 --name jazz");
    for file in ["out/language_model_f32.gguf", "out/vocoder.gguf"] {
        assert_eq!(key(&scratch, file, "general.license").unwrap(), "other");
        assert_eq!(key(&scratch, file, "general.license.name").unwrap(), "MiniMax-Music3 Community License");
        assert_eq!(
            key(&scratch, file, "general.source.url").unwrap(),
            "https://huggingface.co/MiniMaxAI/MiniMax-Music3"
        );
    }
    assert_eq!(key(&scratch, "out/transformer_f32.gguf", "m3.adapters"), None);

    scratch.run("out --out again --type q4_0");
    for file in ["out/language_model_f32.gguf", "again/language_model_q4_0.gguf"] {
        let adapters: Value = serde_json::from_str(&key(&scratch, file, "m3.adapters").unwrap()).unwrap();
        let hash = sha256(scratch.read("jazz.safetensors"));
        assert_eq!(adapters, serde_json::json!([{"name": "jazz.safetensors", "sha256": hash, "strength": 0.5}]));
    }
}

#[test]
fn an_earlier_package_passes_its_own_list_and_is_copied_as_it_is() {
    let scratch = Scratch::empty();
    let earlier = fixture("package-v1");
    let run = |words: &[&str]| {
        let output = scratch.command(BINARY).args(words).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    fs::copy(earlier.join("SHA256SUMS"), scratch.path("list")).unwrap();
    assert!(scratch.text("list").contains("variants/LATEST"));
    run(&["verify", earlier.to_str().unwrap(), "--against", "list"]);
    run(&[earlier.to_str().unwrap(), "--type", "q4_0", "--slim-head", "--out", "copy"]);
    run(&["verify", "copy", "--against", "list"]);

    // A new variant leaves the earlier files as they are.
    run(&[earlier.to_str().unwrap(), "--type", "q8_0", "--slim-head", "--out", "copy"]);
    run(&["verify", "copy", "--variant", "q4_0-slim", "--against", "list"]);
    run(&["verify", "copy"]);
}

#[test]
fn same_tensors_looks_past_headers_and_finds_a_changed_tensor() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out old --type q4_0");
    let mut bytes = scratch.read("old/vocoder.gguf");
    let at = bytes.windows(5).position(|it| it == b"other").unwrap();
    bytes[at] = b'O';
    scratch.write("old/vocoder.gguf", bytes);
    scratch.run("ckpt --out new --type q8_0,q4_0");
    assert_mentions(&scratch.run("verify new --same-tensors old"), &["q4_0: the same tensors"]);

    scratch.run("ckpt --out other --type q8_0");
    scratch.refuses("verify other --same-tensors old", &["no variant `q4_0`"]);
    scratch.edit(DIT, |tensors| tensors.get_mut("proj_out.weight").unwrap().bytes[0] ^= 1);
    scratch.run("ckpt --out new --type q4_0");
    scratch.refuses("verify new --same-tensors old", &["other tensors", "proj_out.weight"]);
}
