//! Checking every kernel against a reference.

use anyhow::Result;
use m3_api::{Message, Options};
use m3_kernels::suite::{Scope, cases};

/// What a self-test finds.
pub enum Finding<'a> {
    /// The device that was opened.
    Device(String),
    /// A case, and its distance from the reference in dB.
    Case(&'a str, Result<f64>),
}

/// Runs the suite on the device that `options` come to. `quick` leaves out the real model's widths.
pub fn run(
    options: &Options,
    quick: bool,
    notify: fn(&Message),
    mut tell: impl FnMut(Finding) -> Result<()>,
) -> Result<()> {
    let device = m3_hardware::open_device(options, notify)?;
    tell(Finding::Device(device.backend().description()))?;
    let mut has_failed = false;
    for case in cases(if quick { Scope::Quick } else { Scope::Full }) {
        let outcome = case.run(&device);
        has_failed |= outcome.is_err();
        tell(Finding::Case(&case.name, outcome))?;
    }
    drop(device);
    // As before a song, which finds out and remembers whether the card passes with a feature turned off.
    if has_failed && let Err(error) = m3_hardware::open_devices(options, notify) {
        notify(&Message::word_error(&error, m3_api::Field::as_flag).into());
    }
    Ok(())
}
