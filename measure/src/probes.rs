//! Forcing, tracing and profiling a song. One with none of them uses the public API.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use m3_api::{Destination, Event, Model, Report, Request};
use m3_kernels::profile::Profile;
use m3_runtime::music3::{Probe, Trace};

use crate::bench::{self, Line};

pub struct Probes {
    force: Option<Trace>,
    /// The file to write it to.
    trace: Option<PathBuf>,
    profile: Option<Arc<Profile>>,
}

impl Probes {
    pub fn read(force: Option<&Path>, trace: Option<&Path>, profile: bool) -> Result<Self> {
        let read = |path: &Path| Trace::read(path).with_context(|| format!("cannot read --force {}", path.display()));
        Ok(Self {
            force: force.map(read).transpose()?,
            trace: trace.map(Into::into),
            profile: profile.then(Profile::timing),
        })
    }

    pub fn generate(
        &self,
        model: &mut Model,
        request: &Request,
        overwrite: bool,
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<Report> {
        if self.profile.is_none() && self.force.is_none() && self.trace.is_none() {
            return model.generate(request, listener);
        }
        let engine = model.as_mut();
        if let Some(profile) = &self.profile {
            engine.profile(profile);
        }
        let report =
            engine.generate(request, Probe { force: self.force.as_ref(), trace: self.trace.is_some() }, listener)?;
        if let Some((path, trace)) = self.trace.as_ref().zip(report.trace.as_ref()) {
            let notice = Destination::replace(path, &trace.to_bytes()?, overwrite)?;
            notice.map_or(Ok(()), |notice| listener(Event::Message(&notice)))?;
        }
        Ok(report)
    }

    /// Where the time went, if that was asked for.
    pub fn profile(&self) -> Option<Vec<Line>> {
        self.profile.as_ref().map(|profile| bench::kernels(profile.take()))
    }
}
