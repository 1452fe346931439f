//! Choosing and opening a back end.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::suite::{self, Scope};
use m3_kernels::{Device, Limits, Precision, cuda};
use m3_runtime::music3::Devices;

/// Where to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA if an NVIDIA driver is installed, otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, or an error.
    Cuda,
}

/// How to load a [`Model`](crate::Model). Start from the default, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// With none, the variant that was converted last.
    pub variant: Option<String>,
    /// Where to run.
    pub backend: Backend,
    /// The arithmetic.
    pub precision: Precision,
    /// The CPU's threads. With none, one for each core. They do not change the result.
    pub threads: Option<usize>,
    /// The number of the GPU. With none, 0.
    pub device: Option<usize>,
    /// Another GPU for the DiT and the vocoder.
    pub flow_device: Option<usize>,
    /// The most bytes to allocate on each device. With none, what is free.
    pub memory_limit: Option<u64>,
}

impl Options {
    /// The card to compose on, if CUDA is to be used.
    fn card(&self) -> Result<Option<usize>> {
        let names_a_card = self.device.is_some() || self.flow_device.is_some();
        ensure!(
            self.backend != Backend::Cpu || !names_a_card,
            "--device and --flow-device name GPUs; leave out --backend cpu"
        );
        // A driver that is there but cannot be used is an error: the CPU would take hours, and nobody asked for that.
        let cuda = self.backend == Backend::Cuda
            || names_a_card
            || (self.backend == Backend::Auto && cuda::driver_is_present());
        Ok(cuda.then(|| self.device.unwrap_or(0)))
    }

    fn cuda_options(&self, card: usize) -> cuda::Options {
        cuda::Options { tiles: Some(cache_folder("tiles")), ..cuda::Options::new(card, self.precision) }
    }

    /// One queue, with no self-test.
    #[doc(hidden)]
    pub fn open_device(&self) -> Result<Device> {
        match self.card()? {
            Some(card) => cuda::open(self.cuda_options(card)),
            None => cpu::open(InstructionSet::chosen()?, self.precision, self.threads),
        }
    }

    /// Both queues, on cards that have passed their self-test.
    #[doc(hidden)]
    pub fn open_devices(&self, notify: &mut dyn FnMut(&str)) -> Result<Devices> {
        let mut devices = Devices { memory_limit: self.memory_limit, ..Devices::on(self.open_device()?)? };
        let Some(card) = self.card()? else {
            if self.backend == Backend::Auto {
                notify("no NVIDIA driver was found, so this runs on the CPU");
            }
            return Ok(devices);
        };
        if let Some(second) = self.flow_device.filter(|&second| second != card) {
            (devices.render, devices.two_cards) = (cuda::open(self.cuda_options(second))?, true);
        }
        let options = self.cuda_options(card);
        test_once(&devices.compose, &options, notify)?;
        if devices.two_cards {
            test_once(&devices.render, &options, notify)?;
        }
        Ok(devices)
    }

    #[doc(hidden)]
    pub fn measure_limits(&self) -> Result<Limits> {
        match self.card()? {
            Some(card) => cuda::measure_limits(card),
            None => cpu::measure_limits(InstructionSet::chosen()?, self.threads),
        }
    }
}

/// A folder in the user's cache, beside the default package.
fn cache_folder(name: &str) -> PathBuf {
    crate::default_model_dir().with_file_name(name)
}

/// Runs the quick self-test the first time that this build meets a card and driver, so that a wrong kernel gives an
/// error and never noise.
fn test_once(device: &Device, options: &cuda::Options, notify: &mut dyn FnMut(&str)) -> Result<()> {
    let card = device.backend().description();
    // Builds from git share a version number, so the executable's own date stands for the build.
    let built = std::env::current_exe().and_then(fs::metadata).and_then(|executable| executable.modified()).ok();
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((
        env!("CARGO_PKG_VERSION"),
        built,
        &card,
        // A pass with a feature turned off says nothing of a run with it on.
        (options.precision as u8, options.graphs, options.overlap),
    ));
    let folder = cache_folder("selftest");
    let record = folder.join(format!("{key:016x}"));
    if record.exists() {
        return Ok(());
    }

    notify(&format!("first run on {card}: compiling and checking the kernels"));
    // On a queue of its own, so that its memory is no part of the song's.
    let queue = Device::new(device.backend().fork()?);
    for case in suite::cases(Scope::Quick) {
        case.run(&queue).map_err(|error| match error.is::<cuda::OutOfMemory>() {
            true => error,
            false => error.context(format!(
                "the self-test \"{}\" failed on {card}; use --backend cpu, and please send the output of \
                 `m3-run selftest` with a bug ticket",
                case.name
            )),
        })?;
    }
    // Where the cache cannot be written, the test runs each time.
    let _ = fs::create_dir_all(folder).and_then(|()| fs::write(record, card));
    Ok(())
}
