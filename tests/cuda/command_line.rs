//! `m3-run` in a process of its own, with the simulator as its driver.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use m3_cuda_sim::{Config, Report, environment, skip, skips_on_a_card, uses_real_driver};
use m3_test_support::common::{Folder, PACKAGE, contains, ends_with, says};
use m3_test_support::server::{Server, song, until};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::dry;

pub const FIRST_RUN: &str = "compiling and checking the kernels";

/// A folder with the driver, and with a cache in which the default card has passed its self-test.
pub static MACHINE: LazyLock<PathBuf> = LazyLock::new(|| {
    let machine = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
    let said = says(0, on(&machine, &Config::default(), Folder::new().command("--backend cuda --dry-run")));
    assert!(said.contains(FIRST_RUN), "{said}");
    machine
});

pub fn on(machine: &Path, config: &Config, mut command: Command) -> Command {
    command.envs(environment(config, machine).unwrap()).env("XDG_CACHE_HOME", machine);
    command
}

#[test]
fn auto_takes_the_card_and_says_so_and_tests_it_only_once() {
    let folder = Folder::new();
    for backend in ["auto", "cuda"] {
        let words = format!("--backend {backend} --duration 0.1 --out {backend}.wav --metrics metrics.json");
        let said = says(0, on(&MACHINE, &Config::default(), folder.command(&words)));
        assert!(said.contains(" SMs, CUDA ") && !said.contains(FIRST_RUN), "{said}");
        let metrics = folder.json("metrics.json");
        assert!(metrics["backend"] == "cuda" && metrics["peak_device_bytes"].as_u64() > Some(0), "{metrics}");
    }
    assert!(folder.read("auto.wav") == folder.read("cuda.wav"));
}

#[test]
fn a_pass_holds_for_the_same_build_in_another_executable() {
    let folder = Folder::new();
    let original = folder.command("--backend cuda --dry-run");
    // The copy has a later date. With `fs::copy`, another test's child could inherit it open, and it would not start.
    ends_with(0, Command::new("cp").arg(original.get_program()).arg(folder.path("python")));
    let mut copy = Command::new(folder.path("python"));
    copy.args(original.get_args()).current_dir(folder.path(""));
    let said = says(0, on(&MACHINE, &Config::default(), copy));
    assert!(said.contains(" SMs, CUDA ") && !said.contains(FIRST_RUN), "{said}");
}

#[test]
fn with_no_driver_auto_takes_the_cpu_and_cuda_refuses() {
    if uses_real_driver() || ["/proc/driver/nvidia", "/dev/dxg"].iter().any(|path| Path::new(path).exists()) {
        return skip("this machine has a driver");
    }
    let folder = Folder::new();
    folder.refuses("--backend cuda", 1, "no NVIDIA driver was found; install");
    folder.refuses("--backend auto --device 0", 1, "no NVIDIA driver was found; install");
    contains(&folder.run("--backend auto"), "no GPU was found, so this runs on the CPU");
}

#[test]
fn what_cannot_run_is_explained_and_leaves_no_file() {
    if skips_on_a_card() {
        return;
    }
    let default = Config::default;
    for (config, words, expected) in [
        (Config { stub: true, ..default() }, "", "take its `stubs` folder off LD_LIBRARY_PATH"),
        (Config { driver: 11080, ..default() }, "", "supports CUDA 11.8, and m3 needs 12.0"),
        (Config { devices: 0, ..default() }, "", "finds no card"),
        (Config { arch: 70, ..default() }, "", "has compute capability 7.0, and m3 needs 7.5"),
        (default(), "--device 1", "there is no CUDA device 1"),
        (default(), "--flow-device 1", "there is no CUDA device 1"),
        (Config { memory: 100 << 20, ..default() }, "", "not enough memory"),
        (Config { memory: 200 << 20, ..default() }, "--duration 360 --takes 4", "would fit"),
        (Config { fail_alloc: Some(30), memory: 500 << 20, ..default() }, "", "is out of memory"),
        // A card that computes nothing stands for wrong kernels. It is asked twice, as a failure must not be kept.
        (Config { sms: 7, ..dry() }, "", "the self-test"),
    ] {
        for backend in ["auto", "cuda"] {
            let folder = Folder::new();
            contains(
                &says(1, on(&MACHINE, &config, folder.command(&format!("--backend {backend} {words}")))),
                expected,
            );
            assert_eq!(folder.names(), [""; 0], "{expected}");
        }
    }
}

#[test]
fn a_full_card_is_not_blamed_on_the_kernels() {
    if !skips_on_a_card() {
        let config = Config { sms: 8, memory: 1000, ..Config::default() };
        let said = says(1, on(&MACHINE, &config, Folder::new().command("--backend cuda")));
        assert!(said.contains("is out of memory") && !said.contains("bug ticket"), "{said}");
    }
}

#[test]
fn selftest_reports_each_case() {
    let folder = Folder::new();
    let selftest = folder.bare("selftest --quick --backend cuda --precision fast");
    let said = says(0, on(&MACHINE, &Config { arch: 120, driver: 13000, ..Config::default() }, selftest));
    assert!(said.contains(" SMs, CUDA ") && said.contains("  ok  ") && said.contains(" passed, 0 failed"), "{said}");
}

#[test]
fn selftest_fails_on_wrong_kernels() {
    if !skips_on_a_card() {
        let folder = Folder::new();
        let said = says(1, on(&MACHINE, &dry(), folder.bare("selftest --quick --backend cuda --precision fast")));
        assert!(said.contains("FAILED") && said.contains("bug ticket"), "{said}");
    }
}

#[test]
fn two_cards_share_the_work_and_give_the_song_of_one() {
    if skips_on_a_card() {
        return;
    }
    let folder = Folder::new();
    let config = Config { devices: 2, report: Some(folder.path("counts.json")), ..Config::default() };
    let run = |words: &str| {
        says(0, on(&MACHINE, &config, folder.command(&format!("--backend cuda --duration 0.1 {words}"))));
        let reports: [Report; 2] = serde_json::from_value(folder.json("counts.json")).unwrap();
        assert!(reports.iter().all(|report| report.faults.is_empty() && report.allocated_bytes == 0));
        reports.map(|report| ["sample", "conv_512x4"].map(|kernel| report.kernels.contains_key(kernel)))
    };
    assert_eq!(run("--device 1 --out one.wav"), [[false, false], [true, true]]);
    assert_eq!(run("--device 1 --flow-device 0 --out two.wav"), [[false, true], [true, false]]);
    assert!(folder.read("one.wav") == folder.read("two.wav"));
}

#[test]
fn profile_times_each_op_and_changes_nothing() {
    let folder = Folder::new();
    let run = |words| {
        says(0, on(&MACHINE, &Config::default(), folder.command(&format!("--backend cuda --duration 0.1 {words}"))))
    };
    run("--out plain.wav");
    contains(&run("--out timed.wav --profile"), "DiT linear");
    assert_eq!(folder.json("plain.json")["codes"], folder.json("timed.json")["codes"]);
}

#[test]
fn bench_measures_every_stage_and_keeps_its_tile_shapes() {
    let bench = Folder::new();
    let command = bench.bare("bench --backend cuda --only dit --layers 1 --duration 9 --steps 2 --json");
    let results: Value = serde_json::from_slice(&ends_with(0, &mut on(&MACHINE, &dry(), command)).stdout).unwrap();
    let is_measured = |value: &Value| value.as_f64().is_some_and(f64::is_normal);
    assert!(
        ["limit_gb_per_s", "limit_gflop_per_s", "wall_s"].iter().all(|key| is_measured(&results[key])),
        "{results}"
    );
    let stages = results["stages"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(stages.iter().map(|stage| &stage["name"])),
        ["prompt token", "frame", "DiT step", "vocoder window"]
    );
    let kernels = results["kernels"].as_array().unwrap();
    assert!(
        kernels.len() > 10 && stages.iter().chain(kernels).all(|line| is_measured(&line["gflop_per_s"])),
        "{results}"
    );

    let tiles = MACHINE.join("m3/tiles").read_dir().unwrap().next().unwrap().unwrap().path();
    contains(&fs::read_to_string(tiles).unwrap(), "2048 inputs");
}

/// A subcommand on the tiny package.
fn subcommand(folder: &Folder, config: &Config, words: &str) -> Command {
    let mut command = on(&MACHINE, config, folder.bare(words));
    command.arg("--model").arg(&*PACKAGE).env_remove("M3_API_KEY");
    command
}

#[test]
fn eval_and_calibrate_measure_what_they_do_on_the_cpu() {
    let folder = Folder::new();
    folder.run("--duration 0.04 --steps 1 --out song.wav");
    let run = |words: &str| {
        ends_with(0, &mut subcommand(&folder, &Config::default(), &format!("{words} --steps 1 --recipe song.json")))
    };
    let [cpu, cuda] = ["cpu", "cuda"].map(|backend| {
        run(&format!("calibrate --no-costs --variant f32 --backend {backend} --out {backend}"));
        run(&format!("eval --reference q4_0 --variant q4_0-slim --backend {backend} --max-kl 0"));
        // In fast precision, each back end rounds its activations in its own way.
        let eval = run(&format!("eval --reference f32 --variant q4_0 --backend {backend} --precision exact --json"));
        (folder.read(backend), serde_json::from_slice::<Value>(&eval.stdout).unwrap())
    });

    for figure in ["/semantic/kl", "/depth/0/kl", "/latent_snr_db"] {
        let [expected, found] = [&cpu.1, &cuda.1].map(|results| results.pointer(figure).unwrap().as_f64().unwrap());
        assert!((found / expected - 1.0).abs() < 1e-3, "{figure}: {found}, not {expected}");
    }
    let [expected, found] = [&cpu.0, &cuda.0].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert!(!expected.is_empty() && expected.len() == found.len());
    for name in expected.names() {
        let [expected, found] = [&expected, &found].map(|file| {
            let words = file.tensor(name).unwrap().data().as_chunks().0;
            Vec::from_iter(words.iter().map(|&bytes| f32::from_le_bytes(bytes)))
        });
        let error: f32 = expected.iter().zip(&found).map(|(a, b)| (a - b).abs()).sum();
        assert!(error <= 0.01 * expected.iter().map(|value| value.abs()).sum::<f32>(), "{name}");
    }
}

#[test]
fn a_server_that_loses_its_card_exits_and_keeps_the_jobs_that_wait() {
    if skips_on_a_card() {
        return;
    }
    let folder = Folder::new();
    let start = |config, backend| {
        Server::spawn(&folder, subcommand(&folder, &config, &format!("serve --port 0 --batch 1 --backend {backend}")))
    };
    let jobs = [song(json!({"min_duration": 360, "steps": 1000, "step_tolerance": 0})), song(json!({}))];
    // A server on the CPU takes the jobs, so that both are in line however soon the fault comes.
    let server = start(dry(), "cpu");
    let [running, waiting] = jobs.map(|job| server.submit(&job));
    drop(server);

    let mut server = start(Config { fail_launch: Some(20_000), ..dry() }, "cuda");
    assert_eq!(until(|| server.process.try_wait().unwrap()).code(), Some(1));
    contains(&String::from_utf8(folder.read("log")).unwrap(), "start the server again");

    let server = start(dry(), "cuda");
    contains(server.wait(&running, "failed")["error"].as_str().unwrap(), "launch failure");
    server.wait(&waiting, "done");
}
