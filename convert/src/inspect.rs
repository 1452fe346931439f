//! Describes any source or package from its headers.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_model::package::Variant;
use m3_model::source::{Found, Source};
use m3_model::{Component, Event, hub};
use serde::Serialize;
use serde_json::Value;

/// Displays as text, and serializes as what `m3-convert inspect --json` prints.
#[derive(Debug, Serialize)]
pub struct Inspection {
    version: u32,
    /// `music3` or `higgs`.
    family: &'static str,
    files: Vec<FileSummary>,
    /// Each variant's file for each component.
    variants: BTreeMap<String, BTreeMap<&'static str, String>>,
    /// The components that no file holds.
    missing: Vec<&'static str>,
    /// Of the model that the best files make up, if it is whole.
    configs: Option<BTreeMap<&'static str, Value>>,
    slim_head: Option<bool>,
}

#[derive(Debug, Serialize)]
struct FileSummary {
    path: String,
    layout: String,
    shards: usize,
    components: Vec<&'static str>,
    tensors: usize,
    /// Known, but never read by inference. A tensor that is not known at all is an error.
    unused_tensors: usize,
    bytes: u64,
    /// How many tensors have each type.
    types: BTreeMap<String, usize>,
}

/// Describes a folder, a file or a cached hub model. Fails if a file is damaged or a whole model does not fit together.
pub fn inspect(path: &Path, mut listener: impl FnMut(Event)) -> Result<Inspection> {
    let paths = [hub::cached(path)?.path];
    ensure!(paths[0].symlink_metadata().is_ok(), "{} does not exist", path.display());
    let mut found = Found::search(&paths)?;
    if found.sources.is_empty() {
        found.select_by(|_, offers| offers[0]).with_context(|| format!("in {}", path.display()))?;
    }
    if let Some(error) = found.broken.pop() {
        return Err(error);
    }
    for error in &found.foreign {
        listener(Event::notice(format!("{error:#}")));
    }

    let components = || found.family().components().iter().copied();
    let missing: Vec<_> =
        components().filter(|&component| found.ranked(component).is_empty()).map(Component::name).collect();
    let model = missing.is_empty().then(|| found.best_model(&mut listener)).transpose()?;
    let mut variants = BTreeMap::new();
    for name in Variant::names(&paths[0]) {
        let variant = Variant::read(&paths[0], &name)?;
        let components = variant.family().components().iter().map(|component| component.name());
        variants.insert(name, components.zip(variant.files().map(String::from)).collect());
    }
    Ok(Inspection {
        version: 1,
        family: found.family().name(),
        files: found.sources.iter().map(|(source, _)| summarise(source, &paths[0])).collect(),
        variants,
        missing,
        configs: model
            .as_ref()
            .map(|model| components().map(|component| (component.name(), model.design.config(component))).collect()),
        slim_head: model.and_then(|model| Some(model.design.music3()?.form.slim_head)),
    })
}

fn summarise(source: &Source, root: &Path) -> FileSummary {
    let container = &source.container;
    let mut types = BTreeMap::new();
    for raw in container.tensors.values() {
        *types.entry(raw.element.to_string()).or_insert(0) += 1;
    }
    let relative = container.path.strip_prefix(root).ok().filter(|path| !path.as_os_str().is_empty());
    FileSummary {
        path: relative.unwrap_or(&container.path).display().to_string(),
        layout: source.layout.to_string(),
        shards: container.files.len(),
        components: source.components.keys().map(|component| component.name()).collect(),
        tensors: container.tensors.len(),
        unused_tensors: source.unused,
        bytes: container.files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
        types,
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            let types: Vec<_> = file.types.iter().map(|(name, count)| format!("{count} {name}")).collect();
            let shards = if file.shards > 1 { format!(" in {} shards", file.shards) } else { String::new() };
            writeln!(f, "{}\n  {} layout: {}", file.path, file.layout, file.components.join(" and "))?;
            let (size, types) = (files::size(file.bytes), types.join(", "));
            writeln!(
                f,
                "  {size}{shards}; {} tensors ({types}), of which {} unused",
                file.tensors, file.unused_tensors
            )?;
        }
        for (name, files) in &self.variants {
            let in_order = BTreeMap::from_iter(files.iter().map(|(part, file)| (Component::from_name(part), &**file)));
            writeln!(f, "variant {name}: {}", Vec::from_iter(in_order.into_values()).join(" "))?;
        }
        for (component, config) in self.configs.iter().flatten() {
            writeln!(f, "{component}: {config}")?;
        }
        match self.slim_head {
            Some(slim) => writeln!(f, "A whole model, with a {} head", if slim { "slim" } else { "full" }),
            None if self.missing.is_empty() => writeln!(f, "A whole model, of the family `{}`", self.family),
            None => writeln!(f, "Not a whole model: it lacks {}", self.missing.join(", ")),
        }
    }
}
