//! The official speech route.

use std::io::Read;

use hound::WavReader;
use m3_test_support::common::{Folder, engine, request, weights};
use m3_test_support::server::*;
use serde_json::json;

#[test]
fn the_answer_is_the_command_lines_song_and_nothing_is_kept() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    folder.run("--duration 0.13 --steps 30 --seed 0 --out 0.wav");
    folder.run("--duration 0.13 --steps 30 --seed 18446744073709551615 --out max.flac");

    let harmless = json!({"voice": "default", "speed": 1, "stream": false, "top_k": null, "user": "someone"});
    let answer = server.post(SPEECH, &speech(harmless)).is(200);
    assert_eq!([answer.header("x-seed"), answer.header("content-type")], ["0", "audio/wav"]);
    assert!(answer.bytes == folder.read("0.wav"));
    let answer = server.post(SPEECH, &speech(json!({"seed": u64::MAX, "response_format": "flac"}))).is(200);
    assert_eq!([answer.header("x-seed"), answer.header("content-type")], ["18446744073709551615", "audio/flac"]);
    assert!(answer.bytes == folder.read("max.flac"));

    assert_eq!(server.get("/v1/jobs").json()["data"], json!([]));
    until(|| (job_folders(&folder) == 0).then_some(()));
}

#[test]
fn a_stream_has_the_files_samples_at_each_rate() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let [native, lower] = [44100, 32000].map(|rate| {
        let [whole, streamed] = [false, true]
            .map(|stream| server.post(SPEECH, &speech(json!({"sample_rate": rate, "stream": stream}))).is(200).bytes);
        let wav = WavReader::new(&whole[..]).unwrap();
        let header = whole.len() - 2 * wav.len() as usize;
        assert!(wav.spec().sample_rate == rate && whole[header..] == streamed[header..]);
        wav.duration()
    });
    assert_eq!(lower, (native * 320).div_ceil(441));
    server.wait_for_metric("m3_jobs_ended_total{status=\"done\"}", 4.0);
}

#[test]
fn what_the_official_server_refuses_is_refused_by_name() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let fields = json!({
        "temperature": 1, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1, "voice": "alloy", "ref_audio": "a.wav",
        "ref_text": "a", "language": "en", "task_type": "Base", "speed": 1.5, "input": " ", "instructions": null,
        "seed": -1, "max_new_tokens": 9001, "response_format": "wma", "sample_rate": 1, "stream_format": "xml",
    });
    for (name, value) in fields.as_object().unwrap() {
        server.post(SPEECH, &speech(json!({name: value}))).refuses(400, name);
    }
    server.post(SPEECH, &speech(json!({"max_new_tokens": 0}))).refuses(400, "max_new_tokens");
    server.post(SPEECH, &speech(json!({"stream": true, "response_format": "mp3"}))).refuses(400, "streamed");
    server.post(SPEECH, &speech(json!({"input": "la ".repeat(2000)}))).refuses(400, "the model takes 5000");
    server.send("POST", SPEECH, &[], "{\"input\": ").refuses(400, "EOF");
    server.send("POST", SPEECH, &[], "[]").refuses(400, "JSON object");
    server.send("POST", SPEECH, &[], &" ".repeat((2 << 20) + 1)).refuses(413, "at most");
    assert_eq!(server.metric("m3_jobs_accepted_total"), 0.0);
}

#[test]
fn hanging_up_cancels_a_request_that_waits_runs_or_streams() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let long = |stream| speech(json!({"max_new_tokens": null, "stream": stream}));
    let running = server.call(SPEECH, &long(false));
    server.wait_for_metric("m3_jobs{status=\"running\"}", 1.0);
    let waiting = server.call(SPEECH, &long(false));
    server.wait_for_metric("m3_jobs{status=\"queued\"}", 1.0);
    for (socket, cancelled) in [(waiting, 1.0), (running, 2.0)] {
        drop(socket);
        server.wait_for_metric("m3_jobs_ended_total{status=\"cancelled\"}", cancelled);
    }

    server.call(SPEECH, &long(true)).read_exact(&mut [0; 1000]).unwrap();
    server.wait_for_metric("m3_jobs_ended_total{status=\"cancelled\"}", 3.0);
    server.post(SPEECH, &speech(json!({}))).is(200);
    until(|| (job_folders(&folder) == 0).then_some(()));
}

#[test]
fn a_song_too_long_for_memory_is_told_which_field_shortens_it() {
    let room = engine(weights("q4_0-slim")).plan(&request(50)).unwrap().peak_bytes();
    let folder = Folder::new();
    let server = Server::start(&folder, &format!("--memory-limit {room}"));
    server.post(SPEECH, &speech(json!({"max_new_tokens": null}))).refuses(500, "max_new_tokens");
    server.post(SPEECH, &speech(json!({}))).is(200);
}
