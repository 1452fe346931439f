//! What a batch does again when its lines, or the files that they name, have changed.

use std::fs;

use m3_test_support::adapters;
use m3_test_support::common::*;
use serde_json::{Value, json};

use crate::batch_command::{answers, counts, line, only, write_lines};

/// What a dry run says of each line. It must write nothing, and agree with the run that follows.
#[track_caller]
fn run(folder: &Folder, lines: &[Value], words: &str) -> (String, Vec<Value>) {
    write_lines(folder, lines);
    let before = folder.names();
    let plans = only("plan", &answers(0, folder, &format!("in.jsonl --dry-run {words}")));
    assert_eq!(folder.names(), before);
    let said = answers(0, folder, &format!("in.jsonl {words}"));
    assert!(
        only("done", &said)
            .iter()
            .zip(&plans)
            .all(|(done, plan)| (done["skipped"] == true) == (plan["action"] == "skip"))
    );
    (Vec::from_iter(plans.iter().map(|plan| plan["action"].as_str().unwrap())).join(" "), said)
}

#[test]
fn tags_level_format_and_name_keep_the_performance_and_give_the_command_lines_file() {
    let folder = Folder::new();
    assert_eq!(run(&folder, &[line(json!({"title": "Tpyo", "out": "a.flac"}))], "").0, "make");
    let first = folder.json("a.json");
    for (fields, words, needs_the_model) in [
        (json!({"title": "Typo", "out": "a.flac"}), "--title Typo", false),
        (json!({"title": "Typo", "out": "b.wav"}), "--title Typo", false),
        (json!({"loudness": -20, "out": "b.wav"}), "--loudness -20", true),
        (json!({"out": "b.mp3"}), "", true),
        (json!({"tag": ["genre=Folk"], "out": "b.mp3"}), "--tag genre=Folk", false),
        (json!({"format": "opus"}), "", true),
    ] {
        let lines = [line(fields)];
        let (action, said) = run(&folder, &lines, "");
        assert_eq!((&*action, !only("progress", &said).is_empty()), ("rewrite", needs_the_model), "{}", lines[0]);
        let take = &only("done", &said)[0]["takes"][0];
        let audio = take["audio"].as_str().unwrap();
        assert_eq!(folder.json(take["recipe"].as_str().unwrap())["codes"], first["codes"]);
        let alone = format!("alone.{}", audio.rsplit('.').next().unwrap());
        folder.run(&format!("--seed {} {words} --out {alone}", first["seed"]));
        assert!(folder.read(audio) == folder.read(&alone), "{}", lines[0]);
        assert_eq!(run(&folder, &lines, "").0, "skip");
    }
}

#[test]
fn a_line_that_is_added_is_a_new_song_even_if_it_differs_only_in_its_name() {
    let folder = Folder::new();
    let named = |name: &str| line(json!({"out": name}));
    run(&folder, &[named("a.wav")], "");
    assert_eq!(run(&folder, &[named("b.wav")], "").0, "rewrite");
    // a.wav is still there, and is b's song.
    assert_eq!(run(&folder, &[named("c.wav"), named("b.wav")], "").0, "make skip");
    assert_eq!(run(&folder, &[line(json!({"out": "d.wav", "id": 4}))], "").0, "make");
}

#[test]
fn lines_keep_their_own_songs_when_all_are_changed_at_once() {
    let folder = Folder::new();
    let seeds = |lines: &[Value], actions: &str| {
        let (planned, said) = run(&folder, lines, "");
        assert_eq!(planned, actions);
        let mut done = only("done", &said);
        done.sort_by_key(|done| done["line"].as_u64());
        Vec::from_iter(done.iter().map(|done| done["takes"][0]["seed"].clone()))
    };
    let titled = |titles: [&str; 3], artist| titles.map(|title| line(json!({"title": title, "artist": artist})));
    let first = seeds(&titled(["One", "Two", "Three"], "A"), "make make make");
    assert_eq!(seeds(&titled(["One", "Two", "Three"], "B"), "rewrite rewrite rewrite"), first);
    assert_eq!(seeds(&titled(["Uno", "Two", "Three"], "C"), "rewrite rewrite rewrite"), first);

    let named = |[a, b]: [&str; 2]| [line(json!({"top_k": 30, "out": a})), line(json!({"top_k": 40, "out": b}))];
    let first = seeds(&named(["1.wav", "2.wav"]), "make make");
    assert_eq!(seeds(&named(["2.wav", "1.wav"]), "rewrite rewrite"), first);

    let takes = |takes, lora: &str| {
        adapters::write(&folder.path(lora), 0.5, false);
        [line(json!({"takes": takes, "lora": [lora], "out": "t.wav"}))]
    };
    let first = seeds(&takes(2, "a.safetensors"), "make");
    assert_eq!(seeds(&takes(2, "b.safetensors"), "skip"), first);
    assert_eq!(seeds(&takes(3, "b.safetensors"), "make"), first);
}

#[test]
fn a_new_level_is_rendered_with_the_weights_that_made_the_song() {
    let folder = Folder::new();
    let [made, other] = ["q8_0", "q4_0"].map(|name| format!("--model both --variant {name}"));
    for name in ["q8_0", "q4_0"] {
        let mut convert = std::process::Command::new(env!("CARGO_BIN_EXE_m3-convert"));
        ends_with(0, convert.args(["--demo", "--type", name, "--out"]).arg(folder.path("both")));
    }
    let variant = |fields: Value, words: &str| {
        run(&folder, &[line(fields)], words);
        folder.json("a.json")["variant"].as_str().unwrap().to_owned()
    };
    assert_eq!(variant(json!({"out": "a.wav"}), &made), "q8_0");
    assert_eq!(variant(json!({"out": "a.wav", "loudness": -20}), "--model both"), "q8_0");
    assert_eq!(variant(json!({"out": "a.wav", "loudness": -21}), &other), "q4_0");
}

#[test]
fn a_change_in_what_a_line_reads_is_never_skipped() {
    let folder = Folder::new();
    adapters::write(&folder.path("warm.safetensors"), 0.5, false);
    folder.run("--out source.wav");
    let lines = [
        line(json!({"lora": ["warm.safetensors"], "out": "a.wav"})),
        json!({"replay": "source.json", "out": "b.wav"}),
        json!({"replay": "b.json", "out": "c.wav"}),
    ];
    assert_eq!(run(&folder, &lines, "").0, "make make make");
    assert_eq!(run(&folder, &lines, "").0, "skip skip skip");
    adapters::write(&folder.path("warm.safetensors"), 0.6, false);
    assert_eq!(run(&folder, &lines, "").0, "make skip skip");
    for (words, action) in [
        ("--noise-seed 9", "make"),
        ("--noise-seed 9 --normalize", "rewrite"),
        ("--noise-seed 9 --normalize --title T", "rewrite"),
    ] {
        folder.run(&format!("{words} --out source.wav"));
        assert_eq!(run(&folder, &lines, "").0, format!("skip {action} {action}"), "{words}");
        assert!(folder.read("c.wav") == folder.read("source.wav"), "{words}");
    }
    write_lines(&folder, &[line(json!({"out": "a.wav"}))]);
    assert_eq!(only("plan", &answers(0, &folder, "in.jsonl --dry-run"))[0]["replaces"], json!(["a.wav", "a.json"]));
}

#[test]
fn speech_keeps_its_pieces_and_its_redos() {
    let folder = Folder::new();
    let speak = |fields: Value| {
        run(&folder, &[m3_test_support::server::with(json!({"text": "Hello there."}), fields)], "--demo --speech").0
    };
    let takes = |name| String::from_utf8(folder.read(name)).unwrap().matches("{\"take\"").count();
    assert_eq!(speak(json!({"out": "a.wav"})), "make");
    says(0, folder.bare("speak --backend cpu --out a.wav --redo 1"));
    let redone = folder.read("a.wav");
    assert_eq!(speak(json!({"out": "a.wav"})), "skip");
    folder.write("a.wav", &redone[..redone.len() / 2]);
    assert!(speak(json!({"out": "a.wav"})) == "rewrite" && folder.read("a.wav") == redone);
    assert_eq!(speak(json!({"out": "a.wav", "title": "T"})), "rewrite");
    assert_eq!(speak(json!({"out": "b.flac", "speed": 2})), "rewrite");
    assert_eq!([takes("a.wav.jsonl"), takes("b.flac.jsonl")], [2, 2]);
}

/// The sample is never made again. It has recipes of songs in format 3, and of speech in format 1.
#[test]
fn what_an_earlier_release_finished_is_skipped_and_keeps_its_performance() {
    let folder = Folder::new();
    for file in m3_files::list(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/run/finished-batch").as_ref()).unwrap() {
        fs::copy(&file, folder.path(&m3_files::name_of(&file))).unwrap();
    }
    assert_eq!(counts(&answers(0, &folder, "songs.jsonl --demo")), [0, 3, 0]);
    assert_eq!(counts(&answers(0, &folder, "speech.jsonl --demo --speech")), [0, 1, 0]);
    let codes = folder.json("titled.json")["codes"].clone();
    folder.write("songs.jsonl", String::from_utf8(folder.read("songs.jsonl")).unwrap().replace("Tpyo", "Typo"));
    answers(0, &folder, "songs.jsonl --demo");
    assert_eq!(
        (&folder.json("titled.json")["codes"], &folder.json("titled.json")["tags"]["title"]),
        (&codes, &json!("Typo"))
    );
}
