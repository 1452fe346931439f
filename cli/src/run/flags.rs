//! Flags from the library's options. Each is made from a field's schema, and read as that field of a JSON object.

use std::ops::Deref;

use clap::builder::{BoolValueParser, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use m3_api::order::json::{self, Object};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Fields that only some commands have a flag for, or that a flag would not suit.
const NO_FLAG: [&str; 5] = ["variant", "format", "tags", "no_download", "reference_codes"];

/// A flag for each field of `T`. One that the command has already sets this field too.
pub struct Flags<T>(pub T);

impl<T> Deref for Flags<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: JsonSchema + DeserializeOwned> Args for Flags<T> {
    fn augment_args(mut command: Command) -> Command {
        for (name, schema) in json::properties::<T>() {
            if !NO_FLAG.contains(&&*name) && command.get_arguments().all(|arg| *arg.get_id() != name) {
                command = command.arg(flag::<T>(name, &schema));
            }
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: JsonSchema + DeserializeOwned> FromArgMatches for Flags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |(name, schema): (String, Value)| {
            let mut values = matches.try_get_many::<Value>(&name).ok()??.cloned();
            Some((name, if is(&schema, "array") { values.collect() } else { values.next()? }))
        };
        let fields = json::properties::<T>().into_iter().filter_map(given).collect();
        json::read(&fields).map(Self).map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

fn is(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|it| it == kind))
}

fn flag<T: DeserializeOwned>(name: String, schema: &Value) -> Arg {
    let arg = Arg::new(&name).long(name.replace('_', "-")).help(help(schema));
    if is(schema, "boolean") {
        return arg.action(ArgAction::SetTrue).value_parser(BoolValueParser::new().map(Value::from));
    }
    if schema["enum"].is_array() {
        return arg.value_name("KIND").value_parser(names(schema).map(Value::from));
    }
    let (is_list, is_text) = (is(schema, "array"), is(schema, "string") || is(schema, "array"));
    let usual = if is_text {
        "TEXT"
    } else if is(schema, "integer") {
        "N"
    } else {
        "X"
    };
    // Tried alone, so that clap names the flag in any error.
    let parse = move |text: &str| {
        let number = text.parse::<Value>().or(text.parse::<f64>().map(Value::from));
        let value = if is_text { text.into() } else { number.ok().filter(Value::is_number).ok_or("give a number")? };
        let field = if is_list { vec![value.clone()].into() } else { value.clone() };
        let checked = json::read::<T>(&Object::from_iter([(name.clone(), field)]));
        checked.map(|_| value).map_err(|error| error.to_string().trim_start_matches(&format!("{name}: ")).to_owned())
    };
    arg.value_name(schema["x-value"].as_str().unwrap_or(usual).to_owned())
        .allow_negative_numbers(true)
        .action(if is_list { ArgAction::Append } else { ArgAction::Set })
        .value_parser(parse)
}

/// A name in backticks is that of another option.
fn help(schema: &Value) -> String {
    let parts = schema["description"].as_str().unwrap_or_default().trim_end_matches('.').split('`').enumerate();
    let word = |(index, part): (usize, &str)| match (index % 2, part.contains(' ')) {
        (0, _) => part.to_owned(),
        (_, true) => format!("`{part}`"),
        (_, false) => format!("--{}", part.replace('_', "-")),
    };
    let [least, most, usual] = ["minimum", "maximum", "default"].map(|key| match &schema[key] {
        Value::Number(number) => number.as_f64().map(|number| number.to_string()),
        value => value.as_str().filter(|name| !name.is_empty()).map(String::from),
    });
    let range = least.zip(most).map(|(least, most)| format!(" [{least} to {most}]"));
    parts.map(word).chain(range).chain(usual.map(|usual| format!(" [default: {usual}]"))).collect()
}

fn names(schema: &Value) -> PossibleValuesParser {
    let names = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
    // Bare samples are only for programs.
    PossibleValuesParser::new(names.filter(|&name| name != "pcm").map(String::from))
}

/// A parser of the names of an enum of the library's.
pub fn choice<T: JsonSchema + DeserializeOwned + Clone + Send + Sync + 'static>() -> impl TypedValueParser<Value = T> {
    names(&json::schema::<T>()).try_map(|name| serde_json::from_value(name.into()))
}
