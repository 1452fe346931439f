//! Music 3. A job's fields are the command line's options, and the speech route is that of the model's official server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{About, Admitted, Common, Desk, Loaded, Offer};
use crate::audio::{Container, Tags};
use crate::order::fields::{self, Object, refuse};
use crate::order::{self, SongFields};
use crate::serve::error::{Refusal, in_job};
use crate::serve::job::{Job, take_file};
use crate::serve::queue::Queue;
use crate::serve::recorder::{Files, Recorder};
use crate::{Adapter, Event, Field, Listener, Model, Prompter, Recipe, Report, Request, Residency, SongFiles};

pub const SONG_LICENCE: &str = "Made with MiniMax-Music3, under the MiniMax-Music3 Community License.";

pub static ABOUT: About = About {
    id: "MiniMaxAI/MiniMax-Music3",
    subfolder: None,
    attachment: "source.json",
    // The longest recipe is under 1 MB, and the longest text 400 kB.
    max_body_bytes: 2 << 20,
    schemas: include_str!("songs.json"),
    page: crate::serve::page::SONGS,
    load: |sources, options, notify| {
        let model = Model::load_with(&sources.package, options, notify)?;
        Ok(Box::new(Studio { model, adapters: Adapters(sources.adapters.clone()) }))
    },
};

const MAX_FRAMES: u32 = 9000;
const FRAME_RATE: f64 = 25.0;

type Song = SongFields<Source>;

struct Studio {
    model: Model,
    adapters: Adapters,
}

struct SongDesk {
    prompter: Prompter,
    adapters: Adapters,
    /// Why the model cannot sync lyrics, if it cannot.
    cannot_sync: Option<String>,
}

/// The folder of those that jobs may name. It is read each time, so that one can be added while the server runs.
#[derive(Clone)]
struct Adapters(Option<PathBuf>);

impl Adapters {
    fn list(&self) -> Vec<Adapter> {
        self.0.iter().flat_map(Adapter::list).flatten().collect()
    }

    fn names(&self) -> Vec<String> {
        self.list().iter().map(Adapter::name).collect()
    }

    /// A client's text, or its recipe, only ever picks from the folder. It never becomes a path.
    fn resolve(&self, adapter: &mut Adapter) -> Result<()> {
        let name = adapter.name();
        let unknown = || match self.names().join(", ") {
            names if names.is_empty() => {
                format!("there is no adapter `{name}`; the server offers those in --adapters DIR")
            }
            names => format!("there is no adapter `{name}`; the server has: {names}"),
        };
        let found = self.list().into_iter().find(|offered| offered.name() == name);
        adapter.path = found.ok_or_else(|| Refusal::field("lora", unknown()))?.path;
        Ok(())
    }
}

/// A recipe: that of a take on this server, or one that is sent whole.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a job and a take, or with a recipe")]
struct Source {
    job: Option<String>,
    take: Option<usize>,
    /// The job keeps it in a file of its own.
    #[serde(skip_serializing)]
    recipe: Option<Value>,
}

impl Source {
    fn recipe(&self, queue: &Queue) -> Result<Recipe> {
        match (&self.job, &self.recipe) {
            (Some(id), None) => {
                let (job, take) = queue.take(id, self.take.or(Some(1)))?;
                ensure!(job.file(take, "json").exists(), Refusal::missing("that take has no recipe yet"));
                Ok(Recipe::read(job.file(take, "json")).map_err(Refusal::internal)?)
            }
            (None, Some(recipe)) => Recipe::from_json(&recipe.to_string()).context("cannot read the recipe"),
            _ => bail!("replay, continue and replace take either a job and a take, or a recipe"),
        }
    }
}

impl Song {
    fn request(&self, recipe: Option<&Recipe>, adapters: &Adapters) -> Result<Request> {
        let mut request = self.overrides.request(self.start(recipe))?;
        request.adapters.iter_mut().try_for_each(|adapter| adapters.resolve(adapter))?;
        Ok(request)
    }

    fn of(job: &Job, adapters: &Adapters) -> Result<(Self, Request, Option<Recipe>)> {
        let mut song: Self = job.look(|state| fields::read(&state.record.request))?;
        // A stored job shows the lyrics and the seed that it came to have.
        song.overrides.instrumental = false;
        song.overrides.seed.take_if(|_| song.replay.is_some());
        let recipe =
            job.attachment(ABOUT.attachment)?.map(|json| Recipe::from_json(&String::from_utf8(json)?)).transpose()?;
        ensure!(recipe.is_some() == song.source()?.is_some(), "{} is missing", ABOUT.attachment);
        let request = song.request(recipe.as_ref(), adapters)?;
        ensure!(
            request.takes == job.look(|state| state.record.takes.len()),
            "its record has the wrong number of takes"
        );
        Ok((song, request, recipe))
    }
}

/// Clients of this route send all sorts, `model` among them. What is not refused is ignored.
#[derive(Deserialize)]
struct Speech {
    input: Option<String>,
    instructions: Option<String>,
    max_new_tokens: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Text {
    caption: String,
    lyrics: String,
    literal_lyrics: bool,
}

impl Desk for SongDesk {
    fn job_for_speech(&self, body: Object) -> Result<Object> {
        for name in ["temperature", "top_p", "top_k", "repetition_penalty"] {
            refuse(&body, name, |_| false, "is not supported: sampling is fixed here; /v1/jobs has more options")?;
        }
        for name in ["ref_audio", "ref_text", "language", "task_type"] {
            refuse(&body, name, |_| false, "is not supported: the song comes from `instructions` and `input` alone")?;
        }
        refuse(&body, "voice", |it| it == "default", "must be \"default\"; describe the singer in `instructions`")?;
        refuse(&body, "speed", |it| it.as_f64() == Some(1.0), "must be 1; give the tempo in `instructions`")?;
        let Speech { input, instructions, max_new_tokens } = fields::read(&body)?;
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.trim().is_empty());
        let lyrics = "`input` must hold the lyrics; for a song with no words, send \"[instrumental]\"";
        ensure!(has_text(&input), Refusal::field("input", lyrics));
        let caption = "`instructions` must describe the music: genre, mood, voice, instruments";
        ensure!(has_text(&instructions), Refusal::field("instructions", caption));
        let frames = max_new_tokens.unwrap_or(MAX_FRAMES);
        let length = format!("max_new_tokens counts frames, 25 a second; give 1 to {MAX_FRAMES}");
        ensure!((1..=MAX_FRAMES).contains(&frames), Refusal::field("max_new_tokens", length));
        // Half a frame more, so that rounding down cannot lose one.
        let duration = (frames < MAX_FRAMES).then(|| (f64::from(frames) + 0.5) / FRAME_RATE);
        Ok(fields::object(json!({"caption": instructions, "lyrics": input, "duration": duration})))
    }

    fn admit(&self, fields: Object, queue: &Queue) -> Result<Admitted> {
        let mut song: Song = fields::read_strictly(&fields)?;
        let recipe = song.source()?.map(|source| source.recipe(queue)).transpose()?;
        let request = song.request(recipe.as_ref(), &self.adapters)?;
        self.prompter.prompt(&request)?;
        // The job's own come first, as it may have been renamed since its recipe was written.
        let parent = song.source()?.and_then(|source| queue.get(source.job.as_ref()?).ok());
        let inherited = parent.and_then(|job| Common::tags_of(&job).ok()?);
        let Tags { title, artist, album, lyrics, .. } = request.tags(recipe.as_ref());
        let mut tags = inherited.clone().unwrap_or_default();
        // An empty title, since the recipe's would stand in for none.
        tags.title = tags.title.or(title.map(|title| if inherited.is_some() { String::new() } else { title }));
        (tags.artist, tags.album) = (tags.artist.or(artist), tags.album.or(album));
        if request.lrc {
            let wordless = lyrics.is_none().then(|| "the song has no words to sync; leave out lrc".to_owned());
            self.cannot_sync.clone().or(wordless).map_or(Ok(()), |why| Err(Refusal::field(Field::Lrc.name(), why)))?;
        }
        let seeds = (0..request.takes as u64).map(|take| request.seed.wrapping_add(take)).collect();
        song.overrides.caption = Some(request.caption);
        song.overrides.lyrics = Some(request.lyrics);
        song.overrides.seed = Some(request.seed);
        Ok(Admitted {
            fields: fields::object(song),
            seeds,
            attachment: recipe.as_ref().map(|it| it.to_json().into()),
            recipe,
            tags,
        })
    }

    fn extras(&self) -> Object {
        fields::object(json!({"adapters": self.adapters.names(), "lrc": self.cannot_sync.is_none()}))
    }

    fn prompt(&self, body: &Object) -> Result<Value> {
        let Text { caption, lyrics, literal_lyrics } = fields::read_strictly(body)?;
        let mut request = Request::new(caption, lyrics);
        request.literal_lyrics = literal_lyrics;
        let prompt = self.prompter.prompt(&request)?;
        let notices = Vec::from_iter(prompt.messages.iter().map(|notice| notice.worded(in_job)));
        Ok(json!({"text": prompt.text, "tokens": prompt.ids[0].len(), "notices": notices}))
    }
}

impl Loaded for Studio {
    fn try_out(&mut self) -> Result<Offer> {
        let mut request = Request::new("music", crate::INSTRUMENTAL);
        request.settings.duration = Some(0.04);
        request.settings.min_duration = Some(0.01);
        request.settings.steps = 1;
        self.model.generate(&request, |_| Ok(()))?;
        (request.lyrics, request.lrc) = ("la".into(), true);
        let cannot_sync = self.model.plan(&request).err().map(|error| crate::Message::word_error(&error, in_job));
        Ok(Offer {
            about: &ABOUT,
            desk: Box::new(SongDesk { prompter: self.model.prompter(), adapters: self.adapters.clone(), cannot_sync }),
            variants: vec![self.model.variant().into()],
            precision: Default::default(),
            backend: self.model.backend(),
            sample_rate: self.model.sample_rate(),
            notice: None,
        })
    }

    fn check(&self) -> Result<()> {
        self.model.check()
    }

    fn residency(&self, jobs: &[Arc<Job>]) -> Option<Residency> {
        let requests =
            jobs.iter().map(|job| Some(Song::of(job, &self.adapters).ok()?.1)).collect::<Option<Vec<_>>>()?;
        self.model.plan_batch(&requests).ok()?.residency
    }

    fn run(&mut self, jobs: Vec<Arc<Job>>) {
        let signal = self.model.signal();
        let start = |job: &Arc<Job>| {
            let (song, request, recipe) = Song::of(job, &self.adapters)?;
            let format = Common::of(job)?.format();
            let format = recipe.as_ref().map_or(format, |recipe| recipe.complete(format));
            let tags = Common::tags_of(job)?;
            let path = song.replay.as_ref().and_then(|Source { job: id, take, .. }| {
                let name = take_file(take.unwrap_or(1).saturating_sub(1), "json");
                Some(job.folder.with_file_name(id.as_ref()?).join(name))
            });
            let source = recipe.map(|recipe| order::Source { recipe, path, is_replayed: song.replay.is_some() });
            let create = |path: &Path| {
                let create = |format| SongFiles::create(path, format, signal);
                Ok(Files::Song(order::song_files(format, tags.as_ref(), &request, source.as_ref(), create)?.into()))
            };
            let mut recorder = Recorder::start(job, format, signal, create)?;
            if format.container != Container::Wav {
                recorder.tag_answer(&request.tags(None))?;
            }
            anyhow::Ok((request, recorder))
        };
        let mut batch =
            Vec::from_iter(jobs.into_iter().filter_map(|job| start(&job).map_err(|error| job.fail(error)).ok()));
        self.model.generate_batch(&mut batch);
    }
}

impl Listener for Recorder {
    fn event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Message(notice) => self.notice(notice),
            Event::Progress { stage, done, total } => self.progress(stage.name(), done, total),
            Event::Outlook(outlook) => self.outlook(outlook),
            Event::Recipe { take, recipe } => self.recipe(take, recipe),
            Event::Audio { take, samples } => self.audio(take, samples),
            Event::Finished { take, song } => {
                self.finished(take, song.samples, song.recipe.stop_reason, Some(song), &song.messages)
            }
            _ => Ok(()),
        }
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        self.end(outcome.map(|report| report.times));
    }
}
