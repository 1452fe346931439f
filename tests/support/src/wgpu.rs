//! The adapter that tests run on: the machine's best, which may be a software one.

use std::sync::OnceLock;

use m3::Precision;
use m3_kernels::Device;
use m3_kernels::wgpu::{GpuAdapter, Wgpu, adapters};

/// With none, the running test is announced as skipped; or it fails, if `M3_REQUIRE_WGPU` is set.
pub fn adapter() -> Option<GpuAdapter> {
    let adapter = adapters().into_iter().next();
    if adapter.is_none() {
        assert!(std::env::var_os("M3_REQUIRE_WGPU").is_none(), "there is no adapter, and M3_REQUIRE_WGPU is set");
        m3_cuda_sim::skip("this machine has no Vulkan, Metal or DX12 adapter; tools/with-lavapipe provides one");
    }
    adapter
}

/// A device with its own account of memory. All tests share the shaders, as compiling them is most of a test's time.
pub fn device(precision: Precision) -> Option<Device> {
    static OPEN: [OnceLock<Wgpu>; 2] = [const { OnceLock::new() }; 2];
    let adapter = adapter()?;
    let open = || Wgpu::open(&adapter, adapter.form(precision).unwrap()).unwrap();
    Some(OPEN[usize::from(precision == Precision::Fast)].get_or_init(open).device())
}
