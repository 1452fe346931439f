//! The songs folder: what outlives the process.

use std::fs;
use std::path::Path;

use m3_test_support::common::{Folder, ends_with};
use m3_test_support::server::*;
use serde_json::{Value, json};

#[test]
fn after_a_kill_finished_songs_are_there_and_accepted_jobs_run_again() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let [done, deleted] = [1, 2].map(|seed| server.submit(&song(json!({"seed": seed}))));
    let (audio, other) = (server.audio(&done, 1), server.audio(&deleted, 1));
    let slow = song(json!({"takes": 3, "steps": 1000, "step_tolerance": 0}));
    let running = server.submit(&slow);
    // Its seed is drawn, and must be the same afterwards.
    let queued = server.submit(&song(json!({"seed": null})));
    let replay = server.submit(&json!({"replay": {"job": server.get(&deleted).json()["id"]}}));
    server.send("DELETE", &deleted, &[], "").is(204);
    let _caller = server.call(SPEECH, &speech(json!({})));
    let seed = server.get(&queued).json()["takes"][0]["seed"].clone();
    until(|| (server.get(&running).json()["takes"][0]["done"] == true).then_some(()));
    drop(server);

    let server = Server::start(&folder, "");
    assert_eq!(server.wait(&running, "done")["starts"], 2);
    assert!(server.audio(&done, 1) == audio && server.audio(&replay, 1) == other);
    server.get(&deleted).is(404);
    assert_eq!(job_folders(&folder), 4);
    let names = fs::read_dir(folder.path(&running.replace("/v1/jobs", "songs"))).unwrap();
    assert_eq!(names.count(), 1 + 3 * 3, "a record, and each take's audio, recipe and waveform");

    assert!(server.audio(&queued, 1) == server.audio(&server.submit(&song(json!({"seed": seed}))), 1));
    let again = server.submit(&slow);
    assert!((1..=3).all(|take| server.audio(&running, take) == server.audio(&again, take)));
}

fn sample(change: impl Fn(&mut Value)) -> Folder {
    sample_of_format(1, change)
}

/// Copies a sample folder, with a change to each record.
fn sample_of_format(format: u32, change: impl Fn(&mut Value)) -> Folder {
    let folder = Folder::new();
    for job in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/serve/songs-format-{format}"))).unwrap()
    {
        let name = format!("songs/{}", job.as_ref().unwrap().file_name().display());
        fs::create_dir_all(folder.path(&name)).unwrap();
        for file in fs::read_dir(job.unwrap().path()).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path(&name).join(file.file_name())).unwrap();
        }
        let mut record = folder.json(&format!("{name}/job.json"));
        change(&mut record);
        folder.write(&format!("{name}/job.json"), record.to_string());
    }
    folder
}

const DONE: &str = "/v1/jobs/01900000000000000001";
/// Was running, and continues the other.
const INTERRUPTED: &str = "/v1/jobs/01900000000100000002";

#[test]
fn a_folder_of_format_1_is_still_read() {
    let folder = sample(|_| ());
    let server = Server::start(&folder, "");
    assert!(server.audio(DONE, 1) == folder.read("songs/01900000000000000001/take_01.wav"));
    assert_eq!(server.get(&format!("{DONE}/takes/1/waveform")).bytes.len(), 1);
    server.wait(INTERRUPTED, "done");
    let [first, next] = [DONE, INTERRUPTED].map(|job| server.get(&format!("{job}/takes/1/recipe")).json());
    assert!(next["codes"].as_array().unwrap().starts_with(first["codes"].as_array().unwrap()));
    assert_eq!([&next["seed"], &next["settings"]["duration"]], [&json!(9), &json!(0.2)]);
}

#[test]
fn a_folder_of_format_2_is_still_read() {
    let folder = sample_of_format(2, |_| ());
    let server = Server::start(&folder, "");
    let job = server.get(DONE).json();
    assert!(job["request"]["title"] == "Rain" && job["takes"][0]["favourite"] == true);
    assert!(server.audio(DONE, 1) == folder.read("songs/01900000000000000001/take_01.wav"));
    assert_eq!(server.get(&format!("{DONE}/cover")).bytes, include_bytes!("../run/cover.png"));
}

#[test]
fn a_later_format_and_a_damaged_record_are_left_alone_with_a_note() {
    for (field, value, words) in [("m3_job", json!(4), "update m3"), ("status", json!(7), "job.json")] {
        let folder = sample(|record| record[field] = value.clone());
        assert_eq!(Server::start(&folder, "").get("/v1/jobs").json()["data"], json!([]));
        assert!(String::from_utf8(folder.read("log")).unwrap().contains(words) && job_folders(&folder) == 2);
    }
}

#[test]
fn a_job_that_the_server_keeps_dying_in_is_given_up() {
    let folder = sample(|record| record["starts"] = json!(5));
    let server = Server::start(&folder, "");
    assert!(server.wait(INTERRUPTED, "failed")["error"].as_str().unwrap().contains("5 times"));
    server.wait(DONE, "done");
}

#[test]
fn jobs_that_were_interrupted_twice_run_alone() {
    for (starts, batches) in [(1, 1.0), (2, 2.0)] {
        let folder = sample(|record| {
            (record["status"], record["starts"]) = (json!("running"), json!(starts));
            record["takes"][0]["done"] = json!(false);
        });
        let server = Server::start(&folder, "");
        server.wait_for_metric("m3_jobs_ended_total{status=\"done\"}", 2.0);
        assert_eq!(server.metric("m3_batches_total"), batches);
    }
}

#[test]
fn a_job_that_was_interrupted_after_its_last_take_is_done() {
    let folder = sample(|record| record["status"] = json!("running"));
    assert_eq!(Server::start(&folder, "").wait(DONE, "done")["starts"], 1);
}

#[test]
fn two_servers_cannot_share_a_folder() {
    let folder = Folder::new();
    let _first = Server::start(&folder, "");
    let said = ends_with(1, &mut command(&folder, "")).stderr;
    assert!(String::from_utf8(said).unwrap().contains("another server is using songs"));
}
