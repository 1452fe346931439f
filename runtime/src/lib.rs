//! The networks, the families that wire them together, and audio files.
//!
//! This crate is internal to `m3`: only what the `m3` crate exports is kept stable.

#![forbid(unsafe_code)]

pub mod arithmetic;
pub mod audio;
mod draft;
pub mod estimate;
pub mod higgs;
pub mod memory;
pub mod music3;
pub mod nn;
mod request;
pub mod time;
mod tokenizer;
