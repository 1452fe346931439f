//! What is worked out from a whole take: its file as the job is now named, its loudness and its sections.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use anyhow::Context;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use m3_api::audio::{Tags, retitle};
use m3_api::order::FileOptions;
use m3_api::{Recipe, SongSection, SyncedLyrics};
use schemars::JsonSchema;
use serde::Serialize;

use super::{OfTake, Server, audio, blocking};
use crate::error::{Refusal, Reply, in_job};
use crate::job::Job;

/// The audio of a take that is whole, opened, and its path.
fn whole(job: &Job, take: usize) -> Reply<(File, PathBuf)> {
    if !job.look(|state| state.record.takes[take].done) {
        return Err(Refusal::new(StatusCode::CONFLICT, "that take is not whole"));
    }
    let path = job.file(take, audio::container(job)?.extension());
    let file = File::open(&path).context("cannot read the audio");
    Ok((file.map_err(|error| Refusal::of(error, StatusCode::NOT_FOUND, in_job))?, path))
}

pub async fn download(OfTake(job, take): OfTake) -> Reply {
    let copy = move || {
        let ((mut file, path), kind) = (whole(&job, take)?, audio::media_type(audio::container(&job)?));
        let retitled = || {
            let title = job.request::<FileOptions>()?.title.filter(|title| !title.is_empty());
            if Tags::read(path).is_ok_and(|tags| tags.title != title) {
                let mut copy = tempfile::tempfile_in(&job.folder)?;
                io::copy(&mut file, &mut copy)?;
                retitle(&mut copy, title.as_deref())?;
                file = copy;
            }
            anyhow::Ok(audio::all_of(file, kind)?)
        };
        retitled().map_err(Refusal::internal)
    };
    blocking(copy).await
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Loudness {
    /// None for silence, or for under 0.4 s.
    lufs: Option<f64>,
}

pub async fn loudness(State(server): Server, OfTake(job, take): OfTake) -> Reply<Json<Loudness>> {
    let measure = move || m3_api::audio::loudness(&whole(&job, take)?.1).map_err(Refusal::internal);
    Ok(Json(Loudness { lufs: server.exports.spawn_blocking(measure).await.map_err(Refusal::internal)?? }))
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Sections {
    data: Vec<SongSection>,
}

pub async fn sections(OfTake(job, take): OfTake) -> Reply<Json<Sections>> {
    blocking(move || {
        let recipe =
            Recipe::read(job.file(take, "json")).map_err(|_| Refusal::missing("that take has no recipe yet"))?;
        let synced = m3_files::read_text(&job.file(take, "lrc")).ok().map(|text| SyncedLyrics::parse(&text));
        Ok(Json(Sections { data: recipe.sections(synced.as_ref()).map_err(Refusal::internal)? }))
    })
    .await
}
