//! DAC's decoder, from latents to one channel of audio before any final tanh; and its encoder.
//!
//! Signals are `[time, channels]`. Each layer of the decoder computes only the span of time that the wanted samples
//! depend on.

use std::ops::Range;

use anyhow::Result;
use m3_kernels::{Device, Program, View};
use m3_quant::config::Vocoder;

use super::conv::{Convolution, Geometry, folded_weight};
use super::{Loader, once};

const TAPS: usize = 7;
const DILATIONS: [usize; 3] = [1, 3, 9];

/// The modules that decoders name differently.
pub struct Names {
    pub projection: &'static str,
    pub first: &'static str,
    pub blocks: &'static str,
    pub last_snake: &'static str,
    pub last: &'static str,
}

pub struct Design<'a> {
    pub names: Names,
    /// Of the latents, of their projection, and of the first block's input.
    pub widths: [usize; 3],
    pub ratios: &'a [usize],
}

impl<'a> From<&'a Vocoder> for Design<'a> {
    /// It decodes each side of the stereo from half of the latents.
    fn from(config: &'a Vocoder) -> Self {
        Self {
            names: Names {
                projection: "dec_in_proj",
                first: "conv_in",
                blocks: "blocks",
                last_snake: "snake_out",
                last: "conv_out",
            },
            widths: [config.latent_channels / 2, config.decoder_input_dim, config.decoder_hidden_dim],
            ratios: &config.upsampling_ratios,
        }
    }
}

enum Stage {
    Plain(Convolution),
    /// A transposed convolution, as a plain one that gives `stride` output rows side by side for each input row.
    Upsample {
        layer: Convolution,
        stride: usize,
    },
    /// `x + second(first(x))`
    Residual([Convolution; 2]),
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
    pub fn load<'a>(model: &Loader, design: impl Into<Design<'a>>) -> Result<Self> {
        let Design { names, widths: [latent, inputs, mut width], ratios } = design.into();
        let mut stages = vec![
            Stage::Plain(Convolution::load(&model.at(names.projection), Geometry::new(inputs, latent, 1))?),
            Stage::Plain(Convolution::load(&model.at(names.first), Geometry::new(width, inputs, TAPS))?),
        ];
        for (index, &stride) in ratios.iter().enumerate() {
            let block = model.at(names.blocks).at(index);
            stages.push(Stage::Upsample { layer: transposed(&block, width, stride)?, stride });
            width /= 2;
            stages.extend(residual_units(&block, width)?.into_iter().map(Stage::Residual));
        }
        stages.push(Stage::Plain(after_snake(model, names.last_snake, names.last, Geometry::new(1, width, TAPS))?));
        Ok(Self { stages })
    }

    /// The samples of a latent.
    fn hop(&self) -> usize {
        self.stages.iter().map(Stage::stride).product()
    }

    /// The latents on each side of one that its samples depend on.
    pub fn context(&self) -> usize {
        let far = 1000;
        let back = |span, stage: &Stage| stage.inputs(&span);
        let span = self.stages.iter().rev().fold(far * self.hop()..(far + 1) * self.hop(), back);
        (far - span.start).max(span.end - far - 1)
    }

    /// The two buffers that signals alternate between, for up to `latents`.
    pub fn workspace(&self, device: &Device, latents: usize) -> Result<[View; 2]> {
        let (mut len, mut words) = (latents, 0);
        for stage in &self.stages {
            words = words.max((len + 1) * stage.first_layer().geometry.outputs);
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
        let mut len = latents.rows * self.hop();
        let mut spans = vec![samples];
        for stage in self.stages[1..].iter().rev() {
            len /= stage.stride();
            let inputs = stage.inputs(&spans[spans.len() - 1]);
            spans.push(inputs.start..inputs.end.min(len));
        }

        let mut x = Signal { view: latents.clone(), start: 0 };
        for (index, (stage, span)) in self.stages.iter().zip(spans.iter().rev()).enumerate() {
            let spare = &work[usize::from(x.view.buffer.is(&work[0].buffer))];
            let (layer, rows) = (stage.first_layer(), stage.rows(span));
            let is_last = index + 1 == self.stages.len();
            let view = if is_last { output.clone() } else { spare.reshape(rows.len(), layer.geometry.outputs) };
            let y = Signal { view, start: rows.start };
            layer.forward(program, &x.view, y.start as isize - x.start as isize, None, &y.view);
            x = match stage {
                Stage::Plain(_) => y,
                Stage::Upsample { stride, .. } => {
                    let view = y.view.reshape(y.view.rows * stride, y.view.cols / stride);
                    let padded = Signal { view, start: y.start * stride };
                    Signal {
                        start: span.start,
                        ..padded.during(&(span.start + stage.padding()..span.end + stage.padding()))
                    }
                }
                Stage::Residual([_, second]) => {
                    let x = x.during(span);
                    second.forward(program, &y.view, 0, Some(&x.view), &x.view);
                    x
                }
            };
        }
    }
}

impl Stage {
    fn first_layer(&self) -> &Convolution {
        let (Self::Plain(layer) | Self::Upsample { layer, .. } | Self::Residual([layer, _])) = self;
        layer
    }

    fn stride(&self) -> usize {
        if let Self::Upsample { stride, .. } = self { *stride } else { 1 }
    }

    /// The rows that an upsampling drops at the start.
    fn padding(&self) -> usize {
        if let Self::Upsample { stride, .. } = self { stride.div_ceil(2) } else { 0 }
    }

    /// The rows of its first layer that hold a span of its output.
    fn rows(&self, span: &Range<usize>) -> Range<usize> {
        (span.start + self.padding()) / self.stride()..(span.end + self.padding()).div_ceil(self.stride())
    }

    /// The span of its input that a span of its output depends on.
    fn inputs(&self, span: &Range<usize>) -> Range<usize> {
        let (rows, [before, after]) = (self.rows(span), self.first_layer().geometry.reach());
        rows.start.saturating_sub(before)..rows.end + after
    }
}

fn after_snake(model: &Loader, snake: &str, conv: &str, geometry: Geometry) -> Result<Convolution> {
    Convolution::load(&model.at(conv), geometry)?.after_snake(&model.at(snake))
}

fn residual_units(block: &Loader, width: usize) -> Result<Vec<[Convolution; 2]>> {
    let unit = |(number, dilation)| {
        let unit = block.at(format!("res_unit{number}"));
        Ok([
            after_snake(&unit, "snake1", "conv1", Geometry::new(width, width, TAPS).dilated(dilation))?,
            after_snake(&unit, "snake2", "conv2", Geometry::new(width, width, 1))?,
        ])
    };
    (1..).zip(DILATIONS).map(unit).collect()
}

/// With a kernel of two strides, output `t * stride + phase` is `x[t - 1] · w[phase + stride] + x[t] · w[phase]`.
fn transposed(block: &Loader, inputs: usize, stride: usize) -> Result<Convolution> {
    let (conv, outputs) = (block.at("conv_t1"), inputs / 2);
    let weight = folded_weight(&conv, [inputs, outputs, 2 * stride])?;
    let bias = conv.tensor("bias", &[outputs])?.to_f32().repeat(stride);
    let plain = Convolution::new(block.device, Geometry::new(stride * outputs, inputs, 2), &bias, || {
        let (weight, mut plain) = (weight(), vec![0.0; stride * outputs * inputs * 2]);
        for output in 0..outputs {
            for input in 0..inputs {
                for (k, &value) in weight[(input * outputs + output) * 2 * stride..][..2 * stride].iter().enumerate() {
                    let (phase, tap) = if k < stride { (k, 1) } else { (k - stride, 0) };
                    plain[((phase * outputs + output) * inputs + input) * 2 + tap] = value;
                }
            }
        }
        plain
    });
    plain?.after_snake(&block.at("snake1"))
}

fn downsampling(inputs: usize, stride: usize) -> Geometry {
    Geometry { stride, padding: stride.div_ceil(2), ..Geometry::new(2 * inputs, inputs, 2 * stride) }
}

/// The latents that the encoder gives for so many samples.
pub fn encoded_len(ratios: &[usize], samples: usize) -> usize {
    ratios.iter().fold(samples, |len, &stride| downsampling(1, stride).output_rows(len))
}

/// Fills `latents` from `samples`. It runs once for a clip, so each block is loaded, run and dropped in turn.
pub fn encode(model: &Loader, width: usize, ratios: &[usize], samples: &[f32], latents: &View) -> Result<()> {
    let (device, first) = (model.device, Convolution::load(&model.at("conv1"), Geometry::new(width, 1, TAPS))?);
    let mut x = once(device, |program| first.apply(device, program, &device.upload(samples, 1)?))?;
    for (index, &stride) in ratios.iter().enumerate() {
        let block = model.at("block").at(index);
        once(device, |program| {
            let y = device.buffer(x.rows, x.cols)?;
            for [first, second] in residual_units(&block, x.cols)? {
                first.forward(program, &x, 0, None, &y);
                second.forward(program, &y, 0, Some(&x), &x);
            }
            Ok(())
        })?;
        let down = after_snake(&block, "snake1", "conv1", downsampling(x.cols, stride))?;
        x = once(device, |program| down.apply(device, program, &x))?;
    }
    once(device, |program| {
        after_snake(model, "snake1", "conv2", Geometry::new(latents.cols, x.cols, 3))?
            .forward(program, &x, 0, None, latents);
        Ok(())
    })
}
