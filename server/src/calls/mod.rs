//! The bodies of the speech route, as each family's official server takes them, and the jobs that they stand for.

pub mod songs;
pub mod speech;
