//! The README's command for the real model, as a new user meets it: on a small card, and before any download.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use m3_cuda_sim::{Config, environment, skips_on_a_card};
use m3_model::Component;
use m3_test_support::common::says;

use crate::inventory::{in_repository, lists, sidecar, write_gguf};
use crate::mock_hub::{COMMIT, MockHub};
use crate::published::{ggufs, ours};
use crate::support::*;

const M3_RUN: &str = env!("CARGO_BIN_EXE_m3-run");

/// A hub that lists audio.cpp's files at their sizes. They are in `published`, as their true headers over holes.
fn audiocpp(scratch: &mut Scratch) -> MockHub {
    let mut tokenizer = Vec::new();
    let packed = fs::read(in_repository("tests/golden/tokenizer.json.xz")).unwrap();
    lzma_rs::xz_decompress(&mut &packed[..], &mut tokenizer).unwrap();
    let hub = MockHub::serve([("tokenizer/tokenizer.json".into(), tokenizer)].into());
    let mut state = hub.state();
    state.id = "audio-cpp/MiniMax-Music3-GGUF";
    for component in Component::ALL {
        state.files.insert(format!("config/{component}.json"), sidecar(component).into());
    }
    for list in lists("audiocpp") {
        let name = list.replace("audiocpp-", "") + ".gguf";
        write_gguf(scratch, &list, &format!("published/{name}"), &[]);
        state.sizes.insert(name.clone(), scratch.path("published").join(&name).metadata().unwrap().len());
        state.files.insert(name.clone(), name.into());
    }
    drop(state);
    scratch.environment.extend([("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.endpoint.clone())]);
    hub
}

/// The commands as the README has them, then `more`.
fn readme(scratch: &Scratch, card: &Config, more: &str) -> Command {
    let text = fs::read_to_string(in_repository("README.md")).unwrap();
    let commands = text.split_once("\nm3-run caption ").unwrap().1.split_once("\n```").unwrap().0;
    let (fields, words) = commands.split_once("\nm3-run --model ").unwrap();
    let mut command = scratch.command("sh");
    command.arg("-c").arg(format!("\"$0\" caption {fields} && exec \"$0\" --model {words} {more}")).arg(M3_RUN);
    command.envs(environment(card, &scratch.path("")).unwrap()).env("WGPU_BACKEND", "noop");
    command
}

fn seconds_after(words: &str, said: &str) -> f64 {
    m3::parse_time(said.split_once(words).expect(said).1.split([' ', ',']).next().unwrap()).unwrap()
}

#[test]
fn with_six_and_a_half_gibibytes_free_it_is_planned_before_the_download_and_starts() {
    if skips_on_a_card() {
        return;
    }
    let mut scratch = Scratch::empty();
    let hub = audiocpp(&mut scratch);
    scratch.write("lyrics.txt", "[verse]\nPaper boats along the gutter, sailing home before the rain\n".repeat(24));
    let card = Config { memory: 13 << 29, ..Config::default() };

    let said = says(0, readme(&scratch, &card, "--dry-run"));
    println!("{said}");
    assert_mentions(&said, &["staged: ", "variant: q4_0", "download: 8.43 GB", "estimated time: about "]);
    let foreseen = seconds_after("for a song of up to ", &said);
    let small = Config { memory: 5 << 30, ..card.clone() };
    assert_mentions(&says(1, readme(&scratch, &small, "")), &["not enough memory", "up to 1:00"]);
    assert_mentions(&says(1, readme(&scratch, &card, "--duration 300")), &["not enough memory", "would fit"]);
    assert_eq!(ggufs(&hub), "");

    let snapshots = scratch.path("hf/hub/models--audio-cpp--MiniMax-Music3-GGUF/snapshots");
    fs::create_dir_all(&snapshots).unwrap();
    fs::rename(scratch.path("published"), snapshots.join(COMMIT)).unwrap();
    // The card has passed its self-test, and from here on only checks what it is given.
    let mut run = readme(&scratch, &Config { dry: true, ..card }, "").stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut said = String::new();
    let has_started = lines.inspect(|line| said += &format!("{line}\n")).any(|line| line.starts_with("composing"));
    run.kill().and_then(|()| run.wait()).unwrap();
    println!("{said}");
    assert!(has_started, "{said}");
    let bound = seconds_after("note: memory holds ", &said);
    // The stand-in for the files has a wider head, which is worth five seconds.
    assert!(bound >= 180.0 && (bound - foreseen).abs() <= 10.0, "{bound} s, and {foreseen} s were foreseen");
}

#[test]
fn a_terminal_is_asked_about_hours_of_work_before_any_download() {
    let (scratch, hub) = ours();
    let endless = "--backend cpu --model me/repo:q8_0 --caption folk --lyrics la --duration 360 --steps 1000 --step-tolerance 0 \
                   --hop-frames 1 --takes 16";
    // What is said until the run ends or names its seeds, and whether it did the latter.
    let run = |more: &str, typed: &str| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = scratch.command(M3_RUN);
        command.args(format!("{endless} {more}").split_whitespace());
        let mut run = command.stdin(terminal.slave.try_clone().unwrap()).stderr(terminal.slave).spawn().unwrap();
        drop(command);
        let mut user = File::from(terminal.master);
        user.write_all(typed.as_bytes()).unwrap();
        let mut said = Vec::new();
        let has_started = BufReader::new(&user).bytes().map_while(Result::ok).any(|byte| {
            said.push(byte);
            said.ends_with(b"seeds ")
        });
        run.kill().and_then(|()| run.wait()).unwrap();
        (String::from_utf8_lossy(&said).into_owned(), has_started)
    };
    for typed in ["\n", "no\n"] {
        let (said, has_started) = run("", typed);
        assert_mentions(&said, &["this would take about ", "16 takes of 6:00", "Go on?", "cancelled"]);
        assert!(!has_started && ggufs(&hub).is_empty(), "{said}");
    }
    let (said, has_started) = run("", "Y\n");
    assert!(has_started && said.matches("Go on?").count() == 1 && !ggufs(&hub).is_empty(), "{said}");
    assert!(!run("", "n\n").1, "it is asked of a model that is here too");
    let (said, has_started) = run("--yes", "n\n");
    assert!(has_started && said.contains("this would take") && !said.contains("Go on?"), "{said}");
}

#[test]
fn far_too_much_text_is_refused_before_the_download_and_the_device_is_named_once() {
    let (mut scratch, hub) = ours();
    scratch.environment.insert("WGPU_BACKEND", "noop".into());
    let run = |status, lines| {
        scratch.write("lyrics.txt", "Paper boats along the gutter\n".repeat(lines));
        let mut command = scratch.command(M3_RUN);
        command.args("--model me/repo --caption folk --lyrics-file lyrics.txt --duration 0.2 --steps 1".split(' '));
        says(status, command)
    };
    assert!(run(1, 2000).contains("the model takes 5000") && ggufs(&hub).is_empty());
    let said = run(0, 1);
    assert_eq!(said.matches("no GPU was found").count(), usize::from(!m3_kernels::cuda::driver_is_present()), "{said}");
}

#[test]
fn a_server_or_a_batch_fetches_no_model_that_could_make_no_song() {
    let (scratch, hub) = ours();
    scratch.write("none.jsonl", "");
    for words in ["serve --port 0", "batch none.jsonl"] {
        let mut command = scratch.command(M3_RUN);
        command.args(format!("{words} --model me/repo --backend cpu --memory-limit 100kB").split(' '));
        assert_mentions(&says(1, command), &["not enough memory"]);
        assert_eq!(ggufs(&hub), "");
    }
}
