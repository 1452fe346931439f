//! What a caller hears while a song is made, and is told at the end.

use m3_message::Message;
use serde::Serialize;

use super::lrc::SyncedLyrics;
use super::outlook::Outlook;
use super::recipe::Recipe;
use super::trace::Trace;
pub use crate::nn::{non_finite, timed};

/// A part of the work. Composing and rendering overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// Putting weights on the device, counted in halves of the model.
    Load,
    /// Reading the prompt, counted in tokens.
    Prompt,
    /// Drawing codes, counted in frames. The song may end before the total.
    Compose,
    /// Denoising windows, counted in steps. The total changes as the song's length becomes known.
    Flow,
    /// Decoding windows to audio, counted in windows.
    Vocoder,
    /// Drawing and ranking the candidates for a replaced span, counted in steps and then in candidates.
    Audition,
    /// Syncing a take's lyrics, counted in tokens and frames.
    Lyrics,
    /// Speaking, counted in pieces of the text.
    Speak,
}

impl Stage {
    /// As JSON spells it, such as `compose`.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Takes count from 0.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that the user should know.
    Message(&'a Message),
    Progress {
        stage: Stage,
        done: usize,
        total: usize,
    },
    /// Follows each `Progress`, with all the stages in one figure.
    Outlook(Outlook),
    /// A take's recipe so far: before each window is rendered, and when its codes are complete. Any of them replays
    /// as the whole song.
    Recipe {
        take: usize,
        recipe: &'a Recipe,
    },
    /// The take's next samples: left and right in turn, from -1 to 1.
    Audio {
        take: usize,
        samples: &'a [f32],
    },
    /// The take has had all its audio.
    Finished {
        take: usize,
        song: &'a Song,
    },
}

crate::listener::listener!();

/// A finished take. Its audio came through [`Event::Audio`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Song {
    pub recipe: Recipe,
    /// The samples of each channel.
    pub samples: usize,
    /// Signs that it is not music: silence, clipping, a loop.
    pub messages: Vec<Message>,
    /// If the request asked for [`lrc`](super::Request::lrc).
    pub lyrics: Option<SyncedLyrics>,
    /// What ranked a replaced span: the log-probability, in nats a frame, of the codes of the 2.56 s after it. None if
    /// nothing follows it.
    pub log_likelihood: Option<f64>,
    /// The rows that went through the DiT, as a share of two for each step of each window.
    pub dit_work: f64,
}

/// Seconds of finished work. Stages that overlap add up to more than `wall_s`. In a batch, `prefill_s` and `ar_s` are
/// the whole batch's, up to the request's last code.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Times {
    pub load_s: f64,
    pub prefill_s: f64,
    pub ar_s: f64,
    pub flow_s: f64,
    pub vocoder_s: f64,
    pub first_audio_s: f64,
    pub wall_s: f64,
}

/// The outcome of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// One for each take.
    pub songs: Vec<Song>,
    pub times: Times,
    /// The most memory that the back end has held, on the GPU or in the host's memory.
    pub peak_bytes: u64,
    /// The same on a GPU, and 0 where the weights are in the host's own memory.
    pub peak_device_bytes: u64,
    /// Only for the tools that look inside a run.
    pub trace: Option<Trace>,
}
