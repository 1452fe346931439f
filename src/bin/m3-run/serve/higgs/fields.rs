//! The body of `POST /v1/audio/speech`, with the fields that SGLang's server has for this model.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use m3::speech::{Request, Voice};
use m3_runtime::audio::Container;
use m3_runtime::higgs::Tokenizer;
use serde::Deserialize;

/// Clients of this API send all sorts, `model` among them. What is not listed is ignored.
#[derive(Deserialize)]
pub struct Speech {
    input: Option<String>,
    voice: Option<String>,
    ref_audio: Option<String>,
    ref_text: Option<String>,
    references: Option<Vec<Reference>>,
    seed: Option<u64>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    max_new_tokens: Option<usize>,
    response_format: Option<String>,
    stream: Option<bool>,
    stream_format: Option<String>,
    sample_rate: Option<u32>,
    speed: Option<f64>,
    instructions: Option<String>,
}

#[derive(Deserialize)]
struct Reference {
    audio_path: String,
    text: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    /// None for bare 16-bit samples.
    pub container: Option<Container>,
    pub media_type: &'static str,
    pub stream: bool,
}

impl Speech {
    pub fn settle(self, tokenizer: &Tokenizer) -> Result<(Request, Delivery)> {
        let delivery = self.delivery()?;
        ensure!(
            self.voice.is_none_or(|voice| voice == "default"),
            "voice must be \"default\"; to clone one, send ref_audio"
        );
        ensure!(
            self.speed.is_none_or(|speed| speed == 1.0),
            "speed must be 1; lead `input` with a tag such as <|prosody:speed_fast|>"
        );
        ensure!(
            self.instructions.is_none_or(|text| text.is_empty()),
            "instructions are not supported; put control tags in `input`"
        );
        ensure!(self.sample_rate.is_none(), "sample_rate is not supported; speech has the model's own");

        let mut request = Request::new(self.input.context("`input` must hold the text")?);
        ensure!(self.ref_text.is_none() || self.ref_audio.is_some(), "ref_text needs ref_audio");
        let mut references = self.references.unwrap_or_default();
        references.extend(self.ref_audio.map(|audio_path| Reference { audio_path, text: self.ref_text }));
        ensure!(references.len() <= 1, "send at most one reference clip");
        request.voice = references.pop().map(Reference::voice).transpose().context("cannot use the reference clip")?;
        request.seed = self.seed.unwrap_or(0);
        request.temperature = self.temperature.unwrap_or(request.temperature);
        // Other servers take -1 for all.
        request.top_k = self.top_k.map_or(request.top_k, |top_k| top_k.max(0) as u32);
        request.top_p = self.top_p.unwrap_or(request.top_p);
        request.max_rows = self.max_new_tokens.unwrap_or(request.max_rows);
        tokenizer.pieces(&request)?;
        Ok((request, delivery))
    }

    fn delivery(&self) -> Result<Delivery> {
        ensure!(self.stream_format.as_ref().is_none_or(|kind| kind == "audio"), "stream_format must be audio");
        let stream = self.stream.unwrap_or(false);
        let (container, media_type) = match self.response_format.as_deref().unwrap_or("wav") {
            "wav" => (Some(Container::Wav), "audio/wav"),
            "pcm" => (None, "audio/pcm"),
            "flac" | "mp3" if stream => bail!("only response_format wav or pcm can be streamed"),
            "flac" => (Some(Container::Flac), "audio/flac"),
            "mp3" => (Some(Container::Mp3), "audio/mpeg"),
            _ => bail!("response_format must be wav, flac, mp3 or pcm"),
        };
        Ok(Delivery { container, media_type, stream })
    }
}

impl Reference {
    fn voice(self) -> Result<Voice> {
        let data = self.audio_path.strip_prefix("data:").and_then(|url| url.split_once(";base64,"));
        let (_, data) =
            data.context("send it as data:audio/wav;base64,...; this server opens no path and no other URL")?;
        let mut voice = Voice::decode(BASE64_STANDARD.decode(data).context("it is not valid base64")?)?;
        voice.transcript = self.text.unwrap_or_default();
        Ok(voice)
    }
}
