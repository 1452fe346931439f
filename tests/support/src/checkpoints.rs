//! Checkpoints of the weights of [`m3_convert::synthetic`].
//!
//! The head's stop row is multiplied by 0.1 in f32, so that songs run to the duration asked for. Like the
//! released ones, the language model and the depth decoder are stored as bf16, and the rest as f32.

use std::path::Path;

use anyhow::{Result, ensure};
use m3_convert::synthetic::higgs::write_checkpoint_with;
use m3_convert::synthetic::{draw, serialize};
use m3_files::{self as files, atomic};
use m3_model::config::Validate;
use m3_model::inventory::{self, Form, HEAD};
use m3_model::tokenizer::Tokenizer;
use m3_model::{Component, Configs, higgs, sidecars};
use m3_quant::{DType, Tensor};

/// Writes a checkpoint in the diffusers layout. Each component is built in memory, so keep it small.
pub fn write_checkpoint(dir: &Path, configs: &Configs, tokenizer_json: &str, seed: u64) -> Result<()> {
    configs.validate()?;
    let stop = Tokenizer::parse(tokenizer_json.into())?.stop;
    ensure!(stop < configs.language_model.vocab_size, "the tokenizer has more tokens than vocab_size");
    let write = |folder: &str, name: &str, contents: &[u8]| {
        files::create_folder(&dir.join(folder))?;
        atomic::write(&dir.join(folder).join(name), contents)
    };
    for component in Component::ALL {
        let dtype = match component {
            Component::LanguageModel | Component::DepthDecoder => DType::BF16,
            _ => DType::F32,
        };
        let mut tensors = Vec::new();
        for (name, shape) in inventory::tensors(configs, component, Form::default()) {
            let mut values = draw(seed, component, &name, &shape);
            if name == HEAD {
                values[stop * shape[1]..][..shape[1]].iter_mut().for_each(|value| *value *= 0.1);
            }
            tensors.push((name, Tensor::encode(dtype, &shape, &values)));
        }
        let stem = if component == Component::LanguageModel { "model" } else { "diffusion_pytorch_model" };
        write(component.name(), &format!("{stem}.safetensors"), &serialize(&tensors)?)?;
        write(component.name(), "config.json", sidecars::render(configs, component).as_bytes())?;
    }
    write("tokenizer", "tokenizer.json", tokenizer_json.as_bytes())?;
    write("tokenizer", "tokenizer_config.json", sidecars::TOKENIZER_CONFIG.as_bytes())
}

/// The same for Higgs Audio.
pub fn write_higgs_checkpoint(dir: &Path, configs: &higgs::Configs, tokenizer_json: &str, seed: u64) -> Result<()> {
    write_checkpoint_with(dir, configs, tokenizer_json, |component, name, shape| draw(seed, component, name, shape))
}
