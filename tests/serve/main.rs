//! `m3-run serve` as its clients see it, on a tiny model. Each test starts its own server on a free loopback port.

mod faults;
mod finishing;
mod folder;
mod guard;
mod higgs;
mod jobs;
mod queue;
mod soak;
mod speech;
