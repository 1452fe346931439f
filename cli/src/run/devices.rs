//! `m3-run devices`.

use anyhow::Result;
use m3_api::{Processor, Size, survey};
use serde_json::json;

use super::args::Hardware;
use super::print;
use crate::terminal::{note, worded};

pub fn run(as_json: bool, hardware: &Hardware) -> Result<()> {
    let found = survey(&hardware.options(), note);
    if as_json {
        let entry = |Processor { backend, device, kind, name, free_bytes, chosen }: &Processor| {
            let (problem, free_bytes) = (free_bytes.as_ref().err().map(worded), free_bytes.as_ref().ok());
            json!({"backend": backend, "device": device, "kind": kind, "name": name, "free_bytes": free_bytes, "problem": problem, "chosen": chosen})
        };
        return print(format_args!(
            "{:#}",
            json!({"m3_devices": 1, "devices": Vec::from_iter(found.iter().map(entry))})
        ));
    }

    print(format_args!("  {:7}  {:6}  {:10}  {:>11}  name", "backend", "device", "kind", "free memory"))?;
    for Processor { backend, device, kind, name, free_bytes, chosen } in &found {
        let (mark, device) = (if *chosen { '*' } else { ' ' }, device.map_or(String::new(), |it| it.to_string()));
        let (memory, problem) = match free_bytes {
            Ok(Some(bytes)) => (Size(*bytes).to_string(), String::new()),
            Ok(None) => ("unknown".into(), String::new()),
            Err(error) => (String::new(), format!(", which cannot be used: {}", worded(error))),
        };
        print(format_args!("{mark} {backend:7}  {device:6}  {kind:10}  {memory:>11}  {name}{problem}"))?;
    }
    match found.iter().any(|found| found.chosen) {
        true => print("* would be used, if the model fits on it and it passes the checks of its first run"),
        false => print("With these options, none would be used"),
    }
}
