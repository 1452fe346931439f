//! `m3-run selftest`.

use anyhow::{Result, ensure};
use m3_kernels::suite::{Scope, cases};

use super::args::Hardware;
use super::print;
use crate::Precision;
use crate::internal::terminal::{note, worded};

pub fn run(quick: bool, hardware: &Hardware) -> Result<()> {
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let (mut passed, mut failed) = (0, 0);
    for precision in hardware.precision.map_or(vec![Precision::Fast, Precision::Exact], |precision| vec![precision]) {
        let mut options = hardware.options(&None);
        options.precision = precision;
        let device = options.open_device_with(note)?;
        let (version, description) = (crate::internal::VERSION, device.backend().description());
        print(format_args!("m3 {version} on {os} {arch}, {description}, precision {precision:?}"))?;
        let failed_before = failed;
        for case in cases(if quick { Scope::Quick } else { Scope::Full }) {
            let outcome = case.run(&device);
            *if outcome.is_ok() { &mut passed } else { &mut failed } += 1;
            match outcome {
                Ok(snr) if snr.is_finite() => print(format_args!("  ok   {snr:5.1} dB  {}", case.name))?,
                Ok(_) => print(format_args!("  ok      equal  {}", case.name))?,
                Err(error) => print(format_args!("  FAILED         {}: {}", case.name, worded(&error)))?,
            }
        }
        drop(device);
        if failed > failed_before {
            // As before a song, which finds out and remembers whether the card passes with a feature turned off.
            if let Err(error) = options.open_devices(note) {
                note(&worded(&error).into());
            }
        }
    }
    print(format_args!("selftest: {passed} passed, {failed} failed"))?;
    ensure!(failed == 0, "some kernels give wrong results here; please send this report with a bug ticket");
    Ok(())
}
