//! [`Linear`], for every weight type.

use anyhow::{Result, ensure};
use m3_quant::{DType, Tensor};

use super::{Bench, Case, NormKind, Scope, agree, dot, identical, widen};
use crate::ops::{Activation, Linear, Projection};
use crate::{Accuracy, Operand, Program, Workload};

/// So many rows, with few outputs, that a GPU deals them out in smaller tiles.
const TALL: usize = 531;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residual {
    None,
    InPlace,
    /// Another buffer, of this many rows.
    Rows(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Fused {
    Nothing,
    Gate,
    Residual,
}

#[derive(Clone)]
pub struct Layer {
    pub workload: Workload,
    pub rows: usize,
    pub inputs: usize,
    pub matrices: Vec<(DType, usize)>,
    pub norm: Option<NormKind>,
    pub bias: bool,
    pub activation: Activation,
    pub residual: Residual,
    /// An odd margin leaves every row misaligned.
    pub margin: usize,
    /// Changes the seeded input and weights.
    pub adjust: fn(&mut [f32], &mut [f32]),
}

impl Layer {
    pub fn new(workload: Workload, rows: usize, inputs: usize, matrices: &[(DType, usize)]) -> Self {
        let (matrices, activation, residual) = (matrices.to_vec(), Activation::None, Residual::None);
        Self {
            workload,
            rows,
            inputs,
            matrices,
            norm: None,
            bias: false,
            activation,
            residual,
            margin: 4,
            adjust: |_, _| (),
        }
    }

    pub fn case(self, what: &str) -> Case {
        let types: Vec<String> = self.matrices.iter().map(|(dtype, outputs)| format!("{outputs} {dtype}")).collect();
        let name = format!("linear {:?} {}x{} to {}: {what}", self.workload, self.rows, self.inputs, types.join(" + "));
        Case::new(name, move |bench| self.check(bench))
    }

    fn check(&self, bench: &Bench) -> Result<f64> {
        let Self { rows, inputs, .. } = *self;
        // Off centre, so that a mean or an offset that is not taken out shows.
        let mut input: Vec<f32> = bench.noise(rows * inputs, 1.0).into_iter().map(|value| value + 0.25).collect();
        let (mut projections, mut naive) = (Vec::new(), Vec::new());
        for &(dtype, outputs) in &self.matrices {
            let mut weights = bench.noise(outputs * inputs, (inputs as f32).powf(-0.5));
            (self.adjust)(&mut input, &mut weights);
            let tensor = Tensor::encode(dtype, &[outputs, inputs], &weights);
            let bias = bench.noise(outputs, if self.bias { 0.5 } else { 0.0 });
            let on_device = self.bias.then(|| bench.device.upload(&bias, outputs)).transpose()?;
            naive.push((tensor.to_f32(), bias));
            projections.push(Projection { matrix: bench.matrix(tensor)?, bias: on_device });
        }
        let input_has_both_signs = input.iter().any(|value| *value < 0.0);
        let (norm, naive_norm) = self.norm.map(|kind| bench.norm(kind, inputs)).transpose()?.unzip();

        let mut expected = Vec::new();
        for row in input.chunks(inputs) {
            let row = naive_norm.as_ref().map_or_else(|| widen(row), |norm| norm.apply(row));
            let each_output = naive.iter().flat_map(|(weights, bias)| weights.chunks(inputs).zip(bias));
            expected
                .extend(activate(self.activation, each_output.map(|(w, &b)| dot(&row, w) + f64::from(b)).collect()));
        }
        let cols = expected.len() / rows;
        let added = bench.noise(cols * if let Residual::Rows(rows) = self.residual { rows } else { rows }, 0.5);
        if self.residual != Residual::None {
            expected.iter_mut().zip(added.iter().cycle()).for_each(|(value, &added)| *value += f64::from(added));
        }

        let added = bench.guarded(&added, cols, self.margin)?;
        let residual = (self.residual != Residual::None).then(|| added.view.clone());
        let output = if self.residual == Residual::InPlace { added } else { bench.output(rows, cols, self.margin)? };
        let input = bench.guarded(&input, inputs, self.margin)?.view;
        let op =
            Linear { norm, activation: self.activation, residual, ..Linear::new(&input, &projections, &output.view) };
        bench.run(self.workload, op)?;

        let quantized = self.matrices.iter().any(|(dtype, _)| dtype.is_quantized());
        let needed_db = match self.matrices[0].0 {
            DType::Q8R => Accuracy::ROTATED_DB,
            _ if quantized => bench.accuracy.quantized_product_db,
            _ => bench.accuracy.float_product_db,
        };
        let snr = agree(&expected, &bench.collect(&output)?, needed_db)?;
        // In a long sum of terms of one sign, unbiased rounding averages out and so cannot be seen.
        let arithmetic = bench.device.backend().capabilities().arithmetic;
        let operand = if self.workload == Workload::Step { arithmetic.step_products } else { arithmetic.bulk_products };
        let rounds = quantized && operand != Operand::F32 && input_has_both_signs;
        ensure!(!rounds || snr < 100.0, "{snr:.1} dB is too good: the fast path fell back to full precision");
        Ok(snr)
    }
}

fn activate(activation: Activation, values: Vec<f64>) -> Vec<f64> {
    let silu = |x: &f64| x / (1.0 + (-x).exp());
    let (gate, up) = values.split_at(values.len() / 2);
    match activation {
        Activation::None => values,
        Activation::Silu => values.iter().map(silu).collect(),
        Activation::SwiGlu => gate.iter().zip(up).map(|(gate, up)| silu(gate) * up).collect(),
    }
}

/// A row gives the same bits alone and in any company, at every run; and its NaN reaches its results and no others.
/// `fused` adds what a layer has around its product: a norm and a gate, or a residual.
pub fn rows_are_independent(
    bench: &Bench,
    workload: Workload,
    dtype: DType,
    fused: Fused,
    counts: &[usize],
) -> Result<f64> {
    // Decoding gets a matrix long enough for a GPU to split its columns.
    let (rows, inputs, outputs) = (counts[0], if workload == Workload::Step { 1024 } else { 512 }, 24);
    let tensor = Tensor::encode(dtype, &[outputs, inputs], &bench.noise(outputs * inputs, 0.1));
    let projection = Projection { matrix: bench.matrix(tensor)?, bias: None };
    let mut values = bench.noise(rows * inputs, 1.0);
    values[77] = f32::NAN;
    let input = bench.device.upload(&values, inputs)?;
    let (norm, _) = bench.norm(NormKind::Rms, inputs)?;
    let added = bench.device.upload(&bench.noise(outputs, 1.0), outputs)?;
    let last_rows = |count: usize| -> Result<Vec<f32>> {
        let output = bench.output(count, outputs, 0)?;
        let mut program = Program::new(workload);
        let product =
            |matrices| Linear::new(&input.slice_rows(rows - count..rows), vec![&projection; matrices], &output.view);
        program.push(match fused {
            Fused::Nothing => product(1),
            Fused::Gate => product(2).norm(&norm).activation(Activation::SwiGlu),
            Fused::Residual => product(1).plus(&added),
        });
        let mut prepared = bench.device.prepare(program)?;
        (0..if count == 1 { 10 } else { 1 }).try_for_each(|_| prepared.run())?;
        bench.collect(&output)
    };
    let all = last_rows(rows)?;
    ensure!(all[..outputs].iter().all(|value| !value.is_finite()), "a NaN in the input was hidden");
    counts[1..].iter().try_fold(0.0, |_, &count| {
        identical(&all[(rows - count) * outputs..], &last_rows(count)?, &format!("running {count} rows of {rows}"))
    })
}

/// A row whose squares overflow has no norm, and must not pass for a row of zeros.
fn overflow_shows(bench: &Bench, workload: Workload) -> Result<f64> {
    let (inputs, output) = (256, bench.output(1, 16, 0)?);
    let tensor = Tensor::encode(DType::F16, &[16, inputs], &bench.noise(16 * inputs, 0.1));
    let projection = Projection { matrix: bench.matrix(tensor)?, bias: None };
    let (input, (norm, _)) =
        (bench.device.upload(&bench.noise(inputs, 1e20), inputs)?, bench.norm(NormKind::Rms, inputs)?);
    bench.run(workload, Linear::new(&input, [&projection], &output.view).norm(&norm))?;
    ensure!(bench.collect(&output)?.iter().all(|value| !value.is_finite()), "an overflow in the norm was hidden");
    Ok(f64::INFINITY)
}

fn features(workload: Workload, rows: usize) -> Vec<Case> {
    use DType::*;
    let layer = |matrices: &[(DType, usize)]| Layer::new(workload, rows, 256, matrices);
    let plain = |inputs, dtype| Layer::new(workload, rows, inputs, &[(dtype, 33)]);
    let spike: fn(&mut [f32], &mut [f32]) = |input, _| input.iter_mut().step_by(7).for_each(|value| *value *= 1e5);
    let faint: fn(&mut [f32], &mut [f32]) = |input, _| {
        input.iter_mut().for_each(|value| *value *= 1e-3);
        input[..64].fill(0.0);
    };
    // Up and down, so that the columns' scales differ within a row, and between rows.
    let waves: fn(&mut [f32], &mut [f32]) =
        |input, _| (0..).zip(input).for_each(|(at, value)| *value *= (4.0 * (at as f32 / 290.0).sin()).exp2());
    let rms = |inputs, dtype| Layer { norm: Some(NormKind::Rms), ..plain(inputs, dtype) };
    vec![
        Layer { norm: Some(NormKind::Rms), ..layer(&[(Q4K, 64), (Q6K, 32), (F16, 32)]) }.case("mixed types"),
        Layer { norm: Some(NormKind::Layer), ..layer(&[(Q4_0, 40), (Q4_0, 1), (Q4_0, 70)]) }.case("uneven widths"),
        Layer { activation: Activation::SwiGlu, ..layer(&[(Q8_0, 48), (Q5_0, 48)]) }.case("mixed gate"),
        Layer { activation: Activation::Silu, bias: true, ..layer(&[(F32, 50)]) }.case("SiLU"),
        Layer { residual: Residual::Rows(2), margin: 1, ..plain(96, Q8_0) }.case("repeated residual, misaligned"),
        Layer { residual: Residual::Rows(rows), margin: 3, ..plain(32, BF16) }.case("residual, misaligned"),
        Layer { adjust: spike, ..plain(256, Q4_0) }.case("activations beyond f16"),
        Layer { adjust: spike, ..plain(256, F16) }.case("activations beyond f16"),
        Layer { adjust: faint, ..plain(256, Q8_0) }.case("small and zero activations"),
        Layer { adjust: waves, ..rms(4352, F16) }.case("norm, uneven activations"),
        Layer { adjust: spike, ..rms(96, Q4_0) }.case("norm, activations beyond f16"),
        Case::new(format!("linear {workload:?}: an overflow shows"), move |bench| overflow_shows(bench, workload)),
    ]
}

pub fn cases(scope: Scope) -> Vec<Case> {
    let mut cases = Vec::new();
    for (workload, few, many) in [(Workload::Step, 2, 35), (Workload::Bulk, 18, 139)] {
        cases.extend(features(workload, few));
        for &rows in if workload == Workload::Step { &[8, 16, 32][..] } else { &[72, 88, 96, TALL] } {
            let inputs = if rows == TALL { 256 } else { 2304 };
            let gate = Layer::new(workload, rows, inputs, &[(DType::Q4_0, 20), (DType::Q4_0, 20)]);
            let gate = Layer { norm: Some(NormKind::Rms), bias: true, activation: Activation::SwiGlu, ..gate };
            let down =
                Layer { residual: Residual::InPlace, ..Layer::new(workload, rows, inputs, &[(DType::Q8_0, 33)]) };
            cases.extend([gate.case("a full tile, SwiGLU"), down.case("a full tile, residual")]);
        }
        for dtype in DType::GGML {
            let gate = Layer::new(workload, few, 512, &[(dtype, 72), (dtype, 72)]);
            let gate = Layer { norm: Some(NormKind::Rms), bias: true, activation: Activation::SwiGlu, ..gate };
            let down = Layer { residual: Residual::InPlace, ..Layer::new(workload, many, 256, &[(dtype, 45)]) };
            cases.extend([gate.case("norm, bias, SwiGLU"), down.case("residual")]);
            // A back end may have a kernel for each of these counts.
            let counts: &[usize] = match (scope, workload) {
                (Scope::Full, Workload::Step) => &[96, 88, 70, 32, 17, 16, 8, 2, 1],
                (Scope::Full, Workload::Bulk) => &[TALL, 96, 88, 70, 32, 17, 16, 8, 2, 1],
                (Scope::Quick, Workload::Step) => &[17, 16, 2],
                (Scope::Quick, Workload::Bulk) => &[TALL, 96, 88, 2],
            };
            let name = format!("linear {workload:?} {dtype}: rows are independent");
            cases.push(Case::new(name, move |bench| {
                rows_are_independent(bench, workload, dtype, Fused::Nothing, counts)
            }));
            if scope == Scope::Full {
                let large: fn(&mut [f32], &mut [f32]) = |input, weights| {
                    input.iter_mut().for_each(|value| *value = 4.0 * value.abs());
                    weights.iter_mut().for_each(|value| *value = 400.0 * value.abs());
                };
                let real = Layer { norm: Some(NormKind::Rms), ..Layer::new(workload, 4, 4096, &[(dtype, 130)]) };
                let long = Layer { adjust: large, ..Layer::new(workload, 2, 12288, &[(dtype, 32)]) };
                cases.extend([real.case("real width"), long.case("sums beyond f16")]);
            }
        }
    }
    for fused in [Fused::Gate, Fused::Residual] {
        let check =
            move |bench: &Bench| rows_are_independent(bench, Workload::Step, DType::Q4_0, fused, &[17, 8, 4, 2, 1]);
        cases.push(Case::new(format!("linear Step q4_0 with {fused:?}: rows are independent"), check));
    }
    if scope == Scope::Full {
        cases.push(Layer::new(Workload::Bulk, 1380, 128, &[(DType::Q4_0, 136)]).case("a whole window"));
        cases.push(Layer::new(Workload::Bulk, 1380, 128, &[(DType::F32, 136)]).case("a whole window"));
        cases.push(Layer::new(Workload::Step, 2, 32, &[(DType::Q4_0, 16384), (DType::Q4_0, 1)]).case("the head"));
        let wide = Layer::new(Workload::Step, 3, 96, &[(DType::Q4_0, 3076); 2]);
        cases.push(Layer { norm: Some(NormKind::Rms), activation: Activation::SwiGlu, ..wide }.case("a wide gate"));
    }
    cases
}
