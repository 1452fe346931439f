//! The options that songs and speech share. Their doc comments are also their help.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use m3_audio::{CEILINGS, Container, Cover, Format, LOUDNESS_LEVELS, PEAK_LEVELS, RATES, SampleFormat, Tags};
use schemars::{JsonSchema, Schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::json::Fault;
use crate::{Backend, DitArithmetic, KvType, Options, Precision};

const MAX_THREADS: usize = 1024;

/// How to load a model. What is given here holds for every order that does not say otherwise, and comes before a recipe.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The variant. By default a recipe's; else the last converted, or of a hub model the best that fits.
    #[schemars(extend("x-value" = "NAME"))]
    pub variant: Option<String>,
    /// auto takes CUDA, then another GPU through wgpu, then the CPU; the others never fall back.
    #[schemars(extend("default" = Backend::Auto))]
    pub backend: Option<Backend>,
    /// exact is the reference's f32 arithmetic, and much slower.
    #[schemars(extend("default" = Precision::Fast))]
    pub precision: Option<Precision>,
    /// int8 rotates the DiT's weights and activations and rounds them to 8 bits; auto takes it for a quantized DiT, where
    /// it is faster.
    #[schemars(extend("default" = DitArithmetic::Auto))]
    pub dit_arithmetic: Option<DitArithmetic>,
    /// The language model's KV cache; q8_0 takes half the memory.
    #[schemars(extend("default" = KvType::F16))]
    pub kv_type: Option<KvType>,
    /// CPU threads. By default there is one for each core.
    #[serde(deserialize_with = "threads")]
    #[schemars(range(min = 1, max = MAX_THREADS))]
    pub threads: Option<usize>,
    /// The GPU to use, as `m3-run devices` numbers those of its back end.
    #[schemars(extend("default" = 0))]
    pub device: Option<usize>,
    /// A second GPU, to render on while the first composes.
    pub flow_device: Option<usize>,
    /// The most memory to use on each device, such as 7.5GiB.
    #[serde(deserialize_with = "size")]
    #[schemars(extend("type" = ["integer", "string", "null"], "x-value" = "SIZE"))]
    pub memory_limit: Option<u64>,
    /// Fail rather than fetch weights from the hub.
    pub no_download: bool,
}

impl LoadOptions {
    /// With the default of all that is left out.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.variant = self.variant.clone();
        options.backend = self.backend.unwrap_or_default();
        options.precision = self.precision.unwrap_or_default();
        options.dit_arithmetic = self.dit_arithmetic.unwrap_or_default();
        options.kv_type = self.kv_type.unwrap_or_default();
        options.threads = self.threads;
        options.device = self.device;
        options.flow_device = self.flow_device;
        options.memory_limit = self.memory_limit;
        options.no_download = self.no_download;
        options
    }
}

/// Bytes, as in `du`: G and GiB are powers of 1024, and GB of 1000.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let binary = if text.to_lowercase().ends_with(['k', 'm', 'g', 't']) { "iB" } else { "" };
    let size = format!("{text}{binary}").parse::<ByteSize>().ok().filter(|size| (1000..1 << 60).contains(&size.0));
    size.map(|size| size.0).ok_or("give a size with its unit, such as 8GiB or 7500MB")
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let parse = |size: Value| parse_size(&size.as_str().map_or_else(|| size.to_string(), Into::into));
    Option::deserialize(deserializer)?.map(parse).transpose().map_err(D::Error::custom)
}

fn threads<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    match Option::deserialize(deserializer)? {
        Some(count) if !(1..=MAX_THREADS).contains(&count) => Err(D::Error::custom(format!("give 1 to {MAX_THREADS}"))),
        count => Ok(count),
    }
}

/// The weights that one order asks for. A session that holds others swaps them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct WeightOptions {
    /// One of the package's variants.
    pub variant: Option<String>,
    /// exact is the reference's f32 arithmetic, and much slower.
    pub precision: Option<Precision>,
}

/// A file's kind, level and tags. What is left out is as in the recipe or the file that it starts from.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileOptions {
    /// The kind of file.
    #[schemars(extend("default" = Container::Wav))]
    pub format: Option<Container>,
    /// The samples of a WAV or FLAC file. By default they are the source's, or s16.
    pub sample_format: Option<SampleFormat>,
    /// Resample to this rate, such as 48000.
    #[schemars(range(min = RATES[0], max = RATES[RATES.len() - 1]), extend("x-value" = "HZ"))]
    pub sample_rate: Option<u32>,
    /// The loudness in LUFS, such as -14 for streaming services.
    #[schemars(transform = within(LOUDNESS_LEVELS), extend("x-value" = "LUFS"))]
    pub loudness: Option<f32>,
    /// With `loudness`, a limiter keeps the true peak under this level, in dBTP.
    #[schemars(transform = within(CEILINGS), extend("default" = -1, "x-value" = "DB"))]
    pub true_peak: Option<f32>,
    /// Scale the audio so that its highest sample is at this level, in dBFS. This is not loudness.
    #[schemars(transform = within(PEAK_LEVELS), extend("x-value" = "DB"))]
    pub normalize: Option<f32>,
    /// The title in the file's tags.
    #[schemars(length(max = Tags::MAX_CHARACTERS))]
    pub title: Option<String>,
    /// The artist in the file's tags.
    #[schemars(length(max = Tags::MAX_CHARACTERS))]
    pub artist: Option<String>,
    /// The album in the file's tags.
    #[schemars(length(max = Tags::MAX_CHARACTERS))]
    pub album: Option<String>,
    /// Any other tags, each as KEY=VALUE, such as genre=Folk. A key may come several times; an empty value removes it.
    #[schemars(extend("x-value" = "KEY=VALUE"))]
    pub tag: Option<Vec<String>>,
    /// Each front end has its own way to send one.
    #[serde(skip)]
    pub cover: Option<Cover>,
    /// False writes no tags at all, not even the lyrics and the note that a model made it.
    #[schemars(extend("default" = true))]
    pub tags: Option<bool>,
}

fn within(range: RangeInclusive<f32>) -> impl FnMut(&mut Schema) {
    move |schema| {
        schema.insert("minimum".into(), (*range.start()).into());
        schema.insert("maximum".into(), (*range.end()).into());
    }
}

impl FileOptions {
    /// As far as it was given. It is not checked yet.
    pub fn given_format(&self) -> Format {
        let mut format = Format::default();
        format.container = self.format.unwrap_or_default();
        format.samples = self.sample_format;
        format.sample_rate = self.sample_rate;
        format.normalize = self.normalize;
        format.loudness = self.loudness;
        format.true_peak = self.true_peak;
        format
    }

    /// Those that were given, checked. None if the file is to have none at all.
    pub fn given_tags(&self) -> Result<Option<Tags>> {
        let mut tags = Tags::named(self.title.clone(), self.artist.clone(), self.album.clone());
        tags.cover = self.cover.clone();
        self.tag.iter().flatten().try_for_each(|pair| tags.add(pair))?;
        tags.validate()?;
        Ok((self.tags != Some(false)).then_some(tags))
    }

    /// Sets the kind of file by its name.
    pub fn name_file(&mut self, out: &Path) -> Result<()> {
        let is_bare = self.format == Some(Container::Pcm) && out.extension().is_some_and(|end| end == "pcm");
        let named = if is_bare { Container::Pcm } else { Container::of(out)? };
        let clash = || Fault::new("format", format!("{} is another kind of file than format says", out.display()));
        ensure!(*self.format.get_or_insert(named) == named, clash());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_units() {
        let sizes = ["8GiB", "7.5 gib", "8G", "8GB", "512MiB", "1048576"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [8 << 30, 15 << 29, 8 << 30, 8_000_000_000, 512 << 20, 1 << 20]);
        assert!(["8", "-1G", "8,5GB", "GiB", "8GiBs", "1e30"].iter().all(|text| parse_size(text).is_err()));
    }
}
