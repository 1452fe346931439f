//! A hub on the loopback interface. Like the real one, it lists sizes only in pages of its `tree` route, and redirects
//! large files to a second server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::package::sha256;

pub const COMMIT: &str = "fbdf52fb00000000000000000000000000000000";

/// The one file that is listed by its Git object id, which is from `git hash-object`.
pub const SMALL_FILE: (&str, &str, &str) = ("qwen_7B/config.json", "{}\n", "0967ef424bce6791893e9a57bb952f80fd536e93");

const PAGE: usize = 7;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Status(u16),
    /// A status, with these header lines and this body.
    Refusal(u16, &'static str, &'static [u8]),
    /// Status 429, with a `Retry-After` of so many seconds.
    RateLimit(u32),
    /// Close the connection halfway through the body.
    Cut,
    Corrupt,
    IgnoreRange,
}

pub struct Request {
    pub is_storage: bool,
    pub path: String,
    pub token: Option<String>,
    pub from: usize,
}

#[derive(Default)]
pub struct State {
    /// Of the one repository.
    pub id: &'static str,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Each is spent on the next request whose path ends with its text: at the storage, if it is a file's.
    pub faults: Vec<(&'static str, Fault)>,
    /// The hub answers this token with 401.
    pub expired_token: Option<&'static str>,
    /// How many commits have followed the first.
    pub commits: u8,
    /// Git ids are SHA-256, and Git itself holds every file but the language model's.
    pub has_sha256_ids: bool,
    /// Added to each listed size.
    pub exaggeration: u64,
    /// Listed in place of their true sizes, for files that are never fetched.
    pub sizes: BTreeMap<String, u64>,
    pub requests: Vec<Request>,
    endpoint: String,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn serve(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State { id: "MiniMaxAI/MiniMax-Music3", files, ..State::default() }));
        let [hub, storage] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage_url] =
            [&hub, &storage].map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        state.lock().unwrap().endpoint = endpoint.clone();
        for (listener, is_storage) in [(hub, false), (storage, true)] {
            let (state, storage_url) = (state.clone(), storage_url.clone());
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let request = read_request(&stream, is_storage);
                    let response = state.lock().unwrap().answer(request, &storage_url);
                    // The client may have heard enough.
                    let _ = stream.write_all(&response);
                }
            });
        }
        Self { endpoint, state }
    }

    /// The files that were sent since the last call, in order.
    pub fn fetched(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.state().requests);
        requests.iter().filter_map(|request| request.path.strip_prefix("/content/").map(Into::into)).collect()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub fn sha256_git_id(bytes: &[u8]) -> String {
    sha256(&[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

fn read_request(stream: &TcpStream, is_storage: bool) -> Request {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        lines.iter().find(|line| line.to_lowercase().starts_with(name)).map(|line| line[name.len()..].to_owned())
    };
    let from = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    Request {
        is_storage,
        path: lines[0].split(' ').nth(1).unwrap().into(),
        token: header("authorization: bearer "),
        from,
    }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n", body.len())
            .as_bytes(),
        body,
    ]
    .concat()
}

impl State {
    fn answer(&mut self, request: Request, storage: &str) -> Vec<u8> {
        let (path, mut from, is_storage) = (request.path.clone(), request.from, request.is_storage);
        let is_expired = request.token.is_some() && request.token.as_deref() == self.expired_token;
        self.requests.push(request);
        if is_expired {
            return response(401, "", b"");
        }
        let due =
            self.faults.iter().position(|(end, _)| path.ends_with(end) && (is_storage || path.starts_with("/api/")));
        let fault = due.map(|index| self.faults.remove(index).1);
        match fault {
            Some(Fault::Status(status)) => return response(status, "", b""),
            Some(Fault::Refusal(status, headers, body)) => return response(status, headers, body),
            Some(Fault::RateLimit(seconds)) => return response(429, &format!("Retry-After: {seconds}\r\n"), b""),
            _ => {}
        }
        let (api, commit) = (format!("/api/models/{}", self.id), self.commit());
        if [format!("{api}/revision/main"), format!("{api}/revision/{commit}")].contains(&path) {
            let names = Value::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
            return response(200, "", json!({"sha": commit, "siblings": names}).to_string().as_bytes());
        } else if let Some(query) = path.strip_prefix(&format!("{api}/tree/{commit}?recursive=true")) {
            let (entries, first) = (self.entries(), query.split_once("cursor=").map_or(0, |it| it.1.parse().unwrap()));
            let end = entries.len().min(first + PAGE);
            let link =
                format!("Link: <{}{api}/tree/{commit}?recursive=true&cursor={end}>; rel=\"next\"\r\n", self.endpoint);
            let page = json!(entries[first..end]).to_string();
            return response(200, if end < entries.len() { &link } else { "" }, page.as_bytes());
        } else if let Some(name) = path.strip_prefix(&format!("/{}/resolve/{commit}/", self.id)) {
            let name = name.replace("%2B", "+");
            let location = if name.ends_with(".json") { "" } else { storage };
            return response(302, &format!("Location: {location}/content/{name}\r\n"), b"");
        }
        let Some(mut body) = path.strip_prefix("/content/").and_then(|name| self.files.get(name)).cloned() else {
            return response(404, "", b"");
        };
        match fault {
            Some(Fault::Corrupt) => *body.last_mut().unwrap() ^= 1,
            Some(Fault::IgnoreRange) => from = 0,
            _ => {}
        }
        let range = format!("Content-Range: bytes {from}-{}/{}\r\n", body.len() - 1, body.len());
        let mut whole = if from > 0 { response(206, &range, &body[from..]) } else { response(200, "", &body) };
        if fault == Some(Fault::Cut) {
            whole.truncate(whole.len() - (body.len() - from) / 2);
        }
        whole
    }

    pub fn commit(&self) -> String {
        let more = if self.has_sha256_ids { "5".repeat(24) } else { String::new() };
        format!("{}{more}{:02x}", &COMMIT[..38], self.commits)
    }

    fn size(&self, name: &str) -> u64 {
        self.sizes.get(name).copied().unwrap_or(self.files[name].len() as u64 + self.exaggeration)
    }

    fn entries(&self) -> Vec<Value> {
        let entry = |(name, bytes): (&String, &Vec<u8>)| match self.size(name) {
            size if self.has_sha256_ids && !name.contains("language_model_") => {
                json!({"type": "file", "path": name, "size": size, "oid": sha256_git_id(bytes)})
            }
            size if name == SMALL_FILE.0 => json!({"type": "file", "path": name, "size": size, "oid": SMALL_FILE.2}),
            size => {
                let lfs = json!({"oid": sha256(bytes), "size": size, "pointerSize": 134});
                json!({"type": "file", "path": name, "size": size, "oid": self.commit(), "lfs": lfs})
            }
        };
        let folder = json!({"type": "directory", "path": "assets", "size": 0, "oid": COMMIT});
        [folder].into_iter().chain(self.files.iter().map(entry)).collect()
    }
}
