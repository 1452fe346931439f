//! Speaking the pieces of some requests together. A lane that comes free goes to the request that has the fewest.

use std::time::Instant;

use anyhow::{Error, Result, ensure};
use m3_message::Message;

use super::codec::Decoder;
use super::kv_cache::{KvCache, Seat};
use super::reading::Reading;
use super::report::{Guarded, Listener, Probe, Trace};
use super::step::{Lane, Step};
use super::talker::{CHUNK, Talker};
use crate::memory::off_host;
use crate::nn::{non_finite, timed};

pub struct Member<'a> {
    pub reading: Reading<'a>,
    pub listener: Guarded<'a>,
    lanes: Vec<Lane<'a>>,
}

impl<'a> Member<'a> {
    pub fn new(reading: Reading<'a>, listener: Guarded<'a>) -> Self {
        Self { reading, listener, lanes: Vec::new() }
    }

    /// Runs the prompt of its next piece, and gives that a lane.
    fn begin(&mut self, talker: &Talker, cache: &mut KvCache, seat: Seat, kept: usize) -> Result<()> {
        let Self { reading, listener, lanes } = self;
        let (piece, voice) = reading.next().expect("a next piece");
        let tokens = reading.begin(&voice, kept)?;
        while timed(&mut reading.report.times.prefill_s, || cache.prefill_voice(talker, seat, &voice))? {
            reading.progress(0, listener)?;
        }
        for (done, tokens) in (0..).step_by(CHUNK).zip(tokens[..tokens.len() - 1].chunks(CHUNK)) {
            timed(&mut reading.report.times.prefill_s, || cache.prefill(talker, tokens, cache.span(seat, done)))?;
            reading.progress(0, listener)?;
        }
        let mut lane = Lane::new(talker, reading.request, piece, seat, tokens);
        lane.earlier_draws = reading.earlier_draws(piece);
        lanes.push(lane);
        Ok(())
    }

    /// Tells of the rows that were just drawn.
    fn follow(&mut self, decoder: &Decoder) -> Result<()> {
        for lane in &self.lanes {
            ensure!(!lane.has_fault, non_finite("language model"));
            if !lane.is_over() {
                self.reading.follow(lane, decoder, &mut self.listener)?;
            }
        }
        self.reading.progress(self.lanes.first().map_or(0, Lane::row), &mut self.listener)
    }

    /// Frees or restarts the lanes that are over, and plays what can be.
    fn settle(&mut self, talker: &Talker, decoder: &Decoder) -> Result<()> {
        for lane in std::mem::take(&mut self.lanes) {
            if !lane.is_over() {
                self.lanes.push(lane);
            } else if self.reading.judge(&lane, decoder, &mut self.listener)? {
                self.lanes.push(lane.again(talker));
            }
        }
        self.reading.deliver(decoder, &mut self.listener)
    }
}

pub struct Batch<'a, 'e> {
    pub talker: &'e Talker,
    pub decoder: &'e Decoder,
    pub cache: &'e mut KvCache,
    pub probe: Probe<'a>,
    pub members: Vec<Member<'a>>,
}

impl<'a> Batch<'a, '_> {
    /// Gives each member its outcome.
    pub fn run(mut self) {
        let (talker, decoder) = (self.talker, self.decoder);
        while !self.members.is_empty() {
            self.drop_failures(|member| member.settle(talker, decoder));
            for Member { mut reading, mut listener, .. } in
                self.members.extract_if(.., |member| member.reading.is_done())
            {
                reading.report.peak_bytes = talker.device.peak_bytes();
                reading.report.peak_device_bytes = off_host(&talker.device, reading.report.peak_bytes);
                let outcome = reading.finish(&mut listener);
                listener.outcome(outcome);
            }
            while let Some((index, seat, kept)) = self.next_seat() {
                if let Err(error) = self.members[index].begin(talker, self.cache, seat, kept) {
                    self.members.remove(index).listener.outcome(Err(error));
                }
            }
            if let Err(error) = self.draw() {
                return fail_all(self.members, error);
            }
        }
    }

    fn drop_failures(&mut self, mut work: impl FnMut(&mut Member<'a>) -> Result<()>) {
        self.members.retain_mut(|member| work(member).map_err(|error| member.listener.outcome(Err(error))).is_ok());
    }

    /// The member whose next piece can begin, its seat, and how much of its voice is there.
    fn next_seat(&mut self) -> Option<(usize, Seat, usize)> {
        let taken = Vec::from_iter(self.members.iter().flat_map(|member| &member.lanes).map(|lane| lane.seat));
        let mut order = Vec::from_iter(self.members.iter().enumerate());
        order.sort_by_key(|(_, member)| member.lanes.len());
        order.into_iter().find_map(|(index, member)| {
            self.cache.seat(&member.reading.next()?.1, &taken).map(|(seat, kept)| (index, seat, kept))
        })
    }

    fn lanes(&mut self) -> Vec<&mut Lane<'a>> {
        self.members.iter_mut().flat_map(|member| &mut member.lanes).collect()
    }

    /// Draws rows until the set of lanes has to change.
    fn draw(&mut self) -> Result<()> {
        if self.lanes().is_empty() {
            return Ok(());
        }
        let lanes = Vec::from_iter(self.members.iter_mut().flat_map(|member| &mut member.lanes));
        let (mut step, decoder) = (Step::new(self.talker, self.cache, &lanes, self.probe)?, self.decoder);
        let blocked = |members: &[Member]| members.iter().filter(|member| member.reading.next().is_none()).count();
        let (mut trace, were_blocked) = (Trace::default(), blocked(&self.members));
        let mut outcomes = loop {
            let started = Instant::now();
            step.advance(&mut self.lanes(), &mut trace)?;
            let seconds = started.elapsed().as_secs_f64();
            let outcomes = Vec::from_iter(self.members.iter_mut().map(|member| {
                member.reading.report.times.ar_s += if member.lanes.is_empty() { 0.0 } else { seconds };
                member.follow(decoder)
            }));
            let is_any_over = self.lanes().iter().any(|lane| lane.is_over());
            if is_any_over || outcomes.iter().any(Result::is_err) || blocked(&self.members) < were_blocked {
                break outcomes.into_iter();
            }
        };
        let released = step.release(&mut self.lanes());
        self.members[0].reading.report.trace.extend(trace);
        self.drop_failures(|_| outcomes.next().expect("an outcome for each member"));
        released
    }
}

/// For a failure that is no one request's.
pub fn fail_all(members: Vec<Member>, error: Error) {
    let mut members = members.into_iter();
    let first = members.next();
    for mut member in members {
        member.listener.outcome(Err(Message::copy_of(&error)));
    }
    first.into_iter().zip([error]).for_each(|(mut member, error)| member.listener.outcome(Err(error)));
}
