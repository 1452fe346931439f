//! `m3-convert verify`: each fault is planted with the hashes brought up to date, so that its own check must find it.

use serde_json::json;

use crate::package::true_sums;
use crate::support::*;

fn package() -> Scratch {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    scratch.run("ckpt --out package --slim-head");
    scratch.write("published", scratch.read("package/SHA256SUMS"));
    scratch
}

/// Overwrites some bytes, counted back from the end of a file.
fn damage(scratch: &Scratch, name: &str, from_end: usize, with: &[u8]) {
    let mut bytes = scratch.read(name);
    let at = bytes.len() - from_end;
    assert_ne!(&bytes[at..][..with.len()], with);
    bytes[at..][..with.len()].copy_from_slice(with);
    scratch.write(name, bytes);
}

fn rehash(scratch: &Scratch) {
    scratch.write("package/SHA256SUMS", true_sums(scratch, "package"));
}

#[test]
fn a_sound_package_passes_with_a_readme_beside_it() {
    let scratch = package();
    scratch.write("package/README.md", "Hello");
    assert_mentions(
        &scratch.run("verify package --against published"),
        &["hashes in published", "slim head is rows of", "all finite"],
    );
    assert_mentions(
        &scratch.run("inspect package"),
        &["m3 layout: vocoder", "variant q8_0-slim: language_model_q8_0_slim.gguf"],
    );
}

#[test]
fn one_changed_byte_fails_the_hashes() {
    let scratch = package();
    damage(&scratch, "package/vocoder.gguf", 32, &[0x55]);
    scratch.refuses("verify package", &["vocoder.gguf has the hash"]);
    rehash(&scratch);
    scratch.run("verify package");
    scratch.refuses("verify package --against published", &["vocoder.gguf has the hash", "published"]);
}

#[test]
fn missing_and_unlisted_files_fail() {
    let scratch = package();
    scratch.write("package/extra.gguf", scratch.read("package/vocoder.gguf"));
    scratch.refuses("verify package", &["extra.gguf is not listed"]);
    scratch.remove("package/vocoder.gguf");
    rehash(&scratch);
    scratch.refuses("verify package", &["vocoder.gguf is missing"]);
    scratch.remove("package/SHA256SUMS");
    scratch.refuses("verify package", &["SHA256SUMS is missing"]);
    scratch.refuses("verify ckpt/tokenizer", &["no package"]);
}

#[test]
fn a_nan_a_wrong_slim_row_and_a_wrong_sidecar_are_all_reported() {
    let scratch = package();
    damage(&scratch, "package/vocoder.gguf", 32, &f32::NAN.to_le_bytes());
    damage(&scratch, "package/language_model_q8_0_slim.gguf", 40, &[0x55]);
    rehash(&scratch);
    scratch.refuses("verify package", &["vocoder.gguf: conv_out.bias holds NaN", "slim head is not rows of"]);
    scratch.edit_json("package/config/transformer.json", |json| json["ff_inner_dim"] = json!(32));
    rehash(&scratch);
    scratch.refuses("verify package", &["config/transformer.json disagrees"]);
}
