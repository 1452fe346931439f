//! Scaled fp8 checkpoints, in each way that the community's converters save them.

use safetensors::Dtype;
use serde_json::json;

use crate::layouts::{comfy_pruned_text, write_comfy};
use crate::support::*;

/// From the definition of the two formats, which the converter does not use.
fn decode(dtype: Dtype, code: u8) -> f32 {
    let (bits, bias) = if dtype == Dtype::F8_E4M3 { (3, 7) } else { (2, 15) };
    let (exponent, fraction) =
        (i32::from((code & 127) >> bits), f32::from(code % (1 << bits)) / f32::from(1u8 << bits));
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
    if code < 128 { magnitude } else { -magnitude }
}

/// Replaces each fused or plain projection with seeded codes and a scale for each `block`, under the name `scales`.
/// Returns the checkpoint, and the same in f32.
fn quantized(scratch: &Scratch, dtype: Dtype, block: [usize; 2], scales: Option<&str>) -> [Tensors; 2] {
    let (mut coded, mut plain) = (comfy_pruned_text(scratch), comfy_pruned_text(scratch));
    for (name, array) in plain.iter_mut().filter(|(name, _)| name.ends_with("_proj.weight")) {
        let [rows, cols] = array.shape[..] else { unreachable!() };
        let codes = Vec::from_iter((0..rows * cols).map(|i| (i * 37 % 113) as u8 | u8::from(i % 3 == 0) << 7));
        let grid = [rows.div_ceil(block[0]), cols.div_ceil(block[1])];
        let gain = |index: usize| if scales.is_some() { 1e-3 * (1 + index % 7) as f32 } else { 1.0 };
        let value = |i: usize| decode(dtype, codes[i]) * gain(i / cols / block[0] * grid[1] + i % cols / block[1]);
        *array = Array::new(&[rows, cols], &Vec::from_iter((0..rows * cols).map(value)));
        coded.insert(name.clone(), Array { dtype, shape: vec![rows, cols], bytes: codes });
        let shape =
            Vec::from_iter(grid.into_iter().filter(|&count| count > 1 || block[0] == block[1] && block != WHOLE));
        let gains = Array::new(&shape, &Vec::from_iter((0..grid[0] * grid[1]).map(gain)));
        coded.extend(scales.map(|suffix| (name.replace(".weight", &format!(".{suffix}")), gains)));
    }
    [coded, plain]
}

/// Adds a tensor to each fp8 layer.
fn add(tensors: &mut Tensors, suffix: &str, array: Array) {
    let names = Vec::from_iter(tensors.keys().filter(|name| name.ends_with("_proj.weight")).cloned());
    tensors.extend(names.into_iter().map(|name| (name.replace(".weight", &format!(".{suffix}")), array.clone())));
}

const WHOLE: [usize; 2] = [1 << 20; 2];
const TEXT: &str = "comfy/text_encoders/nested/text.safetensors";

#[test]
fn every_convention_gives_the_package_of_the_values_that_it_stands_for() {
    let scratch = Scratch::new();
    let marker = |format: &str| Some(("comfy_quant", Array::text(&json!({"format": format}).to_string())));
    let one = || Array::new(&[], &[1.0]);
    for (dtype, block, scales, extra) in [
        (Dtype::F8_E4M3, WHOLE, Some("weight_scale"), marker("float8_e4m3fn")),
        (Dtype::F8_E5M2, WHOLE, Some("weight_scale"), marker("float8_e5m2")),
        (Dtype::F8_E4M3, [1, 1 << 20], Some("weight_scale"), marker("float8_e4m3fn_rowwise")),
        (Dtype::F8_E4M3, [64, 64], Some("weight_scale"), marker("float8_e4m3fn_blockwise")),
        (Dtype::F8_E4M3, WHOLE, Some("scale_weight"), Some(("scale_input", one()))),
        (Dtype::F8_E4M3, WHOLE, Some("weight_scale"), Some(("input_scale", one()))),
        (Dtype::F8_E4M3, [128, 128], Some("weight_scale_inv"), None),
        (Dtype::F8_E4M3, WHOLE, None, None),
    ] {
        let [mut coded, plain] = quantized(&scratch, dtype, block, scales);
        extra.into_iter().for_each(|(suffix, array)| add(&mut coded, suffix, array));
        if scales == Some("scale_weight") {
            coded.insert("scaled_fp8".into(), Array { dtype, shape: vec![0], bytes: vec![] });
            coded.insert("model.lm_head_pruned.scale_weight".into(), one());
        }
        for (out, tensors) in [("plain", plain), ("coded", coded)] {
            write_comfy(&scratch, &tensors);
            scratch.run(&format!("comfy --out {out} --type f32 --slim-head"));
        }
        scratch.assert_same("coded", "plain");
        ["coded", "plain"].into_iter().for_each(|out| scratch.remove(out));
    }
    assert_mentions(&scratch.run("comfy --out out --type q4_0 --slim-head"), &["quantized again"]);
    assert_mentions(&scratch.run(&format!("inspect {TEXT}")), &["fp8_e4m3"]);
}

#[test]
fn what_would_be_misread_is_refused() {
    let scratch = Scratch::new();
    let [coded, _] = quantized(&scratch, Dtype::F8_E4M3, WHOLE, Some("weight_scale"));
    let module = "model.layers.0.mlp.down_proj";
    write_comfy(&scratch, &coded);
    let refuses = |edit: &dyn Fn(&mut Tensors), metadata: &[(&str, &str)], words: &[&str]| {
        let mut tensors = coded.clone();
        edit(&mut tensors);
        scratch.save(TEXT, &tensors, metadata);
        scratch.refuses("comfy --out out", words);
    };
    let layers = json!({"layers": {module: {"format": "mxfp8"}}}).to_string();
    refuses(&|_| (), &[("_quantization_metadata", &layers)], &["mxfp8", module]);
    refuses(
        &|it| add(it, "comfy_quant", Array::text(r#"{"format": "float8_e4m3fn", "convrot": true}"#)),
        &[],
        &["rotated"],
    );
    refuses(&|it| add(it, "weight_scale", Array::new(&[200], &[1.0; 200])), &[], &["do not divide"]);
    refuses(&|it| it.get_mut(&format!("{module}.weight")).unwrap().bytes[0] = 0x7f, &[], &["NaN"]);
    let lose_scale = |tensors: &mut Tensors| {
        add(tensors, "comfy_quant", Array::text(r#"{"format": "float8_e4m3fn"}"#));
        tensors.remove(&format!("{module}.weight_scale"));
    };
    refuses(&lose_scale, &[], &["no weight_scale", module]);
    refuses(&|it| drop(it.remove(&format!("{module}.weight_scale"))), &[], &["no weight_scale", module]);
    refuses(&|it| add(it, "weight_scale", Array::new(&[2], &[1.0, 2.0])), &[], &["as a whole, by row or by block"]);
}
