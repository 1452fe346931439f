//! Higgs Audio v3: from its checkpoint, or from our GGUFs of it, to a checked model with its licence.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files as files;
use serde_json::{Value, json};

use super::{Layout, Selection, Source, Tensors, count, dim};
use crate::config::Json;
use crate::container::{Container, Format};
use crate::design::higgs::{Higgs, MODEL_TYPE, check_tokenizer, released_configs};
use crate::higgs::Configs;
use crate::inventory::{EMBEDDING, higgs as names};
use crate::{Component, Event, Family, Listener, version};

/// The checkpoint's one file of tensors.
pub const WEIGHTS: &str = "model.safetensors";

/// The layout of a file, if it is of this family.
pub fn layout(container: &Container) -> Option<Layout> {
    match &container.format {
        Format::Gguf(gguf) => (gguf.text("m3.family") == Some(Family::Higgs.name())).then_some(Layout::M3),
        _ => container.tensors.keys().any(|name| name.starts_with("tied.embedding.")).then_some(Layout::Original),
    }
}

/// Sorts a source's tensors into its components, under our names.
pub fn canonicalise(source: &mut Source) -> Result<()> {
    let only = match &source.container.format {
        Format::Gguf(gguf) => {
            version::check(gguf.size("m3.version").unwrap_or(0), version::VERSION)?;
            Some(gguf.text("m3.component").and_then(Component::from_name).context("m3.component names no component")?)
        }
        _ => None,
    };
    for (name, raw) in &source.container.tensors {
        if names::is_unused(name) {
            source.unused += 1;
            continue;
        }
        let renamed = only.map(|component| (component, name.clone())).or_else(|| names::rename(name));
        let (component, ours) = renamed.with_context(|| {
            format!("the tensor {name} is no part of Higgs Audio v3 as m3 knows it, and ignoring it could give noise")
        })?;
        let tensor = raw.tensor().with_context(|| format!("the tensor {name}"))?;
        source.components.entry(component).or_default().insert(ours, tensor.into());
    }
    Ok(())
}

impl Higgs {
    pub fn read(selection: &Selection, listener: Listener) -> Result<Self> {
        let source = selection[&Component::LanguageModel];
        let read = |(&component, source): (&Component, &&Source)| Ok((component, config(source, component, listener)?));
        let stated: BTreeMap<Component, Json> = selection.iter().map(read).collect::<Result<_>>()?;
        let configs = Configs::from_json(|component| Ok(stated[&component].clone()))?;
        let tokenizer_json = match &source.container.format {
            Format::Gguf(gguf) => gguf.text("m3.tokenizer").map(String::from),
            _ => text_beside(source, "tokenizer.json")?,
        };
        let path = source.container.path.display();
        let tokenizer_json =
            tokenizer_json.with_context(|| format!("{path} has no tokenizer with it; download tokenizer.json too"))?;
        let origin = stated[&Component::LanguageModel].name(Component::LanguageModel);
        check_tokenizer(&tokenizer_json, &configs, &origin).with_context(|| format!("the tokenizer of {path}"))?;
        for (&component, source) in selection {
            // Tensors that cannot be measured are missing or misshapen, and the check of each tensor says which.
            if let Ok(measured) = certain_sizes(source, component) {
                source.check_against_shapes(component, &stated[&component], &measured)?;
            }
        }
        let (licence, notice) = (text_beside(source, "LICENSE")?, text_beside(source, "NOTICE")?);
        Ok(Self { configs, tokenizer_json, licence, notice })
    }
}

fn text_beside(source: &Source, name: &str) -> Result<Option<String>> {
    source.beside(name).map(|path| files::read_text(&path)).transpose()
}

/// Reads a checkpoint's `config.json`, and refuses that of another model.
pub fn root_config(path: &Path) -> Result<Value> {
    let root = files::read_json(path)?;
    let kind = &root["model_type"];
    ensure!(kind == MODEL_TYPE, "{}: its model_type is {kind}, not Higgs Audio v3's \"{MODEL_TYPE}\"", path.display());
    let fault = |what: String| Err(Json::fault(path.display(), what));
    let audio = &root["audio_encoder_config"];
    if !audio.is_null() && !audio.is_object() {
        return fault(format!("audio_encoder_config is {audio}, but must be an object"));
    }
    for key in ["use_delay_pattern", "tie_word_embeddings"] {
        if !audio[key].is_null() && audio[key] != true {
            return fault(format!("audio_encoder_config.{key} is {}, but only true is implemented", audio[key]));
        }
    }
    Ok(root)
}

fn config(source: &Source, component: Component, listener: Listener) -> Result<Json> {
    match (&source.container.format, component) {
        (Format::Gguf(_), _) => source.own_config(),
        (_, Component::Codec) => {
            let path = source.container.path.display();
            let measured = measure_codec(&source.components[&component]).with_context(|| format!("in {path}"))?;
            Ok(Json::new(format_args!("the codec's config, by the shapes in {path}"), measured))
        }
        _ => text_config(source, listener),
    }
}

fn text_config(source: &Source, listener: Listener) -> Result<Json> {
    let path = source.container.path.display();
    let file =
        source.beside("config.json").with_context(|| format!("{path} has no config; download config.json too"))?;
    let mut config = root_config(&file)?["text_config"].take();
    let keys = config.as_object_mut().ok_or_else(|| Json::fault(file.display(), "text_config must be an object"))?;
    // Text is never predicted, so it does not matter whether its head is tied.
    keys.remove("tie_word_embeddings");
    let codes = dim(&source.components[&Component::LanguageModel], names::AUDIO_TABLE, 0);
    config["semantic_vocab_size"] = codes.with_context(|| format!("in {path}"))?.into();
    if config["rope_theta"].is_null() && config["rope_parameters"]["rope_theta"].is_null() {
        let theta = released_configs().language_model.rope_theta;
        listener(Event::notice(format!(
            "config.json does not give the RoPE base; using the released model's ({theta})"
        )));
        config["rope_theta"] = theta.into();
    }
    Ok(Json::new(format_args!("text_config in {}", file.display()), config))
}

/// The keys that shapes leave no doubt about.
fn certain_sizes(source: &Source, component: Component) -> Result<Value> {
    let tensors = &source.components[&component];
    if component == Component::Codec {
        let mut sizes = measure_codec(tensors)?;
        sizes["sample_rate"] = Value::Null;
        sizes["hubert"]["num_attention_heads"] = Value::Null;
        return Ok(sizes);
    }
    let mut sizes = source.measure_layers()?;
    sizes["vocab_size"] = dim(tensors, EMBEDDING, 0)?.into();
    sizes["semantic_vocab_size"] = dim(tensors, names::AUDIO_TABLE, 0)?.into();
    Ok(sizes)
}

/// The checkpoint has no config for its codec. Shapes tell all of it but the sample rate and HuBERT's head size.
fn measure_codec(tensors: &Tensors) -> Result<Value> {
    let (released, dim) = (released_configs().codec, |name: &str, axis| dim(tensors, name, axis));
    let ratio = |block| Ok(dim(&format!("acoustic_decoder.block.{block}.conv_t1.weight"), 2)? / 2);
    let ratios: Result<Vec<_>> = (0..count(tensors, "acoustic_decoder.block")).map(ratio).collect();
    let positional = |axis| dim("hubert.encoder.pos_conv_embed.conv.weight_v", axis);
    Ok(json!({
        "sample_rate": released.sample_rate,
        "num_codebooks": count(tensors, "quantizer.quantizers"),
        "codebook_size": dim("quantizer.quantizers.0.codebook.embed", 0)?,
        "codebook_dim": dim("quantizer.quantizers.0.codebook.embed", 1)?,
        "ratios": ratios?,
        "encoder_hidden_size": dim("acoustic_encoder.conv1.weight", 0)?,
        "decoder_hidden_size": dim("acoustic_decoder.conv1.weight", 0)?,
        "acoustic_size": dim("fc2.weight", 0)?,
        "hubert": {
            "conv_dim": dim("hubert.feature_projection.projection.weight", 1)?,
            "hidden_size": positional(0)?,
            "intermediate_size": dim("hubert.encoder.layers.0.feed_forward.output_dense.weight", 1)?,
            "num_hidden_layers": count(tensors, "hubert.encoder.layers"),
            "num_attention_heads": positional(0)? * released.hubert.num_attention_heads / released.hubert.hidden_size,
            "num_conv_pos_embeddings": positional(2)?,
            "num_conv_pos_embedding_groups": positional(0)? / positional(1)?,
        },
    }))
}
