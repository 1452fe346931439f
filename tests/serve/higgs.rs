//! The speech route and jobs, with Higgs Audio.

use std::fs;
use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use m3_convert::synthetic::higgs as synthetic;
use m3_test_support::checkpoints;
use m3_test_support::common::{Folder, convert, ends_with};
use m3_test_support::server::{SPEECH, Server, until, with};
use serde_json::{Value, json};

pub fn write_package(folder: &Folder) {
    checkpoints::write_higgs_checkpoint(
        &folder.path("checkpoint"),
        &synthetic::tiny_configs(),
        &synthetic::tiny_tokenizer(),
        1,
    )
    .unwrap();
    convert(&folder.path("checkpoint"), &folder.path("package"), &[("q8_0", false)]);
}

fn start(folder: &Folder, words: &str) -> Server {
    write_package(folder);
    Server::start(folder, &format!("--model package {words}"))
}

fn hello(more: Value) -> Value {
    with(json!({"model": "any", "input": "Hello.", "max_new_tokens": 40, "seed": 0}), more)
}

#[test]
fn higgs_answers_with_what_speak_writes() {
    let folder = Folder::new();
    let server = start(&folder, "");
    let speak = |words: &str| {
        let command = format!("speak --model package --backend cpu --text Hello. --max-rows 40 {words}");
        ends_with(0, &mut folder.bare(&command));
        folder.read(words.rsplit(' ').next().unwrap())
    };
    let (plain, answer) = (speak("--seed 0 --out plain.wav"), server.post(SPEECH, &hello(json!({}))).is(200));
    assert_eq!(
        ["content-type", "x-seed", "x-stop-reason"].map(|name| answer.header(name)),
        ["audio/wav", "0", "limit"]
    );
    assert!(answer.bytes == plain);
    for (format, stream, header) in [("wav", true, 44), ("pcm", true, 0), ("pcm", false, 0)] {
        let answer = server.post(SPEECH, &hello(json!({"response_format": format, "stream": stream}))).is(200);
        assert!(answer.header("x-sample-rate") == "24000" && answer.bytes[header..] == plain[44..], "{format}");
    }

    let cloned = speak(
        "--seed 3 --temperature 1.5 --top-k 0 --top-p 0.9 --voice-ref plain.wav --reference-text Hi --keep-voices --out it.flac",
    );
    let url = format!("data:audio/wav;base64,{}", BASE64_STANDARD.encode(plain));
    let options = json!({"seed": 3, "temperature": 1.5, "top_k": -1, "top_p": 0.9, "response_format": "flac"});
    let (bare, wrapped) = (url.split_once(',').unwrap().1, url.replace("A", "A\r\n"));
    let recipe = String::from_utf8(folder.read("it.flac.jsonl")).unwrap();
    let codes = &serde_json::from_str::<Value>(recipe.lines().nth(1).unwrap()).unwrap()["voice"]["codes"];
    for (index, voice) in [
        json!({"ref_audio": url, "ref_text": "Hi"}),
        json!({"ref_audio": wrapped, "reference_text": "Hi", "voice": "any name"}),
        json!({"reference_codes": codes, "reference_text": "Hi", "voice": "Default"}),
        json!({"references": [{"audio_path": url, "text": "Hi"}]}),
        json!({"references": [{"ref_audio": url}], "reference_text": "Hi"}),
        json!({"references": [{"data": bare.trim_end_matches('='), "media_type": "audio/wav", "text": "Hi"}]}),
        json!({"references": [{"vq_codes": codes, "text": "Hi"}]}),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(server.post(SPEECH, &hello(with(options.clone(), voice))).is(200).bytes == cloned, "{index}");
    }
    assert!(server.get("/v1/models").json()["data"][0]["notice"].as_str().unwrap().contains("non-commercial"));
    assert!(fs::metadata(folder.path("songs")).is_err());
}

#[test]
fn higgs_refuses_bad_requests_and_callers_without_the_key() {
    let folder = Folder::new();
    let server = start(&folder, "--api-key k");
    server.get("/health").is(200);
    server.post(SPEECH, &hello(json!({}))).refuses(401, "API key");
    for (fields, words) in [
        (json!({"input": " "}), "empty"),
        (json!({"input": "<|sfx:bang|>"}), "no control tag"),
        (json!({"input": "<|emotion: elation|>Hi"}), "not a control tag"),
        (json!({"voice": "ann"}), "voice must be one of: default, alloy,"),
        (json!({"voice": 7}), "voice must be a name"),
        (json!({"speed": 4.5}), "from 0.25 to 4"),
        (json!({"reference_codes": [[1, 2, 3]]}), "reference_codes: they must be one or more frames, each of 8"),
        (json!({"reference_codes": [[0, 0, 0, 0, 0, 0, 0, 1024]]}), "from 0 to 1023"),
        (json!({"reference_codes": vec![[0; 8]; 2501]}), "over 100 s"),
        (json!({"references": [{"text": "Hi"}]}), "needs its clip"),
        (json!({"max_new_tokens": 3}), "from 16 to 8192"),
        (json!({"ref_audio": "package/NOTICE"}), "opens no path"),
        (json!({"ref_audio": "data:audio/wav;base64,AAAA"}), "not WAV"),
        (json!({"ref_text": "Hi"}), "needs ref_audio"),
        (json!({"response_format": "mp3", "stream": true}), "can be streamed"),
    ] {
        server.send("POST", SPEECH, &[("authorization", "Bearer k")], &hello(fields).to_string()).refuses(400, words);
    }
}

#[test]
fn higgs_has_a_bounded_queue_and_drops_the_work_of_clients_that_go() {
    let folder = Folder::new();
    let server = start(&folder, "--queue 1");
    let endless = hello(json!({"input": "On and on. ".repeat(15_000), "max_new_tokens": 2000, "stream": true}));
    let mut running = server.call(SPEECH, &endless);
    let mut status = [0; 12];
    running.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    let waiting = server.call(SPEECH, &endless);
    server.wait_for_metric("m3_jobs_accepted_total", 2.0);
    server.post(SPEECH, &hello(json!({}))).refuses(429, "full");
    drop((waiting, running));
    server.wait_for_metric("m3_jobs_ended_total{status=\"cancelled\"}", 2.0);
    server.post(SPEECH, &hello(json!({}))).is(200);
}

#[test]
fn short_texts_go_between_the_pieces_of_a_book_and_change_no_byte() {
    let folder = Folder::new();
    let server = Server::start(&folder, "--demo --speech");
    let (book, short) = (json!({"text": "On and on. ".repeat(250), "seed": 1}), hello(json!({"seed": 2})));
    let alone = server.post(SPEECH, &short).is(200).bytes;
    let (whole, shared) = (server.audio(&server.submit(&book), 1), server.submit(&book));
    while server.get(&shared).json()["status"] != "done" {
        assert!(server.post(SPEECH, &short).is(200).bytes == alone);
    }
    assert!(server.audio(&shared, 1) == whole);

    let endless = server.submit(&json!({"text": "On and on. ".repeat(15_000)}));
    server.wait(&endless, "running");
    assert!(server.post(SPEECH, &short).is(200).bytes == alone);
    assert_eq!(server.get(&endless).json()["status"], "running");
    let model = server.get("/v1/models").json()["data"][0].clone();
    for name in [model["id"].as_str().unwrap(), "tts-1"] {
        assert_eq!(server.get(&format!("/v1/models/{name}")).json(), model);
    }
}

#[test]
fn a_job_has_the_options_of_speak_and_outlives_the_server() {
    let folder = Folder::new();
    let server = start(&folder, "");
    let speak = |words: &str| {
        ends_with(0, &mut folder.bare(&format!("speak --model package --backend cpu --text Hello. {words}")))
    };
    speak("--seed 1 --max-rows 40 --out voice.wav");
    let options = "--seed 3 --temperature 1.5 --top-k 9 --top-p 0.9 --max-rows 30 --piece-size 99 --sample-format s24";
    speak(&format!(
        "{options} --precision exact --voice-ref voice.wav --reference-text Hi --metrics m.json --out it.flac"
    ));
    let fields = json!({
        "text": "Hello.", "seed": 3, "temperature": 1.5, "top_k": 9, "top_p": 0.9, "max_rows": 30, "piece_size": 99,
        "sample_format": "s24", "precision": "exact", "format": "flac", "reference_text": "Hi",
        "voice_ref": format!("data:audio/wav;base64,{}", BASE64_STANDARD.encode(folder.read("voice.wav"))),
    });
    let busy = server.submit(&json!({"text": "On and on. ".repeat(15_000)}));
    let job = server.submit(&fields);
    server.send("DELETE", &busy, &[], "").is(204);
    drop(server);

    let server = Server::start(&folder, "--model package");
    assert!(server.audio(&job, 1) == folder.read("it.flac"));
    let done = server.get(&job).json();
    assert_eq!(done["takes"][0]["stop_reason"], folder.json("m.json")["stop_reason"]);
    let described = server.get("/openapi.json").json()["components"]["schemas"]["Submission"]["properties"].clone();
    let names =
        |object: &Value| Vec::from_iter(object.as_object().unwrap().keys().filter(|it| *it != "voice_ref").cloned());
    assert_eq!(names(&done["request"]), names(&described));
    assert_eq!(
        server.post("/v1/prompt", &json!({"text": "One two three. Four five six.", "piece_size": 20})).json()["pieces"]
            [1],
        "Four five six."
    );

    // Another server can share the folder for the speech route, though not for jobs.
    let second = Server::start(&folder, "--model package");
    second.post(SPEECH, &hello(json!({}))).is(200);
    second.post("/v1/jobs", &fields).refuses(500, "another server is using");
}

fn demo(folder: &Folder, words: &str) -> Server {
    let mut command = folder.bare(&format!("serve --backend cpu --port 0 --songs songs --demo {words}"));
    command.env_remove("M3_API_KEY");
    Server::spawn(folder, command)
}

#[test]
fn higgs_serves_voices_by_name_as_speak_does() {
    let folder = Folder::new();
    fs::create_dir(folder.path("voices")).unwrap();
    folder.write("voices/Ann.webm", include_bytes!("../higgs/clips/live.webm"));
    let server = demo(&folder, "--voices voices");
    let listed = || server.get("/v1/audio/voices").json()["voices"].as_array().unwrap().clone();
    assert_eq!(
        listed()[..2],
        [
            json!({"id": "Ann", "name": "Ann", "cloned": true}),
            json!({"id": "default", "name": "default", "cloned": false})
        ]
    );
    folder.write("voices/nova.m4a", include_bytes!("../higgs/clips/aac.m4a"));
    assert_eq!((listed().len(), &listed()[1]["id"]), (15, &json!("nova")));

    for (voice, name, format) in [
        (json!("ann"), "Ann", "opus"),
        (json!({"id": "nova"}), "nova", "aac"),
        (json!("Default"), "default", "mp3"),
        (json!("ann"), "Ann", "m4a"),
    ] {
        let options = format!("--voices voices --voice {name} --speed 1.25 --seed 0 --out it.{format}");
        ends_with(0, &mut folder.bare(&format!("speak --demo --backend cpu --text Hello. {options}")));
        let body = json!({"input": "Hello.", "voice": voice, "seed": 0, "speed": 1.25, "response_format": format, "instructions": "Be kind."});
        let answer = server.post(SPEECH, &body).is(200);
        assert!(
            answer.bytes == folder.read(&format!("it.{format}")) && answer.header("x-ignored") == "instructions",
            "{name}"
        );
    }
    // A chat client sends whatever stands between two stops.
    let pause = server.post(SPEECH, &json!({"input": "---", "voice": "alloy", "response_format": "pcm"})).is(200);
    assert!(pause.bytes == [0; 72_000] && pause.header("x-warning").contains("no words"));
    assert!(server.get("/v1/models").json()["data"][0]["notice"].as_str().unwrap().contains("not speech"));
}

#[test]
fn higgs_sends_events_and_draws_seeds_if_asked() {
    let folder = Folder::new();
    let server = demo(&folder, "--speech --random-seeds");
    let body = |more| with(json!({"input": "Long enough to come in several parts."}), more);
    let [first, second] = [0, 1].map(|_| server.post(SPEECH, &body(json!({}))).is(200));
    let seed: u64 = first.header("x-seed").parse().unwrap();
    assert!(first.bytes != second.bytes && first.bytes == server.post(SPEECH, &body(json!({"seed": seed}))).bytes);

    for format in ["pcm", "mp3"] {
        let ask = |kind| {
            server.post(SPEECH, &body(json!({"seed": seed, "response_format": format, "stream_format": kind}))).is(200)
        };
        let (answer, whole) = (ask("sse"), ask("audio").bytes);
        assert_eq!(answer.header("content-type"), "text/event-stream");
        let text = String::from_utf8(answer.bytes).unwrap();
        let mut events =
            Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok()));
        let done = events.pop().unwrap();
        assert!(events.iter().all(|event| event["type"] == "speech.audio.delta"));
        assert!(
            Vec::from_iter(events.iter().flat_map(|it| BASE64_STANDARD.decode(it["audio"].as_str().unwrap()).unwrap()))
                == whole
        );
        let rows = (first.bytes.len() - 44) / 1920 + 7;
        assert_eq!(
            done,
            json!({"type": "speech.audio.done", "usage": {"input_tokens": 40, "output_tokens": rows, "total_tokens": 40 + rows}})
        );
    }
}

#[test]
fn higgs_jobs_share_a_batch_and_a_book_goes_on_after_a_kill() {
    let folder = Folder::new();
    let server = demo(&folder, "--speech");
    let text = "The keeper climbed the stairs and lit the lamp. ".repeat(70);
    let book = json!({"text": text, "piece_size": 50, "seed": 1, "voice": "sage", "subtitles": "vtt", "title": "Lamp", "loudness": -20});
    let busy = server.submit(&json!({"text": "On and on. ".repeat(15_000)}));
    server.wait(&busy, "running");
    let [job, short] = [&book, &json!({"text": "Hello.", "seed": 2})].map(|fields| server.submit(fields));
    server.cancel(&busy);
    let takes = |server: &Server| {
        String::from_utf8(server.get(&format!("{job}/takes/1/recipe")).bytes).unwrap().matches("{\"take\"").count()
    };
    let hello = server.audio(&short, 1);
    until(|| (takes(&server) >= 8).then_some(()));
    assert_eq!(
        (server.metric("m3_batches_total{size=\"2\"}"), &server.get(&job).json()["status"]),
        (1.0, &json!("running"))
    );
    drop(server);

    let server = demo(&folder, "--speech");
    folder.write("book.txt", text);
    let options = "--piece-size 50 --seed 1 --voice sage --subtitles it.vtt --title Lamp --loudness -20 --out it.wav";
    ends_with(0, &mut folder.bare(&format!("speak --demo --backend cpu --text-file book.txt {options}")));
    assert!(server.audio(&job, 1) == folder.read("it.wav"));
    assert!(server.get(&format!("{job}/takes/1/subtitles")).bytes == folder.read("it.vtt"));
    // Each piece was drawn once, in one run or the other.
    let recipe = String::from_utf8(server.get(&format!("{job}/takes/1/recipe")).bytes).unwrap();
    assert_eq!((takes(&server), recipe.matches("{\"output\"").count()), (70, 2));
    assert!(hello == server.post(SPEECH, &json!({"input": "Hello.", "seed": 2})).bytes);
    assert_eq!(m3::audio::Tags::read(folder.path("it.wav")).unwrap().title.unwrap(), "Lamp");
}

#[test]
fn higgs_a_page_of_html_gives_the_chapters_that_speak_writes() {
    let folder = Folder::new();
    let page = "<html><title>Tab</title><h1>Dusk</h1><p>It shone.<h1>Dawn</h1>";
    folder.write("page.html", page);
    ends_with(0, &mut folder.bare("speak --demo --backend cpu --text-file page.html --seed 1 --out it.flac"));
    let tags = m3::audio::Tags::read(folder.path("it.flac")).unwrap();
    assert!(tags.more.contains(&("CHAPTER002NAME".into(), "Dawn".into())), "{tags:?}");
    let answer = demo(&folder, "--speech").post(SPEECH, &json!({"input": page, "seed": 1, "response_format": "flac"}));
    assert!(answer.is(200).bytes == folder.read("it.flac"));
}

/// The sample is never made again: every later m3 must read it.
#[test]
fn a_speech_job_of_format_1_is_still_run() {
    let folder = Folder::new();
    let id = "01900000000200000003";
    fs::create_dir_all(folder.path(&format!("songs/speech/{id}"))).unwrap();
    folder.write(&format!("songs/speech/{id}/job.json"), include_str!("speech-job-format-1.json"));
    let server = start(&folder, "");
    let expected = server.post(SPEECH, &hello(json!({"seed": 4}))).is(200).bytes;
    assert!(server.audio(&format!("/v1/jobs/{id}"), 1) == expected);
}

#[test]
fn higgs_draws_a_seed_and_keeps_a_clients_voice_only_with_its_job() {
    let folder = Folder::new();
    let server = start(&folder, "");
    let [first, second] = [(); 2].map(|()| server.post(SPEECH, &hello(json!({"seed": null}))).is(200));
    assert!(first.header("x-seed") != second.header("x-seed") && first.bytes != second.bytes);

    let clip = format!("data:audio/wav;base64,{}", BASE64_STANDARD.encode(first.bytes));
    for keeps in [false, true] {
        let job = server.submit(&json!({"text": "Hi.", "max_rows": 20, "voice_ref": clip, "keep_voices": keeps}));
        server.audio(&job, 1);
        let recipe = String::from_utf8(server.get(&format!("{job}/takes/1/recipe")).is(200).bytes).unwrap();
        let voice: Value = recipe.lines().nth(1).unwrap().parse().unwrap();
        assert_eq!([voice["voice"]["codes"].is_array(), voice["voice"]["sha256"].is_null()], [keeps; 2]);
    }
    assert!(!folder.path("cache/m3/voices").exists());
}
