//! Writing a take that Python holds, as the command line would have written it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3::audio::Signal;
use m3::order::json::{self, Fault, Object};
use m3::order::{FileOptions, Origin, Work};
use m3::session::{Part, Take};
use m3::speech::{self, Piece};
use m3::{Destination, Job, Kind, Recipe, TakeFiles};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::floats;
use crate::task::{Outbox, Task};

/// Samples that are encoded between two looks at whether the task is still wanted.
const CHUNK: usize = 1 << 16;

/// What a take keeps beside its samples. It is plain data, so that a take can be pickled.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    /// A song's; or of speech, the lines that were added to any `earlier_recipe`.
    recipe: String,
    earlier_recipe: String,
    /// The JSON of an [`Origin`], whose format and tags are the defaults.
    origin: Option<String>,
    lrc: Option<String>,
    /// Of speech, which alone has one.
    speed: Option<f32>,
    keep_voices: bool,
    pieces: Vec<Piece>,
}

impl Made {
    /// `lines` are those of the take's [`Part::Lines`].
    pub fn new(job: &Job, take: &Take, lines: String) -> Result<Self> {
        let mut made = Self {
            recipe: take.recipe.as_ref().map_or(lines, Recipe::to_json),
            origin: Some(serde_json::to_string(&job.origin)?),
            lrc: take.lrc.clone(),
            pieces: take.pieces.clone(),
            ..Self::default()
        };
        if let Work::Speech(request) = &job.work {
            made.speed = Some(request.speed);
            made.earlier_recipe = request.recipe().map(speech::Recipe::to_text).transpose()?.unwrap_or_default();
            made.keep_voices = request.keep_voices;
            for lines in [&mut made.recipe, &mut made.earlier_recipe].into_iter().filter(|_| !request.keep_voices) {
                let mut hidden = Vec::new();
                speech::hide_voices(lines.as_bytes(), &mut hidden, true)?;
                *lines = String::from_utf8(hidden)?;
            }
        }
        Ok(made)
    }

    fn save(
        self,
        path: &Path,
        (samples, sample_rate): (Vec<f32>, u32),
        mut keywords: Object,
        outbox: &Outbox,
    ) -> Result<()> {
        ensure!(samples.iter().all(|it| it.is_finite()), Fault::new("audio", "the audio holds NaN or infinity"));
        let mut take = Take { lrc: self.lrc, ..Take::default() };
        let (work, channels) = match self.speed {
            None => (Work::Song(take.recipe.insert(Recipe::from_json(&self.recipe)?).replay()), 2),
            Some(speed) => {
                let earlier =
                    (!self.earlier_recipe.is_empty()).then(|| speech::Recipe::from_text(&self.earlier_recipe));
                let mut request = earlier.transpose()?.map(|recipe| recipe.replay()).unwrap_or_default();
                request.speed = speed;
                request.keep_voices = self.keep_voices;
                (Work::Speech(request), 1)
            }
        };
        let mut file: FileOptions = json::take(&mut keywords)?;
        file.take_cover(&mut keywords)?;
        file.name_file(path)?;
        let origin: Option<Origin> = self.origin.as_deref().map(serde_json::from_str).transpose()?;
        let mut job = Job::new(work, origin.unwrap_or_default(), &file)?;
        job.has_headings = self.pieces.iter().any(|piece| piece.heading);
        let destination = Destination::new(job.work.family(), path, keywords.get("overwrite") == Some(&true.into()))?;
        let mut files = TakeFiles::create(destination, &job, Signal { sample_rate, channels })?;
        json::take_text(&mut keywords, "subtitles")?.map_or(Ok(()), |path| files.set_subtitles(path.as_ref()))?;

        let lines = (take.recipe.is_none() && !self.recipe.is_empty()).then_some(Part::Lines(&self.recipe));
        for part in samples.chunks(CHUNK).map(Part::Audio).chain(self.pieces.iter().map(Part::Piece)).chain(lines) {
            outbox.ensure_wanted()?;
            files.write(part)?;
        }
        files.write(Part::Finished(&take))?.iter().chain(&job.notices).for_each(|notice| outbox.notice(notice));
        Ok(())
    }
}

/// `made` is the JSON of a [`Made`], and `audio` its samples and their rate.
#[pyfunction]
pub fn save(path: PathBuf, made: String, audio: (Vec<u8>, u32), keywords: String) -> PyResult<Task> {
    Task::spawn(Kind::Output, move |outbox| {
        let made: Made = serde_json::from_str(&made)?;
        made.save(&path, (floats(&audio.0), audio.1), json::parse(keywords.as_bytes())?, outbox).map(|()| Value::Null)
    })
}
