//! The routes, and what they have in common. `openapi.json` describes them.

mod audio;
mod events;
mod jobs;
mod speech;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Server;
use super::error::{Refusal, Reply};
use super::guard::Guard;
use super::metrics::{self, Metrics};
use super::order::in_field_names;

type Shared = State<Arc<Server>>;

/// The longest recipe is under 1 MB, and the longest text 400 kB.
const MAX_BODY_BYTES: usize = 2 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/api.js", SCRIPT, include_str!("../page/api.js")),
    ("/form.js", SCRIPT, include_str!("../page/form.js")),
    ("/library.js", SCRIPT, include_str!("../page/library.js")),
    ("/take.js", SCRIPT, include_str!("../page/take.js")),
    ("/openapi.json", "application/json", include_str!("../openapi.json")),
];

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    // Or nginx would hold back streams.
    (HeaderName::from_static("x-accel-buffering"), "no"),
];

pub fn router(server: Arc<Server>) -> Router {
    let api = Router::new()
        .route("/v1/audio/speech", post(speech::speech))
        .route("/v1/models", get(models))
        .route("/v1/prompt", post(prompt))
        .route("/v1/session", post(session))
        .route("/v1/events", get(events::of_all))
        .route("/v1/jobs", get(jobs::list).post(jobs::submit))
        .route("/v1/jobs/{id}", get(jobs::show).delete(jobs::delete))
        .route("/v1/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{id}/events", get(events::of_job))
        .route("/v1/jobs/{id}/takes/{take}/audio", get(audio::audio))
        .route("/v1/jobs/{id}/takes/{take}/recipe", get(jobs::recipe))
        .route("/v1/jobs/{id}/takes/{take}/waveform", get(jobs::waveform));
    let with_file = |router: Router<_>, (path, kind, text): (&str, &'static str, &'static str)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind)], text)))
    };
    let files = FILES.into_iter().fold(Router::new(), with_file);
    let open = files.fallback(async || Refusal::missing("there is no such route; /openapi.json lists them"));
    guarded(server, api, open, MAX_BODY_BYTES)
}

/// A server of any family.
pub trait Host: Send + Sync + 'static {
    fn guard(&self) -> &Guard;
    fn metrics(&self) -> &Metrics;
}

impl Host for Server {
    fn guard(&self) -> &Guard {
        &self.guard
    }

    fn metrics(&self) -> &Metrics {
        &self.queue.bulletin.metrics
    }
}

/// Adds the checks, and the routes that every server has. `open` ones need no key.
pub fn guarded<S: Host>(server: Arc<S>, api: Router<Arc<S>>, open: Router<Arc<S>>, max_body_bytes: usize) -> Router {
    api.route("/metrics", get(metrics::<S>))
        .route_layer(middleware::from_fn_with_state(server.clone(), for_clients_only::<S>))
        .merge(open)
        .route("/health", get(Json(json!({"status": "ready"}))))
        .layer(DefaultBodyLimit::max(max_body_bytes))
        .layer(middleware::from_fn_with_state(server.clone(), for_every_request::<S>))
        .with_state(server)
}

async fn for_every_request<S: Host>(State(server): State<Arc<S>>, request: Request, next: Next) -> Response {
    // Load balancers' probes send a Host of their own, or none, and learn nothing that a refusal would not tell them.
    let allowed = if request.uri().path() == "/health" { Ok(()) } else { server.guard().check_host(request.headers()) };
    let mut response = match allowed {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    server.metrics().add(metrics::RESPONSES, response.status().as_u16(), 1.0);
    response
}

async fn for_clients_only<S: Host>(State(server): State<Arc<S>>, request: Request, next: Next) -> Reply {
    Guard::check_origin(request.headers())?;
    server.guard().check_key(request.method(), request.headers())?;
    Ok(next.run(request).await)
}

/// A JSON body, whatever its declared type. `LIMIT` is the router's.
pub struct Fields<T, const LIMIT: usize = MAX_BODY_BYTES>(pub T);

impl<T: DeserializeOwned + Send + 'static, S: Sync + Send, const LIMIT: usize> FromRequest<S> for Fields<T, LIMIT> {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Reply<Self> {
        let bytes = tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, state)).await;
        let bytes = bytes.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive"))?;
        let bytes = bytes.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Refusal::new(status, format!("the body may have at most {LIMIT} bytes"))
            }
            status => Refusal::new(status, rejection.body_text()),
        })?;
        // Serde would also fill a struct from an array.
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(Refusal::invalid("the body must be a JSON object"));
        }
        let Json(fields) = Json::from_bytes(&bytes).map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Self(fields))
    }
}

/// Runs what may wait for the disk, or take long, off the HTTP thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)?
}

async fn models(State(server): Shared) -> Json<Value> {
    let offer = &server.offer;
    Json(json!({"object": "list", "data": [{
        "id": "MiniMaxAI/MiniMax-Music3",
        "object": "model",
        "created": 0,
        "owned_by": "MiniMaxAI",
        "variants": offer.variants,
        "backend": offer.backend,
        "sample_rate": offer.sample_rate,
        "notice": offer.notice,
    }]}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    caption: String,
    lyrics: String,
}

async fn prompt(State(server): Shared, Fields(text): Fields<Text>) -> Reply<Json<Value>> {
    blocking(move || {
        let prompt = server.offer.prompter.prompt(&m3::Request::new(text.caption, text.lyrics));
        let prompt = prompt.map_err(|error| Refusal::invalid(in_field_names(error)))?;
        let notices = Vec::from_iter(prompt.notices.iter().map(in_field_names));
        Ok(Json(json!({"text": prompt.text, "tokens": prompt.ids[0].len(), "notices": notices})))
    })
    .await
}

async fn session(State(server): Shared) -> impl IntoResponse {
    (StatusCode::NO_CONTENT, AppendHeaders(server.guard.cookie().map(|cookie| (header::SET_COOKIE, cookie))))
}

async fn metrics<S: Host>(State(server): State<Arc<S>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.metrics().text())
}
