//! The image on a file's front.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lofty::picture::{MimeType, Picture, PictureInformation, PictureType};
use m3_files::{read_up_to, sha256};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

/// A front cover. Clones are cheap, and JSON has it in base64.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cover(pub(super) Arc<Picture>);

impl Cover {
    /// FLAC holds a picture of up to 16 MB, and stores ask for about 5.
    pub const MAX_BYTES: usize = 10 << 20;

    /// From the bytes of a JPEG or PNG file, which are the kinds that all players show.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let refusal = |why: &str| message!(Invalid, why).about(Field::Cover);
        ensure!(bytes.len() <= Self::MAX_BYTES, refusal("a cover may have up to 10 MB; save it smaller, as JPEG"));
        let is_sound = |picture: &Picture| {
            is_jpeg_or_png(picture)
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

pub(super) fn is_jpeg_or_png(picture: &Picture) -> bool {
    matches!(picture.mime_type(), Some(MimeType::Jpeg | MimeType::Png))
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
