//! Songs in a batch.

use std::path::{Path, PathBuf};

use anyhow::Result;
use m3_model::files::sha256_of_file;
use serde_json::{Value, json};

use super::job::{Job, Maker, Outline, Take};
use super::{Answers, Settings};
use crate::order::events::SongTeller;
use crate::order::fields::{Object, in_job};
use crate::order::{SongOrder, Source, difference, inherit_cover, song_files};
use crate::{Event, Listener, Model, Options, Recipe, Report, SongFiles};

impl Maker for Model {
    type Order = SongOrder;
    const NOUN: &str = "song";

    fn load(settings: &Settings, options: &Options, answers: &Answers) -> Result<Self> {
        Self::load_with(&settings.package, options, |notice| answers.notice(notice))
    }

    fn about(&self) -> (&str, &str, String, u32) {
        (self.variant(), self.backend(), self.device(), self.sample_rate())
    }

    fn check(&self) -> Result<()> {
        self.check()
    }

    fn read(fields: Object, _: &Settings) -> Result<SongOrder> {
        SongOrder::read(fields)
    }

    fn outline(SongOrder { request, source, .. }: &SongOrder) -> Outline<'_> {
        let recipe = source.as_ref().map(|source| &source.recipe);
        let inputs = json!([request.caption, request.lyrics, recipe.map(|recipe| (&recipe.codes, &recipe.settings))]);
        Outline { takes: request.takes, recipe, inputs }
    }

    fn beside(_: &SongOrder, audio: &Path) -> Vec<PathBuf> {
        vec![audio.with_extension("json")]
    }

    /// A song that was begun is made again from its seed, which gives the same song.
    fn resume(&self, job: &mut Job<Self>, settings: &Settings) -> Result<()> {
        let (Job { order: SongOrder { request, has_drawn_seed, .. }, takes, hash, .. }, mut other) = (&mut *job, None);
        for (number, take) in takes.iter_mut().enumerate() {
            let recipe = Recipe::read(take.audio.with_extension("json")).ok();
            let Some(recipe) = recipe.filter(|recipe| recipe.order_sha256.as_ref() == Some(hash)) else { continue };
            if *has_drawn_seed {
                request.seed = recipe.seed.wrapping_sub(number as u64);
            }
            let is_whole = (self.made(&recipe) || !settings.insists_on_variant)
                && sha256_of_file(&take.audio).is_ok_and(|hash| recipe.audio_sha256 == Some(hash))
                && (!request.lrc || take.audio.with_extension("lrc").exists());
            take.whole = is_whole.then(|| entry(&take.audio, &recipe, request.lrc));
            other = other.or((!self.made(&recipe)).then_some(recipe.variant));
        }
        if !job.is_whole() {
            // Later, it would fail all of a group.
            return self.ensure_fits(&job.order.request);
        }
        other.iter().for_each(|variant| job.note_other_weights(variant));
        Ok(())
    }

    fn fits(&self, group: &[Job<Self>], job: &Job<Self>) -> bool {
        let requests = || group.iter().map(|job| &job.order.request);
        let residency = |plan: Result<crate::Plan>| plan.ok()?.residency;
        let together = residency(self.plan_batch(requests().chain([&job.order.request])));
        together.is_some() && together == residency(self.plan_batch(requests()))
    }

    fn make(&mut self, group: Vec<Job<Self>>) {
        let started = group.into_iter().filter_map(|job| job.start(|job| open(self, job)));
        let writers = started.map(|(job, files)| Writer { job, files, teller: SongTeller::default() });
        let mut batch = Vec::from_iter(writers.map(|writer| (writer.job.order.request.clone(), writer)));
        self.generate_batch(&mut batch);
    }
}

/// The files of each take that is not whole yet.
fn open(model: &Model, job: &mut Job<Model>) -> Result<Vec<Option<SongFiles>>> {
    let Job { reply, order: SongOrder { request, source, .. }, common, tags, hash, takes, .. } = job;
    if let Some(Source { recipe, path, .. }) = source {
        let lost = tags.as_mut().and_then(|tags| inherit_cover(tags, recipe, path.as_deref()));
        difference(model, recipe).iter().chain(&lost).for_each(|notice| reply.notice(notice));
    }
    let open = |take: &Take| {
        let create = |format| SongFiles::for_batch(&take.audio, format, model.signal(), hash);
        song_files(common.format(), tags.as_ref(), request, source.as_ref(), create)
    };
    takes.iter().map(|take| take.whole.is_none().then(|| open(take)).transpose()).collect()
}

fn entry(audio: &Path, recipe: &Recipe, has_lrc: bool) -> Value {
    let beside = |extension| audio.with_extension(extension).display().to_string();
    json!({
        "audio": audio.display().to_string(), "recipe": beside("json"), "lrc": has_lrc.then(|| beside("lrc")),
        "seed": recipe.seed, "stop_reason": recipe.stop_reason,
    })
}

struct Writer<'a> {
    job: Job<'a, Model>,
    files: Vec<Option<SongFiles>>,
    teller: SongTeller,
}

impl Listener for Writer<'_> {
    fn event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Recipe { take, recipe } => self.files[take].iter_mut().try_for_each(|files| files.save(recipe)),
            Event::Audio { take, samples } => self.files[take].iter_mut().try_for_each(|files| files.write(samples)),
            Event::Finished { take, song } => {
                let Some(mut files) = self.files[take].take() else { return Ok(()) };
                files.finish_song(song)?.iter().chain(&song.messages).for_each(|notice| self.job.reply.notice(notice));
                let take = &mut self.job.takes[take];
                take.whole = Some(entry(&take.audio, &song.recipe, song.lyrics.is_some()));
                Ok(())
            }
            _ => {
                self.teller.tell(&event, in_job).into_iter().for_each(|said| self.job.reply.say(said));
                (self.job.ensure_wanted)()
            }
        }
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        // First, so that a full disk has its room back.
        self.files.clear();
        self.job.end(outcome.map(|report| Some(json!(report.times))));
    }
}
