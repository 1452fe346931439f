//! Estimates a song's time on some NVIDIA cards, from what the simulator counts at the released model's widths and from
//! the cards' data sheets. `docs/dev/performance.md` describes the method.
//!
//! ```sh
//! cargo run --example estimate -- [--spec SPEC] [--stored] [--kv-q8] [--no-tables] [--every-step] [--kernels]
//! ```

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use m3::{DitArithmetic, Event, KvType, Precision, Request, Stage};
use m3_cuda_sim::{Config, Gpu, KernelCounters, Report};
use m3_kernels::cuda;
use m3_measure::bench::{Part, configs, synthetic_weights};
use m3_runtime::music3::{Devices, Engine, Probe};

// The song: 60 s at 30 steps, after a prompt of 1,000 tokens.
const SECONDS: f64 = 60.0;
const FRAMES: f64 = 1501.0;
const WINDOWS: f64 = 14.0;
/// A window's runs of the DiT with both rows and with one, as the solver takes them in q4_0 on a trained network.
const DIT_RUNS: [f64; 2] = [12.0, 2.0];
const PROMPT_TOKENS: usize = 1000;
const LAYERS: f64 = 36.0;

// What a kernel is assumed to reach of the limit that bounds it, and what a launch adds.
const OF_BANDWIDTH: f64 = 0.85;
const OF_ARITHMETIC: f64 = 0.65;
/// What L2 gives a multiprocessor in a clock. No data sheet has it.
const L2_BYTES_A_CLOCK: f64 = 16.0;
const LAUNCH_SECONDS: f64 = 3e-6;
const OVERLAPPED_LAUNCH_SECONDS: f64 = 1e-6;

/// The rates are dense ones, at the boost clock; that of f16 is with f32 sums.
struct Card {
    name: &'static str,
    multiprocessors: u32,
    gb_per_s: f64,
    f32_tflops: f64,
    f16_tflops: f64,
    int8_tops: f64,
    overlaps: bool,
}

/// What `mma.sync` reaches of an H100's published rates, which need `wgmma`.
const WITHOUT_WGMMA: f64 = 0.62;

#[rustfmt::skip]
const CARDS: [Card; 4] = [
    Card { name: "RTX 3060", multiprocessors: 28, gb_per_s: 360.0, f32_tflops: 12.7, f16_tflops: 25.5, int8_tops: 101.9, overlaps: false },
    Card { name: "RTX 4090", multiprocessors: 128, gb_per_s: 1008.0, f32_tflops: 82.6, f16_tflops: 165.2, int8_tops: 660.6, overlaps: false },
    Card { name: "RTX 5090", multiprocessors: 170, gb_per_s: 1792.0, f32_tflops: 104.8, f16_tflops: 209.5, int8_tops: 838.0, overlaps: true },
    Card { name: "H100", multiprocessors: 132, gb_per_s: 3350.0, f32_tflops: 66.9, f16_tflops: 989.0 * WITHOUT_WGMMA, int8_tops: 1979.0 * WITHOUT_WGMMA, overlaps: true },
];

#[derive(Parser)]
struct Args {
    /// A type, or any spec that m3-convert knows
    #[arg(long, default_value = "q4_0")]
    spec: String,
    /// As --dit-arithmetic stored
    #[arg(long)]
    stored: bool,
    /// As --kv-type q8_0
    #[arg(long)]
    kv_q8: bool,
    /// Without the depth decoder's tables, as when memory is tight
    #[arg(long)]
    no_tables: bool,
    /// As --step-tolerance 0
    #[arg(long)]
    every_step: bool,
    /// Also print each kernel's line
    #[arg(long)]
    kernels: bool,
}

/// Launches of one kernel with one number of blocks.
type Grid = (String, u64);

#[derive(Clone, Default)]
struct Work(BTreeMap<Grid, KernelCounters>);

impl Work {
    fn of(report: Report) -> Self {
        let grids = report.by_blocks.into_iter().flat_map(|(kernel, grids)| {
            grids.into_iter().map(move |(blocks, counters)| ((kernel.clone(), blocks), counters))
        });
        Self(grids.collect())
    }

    fn plus(mut self, other: &Work, factor: f64) -> Self {
        for (grid, counters) in &other.0 {
            self.0.entry(grid.clone()).or_default().add(counters, factor);
        }
        self
    }

    fn times(&self, factor: f64) -> Self {
        Self::default().plus(self, factor)
    }

    /// Over one kernel, or all.
    fn sum(&self, kernel: Option<&str>, term: impl Fn(&Grid, &KernelCounters) -> f64) -> f64 {
        let grids = self.0.iter().filter(|((name, _), _)| kernel.is_none_or(|kernel| kernel == name));
        grids.map(|(grid, counters)| term(grid, counters)).sum()
    }
}

/// The bytes that pass the L2 cache. Tiled kernels and the depth decoder's attention read what is in the cache.
fn traffic((kernel, _): &Grid, counters: &KernelCounters) -> f64 {
    let is = |families: &[&str]| families.iter().any(|family| kernel.starts_with(family));
    let read = match () {
        () if is(&["gemv"]) => counters.weight_bytes_read,
        () if is(&["gemm", "int8", "flash", "conv", "attend_short"]) => 0,
        () => counters.bytes_read,
    };
    (read + counters.bytes_written) as f64
}

fn tensor_operations(_: &Grid, counters: &KernelCounters) -> f64 {
    2.0 * (counters.f16_products + counters.int8_products) as f64
}

impl Card {
    /// The longest of the traffic to memory, that to L2, the tensor-core products and the issue of instructions; and the
    /// launches. All but the first take as long as the multiprocessor with the most blocks does.
    fn seconds(&self, grid: &Grid, counters: &KernelCounters, is_decoding: bool) -> f64 {
        let memory = traffic(grid, counters) / (1e9 * self.gb_per_s * OF_BANDWIDTH);
        // At its f32 rate, a multiprocessor does 256 operations in a clock.
        let l2_bytes_per_s = 1e12 * self.f32_tflops / 256.0 * L2_BYTES_A_CLOCK;
        let l2 = (counters.bytes_read + counters.bytes_written) as f64 / (l2_bytes_per_s * OF_BANDWIDTH);
        let filled = grid.1 as f64 / grid.1.next_multiple_of(self.multiprocessors.into()) as f64;
        let products =
            2e-12 * (counters.f16_products as f64 / self.f16_tflops + counters.int8_products as f64 / self.int8_tops);
        // At its f32 rate, a card issues an instruction for each 64 operations.
        let issue = 64e-12 * counters.instructions as f64 / self.f32_tflops;
        let launch = if self.overlaps && is_decoding { OVERLAPPED_LAUNCH_SECONDS } else { LAUNCH_SECONDS };
        memory.max(l2.max(products.max(issue) / OF_ARITHMETIC) / filled) + launch * counters.launches as f64
    }
}

/// Makes a song in one step, with only one part of the model at its real widths, and returns the work of some stages.
fn count<const N: usize>(
    (args, card): (&Args, &Card),
    part: Part,
    layers: usize,
    request: &Request,
    stages: [Stage; N],
) -> Result<[Work; N]> {
    let config = Config { arch: 89, sms: card.multiprocessors as _, dry: true, sampled: true, ..Config::default() };
    let gpu = Gpu::new(&config).context("the simulator needs Linux, and M3_REAL_CUDA unset")?;
    let mut devices = Devices::on(cuda::open(cuda::Options::new(gpu.ordinal(), Precision::Fast))?)?;
    devices.overlap = false;
    devices.dit_arithmetic = if args.stored { DitArithmetic::Stored } else { DitArithmetic::Auto };
    devices.kv_type = if args.kv_q8 { KvType::Q8_0 } else { KvType::F16 };
    let mut engine = Engine::new(synthetic_weights(&configs(Some(part), Some(layers)), &args.spec)?, devices)?;
    let mut works = stages.map(|_| Work::default());
    // The first run also times the tile shapes.
    for run in 0..2 {
        // Another caption, so that the last one's keys are not kept.
        let mut request = request.clone();
        request.caption = request.caption.replace('a', ["b", "c"][run]);
        works = stages.map(|_| Work::default());
        engine.generate(&request, Probe::default(), &mut |event| {
            let Event::Progress { stage, .. } = event else { return Ok(()) };
            let report = gpu.take_report();
            ensure!(report.faults.is_empty(), "{:?}", report.faults);
            if let Some(index) = stages.iter().position(|wanted| *wanted == stage) {
                works[index] = std::mem::take(&mut works[index]).plus(&Work::of(report), 1.0);
            }
            Ok(())
        })?;
    }
    Ok(works)
}

/// The same with all the layers, from the work with one and with two.
fn count_all<const N: usize>(
    args: (&Args, &Card),
    part: Part,
    request: &Request,
    stages: [Stage; N],
) -> Result<[Work; N]> {
    let [one, two] = [count(args, part, 1, request, stages)?, count(args, part, 2, request, stages)?];
    Ok(std::array::from_fn(|stage| two[stage].times(LAYERS - 1.0).plus(&one[stage], 2.0 - LAYERS)))
}

fn request(tokens: usize, frames: usize) -> Request {
    // The stand-in tokenizer has a token for each byte.
    let mut request = Request::new("a".repeat(tokens), "a");
    (request.settings.duration, request.settings.steps) = (Some((frames as f64 + 0.5) / 25.0), 1);
    request
}

/// The DiT's tiles are chosen for each card.
fn dit_work(args: &Args, card: &Card) -> Result<Work> {
    let runs = if args.every_step { [30.0, 0.0] } else { DIT_RUNS };
    let mut request = request(1, 200);
    let mut work = Work::default();
    for runs in runs.into_iter().filter(|runs| *runs > 0.0) {
        let [run] = count_all((args, card), Part::Dit, &request, [Stage::Flow])?;
        work = work.plus(&run, WINDOWS * runs);
        request.settings.guidance = 1.0;
    }
    Ok(work)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let any = (&args, &CARDS[1]);
    // A sampled kernel stores nothing, so decoding stays at its first position. That is made the song's mean one.
    let (position, frames) = (PROMPT_TOKENS + FRAMES as usize / 2, if args.no_tables { 199 } else { 299 });
    let [decoding] = count_all(any, Part::Ar, &request(position, frames), [Stage::Compose])?;
    let [prompt] = count_all(any, Part::Ar, &request(PROMPT_TOKENS, 1), [Stage::Prompt])?;
    let [vocoder] = count(any, Part::Vocoder, 1, &request(1, 100), [Stage::Vocoder])?;
    let frame = decoding.times(1.0 / (frames + 1) as f64);
    println!(
        "Estimates, not measurements, for {SECONDS} s in {}. A frame reads {:.3} GB of weights and {:.3} GB in all, in {:.0} \
         launches.\n",
        args.spec,
        frame.sum(None, |_, counters| counters.weight_bytes_read as f64) / 1e9,
        frame.sum(None, traffic) / 1e9,
        frame.sum(None, |_, counters| counters.launches as f64),
    );
    let on_each = |work: Work| vec![work; CARDS.len()];
    let stages = [
        ("Prompt", on_each(prompt)),
        ("Decoding", on_each(decoding.times(FRAMES / (frames + 1) as f64))),
        ("DiT", CARDS.iter().map(|card| dit_work(&args, card)).collect::<Result<_>>()?),
        ("Vocoder", on_each(vocoder.times(SECONDS / 4.0))),
    ];

    let names = CARDS.map(|card| card.name).join(" | ");
    println!("| Stage | Traffic | On tensor cores | {names} |\n|{}", "---|".repeat(7));
    let mut totals = [0.0; CARDS.len()];
    for (stage, works) in &stages {
        let line = |kernel: Option<&str>| {
            let seconds: [f64; CARDS.len()] = std::array::from_fn(|card| {
                works[card].sum(kernel, |grid, counters| CARDS[card].seconds(grid, counters, *stage == "Decoding"))
            });
            println!(
                "| {} | {:.0} GB | {:.0} TOP | {} |",
                kernel.map_or((*stage).into(), |kernel| format!("- {kernel}")),
                works[0].sum(kernel, traffic) / 1e9,
                works[0].sum(kernel, tensor_operations) / 1e12,
                seconds.map(|seconds| format!("{seconds:.1} s")).join(" | ")
            );
            seconds
        };
        for (total, seconds) in totals.iter_mut().zip(line(None)) {
            *total += seconds;
        }
        let kernels = works.iter().flat_map(|work| work.0.keys()).map(|(kernel, _)| kernel.as_str());
        for kernel in BTreeSet::from_iter(kernels.filter(|_| args.kernels)) {
            line(Some(kernel));
        }
    }
    println!("| **All** | | | {} |", totals.map(|seconds| format!("**{seconds:.1} s**")).join(" | "));
    Ok(())
}
