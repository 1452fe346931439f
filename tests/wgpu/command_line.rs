//! `m3-run` in a process of its own, with the machine's adapters and with none.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use m3_kernels::cuda;
use m3_kernels::wgpu::Kind;
use m3_test_support::common::{Folder, PACKAGE, contains, ends_with, says};
use m3_test_support::server::{Server, song};
use m3_test_support::wgpu::adapter;
use serde_json::{Value, json};

const FIRST_RUN: &str = "compiling and checking the kernels";

fn with_adapters(mut command: Command) -> Command {
    command.env_remove("WGPU_BACKEND");
    command
}

fn json_of(mut command: Command) -> Value {
    serde_json::from_slice(&ends_with(0, &mut command).stdout).unwrap()
}

#[test]
fn with_no_adapter_wgpu_refuses_and_devices_lists_the_cpu() {
    let folder = Folder::new();
    folder.refuses("--backend wgpu", 1, "no Vulkan, Metal or DX12 adapter was found; install");
    let listed = json_of(folder.bare("devices --json --backend cpu"));
    let cpu = listed["devices"].as_array().unwrap().last().unwrap();
    assert!(cpu["backend"] == "cpu" && cpu["chosen"] == true && cpu["free_bytes"].as_u64() > Some(0), "{listed}");
    contains(&says(0, folder.bare("devices --backend wgpu")), "none would be used");
}

#[test]
fn a_song_is_tested_for_once_and_is_the_same_replayed_profiled_and_served() {
    let Some(adapter) = adapter() else { return };
    let folder = Folder::new();
    let run = |words: &str| says(0, with_adapters(folder.command(&format!("--backend wgpu {words}"))));
    // The self-test is the quick op suite, which the adapter must pass with all its features.
    let said = run("--out song.wav --metrics metrics.json");
    assert!(said.contains(&adapter.to_string()) && said.contains(FIRST_RUN), "{said}");
    assert!(!said.contains("passes its self-test only") && !said.contains("rounding depends"), "{said}");
    assert!(folder.json("metrics.json")["backend"] == "wgpu" && folder.json("song.json")["backend"] == "wgpu");

    let tested = tested_shaders(&folder);
    assert!(!run("--replay song.json --out again.wav").contains(FIRST_RUN));
    contains(&folder.run("--replay song.json --out cpu.wav"), "the recipe was made with --backend wgpu");
    contains(&says(1, with_adapters(folder.command("--backend wgpu --memory-limit 100kB"))), "not enough memory");
    contains(&run("--profile --out timed.wav"), "DiT linear");
    assert!(folder.read("again.wav") == folder.read("song.wav") && folder.read("timed.wav") == folder.read("song.wav"));

    let mut serve = with_adapters(folder.bare("serve --port 0 --backend wgpu --songs songs"));
    serve.arg("--model").arg(&*PACKAGE).env_remove("M3_API_KEY");
    let server = Server::spawn(&folder, serve);
    let before = tested_shaders(&folder);
    let jobs = [song(json!({"seed": 6, "takes": 2})), song(json!({"format": "wav"}))].map(|job| server.submit(&job));
    assert!(server.audio(&jobs[1], 1) == folder.read("song.wav"));
    // Those for several takes were not known when the server started.
    assert!(tested > 20 && tested_shaders(&folder) > before, "{tested}, {before}");
}

fn verdicts(folder: &Folder) -> Vec<Value> {
    let files = folder.path("cache/m3/selftest").read_dir().into_iter().flatten();
    files.filter_map(|file| serde_json::from_slice(&fs::read(file.ok()?.path()).ok()?).ok()).collect()
}

/// How many of the model's own have been run in a child.
fn tested_shaders(folder: &Folder) -> usize {
    verdicts(folder).iter().filter_map(|verdict| Some(verdict["shaders"].as_array()?.len())).sum()
}

/// A first song, on a driver whose compiler crashes on any product of cooperative matrices.
fn on_a_crashing_driver(folder: &Folder) -> Option<Command> {
    let adapter = adapter()?;
    if adapter.kind != Kind::Software || adapter.form(m3::Precision::Fast).unwrap().matrices.is_none() {
        m3_cuda_sim::skip("only a recent lavapipe is known to crash");
        return None;
    }
    let mut command = with_adapters(folder.command("--backend wgpu"));
    command.env("LP_NATIVE_VECTOR_WIDTH", "512");
    Some(command)
}

#[test]
fn a_compiler_that_crashes_is_outlived_and_the_test_goes_on() {
    let folder = Folder::new();
    let Some(mut command) = on_a_crashing_driver(&folder) else { return };
    let mut run = command.stderr(Stdio::piped()).spawn().unwrap();
    let has_crashed =
        || verdicts(&folder).iter().any(|it| it["failure"].as_str().is_some_and(|why| why.contains("crashed")));
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    // The first line may be from before the crash.
    let goes_on = lines.any(|_| has_crashed()) && lines.any(|line| line.contains("checking the kernels: "));
    run.kill().and_then(|()| run.wait()).unwrap();
    assert!(goes_on);
}

#[test]
#[ignore = "takes minutes on lavapipe; tools/check-wgpu runs it"]
fn a_compiler_that_crashes_costs_one_notice_and_not_the_song() {
    let folder = Folder::new();
    let Some(command) = on_a_crashing_driver(&folder) else { return };
    let said = says(0, command);
    let notices = Vec::from_iter(said.lines().filter(|line| line.contains("self-test")));
    assert!(
        matches!(notices[..], [it] if it.contains("without cooperative matrices") && it.contains("crashed")),
        "{said}"
    );
    assert_eq!(folder.json("song.json")["backend"], "wgpu");
}

#[test]
#[cfg(target_os = "linux")]
fn what_a_driver_prints_is_shown_only_if_no_device_works() {
    if adapter().is_none() {
        return;
    }
    let folder = Folder::new();
    let said = |status, words: &str, drivers: Option<&str>| {
        let mut command = with_adapters(folder.bare(words));
        command.env("VK_LOADER_DEBUG", "error,driver").env_remove("XDG_RUNTIME_DIR");
        for name in ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"] {
            command.envs(drivers.map(|file| (name, file)));
        }
        String::from_utf8(ends_with(status, &mut command).stderr).unwrap()
    };
    assert_eq!(said(0, "devices --backend wgpu", None), "");
    contains(&said(1, "--demo --backend wgpu", Some("absent.json")), "absent.json");
}

#[test]
fn auto_never_takes_a_software_adapter_and_devices_says_so() {
    let Some(adapter) = adapter() else { return };
    if adapter.kind != Kind::Software || cuda::driver_is_present() {
        return m3_cuda_sim::skip("this machine has a GPU");
    }
    let folder = Folder::new();
    contains(&says(0, with_adapters(folder.command("--backend auto"))), "so this runs on the CPU");
    for (backend, expected) in [("auto", "cpu"), ("wgpu", "software")] {
        let listed = json_of(with_adapters(folder.bare(&format!("devices --json --backend {backend}"))));
        let devices = listed["devices"].as_array().unwrap();
        let chosen = devices.iter().filter(|device| device["chosen"] == true);
        assert_eq!(Vec::from_iter(chosen.map(|device| &device["kind"])), [expected], "{listed}");
        assert_eq!(devices[0]["name"], adapter.to_string());
        assert_eq!(devices[0]["free_bytes"].is_u64(), adapter.memory().is_some());
    }
}

#[test]
fn what_cannot_run_is_explained_and_leaves_no_file() {
    if adapter().is_none() {
        return;
    }
    for (words, without, expected) in
        [("--device 99", "", "there is no wgpu device 99"), ("", "f17", "M3_WGPU_WITHOUT has \"f17\"")]
    {
        // Drivers keep their compiled shaders in the cache folder.
        let (folder, cache) = (Folder::new(), Folder::new());
        let mut command = with_adapters(folder.command(&format!("--backend wgpu {words}")));
        command.env("M3_WGPU_WITHOUT", without).env("XDG_CACHE_HOME", cache.path(""));
        contains(&says(1, command), expected);
        assert_eq!(folder.names(), [""; 0], "{expected}");
    }
}
