//! Checking every kernel against a reference.

use anyhow::{Result, ensure};
use m3_api::order::LoadOptions;
use m3_api::{Field, Message, Precision};
use m3_kernels::suite::{Scope, cases};

/// Prints a report on the device that `load` comes to, and fails if any case did. `quick` leaves out the real model's widths.
pub fn run(
    load: &LoadOptions,
    quick: bool,
    version: &str,
    notify: fn(&Message),
    print: fn(String) -> Result<()>,
) -> Result<()> {
    let system = format!("m3 {version} on {} {}", std::env::consts::OS, std::env::consts::ARCH);
    let worded = |error| Message::word_error(&error, Field::as_flag);
    let (mut passed, mut failed) = (0, 0);
    let mut options = load.options();
    for precision in load.precision.map_or(vec![Precision::Fast, Precision::Exact], |precision| vec![precision]) {
        options.precision = precision;
        let device = m3_hardware::open_device(&options, notify)?;
        print(format!("{system}, {}, precision {precision:?}", device.backend().description()))?;
        let failed_before = failed;
        for case in cases(if quick { Scope::Quick } else { Scope::Full }) {
            let outcome = case.run(&device);
            *if outcome.is_ok() { &mut passed } else { &mut failed } += 1;
            print(match outcome {
                Ok(snr) if snr.is_finite() => format!("  ok   {snr:5.1} dB  {}", case.name),
                Ok(_) => format!("  ok      equal  {}", case.name),
                Err(error) => format!("  FAILED         {}: {}", case.name, worded(error)),
            })?;
        }
        drop(device);
        // As before a song, which finds out and remembers whether the card passes with a feature turned off.
        if failed > failed_before
            && let Err(error) = m3_hardware::open_devices(&options, notify)
        {
            notify(&worded(error).into());
        }
    }
    print(format!("selftest: {passed} passed, {failed} failed"))?;
    ensure!(failed == 0, "some kernels give wrong results here; please send this report with a bug ticket");
    Ok(())
}
