//! An adapter as the user names it: a file, a trainer's folder, or a repository on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use m3_files as files;
use walkdir::WalkDir;

use super::is_starting_factors;
use crate::Listener;
use crate::package::AdapterRecord;

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const PEFT_FILE: &str = "adapter_model.safetensors";
/// What PEFT, diffusers and HOT-Step call an adapter's file.
const USUAL_NAMES: [&str; 3] = [PEFT_FILE, "pytorch_lora_weights.safetensors", "lokr_weights.safetensors"];
/// What trainers put before the number of a step.
const STEP_WORDS: [&str; 4] = ["checkpoint", "ckpt", "step", "epoch"];
/// A step's folder may have a subfolder for a named adapter.
const DEPTH: usize = 3;
const MOST_LISTED: usize = 32;

/// `FILE[:STRENGTH]`: an adapter to merge into the weights.
#[derive(Clone, Debug)]
pub struct Lora {
    /// A file, a folder, or an address on the hub.
    pub path: PathBuf,
    pub strength: f32,
}

impl Lora {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), strength: 1.0 }
    }

    /// If it is on the hub, brings it into the cache, unless it is there.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    pub fn fetch(&self, listener: Listener) -> Result<()> {
        #[cfg(feature = "hub")]
        crate::hub::adapter::fetch(&self.path, listener)?;
        Ok(())
    }

    /// The file that it stands for. Asks no hub.
    pub fn file(&self) -> Result<PathBuf> {
        #[cfg(feature = "hub")]
        if let Some(file) = crate::hub::adapter::cached(&self.path)? {
            return Ok(file);
        }
        let cure = "a strength follows a colon, as in :0.8";
        ensure!(self.path.exists(), "the adapter {}: there is no such file; {cure}", self.path.display());
        if !self.path.is_dir() {
            return Ok(self.path.clone());
        }
        let names = names_in(&self.path);
        let chosen = choose(&names, "give the path of one")
            .with_context(|| format!("the adapters' folder {}", self.path.display()))?;
        Ok(self.path.join(chosen))
    }

    /// The file with this hash among those that it may have stood for. A trainer's folder gains later steps.
    pub fn file_with(&self, sha256: &str) -> Option<PathBuf> {
        let others = names_in(&self.path).into_iter().map(|name| self.path.join(name));
        self.file().into_iter().chain(others).find(|file| files::sha256_of_file(file).is_ok_and(|own| own == sha256))
    }

    /// Of the file or the folder, without the user's path.
    pub fn name(&self) -> String {
        let path = std::path::absolute(&self.path).unwrap_or_default();
        files::name_of(if path.ends_with(PEFT_FILE) { files::folder_of(&path) } else { &path })
    }

    /// Says which `file` it was taken for, unless that is plain.
    pub(super) fn choice(&self, file: &Path) -> Option<String> {
        let (file, own) = (std::path::absolute(file).ok()?, std::path::absolute(&self.path).ok()?);
        let within = file.strip_prefix(own).map_or_else(|_| files::name_of(&file), |it| it.display().to_string());
        let is_plain = within.is_empty() || USUAL_NAMES.contains(&&*within);
        (!is_plain).then(|| format!("taking the adapter {within} of {}", self.path.display()))
    }

    pub fn record(&self) -> Result<AdapterRecord> {
        let sha256 = files::sha256_of_file(&self.file()?).context("the adapter")?;
        // By way of its text, or 0.1 would become 0.10000000149.
        Ok(AdapterRecord { name: self.name(), sha256, strength: self.strength.to_string().parse()? })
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

/// Whether a file of this name may be an adapter.
pub fn is_adapter(name: &str) -> bool {
    name.ends_with(".safetensors") && !is_starting_factors(name) && !files::is_litter(name.as_ref())
}

/// The files in a folder that may be adapters, with slashes.
fn names_in(folder: &Path) -> Vec<String> {
    let walk = WalkDir::new(folder).min_depth(1).max_depth(DEPTH).follow_links(true).sort_by_file_name();
    let name = |entry: walkdir::DirEntry| Some(entry.path().strip_prefix(folder).ok()?.to_str()?.replace('\\', "/"));
    walk.into_iter().flatten().filter_map(name).filter(|name| is_adapter(name)).collect()
}

/// The adapter that a folder or a repository with these files stands for: its only one, or a training run's last.
pub fn choose<'a>(names: &'a [String], cure: &str) -> Result<&'a str> {
    let folder_of = |name: &'a String| name.rsplit_once('/').map_or("", |(folder, _)| folder);
    let is_usual = |name: &&String| USUAL_NAMES.iter().any(|usual| name.ends_with(usual));
    // Beside a file with a usual name, others are the model's or the optimiser's.
    let taken = BTreeSet::from_iter(names.iter().filter(is_usual).map(folder_of));
    let names = names.iter().filter(|name| is_usual(name) || !taken.contains(folder_of(name)));
    let mut names = Vec::from_iter(names.map(String::as_str));
    let preferences: [fn(&str) -> bool; 3] = [
        |name| USUAL_NAMES.contains(&name),
        // An averaged copy, and one with ComfyUI's keys.
        |name| !name.split('/').any(|part| part == "ema"),
        |name| !name.contains("comfyui"),
    ];
    for is_preferred in preferences {
        if names.iter().any(|name| is_preferred(name)) {
            names.retain(|name| is_preferred(name));
        }
    }
    let Some(&last) = names.iter().max_by_key(|name| without_step(name).1) else {
        bail!("there is no adapter as a .safetensors file")
    };
    if names.iter().all(|name| without_step(name).0 == without_step(last).0) {
        return Ok(last);
    }
    let more = if names.len() > MOST_LISTED { ", and more" } else { "" };
    bail!("there are {} adapters; {cure}: {}{more}", names.len(), names[..names.len().min(MOST_LISTED)].join(", "))
}

/// What a name has before and after the number of a step, and that number.
fn without_step(name: &str) -> ([&str; 2], u64) {
    let mut starts = STEP_WORDS.iter().flat_map(|word| name.match_indices(word)).map(|(at, word)| at + word.len());
    let split = starts.find_map(|start| {
        let digits = name[start..].trim_start_matches(['-', '_']);
        let after = digits.trim_start_matches(|it: char| it.is_ascii_digit());
        Some(([&name[..start], after], digits[..digits.len() - after.len()].parse().ok()?))
    });
    split.unwrap_or(([name, ""], 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trainers_folder_stands_for_its_last_adapter_or_lists_them() {
        let chosen = |names: &str| {
            let names = Vec::from_iter(names.split_whitespace().map(|name| format!("{name}.safetensors")));
            choose(&names, "name one").map_or_else(|error| error.to_string(), |name| name.replace(".safetensors", ""))
        };
        for (names, expected) in [
            ("ckpt-100/adapter_model ckpt-1000/adapter_model ckpt-900/adapter_model", "ckpt-1000/adapter_model"),
            ("adapter_model checkpoint-9/adapter_model", "adapter_model"),
            ("checkpoint-8/jazz/adapter_model checkpoint-10/jazz/adapter_model", "checkpoint-10/jazz/adapter_model"),
            ("checkpoint-5/ema/pytorch_lora_weights checkpoint-5/model checkpoint-5/pytorch_lora_weights", {
                "checkpoint-5/pytorch_lora_weights"
            }),
            ("comfyui/pop_step20_comfyui weights/pop_step20", "weights/pop_step20"),
            ("dubstep_step2 dubstep_step10", "dubstep_step10"),
            (
                "jazz old/adapter_model",
                "there are 2 adapters; name one: jazz.safetensors, old/adapter_model.safetensors",
            ),
            ("v1 v2", "there are 2 adapters; name one: v1.safetensors, v2.safetensors"),
            ("pop_step1 rock_step2", "there are 2 adapters; name one: pop_step1.safetensors, rock_step2.safetensors"),
            ("", "there is no adapter as a .safetensors file"),
        ] {
            assert_eq!(chosen(names), expected);
        }
    }
}
