//! What the integration tests share: a tiny package, a folder to run the programs in, and a client for the server.

pub mod adapters;
pub mod checkpoints;
pub mod common;
pub mod editing;
pub mod gpu;
pub mod listener;
pub mod paper;
pub mod server;
pub mod solver;
pub mod watch;
pub mod wgpu;

use std::path::PathBuf;

/// Where Cargo puts the programs: above the test program's own folder.
fn programs() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
}
