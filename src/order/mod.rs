//! Requests as JSON objects, and the events that answer them: what the server, `m3-run batch` and Python share.
//!
//! The server reads [`SongFields`] and [`SpeechFields`] itself, as its clients may name no file. A [`SongOrder`] or a
//! [`SpeechOrder`] has the same fields, from a user of this machine, who may. All of it is built on the public API.

mod common;
pub mod events;
pub mod fields;
mod song;
mod speech;

use std::fs::File;

use anyhow::{Context, Result, ensure};
use m3_model::files::{decode_text, read_up_to};

pub use self::common::{Arithmetic, Common};
use self::fields::{Fault, Object};
pub use self::song::{SongFields, SongOrder, Source, difference, inherit_cover, song_files};
pub use self::speech::{SpeechFields, SpeechOrder};

/// Where a user finds the fields of an order.
const MANUAL: &str = "docs/batch.md";

/// The largest file that may hold the text of `field`: twice the longest text that a request takes, as UTF-16 may be.
pub fn most_bytes(field: &str) -> u64 {
    if field == "text" { 2 * crate::speech::Request::MAX_TEXT_BYTES as u64 + 2 } else { 400_000 }
}

/// Puts the text of any `<field>_file` in `field`.
fn read_text_file(fields: &mut Object, field: &str) -> Result<()> {
    let name = format!("{field}_file");
    let Some(path) = fields::take_text(fields, &name)? else { return Ok(()) };
    let both = Fault::new(&name, format!("give {field} or {name}, not both"));
    ensure!(fields.get(field).is_none_or(|text| text.is_null()), both);
    let read = || decode_text(&read_up_to(File::open(&path)?, most_bytes(field))?);
    let text = read().with_context(|| Fault::new(&name, format!("cannot read {name} {path}")))?;
    fields.insert(field.into(), text.into());
    Ok(())
}
