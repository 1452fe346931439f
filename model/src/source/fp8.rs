//! Layers of 8-bit floats, as ComfyUI and the community's converters save them: `X.weight`, and perhaps scales for the
//! whole of it, for each row, or for each square block.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::Tensor;
use m3_quant::fp8::Fp8;
use serde_json::Value;

use super::marker::{setting, unread};
use crate::container::{Element, Raw};
use crate::rows::{Rows, Run};

/// All three multiply the weights, whatever the last one's name says.
const SCALES: [&str; 3] = ["weight_scale", "scale_weight", "weight_scale_inv"];

/// They are for kernels that quantize the layer's input too.
const UNUSED: [&str; 3] = [".input_scale", ".scale_input", "scaled_fp8"];

const FORMATS: [&str; 4] = ["float8_e4m3fn", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise", "float8_e5m2"];

/// Takes every fp8 tensor out of `tensors` with its scales and its layer's marker, and returns what they stand for.
pub fn take(
    tensors: &mut BTreeMap<String, Raw>,
    markers: &mut BTreeMap<String, Value>,
) -> Result<BTreeMap<String, Rows>> {
    let kind = |raw: &Raw| if let Element::Fp8(kind) = raw.element { Some(kind) } else { None };
    let mut found =
        Vec::from_iter(tensors.iter().filter_map(|(name, raw)| Some((name.clone(), kind(raw)?, raw.clone()))));
    let is_scale = |name: &String| SCALES.iter().any(|end| name.ends_with(end));
    let is_scaled = tensors.keys().any(|name| is_scale(name) || name.ends_with("scaled_fp8"));
    // Other formats, such as NVFP4, keep their scales in fp8, and are refused by name.
    found.retain(|(name, ..)| !is_scale(name));
    if !found.is_empty() {
        tensors.retain(|name, _| !UNUSED.iter().any(|end| name.ends_with(end)));
    }
    let mut weights = BTreeMap::new();
    for (name, kind, codes) in found.into_iter().filter(|(name, ..)| !name.ends_with("scaled_fp8")) {
        tensors.remove(&name);
        let module = name.strip_suffix(".weight").unwrap_or(&name);
        let scales = SCALES.iter().find_map(|suffix| tensors.remove(&format!("{module}.{suffix}")));
        let marker = markers.remove(module);
        let needs_scale = marker.is_some() || (is_scaled && codes.shape.len() == 2);
        ensure!(
            scales.is_some() || !needs_scale,
            "{name} has no weight_scale, though the file is scaled; download it again"
        );
        let rows = layer(kind, codes, scales, marker).with_context(|| format!("the tensor {name}"))?;
        weights.insert(name, rows);
    }
    // Some converters give the layers that they leave alone a scale of 1.
    let is_one = |raw: &Raw| raw.tensor().is_ok_and(|scale| scale.to_f32() == [1.0]);
    let is_marked = |name: &str| name.rsplit_once('.').is_some_and(|(module, _)| markers.contains_key(module));
    tensors.retain(|name, raw| weights.is_empty() || !is_scale(name) || is_marked(name) || !is_one(raw));
    Ok(weights)
}

fn layer(kind: Fp8, codes: Raw, scales: Option<Raw>, marker: Option<Value>) -> Result<Rows> {
    if let Some(marker) = &marker {
        let format = &marker["format"];
        ensure!(FORMATS.iter().any(|known| format == known), unread(format));
        ensure!(setting(marker, "convrot").is_none_or(|it| it == false), unread("rotated fp8"));
    }
    ensure!(codes.count() > 0, "it is empty");
    let scales = scales.map_or_else(|| Ok(Tensor::from_f32(&[1], &[1.0])), |raw| raw.tensor()).context("its scales")?;
    let (grid, values) = (scales.shape(), scales.to_f32());
    let &[rows, cols] = &codes.shape[..] else {
        ensure!(values.len() == 1, "it is not a matrix, yet has {} scales", values.len());
        let decoded = Vec::from_iter(codes.bytes.iter().map(|&code| kind.values()[usize::from(code)] * values[0]));
        return Ok(Tensor::from_f32(if codes.shape.is_empty() { &[1] } else { &codes.shape }, &decoded).into());
    };

    let [down, across] = [grid[0], values.len() / grid[0]];
    let stated = marker.as_ref().and_then(|marker| setting(marker, "group_size")?.as_u64()).map(|size| size as usize);
    let side = |len: usize, count: usize| {
        let least = len.div_ceil(count);
        let sides = stated.into_iter().chain([least.next_power_of_two(), least]);
        sides.filter(|&side| side > 0).find(|&side| len.div_ceil(side) == count)
    };
    let (Some(height), Some(group)) = (side(rows, down), side(cols, across)) else {
        bail!("its scales {grid:?} do not divide its shape {:?} into blocks", codes.shape)
    };
    // Scales for the parts of a fused matrix, for one, would need their heights.
    let is_known = [1, rows].contains(&down) || (grid.len() > 1 && (across == 1 || height == group));
    ensure!(is_known, "its scales {grid:?} are not for its shape {:?} as a whole, by row or by block", codes.shape);
    let run = |first: usize, len: usize, scales: &[f32]| Run::Fp8 {
        kind,
        codes: codes.bytes.slice(first * cols, len * cols).expect("the rows are in bounds"),
        width: cols,
        scales: Tensor::from_f32(&[scales.len() / across, across], scales),
        group,
    };
    let band = |(scales, first): (&[f32], usize)| run(first, height.min(rows - first), scales);
    let runs = match height {
        1 => vec![run(0, rows, &values)],
        _ => values.chunks(across).zip((0..).step_by(height)).map(band).collect(),
    };
    Ok(Rows::new(&[cols], runs))
}
