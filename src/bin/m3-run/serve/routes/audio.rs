//! A take's audio: a stream while it is rendered, and then its file, whole or in part.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};

use super::{Shared, blocking, jobs};
use crate::serve::error::{Refusal, Reply};
use crate::serve::job::Job;
use crate::serve::tape::Reader;

pub async fn audio(State(server): Shared, Path((id, take)): Path<(String, String)>, headers: HeaderMap) -> Reply {
    let (job, take) = jobs::take(&server, &id, take.parse().ok())?;
    let (reader, done, seed) = job.look(|state| {
        let record = &state.record.takes[take];
        (state.tapes[take].as_ref().map(|tape| tape.reader()), record.done, record.seed)
    });
    let response = match reader {
        Some(reader) => live(reader.into_body(())),
        None if done => whole(job, take, headers.get(header::RANGE).and_then(|range| range.to_str().ok())).await?,
        None => return Err(Refusal::new(StatusCode::CONFLICT, "the job ended before this take was whole")),
    };
    Ok(([("x-seed", seed.to_string())], response).into_response())
}

pub fn live(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "audio/wav")], body).into_response()
}

pub async fn whole(job: Arc<Job>, take: usize, range: Option<&str>) -> Reply {
    let path = job.audio_file(take);
    let kind = match path.extension().and_then(|extension| extension.to_str()) {
        Some("flac") => "audio/flac",
        Some("mp3") => "audio/mpeg",
        _ => "audio/wav",
    };
    let open = move || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let (len, file) =
        blocking(|| open().map_err(|error| Refusal::missing(format!("cannot read the audio: {error}")))).await?;

    let (status, bytes, content_range) = match range.and_then(|range| byte_range(range, len)) {
        None => (StatusCode::OK, 0..len, None),
        Some(bytes) if bytes.is_empty() => (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, Some(format!("bytes */{len}"))),
        Some(bytes) => {
            let content_range = format!("bytes {}-{}/{len}", bytes.start, bytes.end - 1);
            (StatusCode::PARTIAL_CONTENT, bytes, Some(content_range))
        }
    };
    let length = (bytes.end - bytes.start).to_string();
    let headers = [(header::CONTENT_TYPE, kind), (header::ACCEPT_RANGES, "bytes"), (header::CONTENT_LENGTH, &length)];
    let content_range = AppendHeaders(content_range.map(|range| (header::CONTENT_RANGE, range)));
    Ok((status, headers, content_range, Reader::of(file, bytes).into_body(job)).into_response())
}

/// The bytes that a `Range` header picks from a file of `len`. Anything but one valid range may be ignored.
fn byte_range(header: &str, len: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", count) => Some(len.saturating_sub(count.parse().ok()?)..len),
        (first, "") => Some(first.parse().ok()?..len),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..len.min(last.saturating_add(1)))
        }
    }
}
