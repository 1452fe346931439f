//! From an order to a job, by one rule: what was asked for comes first, then the recipe, and then the default.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use m3_audio::{Format, Tags};
use m3_files::folder_of;
use m3_runtime::higgs::{self as speech, SubtitleFormat};

use super::json::Fault;
use super::{Content, Edit, FileOptions, LoadOptions, Order, Origin, SongOrder, Source, SpeechOrder};
use crate::{Adapter, Family, Field, Message, Options, Request, Start, SyncedLyrics, message};

/// An order with every value decided and checked, as far as that can be without a model.
#[derive(Clone)]
#[non_exhaustive]
pub struct Job {
    /// What the model is to do.
    pub work: Work,
    /// The model to do it. Only jobs that agree on its variant and arithmetic can run together.
    pub options: Options,
    /// The song that it starts from.
    pub source: Option<Source>,
    /// What the file of that song or speech passes on.
    pub origin: Origin,
    /// Of its files.
    pub format: Format,
    /// None if its files have none.
    pub tags: Option<Tags>,
    /// Whether it is speech with headings, which become chapters if its files have tags.
    pub has_headings: bool,
    /// Any to write beside the audio.
    pub subtitles: Option<SubtitleFormat>,
    /// For its recipes to note, so that a batch knows which line they answer.
    pub order_sha256: Option<String>,
    /// Whether the seed was drawn, and the takes count up from it. A later run may then take up an earlier one's.
    pub has_drawn_seed: bool,
    /// What the user should know. A session tells them when the job begins.
    pub notices: Vec<Message>,
}

/// A request for either family's engine.
#[derive(Clone)]
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Work {
    Song(Request),
    Speech(speech::Request),
}

impl Work {
    /// The kind of model that it is for.
    pub fn family(&self) -> Family {
        if matches!(self, Self::Song(_)) { Family::Music3 } else { Family::Higgs }
    }

    /// That of each take.
    pub fn seeds(&self) -> Vec<u64> {
        match self {
            Self::Song(request) => (0..request.takes as u64).map(|take| request.seed.wrapping_add(take)).collect(),
            Self::Speech(request) => vec![request.seed],
        }
    }

    /// Any lyrics, and a note that a model made it. That names no variant and no version, so equal takes stay equal files.
    pub(crate) fn own_tags(&self) -> Tags {
        let (model, lyrics) = match self {
            Self::Song(request) => ("MiniMax-Music3", request.sung_lyrics()),
            Self::Speech(_) => ("Boson AI's Higgs Audio", None),
        };
        let mut tags = Tags::default();
        tags.comment = Some(format!("Made by an AI model: {model}, run by m3"));
        tags.lyrics = lyrics;
        tags
    }
}

impl Job {
    /// A job for some work whose own values are decided, with the default model.
    pub fn new(work: Work, origin: Origin, file: &FileOptions) -> Result<Self> {
        let format = file.given_format().or(origin.format.unwrap_or_default());
        format.validate()?;
        let tags = file.given_tags()?.and_then(|given| origin.tags(given, work.own_tags(), format));
        let mut notices = Vec::new();
        if origin.has_lost_cover && tags.as_ref().is_some_and(|tags| tags.cover.is_none()) {
            let lost = "the song had a cover, but its audio is not beside the recipe; give the image with ";
            notices.push(message!(Output, lost, Field::Cover));
        }
        Ok(Self {
            has_headings: matches!(&work, Work::Speech(request) if request.has_headings()),
            work,
            options: Options::default(),
            source: None,
            origin,
            format,
            tags,
            subtitles: None,
            order_sha256: None,
            has_drawn_seed: false,
            notices,
        })
    }

    /// The repository and the commit that its recipe's weights came from, as an address.
    pub fn hub(&self) -> Option<PathBuf> {
        let hub = match &self.work {
            Work::Song(_) => self.source.as_ref()?.recipe.hub.as_deref(),
            Work::Speech(request) => request.recipe()?.hub(),
        };
        Some(format!("hf://{}", hub?).into())
    }

    /// Has speech go on from a recipe that this same job began.
    pub fn take_up(&mut self, recipe: &speech::Recipe) {
        if let Work::Speech(request) = &mut self.work {
            *request = std::mem::take(request).resumed(recipe);
            self.has_headings = request.has_headings();
        }
    }
}

impl Order {
    /// Decides all that it leaves open. `load` counts as asked for too, after the order's own.
    pub fn resolve(self, load: &LoadOptions) -> Result<Job> {
        let mut options = load.options();
        let (mut job, made_with) = match self.content {
            Content::Song(song) => {
                let recipe = song.source.as_ref().map(|source| &source.recipe);
                let made_with = recipe.map(|recipe| (recipe.variant.clone(), recipe.precision));
                (song.resolve(&self.file, load)?, made_with)
            }
            Content::Speech(speech) => {
                let recipe = speech.replay.as_ref();
                options.kv_type = load.kv_type.or(recipe.map(speech::Recipe::kv_type)).unwrap_or_default();
                let made_with = recipe.map(|recipe| (recipe.variant().into(), recipe.precision()));
                (speech.resolve(&self.file)?, made_with)
            }
        };
        let (variant, precision) = made_with.unzip();
        options.variant = self.weights.variant.or(options.variant);
        options.preferred_variant = variant;
        options.precision = self.weights.precision.or(load.precision).or(precision).unwrap_or_default();
        job.options = options;
        Ok(job)
    }
}

impl Source {
    fn start(&self) -> Start<'_> {
        match self.edit {
            Edit::Replay => Start::Replay(&self.recipe),
            Edit::Continue => Start::Continue(&self.recipe),
            Edit::Replace => Start::Replace(&self.recipe),
        }
    }
}

impl SongOrder {
    /// Does [`Overrides::place`](crate::Overrides::place), as resolving does, for whoever keeps the order for later.
    pub fn place(&mut self) -> Result<Vec<Message>> {
        let Some(source) = &self.source else { return Ok(Vec::new()) };
        let beside = || m3_files::read_text(&source.path.as_ref()?.with_extension("lrc")).ok();
        let synced = source.lrc.clone().or_else(beside).map(|text| SyncedLyrics::parse(&text));
        self.overrides.place(source.start(), synced.as_ref())
    }

    fn resolve(mut self, file: &FileOptions, load: &LoadOptions) -> Result<Job> {
        let notices = self.place()?;
        let Self { mut overrides, source, offered_adapters } = self;
        overrides.dit_arithmetic = overrides.dit_arithmetic.or(load.dit_arithmetic);
        overrides.kv_type = overrides.kv_type.or(load.kv_type);
        let edit = source.as_ref().map(|source| source.edit);
        let mut request = overrides.request(source.as_ref().map_or(Start::Afresh, Source::start))?;
        let origin = source.as_ref().map(|source| Origin::of_song(source, &request)).unwrap_or_default();
        for adapter in &mut request.adapters {
            match &offered_adapters {
                Some(offered) => pick(adapter, offered)?,
                None => find(adapter, source.as_ref(), load)?,
            }
        }

        let mut job = Job::new(Work::Song(request), origin, file)?;
        job.notices.extend(notices);
        let is_new = |asked: &Option<String>, own| asked.as_ref().is_some_and(|asked| asked != own);
        if let Some(Source { edit: Edit::Replay, recipe, .. }) = &source
            && (is_new(&overrides.caption, &recipe.caption)
                || is_new(&overrides.lyrics, &recipe.lyrics)
                || overrides.instrumental
                || overrides.ar_guidance.is_some()
                || overrides.top_k.is_some())
        {
            // A song takes too long for this to be found out by ear.
            let kept = message!(Text, Field::Replay, " keeps the recipe's codes, whatever the text and the sampling");
            let cure = kept.then("; to draw new ones, use ").then(Field::Replace).then(", or ").then(Field::Continue);
            job.notices.push(cure.then(" with ").then(Field::From));
        }
        job.has_drawn_seed = overrides.seed.is_none() && matches!(edit, None | Some(Edit::Continue));
        job.source = source;
        Ok(job)
    }
}

fn pick(adapter: &mut Adapter, offered: &[Adapter]) -> Result<()> {
    let name = adapter.name();
    let Some(found) = offered.iter().find(|offered| offered.name() == name) else {
        let cure = match Vec::from_iter(offered.iter().map(Adapter::name)).join(", ") {
            names if names.is_empty() => "offers those in --adapters DIR".into(),
            names => format!("has: {names}"),
        };
        bail!(message!(Invalid, format!("there is no adapter `{name}`; the server {cure}")).about(Field::Lora))
    };
    adapter.path.clone_from(&found.path);
    Ok(())
}

fn find(adapter: &mut Adapter, source: Option<&Source>, load: &LoadOptions) -> Result<()> {
    adapter.look_in(source.and_then(|source| source.path.as_deref()).map_or(Path::new(""), folder_of));
    let fetched = if load.no_download { Ok(()) } else { adapter.fetch(drop) };
    match fetched.and_then(|()| adapter.file()) {
        // The engine says more of one that a recipe names.
        Err(error) if adapter.sha256.is_none() => bail!(Fault::new("lora", format!("cannot use {error:#}"))),
        _ => Ok(()),
    }
}

impl SpeechOrder {
    fn resolve(self, file: &FileOptions) -> Result<Job> {
        let Self { overrides, voices, clip, replay, redo, subtitles } = self;
        let mut notices = Vec::new();
        let mut request = match &replay {
            None if redo.is_empty() => overrides.request_among(&voices, clip)?,
            None => bail!(message!(Invalid, Field::Redo, " needs a recipe to ", Field::Replay)),
            Some(recipe) => {
                let speech::Overrides { text, voice, reference_codes, reference_text, .. } = &overrides;
                let has_voice =
                    clip.is_some() || reference_codes.is_some() || voice.as_ref().or(reference_text.as_ref()).is_some();
                let own = message!(Invalid, "a recipe has its own text; leave that out with ", Field::Replay);
                ensure!(text.is_empty() && overrides.piece_size.is_none(), own);
                let kept = message!(
                    Invalid,
                    "a replay keeps the recipe's voices; leave out ",
                    Field::Voice,
                    " and ",
                    Field::VoiceRef
                );
                ensure!(!has_voice || recipe.lacks_own_voice(), kept);
                let speech::Overrides { seed, temperature, top_k, top_p, max_rows, .. } = overrides;
                let draws = seed.is_some() || temperature.or(top_p).is_some() || top_k.is_some() || max_rows.is_some();
                if draws && recipe.is_finished() && !recipe.has_edits() && redo.is_empty() {
                    let saved =
                        "every piece is saved, so the seed and the sampling change nothing; name pieces to draw with ";
                    notices.push(message!(Other, saved, Field::Redo));
                }
                let mut request = recipe.redo(redo.into_iter().flatten())?;
                request.voice = has_voice.then(|| overrides.voice_among(&voices, clip)).transpose()?.flatten();
                request.voices = voices;
                overrides.apply(request)?
            }
        };
        request.live = false;
        let mut job =
            Job::new(Work::Speech(request), replay.as_ref().map(Origin::of_speech).unwrap_or_default(), file)?;
        job.has_drawn_seed = overrides.seed.is_none() && replay.is_none();
        job.subtitles = subtitles;
        job.notices.extend(notices);
        Ok(job)
    }
}
