//! Block formats, quantizers, and the files that hold them.
//!
//! A [`Tensor`] is a view of values stored as some [`DType`]. This crate knows no network and no folder.

mod blocks;
mod dtype;
#[cfg(feature = "feedback")]
pub mod feedback;
mod fit;
pub mod fp8;
pub mod gguf;
mod lanes;
mod mapping;
pub mod moments;
pub mod rotated;
mod tensor;

pub use blocks::unpack;
pub use dtype::DType;
pub use mapping::Overwritten;
pub use tensor::{Bytes, Tensor};
