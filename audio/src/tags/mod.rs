//! What a file says about its audio. The tags are encoded apart from it, so that a long file is never in memory whole.

mod chapters;
mod cover;
mod read;
mod retitle;
mod write;

use anyhow::{Result, ensure};
use lofty::id3::v2::Frame;
use lofty::picture::Picture;
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

pub(crate) use self::chapters::Chapter;
pub use self::cover::Cover;
pub use self::retitle::retitle;
use crate::{Container, Signal};

/// The starts of the names of tags that describe a level, and of those that describe an encoding.
const OF_LEVEL: [&str; 4] = ["REPLAYGAIN_", "R128_", "MP3GAIN_", "ITUNNORM"];
const OF_ENCODING: [&str; 3] = ["ENCODER", "ENCODING", "ITUNSMPB"];

/// The tags of an audio file. An empty text is not written, so it removes one that would be carried over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tags {
    pub title: Option<String>,
    pub artist: Option<String>,
    pub album: Option<String>,
    /// Says that a model made it.
    pub comment: Option<String>,
    pub cover: Option<Cover>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lyrics: Option<String>,
    /// All other text, under the names of Vorbis comments, in capitals. A name may come several times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more: Vec<(String, String)>,
    #[serde(skip)]
    foreign: Foreign,
}

/// What a file that was read has beside text and its cover.
#[derive(Clone, Debug, Default, PartialEq)]
struct Foreign {
    pictures: Vec<Picture>,
    /// Only ID3 can hold these.
    frames: Vec<Frame<'static>>,
    /// The names of what m3 cannot write at all.
    unwritable: Vec<String>,
    /// Where its last chapter ends, in milliseconds.
    end: u32,
}

impl Tags {
    /// Of a title, an artist or an album.
    pub const MAX_CHARACTERS: usize = 500;

    /// With only these.
    pub fn named(title: Option<String>, artist: Option<String>, album: Option<String>) -> Self {
        Self { title, artist, album, ..Self::default() }
    }

    /// Adds a tag that is given as `KEY=VALUE`.
    pub fn add(&mut self, pair: &str) -> Result<()> {
        let form = || message!(Invalid, Field::Tag, " takes KEY=VALUE, with a key in plain ASCII, such as genre=Folk");
        let (key, value) = pair.split_once('=').filter(|(key, _)| is_key(key.trim())).ok_or_else(form)?;
        self.more.push((key.trim().to_uppercase(), value.into()));
        Ok(())
    }

    fn fields(&mut self) -> [(&'static str, &mut Option<String>); 5] {
        let Self { title, artist, album, comment, lyrics, .. } = self;
        [("TITLE", title), ("ARTIST", artist), ("ALBUM", album), ("COMMENT", comment), ("LYRICS", lyrics)]
    }

    /// All its text, with the names.
    fn texts(&self) -> Vec<(String, String)> {
        let mut tags = self.clone();
        let fields = tags.fields().map(|(key, text)| Some((key.into(), text.take()?)));
        fields.into_iter().flatten().chain(tags.more).collect()
    }

    /// These, and those of `other` whose names these do not have.
    pub fn or(mut self, mut other: Self) -> Self {
        let own = self.texts();
        let lacks = |name: &str| own.iter().all(|(key, _)| key != name);
        for ((key, text), (_, others)) in self.fields().into_iter().zip(other.fields()) {
            *text = text.take().or(others.take().filter(|_| lacks(key)));
        }
        self.more.extend(other.more.into_iter().filter(|(key, _)| lacks(key)));
        let foreign = if self.foreign == Foreign::default() { other.foreign } else { self.foreign };
        Self { cover: self.cover.or(other.cover), foreign, ..self }
    }

    /// Has the last chapter end after so many samples.
    pub(crate) fn set_length(&mut self, values: usize, Signal { sample_rate, channels }: Signal) {
        self.foreign.end = (1000 * values as u64 / u64::from(sample_rate * u32::from(channels))) as u32;
    }

    /// Drops those that another encoding makes false, and those that another level does.
    pub fn forget(&mut self, encoding: bool, level: bool) {
        let starts = OF_ENCODING.iter().filter(|_| encoding).chain(OF_LEVEL.iter().filter(|_| level));
        self.more.retain(|(key, _)| !starts.clone().any(|start| key.starts_with(start)));
        self.foreign.frames.retain(|frame| !(level && ["RVAD", "RGAD"].contains(&frame.id_str())));
    }

    /// The names of those that a kind of file cannot be given.
    pub fn lost_in(&self, container: Container) -> Vec<String> {
        let mut lost = self.foreign.unwritable.clone();
        if matches!(container, Container::Flac | Container::Opus | Container::M4a) {
            lost.extend(self.foreign.frames.iter().map(|frame| frame.id_str().into()));
        }
        if container == Container::M4a && !self.foreign.pictures.iter().all(cover::is_jpeg_or_png) {
            lost.push("pictures that are not JPEG or PNG".into());
        }
        if matches!(container, Container::Flac | Container::Opus) {
            lost.extend(self.more.iter().map(|(key, _)| key.clone()).filter(|key| !is_key(key)));
        }
        lost.sort();
        lost.dedup();
        lost
    }

    /// Checks that the title, the artist and the album are each one line, of up to 500 characters.
    pub fn validate(&self) -> Result<()> {
        for (field, text) in [(Field::Title, &self.title), (Field::Artist, &self.artist), (Field::Album, &self.album)] {
            let text = text.as_deref().unwrap_or_default();
            ensure!(
                text.chars().count() <= Self::MAX_CHARACTERS && !text.contains(char::is_control),
                message!(Invalid, field, format!(" must be one line of up to {} characters", Self::MAX_CHARACTERS))
            );
        }
        let bytes = self.more.iter().map(|(key, text)| key.len() + text.len()).sum::<usize>();
        ensure!(bytes <= 1 << 20, message!(Invalid, Field::Tag, " takes up to 1 MB of text in all"));
        Ok(())
    }
}

/// Whether a Vorbis comment can have this name.
fn is_key(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| (b' '..=b'}').contains(&byte) && byte != b'=')
}
