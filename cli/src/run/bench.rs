//! `m3-run bench`, and the table that `--profile` shares with it.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use m3_api::{Event, Family, Request, parse_time};
use m3_files::size;
use m3_measure::bench::{self, Line, Part};

use super::args::{Hardware, count};
use super::progress::Progress;
use super::{misuse, print, usage};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Args {
    /// Songs, or speech
    #[arg(long, default_value = "music3", value_parser = PossibleValuesParser::new(Family::ALL.map(Family::name)).try_map(|name| name.parse::<Family>()))]
    family: Family,
    /// A type, or any spec that m3-convert knows
    #[arg(long = "type", value_name = "T", default_value = "q4_0")]
    spec: String,
    /// Seconds of audio [default: 60 on a GPU; on the CPU, 2 of song or 1 of speech]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<f64>,
    /// Denoising steps [default: 30 on a GPU, 1 on the CPU]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Songs at once; or pieces of speech, which are timed both at once and one at a time
    #[arg(long, value_name = "K", default_value_t = 1)]
    takes: usize,
    /// Only this part at full size, and the others tiny
    #[arg(long)]
    only: Option<Part>,
    /// At most this many layers in the language model and in the DiT, for a small machine
    #[arg(long, value_name = "N", value_parser = count(1000))]
    layers: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Hardware")]
    hardware: Hardware,
}

const HEAVIEST: usize = 14;

/// With `limits`, in GB/s and GFLOP/s, each line also shows its share of the one that bounds it.
pub fn table(lines: &[Line], limits: Option<[f64; 2]>) -> String {
    let mut table =
        format!("{:46} {:>8} {:>9} {:>10} {:>8} {:>9}", "", "count", "seconds", "ms each", "GB/s", "GFLOP/s");
    for Line { name, bound_by, count, seconds, gb_per_s, gflop_per_s } in lines {
        let each = 1e3 * seconds / *count as f64;
        table += &format!("\n{name:46} {count:8} {seconds:9.3} {each:10.3} {gb_per_s:8.1} {gflop_per_s:9.0}");
        if let Some([bandwidth, arithmetic]) = limits {
            let share = if *bound_by == "bandwidth" { gb_per_s / bandwidth } else { gflop_per_s / arithmetic };
            table += &format!(" {:4.0}% of {bound_by}", 100.0 * share);
        }
    }
    table
}

fn song(args: &Args) -> Result<bench::Results> {
    let mut request = Request::new("", "");
    (request.settings.duration, request.settings.steps, request.takes) =
        (args.duration, args.steps.unwrap_or(1), args.takes);
    request.validate().map_err(misuse)?;

    let weights = bench::synthetic_weights(&bench::configs(args.only, args.layers), &args.spec).map_err(misuse)?;
    let mut progress = Progress::default();
    bench::run(weights, &args.hardware.options(), (args.duration, args.steps, args.takes), &mut |event| {
        match event {
            Event::Message(notice) => progress.aside(|| note(notice)),
            Event::Progress { stage, done, total } => progress.count(stage, done, total),
            _ => {}
        }
        Ok(())
    })
}

fn speech(args: &Args) -> Result<bench::Results> {
    if args.steps.is_some() || args.only.is_some() {
        return Err(usage("--steps and --only are for --family music3"));
    }
    if !(1..=32).contains(&args.takes) {
        return Err(usage("--takes must be from 1 to 32 for speech"));
    }
    if args.duration.is_some_and(|seconds| !(0.0..=300.0).contains(&seconds)) {
        return Err(usage("--duration must be from 0 to 300 for speech"));
    }
    let weights = bench::speech::synthetic_weights(&bench::speech::configs(args.layers), &args.spec).map_err(misuse)?;
    bench::speech::run(weights, &args.hardware.options(), args.duration, args.takes, note)
}

pub fn run(args: &Args) -> Result<()> {
    let results = if args.family == Family::Higgs { speech(args) } else { song(args) }?;
    if args.json {
        return print(serde_json::to_string_pretty(&results)?);
    }

    let bench::Results { device, variant, duration_s, steps, takes, wall_s, .. } = &results;
    let limits @ [bandwidth, arithmetic] = [results.limit_gb_per_s, results.limit_gflop_per_s];
    print(format_args!("{device}: reads {bandwidth:.1} GB/s, multiplies at {arithmetic:.0} GFLOP/s"))?;
    let work = match args.family {
        Family::Music3 => format!(
            ", slim head, {} DiT: {takes} x {duration_s} s at {steps} steps",
            results.dit_arithmetic.unwrap_or_default()
        ),
        Family::Higgs => format!(": {duration_s} s of cloned speech"),
    };
    print(format_args!("synthetic {variant}{work} in {wall_s:.1} s\n"))?;
    if let Some(bench::speech::Book { one_at_a_time_s, at_once_s, peak_host_bytes }) = &results.book {
        let gain = one_at_a_time_s / at_once_s;
        print(format_args!(
            "{takes} such pieces take {one_at_a_time_s:.1} s one at a time, and {at_once_s:.1} s at once"
        ))?;
        print(format_args!("at once, the throughput is {gain:.2} times as high, and the samples are the same"))?;
        for (text, peak) in peak_host_bytes.iter().filter_map(|&(text, peak)| Some((text, peak?))) {
            print(format_args!("with {} of text, the peak memory is {} MB", size(text as u64), peak / 1_000_000))?;
        }
        print("")?;
    }
    print(table(&results.stages, Some(limits)))?;
    print(format_args!("\n{}", table(&results.kernels[..results.kernels.len().min(HEAVIEST)], Some(limits))))
}
