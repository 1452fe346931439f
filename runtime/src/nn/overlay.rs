//! Adapters at run time, laid over one network's weights as they load.
//!
//! Quantizing a sum again would round a small delta away. So a block's low-rank delta is never added to its matrix: it
//! runs beside it, as two thin products. Any other delta is merged into a type that is finer than the tensor's own.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use m3_kernels::ops::{Activation, Gate, Linear, Projection};
use m3_kernels::{Device, Precision, Program, View};
use m3_model::Component;
use m3_model::lora::{Delta, Deltas};
use m3_quant::{Bytes, DType, Tensor};
use rayon::prelude::*;

/// The inputs of a product are a multiple of this.
const RANK_STEP: usize = 32;
const MERGED_ROWS: usize = 16;

/// Adapters that are bound at strength 1, each with the strength to use.
#[derive(Clone, Default)]
pub struct Overlay(pub Vec<(Arc<Deltas>, f32)>);

impl PartialEq for Overlay {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(|(a, b)| Arc::ptr_eq(&a.0, &b.0) && a.1 == b.1)
    }
}

impl Overlay {
    /// The deltas of one tensor, each with its strength.
    pub fn deltas(&self, device: &Device, component: Component, name: &str, tensor: &Tensor) -> Vec<(Delta, f32)> {
        let weights = || (!device.is_dry()).then(|| tensor.to_f32());
        let of = |(adapter, strength): &(Arc<Deltas>, f32)| {
            Some((adapter.delta(component, name)?.against(weights), *strength))
        };
        self.0.iter().filter_map(of).collect()
    }
}

/// A tensor with some deltas added. A dry run gets only the type and the shape.
pub fn merged(device: &Device, tensor: Tensor, deltas: &[(Delta, f32)]) -> Result<Tensor> {
    if deltas.is_empty() {
        return Ok(tensor);
    }
    let (shape, width) = (tensor.shape(), tensor.shape()[1..].iter().product::<usize>());
    let dtype = match tensor.dtype() {
        _ if shape.len() != 2 => DType::F32,
        DType::F32 => DType::F32,
        DType::Q8_0 | DType::Q8R | DType::F16 | DType::BF16 => DType::F16,
        _ => DType::Q8_0,
    };
    let size = Tensor::size_of(dtype, shape)?;
    if device.is_dry() {
        return Tensor::from_bytes(dtype, shape, Bytes::zeros(size)?);
    }
    let mut bytes = vec![0; size];
    bytes.par_chunks_mut(MERGED_ROWS * dtype.row_bytes(width)).enumerate().for_each(|(index, bytes)| {
        let rows = index * MERGED_ROWS..shape[0].min((index + 1) * MERGED_ROWS);
        let base = tensor.slice_rows(rows.clone()).to_f32();
        let (mut values, mut change) = (base.clone(), vec![0.0; base.len()]);
        for (delta, strength) in deltas {
            delta.compute(rows.clone(), &base, &mut change);
            values.iter_mut().zip(&change).for_each(|(value, change)| *value += strength * change);
        }
        dtype.quantize(&values, None, bytes);
    });
    tensor.release();
    Tensor::from_bytes(dtype, shape, bytes)
}

/// The low-rank deltas of one matrix, as one pair of factors.
#[derive(Clone)]
pub struct Bypass {
    down: Projection,
    up: Projection,
}

impl Bypass {
    /// For some `rows` of a matrix with so many `inputs`. None if no delta is low-rank.
    pub fn load(device: &Device, deltas: &[(Delta, f32)], rows: Range<usize>, inputs: usize) -> Result<Option<Self>> {
        let factors = Vec::from_iter(deltas.iter().filter_map(|(delta, strength)| Some((delta.factors()?, *strength))));
        let rank = factors.iter().map(|(factors, _)| factors.rank()).sum::<usize>().next_multiple_of(RANK_STEP);
        if rank == 0 {
            return Ok(None);
        }
        let dtype = if device.precision() == Precision::Exact { DType::F32 } else { DType::BF16 };
        let projection = |shape: [usize; 2], fill: &dyn Fn(&mut Vec<f32>)| {
            let tensor = if device.is_dry() {
                Tensor::from_bytes(dtype, &shape, Bytes::zeros(Tensor::size_of(dtype, &shape)?)?)?
            } else {
                let mut values = Vec::new();
                fill(&mut values);
                values.resize(shape[0] * shape[1], 0.0);
                ensure!(values.iter().all(|value| value.is_finite()), "an adapter's strength is too large");
                Tensor::encode(dtype, &shape, &values)
            };
            anyhow::Ok(Projection { matrix: device.matrix(tensor)?, bias: None })
        };
        let down = projection([rank, inputs], &|values| factors.iter().for_each(|(it, _)| values.extend(it.down())))?;
        let up = projection([rows.len(), rank], &|values| {
            for row in rows.clone() {
                factors.iter().for_each(|(it, strength)| values.extend(it.up(row).map(|value| strength * value)));
                values.resize(values.len().next_multiple_of(rank), 0.0);
            }
        })?;
        Ok(Some(Self { down, up }))
    }
}

/// One of a block's matrices.
#[derive(Clone)]
pub struct Layer {
    pub projection: Projection,
    pub bypass: Option<Bypass>,
}

impl Layer {
    pub fn outputs(&self) -> usize {
        self.projection.matrix.outputs
    }

    /// The product of some layers, without their bypasses.
    pub fn product(input: &View, layers: &[Self], output: &View) -> Linear {
        Linear::new(input, layers.iter().map(|layer| &layer.projection), output)
    }
}

/// The values between the ops of the bypasses.
pub struct BypassScratch {
    narrow: View,
    /// A gate's two inputs.
    ungated: Option<View>,
}

impl BypassScratch {
    /// For some `products`, each its layers and whether it is gated. None if they have no bypass.
    pub fn new<'a>(
        device: &Device,
        rows: usize,
        products: impl Iterator<Item = (&'a [Layer], bool)>,
    ) -> Result<Option<Self>> {
        let (mut narrow, mut ungated) = (0, 0);
        for (layers, is_gated) in products.filter(|(layers, _)| has_bypass(layers)) {
            narrow = narrow.max(layers.iter().flat_map(|layer| &layer.bypass).map(|it| it.down.matrix.outputs).sum());
            ungated = ungated.max(if is_gated { 2 * layers[0].outputs() } else { 0 });
        }
        let buffer = |width| (width > 0).then(|| device.buffer(rows, width)).transpose();
        let ungated = buffer(ungated)?;
        Ok(buffer(narrow)?.map(|narrow| Self { narrow, ungated }))
    }
}

pub fn has_bypass(layers: &[Layer]) -> bool {
    layers.iter().any(|layer| layer.bypass.is_some())
}

/// Records `product`, which is that of `layers`, with their bypasses added before its activation.
pub fn push_product(program: &mut Program, product: Linear, layers: &[Layer], scratch: Option<&BypassScratch>) {
    let Some(scratch) = scratch.filter(|_| has_bypass(layers)) else { return program.push(product) };
    let Linear { input, norm, output, activation, .. } = product.clone();
    let ungated = scratch.ungated.as_ref().filter(|_| activation == Activation::SwiGlu);
    let sums = ungated.map_or_else(|| output.clone(), |room| room.reshape(output.rows, 2 * output.cols));
    program.push(Linear { output: sums.clone(), activation: Activation::None, transient: false, ..product });

    let downs = || layers.iter().flat_map(|layer| &layer.bypass).map(|bypass| &bypass.down);
    let narrow = scratch.narrow.reshape(input.rows, downs().map(|down| down.matrix.outputs).sum());
    program.push(Linear { norm, ..Linear::new(&input, downs(), &narrow) });
    let (mut first_rank, mut first_output) = (0, 0);
    for layer in layers {
        if let Some(Bypass { up, .. }) = &layer.bypass {
            let part = sums.slice_cols(first_output..first_output + layer.outputs());
            program.push(
                Linear::new(&narrow.slice_cols(first_rank..first_rank + up.matrix.inputs), [up], &part).plus(&part),
            );
            first_rank += up.matrix.inputs;
        }
        first_output += layer.outputs();
    }
    if ungated.is_some() {
        program.push(Gate {
            gate: sums.slice_cols(0..output.cols),
            up: sums.slice_cols(output.cols..sums.cols),
            output,
        });
    }
}
