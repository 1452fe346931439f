//! Where output goes, and what it may replace.

use std::io::Read;
use std::process::Stdio;

use m3_test_support::common::*;

#[test]
fn default_names_never_replace_a_file_and_an_explicit_one_does() {
    let folder = Folder::new();
    folder.write("song.wav", "mine");
    folder.write("song-2.json", "also mine");
    folder.run("");
    assert_eq!(folder.names(), ["song-2.json", "song-3.json", "song-3.wav", "song.wav"]);
    folder.run("--out song.wav");
    folder.run("--out song-3.wav");
    assert!(folder.read("song.wav") == folder.read("song-3.wav") && folder.read("m3-replaced/song.wav") == b"mine");
    assert_eq!(folder.names_in("m3-replaced"), ["song.wav"]);
}

#[test]
fn destinations_are_checked_before_the_work() {
    let folder = Folder::new();
    folder.write("caption.json", "{\"genre\": \"folk\"}");
    std::fs::create_dir(folder.path("folder.wav")).unwrap();
    for (words, status, message) in [
        ("--out absent/a.wav", 1, "a folder that exists"),
        ("--out folder.wav", 1, "not an ordinary file"),
        ("--metrics absent/m.json", 1, "absent/m.json"),
        ("--out-dir caption.json", 1, "--out-dir"),
        ("--out caption.wav", 1, "not a recipe"),
        ("--out a.wav --metrics a.json", 2, "written over"),
        ("--caption-file caption.json --trace ./caption.json", 2, "written over"),
        ("--out a.ogg", 2, ".wav, .flac or .mp3"),
        ("--out a.flac --sample-format f32", 2, "--sample-format f32"),
        ("--out - --normalize", 2, "--normalize"),
    ] {
        // A song this long would take hours.
        folder.refuses(&format!("{words} --duration 360 --steps 1000"), status, message);
    }
}

#[test]
fn a_stream_has_the_files_samples() {
    let folder = Folder::new();
    let stream = ends_with(0, &mut folder.command("--out - --duration 9")).stdout;
    assert_eq!(folder.names(), ["song.json"]);
    folder.run("--out a.wav --duration 9");
    let file = folder.read("a.wav");
    assert!(stream[8..40] == file[8..40] && stream[40..44] == [0xff; 4] && stream[44..] == file[44..]);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let folder = Folder::new();
    let mut child =
        folder.command("--out - --duration 360").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !String::from_utf8(output.stderr).unwrap().contains("error"));
}

#[test]
fn a_dry_run_prints_the_plan_and_a_refusal_names_a_duration_that_fits() {
    let folder = Folder::new();
    let plan = |words: &str| {
        String::from_utf8(ends_with(0, &mut folder.command(&format!("--dry-run {words}"))).stdout).unwrap()
    };
    assert!(plan("--duration 300").starts_with("resident: ") && folder.names().is_empty());

    let tight = "--takes 16 --memory-limit 40MiB";
    let said = String::from_utf8(ends_with(1, &mut folder.command(&format!("{tight} --duration 300"))).stderr).unwrap();
    let seconds: usize = said.split("--duration ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(plan(&format!("{tight} --duration {seconds}")).starts_with("staged: "));
    folder.refuses(&format!("{tight} --duration {}", seconds + 1), 1, "not enough memory");
}

#[test]
fn a_refusal_names_the_variants_that_fit() {
    let folder = Folder::new();
    let mut request = request(10);
    (request.lyrics, request.settings.steps) = ("la".into(), 2);
    let plan = engine(weights("q4_0")).plan(&request).unwrap();
    let limit = plan.compose_bytes.max(plan.render_bytes);
    for dry_run in ["", "--dry-run"] {
        let words = format!("--variant f32 --memory-limit {limit} {dry_run}");
        folder.refuses(&words, 1, "--variant q4_0 or q4_0-slim would fit");
    }
    folder.run(&format!("--variant q4_0 --memory-limit {limit}"));
}
