//! What a package holds, and how variants live together in one folder.

use std::collections::BTreeMap;

use ggus::{GGmlType, GGuf, GGufMetaDataValueType, GGufMetaMapExt};
use m3_model::Component;
use m3_quant::gguf::Gguf;
use m3_quant::{Bytes, DType};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `SHA256SUMS` as it should be for the files now in a folder.
pub fn true_sums(scratch: &Scratch, folder: &str) -> String {
    let files = scratch.tree(folder).into_iter().filter(|(name, _)| is_listed(name));
    files.map(|(name, bytes)| format!("{}  {name}\n", sha256(&bytes))).collect()
}

fn open(scratch: &Scratch, folder: &str, variant: Option<&str>) -> anyhow::Result<m3_model::Weights> {
    m3_model::package::open(&scratch.path(folder), variant)
}

/// What audio.cpp's loader needs of a third-party writer, read back with `gguf-rs`, which shares no code with ours.
#[test]
fn audiocpp_finds_all_that_it_needs() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out out --type q4_0");
    let ggufs = ["language_model_q4_0", "rvq_depth_decoder_q8_0", "condition_encoder", "transformer_q4_0", "vocoder"];
    let json = |name: &str| serde_json::from_slice::<Value>(&scratch.read(name)).unwrap();
    assert!(json("out/tokenizer/tokenizer_config.json").is_object() && json("out/config.json").is_object());
    assert_eq!(scratch.read("out/tokenizer/tokenizer.json"), scratch.read("ckpt/tokenizer/tokenizer.json"));
    assert_eq!(json("out/config/language_model.json")["rope_parameters"]["rope_theta"], 1_000_000);
    assert_eq!(scratch.tree("out").len(), 5 + 8 + 4);

    for (component, file) in Component::ALL.into_iter().zip(ggufs) {
        let released: Value =
            serde_json::from_str(&std::fs::read_to_string(format!("model/sidecars/{component}.json")).unwrap())
                .unwrap();
        let sidecar = json(&format!("out/config/{component}.json"));
        assert!(released.as_object().unwrap().iter().all(|(key, value)| value.is_number() == sidecar[key].is_number()));

        let stem = if component == Component::LanguageModel { "model" } else { "diffusion_pytorch_model" };
        let source = scratch.load(&format!("ckpt/{component}/{stem}.safetensors"));
        let bytes = scratch.read(&format!("out/{file}.gguf"));
        let model = GGuf::new(&bytes).unwrap();
        let names = Vec::from_iter(model.tensors.keys().copied());
        let shapes = Vec::from_iter(names.iter().map(|name| &source[*name].shape));
        assert_eq!(
            (names.len(), model.general_architecture().unwrap(), model.alignment),
            (source.len(), "audiocpp", 32)
        );
        assert_eq!(Vec::from_iter(model.get_str_arr("audiocpp.tensor_names").unwrap().map(Result::unwrap)), names);
        let ranks = model.get_i32_arr("audiocpp.tensor_ranks").unwrap().map(|rank| rank.unwrap() as usize);
        assert!(ranks.eq(shapes.iter().map(|shape| shape.len())));
        let mut sizes = model.meta_kvs["audiocpp.tensor_shapes"].value_reader();
        assert_eq!(
            sizes.read_arr_header().unwrap(),
            (GGufMetaDataValueType::I64, shapes.iter().copied().flatten().count())
        );
        for ((name, tensor), shape) in model.tensors.iter().zip(shapes) {
            let (tensor, kinds) = (tensor.to_info(), [GGmlType::F32, GGmlType::F16, GGmlType::Q4_0, GGmlType::Q8_0]);
            assert!(shape.iter().all(|&size| sizes.read::<i64>().unwrap() == size as i64), "{name}");
            assert!(
                name.len() < 64 && shape.iter().rev().zip(tensor.shape()).all(|(&ours, &theirs)| ours as u64 == theirs)
            );
            // The published packages have these types, and F32 for all but matrices.
            assert!(kinds.contains(&tensor.ty()) && (shape.len() == 2 || tensor.ty() == GGmlType::F32), "{name}");
        }
    }
}

#[test]
fn a_slim_head_has_the_very_bytes_of_the_full_one() {
    let scratch = Scratch::new();
    for dtype in DType::GGML {
        let options = format!("ckpt --out out --type {dtype} --keep-type lm_head.weight={dtype}");
        scratch.run(&options);
        scratch.run(&format!("{options} --slim-head"));
        let head = |end| scratch.gguf(&format!("out/language_model_{dtype}{end}.gguf"))["lm_head.weight"].clone();
        let (full, slim) = (head(""), head("_slim"));
        let expected =
            [full.slice_rows(FIRST_CODE..FIRST_CODE + CODES).bytes(), full.slice_rows(STOP..STOP + 1).bytes()].concat();
        assert!(slim.dtype() == dtype && slim.bytes() == expected, "{dtype}");
    }
}

#[test]
fn the_ggufs_alone_are_enough() {
    let scratch = Scratch::with(&runnable_configs());
    scratch.run("ckpt --out out --type q5_k --slim-head");
    for (name, bytes) in scratch.tree("out").iter().filter(|(name, _)| name.ends_with(".gguf")) {
        scratch.write(&format!("moved/{name}"), bytes);
    }
    let weights = open(&scratch, "moved", None).unwrap();
    assert_eq!((weights.name(), weights.configs()), ("q5_k-slim", &runnable_configs()));
    assert_eq!(weights.tokenizer_json(), scratch.text("ckpt/tokenizer/tokenizer.json"));
    assert!(scratch.song("moved") == scratch.song("out"));
    scratch.run("moved --out again --type q5_k --slim-head");
    scratch.assert_same("again", "out");
}

#[test]
fn variants_share_files_and_never_replace_each_others() {
    let scratch = Scratch::new();
    assert_mentions(&scratch.run("ckpt --out out --type q4_0"), &["RMS error: ", "q4_0 5.", "q8_0 0.3"]);
    let first = scratch.tree("out");
    assert_eq!(scratch.run("ckpt --out out --spec ar-q4").matches("reused").count(), 4);
    let tweak = |dtype| format!("ckpt --out out --type q4_0 --name mine --keep-type *.q_proj.weight={dtype}");
    assert_mentions(&scratch.run(&tweak("f16")), &["language_model_q4_0.gguf is taken"]);
    assert_mentions(&scratch.run(&tweak("bf16")), &["will replace the variant mine"]);

    let now = scratch.tree("out");
    assert!(
        first
            .iter()
            .all(|(name, bytes)| ["SHA256SUMS", "variants/LATEST"].contains(&name.as_str()) || now[name] == *bytes)
    );
    assert_eq!(now.keys().filter(|name| name.ends_with(".gguf")).count(), 7);
    assert_eq!(scratch.text("out/SHA256SUMS"), true_sums(&scratch, "out"));
    assert_eq!(m3_model::package::variants(&scratch.path("out")).unwrap(), ["ar-q4", "mine", "q4_0"]);
    let weights = open(&scratch, "out", None).unwrap();
    let query = weights.tensor(Component::LanguageModel, "model.layers.0.self_attn.q_proj.weight").unwrap();
    assert_eq!((weights.name(), query.dtype()), ("mine", DType::BF16));
    assert!(weights.files().all(|file| file.sha256 == Some(sha256(&now[&file.name]))));
    assert_mentions(&open(&scratch, "out", Some("q9")).unwrap_err().to_string(), &["ar-q4, mine, q4_0"]);
}

#[test]
fn converting_again_repairs_a_damaged_file() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out out");
    scratch.run("ckpt --out out --type f16");
    let sound = scratch.tree("out");
    scratch.write("out/vocoder.gguf", "damaged");
    scratch.remove("out/config.json");
    scratch.run("ckpt --out out --type f16");
    assert!(scratch.tree("out") == sound);
}

#[test]
fn the_default_folder_is_shared_and_an_empty_one_says_what_to_run() {
    let scratch = Scratch::new();
    assert_mentions(
        &open(&scratch, "nothing", None).unwrap_err().to_string(),
        &["m3-convert --type q4_0 --slim-head --out"],
    );
    assert_mentions(&open(&scratch, "ckpt", None).unwrap_err().to_string(), &["is a checkpoint", "m3-convert"]);
    scratch.run("ckpt");
    assert_eq!(open(&scratch, "cache/m3/music3", None).unwrap().name(), "q8_0");
}

/// A file size limit stops the conversion in its second file: by a signal, or with the error that a full disk gives.
#[cfg(unix)]
#[test]
fn an_interrupted_conversion_leaves_the_package_alone_and_resumes() {
    let scratch = Scratch::new();
    let options = "--lm-type q4_0 --depth-type f32 --name second";
    scratch.run("ckpt --out expected");
    scratch.run(&format!("ckpt --out expected {options}"));
    let source = scratch.tree("ckpt");
    for (out, prelude, status) in [("killed", "", None), ("full", "trap '' XFSZ;", Some(1))] {
        scratch.run(&format!("ckpt --out {out}"));
        let before = scratch.tree(out);
        let script = format!("{prelude} ulimit -c 0; ulimit -f 1200; exec \"$0\" ckpt --out {out} {options}");
        let output = scratch.command("sh").args(["-c", &script, BINARY]).output().unwrap();
        assert_eq!(output.status.code(), status);
        let visible: BTreeMap<_, _> =
            scratch.tree(out).into_iter().filter(|(name, _)| !name.starts_with('.')).collect();
        assert!(visible == before && scratch.tree("ckpt") == source);
        assert_mentions(&scratch.run(&format!("ckpt --out {out} {options}")), &["resuming: language_model_q4_0.gguf"]);
        scratch.assert_same(out, "expected");
    }

    // A finished file is not trusted once its source has changed.
    let script = format!("ulimit -c 0; ulimit -f 1200; exec \"$0\" ckpt --out stale {options}");
    assert!(!scratch.command("sh").args(["-c", &script, BINARY]).output().unwrap().status.success());
    scratch.edit(LM, |tensors| tensors.get_mut("model.norm.weight").unwrap().bytes[0] ^= 1);
    assert!(!scratch.run(&format!("ckpt --out stale {options}")).contains("resuming"));
}

#[test]
fn nothing_that_is_not_ours_is_overwritten() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package");
    scratch.write("busy/config.json", "{}");
    scratch.write("crowded/vocoder.gguf", "someone else's");
    let before = scratch.tree(".");
    for arguments in ["ckpt --out ckpt", "ckpt --out ckpt/vocoder/../vocoder", "package --out package --type q4_0"] {
        scratch.refuses(arguments, &["--out", "holds the source"]);
    }
    scratch.refuses(&format!("ckpt --out {LM}"), &["is a file"]);
    scratch.refuses("ckpt --out busy", &["config.json", "overwritten"]);
    assert!(scratch.tree(".") == before);

    scratch.run("ckpt --out crowded");
    assert_eq!(scratch.text("crowded/vocoder.gguf"), "someone else's");
    scratch.edit_json("ckpt/transformer/config.json", |json| json["rotary_dim"] = json!(16));
    scratch.refuses("ckpt --out package --type f16", &["another model", "config/transformer.json"]);
}

#[test]
fn two_conversions_cannot_share_a_folder() {
    let scratch = Scratch::new();
    scratch.write("package/.m3-staging/lock", "");
    let lock = std::fs::File::open(scratch.path("package/.m3-staging/lock")).unwrap();
    lock.lock().unwrap();
    scratch.refuses("ckpt --out package", &["another conversion"]);
}

/// The sample is never made again: every later m3 must read it.
#[test]
fn version_1_is_still_read_and_a_later_one_is_refused() {
    let scratch = Scratch::empty();
    let sample = fixture("package-v1");
    assert!(m3_convert::verify(&sample, None, None, |_| {}).is_ok());
    let weights = m3_model::package::open(&sample, None).unwrap();
    let norm = weights.tensor(Component::LanguageModel, "model.norm.weight").unwrap();
    assert_eq!((weights.name(), norm.to_f32()[0]), ("q4_0-slim", 0.58984375));

    scratch.write("later/variants/a.toml", "version = 3\nnew_key = 1");
    assert_mentions(&format!("{:#}", open(&scratch, "later", None).unwrap_err()), &["version 3", "update m3"]);
    let mut bytes = std::fs::read(sample.join("vocoder.gguf")).unwrap();
    let key = bytes.windows(10).position(|window| window == b"m3.version").unwrap();
    bytes[key + 14] = 2;
    assert_eq!(Gguf::parse(&Bytes::from(bytes.clone())).unwrap().size("m3.version"), Some(2));
    scratch.write("vocoder.gguf", bytes);
    scratch.refuses("inspect vocoder.gguf", &["version 2", "update m3"]);
}

#[test]
fn a_dit_of_version_2_is_still_read() {
    let scratch = Scratch::with_package_v1();
    // The sample was converted from the DiT that it replaces here.
    scratch.install("transformer-v2.gguf", "package/transformer_q4_0.gguf");
    let [old, new] = [fixture("package-v1"), scratch.path("package")].map(|folder| {
        let weights = m3_model::package::open(&folder, None).unwrap();
        weights.tensor(Component::Transformer, "transformer_blocks.0.attn.to_k.weight").unwrap()
    });
    assert_eq!(new.dtype(), DType::Q8R);
    assert!((0.001..0.01).contains(&relative_error(&new.to_f32(), &old.to_f32())));
}
