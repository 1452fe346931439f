//! What a conversion wrote, for people and as JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use m3_files as files;
use serde::{Serialize, Serializer};

/// What a conversion wrote. Displays as the summary that `m3-convert` prints, and serializes as an entry of its JSON.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(crate) name: String,
    #[serde(serialize_with = "as_text")]
    pub(crate) path: PathBuf,
    pub(crate) bytes: u64,
    pub(crate) files: Vec<Written>,
    pub(crate) adapters: Vec<Merged>,
    /// The SHA-256 of the importance file.
    pub(crate) calibration: Option<String>,
    pub(crate) spec_file: Option<String>,
    #[serde(skip)]
    pub(crate) for_audiocpp: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Written {
    pub component: &'static str,
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
    /// The package had these very bytes already.
    pub reused: bool,
    /// For each type that lost anything, as a share of its values' RMS.
    pub rms_error: BTreeMap<String, f64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Merged {
    pub path: String,
    pub tensors: usize,
    pub delta_norm: f64,
}

fn as_text<S: Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            let errors =
                Vec::from_iter(file.rms_error.iter().map(|(dtype, error)| format!("{dtype} {:.3}%", 100.0 * error)));
            let error = if errors.is_empty() { "exact".into() } else { format!("RMS error: {}", errors.join(", ")) };
            let reused = if file.reused { "; reused" } else { "" };
            writeln!(f, "{:<34} {:>9}  {error}{reused}", file.name, files::size(file.bytes))?;
        }
        for Merged { path, tensors, delta_norm } in &self.adapters {
            writeln!(f, "LoRA {path}: merged into {tensors} tensor(s), delta norm {delta_norm:.6}")?;
        }
        if let Some(path) = &self.spec_file {
            writeln!(f, "The types that --fit chose are in {path}")?;
        }
        self.for_audiocpp.iter().try_for_each(|advice| writeln!(f, "{advice}"))?;
        writeln!(f, "Variant {} ({}) is in {}", self.name, files::size(self.bytes), self.path.display())
    }
}
