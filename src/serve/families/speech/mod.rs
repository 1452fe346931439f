//! Higgs Audio. A job's fields are the options of `m3-run speak`.

mod route;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{About, Admitted, Common, Desk, Loaded, Offer};
use crate::order::SpeechFields;
use crate::order::fields::{self, Object};
use crate::serve::Sources;
use crate::serve::error::in_job;
use crate::serve::job::{Job, Usage};
use crate::serve::page;
use crate::serve::queue::Queue;
use crate::serve::recorder::{Files, Recorder};
use crate::speech::{
    Event, Listener, Overrides, Prompter, Recipe, Report, Request, Speaker, SpeechFiles, Voice, Voices,
};
use crate::{Message, Options, Residency};

pub const SPEECH_LICENCE: &str =
    "Built with Higgs TTS 3 licensed from Boson AI USA, Inc., for research and non-commercial use only.";

pub const CONSENT: &str = "Clone a voice only with the speaker's explicit consent.";

pub static ABOUT: About = About {
    id: "bosonai/higgs-tts-3-4b",
    subfolder: Some("speech"),
    attachment: "voice_ref",
    // A clip of 100 s, in 16-bit stereo at 48 kHz, is 26 MB as base64.
    max_body_bytes: 32 << 20,
    schemas: include_str!("../speech.json"),
    page: page::SPEECH,
    load: |sources, options, notify| Ok(Box::new(Booth::load(sources, options, notify)?)),
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Text {
    text: String,
    piece_size: Option<usize>,
}

struct SpeechDesk {
    prompter: Prompter,
    voices: Voices,
}

impl Desk for SpeechDesk {
    fn job_for_speech(&self, body: Object) -> Result<Object> {
        route::job(body)
    }

    fn ignored(&self) -> &'static [&'static str] {
        route::IGNORED
    }

    fn admit(&self, mut fields: Object, _: &Queue) -> Result<Admitted> {
        let read = |url: Value| route::clip(&url).and_then(|bytes| Ok((Voice::decode(bytes.clone())?, bytes)));
        let given = fields.remove("voice_ref").filter(|url| !url.is_null());
        let (voice, attachment) = given.map(read).transpose().context("cannot use the reference clip")?.unzip();
        let mut speech: SpeechFields = fields::read_strictly(&fields)?;
        let request = speech.overrides.request_among(&self.voices, voice)?;
        self.prompter.pieces(&request)?;
        speech.overrides.seed = Some(request.seed);
        let (fields, seeds) = (fields::object(speech), vec![request.seed]);
        Ok(Admitted { fields, seeds, attachment, recipe: None, tags: Default::default() })
    }

    fn voices(&self) -> Result<Vec<Value>> {
        let cloned = self.voices.cloned_names()?;
        let entry = |name: String| json!({"id": name, "name": name, "cloned": cloned.contains(&name)});
        Ok(self.voices.names()?.into_iter().map(entry).collect())
    }

    fn extras(&self) -> Object {
        fields::object(json!({"tags": self.prompter.tags()}))
    }

    fn prompt(&self, body: &Object) -> Result<Value> {
        fields::read_strictly::<Text>(body)?;
        let request = fields::read::<Overrides>(body)?.request_among(&self.voices, None)?;
        Ok(json!({"pieces": self.prompter.pieces(&request)?}))
    }
}

struct Booth {
    speaker: Speaker,
    voices: Voices,
}

impl Booth {
    fn load(sources: &Sources, options: &Options, notify: &mut dyn FnMut(&Message)) -> Result<Self> {
        let voices = sources.voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
        // The folder's owner should hear of a bad clip before a client does.
        for error in voices.cloned_names()?.iter().filter_map(|name| voices.get(name).err()) {
            notify(&Message::word_error(&error, in_job).into());
        }
        Ok(Self { speaker: Speaker::load_with(&sources.package, options, notify)?, voices })
    }

    /// A job that the server was stopped in goes on from its recipe.
    fn start(&self, job: &Arc<Job>) -> Result<(Request, Recorder)> {
        let SpeechFields { overrides, subtitles } = job.look(|state| fields::read(&state.record.request))?;
        let (format, signal) = (Common::of(job)?.format(), self.speaker.signal());
        let saved = Recipe::path_for(job.file(0, format.container.extension()));
        let mut request = match job.call.is_none().then(|| Recipe::read(saved)) {
            Some(Ok(recipe)) => recipe.replay(),
            _ => overrides
                .request_among(&self.voices, job.attachment(ABOUT.attachment)?.map(Voice::decode).transpose()?)?,
        };
        request.live = job.call.as_ref().is_some_and(|call| call.is_streamed);
        let tags = Common::tags_of(job)?.map(|given| request.tags(&given, format)).transpose()?.flatten();
        let create = |path: &Path| {
            let mut files = SpeechFiles::create(path, format, signal, &request)?;
            tags.iter().try_for_each(|tags| files.set_tags(tags))?;
            subtitles.into_iter().try_for_each(|kind| files.set_subtitles(job.file(0, kind.extension())))?;
            Ok(Files::Speech(files.into()))
        };
        let mut recorder = Recorder::start(job, format, signal, create)?;
        tags.iter().try_for_each(|tags| recorder.tag_answer(tags))?;
        Ok((request, recorder))
    }
}

impl Loaded for Booth {
    fn try_out(&mut self) -> Result<Offer> {
        let mut request = Request::new("Hello.");
        request.max_rows = 16;
        self.speaker.speak(&request, |_| Ok(()))?;
        Ok(Offer {
            about: &ABOUT,
            desk: Box::new(SpeechDesk { prompter: self.speaker.prompter(), voices: self.voices.clone() }),
            variants: vec![self.speaker.variant().into()],
            precision: Default::default(),
            backend: self.speaker.backend(),
            sample_rate: self.speaker.sample_rate(),
            notice: Some(format!("{SPEECH_LICENCE} {CONSENT}").leak()),
        })
    }

    fn check(&self) -> Result<()> {
        self.speaker.check()
    }

    /// Any jobs can be a batch, as the speaker draws only as many pieces at once as fit.
    fn residency(&self, _: &[Arc<Job>]) -> Option<Residency> {
        Some(Residency::Resident)
    }

    fn run(&mut self, jobs: Vec<Arc<Job>>) {
        let started = jobs.into_iter().filter_map(|job| self.start(&job).map_err(|error| job.fail(error)).ok());
        let mut batch = Vec::from_iter(started);
        self.speaker.speak_batch(&mut batch);
    }
}

impl Listener for Recorder {
    fn event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Message(notice) => self.notice(notice),
            Event::Progress { piece, pieces, .. } => self.progress("speak", piece, pieces),
            Event::Audio(samples) => self.audio(0, samples),
            _ => self.keep(&event),
        }
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        let times = outcome.and_then(|report| {
            let input_tokens = report.pieces.iter().map(|piece| piece.prompt_tokens).sum();
            self.usage(Usage::new(input_tokens, report.pieces.iter().map(|piece| piece.rows).sum()))?;
            self.finished(0, report.samples, report.stop_reason(), None, &[]).map(|()| report.times)
        });
        self.end(times);
    }
}
