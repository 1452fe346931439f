//! Composing: the language model and the depth decoder turn a prompt into codes, and one mixed state for each frame.

mod audition;
mod batch;
mod follow;
mod heads;
mod kv_cache;
mod shortcuts;
mod slowdown;

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice::from_ref;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use m3_kernels::ops::{Embed, Lookup, Projection};
use m3_kernels::{Device, Program, Table, View, Workload};
use m3_message::Message;
use m3_model::{Component, Configs, Weights};
use m3_quant::Tensor;

pub use self::audition::Candidate;
use self::batch::{Batch, Lane};
use self::follow::Follower;
use self::heads::Watcher;
use self::kv_cache::KvCache;
use self::shortcuts::Shortcuts;
use self::slowdown::Slowdown;
use super::event::{Stage, Times, timed};
use super::forecast;
use super::job::Job;
use super::lrc::{Aligner, SyncedLyrics};
use super::prompt::Tokenizer;
use super::recipe::StopReason;
use crate::nn::Loader;
use crate::nn::condition::Mix;
use crate::nn::depth::Depth;
use crate::nn::overlay::Overlay;
use crate::nn::qwen3::Qwen3;

/// What the composer tells the renderer about a job. It crosses threads when the two run at once.
pub enum Update {
    Progress {
        stage: Stage,
        done: usize,
        total: usize,
    },
    /// The next step of some takes: several, while they share an opening.
    Step {
        takes: Range<usize>,
        codes: Vec<u32>,
        mixed: Arc<[f32]>,
    },
    Ended {
        takes: Range<usize>,
        reason: StopReason,
        /// What the batch has spent on prompts and on steps so far.
        times: Times,
    },
    /// Before any step of a song with a replaced span, each take's codes.
    Chosen(Vec<Candidate>),
    /// After a take has ended.
    Synced {
        take: usize,
        lyrics: SyncedLyrics,
    },
    Notice(Message),
    Failed(Error),
    /// One row of a tensor of the trace.
    Seam {
        name: &'static str,
        shape: Vec<usize>,
        values: Vec<f32>,
    },
}

/// Where updates go. An error means that the job is over, and the composer goes on without it.
pub type Outbox<'a> = dyn FnMut(&Job, Update) -> Result<()> + 'a;

/// Whether composing spends memory on speed. The samples are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Ample,
    /// No [`Shortcuts`], and short passes over the prompt.
    Tight,
}

impl Room {
    /// The tokens of one pass over a prompt.
    fn prompt_chunk(self) -> usize {
        if self == Self::Ample { 512 } else { 64 }
    }
}

struct Networks {
    device: Device,
    configs: Configs,
    lm: Qwen3,
    depth: Depth,
    mix: Mix,
    /// The head's rows for the codes, and its row for stop: all that sampling can choose.
    head: [Projection; 2],
    /// The embedding's rows for the codes. Its rows for text stay in their file.
    code_embedding: Table,
    text_embedding: Tensor,
    step: forecast::Step,
}

impl Networks {
    fn load(device: &Device, weights: &Weights, tokenizer: &Tokenizer, overlay: &Overlay) -> Result<Self> {
        let configs = weights.configs();
        let loader = |component| Loader::new(device, weights, component);
        let config = &configs.language_model;
        let codes = config.semantic_vocab_size;
        let lm = loader(Component::LanguageModel).with_overlay(overlay);
        let embedding = lm.tensor("model.embed_tokens.weight")?;
        let head = lm.tensor("lm_head.weight")?;
        let is_slim = head.shape()[0] == codes + 1;
        let (first_code, stop) = if is_slim { (0, codes) } else { (tokenizer.first_code, tokenizer.stop) };
        Ok(Self {
            device: device.clone(),
            configs: configs.clone(),
            lm: Qwen3::load(&lm.at("model"), config)?,
            depth: Depth::load(&loader(Component::DepthDecoder), &configs.depth_decoder)?,
            mix: Mix::load(&loader(Component::ConditionEncoder))?,
            head: [
                lm.projection("lm_head", head.slice_rows(first_code..first_code + codes))?,
                lm.projection("lm_head", head.slice_rows(stop..stop + 1))?,
            ],
            code_embedding: device.table(embedding.slice_rows(tokenizer.first_code..tokenizer.first_code + codes))?,
            text_embedding: embedding,
            step: forecast::Step::of(weights)?,
        })
    }

    fn hidden(&self) -> usize {
        self.configs.language_model.hidden_size
    }

    fn codebooks(&self) -> usize {
        self.configs.depth_decoder.num_codebooks
    }

    /// For each codebook, `[rows, codes]`. The first has a column for stop.
    fn logits(&self, rows: usize) -> Result<Vec<View>> {
        let codes = |codebook| match codebook {
            0 => self.configs.language_model.semantic_vocab_size + 1,
            _ => self.configs.depth_decoder.audio_vocab_size,
        };
        (0..self.codebooks()).map(|codebook| self.device.buffer(rows, codes(codebook))).collect()
    }

    fn embed_text(&self, ids: &[u32]) -> Vec<f32> {
        ids.iter().flat_map(|&id| self.text_embedding.slice_rows(id as usize..id as usize + 1).to_f32()).collect()
    }

    fn lookup(&self, codes: &View, codebook: usize) -> Lookup {
        match codebook {
            0 => Lookup { table: self.code_embedding.clone(), first_row: 0, indices: codes.col(0) },
            _ => self.depth.lookup(codebook, codes.col(codebook)),
        }
    }

    /// The depth decoder's token for one column of `codes`, `[rows, codebooks]`.
    fn embed_code(&self, codes: &View, codebook: usize, output: View) -> Embed {
        Embed { lookups: vec![self.lookup(codes, codebook)], scale: 1.0, output }
    }

    /// The language model's input after a step with these `codes`.
    fn feedback(&self, codes: &View, output: &View) -> Embed {
        let lookups = (0..codes.cols).map(|codebook| self.lookup(codes, codebook)).collect();
        Embed { lookups, scale: (codes.cols as f32).sqrt().recip(), output: output.clone() }
    }

    /// Fills `x` with the input of a step: the feedback of the step before, or for step 0 the prompt's last token.
    fn start(&self, job: &Job, previous: Option<&[u32]>, x: &View) -> Result<()> {
        let Some(codes) = previous else {
            let ids = &job.prompt.ids[0];
            return self.device.write(x, &self.embed_text(&ids[ids.len() - 1..]).repeat(x.rows));
        };
        let mut program = Program::new(Workload::Step);
        program.push(self.feedback(&self.device.upload(&codes.repeat(x.rows), codes.len())?, x));
        self.device.run_once(program)
    }
}

/// A take whose lyrics are to be synced.
#[derive(Default)]
struct Sung {
    codes: Vec<Vec<u32>>,
    ending: Option<StopReason>,
}

pub struct Composer {
    /// Its weights have these adapters, and so has its cache.
    pub overlay: Overlay,
    networks: Networks,
    /// The last batch's, for the start of a prompt that the next jobs may share.
    cache: Option<KvCache>,
}

impl Composer {
    pub fn load(device: &Device, weights: &Weights, tokenizer: &Tokenizer, overlay: &Overlay) -> Result<Self> {
        let codebooks = weights.configs().depth_decoder.num_codebooks;
        let most = m3_kernels::ops::MAX_TERMS;
        ensure!(codebooks <= most, "the model has {codebooks} codebooks; m3 runs up to {most}");
        Ok(Self {
            overlay: overlay.clone(),
            networks: Networks::load(device, weights, tokenizer, overlay)?,
            cache: None,
        })
    }

    /// Frees the last batch's KV cache, but for one prompt.
    pub fn shrink(&mut self) -> Result<()> {
        self.cache = self.cache.take().map(|cache| cache.prompt_only(&self.networks)).transpose()?;
        Ok(())
    }

    /// What the jobs, whose arithmetic is the same, need beside the weights. It leaves their KV cache in `self`.
    fn prepare(&mut self, jobs: &[Job], room: Room) -> Result<(&Networks, &mut KvCache, Option<Shortcuts>)> {
        let (stack, kv_type) = (&mut self.networks.lm.stack, jobs[0].arithmetic.kv_type);
        let earlier = self.cache.take().filter(|_| stack.kv_type == kv_type);
        stack.kv_type = kv_type;
        let shortcuts = if room == Room::Ample { Shortcuts::for_jobs(&self.networks, jobs)? } else { None };
        let cache = self.cache.insert(KvCache::new(&self.networks, jobs, earlier, room)?);
        Ok((&self.networks, cache, shortcuts))
    }

    /// Sends each take's steps and then its ending, or else its job's failure. An error is one that all jobs share.
    pub fn compose(&mut self, jobs: &[Job], room: Room, outbox: &mut Outbox) -> Result<()> {
        // By job and take.
        let mut songs: BTreeMap<[usize; 2], Sung> = BTreeMap::new();
        self.compose_codes(jobs, room, &mut |job, update| {
            match &update {
                _ if job.aligner.is_none() => {}
                Update::Step { takes, codes, .. } => {
                    takes.clone().for_each(|take| songs.entry([job.index, take]).or_default().codes.push(codes.clone()))
                }
                Update::Ended { takes, reason, .. } => {
                    takes.clone().for_each(|take| songs.entry([job.index, take]).or_default().ending = Some(*reason))
                }
                _ => {}
            }
            outbox(job, update)
        })?;
        for ([index, take], Sung { codes, ending }) in songs {
            let job = &jobs[index];
            let Some((aligner, ending)) = job.aligner.as_ref().zip(ending) else { continue };
            let progress = |done, total| outbox(job, Update::Progress { stage: Stage::Lyrics, done, total });
            let attention = self.attention(job, aligner, &codes, room, progress);
            let lyrics = attention.map(|attention| aligner.align(&attention, ending == StopReason::End, &job.geometry));
            let sent = lyrics.and_then(|lyrics| outbox(job, Update::Synced { take, lyrics }));
            sent.unwrap_or_else(|error| fail(job, error, outbox));
        }
        Ok(())
    }

    /// See [`Watcher::attention`].
    pub fn attention(
        &mut self,
        job: &Job,
        aligner: &Aligner,
        codes: &[Vec<u32>],
        room: Room,
        progress: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        self.cache = None;
        self.networks.lm.stack.kv_type = job.arithmetic.kv_type;
        Watcher::new(&self.networks, job, aligner, codes.len() - 1, room)?.attention(codes, progress)
    }

    /// Edits go first, in passes of their own. Whatever else there is to draw goes through the weights together.
    fn compose_codes(&mut self, jobs: &[Job], room: Room, outbox: &mut Outbox) -> Result<()> {
        let (mut times, mut together) = (Times::default(), Vec::new());
        for job in jobs {
            let audition = |audition| self.audition(job, &audition, room, &mut times, outbox);
            let chosen = job.audition().map(audition).transpose()?;
            for opening in job.openings().take_while(|_| job.ensure_wanted().is_ok()) {
                self.pass(&[opening], room, &mut times, &mut |job, update| match update {
                    Update::Ended { .. } => Ok(()),
                    update => outbox(job, update),
                })?;
            }
            together.extend(chosen.is_none().then(|| job.clone()));
            for (take, candidate) in chosen.into_iter().flatten().enumerate() {
                self.pass(&[job.with_codes(take, candidate.codes)], room, &mut times, outbox)?;
            }
        }
        if together.is_empty() { Ok(()) } else { self.pass(&together, room, &mut times, outbox) }
    }

    fn pass(&mut self, jobs: &[Job], room: Room, times: &mut Times, outbox: &mut Outbox) -> Result<()> {
        let mut lanes = Vec::new();
        let (networks, cache, shortcuts) = timed(&mut times.ar_s, || self.prepare(jobs, room))?;
        for job in jobs {
            let mut begin = || {
                cache.prefill(networks, job, outbox, &mut times.prefill_s)?;
                if !job.known().is_empty() {
                    Follower::new(networks, job, cache)?.run(outbox, &mut times.ar_s)?;
                }
                match job.known_ending() {
                    Some(reason) => outbox(job, Update::Ended { takes: job.takes.clone(), reason, times: *times })?,
                    None => lanes.extend(Lane::all_at(job, job.known().len(), job.known().last().cloned())),
                }
                Ok(())
            };
            begin().unwrap_or_else(|error| fail(job, error, outbox));
        }
        let mut slowdown = Slowdown::default();
        while !lanes.is_empty() {
            lanes = Batch::new(networks, cache, shortcuts.as_ref(), lanes)?.run(outbox, times, &mut slowdown)?;
        }
        Ok(())
    }

    /// Allocates and prepares the most that [`compose`](Self::compose) does, for a dry run to count.
    pub fn rehearse(mut self, jobs: &[Job], room: Room) -> Result<()> {
        let mut together = Vec::new();
        for job in jobs {
            job.audition().into_iter().chain(job.openings()).try_for_each(|part| self.rehearse_pass(&[part], room))?;
            match job.audition() {
                // Twice, as each take's cache takes over from the one before.
                Some(_) => job.takes.clone().take(2).try_for_each(|_| self.rehearse_pass(from_ref(job), room))?,
                None => together.push(job.clone()),
            }
        }
        if !together.is_empty() {
            self.rehearse_pass(&together, room)?;
        }
        self.cache = None;
        let mut synced = jobs.iter().filter_map(|job| Some((job, job.aligner.as_ref()?)));
        synced.try_for_each(|(job, aligner)| Watcher::new(&self.networks, job, aligner, job.steps(), room)?.rehearse())
    }

    fn rehearse_pass(&mut self, jobs: &[Job], room: Room) -> Result<()> {
        let ((networks, cache, shortcuts), mut lanes) = (self.prepare(jobs, room)?, Vec::new());
        for job in jobs {
            cache.prompt_pass(networks, job.prompt_len())?;
            if !job.known().is_empty() {
                Follower::new(networks, job, cache)?.rehearse()?;
            }
            if job.scored_steps.is_some_and(|steps| steps > 0) {
                Follower::judge(networks, job, cache)?.rehearse()?;
            }
            if job.known_ending().is_none() {
                lanes.extend(Lane::all_at(job, job.steps() - 1, None));
            }
        }
        if !lanes.is_empty() {
            Batch::new(networks, cache, shortcuts.as_ref(), lanes)?;
        }
        Ok(())
    }
}

fn fail(job: &Job, error: Error, outbox: &mut Outbox) {
    // If the error is that the job is over, nobody is left to tell.
    let _ = outbox(job, Update::Failed(error));
}
