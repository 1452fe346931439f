//! What a song will take, told before the wait: all of it for `--dry-run`, and otherwise only a very long time.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::HumanDuration;
use m3_api::session::Located;
use m3_api::{Cancelled, Clock, Message, Model, Options, Plan, Preview, Request};

use super::args::Inspect;
use super::print;
use crate::terminal::{inform, say, show_loading};

const LONG_S: f64 = 3600.0;

/// Does for a model that has not been fetched what [`before_song`] does. Returns whether it is such a one.
pub fn before_download(
    located: &Located,
    options: &Options,
    request: &Request,
    args: &Inspect,
    notify: impl FnMut(&Message),
) -> Result<bool> {
    let Some((preview, fits)) = located.preview(options, request, show_loading(), notify)? else { return Ok(false) };
    if args.dry_run {
        inform(format_args!("variant {} on {}", preview.variant, preview.device));
    } else if let Plan { residency: Some(_), bound: Some(seconds), .. } = preview.plan {
        say(format_args!("note: memory will hold about {} of song", Clock(seconds)));
    }
    tell(&preview, fits, request, args).map(|()| true)
}

/// Fails if the song does not fit, or if the user will not wait for it.
pub fn before_song(model: &Model, request: &Request, args: &Inspect) -> Result<()> {
    tell(&model.preview(request)?, model.ensure_fits(request), request, args)
}

fn tell(preview: &Preview, fits: Result<()>, request: &Request, args: &Inspect) -> Result<()> {
    let worded = |(length, seconds): (f64, f64)| {
        let time = HumanDuration(Duration::from_secs_f64(seconds.clamp(1.0, 1e9)));
        let songs = if request.takes > 1 { format!("{} takes", request.takes) } else { "a song".into() };
        format!("about {time} for {songs} of {}", Clock(length))
    };
    if args.dry_run {
        let download = |bytes| format!("{}; until then, the plan goes by the files' names", m3_files::size(bytes));
        let download = preview.download.map_or("none".into(), download);
        print(format_args!("{}\nvariant: {}\ndownload: {download}", preview.plan, preview.variant))?;
        if let Some(time) = preview.time_over(0.0)? {
            print(format_args!("estimated time: {}", worded(time)))?;
        }
        return fits;
    }
    fits?;
    let Some(time) = preview.time_over(LONG_S)?.map(worded) else { return Ok(()) };
    say(format_args!(
        "note: on {} this would take {time}; a shorter --duration or --preset draft takes less",
        preview.device
    ));
    if args.yes || !stdin().is_terminal() || !stderr().is_terminal() {
        return Ok(());
    }
    write!(stderr(), "Go on? --yes skips this question. [y/N] ")?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), Cancelled);
    Ok(())
}
