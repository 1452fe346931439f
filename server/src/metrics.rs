//! Counts, for Prometheus.

use prometheus::core::Collector;
use prometheus::{Counter, CounterVec, GaugeVec, Opts, Registry, TextEncoder};

pub struct Metrics {
    registry: Registry,
    pub open: GaugeVec,
    pub accepted: Counter,
    pub ended: CounterVec,
    pub batches: CounterVec,
    pub busy: Counter,
    pub audio: Counter,
    pub responses: CounterVec,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
            metric
                .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
                .expect("a valid metric")
        }
        let registry = Registry::new();
        let counter = |name, help| add(&registry, Counter::new(name, help));
        let labelled = |name, label, help| add(&registry, CounterVec::new(Opts::new(name, help), &[label]));
        let open = Opts::new("m3_jobs", "Jobs and speech requests that are queued or running.");
        Self {
            open: add(&registry, GaugeVec::new(open, &["status"])),
            accepted: counter("m3_jobs_accepted_total", "Jobs and speech requests that were queued."),
            ended: labelled("m3_jobs_ended_total", "status", "Jobs and speech requests that are over."),
            batches: labelled("m3_batches_total", "size", "Batches begun, by their number of requests."),
            busy: counter("m3_busy_seconds_total", "Time spent on batches that are over."),
            audio: counter("m3_audio_seconds_total", "Audio made."),
            responses: labelled("m3_http_responses_total", "code", "Responses begun."),
            registry,
        }
    }

    pub fn text(&self) -> String {
        TextEncoder.encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
