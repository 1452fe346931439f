//! Adapters for the tiny model, and checks of them that hold on every back end.

use std::path::Path;

use m3::{Adapter, Precision};
use m3_kernels::random;
use m3_kernels::suite::snr_db;
use m3_model::{Component, Weights};
use m3_runtime::music3::{Engine, Seam, Trace};

use crate::common::{Folder, PACKAGE, engine_on, request, traced, weights};

const RANK: usize = 4;
pub const SEAMS: [&str; 4] = ["semantic_logits", "frame_hiddens", "latents.0", "audio"];

/// A LoRA on most matrices of all networks' blocks, whose delta is about `size` times the weights. With `everything`,
/// also every kind of delta that must be merged.
pub fn write(path: &Path, size: f32, everything: bool) {
    write_for(&weights("f32"), path, size, everything);
}

pub fn write_for(weights: &Weights, path: &Path, size: f32, everything: bool) {
    let mut file = Trace::default();
    let mut add = |name: String, shape: &[usize], deviation: f32| {
        let stream = file.seams.len() as u32;
        let values = (0..shape.iter().product()).map(|at| (deviation * random::normal(3, stream, at)).to_bits());
        file.seams.insert(name, Seam { integer: false, shape: shape.into(), words: values.collect() });
    };
    for component in [Component::LanguageModel, Component::Transformer] {
        let mut shapes = Vec::from_iter(weights.shapes(component));
        shapes.sort();
        for (name, shape) in shapes {
            let Some(module) = name.strip_suffix(".weight") else { continue };
            let is_in_block = module.contains("layers.") || module.contains("transformer_blocks.");
            match *shape {
                // Some products must have a mix of layers with and without.
                _ if module.ends_with("0.self_attn.k_proj") || module.ends_with("1.mlp.gate_proj") => {}
                [rows, cols] if everything && module.ends_with("1.attn.to_v") => {
                    add(format!("{module}.lokr_w1"), &[2, 2], 1.0);
                    add(format!("{module}.lokr_w2"), &[rows / 2, cols / 2], size / (cols as f32).sqrt());
                }
                [rows, cols] if everything && module.ends_with("1.self_attn.v_proj") => {
                    add(format!("{module}.hira_A"), &[RANK, cols], 1.0);
                    add(format!("{module}.hira_B"), &[rows, RANK], size / (RANK as f32).sqrt());
                }
                [rows, cols] if everything && module.ends_with("0.mlp.up_proj") => {
                    for (product, size) in [(1, 1.0), (2, size / (cols as f32).sqrt())] {
                        add(format!("{module}.hada_w{product}_a"), &[rows, RANK], size / (RANK as f32).sqrt());
                        add(format!("{module}.hada_w{product}_b"), &[RANK, cols], 1.0);
                    }
                }
                [rows, cols] if is_in_block || (everything && cols > 1) => {
                    add(format!("{module}.lora_A.weight"), &[RANK, cols], (cols as f32).sqrt().recip());
                    add(format!("{module}.lora_B.weight"), &[rows, RANK], size / (RANK as f32).sqrt());
                    if everything && module.ends_with("0.ff_in") {
                        add(format!("{module}.lora_magnitude_vector"), &[rows], 1.0);
                    }
                    if everything && module.ends_with("ff_in") {
                        add(format!("{module}.diff_b"), &[rows], size);
                    }
                }
                [_] if everything => add(format!("{module}.diff"), shape, size),
                _ => {}
            }
        }
    }
    std::fs::write(path, file.to_bytes().unwrap()).unwrap();
}

/// The f32 variant, with some adapters merged by the converter.
pub fn merged(folder: &Folder, adapters: &[(&str, f32)]) -> Weights {
    let mut options = m3_convert::Options::new([PACKAGE.with_file_name("checkpoint")], folder.path("merged"));
    options.spec = "f32".into();
    options.name = Some("merged".parse().unwrap());
    options.loras =
        Vec::from_iter(adapters.iter().map(|&(name, strength)| m3_convert::Lora { path: folder.path(name), strength }));
    m3_convert::convert(&options, |_| {}).unwrap();
    m3_model::package::open(&folder.path("merged"), None).unwrap()
}

pub fn distance(expected: &Trace, found: &Trace, seam: &str) -> f64 {
    snr_db(expected.seams[seam].floats(), found.seams[seam].floats())
}

/// `exact` opens a back end in that precision.
pub fn equals_the_merged_one(exact: fn(Weights) -> Engine) {
    let (folder, mut request) = (Folder::new(), request(3));
    write(&folder.path("a.safetensors"), 0.3, true);
    write(&folder.path("b.safetensors"), 0.2, false);
    for start in ["olora", "pissa"] {
        std::fs::create_dir(folder.path(start)).unwrap();
        write(&folder.path(start).join("adapter_model.safetensors"), 0.2, false);
        let config = format!(r#"{{"init_lora_weights": "{start}", "lora_alpha": 2, "swiglu_gate_first": true}}"#);
        std::fs::write(folder.path(start).join("adapter_config.json"), config).unwrap();
    }
    let all = [("a.safetensors", 0.7), ("b.safetensors", -0.5), ("olora", 0.6), ("pissa", 0.4)];
    let expected = traced(&mut exact(merged(&folder, &all)), &request, None);

    let mut engine = exact(weights("f32"));
    let plain = traced(&mut engine, &request, Some(&expected));
    request.adapters = all.map(|(name, strength)| Adapter::new(folder.path(name), strength)).into();
    let adapted = traced(&mut engine, &request, Some(&expected));
    for seam in SEAMS {
        let [with, without] = [&adapted, &plain].map(|trace| distance(&expected, trace, seam));
        println!("{seam}: {with:.1} dB with the adapters, {without:.1} dB without");
        assert!(with > 70.0 && without < 25.0, "{seam}: {with:.1} dB with the adapters, {without:.1} dB without");
    }
}

/// In the fast precision, on q4_0 weights.
pub fn meets_the_cpu(engine: fn(Weights) -> Engine) {
    let (folder, mut request) = (Folder::new(), request(3));
    write(&folder.path("a.safetensors"), 0.3, true);
    request.adapters = vec![Adapter::new(folder.path("a.safetensors"), 1.0)];
    let mut cpu = engine_on(weights("q4_0-slim"), |options| options.precision = Precision::Exact);
    let expected = traced(&mut cpu, &request, None);
    let found = traced(&mut engine(weights("q4_0-slim")), &request, Some(&expected));
    for seam in SEAMS {
        assert!(distance(&expected, &found, seam) > 25.0, "{seam}: {:.1} dB", distance(&expected, &found, seam));
    }
}
