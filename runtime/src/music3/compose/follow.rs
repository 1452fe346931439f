//! Following codes that are already known. With nothing to draw, many steps go through the weights together.
//!
//! It runs as a [`Workload::Step`], so its states are those of the original run, bit for bit.

use anyhow::Result;
use m3_kernels::ops::{Linear, Normalize, Span};
use m3_kernels::{Prepared, Program, View, Workload};

use super::kv_cache::KvCache;
use super::{Networks, Outbox, Update};
use crate::music3::event::{non_finite, timed};
use crate::music3::job::Job;
use crate::nn::stack::Context;

/// The steps of one pass.
const CHUNK: usize = 64;

pub struct Follower<'a> {
    networks: &'a Networks,
    job: &'a Job<'a>,
    cache: &'a KvCache,
    /// `[steps, codebooks]`
    codes: View,
    /// `[rows * steps, hidden]`
    x: View,
    spans: View,
    /// `[steps, hidden]`
    mixed: View,
    /// For a judge, each codebook's `[steps, codes]`.
    logits: Vec<View>,
    /// The last pass, and its steps.
    last: Option<(usize, Prepared)>,
}

impl<'a> Follower<'a> {
    pub fn new(networks: &'a Networks, job: &'a Job, cache: &'a KvCache) -> Result<Self> {
        Self::sized(networks, job, cache, KvCache::rows(job), job.known().len().min(CHUNK))
    }

    /// One that scores the steps after an audition's.
    pub fn judge(networks: &'a Networks, job: &'a Job, cache: &'a KvCache) -> Result<Self> {
        let steps = job.scored_steps.unwrap_or(1);
        Ok(Self { logits: networks.logits(steps)?, ..Self::sized(networks, job, cache, 1, steps)? })
    }

    fn sized(networks: &'a Networks, job: &'a Job, cache: &'a KvCache, rows: usize, steps: usize) -> Result<Self> {
        let device = &networks.device;
        Ok(Self {
            networks,
            job,
            cache,
            codes: device.buffer(steps, networks.codebooks())?,
            x: device.buffer(rows * steps, networks.hidden())?,
            spans: device.buffer(rows, Span::WORDS)?,
            mixed: device.buffer(steps, networks.hidden())?,
            logits: Vec::new(),
            last: None,
        })
    }

    /// A pass over `steps` steps. Each row's first input is already in `x`.
    fn record(&self, steps: usize) -> Result<Program> {
        let networks @ Networks { device, lm, depth, .. } = self.networks;
        let (hidden, codebooks) = (networks.hidden(), networks.codebooks());
        let (codes, x) = (self.codes.slice_rows(0..steps), self.x.slice_rows(0..self.spans.rows * steps));
        let mut program = Program::new(Workload::Step);

        program.enter("LM");
        for first in (0..x.rows).step_by(steps).filter(|_| steps > 1) {
            program.push(networks.feedback(&codes.slice_rows(0..steps - 1), &x.slice_rows(first + 1..first + steps)));
        }
        lm.stack.forward(&mut program, &x, &self.cache.context(&self.spans, &lm.stack.scratch(device, x.rows)?));

        // Each step is a sequence of the depth decoder, with all its tokens at once.
        program.enter("depth");
        let rows = steps * codebooks;
        let (tokens, outputs, states) =
            (device.buffer(rows, hidden)?, device.buffer(rows, hidden)?, device.buffer(rows, hidden)?);
        program.push(Normalize {
            input: x.slice_rows(0..steps),
            norm: lm.norm.clone(),
            output: tokens.every(0, codebooks),
        });
        for codebook in 1..codebooks {
            program.push(networks.embed_code(&codes, codebook - 1, tokens.every(codebook, codebooks)));
        }
        let spans: Vec<Span> = (0..steps).map(|step| Span::own(step * codebooks, 0)).collect();
        let (spans, scratch) = (device.upload(&spans, Span::WORDS)?, depth.stack.scratch(device, rows)?);
        let context =
            Context { caches: &[depth.stack.cache(device, rows)?], spans: &spans, rope: None, scratch: &scratch };
        depth.forward(&mut program, &tokens, 0, &outputs, &context);
        for (codebook, logits) in self.logits.iter().enumerate() {
            program.push(match codebook {
                0 => Linear::new(&x, &networks.head, logits).norm(&lm.norm),
                _ => Linear::new(&outputs.every(codebook, codebooks), [&depth.heads[codebook - 1]], logits)
                    .norm(&depth.norm),
            });
        }
        program.push(Normalize { input: outputs, norm: depth.norm.clone(), output: states.clone() });

        let state = |codebook| (if codebook == 0 { &tokens } else { &states }).every(codebook, codebooks);
        networks.mix.forward(&mut program, (0..codebooks).map(state).collect(), &self.mixed.slice_rows(0..steps));
        Ok(program)
    }

    pub fn rehearse(&self) -> Result<()> {
        self.networks.device.prepare(self.record(self.codes.rows)?).map(drop)
    }

    /// Passes the steps that follow those `before` in a take, and returns their mixed states.
    fn pass(&mut self, take: usize, before: &[Vec<u32>], chunk: &[Vec<u32>]) -> Result<Vec<f32>> {
        let (device, steps) = (&self.networks.device, chunk.len());
        let mut pass = match self.last.take().filter(|(length, _)| *length == steps) {
            Some((_, pass)) => pass,
            None => device.prepare(self.record(steps)?)?,
        };
        device.write(&self.codes.slice_rows(0..steps), &chunk.concat())?;
        for row in 0..self.spans.rows {
            self.networks.start(self.job, before.last().map(Vec::as_slice), &self.x.row(row * steps))?;
            device.write(&self.spans.row(row), &[self.cache.span(self.job, take, row, before.len())])?;
        }
        pass.run()?;
        self.last = Some((steps, pass));
        let mixed: Vec<f32> = device.read(&self.mixed.slice_rows(0..steps))?;
        let is_sound = mixed.iter().all(|value| value.is_finite());
        if is_sound { Ok(mixed) } else { Err(non_finite("language model or the depth decoder")) }
    }

    pub fn run(mut self, outbox: &mut Outbox, seconds: &mut f64) -> Result<()> {
        let (job, known) = (self.job, self.job.known());
        for (first, chunk) in (0usize..).step_by(CHUNK).zip(known.chunks(CHUNK)) {
            job.ensure_wanted()?;
            let mixed = timed(seconds, || self.pass(job.takes.start, &known[..first], chunk))?;
            let steps = chunk.iter().zip(mixed.chunks(self.mixed.cols));
            for (codes, mixed) in steps.skip(job.first_sent.saturating_sub(first)) {
                outbox(job, Update::Step { takes: job.takes.clone(), codes: codes.clone(), mixed: mixed.into() })?;
            }
        }
        Ok(())
    }

    /// How likely the model finds `sequel` after a take's steps, given the text: the log-probability of a step's codes,
    /// on average.
    pub fn log_likelihood(&mut self, take: usize, before: &[Vec<u32>], sequel: &[Vec<u32>]) -> Result<f64> {
        self.pass(take, before, sequel)?;
        let mut sum = 0.0;
        for (codebook, logits) in self.logits.iter().enumerate() {
            for (row, codes) in self.networks.device.read::<f32>(logits)?.chunks(logits.cols).zip(sequel) {
                let highest = row.iter().copied().fold(f32::MIN, f32::max);
                let total: f64 = row.iter().map(|logit| f64::from((logit - highest).exp())).sum();
                sum += f64::from(row[codes[codebook] as usize] - highest) - total.ln();
            }
        }
        if sum.is_finite() {
            Ok(sum / sequel.len() as f64)
        } else {
            Err(non_finite("language model or the depth decoder"))
        }
    }
}
