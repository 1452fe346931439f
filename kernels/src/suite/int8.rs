//! [`Linear`] with q8_r matrices, whose input is rotated and rounded to 8 bits with one scale for each row.

use anyhow::{Result, ensure};
use m3_quant::{DType, Tensor};

use super::linear::{Fused, Layer, Residual, rows_are_independent};
use super::{Bench, Case, NormKind, Scope, agree, dot, widen};
use crate::ops::{Activation, Linear, Projection};
use crate::{Accuracy, Workload};

/// Rows of codes, as a tensor whose scales are all 1. Each has a peak of 127, so quantizing it again changes nothing.
fn with_unit_scales(mut codes: Vec<i8>, cols: usize) -> Result<Tensor> {
    codes.chunks_mut(cols).for_each(|row| row[5] = 127);
    let rows = codes.len() / cols;
    let scales = 1f32.to_le_bytes().repeat(rows);
    Tensor::rotated([rows, cols], bytemuck::cast_slice(&codes).to_vec().into(), scales.into())
}

/// The codes cover their whole range, so a kernel that saturates or misplaces one cannot pass.
fn sums_are_exact(bench: &Bench, [rows, inputs, outputs]: [usize; 3]) -> Result<f64> {
    let codes = |len| Vec::from_iter(bench.noise(len, 100.0).into_iter().map(|value| (value as i8).max(-127)));
    let mut weights = codes(outputs * inputs);
    weights[..4].fill(-128);
    let (input, weights) = (with_unit_scales(codes(rows * inputs), inputs)?, with_unit_scales(weights, inputs)?);
    let mut expected = Vec::new();
    for row in input.bytes().chunks(inputs) {
        let product = |(&a, &b): (&u8, &u8)| i32::from(a as i8) * i32::from(b as i8);
        let sum = |weights| row.iter().zip(weights).map(product).sum::<i32>() as f32;
        expected.extend(weights.bytes().chunks(inputs).map(sum));
    }

    let projection = Projection { matrix: bench.device.int8_matrix(weights)?, bias: None };
    let (input, output) = (bench.guarded(&input.to_f32(), inputs, 1)?, bench.output(rows, outputs, 1)?);
    bench.run(Workload::Bulk, Linear::new(&input.view, [&projection], &output.view))?;
    let wrong = bench.collect(&output)?.iter().zip(&expected).filter(|(found, expected)| found != expected).count();
    ensure!(wrong == 0, "{wrong} of {} sums are not exact", expected.len());
    Ok(f64::INFINITY)
}

/// Against the weights as they were before they were quantized. Without the rotation this would lose 10 dB.
fn outliers(bench: &Bench) -> Result<f64> {
    let (rows, inputs, outputs) = (9, 2048, 40);
    let (mut input, weights) = (bench.noise(rows * inputs, 1.0), bench.noise(outputs * inputs, 0.02));
    for row in input.chunks_mut(inputs) {
        [77, 1200, 1201].into_iter().for_each(|col| row[col] = 100.0 * row[col].signum());
    }
    let products = |row| weights.chunks(inputs).map(move |weights| dot(&widen(row), weights));
    let expected = Vec::from_iter(input.chunks(inputs).flat_map(products));

    let matrix = bench.device.int8_matrix(Tensor::from_f32(&[outputs, inputs], &weights))?;
    let (input, output) = (bench.device.upload(&input, inputs)?, bench.output(rows, outputs, 0)?);
    bench.run(Workload::Bulk, Linear::new(&input, [&Projection { matrix, bias: None }], &output.view))?;
    agree(&expected, &bench.collect(&output)?, Accuracy::ROTATED_DB)
}

pub fn cases(scope: Scope) -> Vec<Case> {
    use DType::Q8R;
    let mut shapes = vec![[70, 768, 67], [3, 96, 5], [17, 576, 130]];
    shapes.extend((scope == Scope::Full).then_some([2, 8192, 260]));
    let exact = |shape| Case::new(format!("int8 {shape:?}: exact sums"), move |bench| sums_are_exact(bench, shape));
    let mut cases = Vec::from_iter(shapes.into_iter().map(exact));
    cases.push(Case::new("int8: outliers of 100 times", outliers));

    let layer = |rows, inputs, matrices: &[(DType, usize)]| Layer::new(Workload::Bulk, rows, inputs, matrices);
    // A GPU has a kernel for each of these heights.
    for rows in [72, 88, 96, 120] {
        let gate = Layer { bias: true, activation: Activation::SwiGlu, ..layer(rows, 768, &[(Q8R, 36); 2]) };
        let down = Layer { bias: true, residual: Residual::InPlace, ..layer(rows, 512, &[(Q8R, 33)]) };
        cases.extend([Layer { norm: Some(NormKind::Layer), ..gate }.case("norm, SwiGLU"), down.case("residual")]);
    }
    let uneven = layer(5, 1088, &[(Q8R, 40), (Q8R, 1), (Q8R, 270)]);
    let faint: fn(&mut [f32], &mut [f32]) = |input, _| {
        input.iter_mut().for_each(|value| *value *= 1e-3);
        input[..32].fill(0.0);
    };
    cases.extend([
        Layer { norm: Some(NormKind::Rms), ..uneven }.case("uneven widths"),
        Layer { residual: Residual::Rows(2), margin: 1, ..layer(6, 96, &[(Q8R, 33)]) }.case("repeated residual"),
        Layer { adjust: faint, ..layer(4, 32, &[(Q8R, 70)]) }.case("small and zero activations"),
        Case::new("int8: rows are independent", |bench| {
            rows_are_independent(bench, Workload::Bulk, Q8R, Fused::Gate, &[120, 96, 88, 2])
        }),
    ]);
    cases
}
