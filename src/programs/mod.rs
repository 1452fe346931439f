//! The two programs: arguments, progress and exit codes. They are in the library so that the Python package, whose
//! commands call them, carries the code only once.

pub mod convert;
pub mod run;
