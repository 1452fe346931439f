//! The same for Higgs Audio v3. Values are drawn under the package's names, and all are stored as bf16.

pub mod hummer;

use std::path::Path;

use anyhow::Result;
use m3_files as files;
use m3_files::atomic;
use m3_model::config::{LanguageModel, Validate};
use m3_model::design::higgs::CONTROL_TOKENS;
pub use m3_model::design::higgs::released_configs;
use m3_model::higgs::{Codec, Configs, Hubert};
use m3_model::inventory::higgs;
use m3_model::{Component, tokenizer};
use m3_quant::{DType, Tensor};
use serde_json::json;

use crate::PlannedTensor;

/// A model of a few megabytes, for [`tiny_tokenizer`]. Its rates and codebooks are the released model's.
pub fn tiny_configs() -> Configs {
    let released = released_configs();
    let semantic_vocab_size = released.language_model.semantic_vocab_size;
    let hubert = Hubert {
        conv_dim: 32,
        hidden_size: 128,
        intermediate_size: 96,
        num_hidden_layers: 2,
        num_attention_heads: 2,
        num_conv_pos_embeddings: 20,
        num_conv_pos_embedding_groups: 4,
    };
    Configs {
        language_model: LanguageModel { semantic_vocab_size, ..super::tiny_configs().language_model },
        codec: Codec {
            codebook_dim: 32,
            encoder_hidden_size: 2,
            decoder_hidden_size: 64,
            acoustic_size: 16,
            hubert,
            ..released.codec
        },
    }
}

/// A `tokenizer.json` with each byte at its own value, the tokens that a prompt needs, and a few control tags.
pub fn tiny_tokenizer() -> String {
    let tags = ["<|emotion:elation|>", "<|style:whispering|>", "<|sfx:laughter|>", "<|prosody:pause|>"];
    tokenizer::of_bytes(CONTROL_TOKENS.into_iter().chain(tags))
}

/// Every tensor that `configs` implies, with the type that a spec gives it.
pub fn tensors(configs: &Configs, spec: &str) -> Result<Vec<PlannedTensor>> {
    configs.validate()?;
    super::typed(higgs::inventory(configs), spec)
}

/// Writes a checkpoint as Boson's is laid out, less the tensors that are never read. It is built in memory.
pub fn write_checkpoint_with(
    dir: &Path,
    configs: &Configs,
    tokenizer_json: &str,
    values: impl Fn(Component, &str, &[usize]) -> Vec<f32>,
) -> Result<()> {
    configs.validate()?;
    let mut tensors = Vec::new();
    for (component, list) in higgs::inventory(configs) {
        for (name, shape) in list {
            let tensor = Tensor::encode(DType::BF16, &shape, &values(component, &name, &shape));
            tensors.push((higgs::checkpoint_name(component, &name), tensor));
        }
    }
    let mut text_config = configs.to_json(Component::LanguageModel);
    text_config["tie_word_embeddings"] = true.into();
    let config = json!({"model_type": "higgs_multimodal_qwen3", "text_config": text_config});
    files::create_folder(dir)?;
    atomic::write(&dir.join("model.safetensors"), super::serialize(&tensors)?)?;
    atomic::write(&dir.join("config.json"), config.to_string())?;
    atomic::write(&dir.join("tokenizer.json"), tokenizer_json)
}
