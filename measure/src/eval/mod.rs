//! How far one run of some songs is from another that was forced to the same codes and noise.
//!
//! Left to itself, a variant draws one code differently and goes on to another song, so nothing else is comparable.

pub mod card;
mod logits;
mod paragraphs;
pub mod reference;
pub mod run;
pub mod spectrum;
pub mod speech;
pub mod table;

use std::fmt;

use anyhow::Result;
use m3_model::{Configs, Family, higgs};
use m3_runtime::music3::Trace;
use serde::Serialize;

use self::logits::{Steps, Summary};

/// The signal-to-error ratio that stands for no error at all, as JSON has no infinity.
const IDENTICAL_DB: f64 = 200.0;

/// Adds to the energy of a signal, and to that of its error.
fn add_energies([signal, error]: &mut [f64; 2], reference: &[f32], variant: &[f32]) {
    *signal += reference.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    *error += reference.iter().zip(variant).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
}

fn snr_db([signal, error]: [f64; 2]) -> Option<f64> {
    (signal > 0.0).then(|| (10.0 * (signal / error).log10()).min(IDENTICAL_DB))
}

fn decibels(snr: Option<f64>) -> String {
    match snr {
        None => "none".into(),
        Some(IDENTICAL_DB) => "identical".into(),
        Some(snr) => format!("{snr:.1} dB"),
    }
}

/// Sums over the songs so far.
pub struct Comparison {
    family: Family,
    sample_rate: usize,
    /// The semantic head, then each depth codebook.
    heads: Vec<Steps>,
    /// The latents' energy, and their error's. None if the runs' windows differ.
    latents: Option<[f64; 2]>,
    waveform: [f64; 2],
    mel_total: f64,
    mel_count: usize,
    /// Of each song.
    dit_work: Vec<f64>,
}

#[derive(Debug, Serialize)]
pub struct Results {
    #[serde(skip)]
    family: Family,
    pub steps: usize,
    pub semantic: Summary,
    pub depth: Vec<Summary>,
    pub latent_snr_db: Option<f64>,
    /// None if the reference is silent.
    pub waveform_snr_db: Option<f64>,
    /// None if no song is as long as one window of the spectrum.
    pub log_mel_db: Option<f64>,
    /// The variant's mean [share](m3_api::Song::dit_work). None for speech.
    pub dit_work: Option<f64>,
}

impl Comparison {
    fn new(family: Family, sample_rate: usize, codebooks: usize) -> Self {
        let heads = vec![Steps::default(); codebooks];
        Self {
            family,
            sample_rate,
            heads,
            latents: None,
            waveform: [0.0; 2],
            mel_total: 0.0,
            mel_count: 0,
            dit_work: Vec::new(),
        }
    }

    pub fn of_songs(configs: &Configs, same_windows: bool) -> Self {
        let plain = Self::new(Family::Music3, configs.vocoder.sampling_rate, configs.depth_decoder.num_codebooks);
        Self { latents: same_windows.then_some([0.0; 2]), ..plain }
    }

    pub fn of_speech(configs: &higgs::Configs) -> Self {
        Self::new(Family::Higgs, configs.codec.sample_rate, configs.codec.num_codebooks)
    }

    /// Adds one song.
    pub fn add(&mut self, reference: &Trace, variant: &Trace, dit_work: f64) -> Result<()> {
        let windows = variant.seams.keys().filter(|name| name.starts_with("latents.") && self.latents.is_some());
        let windows = Vec::from_iter(windows.map(String::as_str));
        let names = ["semantic_logits", "depth_logits"].into_iter().chain(windows.iter().copied());
        reference::ensure_comparable(reference, variant, names)?;
        // Other windows may keep a few samples more.
        reference::ensure_comparable(reference, if self.latents.is_some() { variant } else { reference }, ["audio"])?;
        self.dit_work.push(dit_work);
        let pair = |name: &str| [reference, variant].map(|trace| trace.seams[name].floats());
        let (semantic, depth) = self.heads.split_at_mut(1);
        for (name, heads) in [("semantic_logits", semantic), ("depth_logits", depth)] {
            let codes = reference.seams[name].shape.last().copied().unwrap_or(1);
            // Of each two rows, the conditional one.
            let [first, second] = pair(name).map(|logits| logits.chunks(codes).step_by(2));
            first.zip(second).enumerate().for_each(|(index, (a, b))| heads[index % heads.len()].add(a, b));
        }
        if let Some(energies) = &mut self.latents {
            windows.into_iter().map(pair).for_each(|[first, second]| add_energies(energies, first, second));
        }
        let [first, second] = pair("audio").map(|audio| audio.chunks(audio.len().div_ceil(2).max(1)));
        first.zip(second).for_each(|(a, b)| self.add_channel(a, b));
        Ok(())
    }

    fn add_channel(&mut self, reference: &[f32], variant: &[f32]) {
        add_energies(&mut self.waveform, reference, variant);
        for difference in spectrum::mel_differences(reference, variant, self.sample_rate) {
            self.mel_total += difference;
            self.mel_count += 1;
        }
    }

    pub fn results(&self) -> Results {
        let songs = self.dit_work.len();
        Results {
            family: self.family,
            steps: self.heads[0].len(),
            semantic: self.heads[0].summary(),
            depth: self.heads[1..].iter().map(Steps::summary).collect(),
            latent_snr_db: self.latents.and_then(snr_db),
            waveform_snr_db: snr_db(self.waveform),
            log_mel_db: (self.mel_count > 0).then(|| self.mel_total / self.mel_count as f64),
            dit_work: (songs > 0).then(|| self.dit_work.iter().sum::<f64>() / songs as f64),
        }
    }
}

impl Results {
    /// Each head, with its name.
    pub fn heads(&self) -> impl Iterator<Item = (String, &Summary)> {
        let name = |number| match (self.family, number) {
            (Family::Higgs, _) => format!("codebook {number}"),
            (Family::Music3, 0) => "semantic".into(),
            (Family::Music3, _) => format!("depth {number}"),
        };
        (0..).map(name).zip(std::iter::once(&self.semantic).chain(&self.depth))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:<10}{:>11}{:>11}{:>11}{:>9}{:>9}", "head", "KL, nats", "+/-", "99th pct", "top 50", "argmax")?;
        for (name, Summary { kl, kl_standard_error, kl_p99, top50_overlap, argmax_agreement }) in self.heads() {
            let error = kl_standard_error.map_or("-".into(), |error| format!("{error:.1e}"));
            let [overlap, agreement] = [top50_overlap, argmax_agreement].map(|share| 100.0 * share);
            writeln!(f, "{name:<10}{kl:>11.2e}{error:>11}{kl_p99:>11.2e}{overlap:>8.1}%{agreement:>8.1}%")?;
        }
        if let Some(work) = self.dit_work {
            writeln!(f, "DiT work: {work:.2}")?;
            let why = if self.latent_snr_db.is_none() { ", as the windows differ" } else { "" };
            writeln!(f, "latent SNR: {}{why}", decibels(self.latent_snr_db))?;
        }
        writeln!(f, "waveform SNR: {}", decibels(self.waveform_snr_db))?;
        write!(f, "log-mel distance: {}", self.log_mel_db.map_or("none, too short".into(), |db| format!("{db:.3} dB")))
    }
}
