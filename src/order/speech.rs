//! An order for speech.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::fields::{self, Fault, Object};
use super::{MANUAL, read_text_file};
use crate::speech::{Overrides, Prompter, Request, Voice, Voices};

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subtitles {
    Srt,
    Vtt,
}

impl Subtitles {
    pub fn extension(self) -> &'static str {
        if matches!(self, Self::Srt) { "srt" } else { "vtt" }
    }
}

/// Speech's own fields, but for its clip.
#[derive(Default, Serialize, Deserialize)]
pub struct SpeechFields {
    #[serde(flatten)]
    pub overrides: Overrides,
    pub subtitles: Option<Subtitles>,
}

/// A checked request, with all that its fields name read from disk.
pub struct SpeechOrder {
    pub request: Request,
    pub subtitles: Option<Subtitles>,
}

impl SpeechOrder {
    /// From the fields that are left when the [`Common`](super::Common) ones have been taken. A `recording` stands in
    /// for `voice_ref`, which is the name of a file or a data URL.
    pub fn read(mut fields: Object, voices: &Voices, recording: Option<Voice>) -> Result<Self> {
        read_text_file(&mut fields, "text")?;
        let read = |clip: String| {
            let (voice, name) = match fields::data_url(&clip) {
                Some(bytes) => (bytes.and_then(Voice::decode), String::new()),
                None => (Voice::read(&clip), format!(" {clip}")),
            };
            voice.with_context(|| Fault::new("voice_ref", format!("cannot use voice_ref{name}")))
        };
        let voice = fields::take_text(&mut fields, "voice_ref")?.map(read).transpose()?.or(recording);
        let SpeechFields { overrides, subtitles } = fields::read_known(&fields, MANUAL)?;
        let mut request = overrides.request_among(voices, voice)?;
        request.live = false;
        Ok(Self { request, subtitles })
    }

    /// Checks its text with a model's tokenizer.
    pub fn check(&self, prompter: &Prompter) -> Result<()> {
        let wordless = Fault::new("text", "the text has no words; give something to say");
        ensure!(!prompter.pieces(&self.request)?.is_empty(), wordless);
        Ok(())
    }
}
