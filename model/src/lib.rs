//! What a model is, apart from running it.
//!
//! A family's [`config`]s imply an [`inventory`] of tensors, and together they are a [`design`]. A [`source`] is a file
//! in any known layout, checked against that. [`package::open`] turns a folder of GGUFs into [`Weights`], ready to run.
//!
//! This crate is internal to `m3-music`: its items may change in any release.

#![forbid(unsafe_code)]

pub mod alignment;
mod component;
pub mod config;
pub mod container;
pub mod design;
mod event;
pub mod folders;
pub mod higgs;
#[cfg(feature = "hub")]
pub mod hub;
pub mod inventory;
pub mod lora;
pub mod package;
pub mod rows;
pub mod sidecars;
pub mod source;
pub mod tokenizer;
pub mod toy;
mod version;
mod weights;

pub use component::{Component, Family};
pub use config::Configs;
pub use event::{Event, Listener};
pub use weights::{FileWatch, WeightFile, Weights};
