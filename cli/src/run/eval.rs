//! `m3-run eval`: measures variants against a reference, and reports and judges the differences.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_api::{Family, session};
use m3_measure::eval::Results;
use m3_measure::eval::card::{Card, repository_of};
use m3_measure::eval::reference::{About, Reference};
use m3_measure::eval::run::{self, Asked, Measured, Setup, Source};
use m3_measure::eval::table::{Sizes, Table};
use serde_json::{Value, json};

use super::args::Hardware;
use super::flags::Flags;
use super::progress::Progress;
use super::{print, usage};
use crate::terminal::{note, show_loading};

const SHAPE_THE_REFERENCE: [&str; 9] = [
    "reference",
    "reference_model",
    "save_reference",
    "reference_preset",
    "reference_dit_arithmetic",
    "reference_kv_type",
    "recipes",
    "duration",
    "steps",
];

#[derive(clap::Args)]
#[command(mut_arg("steps", |arg| arg.conflicts_with_all(["preset", "reference_preset"])))]
pub struct Args {
    /// The variant to measure from
    #[arg(long, value_name = "VARIANT", required_unless_present_any = ["reference_model", "saved_reference"])]
    reference: Option<String>,
    /// The package that has the reference, as for --model; without --reference, its default variant [default: --model]
    #[arg(long, value_name = "DIR")]
    reference_model: Option<PathBuf>,
    /// Keep what the reference did in this file, so that it need not run again
    #[arg(long, value_name = "FILE")]
    save_reference: Option<PathBuf>,
    /// Measure from such a file, with its songs
    #[arg(long, value_name = "FILE", conflicts_with_all = SHAPE_THE_REFERENCE)]
    saved_reference: Option<PathBuf>,
    /// The variant to measure, or several, such as q6_k,q4_0
    #[arg(long, value_name = "VARIANT", required_unless_present = "save_reference", num_args = 1.., value_delimiter = ',')]
    variant: Vec<String>,
    #[command(flatten)]
    setup: Flags<Setup>,
    /// Fail if any head's mean KL is above this, in nats
    #[arg(long, value_name = "X", value_parser = finite, requires = "variant")]
    max_kl: Option<f64>,
    /// Fail if the latents' signal-to-error ratio is below this
    #[arg(long, value_name = "DB", value_parser = finite, requires = "variant")]
    min_latent_snr: Option<f64>,
    /// Fail if the log-mel distance is above this
    #[arg(long, value_name = "DB", value_parser = finite, requires = "variant")]
    max_log_mel: Option<f64>,
    /// Print JSON
    #[arg(long, requires = "variant")]
    json: bool,
    /// Write a model card, such as README.md, and its plot beside it
    #[arg(long, value_name = "FILE", requires = "variant")]
    card: Option<PathBuf>,
    /// Where the package will be published, for the card's commands [default: --model, if that is on the hub]
    #[arg(long, value_name = "OWNER/NAME", requires = "card", value_parser = repository)]
    repo: Option<String>,
    #[command(flatten)]
    material: m3_measure::Material,
    #[command(flatten, next_help_heading = "Hardware")]
    hardware: Hardware,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| (0.0..f64::INFINITY).contains(value)).ok_or("give a number from 0 up")
}

fn repository(text: &str) -> Result<String, &'static str> {
    repository_of(Path::new(&format!("hf://{text}")))
        .filter(|id| id == text)
        .ok_or("give OWNER/NAME, such as you/MiniMax-Music3-GGUF")
}

pub fn run(args: &Args) -> Result<()> {
    let repository = args.repo.clone().or(args.material.model.as_deref().and_then(repository_of));
    let card = args.card.as_ref().map(|path| Card::new(path, repository).context("--card")).transpose()?;
    if let Some(path) = &args.save_reference {
        m3_files::check_writable(path).context("--save-reference")?;
    }
    let model = args.material.model();
    let locate = |model: &Path, name: Option<&String>| {
        let mut options = args.hardware.options();
        options.variant = name.cloned();
        anyhow::Ok((session::locate(model, None, &mut options, show_loading())?, options.variant))
    };
    let source = match &args.saved_reference {
        Some(path) => Source::Saved(Reference::read(path).context("--saved-reference")?.into()),
        None => Source::Variant(locate(args.reference_model.as_ref().unwrap_or(&model), args.reference.as_ref())?),
    };
    let variants = args.variant.iter().map(|name| locate(&model, Some(name))).collect::<Result<Vec<_>>>()?;
    let sizes = variants.iter().map(|(dir, name)| Sizes::of(dir, name.as_deref())).collect::<Result<Vec<_>>>()?;
    let has_reference = matches!(&source, Source::Variant((dir, _)) if variants.iter().all(|(own, _)| own == dir));

    let family = source.family();
    if family != Family::Music3 {
        suits_speech(args)?;
    }
    let save = args.save_reference.as_deref();
    let asked =
        Asked { setup: &args.setup, material: &args.material, hardware: &args.hardware, variants: &variants, save };
    let mut progress = Progress::default();
    let Measured { reference, results, device } = run::measure(&asked, source, &mut move |step| progress.follow(step))?;
    if let (Some(path), []) = (save, &results[..]) {
        return print(path.display());
    }
    let name = args.reference.clone().unwrap_or(reference.about.sizes.name.clone());
    let conditions = conditions(args, &reference.about, &device);
    let samples = reference.traces.len();
    let variants = sizes.into_iter().zip(results).collect();
    let table = Table { family, reference: reference.about.sizes, has_reference, variants, samples };

    let (mut entries, mut all_failures) = (Vec::new(), Vec::new());
    for (name, (sizes, results)) in args.variant.iter().zip(&table.variants) {
        let (mut entry, failures) = (json!(results), failures(args, results));
        (entry["variant"], entry["failures"]) = (json!(name), json!(failures));
        (entry["bytes"], entry["gpu_bytes"]) = (json!(sizes.bytes), json!(sizes.gpu_bytes));
        entries.push(entry);
        let prefix = if args.variant.len() > 1 { format!("{name}: ") } else { String::new() };
        all_failures.extend(failures.iter().map(|failure| format!("{prefix}{failure}")));
    }
    let shown = match (&table.variants[..], args.json) {
        (_, true) => print(serde_json::to_string_pretty(&as_json(&name, samples, entries, &all_failures))?),
        ([(_, results)], false) => {
            print(format_args!("{} against {}: {}\n{results}", args.variant[0], name, table.material()))
        }
        _ => print(format_args!("Against {name}: {}\n\n{}", table.material(), table.markdown())),
    };
    if let Some(card) = card {
        card.write(&table, &conditions)?.iter().for_each(note);
    }
    // A closed pipe must not turn a failed gate into a success.
    ensure!(all_failures.is_empty(), "{}", all_failures.join("; "));
    shown
}

fn suits_speech(args: &Args) -> Result<()> {
    let for_songs = [
        ("--recipe", !args.material.recipes.is_empty()),
        ("--steps", args.material.steps.is_some()),
        ("--preset", args.setup.preset.is_some()),
        ("--step-tolerance", args.setup.step_tolerance.is_some()),
        ("--reference-preset", args.setup.reference_preset.is_some()),
        ("--dit-arithmetic", args.hardware.dit_arithmetic.is_some()),
        ("--reference-dit-arithmetic", args.setup.reference_dit_arithmetic.is_some()),
        ("--min-latent-snr", args.min_latent_snr.is_some()),
    ];
    if let Some((option, _)) = for_songs.iter().find(|(_, is_given)| *is_given) {
        return Err(usage(format_args!("{option} is for Music 3, and this is Higgs Audio; leave it out")));
    }
    Ok(())
}

/// All that the figures depend on, beside the weights.
fn conditions(args: &Args, reference: &About, device: &str) -> String {
    let options = args.hardware.options();
    let mut settings =
        vec![("precision", Some(options.precision.to_string())), ("kv-type", Some(options.kv_type.to_string()))];
    if reference.family() == Family::Music3 {
        settings.extend([
            ("dit-arithmetic", Some(options.dit_arithmetic.to_string())),
            ("preset", args.setup.preset.map(|it| it.to_string())),
            ("step-tolerance", args.setup.step_tolerance.map(|it| it.to_string())),
        ]);
    }
    settings.extend(reference.flags.iter().map(|(name, value)| (name.as_str(), Some(value.clone()))));
    let flags = Vec::from_iter(settings.into_iter().filter_map(|(name, value)| Some(format!("--{name} {}", value?))));
    format!("{device}, with `{}`", flags.join(" "))
}

/// The fields of a lone variant are also at the top.
fn as_json(reference: &str, samples: usize, entries: Vec<Value>, failures: &[String]) -> Value {
    let mut json = if let [only] = &entries[..] { only.clone() } else { json!({}) };
    (json["m3_eval"], json["reference"], json["songs"]) = (json!(1), json!(reference), json!(samples));
    (json["variants"], json["failures"]) = (json!(entries), json!(failures));
    json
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
