//! The language model: its KV cache, the prompt pass, and the step that draws a row.
//!
//! The prompt's last token is not part of the pass: it is the input of row 0, so that every step is alike.

use anyhow::{Result, ensure};
use m3_kernels::ops::{
    CopyCache, Embed, Increment, Linear, Lookup, Normalize, Projection, Record, Sample, Sampler, Span, TopK,
};
use m3_kernels::{Cache, Device, Prepared, Program, Table, View, Workload};
use m3_model::Component;
use m3_model::config::LanguageModel;
use m3_model::higgs::Weights;
use m3_quant::Tensor;

use super::delay::Pattern;
use super::engine::Probe;
use super::prompt::Token;
use super::report::Trace;
use super::request::Request;
use crate::arithmetic::KvType;
use crate::nn::qwen3::Qwen3;
use crate::nn::stack::{Context, rope};
use crate::nn::{Loader, non_finite};

/// The tokens of one pass over the weights.
const CHUNK: usize = 512;

/// The cache grows by so many cells at a time.
const GROWTH: usize = 512;

/// At or below this temperature, the likeliest code is taken.
const COLD: f32 = 1e-5;

pub struct Talker {
    device: Device,
    config: LanguageModel,
    pattern: Pattern,
    lm: Qwen3,
    /// One table is both the head and the embedding of codes.
    head: Projection,
    table: Table,
    /// For prompts. These stay in their file.
    text_embedding: Tensor,
    code_embedding: Tensor,
    caches: Vec<Cache>,
    rope: View,
    /// The start of the last prompt, as far as the cache holds it.
    held: Vec<Token>,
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
            caches: lm.stack.caches(device, 1)?,
            rope: rope(device, 1, config.head_dim, config.rope_theta)?,
            held: Vec::new(),
            lm,
        })
    }

    fn first_row_of(&self, codebook: usize) -> usize {
        codebook * self.table.rows / self.pattern.codebooks
    }

    fn embed(&self, tokens: &[Token]) -> Vec<f32> {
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

    /// Passes `x` through the layers, as the tokens after the first `position` ones. Returns their span.
    fn forward(&self, program: &mut Program, x: &View, position: usize) -> Result<View> {
        let spans = self.device.upload(&[Span::own(0, position)], Span::WORDS)?;
        let scratch = self.lm.stack.scratch(&self.device, x.rows)?;
        let context = Context { caches: &self.caches, spans: &spans, rope: Some(&self.rope), scratch: &scratch };
        self.lm.stack.forward(program, x, &context);
        Ok(spans)
    }

    /// Makes room for a prompt and `rows` after it, and keeps what it has in common with the last. Returns how much.
    pub fn begin(&mut self, prompt: &[Token], rows: usize) -> Result<usize> {
        let kept = self.held.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.held.truncate(kept);
        let cells = (prompt.len() + rows).next_multiple_of(GROWTH);
        if cells > self.rope.rows {
            // A layer at a time, so that the old cache and the new are never both whole.
            for cache in &mut self.caches {
                let (to, mut program) = (self.lm.stack.cache(&self.device, cells)?, Program::new(Workload::Bulk));
                if kept > 0 {
                    program.push(CopyCache {
                        from: cache.clone(),
                        from_cell: 0,
                        to: to.clone(),
                        to_cell: 0,
                        cells: kept,
                    });
                    self.device.run_once(program)?;
                }
                *cache = to;
            }
            self.rope = rope(&self.device, cells, self.config.head_dim, self.config.rope_theta)?;
        }
        Ok(kept)
    }

    /// Runs the next tokens of the prompt that was begun, and says whether there were any.
    pub fn prefill(&mut self, prompt: &[Token]) -> Result<bool> {
        let Some(tokens) = prompt[self.held.len()..prompt.len() - 1].chunks(CHUNK).next() else { return Ok(false) };
        let x = self.device.derived_buffer(tokens.len(), self.config.hidden_size, || self.embed(tokens))?;
        let mut program = Program::new(Workload::Bulk);
        program.enter("prompt");
        self.forward(&mut program, &x, self.held.len())?;
        self.device.run_once(program)?;
        self.held.extend_from_slice(tokens);
        Ok(true)
    }

    /// Records a whole step as one program: the layers, the head, a draw for each codebook, and the next input.
    pub fn rows<'a>(&'a self, prompt: &[Token], request: &Request, piece: usize, probe: Probe<'a>) -> Result<Rows<'a>> {
        let (device, codebooks, hidden) = (&self.device, self.pattern.codebooks, self.config.hidden_size);
        let (temperature, top_k) = match (request.temperature, request.top_k) {
            (..=COLD, _) => (1.0, 1),
            (temperature, 0) => (temperature, u32::MAX),
            given => given,
        };
        // The op takes each codebook for a take, so their random numbers are told apart by the step's high bits.
        let sampler = |codebook: u32| Sampler { step: codebook << 24, ..Sampler::new(request.seed, top_k) };
        let samplers = device.upload(&Vec::from_iter((0..codebooks as u32).map(sampler)), Sampler::WORDS)?;
        // An end is followed by the rest of its frame, so a GPU can run that far ahead and waste no step.
        let slots = if device.backend().is_asynchronous() && !probe.trace { self.pattern.lag() } else { 1 };
        let (x, state) = (device.upload(&self.embed(&prompt[prompt.len() - 1..]), hidden)?, device.buffer(1, hidden)?);
        let (logits, codes) = (device.buffer(1, self.table.rows)?, device.buffer(codebooks, 1)?);
        let (forced, ring) = (device.buffer(codebooks, 1)?, device.buffer(1, slots * codebooks)?);
        let script = (!probe.script.is_empty()).then(|| device.buffer(1, logits.cols)).transpose()?;

        let mut program = Program::new(Workload::Step);
        program.enter("LM");
        let spans = self.forward(&mut program, &x, prompt.len() - 1)?;
        program.push(Linear { residual: script.clone(), ..Linear::new(&x, [&self.head], &logits).norm(&self.lm.norm) });
        if probe.trace {
            program.push(Normalize { input: x.clone(), norm: self.lm.norm.clone(), output: state.clone() });
        }
        program.push(Sample {
            logits: logits.reshape(codebooks, logits.cols / codebooks),
            top_k: TopK::Unguided { temperature, top_p: request.top_p },
            has_stop: false,
            codebook: piece as u32,
            samplers: samplers.clone(),
            forced: forced.clone(),
            codes: codes.clone(),
        });
        let steps = samplers.col(Sampler::STEP);
        program.push(Record { input: codes.reshape(1, codebooks), steps: steps.row(0), ring: ring.clone() });
        let lookup = |index| Lookup {
            table: self.table.clone(),
            first_row: self.first_row_of(index),
            indices: codes.row(index),
        };
        program.push(Embed { lookups: (0..codebooks).map(lookup).collect(), scale: 1.0, output: x });
        program.push(Increment { counters: steps });
        program.push(Increment { counters: spans.col(Span::OWN_LEN) });
        let (step, left) = (device.prepare(program)?, 0..request.max_rows);
        Ok(Rows { talker: self, given: &[], probe, step, left, samplers, forced, script, state, logits, ring })
    }
}

/// The rows of one piece, as they are drawn.
pub struct Rows<'a> {
    talker: &'a Talker,
    /// Codes that take the place of the draws, from the first row on.
    pub given: &'a [u32],
    probe: Probe<'a>,
    step: Prepared,
    left: std::ops::Range<usize>,
    samplers: View,
    forced: View,
    script: Option<View>,
    state: View,
    logits: View,
    /// The last few rows.
    ring: View,
}

impl Rows<'_> {
    /// The codes of the next few rows, or of none at the limit. Only the last call may want less than a ring full.
    pub fn draw(&mut self, wanted: usize, trace: &mut Trace) -> Result<Vec<u32>> {
        let Talker { device, pattern, .. } = self.talker;
        let rows = Vec::from_iter(self.left.by_ref().take(wanted.min(self.ring.cols / pattern.codebooks)));
        for &row in &rows {
            if let Some(codes) = self.given.chunks(pattern.codebooks).nth(row) {
                device.write(&self.forced, codes)?;
            } else if row < pattern.codebooks {
                device.write(
                    &self.forced,
                    &Vec::from_iter(pattern.forced(row).map(|code| code.unwrap_or(Sampler::NONE))),
                )?;
            }
            if let Some((buffer, values)) = self.script.as_ref().zip(self.probe.script.get(row)) {
                device.write(buffer, values)?;
            }
            self.step.run()?;
        }
        let (samplers, mut codes): (Vec<Sampler>, _) = (device.read(&self.samplers)?, device.read(&self.ring)?);
        ensure!(samplers.iter().all(|sampler| sampler.fault == Sampler::NONE), non_finite("language model"));
        codes.truncate(rows.len() * pattern.codebooks);
        if self.probe.trace && !rows.is_empty() {
            trace.states.extend(device.read::<f32>(&self.state)?);
            trace.logits.extend(device.read::<f32>(&self.logits)?);
            trace.rows.extend(&codes);
        }
        Ok(codes)
    }
}
