//! The variants that are on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use anyhow::Result;
use m3_files as files;
use m3_model::hub::{self, Address, Cache, Snapshot};
use m3_model::package::{AdapterRecord, Variant, open};
use m3_model::{Family, folders};
use serde::Serialize;

use crate::audiocpp;

/// Displays as text, and serializes as what `m3-convert list --json` prints.
#[derive(Debug, Serialize)]
pub struct Listing {
    version: u32,
    packages: Vec<Package>,
}

#[derive(Debug, Serialize)]
struct Package {
    /// What `--model` takes: a folder, or a hub id.
    model: String,
    path: String,
    variants: Vec<Entry>,
}

#[derive(Debug, Default, Serialize)]
struct Entry {
    name: String,
    /// Why it cannot be opened. Then nothing more is known of it.
    error: Option<String>,
    family: Option<&'static str>,
    /// Whether it is what runs when the folder is given with no variant.
    default: bool,
    /// Of its GGUFs, which other variants may share.
    bytes: u64,
    files: BTreeMap<&'static str, String>,
    adapters: Vec<AdapterRecord>,
    /// The session options that audio.cpp needs in order to open it.
    audiocpp_options: BTreeMap<String, String>,
}

/// Lists one package, local or fetched. With none, the default packages and all that has been fetched.
pub fn list(package: Option<&Path>) -> Result<Listing> {
    let mut packages = Vec::new();
    if let Some(package) = package {
        let dir = hub::cached(package)?.path;
        let names = open::variants(&dir)?;
        packages.push(describe(package.display().to_string(), &dir, names));
    } else {
        for dir in Family::ALL.map(folders::package) {
            packages.push(describe(dir.display().to_string(), &dir, open::variants(&dir).unwrap_or_default()));
        }
        for id in Cache::ids() {
            let mut seen = BTreeSet::new();
            for snapshot in Snapshot::all_cached(&Address { id: id.clone(), revision: None, variant: None }) {
                let revision = snapshot.fetched_as().filter(|revision| *revision != "main");
                let model = revision.map_or(id.clone(), |revision| format!("{id}@{revision}"));
                let names = snapshot.variants(&mut |_| ()).unwrap_or_default().into_iter().map(|variant| variant.name);
                let names = Vec::from_iter(names.filter(|name| seen.insert((model.clone(), name.clone()))));
                packages.push(describe(model, &snapshot.folder, names));
            }
        }
        packages.retain(|package| !package.variants.is_empty());
    }
    Ok(Listing { version: 1, packages })
}

fn describe(model: String, dir: &Path, mut names: Vec<String>) -> Package {
    names.sort();
    let default = open::default_variant(dir).ok().filter(|_| Path::new(&model) == dir);
    let entry = |name: String| match open::open_model(dir, Some(&name), &mut |_| ()) {
        Err(error) => Entry { name, error: Some(format!("{error:#}")), ..Entry::default() },
        Ok((_, model)) => {
            let names = Vec::from_iter(model.files.iter().map(|(&part, paths)| (part, files::name_of(&paths[0]))));
            // One file may hold several components.
            let paths = BTreeSet::from_iter(model.files.values().flatten());
            Entry {
                error: None,
                family: Some(model.design.family().name()),
                default: default.as_ref() == Some(&name),
                bytes: paths.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum(),
                adapters: Variant::read(dir, &name).map(|variant| variant.adapters).unwrap_or_default(),
                audiocpp_options: if dir.join("config").is_dir() { audiocpp::options(&names) } else { BTreeMap::new() },
                files: names.into_iter().map(|(component, name)| (component.name(), name)).collect(),
                name,
            }
        }
    };
    let variants = names.into_iter().map(entry).collect();
    Package { model, path: dir.display().to_string(), variants }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.packages.is_empty() {
            return writeln!(
                f,
                "There are no packages yet. `m3-run --model OWNER/NAME` fetches one, and `m3-convert` makes one."
            );
        }
        for package in &self.packages {
            writeln!(f, "{}", package.model)?;
            let width = package.variants.iter().map(|entry| entry.name.chars().count()).max().unwrap_or(0);
            for entry in &package.variants {
                write!(f, "  {:<width$}", entry.name)?;
                match &entry.error {
                    Some(error) => write!(f, "  cannot be opened: {error}")?,
                    None => {
                        write!(f, "  {:>9}{}", files::size(entry.bytes), if entry.default { "  default" } else { "" })?
                    }
                }
                entry.adapters.iter().try_for_each(|it| write!(f, "  with {} at {}", it.name, it.strength))?;
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
