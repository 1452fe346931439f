//! `POST /v1/audio/speech`, as the model's official server has it: a song in answer to the request, and nothing kept.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use axum::extract::State;
use axum::http::HeaderValue;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Fields, Shared, audio, blocking};
use crate::serve::Server;
use crate::serve::error::{Refusal, Reply};
use crate::serve::job::Job;
use crate::serve::order::{Offer, Order, Submission, in_field_names};
use crate::serve::queue::Keeping;
use crate::serve::record::Status;

const MAX_FRAMES: u32 = 9000;
const FRAME_RATE: f64 = 25.0;
const SAMPLE_RATES: [u32; 3] = [32000, 44100, 48000];

/// Fields of the speech API that mean nothing for a song.
const REFUSED: [(&[&str], &str); 2] = [
    (&["temperature", "top_p", "top_k", "repetition_penalty"], "sampling is fixed here; /v1/jobs has more options"),
    (&["ref_audio", "ref_text", "language", "task_type"], "the song comes from `instructions` and `input` alone"),
];

#[derive(Deserialize)]
pub struct Speech {
    input: Option<String>,
    instructions: Option<String>,
    voice: Option<String>,
    speed: Option<f64>,
    seed: Option<u64>,
    max_new_tokens: Option<u32>,
    response_format: Option<String>,
    sample_rate: Option<u32>,
    stream: Option<bool>,
    stream_format: Option<String>,
    /// Clients of this API send all sorts, `model` among them. What is not refused is ignored.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Speech {
    /// Checks the fields that say how the audio is sent, whatever it holds. Returns whether to stream it.
    fn delivery(&self) -> Result<bool> {
        let (format, stream) = (self.response_format.as_deref().unwrap_or("wav"), self.stream.unwrap_or(false));
        ensure!(["wav", "flac", "mp3"].contains(&format), "response_format must be wav, flac or mp3");
        ensure!(!stream || format == "wav", "only response_format wav can be streamed");
        ensure!(self.stream_format.as_ref().is_none_or(|kind| kind == "audio"), "stream_format must be audio");
        ensure!(
            self.sample_rate.is_none_or(|rate| SAMPLE_RATES.contains(&rate)),
            "sample_rate must be one of {SAMPLE_RATES:?}"
        );
        Ok(stream)
    }

    /// What the fields mean to Music 3.
    fn song(self, offer: &Offer) -> Result<(Submission, Order)> {
        for (fields, why) in REFUSED {
            if let Some(field) =
                fields.iter().find(|&&field| self.others.get(field).is_some_and(|value| !value.is_null()))
            {
                bail!("{field} is not supported: {why}");
            }
        }
        ensure!(
            self.voice.is_none_or(|voice| voice == "default"),
            "voice must be \"default\"; describe the singer in `instructions`"
        );
        ensure!(self.speed.is_none_or(|speed| speed == 1.0), "speed must be 1; give the tempo in `instructions`");
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.trim().is_empty());
        ensure!(
            has_text(&self.input),
            "`input` must hold the lyrics; for a song with no words, send \"[instrumental]\""
        );
        ensure!(
            has_text(&self.instructions),
            "`instructions` must describe the music: genre, mood, voice, instruments"
        );
        let frames = self.max_new_tokens.unwrap_or(MAX_FRAMES);
        ensure!(
            (1..=MAX_FRAMES).contains(&frames),
            "max_new_tokens counts frames, 25 a second; give 1 to {MAX_FRAMES}"
        );

        let mut submission = Submission {
            caption: self.instructions,
            lyrics: self.input,
            seed: Some(self.seed.unwrap_or(0)),
            // Half a frame more, so that rounding down cannot lose one.
            duration: (frames < MAX_FRAMES).then(|| (f64::from(frames) + 0.5) / FRAME_RATE),
            format: self.response_format,
            ..Submission::default()
        };
        let mut order = submission.settle(None, offer)?;
        order.format.sample_rate = self.sample_rate.unwrap_or(offer.sample_rate);
        Ok((submission, order))
    }
}

/// A client's hold on its job. When the client goes, this is dropped, and the job is cancelled.
struct Caller {
    server: Arc<Server>,
    job: Arc<Job>,
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.server.queue.cancel(&self.job);
    }
}

pub async fn speech(State(server): Shared, Fields(speech): Fields<Speech>) -> Reply {
    let stream = speech.delivery().map_err(Refusal::invalid)?;
    let caller = blocking(move || {
        let (submission, order) =
            speech.song(&server.offer).map_err(|error| Refusal::invalid(in_field_names(error)))?;
        let job = server.queue.submit(submission, order, Keeping::Transient)?;
        Ok(Caller { server, job })
    });
    answer(caller.await?, stream).await
}

/// The status waits for the first audio, so that even a stream can tell of a failure before that.
async fn answer(caller: Caller, stream: bool) -> Reply {
    let job = caller.job.clone();
    let mut live = job.look(|state| state.tapes[0].as_ref().filter(|_| stream).map(|tape| tape.reader()));
    if let Some(reader) = &mut live
        && reader.wait().await.is_err()
    {
        live = None;
    }
    let mut response = match live {
        Some(reader) => audio::live(reader.into_body(caller)),
        None => {
            let _ = job.watch().wait_for(|state| state.record.status.is_over()).await;
            if job.status() != Status::Done {
                return Err(failure(&job));
            }
            audio::whole(job.clone(), 0, None).await?
        }
    };
    response.headers_mut().insert("x-seed", HeaderValue::from(job.look(|state| state.record.takes[0].seed)));
    Ok(response)
}

/// A job's error names its `duration`, which this route would ignore.
fn failure(job: &Job) -> Refusal {
    let error = job.look(|state| state.record.error.clone()).unwrap_or_default();
    let hint = if error.contains("; duration ") { "; max_new_tokens sets the duration, at 25 a second" } else { "" };
    Refusal::internal(error + hint)
}
