//! Text that is given in an option, or in a file.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use m3_api::order::read_text;

use crate::terminal::say;

/// The text of `--option`, or of the file in `--option-file`.
pub fn given(option: &str, text: Option<String>, file: Option<&Path>) -> Result<Option<String>> {
    if let Some(text) = text.as_ref().filter(|text| Path::new(text).is_file()) {
        let instead =
            if option == "reference-text" { ", and does not read".into() } else { format!("; --{option}-file reads") };
        say(format_args!("note: --{option} takes `{text}` as the text itself{instead} that file"));
    }
    let Some(path) = file else { return Ok(text) };
    let read = || {
        if path == Path::new("-") { read_text(std::io::stdin(), option) } else { read_text(File::open(path)?, option) }
    };
    read().map(Some).with_context(|| format!("cannot read --{option}-file {}", path.display()))
}
