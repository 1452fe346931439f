//! Hub sources, against a mock.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use m3_convert::synthetic::higgs;
use m3_test_support::checkpoints;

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
    assert!(hub.fetched().is_empty() && !scratch.path("hf").exists());

    assert_mentions(&scratch.run("--out first --slim-head"), &["fetching 2.2 MB"]);
    scratch.assert_same("first", "expected");
    for request in &hub.state().requests {
        assert_eq!(request.token.as_deref(), (!request.is_storage).then_some("test-token"), "{}", request.path);
    }
    assert_eq!(hub.state().requests.iter().filter(|request| request.is_storage).count(), 5);
    assert_eq!(hub.fetched().len(), 11);
    assert_eq!(scratch.text(&format!("{CACHE}/refs/main")), COMMIT);
    assert!(scratch.read(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}")) == scratch.read(LM));
    assert!(cfg!(windows) || scratch.path(&format!("{CACHE}/blobs/{}", sha256(&scratch.read(LM)))).exists());

    scratch.run("MiniMaxAI/MiniMax-Music3 --out second");
    assert!(hub.fetched().is_empty());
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
        ("revision/main", Fault::Status(503)),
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
    hub.state().faults = vec![("revision/main", Fault::Status(401)); 2];
    scratch.refuses("--out out", &["401", "HF_TOKEN"]);
    scratch.refuses("nobody/nothing --out out", &["nobody/nothing", "404"]);
    hub.state().exaggeration = 1 << 55;
    scratch.refuses("--out out", &["free", "HF_HOME"]);
    hub.state().exaggeration = 0;
    hub.state().files.insert("vocoder/../../../../../escape.safetensors".into(), vec![1]);
    scratch.refuses("--out out", &["does not stay inside its folder"]);
    assert!(hub.fetched().is_empty());
}

#[test]
fn a_refusal_gives_the_servers_own_reason() {
    let (scratch, hub) = setting();
    let cases: [(u16, &str, &[u8], &str); 9] = [
        (402, "X-Error-Message: Quota spent\r\n", b"{}", r#"402 Payment Required, saying "Quota spent""#),
        (400, "", br#"{"error": "Bad name"}"#, r#""Bad name""#),
        (422, "", br#"{"error": ["One", "Two"]}"#, r#""One; Two""#),
        (410, "", br#"{"errors": [{"message": "Moved"}, {"code": 7}]}"#, r#""Moved""#),
        (400, "", br#"{"error": "bad_grant", "error_description": "Too old"}"#, r#""bad_grant; Too old""#),
        (451, "X-Error-Message: \r\n", "Pas ici, désolé\n".as_bytes(), r#""Pas ici, désolé""#),
        (403, "X-Error-Message: Awaiting review\r\n", b"", r#""Awaiting review"; check the id"#),
        (404, "X-Error-Message: Invalid rev id\r\n", b"", r#""Invalid rev id"; check the id"#),
        (429, "Retry-After: 7200\r\n", b"Slow down", r#""Slow down""#),
    ];
    for (status, headers, body, reason) in cases {
        hub.state().faults = vec![("revision/main", Fault::Refusal(status, headers, body))];
        scratch.refuses("--out out", &[reason]);
    }

    // Those that are overcome give theirs too, and so does the storage.
    let denial = b"<?xml version=\"1.0\"?><Error><Message>Request has expired</Message><Key>k</Key></Error>";
    hub.state().faults = vec![
        ("revision/main", Fault::Refusal(401, "X-Error-Message: Token revoked\r\n", b"")),
        ("revision/main", Fault::Refusal(503, "", b"Down for repairs")),
        (WEIGHTS, Fault::Refusal(403, "Content-Type: application/xml\r\n", denial)),
    ];
    scratch.refuses("--out out", &["Token revoked", "Down for repairs", r#"saying "Request has expired""#]);
}

#[test]
fn a_reason_is_one_short_clean_line() {
    let (scratch, hub) = setting();
    let reason = |headers, body| {
        hub.state().faults = vec![("revision/main", Fault::Refusal(402, headers, body))];
        scratch.exits(1, "--out out").split_once("402 Payment Required").unwrap().1.to_owned()
    };
    let steering = br#"{"error": "Pay\r\nerror: \u001b[2Jforged\u202e, Bearer test-token"}"#;
    assert_eq!(reason("", steering), ", saying \"Pay error: [2Jforged , Bearer [the token]\"\n");
    let endless = reason("", "é".repeat(1 << 20).leak().as_bytes());
    assert!(endless.ends_with("éé...\"\n") && endless.chars().count() < 500, "{endless}");
    assert_eq!(reason("Content-Type: text/html\r\n", b"A whole page"), "\n");
    assert_eq!(reason("", b"<!doctype html><p>A whole page"), "\n");
    assert_eq!(reason("", b"\x1f\x8b\x08packed"), "\n");
}

#[test]
fn repositories_in_other_layouts() {
    let (scratch, hub) = setting();
    write_comfy(&scratch, &comfy_pruned_text(&scratch));
    scratch.write("comfy/diffusion_models/smaller.safetensors", "not wanted");
    write_original(&scratch);
    scratch.write(&format!("original/{}", SMALL_FILE.0), SMALL_FILE.1);
    for (layout, files) in [("comfy", 3), ("original", 8), ("expected", 15)] {
        hub.state().files = scratch.tree(layout);
        scratch.run(&format!("--out from-{layout} --slim-head"));
        scratch.assert_same(&format!("from-{layout}"), "expected");
        assert_eq!(hub.fetched().len(), files);
        scratch.remove("hf");
    }
}

#[test]
fn higgs_is_fetched_with_its_licence_and_another_version_is_refused_before_its_weights() {
    const ID: &str = "bosonai/higgs-tts-3-4b";
    let mut scratch = Scratch::empty();
    checkpoints::write_higgs_checkpoint(&scratch.path("ckpt"), &higgs::tiny_configs(), &higgs::tiny_tokenizer(), 1)
        .unwrap();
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
    assert!(hub.fetched().is_empty());
    assert_mentions(&scratch.run(ID), &["non-commercial"]);
    scratch.assert_same("cache/m3/higgs", "expected");
    assert_eq!(scratch.text("cache/m3/higgs/LICENSE"), "The terms.\n");
    assert_eq!(hub.fetched(), ["config.json", "LICENSE", "tokenizer.json", "model.safetensors"]);
    scratch.environment.insert("HF_HUB_OFFLINE", "1".into());
    scratch.run(&format!("{ID} --out offline"));
    scratch.assert_same("offline", "expected");

    scratch.environment.insert("HF_HUB_OFFLINE", "0".into());
    hub.state().id = "bosonai/higgs-audio-v2";
    hub.state().files.insert("config.json".into(), br#"{"model_type": "higgs_audio_v2"}"#.into());
    scratch.refuses("bosonai/higgs-audio-v2 --out out", &["higgs_audio_v2", "not Higgs Audio v3"]);
    assert!(!hub.fetched().contains(&"model.safetensors".into()));
}

#[test]
fn a_rate_limit_is_waited_out_as_told_and_one_of_hours_is_reported() {
    let (scratch, hub) = setting();
    hub.state().faults = vec![("cursor=7", Fault::RateLimit(1)), (WEIGHTS, Fault::RateLimit(7200))];
    scratch.refuses("--out out", &["429", "trying again in 1 s", "a pause of 7200 s"]);
}

#[test]
fn the_token_comes_from_where_the_official_client_looks_and_an_expired_one_is_dropped() {
    let (mut scratch, hub) = setting();
    let tokens = |scratch: &Scratch| {
        let said = scratch.run("--dry-run");
        let mut tokens =
            Vec::from_iter(hub.state().requests.drain(..).map(|request| request.token.unwrap_or_default()));
        tokens.dedup();
        (tokens, said)
    };
    scratch.write("hf/token", "saved\r\n");
    scratch.write("elsewhere", "moved");
    assert_eq!(tokens(&scratch).0, ["test-token"]);
    scratch.environment.remove("HF_TOKEN");
    assert_eq!(tokens(&scratch).0, ["saved"]);
    scratch.environment.insert("HF_TOKEN_PATH", "elsewhere".into());
    hub.state().expired_token = Some("moved");
    let (sent, said) = tokens(&scratch);
    assert_eq!(sent, ["moved", ""]);
    assert_mentions(&said, &["rejects the token in elsewhere"]);

    hub.state().faults = vec![("revision/main", Fault::Status(401))];
    scratch.refuses("--out out", &["gated or private", "renew the token in elsewhere"]);
    hub.state().requests.clear();
    scratch.environment.extend([("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into()), ("HF_TOKEN", "unused".into())]);
    assert_eq!(tokens(&scratch).0, [""]);
}

/// A proxy that speaks both SOCKS 5 and CONNECT, and leads only to `hub`. It reports how it was greeted.
fn proxy(hub: &MockHub) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, target) = (listener.local_addr().unwrap().to_string(), hub.endpoint.replace("http://", ""));
    let (report, greetings) = mpsc::channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(client.try_clone().unwrap());
            if reader.fill_buf().unwrap()[0] == 5 {
                let _ = report.send("socks".into());
                reader.consume(reader.buffer().len());
                client.write_all(&[5, 0]).unwrap();
                reader.read_exact(&mut [0; 10]).unwrap();
                client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            } else {
                let _ = report
                    .send(reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect());
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            }
            let mut server = TcpStream::connect(&target).unwrap();
            let mut upstream = server.try_clone().unwrap();
            thread::spawn(move || io::copy(&mut reader, &mut upstream));
            let _ = io::copy(&mut server, &mut client);
        }
    });
    (address, greetings)
}

#[test]
fn a_proxy_is_never_bypassed_unasked() {
    let (mut scratch, hub) = setting();
    let (address, greetings) = proxy(&hub);
    let greeting = |scratch: &Scratch| {
        scratch.run("--dry-run");
        greetings.try_iter().last().unwrap_or_default()
    };
    scratch.environment.insert("all_proxy", format!("socks5://{address}"));
    assert_eq!(greeting(&scratch), "socks");
    scratch.environment.insert("http_proxy", format!("http://me:p%40ss@{address}"));
    assert_mentions(&greeting(&scratch), &["CONNECT", "bWU6cEBzcw=="]);
    scratch.environment.insert("no_proxy", "example.com, 127.0.0.0/8".into());
    assert_eq!(greeting(&scratch), "");
    scratch.environment.retain(|name, _| !name.ends_with("_proxy"));
    scratch.environment.insert("all_proxy", format!("gopher://{address}"));
    scratch.refuses("--dry-run", &["names no proxy", "socks5://"]);
}

#[test]
fn a_new_commit_fetches_only_what_changed_even_without_links() {
    let (scratch, hub) = setting();
    scratch.run("--out first");
    // As on Windows: the snapshot holds the files themselves.
    let snapshot = format!("{CACHE}/snapshots/{COMMIT}");
    let files = scratch.tree(&snapshot);
    scratch.remove(&snapshot);
    scratch.remove(&format!("{CACHE}/blobs"));
    files.iter().for_each(|(name, bytes)| scratch.write(&format!("{snapshot}/{name}"), bytes));

    hub.fetched();
    hub.state().commits += 1;
    *hub.state().files.get_mut(WEIGHTS).unwrap().last_mut().unwrap() ^= 1;
    scratch.run("--out second");
    assert_eq!(hub.fetched(), [WEIGHTS]);
}
