//! Where a component's config and the tokenizer come from, in each layout.
//!
//! What a source does not say is taken from the shapes of its tensors, and what shapes cannot tell from the released
//! model, with a notice.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_quant::gguf::Gguf;
use serde_json::{Value, json};

use super::hot_step;
use super::layout::{FREQUENCIES, Layout, Source, TOKENIZER, Tensors};
use crate::config::Json;
use crate::container::Format;
use crate::inventory::{EMBEDDING, HEAD};
use crate::tokenizer::{self, Tokenizer};
use crate::{Component, Event, Listener, sidecars};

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
            (Format::Gguf(gguf), _) if self.layout == Layout::HotStep => hot_step::tokenizer(gguf),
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

    pub fn config(&self, component: Component, tokenizer: &Tokenizer, listener: Listener) -> Result<Json> {
        let config = match self.whole_config(component)? {
            Some(config) => config,
            None => self.pieced_config(component, tokenizer, listener)?,
        };
        // Tensors that cannot be measured are missing or misshapen, and the check of each tensor says which.
        if let Ok(mut measured) = self.measure(component, tokenizer) {
            // A full head does not tell how many of its rows are codes.
            if component == Component::LanguageModel && !self.has_slim_head() {
                measured["semantic_vocab_size"] = Value::Null;
            }
            self.check_against_shapes(component, &config, &measured)?;
        }
        Ok(config)
    }

    fn has_slim_head(&self) -> bool {
        let rows = |name| dim(&self.components[&Component::LanguageModel], name, 0).ok();
        rows(HEAD) < rows(EMBEDDING)
    }

    fn whole_config(&self, component: Component) -> Result<Option<Json>> {
        let file = match self.layout {
            Layout::M3 => return self.own_config().map(Some),
            Layout::MinimaxMusicCpp if component == Component::LanguageModel => {
                return self.embedded_config("mm3.config_json");
            }
            Layout::AudioCpp => self.beside(&format!("config/{component}.json")),
            Layout::Diffusers => self.beside("config.json"),
            _ => None,
        };
        file.map(|path| Ok(Json::new(path.display(), files::read_json(&path)?))).transpose()
    }

    /// The config in one of our GGUFs, of either family.
    pub fn own_config(&self) -> Result<Json> {
        let path = self.container.path.display();
        self.embedded_config("m3.config")?.with_context(|| format!("{path} has no m3.config; convert it again"))
    }

    fn embedded_config(&self, key: &str) -> Result<Option<Json>> {
        let Format::Gguf(gguf) = &self.container.format else { return Ok(None) };
        let origin = format!("{key} in {}", self.container.path.display());
        let parse = |text| match serde_json::from_str(text) {
            Ok(value) => Ok(Json::new(&origin, value)),
            Err(error) => Err(Json::fault(&origin, format_args!("it is not valid JSON ({error})"))),
        };
        gguf.text(key).map(parse).transpose()
    }

    /// From shapes, from the keys that the source does give, and from the released model.
    fn pieced_config(&self, component: Component, tokenizer: &Tokenizer, listener: Listener) -> Result<Json> {
        let path = self.container.path.display();
        let mut known = self.measure(component, tokenizer).with_context(|| format!("in {path}"))?;
        let mut origin = format!("the config of {path}");
        match (self.layout, &self.container.format) {
            (Layout::MinimaxMusicCpp, Format::Gguf(gguf)) => add_metadata(gguf, component, &origin, &mut known)?,
            (Layout::HotStep, Format::Gguf(gguf)) => {
                hot_step::add_metadata(gguf, component, tokenizer, &origin, &mut known, listener)?
            }
            (Layout::Original, _) => {
                if let Some(file) = self.beside("config.json") {
                    let keys = add_original_keys(&file, component, &mut known)?;
                    if !keys.is_empty() {
                        origin += &format!(", which takes {} from {}", keys.join(", "), file.display());
                    }
                }
            }
            _ => {}
        }
        let assumed = assume(component, &mut known, &self.components[&component]);
        if let Some(what) = assumed.with_context(|| format!("{path} comes with no config"))? {
            listener(Event::notice(format!(
                "{component}: its source does not give the {what}; using the released model's"
            )));
        }
        Ok(Json::new(origin, sidecars::amended(component, &known)))
    }

    /// Fails if a key has another size than the tensors have. The check of each tensor would fail too, but it cannot
    /// tell which key is at fault. Values that are no sizes are left to the check of types.
    pub fn check_against_shapes(&self, component: Component, config: &Json, measured: &Value) -> Result<()> {
        let tensors = &self.components[&component];
        let difference = first_difference(&config.value, measured).or_else(|| dit_width(&config.value, tensors));
        let Some((key, stated, measured)) = difference else { return Ok(()) };
        let path = self.container.path.display();
        let mut what = format!("{key} is {stated}, but the tensors in {path} make it {measured}");
        let spare = tensors.keys().find(|name| {
            ["model.layers", "layers", "transformer_blocks"]
                .iter()
                .any(|list| name.starts_with(&format!("{list}.{stated}.")))
        });
        if let Some(name) = spare.filter(|_| key.ends_with("layers")) {
            what += &format!(", so the config has no place for the tensor {name}");
        }
        Err(Json::fault(config.name(component), what))
    }

    /// The keys of a Qwen3, of either family, that the shapes of its layers can tell.
    pub fn measure_layers(&self) -> Result<Value> {
        let tensors = &self.components[&Component::LanguageModel];
        let dim = |name: &str, axis: usize| dim(tensors, name, axis);
        let head = dim("model.layers.0.self_attn.q_norm.weight", 0)?;
        Ok(json!({
            "hidden_size": dim(EMBEDDING, 1)?,
            "intermediate_size": dim("model.layers.0.mlp.up_proj.weight", 0)?,
            "num_hidden_layers": count(tensors, "model.layers"),
            "num_attention_heads": dim("model.layers.0.self_attn.q_proj.weight", 0)? / head,
            "num_key_value_heads": dim("model.layers.0.self_attn.k_proj.weight", 0)? / head,
            "head_dim": head,
        }))
    }

    /// The keys that shapes can tell.
    fn measure(&self, component: Component, tokenizer: &Tokenizer) -> Result<Value> {
        let tensors = &self.components[&component];
        let dim = |name: &str, axis: usize| dim(tensors, name, axis);
        let count = |prefix: &str| count(tensors, prefix);
        Ok(match component {
            Component::LanguageModel => {
                let (rows, head_rows) = (dim(EMBEDDING, 0)?, dim(HEAD, 0)?);
                let released = sidecars::released_configs().language_model;
                let codes = match self.pruned_codes {
                    Some(codes) => codes,
                    None if head_rows < rows => head_rows - 1,
                    None => released.semantic_vocab_size.min(rows.saturating_sub(tokenizer.first_code)),
                };
                // audio.cpp's random numbers depend on vocab_size, so a pruned embedding gets its unused rows back.
                let was_released = self.pruned_codes.is_some() && tokenizer.first_code == tokenizer::RELEASED_LEN;
                let mut known = self.measure_layers()?;
                known["vocab_size"] =
                    rows.max(head_rows).max(if was_released { released.vocab_size } else { 0 }).into();
                known["semantic_vocab_size"] = codes.into();
                known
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

/// minimaxmusic.cpp gives some keys as metadata of their own.
fn add_metadata(gguf: &Gguf, component: Component, origin: &str, known: &mut Value) -> Result<()> {
    let prefix = gguf.text("general.architecture").unwrap_or_default();
    let released = sidecars::released_json(component);
    for (key, _) in released.as_object().into_iter().flatten().filter(|(_, value)| value.is_u64()) {
        let name = format!("{prefix}.{key}");
        match gguf.size(&name) {
            Some(size) => known[key] = size.into(),
            None if gguf.has(&name) => {
                return Err(Json::fault(origin, format_args!("{name} is not a whole number")));
            }
            None => {}
        }
    }
    Ok(())
}

/// The original config calls itself Mixtral and has keys that nothing reads, so only a few are believed. Returns
/// those that it has.
fn add_original_keys(file: &Path, component: Component, known: &mut Value) -> Result<Vec<&'static str>> {
    let keys: &[(&str, &str)] = match component {
        Component::LanguageModel => &[
            ("rope_theta", "rope_theta"),
            ("rope_parameters.rope_theta", "rope_theta"),
            ("rms_norm_eps", "rms_norm_eps"),
            ("max_position_embeddings", "max_position_embeddings"),
        ],
        Component::DepthDecoder => &[("decoder_num_heads", "num_attention_heads")],
        _ => return Ok(Vec::new()),
    };
    let config = files::read_json(file)?;
    let mut taken = Vec::new();
    for &(theirs, ours) in keys {
        match theirs.split('.').fold(&config, |value, key| &value[key]) {
            Value::Null => continue,
            number @ Value::Number(_) => known[ours] = number.clone(),
            other => {
                return Err(Json::fault(file.display(), format_args!("{theirs} is {other}, but must be a number")));
            }
        }
        taken.push(theirs);
    }
    Ok(taken)
}

/// A key, its value in a config, and its value by the shapes.
type Difference = (String, Value, Value);

fn first_difference(stated: &Value, measured: &Value) -> Option<Difference> {
    let is_sizes = |value: &Value| value.as_array().map_or(value.is_u64(), |list| list.iter().all(Value::is_u64));
    measured.as_object()?.iter().find_map(|(key, measured)| match &stated[key] {
        stated if measured.is_object() => first_difference(stated, measured)
            .map(|(inner, stated, measured)| (format!("{key}.{inner}"), stated, measured)),
        stated => (is_sizes(stated) && is_sizes(measured) && stated != measured)
            .then(|| (key.clone(), stated.clone(), measured.clone())),
    })
}

/// Shapes tell only the product of the DiT's heads and their size.
fn dit_width(stated: &Value, tensors: &Tensors) -> Option<Difference> {
    let width = stated["num_attention_heads"].as_u64()?.checked_mul(stated["attention_head_dim"].as_u64()?)?;
    let measured = dim(tensors, "proj_in.weight", 0).ok()? as u64;
    (width != measured).then(|| ("num_attention_heads * attention_head_dim".into(), width.into(), measured.into()))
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
