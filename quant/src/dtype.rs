//! The types that a tensor can be stored as.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, anyhow};
use serde::{Deserialize, Serialize};

use crate::blocks::q4_0::Q4_0;
use crate::blocks::q4_k::Q4K;
use crate::blocks::q5_0::Q5_0;
use crate::blocks::q5_k::Q5K;
use crate::blocks::q6_k::Q6K;
use crate::blocks::q8_0::Q8_0;
use crate::blocks::{Format, float};
use crate::lanes::Isa;

/// A storage type. The quantized ones have ggml's block layouts, but for `Q8R`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q6K,
    Q5K,
    Q5_0,
    Q4K,
    Q4_0,
    /// See [`rotated`](crate::rotated). Its blocks are only the codes: a [`Tensor`](crate::Tensor) keeps the rows' scales.
    Q8R,
}

impl DType {
    /// The types that ggml has too, widest first. Any matrix can have one.
    pub const GGML: [Self; 9] =
        [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q6K, Self::Q5K, Self::Q5_0, Self::Q4K, Self::Q4_0];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::GGML.into_iter().chain([Self::Q8R])
    }

    pub const fn name(self) -> &'static str {
        self.layout().0
    }

    /// Name, values in a block and bytes in a block.
    const fn layout(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("f32", 1, 4),
            Self::F16 => ("f16", 1, 2),
            Self::BF16 => ("bf16", 1, 2),
            Self::Q8_0 => ("q8_0", Q8_0::LEN, Q8_0::BYTES),
            Self::Q6K => ("q6_k", Q6K::LEN, Q6K::BYTES),
            Self::Q5K => ("q5_k", Q5K::LEN, Q5K::BYTES),
            Self::Q5_0 => ("q5_0", Q5_0::LEN, Q5_0::BYTES),
            Self::Q4K => ("q4_k", Q4K::LEN, Q4K::BYTES),
            Self::Q4_0 => ("q4_0", Q4_0::LEN, Q4_0::BYTES),
            Self::Q8R => ("q8_r", 32, 32),
        }
    }

    /// Values in a block; 1 for the float types.
    pub const fn block_len(self) -> usize {
        self.layout().1
    }

    pub const fn block_bytes(self) -> usize {
        self.layout().2
    }

    /// Bytes that hold `cols` values, which must be whole blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        assert!(cols.is_multiple_of(self.block_len()), "a row must be whole blocks");
        cols / self.block_len() * self.block_bytes()
    }

    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Decodes whole blocks, at any alignment, to exactly the values that ggml gives.
    ///
    /// # Panics
    /// If the lengths disagree, or the type is not ggml's.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        self.dequantize_on(Isa::chosen(), bytes, out);
    }

    /// Encodes whole blocks with the least squared error that a search of their scales finds. Each block's bytes
    /// depend on its own values alone, whatever the CPU. Quantized types saturate; float types overflow to infinity.
    ///
    /// `importance` weighs each column's error, and repeats for every row. Float types ignore it.
    ///
    /// # Panics
    /// If the lengths disagree, or the type is not ggml's.
    pub fn quantize(self, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        self.quantize_on(Isa::chosen(), values, importance, out);
    }

    pub(crate) fn dequantize_on(self, isa: Isa, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.row_bytes(out.len()), "bytes for {} {self} values", out.len());
        match self {
            Self::F32 => float::decode_f32(bytes, out),
            Self::F16 => float::decode_f16(bytes, out),
            Self::BF16 => float::decode_bf16(bytes, out),
            Self::Q8_0 => Q8_0::dequantize(isa, bytes, out),
            Self::Q6K => Q6K::dequantize(isa, bytes, out),
            Self::Q5K => Q5K::dequantize(isa, bytes, out),
            Self::Q5_0 => Q5_0::dequantize(isa, bytes, out),
            Self::Q4K => Q4K::dequantize(isa, bytes, out),
            Self::Q4_0 => Q4_0::dequantize(isa, bytes, out),
            Self::Q8R => panic!("only a tensor has the scales of q8_r"),
        }
    }

    pub(crate) fn quantize_on(self, isa: Isa, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        assert_eq!(out.len(), self.row_bytes(values.len()), "bytes for {} {self} values", values.len());
        assert!(importance.is_none_or(|row| values.len().is_multiple_of(row.len())), "importance must span a row");
        match self {
            Self::F32 => float::encode_f32(values, out),
            Self::F16 => float::encode_f16(values, out),
            Self::BF16 => float::encode_bf16(values, out),
            Self::Q8_0 => Q8_0::quantize(isa, values, importance, out),
            Self::Q6K => Q6K::quantize(isa, values, importance, out),
            Self::Q5K => Q5K::quantize(isa, values, importance, out),
            Self::Q5_0 => Q5_0::quantize(isa, values, importance, out),
            Self::Q4K => Q4K::quantize(isa, values, importance, out),
            Self::Q4_0 => Q4_0::quantize(isa, values, importance, out),
            Self::Q8R => panic!("only a tensor has the scales of q8_r"),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::all().find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            anyhow!("unknown type `{name}`; the types are {}", Vec::from_iter(Self::all().map(Self::name)).join(", "))
        })
    }
}
