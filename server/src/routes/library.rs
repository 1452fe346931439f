//! Looking after finished jobs: titles, favourites, trying again, and files for release.

use anyhow::ensure;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse};
use m3_api::audio::{Container, Tags, export_into};
use m3_api::order::{FileOptions, json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{OfJob, OfTake, Server, audio, blocking, body, jobs};
use crate::catalogue::MANUAL;
use crate::error::{Refusal, Reply, in_job};
use crate::job::View;
use crate::orders::{file_options, sent_cover};
use crate::record::{Admitted, CLIP_FILE, COVER_FILE, SOURCE_FILE, Status};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobChange {
    title: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeChange {
    favourite: Option<bool>,
}

/// A file that is written already keeps its tags, and so its hash. An export has the new title.
pub async fn rename(State(server): Server, OfJob(job): OfJob, request: Request) -> Reply<Json<View>> {
    body::handle(server, request, in_job, move |_, body| {
        let is_given = body.contains_key("title");
        let tags = Tags::named(json::read::<JobChange>(&body)?.title, None, None);
        tags.validate()?;
        if is_given {
            job.amend(|record| drop(record.request.insert("title".into(), tags.title.into())))
                .map_err(Refusal::internal)?;
        }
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
pub async fn retry(State(server): Server, OfJob(job): OfJob) -> Reply {
    if !matches!(job.status(), Status::Failed | Status::Cancelled) {
        return Err(Refusal::new(StatusCode::CONFLICT, "only a job that failed or was cancelled can be tried again"));
    }
    blocking(move || {
        let record = job.look(|state| state.record.clone());
        let mut attachments = Vec::new();
        for name in [SOURCE_FILE, CLIP_FILE, COVER_FILE] {
            attachments.extend(job.attachment(name).map_err(Refusal::internal)?.map(|bytes| (name, bytes)));
        }
        let seeds = record.takes.iter().map(|take| take.seed).collect();
        let admitted = Admitted { seeds, fields: record.request, attachments };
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

pub async fn export(State(server): Server, OfTake(job, take): OfTake, request: Request) -> Reply {
    body::handle(server, request, in_job, move |_, mut body| {
        let mut wanted: FileOptions = json::take(&mut body)?;
        wanted.cover = sent_cover(&mut body)?;
        json::ensure_empty(&body, MANUAL)?;
        let is_done = job.look(|state| state.record.takes[take].done);
        ensure!(is_done, Refusal::new(StatusCode::CONFLICT, "that take is not whole"));
        let own = audio::container(&job)?;
        let bare = Refusal::new(StatusCode::CONFLICT, "that take is bare samples; replay it in another format");
        ensure!(own != Container::Pcm, bare);
        wanted.format.get_or_insert(own);
        let format = wanted.given_format();
        let wants_tags = wanted.tags.take();
        let given = wanted.given_tags()?.unwrap_or_default();
        let own_tags = file_options(&job)?.given_tags()?;
        let has_tags = wants_tags.unwrap_or(own_tags.is_some() || given != Tags::default());
        let mut tags = given.or(own_tags.unwrap_or_default());
        // The file may still have a title that the job no longer has.
        tags.title.get_or_insert_default();
        format.validate()?;

        let file = tempfile::tempfile_in(&job.folder).map_err(Refusal::internal)?;
        let source = job.file(take, own.extension());
        let warnings = export_into(&source, &file, &job.folder, format, Some(&tags).filter(|_| has_tags));
        let warnings = warnings.map_err(Refusal::internal)?;
        let warnings = warnings.iter().map(|it| super::warning(it.worded(in_job)));
        Ok((AppendHeaders(Vec::from_iter(warnings)), audio::all_of(file, audio::media_type(format.container))?)
            .into_response())
    })
    .await
}
