//! The two programs: arguments, progress and exit codes. They are a library so that the Python package, whose commands
//! call them, carries the code only once.

#![forbid(unsafe_code)]

mod batch;
pub mod convert;
mod interrupt;
pub mod run;
mod terminal;
