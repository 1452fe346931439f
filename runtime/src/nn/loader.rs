//! Puts a component's tensors on a device, by name. Their shapes were checked when the package was opened.

use std::fmt::Display;

use anyhow::Result;
use m3_kernels::ops::{Norm, Projection};
use m3_kernels::{Device, Matrix, View};
use m3_model::config::Validate;
use m3_model::{Component, Weights};
use m3_quant::Tensor;

pub struct Loader<'a> {
    pub device: &'a Device,
    weights: &'a Weights<dyn Validate>,
    component: Component,
    prefix: String,
    int8: bool,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a Device, weights: &'a Weights<dyn Validate>, component: Component) -> Self {
        Self { device, weights, component, prefix: String::new(), int8: false }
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

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.weights.tensor(self.component, &format!("{}{name}", self.prefix))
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
