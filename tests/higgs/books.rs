//! Long texts through `m3-run speak`, with the demo model, whose pieces end when they should and whose voices can be told
//! apart by their drones.

use std::process::Stdio;

use m3::audio::{AudioWriter, Signal};
use m3_test_support::common::{Folder, contains, ends_with, says};
use m3_test_support::server::until;
use serde_json::Value;

use crate::clips::level;

const BOOK: &str =
    "# The Lamp\n\nThe keeper climbed the stairs. He lit the *lamp*. The sea was calm.\n\n* * *\n\nAt dawn he slept.";

#[track_caller]
fn speak(folder: &Folder, words: &str) -> String {
    says(0, folder.bare(&format!("speak --backend cpu {words}")))
}

/// Each piece of the last run, as `--metrics m.json` has it, with its samples.
fn pieces(folder: &Folder, audio: &str) -> Vec<(Value, Vec<f32>)> {
    let samples = folder.samples(audio);
    let at = |piece: &Value, key: &str| (piece[key].as_f64().unwrap() * 24e3).round() as usize;
    let with_samples = |piece: &Value| (piece.clone(), samples[at(piece, "start_s")..at(piece, "end_s")].to_vec());
    folder.json("m.json")["pieces"].as_array().unwrap().iter().map(with_samples).collect()
}

/// The toy's voice, in Hz: the drone that is the loudest in nearly every frame.
fn drone(samples: &[f32]) -> usize {
    let loudest =
        |frame: &[f32]| (100..=225).step_by(25).max_by_key(|&hertz| level(frame, 24_000, hertz as f32).to_bits());
    let mut drones = Vec::from_iter(samples.chunks_exact(960).filter_map(loudest));
    drones.sort();
    let median = drones[drones.len() / 2];
    assert!(drones.iter().filter(|&&hertz| hertz == median).count() * 3 > drones.len() * 2, "{drones:?}");
    median
}

const F32: &str = "--sample-format f32 --metrics m.json";

#[test]
fn higgs_demo_needs_nothing_and_says_what_it_is() {
    let folder = Folder::new();
    let said = speak(&folder, "--demo") + &speak(&folder, "--demo");
    assert!(
        said.contains("this is not speech") && said.contains("non-commercial") && !said.contains("warning"),
        "{said}"
    );
    assert_eq!(folder.names(), ["speech-2.wav", "speech-2.wav.jsonl", "speech.wav", "speech.wav.jsonl"]);
}

#[test]
fn higgs_demo_keeps_the_pitch_of_a_clip() {
    let folder = Folder::new();
    for (pitch, level, nearest) in [(96.0, 0.5, 100), (128.0, 0.02, 125), (171.0, 0.3, 175), (220.0, 0.1, 225)] {
        // A voice has overtones, and this one pauses for two thirds of the time.
        let sample = |at: u32| {
            let partial = |nth: f32| (std::f32::consts::TAU * nth * pitch * at as f32 / 16e3).sin() / nth;
            if at % 24_000 < 8000 { level * [1.0, 2.0, 3.0].map(partial).iter().sum::<f32>() } else { 0.0 }
        };
        let (file, signal) =
            (std::fs::File::create(folder.path("clip.wav")).unwrap(), Signal { sample_rate: 16_000, channels: 1 });
        let mut clip = AudioWriter::seekable(file, &folder.path(""), Default::default(), signal).unwrap();
        clip.write(&Vec::from_iter((0..48_000).map(sample))).and_then(|()| clip.finish()).unwrap();
        speak(&folder, &format!("--demo --text Hello --seed 1 --voice-ref clip.wav --out a.wav {F32}"));
        assert_eq!(drone(&folder.samples("a.wav")), nearest);
    }
}

#[test]
fn higgs_a_run_that_is_killed_and_resumed_gives_the_bytes_of_an_unbroken_one() {
    let folder = Folder::new();
    folder.write("book.md", format!("{BOOK}\n\n").repeat(25));
    let command = |name: &str| {
        format!("--demo --text-file book.md --piece-size 40 --speed 1.5 --out {name}.flac --subtitles {name}.srt")
    };
    let mut run =
        folder.bare(&format!("speak --backend cpu {}", command("broken"))).stderr(Stdio::null()).spawn().unwrap();
    let recipe = || std::fs::read_to_string(folder.path("broken.flac.jsonl")).unwrap_or_default();
    until(|| (recipe().matches("{\"take\"").count() >= 10).then_some(()));
    run.kill().and_then(|()| run.wait()).unwrap();
    assert!(!folder.path("broken.flac").exists(), "it ended before it was killed");
    // As if the power went while a line was written.
    let torn = recipe()[..recipe().len() - 20].to_owned();
    folder.write("broken.flac.jsonl", &torn);
    folder.write("other.flac.jsonl", &torn);

    // The seed was drawn, and only the recipe has it.
    let seed = &serde_json::from_str::<Value>(torn.lines().next().unwrap()).unwrap()["seed"];
    speak(&folder, &format!("{} --seed {seed} --batch 1", command("whole")));
    contains(&speak(&folder, &format!("{} --metrics m.json", command("broken"))), "going on from");
    speak(&folder, "--replay other.flac.jsonl --subtitles other.srt --batch 3");
    for name in ["broken", "other"] {
        assert!(
            ["flac", "srt"]
                .iter()
                .all(|end| folder.read(&format!("{name}.{end}")) == folder.read(&format!("whole.{end}")))
        );
    }
    let drawn =
        folder.json("m.json")["pieces"].as_array().unwrap().iter().filter(|it| it["prompt_tokens"] != 0).count();
    assert_eq!(drawn, 100 - (torn.matches("{\"take\"").count() - 1));
    assert!(folder.names().iter().all(|name| !name.starts_with('.') && name != "m3-replaced"), "{:?}", folder.names());
}

#[test]
fn higgs_redoing_a_piece_changes_no_other() {
    let folder = Folder::new();
    folder.write("book.md", BOOK);
    speak(
        &folder,
        &format!("--demo --text-file book.md --piece-size 40 --seed 1 --speed 0.8 --out a.wav --subtitles a.vtt {F32}"),
    );
    let mut takes = vec![pieces(&folder, "a.wav")];
    // Piece 2 is the clip that gives the others their voice.
    for (words, redone) in [
        ("--out a.wav --redo 3", &[3][..]),
        ("--replay a.wav.jsonl --redo 3", &[3]),
        ("--out a.wav --redo 1-2,4", &[1, 2, 4]),
    ] {
        speak(&folder, &format!("{words} --metrics m.json"));
        let now = pieces(&folder, "a.wav");
        for (number, (_, samples)) in (1..).zip(&now) {
            let is_new = takes.iter().all(|earlier| earlier[number - 1].1 != *samples);
            assert!(
                if redone.contains(&number) { is_new } else { takes.last().unwrap()[number - 1].1 == *samples },
                "{words}: {number}"
            );
            assert_eq!(drone(samples), drone(&takes[0][0].1));
        }
        let end = now[3].0["end_s"].as_f64().unwrap();
        contains(&String::from_utf8(folder.read("a.vtt")).unwrap(), &format!("--> 00:00:{end:06.3}\nAt dawn"));
        takes.push(now);
    }
    speak(&folder, "--replay a.wav.jsonl --out b.wav");
    assert!(folder.read("b.wav") == folder.read("a.wav"));
    for (words, status, message) in [
        ("--out a.wav --redo 5", 2, "numbered from 1 to 4"),
        ("--out a.wav --redo 1 --text Other", 2, "another text"),
        ("--out a.wav --redo 1 --voice alloy", 2, "keeps the recipe's voices"),
        ("--demo --voices . --voice a --out a.wav", 2, "written over"),
        ("--replay a.wav.jsonl --seed 9", 0, "change nothing"),
        ("--out c.wav --redo 1", 1, "cannot read the recipe c.wav.jsonl"),
        ("--replay book.md --out c.wav", 1, "not a recipe of speech"),
    ] {
        contains(&says(status, folder.bare(&format!("speak --backend cpu {words}"))), message);
    }
}

#[test]
fn higgs_a_redo_that_was_stopped_gives_the_bytes_of_an_unbroken_one() {
    let folder = Folder::new();
    folder.write("book.md", BOOK);
    speak(&folder, "--demo --text-file book.md --piece-size 40 --seed 1 --out a.wav");
    let redo = "--redo 2-4 --seed 7 --batch 1";
    speak(&folder, &format!("--out a.wav {redo}"));
    let recipe = String::from_utf8(folder.read("a.wav.jsonl")).unwrap();
    // Without its last two takes, and the line that says it is done.
    let stopped = String::from_iter(recipe.split_inclusive('\n').take(recipe.lines().count() - 3));
    for words in ["", redo] {
        folder.write("b.wav.jsonl", &stopped);
        speak(&folder, &format!("--replay b.wav.jsonl {words}"));
        assert!(
            folder.read("b.wav") == folder.read("a.wav") && folder.read("b.wav.jsonl").len() > stopped.len(),
            "{words}"
        );
    }
}

#[test]
fn higgs_an_unfinished_recipe_is_never_lost_and_a_damaged_one_names_its_line() {
    let folder = Folder::new();
    speak(&folder, "--demo --text One --out a.wav");
    speak(&folder, "--demo --text Two --out a.wav --overwrite");
    assert_eq!(folder.names(), ["a.wav", "a.wav.jsonl"]);
    let whole = String::from_utf8(folder.read("a.wav.jsonl")).unwrap();
    let unfinished = whole[..whole.rfind("{\"done\"").unwrap()].to_owned();
    folder.write("a.wav.jsonl", &unfinished);
    contains(&speak(&folder, "--demo --text Three --out a.wav"), "m3-replaced/a.wav.jsonl");
    assert!(folder.read("m3-replaced/a.wav.jsonl") == unfinished.as_bytes());

    for (from, to, message) in [
        ("\"codes\":[[", "\"codes\":[[x", "line 4 is damaged"),
        ("\"codes\":[[", "\"codes\":[[1],[", "each of 8 codes from 0 to 1023"),
        ("{\"take\":{\"number\":1", "{\"take\":{\"number\":2", "line 4 is not the take of any piece"),
        ("\"pause_s\":0.0", "\"pause_s\":1e30", "a pause is not"),
        ("\"max_rows\":2048", "\"max_rows\":1", "out of range"),
        ("_recipe\":2", "_recipe\":3", "update m3"),
    ] {
        folder.write("bad.wav.jsonl", whole.replace(from, to));
        contains(&says(1, folder.bare("speak --backend cpu --replay bad.wav.jsonl")), message);
        assert!(!folder.path("bad.wav").exists());
    }
}

/// The sample is never made again: every later m3 must read it. Its second piece was redone, and its last is missing.
#[test]
fn higgs_a_recipe_of_format_1_still_opens() {
    let folder = Folder::new();
    let sample = include_str!("recipe-format-1.jsonl");
    // As an editor on Windows saves it.
    folder.write("a.wav.jsonl", format!("\u{feff}{}", sample.trim_end().replace('\n', "\r\n")));
    speak(&folder, "--replay a.wav.jsonl --metrics m.json");
    let pieces = pieces(&folder, "a.wav");
    let summary = pieces
        .iter()
        .map(|(it, _)| format!("{} {} {} {}", it["text"], it["voice"], it["draws"], it["prompt_tokens"] == 0));
    assert_eq!(
        Vec::from_iter(summary),
        ["\"One\" null 1 true", "\"Two.\" \"Ann\" 2 true", "\"Three.\" \"Ann\" 1 false"]
    );
    assert!(drone(&pieces[1].1) == drone(&pieces[2].1) && folder.path("a.srt").exists());
    assert!(m3::speech::Recipe::read(folder.path("a.wav.jsonl")).unwrap().is_finished());
}

#[test]
fn higgs_names_choose_voices_that_stay() {
    let folder = Folder::new();
    let in_voice = |words: &str| {
        speak(&folder, &format!("--demo --out a.wav {F32} {words}"));
        Vec::from_iter(pieces(&folder, "a.wav").iter().map(|(_, samples)| drone(samples)))
    };
    let voices = |words: &str| {
        std::collections::BTreeSet::from_iter(
            (0..4).flat_map(|seed| in_voice(&format!("{words} --text Take{seed} --seed {seed}"))),
        )
    };
    assert!(voices("").len() > 1 && voices("--voice Default").len() == 1 && voices("--voice onyx").len() == 1);

    std::fs::create_dir(folder.path("voices")).unwrap();
    let clips = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/higgs/clips");
    for (clip, name) in [("aac.m4a", "Zoe\u{308}.M4A"), ("adpcm.wav", "onyx.wav"), ("u8.wav", "._onyx.wav")] {
        std::fs::copy(format!("{clips}/{clip}"), folder.path(&format!("voices/{name}"))).unwrap();
    }
    folder.write("voices/ONYX.txt", "\u{feff}Words.\r\n");
    let bytes = |words: &str| {
        speak(&folder, &format!("--demo --text Hello --seed 1 --out a.wav --metrics m.json {words}"));
        (folder.read("a.wav"), folder.json("m.json")["pieces"][0]["prompt_tokens"].clone())
    };
    assert!(bytes("--voices voices --voice Onyx") == bytes("--voice-ref voices/onyx.wav --reference-text Words."));

    folder.write("play.txt", "She came in.\n[ZOË] Good evening.\n[nobody] Who?\n[default] She left.");
    let heard = in_voice("--voices voices --voice alloy --text-file play.txt");
    let [alloy, zoe] =
        ["alloy", "zoë"].map(|name| in_voice(&format!("--voices voices --voice {name} --text Hello"))[0]);
    assert!(heard == [alloy, zoe, alloy] && alloy != zoe, "{heard:?}");

    folder.write("voices/onyx.mp3", "");
    for (words, status, message) in [
        ("--voices voices --voice ann", 2, "--voice must be one of: onyx, Zoe\u{308}, default, alloy,"),
        ("--voices voices --voice ../voices/onyx", 2, "there is no voice"),
        ("--voices voices --voice onyx", 2, "the clips onyx.mp3 and onyx.wav"),
        ("--voices none", 1, "cannot use --voices"),
    ] {
        contains(&says(status, folder.bare(&format!("speak --demo {words}"))), message);
    }
}

#[test]
fn higgs_markdown_gives_pauses_and_subtitles_follow_the_audio() {
    let folder = Folder::new();
    folder.write("book.md", BOOK.replace("calm", "<|style:whispering|>calm & the night < the day, or so he thought"));
    speak(&folder, &format!("--demo --text-file book.md --seed 1 --out a.wav --subtitles a.srt {F32}"));
    let (pieces, samples) = (pieces(&folder, "a.wav"), folder.samples("a.wav"));
    let time = |piece: usize, key: &str| pieces[piece].0[key].as_f64().unwrap();
    for (piece, seconds) in [(0, 0.8), (1, 1.5)] {
        let pause = &samples
            [(time(piece, "end_s") * 24e3).round() as usize..(time(piece + 1, "start_s") * 24e3).round() as usize];
        assert!(pause.len() == (seconds * 24e3) as usize && pause.iter().all(|&sample| sample == 0.0));
    }
    let srt = String::from_utf8(folder.read("a.srt")).unwrap();
    let stamp = |piece, key| format!("00:00:{:06.3}", time(piece, key)).replace('.', ",");
    assert!(
        srt.starts_with(&format!(
            "1\n00:00:00,000 --> {}\nThe Lamp\n\n2\n{} --> ",
            stamp(0, "end_s"),
            stamp(1, "start_s")
        )),
        "{srt}"
    );
    assert!(
        srt.ends_with(&format!("\n\n4\n{} --> {}\nAt dawn he slept.\n\n", stamp(2, "start_s"), stamp(2, "end_s"))),
        "{srt}"
    );
    speak(&folder, "--replay a.wav.jsonl --subtitles a.vtt");
    let vtt = String::from_utf8(folder.read("a.vtt")).unwrap();
    assert!(
        vtt.starts_with("WEBVTT\n\n1\n00:00:00.000")
            && vtt.contains("\nThe sea was calm &amp; the night\n&lt; the day,"),
        "{vtt}"
    );
}

const EPUB: &[u8] = include_bytes!("../../text/tests/samples/lamp.epub");

fn chapters(folder: &Folder, audio: &str) -> Vec<String> {
    let tags = m3::audio::Tags::read(folder.path(audio)).unwrap_or_default().more.into_iter();
    tags.filter(|(key, _)| key.starts_with("CHAPTER")).map(|(_, text)| text).collect()
}

#[test]
fn higgs_headings_become_chapters_where_they_are_spoken() {
    let folder = Folder::new();
    folder.write("book.txt", "By Ann.\n\nCHAPTER I.\nThe Lamp\n\nIt shone.\n\n## Café *two*\n\nIt went out.");
    let headings = || {
        let pieces = folder.json("m.json")["pieces"].as_array().unwrap().clone();
        let starts = pieces.iter().filter(|piece| piece["heading"] == true);
        let starts = Vec::from_iter(starts.map(|piece| format!("00:00:{:06.3}", piece["start_s"].as_f64().unwrap())));
        [&starts[0], "CHAPTER I. The Lamp", &starts[starts.len() - 1], "Café two"].map(String::from)
    };
    let first = "--demo --text-file book.txt --piece-size 12 --seed 1 --metrics m.json --out";
    for out in ["a.flac", "a.opus", "a.mp3", "a.aac --speed 1.3", "a.wav --loudness -20 --sample-rate 48000"] {
        speak(&folder, &format!("{first} {out}"));
        assert_eq!(chapters(&folder, out.split(' ').next().unwrap()), headings(), "{out}");
    }

    // They follow an edit, and are not among the recipe's tags.
    let before = chapters(&folder, "a.flac");
    let recipe = String::from_utf8(folder.read("a.flac.jsonl")).unwrap();
    folder.write("a.flac.jsonl", recipe.replace("By Ann.", "By Ann, who kept the light for many years."));
    speak(&folder, "--replay a.flac.jsonl --metrics m.json");
    assert!(chapters(&folder, "a.flac") == headings() && before != headings());

    speak(&folder, &format!("{first} b.flac --tag chapter001=0:01"));
    assert_eq!(chapters(&folder, "b.flac"), ["0:01"]);
    speak(&folder, &format!("{first} plain.wav --sample-format f32"));
    speak(&folder, &format!("{first} tagged.wav --sample-format f32 --title Lamp"));
    assert!(chapters(&folder, "plain.wav").is_empty() && chapters(&folder, "tagged.wav") == headings());
    assert!(folder.samples("plain.wav") == folder.samples("tagged.wav"));
}

#[test]
fn higgs_an_epub_is_read_alike_by_speak_and_by_a_batch() {
    let folder = Folder::new();
    folder.write("lamp.epub", EPUB);
    speak(&folder, "--demo --text-file lamp.epub --max-rows 16 --seed 1 --out a.flac");
    assert_eq!(Vec::from_iter(chapters(&folder, "a.flac").iter().skip(1).step_by(2)), ["The Lamp", "Dusk", "Dawn"]);
    folder.write("orders.jsonl", r#"{"text_file": "lamp.epub", "max_rows": 16, "seed": 1, "out": "b.flac"}"#);
    ends_with(0, &mut folder.bare("batch orders.jsonl --speech --demo --backend cpu --out-dir ."));
    assert!(folder.read("a.flac") == folder.read("b.flac"));

    folder.write("cut.epub", &EPUB[..2000]);
    let refusal = says(1, folder.bare("speak --demo --text-file cut.epub --out c.flac"));
    contains(&refusal, "cannot read --text-file cut.epub: it is a damaged EPUB");
    assert!(!folder.path("c.flac").exists() && !folder.path("c.flac.jsonl").exists());
}

#[test]
fn higgs_texts_that_were_misread() {
    let folder = Folder::new();
    let command = |name: &str| {
        let mut command =
            folder.bare("speak --demo --backend cpu --max-rows 16 --out a.wav --metrics m.json --text-file");
        command.arg(format!("{}/tests/higgs/texts/{name}.txt", env!("CARGO_MANIFEST_DIR")));
        command
    };
    for (name, count, end) in
        [("abbreviation", 2, "lamp."), ("full-width-stop", 2, "した．"), ("scene-break", 1, "at dusk.")]
    {
        ends_with(0, &mut command(name));
        let pieces = folder.json("m.json")["pieces"].as_array().unwrap().clone();
        assert!(pieces.len() == count && pieces[0]["text"].as_str().unwrap().ends_with(end), "{pieces:?}");
        assert_eq!(pieces[0]["start_s"], if name == "scene-break" { 1.5 } else { 0.0 });
    }
    contains(&says(2, command("tag-with-space")), "is not a control tag");
}

#[test]
fn higgs_the_first_command_again_keeps_redos_and_edits() {
    let folder = Folder::new();
    folder.write("book.md", BOOK);
    for seed in ["", "--seed 1"] {
        let first = format!("--demo --text-file book.md --piece-size 40 --out a.wav --subtitles a.srt {seed}");
        speak(&folder, &format!("{first} --overwrite"));
        let unedited = folder.read("a.wav");
        folder.write("a.wav.jsonl", String::from_utf8(folder.read("a.wav.jsonl")).unwrap().replace("dawn", "noon"));
        speak(&folder, &first);
        let edited = folder.read("a.wav");
        speak(&folder, &first);
        assert!(edited != unedited && folder.read("a.wav") == edited);
        contains(&String::from_utf8(folder.read("a.srt")).unwrap(), "At noon");
        speak(&folder, &format!("{first} --overwrite"));
        speak(&folder, "--out a.wav --redo 3");
        let redone = folder.read("a.wav");
        speak(&folder, &first);
        assert!(folder.read("a.wav") == redone, "{seed}");
    }
}

#[test]
fn higgs_a_recipe_holds_a_cloned_voice_only_if_that_is_asked_for() {
    let [mine, theirs] = [Folder::new(), Folder::new()];
    for folder in [&mine, &theirs] {
        std::fs::create_dir(folder.path("voices")).unwrap();
        folder.write("voices/Ann.wav", include_bytes!("clips/adpcm.wav"));
        folder.write("voices/Ann.txt", "Private words.");
    }
    let has_voice = |name| String::from_utf8(mine.read(name)).unwrap().lines().any(|it| it.contains("Private"));
    speak(&mine, "--demo --text Hello --voices voices --voice ann --seed 1 --out a.wav");
    let voice: Value =
        serde_json::from_str(String::from_utf8(mine.read("a.wav.jsonl")).unwrap().lines().nth(1).unwrap()).unwrap();
    assert!(voice["voice"]["codes"].is_null() && !has_voice("a.wav.jsonl"), "{voice}");
    speak(&mine, "--replay a.wav.jsonl --redo 1 --out redone.wav");

    theirs.write("a.wav.jsonl", mine.read("a.wav.jsonl"));
    speak(&theirs, "--replay a.wav.jsonl");
    assert!(theirs.read("a.wav") == mine.read("a.wav"));
    let redo = "--replay a.wav.jsonl --redo 1 --out redone.wav";
    contains(&says(2, theirs.bare(&format!("speak {redo}"))), "the recipe's voice Ann is not on this machine");
    contains(&speak(&theirs, "--replay a.wav.jsonl --keep-voices --out b.wav"), "cannot keep the recipe's voice Ann");
    let wrong = speak(&theirs, &format!("{redo} --voice-ref voices/Ann.wav --reference-text Other."));
    contains(&wrong, "the clip for the recipe's voice Ann gives other codes or words");
    assert!(!speak(&theirs, &format!("{redo} --voices voices")).contains("other codes"));
    assert!(theirs.read("redone.wav") == mine.read("redone.wav"));

    speak(&mine, "--replay a.wav.jsonl --keep-voices --out whole.wav");
    speak(&mine, "--replay whole.wav.jsonl --out bare.wav");
    assert!(has_voice("whole.wav.jsonl") && !has_voice("bare.wav.jsonl"));
    let third = Folder::new();
    third.write("a.wav.jsonl", mine.read("whole.wav.jsonl"));
    speak(&third, redo);
    assert!(third.read("redone.wav") == mine.read("redone.wav"));
}

/// The sample is never made again. It has a stock voice, and the hash of a cloned one.
#[test]
fn higgs_a_recipe_of_format_2_still_opens() {
    let folder = Folder::new();
    folder.write("a.wav.jsonl", include_str!("recipe-format-2.jsonl"));
    speak(&folder, "--replay a.wav.jsonl --redo 1");
    assert_eq!(m3::audio::Tags::read(folder.path("a.wav")).unwrap().more, [("GENRE".into(), "Play".into())]);
    contains(&says(2, folder.bare("speak --replay a.wav.jsonl --redo 2")), "voice Ann is not on this machine");
}

#[test]
fn higgs_subtitles_stay_text() {
    let folder = Folder::new();
    speak(&folder, "--demo --text Hello --out a.wav");
    let recipe = String::from_utf8(folder.read("a.wav.jsonl")).unwrap();
    folder.write("a.wav.jsonl", recipe.replace("Hello", r"He\u001b[2Jl\u0000lo\u009b"));
    speak(&folder, "--replay a.wav.jsonl --subtitles a.vtt");
    contains(&String::from_utf8(folder.read("a.vtt")).unwrap(), "\nHe [2Jl lo\n");
}
