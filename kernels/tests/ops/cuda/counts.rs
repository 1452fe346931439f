//! What the simulator's counters say about speed and memory.

use std::collections::BTreeSet;

use m3_cuda_sim::{Config, Gpu, Report};
use m3_kernels::ops::{Conv, Linear};
use m3_kernels::{Device, Precision, Program, Workload};
use m3_quant::DType;

use super::layer::{DEPTH, DIT, LM, Layer, SMALL, projection};
use super::simulated;

pub fn dry() -> Config {
    Config { dry: true, ..Config::default() }
}

/// The counts of one run of a prepared program.
pub fn count(device: &Device, gpu: &Gpu, program: Program) -> Report {
    let mut prepared = device.prepare(program).unwrap();
    gpu.take_report();
    prepared.run().unwrap();
    gpu.take_report()
}

pub fn product(device: &Device, workload: Workload, dtype: DType, [rows, outputs, inputs]: [usize; 3]) -> Program {
    let [input, output] = [inputs, outputs].map(|cols| device.buffer(rows, cols).unwrap());
    let mut program = Program::new(workload);
    program.push(Linear::new(&input, [&projection(device, dtype, outputs, inputs)], &output));
    program
}

#[test]
fn a_step_reads_its_weights_once() {
    for rows in [2, 16, 32] {
        simulated(&Config::default(), Precision::Fast, |device, gpu| {
            for (dtype, inputs) in DType::GGML.into_iter().flat_map(|dtype| [(dtype, 4096), (dtype, 12288)]) {
                let read = count(device, gpu, product(device, Workload::Step, dtype, [rows, 16, inputs]));
                let held = if dtype == DType::F32 { DType::F16 } else { dtype };
                let ratio = read.weight_bytes_read() as f64 / (16 * held.row_bytes(inputs)) as f64;
                assert!((1.0..=1.05).contains(&ratio), "{rows} rows read {dtype} weights {ratio} times");
            }
        });
    }
}

#[test]
fn products_and_attention_have_no_bank_conflicts() {
    simulated(&Config::default(), Precision::Fast, |device, gpu| {
        let heads = [64, 128, 256].map(|head_dim| Layer { head_dim, ..SMALL });
        let layers = heads.iter().flat_map(|layer| [(layer, Workload::Step, 1), (layer, Workload::Bulk, 48)]);
        let layers = layers.map(|(layer, workload, tokens)| layer.record(device, workload, tokens, tokens).0);
        let shapes = [72, 88, 600].map(|rows| product(device, Workload::Bulk, DType::Q6K, [rows, 32, 256]));
        let int8 = [72, 88, 96, 120].map(|rows| product(device, Workload::Bulk, DType::Q8R, [rows, 32, 512]));
        let mut seen = Vec::new();
        for (name, counters) in layers.chain(shapes).chain(int8).flat_map(|program| count(device, gpu, program).kernels)
        {
            if ["gemm", "int8", "flash", "attend"].iter().any(|family| name.starts_with(family)) {
                assert!(counters.shared_requests > 0 && counters.bank_conflicts == 0, "{name}: {counters:?}");
                seen.push(name);
            }
        }
        seen.sort();
        seen.dedup();
        assert_eq!(
            seen.join(" "),
            "attend_f16 flash_128 flash_64 gemm_72 gemm_8 gemm_88 gemm_96 int8_120 int8_72 int8_88 int8_96"
        );
    });
}

#[test]
fn a_result_that_is_only_handed_over_is_not_stored_as_floats() {
    simulated(&Config::default(), Precision::Fast, |device, gpu| {
        let rows = 48;
        let report = count(device, gpu, SMALL.record(device, Workload::Bulk, rows / 2, rows).0);
        let written =
            |family| report.kernels.iter().filter(move |it| it.0.starts_with(family)).map(|it| it.1.bytes_written);
        // Each store has a sector of 32 bytes to itself: two halves of each of four lanes, or eight floats.
        assert_eq!(written("flash").sum::<u64>(), (rows * SMALL.hidden * 4) as u64);
        let floats = 3 * SMALL.hidden + 2 * SMALL.head_dim;
        assert_eq!(written("gemm").sum::<u64>(), (rows * (floats + SMALL.inner) * 4) as u64);
    });
}

#[test]
fn sampling_a_few_blocks_counts_what_running_them_all_does() {
    let [whole, sampled] = [Config::default(), Config { sampled: true, ..dry() }].map(|config| {
        let mut counts = Vec::new();
        simulated(&config, Precision::Fast, |device, gpu| {
            for (workload, dtype, rows) in [(Workload::Step, DType::Q4_0, 2), (Workload::Bulk, DType::Q8R, 192)] {
                let kernels =
                    count(device, gpu, product(device, workload, dtype, [rows, 2304, 256])).kernels.into_values();
                counts.extend(
                    kernels.map(|it| [it.weight_bytes_read, it.bytes_written, it.f16_products, it.int8_products]),
                );
            }
        });
        counts
    });
    assert_eq!(whole, sampled);
}

/// The launches with fewer blocks than an H100 has multiprocessors.
///
/// For Music 3 in `fast`, with a prompt of 1,024 tokens, guidance and windows of full length, no product, attention,
/// convolution or embedding is one. Fewer blocks are at work in a frame's draws, copies and lookups, whose time should
/// be mostly launch latency, in attention up to position 512, in launches with few rows, and in parts of Higgs Audio,
/// whose networks are narrower.
fn underfilled(report: &Report) -> Vec<&str> {
    report.grids.iter().filter(|launch| launch.blocks < 132).map(|launch| launch.kernel.as_str()).collect()
}

#[test]
fn a_decoding_layer_is_five_overlapped_launches_that_fill_the_card_and_leave_the_host_alone() {
    simulated(&dry(), Precision::Fast, |device, gpu| {
        for (layer, tokens, cells) in [(LM, 1, 2500), (DEPTH, 1, 8), (DEPTH, 2, 8)] {
            let report = count(device, gpu, layer.record(device, Workload::Step, tokens, cells).0);
            // Only a program's first layer has no op before it to hand its input over.
            assert_eq!((report.grids[0].kernel.as_str(), report.launches), ("stage_runs", 1 + 5));
            assert_eq!([report.graph_launches, report.allocations, report.host_waits], [1, 0, 0]);
            assert!(report.grids[1..].iter().all(|launch| launch.overlapped));
            assert!(underfilled(&report).is_empty(), "{:?}", report.grids);
        }
    });
}

/// A layer of the DiT and of a prompt, and the convolutions, at their real sizes.
fn bulk_work(device: &Device) -> Vec<Program> {
    let mut programs =
        vec![DIT.record(device, Workload::Bulk, 690, 690).0, LM.record(device, Workload::Bulk, 256, 256).0];
    // The condition encoder's convolution, then one of each of the vocoder's stages, for a window's kept span.
    let convs = [
        [200, 4096, 2048, 3],
        [345, 1024, 1536, 7],
        [345, 1536, 6144, 2],
        [2760, 768, 768, 7],
        [2760, 768, 3072, 2],
        [176_640, 96, 1, 7],
    ];
    for [rows, inputs, outputs, taps] in convs {
        let buffer = |rows, cols| device.buffer(rows, cols).unwrap();
        let filter = device.filter([outputs, taps, inputs], || vec![0.0; outputs * taps * inputs]).unwrap();
        let (input, bias, output) = (buffer(rows, inputs), buffer(1, outputs), buffer(rows, outputs));
        let mut program = Program::new(Workload::Bulk);
        program.push(Conv { input, snake: None, filter, bias, origin: 0, dilation: 1, residual: None, output });
        programs.push(program);
    }
    programs
}

#[test]
fn two_blocks_fit_a_multiprocessor_of_every_card_where_a_kernel_counts_on_it() {
    for arch in [75, 80, 86, 90, 120] {
        simulated(&Config { arch, ..dry() }, Precision::Fast, |device, gpu| {
            let mut programs = bulk_work(device);
            programs.push(LM.record(device, Workload::Step, 1, 2500).0);
            programs.extend([72, 88, 96].map(|rows| product(device, Workload::Bulk, DType::Q4_0, [rows, 32, 256])));
            let mut launches =
                Vec::from_iter(programs.into_iter().flat_map(|program| count(device, gpu, program).grids));
            launches.retain(|launch| launch.wanted_blocks >= 2);
            for kernel in ["gemm_96", "gemm_88", "flash_64", "flash_128", "attend_f16", "conv_128x96"] {
                assert!(launches.iter().any(|launch| launch.kernel == kernel), "{kernel} was not launched");
            }
            let alone = launches.iter().filter(|launch| launch.resident_blocks < 2);
            let alone = BTreeSet::from_iter(alone.map(|launch| (&launch.kernel, launch.shared_bytes)));
            assert!(alone.is_empty(), "on sm_{arch}: {alone:?}");
        });
    }
}

#[test]
fn bulk_work_fills_the_card() {
    simulated(&dry(), Precision::Fast, |device, gpu| {
        for program in bulk_work(device) {
            let report = count(device, gpu, program);
            assert!(report.launches > 0 && underfilled(&report).is_empty(), "{:?}", report.grids);
        }
    });
}

#[test]
fn the_dit_prepares_its_heads_in_their_product() {
    simulated(&dry(), Precision::Fast, |device, gpu| {
        let report = |layer: Layer| count(device, gpu, layer.record(device, Workload::Bulk, 690, 690).0);
        assert_eq!([DIT, LM].map(|layer| report(layer).kernels.contains_key("store_tokens_f16")), [false, true]);
    });
}

#[test]
fn a_window_has_an_int8_tile_that_nearly_fills_its_last_wave() {
    for (sms, rows) in [28, 128, 170].into_iter().flat_map(|sms| [(sms, 690), (sms, 1380)]) {
        simulated(&Config { sms, sampled: true, ..dry() }, Precision::Fast, |device, gpu| {
            let report = count(device, gpu, product(device, Workload::Bulk, DType::Q8R, [rows, 2048, 1024]));
            let blocks = report.grids.last().unwrap().blocks;
            assert!(10 * blocks >= 9 * blocks.next_multiple_of(sms as u64), "{blocks} blocks on {sms}");
        });
    }
}

#[test]
fn no_quantized_type_decodes_much_slower_than_q8_0() {
    simulated(&Config::default(), Precision::Fast, |device, gpu| {
        let instructions = |dtype| {
            count(device, gpu, product(device, Workload::Step, dtype, [2, 16, 12288])).kernels["gemv_8"].instructions
        };
        for dtype in DType::GGML.into_iter().filter(|dtype| dtype.is_quantized()) {
            let ratio = instructions(dtype) as f64 / instructions(DType::Q8_0) as f64;
            assert!(ratio < 1.5, "{dtype} takes {ratio} times the instructions");
        }
    });
}

#[test]
fn the_account_of_memory_is_what_was_allocated() {
    for precision in [Precision::Fast, Precision::Exact] {
        simulated(&Config::default(), precision, |device, gpu| {
            let prepare = |device: &Device| {
                [(Workload::Step, 1), (Workload::Bulk, 9)]
                    .map(|(workload, tokens)| device.prepare(SMALL.record(device, workload, tokens, 500).0).unwrap())
            };
            let planned = device.dry_run();
            let _held = [prepare(&planned), prepare(device)];
            assert_eq!([planned.live_bytes(), device.live_bytes()], [gpu.take_report().allocated_bytes; 2]);
        });
    }
}
