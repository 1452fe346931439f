//! The CUDA back end: on the simulator, or with `M3_REAL_CUDA=1` on the first card.

#![cfg(target_os = "linux")]

use m3_cuda_sim::{Config, Gpu};
use m3_kernels::cuda::{self, Options};
use m3_kernels::suite::Scope;
use m3_kernels::{Device, Precision};

/// A card like `config`, and its counters unless it is real.
fn open(config: &Config, precision: Precision) -> (Device, Option<Gpu>) {
    let gpu = Gpu::new(config);
    (cuda::open(Options::new(gpu.as_ref().map_or(0, Gpu::ordinal), precision)).unwrap(), gpu)
}

fn suite(arch: u32, precision: Precision) {
    // With so few multiprocessors, the suite's small shapes reach the kernels that are meant for large ones.
    let (device, gpu) = open(&Config { arch, sms: 2, ..Config::default() }, precision);
    super::passes_the_suite(&device, Scope::Full);
    drop(device);
    if let Some(report) = gpu.map(|gpu| gpu.take_report()) {
        assert_eq!((report.faults, report.allocated_bytes), (vec![], 0));
    }
}

macro_rules! suites {
    ($($name:ident: $arch:literal, $precision:ident;)*) => {$(
        #[test]
        fn $name() {
            suite($arch, Precision::$precision);
        }
    )*};
}

suites! {
    sm_75_fast: 75, Fast;
    sm_75_exact: 75, Exact;
    sm_80_fast: 80, Fast;
    sm_80_exact: 80, Exact;
    sm_90_fast: 90, Fast;
    sm_90_exact: 90, Exact;
}
