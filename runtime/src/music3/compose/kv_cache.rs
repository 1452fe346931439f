//! The language model's KV cache for a batch of jobs, and the prompt passes that start it. Each job has a region:
//!
//! ```text
//! | conditional prompt, shared steps | unconditional prompt, shared steps | take 0: two rows | take 1: two rows | ...
//! ```
//!
//! The prompt's last token is not part of the pass: it is the input of step 0, so that every step is alike.

use std::collections::BTreeMap;

use anyhow::Result;
use m3_kernels::ops::{CopyCache, Span};
use m3_kernels::{Cache, Prepared, Program, View, Workload};

use super::{Networks, Outbox, Room, Update};
use crate::music3::event::{Stage, timed};
use crate::music3::job::Job;
use crate::nn::stack::{Context, Scratch, rope};

pub struct KvCache {
    caches: Vec<Cache>,
    rope: View,
    /// By job.
    regions: BTreeMap<usize, Region>,
    chunk: usize,
}

#[derive(Default)]
struct Region {
    first_cell: usize,
    /// The tokens that each row's cells hold so far.
    prompts: [Vec<u32>; 2],
    /// The cells of a row's shared part, and of one of a take's rows.
    shared_cells: usize,
    own_cells: usize,
}

impl Region {
    fn start(&self, row: usize) -> usize {
        self.first_cell + row * self.shared_cells
    }
}

/// A prepared pass over some tokens of one row.
pub struct PromptPass {
    x: View,
    span: View,
    program: Prepared,
}

impl KvCache {
    /// Makes room for some jobs, and copies what their prompts have in common with an `earlier` job's. The
    /// unconditional prompt is one token repeated, so that is always all of the shorter one but its end.
    pub fn new(networks: &Networks, jobs: &[Job], earlier: Option<KvCache>, room: Room) -> Result<Self> {
        let (mut regions, mut cells) = (BTreeMap::new(), 0);
        for job in jobs {
            let mut region = Region {
                first_cell: cells,
                prompts: Default::default(),
                shared_cells: job.prompt_len() + job.shared_steps(),
                own_cells: job.steps() - job.shared_steps() + job.scored_steps.unwrap_or(0),
            };
            for (row, held) in earlier.iter().flat_map(|earlier| (0..Self::rows(job)).zip(&earlier.fullest().prompts)) {
                let pairs = held.iter().zip(&job.prompt.ids[row][..job.prompt_len()]);
                region.prompts[row] = pairs.take_while(|(a, b)| a == b).map(|(&id, _)| id).collect();
            }
            cells += Self::rows(job) * region.shared_cells + 2 * job.takes.len() * region.own_cells;
            regions.insert(job.index, region);
        }
        let (config, positions) =
            (&networks.configs.language_model, jobs.iter().map(Job::positions).fold(1, usize::max));
        let rope = rope(&networks.device, positions, config.head_dim, config.rope_theta)?;
        let chunk = room.prompt_chunk();
        match earlier {
            Some(earlier) => Self { caches: Vec::new(), rope, regions, chunk }.take_over(networks, earlier, cells),
            None => Ok(Self { caches: networks.lm.stack.caches(&networks.device, cells)?, rope, regions, chunk }),
        }
    }

    /// The region that holds the most of a prompt, which is the one worth keeping.
    fn fullest(&self) -> &Region {
        self.regions.values().max_by_key(|region| region.prompts.iter().map(Vec::len).sum::<usize>()).expect("a job")
    }

    pub fn prompt_only(self, networks: &Networks) -> Result<Self> {
        let prompts = self.fullest().prompts.clone();
        let cells = prompts.iter().map(Vec::len).fold(1, usize::max);
        let regions = [(0, Region { prompts, shared_cells: cells, ..Region::default() })].into();
        Self { caches: Vec::new(), rope: self.rope.clone(), regions, chunk: self.chunk }.take_over(
            networks,
            self,
            2 * cells,
        )
    }

    /// Allocates the caches and copies the cells of each region's `prompts`. Each earlier layer is freed as it is left.
    fn take_over(mut self, networks: &Networks, earlier: KvCache, cells: usize) -> Result<Self> {
        let sources = [0, 1].map(|row| earlier.fullest().start(row));
        for from in earlier.caches {
            let (to, mut program) = (networks.lm.stack.cache(&networks.device, cells)?, Program::new(Workload::Bulk));
            for region in self.regions.values() {
                for (row, prompt) in region.prompts.iter().enumerate().filter(|(_, prompt)| !prompt.is_empty()) {
                    let (from_cell, to_cell, cells) = (sources[row], region.start(row), prompt.len());
                    program.push(CopyCache { from: from.clone(), from_cell, to: to.clone(), to_cell, cells });
                }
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

    /// A row of a take, before `step`. Until the takes part, it is the same for all.
    pub fn span(&self, job: &Job, take: usize, row: usize, step: usize) -> Span {
        let region = &self.regions[&job.index];
        let Some(own_steps) = step.checked_sub(job.shared_steps()) else {
            return Span::own(region.start(row), job.prompt_len() + step);
        };
        let own = Span::own(region.start(2) + (2 * (take - job.takes.start) + row) * region.own_cells, own_steps);
        Span { shared_start: region.start(row) as u32, shared_len: region.shared_cells as u32, ..own }
    }

    pub fn context<'a>(&'a self, spans: &'a View, scratch: &'a Scratch) -> Context<'a> {
        Context { caches: &self.caches, spans, rope: Some(&self.rope), scratch }
    }

    pub fn prompt_pass(&self, networks: &Networks, tokens: usize) -> Result<PromptPass> {
        let (device, stack, tokens) = (&networks.device, &networks.lm.stack, tokens.min(self.chunk));
        let (x, span) = (device.buffer(tokens, networks.hidden())?, device.buffer(1, Span::WORDS)?);
        let mut program = Program::new(Workload::Bulk);
        program.enter("prompt");
        stack.forward(&mut program, &x, &self.context(&span, &stack.scratch(device, tokens)?));
        Ok(PromptPass { x, span, program: device.prepare(program)? })
    }

    /// Runs the tokens of a job's prompts that are not in the cache yet.
    pub fn prefill(&mut self, networks: &Networks, job: &Job, outbox: &mut Outbox, seconds: &mut f64) -> Result<()> {
        let held = Vec::from_iter(self.regions[&job.index].prompts[..Self::rows(job)].iter().map(Vec::len));
        let total = held.iter().map(|held| job.prompt_len() - held).sum();
        let (mut done, mut last_pass) = (0, None);
        outbox(job, Update::Progress { stage: Stage::Prompt, done, total })?;
        for (row, held) in held.into_iter().enumerate() {
            for ids in job.prompt.ids[row][held..job.prompt_len()].chunks(self.chunk) {
                timed(seconds, || {
                    let reusable = last_pass.take().filter(|pass: &PromptPass| pass.x.rows == ids.len());
                    let pass = last_pass.insert(reusable.map_or_else(|| self.prompt_pass(networks, ids.len()), Ok)?);
                    let region = &self.regions[&job.index];
                    networks.device.write(&pass.x, &networks.embed_text(ids))?;
                    networks.device.write(&pass.span, &[Span::own(region.start(row), region.prompts[row].len())])?;
                    pass.program.run()?;
                    networks.device.finish()
                })?;
                self.regions.get_mut(&job.index).expect("each job has one").prompts[row].extend(ids);
                done += ids.len();
                outbox(job, Update::Progress { stage: Stage::Prompt, done, total })?;
            }
        }
        networks.text_embedding.release();
        Ok(())
    }
}
