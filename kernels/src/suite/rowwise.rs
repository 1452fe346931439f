//! [`Normalize`], [`Activate`], [`Gate`], [`Embed`], [`Gather`], [`Blend`], [`Record`], [`Increment`] and [`Correlate`].

use anyhow::{Result, ensure};
use m3_quant::moments::{RUN, triangle};
use m3_quant::{DType, Tensor};

use super::{Bench, Case, F32_DB, NormKind, agree, identical};
use crate::ops::{Activate, Blend, Correlate, Embed, Function, Gate, Gather, Increment, Lookup, Normalize, Record};
use crate::{Program, Workload};

fn normalize(bench: &Bench, kind: NormKind, width: usize) -> Result<f64> {
    let input: Vec<f32> = bench.noise(3 * width, 0.5).into_iter().map(|value| value + 2.0).collect();
    let ((norm, naive), output) = (bench.norm(kind, width)?, bench.output(3, width, 1)?);
    let op = Normalize { input: bench.guarded(&input, width, 3)?.view, norm, output: output.view.clone() };
    bench.run(Workload::Step, op)?;
    agree(&input.chunks(width).flat_map(|row| naive.apply(row)).collect::<Vec<_>>(), &bench.collect(&output)?, F32_DB)
}

/// GELU in place, and ELU into another buffer.
fn activate(bench: &Bench, function: Function) -> Result<f64> {
    let (rows, cols) = (3, 301);
    let mut input = bench.noise(rows * cols, 2.0);
    input[..6].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -1e20, -40.0, 0.0]);
    let source = bench.guarded(&input, cols, 2)?;
    let apart = (function == Function::Elu).then(|| bench.output(rows, cols, 1)).transpose()?;
    let output = apart.as_ref().unwrap_or(&source);
    bench.run(Workload::Bulk, Activate { input: source.view.clone(), function, output: output.view.clone() })?;

    let naive = |&x: &f32| match (function, f64::from(x)) {
        (Function::Elu, x) => x.max(0.0) + x.min(0.0).exp_m1(),
        (Function::Gelu, ..-10.0) => 0.0,
        // The density's integral from 0, by the midpoint rule.
        (Function::Gelu, x) => {
            let heights = (0..1000).map(|step| (-0.5 * ((f64::from(step) + 0.5) * x / 1000.0).powi(2)).exp());
            x * (0.5 + heights.sum::<f64>() * x / 1000.0 / std::f64::consts::TAU.sqrt())
        }
    };
    let found = bench.collect(output)?;
    ensure!(!found[..3].iter().any(|value| value.is_finite()), "it hides a value that is not finite");
    agree(&Vec::from_iter(input[3..].iter().map(naive)), &found[3..], F32_DB)
}

/// Of the two halves of one buffer.
fn gate(bench: &Bench) -> Result<f64> {
    let (rows, cols) = (3, 300);
    let mut input = bench.noise(2 * rows * cols, 2.0);
    input[..4].copy_from_slice(&[f32::NAN, f32::INFINITY, -200.0, 0.0]);
    let (both, output) = (bench.guarded(&input, 2 * cols, 4)?.view, bench.output(rows, cols, 1)?);
    let op = Gate { gate: both.slice_cols(0..cols), up: both.slice_cols(cols..2 * cols), output: output.view.clone() };
    bench.run(Workload::Bulk, op)?;
    let naive = |(&gate, &up): (&f32, &f32)| f64::from(gate) * f64::from(up) / (1.0 + f64::from(-gate).exp());
    let expected = Vec::from_iter(input.chunks(2 * cols).flat_map(|row| row.iter().zip(&row[cols..])).map(naive));
    let found = bench.collect(&output)?;
    ensure!(!found[..2].iter().any(|value| value.is_finite()), "it hides a value that is not finite");
    agree(&expected[2..], &found[2..], F32_DB)
}

/// One table of each type, in one sum.
fn embed(bench: &Bench) -> Result<f64> {
    let (rows, width, terms) = (3, 512, DType::GGML.len());
    let indices: Vec<u32> = (0..rows * terms).map(|index| (index * 7 % 5) as u32).collect();
    let on_device = bench.device.upload(&indices, terms)?;
    let (mut expected, mut lookups) = (vec![0.0; rows * width], Vec::new());
    for (term, dtype) in DType::GGML.into_iter().enumerate() {
        let (tensor, first_row) = (Tensor::encode(dtype, &[7, width], &bench.noise(7 * width, 1.0)), term % 3);
        let values = tensor.to_f32();
        for (index, sum) in expected.iter_mut().enumerate() {
            let row = first_row + indices[index / width * terms + term] as usize;
            *sum += 0.25 * f64::from(values[row * width + index % width]);
        }
        lookups.push(Lookup { table: bench.device.table(tensor)?, first_row, indices: on_device.col(term) });
    }
    let output = bench.output(rows, width, 1)?;
    bench.run(Workload::Step, Embed { lookups, scale: 0.25, output: output.view.clone() })?;
    agree(&expected, &bench.collect(&output)?, F32_DB)
}

fn gather(bench: &Bench) -> Result<f64> {
    let (cols, rows) = (300, [4, 0, 4, 2]);
    let (values, output) = (bench.noise(5 * cols, 1.0), bench.output(rows.len(), cols, 1)?);
    let indices = bench.device.upload(&rows.map(|row| [9, row as u32]), 2)?.col(1);
    let op = Gather { input: bench.guarded(&values, cols, 3)?.view, indices, output: output.view.clone() };
    bench.run(Workload::Step, op)?;
    identical(&rows.map(|row| &values[row * cols..][..cols]).concat(), &bench.collect(&output)?, "gathering")
}

fn blend(bench: &Bench) -> Result<f64> {
    let (rows, cols, weights) = (5, 131, [0.5f32, -2.0, 3.0, 1.0, -0.25, 1.5, 0.75]);
    let values = weights.map(|_| bench.noise(rows * cols, 1.0));
    let views = (0..7).map(|term| bench.guarded(&values[term], cols, term)).collect::<Result<Vec<_>>>()?;
    let terms = views.iter().map(|term| term.view.clone()).collect();
    bench.run(
        Workload::Bulk,
        Blend { terms, weights: bench.device.upload(&weights, 7)?, output: views[1].view.clone() },
    )?;
    let sum = |index: usize| values.iter().zip(weights).map(|(term, weight)| f64::from(term[index] * weight)).sum();
    agree(&(0..rows * cols).map(sum).collect::<Vec<f64>>(), &bench.collect(&views[1])?, F32_DB)
}

/// One program, run several times with no word from the host, goes round the ring.
fn record(bench: &Bench) -> Result<f64> {
    let device = bench.device;
    let (steps, ring) = (device.upload(&[7u32, 0, 7, 2], 2)?, device.buffer(2, 6)?);
    let mut program = Program::new(Workload::Step);
    program.push(Record { input: steps.clone(), steps: steps.col(1), ring: ring.clone() });
    program.push(Increment { counters: steps.col(1) });
    let mut prepared = device.prepare(program)?;
    (0..4).try_for_each(|_| prepared.run())?;
    let found: Vec<u32> = device.read(&ring)?;
    ensure!(found == [7, 3, 7, 1, 7, 2, 7, 3, 7, 4, 7, 5], "the ring holds {found:?}");
    Ok(f64::INFINITY)
}

/// It adds to what is there, and leaves alone what a short last run does not reach.
fn correlate(bench: &Bench, rows: usize, cols: usize) -> Result<f64> {
    let width = triangle(cols.min(RUN));
    let (values, before) = (bench.noise(rows * cols, 1.0), bench.noise(cols.div_ceil(RUN) * width, 1.0));
    let sums = bench.guarded(&before, width, 1)?;
    bench.run(Workload::Step, Correlate { input: bench.guarded(&values, cols, 3)?.view, sums: sums.view.clone() })?;
    let mut expected = Vec::from_iter(before.into_iter().map(f64::from));
    for row in values.chunks(cols) {
        for (run, sums) in row.chunks(RUN).zip(expected.chunks_mut(width)) {
            let products = (0..run.len()).flat_map(|i| run[..=i].iter().map(move |other| run[i] * other));
            sums.iter_mut().zip(products).for_each(|(sum, product)| *sum += f64::from(product));
        }
    }
    agree(&expected, &bench.collect(&sums)?, F32_DB)
}

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("normalize: RMS", |bench| normalize(bench, NormKind::Rms, 4096)),
        Case::new("normalize: layer", |bench| normalize(bench, NormKind::Layer, 101)),
        Case::new("activate: GELU", |bench| activate(bench, Function::Gelu)),
        Case::new("activate: ELU", |bench| activate(bench, Function::Elu)),
        Case::new("gate", gate),
        Case::new("embed: every type", embed),
        Case::new("gather", gather),
        Case::new("blend: in place", blend),
        Case::new("record and increment", record),
        Case::new("correlate: a short last run", |bench| correlate(bench, 3, 301)),
        Case::new("correlate: many rows", |bench| correlate(bench, 259, 13)),
    ]
}
