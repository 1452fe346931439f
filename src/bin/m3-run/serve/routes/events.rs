//! Progress as server-sent events. Each event is a job's whole state, so a slow reader misses some and loses nothing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::Shared;
use crate::serve::Server;
use crate::serve::error::Reply;

/// The least time between two looks at the jobs.
const PAUSE: Duration = Duration::from_millis(100);

fn event(name: &str, data: &Value) -> Event {
    Event::default().event(name).data(data.to_string())
}

fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}

/// From the job's state now to its last.
pub async fn of_job(State(server): Shared, Path(id): Path<String>) -> Reply {
    let job = server.queue.get(&id)?;
    Ok(respond(stream::unfold(Some((job.watch(), job, true)), async |next| {
        let (mut changes, job, is_first) = next?;
        if !is_first {
            tokio::time::sleep(PAUSE).await;
            changes.changed().await.ok()?;
        }
        // Read first: a job that is over never changes, so the view is then its last.
        let is_over = changes.borrow_and_update().record.status.is_over();
        Some((event("job", &job.view()), (!is_over).then_some((changes, job, false))))
    })))
}

fn revisions(server: &Server) -> HashMap<String, u64> {
    server.queue.list().iter().map(|job| (job.id.clone(), job.look(|state| state.revision))).collect()
}

/// Every change from now on. A browser has only six connections, so the page cannot have one for each job.
pub async fn of_all(State(server): Shared) -> Response {
    let start = (server.queue.bulletin.bell.subscribe(), revisions(&server), server);
    let changes = stream::unfold(start, async |(mut bell, known, server)| {
        tokio::time::sleep(PAUSE).await;
        bell.changed().await.ok()?;
        let now = revisions(&server);
        let changed = now.iter().filter(|&(id, revision)| known.get(id) != Some(revision));
        let mut events =
            Vec::from_iter(changed.filter_map(|(id, _)| Some(event("job", &server.queue.get(id).ok()?.view()))));
        events.extend(known.keys().filter(|&id| !now.contains_key(id)).map(|id| event("deleted", &json!({"id": id}))));
        Some((stream::iter(events), (bell, now, server)))
    });
    // Some proxies hold the headers back until there is a body.
    respond(stream::iter([Event::default().comment("ready")]).chain(changes.flatten()))
}
