//! What a user should know of an adapter, though it changes no weight.

use m3_files as files;
use serde_json::Value;

use crate::container::{Container, Format};

/// Its makers' words are shown up to this many characters.
const LONGEST: usize = 200;

pub struct Advice {
    /// The word that its training captions had, and where in them.
    trigger: Option<(String, &'static str)>,
    strengths: Vec<String>,
}

impl Advice {
    pub fn read(adapter: &Container) -> Self {
        let path = &adapter.path;
        // HOT-Step adds to the file's extension, and the sliders replace it.
        let sidecars = ["safetensors.json", "json"].map(|end| files::read_json(&path.with_extension(end)).ok());
        let noted = |key: &str| sidecars.iter().flatten().find_map(|sidecar| sidecar.get(key));
        let own = |key: &str| match &adapter.format {
            Format::Safetensors(metadata) => metadata.get(key).map(String::as_str),
            _ => None,
        };
        let shown = |text: &str| String::from_iter(files::one_line(text).trim().chars().take(LONGEST));

        let words =
            [own("hot_step_trigger"), own("modelspec.trigger_phrase"), noted("trigger").and_then(Value::as_str)];
        let place = match own("hot_step_trigger_position") {
            Some("append") => "at the end of",
            Some("replace") => "as the whole of",
            _ => "at the start of",
        };
        let scales = noted("recommendedScales").and_then(Value::as_object).into_iter().flatten();
        let scales =
            scales.map(|(key, value)| (key.as_str(), value)).chain(noted("unit_scale").map(|it| ("scale", it)));
        let strength = |(key, value): (&str, &Value)| {
            let value = value.as_f64().filter(|&value| value != 1.0)?;
            Some(match key {
                "scale" => format!("{value} in all"),
                "scaleMlp" => format!("{value} in the MLPs"),
                "scaleAttn" => format!("{value} in attention"),
                other => format!("{value} in the {} layers", shown(other.trim_start_matches("scale")).to_lowercase()),
            })
        };
        Self {
            trigger: words.into_iter().flatten().map(shown).find(|word| !word.is_empty()).map(|word| (word, place)),
            strengths: scales.filter_map(strength).take(8).collect(),
        }
    }

    /// Unless the `caption` has it.
    pub fn trigger(&self, name: &str, caption: Option<&str>) -> Option<String> {
        let (word, place) = self.trigger.as_ref()?;
        let is_there = caption.is_some_and(|caption| words(caption).contains(&words(word)));
        (!is_there).then(|| {
            format!("the adapter {name} was trained with the trigger \"{word}\"; put that {place} the caption")
        })
    }

    pub fn strengths(&self, name: &str) -> Option<String> {
        let strengths = Some(self.strengths.join(", and ")).filter(|list| !list.is_empty())?;
        Some(format!(
            "the adapter {name} is meant for a strength of {strengths}; m3 has one strength for a whole network"
        ))
    }
}

/// With a space around each, so that `pop` is not found in `popular`. Scripts that have no spaces are cut at each letter.
fn words(text: &str) -> String {
    let spaced = |it: char| match it {
        _ if !it.is_alphanumeric() => " ".into(),
        '\u{2e80}'.. => format!(" {it} "),
        _ => it.to_lowercase().to_string(),
    };
    format!(" {} ", Vec::from_iter(String::from_iter(text.chars().map(spaced)).split_whitespace()).join(" "))
}
