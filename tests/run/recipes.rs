//! Recipes: replaying, continuing, and what survives an interruption.

use m3::{Event, Recipe};
use m3_runtime::music3::{Engine, Probe};
use m3_test_support::common::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

#[test]
fn a_replay_gives_the_same_file_and_options_override_the_recipe() {
    let folder = Folder::new();
    folder.run("--duration 3 --variant f32 --shift 2 --sample-format s24 --normalize --out a.wav");
    let recipe = folder.json("a.json");
    let hash = String::from_iter(Sha256::digest(folder.read("a.wav")).iter().map(|byte| format!("{byte:02x}")));
    assert_eq!(recipe["audio_sha256"], hash);
    assert_eq!(recipe["files"]["vocoder.gguf"].as_str().unwrap().len(), 64);

    assert!(!folder.run("--replay a.json --out b.wav").contains("other weights"));
    assert_eq!(folder.json("b.json"), recipe);
    for change in ["--steps 3", "--noise-seed 1", "--variant q4_0"] {
        let said = folder.run(&format!("--replay a.json --out b.wav {change}"));
        assert_eq!(said.contains("other weights"), change.contains("variant"));
        assert!(folder.json("b.json")["codes"] == recipe["codes"] && folder.read("b.wav") != folder.read("a.wav"));
    }
}

#[test]
fn a_replay_that_misses_its_hash_with_nothing_changed_says_so() {
    let folder = Folder::new();
    let misses = |words: &str| folder.run(&format!("--model own --replay a.json {words}")).contains("audio_sha256");
    convert(&PACKAGE, &folder.path("own"), &[("f32", false)]);
    folder.run("--model own --sample-format s24 --out a.wav");
    assert!(!misses("--out b.wav"));

    let mut weights = folder.read("own/vocoder.gguf");
    let bias = weights.len() - 32;
    weights[bias + 2] ^= 0x10;
    folder.write("own/vocoder.gguf", weights);
    let said = folder.run("--model own --replay a.json --out b.wav");
    assert!(said.contains("audio_sha256") && said.contains("m3-convert verify \"own\" --variant f32"), "{said}");
    for change in ["--steps 3 --out b.wav", "--sample-format s16 --out b.wav", "--out c.flac", "--precision exact"] {
        assert!(!misses(change), "{change}");
    }
}

#[test]
fn a_song_that_ended_replays_to_the_same_ending() {
    let mut engine = engine(stopping_weights());
    let (audio, report) = generate(&mut engine, &request(900));
    let (again, replayed) = generate(&mut engine, &report.songs[0].recipe.replay());
    assert!(again == audio && replayed.songs[0].recipe == report.songs[0].recipe);
}

#[test]
fn continuing_keeps_the_opening() {
    let folder = Folder::new();
    folder.run("--out a.wav");
    folder.run("--continue a.json --prefix-frames 4 --seed 77 --duration 1 --out b.wav");
    let [first, second] = ["a.json", "b.json"].map(|name| folder.json(name)["codes"].as_array().unwrap().clone());
    assert!(first[..5] == second[..5] && first[5] != second[5] && second.len() == 26);
    folder.refuses("--continue a.json --prefix-frames 11", 2, "only 10");
}

/// The first recipe that a run gives out, before any audio, replays as the whole song.
pub fn the_first_recipe_is_enough(engine: &mut Engine, frames: usize) {
    let mut saved = None;
    let stopped = engine.generate(&request(frames), Probe::default(), &mut |event| match event {
        Event::Recipe { recipe, .. } => Err(m3::Error::msg(saved.insert(recipe.to_json()).clone())),
        Event::Audio { .. } => panic!("audio came before a recipe"),
        _ => Ok(()),
    });
    assert!(stopped.is_err());
    let recipe = Recipe::from_json(&saved.unwrap()).unwrap();
    assert!(generate(engine, &recipe.replay()).0 == generate(engine, &request(frames)).0);
}

#[test]
fn an_interruption_while_rendering_loses_no_song() {
    let mut engine = engine(weights("q4_0-slim"));
    // With the codes complete, and with the first window rendered ahead of them.
    the_first_recipe_is_enough(&mut engine, 64);
    the_first_recipe_is_enough(&mut engine, 230);
}

#[test]
fn an_interruption_inside_a_kept_opening_loses_none_of_it() {
    let mut engine = engine(weights("q4_0-slim"));
    let first = generate(&mut engine, &request(230)).1.songs.remove(0).recipe;
    let mut continued = continued(&first, 220, 77);
    continued.takes = 2;
    for (request, frames, ending) in [(continued, 220, None), (first.replay(), 230, first.stop_reason)] {
        let stopped = engine.generate(&request, Probe::default(), &mut |event| match event {
            Event::Recipe { take, recipe } => {
                assert!(recipe.codes == first.codes[..=frames] && recipe.stop_reason == ending);
                if take + 1 == request.takes { Err(m3::Cancelled.into()) } else { Ok(()) }
            }
            _ => Ok(()),
        });
        assert!(stopped.unwrap_err().is::<m3::Cancelled>());
    }
}

#[test]
fn a_song_in_another_kind_of_file_keeps_its_recipe() {
    let folder = Folder::new();
    folder.run("--out a.flac");
    let recipe = folder.read("a.json");
    contains(&folder.run("--out a.wav --seed 6"), "is kept as m3-replaced/a.json");
    assert_eq!(folder.names(), ["a.flac", "a.json", "a.wav", "m3-replaced"]);
    assert!(folder.read("m3-replaced/a.json") == recipe);
}

#[cfg(unix)]
#[test]
fn a_run_that_logs_outlives_its_terminal() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let folder = Folder::new();
    let mut child = folder
        .command("--out a.wav --duration 8 --steps 30")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("seed")).unwrap();
    ends_with(0, Command::new("sh").args(["-c", &format!("kill -HUP {}", child.id())]));
    assert!(lines.any(|line| line.starts_with("done")) && child.wait().unwrap().success());
}

#[cfg(unix)]
#[test]
fn ctrl_c_keeps_both_recipes_and_the_earlier_audio() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let folder = Folder::new();
    folder.run("--out a.wav");
    let (audio, recipe) = (folder.read("a.wav"), folder.read("a.json"));
    let mut child = folder
        .command("--out a.wav --duration 360 --steps 1000 --step-tolerance 0")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("denoising")).unwrap();
    ends_with(0, Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    assert!(lines.any(|line| line.contains("--replay a.json")));
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(folder.names(), ["a.json", "a.wav", "m3-replaced"]);
    assert!(folder.read("a.wav") == audio && folder.read("m3-replaced/a.json") == recipe);
    // The audio joins its recipe when it is replaced at last.
    folder.run("--out a.wav --seed 6");
    assert!(folder.read("m3-replaced/a.wav") == audio);
}

#[test]
fn a_recipe_of_each_format_still_replays() {
    let folder = Folder::new();
    folder.write("warm.safetensors", include_bytes!("warm.safetensors"));
    let later = [include_str!("recipe-format-3.json"), include_str!("recipe-format-4.json")];
    for sample in later {
        let written = Recipe::from_json(sample).unwrap().to_json();
        let mut lines = written.lines().map(|line| line.trim_end_matches(','));
        assert!(sample.lines().all(|old| lines.any(|line| line == old.trim_end_matches(','))), "{written}");
    }
    for sample in [include_str!("recipe-format-1.json"), include_str!("recipe-format-2.json")].into_iter().chain(later)
    {
        folder.write("old.json", sample);
        folder.run("--replay old.json --out new.wav");
        let (old, new) = (folder.json("old.json"), folder.json("new.json"));
        for (key, value) in old["settings"].as_object().unwrap() {
            assert_eq!(&new["settings"][key], value, "{key}");
        }
        assert_eq!(new["settings"]["step_tolerance"], 0.0);
        for key in ["caption", "lyrics", "seed", "noise_seed", "stop_reason", "sample_format", "codes"] {
            assert_eq!(new[key], old[key], "{key}");
        }
        for key in [
            "/earlier_text",
            "/adapters/0/sha256",
            "/sample_rate",
            "/loudness_lufs",
            "/true_peak_db",
            "/tags/title",
            "/tags/more",
        ] {
            assert_eq!(new.pointer(key), old.pointer(key), "{key}");
        }
        assert_eq!(new["dit_arithmetic"], old["dit_arithmetic"].as_str().unwrap_or("stored"));
        assert_eq!(new["kv_type"], old["kv_type"].as_str().unwrap_or("f16"));
    }
}

#[test]
fn damaged_recipes_are_refused() {
    let (folder, good) = (Folder::new(), include_str!("recipe-format-1.json"));
    for (text, message) in [
        (good[..good.len() / 2].to_owned(), "not valid JSON"),
        ("[1]".to_owned(), "not a recipe"),
        (good.replace("\"m3_recipe\": 1", "\"m3_recipe\": 5"), "update m3"),
        (good.replace("\"steps\"", "\"stpes\""), "stpes"),
        (good.replace("\"seed\": 3", "\"seed\": \"3\""), "expected a whole number from 0 to 2^64 - 1 at line 17"),
        (good.replace("\"settings\": {", "\"tags\": 7, \"settings\": {"), "expected an object at line"),
        (good.replace("\"hop_frames\": 100", "\"hop_frames\": 0"), "hop_frames is 0"),
        (good.replace("\"normalize_db\": null", "\"normalize_db\": 6"), "normalize_db"),
        (format!("{}]]}}", &good[..good.find("],").unwrap()]), "no frames"),
        (good.replace("\n    [", "\n    [1, "), "step 0 of the recipe does not fit"),
        (good.replace("\n    [", "\n    [999"), "step 0 of the recipe does not fit"),
    ] {
        folder.write("bad.json", text);
        folder.refuses("--replay bad.json", 1, message);
    }
}

#[test]
fn any_value_in_any_field_gives_an_error_or_a_song() {
    let mut good: Value = serde_json::from_str(include_str!("recipe-format-1.json")).unwrap();
    good["settings"]["steps"] = json!(1);
    let keys = |value: &Value| Vec::from_iter(value.as_object().unwrap().keys().cloned());
    let settings = keys(&good["settings"]).into_iter().map(|key| format!("settings/{key}"));
    let fields = keys(&good).into_iter().chain(settings).chain(["codes/0".into(), "codes/5/7".into()]);
    let values = json!([null, 0, 1, -1, 0.5, 1e300, u64::MAX, "", "end", [], [[]], [[0, 0, 0, 0, 0, 0, 0, 0]]]);
    let (mut engine, mut songs) = (engine(weights("q4_0-slim")), 0);
    for field in fields {
        for value in values.as_array().unwrap() {
            let mut recipe = good.clone();
            *recipe.pointer_mut(&format!("/{field}")).unwrap() = value.clone();
            let Ok(mut request) = Recipe::from_json(&recipe.to_string()).map(|recipe| recipe.replay()) else {
                continue;
            };
            request.settings.duration.get_or_insert(0.2);
            if let Ok(report) = engine.generate(&request, Probe::default(), &mut |_| Ok(())) {
                assert!(report.songs[0].samples > 0 && report.songs[0].recipe.frames() > 0, "{field} = {value}");
                songs += 1;
            }
        }
    }
    assert!(songs > 20);
}
