//! PyTorch's `Conv1d`, on signals `[time, channels]`.
//!
//! The [`Conv`] op has no stride, no groups and few taps. Any other convolution is a sum of such ops, each over some
//! of the channels, one phase of the stride and a run of the taps.

use std::cell::LazyCell;

use anyhow::Result;
use m3_kernels::ops::Conv;
use m3_kernels::{Device, Filter, Program, View};

use super::Loader;

/// The taps of one op: what every back end can take.
const MAX_TAPS: usize = 8;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub outputs: usize,
    pub inputs: usize,
    pub taps: usize,
    /// Only one of the stride and the dilation may be above 1.
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
    pub groups: usize,
}

impl Geometry {
    /// Padded so that an odd number of taps keeps the signal's length.
    pub fn new(outputs: usize, inputs: usize, taps: usize) -> Self {
        Self { outputs, inputs, taps, stride: 1, dilation: 1, padding: taps / 2, groups: 1 }
    }

    pub fn dilated(self, dilation: usize) -> Self {
        Self { dilation, padding: self.padding * dilation, ..self }
    }

    /// Of the weight.
    pub fn shape(&self) -> [usize; 3] {
        [self.outputs, self.inputs / self.groups, self.taps]
    }

    /// The rows that it reads before an output's own time, and after.
    pub fn reach(&self) -> [usize; 2] {
        [self.padding, (self.taps - 1) * self.dilation - self.padding]
    }

    /// The rows of the output, for `rows` of input.
    pub fn output_rows(&self, rows: usize) -> usize {
        (rows + self.padding - self.reach()[1] - 1) / self.stride + 1
    }
}

struct Part {
    filter: Filter,
    phase: usize,
    origin: isize,
}

/// A Snake, or none, and the convolution after it.
pub struct Convolution {
    pub geometry: Geometry,
    pub snake: Option<View>,
    /// Each group's parts.
    groups: Vec<Vec<Part>>,
    bias: View,
    /// The bias of every part but a group's first.
    zeros: Option<View>,
}

impl Convolution {
    /// A dry run does not compute the `weight`, which is in PyTorch's order.
    pub fn new(device: &Device, geometry: Geometry, bias: &[f32], weight: impl FnOnce() -> Vec<f32>) -> Result<Self> {
        let Geometry { taps, stride, dilation, padding, .. } = geometry;
        let (outputs, inputs) = (geometry.outputs / geometry.groups, geometry.inputs / geometry.groups);
        let weight = LazyCell::new(weight);
        let part = |group: usize, run: &[usize]| {
            let filter = device.filter([outputs, run.len(), inputs], || {
                let mut filter = Vec::with_capacity(outputs * run.len() * inputs);
                for output in weight.chunks_exact(inputs * taps).skip(group * outputs).take(outputs) {
                    run.iter().for_each(|&tap| filter.extend(output[tap..].iter().step_by(taps)));
                }
                filter
            })?;
            let (offset, stride) = ((run[0] * dilation) as isize - padding as isize, stride as isize);
            Ok(Part { filter, phase: offset.rem_euclid(stride) as usize, origin: offset.div_euclid(stride) })
        };
        let phases = Vec::from_iter((0..stride).map(|first| Vec::from_iter((first..taps).step_by(stride))));
        let runs = Vec::from_iter(phases.iter().flat_map(|taps| taps.chunks(MAX_TAPS)));
        let parts = |group| runs.iter().map(|run| part(group, run)).collect();
        Ok(Self {
            geometry,
            snake: None,
            groups: (0..geometry.groups).map(parts).collect::<Result<_>>()?,
            bias: device.upload(bias, geometry.outputs)?,
            zeros: (runs.len() > 1).then(|| device.buffer(1, geometry.outputs)).transpose()?,
        })
    }

    /// A module with a bias. With one tap, it may be a linear layer.
    pub fn load(module: &Loader, geometry: Geometry) -> Result<Self> {
        let weight = folded_weight(module, geometry.shape())?;
        Self::new(module.device, geometry, &module.tensor("bias", &[geometry.outputs])?.to_f32(), weight)
    }

    pub fn load_unbiased(module: &Loader, geometry: Geometry) -> Result<Self> {
        Self::new(module.device, geometry, &vec![0.0; geometry.outputs], folded_weight(module, geometry.shape())?)
    }

    pub fn after_snake(self, snake: &Loader) -> Result<Self> {
        Ok(Self { snake: Some(snake.vector("alpha", &[1, self.geometry.inputs, 1])?), ..self })
    }

    /// Fills `output` with the rows from `first` on of the convolution of `input`, plus a `residual`.
    pub fn forward(&self, program: &mut Program, input: &View, first: isize, residual: Option<&View>, output: &View) {
        for (group, parts) in self.groups.iter().enumerate() {
            let share = |view: &View| {
                let width = view.cols / self.groups.len();
                view.slice_cols(group * width..(group + 1) * width)
            };
            for (index, Part { filter, phase, origin }) in parts.iter().enumerate() {
                let zeros = self.zeros.as_ref().filter(|_| index > 0);
                program.push(Conv {
                    input: share(input).every(*phase, self.geometry.stride),
                    snake: self.snake.as_ref().map(share),
                    filter: filter.clone(),
                    bias: share(zeros.unwrap_or(&self.bias)),
                    origin: first + origin,
                    dilation: self.geometry.dilation,
                    residual: if index > 0 { Some(output) } else { residual }.map(share),
                    output: share(output),
                });
            }
        }
    }

    /// The whole convolution, in a new buffer.
    pub fn apply(&self, device: &Device, program: &mut Program, input: &View) -> Result<View> {
        let output = device.buffer(self.geometry.output_rows(input.rows), self.geometry.outputs)?;
        self.forward(program, input, 0, None, &output);
        Ok(output)
    }
}

/// Finds a convolution's weight, and returns what computes it: `g * v / |v|` along dimension 0 if it is weight-normed.
pub fn folded_weight(conv: &Loader, shape: [usize; 3]) -> Result<impl Fn() -> Vec<f32> + use<>> {
    let (direction, gains) = match conv.shape("weight") {
        Some([_, _]) if shape[2] == 1 => (conv.tensor("weight", &shape[..2])?, None),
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
