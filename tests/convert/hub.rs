//! Hub sources, against a mock.

use m3_convert::synthetic::higgs;

use crate::layouts::{comfy_pruned_text, write_comfy, write_original};
use crate::mock_hub::{COMMIT, Fault, MockHub, SMALL_FILE};
use crate::package::sha256;
use crate::support::*;

const CACHE: &str = "hf/hub/models--MiniMaxAI--MiniMax-Music3";
const WEIGHTS: &str = "language_model/model.safetensors";

/// A hub that serves `ckpt`, and what it should convert to in `expected`.
fn setting() -> (Scratch, MockHub) {
    let mut scratch = Scratch::new();
    scratch.run("ckpt --out expected --slim-head");
    let hub = MockHub::serve(scratch.tree("ckpt"));
    scratch.environment.extend([
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_ENDPOINT", hub.endpoint.clone()),
        ("HF_TOKEN", "test-token".into()),
    ]);
    (scratch, hub)
}

fn fetched(hub: &MockHub) -> Vec<String> {
    hub.state()
        .requests
        .drain(..)
        .filter_map(|request| request.path.strip_prefix("/content/").map(Into::into))
        .collect()
}

#[test]
fn the_default_source_is_fetched_once_into_the_standard_cache() {
    let (mut scratch, hub) = setting();
    hub.state().files.extend(
        ["dav.pth", "flowmatching_vae.pth", "qwen_7B/model.safetensors", "README.md"]
            .map(|name| (name.into(), vec![0; 9])),
    );
    assert_mentions(
        &scratch.run("--out out --dry-run"),
        &["would fetch 2.2 MB of MiniMaxAI/MiniMax-Music3 (11 files)", "GPU memory"],
    );
    scratch.refuses("--out out --keep-type typo=f16", &["matches no tensor"]);
    assert!(fetched(&hub).is_empty() && !scratch.path("hf").exists());

    assert_mentions(&scratch.run("--out first --slim-head"), &["fetching 2.2 MB"]);
    scratch.assert_same("first", "expected");
    for request in &hub.state().requests {
        assert_eq!(request.token.as_deref(), (!request.is_storage).then_some("test-token"), "{}", request.path);
    }
    assert_eq!(hub.state().requests.iter().filter(|request| request.is_storage).count(), 5);
    assert_eq!(fetched(&hub).len(), 11);
    assert_eq!(scratch.text(&format!("{CACHE}/refs/main")), COMMIT);
    assert!(scratch.read(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}")) == scratch.read(LM));
    assert!(cfg!(windows) || scratch.path(&format!("{CACHE}/blobs/{}", sha256(&scratch.read(LM)))).exists());

    scratch.run("MiniMaxAI/MiniMax-Music3 --out second");
    assert!(fetched(&hub).is_empty());
    scratch.environment.insert("HF_HUB_OFFLINE", "1".into());
    scratch.run("--out offline --slim-head");
    scratch.assert_same("offline", "expected");
    scratch.remove(&format!("{CACHE}/snapshots/{COMMIT}/vocoder"));
    scratch.refuses("--out out", &["HF_HUB_OFFLINE", "vocoder"]);
    scratch.refuses("someone/else --out out", &["HF_HUB_OFFLINE"]);
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_flaky_server_is_retried_and_resumed() {
    let (scratch, hub) = setting();
    hub.state().faults = vec![
        ("blobs=true", Fault::Status(503)),
        (WEIGHTS, Fault::Cut),
        (WEIGHTS, Fault::Cut),
        (WEIGHTS, Fault::IgnoreRange),
    ];
    assert_mentions(&scratch.run("--out out --slim-head"), &["503", "trying again"]);
    scratch.assert_same("out", "expected");
    let len = scratch.read(LM).len();
    let starts: Vec<_> = hub
        .state()
        .requests
        .iter()
        .filter(|request| request.is_storage && request.path.ends_with(WEIGHTS))
        .map(|request| request.from)
        .collect();
    assert_eq!(starts, [0, len / 2, len * 3 / 4]);
}

#[test]
fn a_later_run_resumes_and_wrong_bytes_never_enter_the_cache() {
    let (scratch, hub) = setting();
    let blob = format!("{CACHE}/blobs/{}", sha256(&scratch.read(LM)));
    hub.state().faults = vec![(WEIGHTS, Fault::Corrupt); 2];
    scratch.refuses("--out out", &[WEIGHTS, "another hash"]);
    assert!(!scratch.path(&blob).exists());

    scratch.write(&format!("{blob}.incomplete"), &scratch.read(LM)[..1000]);
    scratch.run("--out resumed --slim-head");
    scratch.assert_same("resumed", "expected");
    assert_eq!(hub.state().requests.iter().rfind(|request| request.path.ends_with(WEIGHTS)).unwrap().from, 1000);
}

#[test]
fn refusals_name_their_cure_and_come_before_any_download() {
    let (scratch, hub) = setting();
    hub.state().faults = vec![("blobs=true", Fault::Status(401))];
    scratch.refuses("--out out", &["401", "HF_TOKEN"]);
    scratch.refuses("nobody/nothing --out out", &["nobody/nothing", "404"]);
    hub.state().exaggeration = 1 << 55;
    scratch.refuses("--out out", &["free", "HF_HOME"]);
    hub.state().exaggeration = 0;
    hub.state().files.insert("vocoder/../../../../../escape.safetensors".into(), vec![1]);
    scratch.refuses("--out out", &["does not stay inside its folder"]);
    assert!(fetched(&hub).is_empty());
}

#[test]
fn repositories_in_other_layouts() {
    let (scratch, hub) = setting();
    write_comfy(&scratch, &comfy_pruned_text(&scratch));
    scratch.write("comfy/diffusion_models/smaller.safetensors", "not wanted");
    write_original(&scratch);
    scratch.write(&format!("original/{}", SMALL_FILE.0), SMALL_FILE.1);
    for (layout, files) in [("comfy", 3), ("original", 8), ("expected", 11)] {
        hub.state().files = scratch.tree(layout);
        scratch.run(&format!("--out from-{layout} --slim-head"));
        scratch.assert_same(&format!("from-{layout}"), "expected");
        assert_eq!(fetched(&hub).len(), files);
        scratch.remove("hf");
    }
}

#[test]
fn higgs_is_fetched_with_its_licence_and_another_version_is_refused_before_its_weights() {
    const ID: &str = "bosonai/higgs-tts-3-4b";
    let mut scratch = Scratch::empty();
    higgs::write_checkpoint(&scratch.path("ckpt"), &higgs::tiny_configs(), &higgs::tiny_tokenizer(), 1).unwrap();
    scratch.write("ckpt/LICENSE", "The terms.\n");
    scratch.run("ckpt --out expected");
    for name in ["README.md", "PROMPTING.md", "chat_template.jinja", "tokenizer_config.json"] {
        scratch.write(&format!("ckpt/{name}"), "not wanted");
    }
    let hub = MockHub::serve(scratch.tree("ckpt"));
    hub.state().id = ID;
    scratch.environment.extend([("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.endpoint.clone())]);

    assert_mentions(&scratch.run(&format!("{ID} --dry-run")), &["would fetch", "(4 files)", "codec.gguf  734.3 MB"]);
    scratch.refuses(&format!("{ID} --out out --slim-head"), &["--slim-head is for Music 3"]);
    assert!(fetched(&hub).is_empty());
    assert_mentions(&scratch.run(ID), &["non-commercial"]);
    scratch.assert_same("cache/m3/higgs", "expected");
    assert_eq!(scratch.text("cache/m3/higgs/LICENSE"), "The terms.\n");
    assert_eq!(fetched(&hub), ["LICENSE", "config.json", "tokenizer.json", "model.safetensors"]);
    scratch.environment.insert("HF_HUB_OFFLINE", "1".into());
    scratch.run(&format!("{ID} --out offline"));
    scratch.assert_same("offline", "expected");

    scratch.environment.insert("HF_HUB_OFFLINE", "0".into());
    hub.state().id = "bosonai/higgs-audio-v2";
    hub.state().files.insert("config.json".into(), br#"{"model_type": "higgs_audio_v2"}"#.into());
    scratch.refuses("bosonai/higgs-audio-v2 --out out", &["higgs_audio_v2", "not Higgs Audio v3"]);
    assert!(!fetched(&hub).contains(&"model.safetensors".into()));
}
