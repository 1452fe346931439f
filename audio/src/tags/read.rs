//! From a file's own kind of tags to ours.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::Result;
use lofty::config::ParseOptions;
use lofty::file::FileType;
use lofty::id3::v2::{Frame, Id3v2Tag};
use lofty::mp4::{AtomData, AtomIdent, Ilst};
use lofty::ogg::tag::VorbisComments;
use lofty::picture::{Picture, PictureType};
use lofty::prelude::{ItemKey, SplitTag, TaggedFileExt};
use lofty::probe::Probe;
use lofty::tag::{Tag, TagItem, TagType};
use symphonia::core::meta::{self, MetadataContainer};

use super::chapters::{self, Chapter};
use super::write::{GAPLESS, id3_holds};
use super::{Cover, Foreign, Tags};
use crate::mp4::read::Movie;

impl Tags {
    /// Those of an audio file. If it has several kinds, the others fill in what its main kind lacks.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let probe = Probe::new(BufReader::new(File::open(&path)?)).guess_file_type()?;
        let file = probe.options(ParseOptions::new().read_properties(false)).read()?;
        let others = file.tags().iter().filter(|tag| tag.tag_type() != file.primary_tag_type());
        let mut tags = file.primary_tag().into_iter().chain(others).map(Self::of).fold(Self::default(), Self::or);
        if file.file_type() == FileType::Mp4 {
            let mut file = File::open(path)?;
            match Movie::read(&mut file)?.and_then(|movie| movie.chapters(&mut file)) {
                Some(chapters) => tags.add_chapters(chapters),
                None => tags.foreign.unwritable.push("any chapters".into()),
            }
        }
        Ok(tags)
    }

    pub(crate) fn of_matroska(found: MetadataContainer) -> Self {
        let mut tags = Self::default();
        // A name may begin with what it is about. ffmpeg's DURATION is of the track as it was encoded.
        let text = |it: &meta::Tag| {
            (
                it.raw.key.rsplit('@').next().unwrap_or_default().replace("PART_NUMBER", "TRACKNUMBER"),
                it.raw.value.to_string(),
            )
        };
        tags.add_texts(found.tags.iter().map(text).filter(|(key, _)| key != "DURATION").collect());
        tags.add_pictures(found.visuals.iter().flat_map(|it| Picture::from_reader(&mut &it.data[..])).collect());
        // ffmpeg puts it in the segment's header, which Symphonia keeps to itself.
        tags.foreign.unwritable.extend(tags.title.is_none().then(|| "any title".into()));
        tags
    }

    pub(crate) fn has_chapters(&self) -> bool {
        self.more.iter().any(|(key, _)| key.starts_with("CHAPTER"))
    }

    /// Unless it has some.
    pub fn add_chapters(&mut self, chapters: Vec<Chapter>) {
        if !self.has_chapters() {
            self.more.extend(chapters::as_text(chapters));
        }
    }

    pub(super) fn of(tag: &Tag) -> Self {
        let mut tags = Self::default();
        let mut texts = match tag.tag_type() {
            TagType::VorbisComments => VorbisComments::from(tag.clone()).take_items().collect(),
            kind => Vec::from_iter(tag.items().filter_map(|item| tags.foreign.text_of(item, kind))),
        };
        match tag.tag_type() {
            TagType::Id3v2 => texts.extend(tags.foreign.rest_of_id3(tag.clone().into())),
            TagType::Mp4Ilst => texts.extend(tags.foreign.rest_of_mp4(tag.clone().into())),
            _ => {}
        }
        tags.add_texts(texts);
        tags.add_pictures(tag.pictures().into());
        tags
    }

    fn add_texts(&mut self, texts: Vec<(String, String)>) {
        for (key, text) in texts {
            let key = key.to_uppercase().replace("UNSYNCEDLYRICS", "LYRICS");
            if let Some((_, field)) = self.fields().into_iter().find(|(name, field)| *name == key && field.is_none()) {
                *field = Some(text);
                continue;
            }
            self.more.push((key, text));
        }
    }

    fn add_pictures(&mut self, mut pictures: Vec<Picture>) {
        pictures.sort_by_key(|picture| picture.pic_type() != PictureType::CoverFront);
        let cover = pictures.iter().enumerate().find_map(|(index, it)| Some((index, Cover::new(it.data()).ok()?)));
        if let Some((index, cover)) = cover {
            pictures.remove(index);
            self.cover = Some(cover);
        }
        self.foreign.pictures = pictures;
    }
}

impl Foreign {
    /// Under its name in Vorbis comments, or else under its own.
    fn text_of(&mut self, item: &TagItem, kind: TagType) -> Option<(String, String)> {
        let own = item.key().map_key(kind).unwrap_or("a tag");
        let Some(text) = item.value().text().or(item.value().locator()) else {
            self.unwritable.push(own.into());
            return None;
        };
        // Programs keep their own notes as comments that have a name.
        if item.key() == ItemKey::Comment && !item.description().is_empty() {
            return Some((item.description().into(), text.into()));
        }
        let mut alone = Tag::new(TagType::VorbisComments);
        alone.push(item.clone());
        let name = if item.key() == ItemKey::EncoderSoftware { "ENCODER" } else { own };
        VorbisComments::from(alone).take_items().next().or(Some((name.into(), text.into())))
    }

    /// The frames that have no counterpart in other kinds of tag.
    fn rest_of_id3(&mut self, tag: Id3v2Tag) -> Vec<(String, String)> {
        let mut texts = Vec::new();
        let mut chapters = Vec::new();
        for frame in Id3v2Tag::from(tag.split_tag().0) {
            match frame {
                Frame::UserText(frame) => texts.push((frame.description.into(), frame.content.into())),
                Frame::Chapter(frame) => {
                    let others = frame.children.iter().filter(|child| child.id_str() != "TIT2");
                    self.unwritable.extend(others.map(|child| format!("the chapters' {}", child.id_str())));
                    chapters.push((frame.times.start, frame.title().map(Into::into)));
                }
                Frame::TableOfContents(_) => {}
                frame if id3_holds([frame.clone()]) => self.frames.push(frame),
                frame => self.unwritable.push(frame.id_str().into()),
            }
        }
        texts.extend(chapters::as_text(chapters));
        texts
    }

    /// The same for MP4's atoms.
    fn rest_of_mp4(&mut self, tag: Ilst) -> Vec<(String, String)> {
        let mut texts = Vec::new();
        for atom in Ilst::from(tag.split_tag().0).into_iter().filter(|atom| *atom.ident() != GAPLESS) {
            let name: String = match atom.ident() {
                AtomIdent::Freeform { name, .. } => name.to_string(),
                AtomIdent::Fourcc(bytes) => bytes.iter().map(|&byte| char::from(byte)).collect(),
            };
            for data in atom.into_data() {
                match data {
                    AtomData::UTF8(text) | AtomData::UTF16(text) => texts.push((name.clone(), text)),
                    _ => self.unwritable.push(name.clone()),
                }
            }
        }
        texts
    }
}
