//! HuBERT, in its base form: convolutions over a 16 kHz waveform, then a post-norm transformer.
//!
//! It runs once for a clip, so each layer is loaded, run and dropped in turn.

use anyhow::Result;
use m3_kernels::ops::{Activate, Attention, Blend, Function, Linear, Normalize, Span};
use m3_kernels::{Program, View};
use m3_model::higgs::Hubert;

use super::conv::{Convolution, Geometry};
use super::{Loader, once};

const EPS: f32 = 1e-5;

fn gelu(program: &mut Program, x: &View) {
    program.push(Activate { input: x.clone(), function: Function::Gelu, output: x.clone() });
}

/// The mean of the transformer's input and of each layer's output, `[steps, hidden]`.
pub fn mean_state(model: &Loader, config: &Hubert, samples: &[f32]) -> Result<View> {
    let Hubert { hidden_size: hidden, intermediate_size: inner, num_attention_heads: heads, .. } = *config;
    let (device, encoder) = (model.device, model.at("encoder"));
    let features = extract(&model.at("feature_extractor.conv_layers"), samples)?;
    let buffer = |width| device.buffer(features.rows, width);
    let (x, y, mean) = (buffer(hidden)?, buffer(hidden)?, buffer(hidden)?);
    let weights = device.upload(&[1.0, 1.0 / (config.num_hidden_layers + 1) as f32], 2)?;
    let add_to_mean = Blend { terms: vec![mean.clone(), x.clone()], weights, output: mean.clone() };
    let normalize = |module: &Loader, name| {
        anyhow::Ok(Normalize { input: y.clone(), norm: module.layer_norm(name, EPS)?, output: x.clone() })
    };

    once(device, |program| {
        let module = model.at("feature_projection");
        let projection = module.biased_linear("projection")?;
        let norm = module.layer_norm("layer_norm", EPS)?;
        program.push(Linear::new(&features, [&projection], &x).norm(&norm));
        // Its taps are even, so it would give one row more than is taken.
        positional(&encoder.at("pos_conv_embed.conv"), config)?.forward(program, &x, 0, None, &y);
        gelu(program, &y);
        let weights = device.upload(&[1.0f32; 2], 2)?;
        program.push(Blend { terms: vec![x.clone(), y.clone()], weights, output: y.clone() });
        program.push(normalize(&encoder, "layer_norm")?);
        program.push(add_to_mean.clone());
        Ok(())
    })?;

    let (qkv, attended, wide) = (buffer(3 * hidden)?, buffer(hidden)?, buffer(inner)?);
    let attention = Attention {
        qkv: qkv.clone(),
        qk_norm: None,
        rope: None,
        cache: device.cache(x.rows, heads, hidden / heads, false)?,
        spans: device.upload(&[Span::own(0, 0)], Span::WORDS)?,
        causal: false,
        output: attended.clone(),
        transient: false,
    };
    for layer in (0..config.num_hidden_layers).map(|index| encoder.at("layers").at(index)) {
        once(device, |program| {
            let project = |name| layer.at("attention").biased_linear(name);
            program.push(Linear::new(&x, &[project("q_proj")?, project("k_proj")?, project("v_proj")?], &qkv));
            program.push(attention.clone());
            program.push(Linear::new(&attended, &[project("out_proj")?], &y).plus(&x));
            program.push(normalize(&layer, "layer_norm")?);
            let mlp = layer.at("feed_forward");
            program.push(Linear::new(&x, &[mlp.biased_linear("intermediate_dense")?], &wide));
            gelu(program, &wide);
            program.push(Linear::new(&wide, &[mlp.biased_linear("output_dense")?], &y).plus(&x));
            program.push(normalize(&layer, "final_layer_norm")?);
            program.push(add_to_mean.clone());
            Ok(())
        })?;
    }
    Ok(mean)
}

fn extract(layers: &Loader, samples: &[f32]) -> Result<View> {
    let mut x = layers.device.upload(samples, 1)?;
    for (index, [_, stride]) in Hubert::CONVS.into_iter().enumerate() {
        let layer = layers.at(index);
        let strided = |plain| Geometry { stride, padding: 0, ..plain };
        let conv = match index {
            0 => normed_over_time(&layer, strided(Geometry::of(layer.tensor("conv.weight")?.shape())), samples)?,
            _ => Convolution::load_as(&layer.at("conv"), strided)?,
        };
        x = once(layers.device, |program| conv.apply(layers.device, program, &x).inspect(|y| gelu(program, y)))?;
    }
    Ok(x)
}

/// The first convolution, with the norm of each channel over the whole clip folded in. A channel's mean and variance
/// follow from those of the few samples under the filter, so the norm needs no pass of its own.
fn normed_over_time(layer: &Loader, geometry: Geometry, samples: &[f32]) -> Result<Convolution> {
    let Geometry { taps, stride, .. } = geometry;
    let (mut means, mut products) = (vec![0.0; taps], vec![0.0; taps * taps]);
    let share = 1.0 / geometry.output_rows(samples.len()) as f64;
    for window in samples.windows(taps).step_by(stride) {
        for ((mean, products), &sample) in means.iter_mut().zip(products.chunks_mut(taps)).zip(window) {
            let sample = share * f64::from(sample);
            *mean += sample;
            products.iter_mut().zip(window).for_each(|(sum, &other)| *sum += sample * f64::from(other));
        }
    }

    let vector = |name| anyhow::Ok(layer.at("layer_norm").tensor(name)?.to_f32());
    let (mut weight, mut bias) = (layer.tensor("conv.weight")?.to_f32(), vector("bias")?);
    for ((filter, bias), gain) in weight.chunks_mut(taps).zip(&mut bias).zip(vector("weight")?) {
        let dot = |values: &[f64]| values.iter().zip(&*filter).map(|(value, &tap)| value * f64::from(tap)).sum::<f64>();
        let (mean, square) = (dot(&means), dot(&Vec::from_iter(products.chunks(taps).map(dot))));
        let scale = f64::from(gain) / (square - mean * mean + f64::from(EPS)).sqrt();
        filter.iter_mut().for_each(|tap| *tap *= scale as f32);
        *bias -= (mean * scale) as f32;
    }
    Convolution::new(layer.device, geometry, &bias, || weight)
}

/// Its weight norm is over each tap, where others' is over each output.
fn positional(conv: &Loader, config: &Hubert) -> Result<Convolution> {
    let (hidden, taps) = (config.hidden_size, config.num_conv_pos_embeddings);
    let geometry = Geometry { groups: config.num_conv_pos_embedding_groups, ..Geometry::new(hidden, hidden, taps) };
    let (direction, gains) = (conv.tensor("weight_v")?, conv.tensor("weight_g")?);
    Convolution::new(conv.device, geometry, &conv.tensor("bias")?.to_f32(), || {
        let (mut weight, mut squares) = (direction.to_f32(), vec![0.0; taps]);
        for filter in weight.chunks(taps) {
            squares.iter_mut().zip(filter).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
        }
        let scales = Vec::from_iter(gains.to_f32().iter().zip(squares).map(|(gain, sum)| gain / sum.sqrt() as f32));
        weight.iter_mut().zip(scales.iter().cycle()).for_each(|(value, scale)| *value *= scale);
        weight
    })
}
