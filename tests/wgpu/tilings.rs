//! An adapter may choose how products are tiled, and no bit may depend on its choice.

use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::ops::{Activation, Linear, Norm, Projection};
use m3_kernels::suite::Excerpt;
use m3_kernels::wgpu::{self, Contest, Form, Tiling, Wgpu};
use m3_kernels::{Device, Precision, Program, Workload, random};
use m3_quant::DType;
use m3_test_support::wgpu::adapter;

fn gated_product(device: &Device, rows: usize, outputs: usize, dtype: DType) -> Linear {
    let noise = |rows| device.upload(&random::tensor(DType::F32, &[rows, 544], 9, 0.0, 1.0).to_f32(), 544).unwrap();
    let projections = [0, 1].map(|stream| Projection {
        matrix: device.matrix(random::tensor(dtype, &[outputs, 544], stream, 0.0, 0.05)).unwrap(),
        bias: None,
    });
    let plain = Linear::new(&noise(rows), &projections, &device.buffer(rows, outputs).unwrap());
    Linear { norm: Some(Norm::Rms { weight: noise(1), eps: 1e-6 }), activation: Activation::SwiGlu, ..plain }
}

#[test]
#[ignore = "takes minutes on lavapipe; tools/check-wgpu runs it"]
fn every_tiling_gives_the_same_bits() {
    let Some(adapter) = adapter() else { return };
    let own = adapter.form(Precision::Fast).unwrap();
    let shapes =
        [(Workload::Bulk, 139, 76), (Workload::Step, 2, 3076), (Workload::Step, 7, 76), (Workload::Step, 35, 76)];
    for form in [own, Form { matrices: None, ..own }, Form::plain(Precision::Exact)] {
        for (workload, rows, outputs) in shapes {
            let results = Vec::from_iter(form.tiling.rivals(workload).into_iter().map(|tiling| {
                let device = wgpu::open(&adapter, Form { tiling, ..form }).unwrap();
                let (op, mut program) = (gated_product(&device, rows, outputs, DType::Q4_0), Program::new(workload));
                program.push(op.clone());
                device.run_once(program).unwrap();
                device.read::<u32>(&op.output).unwrap()
            }));
            let is_alike = results.iter().all(|words| *words == results[0]);
            assert!(is_alike && results.len() >= 4 && !results[0].contains(&0), "{form:?}, {rows} rows");
        }
    }
}

#[test]
fn a_contest_can_be_sent_to_another_process_and_is_known_again_by_its_weights() {
    let Some(adapter) = adapter() else { return };
    let form = adapter.form(Precision::Fast).unwrap();
    let gpu = Wgpu::open(&adapter, form).unwrap();
    let contest =
        |rows, dtype| Contest::among(Workload::Step, [&gated_product(&gpu.device(), rows, 16, dtype)]).unwrap();
    let [three, four, other] = [contest(3, DType::Q4_0), contest(4, DType::Q4_0), contest(4, DType::Q8_0)];
    assert!(three.key == four.key && four.key != other.key);
    let sent: Contest = serde_json::from_str(&serde_json::to_string(&four).unwrap()).unwrap();
    assert!(form.tiling.rivals(Workload::Step).contains(&sent.winner(&gpu, &|_, _| ()).unwrap()));
}

#[test]
fn a_comparison_tells_other_tiles_from_other_rounding() {
    let Some(adapter) = adapter() else { return };
    let plain = Form::plain(Precision::Exact);
    let retiled = Form { tiling: Tiling { gemv_strips: 1, ..plain.tiling }, ..plain };
    let [plain, retiled] = [plain, retiled].map(|form| wgpu::open(&adapter, form).unwrap());
    let excerpt = Excerpt::new("", Workload::Step, gated_product(&plain, 2, 16, DType::Q4_0).into(), Vec::new());
    excerpt.ensure_alike_on([&plain, &retiled]).unwrap();
    let cpu = cpu::open(InstructionSet::chosen().unwrap(), Precision::Exact, None).unwrap();
    assert!(excerpt.ensure_alike_on([&plain, &cpu]).unwrap_err().to_string().contains("other bits"));
}
