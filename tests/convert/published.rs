//! Running and converting what others have published on a hub.

use std::collections::BTreeSet;

use m3_convert::synthetic::higgs;
use m3_test_support::checkpoints;
use serde_json::Value;

use crate::foreign::{write_audiocpp, write_minimaxmusic};
use crate::mock_hub::{Fault, MockHub, sha256_git_id};
use crate::support::*;

/// Serves a folder as `me/repo`.
pub fn publish(scratch: &mut Scratch, folder: &str) -> MockHub {
    let hub = MockHub::serve(scratch.tree(folder));
    hub.state().id = "me/repo";
    scratch.environment.extend([("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.endpoint.clone())]);
    hub
}

/// Our own `package`, with f32, q8_0, and a q4_0 that its spec alone would not give.
pub fn ours() -> (Scratch, MockHub) {
    let mut scratch = Scratch::with(&runnable_configs());
    scratch.write("ckpt/LICENSE", "The terms.\n");
    for options in
        ["--type f32", "--type q8_0", "--type q4_0 --slim-head --keep-type *.v_proj.weight=q5_0 --name q4_0-slim"]
    {
        scratch.run(&format!("ckpt --out package {options}"));
    }
    let hub = publish(&mut scratch, "package");
    (scratch, hub)
}

pub fn ggufs(hub: &MockHub) -> String {
    Vec::from_iter(BTreeSet::from_iter(hub.fetched().into_iter().filter(|name| name.ends_with(".gguf")))).join(" ")
}

#[test]
fn one_command_runs_a_variant_from_a_hub_that_pages_limits_and_rejects() {
    let (mut scratch, hub) = ours();
    scratch.environment.insert("HF_TOKEN", "old".into());
    hub.state().expired_token = Some("old");
    hub.state().faults = vec![("cursor=14", Fault::RateLimit(1)), ("vocoder.gguf", Fault::Cut)];
    scratch.sings(0, "package --variant q4_0-slim");
    let mut expected = (scratch.read("song.wav"), serde_json::from_slice::<Value>(&scratch.read("song.json")).unwrap());
    expected.1["hub"] = format!("me/repo@{}", hub.state().commit()).into();

    assert_mentions(&scratch.sings(0, "me/repo:q4_0"), &["rejects the token in HF_TOKEN", "429", "variant q4_0-slim"]);
    assert!((scratch.read("song.wav"), serde_json::from_slice(&scratch.read("song.json")).unwrap()) == expected);
    let own = "condition_encoder.gguf language_model_q4_0_slim.gguf rvq_depth_decoder_q8_0.gguf transformer_q4_0.gguf";
    assert_eq!(ggufs(&hub), format!("{own} vocoder.gguf"));
    let snapshot = format!("hf/hub/models--me--repo/snapshots/{}", hub.state().commit());
    let (fetched, package) = (scratch.tree(&snapshot), scratch.tree("package"));
    assert!(fetched.iter().all(|(name, bytes)| package[name] == *bytes) && fetched.contains_key("LICENSE"));

    for model in ["me/repo:Q4_0-slim", "me/repo", "https://huggingface.co/me/repo/tree/main --variant q4_0-slim"] {
        scratch.sings(0, model);
        assert!(scratch.read("song.wav") == expected.0 && hub.state().requests.is_empty(), "{model}");
    }
    assert_mentions(&scratch.run("verify me/repo"), &["variant q4_0-slim", "hashes in"]);
}

#[test]
fn with_no_variant_the_best_that_fits_is_taken() {
    let (scratch, hub) = ours();
    let taken = |limit: u64| {
        let said = String::from_utf8(
            scratch.song_command(&format!("me/repo --dry-run --memory-limit {limit}")).output().unwrap().stderr,
        )
        .unwrap();
        said.split_once("taking the variant ").unwrap().1.split(" (of").next().unwrap().to_owned()
    };
    let (mut too_little, mut enough) = (1 << 20, 1 << 28);
    assert_mentions(&taken(too_little), &["q4_0-slim, the smallest"]);
    while enough - too_little > 10_000 {
        let limit = u64::midpoint(too_little, enough);
        *if taken(limit).starts_with("q8_0") { &mut enough } else { &mut too_little } = limit;
    }
    assert_mentions(&taken(too_little), &["q4_0-slim, the best that fits"]);
    // The runtime's own plan agrees.
    let mut options = m3::Options::default();
    (options.backend, options.variant, options.memory_limit) = (m3::Backend::Cpu, Some("q8_0".into()), Some(enough));
    let mut request = m3::Request::new("folk", "la");
    request.settings.duration = Some(180.0);
    let plan = m3::Model::load(scratch.path("package"), &options).unwrap().plan(&request).unwrap();
    assert!(plan.residency.is_some(), "{plan}");
    assert_eq!(ggufs(&hub), "");
    assert_mentions(&scratch.sings(0, "me/repo"), &["taking the variant q8_0", "f32, q4_0-slim, q8_0"]);
}

#[test]
fn a_revision_asks_for_news_and_variants_fetched_before_stay_at_hand() {
    let (scratch, hub) = ours();
    scratch.sings(0, "me/repo:q8_0");
    hub.fetched();
    hub.state().commits += 1;
    scratch.sings(0, "me/repo@main:q4_0");
    assert_eq!(ggufs(&hub), "language_model_q4_0_slim.gguf transformer_q4_0.gguf");
    scratch.sings(0, "me/repo:q8_0");
    assert!(hub.state().requests.is_empty());
    hub.state().faults = vec![("revision/main", Fault::RateLimit(60))];
    assert_mentions(&scratch.sings(0, "me/repo@main:q8_0"), &["using the cached copy"]);
}

#[cfg(unix)]
#[test]
fn a_damaged_download_is_found_removed_and_fetched_again() {
    let (scratch, hub) = ours();
    let song = scratch.song("me/repo:q8_0");
    scratch.song("me/repo:q4_0");
    let file = format!("hf/hub/models--me--repo/snapshots/{}/transformer_q8_0.gguf", hub.state().commit());
    let mut bytes = scratch.read(&file);
    hub.fetched();
    scratch.write(&file, &bytes[..bytes.len() / 2]);
    assert!(scratch.song("me/repo:q8_0") == song && ggufs(&hub) == "transformer_q8_0.gguf");

    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(&file, bytes);
    scratch.refuses("verify me/repo:q8_0", &["transformer_q8_0.gguf has the hash", "/blobs/", "is fetched again"]);
    scratch.refuses("remove me/repo:q4_0", &["no variant `q4_0`", "q4_0-slim, q8_0", "unfinished downloads"]);
    assert_mentions(&scratch.run("list"), &["me/repo\n  q4_0-slim", "\n  q8_0"]);
    scratch.refuses("remove me/repo", &["name a variant"]);
    scratch.run("remove me/repo:q8_0");
    assert!(!scratch.run("list").contains("q8_0") && scratch.run("verify me/repo").contains("q4_0-slim"));
    assert!(scratch.song("me/repo:q8_0") == song);
    assert_eq!(ggufs(&hub), "language_model_q8_0.gguf transformer_q8_0.gguf");
}

#[test]
fn a_repository_with_sha256_git_ids_is_fetched_checked_and_kept() {
    // From `git hash-object`, in a repository made with `--object-format=sha256`.
    assert_eq!(sha256_git_id(b"{}\n"), "d31a3bcab1e8ff3781c5035c6c06b1df01708614b4b5b102e8a1a2429d092ac7");
    let (scratch, hub) = ours();
    hub.state().has_sha256_ids = true;
    let commit = hub.state().commit();
    hub.state().faults = vec![("vocoder.gguf", Fault::Corrupt); 2];
    assert_mentions(&scratch.sings(1, "me/repo:q8_0"), &["vocoder.gguf", "another hash"]);
    let song = scratch.song("package --variant q8_0");
    assert!(scratch.song("me/repo:q8_0") == song);
    assert_eq!(scratch.text("hf/hub/models--me--repo/refs/main"), commit);

    hub.fetched();
    assert!(scratch.song("me/repo:q8_0") == song && scratch.song(&format!("me/repo@{commit}:q8_0")) == song);
    scratch.run("verify me/repo");
    assert!(hub.state().requests.is_empty());
}

#[cfg(unix)]
#[test]
fn sha256_git_ids_are_a_record_to_verify_against() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_audiocpp(&scratch);
    let hub = publish(&mut scratch, "theirs");
    hub.state().has_sha256_ids = true;
    scratch.sings(0, "me/repo:q8_0");
    assert_mentions(&scratch.run("verify me/repo"), &["11 hashes in the hub's record"]);
    let snapshot = format!("hf/hub/models--me--repo/snapshots/{}", hub.state().commit());
    for name in ["vocoder.gguf", "language_model_q8_0.gguf"] {
        let mut bytes = scratch.read(&format!("{snapshot}/{name}"));
        *bytes.last_mut().unwrap() ^= 1;
        scratch.write(&format!("{snapshot}/{name}"), bytes);
        scratch.refuses("verify me/repo", &[&format!("{name} has the hash"), "is fetched again"]);
    }
}

#[test]
fn refusals_come_before_any_weights() {
    let (mut scratch, hub) = ours();
    assert_mentions(&scratch.sings(1, "me/repo:q9"), &["no variant `q9`", "f32, q4_0-slim, q8_0"]);
    assert_mentions(&scratch.sings(1, "me/repo:q8_0 --variant f32"), &["two variants"]);
    assert_mentions(&scratch.sings(1, "me/nothing"), &["no local path", "404"]);
    let speech = scratch
        .command(env!("CARGO_BIN_EXE_m3-run"))
        .args("speak --text a --out a.wav --model me/repo".split(' '))
        .output();
    assert_mentions(&String::from_utf8(speech.unwrap().stderr).unwrap(), &["holds Music 3"]);
    scratch.write("me/file", "");
    assert_mentions(&scratch.sings(1, "me/repo"), &["--model hf://me/repo"]);
    assert_mentions(&scratch.sings(1, "hf://me/repo:q8_0 --metrics me/file/metrics.json"), &["metrics.json"]);
    assert_mentions(&scratch.sings(1, "hf://me/repo:q8_0 --print-prompt"), &["fetches no weights"]);
    assert_mentions(&scratch.sings(1, "hf://me/repo:q8_0 --device 0"), &["name GPUs"]);
    std::fs::remove_dir_all(scratch.path("me")).unwrap();
    hub.state().files.get_mut("vocoder.gguf").unwrap().push(0);
    assert_mentions(&scratch.sings(1, "me/repo"), &["vocoder.gguf is not the file that its SHA256SUMS lists"]);
    hub.state().files = scratch.tree("ckpt");
    assert_mentions(&scratch.sings(1, "me/repo"), &["is a checkpoint", "`m3-convert me/repo`"]);
    scratch.environment.insert("HF_HUB_OFFLINE", "1".into());
    assert_mentions(&scratch.sings(1, "me/repo"), &["HF_HUB_OFFLINE"]);
    assert_eq!(ggufs(&hub), "");
}

#[test]
fn audiocpps_repository_runs() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_audiocpp(&scratch);
    let hub = publish(&mut scratch, "theirs");
    assert!(scratch.song("me/repo:q4_0") == scratch.song("theirs --variant q4_0"));
    let own = "language_model_q4_0.gguf rvq_depth_decoder_q8_0.gguf transformer_q4_0.gguf";
    assert_eq!(ggufs(&hub), format!("condition_encoder.gguf {own} vocoder.gguf"));
    assert!(scratch.song("me/repo:q8_0") == scratch.song("theirs --variant q8_0"));
    assert_eq!(ggufs(&hub), "language_model_q8_0.gguf transformer_q8_0.gguf");
}

#[cfg(unix)]
#[test]
fn what_other_tools_leave_in_the_cache_does_not_change_a_variant() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_audiocpp(&scratch);
    let hub = publish(&mut scratch, "theirs");
    let [narrow, wide] = ["q4_0", "q8_0"].map(|name| scratch.song(&format!("theirs --variant {name}")));
    let (cache, commit) = ("hf/hub/models--me--repo", hub.state().commit());
    let leave = |name: &str| {
        scratch.write(&format!("{cache}/snapshots/{commit}/{name}"), scratch.read(&format!("theirs/{name}")))
    };

    // Five GGUFs that could pass for q4_0, and no tokenizer.
    scratch.write(&format!("{cache}/refs/main"), &commit);
    let parts = "language_model_q4_0 rvq_depth_decoder_q4_k condition_encoder transformer_q4_0 vocoder";
    parts.split(' ').for_each(|name| leave(&format!("{name}.gguf")));
    assert!(scratch.song("me/repo:q4_0") == narrow);
    // A language model without its own DiT.
    leave("language_model_q8_0.gguf");
    assert!(!scratch.run("list").contains("q8_0") && scratch.song("me/repo:q8_0") == wide);

    // The branch moves on to a commit of which only the README is here.
    let next = "1".repeat(40);
    scratch.write(&format!("{cache}/snapshots/{next}/README.md"), "News");
    scratch.write(&format!("{cache}/refs/main"), next);
    hub.fetched();
    assert!(scratch.song("me/repo:q4_0") == narrow && hub.state().requests.is_empty());
    assert_mentions(&scratch.run("list"), &["me/repo\n  q4_0", "\n  q8_0"]);
    scratch.run("remove me/repo:q8_0");
    assert!(!scratch.run("list").contains("q8_0"));
}

#[test]
fn a_rate_limit_is_waited_out_if_the_cache_has_only_another_variant() {
    let (scratch, hub) = ours();
    scratch.sings(0, "me/repo:q8_0");
    hub.state().faults = vec![("revision/main", Fault::RateLimit(5))];
    let said = scratch.run("me/repo --type q4_0 --out copy");
    assert!(said.contains("reading the variant q4_0-slim") && !said.contains("warning"), "{said}");
}

#[test]
fn another_projects_variant_is_made_from_its_unquantized_files() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_minimaxmusic(&scratch, ["BF16 Q8_0", "BF16 Q8_0", "F32", "F32 Q8_0", "F32"]);
    let hub = publish(&mut scratch, "theirs");
    assert!(!scratch.run("me/repo --type q8_0 --out out").contains("warning") && !ggufs(&hub).contains("Q8_0"));
}

#[test]
fn minimaxmusics_repository_runs() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_minimaxmusic(&scratch, ["BF16 Q5_K_M Q6_K Q8_0", "BF16 Q8_0", "F32", "F32 Q4_K_M Q5_K_M Q6_K Q8_0", "F32"]);
    let hub = publish(&mut scratch, "theirs");
    assert_mentions(&scratch.sings(0, "me/repo"), &["taking the variant q8_0"]);
    hub.fetched();
    let link = "https://huggingface.co/me/repo/blob/main/MiniMax-Music3-language_model-Q5_K_M.gguf";
    assert!(scratch.song(link) == scratch.song("theirs --variant q5_k_m"));
    assert_eq!(ggufs(&hub), "MiniMax-Music3-language_model-Q5_K_M.gguf MiniMax-Music3-transformer-Q5_K_M.gguf");
    assert!(cfg!(windows) || scratch.run("verify me/repo:q5_k_m").contains("5 hashes in the hub's record"));
}

#[test]
fn a_q4_k_variant_takes_the_q8_0_depth_decoder() {
    let mut scratch = Scratch::with(&runnable_configs());
    write_minimaxmusic(&scratch, ["Q4_K", "Q4_K Q6_K Q8_0 BF16", "F32", "Q4_K Q8_0", "F32"]);
    let hub = publish(&mut scratch, "theirs");
    let song = scratch.song("me/repo:q4_k");
    let fetched = ggufs(&hub);
    assert_mentions(&fetched, &["language_model-Q4_K", "rvq_depth_decoder-Q8_0", "transformer-Q4_K"]);
    assert_eq!(fetched.matches(".gguf").count(), 5);
    assert!(scratch.song("theirs") == song);
    assert_mentions(&scratch.text("song.json"), &["rvq_depth_decoder-Q8_0"]);

    // As an earlier release left the cache. It runs as it did, until the branch is named.
    let snapshot = format!("hf/hub/models--me--repo/snapshots/{}", hub.state().commit());
    let [narrow, wide] = ["Q4_K", "Q8_0"].map(|tag| format!("MiniMax-Music3-rvq_depth_decoder-{tag}.gguf"));
    scratch.remove(&format!("{snapshot}/{wide}"));
    scratch.write(&format!("{snapshot}/{narrow}"), scratch.read(&format!("theirs/{narrow}")));
    scratch.sings(0, "me/repo:q4_k");
    assert!(scratch.text("song.json").contains(&narrow) && hub.state().requests.is_empty());
    assert!(scratch.song("me/repo@main:q4_k") == song);
}

#[test]
fn speech_is_fetched_too() {
    let mut scratch = Scratch::empty();
    checkpoints::write_higgs_checkpoint(&scratch.path("ckpt"), &higgs::tiny_configs(), &higgs::tiny_tokenizer(), 1)
        .unwrap();
    scratch.run("ckpt --out package");
    let _hub = publish(&mut scratch, "package");
    let [local, fetched] = ["package", "me/repo"].map(|model| {
        let words = format!("speak --backend cpu --text Hello --seed 1 --max-rows 16 --out - --model {model}");
        scratch.command(env!("CARGO_BIN_EXE_m3-run")).args(words.split(' ')).output().unwrap().stdout
    });
    assert!(local.len() > 1000 && local == fetched);
    scratch.run("verify me/repo");
    assert_mentions(&scratch.sings(1, "me/repo"), &["holds Higgs Audio"]);
}

#[test]
fn a_published_variant_is_taken_and_not_made_again() {
    let (scratch, hub) = ours();
    scratch.run("remove f32 --out package");
    hub.state().files = scratch.tree("package");
    let published = scratch.tree("package");
    for (index, source) in
        ["me/repo --type q4_0", "me/repo:q4_0-slim", "package --type q4_0 --slim-head"].iter().enumerate()
    {
        assert!(!scratch.run(&format!("{source} --out {index}")).contains("warning"));
        let copy = scratch.tree(&index.to_string());
        assert!(copy.iter().all(|(name, bytes)| !is_listed(name) || published[name] == *bytes), "{source}");
        assert!(copy.contains_key("variants/q4_0-slim.toml") && !ggufs(&hub).contains("language_model_q8_0"));
    }
    for source in ["me/repo --type q5_0", "me/repo --type q4_0 --dit-type q5_0", "package --type q5_0 --dry-run"] {
        let said = scratch.run(&format!("{source} --out again"));
        assert_mentions(&said, &["warning: ", "of language_model_q8_0.gguf are quantized already"]);
        assert!(!said.contains("of rvq_depth_decoder_q8_0.gguf are"));
    }
    let listing: Value = serde_json::from_str(&scratch.run("list --json")).unwrap();
    assert_eq!(listing["packages"][0]["model"], "me/repo");
    scratch.sings(0, "me/repo:q8_0");
    assert!(published.contains_key("builds/q8_0.toml"));
    assert!(hub.state().requests.iter().all(|request| !request.path.contains("builds/")));
}

#[test]
fn a_recipe_is_all_that_someone_else_needs() {
    let (scratch, _hub) = ours();
    scratch.sings(0, "me/repo:q8_0");
    std::fs::remove_dir_all(scratch.path("hf")).unwrap();
    let mut replay = scratch.command(env!("CARGO_BIN_EXE_m3-run"));
    m3_test_support::common::ends_with(0, replay.args("--replay song.json --backend cpu --out again.wav".split(' ')));
    assert!(scratch.read("again.wav") == scratch.read("song.wav"));
}
