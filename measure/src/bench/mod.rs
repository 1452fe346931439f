//! The benchmark: the real pipeline on synthetic weights of the real shapes, against the device's measured limits.

pub mod speech;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use m3_api::{DitArithmetic, Event, KvType, Options, Request, Stage};
use m3_convert::{PlannedTensor, synthetic};
use m3_kernels::profile::{Kind, Profile, Tally};
use m3_kernels::{Workload, random};
use m3_model::{Configs, Weights};
use m3_runtime::music3::{Engine, Probe};
use serde::Serialize;

/// About the length of a structured caption and a song's lyrics; on the CPU, a part of that.
const PROMPT_TOKENS: [usize; 2] = [64, 512];

/// A stage or a kind of op, and its speed.
#[derive(Serialize)]
pub struct Line {
    pub name: String,
    /// `bandwidth` or `arithmetic`.
    pub bound_by: &'static str,
    /// Frames, steps, tokens, windows or calls.
    pub count: u64,
    pub seconds: f64,
    pub gb_per_s: f64,
    pub gflop_per_s: f64,
}

impl Line {
    fn new(name: String, workload: Workload, Tally { calls: count, seconds, bytes, flops }: Tally) -> Self {
        let bound_by = if workload == Workload::Step { "bandwidth" } else { "arithmetic" };
        let rate = |amount: u64| amount as f64 / seconds / 1e9;
        Self { name, bound_by, count, seconds, gb_per_s: rate(bytes), gflop_per_s: rate(flops) }
    }
}

#[derive(Serialize)]
pub struct Results {
    pub m3_bench: u32,
    pub device: String,
    pub variant: String,
    /// None for speech.
    pub dit_arithmetic: Option<DitArithmetic>,
    pub kv_type: KvType,
    pub duration_s: f64,
    pub steps: usize,
    pub takes: usize,
    pub limit_gb_per_s: f64,
    pub limit_gflop_per_s: f64,
    /// Each stage with the device to itself.
    pub stages: Vec<Line>,
    /// The slowest first.
    pub kernels: Vec<Line>,
    /// The whole song as `m3-run` makes it, with the weights loaded.
    pub wall_s: f64,
    /// The first take's [share](m3_api::Song::dit_work). None for speech.
    pub dit_work: Option<f64>,
    /// For speech in several pieces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub book: Option<speech::Book>,
}

/// The ops that have a time, the slowest first.
pub fn kernels(tallies: BTreeMap<Kind, Tally>) -> Vec<Line> {
    let line = |(kind, tally): (Kind, Tally)| {
        Line::new(format!("{} {} {}", kind.section, kind.op, kind.shape), kind.workload, tally)
    };
    let mut lines = Vec::from_iter(tallies.into_iter().filter(|(_, tally)| tally.seconds > 0.0).map(line));
    lines.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    lines
}

/// A part of the model that can be measured alone.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Ar,
    Dit,
    Vocoder,
}

/// The released model's sizes, with a byte-level tokenizer and at most `layers` layers. With `only`, the other
/// parts are tiny.
pub fn configs(only: Option<Part>, layers: Option<usize>) -> Configs {
    let of = |part| {
        if only.is_none_or(|only| only == part) { synthetic::released_configs() } else { synthetic::tiny_configs() }
    };
    let mut configs =
        Configs { transformer: of(Part::Dit).transformer, vocoder: of(Part::Vocoder).vocoder, ..of(Part::Ar) };
    configs.condition_encoder.out_dim = configs.transformer.condition_dim;
    configs.language_model.vocab_size = configs.language_model.semantic_vocab_size + 512;
    for count in [&mut configs.language_model.num_hidden_layers, &mut configs.transformer.num_layers] {
        *count = layers.map_or(*count, |most| most.min(*count));
    }
    configs
}

/// Untrained weights under a spec, with the slim head. Tensors that are alike share their bytes in the host's memory,
/// though each is far larger than a cache; where a back end packs them, each is a copy of its own.
pub fn synthetic_weights(configs: &Configs, spec: &str) -> Result<Weights> {
    let weights = Weights::new(spec, configs.clone(), synthetic::tiny_tokenizer())?;
    Ok(fill(weights, synthetic::tensors(configs, spec, true)?))
}

fn fill<C>(mut weights: Weights<C>, tensors: Vec<PlannedTensor>) -> Weights<C> {
    let mut made = HashMap::new();
    for PlannedTensor { component, name, shape, dtype, .. } in tensors {
        let role = String::from_iter(name.chars().filter(|character| !character.is_ascii_digit()));
        let tensor = made.entry((role, shape.clone(), dtype)).or_insert_with(|| {
            let inputs = shape[1..].iter().product::<usize>();
            let (centre, scale) =
                if inputs == 1 || name.ends_with("alpha") { (0.5, 0.01) } else { (0.0, (inputs as f32).powf(-0.5)) };
            random::tensor(dtype, &shape, 0, centre, scale)
        });
        weights.insert(component, name, tensor.clone());
    }
    weights
}

/// The work of some sections, in `seconds` or else in the sum of their ops' times.
fn stage(tallies: &BTreeMap<Kind, Tally>, name: &str, sections: &[&str], seconds: Option<f64>, calls: usize) -> Line {
    let (mut total, mut workload) = (Tally::default(), Workload::Bulk);
    for (kind, tally) in tallies.iter().filter(|(kind, _)| sections.contains(&kind.section)) {
        total.add(tally);
        workload = kind.workload;
    }
    Line::new(name.into(), workload, Tally { seconds: seconds.unwrap_or(total.seconds), calls: calls as u64, ..total })
}

/// A duration or a number of steps that is none gets a default that suits the device.
pub fn run(
    weights: Weights,
    options: &Options,
    (duration, steps, takes): (Option<f64>, Option<usize>, usize),
    listener: &mut dyn FnMut(Event) -> Result<()>,
) -> Result<Results> {
    let fits = |devices| {
        let mut request = Request::new("a".repeat(PROMPT_TOKENS[1]), "la");
        (request.takes, request.settings.duration) = (takes, duration.or(Some(60.0)));
        Engine::new(weights.clone(), devices)?.ensure_fits(&request)
    };
    let devices = m3_hardware::open_devices_for(options, fits, |notice| drop(listener(Event::Message(notice))))?;
    let backend = devices.compose.backend();
    let (limits, overlap) = (backend.measure_limits()?, devices.overlap);
    let (device, gpu) = (backend.description(), backend.is_asynchronous());
    // Timing each op costs the CPU nothing, but would stall a GPU.
    let profile = if gpu { Profile::counting() } else { Profile::timing() };
    let mut engine = Engine::new(weights, devices.profiled(&profile))?;

    let (duration_s, steps) =
        (duration.unwrap_or(if gpu { 60.0 } else { 2.0 }), steps.unwrap_or(if gpu { 30 } else { 1 }));
    let tokens = PROMPT_TOKENS[usize::from(gpu)];
    let mut song = |engine: &mut Engine, letters: String, seconds: f64, steps: usize| {
        let mut request = Request::new(letters, "la");
        (request.takes, request.settings.steps) = (takes, steps);
        // The stop code is held back for as long as the frames last.
        (request.settings.duration, request.settings.min_duration) = (Some(seconds), Some((seconds - 0.04).max(0.001)));
        let mut tokens = 0;
        let report = engine.generate(&request, Probe::default(), &mut |event| {
            if let Event::Progress { stage: Stage::Prompt, total, .. } = event {
                tokens = total;
            }
            listener(event)
        });
        report.map(|report| (report, tokens))
    };

    // The first song loads the weights, and has a GPU compile its kernels and choose its tiles.
    engine.set_overlap(false);
    song(&mut engine, "x".into(), duration_s.min(if gpu { 16.0 } else { 0.04 }), if gpu { steps } else { 1 })?;
    profile.take();
    let (report, prompt_tokens) = song(&mut engine, "a".repeat(tokens), duration_s, steps)?;
    let (times, tallies) = (report.times, profile.take_with_times()?);
    engine.set_overlap(overlap);
    let wall_s =
        if overlap { song(&mut engine, "b".repeat(tokens), duration_s, steps)?.0.times.wall_s } else { times.wall_s };
    profile.take();

    let stage = |name, sections: &[&str], seconds, calls| stage(&tallies, name, sections, seconds, calls);
    let frames = report.songs[0].recipe.frames();
    let windows = frames.saturating_sub(100).div_ceil(100).max(1);
    // A step counts as two rows.
    let dit_steps = report.songs.iter().map(|song| song.dit_work * (windows * steps) as f64).sum::<f64>();
    let mut stages = vec![
        stage("prompt token", &["prompt"], Some(times.prefill_s), prompt_tokens),
        stage("frame", &["LM", "depth"], Some(times.ar_s), frames + 1),
        stage("DiT step", &["condition", "DiT"], Some(times.flow_s), dit_steps.round() as usize),
        stage("vocoder window", &["vocoder"], Some(times.vocoder_s), takes * windows),
    ];
    if !gpu {
        stages.splice(
            2..2,
            [stage("LM step", &["LM"], None, frames + 1), stage("depth passes", &["depth"], None, frames + 1)],
        );
    }
    Ok(Results {
        m3_bench: 1,
        device,
        variant: engine.weights().name().to_owned(),
        dit_arithmetic: report.songs[0].recipe.dit_arithmetic,
        kv_type: options.kv_type,
        duration_s,
        steps,
        takes,
        limit_gb_per_s: limits.bytes_per_second / 1e9,
        limit_gflop_per_s: limits.flops_per_second / 1e9,
        stages,
        kernels: kernels(tallies),
        wall_s,
        dit_work: Some(report.songs[0].dit_work),
        book: None,
    })
}
