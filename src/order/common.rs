//! The fields that every family's jobs have: the weights, and the file to write.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{self, Fault, Object};
use crate::audio::{Container, Cover, Format, SampleFormat, Tags};
use crate::{Precision, Recipe};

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
    /// Takes these fields out of a new job's.
    pub fn take(body: &mut Object) -> Result<Self> {
        let own = fields::object(Self::default());
        fields::read(&Object::from_iter(own.keys().filter_map(|name| body.remove_entry(name))))
    }

    /// The variant and the precision that it names, or else its recipe's, given the `variants` that there are.
    pub fn weights(&self, recipe: Option<&Recipe>, variants: &[String]) -> Result<(Option<String>, Option<Precision>)> {
        let unknown = || Fault::new("variant", format!("variant must be one of: {}", variants.join(", ")));
        ensure!(self.variant.iter().all(|name| variants.contains(name)), unknown());
        let variant = self.variant.as_ref().or(recipe.map(|recipe| &recipe.variant).filter(|it| variants.contains(it)));
        Ok((variant.cloned(), self.precision.map(Into::into).or(recipe.map(Recipe::arithmetic))))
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

    pub(crate) fn names(&self) -> Tags {
        let mut tags = Tags::default();
        tags.title = self.title.clone();
        tags.artist = self.artist.clone();
        tags.album = self.album.clone();
        tags
    }

    /// Those that a client has sent, checked.
    pub fn given_tags(&self) -> Result<Tags> {
        let read = |url: &Value| {
            let bytes = url.as_str().and_then(fields::data_url).and_then(Result::ok);
            Cover::new(&bytes.ok_or_else(|| Fault::new("cover", "send the cover as data:image/jpeg;base64,..."))?)
        };
        let mut tags = self.names();
        tags.cover = self.cover.as_ref().map(read).transpose()?;
        tags.validate().map(|()| tags)
    }

    /// The same on the user's own machine, where a cover may be a file. None if the audio is to have no tags.
    pub fn local_tags(&self) -> Result<Option<Tags>> {
        let file = self.cover.as_ref().and_then(Value::as_str).filter(|text| !text.starts_with("data:"));
        let mut tags = if file.is_some() { self.names() } else { self.given_tags()? };
        tags.cover = file.map(Cover::read).transpose()?.or(tags.cover);
        tags.validate()?;
        Ok((self.tags != Some(false)).then_some(tags))
    }

    /// Sets the kind of file by its name.
    pub fn name_file(&mut self, out: &std::path::Path) -> Result<()> {
        let is_bare = self.format == Some(Container::Pcm) && out.extension().is_some_and(|end| end == "pcm");
        let named = if is_bare { Container::Pcm } else { Container::of(out)? };
        let clash = || Fault::new("format", format!("{} is another kind of file than format says", out.display()));
        ensure!(*self.format.get_or_insert(named) == named, clash());
        Ok(())
    }
}
