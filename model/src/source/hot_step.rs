//! HOT-Step-CPP's GGUFs: llama.cpp's tensor names, with each config in metadata keys.
//!
//! The language model is one file. The other four components are one `synth` file, or that file split in four. The
//! DiT's q, k and v are fused and the vocoder is folded, but nothing is permuted or transposed.

use anyhow::{Context, Result, ensure};
use m3_quant::gguf::Gguf;
use serde_json::Value;

use crate::Component::{self, Codec, ConditionEncoder, DepthDecoder, LanguageModel, Transformer, Vocoder};
use crate::config::Json;
use crate::tokenizer::{self, Tokenizer};
use crate::{Event, Listener};

/// The DiT's RoPE frequencies, which are computed instead.
pub const FREQUENCIES: &str = "dit.rope_inv_freq";

/// The files also describe the networks' arithmetic, in keys that are the same in all files of one version.
const VERSION_KEY: &str = "mm3.converter_version";
const VERSION: usize = 1;
const ARCHITECTURES: [&str; 6] = ["qwen3", "mm3", "mm3-depth", "mm3-cond", "mm3-dit", "mm3-voc"];
const FIRST_CODE: &str = "mm3.semantic_vocab_offset";
/// What the released language model is meant to run with.
const AR_GUIDANCE: f64 = 1.5;

/// Their modules, each with ours. A module with several new names is fused by rows.
type Modules = &'static [(&'static str, &'static [&'static str])];

const LANGUAGE_MODEL: Modules =
    &[("token_embd", &["model.embed_tokens"]), ("output_norm", &["model.norm"]), ("output", &["lm_head"])];
const LANGUAGE_LAYER: Modules = &[
    ("attn_norm", &["input_layernorm"]),
    ("attn_q", &["self_attn.q_proj"]),
    ("attn_k", &["self_attn.k_proj"]),
    ("attn_v", &["self_attn.v_proj"]),
    ("attn_output", &["self_attn.o_proj"]),
    ("attn_q_norm", &["self_attn.q_norm"]),
    ("attn_k_norm", &["self_attn.k_norm"]),
    ("ffn_norm", &["post_attention_layernorm"]),
    ("ffn_gate", &["mlp.gate_proj"]),
    ("ffn_up", &["mlp.up_proj"]),
    ("ffn_down", &["mlp.down_proj"]),
];
const DEPTH: Modules = &[
    ("proj", &["projection"]),
    ("pos_embd", &["pos_embedding"]),
    ("output_norm", &["norm"]),
    ("audio_embd", &["audio_embeddings"]),
];
const DEPTH_LAYER: Modules = &[
    ("attn_norm", &["input_layernorm"]),
    ("attn_q", &["attn.to_q"]),
    ("attn_k", &["attn.to_k"]),
    ("attn_v", &["attn.to_v"]),
    ("attn_output", &["attn.to_out"]),
    ("ffn_norm", &["post_attention_layernorm"]),
    ("ffn_gate", &["gate_proj"]),
    ("ffn_up", &["up_proj"]),
    ("ffn_down", &["down_proj"]),
];
const DIT: Modules = &[
    ("time_fourier", &["time_proj"]),
    ("time_embd.0", &["time_embed.linear_1"]),
    ("time_embd.1", &["time_embed.linear_2"]),
];
const DIT_LAYER: Modules = &[
    ("attn_norm", &["norm1"]),
    ("attn_qkv", &["attn.to_q", "attn.to_k", "attn.to_v"]),
    ("attn_output", &["attn.to_out.0"]),
    ("ffn_norm", &["norm2"]),
    ("ffn_in", &["ff_in"]),
    ("ffn_out", &["ff_out"]),
];
const VOCODER: Modules = &[("dec_in", &["dec_in_proj"])];
const VOCODER_BLOCK: Modules = &[("snake", &["snake1"]), ("convt", &["conv_t1"])];

/// minimaxmusic.cpp has three of the same architectures, and any Qwen3 another, so those alone do not tell.
pub fn wrote(gguf: &Gguf) -> bool {
    gguf.has(VERSION_KEY) && gguf.text("general.architecture").is_some_and(|name| ARCHITECTURES.contains(&name))
}

pub fn check_version(gguf: &Gguf) -> Result<()> {
    ensure!(
        gguf.size(VERSION_KEY) == Some(VERSION),
        "its {VERSION_KEY} is not {VERSION}, the only version of HOT-Step's layout that this m3 reads; update m3"
    );
    Ok(())
}

/// The component of a tensor and the diffusers names of its parts, by rows. Modules that are not listed keep their names.
pub fn rename(name: &str) -> Option<(Component, Vec<String>)> {
    let (component, name, outer, layers, layer_modules) = match name.split_once('.')? {
        ("cond", "layer_logits") => return Some((ConditionEncoder, vec!["layer_weight_logits".into()])),
        ("cond", name) => return Some((ConditionEncoder, vec![name.into()])),
        ("depth", name) => (DepthDecoder, name, DEPTH, "layers", DEPTH_LAYER),
        ("dit", name) => (Transformer, name, DIT, "transformer_blocks", DIT_LAYER),
        ("voc", name) => (Vocoder, name, VOCODER, "blocks", VOCODER_BLOCK),
        _ => (LanguageModel, name, LANGUAGE_MODEL, "model.layers", LANGUAGE_LAYER),
    };
    let (module, parameter) = name.rsplit_once('.')?;
    let (prefix, module, modules) = match Vec::from_iter(module.splitn(3, '.'))[..] {
        ["head", index] => ("audio_heads.".into(), index, outer),
        ["blk", block, module] => match module.strip_prefix("res.").and_then(|rest| rest.split_once('.')) {
            Some((unit, module)) => {
                let unit = unit.parse::<usize>().ok()?.checked_add(1)?;
                (format!("{layers}.{block}.res_unit{unit}."), module, layer_modules)
            }
            None => (format!("{layers}.{block}."), module, layer_modules),
        },
        _ => (String::new(), module, outer),
    };
    let same = [module];
    let renamed = modules.iter().find(|(theirs, _)| *theirs == module).map_or(&same[..], |(_, ours)| ours);
    Some((component, renamed.iter().map(|module| format!("{prefix}{module}.{parameter}")).collect()))
}

/// `None` if it was converted without one.
pub fn tokenizer(gguf: &Gguf) -> Option<Result<String>> {
    if let Some(json) = gguf.text("mm3.tokenizer_json") {
        return Some(Ok(json.into()));
    }
    let tokens = gguf.texts("tokenizer.ggml.tokens")?;
    // The list goes on with made-up names for the codes and the unused rows. An empty list of merges is not written.
    let text_tokens = gguf.size(FIRST_CODE).and_then(|len| tokens.get(..len));
    let text_tokens = text_tokens.with_context(|| format!("{FIRST_CODE} is missing, or past its last token"));
    let merges = gguf.texts("tokenizer.ggml.merges").unwrap_or_default();
    Some(text_tokens.and_then(|tokens| tokenizer::build(tokens, &merges)))
}

/// Their keys for a component's sizes, each with ours. Those that shapes tell are then checked against the shapes.
fn size_keys(component: Component) -> &'static [(&'static str, &'static str)] {
    match component {
        LanguageModel => &[
            ("qwen3.block_count", "num_hidden_layers"),
            ("qwen3.context_length", "max_position_embeddings"),
            ("mm3.semantic_vocab_size", "semantic_vocab_size"),
        ],
        DepthDecoder => &[
            ("mm3.depth.block_count", "num_layers"),
            ("mm3.depth.head_count", "num_attention_heads"),
            ("mm3.depth.num_codebooks", "num_codebooks"),
        ],
        ConditionEncoder => &[
            ("mm3.cond.input_sampling_rate", "input_sampling_rate"),
            ("mm3.cond.input_hop_length", "input_hop_length"),
            ("mm3.cond.output_sampling_rate", "output_sampling_rate"),
            ("mm3.cond.output_hop_length", "output_hop_length"),
        ],
        Transformer => &[
            ("mm3.dit.block_count", "num_layers"),
            ("mm3.dit.head_count", "num_attention_heads"),
            ("mm3.dit.head_dim", "attention_head_dim"),
            ("mm3.dit.rope_dim", "rotary_dim"),
        ],
        Vocoder => &[("mm3.voc.sampling_rate", "sampling_rate")],
        Codec => &[],
    }
}

/// Completes a config that was measured from shapes. `origin` is what errors call it.
pub fn add_metadata(
    gguf: &Gguf,
    component: Component,
    tokenizer: &Tokenizer,
    origin: &str,
    known: &mut Value,
    listener: Listener,
) -> Result<()> {
    let fault = |key: &str, kind: &str| Json::fault(origin, format_args!("{key} is missing, or is not {kind}"));
    for &(theirs, ours) in size_keys(component) {
        known[ours] = gguf.size(theirs).ok_or_else(|| fault(theirs, "a whole number"))?.into();
    }
    if component != LanguageModel {
        return Ok(());
    }
    let numbers = [("qwen3.rope.freq_base", "rope_theta"), ("qwen3.attention.layer_norm_rms_epsilon", "rms_norm_eps")];
    for (theirs, ours) in numbers {
        known[ours] = gguf.number(theirs).ok_or_else(|| fault(theirs, "a number"))?.into();
    }
    // m3 takes these two from the tokenizer.
    for (key, id) in [(FIRST_CODE, tokenizer.first_code), ("mm3.eos_audio", tokenizer.stop)] {
        if gguf.size(key) != Some(id) {
            return Err(fault(key, &format!("{id}, as the tokenizer has it")));
        }
    }
    if let Some(scale) = gguf.number("mm3.ar.cfg_scale").filter(|&scale| scale != AR_GUIDANCE) {
        let scale = scale as f32;
        listener(Event::notice(format!("{component}: its publisher means it to run with --ar-guidance {scale}")));
    }
    Ok(())
}
