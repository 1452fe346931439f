//! A DAC-style decoder: from latents to one channel of audio, before its final tanh.
//!
//! Signals are `[time, channels]`. Each layer computes only the span of time that the wanted samples depend on.

use std::ops::Range;

use anyhow::Result;
use m3_kernels::ops::Conv;
use m3_kernels::{Device, Filter, Program, View};
use m3_quant::config::Vocoder;

use super::Loader;

const TAPS: usize = 7;
const DILATIONS: [usize; 3] = [1, 3, 9];

/// A Snake, or none, and the convolution after it.
struct Layer {
    snake: Option<View>,
    filter: Filter,
    bias: View,
    dilation: usize,
    /// The rows that it reads before an output's own time, and after.
    reach: [usize; 2],
}

enum Stage {
    Plain(Layer),
    /// A transposed convolution, as a plain one that gives `stride` output rows side by side for each input row.
    Upsample {
        layer: Layer,
        stride: usize,
    },
    /// `x + second(first(x))`
    Residual([Layer; 2]),
}

/// The rows of a signal from time `start`.
struct Signal {
    view: View,
    start: usize,
}

impl Signal {
    fn during(&self, times: &Range<usize>) -> Signal {
        Signal { view: self.view.slice_rows(times.start - self.start..times.end - self.start), start: times.start }
    }
}

pub struct Decoder {
    stages: Vec<Stage>,
}

impl Decoder {
    pub fn load(model: &Loader, config: &Vocoder) -> Result<Self> {
        let (inputs, mut width) = (config.decoder_input_dim, config.decoder_hidden_dim);
        let mut stages = vec![
            Stage::Plain(Layer::load(model, None, "dec_in_proj", [inputs, config.latent_channels / 2, 1], 1)?),
            Stage::Plain(Layer::load(model, None, "conv_in", [width, inputs, TAPS], 1)?),
        ];
        for (index, &stride) in config.upsampling_ratios.iter().enumerate() {
            let block = model.at("blocks").at(index);
            stages.push(Stage::Upsample { layer: Layer::load_transposed(&block, width, stride)?, stride });
            width /= 2;
            for (number, dilation) in (1..).zip(DILATIONS) {
                let unit = block.at(format!("res_unit{number}"));
                stages.push(Stage::Residual([
                    Layer::load(&unit, Some("snake1"), "conv1", [width, width, TAPS], dilation)?,
                    Layer::load(&unit, Some("snake2"), "conv2", [width, width, 1], 1)?,
                ]));
            }
        }
        stages.push(Stage::Plain(Layer::load(model, Some("snake_out"), "conv_out", [1, width, TAPS], 1)?));
        Ok(Self { stages })
    }

    /// The two buffers that signals alternate between, for up to `latents`.
    pub fn workspace(&self, device: &Device, latents: usize) -> Result<[View; 2]> {
        let (mut len, mut words) = (latents, 0);
        for stage in &self.stages {
            words = words.max((len + 1) * stage.first_layer().filter.outputs);
            len *= stage.stride();
        }
        Ok([device.buffer(1, words)?, device.buffer(1, words)?])
    }

    /// Decodes the `samples` of the audio that all of `latents` would give, into `output`, `[samples, 1]`.
    pub fn forward(
        &self,
        program: &mut Program,
        latents: &View,
        samples: Range<usize>,
        work: &[View; 2],
        output: &View,
    ) {
        // Backwards: the span that each stage must give.
        let mut len = latents.rows * self.stages.iter().map(Stage::stride).product::<usize>();
        let mut spans = vec![samples];
        for stage in self.stages[1..].iter().rev() {
            len /= stage.stride();
            let (rows, [before, after]) = (stage.rows(&spans[spans.len() - 1]), stage.first_layer().reach);
            spans.push(rows.start.saturating_sub(before)..(rows.end + after).min(len));
        }

        let mut x = Signal { view: latents.clone(), start: 0 };
        for (index, (stage, span)) in self.stages.iter().zip(spans.iter().rev()).enumerate() {
            let spare = &work[usize::from(x.view.buffer.is(&work[0].buffer))];
            let (layer, rows) = (stage.first_layer(), stage.rows(span));
            let is_last = index + 1 == self.stages.len();
            let view = if is_last { output.clone() } else { spare.reshape(rows.len(), layer.filter.outputs) };
            let y = Signal { view, start: rows.start };
            program.push(layer.conv(&x, &y));
            x = match stage {
                Stage::Plain(_) => y,
                Stage::Upsample { stride, .. } => {
                    let view = y.view.reshape(y.view.rows * stride, y.view.cols / stride);
                    let padded = Signal { view, start: y.start * stride };
                    Signal { start: span.start, ..padded.during(&(span.start + stride / 2..span.end + stride / 2)) }
                }
                Stage::Residual([_, second]) => {
                    let x = x.during(span);
                    program.push(Conv { residual: Some(x.view.clone()), ..second.conv(&y, &x) });
                    x
                }
            };
        }
    }
}

impl Stage {
    fn first_layer(&self) -> &Layer {
        let (Self::Plain(layer) | Self::Upsample { layer, .. } | Self::Residual([layer, _])) = self;
        layer
    }

    fn stride(&self) -> usize {
        if let Self::Upsample { stride, .. } = self { *stride } else { 1 }
    }

    /// The rows of its first layer that hold a span of its output. An upsampling drops half a stride as padding.
    fn rows(&self, span: &Range<usize>) -> Range<usize> {
        let stride = self.stride();
        (span.start + stride / 2) / stride..(span.end + stride / 2).div_ceil(stride)
    }
}

impl Layer {
    fn load(model: &Loader, snake: Option<&str>, conv: &str, shape: [usize; 3], dilation: usize) -> Result<Self> {
        let ([outputs, inputs, taps], conv) = (shape, model.at(conv));
        let weight = folded_weight(&conv, shape)?;
        Ok(Self {
            snake: snake.map(|snake| model.at(snake).vector("alpha", &[1, inputs, 1])).transpose()?,
            filter: model.device.filter([outputs, taps, inputs], || taps_before_inputs(&weight(), inputs, taps))?,
            bias: conv.vector("bias", &[outputs])?,
            dilation,
            reach: [taps / 2 * dilation; 2],
        })
    }

    /// With a kernel of two strides, output `t * stride + phase` is `x[t - 1] · w[phase + stride] + x[t] · w[phase]`.
    fn load_transposed(block: &Loader, inputs: usize, stride: usize) -> Result<Self> {
        let (conv, outputs) = (block.at("conv_t1"), inputs / 2);
        let weight = folded_weight(&conv, [inputs, outputs, 2 * stride])?;
        let filter = block.device.filter([stride * outputs, 2, inputs], || {
            let mut filter = vec![0.0; stride * outputs * 2 * inputs];
            let weight = weight();
            for output in 0..outputs {
                for input in 0..inputs {
                    for (k, &value) in
                        weight[(input * outputs + output) * 2 * stride..][..2 * stride].iter().enumerate()
                    {
                        let (phase, tap) = if k < stride { (k, 1) } else { (k - stride, 0) };
                        filter[((phase * outputs + output) * 2 + tap) * inputs + input] = value;
                    }
                }
            }
            filter
        })?;
        Ok(Self {
            snake: Some(block.vector("snake1.alpha", &[1, inputs, 1])?),
            filter,
            bias: block.device.upload(&conv.tensor("bias", &[outputs])?.to_f32().repeat(stride), stride * outputs)?,
            dilation: 1,
            reach: [1, 0],
        })
    }

    fn conv(&self, input: &Signal, output: &Signal) -> Conv {
        Conv {
            input: input.view.clone(),
            snake: self.snake.clone(),
            filter: self.filter.clone(),
            bias: self.bias.clone(),
            origin: output.start as isize - (input.start + self.reach[0]) as isize,
            dilation: self.dilation,
            residual: None,
            output: output.view.clone(),
        }
    }
}

/// Finds a convolution's weight, and returns what computes it: `g * v / |v|` along dimension 0 if it is weight-normed.
fn folded_weight(conv: &Loader, shape: [usize; 3]) -> Result<impl Fn() -> Vec<f32> + use<>> {
    let (direction, gains) = match conv.shape("weight") {
        Some(_) => (conv.tensor("weight", &shape)?, None),
        None => (conv.tensor("weight_v", &shape)?, Some(conv.tensor("weight_g", &[shape[0], 1, 1])?)),
    };
    Ok(move || {
        let mut weight = direction.to_f32();
        direction.release();
        for (slice, gain) in weight.chunks_mut(shape[1] * shape[2]).zip(gains.iter().flat_map(|gains| gains.to_f32())) {
            let norm = slice.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            let scale = (f64::from(gain) / norm) as f32;
            slice.iter_mut().for_each(|value| *value *= scale);
        }
        weight
    })
}

/// From PyTorch's `[outputs, inputs, taps]` to a filter's `[outputs, taps, inputs]`.
pub fn taps_before_inputs(weight: &[f32], inputs: usize, taps: usize) -> Vec<f32> {
    let mut filter = Vec::with_capacity(weight.len());
    for output in weight.chunks_exact(inputs * taps) {
        (0..taps).for_each(|tap| filter.extend(output[tap..].iter().step_by(taps)));
    }
    filter
}
