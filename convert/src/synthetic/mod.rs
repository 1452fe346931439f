//! Seeded, untrained weights, for the toy that speaks, for benchmarks and for tests.
//!
//! Every value is an exact function of its place, simple enough to repeat in another language:
//!
//! ```text
//! key   = FNV-1a 64 of the UTF-8 text "{seed}/{component}/{name}"
//! u     = (top 24 bits of output number `index`, from 0, of SplitMix64 seeded with key) / 2^24
//! value = f32(centre + width * (u - 0.5))                  computed in f64; centre and width are from `range`
//! ```

pub mod higgs;

use anyhow::Result;
use m3_model::config::{ConditionEncoder, DepthDecoder, LanguageModel, Transformer, Validate, Vocoder};
use m3_model::inventory::{self, Form, Inventory};
pub use m3_model::sidecars::released_configs;
use m3_model::tokenizer::{self, CONTROL_TOKENS};
use m3_model::{Component, Configs};
use m3_quant::{DType, Tensor};
use safetensors::tensor::TensorView;

use crate::spec::Spec;
use crate::{Options, PlannedTensor, plan};

/// A model of under a megabyte, for [`tiny_tokenizer`]. Its frame rate and sampling rate are the released model's.
pub fn tiny_configs() -> Configs {
    let released = released_configs();
    Configs {
        language_model: LanguageModel {
            vocab_size: 400,
            semantic_vocab_size: 128,
            hidden_size: 64,
            intermediate_size: 128,
            num_hidden_layers: 2,
            num_attention_heads: 4,
            num_key_value_heads: 2,
            head_dim: 32,
            ..released.language_model
        },
        depth_decoder: DepthDecoder {
            hidden_size: 64,
            num_layers: 2,
            num_attention_heads: 2,
            intermediate_size: 96,
            audio_vocab_size: 64,
            ..released.depth_decoder
        },
        condition_encoder: ConditionEncoder { condition_hidden_dim: 64, out_dim: 32, ..released.condition_encoder },
        transformer: Transformer {
            condition_dim: 32,
            num_layers: 2,
            num_attention_heads: 2,
            attention_head_dim: 32,
            ff_inner_dim: 128,
            rotary_dim: 16,
            ..released.transformer
        },
        vocoder: Vocoder { decoder_input_dim: 32, decoder_hidden_dim: 64, ..released.vocoder },
    }
}

/// A `tokenizer.json` of 266 tokens: each byte at its own value, then the special tokens that a prompt needs.
pub fn tiny_tokenizer() -> String {
    tokenizer::of_bytes(CONTROL_TOKENS.map(|(token, _)| token))
}

/// Every tensor that `configs` implies, with the type that a spec (a shipped name or a file) gives it.
pub fn tensors(configs: &Configs, spec: &str, slim_head: bool) -> Result<Vec<PlannedTensor>> {
    configs.validate()?;
    typed(inventory::inventory(configs, Form { slim_head, folded_vocoder: false }), spec)
}

fn typed(inventory: Inventory, spec: &str) -> Result<Vec<PlannedTensor>> {
    let spec = Spec::load(&Options { spec: spec.into(), ..Options::default() })?;
    plan::assign_types(inventory, &spec, &mut |_| {})
}

/// A safetensors file of bf16 and f32 tensors.
pub fn serialize(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let stored = if tensor.dtype() == DType::BF16 { safetensors::Dtype::BF16 } else { safetensors::Dtype::F32 };
        views.push((name, TensorView::new(stored, tensor.shape().to_vec(), tensor.bytes())?));
    }
    Ok(safetensors::serialize(views, Some([("format".into(), "pt".into())].into()))?)
}

/// One tensor's values, by the formula above.
pub fn draw(seed: u64, component: Component, name: &str, shape: &[usize]) -> Vec<f32> {
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    let mut state = format!("{seed}/{component}/{name}").bytes().fold(0xCBF2_9CE4_8422_2325, fnv);
    let (centre, width) = range(name, shape);
    let next = || {
        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        let uniform = ((mixed ^ mixed >> 31) >> 40) as f64 / f64::from(1 << 24);
        (centre + width * (uniform - 0.5)) as f32
    };
    std::iter::repeat_with(next).take(shape.iter().product()).collect()
}

/// The centre and width of a tensor's values. They keep activations near unit scale and the waveform clear of
/// clipping, and put norms and biases far enough from neutral that skipping one shows.
fn range(name: &str, shape: &[usize]) -> (f64, f64) {
    let has = |part| name.contains(part);
    let with_deviation = |deviation: f64| (0.0, deviation * 12f64.sqrt());
    if name.ends_with("weight_g") {
        let gain = if has("conv_out") {
            0.1
        } else if has("conv2") {
            0.3
        } else {
            0.9
        };
        (gain, gain / 2.0)
    } else if name.ends_with("alpha") || name.ends_with("layer_scale") || has("norm") && name.ends_with("weight") {
        (1.0, 1.0)
    } else if name.ends_with("bias") {
        with_deviation(0.05)
    } else if ["embed_tokens", "embedding", "time_proj", "logits"].into_iter().any(has) {
        with_deviation(1.0)
    } else {
        let is_damped = has("acoustic") && has("conv2");
        let gain = if has("head") {
            3.0
        } else if is_damped {
            0.3
        } else {
            1.0
        };
        with_deviation(gain / (shape[1..].iter().product::<usize>() as f64).sqrt())
    }
}
