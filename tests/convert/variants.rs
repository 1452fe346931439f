//! Listing, naming and removing a package's variants, and what goes with them.

use serde_json::{Value, json};

use crate::package::{sha256, true_sums};
use crate::support::*;

fn list(scratch: &Scratch, dir: &str) -> Vec<Value> {
    let listing: Value = serde_json::from_str(&scratch.run(&format!("list {dir} --json"))).unwrap();
    listing["packages"][0]["variants"].as_array().unwrap().clone()
}

fn write_adapter(scratch: &Scratch, name: &str, value: f32) {
    let module = "model.layers.1.self_attn.q_proj";
    let tensors = [("A", [1, 256]), ("B", [256, 1])]
        .map(|(factor, shape)| (format!("{module}.lora_{factor}.weight"), Array::new(&shape, &[value; 256])));
    scratch.save(name, &tensors.into(), &[]);
}

#[test]
fn removing_a_variant_leaves_the_package_that_never_had_it() {
    let scratch = Scratch::new();
    assert_mentions(&scratch.run("list"), &["no packages"]);
    scratch.run("ckpt");
    let (dir, before) = ("cache/m3/music3", scratch.tree("cache/m3/music3"));
    scratch.run("ckpt --type q4_0");
    let names = Vec::from_iter(list(&scratch, "").iter().map(|it| (it["name"].clone(), it["default"].clone())));
    assert_eq!(names, [(json!("q4_0"), json!(true)), (json!("q8_0"), json!(false))]);

    scratch.refuses("remove q9", &["q4_0, q8_0"]);
    scratch.refuses("remove q4_0 --out ckpt", &["no variants"]);
    assert_mentions(&scratch.run("remove q4_0"), &["Removed the variant q4_0", "default variant is now q8_0"]);
    assert!(scratch.tree(dir) == before && scratch.text(&format!("{dir}/SHA256SUMS")) == true_sums(&scratch, dir));
    scratch.write(&format!("{dir}/README.md"), "mine");
    scratch.run("remove q8_0");
    assert_eq!(Vec::from_iter(scratch.tree(dir).into_keys()), ["README.md"]);
}

#[test]
fn a_broken_variant_is_listed_as_such() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    scratch.remove("package/vocoder.gguf");
    assert_mentions(&scratch.run("list package"), &["q8_0  cannot be opened", "vocoder.gguf is missing"]);
    scratch.run("remove q8_0 --out package");
}

#[test]
fn an_adapted_variant_has_its_own_name_and_records_its_adapters() {
    let scratch = Scratch::new();
    write_adapter(&scratch, "cool jazz.safetensors", 0.125);
    write_adapter(&scratch, "peft/adapter_model.safetensors", 0.25);
    scratch.run("ckpt --out package");
    let plain = scratch.tree("package");
    for strength in ["0.1", "2"] {
        let arguments =
            ["ckpt", "--out", "package", "--lora", &format!("cool jazz.safetensors:{strength}"), "--lora", "peft"];
        assert!(scratch.command(BINARY).args(arguments).output().unwrap().status.success());
    }
    let now = scratch.tree("package");
    assert!(plain.iter().all(|(name, bytes)| name == "SHA256SUMS" || name == "variants/LATEST" || now[name] == *bytes));

    let variants = list(&scratch, "package");
    assert!(
        variants.len() == 3
            && variants[1..].iter().all(|it| it["name"].as_str().unwrap().starts_with("q8_0+cool_jazz-"))
    );
    let record =
        |name, file, strength| json!({"name": name, "sha256": sha256(&scratch.read(file)), "strength": strength});
    let expected = json!([
        record("cool jazz.safetensors", "cool jazz.safetensors", 0.1),
        record("peft", "peft/adapter_model.safetensors", 1.0)
    ]);
    assert!(variants.iter().any(|variant| variant["adapters"] == expected), "{variants:?}");
    scratch.run("verify package");
}

/// The sample is never made again: every later m3 must read it.
#[test]
fn a_variant_file_of_version_2_is_still_read() {
    let scratch = Scratch::with_package_v1();
    scratch.install("variant-v2.toml", "package/variants/adapted.toml");
    let adapted = &list(&scratch, "package")[0];
    assert_eq!((&adapted["error"], &adapted["adapters"][0]["strength"]), (&Value::Null, &json!(0.8)));
}

#[test]
fn audiocpp_is_told_which_files_to_open() {
    let scratch = Scratch::new();
    assert!(!scratch.run("ckpt --out package --type q4_0").contains("audio.cpp"));
    let option = "--session-option minimax_music3";
    let expected = format!(
        "For audio.cpp, add: {option}.flow_transformer_gguf=transformer_q8_0.gguf \
         {option}.language_model_gguf=language_model_q8_0_slim.gguf\n"
    );
    assert_mentions(&scratch.run("ckpt --out package --slim-head"), &[&expected]);
    assert_eq!(list(&scratch, "package")[1]["audiocpp_options"].as_object().unwrap().len(), 2);
    let said = scratch.run("ckpt --out package --name other --keep-type vocoder/conv_in.weight_v=f16");
    assert_mentions(&said, &["audio.cpp would read vocoder.gguf, not vocoder_"]);
}

#[test]
fn the_sources_licence_goes_with_its_weights() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out earlier");
    scratch.write("ckpt/LICENSE", "The terms.\n");
    scratch.run("ckpt --out package");
    scratch.run("package --out again --type f16");
    assert_eq!(scratch.text("again/LICENSE"), "The terms.\n");
    assert_eq!(scratch.text("package/SHA256SUMS"), true_sums(&scratch, "package"));
    // Lists from before licences were carried still hold, and so does a licence that a publisher added.
    scratch.run("verify package --against earlier/SHA256SUMS");
    scratch.write("earlier/LICENSE", "The publisher's.");
    scratch.run("ckpt --out earlier");
    assert_eq!(scratch.text("earlier/LICENSE"), "The publisher's.");
}

#[test]
fn names_from_files_cannot_steer_the_terminal() {
    let scratch = Scratch::new();
    let key = "\x1b]0;title\x07\u{9b}2J.lora_A.weight";
    scratch.save("a.safetensors", &[(key.into(), Array::new(&[1], &[1.0]))].into(), &[]);
    scratch.refuses("ckpt --out out --lora a.safetensors", &[r"\u001b]0;title\u0007\u009b2J"]);
    scratch.write("package/variants/a\u{9b}b.toml", "");
    assert_mentions(&scratch.run("list package"), &[r"a\u009bb"]);
    assert_eq!(list(&scratch, "package")[0]["name"], "a\u{9b}b");
    assert!(!scratch.sings(1, "package").contains('\u{9b}'));
}
