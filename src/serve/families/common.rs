//! The fields that every family's jobs have: the weights, and the file to write.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Precision;
use crate::audio::{Container, Cover, Format, SampleFormat, Tags};
use crate::serve::error::Refusal;
use crate::serve::fields::{self, Object};
use crate::serve::job::Job;

/// In a job's folder.
pub const COVER_FILE: &str = "cover";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arithmetic {
    Fast,
    Exact,
}

impl From<Arithmetic> for Precision {
    fn from(name: Arithmetic) -> Self {
        if matches!(name, Arithmetic::Exact) { Self::Exact } else { Self::Fast }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Common {
    pub variant: Option<String>,
    pub precision: Option<Arithmetic>,
    pub format: Option<Container>,
    pub sample_format: Option<SampleFormat>,
    pub sample_rate: Option<u32>,
    pub normalize: Option<f32>,
    pub loudness: Option<f32>,
    pub true_peak: Option<f32>,
    pub title: Option<String>,
    pub artist: Option<String>,
    pub album: Option<String>,
    /// A client sends a data URL. A stored job has `true`, and the image in its folder.
    pub cover: Option<Value>,
    /// Whether the file has tags, which it does by default.
    pub tags: Option<bool>,
}

impl Common {
    pub fn of(job: &Job) -> Result<Self> {
        job.look(|state| fields::read(&state.record.request))
    }

    /// Takes these fields out of a new job's.
    pub fn take(body: &mut Object) -> Result<Self> {
        let own = fields::object(Self::default());
        fields::read(&Object::from_iter(own.keys().filter_map(|name| body.remove_entry(name))))
    }

    pub fn format(&self) -> Format {
        let mut format = Format::default();
        format.container = self.format.unwrap_or_default();
        format.samples = self.sample_format;
        format.sample_rate = self.sample_rate;
        format.normalize = self.normalize;
        format.loudness = self.loudness;
        format.true_peak = self.true_peak;
        format
    }

    fn names(&self) -> Tags {
        let mut tags = Tags::default();
        tags.title = self.title.clone();
        tags.artist = self.artist.clone();
        tags.album = self.album.clone();
        tags
    }

    /// Those that a client has sent, checked.
    pub fn given_tags(&self) -> Result<Tags> {
        let read = |url: &Value| {
            let data = url.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
            let bytes = data.and_then(|(_, data)| BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).ok());
            Cover::new(&bytes.ok_or_else(|| Refusal::field("cover", "send the cover as data:image/jpeg;base64,..."))?)
        };
        let mut tags = self.names();
        tags.cover = self.cover.as_ref().map(read).transpose()?;
        tags.validate().map(|()| tags)
    }

    /// Makes these the job's, as it is stored.
    pub fn keep(&mut self, tags: &Tags) {
        self.title = tags.title.clone();
        self.artist = tags.artist.clone();
        self.album = tags.album.clone();
        self.cover = tags.cover.as_ref().map(|_| true.into());
    }

    /// Those that a job was given, or none if its files are to have none.
    pub fn tags_of(job: &Job) -> Result<Option<Tags>> {
        let common = Self::of(job)?;
        if common.tags == Some(false) {
            return Ok(None);
        }
        let mut tags = common.names();
        if common.cover.is_some() {
            tags.cover = Some(Cover::new(&job.attachment(COVER_FILE)?.context("the job's cover is missing")?)?);
        }
        Ok(Some(tags))
    }
}
