//! The Qwen3 decoder, without its embedding and head: a family decides which of their rows it needs.

use anyhow::Result;
use m3_kernels::ops::Norm;
use m3_quant::config::LanguageModel;

use super::Loader;
use super::stack::{Block, Stack};

pub struct Qwen3 {
    pub stack: Stack,
    pub norm: Norm,
}

impl Qwen3 {
    pub fn load(model: &Loader, config: &LanguageModel) -> Result<Self> {
        let LanguageModel { hidden_size: hidden, intermediate_size: inner, head_dim, rms_norm_eps: eps, .. } = *config;
        let (queries, keys) = (config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim);
        let block = |index: usize| {
            let layer = model.at("layers").at(index);
            let (attention, mlp) = (layer.at("self_attn"), layer.at("mlp"));
            Ok(Block {
                attention_norm: layer.rms_norm("input_layernorm", hidden, eps)?,
                qkv: [
                    attention.linear("q_proj", queries, hidden)?,
                    attention.linear("k_proj", keys, hidden)?,
                    attention.linear("v_proj", keys, hidden)?,
                ],
                qk_norm: Some([
                    attention.rms_norm("q_norm", head_dim, eps)?,
                    attention.rms_norm("k_norm", head_dim, eps)?,
                ]),
                attention_out: attention.linear("o_proj", hidden, queries)?,
                mlp_norm: layer.rms_norm("post_attention_layernorm", hidden, eps)?,
                gate_up: [mlp.linear("gate_proj", inner, hidden)?, mlp.linear("up_proj", inner, hidden)?],
                down: mlp.linear("down_proj", hidden, inner)?,
            })
        };
        let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
        Ok(Self { stack: Stack { blocks, head_dim, causal: true }, norm: model.rms_norm("norm", hidden, eps)? })
    }
}
