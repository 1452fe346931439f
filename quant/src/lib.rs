//! Block formats, quantizers, and the files that hold them.
//!
//! A [`Tensor`] is a view of values stored as some [`DType`]. This crate knows no network and no folder.

pub mod atomic;
mod blocks;
mod dtype;
mod fit;
pub mod gguf;
mod lanes;
mod mapping;
pub mod rotated;
mod tensor;

pub use blocks::unpack;
pub use dtype::DType;
pub use mapping::Overwritten;
pub use tensor::{Bytes, Tensor};
