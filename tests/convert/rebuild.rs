//! `m3-convert rebuild`, and the records that it follows.

use crate::lora::query_adapter;
use crate::mock_hub::{COMMIT, MockHub};
use crate::package::sha256;
use crate::support::*;

#[test]
fn every_variant_comes_out_the_same_whatever_names_their_files_took() {
    let scratch = Scratch::new();
    // The second takes the first one's file name away.
    scratch.run("ckpt --out package --type q4_0 --keep-type *.1.mlp.up_proj.*=bf16 --keep-type *.q_proj.*=q6_k");
    scratch.run("ckpt --out package --type q4_0,q5_k");
    scratch.run("ckpt --out package --type q4_0 --slim-head --name first");
    assert_mentions(&scratch.run("rebuild package --out again --source ckpt"), &["ok: rebuilt", "byte for byte"]);
    assert!(scratch.tree("package") == scratch.tree("again"));

    let record = scratch.text("package/builds/first.toml");
    assert!(record.contains(&sha256(&scratch.read(LM))) && !record.contains("ckpt"), "{record}");
    scratch.remove("package/transformer_q5_k.gguf");
    scratch.run("rebuild package --out one --source ckpt --variant first");
    assert_mentions(&scratch.exits(1, "rebuild package --out all --source ckpt"), &["transformer_q5_k.gguf"]);
    scratch.run("remove first --out package");
    assert!(!scratch.path("package/builds/first.toml").exists() && scratch.path("package/builds/q4_0.toml").exists());
}

#[test]
fn a_flipped_byte_in_any_file_fails_and_is_named() {
    let scratch = Scratch::new();
    scratch.save("jazz.safetensors", &query_adapter().0, &[]);
    scratch.run("ckpt --out package --type q4_0 --lora jazz.safetensors:0.3 --name jazz");
    scratch.run("rebuild package --out again --source ckpt");
    for (name, mut bytes) in scratch.tree("package").into_iter().filter(|(name, _)| name != "variants/LATEST") {
        let (path, good) = (format!("package/{name}"), bytes.clone());
        let place = bytes.len() - 3;
        bytes[place] ^= 1;
        scratch.write(&path, bytes);
        scratch.remove("again");
        assert_mentions(&scratch.exits(1, "rebuild package --out again --source ckpt"), &[&name]);
        scratch.write(&path, good);
        scratch.write("again/placeholder", "");
    }
    scratch.write("package/transformer_q8_0.gguf", "a stranger's");
    assert_mentions(&scratch.exits(1, "rebuild package --out more --source ckpt"), &["makes transformer_q8_0.gguf"]);
}

#[test]
fn what_is_missing_or_is_not_the_recorded_one_is_refused_before_any_work() {
    let scratch = Scratch::new();
    scratch.save("adapters/jazz.safetensors", &query_adapter().0, &[]);
    scratch.run("ckpt --out package --lora adapters/jazz.safetensors --name jazz");
    scratch.refuses("rebuild package --out out", &["--source", "model.safetensors"]);
    scratch.refuses("rebuild package --out out --source ckpt", &["jazz.safetensors", "--lora"]);
    scratch.refuses("rebuild ckpt --out out", &["not the folder of a package"]);
    scratch.write("renamed.safetensors", scratch.read("adapters/jazz.safetensors"));
    let words = "rebuild package --source ckpt --lora renamed.safetensors --out";
    scratch.run(&format!("{words} again"));
    for used in ["package", "again"] {
        assert_mentions(&scratch.exits(1, &format!("{words} {used}")), &["give a new folder"]);
    }

    scratch.edit(DEPTH, |tensors| tensors.get_mut("norm.weight").unwrap().bytes[0] ^= 1);
    scratch.refuses(&format!("{words} out"), &["builds/jazz.toml", "diffusion_pytorch_model.safetensors"]);
    scratch.remove("package/builds");
    scratch.refuses(&format!("{words} out"), &["jazz.toml is missing", "--same-tensors"]);
}

#[test]
fn a_users_file_in_a_records_place_is_kept() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    scratch.write("package/builds/q8_0.toml", "version = 1");
    assert_mentions(&scratch.exits(1, "ckpt --out package"), &["q8_0.toml is in the way"]);
    scratch.run("remove q8_0 --out package");
    assert_eq!(scratch.text("package/builds/q8_0.toml"), "version = 1");
    scratch.write("other/builds", "");
    assert_mentions(&scratch.exits(1, "ckpt --out other"), &["builds is in the way"]);
    assert_eq!(scratch.tree("other").len(), 1);
}

#[test]
fn a_source_on_the_hub_is_found_again_by_its_commit() {
    let mut scratch = Scratch::new();
    let hub = MockHub::serve(scratch.tree("ckpt"));
    scratch.environment.extend([("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.endpoint.clone())]);
    scratch.run("--out package --type q4_k");
    let record = scratch.text("package/builds/q4_k.toml");
    assert_mentions(&record, &[&format!("MiniMaxAI/MiniMax-Music3@{COMMIT}"), &sha256(&scratch.read(DIT))]);
    scratch.remove("hf");
    scratch.run("rebuild package --out again");
    assert!(hub.state().requests.iter().any(|request| request.path.contains(&format!("revision/{COMMIT}"))));
}

#[test]
fn a_copy_of_a_variant_and_the_other_layout_rebuild_too() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out first --type q8_0,q4_0 --slim-head");
    scratch.run("first --out copy --type q4_0");
    scratch.run("rebuild copy --out copy-again --source first");
    scratch.run("ckpt --out other --layout minimaxmusic.cpp --type q8_0,q5_k");
    scratch.run("rebuild other --out other-again --source ckpt");
    assert!(scratch.tree("copy") == scratch.tree("copy-again") && scratch.tree("other") == scratch.tree("other-again"));
}

#[test]
fn a_record_of_version_1_is_followed_and_a_later_one_is_refused() {
    let scratch = Scratch::empty();
    scratch.run("--demo --out package --type q4_0 --slim-head");
    scratch.install("record-v1.toml", "package/builds/q4_0-slim.toml");
    scratch.run("rebuild package --out again");
    let later = scratch.text("package/builds/q4_0-slim.toml").replacen("version = 1", "version = 2", 1);
    scratch.write("package/builds/q4_0-slim.toml", later);
    scratch.refuses("rebuild package --out out", &["q4_0-slim.toml", "update m3"]);
}
