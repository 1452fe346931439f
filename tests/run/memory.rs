//! A song with no duration, where memory does not hold the model's six minutes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};

use m3::{Event, Kind, Message, Request, StopReason};
use m3_measure::bench::synthetic_weights;
use m3_model::Component;
use m3_runtime::music3::{Engine, Probe};
use m3_test_support::common::*;
use m3_test_support::server::{Server, song, until};
use serde_json::json;

/// Sixteen takes of the tiny model need a mebibyte for every two or three seconds.
const LIMIT: &str = "--memory-limit 40MiB";
const NOTICE: &str = "of song, so one that has not ended by then is cut there";

/// A model that never ends a song, and whose cache is most of its memory.
fn engine_within(limit: Option<u64>) -> Engine {
    let mut configs = configs();
    let model = &mut configs.language_model;
    (model.num_hidden_layers, model.num_attention_heads, model.num_key_value_heads, model.head_dim) = (1, 8, 8, 128);
    let mut weights = synthetic_weights(&configs, "q4_0").unwrap();
    edit(&mut weights, Component::LanguageModel, "lm_head.weight", |head| {
        head.rchunks_mut(configs.language_model.hidden_size).next().unwrap().fill(0.0);
    });
    engine_on(weights, |options| options.memory_limit = limit)
}

fn open() -> Request {
    let mut request = request(1);
    (request.settings.duration, request.settings.top_k, request.settings.hop_frames) = (None, 4, 200);
    request
}

/// With just enough memory for so many seconds.
fn engine_for(seconds: usize) -> Engine {
    let mut request = open();
    request.settings.duration = Some(seconds as f64);
    let plan = engine_within(Some(0)).plan(&request).unwrap();
    assert!(plan.compose_bytes > plan.render_bytes, "{plan}");
    engine_within(Some(plan.compose_bytes))
}

#[test]
fn it_is_bounded_by_what_fits_and_refused_only_below_a_minute_or_what_was_asked_for() {
    let bound = |seconds, request: &Request| {
        let plan = engine_for(seconds).plan(request).unwrap();
        plan.residency.map(|_| plan.bound)
    };
    let bounds = [59, 60, 211, 359, 360].map(|seconds| bound(seconds, &open()));
    assert_eq!(bounds, [None, Some(Some(60.0)), Some(Some(211.0)), Some(Some(359.0)), Some(None)]);
    assert_eq!([30, 101].map(|seconds| bound(100, &request(25 * seconds))), [Some(None), None]);
    let mut held = open();
    held.settings.min_duration = Some(120.0);
    assert_eq!([119, 130].map(|seconds| bound(seconds, &held)), [None, Some(Some(130.0))]);

    let refusal = engine_for(59).ensure_fits(&open()).unwrap_err();
    assert_eq!(Message::kind_of(&refusal), Some(Kind::DoesNotFit));
    contains(&refusal.to_string(), "duration 59 would fit");
    // Company does not shorten a song, so two that each fill the memory are no batch.
    let plan = engine_for(200).plan_batch([&open(), &open()]).unwrap();
    assert_eq!((plan.residency, plan.bound), (None, Some(200.0)));
}

#[test]
fn it_says_so_first_and_a_song_that_is_cut_replays_alike_with_more_memory() {
    let (mut said, mut audio) = (Vec::new(), Vec::new());
    let report = engine_for(60).generate(&open(), Probe::default(), &mut |event| {
        match event {
            Event::Message(notice) => said.push(notice.to_string()),
            Event::Progress { .. } => assert!(!said.is_empty(), "the work began before the notice"),
            Event::Audio { samples, .. } => audio.extend_from_slice(samples),
            _ => {}
        }
        Ok(())
    });
    let song = report.unwrap().songs.remove(0);
    contains(&said[0], &format!("memory holds 1:00 {NOTICE}"));
    assert!(song.messages.iter().any(|warning| warning.to_string().contains("it was cut there")));
    assert_eq!((song.recipe.frames(), song.recipe.stop_reason), (1500, Some(StopReason::Duration)));
    assert!(generate(&mut engine_within(None), &song.recipe.replay()).0[0] == audio);
}

/// Reads until the notice and then a sign of composing have come, and ends the process.
#[track_caller]
fn is_told_and_starts(mut process: Child, output: impl Read, sign: &str) {
    let mut said = String::new();
    let mut lines = BufReader::new(output).lines().map(Result::unwrap).inspect(|line| said += line);
    let has_started = lines.any(|line| line.contains(NOTICE)) && lines.any(|line| line.contains(sign));
    process.kill().and_then(|()| process.wait()).unwrap();
    assert!(has_started, "{said}");
}

#[test]
fn the_command_line_and_a_batch_start_it() {
    let folder = Folder::new();
    let run = |words: &str| {
        let mut command = folder.bare(&format!("{words} --backend cpu {LIMIT}"));
        command.arg("--model").arg(&*PACKAGE).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut process = run("--caption folk --lyrics la --takes 16");
    let output = process.stderr.take().unwrap();
    is_told_and_starts(process, output, "composing");

    folder.write("in.jsonl", song(json!({"duration": null, "takes": 16})).to_string());
    let mut process = run("batch in.jsonl");
    let output = process.stdout.take().unwrap();
    is_told_and_starts(process, output, "\"compose\"");
}

#[test]
fn the_server_starts_it() {
    let folder = Folder::new();
    let server = Server::start(&folder, LIMIT);
    let job = server.submit(&song(json!({"duration": null, "takes": 16})));
    let state = until(|| {
        let state = server.get(&job).json().to_string();
        (state.contains("\"compose\"") || state.contains("\"failed\"")).then_some(state)
    });
    assert!(state.contains(NOTICE) && !state.contains("\"failed\""), "{state}");
}
