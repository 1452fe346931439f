//! One card: what it can do, its context, and the kernels loaded on it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::{Result, ensure};
use m3_message::{Field, message};

use super::api::{self, CUdevice_attribute as Attribute};
use super::chip::Chip;
use super::driver::{self, check, fetch};
use super::kernel::Call;
use super::ptx::Kernel;
use super::stream::Stream;
use crate::host;

/// Turing, the first with the tensor-core instructions that we use.
const OLDEST_ARCH: i32 = 75;

/// A driver's handle, which any thread may use.
#[derive(Clone, Copy)]
pub struct Shared<T>(pub T);

// SAFETY: the driver API is thread-safe, and its handles belong to a context, not to a thread.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<*mut T> {}

/// Locks a mutex whose contents stay valid through a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

/// A call whose kernel is loaded.
pub struct Launch {
    pub call: Call,
    pub function: Shared<api::CUfunction>,
    /// Whether it may start before the launch ahead of it ends.
    pub overlapped: bool,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Shared<api::CUmodule>>,
    functions: HashMap<&'static str, Shared<api::CUfunction>>,
}

pub struct Card {
    device: api::CUdevice,
    context: Shared<api::CUcontext>,
    pub chip: Chip,
    driver: i32,
    /// Whether it has stream-ordered allocation, which packs allocations closely and frees without stalling.
    pub has_pools: bool,
    /// Whether its memory is the host's, as on a DGX Spark or a Jetson.
    is_integrated: bool,
    loaded: Mutex<Loaded>,
    pub streams: Mutex<Vec<Weak<Stream>>>,
}

impl Card {
    pub fn open(ordinal: usize) -> Result<Arc<Card>> {
        let driver = driver::start()?;
        let (count, doing) = (driver::count()?, "opening the card");
        // SAFETY: the driver is started, each call fills its result, and the name's buffer keeps a final NUL.
        unsafe {
            ensure!(
                ordinal < count,
                message!(
                    Backend,
                    format!("there is no CUDA device {ordinal}: the driver finds {count}, numbered from 0")
                )
            );
            let device = fetch(doing, |device| api::cuDeviceGet(device, ordinal as i32))?;
            let attribute = |which| fetch(doing, |value| api::cuDeviceGetAttribute(value, which, device));
            let mut name = [0; 256];
            check(api::cuDeviceGetName(name.as_mut_ptr(), 255, device), doing)?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let arch = 10 * major + minor;
            ensure!(
                arch >= OLDEST_ARCH,
                message!(
                    Backend,
                    format!("{name} has compute capability {major}.{minor}"),
                    ", and m3 needs 7.5 (GeForce RTX 20, Tesla T4) or later; use a newer card, or ",
                    (Field::Backend, "cpu")
                )
            );
            let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let mut card = Card {
                chip: Chip { name, arch, multiprocessors, total_bytes: 0 },
                has_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
                is_integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                context: Shared(fetch(doing, |context| api::cuDevicePrimaryCtxRetain(context, device))?),
                device,
                driver,
                loaded: Mutex::default(),
                streams: Mutex::default(),
            };
            card.chip.total_bytes = card.memory()?.total;
            Ok(Arc::new(card))
        }
    }

    /// Makes this card the one that the thread's calls go to. A thread may use several, so every call begins with this.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained while `self` lives.
        check(unsafe { api::cuCtxSetCurrent(self.context.0) }, "selecting the card")
    }

    /// Whether it has programmatic dependent launch, and a driver that keeps it in a graph (CUDA 12.3).
    pub fn can_overlap(&self) -> bool {
        self.chip.arch >= 90 && self.driver >= 12030
    }

    /// Waits for every stream, and gives back the memory that they have freed.
    pub fn finish(&self) -> Result<()> {
        let streams = Vec::from_iter(lock(&self.streams).iter().filter_map(Weak::upgrade));
        // SAFETY: the stream is alive and locked, so it is not capturing.
        let wait = |stream| check(unsafe { api::cuStreamSynchronize(stream) }, "running kernels");
        streams.iter().try_for_each(|stream| stream.with(wait))?;
        self.trim_pool()
    }

    /// A wait empties the pool only down to its threshold. The whole process shares it, and PyTorch sets no limit.
    fn trim_pool(&self) -> Result<()> {
        if !self.has_pools {
            return Ok(());
        }
        self.bind()?;
        let doing = "giving back memory";
        // SAFETY: the first call fills its result, and a device's pool is never destroyed.
        unsafe {
            let pool = fetch(doing, |pool| api::cuDeviceGetMemPool(pool, self.device))?;
            check(api::cuMemPoolTrimTo(pool, 0), doing)
        }
    }

    pub fn memory(&self) -> Result<MemoryInfo> {
        self.bind()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both pointers are to locals.
        check(unsafe { api::cuMemGetInfo_v2(&mut free, &mut total) }, "asking for the free memory")?;
        // There the driver counts cached files as used, although the system gives them up on demand.
        let reclaimable = self.is_integrated.then(host::available_bytes).flatten().unwrap_or(0);
        Ok(MemoryInfo { free: reclaimable.max(free as u64), total: total as u64 })
    }

    pub fn load(&self, call: Call) -> Result<Launch> {
        Ok(Launch { function: self.function(call.kernel)?, call, overlapped: false })
    }

    /// Loads a kernel when it is first needed. The driver compiles its module then, and keeps the result on disk.
    fn function(&self, kernel: Kernel) -> Result<Shared<api::CUfunction>> {
        let mut loaded = lock(&self.loaded);
        if let Some(function) = loaded.functions.get(kernel.name) {
            return Ok(*function);
        }
        self.bind()?;
        let doing = format!("loading the kernel {}", kernel.name);
        if !loaded.modules.contains_key(kernel.module.name) {
            let ptx = CString::new(kernel.module.ptx(self.chip.arch))?;
            // SAFETY: the image is PTX that ends with a NUL.
            let module = unsafe { fetch(&doing, |module| api::cuModuleLoadData(module, ptx.as_ptr().cast())) }?;
            loaded.modules.insert(kernel.module.name, Shared(module));
        }
        let module = loaded.modules[kernel.module.name];
        let name = CString::new(kernel.name)?;
        // SAFETY: the module stays loaded while `self` lives.
        let function =
            unsafe { fetch(&doing, |function| api::cuModuleGetFunction(function, module.0, name.as_ptr())) }?;
        loaded.functions.insert(kernel.name, Shared(function));
        Ok(Shared(function))
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Chip { name, arch, multiprocessors, .. } = &self.chip;
        write!(
            formatter,
            "{name} (sm_{arch}, {multiprocessors} SMs, CUDA {} driver)",
            driver::version_name(self.driver)
        )
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let _ = self.bind().and_then(|()| self.trim_pool());
        // SAFETY: every stream holds its card and waits for its work when dropped, so no kernel is running.
        unsafe {
            for module in lock(&self.loaded).modules.values() {
                let _ = api::cuModuleUnload(module.0);
            }
            let _ = api::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
