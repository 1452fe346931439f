//! Text that is given in an option, or in a file.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_model::files::{decode_text, read_up_to};

use crate::internal::terminal::say;

/// The text of `option`, or of the file in `option`-file.
pub fn given(option: &str, text: &Option<String>, file: &Option<PathBuf>) -> Result<Option<String>> {
    if let Some(text) = text.as_ref().filter(|text| Path::new(text).is_file()) {
        let instead =
            if option == "--reference-text" { ", and does not read".into() } else { format!("; {option}-file reads") };
        say(format_args!("note: {option} takes `{text}` as the text itself{instead} that file"));
    }
    let Some(path) = file else { return Ok(text.clone()) };
    let limit = crate::order::most_bytes(option.trim_start_matches("--"));
    let bytes = || match path == Path::new("-") {
        true => read_up_to(std::io::stdin(), limit),
        false => read_up_to(File::open(path)?, limit),
    };
    bytes()
        .and_then(|bytes| decode_text(&bytes))
        .map(Some)
        .with_context(|| format!("cannot read {option}-file {}", path.display()))
}
