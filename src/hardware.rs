//! Choosing and opening a back end.

use anyhow::{Result, bail};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::{Device, Precision};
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
    pub(crate) fn open_device(&self, _notify: &mut dyn FnMut(&str)) -> Result<Device> {
        if self.backend == Backend::Cuda {
            bail!("this build has no CUDA back end");
        }
        cpu::open(InstructionSet::chosen()?, self.precision, self.threads)
    }

    pub(crate) fn open_devices(&self, notify: &mut dyn FnMut(&str)) -> Result<Devices> {
        Ok(Devices { memory_limit: self.memory_limit, ..Devices::on(self.open_device(notify)?)? })
    }
}
