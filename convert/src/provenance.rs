//! What a GGUF says of its origin: its model's licence and source, its calibration, and its adapters.
//!
//! A file records only what changed its own tensors, and no path, so that variants can share the others.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use m3_model::container::{Container, Format};
use m3_model::lora::Deltas;
use m3_model::package::AdapterRecord;
use m3_model::source::Model;
use m3_model::{Component, Family};

use crate::importance::Importance;
use crate::plan::PlannedTensor;

pub type Keys = BTreeMap<&'static str, String>;

const GENERAL: [&str; 5] = [
    "general.license",
    "general.license.name",
    "general.license.link",
    "general.source.url",
    "general.source.repo_url",
];
pub const CALIBRATION: &str = "m3.calibration";
const ADAPTERS: &str = "m3.adapters";

/// GGUF's standard keys.
pub fn general(family: Family) -> Keys {
    let credit = family.credit();
    let values = ["other".into(), credit.licence.into(), credit.licence_url(), credit.url(), credit.url()];
    GENERAL.into_iter().zip(values).collect()
}

/// What one of our GGUFs says, if that is the component's source. A copy of it says just that.
pub fn inherited(model: &Model, component: Component) -> Result<Option<Keys>> {
    keys_in(&model.files[&component][0])
}

/// None if it is not one of our GGUFs.
pub fn keys_in(path: &Path) -> Result<Option<Keys>> {
    if path.extension().is_none_or(|end| end != "gguf") {
        return Ok(None);
    }
    let Format::Gguf(gguf) = Container::open(path)?.format else { return Ok(None) };
    let keys = GENERAL.into_iter().chain([CALIBRATION, ADAPTERS]);
    Ok(gguf.has("m3.component").then(|| keys.filter_map(|key| Some((key, gguf.text(key)?.into()))).collect()))
}

/// Whether a file's tensors are calibrated or adapted.
pub fn tells_of_changes(keys: &Keys) -> bool {
    keys.contains_key(CALIBRATION) || keys.contains_key(ADAPTERS)
}

/// Those that are merged into a model's files already.
pub fn adapters_in(model: &Model) -> Result<Vec<AdapterRecord>> {
    let mut all = Vec::new();
    for &component in model.files.keys() {
        let own = inherited(model, component)?.and_then(|keys| serde_json::from_str(keys.get(ADAPTERS)?).ok());
        let mut own: Vec<AdapterRecord> = own.unwrap_or_default();
        own.retain(|adapter| !all.contains(adapter));
        all.extend(own);
    }
    Ok(all)
}

/// For a file of these `tensors`.
pub fn of_conversion(
    model: &Model,
    tensors: &[PlannedTensor],
    adapters: &[(&Deltas, AdapterRecord)],
    importance: &Importance,
) -> Result<Keys> {
    let component = tensors[0].component;
    let (mut keys, inherited) = (general(model.design.family()), inherited(model, component)?.unwrap_or_default());
    let changes = |adapter: &Deltas, tensor: &PlannedTensor| adapter.delta(component, &tensor.name).is_some();

    let earlier = inherited.get(ADAPTERS).and_then(|json| serde_json::from_str(json).ok());
    let mut merged: Vec<AdapterRecord> = earlier.unwrap_or_default();
    let used = adapters.iter().filter(|(adapter, _)| tensors.iter().any(|tensor| changes(adapter, tensor)));
    merged.extend(used.map(|(_, record)| record.clone()));
    if !merged.is_empty() {
        keys.insert(ADAPTERS, serde_json::to_string(&merged)?);
    }

    // Blocks that have the wanted type already are copied, with whatever calibration made them.
    let is_copied = |tensor: &&PlannedTensor| {
        let runs = model.tensors[&component][&tensor.name].runs();
        runs.iter().any(|run| run.dtype() == Some(tensor.dtype)) && !adapters.iter().any(|it| changes(it.0, tensor))
    };
    let (copied, rounded): (Vec<_>, Vec<_>) = tensors.iter().filter(|it| it.dtype.is_quantized()).partition(is_copied);
    let own = importance.sha256.as_ref().filter(|_| rounded.iter().any(|tensor| importance.guides(tensor)));
    let calibration = own.or(inherited.get(CALIBRATION).filter(|_| !copied.is_empty()));
    keys.extend(calibration.map(|sha256| (CALIBRATION, sha256.clone())));
    Ok(keys)
}
