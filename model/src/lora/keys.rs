//! The many spellings of an adapter's keys, and the tensors that they mean.

use std::collections::HashMap;

use anyhow::{Context, Result};

use self::Parameter::{Bias, Weight};
use super::Base;
use crate::Component;
use crate::source::names;

/// The tensor of its module that a key changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Parameter {
    Weight,
    Bias,
}

/// What a key holds for that tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Up,
    Down,
    Alpha,
    /// A difference for each value.
    Diff,
    /// The bias of the up projection, which is scaled as that is.
    UpBias,
    /// LoKr's two factors, each either whole or the product of an A and a B.
    Outer,
    OuterA,
    OuterB,
    Inner,
    InnerA,
    InnerB,
    HiraUp,
    HiraDown,
    /// LoHa's two products.
    FirstUp,
    FirstDown,
    SecondUp,
    SecondDown,
    /// DoRA's, of the rows. It is last, as it decides the kind whatever else there is.
    Lengths,
}

/// The first that fits is the one. Comfy's names call a norm's weight and bias `gamma` and `beta`.
const SUFFIXES: [(&str, Parameter, Role); 33] = [
    (".lora_B.weight", Weight, Role::Up),
    (".lora_A.weight", Weight, Role::Down),
    (".lora_up.weight", Weight, Role::Up),
    (".lora_down.weight", Weight, Role::Down),
    (".lora.up.weight", Weight, Role::Up),
    (".lora.down.weight", Weight, Role::Down),
    (".alpha", Weight, Role::Alpha),
    (".lora_B.bias", Bias, Role::UpBias),
    (".lora_up.bias", Bias, Role::UpBias),
    (".lora.up.bias", Bias, Role::UpBias),
    (".bias.diff", Bias, Role::Diff),
    (".beta.diff", Bias, Role::Diff),
    (".diff_b", Bias, Role::Diff),
    (".b_norm", Bias, Role::Diff),
    (".weight.diff", Weight, Role::Diff),
    (".gamma.diff", Weight, Role::Diff),
    (".diff", Weight, Role::Diff),
    (".w_norm", Weight, Role::Diff),
    (".lokr_w1", Weight, Role::Outer),
    (".lokr_w1_a", Weight, Role::OuterA),
    (".lokr_w1_b", Weight, Role::OuterB),
    (".lokr_w2", Weight, Role::Inner),
    (".lokr_w2_a", Weight, Role::InnerA),
    (".lokr_w2_b", Weight, Role::InnerB),
    (".hira_B", Weight, Role::HiraUp),
    (".hira_A", Weight, Role::HiraDown),
    (".hada_w1_a", Weight, Role::FirstUp),
    (".hada_w1_b", Weight, Role::FirstDown),
    (".hada_w2_a", Weight, Role::SecondUp),
    (".hada_w2_b", Weight, Role::SecondDown),
    (".lora_magnitude_vector", Weight, Role::Lengths),
    (".lora_magnitude_vector.weight", Weight, Role::Lengths),
    (".dora_scale", Weight, Role::Lengths),
];

/// The attributes under which wrappers keep a module: those of `torch.compile`, FSDP, activation checkpointing,
/// Lightning, PEFT, moving averages and DDP. Any module may be wrapped, so they may stand anywhere in a key.
const WRAPPERS: [&str; 11] = [
    "orig_mod",
    "fsdp_wrapped_module",
    "fpw_module",
    "checkpoint_wrapped_module",
    "forward_module",
    "original_module",
    "base_model_model",
    "base_layer",
    "ema_model",
    "online_model",
    "module",
];

/// Parts of keys that give away an adapter whose delta is not one that we compute.
const OTHER_KINDS: [(&str, &str); 9] = [
    ("hot_step.artist_token", "a trained token, which the adapter needs"),
    ("hot_step.prefix", "a trained prefix, which the adapter needs"),
    ("lora_embedding", "a LoRA of an embedding"),
    ("hada_t", "LoHa with a Tucker core"),
    ("lora_mid", "LoCon with a Tucker core"),
    ("lokr_t", "LoKr with a Tucker core"),
    ("oft_", "OFT"),
    ("ia3_", "IA3"),
    ("hra_", "HRA"),
];

/// What trainers put in front of a module's name.
const PREFIXES: [&str; 15] = [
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
    "lora_transformer_",
    "unet_",
    "pipe_",
    "dit_",
    "lycoris_",
];

/// A key's module, without wrappers, and what the key holds for it.
pub fn parse(key: &str) -> Result<(String, Parameter, Role)> {
    let plain = unwrap(key);
    let mut parts = Vec::from_iter(plain.split('.'));
    // PEFT may put the adapter's name before the last part: `lora_A.default.weight`.
    if let [.., "lora_A" | "lora_B" | "lora_magnitude_vector", _, "weight" | "bias"] = parts[..] {
        parts.remove(parts.len() - 2);
    }
    let plain = parts.join(".");
    let parsed = SUFFIXES.iter().find_map(|&(end, tensor, role)| Some((plain.strip_suffix(end)?.into(), tensor, role)));
    parsed.with_context(|| match OTHER_KINDS.iter().find(|(mark, _)| key.contains(mark)) {
        Some((_, kind)) => format!("its key {key} is of {kind}, and m3 does not compute that"),
        None => format!("its key {key} is not one of LoRA, DoRA, HiRA, LoHa, LoKr or a difference that m3 knows"),
    })
}

/// The module of one of a term's factors, as its key has it.
pub fn module_of(key: &str) -> &str {
    let ends = [".lora_", ".lora.", ".lokr_", ".hada_", ".hira_"].iter().filter_map(|mark| key.rfind(mark));
    &key[..ends.max().unwrap_or(key.len())]
}

/// What its own model calls a module, without what PEFT and diffusers put in front.
pub fn own_name(module: &str) -> &str {
    let prefixes = ["base_model.model.", "transformer.", "language_model.", "text_encoder."];
    prefixes.iter().find_map(|prefix| module.strip_prefix(prefix)).unwrap_or(module)
}

/// The name as it would be had no module been wrapped for training.
pub fn unwrap(name: &str) -> String {
    // No layer's name is private, so this takes in wrappers that are not listed.
    let is_private = |part: &str| part.starts_with('_') && (part.ends_with("module") || part.ends_with("model"));
    let mut name = Vec::from_iter(name.split('.').filter(|part| !is_private(part))).join(".");
    // Some trainers join the parts with underscores or dashes, so the search is in a copy with one separator.
    for wrapper in WRAPPERS.iter().flat_map(|wrapper| [format!("__{wrapper}_"), format!("_{wrapper}_")]) {
        while let Some(start) = format!("_{}", name.replace(['.', '-'], "_")).find(&wrapper) {
            name.replace_range(start..start + wrapper.len() - 1, "");
        }
    }
    name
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

/// For each normalised module of the language model and of the DiT, the weights that it covers, by rows.
pub fn targets(Base { configs, shapes, .. }: &Base) -> HashMap<String, (Component, Vec<String>)> {
    let mut targets = HashMap::new();
    for (component, layers) in [
        (Component::LanguageModel, configs.language_model.num_hidden_layers),
        (Component::Transformer, configs.transformer.num_layers),
    ] {
        for &name in shapes[&component].keys() {
            targets
                .extend(name.strip_suffix(".weight").map(|module| (normalise(module), (component, vec![name.into()]))));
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
