//! Submitting, listing, cancelling and deleting jobs, and their small files.

use std::fs;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use m3::Recipe;
use m3_runtime::music3::files::read_recipe;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fields, Shared, blocking};
use crate::serve::Server;
use crate::serve::error::{Refusal, Reply};
use crate::serve::job::Job;
use crate::serve::order::{Source, Submission, in_field_names};
use crate::serve::queue::Keeping;

const NO_RECIPE: &str = "that take has no recipe yet";

/// A job, and the index of its take with this number. Clients count from 1, as the files do.
pub fn take(server: &Server, id: &str, number: Option<usize>) -> Reply<(Arc<Job>, usize)> {
    let job = server.queue.get(id)?;
    let takes = job.look(|state| state.record.takes.len());
    let number = number.filter(|number| (1..=takes).contains(number));
    Ok((job, number.ok_or_else(|| Refusal::missing(format!("the job's takes are numbered from 1 to {takes}")))? - 1))
}

fn recipe_of(server: &Server, source: &mut Source) -> Reply<Recipe> {
    match (&source.job, source.recipe.take()) {
        (Some(id), None) => {
            let (job, take) = take(server, id, source.take.or(Some(1)))?;
            let path = Some(job.file(take, "json")).filter(|path| path.exists());
            read_recipe(&path.ok_or_else(|| Refusal::missing(NO_RECIPE))?).map_err(Refusal::internal)
        }
        (None, Some(recipe)) => Recipe::from_json(&recipe.to_string())
            .map_err(|error| Refusal::invalid(in_field_names(error.context("cannot read the recipe")))),
        _ => Err(Refusal::invalid("replay and continue take either a job and a take, or a recipe")),
    }
}

pub async fn submit(State(server): Shared, Fields(mut submission): Fields<Submission>) -> Reply {
    blocking(move || {
        let recipe = submission.source().map(|source| recipe_of(&server, source)).transpose()?;
        let order = submission.settle(recipe.as_ref(), &server.offer);
        let order = order.map_err(|error| Refusal::invalid(in_field_names(error)))?;
        let job = server.queue.submit(submission, order, Keeping::Kept(recipe.as_ref()))?;
        let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
        Ok((StatusCode::ACCEPTED, location, Json(job.view())).into_response())
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Page {
    limit: Option<usize>,
    before: Option<String>,
}

pub async fn list(State(server): Shared, page: Result<Query<Page>, QueryRejection>) -> Reply<Json<Value>> {
    let Query(Page { limit, before }) = page.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
    let limit = Some(limit.unwrap_or(100)).filter(|limit| (1..=1000).contains(limit));
    let limit = limit.ok_or_else(|| Refusal::invalid("limit must be from 1 to 1000"))?;
    let mut jobs = server.queue.list();
    jobs.retain(|job| before.as_ref().is_none_or(|before| job.id < *before));
    let data = Vec::from_iter(jobs.iter().take(limit).map(|job| job.view()));
    Ok(Json(json!({"data": data, "has_more": jobs.len() > limit})))
}

pub async fn show(State(server): Shared, Path(id): Path<String>) -> Reply<Json<Value>> {
    Ok(Json(server.queue.get(&id)?.view()))
}

pub async fn cancel(State(server): Shared, Path(id): Path<String>) -> Reply<Json<Value>> {
    blocking(move || {
        let job = server.queue.get(&id)?;
        server.queue.cancel(&job);
        Ok(Json(job.view()))
    })
    .await
}

pub async fn delete(State(server): Shared, Path(id): Path<String>) -> Reply<StatusCode> {
    blocking(move || {
        let job = server.queue.get(&id)?;
        server.queue.delete(&job).map(|()| StatusCode::NO_CONTENT).map_err(Refusal::internal)
    })
    .await
}

pub async fn recipe(State(server): Shared, Path((id, number)): Path<(String, String)>) -> Reply {
    let (job, take) = take(&server, &id, number.parse().ok())?;
    let json = blocking(move || fs::read(job.file(take, "json")).map_err(|_| Refusal::missing(NO_RECIPE))).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Empty until there is audio.
pub async fn waveform(State(server): Shared, Path((id, number)): Path<(String, String)>) -> Reply<Vec<u8>> {
    let (job, take) = take(&server, &id, number.parse().ok())?;
    blocking(move || Ok(fs::read(job.file(take, "waveform")).unwrap_or_default())).await
}
