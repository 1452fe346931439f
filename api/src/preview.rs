//! What a song will take, known before the wait.

use anyhow::Result;
use m3_kernels::{Device, Pace};
use m3_runtime::music3::{Devices, Engine, Forecast};

use crate::{Plan, Request};

/// A request's memory, download and time.
#[allow(missing_docs)]
pub struct Preview {
    pub variant: String,
    pub device: String,
    /// The bytes to fetch first. With any, the plan goes by the files' names.
    pub download: Option<u64>,
    pub plan: Plan,
    /// None if it does not fit.
    forecast: Option<Forecast>,
    devices: Devices,
}

impl Preview {
    pub(crate) fn new(engine: &Engine, request: &Request, download: Option<u64>) -> Result<Self> {
        let plan = engine.plan(request)?;
        let forecast = plan.residency.map(|_| engine.forecast(request)).transpose()?;
        let devices = engine.devices().clone();
        Ok(Self {
            variant: engine.weights().name().into(),
            device: devices.description(),
            download,
            plan,
            forecast,
            devices,
        })
    }

    /// The length of song that it counts on, and the seconds of work, if it fits and those are over `least`.
    ///
    /// The device's pace is measured only if the slowest would take that long.
    pub fn time_over(&self, least: f64) -> Result<Option<(f64, f64)>> {
        let Some(forecast) = &self.forecast else { return Ok(None) };
        let seconds = |pace: fn(&Device) -> Result<Pace>| {
            let composing = pace(&self.devices.compose)?.seconds(&forecast.composing);
            let rendering = pace(&self.devices.render)?.seconds(&forecast.rendering);
            anyhow::Ok(if self.devices.two_cards { composing.max(rendering) } else { composing + rendering })
        };
        if seconds(|_| Ok(Pace::SLOWEST))? <= least {
            return Ok(None);
        }
        Ok(Some((forecast.seconds, seconds(m3_hardware::pace)?)).filter(|&(_, work)| work > least))
    }
}
