use super::*;
use crate::moments::{self, triangle};

const COLS: usize = 2 * RUN;
const TYPES: [DType; 6] = [DType::Q8_0, DType::Q6K, DType::Q5K, DType::Q5_0, DType::Q4K, DType::Q4_0];

fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..len).map(|_| (0..4).map(|_| random.f32() - 0.5).sum::<f32>()))
}

/// Rows that mix twelve sources, over a little noise. The `mixing` decides how the columns go together.
fn inputs(mixing: u64, seed: u64, rows: usize) -> Vec<f32> {
    let (mixing, sources) = (noise(mixing, 12 * COLS), noise(seed, 12 * rows));
    let mut values = noise(seed + 1, rows * COLS);
    for (row, sources) in values.chunks_mut(COLS).zip(sources.chunks(12)) {
        for (value, mixing) in row.iter_mut().zip(mixing.chunks(12)) {
            *value = 0.2 * *value + mixing.iter().zip(sources).map(|(a, b)| a * b).sum::<f32>();
        }
    }
    values
}

fn moments_of(inputs: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; moments::len(COLS)];
    for row in inputs.chunks(COLS) {
        for (sums, run) in sums.chunks_mut(triangle(RUN)).zip(row.chunks(RUN)) {
            for (i, x) in run.iter().enumerate() {
                sums[triangle(i)..].iter_mut().zip(&run[..=i]).for_each(|(sum, y)| *sum += x * y);
            }
        }
    }
    sums
}

fn factors_of(inputs: &[f32]) -> Vec<Factor> {
    moments::runs(&moments_of(inputs)).map(|run| Factor::new(run, (inputs.len() / COLS) as f64).unwrap()).collect()
}

fn blocks(dtype: DType, isa: Isa, weights: &[f32], factors: &[Factor]) -> Vec<u8> {
    let mut bytes = vec![0xaa; dtype.row_bytes(weights.len())];
    dtype.feed_back_on(isa, weights, factors, &mut bytes);
    bytes
}

/// The squared error in the outputs for `inputs`, with feedback, as a share of that with the plain quantizer.
fn error_ratio(dtype: DType, factors: &[Factor], inputs: &[f32]) -> f32 {
    let weights = noise(7, 19 * COLS);
    let mut plain = vec![0; dtype.row_bytes(weights.len())];
    dtype.quantize(&weights, None, &mut plain);
    let error = |bytes: &[u8]| {
        let mut errors = weights.clone();
        dtype.dequantize(bytes, &mut errors);
        errors.iter_mut().zip(&weights).for_each(|(error, weight)| *error -= weight);
        let output = |errors: &[f32], row: &[f32]| errors.iter().zip(row).map(|(e, x)| e * x).sum::<f32>().powi(2);
        errors.chunks(COLS).flat_map(|errors| inputs.chunks(COLS).map(|row| output(errors, row))).sum::<f32>()
    };
    error(&blocks(dtype, Isa::chosen(), &weights, factors)) / error(&plain)
}

#[test]
fn every_type_loses_far_less_on_new_inputs_of_the_same_kind() {
    let factors = factors_of(&inputs(1, 10, 2048));
    // The polish alone, with no feedback, is above each of these.
    for (dtype, bound) in TYPES.into_iter().zip([0.03, 0.036, 0.036, 0.026, 0.034, 0.031]) {
        let ratio = error_ratio(dtype, &factors, &inputs(1, 20, 64));
        assert!(ratio < bound, "{dtype}: {ratio}");
    }
}

#[test]
fn wrong_or_scant_moments_do_little_harm() {
    let (actual, one_row) = (inputs(1, 20, 64), inputs(1, 10, 1));
    let mut half_dead = inputs(1, 10, 512);
    half_dead.iter_mut().step_by(2).for_each(|value| *value = 0.0);
    for (what, seen, bound) in [
        ("another model's", inputs(2, 10, 2048), 2.0),
        ("one sample", one_row, 1.3),
        ("dead columns", half_dead, 2.0),
        ("all dead", vec![0.0; 8 * COLS], 1.1),
    ] {
        let ratio = error_ratio(DType::Q4_0, &factors_of(&seen), &actual);
        assert!(ratio < bound, "{what}: {ratio}");
    }
}

#[test]
fn a_row_has_the_same_bytes_on_every_cpu_and_beside_any_others() {
    let (factors, weights) = (factors_of(&inputs(1, 10, 300)), noise(3, 19 * COLS));
    for dtype in TYPES {
        let whole = blocks(dtype, Isa::chosen(), &weights, &factors);
        for (name, isa) in Isa::available() {
            let some = blocks(dtype, isa, &weights[13 * COLS..], &factors);
            assert!(some == whole[dtype.row_bytes(13 * COLS)..], "{dtype} on {name}");
        }
    }
}

#[test]
fn extreme_rows_decode_to_finite_values_and_zeros_stay_zeros() {
    let factors = factors_of(&inputs(1, 10, 300));
    let scaled = |gain: f32| Vec::from_iter(noise(3, COLS).into_iter().map(|value| value * gain));
    let weights = [0.0, 1e-30, 1e-6, 1e6, 1e30].map(scaled).concat();
    for dtype in TYPES {
        let mut decoded = weights.clone();
        dtype.dequantize(&blocks(dtype, Isa::chosen(), &weights, &factors), &mut decoded);
        assert!(decoded.iter().all(|value| value.is_finite()) && decoded[..COLS] == [0.0; COLS], "{dtype}");
    }
}

#[test]
fn moments_that_no_inputs_have_are_refused() {
    assert!(Factor::new(&[1.0, 0.5, 1.0], 1e6).is_some());
    assert!(Factor::new(&[1.0, 2.0, 1.0], 1e6).is_none());
}
