//! Benchmarks, evaluations, calibration and traces. Unlike the front ends, these reach into the engines.

#![forbid(unsafe_code)]

pub mod bench;
mod calibrate;
mod costs;
pub mod eval;
mod material;
mod probes;
pub mod prompts;
pub mod selftest;

use m3_api::{Message, Stage};
pub use m3_kernels::host::peak_bytes as peak_host_bytes;

pub use self::calibrate::calibrate;
pub use self::material::Material;
pub use self::probes::Probes;

/// What a long measurement tells on its way.
pub enum Step<'a> {
    /// One part of the work begins.
    Begin(String),
    Notice(&'a Message),
    /// A stage, what is done of it, and its total.
    Progress(Stage, usize, usize),
}

type Listener<'a> = &'a mut dyn FnMut(Step);

/// An error in a program's options rather than in its work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

pub fn usage(message: impl std::fmt::Display) -> anyhow::Error {
    Usage(message.to_string()).into()
}

/// The library's refusal of an option.
pub fn misuse(error: anyhow::Error) -> anyhow::Error {
    usage(Message::word_error(&error, m3_api::Field::as_flag))
}
