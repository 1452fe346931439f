//! One device: its limits, memory, modules and counters.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use super::heap::Heap;
use super::stream::{Event, Stream};
use super::transfer::Transfer;
use super::{DRIVER, lock};
use crate::fault::{Fault, Result, fail};
use crate::machine::{Clock, Kernel, Launch, Memory};
use crate::ptx::Module;
use crate::{Config, KernelCounters, Report};

/// The shared memory that a block gets without opting in to more.
const DEFAULT_SHARED_LIMIT: u32 = 48 * 1024;

/// Objects by handle. Handles are unique in the process, so one from another context is never found.
pub struct Handles<T>(pub HashMap<u64, T>);

impl<T> Handles<T> {
    pub fn add(&mut self, object: T) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0x100);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: u64) -> Result<&mut T> {
        self.0.get_mut(&handle).map_or_else(|| Self::unknown(handle), Ok)
    }

    pub fn remove(&mut self, handle: u64) -> Result<T> {
        self.0.remove(&handle).map_or_else(|| Self::unknown(handle), Ok)
    }

    fn unknown<U>(handle: u64) -> Result<U> {
        fail!(InvalidHandle, "handle {handle:#x} is null, destroyed, or of another context")
    }
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles(HashMap::new())
    }
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    module: u64,
    dynamic_shared_limit: u32,
}

pub struct Device {
    pub config: Config,
    pub report: Report,
    pub broken: Option<Box<Fault>>,
    pub memory: Memory,
    /// What the host has waited for.
    pub host: Clock,
    pub streams: Handles<Stream>,
    pub events: Handles<Event>,
    pub graphs: Handles<Arc<[(u64, Launch)]>>,
    pub functions: Handles<Function>,
    modules: Handles<Arc<Module>>,
    pub heap: Heap,
    /// Blocks of page-locked host memory, by address.
    pub pinned: HashMap<usize, Vec<u8>>,
    pub transfers: Vec<Transfer>,
    /// By kernel, grid and arguments. Stores are dropped, so a launch that comes again does the same.
    pub samples: HashMap<(String, [u32; 3], Vec<u8>), KernelCounters>,
    /// The clock of a sampled device. An instruction takes a nanosecond, so that timings choose alike in every run.
    pub sampled_time: Instant,
}

impl Device {
    pub fn new(config: Config) -> Device {
        Device {
            memory: Memory::new(config.dry),
            config,
            report: Report::default(),
            broken: None,
            host: Clock::default(),
            streams: Handles::default(),
            events: Handles::default(),
            graphs: Handles::default(),
            functions: Handles::default(),
            modules: Handles::default(),
            heap: Heap::default(),
            pinned: HashMap::new(),
            transfers: Vec::new(),
            samples: HashMap::new(),
            sampled_time: Instant::now(),
        }
    }

    pub fn take_report(&mut self) -> Report {
        self.settle_frees();
        self.report.busy = self.streams.0.iter().any(|(handle, stream)| stream.last_launch > self.host.get(*handle));
        let Report { allocated_bytes, kept_bytes, .. } = self.report;
        std::mem::replace(
            &mut self.report,
            Report { allocated_bytes, kept_bytes, peak_bytes: allocated_bytes, ..Report::default() },
        )
    }

    /// Answers for a `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> Result<u32> {
        Ok(match attribute {
            16 => self.config.sms,
            // Whether its memory is the host's.
            18 => matches!(self.config.arch, 87 | 121).into(),
            75 => self.config.arch / 10,
            76 => self.config.arch % 10,
            97 => self.config.shared_limit(),
            // Memory pools. Real Turing cards have them too, but some virtual ones do not, and this tests that path.
            115 => (self.config.arch >= 80).into(),
            _ => fail!(InvalidValue, "device attribute {attribute} is not simulated"),
        })
    }

    pub fn load_module(&mut self, text: &str) -> Result<u64> {
        /// Tests load the same files again and again.
        static PARSED: LazyLock<Mutex<HashMap<String, Arc<Module>>>> = LazyLock::new(Mutex::default);
        self.forbid_in_capture("cuModuleLoadData")?;
        let known = lock(&PARSED).get(text).cloned();
        let module = known.map_or_else(|| Module::parse(text).map(Arc::new), Ok)?;
        lock(&PARSED).entry(text.to_owned()).or_insert_with(|| module.clone());
        // CUDA 12.0 reads PTX 8.0, and so on.
        let driver = DRIVER.config.driver;
        if module.version > (driver / 1000).saturating_sub(4) * 10 + driver % 1000 / 10 {
            fail!(UnsupportedPtxVersion, "PTX version {} is too new for driver {driver}", module.version);
        }
        if module.target > self.config.arch {
            fail!(InvalidPtx, "PTX for sm_{} cannot run on sm_{}", module.target, self.config.arch);
        }
        Ok(self.modules.add(module))
    }

    pub fn unload_module(&mut self, module: u64) -> Result {
        self.functions.0.retain(|_, function| function.module != module);
        self.modules.remove(module).map(drop)
    }

    pub fn function(&mut self, module: u64, name: &str) -> Result<u64> {
        let kernel = self.modules.get(module)?.kernel(name)?;
        if kernel.static_shared > DEFAULT_SHARED_LIMIT {
            fail!(InvalidPtx, "{name} has more than 48 KiB of static shared memory");
        }
        let dynamic_shared_limit = DEFAULT_SHARED_LIMIT - kernel.static_shared;
        Ok(self.functions.add(Function { kernel, module, dynamic_shared_limit }))
    }

    pub fn allow_shared(&mut self, function: u64, bytes: u32) -> Result {
        let function = self.functions.get(function)?;
        if function.kernel.static_shared.saturating_add(bytes) > self.config.shared_limit() {
            fail!(InvalidValue, "sm_{} does not have {bytes} bytes of shared memory", self.config.arch);
        }
        function.dynamic_shared_limit = bytes;
        Ok(())
    }

    /// Holds a launch to the limits of the architecture and the kernel.
    pub fn validate(&mut self, function: u64, launch: &Launch) -> Result {
        let (Launch { kernel, grid, block, .. }, name) = (launch, &launch.kernel.name);
        let within =
            |sizes: &[u32; 3], limits: [u32; 3]| sizes.iter().zip(limits).all(|(n, max)| (1..=max).contains(n));
        if !within(grid, [i32::MAX as u32, 65535, 65535]) {
            fail!(InvalidValue, "{name}: grid {grid:?} is beyond the limits");
        }
        if !within(block, [1024, 1024, 64]) || launch.threads() > kernel.max_threads {
            fail!(InvalidValue, "{name}: block {block:?} is beyond the limits");
        }
        if launch.shared_bytes - kernel.static_shared > self.functions.get(function)?.dynamic_shared_limit {
            fail!(InvalidValue, "{name}: {} bytes of shared memory need an opt-in", launch.shared_bytes);
        }
        let expected = kernel.parameters.last().map_or(0, |last| last.end);
        if launch.arguments.len() != expected || expected > 4096 {
            fail!(InvalidValue, "{name} takes {expected} bytes of arguments, and got {}", launch.arguments.len());
        }
        if launch.overlapped && self.config.arch < 90 {
            fail!(InvalidValue, "{name}: programmatic dependent launch needs sm_90");
        }
        Ok(())
    }
}
