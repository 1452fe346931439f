//! Submitting, listing, cancelling and deleting jobs, and their small files.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::PathBuf;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use m3_api::speech::{Recipe, hide_voices};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OfJob, OfTake, Server, audio, blocking, body};
use crate::error::{Refusal, Reply, in_job};
use crate::job::{self, Job, View};
use crate::record::Admitted;
use crate::search::Terms;

pub const IDEMPOTENCY_KEY: &str = "Idempotency-Key";
const JSON_LINES: &str = "application/jsonl";

pub async fn submit(State(server): Server, request: Request) -> Reply {
    let headers = request.headers().clone();
    body::handle(server, request, in_job, move |server, body| {
        let submission = submission(&headers, &body);
        // Before it is checked, as what it names may be gone by now.
        if let Some(job) = server.queue.earlier(&submission) {
            return Ok(accepted(&job));
        }
        let admitted = Admitted { submission, ..server.catalogue.admit(body, &server.queue)? };
        Ok(accepted(&*server.queue.submit(admitted, None)?))
    })
    .await
}

/// What a request that is sent again is known by, if it has a key.
pub fn submission(headers: &HeaderMap, asked: &impl Serialize) -> Option<String> {
    let key = headers.get(IDEMPOTENCY_KEY)?.as_bytes();
    serde_json::to_string(&(key, asked)).ok().map(m3_files::sha256)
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
    /// Words, and phrases in quotes, that must all be in a job's title, artist, album or text, whatever the case and accents.
    q: Option<String>,
    /// Whether a take is one.
    favourite: Option<bool>,
    /// With true, those in the trash, and no others.
    #[serde(default)]
    trashed: bool,
    /// The versions of some songs, with commas between their ids.
    song: Option<String>,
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
            "the query may have `limit`, `before`, `q`, `song`, `favourite=true` and `trashed=true`, once each",
        )
    };
    let Query(Search { limit, before, q, favourite, trashed, song }) = page.map_err(unknown)?;
    let limit = limit.map_or(Some(100), |limit| limit.parse().ok()).filter(|limit| (1..=1000).contains(limit));
    let limit = limit.ok_or_else(|| Refusal::field("limit", "limit must be from 1 to 1000"))?;
    let search = move || {
        let terms = Terms::parse(&q.unwrap_or_default());
        let is_wanted = |job::State { record, text, .. }: &job::State| {
            record.trashed == trashed
                && favourite.is_none_or(|is| is == record.takes.iter().any(|take| take.favourite))
                && song.as_ref().is_none_or(|songs| songs.split(',').any(|song| song == record.song))
                && terms.are_in(text)
        };
        Ok(server.queue.list(before, limit + 1, is_wanted))
    };
    let jobs = blocking(search).await?;
    let data = Vec::from_iter(jobs.iter().take(limit).map(|job| job.view()));
    Ok(Json(Page { data, has_more: jobs.len() > limit }))
}

pub async fn show(OfJob(job): OfJob) -> Json<View> {
    Json(job.view())
}

pub async fn cancel(OfJob(job): OfJob) -> Reply<Json<View>> {
    let unsaved =
        |error: anyhow::Error| Refusal::internal(error.context("cannot record that; deleting the job needs no room"));
    blocking(move || job.cancel().map(|()| Json(job.view())).map_err(unsaved)).await
}

pub async fn delete(State(server): Server, OfJob(job): OfJob) -> Reply<StatusCode> {
    blocking(move || server.queue.delete(&job).map(|()| StatusCode::NO_CONTENT).map_err(Refusal::internal)).await
}

/// The first of some files that is there, with its media type.
async fn first_of(files: Vec<(PathBuf, &'static str)>, missing: &'static str) -> Reply {
    let open = |(path, kind): (_, &str)| File::open(path).and_then(|file| audio::all_of(file, kind.into())).ok();
    blocking(move || files.into_iter().find_map(open).ok_or_else(|| Refusal::missing(missing))).await
}

pub async fn recipe(OfTake(job, take): OfTake) -> Reply {
    let spoken = Recipe::path_for(job.file(take, audio::container(&job)?.extension()));
    let hides_voices =
        spoken.exists() && !job.look(|state| state.record.request.get("keep_voices") == Some(&true.into()));
    if !hides_voices {
        let files = vec![(job.file(take, "json"), "application/json"), (spoken, JSON_LINES)];
        return first_of(files, "that take has no recipe yet").await;
    }
    let hide = move || {
        let mut copy = BufWriter::new(tempfile::tempfile_in(&job.folder)?);
        Recipe::read(spoken)?.with_lines(|lines| hide_voices(lines, &mut copy, false))?;
        anyhow::Ok(audio::all_of(copy.into_inner()?, JSON_LINES.into())?)
    };
    blocking(move || hide().map_err(Refusal::internal)).await
}

pub async fn subtitles(OfTake(job, take): OfTake) -> Reply {
    let kinds = [("srt", "application/x-subrip; charset=utf-8"), ("vtt", "text/vtt; charset=utf-8")];
    let files = kinds.map(|(extension, kind)| (job.file(take, extension), kind));
    first_of(files.into(), "that take is not whole, or its job asked for no subtitles").await
}

pub async fn lrc(OfTake(job, take): OfTake) -> Reply {
    first_of(vec![(job.file(take, "lrc"), "text/plain; charset=utf-8")], "that take has no synced lyrics").await
}

/// Empty until there is audio.
pub async fn waveform(OfTake(job, take): OfTake) -> Reply<Vec<u8>> {
    blocking(move || Ok(fs::read(job.file(take, "waveform")).unwrap_or_default())).await
}
