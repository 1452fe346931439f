//! A line that has been read and checked, and what each family of models does with one.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3_message::message;
use m3_model::files::{create_folder, folder_of, sha256};
use serde_json::{Value, json};

use super::Settings;
use super::answers::{Answers, Reply};
use super::names::{self, resolved};
use crate::audio::Tags;
use crate::order::Common;
use crate::order::fields::{self, Fault, Object};
use crate::{Kind, Options, Recipe};

/// All that a batch must know of a family of models.
pub trait Maker: Sized {
    type Order;
    /// The start of a default name.
    const NOUN: &str;

    fn load(settings: &Settings, options: &Options, answers: &Answers) -> Result<Self>;

    /// The variant, the back end, the device and the sample rate.
    fn about(&self) -> (&str, &str, String, u32);

    /// Fails if the GPU is lost.
    fn check(&self) -> Result<()>;

    fn read(fields: Object, settings: &Settings) -> Result<Self::Order>;

    fn outline(order: &Self::Order) -> Outline<'_>;

    /// The files that go with some audio, and that no other line may have.
    fn beside(order: &Self::Order, audio: &Path) -> Vec<PathBuf>;

    /// Checks a job against the model, and takes up whatever an earlier run has left of it.
    fn resume(&self, job: &mut Job<Self>, settings: &Settings) -> Result<()>;

    /// Whether a job can join some others at no cost in memory that would slow them.
    fn fits(&self, group: &[Job<Self>], job: &Job<Self>) -> bool;

    /// Brings each job to its end.
    fn make(&mut self, group: Vec<Job<Self>>);
}

pub struct Outline<'a> {
    pub takes: usize,
    /// Its weights and its format come before the batch's.
    pub recipe: Option<&'a Recipe>,
    /// What the order has read from other files, so that a change to them is a change to the line.
    pub inputs: Value,
}

pub struct Job<'a, M: Maker> {
    pub reply: Reply<'a>,
    pub order: M::Order,
    pub common: Common,
    pub tags: Option<Tags>,
    /// What its recipes are known by.
    pub hash: String,
    pub takes: Vec<Take>,
    pub ensure_wanted: fn() -> Result<()>,
}

pub struct Take {
    pub audio: PathBuf,
    beside: Vec<PathBuf>,
    /// Its entry in the answer, once it is whole.
    pub whole: Option<Value>,
}

impl Take {
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.audio].into_iter().chain(&self.beside).map(PathBuf::as_path)
    }
}

/// The files that a line reads, and that an earlier line may make.
pub fn sources(fields: &Object) -> impl Iterator<Item = &Path> {
    let given = ["replay", "continue", "replace", "voice_ref"].into_iter().filter_map(|it| fields.get(it)?.as_str());
    given.filter(|text| !text.starts_with("data:")).map(Path::new)
}

impl<'a, M: Maker> Job<'a, M> {
    /// `name` ends the default name of its file.
    pub fn read(line: &Object, name: &str, reply: Reply<'a>, settings: &Settings) -> Result<Self> {
        let mut fields = line.clone();
        fields.remove("id");
        let out = fields::take_text(&mut fields, "out")?;
        let asked = names::hash_of(&fields);
        let mut common = Common::take(&mut fields)?;
        let order = M::read(fields, settings)?;
        let Outline { takes, recipe, inputs } = M::outline(&order);

        let default = || format!("{}-{name}.{}", M::NOUN, common.format().container.extension());
        let out = settings.folder.join(out.unwrap_or_else(default));
        common.name_file(&out)?;
        recipe.map_or(common.format(), |recipe| recipe.complete(common.format())).validate()?;
        let take = |audio: PathBuf| Take { beside: M::beside(&order, &audio), audio, whole: None };
        let takes = Vec::from_iter(names::of_takes(&out, takes).into_iter().map(take));
        let is_source = |file| sources(line).any(|source| resolved(source) == resolved(file));
        let in_place = "the line would replace the file that it starts from, and so could not run twice; change out";
        ensure!(!takes.iter().flat_map(Take::files).any(is_source), Fault::new("out", in_place));

        let tags = common.local_tags()?;
        let cover = tags.as_ref().and_then(|tags| tags.cover.as_ref()).map(|cover| sha256(cover.bytes()));
        let hash = sha256(json!([asked, common.format, inputs, cover, settings.is_demo]).to_string());
        Ok(Self { reply, order, common, tags, hash, takes, ensure_wanted: settings.ensure_wanted })
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.takes.iter().flat_map(Take::files)
    }

    /// For a job that is skipped although today's weights did not make it.
    pub fn note_other_weights(&mut self, variant: &str) {
        let other =
            format!("it is done, but with other weights (variant {variant}); delete its audio to make it again");
        self.reply.notice(&message!(Mismatch, other));
    }

    pub fn is_whole(&self) -> bool {
        self.takes.iter().all(|take| take.whole.is_some())
    }

    /// Opens its files. If that fails, the job is over.
    pub fn start<Files>(mut self, open: impl FnOnce(&mut Self) -> Result<Files>) -> Option<(Self, Files)> {
        self.reply.say(json!({"event": "start"}));
        let files = create_folder(folder_of(&self.takes[0].audio)).and_then(|()| open(&mut self));
        files.map_err(|error| self.reply.fail(&error, Kind::Output)).ok().map(|files| (self, files))
    }

    /// With the seconds of each stage, or with none if all was there already.
    pub fn end(&mut self, times: Result<Option<Value>>) {
        match times {
            Ok(times) => self.reply.done(self.takes.iter().filter_map(|take| take.whole.clone()).collect(), times),
            Err(error) => self.reply.fail(&error, Kind::Other),
        }
    }
}
