//! Runs the reference once, and then each variant on the reference's codes. One is loaded at a time.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_api::order::LoadOptions;
use m3_api::{DitArithmetic, KvType, Preset};
use m3_model::package;
use m3_runtime::higgs;
use m3_runtime::music3::{Devices, Engine, Trace};

use super::speech::Utterance;
use super::{Comparison, Results};
use crate::material::{Material, Song};
use crate::{Listener, Step, misuse, prompts, usage};

/// The reference's logits and audio wait in memory for the variant's: about 5 MB a second.
const MOST_SECONDS: f64 = 1500.0;

/// How the reference differs from the variants, beside its weights.
#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct Setup {
    /// The preset that the reference renders with. By default it runs every step.
    pub reference_preset: Option<Preset>,
    /// The preset that the variant renders with. By default it is any `reference_preset`, or as a song would be.
    pub preset: Option<Preset>,
    /// The variant's, as for a song. 0 measures the weights alone.
    pub step_tolerance: Option<f64>,
    /// The reference's arithmetic. By default it is stored if `dit_arithmetic`, which is the variant's, is given; else auto.
    pub reference_dit_arithmetic: Option<DitArithmetic>,
    /// The reference's KV cache; `kv_type` is the variant's alone.
    pub reference_kv_type: KvType,
}

/// With what to run, and the variants' arithmetic and device.
type Asked<'a> = (&'a Setup, &'a Material, &'a LoadOptions);

/// A variant's folder, and its name there.
pub type Place = (PathBuf, Option<String>);

/// Each variant's results, the number of songs or texts, and the device.
type Measured = (Vec<Results>, usize, String);

pub fn speech(
    (setup, material, hardware): Asked,
    reference: &Place,
    variants: &[Place],
    listener: Listener,
) -> Result<Measured> {
    let (reference, variants) =
        open_alike(reference, variants, package::open_higgs, m3_model::higgs::Weights::configs)?;
    let configs = reference.configs().clone();
    let mut requests = prompts::for_speech();
    for request in &mut requests {
        request.max_rows = (material.seconds() * configs.codec.frame_rate() as f64) as usize;
        request.validate().map_err(|_| usage("for speech, give a --duration of 1 to 300 seconds"))?;
    }

    let options = hardware.options();
    let engine = |weights: &m3_model::higgs::Weights, devices: &Devices, kv_type| {
        anyhow::Ok(
            higgs::Engine::new(weights.clone(), devices.compose.clone(), options.memory_limit)?.with_kv_type(kv_type),
        )
    };
    let fits = |devices: &Devices| {
        let all = variants.iter().map(|it| (it, options.kv_type)).chain([(&reference, setup.reference_kv_type)]);
        let engines = all.map(|(weights, kv_type)| engine(weights, devices, kv_type)).collect::<Result<Vec<_>>>()?;
        engines.iter().try_for_each(|engine| requests.iter().try_for_each(|request| engine.ensure_fits(request)))
    };
    let devices = m3_hardware::open_devices_for(&options, |it| fits(&it), |notice| listener(Step::Notice(notice)))?;
    fits(&devices)?;

    listener(Step::Begin(format!("{}: speaking", reference.name())));
    let mut speaker = engine(&reference, &devices, setup.reference_kv_type)?;
    let spoken = requests.iter().map(|it| Utterance::record(&mut speaker, it.clone())).collect::<Result<Vec<_>>>()?;
    drop(speaker);
    let measure = |weights: &m3_model::higgs::Weights| {
        listener(Step::Begin(format!("{}: following", weights.name())));
        let (mut engine, mut comparison) =
            (engine(weights, &devices, options.kv_type)?, Comparison::of_speech(&configs));
        spoken.iter().try_for_each(|utterance| utterance.compare(&mut engine, &mut comparison))?;
        Ok(comparison.results())
    };
    Ok((variants.iter().map(measure).collect::<Result<_>>()?, spoken.len(), devices.compose.backend().description()))
}

pub fn songs(
    (setup, material, hardware): Asked,
    reference: &Place,
    variants: &[Place],
    listener: Listener,
) -> Result<Measured> {
    let (reference, variants) = open_alike(reference, variants, package::open, m3_model::Weights::configs)?;
    let configs = reference.configs().clone();
    let mut songs = material.songs(prompts::for_evaluation(), &reference)?;
    if songs.iter().filter_map(|song| song.request.settings.duration).sum::<f64>() > MOST_SECONDS {
        return Err(usage(format_args!(
            "the songs may come to over {MOST_SECONDS} s; give fewer, or a shorter --duration"
        )));
    }
    let mut settings = Vec::new();
    for Song { request, .. } in &mut songs {
        let mut variant = request.clone();
        request.settings.step_tolerance = Some(0.0);
        if let Some(preset) = setup.reference_preset {
            request.settings.apply(preset);
        }
        if let Some(preset) = setup.preset.or(setup.reference_preset) {
            variant.settings.apply(preset);
        }
        variant.settings.step_tolerance = setup.step_tolerance.or(variant.settings.step_tolerance);
        variant.validate().map_err(misuse)?;
        settings.push(variant.settings);
    }
    let dit_arithmetic = setup.reference_dit_arithmetic.or(hardware.dit_arithmetic.and(Some(DitArithmetic::Stored)));
    let for_reference = |devices| Devices {
        dit_arithmetic: dit_arithmetic.unwrap_or_default(),
        kv_type: setup.reference_kv_type,
        ..devices
    };
    let fits = |devices: Devices| {
        Song::check_all(&songs, &Engine::new(reference.clone(), for_reference(devices.clone()))?)?;
        variants.iter().try_for_each(|variant| Song::check_all(&songs, &Engine::new(variant.clone(), devices.clone())?))
    };
    let devices = m3_hardware::open_devices_for(&hardware.options(), fits, |notice| listener(Step::Notice(notice)))?;
    fits(devices.clone())?;

    let mut engine = Engine::new(reference, for_reference(devices.clone()))?;
    let traces = songs.iter_mut().map(|song| record(song, &mut engine, listener)).collect::<Result<Vec<_>>>()?;
    drop(engine);

    let mut same_windows = true;
    for (song, settings) in songs.iter_mut().zip(settings) {
        same_windows &= song.request.settings.hop_frames == settings.hop_frames;
        song.request.settings = settings;
    }
    let measure = |variant| {
        let (mut engine, mut comparison) =
            (Engine::new(variant, devices.clone())?, Comparison::of_songs(&configs, same_windows));
        for (song, (reference, _)) in songs.iter_mut().zip(&traces) {
            let (variant, dit_work) = record(song, &mut engine, listener)?;
            comparison.add(reference, &variant, dit_work);
        }
        Ok(comparison.results())
    };
    let results = variants.into_iter().map(measure).collect::<Result<_>>()?;
    Ok((results, traces.len(), devices.compose.backend().description()))
}

/// Opens the reference and the variants, which can be compared only if their configs are equal.
fn open_alike<W, C: PartialEq>(
    reference: &Place,
    variants: &[Place],
    open: fn(&Path, Option<&str>) -> Result<W>,
    configs: fn(&W) -> &C,
) -> Result<(W, Vec<W>)> {
    let open = |(dir, name): &Place| open(dir, name.as_deref());
    let (reference, variants) = (open(reference)?, variants.iter().map(open).collect::<Result<Vec<_>>>()?);
    ensure!(
        variants.iter().all(|it| configs(it) == configs(&reference)),
        "--reference and --variant are models of different sizes"
    );
    Ok((reference, variants))
}

/// Runs a song, and pins it to the codes that it had. Gives its trace, and its share of the DiT's work.
fn record(song: &mut Song, engine: &mut Engine, listener: Listener) -> Result<(Trace, f64)> {
    let report = song.run(engine, true, listener)?;
    song.codes = Some(Trace::of_codes(&report.songs[0].recipe.codes)?);
    let mut trace = report.trace.context("no trace was recorded")?;
    trace.seams.remove("frame_hiddens");
    Ok((trace, report.songs[0].dit_work))
}
