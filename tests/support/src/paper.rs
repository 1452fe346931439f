//! The released models, planned for adapters that exist only on paper.

use m3_kernels::wgpu::paper::{Count, on_paper};
use m3_kernels::wgpu::{Bounds, Form, Matrices, Subgroups, Tiling};
use m3_kernels::{Precision, Program};
use m3_model::design::Design;
use m3_model::{Component, Family};
use m3_quant::DType;
use m3_runtime::estimate::{self, Usage};
use m3_runtime::music3::{Devices, Engine, Request};

/// As the drivers of Apple's and of AMD's recent GPUs describe them.
pub const APPLE: Form = Form {
    halves: true,
    subgroups: Some(Subgroups { smallest: 32, largest: 32 }),
    matrices: Some(Matrices { side: 8, doubled: false }),
    bounds: Bounds {
        buffer_bytes: 4 << 30,
        block_bytes: 0,
        binding_bytes: 1 << 30,
        bindings: 12,
        workgroup_bytes: 32 << 10,
        submission_work: 3 * Bounds::LEAST.submission_work,
    },
    tiling: Tiling::APPLE,
    ..Form::plain(Precision::Fast)
};
pub const RADEON: Form = Form {
    subgroups: Some(Subgroups { smallest: 32, largest: 64 }),
    matrices: Some(Matrices { side: 16, doubled: false }),
    packed_dots: true,
    tiling: Tiling::AMD,
    ..APPLE
};

/// Each program, and how it would be dispatched.
pub type Programs = Vec<(Program, Vec<Count>)>;

/// `dtype` wherever a matrix's rows allow it.
fn types(dtype: DType) -> impl Fn(Component, &str, &[usize]) -> DType {
    move |_, _, shape| match shape {
        [_, inputs] if inputs.is_multiple_of(256) => dtype,
        _ => DType::F32,
    }
}

/// Those of one song or speech, with no memory to spare.
pub fn programs(form: Form, family: Family, dtype: DType, seconds: f64) -> Programs {
    programs_for(form, family, dtype, Usage { seconds, ..Default::default() })
}

pub fn programs_for(form: Form, family: Family, dtype: DType, usage: Usage) -> Programs {
    let (device, ledger) = on_paper(form);
    estimate::peak_bytes(&device, &Design::released(family, true), &types(dtype), usage).unwrap();
    ledger.take()
}

/// Those of a minute of song after a prompt of 1,000 tokens, with all that adds speed.
pub fn song_programs(form: Form, dtype: DType, change: impl FnOnce(&mut Request)) -> Programs {
    let Design::Music3(design) = Design::released(Family::Music3, true) else { unreachable!() };
    let weights = estimate::hollow_music3("", &design, &types(dtype)).unwrap();
    let mut request = Request::new("a".repeat(1000), "a");
    request.settings.duration = Some(60.0);
    change(&mut request);
    let (device, ledger) = on_paper(form);
    Engine::new(weights, Devices::on(device).unwrap()).unwrap().plan(&request).unwrap();
    ledger.take()
}
