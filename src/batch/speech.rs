//! Speech in a batch.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::job::{Job, Maker, Outline};
use super::{Answers, Settings};
use crate::Options;
use crate::order::fields::{Object, in_job};
use crate::order::{SpeechOrder, events};
use crate::speech::{Event, Listener, Recipe, Report, Speaker, SpeechFiles};

impl Maker for Speaker {
    type Order = SpeechOrder;
    const NOUN: &str = "speech";

    fn load(settings: &Settings, options: &Options, answers: &Answers) -> Result<Self> {
        Self::load_with(&settings.package, options, |notice| answers.notice(notice))
    }

    fn about(&self) -> (&str, &str, String, u32) {
        (self.variant(), self.backend(), self.device(), self.sample_rate())
    }

    fn check(&self) -> Result<()> {
        self.check()
    }

    fn read(fields: Object, settings: &Settings) -> Result<SpeechOrder> {
        SpeechOrder::read(fields, &settings.voices, None)
    }

    /// The recipe has a hash of its own for the text and the voices.
    fn outline(_: &SpeechOrder) -> Outline<'_> {
        Outline { takes: 1, recipe: None, inputs: Value::Null }
    }

    fn beside(order: &SpeechOrder, audio: &Path) -> Vec<PathBuf> {
        [Recipe::path_for(audio)].into_iter().chain(subtitles(order, audio)).collect()
    }

    /// Speech that was begun goes on from its last piece.
    fn resume(&self, job: &mut Job<Self>, settings: &Settings) -> Result<()> {
        job.order.check(&self.prompter())?;
        let saved = Recipe::read(Recipe::path_for(&job.takes[0].audio)).ok();
        let Some(recipe) = saved.filter(|recipe| recipe.order_sha256() == Some(&job.hash)) else { return Ok(()) };
        let (is_asked, has_its_weights) = self.likeness(&recipe, &job.order.request)?;
        let is_whole = is_asked
            && (recipe.variant() == self.variant() || !settings.insists_on_variant)
            && recipe.is_finished()
            && job.files().all(|file| file.metadata().is_ok_and(|it| it.len() > 0));
        if is_whole || is_asked && has_its_weights {
            job.order.request = recipe.replay();
        }
        if is_whole && !has_its_weights {
            job.note_other_weights(recipe.variant());
        }
        job.takes[0].whole = is_whole.then(|| entry(job));
        Ok(())
    }

    /// The speaker draws only as many pieces at once as fit.
    fn fits(&self, _: &[Job<Self>], _: &Job<Self>) -> bool {
        true
    }

    fn make(&mut self, group: Vec<Job<Self>>) {
        let started = group.into_iter().filter_map(|job| job.start(|job| open(self, job)));
        let writers = started.map(|(job, files)| Writer { job, files: Some(files) });
        let mut batch = Vec::from_iter(writers.map(|writer| (writer.job.order.request.clone(), writer)));
        self.speak_batch(&mut batch);
    }
}

fn subtitles(order: &SpeechOrder, audio: &Path) -> Option<PathBuf> {
    order.subtitles.map(|kind| audio.with_extension(kind.extension()))
}

fn open(speaker: &Speaker, job: &Job<Speaker>) -> Result<SpeechFiles> {
    let (request, format) = (&job.order.request, job.common.format());
    let mut files = SpeechFiles::create(&job.takes[0].audio, format, speaker.signal(), request)?;
    files.mark(&job.hash);
    let tags = job.tags.as_ref().map(|given| request.tags(given, format)).transpose()?.flatten();
    tags.iter().try_for_each(|tags| files.set_tags(tags))?;
    subtitles(&job.order, &job.takes[0].audio).iter().try_for_each(|path| files.set_subtitles(path))?;
    Ok(files)
}

fn entry(job: &Job<Speaker>) -> Value {
    let (audio, text) = (job.takes[0].audio.clone(), |path: PathBuf| path.display().to_string());
    json!({
        "recipe": text(Recipe::path_for(&audio)), "audio": text(audio), "subtitles": subtitles(&job.order, &job.takes[0].audio).map(text),
        "seed": job.order.request.seed,
    })
}

struct Writer<'a> {
    job: Job<'a, Speaker>,
    /// None once it is over.
    files: Option<SpeechFiles>,
}

impl Listener for Writer<'_> {
    fn event(&mut self, event: Event) -> Result<()> {
        events::of_speech(&event, in_job).into_iter().for_each(|said| self.job.reply.say(said));
        self.files.iter_mut().try_for_each(|files| files.write(&event))?;
        (self.job.ensure_wanted)()
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        let files = self.files.take();
        let times = outcome.and_then(|report| {
            files.map(SpeechFiles::finish).transpose()?.iter().flatten().for_each(|it| self.job.reply.notice(it));
            self.job.takes[0].whole = Some(entry(&self.job));
            Ok(Some(json!(report.times)))
        });
        self.job.end(times);
    }
}
