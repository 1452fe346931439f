//! The networks. Each loads its weights onto a device and records its forward pass as ops, for any back end.

pub mod condition;
pub mod dac;
pub mod depth;
pub mod dit;
mod loader;
pub mod qwen3;
pub mod stack;

pub use loader::Loader;
