//! Where a component's config and the tokenizer come from, in each layout.
//!
//! What a source does not say is taken from the shapes of its tensors, and what shapes cannot tell from the released
//! model, with a notice.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use m3_quant::Component;
use serde_json::{Value, json};

use super::layout::{FREQUENCIES, Layout, Source, TOKENIZER, Tensors};
use crate::architecture::{EMBEDDING, HEAD};
use crate::container::Format;
use crate::options::{Event, Listener};
use crate::tokenizer::{self, Tokenizer};
use crate::{files, sidecars};

impl Source {
    pub fn beside(&self, name: &str) -> Option<PathBuf> {
        Some(files::folder_of(&self.container.path).join(name)).filter(|path| path.symlink_metadata().is_ok())
    }

    /// The tokenizer inside the file, or in the place where its layout keeps one.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let embedded = match (&self.container.format, self.container.tensors.get(TOKENIZER)) {
            (Format::Gguf(gguf), _) if self.layout == Layout::MinimaxMusicCpp => {
                let parts = gguf.texts("tokenizer.ggml.tokens").zip(gguf.texts("tokenizer.ggml.merges"));
                parts.map(|(tokens, merges)| tokenizer::build(&tokens, &merges))
            }
            (Format::Gguf(gguf), _) => gguf.text("m3.tokenizer").map(|json| Ok(json.into())),
            (_, tensor) => tensor.map(|raw| Ok(str::from_utf8(&raw.bytes)?.into())),
        };
        if let Some(json) = embedded {
            let tokenizer = json.and_then(Tokenizer::parse);
            return tokenizer.map(Some).with_context(|| format!("the tokenizer in {}", self.container.path.display()));
        }
        let folders = ["tokenizer", "../tokenizer", "../qwen3-8B-tokenizer-music"];
        let path = folders.iter().find_map(|folder| self.beside(&format!("{folder}/tokenizer.json")));
        path.map(|path| Tokenizer::read(&path)).transpose()
    }

    pub fn config(&self, component: Component, tokenizer: &Tokenizer, listener: Listener) -> Result<Value> {
        let path = self.container.path.display();
        if let Some(config) = self.whole_config(component).with_context(|| format!("the config of {path}"))? {
            return Ok(config);
        }
        let mut known = self.measure(component, tokenizer).with_context(|| format!("in {path}"))?;
        for (key, value) in self.stated(component)? {
            known[key] = value;
        }
        let assumed = assume(component, &mut known, &self.components[&component]);
        if let Some(what) = assumed.with_context(|| format!("{path} comes with no config"))? {
            listener(Event::Notice(format!(
                "{component}: its source does not give the {what}; using the released model's"
            )));
        }
        Ok(sidecars::amended(component, &known))
    }

    fn whole_config(&self, component: Component) -> Result<Option<Value>> {
        let file = match (self.layout, &self.container.format) {
            (Layout::M3, Format::Gguf(gguf)) => {
                return Ok(Some(serde_json::from_str(gguf.text("m3.config").context("m3.config is missing")?)?));
            }
            (Layout::MinimaxMusicCpp, Format::Gguf(gguf)) if component == Component::LanguageModel => {
                return Ok(gguf.text("mm3.config_json").map(serde_json::from_str).transpose()?);
            }
            (Layout::AudioCpp, _) => self.beside(&format!("config/{component}.json")),
            (Layout::Diffusers, _) => self.beside("config.json"),
            _ => None,
        };
        file.map(|path| files::read_json(&path)).transpose()
    }

    /// The keys that a layout without whole configs does give.
    fn stated(&self, component: Component) -> Result<Vec<(String, Value)>> {
        if let (Layout::MinimaxMusicCpp, Format::Gguf(gguf)) = (self.layout, &self.container.format) {
            let prefix = gguf.text("general.architecture").unwrap_or_default();
            let stated = |key: &String| Some((key.clone(), gguf.size(&format!("{prefix}.{key}"))?.into()));
            let released = sidecars::released_json(component);
            return Ok(released.as_object().into_iter().flat_map(|keys| keys.keys()).filter_map(stated).collect());
        }
        // The original config calls itself Mixtral and has keys that nothing reads, so only these are believed.
        let keys: &[(&str, &str)] = match (self.layout, component) {
            (Layout::Original, Component::LanguageModel) => &[
                ("/rope_theta", "rope_theta"),
                ("/rope_parameters/rope_theta", "rope_theta"),
                ("/rms_norm_eps", "rms_norm_eps"),
                ("/max_position_embeddings", "max_position_embeddings"),
            ],
            (Layout::Original, Component::DepthDecoder) => &[("/decoder_num_heads", "num_attention_heads")],
            _ => return Ok(Vec::new()),
        };
        let config = self.beside("config.json").map(|path| files::read_json(&path)).transpose()?.unwrap_or_default();
        let stated = |&(theirs, ours): &(&str, &str)| Some((ours.into(), json!(config.pointer(theirs)?.as_number()?)));
        Ok(keys.iter().filter_map(stated).collect())
    }

    /// The keys that shapes can tell.
    fn measure(&self, component: Component, tokenizer: &Tokenizer) -> Result<Value> {
        let tensors = &self.components[&component];
        let dim = |name: &str, axis: usize| dim(tensors, name, axis);
        let count = |prefix: &str| count(tensors, prefix);
        Ok(match component {
            Component::LanguageModel => {
                let (rows, head_rows, head) =
                    (dim(EMBEDDING, 0)?, dim(HEAD, 0)?, dim("model.layers.0.self_attn.q_norm.weight", 0)?);
                let released = sidecars::released_configs().language_model;
                let codes = match self.pruned_codes {
                    Some(codes) => codes,
                    None if head_rows < rows => head_rows - 1,
                    None => released.semantic_vocab_size.min(rows.saturating_sub(tokenizer.first_code)),
                };
                // audio.cpp's random numbers depend on vocab_size, so a pruned embedding gets its unused rows back.
                let was_released = self.pruned_codes.is_some() && tokenizer.first_code == tokenizer::RELEASED_LEN;
                json!({
                    "vocab_size": rows.max(head_rows).max(if was_released { released.vocab_size } else { 0 }),
                    "semantic_vocab_size": codes,
                    "hidden_size": dim(EMBEDDING, 1)?,
                    "intermediate_size": dim("model.layers.0.mlp.up_proj.weight", 0)?,
                    "num_hidden_layers": count("model.layers"),
                    "num_attention_heads": dim("model.layers.0.self_attn.q_proj.weight", 0)? / head,
                    "num_key_value_heads": dim("model.layers.0.self_attn.k_proj.weight", 0)? / head,
                    "head_dim": head,
                })
            }
            Component::DepthDecoder => json!({
                "hidden_size": dim("norm.weight", 0)?,
                "num_layers": count("layers"),
                "intermediate_size": dim("layers.0.up_proj.weight", 0)?,
                "audio_vocab_size": dim("audio_heads.0.weight", 0)?,
                "num_codebooks": count("audio_heads") + 1,
                "max_position_embeddings": dim("pos_embedding.weight", 0)?,
            }),
            Component::ConditionEncoder => json!({
                "condition_hidden_dim": dim("proj.weight", 1)?,
                "num_condition_layers": dim("layer_weight_logits", 0)?,
                "out_dim": dim("proj.weight", 0)?,
            }),
            Component::Transformer => {
                let latent = dim("proj_out.weight", 0)?;
                let mut known = json!({
                    "in_channels": latent,
                    "condition_dim": dim("proj_in.weight", 1)?.saturating_sub(2 * latent),
                    "num_layers": count("transformer_blocks"),
                    "ff_inner_dim": dim("transformer_blocks.0.ff_out.weight", 1)?,
                    "fourier_embedding_dim": dim("time_embed.linear_1.weight", 1)?,
                });
                if let Some(frequencies) = self.container.tensors.get(FREQUENCIES) {
                    known["rotary_dim"] = frequencies.count().saturating_mul(2).into();
                }
                known
            }
            Component::Vocoder => {
                let kernel = |block| {
                    dim(&format!("blocks.{block}.conv_t1.weight"), 2)
                        .or_else(|_| dim(&format!("blocks.{block}.conv_t1.weight_v"), 2))
                };
                let ratios: Result<Vec<_>> = (0..count("blocks")).map(|block| Ok(kernel(block)? / 2)).collect();
                json!({
                    "latent_channels": 2 * dim("dec_in_proj.weight", 1)?,
                    "decoder_input_dim": dim("dec_in_proj.weight", 0)?,
                    "decoder_hidden_dim": dim("conv_in.bias", 0)?,
                    "upsampling_ratios": ratios?,
                })
            }
            Component::Codec => Value::Null,
        })
    }
}

/// The modules in a list of them.
pub fn count(tensors: &Tensors, prefix: &str) -> usize {
    (0..).take_while(|index| tensors.keys().any(|name| name.starts_with(&format!("{prefix}.{index}.")))).count()
}

pub fn dim(tensors: &Tensors, name: &str, axis: usize) -> Result<usize> {
    let shape = tensors.get(name).with_context(|| format!("the tensor {name} is missing"))?.shape();
    shape.get(axis).copied().with_context(|| format!("{name} has too few dimensions: {shape:?}"))
}

/// Fills in what neither the source nor its shapes told, and says what that was.
fn assume(component: Component, known: &mut Value, tensors: &Tensors) -> Result<Option<String>> {
    let released = sidecars::released_configs();
    let (width, head) = match component {
        Component::LanguageModel if known["rope_theta"].is_null() => {
            return Ok(Some(format!("RoPE base ({})", released.language_model.rope_theta)));
        }
        Component::LanguageModel => {
            known["rope_parameters"] = Value::Null;
            return Ok(None);
        }
        _ if !known["num_attention_heads"].is_null() => return Ok(None),
        Component::DepthDecoder => {
            let depth = released.depth_decoder;
            (dim(tensors, "norm.weight", 0)?, depth.hidden_size / depth.num_attention_heads)
        }
        Component::Transformer => (dim(tensors, "proj_in.weight", 0)?, released.transformer.attention_head_dim),
        Component::ConditionEncoder | Component::Vocoder | Component::Codec => return Ok(None),
    };
    ensure!(
        width % head == 0,
        "its {component} is {width} wide, not whole heads of the released {head}; use the diffusers layout"
    );
    known["num_attention_heads"] = (width / head).into();
    Ok(Some(format!("head size ({head})")))
}
