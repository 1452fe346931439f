//! What every format promises, on every instruction set.

use super::read_f16;
use super::unpack::{RUN, Run, Scales, Unpack};
use crate::lanes::Isa;
use crate::{DType, with_format};

/// Bell-shaped values, with a spread that changes from group to group.
fn sample(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len)
        .map(|i| ((0..6).map(|_| random.f32()).sum::<f32>() - 3.0) * 0.02 * (1.0 + (i / 32 % 3) as f32 / 4.0))
        .collect()
}

fn encode(dtype: DType, isa: Isa, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    let mut bytes = vec![0xAA; dtype.row_bytes(values.len())];
    dtype.quantize_on(isa, values, importance, &mut bytes);
    bytes
}

fn round_trip(dtype: DType, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let mut decoded = vec![f32::NAN; values.len()];
    dtype.dequantize(&encode(dtype, Isa::chosen(), values, importance), &mut decoded);
    decoded
}

/// Weighted RMS error over weighted RMS value.
fn relative_error(values: &[f32], decoded: &[f32], weights: &[f32]) -> f64 {
    let energy = |term: &dyn Fn(usize) -> f32| -> f64 {
        (0..values.len()).map(|i| f64::from(term(i)).powi(2) * f64::from(weights[i % weights.len()])).sum()
    };
    (energy(&|i| values[i] - decoded[i]) / energy(&|i| values[i])).sqrt()
}

fn quantized_types() -> impl Iterator<Item = DType> {
    DType::GGML.into_iter().filter(|dtype| dtype.is_quantized())
}

/// The lower bound catches a type that is secretly stored as a wider one.
#[test]
fn each_type_has_the_error_of_its_width() {
    let values = sample(1 << 16, 1);
    let expected = [0.0, 0.00021, 0.00166, 0.0047, 0.0161, 0.0335, 0.0386, 0.0680, 0.0788];
    for (dtype, expected) in DType::GGML.into_iter().zip(expected) {
        let error = relative_error(&values, &round_trip(dtype, &values, None), &[1.0]);
        assert!((0.9 * expected..=1.03 * expected).contains(&error), "{dtype}: {error}");
    }
}

#[test]
fn q4_0_keeps_the_gain_of_its_weights() {
    let values = sample(1 << 16, 7);
    let dot = |other: &[f32]| values.iter().zip(other).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let gain = dot(&round_trip(DType::Q4_0, &values, None)) / dot(&values);
    assert!((gain - 1.0).abs() < 1e-3, "{gain}");
}

#[test]
fn bytes_are_the_same_on_every_instruction_set_and_however_the_values_are_split() {
    let mut values = sample(256 * 35, 2);
    for (block, gain) in values.chunks_mut(256).zip([0.0, 1e-38, 1e-12, 1e-5, 1e4, 1e30]) {
        block.iter_mut().for_each(|value| *value *= gain);
    }
    let importance: Vec<f32> = sample(256, 3).iter().map(|value| value * value).collect();
    for dtype in quantized_types() {
        for importance in [None, Some(&importance[..])] {
            let whole = encode(dtype, Isa::chosen(), &values, importance);
            let decoded = round_trip(dtype, &values, importance);
            for (name, isa) in Isa::available() {
                let rows: Vec<u8> = values.chunks(256).flat_map(|row| encode(dtype, isa, row, importance)).collect();
                assert!(rows == whole, "{dtype} encodes differently on {name}");
                let mut again = vec![f32::NAN; values.len()];
                dtype.dequantize_on(isa, &whole, &mut again);
                assert!(again == decoded, "{dtype} decodes differently on {name}");
            }
        }
    }
}

#[test]
fn zero_tiny_and_huge_blocks_stay_finite_and_no_worse_than_zero() {
    for dtype in quantized_types() {
        assert_eq!(round_trip(dtype, &[0.0; 256], None), [0.0; 256], "{dtype}");
        for exponent in -40..=38 {
            let values: Vec<f32> = sample(256, 4).iter().map(|value| value * 10f64.powi(exponent) as f32).collect();
            let error = relative_error(&values, &round_trip(dtype, &values, None), &[1.0]);
            let bound = if (-1..=6).contains(&exponent) { 0.1 } else { 1.0 };
            assert!(error <= bound, "{dtype} at 1e{exponent}: {error}");
        }
        let extremes = [f32::MAX, f32::MIN, f32::INFINITY, f32::NAN].repeat(64);
        assert!(round_trip(dtype, &extremes, None).iter().all(|value| value.is_finite()), "{dtype}");
    }
}

#[test]
fn constant_one_sided_and_spiky_blocks_are_kept() {
    let positive: Vec<f32> = sample(256, 5).iter().map(|value| value + 1.0).collect();
    let negative: Vec<f32> = positive.iter().map(|value| -value).collect();
    let spike: Vec<f32> = (0..256).map(|i| if i == 77 { -3.0 } else { 0.0 }).collect();
    for dtype in quantized_types() {
        // In q5_k the zeros beside the spike are a difference of two rounded scales. ggml's error is 0.0023543.
        let spiky = if dtype == DType::Q5K { 0.002355 } else { 0.002 };
        for (values, bound) in
            [(&vec![0.7; 256], 0.002), (&vec![-0.7; 256], 0.002), (&spike, spiky), (&positive, 0.03), (&negative, 0.03)]
        {
            let error = relative_error(values, &round_trip(dtype, values, None), &[1.0]);
            assert!(error < bound, "{dtype}, from {}: {error}", values[0]);
        }
    }
}

#[test]
fn importance_moves_error_away_from_the_columns_that_matter() {
    let values = sample(768 * 32, 6);
    let importance: Vec<f32> = (0..768).map(|column| if column % 7 == 0 { 100.0 } else { 1.0 }).collect();
    for dtype in quantized_types() {
        let error = |given, judged| relative_error(&values, &round_trip(dtype, &values, given), judged);
        assert!(error(Some(&importance), &importance) < 0.9 * error(None, &importance), "{dtype}");
        assert!(error(Some(&[0.0; 768]), &[1.0]) < 1.01 * error(None, &[1.0]), "{dtype} with zero importance");
    }
}

/// The vectors are random blocks and what Python's `gguf` made of them (`tools/make_convert_fixtures.py`).
#[test]
fn blocks_decode_as_in_ggml() {
    for dtype in quantized_types() {
        let vector = std::fs::read(format!("{}/tests/blocks/{dtype}.bin", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (blocks, expected) = vector.split_at(dtype.row_bytes(512));
        let mut decoded = [f32::NAN; 512];
        dtype.dequantize(blocks, &mut decoded);
        assert_eq!(bytemuck::cast_slice::<f32, u8>(&decoded), expected, "{dtype}");
    }
}

/// A block's values, by the formulas of [`Scales`].
fn from_runs<F: Unpack>(block: &[u8]) -> Vec<f32> {
    let d = read_f16(&block[F::D_AT..]);
    let signed =
        |code: u8| if F::BITS == 8 { f32::from(code as i8) } else { f32::from(code) - (1 << (F::BITS - 1)) as f32 };
    let value = |index: usize| {
        let Run(codes, scales) = F::run(block, index / RUN);
        let code = codes[index % RUN];
        match F::SCALES {
            Scales::Block => d * signed(code),
            Scales::ScaleAndMin => {
                d * f32::from(scales[0]) * f32::from(code) - read_f16(&block[F::D_AT + 2..]) * f32::from(scales[1])
            }
            Scales::Halves => d * f32::from(scales[index % RUN / 16] as i8) * signed(code),
        }
    };
    (0..F::RUNS * RUN).map(value).collect()
}

#[test]
fn unpacked_runs_hold_the_values_that_decoding_gives() {
    let values = sample(1024, 8);
    for dtype in quantized_types() {
        let bytes = encode(dtype, Isa::chosen(), &values, None);
        let unpacked = bytes.chunks(dtype.block_bytes()).flat_map(|block| with_format!(dtype, from_runs(block)));
        assert_eq!(Vec::from_iter(unpacked), round_trip(dtype, &values, None), "{dtype}");
    }
}
