//! `tools/on-a-card`, at its small size.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use m3_cuda_sim::Config;
use m3_test_support::common::{Folder, contains, says};

use crate::command_line::{MACHINE, on};

const M3_RUN: &str = env!("CARGO_BIN_EXE_m3-run");

/// With no time limit to speak of, and the folder's own programs ahead of the system's.
fn on_a_card(folder: &Folder, programs: &Path, words: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/on-a-card"));
    command.current_dir(folder.path("")).args(["--small", "--seconds", "100000", "--programs"]).arg(programs);
    command.env("PATH", format!("{}:{}", folder.path("").display(), std::env::var("PATH").unwrap()));
    command.env("XDG_CACHE_HOME", folder.path("cache")).args(words.split_whitespace());
    command
}

fn built() -> &'static Path {
    Path::new(M3_RUN).parent().unwrap()
}

fn script(folder: &Folder, name: &str, body: &str) {
    folder.write(name, format!("#!/usr/bin/env bash\n{body}\n"));
    fs::set_permissions(folder.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// The report, after a check of the verdicts in its summary.
#[track_caller]
fn report(folder: &Folder, expected: [&str; 6]) -> String {
    let report = String::from_utf8(folder.read("m3-card-report.txt")).unwrap();
    let summary = report.split("\n\n").nth(1).unwrap();
    assert_eq!(Vec::from_iter(summary.lines().map(|line| line[..12].trim())), expected, "{report}");
    report
}

#[test]
fn it_runs_through_on_the_cpu() {
    let folder = Folder::new();
    says(0, on_a_card(&folder, built(), "--backend cpu"));
    let report = report(&folder, ["skipped", "passed", "passed", "passed", "skipped", "passed"]);
    [" passed, 0 failed", "fast: the audio is", "4 x 0.2 s"].iter().for_each(|words| contains(&report, words));
}

#[test]
#[ignore = "takes minutes on the simulator, so CI runs it as a step of its own"]
fn it_runs_through_on_the_simulator() {
    let folder = Folder::new();
    // The step before has run this very self-test.
    script(&folder, "compute-sanitizer", r#"echo "sanitizer got $1 $2 for $("$5" --version | cut -c -6) ${*:6}""#);
    says(0, on(&MACHINE, &Config::default(), on_a_card(&folder, built(), "")));
    let report = report(&folder, ["passed"; 6]);
    [" SMs, CUDA ", "got --tool memcheck for m3-run selftest --quick --precision fast --backend cuda", "4 x 0.2 s"]
        .iter()
        .for_each(|words| contains(&report, words));
}

#[test]
fn each_wrong_result_fails_its_step_and_the_others_still_run() {
    let folder = Folder::new();
    script(&folder, "compute-sanitizer", "exit 1");
    // A card is played by the CPU.
    let faulty = format!(
        r#"set -- "${{@/#cuda/cpu}}"
        case "$M3_CUDA_GRAPHS $*" in
        *selftest* | *"--takes 4"*) exit 1 ;;
        *bench*) exit 0 ;;
        1* | *"exact --force"*) exec {M3_RUN} "$@" --guidance 1.8 ;;
        *) exec {M3_RUN} "$@" ;;
        esac"#
    );
    script(&folder, "m3-run", &faulty);
    says(1, on_a_card(&folder, &folder.path(""), ""));
    let report = report(&folder, ["FAILED", "FAILED", "FAILED", "passed", "FAILED", "FAILED"]);
    ["exact: the audio is", "with M3_CUDA_GRAPHS=0 M3_CUDA_OVERLAP=1."].iter().for_each(|it| contains(&report, it));
}

#[test]
fn a_step_with_no_time_left_does_not_pass() {
    let folder = Folder::new();
    says(1, on_a_card(&folder, built(), "--backend cpu --seconds 0"));
    let late = "OUT OF TIME";
    report(&folder, ["skipped", late, late, late, "skipped", late]);
    contains(&says(2, on_a_card(&folder, &folder.path("nowhere"), "")), "m3-run was not found");
}
