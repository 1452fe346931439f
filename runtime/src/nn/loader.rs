//! Puts a component's tensors on a device, by name and expected shape.

use std::fmt::Display;

use anyhow::Result;
use m3_kernels::ops::{Norm, Projection};
use m3_kernels::{Device, Matrix, View};
use m3_quant::config::Validate;
use m3_quant::{Component, Tensor, Weights};

pub struct Loader<'a> {
    pub device: &'a Device,
    weights: &'a Weights<dyn Validate>,
    component: Component,
    prefix: String,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a Device, weights: &'a Weights<dyn Validate>, component: Component) -> Self {
        Self { device, weights, component, prefix: String::new() }
    }

    /// The loader of a submodule.
    pub fn at(&self, module: impl Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..*self }
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        self.weights.shape(self.component, &format!("{}{name}", self.prefix))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.weights.tensor(self.component, &format!("{}{name}", self.prefix), shape)
    }

    /// A tensor's values, as one row.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<View> {
        self.device.upload(&self.tensor(name, shape)?.to_f32(), shape.iter().product())
    }

    /// A linear layer with no bias.
    pub fn linear(&self, module: &str, outputs: usize, inputs: usize) -> Result<Projection> {
        self.projection(module, self.at(module).tensor("weight", &[outputs, inputs])?)
    }

    pub fn biased_linear(&self, module: &str, outputs: usize, inputs: usize) -> Result<Projection> {
        let bias = Some(self.at(module).vector("bias", &[outputs])?);
        Ok(Projection { bias, ..self.linear(module, outputs, inputs)? })
    }

    /// A linear layer from some or all of the rows of a module's weight.
    pub fn projection(&self, module: &str, weights: Tensor) -> Result<Projection> {
        let name = Some(format!("{}/{}{module}.weight", self.component, self.prefix).into());
        Ok(Projection { matrix: Matrix { name, ..self.device.matrix(weights)? }, bias: None })
    }

    pub fn rms_norm(&self, module: &str, width: usize, eps: f32) -> Result<Norm> {
        Ok(Norm::Rms { weight: self.at(module).vector("weight", &[width])?, eps })
    }

    pub fn layer_norm(&self, module: &str, width: usize, eps: f32) -> Result<Norm> {
        let module = self.at(module);
        Ok(Norm::Layer { weight: module.vector("weight", &[width])?, bias: module.vector("bias", &[width])?, eps })
    }
}
