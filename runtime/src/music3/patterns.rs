//! Regular expressions, for reading captions and lyrics.

use anyhow::Result;
use fancy_regex::{Regex, Replacer};

/// Compiles a pattern once. `\s` gets Python's meaning, which takes in four control characters more than Unicode's.
macro_rules! regex {
    ($pattern:literal) => {{
        static REGEX: std::sync::LazyLock<fancy_regex::Regex> = std::sync::LazyLock::new(|| {
            fancy_regex::Regex::new(&$pattern.replace(r"\s", r"[\s\x1c-\x1f]")).expect("a valid pattern")
        });
        &*REGEX
    }};
}
pub(super) use regex;

pub(super) fn replace(text: &str, regex: &Regex, with: impl Replacer) -> Result<String> {
    Ok(regex.try_replacen(text, 0, with)?.into_owned())
}
