//! A line that has been read and checked, and its files while it is made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3_api::audio::Signal;
use m3_api::order::Work;
use m3_api::order::json::{self, Fault, Object, in_job};
use m3_api::session::{Event, Listener, Package, Part, Summary, answers};
use m3_api::{Destination, Family, Job, Kind, Order, TakeFiles};
use m3_files::{create_folder, folder_of, resolved, sha256};
use serde_json::{Value, json};

use super::Settings;
use super::answers::Reply;
use crate::interrupt::stop_if_interrupted;

pub struct Task<'a> {
    pub reply: Reply<'a>,
    pub job: Job,
    pub takes: Vec<Take>,
    settings: &'a Settings,
}

pub struct Take {
    /// The audio, the recipe, and any lyrics or subtitles. No other line may have them.
    pub files: Vec<PathBuf>,
    /// While it is made.
    open: Option<TakeFiles>,
    /// Its entry in the answer, once it is whole.
    whole: Option<Value>,
}

/// The files that a line reads, and that an earlier line may make.
pub fn sources(fields: &Object) -> impl Iterator<Item = &Path> {
    let given = ["replay", "continue", "replace", "voice_ref"].into_iter().filter_map(|it| fields.get(it)?.as_str());
    given.filter(|text| !text.starts_with("data:")).map(Path::new)
}

impl<'a> Task<'a> {
    /// `name` ends the default name of its file.
    pub fn read(
        line: &Object,
        name: &str,
        reply: Reply<'a>,
        package: &Package,
        settings: &'a Settings,
    ) -> Result<Self> {
        let mut fields = line.clone();
        fields.remove("id");
        let out = json::take_text(&mut fields, "out")?;
        let asked = hash_of(&fields);
        let mut order = Order::read(package.family, fields, &settings.voices)?;
        let noun = if package.family == Family::Music3 { "song" } else { "speech" };
        let default = || format!("{noun}-{name}.{}", order.file.format.unwrap_or_default().extension());
        let out = settings.folder.join(out.unwrap_or_else(default));
        order.file.name_file(&out)?;
        let cover = order.file.given_tags()?.and_then(|tags| tags.cover).map(|cover| cover.sha256());
        let mut job = package.resolve(order)?;

        // What the line has read from other files, so that a change to them is a change to the line. The recipe of speech
        // has a hash of its own for the text and the voices.
        let source = job.source.as_ref().map(|source| (&source.recipe.codes, &source.recipe.settings));
        let inputs = if let Work::Song(request) = &job.work {
            json!([request.caption, request.lyrics, source])
        } else {
            Value::Null
        };
        job.order_sha256 =
            Some(sha256(json!([asked, job.format.container, inputs, cover, package.is_demo()]).to_string()));

        let take = |audio: PathBuf| Take { files: TakeFiles::names(&job, &audio), open: None, whole: None };
        let takes = of_takes(&out, job.work.seeds().len()).into_iter().map(take).collect();
        let task = Self { reply, job, takes, settings };
        let is_source = |file| sources(line).any(|source| resolved(source) == resolved(file));
        let in_place = "the line would replace the file that it starts from, and so could not run twice; change out";
        ensure!(!task.files().any(is_source), Fault::new("out", in_place));
        Ok(task)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.takes.iter().flat_map(|take| &take.files).map(PathBuf::as_path)
    }

    pub fn set_whole(&mut self, take: usize, seed: u64, stop_reason: &str) {
        let take = &mut self.takes[take];
        let name = |index: usize| take.files.get(index).map(|file| file.display().to_string());
        take.whole = Some(match self.job.work {
            Work::Song(_) => {
                json!({"audio": name(0), "recipe": name(1), "lrc": name(2), "seed": seed, "stop_reason": stop_reason})
            }
            Work::Speech(_) => json!({"audio": name(0), "recipe": name(1), "subtitles": name(2), "seed": seed}),
        });
    }

    pub fn is_whole(&self) -> bool {
        self.takes.iter().all(|take| take.whole.is_some())
    }

    /// Opens the files of each take that is not whole yet. If that fails, the task is over.
    pub fn start(mut self, signal: Signal) -> Option<(Job, Self)> {
        self.reply.say(json!({"event": "start"}));
        let opened = self.takes.iter_mut().filter(|take| take.whole.is_none()).try_for_each(|take| {
            create_folder(folder_of(&take.files[0]))?;
            let destination = Destination::new(self.job.work.family(), &take.files[0], self.settings.overwrite)?;
            take.open = Some(TakeFiles::create(destination, &self.job, signal)?);
            Ok(())
        });
        opened.map_err(|error| self.reply.fail(&error, Kind::Output)).ok().map(|()| (self.job.clone(), self))
    }

    /// With the seconds of each stage, or with none if all was there already.
    pub fn end(&mut self, times: Option<Value>) {
        self.reply.done(self.takes.iter().filter_map(|take| take.whole.clone()).collect(), times);
    }
}

impl Listener for Task<'_> {
    fn event(&mut self, event: Event) -> Result<()> {
        if let Some(answer) = answers::event(event, in_job) {
            self.reply.say(answer);
            return stop_if_interrupted();
        }
        let Event::Take(number, part) = event else { return Ok(()) };
        let Some(files) = &mut self.takes[number].open else { return Ok(()) };
        let notices = files.write(part)?;
        if let Part::Finished(take) = part {
            notices.iter().chain(&take.warnings).for_each(|notice| self.reply.notice(notice));
            self.set_whole(number, take.seed, take.stop_reason);
        }
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Summary>) {
        // First, so that a full disk has its room back.
        for take in &mut self.takes {
            take.open = None;
        }
        match outcome {
            Ok(summary) => self.end(Some(summary.times)),
            Err(error) => self.reply.fail(&error, Kind::Other),
        }
    }
}

/// Of the fields that say something, in any order.
pub fn hash_of(fields: &Object) -> String {
    let given = BTreeMap::from_iter(fields.iter().filter(|(_, value)| !value.is_null()));
    sha256(serde_json::to_vec(&given).expect("it came from JSON"))
}

/// `song.wav` for one take, and `song_01.wav`, `song_02.wav`, ... for several.
fn of_takes(out: &Path, takes: usize) -> Vec<PathBuf> {
    let (stem, extension) = (out.file_stem().unwrap_or_default(), out.extension().unwrap_or_default());
    let numbered = |take| out.with_file_name(format!("{}_{take:02}.{}", stem.display(), extension.display()));
    if takes == 1 { vec![out.into()] } else { (1..=takes).map(numbered).collect() }
}
