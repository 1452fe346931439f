//! The ops that take one cheap pass over a few rows.

use m3_quant::Tensor;
use m3_quant::moments::{RUN, triangle};
use rayon::prelude::*;

use super::buffer::{Input, Output, row_norm, vector};
use super::simd::Simd;
use super::{linear, math};
use crate::ops::{Activate, Blend, Correlate, Embed, Function, Gate, Gather, Increment, Normalize, Record};

pub fn normalize<S: Simd>(simd: S, op: &Normalize) {
    let (input, norm) = (Input::new(&op.input), row_norm(&op.norm));
    for (row, output) in Output::new(&op.output).rows().enumerate() {
        linear::normalize(simd, Some(&norm), input.row(row), output);
    }
}

pub fn activate<S: Simd>(simd: S, op: &Activate) {
    let (input, mut output) = ((op.input != op.output).then(|| Input::new(&op.input)), Output::new(&op.output));
    Vec::from_iter(output.rows()).into_par_iter().enumerate().with_min_len(64).for_each(|(row, values)| {
        input.iter().for_each(|input| values.copy_from_slice(input.row(row)));
        simd.run(
            #[inline(always)]
            || {
                for x in values {
                    *x = if op.function == Function::Gelu { math::gelu(simd, *x) } else { math::elu(simd, *x) };
                }
            },
        )
    });
}

pub fn gate<S: Simd>(simd: S, op: &Gate) {
    let (gate, up, mut output) = (Input::new(&op.gate), Input::new(&op.up), Output::new(&op.output));
    Vec::from_iter(output.rows()).into_par_iter().enumerate().with_min_len(64).for_each(|(row, values)| {
        simd.run(
            #[inline(always)]
            || {
                for ((value, &gate), up) in values.iter_mut().zip(gate.row(row)).zip(up.row(row)) {
                    *value = math::silu(simd, gate) * up;
                }
            },
        )
    });
}

pub fn embed(op: &Embed) {
    let mut decoded = vec![0.0; op.output.cols];
    for (row, output) in Output::new(&op.output).rows().enumerate() {
        output.fill(0.0);
        for lookup in &op.lookups {
            let index = lookup.first_row + Input::new(&lookup.indices).integer(row) as usize;
            let entry = lookup.table.handle.get::<Tensor>().slice_rows(index..index + 1);
            entry.dtype().dequantize(entry.bytes(), &mut decoded);
            math::add(output, &decoded);
        }
        output.iter_mut().for_each(|value| *value *= op.scale);
    }
}

pub fn gather(op: &Gather) {
    let (input, indices) = (Input::new(&op.input), Input::new(&op.indices));
    for (row, output) in Output::new(&op.output).rows().enumerate() {
        output.copy_from_slice(input.row(indices.integer(row) as usize));
    }
}

pub fn blend(op: &Blend) {
    let weights = vector(&op.weights);
    let terms: Vec<_> = op.terms.iter().map(|term| (*term != op.output).then(|| Input::new(term))).collect();
    let mut sums = vec![0.0; op.output.cols];
    for (row, output) in Output::new(&op.output).rows().enumerate() {
        sums.fill(0.0);
        for (term, weight) in terms.iter().zip(&weights) {
            let values = term.as_ref().map_or(&*output, |term| term.row(row));
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
        output.copy_from_slice(&sums);
    }
}

pub fn record(op: &Record) {
    let (input, steps, width) = (Input::new(&op.input), Input::new(&op.steps), op.input.cols);
    for (row, ring) in Output::new(&op.ring).rows().enumerate() {
        let slot = steps.integer(row) as usize % (ring.len() / width);
        ring[slot * width..][..width].copy_from_slice(input.row(row));
    }
}

pub fn increment(op: &Increment) {
    for counter in Output::new(&op.counters).rows() {
        counter[0] = f32::from_bits(counter[0].to_bits().wrapping_add(1));
    }
}

pub fn correlate<S: Simd>(simd: S, op: &Correlate) {
    /// The rows that go into each pass over the sums.
    const ROWS: usize = 8;
    let (input, mut output, zeros) = (Input::new(&op.input), Output::new(&op.sums), [0.0; RUN]);
    Vec::from_iter(output.rows()).into_par_iter().enumerate().for_each(|(run, sums)| {
        let cols = run * RUN..op.input.cols.min((run + 1) * RUN);
        for first in (0..op.input.rows).step_by(ROWS) {
            let row = |row| if row < op.input.rows { &input.row(row)[cols.clone()] } else { &zeros[..cols.len()] };
            let rows: [_; ROWS] = std::array::from_fn(|index| row(first + index));
            simd.run(
                #[inline(always)]
                || {
                    for i in 0..cols.len() {
                        let (factors, rows) = (rows.map(|row| row[i]), rows.map(|row| &row[..i + 1]));
                        for (j, sum) in sums[triangle(i)..][..i + 1].iter_mut().enumerate() {
                            *sum += (0..ROWS).map(|row| factors[row] * rows[row][j]).sum::<f32>();
                        }
                    }
                },
            );
        }
    });
}
