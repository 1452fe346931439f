//! From the checkpoint to a package.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use m3_convert::synthetic::higgs as synthetic;
use m3_model::Component;
use m3_quant::DType;
use m3_test_support::common::{self, Folder, ends_with};
use serde_json::{Value, json};

use crate::ROOT;

/// Standard output, then standard error.
#[track_caller]
fn convert(status: i32, folder: &Folder, words: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_m3-convert"));
    command.current_dir(folder.path("")).env("XDG_CACHE_HOME", folder.path("cache")).args(words.split(' '));
    let output = ends_with(status, &mut command);
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn with_checkpoint() -> Folder {
    let folder = Folder::new();
    fs::create_dir(folder.path("source")).unwrap();
    for name in ["model.safetensors", "config.json", "tokenizer.json", "LICENSE"] {
        fs::copy(ROOT.join("checkpoint").join(name), folder.path("source").join(name)).unwrap();
    }
    folder
}

#[test]
fn higgs_all_929_tensors_of_the_released_checkpoint_are_accounted_for() {
    let (folder, mut header, mut offset) = (with_checkpoint(), json!({}), 0);
    for (name, shape) in include_str!("inventory.tsv").lines().map(|line| line.split_once('\t').unwrap()) {
        let shape = Vec::from_iter(shape.split('x').map(|dim| dim.parse::<u64>().unwrap()));
        let end = offset + 2 * shape.iter().product::<u64>();
        (header[name], offset) = (json!({"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}), end);
    }
    // The published index leaves out the two heads.
    let listed = header.as_object().unwrap().keys().filter(|name| !name.starts_with("tied.head."));
    let weight_map = Value::from_iter(listed.map(|name| (name.clone(), "model.safetensors")));
    folder.write("source/model.safetensors.index.json", json!({"weight_map": weight_map}).to_string());
    let mut header = header.to_string();
    header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
    let mut file = File::create(folder.path("source/model.safetensors")).unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    // The published file's size.
    assert_eq!(8 + header.len() as u64 + offset, 9_309_834_930);
    file.set_len(9_309_834_930).unwrap();
    let released = synthetic::released_configs();
    let config =
        json!({"model_type": "higgs_multimodal_qwen3", "text_config": released.to_json(Component::LanguageModel)});
    folder.write("source/config.json", config.to_string());

    let found = json!(m3_convert::inspect(&folder.path("source"), |_| {}).unwrap());
    assert_eq!((&found["files"][0]["tensors"], &found["files"][0]["unused_tensors"]), (&json!(929), &json!(43)));
    assert_eq!(found["configs"]["codec"], released.to_json(Component::Codec));
    let plan = convert(0, &folder, "source --dry-run");
    assert!(plan.contains("language_model_q8_0.gguf  4.68 GB") && plan.contains("codec.gguf  734.3 MB"), "{plan}");
    let tensors = synthetic::tensors(&released, "q4_0").unwrap();
    assert!(tensors.iter().all(|tensor| tensor.name.len() < 64));
    assert!(tensors.iter().all(|tensor| tensor.component != Component::Codec || tensor.dtype == DType::F32));
}

/// After a deliberate change, `M3_BLESS=1` writes the checksums anew.
#[test]
fn higgs_packages_have_their_pinned_bytes() {
    let (package, pinned) =
        (ROOT.join("package"), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/checksums/higgs.sha256"));
    if std::env::var_os("M3_BLESS").is_some() {
        fs::copy(package.join("SHA256SUMS"), &pinned).unwrap();
    }
    m3_convert::verify(&package, None, Some(&pinned), |_| {}).unwrap();
}

#[test]
fn higgs_has_a_folder_of_its_own_with_its_licence_and_its_ggufs_are_enough() {
    let folder = with_checkpoint();
    folder.write("source/NOTICE", "Theirs.\n");
    assert!(convert(0, &folder, "source --type q4_0").contains("non-commercial use only"));
    let notice = String::from_utf8(folder.read("cache/m3/higgs/NOTICE")).unwrap();
    assert!(notice.starts_with("Boson Higgs TTS 3 is licensed under") && notice.ends_with("Theirs.\n"), "{notice}");
    assert_eq!(folder.read("cache/m3/higgs/LICENSE"), b"The terms.\n");
    ends_with(0, &mut folder.bare("speak --text Hi --max-rows 16 --backend cpu --out hi.wav"));

    folder.write("source/LICENSE", "Newer terms.\n");
    convert(0, &folder, "source --type q8_0 --out revised");
    folder.write("source/LICENSE", "The newest.\n");
    convert(0, &folder, "source --type q4_0 --out revised");
    assert_eq!(folder.read("revised/LICENSE"), b"The newest.\n");

    convert(0, &folder, "cache/m3/higgs --type q4_0 --out again");
    assert_eq!(folder.read("again/SHA256SUMS"), folder.read("cache/m3/higgs/SHA256SUMS"));
    fs::create_dir(folder.path("bare")).unwrap();
    for name in ["codec.gguf", "language_model_q4_0.gguf"] {
        fs::rename(folder.path("again").join(name), folder.path("bare").join(name)).unwrap();
    }
    assert_eq!(m3_model::package::open_higgs(&folder.path("bare"), None).unwrap().name(), "q4_0");
    assert!(convert(0, &folder, "bare --dry-run").contains("no LICENSE"));
}

#[test]
fn higgs_conversion_refuses_what_is_not_for_it() {
    let folder = with_checkpoint();
    let refuses = |words: &str, message: &str| {
        let said = convert(1, &folder, words);
        assert!(said.contains(message) && !folder.path("cache").exists(), "{said}");
    };
    refuses("source --slim-head", "--slim-head is for Music 3");
    refuses("source --fit 8GiB", "--fit is for Music 3");
    refuses(&format!("source --out {}", common::PACKAGE.display()), "holds another family");

    let config: Value = folder.json("source/config.json");
    for (section, key, value, message) in [
        ("audio_encoder_config", "use_delay_pattern", json!(false), "use_delay_pattern is false"),
        ("text_config", "num_hidden_layers", json!(1), "no place for the tensor model.layers.1"),
        ("text_config", "vocab_size", json!(100), "but the model embeds 100"),
    ] {
        let mut config = config.clone();
        config[section][key] = value;
        folder.write("source/config.json", config.to_string());
        refuses("source", message);
    }
    let mut config = config;
    config["text_config"]["rope_parameters"] = Value::Null;
    folder.write("source/config.json", config.to_string());
    assert!(convert(0, &folder, "source --dry-run").contains("RoPE base; using the released model's (1000000)"));

    folder.write("source/tokenizer.json", m3_convert::synthetic::tiny_tokenizer());
    refuses("source", "no <|tts|> token");
    fs::remove_file(folder.path("source/tokenizer.json")).unwrap();
    refuses("source", "download tokenizer.json");
    fs::remove_file(folder.path("source/config.json")).unwrap();
    refuses("source", "download config.json");
}
