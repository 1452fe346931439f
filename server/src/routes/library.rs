//! Looking after finished jobs: titles, the trash, favourites, covers and trying again.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use m3_api::audio::Tags;
use m3_api::order::json;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{OfJob, OfTake, Server, blocking, body, jobs};
use crate::error::{Refusal, Reply, in_job};
use crate::job::View;
use crate::orders::file_options;
use crate::record::{Admitted, CLIP_FILE, COVER_FILE, NOTES_FILE, Record, SOURCE_FILE, Status};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobChange {
    title: Option<String>,
    /// A job in the trash keeps its files, and is listed only with `trashed=true`.
    trashed: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeChange {
    favourite: Option<bool>,
}

/// A file that is written already keeps its tags, and so its hash. A download and an export have the new title.
pub async fn change(State(server): Server, OfJob(job): OfJob, request: Request) -> Reply<Json<View>> {
    body::handle(server, request, in_job, move |_, body| {
        let JobChange { title, trashed } = json::read(&body)?;
        Tags::named(title.clone(), None, None).validate()?;
        let change = |record: &mut Record| {
            record.request.extend(body.contains_key("title").then(|| ("title".into(), title.into())));
            record.trashed = trashed.unwrap_or(record.trashed);
        };
        job.amend(change).map_err(Refusal::internal)?;
        Ok(Json(job.view()))
    })
    .await
}

pub async fn mark(State(server): Server, OfTake(job, take): OfTake, request: Request) -> Reply<Json<View>> {
    body::handle(server, request, in_job, move |_, body| {
        if let Some(favourite) = json::read::<TakeChange>(&body)?.favourite {
            job.amend(|record| record.takes[take].favourite = favourite).map_err(Refusal::internal)?;
        }
        Ok(Json(job.view()))
    })
    .await
}

/// A new job with all that this one had, even if the take that it came from is gone.
pub async fn retry(State(server): Server, OfJob(job): OfJob, headers: HeaderMap) -> Reply {
    if !matches!(job.status(), Status::Failed | Status::Cancelled) {
        return Err(Refusal::new(StatusCode::CONFLICT, "only a job that failed or was cancelled can be tried again"));
    }
    blocking(move || {
        let record = job.look(|state| state.record.clone());
        let mut attachments = Vec::new();
        for name in [SOURCE_FILE, NOTES_FILE, CLIP_FILE, COVER_FILE] {
            attachments.extend(job.attachment(name).map_err(Refusal::internal)?.map(|bytes| (name, bytes)));
        }
        let seeds = record.takes.iter().map(|take| take.seed).collect();
        let submission = jobs::submission(&headers, &job.id);
        let song = record.parent().map(|_| record.song.clone());
        let admitted = Admitted { seeds, fields: record.request, attachments, submission, song };
        Ok(jobs::accepted(&*server.queue.submit(admitted, None)?))
    })
    .await
}

pub async fn cover(OfJob(job): OfJob) -> Reply {
    let tags =
        blocking(move || file_options(&job).and_then(|file| file.given_tags()).map_err(Refusal::internal)).await?;
    let cover = tags.and_then(|tags| tags.cover).ok_or_else(|| Refusal::missing("that job has no cover"))?;
    Ok(([(header::CONTENT_TYPE, cover.media_type().to_owned())], cover.bytes().to_vec()).into_response())
}
