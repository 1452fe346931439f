//! Ctrl-C: the first asks the work to stop, and the second ends the process.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use m3_api::Cancelled;

use crate::terminal::say;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn catch_interrupts() {
    // Without a handler the run still stops, but leaves its temporary files.
    let _ = ctrlc::set_handler(interrupt);
}

pub fn stop_if_interrupted() -> Result<()> {
    if INTERRUPTED.load(Relaxed) { Err(Cancelled.into()) } else { Ok(()) }
}

fn interrupt() {
    if INTERRUPTED.swap(true, Relaxed) {
        std::process::exit(130);
    }
    say("\nstopping after this step; interrupt again to quit at once");
}
