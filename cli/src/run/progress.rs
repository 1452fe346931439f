//! Progress on standard error: one bar on a terminal, and now and then a line in a log.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use m3_api::{Clock, Outlook, Stage, session};
use m3_measure::Step;

use crate::terminal::{inform, is_quiet, note, say};

const LOG_EVERY: Duration = Duration::from_secs(15);
const BAR_UNITS: f64 = 1000.0;

pub struct Progress {
    bar: ProgressBar,
    /// A log has a line for each activity when it begins.
    logged: Vec<&'static str>,
    last_line: Instant,
}

impl Default for Progress {
    fn default() -> Self {
        let style = ProgressStyle::with_template("{prefix:>9} [{bar:24}] {wide_msg}").expect("a valid template");
        let bar = if is_quiet() { ProgressBar::hidden() } else { ProgressBar::new(BAR_UNITS as u64) };
        let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
        Self { bar, logged: Vec::new(), last_line: Instant::now() }
    }
}

impl Progress {
    /// Says something, with the bar out of the way.
    pub fn aside(&self, say: impl FnOnce()) {
        self.bar.suspend(say);
    }

    pub fn update(&mut self, session::Progress { stage, done, total, rows, outlook }: session::Progress) {
        match outlook {
            // With no length, the bar shows how much of what is composed has been rendered.
            Some(it) => self.show(stage, it.made / it.length.unwrap_or(it.composed), describe(&it)),
            // The length of a piece is not known until it ends, so its rows are only counted.
            None => {
                let more = if rows > 0 { format!(" and {rows} rows") } else { String::new() };
                self.show(stage, done as f64 / total as f64, format!("{done}/{total} pieces{more}"));
            }
        }
    }

    /// For work that is counted in a stage's own units.
    pub fn count(&mut self, stage: Stage, done: usize, total: usize) {
        self.show(stage, done as f64 / total as f64, format!("{done}/{total}"));
    }

    pub fn follow(&mut self, step: Step) {
        match step {
            Step::Begin(what) => {
                *self = Self::default();
                say(what);
            }
            Step::Notice(notice) => self.aside(|| note(notice)),
            Step::Progress(stage, done, total) => self.count(stage, done, total),
        }
    }

    fn show(&mut self, stage: Stage, share: f64, text: String) {
        let activity = match stage {
            Stage::Load => "loading",
            Stage::Compose => "composing",
            Stage::Flow => "denoising",
            Stage::Audition => "ranking",
            Stage::Lyrics => "syncing",
            Stage::Speak => "speaking",
            _ => stage.name(),
        };
        let is_new = !self.logged.contains(&activity);
        if (is_new || self.last_line.elapsed() > LOG_EVERY) && !stderr().is_terminal() {
            inform(format_args!("{activity}: {text}"));
            self.logged.extend(is_new.then_some(activity));
            self.last_line = Instant::now();
        }
        self.bar.set_prefix(activity);
        self.bar.set_message(text);
        self.bar.set_position((share * BAR_UNITS) as u64);
    }
}

fn describe(&Outlook { made, composed, length, may_end_sooner, seconds_left, .. }: &Outlook) -> String {
    let (most, about) = if may_end_sooner { ("at most ", "at most") } else { ("", "about") };
    let mut text = format!("{} of ", Clock(made));
    text += &length.map_or("music".into(), |length| format!("{most}{}", Clock(length)));
    if length.is_none_or(|length| composed < length) {
        text += &format!(", {} composed", Clock(composed));
    }
    match seconds_left {
        Some(seconds) => text + &format!(", {about} {} left", Clock(seconds.ceil())),
        None if length.is_none() => text + "; length open",
        None => text,
    }
}
