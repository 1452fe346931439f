//! The networks, and the families that wire them together.
//!
//! This crate is internal to `m3-music`: only what that exports is kept stable.

#![forbid(unsafe_code)]

pub mod arithmetic;
pub mod estimate;
pub mod higgs;
mod listener;
pub mod memory;
pub mod music3;
pub mod nn;
mod options;
pub mod time;
mod tokenizer;
