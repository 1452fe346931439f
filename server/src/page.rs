//! The page's files, built into the program.

use axum::body::Bytes;
use include_dir::{Dir, File, include_dir};
use m3_api::{Preset, Settings};
use serde_json::{Value, json};
use strum::VariantArray;

static PAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/page");

/// What the page for speech takes from that for songs.
const SHARED: [&str; 4] = ["style.css", "icon.svg", "api.js", "dom.js"];

/// Each file's name and contents. A server has one page, so all its files are at the root.
pub fn files(speaks: bool) -> impl Iterator<Item = (String, Bytes)> {
    let named = |file: &'static File| (m3_files::name_of(file.path()), file.contents().into());
    let own = PAGE.dirs().filter(move |_| speaks).flat_map(Dir::files).map(named);
    let of_songs = PAGE.files().map(named).chain([("defaults.js".into(), defaults().into())]);
    own.chain(of_songs.filter(move |(name, _)| !speaks || SHARED.contains(&name.as_str())))
}

/// A module with each preset's settings.
fn defaults() -> String {
    let presets = Value::from_iter(Preset::VARIANTS.iter().map(|preset| {
        let mut settings = Settings::default();
        settings.apply(*preset);
        (preset.to_string(), json!(settings))
    }));
    format!("export const PRESETS = {presets};\nexport const TOLERANCES = {:?};\n", Settings::USUAL_TOLERANCES)
}

pub fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}
