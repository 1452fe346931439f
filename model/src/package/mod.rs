//! A package's own files: `variants/<name>.toml`, `variants/LATEST` and `SHA256SUMS`.

pub mod loose;
pub mod open;
pub mod sums;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use serde::{Deserialize, Serialize};

pub use self::open::{family, open, open_higgs, toy_notice, variants};
pub use self::sums::Sums;
pub use crate::design::TOKENIZER;
pub use crate::version::{ROTATED_VERSION, VERSION};
use crate::{Component, Family, version};

/// Of a variant file that records adapters.
const ADAPTED_VERSION: usize = 2;

pub const SUMS: &str = "SHA256SUMS";
/// Holds the name of the variant converted last.
pub const LATEST: &str = "variants/LATEST";

/// The terms that must stay with the weights.
pub const LEGAL: [&str; 2] = ["LICENSE", "NOTICE"];

/// The configs and the tokenizer, which all of a package's variants share.
pub fn sidecar_names(family: Family) -> Vec<String> {
    let configs = family.components().iter().map(|component| format!("config/{component}.json"));
    ["config.json", TOKENIZER, "tokenizer/tokenizer_config.json"].map(String::from).into_iter().chain(configs).collect()
}

/// What a calibrated variant has in its name, before six digits of its importance file's hash.
pub const CALIBRATED: &str = "-cal-";

/// The variant called `wanted`, in any case, or else the same with the other kind of head, which makes the same songs; or
/// else the one that is either of those calibrated.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<&'a str> {
    let other_head = wanted.strip_suffix("-slim").map_or_else(|| format!("{wanted}-slim"), String::from);
    let both = [wanted, &other_head];
    let named = both.into_iter().find_map(|wanted| names.clone().find(|name| name.eq_ignore_ascii_case(wanted)));
    named.or_else(|| both.into_iter().find_map(|wanted| calibrated(names.clone(), wanted)))
}

/// `wanted`, unless there is no such variant, and just one that is that variant calibrated.
pub fn or_calibrated<'a>(names: &'a [String], wanted: &'a str) -> &'a str {
    calibrated(names.iter().map(String::as_str), wanted)
        .filter(|_| names.iter().all(|name| name != wanted))
        .unwrap_or(wanted)
}

fn calibrated<'a>(names: impl Iterator<Item = &'a str>, wanted: &str) -> Option<&'a str> {
    let plain =
        |name: &str| name.split_once(CALIBRATED).and_then(|(stem, rest)| Some(stem.to_owned() + rest.get(6..)?));
    let mut found = names.filter(|name| plain(name).is_some_and(|plain| plain.eq_ignore_ascii_case(wanted)));
    found.next().filter(|_| found.next().is_none())
}

pub fn ensure_family(subject: &str, found: Family, wanted: Family) -> Result<()> {
    match found {
        _ if found == wanted => Ok(()),
        Family::Music3 => bail!("{subject} holds Music 3, which makes songs and not speech"),
        Family::Higgs => bail!("{subject} holds Higgs Audio, which is for `m3-run speak`"),
    }
}

/// An adapter that was merged into a variant's weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterRecord {
    /// Of its file or folder.
    pub name: String,
    pub sha256: String,
    pub strength: f64,
}

/// A variant file: the name of each component's GGUF.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    version: usize,
    files: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<AdapterRecord>,
}

impl Variant {
    /// It gets the earliest version that can describe it, so that earlier releases still run plain variants.
    pub fn new(names: impl Iterator<Item = (Component, String)>, adapters: Vec<AdapterRecord>) -> Self {
        let version = if adapters.is_empty() { VERSION } else { ADAPTED_VERSION };
        Self { version, files: names.map(|(component, name)| (component.to_string(), name)).collect(), adapters }
    }

    pub fn file_name(name: &str) -> String {
        format!("variants/{name}.toml")
    }

    /// The reverse of [`file_name`](Self::file_name).
    pub fn name_in(file_name: &str) -> Option<&str> {
        let name = file_name.strip_prefix("variants/")?.strip_suffix(".toml");
        name.filter(|name| !name.starts_with('.') && !name.contains('/'))
    }

    /// The variants in a package folder, sorted.
    pub fn names(dir: &Path) -> Vec<String> {
        let paths = files::list(&dir.join("variants")).unwrap_or_default();
        let name = |path| Self::name_in(&format!("variants/{}", files::name_of(path))).map(String::from);
        BTreeSet::from_iter(paths.iter().map(AsRef::as_ref).filter_map(name)).into_iter().collect()
    }

    pub fn read(dir: &Path, name: &str) -> Result<Self> {
        let path = files::inside(dir, &Self::file_name(name))?;
        Self::parse(&files::read_text(&path)?).with_context(|| format!("in {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        // The version first, since a later one may well have other keys.
        let version = text.parse::<toml::Table>()?.get("version").and_then(toml::Value::as_integer);
        version::check(version.context("it has no version")? as usize, ADAPTED_VERSION)?;
        let variant: Self = toml::from_str(text)?;
        for (component, name) in &variant.files {
            ensure!(Component::from_name(component).is_some(), "there is no component called {component}");
            files::inside(Path::new(""), name)?;
            ensure!(name.ends_with(".gguf"), "{name} is not the name of a GGUF");
        }
        let components = variant.family().components();
        ensure!(
            variant.files.len() == components.len()
                && components.iter().all(|part| variant.files.contains_key(part.name())),
            "it does not name a file for each of the five components of Music 3, or the two of Higgs Audio"
        );
        Ok(variant)
    }

    /// Points it to a file's new name.
    pub fn rename(&mut self, old: &str, new: &str) {
        self.files.values_mut().filter(|name| *name == old).for_each(|name| *name = new.into());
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
