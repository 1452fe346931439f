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

#[test]
fn a_tweak_has_names_of_its_own_in_any_order() {
    let scratch = Scratch::new();
    scratch.write("q8_0.toml", "inherits = \"q4_0\"");
    let mut tweaks = ["", "--depth-type q4_0", "--keep-type *.v_proj.weight=f16", "--spec q8_0.toml"];
    for out in ["one", "other"] {
        tweaks.iter().for_each(|tweak| drop(scratch.run(&format!("ckpt --out {out} --slim-head {tweak}"))));
        tweaks.reverse();
    }
    assert_eq!(scratch.text("one/SHA256SUMS"), scratch.text("other/SHA256SUMS"));
    let names = Vec::from_iter(list(&scratch, "one").iter().map(|it| it["name"].as_str().unwrap().to_owned()));
    assert!(names[1].starts_with("q8_0-keep-"), "{names:?}");
    assert_eq!([&names[0], &names[2], &names[3]], ["q8_0-depth-q4_0-slim", "q8_0-own-slim", "q8_0-slim"]);
}

#[test]
fn a_variant_that_comes_of_an_adapted_one_says_so() {
    let scratch = Scratch::new();
    write_adapter(&scratch, "jazz.safetensors", 0.125);
    scratch.run("ckpt --out first --type f16 --lora jazz.safetensors");
    scratch.run("first --out second --type q4_0");
    let [first, second] = ["first", "second"].map(|dir| list(&scratch, dir).remove(0));
    assert!(second["name"].as_str().unwrap().starts_with("q4_0+jazz-") && second["adapters"] == first["adapters"]);
}

#[test]
fn a_removal_that_stops_at_any_step_leaves_a_sound_package_and_can_be_finished() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package --type q6_k,q8_0");
    let without = scratch.tree("package");
    scratch.run("ckpt --out package --type q4_0");
    let with = scratch.tree("package");

    // A folder in a file's place stops it at that file.
    scratch.remove("package/transformer_q4_0.gguf");
    scratch.write("package/transformer_q4_0.gguf/in-the-way", "");
    scratch.exits(1, "remove q4_0 --out package");
    scratch.run("verify package");
    assert!(m3_model::package::open::default_variant(&scratch.path("package")).is_ok());
    std::fs::remove_dir_all(scratch.path("package/transformer_q4_0.gguf")).unwrap();
    // And as it was a step earlier each time.
    for name in ["transformer_q4_0.gguf", "language_model_q4_0.gguf", "SHA256SUMS", "variants/q4_0.toml"] {
        scratch.write(&format!("package/{name}"), &with[name]);
        scratch.run("verify package");
        if name == "SHA256SUMS" {
            scratch.tree("package").iter().for_each(|(name, bytes)| scratch.write(&format!("copy/{name}"), bytes));
        }
    }
    for dir in ["package", "copy"] {
        scratch.run(&format!("remove q4_0 --out {dir}"));
        assert!(
            scratch.tree(dir).keys().eq(without.keys()) && scratch.tree(dir)["SHA256SUMS"] == without["SHA256SUMS"]
        );
    }
}
