//! A package of either toy says what it is, however it was made and whichever way it is run.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use m3_convert::synthetic::higgs::hummer;

use crate::support::*;

const RUN: &str = env!("CARGO_BIN_EXE_m3-run");
const TOY: &str = "The demo model is a toy";
const LICENCES: [&str; 3] = ["Community License", "Boson AI", "see its LICENSE"];

#[track_caller]
fn assert_is_toy(said: &str, words: &str) {
    assert!(said.matches(TOY).count() == 1 && said.contains(words), "{said}");
    assert!(!LICENCES.iter().any(|licence| said.contains(licence)), "{said}");
}

fn said_by(scratch: &Scratch, arguments: &str) -> String {
    let output = scratch.command(RUN).args(arguments.split(' ')).args(["--backend", "cpu"]).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    said
}

/// What a server says until it is ready.
fn said_by_server(scratch: &Scratch, model: &str) -> String {
    let mut command = scratch.command(RUN);
    command.args(["serve", "--backend", "cpu", "--port", "0", "--songs", "jobs", "--model", model]);
    let mut server = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
    let said = lines.take_while(|line| !line.starts_with("variant ")).collect();
    server.kill().unwrap();
    server.wait().unwrap();
    said
}

fn assert_is_toy_to_many(scratch: &Scratch, words: &str) {
    scratch.write("none.jsonl", "");
    assert_is_toy(&said_by(scratch, "batch none.jsonl --model package"), words);
    assert_is_toy(&said_by_server(scratch, "package"), words);
}

#[test]
fn the_toy_for_songs() {
    let scratch = Scratch::empty();
    assert_is_toy(&scratch.run("--demo --out first --type f16,q8_0"), "music box");
    assert_is_toy(&scratch.run("first --out package --type q4_0 --slim-head --name mine"), "music box");
    assert_is_toy(&scratch.sings(0, "package"), "music box");
    assert_is_toy_to_many(&scratch, "music box");
}

#[test]
fn the_toy_for_speech() {
    let scratch = Scratch::empty();
    hummer::write_checkpoint(&scratch.path("ckpt")).unwrap();
    assert_is_toy(&scratch.run("ckpt --out package --type f32"), "not speech");
    assert_is_toy(&said_by(&scratch, "speak --text Hi --max-rows 16 --out a.wav --model package"), "not speech");
    assert_is_toy_to_many(&scratch, "not speech");
}

#[test]
fn another_small_model_is_no_toy() {
    let scratch = Scratch::with(&runnable_configs());
    let said = scratch.run("ckpt --out package") + &scratch.sings(0, "package");
    assert!(!said.contains(TOY) && said.contains(LICENCES[0]), "{said}");
}
