//! A job's options, and what can be had of it.

use std::io::{BufRead, BufReader, Read};

use m3_model::Component;
use m3_test_support::common::*;
use m3_test_support::server::*;
use serde_json::{Value, json};

#[test]
fn each_field_does_what_the_option_of_its_name_does() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    for (index, fields) in [
        json!({"takes": 2, "prefix_frames": 3, "ar_guidance": 3, "top_k": 7, "noise_seed": 8, "format": "mp3"}),
        json!({"variant": "f32", "precision": "exact", "format": "flac", "sample_format": "s24", "normalize": -6}),
        json!({"min_duration": 0.5, "steps": 5, "shift": 2, "guidance": 3, "uncond_interval": 3, "hop_frames": 50}),
        json!({"preset": "draft", "steps": 3}),
    ]
    .into_iter()
    .enumerate()
    {
        let option =
            |(name, value): (&String, &Value)| format!("--{}={value} ", name.replace('_', "-")).replace('"', "");
        folder.run(&format!("--out-dir {index} {}", String::from_iter(fields.as_object().unwrap().iter().map(option))));
        let (job, take) = (server.submit(&song(fields.clone())), fields["takes"].as_u64().unwrap_or(1) as usize);
        let name = |extension: &str| format!("{index}/take_{take:02}.{extension}");
        assert!(server.audio(&job, take) == folder.read(&name(fields["format"].as_str().unwrap_or("wav"))), "{fields}");
        assert_eq!(server.get(&format!("{job}/takes/{take}/recipe")).json(), folder.json(&name("json")));
    }
}

#[test]
fn every_option_of_a_song_is_a_field_and_is_described() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let names = |object: &Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
    let fields = names(&server.get(&server.submit(&song(json!({})))).json()["request"]);
    assert_eq!(fields, names(&server.get("/openapi.json").json()["components"]["schemas"]["Submission"]["properties"]));

    let help = String::from_utf8(ends_with(0, &mut folder.bare("--help")).stdout).unwrap();
    let options = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let mut others = Vec::from_iter(options.filter(|option| !fields.contains(&option.replace('-', "_"))));
    others.sort();
    // These name files, belong to the server, have routes of their own, or are `lora: []` and `tags: false`.
    let expected = "backend caption-file demo device dry-run flow-device force lyrics-file memory-limit metrics \
                    model no-lora no-tags out out-dir overwrite print-prompt profile threads trace";
    assert_eq!(others.join(" "), expected);
}

#[test]
fn a_take_can_be_replayed_and_continued() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let first = server.submit(&song(json!({"takes": 2, "lyrics": null, "instrumental": true, "variant": "q4_0"})));
    let (audio, recipe) = (server.audio(&first, 2), server.get(&format!("{first}/takes/2/recipe")));
    let source = json!({"job": server.get(&first).json()["id"], "take": 2});
    for source in [&source, &json!({"recipe": recipe.json()})] {
        assert!(server.audio(&server.submit(&json!({"replay": source})), 1) == audio);
    }
    folder.write("first.json", recipe.bytes);
    folder.run("--continue first.json --prefix-frames 4 --seed 9 --duration 0.6 --caption jazz --out next.wav");
    let next = json!({"continue": source, "prefix_frames": 4, "seed": 9, "duration": 0.6, "caption": "jazz"});
    assert!(server.audio(&server.submit(&next), 1) == folder.read("next.wav"));
    server.post("/v1/jobs", &json!({"continue": source, "prefix_frames": 11})).refuses(400, "prefix_frames is 11");
    server.post("/v1/jobs", &json!({"replay": source, "seed": 1})).refuses(400, "replay cannot go with");
}

#[test]
fn a_bad_job_is_refused_with_the_fields_name() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    for (fields, status, words) in [
        (json!({"caption": null}), 400, "the caption is empty"),
        (json!({"lyrics": ""}), 400, "use instrumental"),
        (json!({"instrumental": true}), 400, "not both"),
        (json!({"top_k": 0}), 400, "top_k is 0"),
        (json!({"takes": 1u64 << 60}), 400, "takes is"),
        (json!({"guidance": 1e300}), 400, "guidance"),
        (json!({"steps": "2"}), 400, "steps: invalid type"),
        (json!({"prefix_frames": 2}), 400, "several takes"),
        (json!({"normalize": 3}), 400, "normalize"),
        (json!({"format": "flac", "sample_format": "f32"}), 400, "sample_format"),
        (json!({"format": "../wav"}), 400, "format must be one of"),
        (json!({"variant": "../f32"}), 400, "variant must be one of: q4_0-slim, f32, q4_0"),
        (json!({"out": "a.wav"}), 400, "unknown field `out`"),
        (json!({"continue": "song.json"}), 400, "continue: invalid type"),
        (json!({"continue": {}}), 400, "either a job"),
        (json!({"continue": {"job": ".."}}), 404, "no such job"),
        (json!({"continue": {"recipe": {}}}), 400, "not a recipe"),
    ] {
        server.post("/v1/jobs", &song(fields)).refuses(status, words);
    }
    server.get("/v1/jobs?limit=0").refuses(400, "limit");
    server.get("/v1/jobs/..%2F..%2Flog/takes/1/audio").refuses(404, "no such job");
    assert_eq!(job_folders(&folder), 0);
}

#[test]
fn events_and_audio_come_while_a_job_runs_and_a_cancel_breaks_the_audio_off() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let job = server.submit(&endless());
    let open = |path: &str| server.open("GET", &format!("{job}/{path}"), &[], "").into_body().into_reader();
    let lines = BufReader::new(open("events")).lines().map(Result::unwrap);
    let mut events = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let (mut audio, mut start) = (open("takes/1/audio"), [0; 100_000]);

    audio.read_exact(&mut start).unwrap();
    let event = events.find(|event| event["takes"][0]["seconds"].as_f64() > Some(0.0)).unwrap();
    assert!(start.starts_with(b"RIFF") && event["status"] == "running");
    assert!(
        event["progress"]["compose"]["done"].as_u64() > Some(200)
            && event["progress"]["compose"]["seconds_left"].is_f64()
    );
    assert!(!server.get(&format!("{job}/takes/1/waveform")).bytes.is_empty());

    assert_eq!(server.cancel(&job)["status"], "cancelled");
    assert_eq!(events.last().unwrap()["status"], "cancelled");
    audio.read_to_end(&mut Vec::new()).unwrap_err();
    server.get(&format!("{job}/takes/1/audio")).refuses(409, "before this take was whole");
    assert!(server.get(&format!("{job}/takes/1/recipe")).json()["codes"].as_array().unwrap().len() > 200);
}

#[test]
fn a_finished_take_is_served_in_ranges() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let job = server.submit(&song(json!({})));
    let whole = server.audio(&job, 1);
    let (len, part) =
        (whole.len(), |range| server.send("GET", &format!("{job}/takes/1/audio"), &[("range", range)], ""));
    for (range, bytes) in [
        ("bytes=0-1", 0..2),
        ("bytes=7-", 7..len),
        ("bytes=-9", len - 9..len),
        ("bytes=5-9999999", 5..len),
        ("bytes=-9999999", 0..len),
    ] {
        let answer = part(range).is(206);
        assert_eq!(answer.header("content-range"), format!("bytes {}-{}/{len}", bytes.start, bytes.end - 1));
        assert!(answer.bytes == whole[bytes], "{range}");
    }
    assert_eq!(part("bytes=9999999-").is(416).header("content-range"), format!("bytes */{len}"));
    part("bytes=-0").is(416);
    assert!(["bytes=0-1,4-5", "bytes=5-1", "lines=1-2"].into_iter().all(|range| part(range).is(200).bytes == whole));
    for take in ["0", "2", "x"] {
        server.get(&format!("{job}/takes/{take}/audio")).refuses(404, "from 1 to 1");
    }
}

#[test]
fn jobs_are_listed_newest_first_and_deleted_in_any_state() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let done = server.submit(&song(json!({})));
    server.wait(&done, "done");
    assert_eq!(server.cancel(&done)["status"], "done");
    let (running, queued) = (server.occupy(), server.submit(&song(json!({}))));

    let page = server.get("/v1/jobs?limit=2").json();
    let rest = server.get(&format!("/v1/jobs?before={}", page["data"][1]["id"].as_str().unwrap())).json();
    assert_eq!(
        [&page["data"][0], &page["data"][1], &rest["data"][0]].map(|job| &job["status"]),
        ["queued", "running", "done"]
    );
    assert_eq!([&page["has_more"], &rest["has_more"]], [true, false]);
    for job in [queued, running, done] {
        server.send("DELETE", &job, &[], "").is(204);
        server.get(&job).refuses(404, "no such job");
    }
    until(|| (job_folders(&folder) == 0).then_some(()));
}

#[test]
fn failed_jobs_leave_the_server_healthy() {
    // Of three variants, one is sound, one has a NaN in its language model, and one loses a file.
    let folder = Folder::new();
    convert(
        &PACKAGE.with_file_name("checkpoint"),
        &folder.path("package"),
        &[("f32", false), ("q8_0", false), ("q4_0", true)],
    );
    let mut bytes = folder.read("package/language_model_f32.gguf");
    let norm = weights("f32").tensor(Component::LanguageModel, "model.norm.weight").unwrap();
    let at = bytes.windows(norm.bytes().len()).position(|window| window == norm.bytes()).unwrap();
    bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    folder.write("package/language_model_f32.gguf", bytes);
    let server = Server::start(&folder, "--model package");
    std::fs::remove_file(folder.path("package/language_model_q8_0.gguf")).unwrap();

    let before = server.audio(&server.submit(&song(json!({}))), 1);
    for (variant, words) in [("f32", "non-finite"), ("q8_0", "language_model_q8_0.gguf")] {
        let job = server.wait(&server.submit(&song(json!({"variant": variant}))), "failed");
        assert!(job["error"].as_str().unwrap().contains(words), "{job}");
        assert!(server.audio(&server.submit(&song(json!({}))), 1) == before);
    }
    assert_eq!(server.get("/health").is(200).json()["status"], "ready");
}
