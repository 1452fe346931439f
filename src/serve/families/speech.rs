//! Higgs Audio. A job's fields are the options of `m3-run speak`, and the speech route has those of SGLang's server.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{About, Admitted, Common, Desk, Loaded, Offer};
use crate::Residency;
use crate::audio::AudioWriter;
use crate::serve::error::Refusal;
use crate::serve::fields::{self, Object, refuse};
use crate::serve::job::Job;
use crate::serve::queue::Queue;
use crate::serve::recorder::{Files, Recorder};
use crate::speech::{Event, Overrides, Prompter, Request, Speaker, Voice};

pub const SPEECH_LICENCE: &str =
    "Built with Higgs TTS 3 licensed from Boson AI USA, Inc., for research and non-commercial use only.";

pub const CONSENT: &str = "Clone a voice only with the speaker's explicit consent.";

pub static ABOUT: About = About {
    id: "bosonai/higgs-tts-3-4b",
    subfolder: Some("speech"),
    attachment: "voice_ref",
    // A clip of 100 s, in 16-bit stereo at 48 kHz, is 26 MB as base64.
    max_body_bytes: 32 << 20,
    schemas: include_str!("speech.json"),
    page: &[],
    load: |sources, options, notify| Ok(Box::new(Speaker::load_with(&sources.package, options, notify)?)),
};

/// Clients of this route send all sorts, `model` among them. What is not refused is ignored.
#[derive(Deserialize)]
struct Speech {
    input: Option<String>,
    ref_audio: Option<String>,
    ref_text: Option<String>,
    references: Option<Vec<Reference>>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    max_new_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with audio_path and text")]
struct Reference {
    audio_path: String,
    text: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Text {
    text: String,
    piece_size: Option<usize>,
}

fn clip(url: &Value) -> Result<Vec<u8>> {
    let data = url.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    let (_, data) = data.context("send it as data:audio/wav;base64,...; this server opens no path and no other URL")?;
    BASE64_STANDARD.decode(data).context("it is not valid base64")
}

impl Desk for Prompter {
    fn job_for_speech(&self, body: Object) -> Result<Object> {
        refuse(&body, "voice", |it| it == "default", "must be \"default\"; to clone one, send ref_audio")?;
        refuse(
            &body,
            "speed",
            |it| it.as_f64() == Some(1.0),
            "must be 1; lead `input` with a tag such as <|prosody:speed_fast|>",
        )?;
        refuse(&body, "instructions", |it| it == "", "are not supported; put control tags in `input`")?;
        let Speech { input, ref_audio, ref_text, references, temperature, top_k, top_p, max_new_tokens } =
            fields::read(&body)?;
        drop(body);
        ensure!(ref_text.is_none() || ref_audio.is_some(), Refusal::field("ref_text", "ref_text needs ref_audio"));
        let mut references = references.unwrap_or_default();
        references.extend(ref_audio.map(|audio_path| Reference { audio_path, text: ref_text }));
        ensure!(references.len() <= 1, Refusal::field("references", "send at most one reference clip"));
        let (clip, words) = references.pop().map(|reference| (reference.audio_path, reference.text)).unzip();
        let mut job = fields::object(json!({
            "text": input.ok_or_else(|| Refusal::field("input", "`input` must hold the text"))?,
            "reference_text": words,
            "temperature": temperature,
            // Other servers take -1 for all.
            "top_k": top_k.map(|top_k| top_k.max(0)),
            "top_p": top_p,
            "max_rows": max_new_tokens,
        }));
        job.insert("voice_ref".into(), clip.into());
        Ok(job)
    }

    fn admit(&self, mut fields: Object, _: &Queue) -> Result<Admitted> {
        let read = |url: Value| clip(&url).and_then(|bytes| Ok((Voice::decode(bytes.clone())?, bytes)));
        let given = fields.remove("voice_ref").filter(|url| !url.is_null());
        let (voice, attachment) = given.map(read).transpose().context("cannot use the reference clip")?.unzip();
        let mut overrides: Overrides = fields::read_strictly(&fields)?;
        let request = overrides.request(voice)?;
        self.pieces(&request)?;
        overrides.seed = Some(request.seed);
        Ok(Admitted {
            fields: fields::object(overrides),
            seeds: vec![request.seed],
            attachment,
            recipe: None,
            tags: Default::default(),
        })
    }

    fn prompt(&self, body: &Object) -> Result<Value> {
        fields::read_strictly::<Text>(body)?;
        Ok(json!({"pieces": self.pieces(&fields::read::<Overrides>(body)?.request(None)?)?}))
    }
}

impl Loaded for Speaker {
    fn try_out(&mut self) -> Result<Offer> {
        let mut request = Request::new("Hello.");
        request.max_rows = 16;
        self.speak(&request, |_| Ok(()))?;
        Ok(Offer {
            about: &ABOUT,
            desk: Box::new(self.prompter()),
            variants: vec![self.variant().into()],
            precision: Default::default(),
            backend: self.backend(),
            sample_rate: self.sample_rate(),
            notice: Some(format!("{SPEECH_LICENCE} {CONSENT}").leak()),
        })
    }

    fn check(&self) -> Result<()> {
        Speaker::check(self)
    }

    /// It speaks one request at a time.
    fn residency(&self, _: &[Arc<Job>]) -> Option<Residency> {
        None
    }

    fn run(&mut self, jobs: Vec<Arc<Job>>) {
        let signal = self.signal();
        let mut speak = |job: &Arc<Job>| {
            let voice = job.attachment(ABOUT.attachment)?.map(Voice::decode).transpose()?;
            let request = job.look(|state| fields::read::<Overrides>(&state.record.request))?.request(voice)?;
            let format = Common::of(job)?.format();
            let mut recorder = Recorder::start(job, format, signal, |path: &Path| {
                AudioWriter::create(path, format, signal).map(Files::Audio)
            })?;
            let report = self.speak(&request, |event| match event {
                Event::Message(notice) => recorder.notice(notice),
                Event::Progress { piece, pieces, .. } => recorder.progress("speak", piece, pieces),
                Event::Audio(samples) => recorder.audio(0, samples),
                _ => Ok(()),
            });
            let times =
                report.and_then(|it| recorder.finished(0, it.samples, it.stop_reason(), None, &[]).map(|()| it.times));
            recorder.end(times);
            anyhow::Ok(())
        };
        jobs.iter().for_each(|job| speak(job).unwrap_or_else(|error| job.fail(error)));
    }
}
