//! `m3-run selftest`.

use anyhow::{Result, ensure};
use m3_api::Precision;
use m3_measure::selftest::{self, Finding};

use super::args::Hardware;
use super::print;
use crate::terminal::{note, worded};

pub fn run(quick: bool, hardware: &Hardware, version: &str) -> Result<()> {
    let system = format!("m3 {version} on {} {}", std::env::consts::OS, std::env::consts::ARCH);
    let (mut passed, mut failed) = (0, 0);
    for precision in hardware.precision.map_or(vec![Precision::Fast, Precision::Exact], |precision| vec![precision]) {
        let mut options = hardware.options();
        options.precision = precision;
        selftest::run(&options, quick, note, |finding| match finding {
            Finding::Device(device) => print(format_args!("{system}, {device}, precision {precision:?}")),
            Finding::Case(name, outcome) => {
                *if outcome.is_ok() { &mut passed } else { &mut failed } += 1;
                match outcome {
                    Ok(snr) if snr.is_finite() => print(format_args!("  ok   {snr:5.1} dB  {name}")),
                    Ok(_) => print(format_args!("  ok      equal  {name}")),
                    Err(error) => print(format_args!("  FAILED         {name}: {}", worded(&error))),
                }
            }
        })?;
    }
    print(format_args!("selftest: {passed} passed, {failed} failed"))?;
    ensure!(failed == 0, "some kernels give wrong results here; please send this report with a bug ticket");
    Ok(())
}
