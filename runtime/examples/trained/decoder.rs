//! A Llama on our decoder stack. It is Qwen3 without the norms of queries and keys, and its head is its embedding.

use std::ops::Range;

use anyhow::Result;
use m3_kernels::ops::{Increment, Linear, Norm, Projection, Span};
use m3_kernels::{Cache, Device, Program, View, Workload};
use m3_quant::Tensor;
use m3_runtime::arithmetic::KvType;
use m3_runtime::nn::stack::{self, Block, Context, Stack};
use serde::Deserialize;

use crate::checkpoint::Checkpoint;

#[derive(Clone, Copy, Deserialize)]
pub struct Llama {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    rms_norm_eps: f32,
    rope_theta: f64,
}

/// What a decoder does beyond its precision's arithmetic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    /// Its blocks multiply as the DiT's do under `--dit-arithmetic int8`.
    Int8,
    QuantizedCache,
}

/// The model, with room for one text.
pub struct Decoder {
    device: Device,
    config: Llama,
    embedding: Tensor,
    stack: Stack,
    norm: Norm,
    head: Projection,
    ids: Vec<u32>,
    rope: View,
    /// The prompt's cells, and then as many for decoding.
    caches: Vec<Cache>,
}

impl Decoder {
    pub fn load(device: &Device, checkpoint: &Checkpoint<Llama>, ids: &[u32], mode: Mode) -> Result<Self> {
        let config = checkpoint.config;
        let Llama { hidden_size: hidden, rms_norm_eps: eps, .. } = config;
        let head_dim = hidden / config.num_attention_heads;
        let model = checkpoint.loader(device).at("model");
        let block = |index: usize| {
            let layer = model.at("layers").at(index).with_int8(mode == Mode::Int8);
            let attention = layer.at("self_attn");
            let mlp = layer.at("mlp");
            Ok(Block {
                attention_norm: layer.rms_norm("input_layernorm", eps)?,
                qkv: [attention.layer("q_proj")?, attention.layer("k_proj")?, attention.layer("v_proj")?],
                qk_norm: None,
                attention_out: attention.layer("o_proj")?,
                mlp_norm: layer.rms_norm("post_attention_layernorm", eps)?,
                gate_up: [mlp.layer("gate_proj")?, mlp.layer("up_proj")?],
                down: mlp.layer("down_proj")?,
            })
        };
        let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
        let kv_type = if mode == Mode::QuantizedCache { KvType::Q8_0 } else { KvType::F16 };
        let stack = Stack { kv_type, ..Stack::new(blocks, head_dim, true) };
        Ok(Self {
            device: device.clone(),
            config,
            embedding: model.tensor("embed_tokens.weight")?,
            norm: model.rms_norm("norm", eps)?,
            head: model.linear("embed_tokens")?,
            ids: ids.to_vec(),
            rope: stack::rope(device, ids.len(), head_dim, config.rope_theta)?,
            caches: stack.caches(device, 2 * ids.len())?,
            stack,
        })
    }

    pub fn tokens(&self) -> usize {
        self.ids.len()
    }

    /// The logits after each token, from one pass through the kernels for prompts.
    pub fn prompt(&self) -> Result<Vec<f32>> {
        self.logits(&self.ids, Span::own(0, 0), Workload::Bulk, self.ids.len())
    }

    /// Those of some tokens from the kernels for decoding, with a pass for each. As a take does, it shares the earlier
    /// tokens' cells with the [prompt](Self::prompt), and writes cells of its own.
    pub fn decode(&self, tokens: Range<usize>) -> Result<Vec<f32>> {
        let span = Span { shared_len: tokens.start as u32, ..Span::own(self.ids.len() + tokens.start, 0) };
        self.logits(&self.ids[tokens], span, Workload::Step, 1)
    }

    /// `rows` is 1 or all the tokens.
    fn logits(&self, ids: &[u32], span: Span, workload: Workload, rows: usize) -> Result<Vec<f32>> {
        let Self { device, config, stack, .. } = self;
        let x = device.buffer(rows, config.hidden_size)?;
        let logits = device.buffer(rows, config.vocab_size)?;
        let context = Context {
            caches: &self.caches,
            spans: &device.upload(&[span], Span::WORDS)?,
            rope: Some(&self.rope),
            scratch: &stack.scratch(device, rows)?,
        };
        let mut program = Program::new(workload);
        stack.forward(&mut program, &x, &context);
        program.push(Linear::new(&x, [&self.head], &logits).norm(&self.norm));
        program.push(Increment { counters: context.spans.col(Span::OWN_LEN) });
        let mut pass = device.prepare(program)?;

        let embed = |&id: &u32| self.embedding.slice_rows(id as usize..id as usize + 1).to_f32();
        let mut all = Vec::with_capacity(ids.len() * config.vocab_size);
        for ids in ids.chunks(rows) {
            device.write(&x, &Vec::from_iter(ids.iter().flat_map(embed)))?;
            pass.run()?;
            all.extend(device.read::<f32>(&logits)?);
        }
        Ok(all)
    }
}
