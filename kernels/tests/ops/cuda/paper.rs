//! The card on paper counts what a card does.

use m3_cuda_sim::Config;
use m3_kernels::cuda::on_paper;
use m3_kernels::{Device, Precision, Workload};
use m3_quant::{DType, Tensor};

use super::layer::{Layer, SMALL, projection};
use super::simulated;

/// Allocates every kind of resource and prepares programs, on a device and its fork. Calls `note` while each is alive.
fn load(device: &Device, mut note: impl FnMut()) {
    let fork = device.fork().unwrap();
    for dtype in DType::GGML {
        let _matrix = projection(device, dtype, 35, 256);
        let _table = fork.table(Tensor::encode(dtype, &[19, 256], &[0.0; 19 * 256])).unwrap();
        note();
    }
    // The first is padded to another size on Turing.
    for shape in [[100, 2, 40], [100, 7, 40], [2, 7, 96]] {
        let _filter = fork.filter(shape, || vec![0.0; shape.iter().product()]).unwrap();
        note();
    }
    let wide = Layer { hidden: 1024, ..SMALL };
    for (queue, workload, tokens) in [(device, Workload::Step, 1), (&fork, Workload::Bulk, 150)] {
        let (program, ..) = wide.record(queue, workload, tokens, 600);
        assert!(queue.backend().workspace(&program) > 0);
        let _prepared = queue.prepare(program).unwrap();
        note();
    }
}

#[test]
fn it_counts_what_a_simulated_rtx_4090_allocates() {
    let paper = on_paper();
    let mut counted = Vec::new();
    load(&paper, || counted.push(paper.live_bytes()));

    simulated(&Config { arch: 89, sms: 128, dry: true, ..Config::default() }, Precision::Fast, |device, gpu| {
        let mut allocated = Vec::new();
        load(device, || {
            device.backend().free_bytes().unwrap();
            allocated.push(gpu.take_report().allocated_bytes);
        });
        assert_eq!(counted, allocated);
        assert_eq!(paper.peak_bytes(), device.peak_bytes());
    });
}
