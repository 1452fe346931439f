//! A take's audio: a stream while it is made, and then its file, whole or in part.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::Context;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use http_range_header::RangeUnsatisfiableError::{FileSuffixOutOfBounds, ZeroSuffix};
use http_range_header::{
    EndPosition as End, StartPosition as Start, SyntacticallyCorrectRange as Range, parse_range_header,
};
use m3_api::audio::Container;
use m3_api::order::FileOptions;

use super::{OfTake, blocking};
use crate::error::{Refusal, Reply, in_job};
use crate::job::Job;
use crate::tape::Reader;

pub fn media_type(container: Container) -> String {
    match container {
        Container::Mp3 => "audio/mpeg".into(),
        Container::Opus => "audio/ogg".into(),
        Container::M4a => "audio/mp4".into(),
        _ => format!("audio/{}", container.extension()),
    }
}

/// An answer with all of a file, which may be too large to hold in memory.
pub fn all_of(file: File, media_type: String) -> io::Result<Response> {
    let len = file.metadata()?.len();
    let headers = [(header::CONTENT_TYPE, media_type), (header::CONTENT_LENGTH, len.to_string())];
    Ok((headers, Reader::of(file, 0..len).into_body(())).into_response())
}

/// That of a job's files.
pub fn container(job: &Job) -> Reply<Container> {
    Ok(job.request::<FileOptions>().map_err(Refusal::internal)?.format.unwrap_or_default())
}

pub async fn audio(OfTake(job, take): OfTake, headers: HeaderMap) -> Reply {
    let (reader, done, seed) = job.look(|state| {
        let record = &state.record.takes[take];
        (state.tapes[take].as_ref().map(|tape| tape.reader()), record.done, record.seed)
    });
    let response = match reader {
        Some(reader) => ([(header::CONTENT_TYPE, "audio/wav")], reader.into_body(())).into_response(),
        None if done => whole(job, take, headers.get(header::RANGE).and_then(|range| range.to_str().ok())).await?,
        None => return Err(Refusal::new(StatusCode::CONFLICT, "the job ended before this take was whole")),
    };
    Ok(([("x-seed", seed.to_string())], response).into_response())
}

async fn whole(job: Arc<Job>, take: usize, range: Option<&str>) -> Reply {
    let container = container(&job)?;
    let path = job.file(take, container.extension());
    let open = move || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let missing = StatusCode::NOT_FOUND;
    let (len, file) =
        blocking(move || open().context("cannot read the audio").map_err(|error| Refusal::of(error, missing, in_job)))
            .await?;

    // Anything but one well-formed range may be ignored.
    let part = |first: u64, last: u64| {
        (StatusCode::PARTIAL_CONTENT, first..last + 1, Some(format!("bytes {first}-{last}/{len}")))
    };
    let is_forward =
        |range: &Range| !matches!((range.start, range.end), (Start::Index(first), End::Index(last)) if first > last);
    let (status, bytes, content_range) = match range.map(parse_range_header) {
        Some(Ok(asked)) if asked.ranges.len() == 1 && is_forward(&asked.ranges[0]) => match asked.validate(len) {
            Ok(ranges) => part(*ranges[0].start(), *ranges[0].end()),
            Err(FileSuffixOutOfBounds) if len > 0 => part(0, len - 1),
            Err(_) => (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, Some(format!("bytes */{len}"))),
        },
        Some(Err(ZeroSuffix)) => (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, Some(format!("bytes */{len}"))),
        _ => (StatusCode::OK, 0..len, None),
    };
    let length = (bytes.end - bytes.start).to_string();
    let headers = [
        (header::CONTENT_TYPE, media_type(container)),
        (header::ACCEPT_RANGES, "bytes".into()),
        (header::CONTENT_LENGTH, length),
    ];
    let content_range = AppendHeaders(content_range.map(|range| (header::CONTENT_RANGE, range)));
    Ok((status, headers, content_range, Reader::of(file, bytes).into_body(job)).into_response())
}
