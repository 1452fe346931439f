//! How fast a device does each kind of a model's work, by a short probe of the very kernels that do it.

use anyhow::Result;
use m3_quant::DType;
use serde::{Deserialize, Serialize};

use crate::ops::{Conv, Linear, Projection};
use crate::{Device, Program, Workload, random};

/// The width, the ops and the rows of a bulk product, in ever larger trials. The last one's weights pass any cache.
const SIZES: [[usize; 3]; 4] = [[256, 1, 8], [1024, 1, 64], [2048, 4, 128], [2048, 32, 1024]];
/// A trial that takes this long is large enough.
const LONG_ENOUGH_S: f64 = 0.01;

/// An amount of each kind of work. A multiply-add counts as two operations.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    /// Steps read so much and compute so much, and take as long as the slower of the two.
    pub step_bytes: f64,
    pub step_flops: f64,
    pub bulk_flops: f64,
    pub int8_flops: f64,
    pub convolution_flops: f64,
}

/// What a device does in a second, if it does only one kind.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace(pub Work);

impl Pace {
    /// Far below that of any processor that m3 runs on. Work that is short even so needs no probe.
    pub const SLOWEST: Self =
        Self(Work { step_bytes: 1e8, step_flops: 1e9, bulk_flops: 1e9, int8_flops: 1e9, convolution_flops: 1e9 });

    pub fn seconds(&self, work: &Work) -> f64 {
        let Self(pace) = self;
        f64::max(work.step_bytes / pace.step_bytes, work.step_flops / pace.step_flops)
            + work.bulk_flops / pace.bulk_flops
            + work.int8_flops / pace.int8_flops
            + work.convolution_flops / pace.convolution_flops
    }

    /// Takes a second or two, on an idle device of any speed.
    pub fn measure(device: &Device) -> Result<Self> {
        let step =
            |rows| rate(device, |[width, ops, _]| products(device, Workload::Step, DType::Q4_0, [width, ops, rows]));
        let bulk = |dtype| {
            rate(device, |[width, ops, rows]| products(device, Workload::Bulk, dtype, [width, ops.min(8), rows]))
        };
        let bytes_a_weight = DType::Q4_0.row_bytes(256) as f64 / 256.0;
        Ok(Self(Work {
            step_bytes: step(2)? / 4.0 * bytes_a_weight,
            step_flops: step(32)?,
            bulk_flops: bulk(DType::Q4_0)?,
            int8_flops: bulk(DType::Q8R)?,
            convolution_flops: rate(device, |[width, _, rows]| convolution(device, width / 8, 64 * rows))?,
        }))
    }
}

/// Operations a second, in the first trial that is long enough, or else in the largest that there is memory for.
fn rate(device: &Device, trial: impl Fn([usize; 3]) -> Result<(Program, usize)>) -> Result<f64> {
    let run = |size| {
        let (program, flops) = trial(size)?;
        // The first run also packs weights, or raises a GPU's clock.
        let time = |best: f64, _| device.backend().time(&program).map(|seconds| seconds.min(best));
        anyhow::Ok((flops as f64, (0..3).try_fold(f64::INFINITY, time)?))
    };
    let (mut flops, mut seconds) = run(SIZES[0])?;
    for size in &SIZES[1..] {
        if seconds >= LONG_ENOUGH_S {
            break;
        }
        match run(*size) {
            Ok(larger) => (flops, seconds) = larger,
            Err(_) if device.finish().is_ok() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(flops / seconds)
}

fn products(device: &Device, workload: Workload, dtype: DType, size: [usize; 3]) -> Result<(Program, usize)> {
    let [width, ops, rows] = size;
    let weights = random::tensor(dtype, &[width, width], 0, 0.0, 0.02);
    let input = device.upload(&random::tensor(DType::F32, &[rows, width], 1, 0.0, 1.0).to_f32(), width)?;
    let output = device.buffer(rows, 3 * width)?;
    let projection = |_| {
        let matrix = if dtype == DType::Q8R { Device::int8_matrix } else { Device::matrix };
        Ok(Projection { matrix: matrix(device, weights.clone())?, bias: None })
    };
    let mut program = Program::new(workload);
    for _ in 0..ops {
        program.push(Linear::new(&input, &(0..3).map(projection).collect::<Result<Vec<_>>>()?, &output));
    }
    Ok((program, 2 * ops * output.words() * width))
}

fn convolution(device: &Device, channels: usize, rows: usize) -> Result<(Program, usize)> {
    let noise = |shape: &[usize], centre| random::tensor(DType::F32, shape, 0, centre, 0.1).to_f32();
    let shape = [channels, 7, channels];
    let mut program = Program::new(Workload::Bulk);
    program.push(Conv {
        input: device.upload(&noise(&[rows, channels], 0.0), channels)?,
        snake: Some(device.upload(&noise(&[channels], 1.0), channels)?),
        filter: device.filter(shape, || noise(&shape, 0.0))?,
        bias: device.buffer(1, channels)?,
        origin: -3,
        dilation: 1,
        residual: None,
        output: device.buffer(rows, channels)?,
    });
    Ok((program, 2 * rows * shape.iter().product::<usize>()))
}
