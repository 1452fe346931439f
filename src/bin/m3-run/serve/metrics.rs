//! Counts, in Prometheus' text format.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::lock;

pub struct Metric {
    /// A counter's ends in `_total`. Any other is a gauge.
    name: &'static str,
    label: Option<&'static str>,
    help: &'static str,
}

const fn metric(name: &'static str, label: Option<&'static str>, help: &'static str) -> Metric {
    Metric { name, label, help }
}

pub const OPEN: Metric = metric("m3_jobs", Some("status"), "Jobs and speech requests that are queued or running.");
pub const ACCEPTED: Metric = metric("m3_jobs_accepted_total", None, "Jobs and speech requests that were queued.");
pub const ENDED: Metric = metric("m3_jobs_ended_total", Some("status"), "Jobs and speech requests that are over.");
pub const BATCHES: Metric = metric("m3_batches_total", Some("size"), "Batches begun, by their number of requests.");
pub const BUSY: Metric = metric("m3_busy_seconds_total", None, "Time spent on batches that are over.");
pub const AUDIO: Metric = metric("m3_audio_seconds_total", None, "Audio made.");
pub const RESPONSES: Metric = metric("m3_http_responses_total", Some("code"), "Responses begun.");

/// By name, then by the label's value.
#[derive(Default)]
pub struct Metrics(Mutex<BTreeMap<&'static str, BTreeMap<String, f64>>>);

impl Metrics {
    pub fn add(&self, metric: Metric, label: impl ToString, amount: f64) {
        *lock(&self.0).entry(metric.name).or_default().entry(label.to_string()).or_default() += amount;
    }

    pub fn text(&self) -> String {
        let (values, mut text) = (lock(&self.0), String::new());
        for Metric { name, label, help } in [OPEN, ACCEPTED, ENDED, BATCHES, BUSY, AUDIO, RESPONSES] {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            match (label, values.get(name)) {
                (Some(label), series) => {
                    text.extend(
                        series.into_iter().flatten().map(|(of, value)| format!("{name}{{{label}=\"{of}\"}} {value}\n")),
                    );
                }
                (None, series) => text += &format!("{name} {}\n", series.map_or(0.0, |series| series.values().sum())),
            }
        }
        text
    }
}
