//! Progress on standard error: one bar on a terminal, and now and then a line in a log.

use std::fmt::Display;
use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use m3_runtime::time::Clock;

use crate::internal::terminal::{inform, is_quiet, say};
use crate::{Field, Message, Outlook, Stage};

const LOG_EVERY: Duration = Duration::from_secs(15);
const BAR_UNITS: f64 = 1000.0;

pub struct Progress {
    bar: ProgressBar,
    /// What the last event of progress said.
    activity: &'static str,
    /// A log has a line for each activity when it begins.
    logged: Vec<&'static str>,
    last_line: Instant,
}

impl Default for Progress {
    fn default() -> Self {
        let style = ProgressStyle::with_template("{prefix:>9} [{bar:24}] {wide_msg}").expect("a valid template");
        let bar = if is_quiet() { ProgressBar::hidden() } else { ProgressBar::new(BAR_UNITS as u64) };
        let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
        Self { bar, activity: "loading", logged: Vec::new(), last_line: Instant::now() }
    }
}

impl Progress {
    /// Even with `--quiet`.
    pub fn say(&self, line: impl Display) {
        self.bar.suspend(|| say(line));
    }

    pub fn inform(&self, line: impl Display) {
        self.bar.suspend(|| inform(line));
    }

    pub fn tell(&self, label: &str, message: &Message) {
        self.say(format_args!("{label}: {}", message.worded(Field::as_flag)));
    }

    /// Notes the stage, for the outlook that follows.
    pub fn enter(&mut self, stage: Stage) {
        self.activity = match stage {
            Stage::Load => "loading",
            Stage::Prompt => "prompt",
            Stage::Compose => "composing",
            Stage::Flow => "denoising",
            Stage::Vocoder => "vocoder",
            Stage::Audition => "ranking",
            Stage::Lyrics => "syncing",
            _ => "working",
        };
    }

    pub fn song(&mut self, outlook: &Outlook) {
        // With no length, the bar shows how much of what is composed has been rendered.
        self.show(self.activity, outlook.made / outlook.length.unwrap_or(outlook.composed), describe(outlook));
    }

    /// For work that is counted in a stage's own units.
    pub fn update(&mut self, stage: Stage, done: usize, total: usize) {
        self.enter(stage);
        self.show(self.activity, done as f64 / total as f64, format!("{done}/{total}"));
    }

    /// The length of a piece is not known until it ends, so its rows are only counted.
    pub fn speaking(&mut self, piece: usize, pieces: usize, rows: usize) {
        let more = if rows > 0 { format!(" and {rows} rows") } else { String::new() };
        self.show("speaking", piece as f64 / pieces as f64, format!("{piece}/{pieces} pieces{more}"));
    }

    fn show(&mut self, activity: &'static str, share: f64, text: String) {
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
