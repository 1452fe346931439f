//! Writing a take that Python holds, as the command line would have written it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3::audio::Signal;
use m3::order::fields::{self, Fault};
use m3::order::{Common, Source, inherit_cover, song_files};
use m3::speech::{self, Piece, SpeechFiles};
use m3::{Kind, Message, Recipe, SongFiles};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::floats;
use crate::task::{Outbox, Task};

/// Samples that are encoded between two looks at whether the task is still wanted.
const CHUNK: usize = 1 << 16;

/// What a take keeps beside its samples. It is plain data, so that a take can be pickled.
#[derive(Serialize, Deserialize)]
pub struct MadeSong {
    pub recipe: String,
    pub lrc: Option<String>,
    /// The JSON of any [`Source`], whose format and tags are the defaults.
    pub source: String,
}

#[derive(Serialize, Deserialize)]
pub struct MadeSpeech {
    pub recipe: String,
    pub speed: f32,
    pub pieces: Vec<Piece>,
}

struct Saving<'a> {
    path: &'a Path,
    common: Common,
    samples: &'a [f32],
    sample_rate: u32,
    outbox: &'a Outbox,
}

impl Saving<'_> {
    fn write(&self, mut write: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.samples.chunks(CHUNK).try_for_each(|chunk| self.outbox.ensure_wanted().and_then(|()| write(chunk)))
    }

    fn song(&self, made: MadeSong) -> Result<Vec<Message>> {
        let recipe = Recipe::from_json(&made.recipe)?;
        let source: Option<Source> = serde_json::from_str(&made.source)?;
        let create =
            |format| SongFiles::create(self.path, format, Signal { sample_rate: self.sample_rate, channels: 2 });
        let mut tags = self.common.local_tags()?;
        let lost = tags
            .as_mut()
            .zip(source.as_ref())
            .and_then(|(tags, it)| inherit_cover(tags, &it.recipe, it.path.as_deref()));
        let mut files = song_files(self.common.format(), tags.as_ref(), &recipe.replay(), source.as_ref(), create)?;
        self.write(|samples| files.write(samples))?;
        Ok(lost.into_iter().chain(files.finish_with(&recipe, made.lrc)?).collect())
    }

    fn speech(&self, made: MadeSpeech, subtitles: Option<String>) -> Result<Vec<Message>> {
        let (mut request, format) = (speech::Request::new(""), self.common.format());
        request.speed = made.speed;
        let tags = self.common.local_tags()?.map(|given| request.tags(&given, format)).transpose()?.flatten();
        let signal = Signal { sample_rate: self.sample_rate, channels: 1 };
        let mut files = SpeechFiles::create(self.path, format, signal, &request)?;
        tags.iter().try_for_each(|tags| files.set_tags(tags))?;
        subtitles.iter().try_for_each(|path| files.set_subtitles(path))?;
        self.write(|samples| files.write(&speech::Event::Audio(samples)))?;
        made.pieces.iter().try_for_each(|piece| files.write(&speech::Event::Piece(piece)))?;
        files.write(&speech::Event::Recipe(&made.recipe))?;
        files.finish()
    }
}

/// `made` is the JSON of a [`MadeSong`] or, if it `speaks`, of a [`MadeSpeech`].
#[pyfunction]
pub fn save(speaks: bool, path: PathBuf, made: String, audio: (Vec<u8>, u32), keywords: String) -> PyResult<Task> {
    Task::spawn(Kind::Output, move |outbox| {
        let (samples, sample_rate) = (floats(&audio.0), audio.1);
        ensure!(
            samples.iter().all(|sample| sample.is_finite()),
            Fault::new("audio", "the audio holds NaN or infinity")
        );
        let mut keywords = fields::parse(keywords.as_bytes())?;
        let mut common = Common::take(&mut keywords)?;
        common.name_file(&path)?;
        let saving = Saving { path: &path, common, samples: &samples, sample_rate, outbox };
        let notices = match speaks {
            true => saving.speech(serde_json::from_str(&made)?, fields::take_text(&mut keywords, "subtitles")?)?,
            false => saving.song(serde_json::from_str(&made)?)?,
        };
        notices.iter().for_each(|notice| outbox.notice(notice));
        Ok(Value::Null)
    })
}
