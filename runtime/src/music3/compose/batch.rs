//! Drawing codes for several takes at once. One run of one program is a whole step: the language model, the draw of
//! the semantic code, and a pass of the depth decoder and a draw for each other codebook.
//!
//! A lane is two rows, conditional and unconditional. It stands for one take, or for all while they share an opening.

use std::ops::Range;

use anyhow::{Result, ensure};
use m3_kernels::ops::{Increment, Linear, Norm, Normalize, Projection, Record, Sample, Sampler, Span, TopK};
use m3_kernels::{Prepared, Program, View, Workload};

use super::memory::Memory;
use super::{Message, Networks, Outbox};
use crate::music3::event::{non_finite, timed};
use crate::music3::job::Job;
use crate::music3::recipe::StopReason;
use crate::nn::stack::Context;

/// The steps that a GPU is given before the host looks at their results.
const RUN_AHEAD: usize = 8;

/// The buffers of a step.
struct State {
    /// `[rows, hidden]`: the language model's input.
    x: View,
    spans: View,
    samplers: View,
    /// `[lanes, codebooks]`
    forced: View,
    /// `[rows, codebooks]`
    codes: View,
    /// `[rows, codebooks * hidden]`: the state that each code was drawn from.
    states: View,
    /// For each codebook, `[rows, codes]`.
    logits: Vec<View>,
    /// `[lanes, slots * width]`: the last steps' codes, and their mixed states.
    rings: [View; 2],
}

pub struct Batch<'a> {
    networks: &'a Networks,
    job: &'a Job<'a>,
    steps: Range<usize>,
    slots: usize,
    state: State,
    step: Prepared,
}

impl State {
    fn state(&self, codebook: usize) -> View {
        self.states.slice_cols(codebook * self.x.cols..(codebook + 1) * self.x.cols)
    }

    /// From a network's output, through its final norm and head, to a code.
    fn draw(&self, program: &mut Program, codebook: usize, output: &View, norm: &Norm, head: &[Projection]) {
        let (state, logits) = (self.state(codebook), &self.logits[codebook]);
        program.push(Normalize { input: output.clone(), norm: norm.clone(), output: state.clone() });
        program.push(Linear::new(&state, head, logits));
        program.push(Sample {
            logits: logits.clone(),
            top_k: if codebook == 0 { TopK::Conditional } else { TopK::Guided },
            has_stop: codebook == 0,
            codebook: codebook as u32,
            samplers: self.samplers.clone(),
            forced: self.forced.col(codebook),
            codes: self.codes.col(codebook),
        });
    }

    fn record(&self, networks: &Networks, memory: &Memory) -> Result<Program> {
        let Networks { device, lm, depth, .. } = networks;
        let (rows, hidden, codebooks) = (self.x.rows, networks.hidden(), networks.codebooks());
        let mut program = Program::new(Workload::Step);

        program.enter("LM");
        lm.stack.forward(&mut program, &self.x, &memory.context(&self.spans, &lm.stack.scratch(device, rows)?));
        self.draw(&mut program, 0, &self.x, &lm.norm, &networks.head);

        let (tokens, outputs) = (device.buffer(2 * rows, hidden)?, device.buffer(2 * rows, hidden)?);
        let (caches, scratch) = (depth.stack.caches(device, rows * codebooks)?, depth.stack.scratch(device, 2 * rows)?);
        program.enter("depth");
        program.push(Normalize { input: self.x.clone(), norm: lm.norm.clone(), output: tokens.every(0, 2) });
        for codebook in 1..codebooks {
            // The language model's state and the semantic code go through together; later codes, one at a time.
            let count = if codebook == 1 { 2 } else { 1 };
            let first = codebook + 1 - count;
            let [tokens, outputs] = [&tokens, &outputs].map(|view| view.slice_rows(0..count * rows));
            let spans: Vec<Span> = (0..rows).map(|row| Span::own(row * codebooks, first)).collect();
            let context =
                Context { caches: &caches, spans: &device.upload(&spans, Span::WORDS)?, rope: None, scratch: &scratch };
            program.push(networks.embed_code(&self.codes, codebook - 1, tokens.every(count - 1, count)));
            depth.forward(&mut program, &tokens, first, &outputs, &context);
            self.draw(
                &mut program,
                codebook,
                &outputs.every(count - 1, count),
                &depth.norm,
                &depth.heads[codebook - 1..codebook],
            );
        }

        let (mixed, steps) = (device.buffer(rows / 2, hidden)?, self.samplers.col(Sampler::STEP));
        networks.mix.forward(&mut program, (0..codebooks).map(|index| self.state(index).every(0, 2)).collect(), &mixed);
        for (input, ring) in [self.codes.every(0, 2), mixed].into_iter().zip(self.rings.clone()) {
            program.push(Record { input, steps: steps.clone(), ring });
        }
        program.push(networks.feedback(&self.codes, &self.x));
        program.push(Increment { counters: steps });
        program.push(Increment { counters: self.spans.col(Span::OWN_LEN) });
        Ok(program)
    }
}

impl<'a> Batch<'a> {
    /// A batch for `steps`, which follow a step with the codes `previous`.
    pub fn new(
        networks: &'a Networks,
        job: &'a Job,
        memory: &Memory,
        steps: Range<usize>,
        lanes: usize,
        previous: Option<&[u32]>,
    ) -> Result<Self> {
        let (device, hidden, codebooks) = (&networks.device, networks.hidden(), networks.codebooks());
        let watched = job.probe.trace || job.probe.force.is_some();
        let slots = if device.backend().is_asynchronous() && !watched { RUN_AHEAD } else { 1 };
        let sampler = |lane: usize| Sampler {
            seed: [0, 32].map(|shift| (job.request.seed_of(lane) >> shift) as u32),
            step: steps.start as u32,
            // A stop code at step s leaves s - 1 frames.
            first_stop: if job.min_frames == 0 { 0 } else { job.min_frames as u32 + 1 },
            top_k: job.request.settings.top_k,
            guidance: job.request.settings.ar_guidance,
            stopped_at: Sampler::NONE,
            fault: Sampler::NONE,
        };
        let span = |row: usize| {
            if lanes == 1 { memory.shared_span(row, steps.start) } else { memory.forked_span(row / 2, row % 2) }
        };
        let (rows, configs) = (2 * lanes, &networks.configs);
        let codes = |codebook| match codebook {
            0 => configs.language_model.semantic_vocab_size + 1,
            _ => configs.depth_decoder.audio_vocab_size,
        };
        let state = State {
            x: device.buffer(rows, hidden)?,
            spans: device.upload(&Vec::from_iter((0..rows).map(span)), Span::WORDS)?,
            samplers: device.upload(&Vec::from_iter((0..lanes).map(sampler)), Sampler::WORDS)?,
            forced: device.upload(&vec![Sampler::NONE; lanes * codebooks], codebooks)?,
            codes: device.buffer(rows, codebooks)?,
            states: device.buffer(rows, codebooks * hidden)?,
            logits: (0..codebooks).map(|codebook| device.buffer(rows, codes(codebook))).collect::<Result<_>>()?,
            rings: [device.buffer(lanes, slots * codebooks)?, device.buffer(lanes, slots * hidden)?],
        };
        networks.start(job, previous, &state.x)?;
        let step = device.prepare(state.record(networks, memory)?)?;
        Ok(Self { networks, job, steps, slots, state, step })
    }

    /// Sends the steps, and the endings among them. If the first lane can go on, returns its last codes.
    pub fn run(mut self, outbox: &mut Outbox, seconds: &mut f64) -> Result<Option<Vec<u32>>> {
        let (lanes, hidden, codebooks) = (self.state.samplers.rows, self.networks.hidden(), self.networks.codebooks());
        let (mut running, mut last): (Vec<usize>, _) = ((0..lanes).collect(), None);
        for first in self.steps.clone().step_by(self.slots) {
            let steps = first..self.steps.end.min(first + self.slots);
            let (samplers, codes, mixed) = timed(seconds, || self.advance(steps.clone()))?;
            for lane in std::mem::take(&mut running) {
                let Sampler { stopped_at, fault, .. } = samplers[lane];
                match fault {
                    Sampler::NONE => {}
                    0 => return Err(non_finite("language model")),
                    _ => return Err(non_finite("depth decoder")),
                }
                ensure!(
                    stopped_at > 1,
                    "with seed {}, the model ended the song before its first frame; try another --seed, or --min-duration",
                    self.job.request.seed_of(lane)
                );
                let takes = if lanes == 1 { 0..self.job.request.takes } else { lane..lane + 1 };
                for step in steps.start..steps.end.min(stopped_at as usize) {
                    if self.job.probe.trace {
                        self.send_seams(step, outbox)?;
                    }
                    let slot = lane * self.slots + step % self.slots;
                    let codes = last.insert(codes[slot * codebooks..][..codebooks].to_vec()).clone();
                    outbox(Message::Step {
                        takes: takes.clone(),
                        codes,
                        mixed: mixed[slot * hidden..][..hidden].into(),
                    })?;
                }
                match (stopped_at, steps.end == self.job.steps()) {
                    (Sampler::NONE, false) => running.push(lane),
                    (Sampler::NONE, true) => outbox(Message::Ended { takes, reason: StopReason::Duration })?,
                    _ => outbox(Message::Ended { takes, reason: StopReason::End })?,
                }
            }
            if running.is_empty() {
                return Ok(None);
            }
        }
        Ok(last)
    }

    /// Queues some steps, then waits for the samplers and the rings.
    fn advance(&mut self, steps: Range<usize>) -> Result<(Vec<Sampler>, Vec<u32>, Vec<f32>)> {
        let (device, State { samplers, forced, rings, .. }) = (&self.networks.device, &self.state);
        for step in steps {
            if let Some(codes) = self.job.forced.get(step) {
                device.write(forced, codes)?;
            }
            self.step.run()?;
        }
        Ok((device.read(samplers)?, device.read(&rings[0])?, device.read(&rings[1])?))
    }

    fn send_seams(&self, step: usize, outbox: &mut Outbox) -> Result<()> {
        let (device, State { logits, states, .. }) = (&self.networks.device, &self.state);
        let mut semantic: Vec<f32> = device.read(&logits[0])?;
        // A trace has the stop code first.
        semantic.chunks_mut(logits[0].cols).for_each(|row| row.rotate_right(1));
        outbox(Message::Seam { name: "semantic_logits", shape: vec![2, logits[0].cols], values: semantic })?;
        let depth = logits[1..].iter().map(|view| device.read(view)).collect::<Result<Vec<Vec<f32>>>>()?;
        outbox(Message::Seam {
            name: "depth_logits",
            shape: vec![depth.len(), 2, logits[1].cols],
            values: depth.concat(),
        })?;
        if step > 0 {
            outbox(Message::Seam {
                name: "frame_hiddens",
                shape: vec![states.cols],
                values: device.read(&states.row(0))?,
            })?;
        }
        Ok(())
    }
}
