//! A request's JSON body, whatever its declared type.

use std::io::{Read, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use m3_api::audio::Cover;
use m3_api::order::json::{self, Object};
use tempfile::SpooledTempFile;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::blocking;
use crate::Shared;
use crate::error::{Refusal, Reply, Wording};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A larger body waits in a file.
const IN_MEMORY: usize = 256 << 10;

/// Runs `work` off the HTTP thread. An error of its that is no refusal yet is the client's fault.
pub async fn handle<T: Send + 'static>(
    server: Arc<Shared>,
    request: Request,
    wording: Wording,
    work: impl FnOnce(&Shared, Object) -> Result<T> + Send + 'static,
) -> Reply<T> {
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
    let mut spool = tokio::time::timeout(TIMEOUT, receive(&server, request)).await.map_err(late)??;
    let threads = if spool.is_rolled() { server.large_bodies.handle().clone() } else { Handle::current() };
    let (sender, outcome) = oneshot::channel();
    threads.spawn_blocking(move || {
        let read = || {
            let mut bytes = Vec::new();
            spool.rewind().and_then(|()| spool.read_to_end(&mut bytes)).map_err(Refusal::internal)?;
            let body = json::parse(&std::mem::take(&mut bytes));
            body.and_then(|body| work(&server, body))
                .map_err(|error| Refusal::of(error, StatusCode::BAD_REQUEST, wording))
        };
        // Unless the client has hung up while it waited for its turn.
        (!sender.is_closed()).then(|| sender.send(read()))
    });
    outcome.await.map_err(Refusal::internal)?
}

async fn receive(server: &Shared, request: Request) -> Reply<SpooledTempFile> {
    let cover = if request.uri().path().starts_with("/v1/jobs") { Cover::MAX_BYTES.div_ceil(3) * 4 } else { 0 };
    let limit = server.catalogue.max_body_bytes() + cover;
    let mut spool = SpooledTempFile::new_in(IN_MEMORY, server.queue.scratch());
    let mut chunks = request.into_body().into_data_stream();
    let mut len = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| Refusal::new(StatusCode::BAD_REQUEST, "the body was cut off"))?;
        len += chunk.len();
        if len > limit {
            return Err(Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body may have at most {limit} bytes"),
            ));
        }
        let append = move || spool.write_all(&chunk).map(|()| spool).map_err(Refusal::internal);
        spool = if len > IN_MEMORY { blocking(append).await? } else { append()? };
    }
    Ok(spool)
}
