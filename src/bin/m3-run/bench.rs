//! `m3-run bench`, and the table that `--profile` shares with it.

use anyhow::Result;
use m3::internal::bench::{self, Line};
use m3::{Event, Request};
use m3_model::Family;

use crate::args::Bench;
use crate::progress::Progress;
use crate::{misuse, print, usage};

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

fn song(args: &Bench) -> Result<bench::Results> {
    let mut request = Request::new("", "");
    (request.settings.duration, request.settings.steps, request.takes) =
        (args.duration, args.steps.unwrap_or(1), args.takes);
    request.validate().map_err(misuse)?;

    let weights = bench::synthetic_weights(&bench::configs(args.only, args.layers), &args.spec).map_err(misuse)?;
    let mut progress = Progress::default();
    bench::run(weights, &args.hardware.options(&None), (args.duration, args.steps, args.takes), &mut |event| {
        match event {
            Event::Message(notice) => progress.tell("note", notice),
            Event::Progress { stage, done, total } => progress.update(stage, done, total),
            _ => {}
        }
        Ok(())
    })
}

fn speech(args: &Bench) -> Result<bench::Results> {
    if args.steps.is_some() || args.only.is_some() || args.takes != 1 {
        return Err(usage("--steps, --only and --takes are for --family music3"));
    }
    if args.duration.is_some_and(|seconds| !(0.0..=300.0).contains(&seconds)) {
        return Err(usage("--duration must be from 0 to 300 for speech"));
    }
    let weights = bench::speech::synthetic_weights(&bench::speech::configs(args.layers), &args.spec).map_err(misuse)?;
    bench::speech::run(weights, &args.hardware.options(&None), args.duration, m3::internal::terminal::note)
}

pub fn run(args: &Bench) -> Result<()> {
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
    print(table(&results.stages, Some(limits)))?;
    print(format_args!("\n{}", table(&results.kernels[..results.kernels.len().min(HEAVIEST)], Some(limits))))
}
