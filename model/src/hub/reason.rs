//! Why a server refused a request, in its own words.

use std::io::Read;
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::Body;
use ureq::http::Response;

/// How much of a body is read, and for how long. A reason is not worth a download or a wait.
const MOST_BYTES: usize = 64 << 10;
const LONGEST_READ: Duration = Duration::from_secs(2);
const MOST_CHARS: usize = 400;

/// The status, and then any reason, as one short line. `secret` is left out of it, since some proxies quote the request.
pub fn status_and_reason(mut response: Response<Body>, secret: Option<&str>) -> String {
    let header = response.headers().get("x-error-message").map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut reason = header.unwrap_or_default().trim().to_owned();
    if reason.is_empty() {
        let is_html = response.body().mime_type().is_some_and(|kind| kind.to_lowercase().contains("html"));
        reason = if is_html { reason } else { in_body(&start_of(response.body_mut().as_reader())) };
    }
    if let Some(secret) = secret {
        reason = reason.replace(secret, "[the token]");
    }
    match one_line(&reason) {
        line if line.is_empty() => response.status().to_string(),
        line => format!("{}, saying \"{line}\"", response.status()),
    }
}

fn start_of(body: impl Read) -> Vec<u8> {
    let started = Instant::now();
    let mut body = body.take(MOST_BYTES as u64);
    let mut start = Vec::new();
    let mut buffer = [0; 4096];
    while started.elapsed() < LONGEST_READ
        && let Ok(read @ 1..) = body.read(&mut buffer)
    {
        start.extend(&buffer[..read]);
    }
    start
}

/// The hub answers in JSON or plain text, and the storage behind it in XML.
fn in_body(body: &[u8]) -> String {
    if let Ok(json @ Value::Object(_)) = serde_json::from_slice(body) {
        return in_json(&json);
    }
    // Only as far as it is text: it may be binary, or cut within a character.
    let text = body.utf8_chunks().next().map_or("", |chunk| chunk.valid()).trim();
    if !text.starts_with('<') {
        return text.into();
    }
    let message = text.split_once("<Message>").and_then(|(_, rest)| rest.split_once("</Message>"));
    message.map_or("", |(message, _)| message).into()
}

/// The places in which `huggingface_hub` looks.
fn in_json(json: &Value) -> String {
    let list = |key: &str| json[key].as_array().into_iter().flatten();
    let single = [&json["error"], &json["error_description"]];
    let all = single.into_iter().chain(list("error")).chain(list("errors").map(|error| &error["message"]));
    Vec::from_iter(all.filter_map(Value::as_str)).join("; ")
}

/// Without anything that could steer a terminal, or reorder or hide the text around it.
fn one_line(text: &str) -> String {
    let is_hidden =
        |c| matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}');
    let words = text.split(|c: char| c.is_whitespace() || c.is_control() || is_hidden(c));
    let line = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
    match line.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}
