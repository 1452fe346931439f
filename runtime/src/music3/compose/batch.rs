//! Drawing codes for several takes at once. One run of one program is a whole step: the language model, the draw of
//! the semantic code, and a pass of the depth decoder and a draw for each other codebook.
//!
//! A lane is two rows, conditional and unconditional. It stands for one take of a job, or for all while they share an
//! opening. Lanes have only the weights in common: each has its own prompt, sampler and place in its song.

use std::ops::Range;

use anyhow::{Result, ensure};
use m3_kernels::ops::{Increment, Linear, Norm, Normalize, Projection, Record, Sample, Sampler, Span, TopK};
use m3_kernels::{Prepared, Program, View, Workload};
use m3_message::{Field, message};

use super::kv_cache::KvCache;
use super::shortcuts::Shortcuts;
use super::slowdown::Slowdown;
use super::{Networks, Outbox, Update, fail};
use crate::music3::event::{Times, non_finite, timed};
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
    /// `[codebooks * rows, hidden]`: the depth decoder's tokens, and its normalised outputs, a pass after a pass.
    tokens: View,
    states: View,
    /// For each codebook, `[rows, codes]`.
    logits: Vec<View>,
    /// `[lanes, slots * width]`: the last steps' codes, and their mixed states.
    rings: [View; 2],
}

pub struct Lane<'a> {
    job: &'a Job<'a>,
    takes: Range<usize>,
    /// The steps before it ends, or its takes part.
    steps: Range<usize>,
    /// The codes of the step before those.
    previous: Option<Vec<u32>>,
}

/// One set of lanes. When that changes, the next batch takes over, so that no row is computed for nothing.
pub struct Batch<'a> {
    networks: &'a Networks,
    lanes: Vec<Lane<'a>>,
    slots: usize,
    state: State,
    step: Prepared,
}

/// What the host reads after some steps.
struct Drawn {
    steps: usize,
    samplers: Vec<Sampler>,
    codes: Vec<u32>,
    mixed: Vec<f32>,
}

impl<'a> Lane<'a> {
    /// A job's lanes from `step` on, which follows a step with the codes `previous`.
    pub fn all_at(job: &'a Job, step: usize, previous: Option<Vec<u32>>) -> Vec<Self> {
        let lane = |takes, end| Self { job, takes, steps: step..end, previous: previous.clone() };
        if step < job.shared_steps() {
            return vec![lane(job.takes.clone(), job.shared_steps())];
        }
        job.takes.clone().map(|take| lane(take..take + 1, job.steps())).collect()
    }

    fn seed(&self) -> u64 {
        self.job.request.seed_of(self.takes.start)
    }

    fn sampler(&self) -> Sampler {
        let Job { request, min_frames, .. } = *self.job;
        Sampler {
            step: self.steps.start as u32,
            // A stop code at step s leaves s - 1 frames.
            first_stop: if min_frames == 0 { 0 } else { min_frames as u32 + 1 },
            guidance: request.settings.ar_guidance,
            ..Sampler::new(self.seed(), request.settings.top_k)
        }
    }
}

impl State {
    /// One token of each row, in a buffer like `tokens`. The first two alternate, as they share a pass.
    fn token(&self, all: &View, index: usize) -> View {
        match (index, self.x.rows) {
            (0 | 1, rows) => all.slice_rows(0..2 * rows).every(index, 2),
            (_, rows) => all.slice_rows(index * rows..(index + 1) * rows),
        }
    }

    /// The state that a code was drawn from.
    fn state(&self, codebook: usize) -> View {
        self.token(if codebook == 0 { &self.tokens } else { &self.states }, codebook)
    }

    /// From a network's output, through its final norm and head, to a code.
    fn draw(&self, program: &mut Program, codebook: usize, output: &View, norm: &Norm, head: &[Projection]) {
        let logits = &self.logits[codebook];
        program.push(Linear::new(output, head, logits).norm(norm));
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

    fn record(&self, networks: &Networks, cache: &KvCache, shortcuts: Option<&Shortcuts>) -> Result<Program> {
        let Networks { device, lm, depth, .. } = networks;
        let (rows, hidden, codebooks) = (self.x.rows, networks.hidden(), networks.codebooks());
        let mut program = Program::new(Workload::Step);

        program.enter("LM");
        lm.stack.forward(&mut program, &self.x, &cache.context(&self.spans, &lm.stack.scratch(device, rows)?));
        self.draw(&mut program, 0, &self.x, &lm.norm, &networks.head);

        let outputs = device.buffer(codebooks * rows, hidden)?;
        let (caches, scratch) = (depth.stack.caches(device, rows * codebooks)?, depth.stack.scratch(device, 2 * rows)?);
        program.enter("depth");
        program.push(Normalize { input: self.x.clone(), norm: lm.norm.clone(), output: self.state(0) });
        for codebook in 1..codebooks {
            // The language model's state and the semantic code go through together; later codes, one at a time.
            let first = if codebook == 1 { 0 } else { codebook };
            let pass = |all: &View| all.slice_rows(first * rows..(codebook + 1) * rows);
            let spans: Vec<Span> = (0..rows).map(|row| Span::own(row * codebooks, first)).collect();
            let context =
                Context { caches: &caches, spans: &device.upload(&spans, Span::WORDS)?, rope: None, scratch: &scratch };
            if let Some(shortcuts) = shortcuts.filter(|_| codebook > 1) {
                let codes = self.codes.col(codebook - 1);
                shortcuts.forward(networks, &mut program, &codes, codebook, &pass(&outputs), &context);
            } else {
                program.push(networks.embed_code(&self.codes, codebook - 1, self.token(&self.tokens, codebook)));
                depth.forward(&mut program, &pass(&self.tokens), first, &pass(&outputs), &context);
            }
            let head = &depth.heads[codebook - 1..codebook];
            self.draw(&mut program, codebook, &self.token(&outputs, codebook), &depth.norm, head);
        }
        program.push(Normalize { input: outputs, norm: depth.norm.clone(), output: self.states.clone() });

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
    pub fn new(
        networks: &'a Networks,
        cache: &KvCache,
        shortcuts: Option<&Shortcuts>,
        lanes: Vec<Lane<'a>>,
    ) -> Result<Self> {
        let (device, hidden, codebooks) = (&networks.device, networks.hidden(), networks.codebooks());
        let watched = lanes.iter().any(|lane| lane.job.probe.trace || lane.job.probe.force.is_some());
        let slots = if device.backend().is_asynchronous() && !watched { RUN_AHEAD } else { 1 };
        let spans = |lane: &Lane| [0, 1].map(|row| cache.span(lane.job, lane.takes.start, row, lane.steps.start));
        let (count, rows) = (lanes.len(), 2 * lanes.len());
        let state = State {
            x: device.buffer(rows, hidden)?,
            spans: device.upload(&Vec::from_iter(lanes.iter().flat_map(spans)), Span::WORDS)?,
            samplers: device.upload(&Vec::from_iter(lanes.iter().map(Lane::sampler)), Sampler::WORDS)?,
            forced: device.upload(&vec![Sampler::NONE; count * codebooks], codebooks)?,
            codes: device.buffer(rows, codebooks)?,
            tokens: device.buffer(codebooks * rows, hidden)?,
            states: device.buffer(codebooks * rows, hidden)?,
            logits: networks.logits(rows)?,
            rings: [device.buffer(count, slots * codebooks)?, device.buffer(count, slots * hidden)?],
        };
        for (index, lane) in lanes.iter().enumerate() {
            networks.start(lane.job, lane.previous.as_deref(), &state.x.slice_rows(2 * index..2 * index + 2))?;
        }
        let step = device.prepare(state.record(networks, cache, shortcuts)?)?;
        Ok(Self { networks, lanes, slots, state, step })
    }

    /// Sends steps until a lane ends, fails or parts. Returns the lanes that go on.
    pub fn run(mut self, outbox: &mut Outbox, times: &mut Times, slowdown: &mut Slowdown) -> Result<Vec<Lane<'a>>> {
        loop {
            let mut seconds = 0.0;
            let drawn = timed(&mut seconds, || self.advance())?;
            times.ar_s += seconds;
            let Lane { job, steps, .. } = &self.lanes[0];
            let work = self.networks.step.work(self.state.x.rows, job.prompt_len() + steps.start);
            if let Some(notice) = slowdown.after(&self.networks.device, drawn.steps, &work, seconds)? {
                for lanes in self.lanes.chunk_by(|a, b| a.job.index == b.job.index) {
                    // A job that is over says so again when it is sent its steps.
                    let _ = outbox(lanes[0].job, Update::Notice(notice.clone()));
                }
            }
            let mut changed = false;
            for (index, mut lane) in std::mem::take(&mut self.lanes).into_iter().enumerate() {
                let goes_on = self.send(index, &mut lane, &drawn, *times, outbox);
                changed |= !matches!(goes_on, Ok(true)) || lane.steps.is_empty();
                match goes_on {
                    Ok(true) if lane.steps.is_empty() => {
                        self.lanes.extend(Lane::all_at(lane.job, lane.steps.end, lane.previous));
                    }
                    Ok(true) => self.lanes.push(lane),
                    Ok(false) => {}
                    Err(error) => fail(lane.job, error, outbox),
                }
            }
            if changed {
                return Ok(self.lanes);
            }
        }
    }

    /// Queues as many steps as every lane has room for, then waits for the samplers and the rings.
    fn advance(&mut self) -> Result<Drawn> {
        let (device, State { samplers, forced, rings, .. }) = (&self.networks.device, &self.state);
        let steps = self.lanes.iter().map(|lane| lane.steps.len()).fold(self.slots, usize::min);
        for ahead in 0..steps {
            for (index, lane) in self.lanes.iter().enumerate() {
                if let Some(codes) = lane.job.forced.get(lane.steps.start + ahead) {
                    device.write(&forced.row(index), codes)?;
                }
            }
            self.step.run()?;
        }
        Ok(Drawn {
            steps,
            samplers: device.read(samplers)?,
            codes: device.read(&rings[0])?,
            mixed: device.read(&rings[1])?,
        })
    }

    /// Sends what lane `index` has drawn, and moves it on. Returns whether its song goes on.
    fn send(&self, index: usize, lane: &mut Lane, drawn: &Drawn, times: Times, outbox: &mut Outbox) -> Result<bool> {
        let (job, hidden, codebooks) = (lane.job, self.networks.hidden(), self.networks.codebooks());
        let Sampler { stopped_at, fault, .. } = drawn.samplers[index];
        match fault {
            Sampler::NONE => {}
            0 => return Err(non_finite("language model")),
            _ => return Err(non_finite("depth decoder")),
        }
        ensure!(
            stopped_at > 1,
            message!(
                Quality,
                format!("with seed {}, the model ended the song before its first frame; try another ", lane.seed()),
                Field::Seed,
                ", or ",
                Field::MinDuration
            )
        );
        for step in lane.steps.by_ref().take(drawn.steps).filter(|&step| step < stopped_at as usize) {
            if job.probe.trace {
                self.send_seams(job, step, outbox)?;
            }
            let slot = index * self.slots + step % self.slots;
            let codes = lane.previous.insert(drawn.codes[slot * codebooks..][..codebooks].to_vec()).clone();
            let mixed = drawn.mixed[slot * hidden..][..hidden].into();
            outbox(job, Update::Step { takes: lane.takes.clone(), codes, mixed })?;
        }
        let reason = match stopped_at {
            Sampler::NONE if lane.steps.start < job.steps() => return Ok(true),
            Sampler::NONE => StopReason::Duration,
            _ => StopReason::End,
        };
        outbox(job, Update::Ended { takes: lane.takes.clone(), reason, times }).map(|()| false)
    }

    /// A traced job is alone in its batch, and has one take.
    fn send_seams(&self, job: &Job, step: usize, outbox: &mut Outbox) -> Result<()> {
        let (device, State { logits, .. }) = (&self.networks.device, &self.state);
        let mut semantic: Vec<f32> = device.read(&logits[0])?;
        // A trace has the stop code first.
        semantic.chunks_mut(logits[0].cols).for_each(|row| row.rotate_right(1));
        outbox(job, Update::Seam { name: "semantic_logits", shape: vec![2, logits[0].cols], values: semantic })?;
        let depth = logits[1..].iter().map(|view| device.read(view)).collect::<Result<Vec<Vec<f32>>>>()?;
        outbox(
            job,
            Update::Seam { name: "depth_logits", shape: vec![depth.len(), 2, logits[1].cols], values: depth.concat() },
        )?;
        if step > 0 {
            let states = (0..logits.len()).map(|codebook| device.read(&self.state.state(codebook).row(0)));
            let values = states.collect::<Result<Vec<Vec<f32>>>>()?.concat();
            outbox(job, Update::Seam { name: "frame_hiddens", shape: vec![values.len()], values })?;
        }
        Ok(())
    }
}
