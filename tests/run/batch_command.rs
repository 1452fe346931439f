//! `m3-run batch`, from a file and from another program.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use m3_test_support::common::*;
use serde_json::{Value, json};

/// A short song, as `Folder::command` asks for it, with these fields as well.
pub fn line(fields: Value) -> Value {
    let mut line = json!({"caption": "folk", "lyrics": "la", "duration": 0.4, "steps": 2});
    line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    line
}

pub fn write_lines(folder: &Folder, lines: &[Value]) {
    folder.write("in.jsonl", String::from_iter(lines.iter().map(|line| format!("{line}\n"))));
}

fn batch(folder: &Folder, words: &str) -> Command {
    let mut command = folder.bare(&format!("batch --backend cpu {words}"));
    if !words.contains("--demo") && !words.contains("--model") {
        command.arg("--model").arg(&*PACKAGE);
    }
    command
}

/// Every line of standard output must be JSON.
#[track_caller]
pub fn answers(status: i32, folder: &Folder, words: &str) -> Vec<Value> {
    let stdout = String::from_utf8(ends_with(status, &mut batch(folder, words)).stdout).unwrap();
    stdout.lines().map(|line| line.parse().unwrap()).collect()
}

pub fn only(event: &str, answers: &[Value]) -> Vec<Value> {
    let mut found = Vec::from_iter(answers.iter().filter(|answer| answer["event"] == event).cloned());
    found.sort_by_key(|answer| answer["line"].as_u64());
    found
}

/// Made, skipped and failed.
pub fn counts(answers: &[Value]) -> [u64; 3] {
    ["made", "skipped", "failed"].map(|name| answers.last().unwrap()[name].as_u64().unwrap())
}

struct Driven {
    child: Child,
    answers: Box<dyn Iterator<Item = Value>>,
}

impl Driven {
    fn new(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| line.unwrap().parse().unwrap());
        Self { child, answers: Box::new(answers) }
    }

    fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        self.answers.find(wanted).expect("the batch ended first")
    }

    fn ask(&mut self, line: impl AsRef<[u8]>) -> Value {
        self.child.stdin.as_ref().unwrap().write_all(&[line.as_ref(), b"\n"].concat()).unwrap();
        self.until(|answer| answer["event"] == "done" || answer["event"] == "error")
    }
}

#[test]
fn each_line_gives_the_command_lines_file() {
    let folder = Folder::new();
    folder.write("words.txt", "\u{feff}la");
    folder.write("cover.png", include_bytes!("cover.png"));
    write_lines(
        &folder,
        &[
            line(json!({"seed": 5, "out": "a.wav", "id": ["mine", 1]})),
            line(json!({"seed": 6, "out": "ep/b.flac", "title": "B", "cover": "cover.png", "loudness": -20})),
            line(json!({"seed": 5, "takes": 2, "out": "c.wav", "lyrics": null, "lyrics_file": "words.txt"})),
            json!({"continue": "songs/a.json", "extend": 0.2, "seed": 7, "out": "d.wav"}),
            line(json!({"seed": 5, "variant": "f32", "precision": "exact", "out": "e.wav"})),
            json!({"replay": "songs/ep/b.json", "out": "f.flac"}),
        ],
    );
    let said = answers(0, &folder, "in.jsonl --out-dir songs");
    assert_eq!((&said[0]["event"], counts(&said)), (&json!("ready"), [6, 0, 0]));
    let order =
        said.iter().filter(|it| it["event"] == "start" || it["event"] == "done").map(|it| it["event"] == "start");
    assert_eq!(Vec::from_iter(order.take(4)), [true, true, true, false], "the first three are one group");
    assert!(only("progress", &said).iter().any(|it| it["id"] == json!(["mine", 1]) && it["line"] == 1));
    assert_eq!(only("done", &said)[2]["takes"][1]["seed"], 6);

    for (ours, words) in [
        ("a.wav", "--seed 5"),
        ("ep/b.flac", "--seed 6 --title B --cover cover.png --loudness -20"),
        ("f.flac", "--seed 6 --title B --cover cover.png --loudness -20"),
        ("c_02.wav", "--seed 6"),
        ("d.wav", "--continue songs/a.json --extend 0.2 --seed 7"),
        ("e.wav", "--variant f32 --precision exact"),
    ] {
        let alone = format!("alone.{}", ours.rsplit('.').next().unwrap());
        folder.run(&format!("{words} --out {alone}"));
        assert!(folder.read(&format!("songs/{ours}")) == folder.read(&alone), "{ours}");
    }
    assert!(!folder.run("--replay songs/a.json --out again.wav").contains("misses"));
    assert!(folder.json("again.json")["order_sha256"].is_null());
    assert_eq!(counts(&answers(0, &folder, "in.jsonl --out-dir songs")), [0, 6, 0]);
}

#[test]
fn a_bad_line_fails_alone() {
    let folder = Folder::new();
    let bad = [
        (json!({"sead": 1}), "sead", "unknown field"),
        (json!({"top_k": 0}), "top_k", "top_k"),
        (json!({"steps": "many"}), "steps", "whole number"),
        (json!({"out": "first.flac"}), "out", "belongs to line 1"),
        (json!({"out": "x.ogg"}), "out", "must end in"),
        (json!({"out": 7}), "out", "a string"),
        (json!({"out": "x.wav", "format": "mp3"}), "format", "another kind"),
        (json!({"variant": "q9"}), "variant", "q4_0-slim"),
        (json!({"lora": ["absent.safetensors"]}), "lora", "no such file"),
        (json!({"lyrics_file": "a.txt"}), "lyrics_file", "not both"),
        (json!({"replay": "first.json", "out": "first.wav"}), "out", "starts from"),
    ];
    let mut lines = vec![line(json!({"out": "first.wav"}))];
    lines.extend(bad.iter().map(|(fields, ..)| line(fields.clone())));
    lines.extend([json!([1]), line(json!({"out": "first.wav/x.wav"})), line(json!({"out": "last.wav"}))]);
    write_lines(&folder, &lines);
    let said = answers(1, &folder, "in.jsonl");
    assert_eq!(counts(&said), [2, 0, 13]);
    for (number, ((_, field, words), error)) in (2..).zip(bad.iter().zip(only("error", &said))) {
        assert_eq!((&error["line"], &error["field"]), (&json!(number), &json!(field)), "{error}");
        contains(error["message"].as_str().unwrap(), words);
    }
    assert_eq!(only("error", &said)[bad.len()]["kind"], "invalid");
    assert_eq!(folder.names(), ["first.json", "first.wav", "in.jsonl", "last.json", "last.wav"]);
    contains(&says(1, batch(&folder, "absent.jsonl")), "absent.jsonl");
    folder.write("latin.jsonl", [&b"{\"caption\": \"caf\xe9\"}\n"[..], lines[0].to_string().as_bytes()].concat());
    assert_eq!(counts(&answers(1, &folder, "latin.jsonl")), [0, 1, 1]);
}

#[test]
fn each_line_is_answered_before_the_next_is_sent() {
    let folder = Folder::new();
    let mut driven = Driven::new(batch(&folder, "-"));
    let first = driven.ask(line(json!({})).to_string());
    contains(driven.ask("{\"caption\": ")["message"].as_str().unwrap(), "on one line");
    contains(driven.ask(b"{\"caption\": \"caf\xe9\"}")["message"].as_str().unwrap(), "UTF-8");
    let second = driven.ask(format!("\n{}\r", line(json!({}))));
    assert_eq!(second["line"], 5);
    let [first, second] = [first, second].map(|done| folder.read(done["takes"][0]["audio"].as_str().unwrap()));
    assert!(first != second, "a line with no seed that comes twice is two songs");
    drop(driven.child.stdin.take());
    assert_eq!(counts(&Vec::from_iter(driven.answers)), [2, 0, 2]);
    assert_eq!(driven.child.wait().unwrap().code(), Some(1));
}

#[test]
fn an_array_or_one_object_in_any_encoding_is_the_same_work() {
    let folder = Folder::new();
    let lines = [line(json!({"caption": "雨"})), line(json!({"seed": 2}))];
    write_lines(&folder, &lines);
    assert_eq!(counts(&answers(0, &folder, "in.jsonl")), [2, 0, 0]);
    let array = format!("\u{feff}{:#}", json!([lines[1], lines[0]])).replace('\n', "\r\n");
    folder.write("array.json", Vec::from_iter(array.encode_utf16().flat_map(u16::to_le_bytes)));
    assert_eq!(counts(&answers(0, &folder, "array.json")), [0, 2, 0]);
    folder.write("one.json", format!("{:#}", lines[0]));
    let mut redirected = batch(&folder, if cfg!(unix) { "-" } else { "one.json" });
    redirected.stdin(fs::File::open(folder.path("one.json")).unwrap());
    contains(&says(0, redirected), "\"skipped\":true");
}

#[test]
fn only_what_has_changed_is_made_again_and_the_old_recipe_is_kept() {
    let folder = Folder::new();
    let mut lines = ["a", "b", "c", "d"].map(|name| line(json!({"out": format!("{name}.wav")})));
    lines[3]["takes"] = 2.into();
    write_lines(&folder, &lines);
    answers(0, &folder, "in.jsonl");
    let (names, old) = (["a.wav", "b.wav", "c.wav", "d_01.wav", "d_02.wav"], folder.read("b.json"));
    let before = names.map(|name| folder.read(name));

    lines[1]["caption"] = "jazz".into();
    write_lines(&folder, &lines);
    folder.write("c.wav", &before[2][..100]);
    ["d_01.wav", "d_01.json"].iter().for_each(|name| fs::remove_file(folder.path(name)).unwrap());
    let said = answers(0, &folder, "in.jsonl");
    assert_eq!(Vec::from_iter(only("done", &said).iter().map(|it| it["skipped"] == true)), [true, false, false, false]);
    let same = Vec::from_iter(names.iter().zip(before).map(|(name, before)| folder.read(name) == before));
    assert_eq!(same, [true, false, true, true, true]);
    assert!(folder.read("m3-replaced/b.json") == old && folder.read("m3-replaced/c.wav").len() == 100);
    assert_eq!(folder.names_in("m3-replaced"), ["b.json", "b.wav", "c.wav"]);
}

#[test]
fn other_weights_make_a_finished_song_again_only_if_they_are_asked_for() {
    let folder = Folder::new();
    write_lines(&folder, &[line(json!({"out": "a.wav"}))]);
    answers(0, &folder, "in.jsonl --demo");
    assert_eq!(counts(&answers(0, &folder, "in.jsonl")), [1, 0, 0], "the toy's song does not count");
    assert_eq!(counts(&answers(0, &folder, "in.jsonl --variant f32")), [1, 0, 0]);
    let (first, said) = (folder.json("a.json"), answers(0, &folder, "in.jsonl"));
    assert_eq!(counts(&said), [0, 1, 0]);
    contains(only("notice", &said)[0]["message"].as_str().unwrap(), "other weights (variant f32)");
    assert_eq!(counts(&answers(0, &folder, "in.jsonl --variant q4_0")), [1, 0, 0]);
    assert!(folder.json("a.json")["seed"] == first["seed"] && folder.json("m3-replaced/a-3.json") == first);
}

#[test]
fn after_a_kill_no_song_is_lost_and_no_litter_stays() {
    let folder = Folder::new();
    let long = json!({"out": "b.wav", "duration": 20, "min_duration": 20, "steps": 8});
    write_lines(&folder, &[line(json!({"out": "a.wav"})), line(long), line(json!({"out": "c.wav"}))]);
    let mut driven = Driven::new(batch(&folder, "in.jsonl --batch 1"));
    driven.until(|answer| answer["line"] == 2);
    while !folder.path("b.json").exists() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    driven.child.kill().and_then(|()| driven.child.wait()).unwrap();
    assert!(folder.path(".b.json.lock").exists() && !folder.path("b.wav").exists(), "it was killed midway");

    let (first, seed) = (folder.read("a.wav"), folder.json("b.json")["seed"].clone());
    // A kill may also land in the instant in which a recipe is renamed.
    let names =
        || Vec::from_iter(folder.names().into_iter().filter(|name| name.ends_with("lock") || !name.starts_with('.')));
    assert_eq!(counts(&answers(0, &folder, "in.jsonl")), [2, 1, 0]);
    assert_eq!(names(), ["a.json", "a.wav", "b.json", "b.wav", "c.json", "c.wav", "in.jsonl"]);
    folder.run(&format!("--duration 20 --min-duration 20 --steps 8 --seed {seed} --out alone.wav"));
    assert!(folder.read("a.wav") == first && folder.read("b.wav") == folder.read("alone.wav"));
}

#[test]
fn with_nobody_reading_the_songs_are_still_made() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    write_lines(&folder, &[line(json!({"out": "a.wav"})), json!(7), line(json!({"out": "b.wav"}))]);
    let mut command = batch(&folder, "in.jsonl");
    command.stdout(writer);
    let said = says(1, command);
    contains(&said, "the batch goes on");
    contains(&said, "error: line 2: a request must be one JSON object");
    assert_eq!(counts(&answers(1, &folder, "in.jsonl")), [0, 2, 1]);
}

#[cfg(unix)]
#[test]
fn an_interrupt_ends_the_wait_for_a_line() {
    let folder = Folder::new();
    let mut driven = Driven::new(batch(&folder, "-"));
    driven.ask(line(json!({})).to_string());
    assert!(Command::new("kill").args(["-INT", &driven.child.id().to_string()]).status().unwrap().success());
    assert_eq!(driven.until(|answer| answer["event"] == "end")["made"], 1);
    assert_eq!(driven.child.wait().unwrap().code(), Some(1));
}

#[test]
fn speech_is_made_and_taken_up_in_the_same_way() {
    let folder = Folder::new();
    let text = "One two three. Four five six. Seven eight nine.";
    let spoken = json!({"text": text, "piece_size": 20, "subtitles": "srt", "title": "T", "out": "a.flac"});
    write_lines(&folder, &[spoken.clone(), json!({"text": " "}), json!({"text": "Hello.", "voice": "nova"})]);
    let said = answers(1, &folder, "in.jsonl --demo --speech");
    assert_eq!(counts(&said), [2, 0, 1]);
    let seed = &only("done", &said)[0]["takes"][0]["seed"];
    let mut alone = folder.bare("speak --demo --backend cpu --piece-size 20 --title T --subtitles b.srt --out b.flac");
    ends_with(0, alone.args(["--text", text, "--seed", &seed.to_string()]));
    assert!(folder.read("a.flac") == folder.read("b.flac") && folder.read("a.srt") == folder.read("b.srt"));

    // As a kill during the last piece leaves it.
    let recipe = String::from_utf8(folder.read("a.flac.jsonl")).unwrap();
    folder.write("a.flac.jsonl", &recipe[..recipe.rfind("{\"take\"").unwrap()]);
    fs::remove_file(folder.path("a.flac")).unwrap();
    assert_eq!(counts(&answers(1, &folder, "in.jsonl --demo --speech")), [1, 1, 1]);
    assert!(folder.read("a.flac") == folder.read("b.flac"));

    folder.write("a.flac", "damaged");
    write_lines(&folder, &[spoken, json!({"text": "Hello.", "subtitles": "srt", "out": "a.mp3"})]);
    let said = answers(1, &folder, "in.jsonl --demo --speech");
    contains(only("error", &said)[0]["message"].as_str().unwrap(), "a.srt belongs to line 1");
    assert!(folder.read("a.flac") == folder.read("b.flac") && folder.read("a.srt") == folder.read("b.srt"));
}
