//! What goes wrong around a server, for songs and for speech alike.

#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use m3_test_support::common::{Folder, PACKAGE, convert};
use m3_test_support::server::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rlimit::Resource;
use serde_json::{Value, json};

use crate::higgs;

/// A family's package, in `package`, and bodies for it.
struct Setting {
    folder: Folder,
    /// Where its jobs are kept.
    jobs: &'static str,
    short: Value,
    /// A job that outlasts any test, and writes all the while.
    endless: Value,
    short_call: Value,
    endless_call: Value,
}

fn for_both_families(test: impl Fn(&Setting)) {
    let folder = Folder::new();
    convert(&PACKAGE.with_file_name("checkpoint"), &folder.path("package"), &[("q8_0", false)]);
    let endless_call = speech(json!({"max_new_tokens": null, "stream": true}));
    test(&Setting {
        folder,
        jobs: "songs",
        short: song(json!({})),
        endless: endless(),
        short_call: speech(json!({})),
        endless_call,
    });

    let folder = Folder::new();
    higgs::write_package(&folder);
    let text = "On and on. ".repeat(15_000);
    test(&Setting {
        folder,
        jobs: "songs/speech",
        short: json!({"text": "Hello.", "max_rows": 20, "seed": 5}),
        endless: json!({"text": text, "max_rows": 2000}),
        short_call: json!({"input": "Hello.", "max_new_tokens": 20}),
        endless_call: json!({"input": text, "max_new_tokens": 2000, "stream": true}),
    });
}

impl Setting {
    /// With a temporary folder of its own, after some shell commands. A file size limit then acts as a full disk.
    fn start(&self, prelude: &str, words: &str) -> Server {
        let server = command(&self.folder, &format!("--model package {words}"));
        fs::create_dir_all(self.folder.path("tmp")).unwrap();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("trap '' XFSZ; {prelude} exec \"$0\" \"$@\"")])
            .arg(server.get_program())
            .args(server.get_args());
        shell.current_dir(self.folder.path("")).env("TMPDIR", self.folder.path("tmp")).env_remove("M3_API_KEY");
        Server::spawn(&self.folder, shell)
    }

    /// Keeps the model busy until it is cancelled.
    fn occupy(&self, server: &Server) -> String {
        let job = server.submit(&self.endless);
        server.wait(&job, "running");
        job
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&self.folder.read("log")).into()
    }
}

fn limit(server: &Server, resource: Resource, soft: Option<u64>) {
    let (pid, mut limits) = (server.process.id() as i32, (0, 0));
    rlimit::prlimit(pid, resource, None, Some((&mut limits.0, &mut limits.1))).unwrap();
    rlimit::prlimit(pid, resource, Some((soft.unwrap_or(limits.1), limits.1)), None).unwrap();
}

fn wait_for_health(server: &Server, status: u16) -> Value {
    until(|| Some(server.get("/health")).filter(|answer| answer.status == status)).json()
}

#[test]
fn silent_sockets_beyond_the_file_limit_fail_no_job_and_are_closed() {
    for_both_families(|setting| {
        let server = setting.start("ulimit -n 200;", "");
        let busy = setting.occupy(&server);
        let waiting = [(); 3].map(|()| server.submit(&setting.short));
        let mut sockets = Vec::from_iter((0..210).map(|_| TcpStream::connect(&server.address).unwrap()));
        let [idle, half_sent] = sockets.last_chunk_mut().unwrap();
        idle.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
        half_sent.write_all(b"GET /health HTTP/1.1\r\nHo").unwrap();

        server.cancel(&busy);
        waiting.iter().for_each(|job| drop(server.wait(job, "done")));
        assert!(!setting.log().contains("jobs wait"), "{}", setting.log());
        for mut socket in sockets {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            let ending = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
        }
    });
}

#[test]
fn a_full_disk_keeps_jobs_queued_and_shows_in_health() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        let expected = server.audio(&server.submit(&setting.short), 1);
        let busy = setting.occupy(&server);
        let waiting = server.submit(&setting.short);
        limit(&server, Resource::FSIZE, Some(0));
        assert!(wait_for_health(&server, 503)["reason"].as_str().unwrap().contains("disk"));
        until(|| (server.get(&busy).json()["status"] == "queued").then_some(()));
        assert_eq!([&server.get(&busy).json()["starts"], &server.get(&waiting).json()["position"]], [0, 2]);
        assert_eq!(server.post("/v1/jobs", &setting.short).is(503).header("retry-after"), "5");
        server.post(SPEECH, &setting.short_call).refuses(503, "disk");
        server.send("POST", &format!("{busy}/cancel"), &[], "").refuses(503, "deleting the job needs no room");
        server.send("DELETE", &busy, &[], "").is(204);

        limit(&server, Resource::FSIZE, None);
        assert!(server.audio(&waiting, 1) == expected);
        wait_for_health(&server, 200);
        assert_eq!(server.metric("m3_jobs_ended_total{status=\"failed\"}"), 0.0);
    });
}

#[test]
fn a_job_too_large_for_the_disk_is_not_tried_again_until_there_is_more_room() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        limit(&server, Resource::FSIZE, Some(3 << 19));
        let large = server.submit(&setting.endless);
        let small = server.submit(&setting.short);
        until(|| (setting.log().matches("jobs wait").count() == 2).then_some(()));
        // Longer than the next pause, after which it would be tried.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert_eq!((setting.log().matches("trying the jobs again").count(), server.get("/health").status), (1, 503));
        server.send("DELETE", &large, &[], "").is(204);
        server.wait(&small, "done");
    });
}

#[test]
fn a_shortage_of_files_keeps_jobs_queued() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        let busy = setting.occupy(&server);
        let waiting = server.submit(&setting.short);
        // The client's connection is open already, and a rename needs no file.
        limit(&server, Resource::NOFILE, Some(3));
        server.send("DELETE", &busy, &[], "").is(204);
        until(|| setting.log().contains("jobs wait").then_some(()));
        limit(&server, Resource::NOFILE, None);
        assert_eq!(server.wait(&waiting, "done")["starts"], 1);
    });
}

#[test]
fn a_job_that_failed_stays_failed() {
    for_both_families(|setting| {
        convert(&setting.folder.path("package"), &setting.folder.path("wider"), &[("f16", false), ("q8_0", false)]);
        fs::remove_dir_all(setting.folder.path("package"))
            .and_then(|()| fs::rename(setting.folder.path("wider"), setting.folder.path("package")))
            .unwrap();
        let server = setting.start("", "");
        let [there, aside] = ["package/language_model_f16.gguf", "aside"].map(|name| setting.folder.path(name));
        fs::rename(&there, &aside).unwrap();
        let job = server.submit(&with(setting.short.clone(), json!({"variant": "f16"})));
        server.wait(&job, "failed");
        drop(server);
        fs::rename(&aside, &there).unwrap();
        setting.start("", "").wait(&job, "failed");
    });
}

#[test]
fn a_clean_stop_is_no_crash_and_leaves_no_partial_audio() {
    for_both_families(|setting| {
        let stop = |mut server: Server| {
            kill(Pid::from_raw(server.process.id() as i32), Signal::SIGTERM).unwrap();
            assert!(server.process.wait().unwrap().success());
        };
        let server = setting.start("", "");
        let mut call = server.call(SPEECH, &setting.endless_call);
        call.read_exact(&mut [0; 1000]).unwrap();
        stop(server);
        assert_eq!(fs::read_dir(setting.folder.path("tmp")).unwrap().count(), 0);
        assert!(!setting.folder.path("songs").exists() || job_folders(&setting.folder) == 0);

        let server = setting.start("", "");
        let job = setting.occupy(&server);
        stop(server);
        for _ in 0..5 {
            let server = setting.start("", "");
            until(|| (server.get(&job).json()["takes"][0]["seconds"].as_f64() > Some(0.0)).then_some(()));
            assert_eq!(server.wait(&job, "running")["starts"], 1);
            stop(server);
        }
        let files = fs::read_dir(setting.folder.path(&job.replace("/v1/jobs", setting.jobs))).unwrap();
        assert!(files.flatten().all(|file| !file.file_name().to_string_lossy().starts_with('.')));
    });
}

#[test]
fn callers_that_hang_up_give_up_their_places_at_once() {
    for_both_families(|setting| {
        let server = setting.start("", "--queue 1");
        let busy = setting.occupy(&server);
        for retries in 1..=3 {
            let caller = server.call(SPEECH, &setting.short_call);
            server.wait_for_metric("m3_jobs{status=\"queued\"}", 1.0);
            server.post(SPEECH, &setting.short_call).refuses(429, "full");
            drop(caller);
            server.wait_for_metric("m3_jobs_ended_total{status=\"cancelled\"}", retries.into());
        }
        server.wait(&busy, "running");
    });
}

#[test]
fn large_bodies_wait_on_disk() {
    const WAITING: usize = 40;
    for_both_families(|setting| {
        let server = setting.start("", "");
        setting.occupy(&server);
        let mut wav = std::io::Cursor::new(Vec::new());
        let spec = hound::WavSpec {
            channels: 1,
            sample_rate: 16_000,
            bits_per_sample: 16,
            sample_format: hound::SampleFormat::Int,
        };
        let mut writer = hound::WavWriter::new(&mut wav, spec).unwrap();
        (0..700_000).for_each(|at: i32| writer.write_sample((at % 200 * 100) as i16).unwrap());
        writer.finalize().unwrap();
        // A song has no use for a clip, and ignores one under this name.
        let name = if setting.jobs == "songs" { "user" } else { "ref_audio" };
        let clip = format!("data:audio/wav;base64,{}", BASE64_STANDARD.encode(wav.get_ref()));
        let body = with(setting.short_call.clone(), json!({name: clip}));

        let before = server.resident_bytes();
        let _callers = [(); WAITING].map(|()| server.call(SPEECH, &body));
        server.wait_for_metric("m3_jobs{status=\"queued\"}", WAITING as f64);
        let growth = server.resident_bytes().saturating_sub(before) as usize;
        assert!(growth < WAITING * clip.len(), "{growth} bytes");
    });
}

#[test]
fn a_model_file_that_is_written_over_is_named_and_its_jobs_wait_for_it() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        let expected = server.audio(&server.submit(&setting.short), 1);
        let busy = setting.occupy(&server);
        let waiting = server.submit(&setting.short);
        let file = "package/language_model_q8_0.gguf";
        let bytes = setting.folder.read(file);
        setting.folder.write(file, &bytes[..100]);
        assert!(wait_for_health(&server, 503)["reason"].as_str().unwrap().contains("written over"));
        until(|| server.get(&busy).json()["notices"][0].as_str()?.contains(file).then_some(()));
        assert_eq!(server.cancel(&busy)["status"], "cancelled");
        assert_eq!(server.get(&waiting).json()["status"], "queued");

        setting.folder.write(file, bytes);
        assert!(server.audio(&waiting, 1) == expected);
    });
}

#[test]
fn listeners_hear_what_changes_and_a_waiting_job_knows_its_place() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        let old = server.wait(&server.submit(&setting.short), "done");
        setting.occupy(&server);
        let lines = BufReader::new(server.open("GET", "/v1/events", &[], "").into_body().into_reader()).lines();
        let events = lines.filter_map(|line| serde_json::from_str::<Value>(line.unwrap().strip_prefix("data: ")?).ok());
        let mut events = events.inspect(|event| assert_ne!(event["id"], old["id"]));

        let [first, second] = [(); 2].map(|()| server.post("/v1/jobs", &setting.short).is(202).json());
        assert_eq!([&old["position"], &first["position"], &second["position"]], [&Value::Null, &json!(1), &json!(2)]);
        server.send("DELETE", &format!("/v1/jobs/{}", first["id"].as_str().unwrap()), &[], "").is(204);
        let mut wanted = vec![(&first["id"], Value::Null), (&second["id"], json!(1))];
        while !wanted.is_empty() {
            let event = events.next().unwrap();
            wanted.retain(|(id, position)| event["id"] != **id || event["position"] != *position);
        }
    });
}

#[test]
fn a_body_may_have_a_byte_order_mark_and_its_faults_name_their_field() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        server.send("POST", "/v1/jobs", &[], &format!("\u{feff}{}", setting.short)).is(202);
        server.send("POST", SPEECH, &[], &format!("\u{feff}{}", setting.short_call)).is(200);
        for (path, field, value, words) in [
            ("/v1/jobs", "seed", json!(-1), "expected a whole number"),
            ("/v1/jobs", "top_k", json!("5"), "expected a whole number"),
            ("/v1/jobs", "format", json!("ogg"), "must be one of: wav, flac, mp3"),
            ("/v1/jobs", "normalize", json!(1), "from -60 to 0"),
            ("/v1/jobs", "colour", json!(1), "unknown field"),
            (SPEECH, "input", json!(["a"]), "expected a string"),
            (SPEECH, "max_new_tokens", json!(1e6), "expected a whole number"),
            (SPEECH, "max_new_tokens", json!(1_000_000), "max_new_tokens"),
            (SPEECH, "sample_rate", json!(7), "must be one of"),
        ] {
            let base = if path == SPEECH { &setting.short_call } else { &setting.short };
            let error = &server.post(path, &with(base.clone(), json!({field: value}))).is(400).json()["error"];
            let message = error["message"].as_str().unwrap();
            assert!(error["param"] == field && message.contains(field) && message.contains(words), "{error}");
        }
        server.send("POST", "/v1/jobs", &[], r#"{"seed": 1e999}"#).refuses(400, "not valid JSON at seed");
        server.get("/v1/jobs?limit=many").refuses(400, "limit must be");
    });
}

#[test]
fn the_speech_route_has_the_same_formats_and_rates() {
    for_both_families(|setting| {
        let server = setting.start("", "");
        let answer =
            |fields| server.post(SPEECH, &with(with(setting.short_call.clone(), json!({"seed": 0})), fields)).is(200);
        let wav = answer(json!({"sample_rate": 16_000}));
        assert_eq!(hound::WavReader::new(&wav.bytes[..]).unwrap().spec().sample_rate, 16_000);
        for stream in [false, true] {
            let pcm = answer(json!({"sample_rate": 16_000, "response_format": "pcm", "stream": stream}));
            assert!(pcm.header("x-sample-rate") == "16000" && pcm.bytes == wav.bytes[44..]);
        }
    });
}

#[test]
fn a_server_whose_output_is_closed_says_so_and_serves() {
    for_both_families(|setting| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = command(&setting.folder, "--model package");
        let mut process = command.stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address =
            said.find_map(|line| Some(line.split_once("listening on http://")?.1.split(' ').next()?.to_owned()));
        Server::at(process, address.unwrap()).get("/health").is(200);
    });
}

#[test]
fn an_allowed_origins_pages_may_call_and_no_others() {
    const OWN: &str = "http://localhost:5173";
    for_both_families(|setting| {
        let server = setting.start("", "--allow-origin HTTP://localhost:5173/ --api-key k");
        let asks = [
            ("origin", OWN),
            ("access-control-request-method", "POST"),
            ("access-control-request-headers", "authorization"),
        ];
        let preflight = server.send("OPTIONS", "/v1/jobs", &asks, "").is(200);
        assert_eq!(
            ["origin", "headers"].map(|it| preflight.header(&format!("access-control-allow-{it}"))),
            [OWN, "authorization"]
        );
        let from = |origin| {
            let headers = [("origin", origin), ("sec-fetch-site", "same-site"), ("authorization", "Bearer k")];
            server.send("POST", "/v1/jobs", &headers, &setting.short.to_string())
        };
        assert_eq!(from(OWN).is(202).header("access-control-allow-origin"), OWN);
        assert!(!from("http://localhost:5174").is(403).headers.contains_key("access-control-allow-origin"));
    });
}
