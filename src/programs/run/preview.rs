//! What a song will take, told before the wait: all of it for `--dry-run`, and otherwise only a very long time.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::HumanDuration;
use m3_kernels::{Device, Pace};
use m3_model::hub::Found;
use m3_runtime::estimate;
use m3_runtime::music3::{Devices, Engine, Forecast, Plan};
use m3_runtime::time::Clock;

use super::args::Inspect;
use super::print;
use crate::internal::locate;
use crate::internal::terminal::{inform, say, show_loading};
use crate::model::open_engine;
use crate::{Cancelled, Message, Model, Options, Request, hardware};

const LONG_S: f64 = 3600.0;

/// Does for a model that has not been fetched what [`before_song`] does. Returns whether it is such a one.
pub fn before_download(
    found: &Found,
    options: &Options,
    request: &Request,
    args: &Inspect,
    notify: impl FnMut(&Message),
) -> Result<bool> {
    let Some(download) = found.download(&mut show_loading())? else { return Ok(false) };
    let Some(weights) = locate::hollow(&download)? else { return Ok(false) };
    let request = &estimate::stand_in(request)?;
    let engine = &open_engine(weights, options, request, notify)?;
    let preview = Preview { engine, request, download: Some(download.bytes) };
    if args.dry_run {
        inform(format_args!("variant {} on {}", download.variant.name, engine.devices().description()));
    } else if let Plan { residency: Some(_), bound: Some(seconds), .. } = engine.plan(request)? {
        say(format_args!("note: memory will hold about {} of song", Clock(seconds)));
    }
    preview.tell(args, || engine.ensure_fits(request)).map(|()| true)
}

/// Fails if the song does not fit, or if the user will not wait for it.
pub fn before_song(model: &Model, request: &Request, args: &Inspect) -> Result<()> {
    Preview { engine: &model.engine, request, download: None }.tell(args, || model.ensure_fits(request))
}

struct Preview<'a> {
    engine: &'a Engine,
    request: &'a Request,
    /// The bytes to fetch first. With any, the engine's weights only stand for the real ones.
    download: Option<u64>,
}

impl Preview<'_> {
    fn tell(&self, args: &Inspect, ensure_fits: impl FnOnce() -> Result<()>) -> Result<()> {
        if args.dry_run {
            return self.print().and_then(|()| ensure_fits());
        }
        ensure_fits().and_then(|()| self.confirm(args.yes))
    }

    fn print(&self) -> Result<()> {
        let Self { engine, request, download } = *self;
        let plan = engine.plan(request)?;
        print(&plan)?;
        print(format_args!("variant: {}", engine.weights().name()))?;
        print(match download {
            Some(bytes) => {
                format!("download: {}; until then, the plan goes by the files' names", m3_model::files::size(bytes))
            }
            None => "download: none".into(),
        })?;
        if plan.residency.is_some() {
            let forecast = engine.forecast(request)?;
            print(format_args!(
                "estimated time: {}",
                self.worded(&forecast, self.seconds(&forecast, hardware::pace)?)
            ))?;
        }
        Ok(())
    }

    /// Says so if the song would take over an hour, and fails unless a user at a terminal agrees, or `has_agreed`.
    fn confirm(&self, has_agreed: bool) -> Result<()> {
        let forecast = self.engine.forecast(self.request)?;
        if self.seconds(&forecast, |_| Ok(Pace::SLOWEST))? <= LONG_S {
            return Ok(());
        }
        let seconds = self.seconds(&forecast, hardware::pace)?;
        if seconds <= LONG_S {
            return Ok(());
        }
        let device = self.engine.devices().description();
        let time = self.worded(&forecast, seconds);
        say(format_args!(
            "note: on {device} this would take {time}; a shorter --duration or --preset draft takes less"
        ));
        if has_agreed || !stdin().is_terminal() || !stderr().is_terminal() {
            return Ok(());
        }
        write!(stderr(), "Go on? --yes skips this question. [y/N] ")?;
        let mut answer = String::new();
        stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), Cancelled);
        Ok(())
    }

    fn seconds(&self, forecast: &Forecast, pace: impl Fn(&Device) -> Result<Pace>) -> Result<f64> {
        let Devices { compose, render, two_cards, .. } = self.engine.devices();
        let composing = pace(compose)?.seconds(&forecast.composing);
        let rendering = pace(render)?.seconds(&forecast.rendering);
        Ok(if *two_cards { composing.max(rendering) } else { composing + rendering })
    }

    fn worded(&self, forecast: &Forecast, seconds: f64) -> String {
        let time = HumanDuration(Duration::from_secs_f64(seconds.clamp(1.0, 1e9)));
        let songs = if self.request.takes > 1 { format!("{} takes", self.request.takes) } else { "a song".into() };
        format!("about {time} for {songs} of {}", Clock(forecast.seconds))
    }
}
