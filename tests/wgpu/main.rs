//! The wgpu back end. Tests that need an adapter take the machine's, and with none say that they are skipped. Those of
//! `counts`, `excerpts` and `translation` need no driver. `tools/check-wgpu` runs the ignored ones.

mod command_line;
mod counts;
mod excerpts;
mod results;
mod suite;
mod translation;

use m3_kernels::wgpu::paper::{Count, on_paper};
use m3_kernels::wgpu::{Bounds, Form, Matrices, Subgroups};
use m3_kernels::{Precision, Program};
use m3_model::Family;
use m3_model::design::Design;
use m3_quant::DType;
use m3_runtime::estimate;

/// As the drivers of Apple's and of AMD's recent GPUs describe them.
const APPLE: Form = Form {
    precision: Precision::Fast,
    halves: true,
    subgroups: Some(Subgroups { smallest: 32, largest: 32 }),
    matrices: Some(Matrices { side: 8, subgroups: 8 }),
    packed_dots: false,
    bounds: Bounds {
        buffer_bytes: 4 << 30,
        block_bytes: 0,
        binding_bytes: 1 << 30,
        bindings: 12,
        workgroup_bytes: 32 << 10,
        submission_work: 3 * Bounds::LEAST.submission_work,
    },
};
const RADEON: Form = Form {
    subgroups: Some(Subgroups { smallest: 32, largest: 64 }),
    matrices: Some(Matrices { side: 16, subgroups: 8 }),
    packed_dots: true,
    ..APPLE
};

/// Every program of a released model, with `dtype` wherever a matrix's rows allow it, and how each would be dispatched.
fn programs(form: Form, family: Family, dtype: DType, seconds: f64) -> Vec<(Program, Vec<Count>)> {
    let (device, ledger) = on_paper(form);
    let types = |_, _: &str, shape: &[usize]| match shape {
        [_, inputs] if inputs.is_multiple_of(256) => dtype,
        _ => DType::F32,
    };
    let usage = estimate::Usage { seconds, ..Default::default() };
    estimate::peak_bytes(&device, &Design::released(family, true), &types, usage).unwrap();
    ledger.take()
}
