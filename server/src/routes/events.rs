//! Progress as server-sent events. Each event is a job's whole state, so a slow reader misses some and loses nothing.

use std::convert::Infallible;

use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::json;

use super::{OfJob, Server};
use crate::board::{Change, PAUSE};

fn event(name: &str, data: &impl Serialize) -> Event {
    Event::default().event(name).data(json!(data).to_string())
}

fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}

/// From the job's state now to its last.
pub async fn of_job(OfJob(job): OfJob) -> Response {
    respond(stream::unfold(Some((job.watch(), job, true)), async |next| {
        let (mut changes, job, is_first) = next?;
        if !is_first {
            tokio::time::sleep(PAUSE).await;
            changes.changed().await.ok()?;
        }
        // Read first: a job that is over never changes, so the view is then its last.
        let is_over = changes.borrow_and_update().record.status.is_over();
        Some((event("job", &job.view()), (!is_over).then_some((changes, job, false))))
    }))
}

/// Every change from now on. A browser has only six connections, so the page cannot have one for each job.
pub async fn of_all(State(server): Server) -> Response {
    let start = (server.queue.board.tick.subscribe(), server.queue.board.changes(u64::MAX).1, server);
    let changes = stream::unfold(start, async |(mut tick, heard, server)| {
        tick.changed().await.ok()?;
        let describe = |change: &Change| match server.queue.get(&change.id) {
            Ok(job) => event("job", &job.view()),
            Err(_) => event("deleted", &json!({"id": change.id})),
        };
        let (changes, heard) = server.queue.board.changes(heard);
        let events = Vec::from_iter(changes.iter().map(|change| change.event.get_or_init(|| describe(change)).clone()));
        Some((stream::iter(events), (tick, heard, server)))
    });
    // Some proxies hold the headers back until there is a body.
    respond(stream::iter([Event::default().comment("ready")]).chain(changes.flatten()))
}
