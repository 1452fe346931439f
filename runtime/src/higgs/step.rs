//! Drawing a row for several pieces at once. One run of one program is a whole step: the layers, the head, a draw for
//! each codebook, and the next input. Lanes have only the weights in common, so each draws what it would alone.
//!
//! A prompt's last token is not part of its pass: it is the input of row 0, so that every step is alike.

use anyhow::Result;
use m3_kernels::ops::{Increment, Linear, Normalize, Record, Sample, Sampler, Span, TopK};
use m3_kernels::{Prepared, Program, View, Workload};

use super::delay::Undelay;
use super::kv_cache::{KvCache, Seat};
use super::prompt::Token;
use super::report::{Probe, Trace};
use super::request::Request;
use super::talker::Talker;

/// At or below this temperature, the likeliest code is taken.
const COLD: f32 = 1e-5;

/// One draw of one piece.
pub struct Lane<'a> {
    request: &'a Request,
    pub piece: usize,
    /// The draws of this piece before this one.
    pub earlier_draws: u32,
    pub seat: Seat,
    /// Its part of the prompt, all but the last token of which is in the cache.
    pub tokens: Vec<Token>,
    /// Codes that take the place of the draws, from the first row on.
    pub given: &'a [u32],
    pub drawn: Undelay,
    /// Whether the model has given it a value that is not finite.
    pub has_fault: bool,
    /// The next step's input, as the last [`Step`] left it.
    input: Vec<f32>,
}

impl<'a> Lane<'a> {
    pub fn new(talker: &Talker, request: &'a Request, piece: usize, seat: Seat, tokens: Vec<Token>) -> Self {
        let (drawn, input) = (Undelay::new(talker.pattern), talker.embed(&tokens[tokens.len() - 1..]));
        Self { request, piece, earlier_draws: 0, seat, tokens, given: &[], drawn, has_fault: false, input }
    }

    /// The next draw of the same piece, whose prompt is still in the cache.
    pub fn again(self, talker: &Talker) -> Self {
        Self {
            earlier_draws: self.earlier_draws + 1,
            ..Self::new(talker, self.request, self.piece, self.seat, self.tokens)
        }
    }

    pub fn row(&self) -> usize {
        self.drawn.rows.len()
    }

    /// The rows that it is sure to need yet.
    fn rows_wanted(&self) -> usize {
        self.drawn.rows_wanted().min(self.request.max_rows - self.row())
    }

    pub fn is_over(&self) -> bool {
        self.has_fault || self.rows_wanted() == 0
    }

    fn sampling(&self) -> (TopK, u32) {
        let Request { temperature, top_k, top_p, .. } = *self.request;
        let (temperature, top_k) = match (temperature, top_k) {
            (..=COLD, _) => (1.0, 1),
            (temperature, 0) => (temperature, u32::MAX),
            given => given,
        };
        (TopK::Unguided { temperature, top_p }, top_k)
    }

    /// The op takes each codebook for a take, so their random numbers are told apart by the step's high bits. Those of
    /// a piece's draws are told apart by the seed's.
    fn sampler(&self, codebook: usize) -> Sampler {
        let seed = self.request.seed.wrapping_add(u64::from(self.earlier_draws) << 32);
        Sampler { step: (codebook << 24 | self.row()) as u32, ..Sampler::new(seed, self.sampling().1) }
    }
}

/// The program for one set of lanes. When that changes the next takes over, so that no row is computed for nothing.
pub struct Step<'a> {
    talker: &'a Talker,
    probe: Probe<'a>,
    program: Prepared,
    /// `[lanes, hidden]`: the input, and for a trace the output after the final norm.
    x: View,
    state: View,
    /// `[lanes, codebooks * choices]`: the logits, and what a probe adds to them.
    logits: View,
    script: Option<View>,
    /// `[lanes * codebooks, _]`
    samplers: View,
    /// `[lanes, codebooks]`
    forced: View,
    /// `[lanes, slots * codebooks]`: the last few rows.
    ring: View,
}

impl<'a> Step<'a> {
    pub fn new(talker: &'a Talker, cache: &KvCache, lanes: &[&mut Lane], probe: Probe<'a>) -> Result<Self> {
        let (device, codebooks, hidden) = (&talker.device, talker.pattern.codebooks, talker.config.hidden_size);
        // An end is followed by the rest of its frame, so a GPU can run that far ahead and waste no step.
        let slots = if device.backend().is_asynchronous() && !probe.trace { talker.pattern.lag() } else { 1 };
        let samplers = lanes.iter().flat_map(|lane| (0..codebooks).map(|codebook| lane.sampler(codebook)));
        let samplers = device.upload(&Vec::from_iter(samplers), Sampler::WORDS)?;
        let x = device.upload(&Vec::from_iter(lanes.iter().flat_map(|lane| &lane.input).copied()), hidden)?;
        let state = device.buffer(lanes.len(), hidden)?;
        let logits = device.buffer(lanes.len(), talker.head.matrix.outputs)?;
        let script = (!probe.script.is_empty()).then(|| device.buffer(lanes.len(), logits.cols)).transpose()?;
        let forced = device.upload(&vec![Sampler::NONE; lanes.len() * codebooks], codebooks)?;
        let codes = device.buffer(lanes.len(), codebooks)?;
        let ring = device.buffer(lanes.len(), slots * codebooks)?;

        let mut program = Program::new(Workload::Step);
        program.enter("LM");
        let spans = Vec::from_iter(lanes.iter().map(|lane| cache.span(lane.seat, lane.tokens.len() - 1 + lane.row())));
        let spans = cache.forward(talker, &mut program, &x, &spans)?;
        let norm = &talker.lm.norm;
        program.push(Linear { residual: script.clone(), ..Linear::new(&x, [&talker.head], &logits).norm(norm) });
        if probe.trace {
            program.push(Normalize { input: x.clone(), norm: norm.clone(), output: state.clone() });
        }
        for (index, lane) in lanes.iter().enumerate() {
            let by_codebook = |all: &View| all.row(index).reshape(codebooks, all.cols / codebooks);
            program.push(Sample {
                logits: by_codebook(&logits),
                top_k: lane.sampling().0,
                has_stop: false,
                codebook: lane.piece as u32,
                samplers: samplers.slice_rows(index * codebooks..(index + 1) * codebooks),
                forced: by_codebook(&forced),
                codes: by_codebook(&codes),
            });
        }
        let steps = samplers.col(Sampler::STEP);
        program.push(Record { input: codes.clone(), steps: steps.every(0, codebooks), ring: ring.clone() });
        program.push(talker.feedback(&codes, &x));
        program.push(Increment { counters: steps });
        program.push(Increment { counters: spans.col(Span::OWN_LEN) });
        Ok(Self { talker, probe, program: device.prepare(program)?, x, state, logits, script, samplers, forced, ring })
    }

    /// Draws as many rows as the ring holds and every lane needs. None of them may be over.
    pub fn advance(&mut self, lanes: &mut [&mut Lane], trace: &mut Trace) -> Result<()> {
        let (device, codebooks) = (&self.talker.device, self.talker.pattern.codebooks);
        let slots = self.ring.cols / codebooks;
        let rows = lanes.iter().map(|lane| lane.rows_wanted()).fold(slots, usize::min);
        for ahead in 0..rows {
            (0..).zip(&*lanes).try_for_each(|(index, lane)| self.steer(index, lane, lane.row() + ahead))?;
            self.program.run()?;
        }
        let samplers: Vec<Sampler> = device.read(&self.samplers)?;
        let rings: Vec<u32> = device.read(&self.ring)?;
        for ((lane, samplers), ring) in
            lanes.iter_mut().zip(samplers.chunks(codebooks)).zip(rings.chunks(self.ring.cols))
        {
            lane.has_fault = samplers.iter().any(|sampler| sampler.fault != Sampler::NONE);
            for row in lane.row()..lane.row() + rows {
                lane.drawn.push(&ring[row % slots * codebooks..][..codebooks]);
            }
        }
        if self.probe.trace {
            trace.states.extend(device.read::<f32>(&self.state)?);
            trace.logits.extend(device.read::<f32>(&self.logits)?);
            trace.rows.extend(rings);
        }
        Ok(())
    }

    /// Sets what overrules a lane's draw of a row.
    fn steer(&self, index: usize, lane: &Lane, row: usize) -> Result<()> {
        let Talker { device, pattern, .. } = self.talker;
        if let Some(codes) = lane.given.chunks(pattern.codebooks).nth(row) {
            device.write(&self.forced.row(index), codes)?;
        } else if row < pattern.codebooks {
            let codes = Vec::from_iter(pattern.forced(row).map(|code| code.unwrap_or(Sampler::NONE)));
            device.write(&self.forced.row(index), &codes)?;
        }
        let values = self.probe.script.get(row).or(self.probe.script.last());
        self.script.iter().zip(values).try_for_each(|(script, values)| device.write(&script.row(index), values))
    }

    /// Gives the lanes what they need to go on in another step.
    pub fn release(self, lanes: &mut [&mut Lane]) -> Result<()> {
        let inputs: Vec<f32> = self.talker.device.read(&self.x)?;
        lanes.iter_mut().zip(inputs.chunks(self.x.cols)).for_each(|(lane, input)| lane.input = input.into());
        Ok(())
    }
}
