//! Layers of int8: `X.weight` holds codes and `X.weight_scale` their scales. In ComfyUI's files, a marker gives
//! the format; in ours, it is q8_r.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::gguf::SCALE_SUFFIX;
use m3_quant::{DType, Tensor, rotated};
use serde_json::Value;

use super::marker::{setting, unread};
use crate::container::{Element, Raw};
use crate::rows::{Rows, Run};

/// Takes every marked layer's tensors out of `tensors`, and returns the weights that they stand for.
pub fn take_quantized(
    tensors: &mut BTreeMap<String, Raw>,
    markers: BTreeMap<String, Value>,
) -> Result<BTreeMap<String, Rows>> {
    let mut weights = BTreeMap::new();
    for (module, marker) in markers {
        let take =
            |suffix: &str| tensors.remove(&format!("{module}.{suffix}")).with_context(|| format!("it has no {suffix}"));
        weights
            .insert(format!("{module}.weight"), layer(&marker, take).with_context(|| format!("the layer {module}"))?);
    }
    Ok(weights)
}

/// Does the same for one of our GGUFs.
pub fn take_rotated(tensors: &mut BTreeMap<String, Raw>) -> Result<BTreeMap<String, Rows>> {
    let names = Vec::from_iter(tensors.iter().filter(|(_, raw)| raw.element == Element::I8).map(|it| it.0.clone()));
    let mut matrix = |name: &str| {
        let codes = tensors.remove(name).context("it is the scales of another tensor")?;
        let scales = tensors.remove(&format!("{name}{SCALE_SUFFIX}"));
        let scales = scales.filter(|it| it.element == Element::Known(DType::F32)).context("it has no f32 scales")?;
        let &[rows @ (1..), cols] = &codes.shape[..] else { bail!("it is int8, but not a matrix") };
        Tensor::rotated([rows, cols], codes.bytes, scales.bytes)
    };
    names
        .into_iter()
        .map(|name| Ok((name.clone(), matrix(&name).context(format!("the tensor {name}"))?.into())))
        .collect()
}

fn layer(marker: &Value, mut take: impl FnMut(&str) -> Result<Raw>) -> Result<Rows> {
    ensure!(marker["format"] == "int8_tensorwise", unread(&marker["format"]));
    let group = match setting(marker, "convrot").map(Value::as_bool) {
        None | Some(Some(false)) => 1,
        Some(Some(true)) => setting(marker, "convrot_groupsize").map_or(Some(256), Value::as_u64).unwrap_or(0) as usize,
        Some(None) => bail!("its `convrot` is neither true nor false"),
    };

    let codes = take("weight")?;
    let (Element::I8, &[rows @ (1..), cols @ (1..)]) = (&codes.element, &codes.shape[..]) else {
        bail!("its weight is {} {:?}, not an int8 matrix", codes.element, codes.shape)
    };
    ensure!(
        group.is_power_of_two() && group.ilog2() % 2 == 0 && cols % group == 0,
        "its convrot_groupsize of {group} is not a power of 4 that divides its rows of {cols}"
    );
    let scales = match take("weight_scale")?.tensor().context("its weight_scale")?.to_f32() {
        scales if scales.len() == rows => scales,
        scales if scales.len() == 1 => scales.repeat(rows),
        scales => bail!("it has {} scales for {rows} rows", scales.len()),
    };
    let scales = Tensor::from_f32(&[rows], &scales);
    if cols % DType::Q8R.block_len() == 0 && group == rotated::group(cols) {
        return Ok(Tensor::rotated([rows, cols], codes.bytes, scales.bytes().to_vec().into())?.into());
    }
    Ok(Rows::new(&[cols], vec![Run::Int8 { codes: codes.bytes, scales, group }]))
}
