//! From a checkpoint to a scored repository that can be rebuilt.

use std::fs;

use serde_json::Value;

use crate::Folder;

#[test]
fn the_commands_of_the_publishers_page_work_on_the_demo() {
    let page = include_str!("../../docs/publishing.md");
    let script = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap().replace("\\\n", "");
    let script = script.replace("MiniMaxAI/MiniMax-Music3", "--demo").replace("9GB", "2.2MB");
    let folder = Folder::new();
    for line in script.lines() {
        let (program, words) = line.split_once(' ').unwrap();
        let (program, short) = match program {
            "m3-convert" => (env!("CARGO_BIN_EXE_m3-convert"), ""),
            _ if words.contains("--saved-reference") => (env!("CARGO_BIN_EXE_m3-run"), "--backend cpu"),
            _ => (env!("CARGO_BIN_EXE_m3-run"), "--backend cpu --duration 1 --steps 2"),
        };
        folder.ends_with(0, program, &Vec::from_iter(words.split_whitespace().chain(short.split_whitespace())));
    }
    let [card, sums] =
        ["package/README.md", "reference/SHA256SUMS"].map(|name| fs::read_to_string(folder.path(name)).unwrap());
    let hash = &sums.lines().find(|line| line.contains("language_model_bf16")).unwrap()[..64];
    assert!(card.contains(hash) && card.contains("GGUF:q4_0-cal-") && !card.contains("GGUF:bf16"), "{card}");
    assert!(fs::read(folder.path("again/SHA256SUMS")).unwrap() == fs::read(folder.path("package/SHA256SUMS")).unwrap());
}

#[test]
fn a_calibrated_fitted_package_with_an_adapter_rebuilds_from_itself_its_source_and_that_adapter() {
    let folder = Folder::new();
    let importance = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/demo/importance-format-2.safetensors");
    fs::copy(importance, folder.path("importance")).unwrap();
    folder.convert(0, "--type f32");
    let weights = m3_model::package::open(&folder.path("package"), None).unwrap();
    m3_test_support::adapters::write_for(&weights, &folder.path("warm.safetensors"), 0.1, true);
    fs::remove_dir_all(folder.path("package")).unwrap();
    folder
        .convert(0, "--fit-size 2.2MB --imatrix importance --lora warm.safetensors:0.7 --fit-spec mix.toml --name mix");
    ["importance", "mix.toml"].into_iter().for_each(|name| fs::remove_file(folder.path(name)).unwrap());
    let rebuild =
        |status| folder.ends_with(status, env!("CARGO_BIN_EXE_m3-convert"), &["rebuild", "package", "--out", "again"]);
    assert!(rebuild(0).contains("byte for byte"));

    let kept = fs::read_dir(folder.path("package/builds")).unwrap().map(|entry| entry.unwrap().path());
    let kept = kept.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&kept).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&kept, bytes).unwrap();
    fs::remove_dir_all(folder.path("again")).unwrap();
    assert!(rebuild(1).contains("builds/importance-"));
    folder.ends_with(0, env!("CARGO_BIN_EXE_m3-convert"), &["remove", "mix", "--out", "package"]);
    assert_eq!(fs::read_dir(folder.path("package")).unwrap().count(), 0);
}

#[test]
fn a_reference_gives_the_same_figures_from_this_package_another_or_a_file() {
    let folder = Folder::new();
    folder.convert(0, "--type f32");
    fs::rename(folder.path("package"), folder.path("other")).unwrap();
    folder.convert(0, "--type f32,q4_0");
    let eval = |words: &str| -> Value {
        serde_json::from_str(&folder.run(0, &format!("eval --variant q4_0 --json {words}"))).unwrap()
    };
    let own = eval("--reference f32 --duration 0.6 --steps 2");
    assert_eq!(eval("--reference-model other --duration 0.6 --steps 2 --save-reference saved"), own);
    assert_eq!(eval("--saved-reference saved"), own);
    assert!(folder.run(2, "eval --variant q4_0 --saved-reference saved --duration 1").contains("--duration"));
    assert!(folder.run(2, "eval --reference f32 --save-reference alone --max-kl 0").contains("--variant"));

    let saved = fs::read(folder.path("saved")).unwrap();
    let changed = |old: &str, new: &str| {
        let at = saved.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
        [&saved[..at], new.as_bytes(), &saved[at + old.len()..]].concat()
    };
    for (bytes, words) in [
        (saved[..saved.len() / 2].to_vec(), "not a whole"),
        (changed("m3_reference", "m3_something"), "not a saved reference"),
        (changed("{\"version\":1", "{\"version\":2"), "update m3"),
        (changed("0/depth_logits", "0/other_logits"), "depth_logits"),
        (changed("0/codes", "7/codes"), "damaged"),
        (changed("0/audio\":{\"dtype\":\"F", "0/audio\":{\"dtype\":\"I"), "damaged at 0/audio"),
        (changed("\"hidden_size\":256", "\"hidden_size\":512"), "different sizes"),
    ] {
        fs::write(folder.path("bad"), bytes).unwrap();
        let said = folder.run(1, "eval --variant q4_0 --saved-reference bad");
        assert!(said.contains(words), "{said}");
    }

    // The sample was saved from the demo in f32.
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/demo/reference-format-1.safetensors"), folder.path("old"))
        .unwrap();
    folder.run(0, "eval --variant f32 --saved-reference old --precision exact --max-kl 1e-6 --min-latent-snr 80");
}
