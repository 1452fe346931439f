//! `POST /v1/audio/speech`: audio in answer to the request, and nothing kept.

use std::sync::Arc;

use anyhow::ensure;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt, stream};
use m3_api::audio::{Container, Signal};
use m3_api::order::{FileOptions, json};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{Server, audio, body};
use crate::calls;
use crate::error::{Refusal, Reply, in_speech};
use crate::job::Job;
use crate::record::Status;
use crate::tape::Reader;

/// Proxies refuse an answer whose headers are long.
const MOST_WARNINGS: usize = 4;

/// The fields that mean the same to every family.
#[derive(Deserialize, JsonSchema)]
pub struct Delivery {
    /// By default it is drawn for speech, and 0 for a song.
    seed: Option<u64>,
    #[schemars(extend("default" = Container::Wav))]
    response_format: Option<Container>,
    /// By default the model's own.
    sample_rate: Option<u32>,
    /// Send WAV or PCM as it is made.
    stream: Option<bool>,
    stream_format: Option<StreamFormat>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum StreamFormat {
    Audio,
    Sse,
}

/// A client's hold on its job. When the client goes, this is dropped, and the job gives up its place.
struct Caller(Arc<Job>);

impl Drop for Caller {
    fn drop(&mut self) {
        // A call has no record on disk, so this cannot fail.
        let _ = self.0.cancel();
    }
}

pub async fn speech(State(server): Server, request: Request) -> Reply {
    let (caller, delivery, mut headers) = body::handle(server, request, in_speech, |server, body| {
        let delivery: Delivery = json::read(&body)?;
        let wants_events = delivery.stream_format == Some(StreamFormat::Sse);
        let wants_stream = wants_events || delivery.stream == Some(true);
        let can_stream = delivery.response_format.is_none_or(Container::can_stream);
        // Events can carry the other formats too, once they are whole.
        let refusal = Refusal::field("stream", "only response_format wav or pcm can be streamed");
        ensure!(can_stream || wants_events || !wants_stream, refusal);

        let speaks = server.catalogue.speaks();
        let is_given = |name: &&str| body.get(*name).is_some_and(|value| !value.is_null() && value != "");
        let ignored = Vec::from_iter(calls::speech::IGNORED.iter().copied().filter(|name| speaks && is_given(name)));
        let seed =
            delivery.seed.unwrap_or_else(|| if speaks || server.random_seeds { fastrand::u32(..).into() } else { 0 });
        let mut own = if speaks { calls::speech::job(body) } else { calls::songs::job(body) }?;
        own.insert("seed".into(), seed.into());
        let sample_rate = server.catalogue.about.sample_rate;
        let mut file = FileOptions::default();
        file.format = delivery.response_format;
        file.sample_rate = delivery.sample_rate.filter(|&rate| rate != sample_rate);
        let rate = file.given_format().rate_for(Signal { sample_rate, channels: 1 });
        own.extend(json::object(file));
        let mut headers = vec![("x-seed", seed.to_string()), ("x-sample-rate", rate.to_string())];
        headers.extend((!ignored.is_empty()).then(|| ("x-ignored", ignored.join(", "))));
        let admitted = server.catalogue.admit(own, &server.queue)?;
        Ok((Caller(server.queue.submit(admitted, Some(wants_stream && can_stream))?), delivery, headers))
    })
    .await?;

    // The status waits for the first audio, so that even a stream can tell of a failure before that.
    let job = caller.0.clone();
    let mut reader = job.look(|state| state.tapes[0].as_ref().map(|tape| tape.reader()));
    let has_begun = match reader.as_mut().filter(|_| job.call.as_ref().is_some_and(|call| call.is_streamed)) {
        Some(reader) => reader.wait().await.is_ok(),
        None => false,
    };
    if !has_begun {
        let _ = job.watch().wait_for(|state| state.record.status.is_over()).await;
        reader.take_if(|_| job.status() != Status::Done);
        headers.extend(
            job.look(|state| state.record.takes[0].stop_reason.clone()).map(|reason| ("x-stop-reason", reason)),
        );
    }
    let failure = || job.look(|state| state.failure.clone()).unwrap_or_else(|| Refusal::internal(m3_api::Cancelled));
    let reader = reader.ok_or_else(failure)?;
    job.look(|state| headers.extend(state.record.notices.iter().take(MOST_WARNINGS).map(super::warning)));
    if delivery.stream_format == Some(StreamFormat::Sse) {
        return Ok((AppendHeaders(headers), events(reader, caller)).into_response());
    }
    headers.extend((!has_begun).then(|| ("content-length", reader.len().to_string())));
    let kind = [(header::CONTENT_TYPE, audio::media_type(delivery.response_format.unwrap_or_default()))];
    Ok((kind, AppendHeaders(headers), reader.into_body(caller)).into_response())
}

/// As OpenAI's specification has them. A failure breaks the connection before the last.
fn events(reader: Reader, caller: Caller) -> Response {
    let job = caller.0.clone();
    let delta = |bytes| json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(bytes)});
    let done = async move { Ok(json!({"type": "speech.audio.done", "usage": job.look(|state| state.usage)})) };
    let events = reader.into_stream(caller).map_ok(delta).chain(stream::once(done));
    let events = events.map_ok(|data| Event::default().data(data.to_string()));
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
