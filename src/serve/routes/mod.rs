//! The routes, and what they have in common. `openapi.json` describes them.

mod audio;
mod body;
mod events;
mod jobs;
mod library;
mod speech;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, patch, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, Any, CorsLayer};

use super::error::{Refusal, Reply, in_job};
use super::record::Status;
use super::{Shared, page};
use crate::order::fields;

type Server = State<Arc<Shared>>;

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; media-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    // Or nginx would hold back streams.
    (HeaderName::from_static("x-accel-buffering"), "no"),
];

pub fn router(server: Arc<Shared>) -> Router {
    let mut router = Router::new()
        .route("/v1/audio/speech", post(speech::speech))
        .route("/v1/audio/voices", get(speech::voices))
        .route("/v1/audio/models", get(speech::models))
        .route("/v1/models", get(models))
        .route("/v1/prompt", post(prompt))
        .route("/v1/session", post(session))
        .route("/v1/events", get(events::of_all))
        .route("/v1/jobs", get(jobs::list).post(jobs::submit))
        .route("/v1/jobs/{id}", get(jobs::show).patch(library::rename).delete(jobs::delete))
        .route("/v1/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{id}/retry", post(library::retry))
        .route("/v1/jobs/{id}/cover", get(library::cover))
        .route("/v1/jobs/{id}/takes/{take}", patch(library::mark))
        .route("/v1/jobs/{id}/takes/{take}/export", post(library::export))
        .route("/v1/jobs/{id}/takes/{take}/lrc", get(jobs::lrc))
        .route("/v1/jobs/{id}/takes/{take}/subtitles", get(jobs::subtitles))
        .route("/v1/jobs/{id}/events", get(events::of_job))
        .route("/v1/jobs/{id}/takes/{take}/audio", get(audio::audio))
        .route("/v1/jobs/{id}/takes/{take}/recipe", get(jobs::recipe))
        .route("/v1/jobs/{id}/takes/{take}/waveform", get(jobs::waveform))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(server.clone(), for_clients_only))
        .route("/health", get(health))
        .route("/openapi.json", get(Json(description(server.offer.about.schemas))))
        .fallback(async || Refusal::missing("there is no such route; /openapi.json lists them"));
    for &(name, text) in server.offer.about.page {
        router = router.route(&page::path(name), get(([(header::CONTENT_TYPE, page::media_type(name))], text)));
    }
    let origins = Vec::from_iter(server.guard.origins.iter().flat_map(|origin| origin.parse::<HeaderValue>()));
    if !origins.is_empty() {
        let cors = CorsLayer::new().allow_origin(origins).allow_methods(Any).expose_headers(Any);
        router = router.layer(cors.allow_headers(AllowHeaders::mirror_request()));
    }
    router.layer(middleware::from_fn_with_state(server.clone(), for_every_request)).with_state(server)
}

/// The routes are every family's, and the bodies are its own.
fn description(schemas: &str) -> Value {
    let [mut whole, own] =
        [include_str!("openapi.json"), schemas].map(|json| json.parse::<Value>().expect("it is JSON"));
    own.as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, schema)| whole["components"]["schemas"][name] = schema.clone());
    let schemas = &mut whole["components"]["schemas"];
    for (name, schema) in fields::object(&schemas["Export"]["properties"]) {
        schemas["Submission"]["properties"][name] = schema;
    }
    whole
}

async fn for_every_request(State(server): Server, request: Request, next: Next) -> Response {
    // Load balancers' probes send a Host of their own, or none, and learn nothing that a refusal would not tell them.
    let allowed = if request.uri().path() == "/health" { Ok(()) } else { server.guard.check_host(request.headers()) };
    let mut response = match allowed {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    server.queue.board.metrics.responses.with_label_values(&[response.status().as_str()]).inc();
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn for_clients_only(State(server): Server, request: Request, next: Next) -> Reply {
    server.guard.check_origin(request.headers())?;
    server.guard.check_key(request.method(), request.headers())?;
    Ok(next.run(request).await)
}

/// Runs what may wait for the disk, or take long, off the HTTP thread.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)?
}

async fn health(State(server): Server) -> (StatusCode, Json<Value>) {
    match server.queue.board.trouble() {
        None => (StatusCode::OK, Json(json!({"status": "ready"}))),
        Some(trouble) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "waiting", "reason": trouble.reason()})))
        }
    }
}

async fn models(State(server): Server) -> Reply<Json<Value>> {
    let offer = &server.offer;
    let mut model = fields::object(json!({
        "id": offer.about.id,
        "object": "model",
        "created": 0,
        "owned_by": offer.about.id.split('/').next(),
        "variants": offer.variants,
        "backend": offer.backend,
        "sample_rate": offer.sample_rate,
        "notice": offer.notice,
    }));
    model.extend(blocking(move || Ok(server.offer.desk.extras())).await?);
    Ok(Json(json!({"object": "list", "data": [model]})))
}

async fn prompt(State(server): Server, request: Request) -> Reply<Json<Value>> {
    body::handle(server, request, in_job, |server, body| server.offer.desk.prompt(&body).map(Json)).await
}

async fn session(State(server): Server) -> impl IntoResponse {
    (StatusCode::NO_CONTENT, AppendHeaders(server.guard.cookie().map(|cookie| (header::SET_COOKIE, cookie))))
}

async fn metrics(State(server): Server) -> impl IntoResponse {
    let board = &server.queue.board;
    for status in [Status::Queued, Status::Running] {
        board.metrics.open.with_label_values(&[status.name()]).set(board.jobs(status).len() as f64);
    }
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], board.metrics.text())
}

/// A notice as a header, which holds only printable ASCII.
fn warning(text: impl AsRef<str>) -> (&'static str, String) {
    ("x-warning", text.as_ref().replace(|it: char| !(' '..='~').contains(&it), "?"))
}
