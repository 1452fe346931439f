//! Where some attention heads look among the lyrics, at each frame of a finished song.
//!
//! No kernel keeps its probabilities. So a pass of its own, up to the last layer that matters, copies out those heads'
//! queries and keys, and the host does the rest.

use anyhow::Result;
use m3_kernels::ops::{Blend, Norm, Span};
use m3_kernels::{Cache, Prepared, Program, View, Workload};
use m3_model::alignment::Head;
use rayon::prelude::*;

use super::{Networks, Room};
use crate::music3::event::non_finite;
use crate::music3::job::Job;
use crate::music3::lrc::Aligner;
use crate::nn::stack::{Context, rope_table};

pub struct Watcher<'a> {
    networks: &'a Networks,
    aligner: &'a Aligner,
    prompt: &'a [u32],
    caches: Vec<Cache>,
    /// The rotations, on the host and on the device.
    table: Vec<f32>,
    rope: View,
    /// `[chunk, hidden]`
    x: View,
    /// `[chunk, heads * 2 * head_dim]`: each head's query and key, before their norm and rotation.
    taps: View,
}

impl<'a> Watcher<'a> {
    pub fn new(networks: &'a Networks, job: &'a Job, aligner: &'a Aligner, frames: usize, room: Room) -> Result<Self> {
        let (device, config, prompt) = (&networks.device, &networks.configs.language_model, &job.prompt.ids[0]);
        let (heads, positions) = (&aligner.alignment.heads, prompt.len() + frames);
        let last_layer = heads.iter().map(|head| head.layer).max().unwrap_or(0);
        let table = rope_table(positions, config.head_dim, config.rope_theta);
        Ok(Self {
            networks,
            aligner,
            prompt,
            caches: (0..last_layer).map(|_| networks.lm.stack.cache(device, positions)).collect::<Result<_>>()?,
            rope: device.upload(&table, config.head_dim)?,
            table,
            x: device.buffer(room.prompt_chunk(), networks.hidden())?,
            taps: device.buffer(room.prompt_chunk(), heads.len() * 2 * config.head_dim)?,
        })
    }

    /// A pass over so many rows from position `first`. With `codes`, they are its input.
    fn prepare(&self, first: usize, rows: usize, codes: Option<&[Vec<u32>]>) -> Result<Prepared> {
        let Networks { device, lm, configs, .. } = self.networks;
        let (config, x) = (&configs.language_model, self.x.slice_rows(0..rows));
        let (spans, scratch) = (device.upload(&[Span::own(0, first)], Span::WORDS)?, lm.stack.scratch(device, rows)?);
        let context = Context { caches: &self.caches, spans: &spans, rope: Some(&self.rope), scratch: &scratch };
        let one = device.upload(&[1f32], 1)?;
        let head_of = |view: &View, head: usize| view.slice_cols(head * config.head_dim..(head + 1) * config.head_dim);
        let group = config.num_attention_heads / config.num_key_value_heads;

        let mut program = Program::new(Workload::Bulk);
        program.enter("lyrics");
        if let Some(codes) = codes {
            program.push(self.networks.feedback(&device.upload(&codes.concat(), self.networks.codebooks())?, &x));
        }
        for layer in 0..=self.caches.len() {
            lm.stack.project(&mut program, layer, &x, &context);
            let heads = self.aligner.alignment.heads.iter().enumerate().filter(|(_, head)| head.layer == layer);
            for (index, &Head { head, .. }) in heads {
                for (tap, source) in [(2 * index, head), (2 * index + 1, config.num_attention_heads + head / group)] {
                    let terms = vec![head_of(&lm.stack.qkv(&x, &context), source)];
                    program.push(Blend {
                        terms,
                        weights: one.clone(),
                        output: head_of(&self.taps.slice_rows(0..rows), tap),
                    });
                }
            }
            if layer < self.caches.len() {
                lm.stack.finish_block(&mut program, layer, &x, &context);
            }
        }
        device.prepare(program)
    }

    pub fn rehearse(&self) -> Result<()> {
        self.prepare(0, self.x.rows, Some(&vec![vec![0; self.networks.codebooks()]; self.x.rows])).map(drop)
    }

    /// `[frames, lyric tokens]`: the heads' mean probabilities, each head's scaled to sum to 1 over the lyrics.
    /// `progress` hears the positions that are done, and their total.
    pub fn attention(
        &self,
        codes: &[Vec<u32>],
        mut progress: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let device = &self.networks.device;
        // A step's codes are the input of the step that draws the next frame.
        let inputs = &codes[..codes.len() - 1];
        let mut taps: Vec<f32> = Vec::new();
        let mut run = |rows: usize, codes: Option<&[Vec<u32>]>| {
            let first = taps.len() / self.taps.cols;
            progress(first, self.prompt.len() + inputs.len())?;
            let mut pass = self.prepare(first, rows, codes)?;
            pass.run()?;
            device.read::<f32>(&self.taps.slice_rows(0..rows)).map(|more| taps.extend(more))
        };
        for ids in self.prompt.chunks(self.x.rows) {
            device.write(&self.x.slice_rows(0..ids.len()), &self.networks.embed_text(ids))?;
            run(ids.len(), None)?;
        }
        inputs.chunks(self.x.rows).try_for_each(|codes| run(codes.len(), Some(codes)))?;
        if taps.iter().all(|value| value.is_finite()) {
            self.probabilities(&taps)
        } else {
            Err(non_finite("language model"))
        }
    }

    fn probabilities(&self, taps: &[f32]) -> Result<Vec<f32>> {
        let Networks { device, lm, configs, .. } = self.networks;
        let (heads, tokens, width) =
            (&self.aligner.alignment.heads, &self.aligner.tokens, configs.language_model.head_dim);
        let (table, columns, first_frame) = (&self.table, self.taps.cols, self.prompt.len());
        let mut mean = vec![0.0; (taps.len() / columns - first_frame) * tokens.len()];
        for (index, head) in heads.iter().enumerate() {
            let mut norms = Vec::new();
            for Norm::Rms { weight, eps } | Norm::Layer { weight, eps, .. } in
                lm.stack.blocks[head.layer].qk_norm.iter().flatten()
            {
                norms.push((device.read::<f32>(weight)?, *eps));
            }
            // The query, or the key, as attention has it.
            let vector = |position: usize, is_key: usize| {
                let raw = &taps[position * columns + (2 * index + is_key) * width..][..width];
                rotated(&normalized(raw, &norms[is_key].0, norms[is_key].1), &table[position * width..][..width])
            };
            let keys = Vec::from_iter(tokens.clone().map(|position| vector(position, 1)));
            let by_column = Vec::from_iter((0..width).flat_map(|column| keys.iter().map(move |key| key[column])));
            mean.par_chunks_mut(tokens.len()).enumerate().for_each(|(frame, mean)| {
                let mut scores = vec![0f32; tokens.len()];
                for (query, keys) in vector(first_frame + frame, 0).into_iter().zip(by_column.chunks(tokens.len())) {
                    scores.iter_mut().zip(keys).for_each(|(score, key)| *score += query * key);
                }
                let highest = scores.iter().copied().fold(f32::MIN, f32::max);
                scores.iter_mut().for_each(|score| *score = ((*score - highest) / (width as f32).sqrt()).exp());
                let total = scores.iter().sum::<f32>() * heads.len() as f32;
                mean.iter_mut().zip(scores).for_each(|(mean, score)| *mean += score / total);
            });
        }
        Ok(mean)
    }
}

fn normalized(values: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let scale = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32 + eps).sqrt().recip();
    values.iter().zip(weight).map(|(value, weight)| value * scale * weight).collect()
}

/// `angles` are cosines, then sines.
fn rotated(values: &[f32], angles: &[f32]) -> Vec<f32> {
    let half = values.len() / 2;
    let low = (0..half).map(|at| values[at] * angles[at] - values[half + at] * angles[half + at]);
    low.chain((0..half).map(|at| values[half + at] * angles[at] + values[at] * angles[half + at])).collect()
}
