//! The depth decoder: a small causal transformer that runs across the codebooks of one frame.
//!
//! Its token 0 is the language model's state and its token `k` is the embedding of code `k - 1`. The output at token
//! `k`, from 1, predicts code `k`.

use std::ops::Range;

use anyhow::Result;
use m3_kernels::ops::{Linear, Lookup, Norm, Projection};
use m3_kernels::{Program, Table, View};
use m3_model::config::DepthDecoder;

use super::Loader;
use super::stack::{Block, Context, Stack};

/// In no config: the reference fixes it.
const EPS: f32 = 1e-6;

pub struct Depth {
    pub stack: Stack,
    pub norm: Norm,
    /// For codebooks 1 and up.
    pub heads: Vec<Projection>,
    projection: Projection,
    positions: View,
    embeddings: Table,
}

impl Depth {
    pub fn load(model: &Loader, config: &DepthDecoder) -> Result<Self> {
        let hidden = config.hidden_size;
        let block = |index: usize| {
            let layer = model.at("layers").at(index);
            let attention = |name| layer.at("attn").layer(name);
            Ok(Block {
                attention_norm: layer.rms_norm("input_layernorm", EPS)?,
                qkv: [attention("to_q")?, attention("to_k")?, attention("to_v")?],
                qk_norm: None,
                attention_out: attention("to_out")?,
                mlp_norm: layer.rms_norm("post_attention_layernorm", EPS)?,
                gate_up: [layer.layer("gate_proj")?, layer.layer("up_proj")?],
                down: layer.layer("down_proj")?,
            })
        };
        let blocks = (0..config.num_layers).map(block).collect::<Result<_>>()?;
        let (residuals, positions) = (config.num_codebooks - 1, config.max_position_embeddings);
        let head = |index: usize| model.linear(&format!("audio_heads.{index}"));
        Ok(Self {
            stack: Stack::new(blocks, hidden / config.num_attention_heads, true),
            norm: model.rms_norm("norm", EPS)?,
            heads: (0..residuals).map(head).collect::<Result<_>>()?,
            projection: model.linear("projection")?,
            positions: model.vector("pos_embedding.weight")?.reshape(positions, hidden),
            embeddings: model.device.table(model.tensor("audio_embeddings.weight")?)?,
        })
    }

    /// The embeddings of a column of codes of `codebook`, which is 1 or more.
    pub fn lookup(&self, codebook: usize, codes: View) -> Lookup {
        let first_row = (codebook - 1) * self.embeddings.rows / self.heads.len();
        Lookup { table: self.embeddings.clone(), first_row, indices: codes }
    }

    /// The first block's input, for sequences whose `tokens` are at these `positions`.
    pub fn project(&self, program: &mut Program, tokens: &View, positions: Range<usize>, x: &View) {
        program.push(Linear::new(tokens, [&self.projection], x).plus(&self.positions.slice_rows(positions)));
    }

    /// Runs each sequence's tokens from position `first`, leaving the outputs before the final norm in `x`.
    pub fn forward(&self, program: &mut Program, tokens: &View, first: usize, x: &View, context: &Context) {
        self.project(program, tokens, first..first + tokens.rows / context.spans.rows, x);
        self.stack.forward(program, x, context);
    }
}
