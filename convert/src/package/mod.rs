//! A package's own files: `variants/<name>.toml`, `variants/LATEST` and `SHA256SUMS`.

pub mod open;
pub mod publish;
pub mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_quant::{Component, Family};
use serde::{Deserialize, Serialize};

use crate::files;

/// Of the variant files and of the `m3.*` keys in the GGUFs.
pub const VERSION: usize = 1;

pub const SUMS: &str = "SHA256SUMS";
/// Holds the name of the variant converted last.
pub const LATEST: &str = "variants/LATEST";
pub const TOKENIZER: &str = "tokenizer/tokenizer.json";

pub fn check_version(version: usize) -> Result<()> {
    ensure!(version == VERSION, "its format is version {version}, and this m3 reads version {VERSION}; update m3");
    Ok(())
}

/// A variant file: the name of each component's GGUF.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    version: usize,
    files: BTreeMap<String, String>,
}

impl Variant {
    pub fn new(names: impl Iterator<Item = (Component, String)>) -> Self {
        Self { version: VERSION, files: names.map(|(component, name)| (component.to_string(), name)).collect() }
    }

    pub fn file_name(name: &str) -> String {
        format!("variants/{name}.toml")
    }

    /// The variants in a package folder, sorted.
    pub fn names(dir: &Path) -> Vec<String> {
        let paths = files::list(&dir.join("variants")).unwrap_or_default();
        let names = paths.iter().filter_map(|path| files::name_of(path).strip_suffix(".toml").map(String::from));
        BTreeSet::from_iter(names.filter(|name| !name.starts_with('.'))).into_iter().collect()
    }

    pub fn read(dir: &Path, name: &str) -> Result<Self> {
        let path = files::inside(dir, &Self::file_name(name))?;
        let text = files::read_text(&path)?;
        let parse = || -> Result<Self> {
            // The version first, since a later one may well have other keys.
            let version = text.parse::<toml::Table>()?.get("version").and_then(toml::Value::as_integer);
            check_version(version.context("it has no version")? as usize)?;
            let variant: Self = toml::from_str(&text)?;
            for (component, name) in &variant.files {
                ensure!(Component::from_name(component).is_some(), "there is no component called {component}");
                files::inside(dir, name)?;
                ensure!(name.ends_with(".gguf"), "{name} is not the name of a GGUF");
            }
            let components = variant.family().components();
            ensure!(
                variant.files.len() == components.len()
                    && components.iter().all(|part| variant.files.contains_key(part.name())),
                "it does not name a file for each of the five components of Music 3, or the two of Higgs Audio"
            );
            Ok(variant)
        };
        parse().with_context(|| format!("in {}", path.display()))
    }

    pub fn family(&self) -> Family {
        if self.files.contains_key(Component::Codec.name()) { Family::Higgs } else { Family::Music3 }
    }

    pub fn file(&self, component: Component) -> &str {
        &self.files[component.name()]
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.family().components().iter().map(|&component| self.file(component))
    }
}

/// Hashes in hex by `/`-separated file name, as `sha256sum` writes and checks them.
#[derive(Default)]
pub struct Sums(pub BTreeMap<String, String>);

impl Sums {
    pub fn read(path: &Path) -> Result<Self> {
        let mut sums = BTreeMap::new();
        for (number, line) in (1..).zip(files::read_text(path)?.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let mut add = || -> Result<()> {
                let (hash, name) = line.split_once(' ').unwrap_or_default();
                let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
                let name =
                    name.strip_prefix([' ', '*']).filter(|_| is_hash).context("expected a SHA-256 and a file name")?;
                let name = name.strip_prefix("./").unwrap_or(name);
                files::inside(Path::new(""), name)?;
                ensure!(sums.insert(name.into(), hash.to_lowercase()).is_none(), "{name} is listed twice");
                Ok(())
            };
            add().with_context(|| format!("{}, line {number}", path.display()))?;
        }
        Ok(Self(sums))
    }

    /// A folder's own, or none if it has no such file.
    pub fn of(dir: &Path) -> Result<Self> {
        let path = dir.join(SUMS);
        if path.exists() { Self::read(&path) } else { Ok(Self::default()) }
    }

    pub fn render(&self) -> String {
        self.0.iter().map(|(name, hash)| format!("{hash}  {name}\n")).collect()
    }
}
