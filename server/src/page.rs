//! The page's files, built into the program.

use include_dir::{Dir, File, include_dir};

static PAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/page");

/// What the page for speech takes from that for songs.
const SHARED: [&str; 3] = ["style.css", "icon.svg", "api.js"];

/// Each file's name and contents. A server has one page, so all its files are at the root.
pub fn files(speaks: bool) -> impl Iterator<Item = (String, &'static [u8])> {
    let named = |file: &'static File| (m3_files::name_of(file.path()), file.contents());
    let own = PAGE.dirs().filter(move |_| speaks).flat_map(Dir::files).map(named);
    own.chain(PAGE.files().map(named).filter(move |(name, _)| !speaks || SHARED.contains(&name.as_str())))
}

pub fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}
