//! What a caller asks of a conversion, and what it hears back on the way.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, ensure};
use m3_files as files;
use m3_model::Component;
use m3_model::inventory::Form;
use m3_model::lora::Lora;
use m3_model::package::AdapterRecord;
use m3_quant::DType;
use serde::{Deserialize, Serialize};

use crate::Fit;
use crate::record::Record;

/// Whose files, names and keys a package has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
pub enum Layout {
    /// Ours, which audio.cpp reads too.
    #[default]
    #[serde(rename = "m3")]
    #[strum(serialize = "m3")]
    M3,
    #[serde(rename = "minimaxmusic.cpp")]
    #[strum(serialize = "minimaxmusic.cpp")]
    MinimaxMusic,
}

/// A conversion that has been made before. Its record takes the place of a spec.
#[derive(Clone, Debug)]
pub(crate) struct Repeat {
    pub record: Record,
    pub file_names: BTreeMap<Component, String>,
}

/// The options of `m3-convert`. The work runs on rayon's current thread pool.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Folders, files and hub ids. With none, the released model on the hub.
    pub sources: Vec<PathBuf>,
    pub out: PathBuf,
    /// A shipped spec's name, or the path of a spec file.
    pub spec: String,
    /// Keep only the rows of the language model's head that can be sampled.
    pub slim_head: bool,
    pub lm_type: Option<DType>,
    pub depth_type: Option<DType>,
    pub dit_type: Option<DType>,
    /// Rules that come before all of the spec's.
    pub keep_types: Vec<KeepType>,
    pub loras: Vec<Lora>,
    /// A file from `m3-run calibrate`, to weigh the quantizers' errors.
    pub imatrix: Option<PathBuf>,
    /// Choose the types for a budget, in place of `spec`.
    pub fit: Option<Fit>,
    /// If the source's address names a variant, take it as it is, whatever `spec` says.
    pub spec_is_default: bool,
    /// By default the spec's name, plus any other types, any calibration, `-slim` with a slim head, and any adapters.
    pub name: Option<VariantName>,
    pub layout: Layout,
    pub(crate) repeat: Option<Repeat>,
}

impl Options {
    /// A q8_0 conversion with a full head.
    pub fn new(sources: impl IntoIterator<Item = impl Into<PathBuf>>, out: impl Into<PathBuf>) -> Self {
        let sources = sources.into_iter().map(Into::into).collect();
        Self { sources, out: out.into(), spec: "q8_0".into(), ..Self::default() }
    }

    /// The variant that these options would make, if they ask for nothing but a shipped spec. A package that has it
    /// already need not be quantized again.
    pub(crate) fn plain_variant(&self) -> Option<String> {
        let has_types = self.lm_type.or(self.depth_type).or(self.dit_type).is_some() || !self.keep_types.is_empty();
        let is_plain = !has_types && self.loras.is_empty() && self.imatrix.is_none() && self.fit.is_none();
        (is_plain && self.has_shipped_spec() && self.layout == Layout::M3 && self.repeat.is_none())
            .then(|| format!("{}{}", self.spec, if self.slim_head { "-slim" } else { "" }))
    }

    pub(crate) fn has_shipped_spec(&self) -> bool {
        crate::shipped_specs().any(|name| name == self.spec)
    }

    pub(crate) fn form(&self, slim_head: bool) -> Form {
        Form { slim_head, folded_vocoder: self.layout == Layout::MinimaxMusic }
    }
}

/// `GLOB=TYPE`: store the tensors whose name, or `component/name`, matches the glob as that type.
#[derive(Clone, Debug)]
pub struct KeepType {
    pub(crate) glob: String,
    pub(crate) dtype: DType,
}

impl FromStr for KeepType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (glob, dtype) = text.rsplit_once('=').context("expected GLOB=TYPE, such as '*.down_proj.weight=q8_0'")?;
        Ok(Self { glob: glob.into(), dtype: dtype.parse()? })
    }
}

/// A variant's name, which is also the stem of a file name on any system.
#[derive(Clone, Debug)]
pub struct VariantName(String);

impl VariantName {
    /// Such as `q4_0-slim+jazz-1f0c3a`. The digits tell apart two strengths, or two files of one name.
    pub(crate) fn adapted(plain: &str, adapters: &[AdapterRecord]) -> Result<Self, Error> {
        let Some(first) = adapters.first() else { return plain.parse() };
        let stem = Path::new(&first.name).file_stem().unwrap_or_default().to_string_lossy();
        let stem = String::from_iter(stem.chars().map(|c| if c.is_alphanumeric() { c } else { '_' }).take(16));
        let hash =
            files::sha256(String::from_iter(adapters.iter().map(|it| format!("{} {}\n", it.sha256, it.strength))));
        format!("{plain}+{stem}-{}", &hash[..6]).parse()
    }
}

impl FromStr for VariantName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        ensure!(
            name.len() <= 100
                && name.starts_with(char::is_alphanumeric)
                && name.chars().all(|c| c.is_alphanumeric() || "._+-".contains(c)),
            "`{name}` cannot name a variant: use up to 100 letters, digits and `._+-`, from a letter or digit"
        );
        Ok(Self(name.into()))
    }
}

impl fmt::Display for VariantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
