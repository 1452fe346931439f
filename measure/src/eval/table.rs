//! Several variants' figures side by side.

use std::path::Path;

use anyhow::Result;
use m3_files as files;
use m3_kernels::cuda;
use m3_model::container::{Container, Format};
use m3_model::package::open::open_model;
use m3_model::package::{AdapterRecord, Sums, Variant};
use m3_model::{Component, Family};
use m3_quant::DType;
use m3_runtime::estimate::{self, Usage};
use serde::{Deserialize, Serialize};

use super::{Results, decibels};

/// The length of audio that the memory is given for.
pub const SECONDS: f64 = 60.0;

/// One variant of a package.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sizes {
    pub name: String,
    /// Words that tell a stranger which files these are.
    pub origin: String,
    /// Of its GGUFs.
    pub bytes: u64,
    /// With everything resident on a typical card. It is none for a model that such a card cannot run.
    pub gpu_bytes: Option<u64>,
    pub is_calibrated: bool,
    pub adapters: Vec<AdapterRecord>,
}

impl Sizes {
    pub fn of(dir: &Path, variant: Option<&str>) -> Result<Self> {
        let (name, model) = open_model(dir, variant, &mut |_| ())?;
        let bytes = model.files.values().flatten().map(|path| Ok(path.metadata()?.len())).sum::<Result<_>>()?;
        let types = |component, name: &str, _: &[usize]| {
            model.tensors[&component].get(name).and_then(|rows| rows.runs()[0].dtype()).unwrap_or(DType::F32)
        };
        let usage = Usage { seconds: SECONDS, ..Usage::default() };
        let gpu_bytes = estimate::peak_bytes(&cuda::on_paper(), &model.design, &types, usage).ok();
        let formats = model.files.values().filter_map(|paths| Some(Container::open(&paths[0]).ok()?.format));
        let is_calibrated =
            formats.into_iter().any(|it| matches!(it, Format::Gguf(gguf) if gguf.has("m3.calibration")));
        let adapters = Variant::read(dir, &name).map(|variant| variant.adapters).unwrap_or_default();
        let language_model = files::name_of(&model.files[&Component::LanguageModel][0]);
        let sha256 = Sums::of(dir)?.0.get(&language_model).map(|hash| format!(", of SHA-256 `{hash}`"));
        let origin = format!("whose language model is `{language_model}`{}", sha256.unwrap_or_default());
        Ok(Self { name, origin, bytes, gpu_bytes, is_calibrated, adapters })
    }
}

pub struct Table {
    pub family: Family,
    pub reference: Sizes,
    /// Whether the reference is a variant of the same package.
    pub has_reference: bool,
    pub variants: Vec<(Sizes, Results)>,
    /// The songs or the texts.
    pub samples: usize,
}

impl Table {
    /// What the figures are of.
    pub fn material(&self) -> String {
        let noun = if self.family == Family::Music3 { "songs" } else { "texts" };
        format!("{} {noun}, {} steps", self.samples, self.variants[0].1.steps)
    }

    /// Its columns line up, so it also reads well as it is.
    pub fn markdown(&self) -> String {
        let [first, others, snr] = match self.family {
            Family::Music3 => ["Semantic KL", "Depth KL, summed", "Latent SNR"],
            Family::Higgs => ["KL, first codebook", "KL, the others summed", "Waveform SNR"],
        };
        let heading = ["Variant", "Size", "GPU memory", first, others, "Argmax", snr, "Log-mel distance", "DiT work"];
        let columns = heading.len() - usize::from(self.family != Family::Music3);
        let row = |sizes: &Sizes, [a, b, c, d, e, f]: [String; 6]| {
            let memory =
                sizes.gpu_bytes.map_or("-".into(), |bytes| format!("{:.1}", bytesize::ByteSize(bytes).display()));
            [sizes.name.clone(), files::size(sizes.bytes), memory, a, b, c, d, e, f]
        };
        let figures = |results: &Results| {
            let Results { semantic, depth, log_mel_db, .. } = results;
            let error = semantic.kl_standard_error.map(|error| format!(" ± {error:.1e}")).unwrap_or_default();
            [
                format!("{:.2e}{error}", semantic.kl),
                format!("{:.2e}", depth.iter().map(|head| head.kl).sum::<f64>()),
                format!("{:.1}%", 100.0 * semantic.argmax_agreement),
                decibels(if self.family == Family::Music3 { results.latent_snr_db } else { results.waveform_snr_db }),
                log_mel_db.map_or("-".into(), |db| format!("{db:.2} dB")),
                format!("{:.2}", results.dit_work.unwrap_or_default()),
            ]
        };
        let mut rows =
            vec![heading.map(String::from), row(&self.reference, ["reference", "", "", "", "", ""].map(String::from))];
        rows.extend(self.variants.iter().map(|(sizes, results)| row(sizes, figures(results))));

        let widths: [_; 9] =
            std::array::from_fn(|col| rows.iter().map(|row| row[col].chars().count()).fold(0, usize::max));
        rows.insert(1, widths.map(|width| "-".repeat(width)));
        let line = |row: &[String; 9]| {
            String::from_iter(row[..columns].iter().zip(widths).map(|(cell, width)| format!("| {cell:<width$} "))) + "|"
        };
        Vec::from_iter(rows.iter().map(line)).join("\n")
    }
}
