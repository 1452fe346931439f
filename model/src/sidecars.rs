//! The released model's configs, built in, and the config files that we write.

use serde_json::{Value, json};

use crate::{Component, Configs};

pub const ROOT_CONFIG: &str = include_str!("../sidecars/config.json");
pub const TOKENIZER_CONFIG: &str = include_str!("../sidecars/tokenizer_config.json");

pub fn released_json(component: Component) -> Value {
    let text = match component {
        Component::LanguageModel => include_str!("../sidecars/language_model.json"),
        Component::DepthDecoder => include_str!("../sidecars/rvq_depth_decoder.json"),
        Component::ConditionEncoder => include_str!("../sidecars/condition_encoder.json"),
        Component::Transformer => include_str!("../sidecars/transformer.json"),
        Component::Vocoder => include_str!("../sidecars/vocoder.json"),
        Component::Codec => "{}",
    };
    serde_json::from_str(text).expect("the built-in configs are JSON")
}

/// The configs of MiniMax Music 3 as released.
pub fn released_configs() -> Configs {
    Configs::from_json(|component| Ok(released_json(component))).expect("the built-in configs are valid")
}

/// The released config of a component, with the keys of `changes` replaced.
pub fn amended(component: Component, changes: &Value) -> Value {
    let mut json = released_json(component);
    for (key, value) in changes.as_object().into_iter().flatten() {
        json[key] = value.clone();
    }
    json
}

/// A component's config file. It is made from the typed values, so every layout of one model gives the same bytes.
pub fn render(configs: &Configs, component: Component) -> String {
    let mut json = amended(component, &configs.to_json(component));
    if component == Component::LanguageModel {
        json["layer_types"] = json!(vec!["full_attention"; configs.language_model.num_hidden_layers]);
    }
    pretty(json)
}

pub fn pretty(mut json: Value) -> String {
    json.sort_all_objects();
    format!("{json:#}\n")
}
