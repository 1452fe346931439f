//! The body of the speech route, as Music 3's official server takes it.

use anyhow::{Result, ensure};
use m3_api::order::json::{self, Object};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Refusal;

const MAX_FRAMES: u32 = 9000;
const FRAME_RATE: f64 = 25.0;

/// Refuses temperature, top_p, top_k, repetition_penalty, ref_audio, ref_text, language and task_type, any voice but
/// `default` and any speed but 1. Ignores other fields, such as `model`.
#[derive(Deserialize, JsonSchema)]
#[schemars(extend("required" = ["input", "instructions"]))]
pub struct Body {
    /// The lyrics.
    input: Option<String>,
    /// The caption.
    instructions: Option<String>,
    /// Frames, 25 a second.
    #[schemars(range(min = 1, max = MAX_FRAMES), extend("default" = MAX_FRAMES))]
    max_new_tokens: Option<u32>,
}

/// The fields of the job that a body stands for.
pub fn job(body: Object) -> Result<Object> {
    for name in ["temperature", "top_p", "top_k", "repetition_penalty"] {
        refuse(&body, name, |_| false, "is not supported: sampling is fixed here; /v1/jobs has more options")?;
    }
    for name in ["ref_audio", "ref_text", "language", "task_type"] {
        refuse(&body, name, |_| false, "is not supported: the song comes from `instructions` and `input` alone")?;
    }
    refuse(&body, "voice", |it| it == "default", "must be \"default\"; describe the singer in `instructions`")?;
    refuse(&body, "speed", |it| it.as_f64() == Some(1.0), "must be 1; give the tempo in `instructions`")?;
    let Body { input, instructions, max_new_tokens } = json::read(&body)?;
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
    Ok(json::object(json!({"caption": instructions, "lyrics": input, "duration": duration})))
}

/// Refuses a field that is there with any value but null or the `harmless` one.
fn refuse(body: &Object, name: &str, harmless: impl Fn(&Value) -> bool, why: &str) -> Result<()> {
    let is_given = body.get(name).is_some_and(|value| !value.is_null() && !harmless(value));
    ensure!(!is_given, Refusal::field(name, format!("{name} {why}")));
    Ok(())
}
