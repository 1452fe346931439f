//! The language model's weights, and its pass over a prompt.

use anyhow::Result;
use m3_kernels::ops::{Embed, Lookup, Projection};
use m3_kernels::{Device, Table, View};
use m3_model::Component;
use m3_model::config::LanguageModel;
use m3_model::higgs::Weights;
use m3_quant::Tensor;

use super::delay::Pattern;
use super::prompt::Token;
use crate::arithmetic::KvType;
use crate::nn::Loader;
use crate::nn::qwen3::Qwen3;

/// The tokens of one pass over the weights.
pub const CHUNK: usize = 512;

pub struct Talker {
    pub device: Device,
    pub config: LanguageModel,
    pub pattern: Pattern,
    pub lm: Qwen3,
    /// One table is both the head and the embedding of codes.
    pub head: Projection,
    table: Table,
    /// For prompts. These stay in their file.
    text_embedding: Tensor,
    code_embedding: Tensor,
}

impl Talker {
    pub fn load(device: &Device, weights: &Weights, kv_type: KvType) -> Result<Self> {
        let (model, config) =
            (Loader::new(device, weights, Component::LanguageModel), &weights.configs().language_model);
        let code_embedding = model.tensor("audio_table.weight")?;
        let mut lm = Qwen3::load(&model.at("model"), config)?;
        lm.stack.kv_type = kv_type;
        Ok(Self {
            device: device.clone(),
            config: config.clone(),
            pattern: Pattern::new(&weights.configs().codec),
            head: model.projection("audio_table", code_embedding.clone())?,
            table: device.table(code_embedding.clone())?,
            text_embedding: model.tensor("model.embed_tokens.weight")?,
            code_embedding,
            lm,
        })
    }

    fn first_row_of(&self, codebook: usize) -> usize {
        codebook * self.table.rows / self.pattern.codebooks
    }

    pub fn embed(&self, tokens: &[Token]) -> Vec<f32> {
        let mut x = vec![0.0; tokens.len() * self.config.hidden_size];
        for (sums, token) in x.chunks_mut(self.config.hidden_size).zip(tokens) {
            let mut add = |table: &Tensor, row: usize| {
                sums.iter_mut().zip(table.slice_rows(row..row + 1).to_f32()).for_each(|(sum, value)| *sum += value);
            };
            match token {
                Token::Text(id) => add(&self.text_embedding, *id as usize),
                Token::Row(codes) => {
                    (0..)
                        .zip(codes)
                        .for_each(|(index, &code)| add(&self.code_embedding, self.first_row_of(index) + code as usize));
                }
            }
        }
        x
    }

    /// The op that makes the next step's input of `codes`, `[lanes, codebooks]`.
    pub fn feedback(&self, codes: &View, x: &View) -> Embed {
        let lookup = |index| Lookup {
            table: self.table.clone(),
            first_row: self.first_row_of(index),
            indices: codes.col(index),
        };
        Embed { lookups: (0..codes.cols).map(lookup).collect(), scale: 1.0, output: x.clone() }
    }
}
