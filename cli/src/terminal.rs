//! What the two programs share: what goes to the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use m3_api::{Error, Field, Kind, Loading, Message};

const TEMPLATE: &str = "{prefix} [{bar:24}] {decimal_bytes} of {decimal_total_bytes}, {eta} left  {wide_msg}";
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Messages quote names out of files, and a file must not be able to steer the terminal. So control characters, but
/// for line breaks and tabs, are written out as in JSON, which also keeps JSON valid.
pub fn escaped(text: impl Display) -> String {
    let escape = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    text.to_string().chars().map(escape).collect()
}

/// A line on standard error. If nobody is listening, the work goes on.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escaped(line));
}

/// From now on, only notes, warnings and errors are said.
pub fn be_quiet() {
    IS_QUIET.store(true, Relaxed);
}

pub fn is_quiet() -> bool {
    IS_QUIET.load(Relaxed)
}

/// A line that tells how the work is going, and that nothing hangs on.
pub fn inform(line: impl Display) {
    if !is_quiet() {
        say(line);
    }
}

pub fn warn(message: &Message) {
    say(format_args!("warning: {}", message.worded(Field::as_flag)));
}

pub fn note(message: &Message) {
    say(format_args!("note: {}", message.worded(Field::as_flag)));
}

/// As a warning, unless it only says where a file is, or what an option does.
pub fn tell(message: &Message) {
    if matches!(message.kind(), Kind::Output | Kind::Other) { note(message) } else { warn(message) }
}

pub fn worded(error: &Error) -> String {
    Message::word_error(error, Field::as_flag)
}

/// Shows a download or a conversion: a bar on a terminal, and a line now and then in a log.
pub fn show_loading() -> impl FnMut(Loading) {
    let mut bar = ProgressBar::hidden();
    let mut logged = Instant::now();
    move |event| match event {
        Loading::Notice(notice) => bar.suspend(|| note(&notice)),
        Loading::Warning(warning) => bar.suspend(|| warn(&warning)),
        Loading::Begin { task, bytes } if !is_quiet() => {
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid").progress_chars("=> ");
            bar = ProgressBar::new(bytes).with_style(style).with_prefix(task).with_finish(ProgressFinish::AndClear);
            logged = Instant::now();
        }
        Loading::Advance { file, bytes } if bar.length().is_some() => {
            bar.inc(bytes);
            if bar.is_hidden() && logged.elapsed() >= LOG_INTERVAL {
                let percent = 100 * bar.position() / bar.length().unwrap_or(0).max(1);
                say(format_args!("{} {file}: {percent}% of all, {} left", bar.prefix(), HumanDuration(bar.eta())));
                logged = Instant::now();
            }
            bar.set_message(escaped(file));
        }
        _ => {}
    }
}
