//! Opening an NVIDIA card.

use anyhow::Result;
pub use m3_kernels::cuda::driver_is_present;
use m3_kernels::{Device, cuda};
use m3_message::message;
use m3_model::folders;

use super::first_run::{Attempt, Lost, Trial, perform};
use super::task::Setup;
use super::{Notify, Options, probe, record};

fn cuda_options(options: &Options, card: usize) -> cuda::Options {
    cuda::Options { tiles: Some(folders::cache("tiles")), ..cuda::Options::new(card, options.precision) }
}

pub fn count(options: &Options) -> Result<usize> {
    probe::guarded(&Setup::Card(cuda_options(options, 0)), cuda::count)
}

pub fn open(options: &Options, card: usize) -> Result<Device> {
    let options = cuda_options(options, card);
    probe::guarded(&Setup::Card(options.clone()), || cuda::open(options))
}

/// Only once it has passed its self-test: if need be without overlap, and then without graphs. The suite runs every kernel
/// that there is, so the work makes no difference to it.
pub fn open_checked(options: &Options, card: usize, notify: Notify) -> Result<Device> {
    // While it is held, the driver need not start again.
    let held = open(options, card)?;
    let wanted = cuda_options(options, card);
    let attempt = |options: &cuda::Options| Attempt {
        key: format!("{:?}", (options.precision, options.graphs, options.overlap)),
        without: match (options.graphs == wanted.graphs, options.overlap == wanted.overlap) {
            (true, true) => "",
            (true, false) => " without overlapped launches",
            (false, _) => " without graphs",
        },
        setup: Setup::Card(options.clone()),
    };
    let attempts = Vec::from_iter(wanted.fallbacks()?.iter().map(attempt));
    let trial = Trial {
        gpu: held.backend().description(),
        folder: record::folder(),
        cost: "is slower and gives the same song",
        way_out: if cfg!(feature = "wgpu") { "wgpu" } else { "cpu" },
        report: format!("--backend cuda --device {card}"),
        gives_up: false,
        tolerates_rounding: false,
        perform,
    };
    trial.announce(&attempts, notify);
    let passed = trial.first_to_pass(&attempts, |_, _| Vec::new(), notify);
    if passed.as_ref().is_err_and(|error| error.is::<Lost>()) {
        // Dropping it would wait for the card.
        std::mem::forget(held.clone());
    }
    let passed = passed?;
    if held.backend().capabilities().arithmetic.emulates_matrix_units {
        let card = &trial.gpu;
        notify(&message!(Backend, format!("{card} has no tensor cores, so it will be much slower than an RTX card")));
    }
    Ok(passed.setup.open()?.with_pace(trial.pace(passed)))
}
