//! What a song will take, told before the wait: all of it for `--dry-run`, and otherwise only a very long time.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::HumanDuration;
use m3_kernels::{Device, Pace};
use m3_runtime::music3::{Devices, Engine, Forecast};
use m3_runtime::time::Clock;

use super::print;
use crate::internal::terminal::say;
use crate::{Cancelled, Request, hardware};

const LONG_S: f64 = 3600.0;

pub struct Preview<'a> {
    pub engine: &'a Engine,
    pub request: &'a Request,
    /// The bytes to fetch first. With any, the engine's weights only stand for the real ones.
    pub download: Option<u64>,
}

impl Preview<'_> {
    pub fn print(&self) -> Result<()> {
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
    pub fn confirm(&self, has_agreed: bool) -> Result<()> {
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
