//! Recognises a file by its tensors, and brings them to diffusers' names and row orders.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::DType;

use super::{fp8, higgs, hot_step, int8, marker, names};
use crate::container::{Container, Element, Format, Raw};
use crate::inventory::{self, EMBEDDING, Form, HEAD, group_of};
use crate::rows::Rows;
use crate::{Component, Family, sidecars, version};

/// The tensor that holds Comfy-Org's tokenizer.
pub const TOKENIZER: &str = "tokenizer_json";
/// The DiT's RoPE frequencies, which are computed instead: 16-bit files hold them rounded.
pub const FREQUENCIES: &str = "diffusion_transformer.transformer.rotary_pos_emb.inv_freq";
/// The audio encoder and its flow, which only training needs.
const UNUSED_PREFIXES: [&str; 4] = ["encoder.", "mean_proj.", "logs_proj.", "flow."];

/// In order of preference, between files of equal precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Layout {
    Diffusers,
    Original,
    #[strum(to_string = "Comfy-Org")]
    Comfy,
    #[strum(to_string = "audio.cpp")]
    AudioCpp,
    #[strum(to_string = "minimaxmusic.cpp")]
    MinimaxMusicCpp,
    #[strum(to_string = "HOT-Step")]
    HotStep,
    M3,
}

pub type Tensors = BTreeMap<String, Rows>;

/// The error for a sound file of some other model, which is no fault when it merely shares a folder with ours.
#[derive(Debug, thiserror::Error)]
#[error("{0} is {1}")]
pub struct Foreign(pub PathBuf, pub String);

/// A file, or a set of shards, that holds one or more components.
pub struct Source {
    pub container: Container,
    pub family: Family,
    pub layout: Layout,
    pub components: BTreeMap<Component, Tensors>,
    /// How many of the file's tensors inference never reads.
    pub unused: usize,
    /// The embedding stops after the semantic codes, of which there are this many.
    pub pruned_codes: Option<usize>,
}

impl Source {
    pub fn recognise(mut container: Container) -> Result<Self> {
        container.tensors =
            std::mem::take(&mut container.tensors).into_iter().map(|(name, raw)| (respell(&name), raw)).collect();
        let (family, (layout, component)) = match higgs::layout(&container) {
            Some(layout) => (Family::Higgs, (layout, None)),
            None => (Family::Music3, identify(&container).map_err(|what| Foreign(container.path.clone(), what))?),
        };
        let mut source = Self { container, family, layout, components: BTreeMap::new(), unused: 0, pruned_codes: None };
        let sorted = match family {
            Family::Music3 => source.canonicalise(component),
            Family::Higgs => higgs::canonicalise(&mut source),
        };
        sorted.with_context(|| format!("in {}", source.container.path.display()))?;
        Ok(source)
    }

    /// `only` is the component of a file that has diffusers' names already.
    fn canonicalise(&mut self, only: Option<Component>) -> Result<()> {
        if let (Layout::M3, Format::Gguf(gguf)) = (self.layout, &self.container.format) {
            let newest = if only == Some(Component::Transformer) { version::ROTATED_VERSION } else { version::VERSION };
            version::check(gguf.size("m3.version").unwrap_or(0), newest)?;
        }
        if let (Layout::HotStep, Format::Gguf(gguf)) = (self.layout, &self.container.format) {
            hot_step::check_version(gguf)?;
        }
        let mut raws = self.container.tensors.clone();
        raws.retain(|name, _| ![FREQUENCIES, hot_step::FREQUENCIES].contains(&name.as_str()));
        raws.retain(|name, _| !UNUSED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        self.unused = self.container.tensors.len() - raws.len();
        raws.remove(TOKENIZER);

        let mut markers = marker::take(&self.container.format, &mut raws)?;
        let mut tensors = fp8::take(&mut raws, &mut markers)?;
        tensors.extend(int8::take_quantized(&mut raws, markers)?);
        if (self.layout, only) == (Layout::M3, Some(Component::Transformer)) {
            tensors.extend(int8::take_rotated(&mut raws)?);
        }
        for (name, raw) in raws {
            let tensor = raw.tensor().with_context(|| format!("the tensor {name}"))?;
            tensors.insert(name, tensor.into());
        }
        self.unprune(&mut tensors)?;
        let rename = if self.layout == Layout::HotStep { hot_step::rename } else { names::rename };
        for (name, rows) in &tensors {
            let renamed = only.map(|component| (component, vec![name.clone()])).or_else(|| rename(name));
            let Some((component, parts)) = renamed.filter(|(component, parts)| is_known(*component, &parts[0])) else {
                bail!(
                    "the tensor {name} is no part of MiniMax Music 3 as m3 knows it, and ignoring it could give noise"
                )
            };
            for (part, rows) in parts.iter().zip(split(name, rows, parts.len(), &tensors)?) {
                let earlier = self.components.entry(component).or_default().insert(part.clone(), rows);
                ensure!(earlier.is_none(), "{name} and another tensor both hold {part}");
            }
        }
        Ok(())
    }

    /// Comfy-Org's pruned files cut the embedding in two, and put the head's stop row first where we put it last.
    fn unprune(&mut self, tensors: &mut Tensors) -> Result<()> {
        let mut joined = Vec::new();
        if let Some(text) = tensors.remove("model.embed_tokens_prefill.weight") {
            let codes =
                tensors.remove("model.embed_tokens_audio.weight").context("model.embed_tokens_audio is missing")?;
            self.pruned_codes = Some(codes.len());
            joined.push((EMBEDDING, text.then(codes)?));
        }
        if let Some(head) = tensors.remove("model.lm_head_pruned.weight") {
            joined.push((HEAD, head.slice(1..head.len()).then(head.slice(0..1))?));
        }
        for (name, rows) in joined {
            ensure!(tensors.insert(name.into(), rows).is_none(), "it has {name} both whole and pruned");
        }
        Ok(())
    }

    fn matrices(&self) -> impl Iterator<Item = &Raw> {
        let tensors = self.container.tensors.iter();
        tensors.filter(|(name, raw)| name.contains("weight") && raw.shape.len() > 1).map(|(_, raw)| raw)
    }

    /// The mean size of a weight, in hundredths of a bit.
    pub fn precision(&self) -> usize {
        let (bytes, count) = self
            .matrices()
            .fold((0.0, 0.0), |(bytes, count), raw| (bytes + raw.bytes.len() as f64, count + raw.count() as f64));
        (800.0 * bytes / count).round() as usize
    }

    /// The type that most matrices have.
    pub fn main_type(&self) -> String {
        let mut counts = BTreeMap::new();
        for raw in self.matrices().filter(|raw| raw.shape[1] > 1) {
            let is_rotated = self.layout == Layout::M3 && raw.element == Element::I8;
            let name = if is_rotated { DType::Q8R.to_string() } else { raw.element.to_string() };
            *counts.entry(name).or_insert(0) += 1;
        }
        counts.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name).unwrap_or_default()
    }
}

/// Undoes what saving a file again does to its names.
pub(super) fn respell(name: &str) -> String {
    let name = name.strip_prefix("model.diffusion_model.").unwrap_or(name);
    name.replace(".parametrizations.weight.original0", ".weight_g")
        .replace(".parametrizations.weight.original1", ".weight_v")
}

/// The layout, and the component if the names are diffusers'; or else what the file is instead.
fn identify(container: &Container) -> Result<(Layout, Option<Component>), String> {
    let has = |prefix: &str| container.tensors.keys().any(|name| name.starts_with(prefix));
    let marks: [(Component, &[&str]); 5] = [
        (Component::LanguageModel, &["model.embed_tokens.", "model.layers.0.self_attn.q_norm."]),
        (Component::DepthDecoder, &["audio_embeddings.", "pos_embedding."]),
        (Component::ConditionEncoder, &["layer_weight_logits"]),
        (Component::Transformer, &["time_proj.", "time_embed.linear_1."]),
        (Component::Vocoder, &["dec_in_proj.", "conv_in."]),
    ];
    let component = marks.iter().find(|(_, prefixes)| prefixes.iter().all(|prefix| has(prefix))).map(|mark| mark.0);

    if let Format::Gguf(gguf) = &container.format {
        if hot_step::wrote(gguf) {
            return Ok((Layout::HotStep, None));
        }
        let architecture = gguf.text("general.architecture").unwrap_or("unnamed");
        let layout = match architecture {
            _ if gguf.text("m3.component").is_some() => Some(Layout::M3),
            "mm3-lm" | "mm3-depth" | "mm3-cond" | "mm3-dit" | "mm3-vae" => Some(Layout::MinimaxMusicCpp),
            "audiocpp" => gguf
                .text("audiocpp.model_spec.family")
                .is_none_or(|family| family == "minimax_music3")
                .then_some(Layout::AudioCpp),
            _ => None,
        };
        let name = gguf.text("audiocpp.model_spec.family").or(gguf.text("general.name")).unwrap_or("unnamed");
        return layout.zip(component.map(Some)).ok_or_else(|| {
            format!(
                "a GGUF of the architecture `{architecture}` (model `{name}`); m3 reads the MiniMax Music 3 GGUFs of \
                 m3, audio.cpp, minimaxmusic.cpp and HOT-Step"
            )
        });
    }
    if container.tensors.keys().any(|name| name.contains("lora") || name.contains("lokr")) {
        return Err("an adapter, not a model; give it with --lora".into());
    }
    if has("model.audio_decoder.") || has("cond_layer_logits") || has("dec_in_proj.") && has("decoder.model.") {
        let is_original = matches!(container.format, Format::Pth) || has(HEAD);
        return Ok((if is_original { Layout::Original } else { Layout::Comfy }, None));
    }
    component.map(|component| (Layout::Diffusers, Some(component))).ok_or_else(|| {
        let roots: BTreeSet<_> = container.tensors.keys().filter_map(|name| name.split('.').next()).collect();
        let roots: Vec<_> = roots.into_iter().take(4).collect();
        format!(
            "not a whole component of MiniMax Music 3: its {} tensors begin with {roots:?}",
            container.tensors.len()
        )
    })
}

/// Whether a model of some size has a tensor of this name.
fn is_known(component: Component, name: &str) -> bool {
    static KNOWN: LazyLock<HashSet<(Component, String)>> = LazyLock::new(|| {
        let (configs, mut known) = (sidecars::released_configs(), HashSet::new());
        for component in Component::ALL {
            for folded_vocoder in [false, true] {
                let tensors = inventory::tensors(&configs, component, Form { folded_vocoder, slim_head: false });
                known.extend(tensors.iter().map(|(name, _)| (component, group_of(name))));
            }
        }
        known
    });
    KNOWN.contains(&(component, group_of(name)))
}

/// Cuts a fused tensor into `parts`. They are equal, except that there may be more queries than keys.
fn split(name: &str, rows: &Rows, parts: usize, tensors: &Tensors) -> Result<Vec<Rows>> {
    if parts == 1 {
        return Ok(vec![rows.clone()]);
    }
    let output = name.strip_suffix("qkv_proj.weight").and_then(|module| tensors.get(&format!("{module}o_proj.weight")));
    let first = output.map_or(rows.len() / parts, Rows::width);
    let each = rows.len().saturating_sub(first) / (parts - 1);
    ensure!(
        first > 0 && each > 0 && first + each * (parts - 1) == rows.len(),
        "the {} rows of {name} cannot be cut into its {parts} parts",
        rows.len()
    );
    let rest = (first..rows.len()).step_by(each).map(|start| rows.slice(start..start + each));
    Ok([rows.slice(0..first)].into_iter().chain(rest).collect())
}
