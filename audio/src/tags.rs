//! What a file says about its audio. The tags are encoded apart from it, so that a long file is never in memory whole.

use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lofty::config::{ParseOptions, WriteOptions};
use lofty::id3::v2::Id3v2Tag;
use lofty::picture::{MimeType, Picture, PictureInformation, PictureType};
use lofty::prelude::{ItemKey, TagExt, TaggedFileExt};
use lofty::probe::Probe;
use lofty::tag::{Tag, TagType};
use m3_files::{read_up_to, sha256};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

/// A front cover. Clones are cheap, and JSON has it in base64.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cover(Arc<Picture>);

impl Cover {
    /// FLAC holds a picture of up to 16 MB, and stores ask for about 5.
    pub const MAX_BYTES: usize = 10 << 20;

    /// From the bytes of a JPEG or PNG file, which are the kinds that all players show.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let refusal = |why: &str| message!(Invalid, why).about(Field::Cover);
        ensure!(bytes.len() <= Self::MAX_BYTES, refusal("a cover may have up to 10 MB; save it smaller, as JPEG"));
        let is_sound = |picture: &Picture| {
            matches!(picture.mime_type(), Some(MimeType::Jpeg | MimeType::Png))
                && PictureInformation::from_picture(picture).is_ok_and(|it| it.width > 0 && it.height > 0)
        };
        let picture = Picture::from_reader(&mut &*bytes).ok().filter(is_sound);
        let mut picture = picture.ok_or_else(|| refusal("the cover is not a JPEG or PNG image; save it as one"))?;
        picture.set_pic_type(PictureType::CoverFront);
        Ok(Self(picture.into()))
    }

    /// Reads an image's file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let read = || Self::new(&read_up_to(File::open(&path)?, Self::MAX_BYTES as u64)?);
        Ok(read().map_err(|error| {
            message!(Invalid, "cannot use ", (Field::Cover, path.as_ref().display())).because(&error)
        })?)
    }

    /// The image's file.
    pub fn bytes(&self) -> &[u8] {
        self.0.data()
    }

    /// `image/jpeg` or `image/png`.
    pub fn media_type(&self) -> &str {
        self.0.mime_type().map_or("", MimeType::as_str)
    }

    /// Of the image's file.
    pub fn sha256(&self) -> String {
        sha256(self.bytes())
    }
}

impl From<Cover> for String {
    fn from(cover: Cover) -> Self {
        BASE64_STANDARD.encode(cover.bytes())
    }
}

impl TryFrom<String> for Cover {
    type Error = anyhow::Error;

    fn try_from(base64: String) -> Result<Self> {
        Self::new(&BASE64_STANDARD.decode(base64)?)
    }
}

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
}

impl Tags {
    /// Of a title, an artist or an album.
    pub const MAX_CHARACTERS: usize = 500;

    /// With only these.
    pub fn named(title: Option<String>, artist: Option<String>, album: Option<String>) -> Self {
        Self { title, artist, album, ..Self::default() }
    }

    /// Those of an audio file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let probe = Probe::new(BufReader::new(File::open(path)?)).options(ParseOptions::new().read_properties(false));
        let file = probe.guess_file_type()?.read()?;
        let tags = || file.primary_tag().into_iter().chain(file.tags());
        let text = |key| tags().find_map(|tag| tag.get_string(key)).map(String::from);
        let mut pictures = Vec::from_iter(tags().flat_map(Tag::pictures));
        pictures.sort_by_key(|picture| picture.pic_type() != PictureType::CoverFront);
        Ok(Self {
            title: text(ItemKey::TrackTitle),
            artist: text(ItemKey::TrackArtist),
            album: text(ItemKey::AlbumTitle),
            cover: pictures.iter().find_map(|picture| Cover::new(picture.data()).ok()),
            lyrics: text(ItemKey::Lyrics).or(text(ItemKey::UnsyncLyrics)),
            comment: text(ItemKey::Comment),
        })
    }

    /// These, and those of `other` where these have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            title: self.title.or(other.title),
            artist: self.artist.or(other.artist),
            album: self.album.or(other.album),
            cover: self.cover.or(other.cover),
            lyrics: self.lyrics.or(other.lyrics),
            comment: self.comment.or(other.comment),
        }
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
        Ok(())
    }

    fn of_kind(&self, kind: TagType) -> Tag {
        let lyrics = if kind == TagType::Id3v2 { ItemKey::UnsyncLyrics } else { ItemKey::Lyrics };
        let mut tag = Tag::new(kind);
        for (key, text) in [
            (ItemKey::TrackTitle, &self.title),
            (ItemKey::TrackArtist, &self.artist),
            (ItemKey::AlbumTitle, &self.album),
            (ItemKey::Comment, &self.comment),
            (lyrics, &self.lyrics),
        ] {
            if let Some(text) = text.as_ref().filter(|text| !text.is_empty()) {
                // A zero would end the text.
                tag.insert_text(key, text.replace('\0', ""));
            }
        }
        self.cover.iter().for_each(|cover| tag.push_picture(Picture::clone(&cover.0)));
        tag
    }

    pub(super) fn encoded(&self, kind: TagType) -> Result<Vec<u8>> {
        bytes_of(&self.of_kind(kind))
    }

    /// What goes before an MP3's frames.
    pub(super) fn id3(&self) -> Result<Vec<u8>> {
        // They come in the order of a hash table, and equal songs must be equal files.
        let mut frames = Vec::from_iter(Id3v2Tag::from(self.of_kind(TagType::Id3v2)));
        frames.sort_by(|a, b| b.id_str().cmp(a.id_str()));
        let mut tag = Id3v2Tag::new();
        frames.into_iter().for_each(|frame| drop(tag.insert(frame)));
        bytes_of(&tag)
    }

    /// What goes after a WAV's samples. RIFF's own list has no cover, lyrics or fixed encoding, and with it there, ffmpeg
    /// would ignore this chunk.
    pub(super) fn riff_chunks(&self) -> Result<Vec<u8>> {
        let mut id3 = self.id3()?;
        if id3.is_empty() {
            return Ok(id3);
        }
        id3.resize(id3.len().next_multiple_of(2), 0);
        Ok([&b"id3 "[..], &(id3.len() as u32).to_le_bytes(), &id3].concat())
    }

    /// A FLAC file's header, with these tags in it.
    pub(super) fn added_to_flac(&self, header: Vec<u8>) -> Result<Vec<u8>> {
        let mut file = Cursor::new(header);
        self.of_kind(TagType::VorbisComments).save_to(&mut file, options())?;
        Ok(file.into_inner())
    }
}

fn bytes_of(tag: &impl TagExt) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !tag.is_empty() {
        tag.dump_to(&mut bytes, options())?;
    }
    Ok(bytes)
}

/// Windows and many car players do not read ID3v2.4.
fn options() -> WriteOptions {
    WriteOptions::new().use_id3v23(true)
}
