//! Requests that keep part of a song: to continue it, or to replace a span of it.

use anyhow::{Result, ensure};
use m3_message::{Field, message};

use super::options::CANDIDATES;
use super::recipe::{Recipe, StopReason};
use super::request::{EarlierText, MAX_SECONDS, Redraw, Request};
use super::windows::MAX_FRAMES;
use crate::time::Clock;

const FRAME_RATE: f64 = 25.0;
/// The most audio that a frame makes, in seconds: windows advance by 345 latents of 512 samples in 100 frames.
const LONGEST_FRAME: f64 = 3.45 * 512.0 / 44_100.0;
/// A time may pass a song's end by this much, as players round lengths.
const SLACK_SECONDS: f64 = 1.0;
/// The least that follows an ending, which the model would otherwise draw again at once.
const ENCORE_FRAMES: usize = 250;

impl Recipe {
    /// The song's length, or a little more.
    pub(super) fn seconds(&self) -> f64 {
        self.frames() as f64 * LONGEST_FRAME
    }

    /// The frame at a time that an option gives.
    pub(super) fn frame_at(&self, field: Field, seconds: f64) -> Result<usize> {
        let length = self.seconds();
        let outside = || format!(" is {seconds} s, and the song runs from 0:00 to {:.1}", Clock(length));
        ensure!((0.0..=length + SLACK_SECONDS).contains(&seconds), message!(Invalid, field, outside()));
        Ok(((seconds * FRAME_RATE).round() as usize).min(self.frames()))
    }

    /// A request that keeps this song's first `frames` and goes on with another seed, to the stop code. It keeps the noise
    /// seed, so that with the same text the kept part sounds the same up to its last windows.
    pub(super) fn opening(&self, frames: usize, seed: u64) -> Result<Request> {
        let too_many = || format!(" is {frames}, but the recipe has only {}", self.frames());
        ensure!(frames <= self.frames(), message!(Invalid, Field::PrefixFrames, too_many()));
        let mut request = Request { seed, known_to_end: false, ..self.replay() };
        request.known.truncate(frames + 1);
        request.settings.duration = None;
        request.earlier_text.iter_mut().for_each(|text| text.frames = text.frames.min(frames));
        Ok(request)
    }

    /// Has a request render its first `frames` with this song's text, whatever text it is given.
    pub(super) fn keep_text(&self, request: &mut Request, frames: usize) {
        request.earlier_text.iter_mut().for_each(|text| text.frames = text.frames.min(frames));
        let Request { caption, lyrics, literal_lyrics, .. } = self.replay();
        request.earlier_text.push(EarlierText { frames, caption, lyrics, literal_lyrics });
    }

    /// Sets the lengths of a request for an [`opening`](Self::opening) so that it adds something, or says why it cannot.
    pub(super) fn make_room(&self, request: &mut Request, extend: Option<f64>) -> Result<()> {
        let (kept, settings) = (request.known.len().saturating_sub(1), &mut request.settings);
        let seconds = kept as f64 / FRAME_RATE;
        let full = format!("the song has the model's most, {}, already; keep less of it with ", Clock(MAX_SECONDS));
        ensure!(kept < MAX_FRAMES, message!(Invalid, full, Field::From));
        let Some(extend) = extend else {
            let cap = settings.duration.map_or(MAX_FRAMES, |duration| (duration * FRAME_RATE) as usize);
            let is_held = settings.min_duration.is_some_and(|least| least > kept as f64 * LONGEST_FRAME);
            let nothing = format!(
                " counts from the song's start, and leaves nothing to add to the {:.1} that are kept; give a longer one, or ",
                Clock(seconds)
            );
            ensure!(cap > kept || is_held, message!(Invalid, Field::Duration, nothing, Field::Extend));
            let had_ended = self.stop_reason == Some(StopReason::End) && kept == self.frames();
            settings.continue_to_frame = Some(kept + if had_ended && !is_held { ENCORE_FRAMES } else { 1 });
            return Ok(());
        };
        let room = (settings.duration.unwrap_or(MAX_SECONDS) - seconds).max(0.0);
        let limit = format!(
            " is {extend} s, and after the {:.1} that are kept there is room for 0.04 to {room:.2} s",
            Clock(seconds)
        );
        let mut refusal = message!(Invalid, Field::Extend, limit);
        if settings.duration.is_some() {
            refusal = refusal.then("; leave out ").then(Field::Duration);
        }
        ensure!((0.04..=room + 1e-9).contains(&extend), refusal);
        // One frame more, since the vocoder rounds a song's length down.
        let frames = kept + (extend * FRAME_RATE).ceil() as usize + 1;
        settings.continue_to_frame = Some(frames);
        settings.duration.get_or_insert(((frames as f64 + 0.5) / FRAME_RATE).min(MAX_SECONDS));
        Ok(())
    }

    /// A request that draws new codes from one time to another, in seconds, and keeps all others and the noise.
    ///
    /// The model cannot see what follows the span, so it draws several `candidates` (by default 8, and up to 16), with
    /// the seeds from `seed` on. The request's takes are those after which it finds the song's next seconds likeliest.
    /// Any new text that the request is given holds from the span on.
    pub fn replace(&self, from: f64, to: f64, seed: u64, candidates: Option<usize>) -> Result<Request> {
        let unfinished = "the recipe's song is not finished; finish it first with ";
        ensure!(self.stop_reason.is_some(), message!(Invalid, unfinished, Field::Replay).about(Field::Replace));
        let frames = self.frame_at(Field::From, from)?..self.frame_at(Field::To, to)?;
        let empty =
            message!(Invalid, Field::To, " must be later than ", Field::From, ", by at least 0.04 s of the song");
        ensure!(!frames.is_empty(), empty);
        let mut request = Request { seed, ..self.replay() };
        self.keep_text(&mut request, frames.start);
        request.redraw = Some(Redraw { frames, candidates: candidates.unwrap_or(CANDIDATES) });
        Ok(request)
    }
}
