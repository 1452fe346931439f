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
use m3_quant::gguf::Header;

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
/// GGUF requires it of a file with quantized tensors. Unlike the others, it is a number.
const QUANTIZATION_VERSION: &str = "general.quantization_version";
const ADAPTERS: &str = "m3.adapters";

/// GGUF's standard keys, for a file of these `tensors`.
pub fn general(family: Family, tensors: &[PlannedTensor]) -> Keys {
    let credit = family.credit();
    let values = ["other".into(), credit.licence.into(), credit.licence_url(), credit.url(), credit.url()];
    let has_blocks = tensors.iter().any(|tensor| tensor.dtype.is_quantized());
    GENERAL.into_iter().zip(values).chain(has_blocks.then(|| (QUANTIZATION_VERSION, "2".into()))).collect()
}

pub fn write(keys: &Keys, header: &mut Header) -> Result<()> {
    for (&key, text) in keys {
        if key == QUANTIZATION_VERSION { header.u32(key, text.parse()?) } else { header.text(key, text) }
    }
    Ok(())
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
    let keys = GENERAL.into_iter().chain([CALIBRATION, ADAPTERS, QUANTIZATION_VERSION]);
    let text = |key| gguf.text(key).map(String::from).or_else(|| Some(gguf.size(key)?.to_string()));
    Ok(gguf.has("m3.component").then(|| keys.filter_map(|key| Some((key, text(key)?))).collect()))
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
    let (mut keys, inherited) =
        (general(model.design.family(), tensors), inherited(model, component)?.unwrap_or_default());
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

/// For a file whose tensors are taken as they are.
pub fn of_copy(model: &Model, tensors: &[PlannedTensor]) -> Result<Keys> {
    Ok(inherited(model, tensors[0].component)?.unwrap_or_else(|| general(model.design.family(), tensors)))
}
