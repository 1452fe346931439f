//! `m3-convert --fit`.

use std::fs;

use serde_json::Value;

use crate::{Folder, frame_kl, latent_snr};

/// The GPU memory that the converter estimates for a 60 s song.
fn device_bytes(folder: &Folder, spec: &str) -> u64 {
    let checkpoint = m3::demo::checkpoint().unwrap();
    let mut options = m3_convert::Options::new([checkpoint.path()], folder.path("unused"));
    options.spec = spec.into();
    m3_convert::dry_run(&options, |_| {}).unwrap().device_bytes(60.0).unwrap()
}

#[test]
fn it_beats_the_uniform_spec_of_its_size() {
    let folder = Folder::calibrated();
    let budget = device_bytes(&folder, "q4_0");
    folder.convert(0, "--type q4_0 --imatrix importance.safetensors");
    folder.convert(0, &format!("--fit {budget} --imatrix importance.safetensors --fit-spec mine.toml"));
    assert!(device_bytes(&folder, folder.path("mine.toml").to_str().unwrap()) <= budget);
    let (uniform, fitted) = (folder.eval("q4_0"), folder.eval("mine"));
    assert!(frame_kl(&fitted) < frame_kl(&uniform), "{fitted} {uniform}");
    assert!(latent_snr(&fitted) > latent_snr(&uniform), "{fitted} {uniform}");

    let again = folder.convert(0, "--spec mine.toml --imatrix importance.safetensors --name again");
    assert_eq!(again.matches("reused").count(), 5, "the spec alone gives other files: {again}");
}

#[test]
fn it_keeps_pinned_types_and_the_users_edits() {
    let folder = Folder::new();
    let words = format!("--fit {} --keep-type *.0.mlp.up_proj.*=bf16 --fit-spec a.toml", device_bytes(&folder, "q5_0"));
    assert!(folder.convert(0, &format!("{words} --dry-run")).contains("bf16"));
    assert!(!folder.path("a.toml").exists());
    folder.convert(0, &words);
    let edited = fs::read_to_string(folder.path("a.toml")).unwrap() + "# mine\n";
    assert!(edited.contains(r#"{ match = "model.layers.0.mlp.up_proj.weight", type = "bf16" }"#), "{edited}");
    fs::write(folder.path("a.toml"), &edited).unwrap();
    assert!(folder.convert(1, &words).contains("--fit-spec"));
    assert_eq!(fs::read_to_string(folder.path("a.toml")).unwrap(), edited);
}

#[test]
fn the_dit_gets_8_bits_if_int8_fits_and_otherwise_the_spec_says_how_to_run_it() {
    let folder = Folder::new();
    let spec = |budget: u64| {
        folder.convert(0, &format!("--fit {budget} --fit-spec a{budget}.toml"));
        fs::read_to_string(folder.path(&format!("a{budget}.toml"))).unwrap()
    };
    let least = device_bytes(&folder, "q4_0-depth-q4_k");
    let (roomy, narrow) = (spec(least), spec(least / 100 * 99));
    assert!(roomy.contains("[transformer]\ntype = \"q8_0\"") && !roomy.contains("stored"), "{roomy}");
    assert!(narrow.contains("with `--dit-arithmetic stored`"), "{narrow}");
}

#[test]
fn a_card_that_must_stage_is_filled_by_each_half() {
    let folder = Folder::new();
    let budget = device_bytes(&folder, "q4_0") / 10 * 9;
    folder.convert(0, &format!("--fit {budget} --fit-spec a.toml"));
    let spec = fs::read_to_string(folder.path("a.toml")).unwrap();
    assert!(spec.contains("one half at a time") && spec.contains("[language_model]\ntype = \"f16\""), "{spec}");
    assert!(device_bytes(&folder, folder.path("a.toml").to_str().unwrap()) > budget);
}

#[test]
fn a_budget_too_small_says_what_would_do() {
    let folder = Folder::new();
    assert!(folder.convert(1, "--fit 1MB").contains("a 60 s song takes"));
    assert!(folder.convert(2, "--fit 8GiB --type q4_0").contains("--fit"));
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
    folder.convert(0, "--fit 8GiB --fit-duration 300");
    assert!(fs::read_to_string(folder.path("fit-8192MiB-300s.toml")).unwrap().contains("type = \"f16\""));
}

#[test]
fn files_come_within_2_percent_below_the_size_that_is_asked_for() {
    let folder = Folder::new();
    let bytes = |words: &str| {
        let plan: Value = serde_json::from_str(&folder.convert(0, &format!("{words} --dry-run --json"))).unwrap();
        plan["variants"][0]["bytes"].as_u64().unwrap()
    };
    let [least, most] = ["--type q4_0 --depth-type q4_0", "--fit-size 1GB"].map(bytes);
    for size in (least..most).step_by((most - least) as usize / 23) {
        let taken = bytes(&format!("--fit-size {size}"));
        assert!(taken <= size && taken * 100 >= size * 98, "{taken} for {size}");
    }
    assert!(folder.convert(1, &format!("--fit-size {}", least - 999)).contains("too little"));
    assert!(folder.convert(2, "--fit-size 1GB --fit 1GB").contains("--fit"));

    let size = (least + most) / 2;
    folder.convert(0, &format!("--fit-size {size}"));
    let files = fs::read_dir(folder.path("package")).unwrap().map(|entry| entry.unwrap().path());
    let written = files.filter(|path| path.extension().is_some_and(|end| end == "gguf"));
    assert_eq!(written.map(|path| path.metadata().unwrap().len()).sum::<u64>(), bytes(&format!("--fit-size {size}")));
}
