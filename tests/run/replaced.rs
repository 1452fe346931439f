//! No output destroys work.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use m3_files::{sha256, sha256_of_file};
use m3_test_support::common::*;
use m3_test_support::editing::add_heads;
use m3_test_support::server::until;
use serde_json::json;

fn quietly(mut command: Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// A song that takes hours, once it has saved a recipe.
fn endless(folder: &Folder, words: &str) -> Child {
    let song = "--out a.wav --seed 77 --duration 1 --steps 1000 --step-tolerance 0 --hop-frames 1";
    let child = quietly(folder.command(&format!("{song} {words}")));
    until(|| m3::Recipe::read(folder.path("a.json")).ok().filter(|recipe| recipe.seed == 77));
    child
}

fn speak(folder: &Folder, words: &str) -> Command {
    folder.bare(&format!("speak --demo --backend cpu {words}"))
}

#[test]
fn whatever_an_output_cannot_give_again_is_kept_with_its_recipe_and_lyrics() {
    for (words, lyrics_stay) in [
        ("--seed 6", false),
        ("--replace a.json --from 0.1 --to 0.3 --seed 6", false),
        ("--replay a.json --duration 0.2", false),
        ("--replay a.json --steps 3", true),
    ] {
        let folder = Folder::new();
        folder.run("--out a.flac");
        folder.write("a.lrc", "mine");
        let before = ["a.flac", "a.json", "a.lrc"].map(|name| (name, folder.read(name)));
        assert!(!folder.run("--replay a.json --out a.flac").contains("kept") && !folder.path("m3-replaced").exists());
        contains(&folder.run(&format!("{words} --out a.flac")), "is kept as m3-replaced/a.flac");
        assert!(before.iter().all(|(name, bytes)| folder.read(&format!("m3-replaced/{name}")) == *bytes), "{words}");
        assert_eq!(folder.path("a.lrc").exists(), lyrics_stay, "{words}");
        folder.run("--seed 7 --out a.flac --overwrite");
        assert_eq!(folder.names_in("m3-replaced").len(), 3);
    }
}

#[test]
fn overwrite_discards_only_what_it_replaces() {
    let folder = Folder::new();
    folder.run("--out a.flac");
    let recipe = folder.read("a.json");
    folder.run("--seed 6 --out a.wav --overwrite");
    assert!(folder.read("m3-replaced/a.json") == recipe && folder.path("a.flac").exists());
}

#[test]
fn a_second_run_cannot_take_a_name_and_a_killed_one_parts_no_song_from_its_files() {
    let folder = Folder::new();
    folder.run("--out a.wav");
    folder.write("a.lrc", "mine");
    let before = ["a.json", "a.lrc", "a.wav"].map(|name| folder.read(name));
    let first = endless(&folder, "");
    contains(&says(1, folder.command("--out a.flac")), "another run is writing");
    contains(&says(1, speak(&folder, "--out a.wav")), "another run is writing");
    kill(first);
    assert!(folder.names().iter().all(|name| !name.contains("partial")));
    folder.run("--seed 6 --out a.wav");
    assert_eq!(folder.names_in("m3-replaced"), ["a-2.json", "a.json", "a.lrc", "a.wav"]);
    assert!(["a.json", "a.lrc", "a.wav"].map(|name| folder.read(&format!("m3-replaced/{name}"))) == before);
    assert!(!folder.path("a.lrc").exists() && folder.names().iter().all(|name| !name.ends_with("lock")));
}

#[test]
fn songs_speech_and_exports_at_one_name_each_keep_their_own_files() {
    let folder = Folder::new();
    folder.run("--out a.wav");
    folder.run("--seed 6 --out other.wav");
    says(0, speak(&folder, "--text One --out a.wav --subtitles a.srt"));
    says(0, folder.bare("export other.wav --out a.wav"));
    assert_eq!(folder.names(), ["a.wav", "m3-replaced", "other.json", "other.wav"]);
    assert_eq!(folder.names_in("m3-replaced"), ["a-2.srt", "a-2.wav", "a-2.wav.jsonl", "a.json", "a.wav"]);
    assert_eq!(folder.json("m3-replaced/a.json")["audio_sha256"], sha256(folder.read("m3-replaced/a.wav")));
}

#[test]
fn lyrics_and_reports_follow_the_same_rule() {
    let folder = Folder::new();
    convert(&PACKAGE, &folder.path("own"), &[("f32", false)]);
    add_heads(&folder.path("own"), &[(1, 3)]);
    folder.run("--model own --out a.wav --metrics m.json");
    let recipe = folder.read("a.json");
    folder.write("a.lrc", "mine");
    folder.run("--model own --replay a.json --out a.lrc");
    folder.run("--out b.wav --metrics m.json");
    folder.run("--out b.wav --metrics a.json");
    assert_eq!(folder.names_in("m3-replaced"), ["a-2.json", "a.lrc"]);
    assert!(folder.read("m3-replaced/a.lrc") == b"mine" && folder.read("m3-replaced/a-2.json") == recipe);
}

#[test]
fn what_would_keep_a_file_from_being_kept_is_found_first() {
    let folder = Folder::new();
    folder.run("--out a.wav");
    folder.write("m3-replaced", "");
    folder.refuses("--out a.wav --duration 360 --steps 1000", 1, "m3-replaced is a file");
    folder.refuses(&format!("--out {}.wav --duration 360 --steps 1000", "a".repeat(250)), 1, "too long");
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_and_permissions_stay() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = Folder::new();
    fs::create_dir(folder.path("library")).unwrap();
    folder.run("--out library/a.flac");
    fs::set_permissions(folder.path("library/a.flac"), PermissionsExt::from_mode(0o600)).unwrap();
    symlink("library/a.flac", folder.path("link.flac")).unwrap();
    says(0, folder.bare("export link.flac --out link.flac --title New"));
    assert_eq!(m3::audio::Tags::read(folder.path("library/a.flac")).unwrap().title.unwrap(), "New");
    assert!(folder.path("library/a.json").exists());
    folder.run("--seed 6 --out link.flac");
    assert_eq!(folder.json("library/a.json")["audio_sha256"], sha256(folder.read("link.flac")));
    assert!(folder.path("link.flac").is_symlink());
    for name in ["library/a.flac", "library/m3-replaced/a.flac"] {
        assert_eq!(folder.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
    symlink("library/new.flac", folder.path("dangling.flac")).unwrap();
    says(0, folder.bare("export link.flac --out dangling.flac"));
    assert!(folder.path("dangling.flac").is_symlink() && folder.path("library/new.flac").is_file());
}

fn files_in(folder: &Path) -> Vec<std::path::PathBuf> {
    [folder, &folder.join("m3-replaced")].into_iter().flat_map(|it| m3_files::list(it).unwrap_or_default()).collect()
}

fn is_audio(path: &Path) -> bool {
    m3::audio::Container::of(path).is_ok()
}

/// The hash of the audio that a finished recipe gives.
fn promised(recipe: &Path) -> Option<String> {
    let song = m3::Recipe::read(recipe).ok().and_then(|recipe| recipe.audio_sha256);
    song.or_else(|| m3::speech::Recipe::read(recipe).ok().filter(|it| it.is_finished())?.audio_sha256().map(Into::into))
}

#[test]
fn after_any_steps_every_take_that_was_finished_is_on_disk_with_a_recipe() {
    let mut kills = 0;
    for seed in 0..4 {
        let folder = Folder::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut takes = BTreeSet::new();
        let mut recipes = BTreeSet::new();
        let mut steps = Vec::new();
        for _ in 0..25 {
            let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
            let [source, out] = [(); 2].map(|()| format!("{}.{}", pick(&["a", "b"]), pick(&["wav", "flac"])));
            let recipe = format!("{}.json", pick(&["a", "b"]));
            let (number, title) = (pick(&["1", "2", "3"]), pick(&["One", "Two"]));
            let command = match pick(&["make", "edit", "more", "replay", "cut", "export", "batch", "speak", "redo"]) {
                "make" => folder.command(&format!("--seed {number} --out {out}")),
                "edit" => folder.command(&format!("--replace {recipe} --from 0 --to 0.1 --seed {number} --out {out}")),
                "more" => folder.command(&format!("--continue {recipe} --extend 0.1 --seed {number} --out {out}")),
                "replay" => folder.command(&format!("--replay {recipe} --steps {number} --out {out}")),
                "cut" => folder.command(&format!("--replay {recipe} --duration 0.{number} --out {out}")),
                "export" => folder.bare(&format!("export {source} --title {title} --out {out}")),
                "speak" => speak(&folder, &format!("--text {title} --seed {number} --out {out}")),
                "redo" => speak(&folder, &format!("--redo 1 --out {out}")),
                _ => {
                    let line = json!({"caption": number, "lyrics": "la", "duration": 0.4, "steps": 1, "title": title, "out": out});
                    folder.write("lines.txt", line.to_string());
                    let mut command = folder.bare("batch lines.txt --backend cpu --model");
                    command.arg(&*PACKAGE);
                    command
                }
            };
            steps.push(format!("{:?}", command.get_args().take(9).collect::<Vec<_>>()));
            let mut child = quietly(command);
            if random.usize(..4) == 0 {
                // From the moment at which it takes its name.
                let has_lock = || folder.names().iter().any(|name| *name == format!(".{out}.lock"));
                while !has_lock() && child.try_wait().unwrap().is_none() {
                    std::thread::sleep(Duration::from_micros(200));
                }
                std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
                kills += usize::from(child.try_wait().unwrap().is_none());
                kill(child);
            } else {
                assert!(child.wait().unwrap().code().is_some_and(|code| code < 3), "{steps:#?}");
            }

            let files = files_in(&folder.path(""));
            let audio =
                BTreeSet::from_iter(files.iter().filter(|it| is_audio(it)).map(|it| sha256_of_file(it).unwrap()));
            let promises = BTreeSet::from_iter(files.iter().filter_map(|path| promised(path)));
            assert!(audio.is_superset(&takes), "seed {seed} lost audio: {steps:#?}");
            assert!(promises.is_superset(&recipes), "seed {seed} lost a recipe: {steps:#?} left {files:#?}");
            takes = audio;
            recipes = promises;
        }
        assert!(takes.len() >= 6 && recipes.len() >= 5, "seed {seed} made too little");
    }
    assert!(kills > 0);
}
