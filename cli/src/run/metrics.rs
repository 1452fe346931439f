//! `--metrics`, for songs and speech alike.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use m3_api::session::Summary;
use serde_json::{Map, Value, json};

/// Writes the fields of `run`, and its times and memory. Its times begin after `opening`, and these at the program's start.
pub fn write(path: &Path, run: Value, summary: &Summary, started: Instant, opening: Duration) -> Result<()> {
    let own = json!({
        "m3_metrics": 1, "peak_host_bytes": m3_measure::peak_host_bytes(), "peak_device_bytes": summary.peak_device_bytes,
    });
    let mut fields =
        Map::from_iter([&run, &summary.times, &own].into_iter().filter_map(Value::as_object).flat_map(Map::clone));
    for key in ["load_s", "first_audio_s"] {
        fields[key] = json!(fields[key].as_f64().unwrap_or(0.0) + opening.as_secs_f64());
    }
    fields["wall_s"] = json!(started.elapsed().as_secs_f64());
    m3_files::atomic::write(path, serde_json::to_string_pretty(&fields)? + "\n")
}
