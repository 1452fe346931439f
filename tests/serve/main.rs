//! `m3-run serve` as its clients see it, on a tiny model. Each test starts its own server on a free loopback port.

#[allow(dead_code)]
#[path = "../run/common.rs"]
mod common;
mod folder;
mod guard;
mod higgs;
mod jobs;
mod queue;
mod server;
mod soak;
mod speech;
