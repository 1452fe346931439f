//! Which weights a conversion starts from. As a rule they are the most precise that the sources have, but a package
//! may hold the wanted variant already, and that is better than any which could be made from its neighbours.

use std::path::Path;

use anyhow::Result;
use m3_model::container::Format;
use m3_model::hub::{self, Local};
use m3_model::package::open::{open_model, variants};
use m3_model::package::{self, AdapterRecord, Variant};
use m3_model::rows::Run;
use m3_model::source::{Found, Model};
use m3_model::{Event, Listener};

use crate::options::Options;
use crate::provenance::adapters_in;

pub struct Origin {
    pub model: Model,
    /// Those that are merged into it already.
    pub adapters: Vec<AdapterRecord>,
    /// The name of the variant that it is, if the source is a package.
    pub variant: Option<String>,
    /// Whether that variant's tensors are to keep their types.
    pub is_copied: bool,
}

impl Origin {
    pub fn choose(options: &Options, sources: &[Local], listener: Listener) -> Result<Self> {
        let recorded = options.repeat.as_ref().and_then(|repeat| repeat.record.source_variant.as_ref());
        if let [Local { path, variant }] = sources
            && let Some(name) = variant.as_ref().or(recorded)
        {
            return Self::variant(options, path, name, listener);
        }
        let found = Found::search(&Vec::from_iter(sources.iter().map(|source| source.path.clone())))?;
        if let ([Local { path, .. }], Some(wanted)) = (sources, options.plain_variant())
            && path.is_dir()
            && is_quantized_package(&found)
            && let Some(name) =
                package::find_name(variants(path).unwrap_or_default().iter().map(String::as_str), &wanted)
        {
            listener(Event::notice(format!("reading the variant {name} of {}", path.display())));
            return Self::variant(options, path, name, listener);
        }
        let model = found.best_model(listener)?;
        Ok(Self { adapters: adapters_in(&model)?, model, variant: None, is_copied: false })
    }

    fn variant(options: &Options, dir: &Path, name: &str, listener: Listener) -> Result<Self> {
        let (_, model) = open_model(dir, Some(name), listener)?;
        let is_named =
            options.spec_is_default && hub::first_address(&options.sources).is_some_and(|it| it.variant.is_some());
        let is_wanted = |wanted: String| is_named || package::find_name([name].into_iter(), &wanted).is_some();
        // Other projects' variants are brought to our specs' types, unless they are asked for as they are.
        let record = Variant::read(dir, name).ok();
        let is_copied = (record.is_some() || is_named) && options.plain_variant().is_some_and(is_wanted);
        let adapters = record.map_or_else(|| adapters_in(&model), |record| Ok(record.adapters))?;
        let is_copied = options.repeat.as_ref().map_or(is_copied, |repeat| repeat.record.is_copy);
        Ok(Self { model, adapters, variant: Some(name.into()), is_copied })
    }
}

/// Whether some component is to be had only from quantized GGUFs.
fn is_quantized_package(found: &Found) -> bool {
    found.family().components().iter().any(|component| {
        found.ranked(*component).first().is_some_and(|best| {
            let mut runs = best.components[component].values().flat_map(|rows| rows.runs());
            matches!(best.container.format, Format::Gguf(_)) && runs.any(Run::is_quantized)
        })
    })
}
