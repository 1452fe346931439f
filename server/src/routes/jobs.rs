//! Submitting, listing, cancelling and deleting jobs, and their small files.

use std::fs::{self, File};
use std::path::PathBuf;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Server, audio, blocking, body};
use crate::error::{Refusal, Reply, in_job};
use crate::job::{Job, View};
use crate::record::Record;
use crate::tape::Reader;
use m3_api::speech::Recipe;

pub async fn submit(State(server): Server, request: Request) -> Reply {
    body::handle(server, request, in_job, |server, body| {
        let admitted = server.catalogue.admit(body, &server.queue)?;
        Ok(accepted(&*server.queue.submit(admitted, None)?))
    })
    .await
}

pub fn accepted(job: &Job) -> Response {
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    (StatusCode::ACCEPTED, location, Json(job.view())).into_response()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    #[schemars(with = "usize", range(min = 1, max = 1000), extend("default" = 100))]
    limit: Option<String>,
    /// The last id of the page before.
    before: Option<String>,
    /// Words that must all be in a job's title, artist, album or text, in any case.
    q: Option<String>,
    /// Whether a take is one.
    favourite: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Page {
    data: Vec<View>,
    has_more: bool,
}

pub async fn list(State(server): Server, page: Result<Query<Search>, QueryRejection>) -> Reply<Json<Page>> {
    let unknown = |_| {
        Refusal::new(
            StatusCode::BAD_REQUEST,
            "the query may have `limit`, `before`, `q` and `favourite=true`, once each",
        )
    };
    let Query(Search { limit, before, q, favourite }) = page.map_err(unknown)?;
    let limit = limit.map_or(Some(100), |limit| limit.parse().ok()).filter(|limit| (1..=1000).contains(limit));
    let limit = limit.ok_or_else(|| Refusal::field("limit", "limit must be from 1 to 1000"))?;
    let search = move || {
        let query = q.unwrap_or_default().to_lowercase();
        let words = Vec::from_iter(query.split_whitespace());
        let is_wanted = |record: &Record| {
            favourite.is_none_or(|is| is == record.takes.iter().any(|take| take.favourite)) && record.mentions(&words)
        };
        Ok(server.queue.list(before, limit + 1, is_wanted))
    };
    let jobs = blocking(search).await?;
    let data = Vec::from_iter(jobs.iter().take(limit).map(|job| job.view()));
    Ok(Json(Page { data, has_more: jobs.len() > limit }))
}

pub async fn show(State(server): Server, Path(id): Path<String>) -> Reply<Json<View>> {
    Ok(Json(server.queue.get(&id)?.view()))
}

pub async fn cancel(State(server): Server, Path(id): Path<String>) -> Reply<Json<View>> {
    let job = server.queue.get(&id)?;
    let unsaved =
        |error: anyhow::Error| Refusal::internal(error.context("cannot record that; deleting the job needs no room"));
    blocking(move || job.cancel().map(|()| Json(job.view())).map_err(unsaved)).await
}

pub async fn delete(State(server): Server, Path(id): Path<String>) -> Reply<StatusCode> {
    let job = server.queue.get(&id)?;
    blocking(move || server.queue.delete(&job).map(|()| StatusCode::NO_CONTENT).map_err(Refusal::internal)).await
}

/// The first of some files that is there, with its media type. A book's are too large to hold in memory.
async fn first_of(files: Vec<(PathBuf, &'static str)>, missing: &'static str) -> Reply {
    let open = |(path, kind)| File::open(path).and_then(|file| Ok((file.metadata()?.len(), file, kind))).ok();
    let found = blocking(move || files.into_iter().find_map(open).ok_or_else(|| Refusal::missing(missing)));
    let (len, file, kind) = found.await?;
    let headers = [(header::CONTENT_TYPE, kind.into()), (header::CONTENT_LENGTH, len.to_string())];
    Ok((headers, Reader::of(file, 0..len).into_body(())).into_response())
}

pub async fn recipe(State(server): Server, Path((id, number)): Path<(String, String)>) -> Reply {
    let (job, take) = server.queue.take(&id, number.parse().ok())?;
    let audio = job.file(take, audio::container(&job)?.extension());
    let files = vec![(job.file(take, "json"), "application/json"), (Recipe::path_for(audio), "application/jsonl")];
    first_of(files, "that take has no recipe yet").await
}

pub async fn subtitles(State(server): Server, Path((id, number)): Path<(String, String)>) -> Reply {
    let (job, take) = server.queue.take(&id, number.parse().ok())?;
    let kinds = [("srt", "application/x-subrip; charset=utf-8"), ("vtt", "text/vtt; charset=utf-8")];
    let files = kinds.map(|(extension, kind)| (job.file(take, extension), kind));
    first_of(files.into(), "that take is not whole, or its job asked for no subtitles").await
}

pub async fn lrc(State(server): Server, Path((id, number)): Path<(String, String)>) -> Reply {
    let (job, take) = server.queue.take(&id, number.parse().ok())?;
    let read = move || fs::read(job.file(take, "lrc")).map_err(|_| Refusal::missing("that take has no synced lyrics"));
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], blocking(read).await?).into_response())
}

/// Empty until there is audio.
pub async fn waveform(State(server): Server, Path((id, number)): Path<(String, String)>) -> Reply<Vec<u8>> {
    let (job, take) = server.queue.take(&id, number.parse().ok())?;
    blocking(move || Ok(fs::read(job.file(take, "waveform")).unwrap_or_default())).await
}
