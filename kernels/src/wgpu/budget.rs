//! An adapter's memory. wgpu does not report it, so this asks the API under it.

#[cfg(not(target_vendor = "apple"))]
use ash::vk;

use super::adapter::Kind;

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// What the system lets this process use.
    pub budget: u64,
    /// What it uses now.
    pub used: u64,
    /// wgpu's allocator for Vulkan refuses a buffer that is larger than its heap.
    pub largest_buffer: u64,
}

impl Memory {
    pub fn free(&self) -> u64 {
        self.budget.saturating_sub(self.used)
    }
}

#[cfg_attr(target_vendor = "apple", expect(unused_variables))]
pub(super) fn of(adapter: &wgpu::Adapter, kind: Kind) -> Option<Memory> {
    match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => vulkan(adapter, kind),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dxgi(adapter),
        _ => None,
    }
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan(adapter: &wgpu::Adapter, kind: Kind) -> Option<Memory> {
    // SAFETY: the adapter is only asked for figures, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, capabilities) = (adapter.shared_instance(), adapter.physical_device_capabilities());
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 || !capabilities.supports_extension(ash::ext::memory_budget::NAME) {
        return None;
    }
    let mut heaps = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut heaps);
    // SAFETY: the physical device is of this instance, and both have the version and the extension that the call needs.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties)
    };
    let layout = properties.memory_properties;
    of_heaps(&layout, &heaps, kind)
}

/// wgpu's allocator takes the first type of memory that is on the device. On an integrated GPU that heap may be a small
/// carve-out, beyond which the driver goes on in the host's heap, which is the same memory.
#[cfg(not(target_vendor = "apple"))]
fn of_heaps(
    layout: &vk::PhysicalDeviceMemoryProperties,
    figures: &vk::PhysicalDeviceMemoryBudgetPropertiesEXT,
    kind: Kind,
) -> Option<Memory> {
    let heaps = layout.memory_heaps_as_slice();
    let is_on_device = |it: &&vk::MemoryType| it.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL);
    let first = layout.memory_types_as_slice().iter().find(is_on_device)?.heap_index as usize;
    let of_host = heaps.iter().position(|heap| !heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let usable = [Some(first), of_host.filter(|_| kind == Kind::Integrated)];
    // RADV has given a budget below zero for a carve-out.
    let budgets = usable.iter().flatten().map(|&heap| figures.heap_budget[heap].min(heaps[heap].size));
    let used = usable.iter().flatten().map(|&heap| figures.heap_usage[heap]).sum();
    Some(Memory { budget: budgets.sum(), used, largest_buffer: heaps[first].size })
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &wgpu::Adapter) -> Option<Memory> {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only asked for figures, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    Some(Memory {
        budget: device.recommendedMaxWorkingSetSize(),
        used: device.currentAllocatedSize() as u64,
        largest_buffer: u64::MAX,
    })
}

#[cfg(windows)]
fn dxgi(adapter: &wgpu::Adapter) -> Option<Memory> {
    // SAFETY: the adapter is only asked for figures, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // Where memory is unified, all of it counts as local.
    let local = windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;
    let memory = adapter.raw_adapter().query_video_memory_info(local).ok()?;
    Some(Memory { budget: memory.Budget, used: memory.CurrentUsage, largest_buffer: u64::MAX })
}

#[cfg(all(test, not(target_vendor = "apple")))]
mod tests {
    use super::*;

    /// Heaps by their MiB and whether they are on the device, each with a type of its own, and with 10 MiB in use.
    fn free_and_largest(heaps: &[(u64, bool)], kind: Kind) -> [u64; 2] {
        let mut layout = vk::PhysicalDeviceMemoryProperties::default();
        let mut figures = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        (layout.memory_heap_count, layout.memory_type_count) = (heaps.len() as u32, heaps.len() as u32);
        for (index, &(size, is_on_device)) in heaps.iter().enumerate() {
            layout.memory_heaps[index].size = size << 20;
            layout.memory_types[index].heap_index = index as u32;
            if is_on_device {
                layout.memory_heaps[index].flags = vk::MemoryHeapFlags::DEVICE_LOCAL;
                layout.memory_types[index].property_flags = vk::MemoryPropertyFlags::DEVICE_LOCAL;
            }
            figures.heap_budget[index] = size << 20;
            figures.heap_usage[index] = 10 << 20;
        }
        let memory = of_heaps(&layout, &figures, kind).unwrap();
        [memory.free() >> 20, memory.largest_buffer >> 20]
    }

    /// The heaps are those that users report for the graphics of a Ryzen 7950X on Windows, and for a Radeon of 8 GB.
    #[test]
    fn an_integrated_gpu_also_has_the_hosts_heap_and_a_card_has_only_its_own() {
        assert_eq!(free_and_largest(&[(256, true), (15_676, false), (256, true)], Kind::Integrated), [15_912, 256]);
        assert_eq!(free_and_largest(&[(7936, true), (8176, false), (256, true)], Kind::Discrete), [7926, 7936]);
        assert_eq!(free_and_largest(&[(8000, true)], Kind::Integrated), [7990, 8000]);
    }
}
