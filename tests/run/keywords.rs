//! Python's keywords are made from the options' declarations.

use m3::order::json::{Object, properties};
use m3::order::{FileOptions, LoadOptions};
use serde_json::Value;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python/m3/_fields.py");

/// Python has these as arguments, or in forms of its own.
const NO_KEYWORD: [&str; 6] = ["caption", "lyrics", "text", "format", "lora", "reference_codes"];

fn annotation(schema: &Value) -> String {
    if let Some(names) = schema["enum"].as_array() {
        let names = Vec::from_iter(names.iter().filter(|name| name.is_string()).map(Value::to_string));
        return format!("Literal[{}]", names.join(", "));
    }
    let kinds = schema["type"].as_array().cloned().unwrap_or(vec![schema["type"].clone()]);
    let in_python = |kind: &Value| match kind.as_str().unwrap() {
        "null" => None,
        "boolean" => Some("bool"),
        "integer" => Some("int"),
        "number" => Some("float"),
        "string" => Some("str"),
        "array" => Some("list[str]"),
        other => panic!("a field of type {other} needs a keyword of its own"),
    };
    Vec::from_iter(kinds.iter().filter_map(in_python)).join(" | ")
}

fn class(name: &str, fields: Object) -> String {
    let keyword = |(name, schema): (&String, &Value)| {
        format!("    {name}{}: {} | None\n", if name == "from" { "_" } else { "" }, annotation(schema))
    };
    let keywords = String::from_iter(fields.iter().filter(|(name, _)| !NO_KEYWORD.contains(&&name[..])).map(keyword));
    format!("\n\nclass {name}(TypedDict, total=False):\n{keywords}")
}

#[test]
fn pythons_keywords_are_those_that_are_declared() {
    let head = "\"\"\"Written by `M3_WRITE=1 cargo test keywords`, from the options' declarations.\"\"\"\n";
    let module = [
        format!("{head}\nfrom typing import Literal, TypedDict\n"),
        class("LoadFields", properties::<LoadOptions>()),
        class("SongFields", properties::<m3::Overrides>()),
        class("SpeechFields", properties::<m3::speech::Overrides>()),
        class("FileFields", properties::<FileOptions>()),
    ];
    if std::env::var_os("M3_WRITE").is_some() {
        std::fs::write(FILE, module.concat()).unwrap();
    }
    let written = std::fs::read_to_string(FILE).unwrap().replace('\r', "");
    assert!(written == module.concat(), "{FILE} is out of date; run `M3_WRITE=1 cargo test keywords`");
}
