//! How far a request has come, in seconds of music, and how long the rest will take.

use std::time::Instant;

use serde::Serialize;

use super::job::Job;
use super::windows::WINDOW_FRAMES;

/// All of a request's progress in one figure. Seconds of music are summed over its takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Outlook {
    /// The music that has been rendered.
    pub made: f64,
    /// The music whose codes have been drawn.
    pub composed: f64,
    /// None while the model may end the song at any time, with no duration to bound it.
    pub length: Option<f64>,
    /// Whether `length`, and so `seconds_left`, is only the most that there can be.
    pub may_end_sooner: bool,
    /// At the pace so far. None until both the length and the pace are known.
    pub seconds_left: Option<f64>,
}

/// How far one take is.
pub struct Position {
    pub frames: usize,
    pub has_ended: bool,
    /// Those that are rendered, with the part of any that is under way.
    pub windows: f64,
}

#[derive(Default)]
pub struct Pace {
    /// When drawing was first seen, with the frames and the seconds of rendering until then.
    drawing: Option<(Instant, usize, f64)>,
}

impl Pace {
    /// `rendering_s` is the time spent on the takes' windows. With `overlap`, composing goes on meanwhile.
    pub fn outlook(&mut self, job: &Job, takes: &[Position], rendering_s: f64, overlap: bool) -> Outlook {
        let (geometry, hop) = (&job.geometry, job.request.settings.hop_frames as f64);
        let is_fixed = job.known_ending().is_some() || job.min_frames >= job.max_frames;
        let may_end_sooner = !is_fixed && takes.iter().any(|take| !take.has_ended);
        // In frames: of music, and of windows, which overlap.
        let (mut made, mut length, mut work_done, mut work, mut to_draw) = (0.0, 0, 0.0, 0.0, 0);
        for take in takes {
            let frames = if take.has_ended { take.frames } else { job.steps() - 1 };
            let last = geometry.window(geometry.count(frames) - 1, frames);
            let (whole, part) = (take.windows.min(last.index as f64), (take.windows - last.index as f64).max(0.0));
            made += whole * hop + part * last.frames.len() as f64;
            work_done += whole * WINDOW_FRAMES as f64 + part * last.frames.len() as f64;
            work += (last.index * WINDOW_FRAMES + last.frames.len()) as f64;
            length += frames;
            to_draw = to_draw.max(frames.saturating_sub(take.frames));
        }

        let furthest = takes.iter().map(|take| take.frames).max().unwrap_or(0);
        let rendering_in_turn_s = if overlap { 0.0 } else { rendering_s };
        // Known codes go by much faster than drawn ones.
        self.drawing.take_if(|_| furthest < job.known().len().max(1));
        let &mut (since, first, earlier_s) =
            self.drawing.get_or_insert((Instant::now(), furthest, rendering_in_turn_s));
        let drawing_s = (since.elapsed().as_secs_f64() - (rendering_in_turn_s - earlier_s)).max(0.0);
        let drawing_left = drawing_s / (furthest - first).max(1) as f64 * to_draw as f64;
        let rendering_left = (work_done > 0.0).then(|| rendering_s / work_done * (work - work_done));

        let is_bounded = !may_end_sooner || job.request.settings.duration.is_some();
        let left = |rendering: f64| if overlap { rendering.max(drawing_left) } else { rendering + drawing_left };
        Outlook {
            made: made / geometry.frame_rate(),
            composed: takes.iter().map(|take| take.frames).sum::<usize>() as f64 / geometry.frame_rate(),
            length: is_bounded.then(|| length as f64 / geometry.frame_rate()),
            may_end_sooner,
            seconds_left: rendering_left.filter(|_| is_bounded).map(left),
        }
    }
}
