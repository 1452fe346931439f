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

#[test]
fn what_file_managers_leave_is_ignored_even_if_it_was_hashed() {
    let scratch = package();
    for name in ["._vocoder.gguf", ".DS_Store", "variants/._q8_0.toml", "config/Thumbs.db", "__MACOSX/vocoder.gguf"] {
        scratch.write(&format!("package/{name}"), b"\0\x05\x16\x07");
    }
    scratch.run("verify package --against published");
    scratch.write("littered", true_sums(&scratch, "package"));
    scratch.remove("package/.DS_Store");
    scratch.run("verify package --against littered");
}

#[test]
fn a_list_is_read_however_it_was_saved() {
    let scratch = package();
    let clean = scratch.text("published");
    let each = |form: fn(&str, &str) -> String| {
        String::from_iter(clean.lines().map(|line| line.split_once("  ").unwrap()).map(|(hash, name)| form(hash, name)))
    };
    let utf16 = Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    let forms = [
        each(|hash, name| format!("{hash}  {name} \t\n")),
        each(|hash, name| format!("  {hash} {name}\r\n\r\n")),
        each(|hash, name| format!("{}\t*.\\{}\n", hash.to_uppercase(), name.replace('/', "\\"))),
        each(|hash, name| format!("# {name}\nSHA256 ({name}) = {hash}\n")),
    ];
    for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
        scratch.write("list", form);
        assert_mentions(&scratch.run("verify package --against list"), &["16 hashes in list"]);
    }
}

#[test]
fn one_variant_is_verified_in_a_partial_download() {
    let scratch = package();
    for name in ["language_model_q8_0.gguf", "variants/LATEST", "tokenizer"] {
        scratch.remove(&format!("package/{name}"));
    }
    scratch.refuses("verify package", &["language_model_q8_0.gguf"]);
    scratch.refuses("verify package --variant q8_0", &["language_model_q8_0.gguf is missing"]);
    scratch.refuses("verify package --variant q9", &["q8_0, q8_0-slim"]);
    scratch.run("verify package --variant q8_0-slim --against published");
    damage(&scratch, "package/vocoder.gguf", 32, &[0x55]);
    scratch.refuses("verify package --variant q8_0-slim", &["vocoder.gguf has the hash"]);
}
