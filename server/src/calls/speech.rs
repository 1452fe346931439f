//! The body of the speech route, as OpenAI's clients and those of SGLang's server send it.

use anyhow::{Result, bail, ensure};
use m3_api::order::json::{self, Object};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Refusal;

/// Clients send these unasked, and the model has no use for them.
pub const IGNORED: &[&str] = &["instructions", "language", "repetition_penalty", "speaker", "task_type"];

/// Other fields, such as `model`, are ignored. X-Ignored names those that might be expected to matter.
#[derive(Deserialize, JsonSchema)]
#[schemars(extend("required" = ["input"]))]
struct Body {
    /// The text, with any control tags.
    input: Option<String>,
    /// A name of /v1/audio/voices, or an object with one as its id.
    voice: Option<Value>,
    /// A clip of the voice to clone, as a data: URL in base64.
    ref_audio: Option<String>,
    /// The same.
    reference_audio: Option<String>,
    reference_codes: Option<Vec<Vec<u32>>>,
    /// The same as reference_text.
    ref_text: Option<String>,
    reference_text: Option<String>,
    #[schemars(length(max = 1))]
    references: Option<Vec<Reference>>,
    top_k: Option<i32>,
    max_new_tokens: Option<usize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object with audio_path and text")]
struct Reference {
    /// A data: URL in base64, as are the next two.
    audio_path: Option<String>,
    ref_audio: Option<String>,
    audio: Option<String>,
    /// Bare base64.
    data: Option<String>,
    vq_codes: Option<Vec<Vec<u32>>>,
    text: Option<String>,
}

/// That of a [`Body`], with the options that its fields stand for.
pub fn schema() -> Value {
    let mut body = json::schema::<Body>();
    let options = json::properties::<m3_api::speech::Overrides>();
    for name in ["reference_codes", "reference_text", "speed", "temperature", "top_k", "top_p"] {
        body["properties"][name] = options[name].clone();
    }
    body["properties"]["top_k"]["minimum"] = json!(-1);
    body["properties"]["max_new_tokens"] = options["max_rows"].clone();
    body
}

/// OpenAI's custom voices are objects with an id.
fn name(voice: Value) -> Result<Option<String>> {
    let Some(name) = voice.as_str().or(voice["id"].as_str()) else {
        bail!(Refusal::field("voice", "voice must be a name; /v1/audio/voices lists them"))
    };
    Ok(Some(name.into()).filter(|_| !name.trim().is_empty()))
}

/// The fields of the job that a body stands for.
pub fn job(body: Object) -> Result<Object> {
    let given: Body = json::read(&body)?;
    let [speed, temperature, top_p] = ["speed", "temperature", "top_p"].map(|name| body.get(name).cloned());
    drop(body);
    let (mut references, own_clip) = (given.references.unwrap_or_default(), given.ref_audio.or(given.reference_audio));
    let count = references.len() + usize::from(own_clip.is_some());
    ensure!(count <= 1, Refusal::field("references", "send at most one reference clip"));
    let is_listed = !references.is_empty();
    let Reference { audio_path, ref_audio, audio, data, vq_codes, text } = references.pop().unwrap_or_default();
    let as_url = |data: String| if data.starts_with("data:") { data } else { format!("data:;base64,{data}") };
    let clip = data.map(as_url).or(audio_path).or(ref_audio).or(audio).or(own_clip);
    let codes = given.reference_codes.or(vq_codes).filter(|codes| !codes.is_empty());

    let has_recording = clip.is_some() || codes.is_some();
    let no_clip = "a reference needs its clip, as audio_path, ref_audio or data";
    ensure!(has_recording || !is_listed, Refusal::field("references", no_clip));
    // Alone, this one has always been ignored.
    let reference_text = given.reference_text.filter(|_| has_recording);
    let words = [reference_text, given.ref_text, text].into_iter().flatten().find(|words| !words.is_empty());
    ensure!(
        has_recording || words.is_none(),
        Refusal::field("ref_text", "ref_text needs ref_audio or reference_codes")
    );
    let mut job = json::object(json!({
        "text": given.input.ok_or_else(|| Refusal::field("input", "`input` must hold the text"))?,
        "voice": given.voice.map(name).transpose()?,
        "reference_codes": codes,
        "reference_text": words,
        "speed": speed,
        "temperature": temperature,
        // Other servers take -1 for all.
        "top_k": given.top_k.map(|top_k| top_k.max(0)),
        "top_p": top_p,
        "max_rows": given.max_new_tokens,
    }));
    job.insert("voice_ref".into(), clip.into());
    Ok(job)
}
