//! JSON objects from clients, read so that every error names its field in a client's words.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::Field;

/// A JSON object.
pub type Object = Map<String, Value>;

/// What is wrong with one field, which need not be one of the library's.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    field: String,
    message: String,
}

impl Fault {
    /// `message` should name the field itself.
    pub fn new(field: &str, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }
}

/// How a front end words the library's fields.
pub type Wording = fn(Field, Option<&str>) -> String;

/// A job's fields have their names. The rest are options of whoever started the program.
pub fn in_job(field: Field, value: Option<&str>) -> String {
    match field {
        Field::Model
        | Field::Voices
        | Field::Backend
        | Field::Threads
        | Field::Device
        | Field::FlowDevice
        | Field::MemoryLimit => field.as_flag(value),
        _ => field.as_name(value),
    }
}

/// The name of the field that an error is about.
pub fn at_fault(error: &anyhow::Error, wording: Wording) -> Option<String> {
    let own = error.downcast_ref::<Fault>().map(|fault| fault.field.clone());
    own.or_else(|| Some(wording(error.downcast_ref::<crate::Message>()?.field()?, None)))
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Reads a JSON object, in any encoding that a text file may have.
pub fn parse(bytes: &[u8]) -> Result<Object> {
    let text = m3_files::decode_text(bytes).map_err(|error| anyhow!("cannot read the body: {error}"))?;
    ensure!(text.trim_start().starts_with('{'), "the body must be a JSON object");
    serde_json::from_str(&text).map_err(|error| {
        let again = serde_path_to_error::deserialize::<_, Value>(&mut serde_json::Deserializer::from_str(&text));
        let place =
            again.err().map(|error| error.path().to_string()).filter(|path| !matches!(path.as_str(), "." | "?"));
        anyhow!("the body is not valid JSON{}: {error}", place.map(|path| format!(" at {path}")).unwrap_or_default())
    })
}

/// The fields of a struct.
pub fn object(fields: impl Serialize) -> Object {
    if let Ok(Value::Object(object)) = serde_json::to_value(fields) { object } else { Object::new() }
}

/// Reads the fields that `T` has, and ignores any others.
pub fn read<T: DeserializeOwned>(object: &Object) -> Result<T> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let Some(name) = error.path().iter().next().map(ToString::to_string) else { return error.into_inner().into() };
        let error = error.into_inner().to_string();
        let message = match error.split_once("`, expected ").filter(|_| error.starts_with("unknown variant")) {
            Some((_, choices)) => format!("{name} must be one of: {}", choices.replace("one of ", "").replace('`', "")),
            None => format!("{name}: {}", m3_message::plainly(&error)),
        };
        Fault::new(&name, message).into()
    })
}

/// Takes the fields that `T` has out of an object.
pub fn take<T: DeserializeOwned + Serialize + Default>(fields: &mut Object) -> Result<T> {
    read(&object(T::default()).keys().filter_map(|name| fields.remove_entry(name)).collect())
}

/// Refuses any field that is left, and refers to the `manual`.
pub fn ensure_empty(fields: &Object, manual: &str) -> Result<()> {
    match fields.keys().next() {
        Some(name) => bail!(Fault::new(name, format!("unknown field `{name}`; {manual} lists the fields"))),
        None => Ok(()),
    }
}

/// Settings for schemas that stand alone, and in which a choice of names is a plain `enum`.
pub fn schema_settings() -> SchemaSettings {
    fn tidy(schema: &mut Schema) {
        let choices = |one: &Value| match (one.get("const"), one["enum"].as_array()) {
            _ if one["type"] == "null" => Some(vec![Value::Null]),
            (Some(name), _) => Some(vec![name.clone()]),
            (_, names) => names.cloned(),
        };
        for key in ["oneOf", "anyOf"] {
            let Some(forms) = schema.get(key).and_then(Value::as_array) else { continue };
            let Some(names) = forms.iter().map(choices).collect::<Option<Vec<_>>>() else { continue };
            schema.remove(key);
            schema.insert("enum".into(), json!(names.concat()));
        }
        if let Some(Value::String(text)) = schema.get_mut("description") {
            *text = text.replace('\n', " ");
        }
        // Rust's own types, and the null of an option.
        schema
            .ensure_object()
            .retain(|key, value| !(key == "format" || key == "title" || key == "default" && value.is_null()));
    }
    let mut settings = SchemaSettings::draft2020_12();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    // The second pass is for an option of a choice.
    settings.with_transform(RecursiveTransform(tidy)).with_transform(RecursiveTransform(tidy))
}

/// The schema of a type, as a client sends it.
pub fn schema<T: JsonSchema>() -> Value {
    schema_settings().into_generator().into_root_schema_for::<T>().into()
}

/// The schema of each of `T`'s fields: its type, its help and any default or range.
pub fn properties<T: JsonSchema>() -> Object {
    object(&schema::<T>()["properties"])
}

/// Takes a field of text out of an object.
pub fn take_text(object: &mut Object, name: &str) -> Result<Option<String>> {
    let text = serde_json::from_value(object.remove(name).unwrap_or_default());
    text.map_err(|_| Fault::new(name, format!("{name}: expected a string")).into())
}

/// The bytes of a data URL, or none if this is not one. `base64` and its like break their lines, and some clients use
/// the alphabet for URLs.
pub fn data_url(url: &str) -> Option<Result<Vec<u8>>> {
    let (_, data) = url.trim_start().strip_prefix("data:")?.split_once(";base64,")?;
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        byte => byte,
    };
    let data = Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard));
    Some(BASE64.decode(data).context("it is not valid base64"))
}
