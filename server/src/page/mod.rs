//! The page's files, built into the program.

/// Each file's name and text.
pub type Files = &'static [(&'static str, &'static str)];

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!($name))),*]
    };
}

pub const SONGS: Files = files![
    "index.html",
    "style.css",
    "studio.css",
    "icon.svg",
    "adapters.js",
    "api.js",
    "card.js",
    "connection.js",
    "controls.js",
    "dom.js",
    "download.js",
    "draft-list.js",
    "drafts.js",
    "editor.js",
    "edits.js",
    "examples.js",
    "export.js",
    "file-fields.js",
    "form.js",
    "hub.js",
    "library.js",
    "limits.js",
    "lyrics.js",
    "main.js",
    "player.js",
    "problems.js",
    "progress.js",
    "settings.js",
    "songs.js",
    "storage.js",
    "take.js",
    "time.js",
    "waveform.js",
];

pub const SPEECH: Files = files![
    "speech/index.html",
    "speech/speech.css",
    "speech/main.js",
    "speech/player.js",
    "style.css",
    "icon.svg",
    "api.js"
];

/// A server has one page, so all its files are at the root.
pub fn path(name: &str) -> String {
    format!("/{}", name.trim_start_matches("speech/").trim_end_matches("index.html"))
}

pub fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}
