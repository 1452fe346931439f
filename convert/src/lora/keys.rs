//! The many spellings of an adapter's keys, and the tensors that they mean.

use std::collections::HashMap;

use anyhow::{Result, bail};
use m3_quant::Component;

use crate::design::Music3;
use crate::source::{Model, names};

/// What a key holds for its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Up,
    Down,
    Alpha,
    Diff,
    /// LoKr's two factors, each either whole or the product of an A and a B.
    Outer,
    OuterA,
    OuterB,
    Inner,
    InnerA,
    InnerB,
}

const SUFFIXES: [(&str, Role); 16] = [
    (".lora_B.weight", Role::Up),
    (".lora_A.weight", Role::Down),
    (".lora_B.default.weight", Role::Up),
    (".lora_A.default.weight", Role::Down),
    (".lora_up.weight", Role::Up),
    (".lora_down.weight", Role::Down),
    (".lora.up.weight", Role::Up),
    (".lora.down.weight", Role::Down),
    (".alpha", Role::Alpha),
    (".diff", Role::Diff),
    (".lokr_w1", Role::Outer),
    (".lokr_w1_a", Role::OuterA),
    (".lokr_w1_b", Role::OuterB),
    (".lokr_w2", Role::Inner),
    (".lokr_w2_a", Role::InnerA),
    (".lokr_w2_b", Role::InnerB),
];

/// Parts of keys that give away an adapter whose delta is not one that we compute.
const OTHER_KINDS: [(&str, &str); 9] = [
    ("dora", "DoRA"),
    ("lora_magnitude", "DoRA"),
    ("hada_", "LoHa"),
    ("pissa", "PiSSA"),
    ("lora_mid", "LoCon with a Tucker core"),
    ("lokr_t", "LoKr with a Tucker core"),
    ("oft_", "OFT"),
    ("ia3_", "IA3"),
    ("hra_", "HRA"),
];

/// What trainers put in front of a module's name.
const PREFIXES: [&str; 11] = [
    "base_model_",
    "model_",
    "diffusion_model_",
    "diffusion_transformer_",
    "transformer_",
    "language_model_",
    "text_encoders_",
    "text_encoder_",
    "lora_te_",
    "lora_unet_",
    "lycoris_",
];

pub fn other_kind(text: &str) -> Option<&'static str> {
    let text = text.to_lowercase();
    OTHER_KINDS.iter().find(|(mark, _)| text.contains(mark)).map(|(_, kind)| *kind)
}

/// A key's module and role.
pub fn parse(key: &str) -> Result<(&str, Role)> {
    match SUFFIXES.iter().find_map(|&(suffix, role)| Some((key.strip_suffix(suffix)?, role))) {
        Some(parsed) => Ok(parsed),
        None => bail!("the key {key} is not a LoRA, LoKr or .diff key that m3 knows"),
    }
}

/// One spelling for all conventions: underscores for every separator, and no prefixes.
pub fn normalise(module: &str) -> String {
    let module = module.replace(['.', '-'], "_");
    let mut rest = module.as_str();
    while let Some(shorter) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = shorter;
    }
    rest.into()
}

/// For each normalised module of the language model's layers and of the DiT, the weights that it covers, by rows.
pub fn targets(model: &Model) -> HashMap<String, (Component, Vec<String>)> {
    let Some(Music3 { configs, .. }) = model.design.music3() else { return HashMap::new() };
    let mut targets = HashMap::new();
    for (component, layers, scope) in [
        (Component::LanguageModel, configs.language_model.num_hidden_layers, "model.layers."),
        (Component::Transformer, configs.transformer.num_layers, ""),
    ] {
        for name in model.tensors[&component].keys().filter(|name| name.starts_with(scope)) {
            targets.extend(
                name.strip_suffix(".weight").map(|module| (normalise(module), (component, vec![name.clone()]))),
            );
        }
        for module in (0..layers).flat_map(|layer| names::renamed_modules(component, layer)) {
            targets.extend(names::rename(&format!("{module}.weight")).map(|target| (normalise(&module), target)));
        }
    }
    // Sliders name the DiT's output projection without its index.
    for layer in 0..configs.transformer.num_layers {
        let module = format!("transformer_blocks.{layer}.attn.to_out");
        targets.insert(normalise(&module), (Component::Transformer, vec![format!("{module}.0.weight")]));
    }
    targets
}
