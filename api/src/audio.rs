//! Writing audio to files and streams.

use std::io::{Seek, Write};
use std::path::Path;

use anyhow::Result;
pub use m3_audio::{AudioWriter, Container, Cover, Format, SampleFormat, Signal, Tags, loudness, retitle};

use crate::order::Work;
use crate::{Destination, Family, Message, Recipe, message};

/// Writes the audio of a WAV, FLAC, MP3, M4A, Ogg or WebM file to `out`, which may be the same file. Any file of that
/// name moves to `m3-replaced/`. Returns what the user should know.
///
/// What `format` and `tags` leave open stays as it is in the source. With no `tags` at all, the file gets none.
pub fn export(
    source: impl AsRef<Path>,
    out: impl AsRef<Path>,
    format: Format,
    tags: Option<&Tags>,
) -> Result<Vec<Message>> {
    Destination::new(Family::Higgs, out.as_ref(), false)?.export(source.as_ref(), format, tags)
}

/// The same, into something that is open and empty. It is to be called `name`, and if their level is to be set, the
/// samples wait beside that.
pub fn export_into(
    source: &Path,
    out: impl Write + Seek + 'static,
    name: &Path,
    format: Format,
    tags: Option<&Tags>,
) -> Result<Vec<Message>> {
    tags.into_iter().try_for_each(Tags::validate)?;
    let is_its_own = |recipe: &Recipe| recipe.audio_sha256 == m3_files::sha256_of_file(source).ok();
    let recipe = Recipe::read(source.with_extension("json")).ok().filter(is_its_own);
    let usual = recipe.map(|recipe| Work::Song(recipe.replay()).own_tags()).unwrap_or_default();
    let mut unread = None;
    let notices = m3_audio::export(source, out, name, format, |own| {
        let Some(given) = tags.cloned() else { return Tags::default() };
        unread = own.is_err().then(|| {
            message!(Quality, format!("any tags of {} are left out, as m3 cannot read them", source.display()))
        });
        given.or(own.unwrap_or_default()).or(usual)
    })?;
    Ok(unread.into_iter().chain(notices).collect())
}
