//! `--metrics`, for songs and speech alike.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use m3_api::Destination;
use m3_api::order::json::object;
use m3_api::session::{Session, Summary, Take};
use serde_json::json;

use crate::terminal::note;

/// The top level describes the first take. The summary's times begin after `opening`, and these at the program's start.
pub fn write(path: &Path, session: &Session, summary: &Summary, started: Instant, opening: Duration) -> Result<()> {
    let about = session.loaded().context("no model is loaded")?.about();
    let describe = |take: &Take| {
        let mut fields = object(json!({
            "seed": take.seed, "samples": take.samples, "stop_reason": take.stop_reason,
            "backend": about.backend, "variant": about.variant,
        }));
        fields.extend(object(match &take.recipe {
            Some(recipe) => json!({
                "frames": recipe.frames(), "log_likelihood": take.log_likelihood, "precision": recipe.precision,
                "dit_arithmetic": recipe.dit_arithmetic, "kv_type": recipe.kv_type, "dit_work": take.dit_work,
                "step_tolerance": recipe.settings.step_tolerance,
            }),
            None => json!({"frames": take.pieces.iter().map(|it| it.frames).sum::<usize>(), "pieces": take.pieces}),
        }));
        fields
    };
    let takes = Vec::from_iter(summary.takes.iter().map(describe));
    let mut fields = takes[0].clone();
    fields.extend(summary.takes[0].recipe.as_ref().map(|_| ("takes".into(), json!(takes))));
    fields.extend(object(&summary.times));
    fields.extend(object(json!({
        "m3_metrics": 1, "peak_host_bytes": m3_measure::peak_host_bytes(), "peak_device_bytes": summary.peak_device_bytes,
    })));
    for key in ["load_s", "first_audio_s"] {
        fields[key] = json!(fields[key].as_f64().unwrap_or(0.0) + opening.as_secs_f64());
    }
    fields["wall_s"] = json!(started.elapsed().as_secs_f64());
    let is_earlier_metrics = m3_files::read_json(path).is_ok_and(|json| json.get("m3_metrics").is_some());
    let json = serde_json::to_string_pretty(&fields)? + "\n";
    Destination::replace(path, json.as_bytes(), is_earlier_metrics).map(|notice| notice.iter().for_each(note))
}
