//! The JSON in which ComfyUI's files say how a layer is quantized.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::layout::respell;
use crate::container::{Element, Format, Raw};

/// Each marked layer's, by module: from the file's metadata, or from `X.comfy_quant`, which it takes out of `tensors`.
pub fn take(format: &Format, tensors: &mut BTreeMap<String, Raw>) -> Result<BTreeMap<String, Value>> {
    let mut markers = BTreeMap::new();
    if let Format::Safetensors(metadata) = format
        && let Some(text) = metadata.get("_quantization_metadata")
    {
        let all: Value = serde_json::from_str(text).context("its _quantization_metadata is not JSON")?;
        for (module, marker) in all["layers"].as_object().into_iter().flatten() {
            markers
                .insert(respell(module), if marker.is_string() { json!({"format": marker}) } else { marker.clone() });
        }
        // Metadata outlives the quantization when a file is saved again.
        let is_float = |raw: &Raw| matches!(raw.element, Element::Known(_));
        markers.retain(|module, _| tensors.get(&format!("{module}.weight")).is_some_and(|raw| !is_float(raw)));
    }
    for (module, raw) in tensors.iter().filter_map(|(name, raw)| Some((name.strip_suffix(".comfy_quant")?, raw))) {
        let marker = serde_json::from_slice(&raw.bytes);
        markers
            .insert(module.into(), marker.with_context(|| format!("the layer {module}: its comfy_quant is not JSON"))?);
    }
    tensors.retain(|name, _| !name.ends_with(".comfy_quant"));
    Ok(markers)
}

pub fn setting<'a>(marker: &'a Value, key: &str) -> Option<&'a Value> {
    [&marker[key], &marker["params"][key]].into_iter().find(|value| !value.is_null())
}

pub fn unread(format: impl Display) -> String {
    format!("it is quantized as {format}, which m3 does not read; use Comfy-Org's int8_convrot, fp16 or bf16 file")
}
