//! The language model's KV cache for one job, and the prompt pass that starts it.
//!
//! ```text
//! | conditional prompt, shared steps | unconditional prompt, shared steps | take 0: two rows | take 1: two rows | ...
//! ```
//!
//! The prompt's last token is not part of the pass: it is the input of step 0, so that every step is alike.

use anyhow::Result;
use m3_kernels::ops::{CopyCache, Span};
use m3_kernels::{Cache, Prepared, Program, View, Workload};

use super::{Message, Networks, Outbox};
use crate::music3::event::{Stage, timed};
use crate::music3::job::Job;
use crate::nn::stack::{Context, Scratch, rope};

/// The tokens of one pass over the weights.
const CHUNK: usize = 512;

pub struct Memory {
    caches: Vec<Cache>,
    rope: View,
    /// The tokens that each row's cells hold so far.
    prompts: [Vec<u32>; 2],
    /// The cells of a row's shared part, and of one of a take's rows.
    shared_cells: usize,
    own_cells: usize,
    prompt_len: usize,
}

/// A prepared pass over some tokens of one row.
pub struct PromptPass {
    x: View,
    span: View,
    program: Prepared,
}

impl Memory {
    /// Makes room for a job, and moves over what its prompts have in common with an `earlier` job's. The unconditional
    /// prompt is one token repeated, so that is always all of the shorter one but its end.
    pub fn new(networks: &Networks, job: &Job, earlier: Option<Memory>) -> Result<Self> {
        let config = &networks.configs.language_model;
        let prompt_len = job.prompt.ids[0].len() - 1;
        let mut memory = Self {
            caches: Vec::new(),
            rope: rope(&networks.device, job.positions(), config.head_dim, config.rope_theta)?,
            prompts: Default::default(),
            shared_cells: prompt_len + job.shared_steps(),
            own_cells: job.steps() - job.shared_steps(),
            prompt_len,
        };
        let cells = Self::rows(job) * memory.shared_cells + 2 * job.request.takes * memory.own_cells;
        let Some(earlier) = earlier else {
            return Ok(Self { caches: networks.lm.stack.caches(&networks.device, cells)?, ..memory });
        };
        for row in 0..Self::rows(job) {
            let pairs = earlier.prompts[row].iter().zip(&job.prompt.ids[row][..prompt_len]);
            memory.prompts[row] = pairs.take_while(|(a, b)| a == b).map(|(&id, _)| id).collect();
        }
        memory.take_over(networks, earlier, cells)
    }

    pub fn prompt_only(self, networks: &Networks) -> Result<Self> {
        let (prompts, rope, cells) = (self.prompts.clone(), self.rope.clone(), self.prompt_len);
        let smaller = Self { caches: Vec::new(), rope, prompts, shared_cells: cells, own_cells: 0, prompt_len: cells };
        smaller.take_over(networks, self, 2 * cells)
    }

    /// Allocates the caches and copies the cells of `self.prompts`. Each earlier layer is freed as it is left.
    fn take_over(mut self, networks: &Networks, earlier: Memory, cells: usize) -> Result<Self> {
        for from in earlier.caches {
            let (to, mut program) = (networks.lm.stack.cache(&networks.device, cells)?, Program::new(Workload::Bulk));
            for (row, prompt) in self.prompts.iter().enumerate().filter(|(_, prompt)| !prompt.is_empty()) {
                let (from_cell, to_cell) = (row * earlier.shared_cells, row * self.shared_cells);
                program.push(CopyCache { from: from.clone(), from_cell, to: to.clone(), to_cell, cells: prompt.len() });
            }
            if !program.ops().is_empty() {
                networks.device.run_once(program)?;
            }
            self.caches.push(to);
        }
        Ok(self)
    }

    /// The guidance rows that a job runs. If it draws nothing, it needs no unconditional one.
    pub fn rows(job: &Job) -> usize {
        if job.known_ending().is_some() { 1 } else { 2 }
    }

    /// A row that all takes share, before `step`.
    pub fn shared_span(&self, row: usize, step: usize) -> Span {
        Span::own(row * self.shared_cells, self.prompt_len + step)
    }

    /// A row of one take, where the takes part.
    pub fn forked_span(&self, take: usize, row: usize) -> Span {
        let own = Span::own(2 * self.shared_cells + (2 * take + row) * self.own_cells, 0);
        Span { shared_start: (row * self.shared_cells) as u32, shared_len: self.shared_cells as u32, ..own }
    }

    pub fn context<'a>(&'a self, spans: &'a View, scratch: &'a Scratch) -> Context<'a> {
        Context { caches: &self.caches, spans, rope: Some(&self.rope), scratch }
    }

    pub fn prompt_pass(&self, networks: &Networks, tokens: usize) -> Result<PromptPass> {
        let (device, stack, tokens) = (&networks.device, &networks.lm.stack, tokens.min(CHUNK));
        let (x, span) = (device.buffer(tokens, networks.hidden())?, device.buffer(1, Span::WORDS)?);
        let mut program = Program::new(Workload::Bulk);
        program.enter("prompt");
        stack.forward(&mut program, &x, &self.context(&span, &stack.scratch(device, tokens)?));
        Ok(PromptPass { x, span, program: device.prepare(program)? })
    }

    /// Runs the tokens of both prompts that are not in the cache yet.
    pub fn prefill(&mut self, networks: &Networks, job: &Job, outbox: &mut Outbox, seconds: &mut f64) -> Result<()> {
        let rows = Self::rows(job);
        let total = self.prompts[..rows].iter().map(|held| self.prompt_len - held.len()).sum();
        let (mut done, mut last_pass) = (0, None);
        outbox(Message::Progress { stage: Stage::Prompt, done, total })?;
        for row in 0..rows {
            for ids in job.prompt.ids[row][self.prompts[row].len()..self.prompt_len].chunks(CHUNK) {
                timed(seconds, || {
                    let reusable = last_pass.take().filter(|pass: &PromptPass| pass.x.rows == ids.len());
                    let pass = last_pass.insert(reusable.map_or_else(|| self.prompt_pass(networks, ids.len()), Ok)?);
                    networks.device.write(&pass.x, &networks.embed_text(ids))?;
                    networks
                        .device
                        .write(&pass.span, &[Span::own(row * self.shared_cells, self.prompts[row].len())])?;
                    pass.program.run()?;
                    networks.device.finish()
                })?;
                self.prompts[row].extend(ids);
                done += ids.len();
                outbox(Message::Progress { stage: Stage::Prompt, done, total })?;
            }
        }
        networks.text_embedding.release();
        Ok(())
    }
}
