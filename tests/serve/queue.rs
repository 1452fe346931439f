//! Waiting: the bound, batches, and slow clients.

use std::io::{Read, Write};
use std::net::TcpStream;

use m3_test_support::common::*;
use m3_test_support::server::*;
use serde_json::{Value, json};

/// Queues jobs behind a busy model, lets them go, and checks each against a run alone. Returns the batches' sizes.
fn batches(words: &str, jobs: &[Value]) -> Vec<usize> {
    let folder = Folder::new();
    let server = Server::start(&folder, words);
    let busy = server
        .submit(&song(json!({"steps": 1000, "step_tolerance": 0, "takes": 16, "prefix_frames": 200, "duration": 8})));
    server.wait(&busy, "running");
    let queued = Vec::from_iter(jobs.iter().map(|fields| server.submit(fields)));
    server.cancel(&busy);
    let together = Vec::from_iter(queued.iter().map(|job| server.audio(job, 1)));

    let count = |size| server.metric(&format!("m3_batches_total{{size=\"{size}\"}}")) as usize;
    let sizes = Vec::from_iter((1..=jobs.len()).flat_map(|size| vec![size; count(size)]).skip(1));
    for (fields, audio) in jobs.iter().zip(together) {
        assert!(server.audio(&server.submit(fields), 1) == audio, "{fields}");
    }
    sizes
}

#[test]
fn waiting_jobs_share_a_batch_as_far_as_their_weights_and_the_limit_allow() {
    let jobs = [
        json!({}),
        json!({"caption": "loud jazz", "top_k": 3, "duration": 0.8}),
        json!({"variant": "f32"}),
        json!({"takes": 2, "seed": 1, "guidance": 1}),
    ];
    assert_eq!(batches("", &jobs.clone().map(song)), [1, 3]);
    assert_eq!(batches("--batch 3", &jobs.map(song)), [1, 1, 2]);
}

#[test]
fn a_batch_is_no_larger_than_memory_allows() {
    // Long prompts, so that each job needs much more than what the first one of the test does.
    let (engine, mut request) = (engine(weights("q4_0-slim")), request(200));
    request.lyrics = "la ".repeat(600);
    let room = engine.plan_batch([&request; 2]).unwrap().peak_bytes();
    let jobs =
        [1, 2, 3].map(|seed| song(json!({"seed": seed, "lyrics": request.lyrics, "duration": 8.02, "steps": 1})));
    assert_eq!(batches(&format!("--memory-limit {room}"), &jobs), [1, 2]);
}

#[test]
fn a_full_queue_says_when_to_come_back() {
    let folder = Folder::new();
    let server = Server::start(&folder, "--queue 2");
    server.occupy();
    let waiting = [(); 2].map(|()| server.submit(&song(json!({}))));
    for (path, fields) in [("/v1/jobs", song(json!({}))), (SPEECH, speech(json!({})))] {
        assert_eq!(server.post(path, &fields).is(429).header("retry-after"), "5");
    }
    assert_eq!(job_folders(&folder), 3);
    server.cancel(&waiting[0]);
    server.submit(&song(json!({})));
}

#[test]
fn clients_that_stall_hold_up_nobody() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let mut sender = TcpStream::connect(&server.address).unwrap();
    sender.write_all(b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{").unwrap();
    // 10 MB, which is more than a socket holds.
    let long = server.submit(&song(json!({"min_duration": 60, "steps": 1, "hop_frames": 200})));
    let reader = server.open("GET", &format!("{long}/takes/1/audio"), &[], "");
    assert!(!reader.headers().contains_key("content-length"));

    let file = server.audio(&long, 1);
    server.post(SPEECH, &speech(json!({}))).is(200);
    let mut streamed = Vec::new();
    reader.into_body().into_reader().read_to_end(&mut streamed).unwrap();
    assert!(streamed[100..] == file[100..]);
}
