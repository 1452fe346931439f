//! What the server has to offer, for any thread to read while the model is busy.

use std::path::PathBuf;

use anyhow::Result;
use m3_api::order::json::{self, Object, in_job};
use m3_api::session::{About, Loaded, Package};
use m3_api::speech::{self, CONSENT, Voices};
use m3_api::{Adapter, Family, Message, Overrides, Request};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

/// Where the fields of any body are listed.
pub const MANUAL: &str = "/openapi.json";

pub struct Catalogue {
    pub package: Package,
    /// Of the default variant.
    pub about: About,
    pub prompter: Prompter,
    pub voices: Voices,
    /// The folder of those that jobs may name. It is read each time, so that one can be added while the server runs.
    adapters: Option<PathBuf>,
    /// Why the model cannot sync lyrics, if it cannot.
    pub cannot_sync: Option<String>,
    /// What users must know about the model.
    pub notice: Option<String>,
}

pub enum Prompter {
    Songs(m3_api::Prompter),
    Speech(speech::Prompter),
}

/// The fields of `/v1/prompt`.
pub const SONG_TEXT: &[&str] = &["caption", "lyrics", "literal_lyrics"];
pub const SPEECH_TEXT: &[&str] = &["text", "piece_size"];

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct SongPrompt {
    text: String,
    tokens: usize,
    notices: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct SpeechPrompt {
    pieces: Vec<String>,
}

impl Catalogue {
    /// Makes a moment of audio, so that what cannot work fails now, and not for the first client.
    pub fn try_out(package: Package, model: &mut Loaded, adapters: Option<PathBuf>, voices: Voices) -> Result<Self> {
        let about = model.about();
        let (prompter, cannot_sync, notice) = match model {
            Loaded::Songs(model) => {
                let mut request = Request::new("music", m3_api::INSTRUMENTAL);
                request.settings.duration = Some(0.04);
                request.settings.min_duration = Some(0.01);
                request.settings.steps = 1;
                model.generate(&request, |_| Ok(()))?;
                request.lyrics = "la".into();
                request.lrc = true;
                let cannot_sync = model.plan(&request).err().map(|error| Message::word_error(&error, in_job));
                (Prompter::Songs(model.prompter()), cannot_sync, model.toy_notice().map(Into::into))
            }
            Loaded::Speech(speaker) => {
                let mut request = speech::Request::new("Hello.");
                request.max_rows = 16;
                speaker.speak(&request, |_| Ok(()))?;
                (Prompter::Speech(speaker.prompter()), None, Some(format!("{} {CONSENT}", package.notice())))
            }
        };
        Ok(Self { package, about, prompter, voices, adapters, cannot_sync, notice })
    }

    pub fn speaks(&self) -> bool {
        self.package.family == Family::Higgs
    }

    /// On the hub, and in `/v1/models`.
    pub fn id(&self) -> &'static str {
        self.package.family.credit().repository
    }

    /// The longest song's recipe is under 1 MB. A clip of 100 s, in 16-bit stereo at 48 kHz, is 26 MB as base64.
    pub fn max_body_bytes(&self) -> usize {
        if self.speaks() { 32 << 20 } else { 2 << 20 }
    }

    pub fn adapters(&self) -> Vec<Adapter> {
        self.adapters.iter().flat_map(Adapter::list).flatten().collect()
    }

    /// Text as the model will see it.
    pub fn prompt(&self, mut body: Object) -> Result<Value> {
        let names = if self.speaks() { SPEECH_TEXT } else { SONG_TEXT };
        let text = names.iter().filter_map(|&name| body.remove_entry(name)).collect();
        json::ensure_empty(&body, MANUAL)?;
        match &self.prompter {
            Prompter::Songs(prompter) => {
                let Overrides { caption, lyrics, literal_lyrics, .. } = json::read(&text)?;
                let mut request = Request::new(caption.unwrap_or_default(), lyrics.unwrap_or_default());
                request.literal_lyrics = literal_lyrics;
                let prompt = prompter.prompt(&request)?;
                let notices = prompt.messages.iter().map(|notice| notice.worded(in_job)).collect();
                Ok(json!(SongPrompt { tokens: prompt.ids[0].len(), text: prompt.text, notices }))
            }
            Prompter::Speech(prompter) => {
                let overrides: speech::Overrides = json::read(&text)?;
                Ok(json!(SpeechPrompt { pieces: prompter.pieces(&overrides.request_among(&self.voices, None)?)? }))
            }
        }
    }
}
