//! Whether requests fit in memory, by a dry run of the code that makes them; and if not, what would.

use std::ops::Range;
use std::slice;

use anyhow::{Context, Result, bail, ensure};
use m3_message::{Field, Message, message};

use super::Engine;
use crate::arithmetic::{DitArithmetic, KvType};
use crate::memory;
use crate::music3::compose::{Composer, Room};
use crate::music3::devices::Devices;
use crate::music3::job::{Job, Probe};
use crate::music3::plan::{Plan, Residency};
use crate::music3::render::Renderer;
use crate::music3::request::{MAX_SECONDS, Request};

/// A song with no duration is refused if memory would cut it sooner.
const SHORTEST_BOUND: usize = 60;

impl Engine {
    /// Also checks the request.
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        self.plan_batch([request])
    }

    /// That of the group that needs the most.
    pub fn plan_batch<'a>(&self, requests: impl IntoIterator<Item = &'a Request>) -> Result<Plan> {
        let plan = |group: Vec<&Request>| {
            let jobs = group.into_iter().enumerate().map(|(index, request)| self.job(index, request, Probe::default()));
            self.fit(&mut jobs.collect::<Result<Vec<_>>>()?)
        };
        let plans = self.groups(Vec::from_iter(requests), |request| request).into_iter().map(plan);
        let need =
            |plan: &Plan| (plan.residency.is_none(), plan.residency != Some(Residency::Resident), plan.peak_bytes());
        plans.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(need).context("a batch needs a request")
    }

    /// Plans some jobs. If they do not fit as they are, each open one is first bounded as it would be alone.
    pub(super) fn fit(&self, jobs: &mut [Job]) -> Result<Plan> {
        let plan = self.plan_jobs(jobs)?;
        if plan.residency.is_some() {
            return Ok(plan);
        }
        for job in jobs.iter_mut().filter(|job| job.is_open()) {
            if let Some(seconds) = self.bound(job)? {
                *job = job.cut_at(seconds);
                job.bound = Some(seconds);
            }
        }
        let Some(shortest) = jobs.iter().filter_map(|job| job.bound).min() else { return Ok(plan) };
        let mut plan = self.plan_jobs(jobs)?;
        plan.bound = Some(shortest as f64);
        Ok(plan)
    }

    /// The seconds that memory holds of a job, if not all; or the least that it must have, if that is more.
    fn bound(&self, job: &Job) -> Result<Option<usize>> {
        let Devices { compose, memory_limit, .. } = &self.devices;
        let fits = |job: &Job, bytes: Option<u64>| {
            let needed = self.composing_bytes(slice::from_ref(job), Room::Tight)?;
            Ok(bytes.is_none_or(|bytes| needed <= bytes))
        };
        let lengths = job.least_seconds().max(SHORTEST_BOUND)..MAX_SECONDS as usize;
        if lengths.is_empty() || fits(job, memory::available(compose, *memory_limit)?)? {
            return Ok(None);
        }
        let room = memory::fillable(compose, *memory_limit)?;
        last_that(lengths, |seconds| fits(&job.cut_at(seconds), room)).map(Some)
    }

    fn composing_bytes(&self, jobs: &[Job], room: Room) -> Result<u64> {
        let device = self.devices.compose.dry_run();
        let composer = Composer::load(&device, &self.weights, &self.tokenizer, &jobs[0].overlays.lm)?;
        composer.rehearse(jobs, room).map(|()| device.peak_bytes())
    }

    fn plan_jobs(&self, jobs: &[Job]) -> Result<Plan> {
        ensure!(!jobs.is_empty(), "a batch needs a request");
        let (devices, dependable) = (&self.devices, self.dependable()?);
        let render = devices.render.dry_run();
        let renderer = Renderer::load(&render, &self.weights, &jobs[0])?;
        jobs.iter().try_for_each(|job| renderer.rehearse(job))?;
        let available = [devices.available(&devices.compose)?, devices.available(&devices.render)?];
        let plan = |room| {
            anyhow::Ok(Plan::new(
                [self.composing_bytes(jobs, room)?, render.peak_bytes()],
                room,
                available,
                dependable,
                devices.two_cards,
            ))
        };
        let ample = plan(Room::Ample)?;
        let has_room = dependable.is_none_or(|dependable| ample.compose_bytes <= dependable);
        if has_room && ample.residency == Some(Residency::Resident) {
            return Ok(ample);
        }
        // Being resident saves more time than room does.
        let tight = plan(Room::Tight)?;
        Ok(if has_room && tight.residency != Some(Residency::Resident) { ample } else { tight })
    }

    pub(super) fn dependable(&self) -> Result<Option<u64>> {
        let bytes = memory::dependable(&self.devices.compose, self.devices.memory_limit)?;
        Ok(bytes.map(|bytes| bytes.saturating_sub(self.overstated_bytes)))
    }

    /// The longest whole number of seconds at which a request would fit.
    pub fn longest_duration(&self, request: &Request) -> Result<Option<usize>> {
        let job = self.job(0, request, Probe::default())?;
        let fits = |seconds| Ok(self.plan_jobs(&[job.cut_at(seconds)])?.residency.is_some());
        Ok(Some(last_that(0..MAX_SECONDS as usize + 1, fits)?).filter(|&seconds| seconds > 0))
    }

    /// Fails as [`generate`](Self::generate) would if a request does not fit in memory.
    pub fn ensure_fits(&self, request: &Request) -> Result<()> {
        let plan = self.plan(request)?;
        plan.residency.map_or_else(|| Err(self.refusal(request, &plan)?.into()), |_| Ok(()))
    }

    /// Why a request cannot run, and what would.
    fn refusal(&self, request: &Request, plan: &Plan) -> Result<Message> {
        let mut refusal = message!(DoesNotFit, format!("not enough memory: variant {} {plan}; ", self.weights.name()));
        let smaller_cache = Request { kv_type: Some(KvType::Q8_0), ..request.clone() };
        let as_stored = |request: &Request| Request { dit_arithmetic: Some(DitArithmetic::Stored), ..request.clone() };
        let fits = |request: &Request| self.plan(request).is_ok_and(|plan| plan.residency.is_some());
        let (kv_type, stored) = ((Field::KvType, KvType::Q8_0), (Field::DitArithmetic, DitArithmetic::Stored));
        if fits(&smaller_cache) {
            refusal = refusal.then(kv_type).then(" would fit; ");
        } else if fits(&as_stored(request)) {
            refusal = refusal.then(stored).then(" would fit; ");
        } else if fits(&as_stored(&smaller_cache)) {
            refusal = refusal.then(kv_type).then(" with ").then(stored).then(" would fit; ");
        }
        if request.redraw.is_some() {
            refusal = refusal.then("fewer ").then(Field::Candidates).then(" need less; ");
        } else if let Some(seconds) = self.longest_duration(request)? {
            refusal = refusal.then((Field::Duration, seconds)).then(" would fit");
            if request.settings.min_duration.is_some_and(|least| least >= seconds as f64) {
                refusal = refusal.then(", without ").then(Field::MinDuration);
            }
            refusal = refusal.then("; ");
        }
        if request.takes > 1 {
            refusal = refusal.then("fewer ").then(Field::Takes).then(" need less; ");
        }
        Ok(refusal.then("the smallest variant comes from `m3-convert --spec q4_0-depth-q4_k --slim-head`"))
    }

    pub(super) fn plan_that_fits(&self, jobs: &mut [Job]) -> Result<Plan> {
        let plan = self.fit(jobs)?;
        match (plan.residency, jobs) {
            (Some(_), _) => Ok(plan),
            (None, [job]) => bail!(self.refusal(job.request, &plan)?),
            (None, _) => {
                bail!(message!(DoesNotFit, format!("not enough memory: the batch {plan}; give it fewer requests")))
            }
        }
    }
}

/// By bisection. If none `holds`, it is the first.
fn last_that(mut range: Range<usize>, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    while range.len() > 1 {
        let middle = range.start.midpoint(range.end);
        *if holds(middle)? { &mut range.start } else { &mut range.end } = middle;
    }
    Ok(range.start)
}
