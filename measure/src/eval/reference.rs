//! What the reference did, which variants are forced to and compared with. Saved, it lets a small machine score anyone's
//! files. `docs/dev/formats.md` describes the file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_api::{Adapter, Preset, Request, Settings};
use m3_model::Family;
use m3_runtime::music3::{Seam, Trace};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::table::Sizes;
use crate::material::Song;

const VERSION: u64 = 1;
/// The tensor that holds [`About`] as JSON, padded with spaces to whole words.
const ABOUT: &str = "m3_reference";
const CURE: &str = "make one with `m3-run eval --save-reference`";

pub struct Reference {
    pub about: About,
    /// Of each sample.
    pub traces: Vec<Trace>,
}

#[derive(Serialize, Deserialize)]
pub struct About {
    version: u64,
    pub sizes: Sizes,
    /// Of each component. Only a model with the same can be compared.
    pub configs: Vec<Value>,
    /// The flags that shaped it, as names and values.
    pub flags: Vec<(String, String)>,
    pub preset: Option<Preset>,
    pub samples: Samples,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Samples {
    Songs(Vec<SongSample>),
    Texts(Vec<TextSample>),
}

#[derive(Serialize, Deserialize)]
pub struct SongSample {
    caption: String,
    lyrics: String,
    literal_lyrics: bool,
    /// Those who get the file would lack them, so it is not written with any.
    #[serde(skip)]
    adapters: Vec<Adapter>,
    seed: u64,
    noise_seed: Option<u64>,
    /// Before any preset.
    settings: Settings,
    /// What the reference rendered with.
    pub hop_frames: usize,
}

#[derive(Serialize, Deserialize)]
pub struct TextSample {
    pub text: String,
    pub seed: u64,
    pub max_rows: usize,
    pub frames: usize,
}

impl About {
    pub fn new(sizes: Sizes, configs: Vec<Value>, flags: Vec<(String, String)>, samples: Samples) -> Self {
        Self { version: VERSION, sizes, configs, flags, preset: None, samples }
    }

    pub fn family(&self) -> Family {
        if matches!(self.samples, Samples::Songs(_)) { Family::Music3 } else { Family::Higgs }
    }
}

impl SongSample {
    pub fn of(request: Request, hop_frames: usize) -> Self {
        let Request { caption, lyrics, literal_lyrics, adapters, seed, noise_seed, settings, .. } = request;
        Self { caption, lyrics, literal_lyrics, adapters, seed, noise_seed, settings, hop_frames }
    }

    pub fn song(&self) -> Song {
        let mut request = Request::new(&self.caption, &self.lyrics);
        request.literal_lyrics = self.literal_lyrics;
        request.adapters = self.adapters.clone();
        request.seed = self.seed;
        request.noise_seed = self.noise_seed;
        request.settings = self.settings.clone();
        Song::of(request)
    }
}

impl Reference {
    pub fn read(path: &Path) -> Result<Self> {
        Trace::read(path).and_then(Self::from_trace).with_context(|| format!("cannot use {}", path.display()))
    }

    fn from_trace(Trace { mut seams }: Trace) -> Result<Self> {
        let about = seams.remove(ABOUT).with_context(|| format!("it is not a saved reference; {CURE}"))?;
        let about: Value = serde_json::from_slice(bytemuck::cast_slice(&about.words)).context("it is damaged")?;
        let version = &about["version"];
        ensure!(*version == VERSION, "its version is {version}, and this m3 reads version {VERSION}; update m3");
        let about: About = serde_json::from_value(about).context("it is damaged")?;
        let (count, drawn) = match &about.samples {
            Samples::Songs(songs) => (songs.len(), "codes"),
            Samples::Texts(texts) => (texts.len(), "rows"),
        };
        ensure!(count > 0, "it has no samples; {CURE}");
        let mut traces = Vec::from_iter((0..count).map(|_| Trace::default()));
        for (name, seam) in seams {
            let place = name
                .split_once('/')
                .and_then(|(sample, name)| Some((traces.get_mut(sample.parse::<usize>().ok()?)?, name)));
            let is_sound = match name.ends_with(drawn) {
                true => seam.integer,
                false => !seam.integer && seam.floats().iter().all(|value| value.is_finite()),
            };
            let (trace, name) =
                place.filter(|_| is_sound).with_context(|| format!("it is damaged at {name}; {CURE}"))?;
            trace.seams.insert(name.into(), seam);
        }
        ensure!(traces.iter().all(|trace| trace.seams.contains_key(drawn)), "it is damaged, and lacks {drawn}; {CURE}");
        Ok(Self { about, traces })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut json = serde_json::to_vec(&self.about)?;
        json.resize(json.len().next_multiple_of(4), b' ');
        let about = Seam { integer: true, shape: vec![json.len() / 4], words: bytemuck::pod_collect_to_vec(&json) };
        let samples = self.traces.iter().enumerate();
        let seams = samples
            .flat_map(|(sample, trace)| trace.seams.iter().map(move |(name, seam)| (format!("{sample}/{name}"), seam)));
        Trace::serialize(seams.chain([(ABOUT.into(), &about)]))
    }
}

/// Fails unless a variant's `trace` has each of the `names` in the reference's shape.
pub fn ensure_comparable<'a>(reference: &Trace, trace: &Trace, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    for name in names {
        let [expected, found] = [reference, trace].map(|trace| trace.seams.get(name).map(|seam| &seam.shape));
        ensure!(
            expected.is_some() && expected == found,
            "the reference's {name} does not have the variant's shape; {CURE}"
        );
    }
    Ok(())
}
