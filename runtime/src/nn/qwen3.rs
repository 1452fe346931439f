//! The Qwen3 decoder, without its embedding and head: a family decides which of their rows it needs.

use anyhow::Result;
use m3_kernels::ops::Norm;
use m3_model::config::LanguageModel;

use super::Loader;
use super::stack::{Block, Stack};

pub struct Qwen3 {
    pub stack: Stack,
    pub norm: Norm,
}

impl Qwen3 {
    pub fn load(model: &Loader, config: &LanguageModel) -> Result<Self> {
        let LanguageModel { head_dim, rms_norm_eps: eps, .. } = *config;
        let block = |index: usize| {
            let layer = model.at("layers").at(index);
            let (attention, mlp) = (layer.at("self_attn"), layer.at("mlp"));
            Ok(Block {
                attention_norm: layer.rms_norm("input_layernorm", eps)?,
                qkv: [attention.layer("q_proj")?, attention.layer("k_proj")?, attention.layer("v_proj")?],
                qk_norm: Some([attention.rms_norm("q_norm", eps)?, attention.rms_norm("k_norm", eps)?]),
                attention_out: attention.layer("o_proj")?,
                mlp_norm: layer.rms_norm("post_attention_layernorm", eps)?,
                gate_up: [mlp.layer("gate_proj")?, mlp.layer("up_proj")?],
                down: mlp.layer("down_proj")?,
            })
        };
        let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
        Ok(Self { stack: Stack::new(blocks, head_dim, true), norm: model.rms_norm("norm", eps)? })
    }
}
