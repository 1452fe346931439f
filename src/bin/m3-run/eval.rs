//! `m3-run eval`: runs the reference, then the variant on the reference's codes, and judges the difference.

use anyhow::{Context, Result, ensure};
use m3::internal::eval::{Comparison, Results};
use m3::internal::prompts;
use m3::internal::terminal::note;
use m3::{DitArithmetic, KvType, Preset};
use m3_model::Configs;
use m3_runtime::music3::{Devices, Engine, Trace};
use serde_json::json;

use crate::args::{DIT_ARITHMETICS, Hardware, KV_TYPES, PRESETS, choice};
use crate::material::{self, Song};
use crate::{print, usage};

/// The reference's logits and audio wait in memory for the variant's: about 5 MB a second.
const MOST_SECONDS: f64 = 1500.0;

#[derive(clap::Args)]
pub struct Args {
    /// The variant to measure from
    #[arg(long, value_name = "VARIANT")]
    reference: String,
    /// The variant to measure
    #[arg(long, value_name = "VARIANT")]
    variant: String,
    /// The preset that the reference renders with
    #[arg(long, value_name = "PRESET", value_parser = choice(PRESETS), conflicts_with = "steps")]
    reference_preset: Option<Preset>,
    /// The preset that the variant renders with [default: as the reference]
    #[arg(long, value_parser = choice(PRESETS), conflicts_with = "steps")]
    preset: Option<Preset>,
    /// The reference's arithmetic [default: stored if --dit-arithmetic, which is the variant's, is given; else auto]
    #[arg(long, value_name = "KIND", value_parser = choice(DIT_ARITHMETICS))]
    reference_dit_arithmetic: Option<DitArithmetic>,
    /// The reference's KV cache; --kv-type is the variant's alone
    #[arg(long, value_name = "T", value_parser = choice(KV_TYPES), default_value = "f16")]
    reference_kv_type: KvType,
    /// Fail if any head's mean KL is above this, in nats
    #[arg(long, value_name = "X", value_parser = finite)]
    max_kl: Option<f64>,
    /// Fail if the latents' signal-to-error ratio is below this
    #[arg(long, value_name = "DB", value_parser = finite)]
    min_latent_snr: Option<f64>,
    /// Fail if the log-mel distance is above this
    #[arg(long, value_name = "DB", value_parser = finite)]
    max_log_mel: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    material: material::Args,
    #[command(flatten)]
    hardware: Hardware,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| (0.0..f64::INFINITY).contains(value)).ok_or("give a number from 0 up")
}

pub fn run(args: &Args) -> Result<()> {
    let reference = args.material.open(Some(&args.reference), &args.hardware)?;
    let variant = args.material.open(Some(&args.variant), &args.hardware)?;
    let configs: Configs = reference.configs().clone();
    ensure!(configs == *variant.configs(), "--reference and --variant are models of different sizes");
    let mut songs = args.material.songs(prompts::for_evaluation(), &reference)?;
    if songs.iter().filter_map(|song| song.request.settings.duration).sum::<f64>() > MOST_SECONDS {
        return Err(usage(format_args!(
            "the songs may come to over {MOST_SECONDS} s; give fewer, or a shorter --duration"
        )));
    }
    let apply = |songs: &mut [Song], preset: Option<Preset>| {
        songs.iter_mut().for_each(|song| preset.into_iter().for_each(|preset| song.request.settings.apply(preset)));
        Vec::from_iter(songs.iter().map(|song| song.request.settings.hop_frames))
    };
    let dit_arithmetic =
        args.reference_dit_arithmetic.or(args.hardware.dit_arithmetic.and(Some(DitArithmetic::Stored)));
    let for_reference = |devices| Devices {
        dit_arithmetic: dit_arithmetic.unwrap_or_default(),
        kv_type: args.reference_kv_type,
        ..devices
    };
    let fits = |devices: Devices| {
        Song::check_all(&songs, &Engine::new(reference.clone(), for_reference(devices.clone()))?)?;
        Song::check_all(&songs, &Engine::new(variant.clone(), devices)?)
    };
    let devices = args.hardware.options(&None).open_devices_for(fits, note)?;

    let hops = apply(&mut songs, args.reference_preset);
    let mut engine = Engine::new(reference, for_reference(devices.clone()))?;
    Song::check_all(&songs, &engine)?;
    let traces = songs.iter_mut().map(|song| record(song, &mut engine)).collect::<Result<Vec<_>>>()?;
    drop(engine);

    let mut comparison = Comparison::new(&configs, hops == apply(&mut songs, args.preset));
    let mut engine = Engine::new(variant, devices)?;
    for (song, trace) in songs.iter_mut().zip(traces) {
        comparison.add(&trace, &record(song, &mut engine)?);
    }

    let results = comparison.results();
    let failures = failures(args, &results);
    let shown = if args.json {
        let mut json = json!(results);
        json["m3_eval"] = json!(1);
        (json["reference"], json["variant"]) = (json!(args.reference), json!(args.variant));
        (json["songs"], json["failures"]) = (json!(songs.len()), json!(failures));
        print(serde_json::to_string_pretty(&json)?)
    } else {
        let (songs, steps) = (songs.len(), results.steps);
        print(format_args!("{} against {}: {songs} songs, {steps} steps\n{results}", args.variant, args.reference))
    };
    // A closed pipe must not turn a failed gate into a success.
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    shown
}

/// Runs a song, and pins it to the codes that it had.
fn record(song: &mut Song, engine: &mut Engine) -> Result<Trace> {
    let report = song.run(engine, true)?;
    song.codes = Some(Trace::of_codes(&report.songs[0].recipe.codes)?);
    let mut trace = report.trace.context("no trace was recorded")?;
    trace.seams.remove("frame_hiddens");
    Ok(trace)
}

fn failures(args: &Args, results: &Results) -> Vec<String> {
    let mut failures = Vec::new();
    let mut judge =
        |option: &str, limit: Option<f64>, passes: fn(&f64, &f64) -> bool, what: &str, value: Option<f64>| {
            let Some(limit) = limit else { return };
            match value {
                None => failures.push(format!("--{option} was given, but these runs have no {what}")),
                Some(value) if passes(&value, &limit) => {}
                Some(value) => failures.push(format!("the {what} is {value:.3e}, beyond --{option} {limit}")),
            }
        };
    for (name, head) in results.heads() {
        judge("max-kl", args.max_kl, f64::le, &format!("KL of the {name} head"), Some(head.kl));
    }
    judge("min-latent-snr", args.min_latent_snr, f64::ge, "latent SNR", results.latent_snr_db);
    judge("max-log-mel", args.max_log_mel, f64::le, "log-mel distance", results.log_mel_db);
    failures
}
