//! What decides a result's last bits, beside the precision: the back end, and two choices of arithmetic.

use m3_kernels::Device;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// CUDA if an NVIDIA driver is installed; otherwise another GPU, if the work fits on it and it is faster than the
    /// CPU; otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, or an error.
    Cuda,
    /// A GPU of any make, through Metal, Vulkan or DX12, or an error.
    Wgpu,
}

impl Backend {
    pub(crate) fn of(device: &Device) -> Self {
        serde_json::from_value(device.backend().name().into()).expect("every back end has a variant")
    }
}

/// How the DiT's blocks multiply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DitArithmetic {
    /// `Int8` for a quantized DiT in the fast precision, on a device where that is faster. Otherwise `Stored`.
    #[default]
    Auto,
    /// Weights and activations are rotated, and have 8 bits with one scale for each row. Weights of another type than
    /// q8_r are converted as they load.
    Int8,
    /// The weights' own values, in the precision's usual arithmetic.
    Stored,
}

/// How the language model keeps its keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvType {
    /// Floats of 16 bits, or of 32 in the exact precision.
    #[default]
    F16,
    /// Codes of 8 bits with a scale for each 32, which take about half the memory of `F16`.
    Q8_0,
}
