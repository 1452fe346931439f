//! The routes, and what they have in common.

mod about;
mod audio;
mod body;
mod events;
mod export;
mod jobs;
mod library;
mod openapi;
mod speech;
mod table;
mod takes;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, RequestPartsExt, Router};
use m3_api::Caption;
use m3_api::order::json;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tower_http::cors::{AllowHeaders, Any, CorsLayer};

use self::openapi::Routes;
use super::error::{Refusal, Reply, in_job};
use super::job::Job;
use super::{Shared, page};

type Server = State<Arc<Shared>>;

/// The job that a path names.
pub struct OfJob(Arc<Job>);

/// The same, and one of its takes, from 0.
pub struct OfTake(Arc<Job>, usize);

impl FromRequestParts<Arc<Shared>> for OfJob {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Shared>) -> Reply<Self> {
        let Path(id) = parts.extract::<Path<String>>().await.unwrap_or(Path(String::new()));
        server.queue.get(&id).map(Self)
    }
}

impl FromRequestParts<Arc<Shared>> for OfTake {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Shared>) -> Reply<Self> {
        let Path((id, take)) = parts.extract::<Path<(String, String)>>().await.unwrap_or(Path(Default::default()));
        server.queue.take(&id, take.parse().ok()).map(|(job, take)| Self(job, take))
    }
}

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
    let speaks = server.catalogue.speaks();
    let mut routes = Routes::default();
    table::for_clients(&mut routes);
    routes.router = routes.router.route_layer(middleware::from_fn_with_state(server.clone(), for_clients_only));
    table::for_anyone(&mut routes);
    let mut router = routes
        .router
        .route("/openapi.json", get(Json(openapi::description(routes.paths, speaks))))
        .fallback(async || Refusal::missing("there is no such route; /openapi.json lists them"));
    for (name, bytes) in page::files(speaks) {
        let path = format!("/{}", name.trim_end_matches("index.html"));
        router = router.route(&path, get(([(header::CONTENT_TYPE, page::media_type(&name))], bytes)));
    }
    let origins = Vec::from_iter(server.guard.origins.iter().flat_map(|origin| origin.parse::<HeaderValue>()));
    if !origins.is_empty() {
        let cors = CorsLayer::new().allow_origin(origins).allow_methods(Any).expose_headers(Any);
        router = router.layer(cors.allow_headers(AllowHeaders::mirror_request()));
    }
    router.layer(middleware::from_fn_with_state(server.clone(), for_every_request)).with_state(server)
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

async fn prompt(State(server): Server, request: Request) -> Reply<Json<Value>> {
    body::handle(server, request, in_job, |server, body| server.catalogue.prompt(body).map(Json)).await
}

async fn caption(State(server): Server, request: Request) -> Reply<Json<Captioned>> {
    let write = |_: &Shared, mut fields| {
        let caption: Caption = json::take(&mut fields)?;
        json::ensure_empty(&fields, "docs/serving.md")?;
        Ok(Json(Captioned { caption: caption.text()? }))
    };
    body::handle(server, request, in_job, write).await
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
struct Captioned {
    caption: String,
}

async fn session(State(server): Server) -> impl IntoResponse {
    (StatusCode::NO_CONTENT, AppendHeaders(server.guard.cookie().map(|cookie| (header::SET_COOKIE, cookie))))
}

/// A notice as a header, which holds only printable ASCII.
fn warning(text: impl AsRef<str>) -> (&'static str, String) {
    ("x-warning", text.as_ref().replace(|it: char| !(' '..='~').contains(&it), "?"))
}
