//! Choosing and opening a back end.

#![forbid(unsafe_code)]

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
mod absent;
#[cfg(feature = "wgpu")]
mod adapters;
#[cfg(feature = "cuda")]
mod cards;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub mod child;
mod choice;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod first_run;
#[cfg(feature = "wgpu")]
mod guard;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod probe;
mod race;
mod record;
pub mod survey;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod task;
#[cfg(feature = "wgpu")]
mod tuning;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod watch;

use anyhow::Result;
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::{Device, Precision};
use m3_message::{Kind, Message};
use m3_runtime::arithmetic::{Backend, DitArithmetic, KvType};
use m3_runtime::music3::Devices;

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
use self::absent::*;
use self::choice::{Machine, Place};

type Notify<'a> = &'a mut dyn FnMut(&Message);
/// Plans the work that a GPU is opened for, on a device that only takes note.
type Rehearsal<'a> = &'a dyn Fn(Device);

/// Keeps a GPU's driver from taking this program down. Call it first in `main`.
///
/// m3 then probes and tests each GPU in a child process, which is this program started again. In that child, the call does
/// m3's work and never returns. After a crash or a hang there, m3 goes on with simpler kernels or with another device.
///
/// A library cannot start a program again unless the program expects it. Without this call m3 does the same work on a
/// thread, and gives up a feature once its test has twice ended the process.
pub fn isolate_drivers() {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    {
        const ARGUMENT: &str = "--try-a-driver-for-m3";
        if std::env::args_os().nth(1).is_some_and(|word| word == ARGUMENT) {
            child::answer();
        }
        if let Ok(program) = std::env::current_exe() {
            child::start_with(program.into(), vec![ARGUMENT.into()]);
        }
    }
}

/// How fast a device is. That of the CPU takes a second or two to measure, the first time.
pub fn pace(device: &Device) -> Result<m3_kernels::Pace> {
    race::pace(device, &record::folder())
}

/// How to load a model. Start from the default, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// With none, the variant that was converted last.
    pub variant: Option<String>,
    /// A variant to take if `variant` is none and the package has it, such as a recipe's own.
    pub preferred_variant: Option<String>,
    /// Whether to fail rather than fetch weights from the hub.
    pub no_download: bool,
    /// Where to run.
    pub backend: Backend,
    /// The arithmetic.
    pub precision: Precision,
    /// How the DiT multiplies, for the requests that do not say.
    pub dit_arithmetic: DitArithmetic,
    /// How the language model keeps its keys and values, for the requests that do not say.
    pub kv_type: KvType,
    /// The CPU's threads. With none, one for each core. They do not change the result.
    pub threads: Option<usize>,
    /// The number of the GPU among its back end's. With none, 0.
    pub device: Option<usize>,
    /// Another GPU for the DiT and the vocoder.
    pub flow_device: Option<usize>,
    /// The most bytes to allocate on each device. With none, what is free.
    pub memory_limit: Option<u64>,
}

impl Options {
    fn choose<T>(&self, notify: Notify, open: impl FnMut(Place, Notify) -> Result<T>) -> Result<T> {
        let machine = Machine { has_cuda_driver: cards::driver_is_present, hardware_adapters: adapters::hardware };
        choice::choose(self, &machine, notify, open)
    }

    /// With no self-test.
    fn open_at(&self, place: Place) -> Result<Device> {
        match place {
            Place::Cpu => cpu::open(InstructionSet::chosen()?, self.precision, self.threads),
            Place::Card(number) => cards::open(self, number),
            Place::Adapter(number) => adapters::open(self, number),
            Place::Candidate(number) => {
                let gpu = adapters::open(self, number)?;
                race::ensure_not_known_slower(&gpu, &record::folder()).map(|()| gpu)
            }
        }
    }
}

/// One queue. It runs no self-test and no probe, but heeds what earlier probes found. `notify` hears why a GPU is passed over.
pub fn open_device(options: &Options, mut notify: impl FnMut(&Message)) -> Result<Device> {
    options.choose(&mut notify, |place, _| options.open_at(place))
}

/// Fails if some work would not fit on the processor that it comes to. It runs no self-test.
pub fn ensure_room(options: &Options, ensure_fits: impl Fn(Devices) -> Result<()>) -> Result<()> {
    let fits = |place, _: Notify| {
        ensure_fits(Devices { memory_limit: options.memory_limit, ..Devices::on(options.open_at(place)?)? })
    };
    options.choose(&mut |_| (), fits)
}

/// Both queues, on GPUs that have passed their self-test.
pub fn open_devices(options: &Options, notify: impl FnMut(&Message)) -> Result<Devices> {
    open_devices_for(options, |_| Ok(()), notify)
}

/// The same. A GPU that was not asked for is passed over if `ensure_fits` finds that the work does not fit it. The
/// self-test includes the shaders of all that it plans.
pub fn open_devices_for(
    options: &Options,
    ensure_fits: impl Fn(Devices) -> Result<()>,
    mut notify: impl FnMut(&Message),
) -> Result<Devices> {
    let Options { memory_limit, dit_arithmetic, kv_type, .. } = *options;
    let on = |device| anyhow::Ok(Devices { memory_limit, dit_arithmetic, kv_type, ..Devices::on(device)? });
    // A request that is wrong in itself is refused when it is made.
    let work: Rehearsal = &|device| drop(on(device).and_then(|it| ensure_fits(Devices { memory_limit: None, ..it })));
    options.choose(&mut notify, |place, notify| {
        let open_checked = |number, notify: Notify| match place {
            Place::Card(_) => cards::open_checked(options, number, notify),
            _ => adapters::open_checked(options, number, work, notify),
        };
        let number = match place {
            Place::Cpu => return on(options.open_at(place)?),
            Place::Card(number) | Place::Adapter(number) => number,
            Place::Candidate(number) => {
                let fit = ensure_fits(on(options.open_at(place)?)?);
                fit.or_else(|it| if Message::kind_of(&it) == Some(Kind::DoesNotFit) { Err(it) } else { Ok(()) })?;
                let gpu = adapters::open_unless_given_up(options, number, work, notify)?;
                let cpu = Options { threads: None, ..options.clone() }.open_at(Place::Cpu)?;
                race::ensure_faster(&gpu, &cpu, &record::folder())?;
                return on(gpu);
            }
        };
        let mut devices = on(open_checked(number, notify)?)?;
        if let Some(second) = options.flow_device.filter(|&second| second != number) {
            devices.render = open_checked(second, notify)?;
            // Each has a queue of its own, whatever its back end.
            (devices.two_cards, devices.overlap) = (true, true);
        }
        Ok(devices)
    })
}
