//! Ways of running the same work that must give the same bits.

use m3_cuda_sim::{Config, Gpu};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::cuda::{self, Options};
use m3_kernels::ops::{Attention, Blend, Conv, Embed, Increment, Linear, Lookup, Projection, Span};
use m3_kernels::{Device, Precision, Program, View, Workload};
use m3_quant::{DType, Tensor};

use super::layer::{SMALL, noise, projection};
use super::open;

/// Decodes past the point where attention splits, with no word from the host between steps.
fn decode(device: &Device) -> Vec<u32> {
    let (mut program, x, spans) = SMALL.record(device, Workload::Step, 1, 70);
    program.push(Increment { counters: spans.col(Span::OWN_LEN) });
    let mut prepared = device.prepare(program).unwrap();
    (0..70).for_each(|_| prepared.run().unwrap());
    let bits = device.read(&x).unwrap();
    assert!(bits.iter().all(|bits| f32::from_bits(*bits).is_normal()));
    bits
}

#[test]
fn graphs_overlap_and_a_second_thread_change_nothing() {
    let gpu = Gpu::new(&Config::default());
    let options =
        Options { graphs: true, overlap: true, ..Options::new(gpu.as_ref().map_or(0, Gpu::ordinal), Precision::Fast) };
    let plain = decode(&cuda::open(Options { graphs: false, overlap: false, ..options.clone() }).unwrap());
    assert!(gpu.iter().all(|gpu| gpu.take_report().graph_launches == 0));

    let device = cuda::open(options).unwrap();
    let fork = device.fork().unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| decode(&fork));
        assert!(decode(&device) == plain && other.join().unwrap() == plain);
    });
    assert!(gpu.iter().all(|gpu| gpu.take_report().graph_launches == 140));
}

#[test]
fn every_tile_shape_sums_in_the_same_order() {
    let (device, gpu) = open(&Config::default(), Precision::Fast);
    let input = device.upload(&noise(0, 600 * 512, 1.0), 512).unwrap();
    for dtype in DType::GGML {
        let projection = projection(&device, dtype, 40, 512);
        let [first, rest @ ..] = [72, 88, 96, 600].map(|rows| {
            let (mut program, output) = (Program::new(Workload::Bulk), device.buffer(rows, 40).unwrap());
            program.push(Linear::new(&input.slice_rows(0..rows), [&projection], &output));
            device.run_once(program).unwrap();
            device.read::<u32>(&output.slice_rows(0..72)).unwrap()
        });
        assert!(rest.iter().all(|bits| *bits == first), "{dtype}");
    }
    assert!(
        gpu.iter().all(|gpu| gpu.take_report().kernels.keys().filter(|name| name.starts_with("gemm")).count() == 4)
    );
}

/// The rotation adds in one order, and the sums are exact.
#[test]
fn int8_products_have_the_bits_of_the_cpu() {
    let bits = |device: &Device, rows: usize, inputs: usize| {
        let bias = Some(device.upload(&noise(2, 70, 1.0), 70).unwrap());
        let projection = Projection { bias, ..projection(device, DType::Q8R, 70, inputs) };
        let input = device.upload(&noise(0, rows * inputs, 3.0), inputs).unwrap();
        let output = device.upload(&noise(1, rows * 70, 1.0), 70).unwrap();
        let mut program = Program::new(Workload::Bulk);
        program.push(Linear::new(&input, [&projection], &output).plus(&output));
        device.run_once(program).unwrap();
        device.read::<u32>(&output).unwrap()
    };
    let cards = [75, 80].map(|arch| open(&Config { arch, ..Config::default() }, Precision::Fast).0);
    let cpus = InstructionSet::available().into_iter().map(|set| cpu::open(set, Precision::Fast, Some(2)).unwrap());
    let devices = Vec::from_iter(cards.into_iter().chain(cpus));
    for (rows, inputs) in [(88, 96), (96, 576), (120, 2048)] {
        let expected = bits(&devices[0], rows, inputs);
        for device in &devices[1..] {
            assert!(bits(device, rows, inputs) == expected, "{inputs} inputs on {}", device.backend().description());
        }
    }
}

/// Passes two rows through each kind of op, in buffers whose rows lie `stride` words apart and with tokens `first`
/// cells into the cache.
fn chain(device: &Device, (workload, causal): (Workload, bool), stride: usize, first: usize) -> Vec<u32> {
    let (width, mut program) = (96, Program::new(workload));
    let spread = |cols| View { rows: 2, cols, stride, ..device.buffer(1, stride + cols).unwrap() };
    let [embedded, qkv, attended, output] = [width, width, 32, 20].map(spread);
    let table = device.table(Tensor::from_f32(&[2, width], &noise(1, 2 * width, 1.0))).unwrap();
    let lookups = vec![Lookup { table, first_row: 0, indices: device.upload(&[1_u32, 0], 1).unwrap() }];
    program.push(Embed { lookups, scale: 1.0, output: embedded.clone() });
    program.push(Linear::new(&embedded, [&projection(device, DType::Q8_0, width, width)], &qkv).plus(&embedded));
    program.push(Attention {
        qkv,
        qk_norm: None,
        rope: None,
        cache: device.cache(first + 2, 1, 32, false).unwrap(),
        spans: device.upload(&[Span::own(first, 0)], Span::WORDS).unwrap(),
        causal,
        output: attended.clone(),
        transient: false,
    });
    let filter = device.filter([20, 2, 32], || noise(2, 20 * 2 * 32, 1.0)).unwrap();
    let (bias, residual) = (device.buffer(1, 20).unwrap(), Some(output.clone()));
    program.push(Conv {
        input: attended,
        snake: None,
        filter,
        bias,
        origin: 0,
        dilation: 1,
        residual,
        output: output.clone(),
    });
    let (weights, result) = (device.upload(&[1.0_f32], 1).unwrap(), device.buffer(2, 20).unwrap());
    program.push(Blend { terms: vec![output], weights, output: result.clone() });
    device.run_once(program).unwrap();
    device.read(&result).unwrap()
}

#[test]
fn offsets_beyond_four_gibibytes() {
    // These 22 GiB are never touched on the simulator, but would not fit most real cards.
    super::simulated(&Config::default(), Precision::Fast, |device, _| {
        // Each of these has an attention kernel of its own.
        for kind in [(Workload::Step, true), (Workload::Step, false), (Workload::Bulk, true)] {
            let near = chain(device, kind, 96, 0);
            assert!(near.iter().all(|bits| f32::from_bits(*bits).is_normal()));
            assert_eq!(chain(device, kind, (1 << 30) + 5, (1 << 25) + 5), near);
        }
    });
}

/// The last row of a table, which is sent to the card in many pieces.
fn last_row_arrives(rows: usize) {
    let (device, _gpu) = open(&Config::default(), Precision::Fast);
    let (width, expected) = (4096, noise(3, 4096, 1.0));
    let mut bytes = vec![0; 4 * rows * width];
    bytes[4 * (rows - 1) * width..].copy_from_slice(bytemuck::cast_slice(&expected));
    let table = device.table(Tensor::from_bytes(DType::F32, &[rows, width], bytes).unwrap()).unwrap();
    let lookups = vec![Lookup { table, first_row: 1, indices: device.upload(&[rows as u32 - 2], 1).unwrap() }];
    let (mut program, output) = (Program::new(Workload::Step), device.buffer(1, width).unwrap());
    program.push(Embed { lookups, scale: 1.0, output: output.clone() });
    device.run_once(program).unwrap();
    assert_eq!(device.read::<f32>(&output).unwrap(), expected);
}

#[test]
fn weights_of_several_pieces() {
    last_row_arrives(4099);
}

#[test]
#[ignore = "takes 9 GiB of memory"]
fn weights_beyond_four_gibibytes() {
    last_row_arrives((1 << 18) + 19);
}
