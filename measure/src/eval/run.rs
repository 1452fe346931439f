//! Runs the reference once, and then each variant on the reference's codes. One is loaded at a time.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use m3_api::order::LoadOptions;
use m3_api::{Destination, DitArithmetic, KvType, Preset};
use m3_model::{Component, Family, package};
use m3_runtime::higgs;
use m3_runtime::music3::{Devices, Engine, Trace};
use serde_json::Value;

use super::reference::{About, Reference, Samples, SongSample, TextSample};
use super::table::Sizes;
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

/// A variant's folder, and its name there.
pub type Place = (PathBuf, Option<String>);

pub struct Asked<'a> {
    pub setup: &'a Setup,
    pub material: &'a Material,
    /// The variants' arithmetic, and the device.
    pub hardware: &'a LoadOptions,
    pub variants: &'a [Place],
    /// Where to keep what the reference did.
    pub save: Option<&'a Path>,
}

pub enum Source {
    Variant(Place),
    Saved(Box<Reference>),
}

pub struct Measured {
    pub reference: Reference,
    /// Of each variant.
    pub results: Vec<Results>,
    pub device: String,
}

impl Source {
    pub fn family(&self) -> Family {
        match self {
            Self::Variant((dir, _)) => package::family(dir),
            Self::Saved(reference) => reference.about.family(),
        }
    }
}

pub fn measure(asked: &Asked, source: Source, listener: Listener) -> Result<Measured> {
    if source.family() == Family::Music3 { songs(asked, source, listener) } else { speech(asked, source, listener) }
}

impl Asked<'_> {
    /// It has no traces yet.
    fn reference(&self, (dir, name): &Place, configs: Vec<Value>, samples: Samples) -> Result<Reference> {
        let Setup { reference_preset, reference_dit_arithmetic, reference_kv_type, .. } = self.setup;
        let flags = [
            ("reference-kv-type", Some(reference_kv_type.to_string())),
            ("reference-dit-arithmetic", reference_dit_arithmetic.map(|it| it.to_string())),
            ("reference-preset", reference_preset.map(|it| it.to_string())),
            ("steps", self.material.steps.map(|it| it.to_string())),
        ];
        let flags = flags.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        let mut about = About::new(Sizes::of(dir, name.as_deref())?, configs, flags, samples);
        about.preset = *reference_preset;
        Ok(Reference { about, traces: Vec::new() })
    }

    /// They can be compared only if their configs are the reference's.
    fn open_variants<W>(
        &self,
        open: fn(&Path, Option<&str>) -> Result<W>,
        configs: fn(&W) -> Vec<Value>,
        reference: &About,
    ) -> Result<Vec<W>> {
        let variants =
            self.variants.iter().map(|(dir, name)| open(dir, name.as_deref())).collect::<Result<Vec<_>>>()?;
        let is_alike = variants.iter().all(|variant| configs(variant) == reference.configs);
        ensure!(is_alike, "--reference and --variant are models of different sizes");
        Ok(variants)
    }

    fn keep(&self, reference: &Reference, listener: Listener) -> Result<()> {
        let Some(path) = self.save else { return Ok(()) };
        let moved = Destination::replace(path, &reference.to_bytes()?, false).context("--save-reference")?;
        moved.iter().for_each(|notice| listener(Step::Notice(notice)));
        Ok(())
    }
}

fn configs_of(family: Family, config: impl Fn(Component) -> Value) -> Vec<Value> {
    family.components().iter().map(|&component| config(component)).collect()
}

fn speech(asked: &Asked, source: Source, listener: Listener) -> Result<Measured> {
    let configs = |weights: &m3_model::higgs::Weights| configs_of(Family::Higgs, |it| weights.configs().to_json(it));
    let (mut reference, speaker) = match source {
        Source::Saved(reference) => (*reference, None),
        Source::Variant(place) => {
            let weights = package::open_higgs(&place.0, place.1.as_deref())?;
            let max_rows = (asked.material.seconds() * weights.configs().codec.frame_rate() as f64) as usize;
            let sample = |it: higgs::Request| TextSample { text: it.text, seed: it.seed, max_rows, frames: 0 };
            let texts = Samples::Texts(prompts::for_speech().into_iter().map(sample).collect());
            (asked.reference(&place, configs(&weights), texts)?, Some(weights))
        }
    };
    let variants = asked.open_variants(package::open_higgs, configs, &reference.about)?;
    let Samples::Texts(texts) = &mut reference.about.samples else { bail!("the reference is of songs") };
    let requests = Vec::from_iter(texts.iter().map(TextSample::request));
    let validity = requests.iter().try_for_each(higgs::Request::validate);
    validity.map_err(|_| usage("for speech, give a --duration of 1 to 300 seconds"))?;

    let options = asked.hardware.options();
    let engine = |weights: &m3_model::higgs::Weights, devices: &Devices, kv_type| {
        anyhow::Ok(
            higgs::Engine::new(weights.clone(), devices.compose.clone(), options.memory_limit)?.with_kv_type(kv_type),
        )
    };
    let fits = |devices: &Devices| {
        let all = variants.iter().map(|it| (it, options.kv_type));
        let mut all = all.chain(speaker.iter().map(|it| (it, asked.setup.reference_kv_type)));
        all.try_for_each(|(weights, kv_type)| {
            let engine = engine(weights, devices, kv_type)?;
            requests.iter().try_for_each(|request| engine.ensure_fits(request))
        })
    };
    let devices = m3_hardware::open_devices_for(&options, |it| fits(&it), |notice| listener(Step::Notice(notice)))?;
    fits(&devices)?;

    if let Some(weights) = &speaker {
        listener(Step::Begin(format!("{}: speaking", weights.name())));
        let mut speaker = engine(weights, &devices, asked.setup.reference_kv_type)?;
        reference.traces = texts.iter_mut().map(|text| text.record(&mut speaker)).collect::<Result<_>>()?;
        asked.keep(&reference, listener)?;
    }
    let Samples::Texts(texts) = &reference.about.samples else { unreachable!("that was checked") };
    let measure = |weights: &m3_model::higgs::Weights| {
        listener(Step::Begin(format!("{}: following", weights.name())));
        let mut engine = engine(weights, &devices, options.kv_type)?;
        let mut comparison = Comparison::of_speech(weights.configs());
        for (text, trace) in texts.iter().zip(&reference.traces) {
            text.compare(trace, &mut engine, &mut comparison)?;
        }
        Ok(comparison.results())
    };
    let results = variants.iter().map(measure).collect::<Result<_>>()?;
    Ok(Measured { reference, results, device: devices.compose.backend().description() })
}

/// The songs as the reference is to run them, and as samples.
fn songs_for(asked: &Asked, reference: &m3_model::Weights) -> Result<(Vec<Song>, Samples)> {
    let mut songs = asked.material.songs(prompts::for_evaluation(), reference)?;
    if songs.iter().filter_map(|song| song.request.settings.duration).sum::<f64>() > MOST_SECONDS {
        return Err(usage(format_args!(
            "the songs may come to over {MOST_SECONDS} s; give fewer, or a shorter --duration"
        )));
    }
    if asked.save.is_some() && songs.iter().any(|song| !song.request.adapters.is_empty()) {
        return Err(usage("--save-reference cannot hold a recipe's adapters; give recipes that have none"));
    }
    let mut samples = Vec::new();
    for Song { request, .. } in &mut songs {
        let plain = request.clone();
        request.settings.step_tolerance = Some(0.0);
        if let Some(preset) = asked.setup.reference_preset {
            request.settings.apply(preset);
        }
        samples.push(SongSample::of(plain, request.settings.hop_frames));
    }
    Ok((songs, Samples::Songs(samples)))
}

fn songs(asked: &Asked, source: Source, listener: Listener) -> Result<Measured> {
    let Asked { setup, hardware, .. } = *asked;
    let configs = |weights: &m3_model::Weights| configs_of(Family::Music3, |it| weights.configs().to_json(it));
    let (mut reference, leader) = match source {
        Source::Saved(reference) => (*reference, None),
        Source::Variant(place) => {
            let weights = package::open(&place.0, place.1.as_deref())?;
            let (songs, samples) = songs_for(asked, &weights)?;
            (asked.reference(&place, configs(&weights), samples)?, Some((weights, songs)))
        }
    };
    let variants = asked.open_variants(package::open, configs, &reference.about)?;
    let Samples::Songs(samples) = &reference.about.samples else { bail!("the reference is of speech") };
    let mut songs = Vec::from_iter(samples.iter().map(SongSample::song));
    for Song { request, .. } in &mut songs {
        if let Some(preset) = setup.preset.or(reference.about.preset) {
            request.settings.apply(preset);
        }
        request.settings.step_tolerance = setup.step_tolerance.or(request.settings.step_tolerance);
        request.validate().map_err(misuse)?;
    }
    let same_windows = songs.iter().zip(samples).all(|(song, it)| song.request.settings.hop_frames == it.hop_frames);

    let dit_arithmetic = setup.reference_dit_arithmetic.or(hardware.dit_arithmetic.and(Some(DitArithmetic::Stored)));
    let lead = |weights: &m3_model::Weights, devices: &Devices| {
        let dit_arithmetic = dit_arithmetic.unwrap_or_default();
        Engine::new(weights.clone(), Devices { dit_arithmetic, kv_type: setup.reference_kv_type, ..devices.clone() })
    };
    let fits = |devices: Devices| {
        if let Some((weights, songs)) = &leader {
            Song::check_all(songs, &lead(weights, &devices)?)?;
        }
        // A recipe's own request also has its codes checked.
        let songs = leader.as_ref().map_or(&songs, |(_, songs)| songs);
        variants.iter().try_for_each(|variant| Song::check_all(songs, &Engine::new(variant.clone(), devices.clone())?))
    };
    let devices = m3_hardware::open_devices_for(&hardware.options(), fits, |notice| listener(Step::Notice(notice)))?;
    fits(devices.clone())?;

    if let Some((weights, songs)) = &leader {
        let mut engine = lead(weights, &devices)?;
        reference.traces =
            songs.iter().map(|song| Ok(record(song, &mut engine, listener)?.0)).collect::<Result<_>>()?;
        drop(engine);
        asked.keep(&reference, listener)?;
    }
    for (song, trace) in songs.iter_mut().zip(&reference.traces) {
        song.codes = Some(Trace::of_codes(&trace.codes()?)?);
    }
    let measure = |variant: m3_model::Weights| {
        let mut comparison = Comparison::of_songs(variant.configs(), same_windows);
        let mut engine = Engine::new(variant, devices.clone())?;
        for (song, reference) in songs.iter().zip(&reference.traces) {
            let (variant, dit_work) = record(song, &mut engine, listener)?;
            comparison.add(reference, &variant, dit_work)?;
        }
        Ok(comparison.results())
    };
    let results = variants.into_iter().map(measure).collect::<Result<_>>()?;
    Ok(Measured { reference, results, device: devices.compose.backend().description() })
}

/// Runs a song. Gives what is compared of its trace, with the codes of its recipe; and its share of the DiT's work.
pub(crate) fn record(song: &Song, engine: &mut Engine, listener: Listener) -> Result<(Trace, f64)> {
    let report = song.run(engine, true, listener)?;
    let mut trace = report.trace.context("no trace was recorded")?;
    trace.seams.retain(|name, _| name.ends_with("_logits") || name.starts_with("latents.") || name == "audio");
    trace.seams.append(&mut Trace::of_codes(&report.songs[0].recipe.codes)?.seams);
    Ok((trace, report.songs[0].dit_work))
}
