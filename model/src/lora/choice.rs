//! An adapter as the user names it.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, ensure};
use m3_files as files;

use crate::package::AdapterRecord;

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const PEFT_FILE: &str = "adapter_model.safetensors";

/// `FILE[:STRENGTH]`: an adapter to merge into the weights.
#[derive(Clone, Debug)]
pub struct Lora {
    pub path: PathBuf,
    pub strength: f32,
}

impl Lora {
    /// PEFT saves an adapter as a folder.
    pub fn file(&self) -> PathBuf {
        if self.path.is_dir() { self.path.join(PEFT_FILE) } else { self.path.clone() }
    }

    pub fn record(&self) -> Result<AdapterRecord, Error> {
        let file = std::path::absolute(self.file())?;
        let named = if file.ends_with(PEFT_FILE) { files::folder_of(&file) } else { &file };
        // By way of its text, or 0.1 would become 0.10000000149.
        let strength = self.strength.to_string().parse()?;
        Ok(AdapterRecord {
            name: files::name_of(named),
            sha256: files::sha256_of_file(&self.file()).context("the adapter")?,
            strength,
        })
    }
}

impl FromStr for Lora {
    type Err = Error;

    /// Colons are common in paths, so one only begins a strength if a number follows it.
    fn from_str(text: &str) -> Result<Self, Error> {
        let split = text.rsplit_once(':').filter(|_| !Path::new(text).exists());
        let (path, strength) =
            split.and_then(|(path, number)| Some((path, number.parse().ok()?))).unwrap_or((text, 1.0));
        ensure!(f32::is_finite(strength), "the strength must be a finite number");
        Ok(Self { path: path.into(), strength })
    }
}
