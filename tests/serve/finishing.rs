//! From a take to a finished song, as jobs.

use base64::prelude::{BASE64_STANDARD, Engine};
use m3::audio::Tags;
use m3_test_support::common::{Folder, PACKAGE, contains, convert};
use m3_test_support::server::*;
use m3_test_support::{adapters, editing};
use serde_json::{Value, json};

const COVER: &[u8] = include_bytes!("../run/cover.png");

fn id(job: &str) -> &str {
    job.rsplit('/').next().unwrap()
}

fn patch(server: &Server, path: &str, body: Value) -> Answer {
    server.send("PATCH", path, &[], &body.to_string())
}

#[test]
fn edits_adapters_and_finished_files_are_the_command_lines() {
    let folder = Folder::new();
    convert(&PACKAGE, &folder.path("own"), &[("f32", false)]);
    editing::add_heads(&folder.path("own"), &[(1, 0)]);
    std::fs::create_dir(folder.path("loras")).unwrap();
    folder.write("cover.png", COVER);
    let server = Server::start(&folder, "--model own --adapters loras");
    adapters::write(&folder.path("loras/warm.safetensors"), 0.3, false);
    let model = &server.get("/v1/models").json()["data"][0];
    assert!(model["adapters"] == json!(["warm"]) && model["lrc"] == true);

    let cover = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(COVER));
    let first = server.submit(&song(json!({
        "duration": "0:02", "lora": ["warm:0.5:1"], "lrc": true, "loudness": -16, "sample_rate": 48000, "title": "雨",
        "cover": cover
    })));
    let words = "--duration 2 --lora loras/warm.safetensors:0.5:1 --lrc --loudness -16 --sample-rate 48000";
    folder.run(&format!("--model own {words} --title 雨 --cover cover.png --out a.wav"));
    assert!(server.audio(&first, 1) == folder.read("a.wav"));
    assert_eq!(server.get(&format!("{first}/takes/1/lrc")).bytes, folder.read("a.lrc"));
    assert_eq!(server.get(&format!("{first}/cover")).bytes, COVER);

    let source = json!({"job": id(&first)});
    let replaced =
        server.submit(&json!({"replace": source, "from": "0:00.4", "to": 1, "seed": 9, "takes": 2, "lyrics": "oh"}));
    folder.run("--model own --replace a.json --from 0.4 --to 1 --seed 9 --takes 2 --lyrics oh --out-dir best");
    assert!(server.audio(&replaced, 2) == folder.read("best/take_02.wav"));
    assert_eq!(server.get(&replaced).json()["takes"][1]["seed"], folder.json("best/take_02.json")["seed"]);
    let longer = server.submit(&json!({"continue": source, "from": 1, "extend": 2, "seed": 9}));
    folder.run("--model own --continue a.json --from 1 --extend 2 --seed 9 --out c.wav");
    assert!(server.audio(&longer, 1) == folder.read("c.wav"));

    // Neither a name nor a recipe can reach a file outside the folder.
    adapters::write(&folder.path("outside.safetensors"), 0.3, false);
    let mut recipe = folder.json("a.json");
    recipe["adapters"][0]["path"] = json!(folder.path("outside.safetensors"));
    for body in [song(json!({"lora": ["../outside.safetensors"]})), json!({"replay": {"recipe": recipe}})] {
        server.post("/v1/jobs", &body).refuses(400, "no adapter `outside`; the server has: warm");
    }
    for (body, words) in [
        (json!({"continue": source, "duration": 2}), "leaves nothing to add"),
        (json!({"replace": source, "from": "1:5", "to": 2}), "from: give seconds"),
        (json!({"replace": source, "continue": source}), "cannot go with"),
        (song(json!({"cover": "cover.png"})), "data:image"),
        (song(json!({"lyrics": "[solo]", "lrc": true})), "no words to sync"),
    ] {
        server.post("/v1/jobs", &body).refuses(400, words);
    }
}

#[test]
fn titles_and_favourites_last_and_can_be_searched_and_exported() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    server.post("/v1/jobs", &song(json!({"lrc": true}))).refuses(400, "none that are known");
    let [rain, sun] = ["Rain on the roof", "sun"]
        .map(|words| server.submit(&song(json!({"lyrics": words, "takes": 2, "duration": 1}))));
    let audio = server.audio(&sun, 2);
    patch(&server, &sun, json!({"title": "Été"})).is(200);
    patch(&server, &format!("{rain}/takes/2"), json!({"favourite": true})).is(200);
    patch(&server, &sun, json!({"title": "a\nb"})).refuses(400, "one line");
    patch(&server, &sun, json!({"status": "queued"})).refuses(400, "unknown field");
    drop(server);

    let server = Server::start(&folder, "");
    for (query, job) in [("q=%C3%A9T%C3%89", &sun), ("q=ROOF+rain", &rain), ("favourite=true&q=folk", &rain)] {
        let found = server.get(&format!("/v1/jobs?{query}")).json();
        assert!(found["data"].as_array().unwrap().iter().map(|it| &it["id"]).eq([id(job)]), "{query}");
    }
    assert!(server.audio(&sun, 2) == audio);
    let export = format!("{sun}/takes/2/export");
    folder.write(
        "out.flac",
        server.post(&export, &json!({"format": "flac", "loudness": -18, "artist": "Me"})).is(200).bytes,
    );
    let tags = Tags::read(folder.path("out.flac")).unwrap();
    assert_eq!([tags.title, tags.artist, tags.lyrics].map(Option::unwrap), ["Été", "Me", "sun"]);
    let titled = server.submit(&song(json!({"title": "Old"})));
    server.audio(&titled, 1);
    patch(&server, &titled, json!({"title": null})).is(200);
    folder.write("export.wav", server.post(&format!("{titled}/takes/1/export"), &json!({})).is(200).bytes);
    folder.write("replay.wav", server.audio(&server.submit(&json!({"replay": {"job": id(&titled)}})), 1));
    assert!(["export.wav", "replay.wav"].iter().all(|name| Tags::read(folder.path(name)).unwrap().title.is_none()));
    server.post(&export, &json!({"steps": 3})).refuses(400, "unknown field `steps`");
}

#[test]
fn a_cancelled_job_can_be_tried_again_after_its_source_is_gone() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let first = server.submit(&song(json!({})));
    let audio = server.audio(&first, 1);
    server.post(&format!("{first}/retry"), &json!({})).refuses(409, "failed or was cancelled");
    let busy = server.occupy();
    until(|| server.get(&busy).json()["outlook"]["made"].as_f64().filter(|&made| made > 0.0));
    let replay = server.submit(&json!({"replay": {"job": id(&first)}}));
    server.cancel(&replay);
    server.cancel(&busy);
    server.send("DELETE", &first, &[], "").is(204);
    let again = server.post(&format!("{replay}/retry"), &json!({})).is(202);
    assert!(server.audio(again.header("location"), 1) == audio);
}

/// The sample is never made again: every later m3 must read it.
#[test]
fn a_job_of_format_3_still_runs() {
    let folder = Folder::new();
    std::fs::create_dir_all(folder.path("songs/01900000000000000001")).unwrap();
    folder.write("songs/01900000000000000001/job.json", include_str!("job-format-3.json"));
    folder.write("a.flac", Server::start(&folder, "").audio("/v1/jobs/01900000000000000001", 1));
    assert_eq!(Tags::read(folder.path("a.flac")).unwrap().more, [("GENRE".into(), "Folk".into())]);
}

#[cfg(unix)]
#[test]
fn exports_that_never_end_hold_up_no_other_request() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let job = server.submit(&song(json!({})));
    server.audio(&job, 1);
    // Reading a pipe that nobody writes to takes for ever.
    let audio = folder.path(&format!("songs/{}/take_01.wav", id(&job)));
    std::fs::remove_file(&audio).unwrap();
    nix::unistd::mkfifo(&audio, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _exports = [(); 12].map(|()| server.call(&format!("{job}/takes/1/export"), &json!({"format": "mp3"})));
    for _ in 0..5 {
        server.audio(&server.submit(&song(json!({}))), 1);
    }
}

#[test]
fn a_job_keeps_the_whole_lyrics_of_a_part_and_a_caption_comes_from_fields() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let caption = server.post("/v1/caption", &json!({"genre": "folk", "bpm": 84, "key": ""})).is(200).json();
    assert_eq!(caption, json!({"caption": "Global Metadata\nBasic Attributes: bpm is 84. Folk."}));
    server.post("/v1/caption", &json!({"genre": "folk", "tempo": 84})).refuses(400, "tempo");

    let first = server.submit(&song(json!({"lyrics": "[verse]\na\n[chorus]\nb\n[verse]\nc", "duration": 1})));
    server.wait(&first, "done");
    let edit = json!({"replace": {"job": id(&first)}, "from": 0.2, "to": 0.4, "lyrics": "d", "candidates": 1});
    server.post("/v1/jobs", &edit).refuses(400, "verse:2");
    let edited = server.submit(&with(edit, json!({"section": "verse:2"})));
    let edited = server.wait(&edited, "done");
    contains(&edited["notices"].to_string(), "take the place of verse:2");
    assert_eq!(edited["request"]["lyrics"], "[verse]\na\n[chorus]\nb\n[verse]\nd");
}

fn listed(server: &Server, query: &str) -> Vec<String> {
    let found = server.get(&format!("/v1/jobs?{query}")).is(200).json();
    found["data"].as_array().unwrap().iter().map(|it| format!("/v1/jobs/{}", it["id"].as_str().unwrap())).collect()
}

#[test]
fn a_search_ignores_accents_and_keeps_phrases() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let jobs = ["Café  rain\non the roof", "the cafe\u{301} roof isn’t on rain", "ガラス ΕΡΩΣ Søren"]
        .map(|lyrics| server.submit(&song(json!({"lyrics": lyrics}))));
    for (query, found) in [
        ("cafe", &[1, 0][..]),
        ("CAF%C3%89", &[1, 0]),
        ("%22rain+on+the%22", &[0]),
        ("folk+%E2%80%9Con+rain%E2%80%9D", &[1]),
        ("%22on+the", &[0]),
        ("isn't", &[1]),
        ("%22%22", &[2, 1, 0]),
        ("%EF%BD%B6%EF%BE%9E", &[2]),
        ("%E3%82%AB", &[]),
        ("%CE%B5%CF%81%CF%89%CF%82+soren", &[2]),
    ] {
        assert!(listed(&server, &format!("q={query}")).iter().eq(found.iter().map(|&it| &jobs[it])), "{query}");
    }
}

#[test]
fn versions_stay_together_and_the_trash_keeps_a_job_whole() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let cover = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(COVER));
    let [first, other] = [(); 2].map(|()| server.submit(&song(json!({"cover": cover, "sample_rate": 48000}))));
    let audio = server.audio(&first, 1);
    let second = server.submit(&json!({"replay": {"job": id(&first)}}));
    server.audio(&second, 1);
    let third = server.submit(&json!({"replay": {"job": id(&second)}, "inherit": false}));
    server.get(&format!("{second}/cover")).is(200);
    server.get(&format!("{third}/cover")).is(404);
    server.audio(&third, 1);
    let rates = [&second, &third].map(|job| server.get(&format!("{job}/takes/1/recipe")).json()["sample_rate"].clone());
    assert_eq!(rates, [json!(48000), Value::Null]);
    server.send("DELETE", &second, &[], "").is(204);
    patch(&server, &first, json!({"trashed": true})).is(200);
    drop(server);

    let server = Server::start(&folder, "");
    assert_eq!(listed(&server, ""), [&*third, &*other]);
    assert_eq!(listed(&server, "trashed=true"), [&*first]);
    patch(&server, &first, json!({"trashed": false})).is(200);
    assert_eq!(listed(&server, &format!("song=x,{}", id(&first))), [&*third, &*first]);
    assert!(server.audio(&first, 1) == audio);
}

#[test]
fn a_job_that_is_sent_again_with_its_key_is_made_once() {
    let folder = Folder::new();
    let send = |server: &Server, key, lyrics| {
        let body = song(json!({"lyrics": lyrics})).to_string();
        server.send("POST", "/v1/jobs", &[("idempotency-key", key)], &body).is(202).header("location").to_owned()
    };
    let server = Server::start(&folder, "");
    let first = send(&server, "a", "la");
    assert!(send(&server, "b", "la") != first && send(&server, "a", "oh") != first);
    drop(server);
    let server = Server::start(&folder, "");
    assert!(send(&server, "a", "la") == first && job_folders(&folder) == 3);
    patch(&server, &first, json!({"trashed": true})).is(200);
    assert!(send(&server, "a", "la") != first);
}

#[test]
fn a_download_has_the_new_title_and_all_else_as_it_was() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let cover = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(COVER));
    for format in ["wav", "flac", "mp3", "opus", "aac", "m4a"] {
        let fields = json!({"format": format, "title": "Old", "artist": "Zoë", "cover": cover, "duration": 1});
        let job = server.submit(&song(with(fields, json!({"loudness": -20, "tag": ["MOOD=calm", "OWN=x"]}))));
        server.wait(&job, "done");
        let fetch = |name: &str| {
            let (path, bare) = (folder.path(&format!("{name}.{format}")), folder.path(&format!("{name}-{format}.pcm")));
            std::fs::write(&path, server.get(&format!("{job}/takes/1/download")).is(200).bytes).unwrap();
            let mut samples = m3::audio::Format::default();
            samples.container = m3::audio::Container::Pcm;
            m3::audio::export(&path, &bare, samples, None).unwrap();
            let mut tags = Tags::read(path).unwrap();
            tags.more.sort();
            (tags, std::fs::read(bare).unwrap())
        };
        let (mut tags, samples) = fetch("old");
        assert!(folder.read(&format!("old.{format}")) == server.audio(&job, 1));
        for title in [Some("雨 at night"), None] {
            patch(&server, &job, json!({"title": title})).is(200);
            tags.title = title.map(Into::into);
            let now = fetch("new");
            assert_eq!(now.0, tags, "{format}");
            assert!(!folder.read(&format!("new.{format}")).windows(5).any(|it| it == b"ID3\x04\0"), "{format}");
            assert!(now.1 == samples, "{format}");
        }
        let lufs = server.get(&format!("{job}/takes/1/loudness")).json()["lufs"].as_f64().unwrap();
        // The level is set before the encoder, and on this model's noise AAC adds nearly 1 LU of its own.
        let decoded = folder.path(&format!("{format}-decoded.wav"));
        m3::audio::export(folder.path(&format!("old.{format}")), &decoded, Default::default(), None).unwrap();
        let is_aac = ["aac", "m4a"].contains(&format);
        let expected = if is_aac { m3::audio::loudness(&decoded).unwrap().unwrap() } else { -20.0 };
        assert!((lufs - expected).abs() < 0.5, "{format}: {lufs}");
    }
}
