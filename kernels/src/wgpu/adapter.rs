//! Finding adapters, and the form of the shaders that suits each.

use std::cmp::Reverse;
use std::fmt;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use wgpu::{AdapterInfo, Backends, CooperativeScalarType, DeviceType, Features, InstanceDescriptor, InstanceFlags};

use super::budget::{self, Memory};
use super::form::{Bounds, Form, Matrices, Subgroups};
use super::tiling::Tiling;
use crate::Precision;

/// Indices are 32 bits wide, and some drivers take a binding's size for a signed number.
const LARGEST_BINDING: u64 = 1 << 30;
/// Its number as a vendor on the PCI bus.
const AMD: u32 = 0x1002;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// The CPU, behind a driver such as lavapipe.
    Software,
    Integrated,
    Discrete,
}

/// A GPU, as one driver offers it.
#[derive(Clone)]
pub struct GpuAdapter {
    pub kind: Kind,
    pub(super) raw: wgpu::Adapter,
    info: AdapterInfo,
}

/// What a driver is reached through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Api {
    Metal,
    Vulkan,
    /// With the compiler that Windows ships, it has neither f16 nor subgroups, and so comes last.
    Dx12,
}

impl Api {
    /// Those of this system that `WGPU_BACKEND` allows. It loads no driver.
    pub fn all() -> impl Iterator<Item = Self> {
        let allowed = Backends::all().with_env() & wgpu::Instance::enabled_backend_features();
        [Self::Metal, Self::Vulkan, Self::Dx12].into_iter().filter(move |api| allowed.contains(api.backends()))
    }

    fn backends(self) -> Backends {
        match self {
            Self::Metal => Backends::METAL,
            Self::Vulkan => Backends::VULKAN,
            Self::Dx12 => Backends::DX12,
        }
    }

    /// Loads its drivers, the first time, and gives the adapters that can run the plain shaders.
    pub fn adapters(self) -> &'static [GpuAdapter] {
        static FOUND: [OnceLock<Vec<GpuAdapter>>; 3] = [const { OnceLock::new() }; 3];
        FOUND[self as usize].get_or_init(|| {
            #[cfg(target_vendor = "apple")]
            allow_long_work();
            let plain = InstanceDescriptor {
                flags: InstanceFlags::empty(),
                ..InstanceDescriptor::new_without_display_handle()
            };
            // `WGPU_VALIDATION` applies.
            let instance = wgpu::Instance::new(InstanceDescriptor { backends: self.backends(), ..plain.with_env() });
            let found = pollster::block_on(instance.enumerate_adapters(self.backends()));
            found.into_iter().map(GpuAdapter::new).filter(GpuAdapter::is_able).collect()
        })
    }
}

/// macOS ends compute work that keeps the display waiting, unless its driver finds this variable as it starts.
#[cfg(target_vendor = "apple")]
fn allow_long_work() {
    const NAME: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if std::env::var_os(NAME).is_none() {
        // SAFETY: Apple's C library locks the environment, and a new variable frees no other's value.
        unsafe { std::env::set_var(NAME, "1") };
    }
}

/// Those of every API, the likeliest to be fast first. With no driver there are none.
pub fn adapters() -> Vec<GpuAdapter> {
    let mut adapters = Vec::from_iter(Api::all().flat_map(Api::adapters).cloned());
    adapters.sort_by_key(|adapter| Reverse(adapter.kind));
    adapters
}

impl GpuAdapter {
    fn new(raw: wgpu::Adapter) -> Self {
        let info = raw.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::Cpu => Kind::Software,
            DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => Kind::Integrated,
        };
        Self { kind, raw, info }
    }

    fn is_able(&self) -> bool {
        limits_of(&Bounds::LEAST).check_limits(&self.raw.limits())
    }

    fn api(&self) -> wgpu::Backend {
        self.info.backend
    }

    fn is_apple_silicon(&self) -> bool {
        self.api() == wgpu::Backend::Metal && ["Apple M", "Apple A"].iter().any(|name| self.info.name.starts_with(name))
    }

    /// What the driver says of its memory, if it does.
    pub fn memory(&self) -> Option<Memory> {
        budget::of(&self.raw, self.kind)
    }

    /// With every feature that it has, but those that `M3_WGPU_WITHOUT` lists.
    pub fn form(&self, precision: Precision) -> Result<Form> {
        let mut features = self.raw.features();
        for name in std::env::var("M3_WGPU_WITHOUT").unwrap_or_default().split([',', ' ']) {
            let unwanted = match &name.to_lowercase()[..] {
                "" => Features::empty(),
                "f16" => Features::SHADER_F16,
                "subgroups" => Features::SUBGROUP,
                "matrices" => Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
                _ => bail!("M3_WGPU_WITHOUT has {name:?}; it may list f16, subgroups and matrices"),
            };
            features.remove(unwanted);
        }
        let (bounds, halves) = (self.bounds(), precision == Precision::Fast && features.contains(Features::SHADER_F16));
        // wgpu gives the range of every Mac's GPU, but Apple's own all have 32.
        let [smallest, largest] = match self.is_apple_silicon() {
            true => [32; 2],
            false => [self.info.subgroup_min_size, self.info.subgroup_max_size].map(|size| size as usize),
        };
        let subgroups = features.contains(Features::SUBGROUP).then_some(Subgroups { smallest, largest });
        let may_multiply = features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
            && halves
            && (self.api() != wgpu::Backend::Metal || self.is_apple_silicon())
            && subgroups.is_some_and(|sizes| sizes.largest <= 64)
            && bounds.workgroup_bytes >= 32 << 10;
        let side = [16, 8].into_iter().find(|&side| may_multiply && self.has_matrices(side as u32));
        let matrices = side.map(|side| Matrices { side, doubled: false });
        let packed_dots = self.has_packed_dots() == Some(true);
        // Lavapipe has Apple's matrices, and so runs the same shaders.
        let tiling = match self.info.vendor {
            _ if self.is_apple_silicon() || side == Some(8) => Tiling::APPLE,
            AMD if subgroups.is_some() => Tiling::AMD,
            _ => Tiling::USUAL,
        };
        Ok(Form { halves, subgroups, matrices, packed_dots, bounds, tiling, ..Form::plain(precision) })
    }

    /// wgpu does not tell, and of the APIs under it only Vulkan does. Apple's GPUs have none.
    #[cfg(target_vendor = "apple")]
    fn has_packed_dots(&self) -> Option<bool> {
        None
    }

    /// wgpu does not tell, and of the APIs under it only Vulkan does.
    #[cfg(not(target_vendor = "apple"))]
    fn has_packed_dots(&self) -> Option<bool> {
        use ash::vk;

        // SAFETY: the adapter is only asked for figures, and nothing of it is destroyed.
        let adapter = unsafe { self.raw.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let (instance, capabilities) = (adapter.shared_instance(), adapter.physical_device_capabilities());
        if instance.instance_api_version().min(capabilities.properties().api_version) < vk::API_VERSION_1_3 {
            return None;
        }
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut dots);
        // SAFETY: the physical device is of this instance, and both have the version that the call needs.
        unsafe { instance.raw_instance().get_physical_device_properties2(adapter.raw_physical_device(), &mut all) };
        Some(dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE)
    }

    fn has_matrices(&self, side: u32) -> bool {
        self.raw.cooperative_matrix_properties().iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                && [shape.ab_type, shape.cr_type] == [CooperativeScalarType::F16, CooperativeScalarType::F32]
        })
    }

    fn bounds(&self) -> Bounds {
        let limits = self.raw.limits();
        let is_fast = self.kind == Kind::Discrete || self.is_apple_silicon();
        let buffer_bytes = self.memory().map_or(u64::MAX, |memory| memory.largest_buffer).min(limits.max_buffer_size);
        Bounds {
            buffer_bytes,
            block_bytes: if self.api() == wgpu::Backend::Metal { 0 } else { Bounds::LEAST.block_bytes },
            binding_bytes: limits.max_storage_buffer_binding_size.min(buffer_bytes).min(LARGEST_BINDING) as usize,
            bindings: limits.max_storage_buffers_per_shader_stage.min(12) as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size.min(32 << 10) as usize,
            submission_work: Bounds::LEAST.submission_work * if is_fast { 3 } else { 1 },
        }
    }
}

/// What a device is asked for, and so what wgpu holds the shaders to.
pub(super) fn limits_of(bounds: &Bounds) -> wgpu::Limits {
    wgpu::Limits {
        max_buffer_size: bounds.buffer_bytes,
        max_storage_buffer_binding_size: bounds.binding_bytes as u64,
        max_storage_buffers_per_shader_stage: bounds.bindings as u32,
        max_compute_workgroup_storage_size: bounds.workgroup_bytes as u32,
        // These ask less of textures, which we do not use.
        ..wgpu::Limits::downlevel_defaults()
    }
}

impl fmt::Display for GpuAdapter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let AdapterInfo { name, backend, driver, driver_info, .. } = &self.info;
        let driver = format!("{driver} {driver_info}");
        match driver.trim() {
            "" => write!(formatter, "{name} ({backend:?})"),
            driver => write!(formatter, "{name} ({backend:?}, {driver})"),
        }
    }
}
