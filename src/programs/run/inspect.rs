//! `--force`, `--trace` and `--profile`, which reach inside the engine. A song with none of them uses the public API.

use std::path::PathBuf;

use anyhow::{Context, Result};
use m3_kernels::profile::Profile;
use m3_quant::atomic;
use m3_runtime::music3::{Probe, Trace};

use super::args::Inspect;
use super::{bench, usage};
use crate::internal::terminal::say;
use crate::{Event, Model, Report, Request};

pub struct Probes<'a> {
    args: &'a Inspect,
    force: Option<Trace>,
}

impl<'a> Probes<'a> {
    pub fn read(args: &'a Inspect, request: &Request) -> Result<Self> {
        if request.takes > 1 && (args.force.is_some() || args.trace.is_some()) {
            return Err(usage("--force and --trace work on one take; leave out --takes"));
        }
        let read =
            |path: &PathBuf| Trace::read(path).with_context(|| format!("cannot read --force {}", path.display()));
        Ok(Self { args, force: args.force.as_ref().map(read).transpose()? })
    }

    pub fn is_forced(&self) -> bool {
        self.force.is_some()
    }

    pub fn generate(
        &self,
        model: &mut Model,
        request: &Request,
        mut listener: impl FnMut(Event) -> Result<()>,
    ) -> Result<Report> {
        let profile = self.args.profile.then(Profile::timing);
        if profile.is_none() && self.force.is_none() && self.args.trace.is_none() {
            return model.generate(request, listener);
        }
        let engine = crate::internal::engine(model);
        profile.iter().for_each(|profile| engine.profile(profile));
        let probe = Probe { force: self.force.as_ref(), trace: self.args.trace.is_some() };
        let report = engine.generate(request, probe, &mut listener)?;
        drop(listener);
        if let Some((path, trace)) = self.args.trace.as_ref().zip(report.trace.as_ref()) {
            atomic::write(path, trace.to_bytes()?)?;
        }
        profile.iter().for_each(|profile| say(bench::table(&crate::internal::bench::kernels(profile.take()), None)));
        Ok(report)
    }
}
