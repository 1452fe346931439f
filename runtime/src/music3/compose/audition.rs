//! Replacing a span: candidates for it are drawn side by side, and ranked by how well the song goes on after each.

use anyhow::Result;

use super::follow::Follower;
use super::{Composer, Outbox, Room, Update, fail};
use crate::music3::event::{Stage, Times, timed};
use crate::music3::job::Job;

/// A whole song, with one candidate in its span.
#[derive(Clone)]
pub struct Candidate {
    pub seed: u64,
    pub codes: Vec<Vec<u32>>,
    /// See [`Song::log_likelihood`](crate::music3::Song::log_likelihood).
    pub log_likelihood: Option<f64>,
}

impl Composer {
    /// The best candidate for each of a job's takes, or none if the job has failed. `audition` is its
    /// [`Job::audition`].
    pub(super) fn audition(
        &mut self,
        job: &Job,
        audition: &Job,
        room: Room,
        times: &mut Times,
        outbox: &mut Outbox,
    ) -> Result<Vec<Candidate>> {
        let (span, mut songs) = (audition.known().len()..audition.steps(), vec![Vec::new(); audition.takes.len()]);
        let total = span.end + songs.len();
        self.pass(std::slice::from_ref(audition), room, times, &mut |job, update| match update {
            Update::Step { takes, codes, .. } => {
                songs[takes].iter_mut().for_each(|song| song.push(codes.clone()));
                outbox(job, Update::Progress { stage: Stage::Audition, done: songs[0].len(), total })
            }
            Update::Ended { .. } => Ok(()),
            update => outbox(job, update),
        })?;
        if songs.iter().any(|song| song.len() < span.end) {
            return Ok(Vec::new());
        }

        let sequel = &job.known()[span.end..][..audition.scored_steps.unwrap_or(0)];
        let cache = self.cache.as_ref().expect("a pass leaves its cache");
        let rank = || {
            let mut judge =
                (!sequel.is_empty()).then(|| Follower::judge(&self.networks, audition, cache)).transpose()?;
            let mut candidates = Vec::new();
            for (take, mut codes) in songs.into_iter().enumerate() {
                let score = |judge: &mut Follower| judge.log_likelihood(take, &codes, sequel);
                let log_likelihood = timed(&mut times.ar_s, || judge.as_mut().map(score).transpose())?;
                codes.extend_from_slice(&job.known()[span.end..]);
                candidates.push(Candidate { seed: job.request.seed_of(take), codes, log_likelihood });
                outbox(job, Update::Progress { stage: Stage::Audition, done: span.end + take + 1, total })?;
            }
            let score = |candidate: &Candidate| candidate.log_likelihood.unwrap_or(0.0);
            candidates.sort_by(|a, b| score(b).total_cmp(&score(a)));
            candidates.truncate(job.takes.len());
            outbox(job, Update::Chosen(candidates.clone())).map(|()| candidates)
        };
        Ok(rank().map_err(|error| fail(job, error, outbox)).unwrap_or_default())
    }
}
