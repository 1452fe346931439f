//! Submitting, listing, cancelling and deleting jobs, and their small files.

use std::fs;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Server, blocking, body};
use crate::serve::error::{Refusal, Reply, in_job};
use crate::serve::families::Common;
use crate::serve::job::Job;
use crate::serve::record::Record;

pub async fn submit(State(server): Server, request: Request) -> Reply {
    body::handle(server, request, in_job, |server, mut body| {
        let admitted = server.offer.admit(Common::take(&mut body)?, body, &server.queue)?;
        Ok(accepted(&*server.queue.submit(admitted, None)?))
    })
    .await
}

pub fn accepted(job: &Job) -> Response {
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    (StatusCode::ACCEPTED, location, Json(job.view())).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Page {
    limit: Option<String>,
    before: Option<String>,
    q: Option<String>,
    favourite: Option<bool>,
}

pub async fn list(State(server): Server, page: Result<Query<Page>, QueryRejection>) -> Reply<Json<Value>> {
    let unknown = |_| {
        Refusal::new(
            StatusCode::BAD_REQUEST,
            "the query may have `limit`, `before`, `q` and `favourite=true`, once each",
        )
    };
    let Query(Page { limit, before, q, favourite }) = page.map_err(unknown)?;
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
    Ok(Json(json!({"data": data, "has_more": jobs.len() > limit})))
}

pub async fn show(State(server): Server, Path(id): Path<String>) -> Reply<Json<Value>> {
    Ok(Json(server.queue.get(&id)?.view()))
}

pub async fn cancel(State(server): Server, Path(id): Path<String>) -> Reply<Json<Value>> {
    let job = server.queue.get(&id)?;
    let unsaved =
        |error: anyhow::Error| Refusal::internal(error.context("cannot record that; deleting the job needs no room"));
    blocking(move || job.cancel().map(|()| Json(job.view())).map_err(unsaved)).await
}

pub async fn delete(State(server): Server, Path(id): Path<String>) -> Reply<StatusCode> {
    let job = server.queue.get(&id)?;
    blocking(move || server.queue.delete(&job).map(|()| StatusCode::NO_CONTENT).map_err(Refusal::internal)).await
}

pub async fn recipe(State(server): Server, Path((id, number)): Path<(String, String)>) -> Reply {
    let (job, take) = server.queue.take(&id, number.parse().ok())?;
    let read = move || fs::read(job.file(take, "json")).map_err(|_| Refusal::missing("that take has no recipe yet"));
    Ok(([(header::CONTENT_TYPE, "application/json")], blocking(read).await?).into_response())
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
