//! Times in a song, as people write them.

use std::borrow::Cow;
use std::fmt;

use anyhow::Result;
use m3_message::message;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

const FORMS: &str = "give seconds, such as 75.5, or minutes and seconds, such as 1:15.5";

/// The seconds in `75.5`, `1:15.5` or `0:01:15.5`.
pub fn parse_time(text: &str) -> Result<f64> {
    let text = text.trim();
    let on_a_clock = || {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
        let parts = Vec::from_iter(whole.split(':'));
        let is_digits = |part: &&str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        // `1:5` could be 1:05 or 1:50.
        let is_sound = parts.len() <= 3
            && parts.iter().chain([&fraction]).all(is_digits)
            && parts[1..].iter().all(|&part| part.len() == 2 && part < "60");
        let seconds = parts.iter().try_fold(0, |sum, part| Some(60 * sum + u64::from(part.parse::<u32>().ok()?)));
        // By way of text, so that 1:15.1 is the very number that 75.1 is.
        format!("{}.{fraction}", seconds.filter(|_| is_sound)?).parse().ok()
    };
    Ok(text.parse().ok().or_else(on_a_clock).ok_or_else(|| message!(Invalid, FORMS))?)
}

/// How JSON has an optional time: as a number of seconds, or as text.
pub struct Time;

impl Time {
    pub fn serialize<S: Serializer>(seconds: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
        seconds.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Null => Ok(None),
            Value::Number(seconds) => Ok(seconds.as_f64()),
            Value::String(text) => parse_time(&text).map(Some).map_err(D::Error::custom),
            _ => Err(D::Error::custom(FORMS)),
        }
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["number", "string", "null"], "minimum": 0, "x-value": "TIME"})
    }
}

/// Seconds, shown as `1:15`, or with `{:.1}` as `1:15.5`.
pub struct Clock(pub f64);

impl fmt::Display for Clock {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let decimals = formatter.precision().unwrap_or(0);
        let unit = 10f64.powi(decimals as i32);
        let rounded = (self.0 * unit).round() / unit;
        let width = if decimals == 0 { 2 } else { 3 + decimals };
        write!(formatter, "{}:{:0width$.decimals$}", (rounded / 60.0).floor(), rounded % 60.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_seconds_or_a_clock() {
        for text in ["75.1", " 1:15.1", "01:15.10", "0:01:15.1"] {
            assert_eq!(parse_time(text).unwrap(), 75.1, "{text}");
        }
        for text in ["", "1:5", "1:75", "-1:15", "1:", ":15", "1:15.", "1,5", "1:15:00:00", "1m", "99999999999:00"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_clock_rounds_before_it_divides() {
        assert_eq!(
            format!("{} {} {:.1} {:.1}", Clock(9.99), Clock(59.6), Clock(65.04), Clock(119.96)),
            "0:10 1:00 1:05.0 2:00.0"
        );
    }
}
