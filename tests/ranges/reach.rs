//! That the model's values really are what it is for.
//!
//! The ranges are those of one second of the released model's music, as vllm.cpp recorded them from diffusers in
//! `tests/parity/goldens/minimax_music3_oracle/manifest.json`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use m3_kernels::ops::Normalize;
use m3_runtime::music3::Trace;
use m3_test_support::common::traced;
use m3_test_support::watch::{run_alone, values, watched};

use crate::model::{WIDTH, weights};
use crate::{engine, exact, request};

const LARGEST_F16: f32 = 65_504.0;

/// All the rows that went into one matrix's products.
#[derive(Default)]
struct Inputs {
    before_norm: Vec<f32>,
    /// What the weights multiply.
    operands: Vec<f32>,
}

/// An exact song's seams, and the inputs of each product by the name of its first matrix.
fn observe(spec: &str) -> (Trace, BTreeMap<String, Inputs>) {
    let seen = Arc::new(Mutex::new(BTreeMap::<String, Inputs>::new()));
    let exact = exact();
    let device = watched(&exact.clone(), {
        let seen = seen.clone();
        move |product, workload| {
            let Some(name) = &product.projections[0].matrix.name else { return Ok(()) };
            let mut operands = product.input.clone();
            if let Some(norm) = product.norm.clone() {
                operands = exact.buffer(operands.rows, operands.cols)?;
                let output = operands.clone();
                run_alone(&exact, Normalize { input: product.input.clone(), norm, output }, workload)?;
            }
            let mut seen = seen.lock().unwrap();
            let inputs = seen.entry(name.to_string()).or_default();
            inputs.before_norm.extend(values(&exact, &product.input)?);
            inputs.operands.extend(values(&exact, &operands)?);
            Ok(())
        }
    });
    let trace = traced(&mut engine(weights(spec), device), &request(), None);
    (trace, std::mem::take(&mut seen.lock().unwrap()))
}

fn range(values: &[f32]) -> [f32; 2] {
    assert!(values.iter().all(|value| value.is_finite()));
    [f32::min, f32::max].map(|pick| values.iter().copied().reduce(pick).unwrap())
}

fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values[values.len() / 2]
}

/// Each end is reached, and by no more than twice.
fn assert_reaches(name: &str, values: &[f32], real: [f32; 2]) {
    let ours = range(values);
    println!("{name}: {ours:.1?}");
    for (ours, real) in ours.into_iter().zip(real) {
        assert!((1.0..2.0).contains(&(ours / real)), "{name}: {ours}, where the released model has {real}");
    }
}

#[test]
fn the_seams_reach_the_released_models_ranges() {
    for spec in ["f32", "q4_0"] {
        let (trace, inputs) = observe(spec);
        assert_reaches("hidden states", trace.seams["frame_hiddens"].floats(), [-81.0, 46.25]);
        assert_reaches("condition", &inputs["transformer/preprocess_conv.weight"].operands, [-8.125, 5.0625]);
        assert_reaches("latents", trace.seams["latents.0"].floats(), [-4.83, 14.61]);

        // A single step adds the guided velocity to the noise.
        let mut one_step = request();
        one_step.settings.steps = 1;
        let seams = traced(&mut engine(weights(spec), exact()), &one_step, None).seams;
        let pairs = seams["latents.0"].floats().iter().zip(seams["noise.0"].floats());
        assert_reaches("velocities", &Vec::from_iter(pairs.map(|(latent, noise)| latent - noise)), [-6.06, 16.84]);
    }
}

#[test]
fn every_product_of_a_block_has_outlier_channels() {
    let (_, inputs) = observe("q4_0");
    let of_blocks =
        Vec::from_iter(inputs.iter().filter(|(name, _)| name.contains("layers") || name.contains("blocks")));
    assert_eq!(of_blocks.len(), 4 * 5);
    for (name, Inputs { operands, .. }) in of_blocks {
        // Medians, so that one massive token cannot stand in for them.
        let size = |channel| median(operands.iter().skip(channel).step_by(WIDTH).map(|value| value.abs()).collect());
        let sizes = Vec::from_iter((0..WIDTH).map(size));
        let ratio = range(&sizes)[1] / median(sizes);
        println!("{name}: {ratio:.0}");
        assert!(ratio > 7.0, "{name}: the largest channel is only {ratio} times the median one");
    }
}

#[test]
fn one_token_is_beyond_f16_in_an_mlp_and_in_the_residual_stream() {
    for spec in ["f32", "q4_0"] {
        let (_, inputs) = observe(spec);
        for name in [
            "language_model/model.layers.0.mlp.down_proj.weight",
            "language_model/model.layers.1.self_attn.q_proj.weight",
            "transformer/transformer_blocks.0.ff_out.weight",
            "transformer/transformer_blocks.1.attn.to_q.weight",
        ] {
            let peaks = Vec::from_iter(inputs[name].before_norm.chunks(WIDTH).map(|row| range(row)[1]));
            let highest = range(&peaks)[1];
            println!("{name}: {highest:.0}");
            assert!(highest > LARGEST_F16 && median(peaks) < 100.0, "{name}: {highest}");
        }
    }
}
