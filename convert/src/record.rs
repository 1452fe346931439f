//! `builds/NAME.toml`: all that shaped a variant, so that anyone can make it again. `docs/dev/formats.md` describes it.
//!
//! It has no path of the publisher's. It is not in `SHA256SUMS`, which is the same for every copy of a source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_files::atomic;
use m3_model::hub::{self, Local};
use m3_model::inventory::group_of;
use m3_model::package::AdapterRecord;
use m3_model::source::Model;
use m3_model::{Component, Event, Listener};
use m3_quant::DType;
use serde::{Deserialize, Serialize};

use crate::options::Layout;
use crate::plan::PlannedFile;
use crate::verify::hash_with_progress;

const VERSION: i64 = 1;
pub const FOLDER: &str = "builds";
/// Among a component's types, that of the tensors which are not named.
const OTHERS: &str = "*";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    version: i64,
    /// The version of m3 that wrote it.
    pub converter: String,
    pub layout: Layout,
    pub slim_head: bool,
    /// The variant that was read, if the source is a package.
    pub source_variant: Option<String>,
    /// Whether that variant's tensors and keys were taken as they are.
    pub is_copy: bool,
    /// `OWNER/NAME@COMMIT` of each source, if all are on the hub.
    pub repositories: Vec<String>,
    /// The SHA-256 of the importance file.
    pub importance: Option<String>,
    /// By component, and then by a tensor's name, or by that name with `*` for its indices.
    pub types: BTreeMap<String, BTreeMap<String, String>>,
    pub source_files: Vec<SourceFile>,
    /// Without those that the source had in it already.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<AdapterRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceFile {
    pub name: String,
    pub bytes: u64,
    pub sha256: Option<String>,
}

impl Record {
    /// With nothing yet of its source, its adapters or its calibration.
    pub fn of_files(planned: &[PlannedFile], layout: Layout, slim_head: bool) -> Self {
        Self {
            version: VERSION,
            converter: env!("CARGO_PKG_VERSION").into(),
            layout,
            slim_head,
            source_variant: None,
            is_copy: false,
            repositories: Vec::new(),
            importance: None,
            types: planned.iter().map(|file| (file.component.to_string(), types_of(file))).collect(),
            source_files: Vec::new(),
            adapters: Vec::new(),
        }
    }

    pub fn file_name(variant: &str) -> String {
        format!("{FOLDER}/{variant}.toml")
    }

    /// The variants that have one, sorted.
    pub fn names(dir: &Path) -> Vec<String> {
        let paths = files::list(&dir.join(FOLDER)).unwrap_or_default();
        let names = paths.iter().filter_map(|path| Some(files::name_of(path).strip_suffix(".toml")?.to_owned()));
        BTreeSet::from_iter(names.filter(|name| !name.starts_with('.'))).into_iter().collect()
    }

    pub fn read(dir: &Path, variant: &str) -> Result<Self> {
        let path = files::inside(dir, &Self::file_name(variant))?;
        let parse = |text: String| {
            // The version first, since a later one may well have other keys.
            let version = text.parse::<toml::Table>()?.get("version").and_then(toml::Value::as_integer);
            let version = version.context("it has no version")?;
            ensure!(version == VERSION, "its version is {version}, and this m3 reads version {VERSION}; update m3");
            Ok(toml::from_str(&text)?)
        };
        parse(files::read_text(&path)?).with_context(|| format!("in {}", path.display()))
    }

    /// Fails if writing it would lose a file of the user's, or leave files that no record makes.
    pub fn ensure_place(&self, dir: &Path, variant: &str) -> Result<()> {
        let (folder, path) = (dir.join(FOLDER), dir.join(Self::file_name(variant)));
        ensure!(folder.is_dir() || !folder.exists(), "{} is in the way of a folder; move it", folder.display());
        if path.exists() {
            let old = Self::read(dir, variant);
            let old = old.with_context(|| format!("{} is in the way of a record; move it", path.display()))?;
            let can_replace = self.layout == Layout::M3 || old.types == self.types;
            ensure!(can_replace, "{} has a variant {variant} of other types; give another --name", dir.display());
        }
        Ok(())
    }

    /// With a copy of the importance file, which is at `importance`.
    pub fn write(&self, dir: &Path, variant: &str, importance: Option<&Path>) -> Result<()> {
        files::create_folder(&dir.join(FOLDER))?;
        if let Some((from, name)) = importance.zip(self.importance_name()) {
            let to = files::inside(dir, &name)?;
            if files::sha256_of_file(&to).ok() != self.importance {
                atomic::copy(from, &to)?;
            }
        }
        let replaced = Self::read(dir, variant).ok();
        atomic::write(&files::inside(dir, &Self::file_name(variant))?, toml::to_string(self)?)?;
        replaced.map_or(Ok(()), |old| old.remove_importance_if_unused(dir))
    }

    pub fn remove(dir: &Path, variant: &str) -> Result<()> {
        // What is not a record is not ours to delete.
        let Ok(removed) = Self::read(dir, variant) else { return Ok(()) };
        files::remove(&files::inside(dir, &Self::file_name(variant))?)?;
        removed.remove_importance_if_unused(dir)?;
        // It stays if it holds anything else.
        let _ = fs::remove_dir(dir.join(FOLDER));
        Ok(())
    }

    fn remove_importance_if_unused(&self, dir: &Path) -> Result<()> {
        let may_use = |name: &String| Self::read(dir, name).map_or(true, |other| other.importance == self.importance);
        match self.importance_name() {
            Some(name) if !Self::names(dir).iter().any(may_use) => files::remove(&files::inside(dir, &name)?),
            _ => Ok(()),
        }
    }

    /// Fails unless the files that were `found` in a source are those of the record of `variant`.
    pub fn ensure_source_is(&self, found: &[SourceFile], variant: &str) -> Result<()> {
        for SourceFile { name, bytes, sha256 } in &self.source_files {
            ensure!(
                found.iter().any(|file| file.bytes == *bytes && (sha256.is_none() || file.sha256 == *sha256)),
                "the source has no file with the size and the hash that {} gives for {name}; give that with --source",
                Self::file_name(variant)
            );
        }
        Ok(())
    }

    pub fn importance_name(&self) -> Option<String> {
        Some(format!("{FOLDER}/importance-{}.safetensors", self.importance.as_ref()?.get(..12)?))
    }

    /// With no `tensor`, the component's main type.
    pub fn dtype(&self, component: Component, tensor: Option<&str>) -> Result<DType> {
        let mut keys = tensor.into_iter().flat_map(|name| [name.to_owned(), group_of(name)]).chain([OTHERS.into()]);
        let types = self.types.get(component.name());
        keys.find_map(|key| types?.get(&key)).with_context(|| format!("the {component} has no type"))?.parse()
    }
}

fn types_of(file: &PlannedFile) -> BTreeMap<String, String> {
    let mut types = BTreeMap::from([(OTHERS.into(), file.main_type.to_string())]);
    let groups = Vec::from_iter(file.tensors.iter().map(|tensor| (group_of(&tensor.name), tensor)));
    for (group, tensor) in groups.iter().filter(|(_, tensor)| tensor.dtype != file.main_type) {
        let is_uniform = groups.iter().all(|(other, peer)| other != group || peer.dtype == tensor.dtype);
        types.insert(if is_uniform { group } else { &tensor.name }.clone(), tensor.dtype.to_string());
    }
    types
}

/// Each with its commit. There are none if one of the `given` sources is local.
pub fn repositories(given: &[PathBuf], found: &[Local]) -> Vec<String> {
    let pinned = |(source, local): (&PathBuf, &Local)| {
        Some(format!("{}@{}", hub::Address::parse(source).ok()??.id, files::name_of(&local.path)))
    };
    hub::or_released(given).iter().zip(found).map(pinned).collect::<Option<_>>().unwrap_or_default()
}

/// The SHA-256 of sources' files, each worked out at most once.
#[derive(Default)]
pub struct Hashes(BTreeMap<PathBuf, String>);

impl Hashes {
    /// The hub's cache knows those of its files. Others are read only if that is `worthwhile`.
    pub fn describe(
        &mut self,
        model: &Model,
        sources: &[Local],
        worthwhile: impl FnOnce(u64) -> bool,
        listener: Listener,
    ) -> Result<Vec<SourceFile>> {
        let mut sizes = BTreeMap::new();
        for path in model.files.values().flatten() {
            sizes.insert(path, path.metadata().with_context(|| format!("cannot read {}", path.display()))?.len());
        }
        for Local { path: folder, .. } in sources {
            let name = |path: &&PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.replace('\\', "/"));
            let known = hub::sums(folder, &sizes.keys().filter_map(name).collect()).unwrap_or_default();
            self.0.extend(known.0.into_iter().map(|(name, sha256)| (folder.join(name), sha256)));
        }
        let unknown = Vec::from_iter(sizes.iter().filter(|(path, _)| !self.0.contains_key(**path)));
        let bytes = unknown.iter().map(|(_, bytes)| **bytes).sum();
        if bytes > 0 && worthwhile(bytes) {
            listener(Event::Begin { task: "Hashing the source", bytes });
            for (path, _) in unknown {
                self.0.insert((*path).clone(), hash_with_progress(path, &files::name_of(path), listener)?);
            }
        }
        let described = sizes.into_iter().map(|(path, bytes)| SourceFile {
            name: files::name_of(path),
            bytes,
            sha256: self.0.get(path).cloned(),
        });
        let mut described = Vec::from_iter(described);
        described.sort_by_key(|file| (file.name.clone(), file.bytes));
        Ok(described)
    }
}
