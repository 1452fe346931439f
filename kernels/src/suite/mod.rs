//! One suite for every back end: each op against a naive f64 reference, and the equivalences that
//! [`Workload`](crate::Workload) promises, bit for bit. The tests run it, and so does `m3-run selftest`.

mod attention;
mod block;
mod conv;
mod excerpt;
mod int8;
mod linear;
mod rowwise;
mod sample;

use std::cell::Cell;

use anyhow::{Result, anyhow, ensure};
use m3_quant::{DType, Tensor};

pub use self::excerpt::Excerpt;
use crate::ops::{Norm, Op};
use crate::{Accuracy, Device, Matrix, Program, View, Workload, random};

/// How much of the suite to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every kernel, at small and awkward sizes.
    Quick,
    /// Also the real model's widths and lengths, with few rows.
    Full,
}

type Check = dyn Fn(&Bench) -> Result<f64> + Send + Sync;

/// One check of a back end.
pub struct Case {
    pub name: String,
    check: Box<Check>,
}

impl Case {
    fn new(name: impl Into<String>, check: impl Fn(&Bench) -> Result<f64> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), check: Box::new(check) }
    }

    /// The signal-to-error ratio in dB (infinite for a perfect match), or what is wrong.
    pub fn run(&self, device: &Device) -> Result<f64> {
        self.run_within(device, device.backend().capabilities().accuracy)
    }

    /// The same, with other bounds than the back end's own.
    pub fn run_within(&self, device: &Device, accuracy: Accuracy) -> Result<f64> {
        (self.check)(&Bench { device, accuracy, stream: Cell::new(0) })
    }
}

pub fn cases(scope: Scope) -> Vec<Case> {
    let products = [linear::cases(scope), int8::cases(scope)];
    let others = [attention::cases(scope), conv::cases(scope), sample::cases(), rowwise::cases(), block::cases()];
    products.into_iter().chain(others).flatten().collect()
}

/// The signal-to-error ratio in dB. A non-finite value or another length gives minus infinity.
pub fn snr_db<R: Copy + Into<f64>>(reference: &[R], values: &[f32]) -> f64 {
    let (mut signal, mut error) = (0.0, 0.0);
    for (&reference, &value) in reference.iter().zip(values) {
        signal += reference.into().powi(2);
        error += (reference.into() - f64::from(value)).powi(2);
    }
    match error {
        _ if reference.len() != values.len() || !error.is_finite() => f64::NEG_INFINITY,
        0.0 => f64::INFINITY,
        _ => 10.0 * (signal / error).log10(),
    }
}

const F32_DB: f64 = Accuracy::F32_DB;

fn agree(reference: &[f64], values: &[f32], needed_db: f64) -> Result<f64> {
    let snr = snr_db(reference, values);
    ensure!(snr >= needed_db, "{snr:.1} dB from the reference, where {needed_db} dB are needed");
    Ok(snr)
}

/// The failure of a case whose results should have had the same bits, and differ only as rounding would make them.
#[derive(Debug, thiserror::Error)]
#[error("the last bits differ")]
pub struct RoundsDifferently;

fn identical(first: &[f32], second: &[f32], what: &str) -> Result<f64> {
    let same = first.iter().map(|value| value.to_bits()).eq(second.iter().map(|value| value.to_bits()));
    if same && first.iter().all(|value| value.is_finite()) {
        return Ok(f64::INFINITY);
    }
    let changes = format!("{what} changes the result");
    Err(if snr_db(first, second) >= F32_DB { anyhow!(RoundsDifferently).context(changes) } else { anyhow!(changes) })
}

/// A device, with seeded inputs and guarded outputs.
struct Bench<'a> {
    device: &'a Device,
    accuracy: Accuracy,
    stream: Cell<u32>,
}

/// A view inside a buffer of NaN, which shows both a word that was not written and a stray write.
struct Guarded {
    whole: View,
    view: View,
}

impl<'a> Bench<'a> {
    fn on(device: &'a Device) -> Self {
        Self { device, accuracy: device.backend().capabilities().accuracy, stream: Cell::new(0) }
    }

    fn noise(&self, len: usize, scale: f32) -> Vec<f32> {
        let stream = self.stream.replace(self.stream.get() + 1);
        (0..len).map(|index| scale * random::normal(0, stream, index)).collect()
    }

    /// Values between a half and one and a half.
    fn gains(&self, len: usize) -> Vec<f32> {
        self.noise(len, 1.0).into_iter().map(|value| 1.0 + 0.5 * value.tanh()).collect()
    }

    /// `values` in rows of `cols`, with `margin` words of NaN at both ends of each row, and a row of them below.
    fn guarded(&self, values: &[f32], cols: usize, margin: usize) -> Result<Guarded> {
        let (rows, stride) = (values.len() / cols, cols + 2 * margin);
        let mut words = vec![f32::NAN; (rows + 1) * stride];
        for (row, values) in words.chunks_mut(stride).zip(values.chunks(cols)) {
            row[margin..][..cols].copy_from_slice(values);
        }
        let whole = self.device.upload(&words, stride)?;
        Ok(Guarded { view: whole.slice_rows(0..rows).slice_cols(margin..margin + cols), whole })
    }

    fn output(&self, rows: usize, cols: usize, margin: usize) -> Result<Guarded> {
        self.guarded(&vec![f32::NAN; rows * cols], cols, margin)
    }

    fn collect(&self, Guarded { whole, view }: &Guarded) -> Result<Vec<f32>> {
        let mut words: Vec<f32> = self.device.read(whole)?;
        let mut values = Vec::with_capacity(view.words());
        for row in words[view.extent()].chunks_mut(view.stride) {
            values.extend_from_slice(&row[..view.cols]);
            row[..view.cols].fill(f32::NAN);
        }
        ensure!(words.iter().all(|word| word.to_bits() == f32::NAN.to_bits()), "it wrote outside its output");
        Ok(values)
    }

    /// For the arithmetic that goes with its type.
    fn matrix(&self, tensor: Tensor) -> Result<Matrix> {
        if tensor.dtype() == DType::Q8R { self.device.int8_matrix(tensor) } else { self.device.matrix(tensor) }
    }

    fn run(&self, workload: Workload, op: impl Into<Op>) -> Result<()> {
        let mut program = Program::new(workload);
        program.push(op);
        self.device.run_once(program)
    }

    fn norm(&self, kind: NormKind, width: usize) -> Result<(Norm, NaiveNorm)> {
        // Large enough that leaving it out shows.
        let eps = 0.01;
        let (weight, bias) = (self.gains(width), (kind == NormKind::Layer).then(|| self.noise(width, 0.3)));
        let on_device = self.device.upload(&weight, width)?;
        let norm = match &bias {
            None => Norm::Rms { weight: on_device, eps },
            Some(bias) => Norm::Layer { weight: on_device, bias: self.device.upload(bias, width)?, eps },
        };
        Ok((norm, NaiveNorm { weight, bias, eps: eps.into() }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NormKind {
    Rms,
    Layer,
}

struct NaiveNorm {
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    eps: f64,
}

impl NaiveNorm {
    fn apply(&self, row: &[f32]) -> Vec<f64> {
        let (row, count) = (widen(row), row.len() as f64);
        let mean = if self.bias.is_some() { row.iter().sum::<f64>() / count } else { 0.0 };
        let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count + self.eps).sqrt();
        let bias = |index: usize| self.bias.as_ref().map_or(0.0, |bias| f64::from(bias[index]));
        row.iter().enumerate().map(|(i, x)| (x - mean) / deviation * f64::from(self.weight[i]) + bias(i)).collect()
    }
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn dot<T: Copy + Into<f64>>(a: &[f64], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(a, &b)| a * b.into()).sum()
}
