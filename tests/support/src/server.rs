//! A server in a process of its own, and a client for it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body};

use crate::common::{Folder, PACKAGE};

pub const SPEECH: &str = "/v1/audio/speech";
/// Only so that a broken server fails a test, and does not hang it.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Server {
    pub process: Child,
    /// Host and port.
    pub address: String,
    agent: Agent,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.bytes[..self.bytes.len().min(500)]));
        self
    }

    #[track_caller]
    pub fn refuses(self, status: u16, words: &str) {
        let error = &self.is(status).json()["error"];
        assert!(error["message"].as_str().unwrap().contains(words), "`{words}` is not in {error}");
    }
}

/// `base`, with `more` fields.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// The job that `Folder::command` makes by default.
pub fn song(more: Value) -> Value {
    with(json!({"caption": "folk", "lyrics": "la", "duration": 0.4, "steps": 2, "seed": 5}), more)
}

pub fn speech(more: Value) -> Value {
    with(json!({"model": "any", "input": "la", "instructions": "folk", "max_new_tokens": 3}), more)
}

/// A job that runs for longer than any test, and has audio early on.
pub fn endless() -> Value {
    song(json!({"min_duration": 360, "hop_frames": 1, "steps": 1}))
}

#[track_caller]
pub fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match found() {
            Some(value) => return value,
            None => assert!(started.elapsed() < PATIENCE, "waited in vain"),
        }
        sleep(Duration::from_millis(10));
    }
}

pub fn command(folder: &Folder, words: &str) -> Command {
    let mut command = folder.bare(&format!("serve --port 0 --backend cpu --threads 1 --songs songs {words}"));
    if !words.contains("--model") && !words.contains("--demo") {
        command.arg("--model").arg(&*PACKAGE);
    }
    command.env_remove("M3_API_KEY");
    command
}

/// The folders of jobs and of requests.
pub fn job_folders(folder: &Folder) -> usize {
    fs::read_dir(folder.path("songs")).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir()).count()
}

impl Server {
    pub fn start(folder: &Folder, words: &str) -> Self {
        Self::spawn(folder, command(folder, words))
    }

    pub fn spawn(folder: &Folder, mut command: Command) -> Self {
        let log = File::create(folder.path("log")).unwrap();
        let mut process = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut url = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut url).unwrap();
        let server = Self::at(process, url.trim().replace("http://", ""));
        assert!(server.address.starts_with("127.0.0.1:"), "{}", String::from_utf8_lossy(&folder.read("log")));
        server
    }

    pub fn at(process: Child, address: String) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        // The server closes connections that have been idle for twice as long.
        Self { process, address, agent: config.max_idle_age(Duration::from_secs(5)).build().into() }
    }

    /// On Linux.
    pub fn resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()).unwrap();
        kilobytes.parse::<u64>().unwrap() << 10
    }

    /// Returns once the headers are there.
    pub fn open(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Response<Body> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        match method {
            "POST" | "PATCH" => self.agent.run(request.body(body).unwrap()).unwrap(),
            _ => self.agent.run(request.body(()).unwrap()).unwrap(),
        }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let ((head, body), mut bytes) = (self.open(method, path, headers, body).into_parts(), Vec::new());
        body.into_reader().read_to_end(&mut bytes).unwrap();
        Answer { status: head.status.as_u16(), headers: head.headers, bytes }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], &body.to_string())
    }

    /// Sends a request, and leaves the answer unread.
    pub fn call(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
        socket.write_all((head + &body).as_bytes()).unwrap();
        socket
    }

    /// Returns the job's path.
    #[track_caller]
    pub fn submit(&self, fields: &Value) -> String {
        self.post("/v1/jobs", fields).is(202).header("location").to_owned()
    }

    /// Submits a job that keeps the model busy until it is cancelled.
    pub fn occupy(&self) -> String {
        let job = self.submit(&endless());
        self.wait(&job, "running");
        job
    }

    #[track_caller]
    pub fn cancel(&self, job: &str) -> Value {
        self.send("POST", &format!("{job}/cancel"), &[], "").is(200).json()
    }

    #[track_caller]
    pub fn wait(&self, job: &str, status: &str) -> Value {
        let has_come =
            |job: &Value| job["status"] == status || (job["status"] != "queued" && job["status"] != "running");
        let job = until(|| Some(self.get(job).is(200).json()).filter(has_come));
        assert_eq!(job["status"], status, "{job}");
        job
    }

    /// A take's file, once the job is done.
    #[track_caller]
    pub fn audio(&self, job: &str, take: usize) -> Vec<u8> {
        self.wait(job, "done");
        self.get(&format!("{job}/takes/{take}/audio")).is(200).bytes
    }

    /// The sum of the series whose names begin so.
    pub fn metric(&self, start: &str) -> f64 {
        let text = String::from_utf8(self.get("/metrics").is(200).bytes).unwrap();
        let lines = text.lines().filter(|line| line.starts_with(start));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, start: &str, value: f64) {
        until(|| (self.metric(start) == value).then_some(()));
    }
}

impl Drop for Server {
    /// On Unix this is `kill -9`.
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
