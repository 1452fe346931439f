//! Reading and writing each kind of file. `tools/check_lossy.py` holds the lossy ones against ffmpeg.

#[path = "../common/mod.rs"]
mod common;
mod headers;
mod joined;
mod writing;

use std::fs::{self, File};

use anyhow::Result;
use m3_audio::{Format, Tags};

/// The new file, and the notices.
fn export(source: &[u8], format: Format) -> Result<(Vec<u8>, String)> {
    let folder = tempfile::tempdir()?;
    let [from, to] = ["source", "out"].map(|name| folder.path().join(name));
    fs::write(&from, source)?;
    let notices = m3_audio::export(&from, File::create(&to)?, &to, format, Result::unwrap_or_default)?;
    Ok((fs::read(to)?, notices.iter().map(|notice| format!("{notice}\n")).collect()))
}

fn tags_of(file: &[u8]) -> Tags {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, file).unwrap();
    Tags::read(&path).unwrap()
}

fn refusal<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it was read"))
}
