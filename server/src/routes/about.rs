//! What the server says of itself: its health, its model, its voices and its counts.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use m3_api::Adapter;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Server, blocking};
use crate::catalogue::Prompter;
use crate::error::{Refusal, Reply};
use crate::record::Status;

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Health {
    /// `ready` or `waiting`.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
}

pub async fn health(State(server): Server) -> (StatusCode, Json<Health>) {
    match server.queue.board.trouble() {
        None => (StatusCode::OK, Json(Health { status: "ready", reason: None })),
        Some(it) => (StatusCode::SERVICE_UNAVAILABLE, Json(Health { status: "waiting", reason: Some(it.reason()) })),
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Models {
    object: &'static str,
    data: [Model; 1],
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Model {
    id: &'static str,
    object: &'static str,
    created: u64,
    owned_by: Option<&'static str>,
    variants: Vec<String>,
    backend: &'static str,
    sample_rate: u32,
    notice: Option<String>,
    /// Songs: the names for `lora`.
    #[serde(skip_serializing_if = "Option::is_none")]
    adapters: Option<Vec<String>>,
    /// Songs: whether the model can sync lyrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    lrc: Option<bool>,
    /// Speech: the control tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    tags: Option<Vec<String>>,
}

pub async fn models(server: Server) -> Reply<Json<Models>> {
    Ok(Json(Models { object: "list", data: [model(server).await?.0] }))
}

pub async fn model(State(server): Server) -> Reply<Json<Model>> {
    blocking(move || {
        let catalogue = &server.catalogue;
        let mut model = Model {
            id: catalogue.id(),
            object: "model",
            owned_by: catalogue.id().split('/').next(),
            variants: catalogue.package.variants().map_err(Refusal::internal)?,
            backend: catalogue.about.backend,
            sample_rate: catalogue.about.sample_rate,
            notice: catalogue.notice.clone(),
            ..Model::default()
        };
        match &catalogue.prompter {
            Prompter::Songs(_) => {
                model.adapters = Some(catalogue.adapters().iter().map(Adapter::name).collect());
                model.lrc = Some(catalogue.cannot_sync.is_none());
            }
            Prompter::Speech(prompter) => model.tags = Some(prompter.tags().into_iter().map(Into::into).collect()),
        }
        Ok(Json(model))
    })
    .await
}

// This list and the next have the shape that Open WebUI reads.
#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Voices {
    voices: Vec<Voice>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
struct Voice {
    id: String,
    name: String,
    /// Whether it is a clip in the voices folder.
    cloned: bool,
}

pub async fn voices(State(server): Server) -> Reply<Json<Voices>> {
    let list = move || {
        let voices = &server.catalogue.voices;
        let cloned = voices.cloned_names()?;
        let names = if server.catalogue.speaks() { voices.names()? } else { vec!["default".into()] };
        anyhow::Ok(
            names.into_iter().map(|name| Voice { id: name.clone(), cloned: cloned.contains(&name), name }).collect(),
        )
    };
    blocking(move || list().map(|voices| Json(Voices { voices })).map_err(Refusal::internal)).await
}

#[derive(Serialize, JsonSchema)]
pub struct AudioModels {
    models: [AudioModel; 1],
}

#[derive(Serialize, JsonSchema)]
struct AudioModel {
    id: &'static str,
}

pub async fn audio_models(State(server): Server) -> Json<AudioModels> {
    Json(AudioModels { models: [AudioModel { id: server.catalogue.id() }] })
}

pub async fn metrics(State(server): Server) -> impl IntoResponse {
    let board = &server.queue.board;
    for status in [Status::Queued, Status::Running] {
        board.metrics.open.with_label_values(&[status.name()]).set(board.jobs(status).len() as f64);
    }
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], board.metrics.text())
}
