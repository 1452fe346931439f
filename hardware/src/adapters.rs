//! Finding and opening a GPU through wgpu.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use m3_kernels::wgpu::{self, Api, Form, GpuAdapter, Kind, Wgpu, paper};
use m3_kernels::{Device, Pace, Precision};
use m3_message::{Field, Message, message};

use super::child::{self, Answer};
use super::first_run::{Attempt, Trial, perform};
use super::guard::{self, Guard};
use super::task::{Cause, Failure, Setup, Task};
use super::tuning::Tuner;
use super::{Notify, Options, Rehearsal, probe, race, record};

/// Matrices that make a song this many times sooner have units of their own.
const REAL_GAIN: f64 = 1.25;

/// An adapter, as a child found it.
#[derive(Clone)]
struct Listed {
    api: Api,
    index: usize,
    name: String,
    kind: Kind,
}

#[derive(Default)]
struct Listing {
    /// The likeliest to be fast first.
    adapters: Vec<Listed>,
    /// Why some may be missing.
    trouble: Vec<Message>,
    printed: String,
}

/// Each API has a child of its own, so that a crash of Vulkan's drivers still leaves DX12.
fn listing() -> Result<Arc<Listing>> {
    static WHOLE: Mutex<Option<Arc<Listing>>> = Mutex::new(None);
    let mut whole = WHOLE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(listing) = &*whole {
        return Ok(listing.clone());
    }
    let mut listing = Listing::default();
    for api in Api::all() {
        let found = match child::ask(&Task::List(api), &mut |_| ()) {
            None => api.adapters().iter().map(|adapter| (adapter.to_string(), adapter.kind)).collect(),
            Some(Answer { outcome: Ok(found), printed }) => {
                listing.printed += &printed;
                serde_json::from_value(found).unwrap_or_default()
            }
            Some(Answer { outcome: Err(Failure { cause: Cause::Stopped, error, .. }), .. }) => return Err(error),
            Some(Answer { outcome: Err(Failure { error, .. }), printed }) => {
                let error = probe::with_printed(error, &printed);
                listing.trouble.push(message!(Backend, format!("{api:?} cannot be used")).because(&error));
                Vec::new()
            }
        };
        let listed = |(index, (name, kind))| Listed { api, index, name, kind };
        listing.adapters.extend(found.into_iter().enumerate().map(listed));
    }
    listing.adapters.sort_by_key(|adapter| Reverse(adapter.kind));
    Ok(whole.insert(listing.into()).clone())
}

/// Each adapter's name, and what kind of processor it is.
pub fn list() -> Vec<(String, &'static str)> {
    let kind = |adapter: &Listed| match adapter.kind {
        Kind::Software => "software",
        Kind::Integrated => "integrated",
        Kind::Discrete => "discrete",
    };
    listing()
        .iter()
        .flat_map(|listing| &listing.adapters)
        .map(|adapter| (adapter.name.clone(), kind(adapter)))
        .collect()
}

pub fn hardware(notify: Notify) -> Result<Vec<usize>> {
    let listing = listing()?;
    listing.trouble.iter().for_each(notify);
    Ok((0..listing.adapters.len()).filter(|&number| listing.adapters[number].kind != Kind::Software).collect())
}

fn find(number: usize) -> Result<Listed> {
    let listing = listing()?;
    let count = listing.adapters.len();
    let refusal = match (listing.adapters.get(number), listing.trouble.first()) {
        (Some(adapter), _) => return Ok(adapter.clone()),
        (None, Some(trouble)) => {
            trouble.clone().then("; update the GPU's driver, or use ").then((Field::Backend, "cpu"))
        }
        (None, None) if count == 0 => message!(
            Backend,
            "no Vulkan, Metal or DX12 adapter was found; install the GPU's driver (on Linux, with the Vulkan loader), \
             or use ",
            (Field::Backend, "cpu")
        ),
        (None, None) => bail!(message!(
            Backend,
            format!("there is no wgpu device {number}: `m3-run devices` finds {count}, numbered from 0")
        )),
    };
    Err(probe::with_printed(refusal.into(), &listing.printed))
}

impl Listed {
    fn setup(&self, form: Form) -> Setup {
        Setup::Adapter { api: self.api, index: self.index, form }
    }

    /// Does something with it in this process.
    fn with<T>(&self, call: impl FnOnce(&GpuAdapter) -> Result<T>) -> Result<T> {
        probe::guarded(&self.setup(Form::plain(Precision::Fast)), || {
            let gone = message!(Backend, format!("{} has gone; start m3 again", self.name));
            call(self.api.adapters().get(self.index).filter(|it| it.to_string() == self.name).ok_or(gone)?)
        })
    }
}

/// With no self-test. Its shaders must not be run, but for `m3-run selftest`.
pub fn open(options: &Options, number: usize) -> Result<Device> {
    find(number)?.with(|adapter| wgpu::open(adapter, adapter.form(options.precision)?))
}

/// Only once it has passed its self-test: if need be without cooperative matrices, and then with plain shaders.
pub fn open_checked(options: &Options, number: usize, work: Rehearsal, notify: Notify) -> Result<Device> {
    // Otherwise they may be one GPU, whose memory would be counted twice.
    let apart = message!(Invalid, Field::Device, " and ", Field::FlowDevice, " must both be of Vulkan, or of DX12");
    ensure!(find(options.device.unwrap_or(0))?.api == find(number)?.api, apart);
    tried(options, number, false, work, notify)
}

/// The same, but an adapter that has failed in every form is not tested again.
pub fn open_unless_given_up(options: &Options, number: usize, work: Rehearsal, notify: Notify) -> Result<Device> {
    tried(options, number, true, work, notify)
}

fn tried(options: &Options, number: usize, gives_up: bool, work: Rehearsal, notify: Notify) -> Result<Device> {
    let listed = find(number)?;
    let (mut form, memory) = listed.with(|adapter| Ok((adapter.form(options.precision)?, adapter.memory())))?;
    let trial = Trial {
        gpu: listed.name.clone(),
        folder: record::folder(),
        cost: "is slower",
        way_out: "cpu",
        report: format!("--backend wgpu --device {number}"),
        gives_up,
        // Fast math lets a driver regroup sums, and that does no harm to the sound.
        tolerates_rounding: true,
        perform,
    };
    let attempt = |(form, without)| Attempt { setup: listed.setup(form), key: format!("{form:?}"), without };
    let attempts = |form: Form| Vec::from_iter(form.fallbacks().into_iter().map(attempt));
    trial.announce(&attempts(form), notify);
    // A software adapter is for checking shaders, and so keeps all that it has.
    let is_timed = listed.kind != Kind::Software;
    if is_timed {
        form = without_emulated_matrices(form, |form| trial.pace(&attempt((form, ""))));
    }
    let attempts = attempts(form);
    let programs = |form: Form| {
        let (device, ledger) = paper::on_paper(form);
        work(device);
        Vec::from_iter(ledger.take().into_iter().map(|(program, _)| program))
    };
    let excerpts = |attempt: &Attempt, seen: &mut BTreeSet<u64>| {
        wgpu::excerpts(&form_of(attempt), &programs(form_of(attempt)), seen)
    };
    let passed = trial.first_to_pass(&attempts, excerpts, notify)?;
    if memory.is_none() && options.memory_limit.is_none() {
        let unknown =
            format!("{} does not say how much memory it has, so any song counts as fitting; give ", trial.gpu);
        notify(&message!(Backend, unknown, Field::MemoryLimit, " to have it planned"));
    }
    let pace = trial.pace(passed);
    let tuner = Tuner { trial: &trial, attempt: passed, ask: guard::ask };
    let form = if is_timed { tuner.tuned(&programs(form_of(passed)), notify)? } else { form_of(passed) };
    let gpu = listed.with(|adapter| Wgpu::open(adapter, form_of(passed)))?;
    let has_fallback = attempts.last().is_some_and(|last| last.key != passed.key);
    let seen = trial.verdict(passed).shaders.into();
    let guard = Guard { trial, attempt: passed.clone(), tuned: form, has_fallback, seen };
    Ok(gpu.guarded(move |program| guard.check(program)).device().with_pace(pace))
}

fn form_of(attempt: &Attempt) -> Form {
    let (_, _, form) = attempt.setup.adapter();
    form
}

/// AMD's driver for Windows lists cooperative matrices on cards that have no units for them, and only timing tells. A form
/// with matrices has no int8 for the DiT, so where that is faster still, they must gain much to be kept.
fn without_emulated_matrices(form: Form, pace: impl Fn(Form) -> Option<Pace>) -> Form {
    let without = Form { matrices: None, ..form };
    let is_emulated = || {
        let with = race::song_seconds(pace(form)?, false);
        let other = pace(without)?;
        let prefers_int8 = without.capabilities().arithmetic.int8_is_faster && race::song_seconds(other, true) < with;
        Some(race::song_seconds(other, false) < with * if prefers_int8 { REAL_GAIN } else { 1.0 })
    };
    if form != without && is_emulated() == Some(true) { without } else { form }
}

#[cfg(test)]
mod tests {
    use m3_kernels::Work;
    use m3_kernels::wgpu::Matrices;

    use super::*;

    #[test]
    fn matrices_are_kept_unless_a_song_is_made_sooner_without() {
        let matrices = Some(Matrices { side: 16, doubled: false });
        let keeps = |packed_dots, flops_with: Option<f64>| {
            let form = Form { matrices, packed_dots, ..Form::plain(Precision::Fast) };
            let pace = |form: Form| {
                let bulk_flops = if form.matrices.is_some() { flops_with? } else { 1e13 };
                Some(Pace(Work {
                    bulk_flops,
                    int8_flops: 3e13,
                    step_bytes: 5e11,
                    step_flops: 1e13,
                    convolution_flops: 1e13,
                }))
            };
            without_emulated_matrices(form, pace) == form
        };
        assert!(keeps(false, Some(2e13)) && !keeps(false, Some(5e12)));
        // Without them, the DiT would be in int8.
        assert!(keeps(true, Some(2e13)) && !keeps(true, Some(1.1e13)) && keeps(false, Some(1.1e13)));
        // The self-test finds out why they could not be timed.
        assert!(keeps(false, None));
    }
}
