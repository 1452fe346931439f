//! What a request tells while it runs, and when it is done.

use m3_message::Message;
use serde::{Deserialize, Serialize};

/// What a listener hears.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that the user should know.
    Message(&'a Message),
    /// The pieces of the text that are done, their number, and the rows drawn for the next one.
    Progress { piece: usize, pieces: usize, rows: usize },
    /// The next mono samples, from -1 to 1.
    Audio(&'a [f32]),
    /// A piece whose audio has all come.
    Piece(&'a Piece),
    /// Whole lines to add to the [`Recipe`](super::Recipe)'s file.
    Recipe(&'a str),
}

crate::listener::listener!();

/// One piece of the text, as it was spoken.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Piece {
    pub text: String,
    /// The prompt's length, and how much of it was in the KV cache already.
    pub prompt_tokens: usize,
    pub kept_tokens: usize,
    pub rows: usize,
    pub frames: usize,
    /// Whether the model ended it. If not, the row limit cut it.
    pub ended: bool,
    /// Its place in the text, from 1.
    pub number: usize,
    /// The name of the voice that the text changed to, if it did.
    pub voice: Option<String>,
    /// Whether it is a heading, or a part of one.
    #[serde(default)]
    pub heading: bool,
    /// How often it has been drawn. Over 1, it went wrong or was redone.
    pub draws: u32,
    /// Where its audio starts and ends.
    pub start_s: f64,
    pub end_s: f64,
}

/// Seconds of finished work. A step that draws several requests counts for each of them.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Times {
    pub load_s: f64,
    /// From a clip to its codes. Zero if they were kept.
    pub encode_s: f64,
    pub prefill_s: f64,
    pub ar_s: f64,
    pub codec_s: f64,
    pub first_audio_s: f64,
    pub wall_s: f64,
}

/// A finished request. Its audio came through [`Event::Audio`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    pub samples: usize,
    pub pieces: Vec<Piece>,
    pub times: Times,
    /// The most that has been allocated on the device.
    pub peak_bytes: u64,
    /// The same on a GPU, and 0 where the weights are in the host's own memory.
    pub peak_device_bytes: u64,
    /// Only for the tools that look inside a run.
    pub trace: Trace,
}

impl Report {
    /// `end`, or `limit` if the row limit cut any piece.
    pub fn stop_reason(&self) -> &'static str {
        if self.pieces.iter().all(|piece| piece.ended) { "end" } else { "limit" }
    }
}

/// For tests and benchmarks.
#[derive(Clone, Copy, Default)]
pub struct Probe<'a> {
    /// What to add to the logits of each piece's rows. The last holds for all later rows.
    pub script: &'a [Vec<f32>],
    /// For a request of one piece.
    pub trace: bool,
    /// Decode each piece in one go, at its end.
    pub whole: bool,
}

/// The values at each seam, if a [`Probe`] asked for them.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// The clip's frames as they enter the quantizer, and their codes.
    pub features: Vec<f32>,
    pub clip_codes: Vec<u32>,
    /// For each row: the state after the final norm, the logits, and the codes.
    pub states: Vec<f32>,
    pub logits: Vec<f32>,
    pub rows: Vec<u32>,
}

impl Trace {
    /// Adds the rows of another.
    pub(super) fn extend(&mut self, more: Self) {
        self.states.extend(more.states);
        self.logits.extend(more.logits);
        self.rows.extend(more.rows);
    }
}
