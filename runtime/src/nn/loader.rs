//! Puts a component's tensors on a device, by name. Their shapes were checked when the package was opened.

use std::fmt::Display;
use std::ops::Range;

use anyhow::Result;
use m3_kernels::ops::{Norm, Projection};
use m3_kernels::{Device, Matrix, View};
use m3_model::config::Validate;
use m3_model::lora::Delta;
use m3_model::{Component, Weights};
use m3_quant::Tensor;

use super::overlay::{self, Bypass, Layer, Overlay};

pub struct Loader<'a> {
    pub device: &'a Device,
    weights: &'a Weights<dyn Validate>,
    component: Component,
    prefix: String,
    int8: bool,
    overlay: Option<&'a Overlay>,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a Device, weights: &'a Weights<dyn Validate>, component: Component) -> Self {
        Self { device, weights, component, prefix: String::new(), int8: false, overlay: None }
    }

    /// The same loader, whose tensors have some adapters' deltas.
    pub fn with_overlay(self, overlay: &'a Overlay) -> Self {
        Self { overlay: Some(overlay), ..self }
    }

    /// The same loader, whose linear layers multiply in int8 if `int8`.
    pub fn with_int8(self, int8: bool) -> Self {
        Self { int8, ..self }
    }

    /// The loader of a submodule.
    pub fn at(&self, module: impl Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..*self }
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.shape(self.component, &format!("{}{name}", self.prefix)).is_some()
    }

    fn stored(&self, name: &str) -> Result<(Tensor, Vec<(Delta, f32)>)> {
        let name = format!("{}{name}", self.prefix);
        let tensor = self.weights.tensor(self.component, &name)?;
        let deltas = self.overlay.map(|overlay| overlay.deltas(self.device, self.component, &name, &tensor));
        Ok((tensor, deltas.unwrap_or_default()))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (tensor, deltas) = self.stored(name)?;
        overlay::merged(self.device, tensor, &deltas)
    }

    /// One of a block's linear layers, with its bias if it has one.
    pub fn layer(&self, module: &str) -> Result<Layer> {
        self.split_layer(module).map(|[layer]| layer)
    }

    /// The same, cut into equal parts by its outputs.
    pub fn split_layer<const PARTS: usize>(&self, module: &str) -> Result<[Layer; PARTS]> {
        let loader = self.at(module);
        let (tensor, mut deltas) = loader.stored("weight")?;
        let low_rank = Vec::from_iter(deltas.extract_if(.., |(delta, _)| delta.factors().is_some()));
        let tensor = overlay::merged(self.device, tensor, &deltas)?;
        let bias = loader.has("bias").then(|| loader.vector("bias")).transpose()?;
        let part = |rows: Range<usize>| {
            let bias = bias.as_ref().map(|bias| bias.slice_cols(rows.clone()));
            let projection = Projection { bias, ..self.projection(module, tensor.slice_rows(rows.clone()))? };
            Ok(Layer { projection, bypass: Bypass::load(self.device, &low_rank, rows, tensor.shape()[1])? })
        };
        let rows = tensor.shape()[0] / PARTS;
        let parts = (0..PARTS).map(|index| part(index * rows..(index + 1) * rows)).collect::<Result<Vec<_>>>()?;
        Ok(parts.try_into().unwrap_or_else(|_| unreachable!("one for each part")))
    }

    /// A tensor's values, as one row.
    pub fn vector(&self, name: &str) -> Result<View> {
        let values = self.tensor(name)?.to_f32();
        self.device.upload(&values, values.len())
    }

    /// A linear layer with no bias.
    pub fn linear(&self, module: &str) -> Result<Projection> {
        self.projection(module, self.at(module).tensor("weight")?)
    }

    pub fn biased_linear(&self, module: &str) -> Result<Projection> {
        let bias = Some(self.at(module).vector("bias")?);
        Ok(Projection { bias, ..self.linear(module)? })
    }

    /// A linear layer from some or all of the rows of a module's weight.
    pub fn projection(&self, module: &str, weights: Tensor) -> Result<Projection> {
        let name = Some(format!("{}/{}{module}.weight", self.component, self.prefix).into());
        let matrix = if self.int8 { self.device.int8_matrix(weights)? } else { self.device.matrix(weights)? };
        Ok(Projection { matrix: Matrix { name, ..matrix }, bias: None })
    }

    pub fn rms_norm(&self, module: &str, eps: f32) -> Result<Norm> {
        Ok(Norm::Rms { weight: self.at(module).vector("weight")?, eps })
    }

    pub fn layer_norm(&self, module: &str, eps: f32) -> Result<Norm> {
        let module = self.at(module);
        Ok(Norm::Layer { weight: module.vector("weight")?, bias: module.vector("bias")?, eps })
    }
}
