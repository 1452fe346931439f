//! From our tags to Vorbis comments, ID3 and MP4.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Cursor;

use anyhow::Result;
use lofty::TextEncoding;
use lofty::config::{ParseOptions, WriteOptions};
use lofty::file::FileType;
use lofty::id3::v2::{ExtendedTextFrame, Frame, Id3v2Tag};
use lofty::mp4::{Atom, AtomData, AtomIdent, Ilst};
use lofty::ogg::OggPictureStorage;
use lofty::ogg::tag::VorbisComments;
use lofty::picture::{Picture, PictureInformation};
use lofty::prelude::{ItemKey, TagExt, TaggedFileExt};
use lofty::probe::Probe;
use lofty::tag::{ItemValue, Tag, TagItem, TagType};

use super::cover::is_jpeg_or_png;
use super::{Chapter, Tags, chapters, is_key};

const ID3_HEADER_BYTES: usize = 10;
const ITUNES: &str = "com.apple.iTunes";
pub const GAPLESS: AtomIdent = AtomIdent::Freeform { mean: Cow::Borrowed(ITUNES), name: Cow::Borrowed("iTunSMPB") };

impl Tags {
    /// A zero would end the text.
    fn written(&self) -> Vec<(String, String)> {
        let texts = self.texts().into_iter().filter(|(_, text)| !text.is_empty());
        texts.map(|(key, text)| (key, text.replace('\0', ""))).collect()
    }

    fn pictures(&self) -> impl Iterator<Item = Picture> {
        self.cover.iter().map(|cover| &*cover.0).chain(&self.foreign.pictures).cloned()
    }

    fn comments(&self) -> Result<VorbisComments> {
        let mut comments = VorbisComments::new();
        for (key, text) in self.written().into_iter().filter(|(key, _)| is_key(key)) {
            comments.push(key, text);
        }
        for picture in self.pictures() {
            let size = PictureInformation::from_picture(&picture).unwrap_or_default();
            comments.insert_picture(picture, Some(size))?;
        }
        Ok(comments)
    }

    /// What an Ogg file's second packet holds.
    pub(crate) fn for_ogg(&self) -> Result<Vec<u8>> {
        bytes_of(&self.comments()?, options())
    }

    /// A FLAC file's header, with these tags in it.
    pub(crate) fn added_to_flac(&self, header: Vec<u8>) -> Result<Vec<u8>> {
        let mut file = Cursor::new(header);
        self.comments()?.save_to(&mut file, options())?;
        Ok(file.into_inner())
    }

    /// What goes before an MP3's frames.
    pub(crate) fn id3(&self) -> Result<Vec<u8>> {
        let mut texts = self.written();
        let chapters = chapters::take_frames(&mut texts, self.foreign.end);
        let mut known = Tag::new(TagType::Id3v2);
        let mut frames = self.foreign.frames.clone();
        // The other tags' frames are few and small, and some share one, so they are read back together.
        let mut others = known.clone();
        for (key, text) in joined(texts) {
            let is_field = Self::default().fields().iter().any(|(name, _)| *name == key);
            match id3_item(&key, &text) {
                Some(item) if known.get(item.key()).is_none() && (is_field || add_if_kept(&mut others, &item)) => {
                    known.push(item);
                }
                _ => frames.push(ExtendedTextFrame::new(TextEncoding::UTF16, key, text).into()),
            }
        }
        self.pictures().for_each(|picture| known.push_picture(picture));
        frames.extend(Id3v2Tag::from(known));
        // They come in the order of a hash table, and equal songs must be equal files.
        let name =
            |frame: &Frame| if let Frame::UserText(own) = frame { own.description.to_string() } else { String::new() };
        frames.sort_by(|a, b| (b.id_str(), name(b)).cmp(&(a.id_str(), name(a))));
        bytes_of(&id3_of(frames.into_iter().chain(chapters)), options())
    }

    /// In the order of their starts.
    pub(crate) fn chapters(&self) -> Vec<Chapter> {
        let mut chapters = Vec::from_iter(chapters::take(&mut self.written()).into_values());
        chapters.sort_by_key(|&(start, _)| start);
        chapters
    }

    /// An MP4's list of tags, which has all but the chapters, and iTunes's note on what to trim.
    pub(crate) fn for_mp4(&self, gapless: String) -> Result<Vec<u8>> {
        let mut texts = self.written();
        chapters::take(&mut texts);
        let mut known = Tag::new(TagType::Mp4Ilst);
        let mut others = vec![Atom::new(GAPLESS, AtomData::UTF8(gapless))];
        for (key, text) in joined(texts) {
            match mp4_item(&key, &text) {
                Some(item) => known.push_unchecked(item),
                None => {
                    let name = AtomIdent::Freeform { mean: ITUNES.into(), name: key.into() };
                    others.push(Atom::new(name, AtomData::UTF8(text)));
                }
            }
        }
        self.pictures().filter(is_jpeg_or_png).for_each(|picture| known.push_picture(picture));
        let mut list = Ilst::from(known);
        others.into_iter().for_each(|atom| list.insert(atom));
        bytes_of(&list, options())
    }

    /// What goes after a WAV's samples. RIFF's own list has no cover, lyrics or fixed encoding, and with it there, ffmpeg
    /// would ignore this chunk.
    pub(crate) fn riff_chunks(&self) -> Result<Vec<u8>> {
        let mut id3 = self.id3()?;
        if id3.is_empty() {
            return Ok(id3);
        }
        id3.resize(id3.len().next_multiple_of(2), 0);
        Ok([&b"id3 "[..], &(id3.len() as u32).to_le_bytes(), &id3].concat())
    }
}

/// One text for each name, which is all that this version of ID3 holds, and all that Apple's players show.
fn joined(texts: Vec<(String, String)>) -> BTreeMap<String, String> {
    let mut joined = BTreeMap::<String, String>::new();
    for (key, text) in texts {
        joined.entry(key).and_modify(|all| *all += &format!("/{text}")).or_insert(text);
    }
    for (number, total) in [("TRACKNUMBER", "TRACKTOTAL"), ("DISCNUMBER", "DISCTOTAL")] {
        if let Some((own, all)) = joined.get(number).cloned().as_deref().and_then(|text| text.split_once('/'))
            && !joined.contains_key(total)
        {
            joined.extend([(number.into(), own.into()), (total.into(), all.into())]);
        }
    }
    joined
}

/// A tag as an atom of its own, if MP4 has one for that name which can hold that text.
fn mp4_item(key: &str, text: &str) -> Option<TagItem> {
    let mut comment = VorbisComments::new();
    comment.push(key.into(), text.into());
    let item = Tag::from(comment).items().next()?.clone();
    let mut alone = Tag::new(TagType::Mp4Ilst);
    alone.push(item.clone());
    let is_same =
        |(name, back): &(String, String)| name == key && back.trim_start_matches('0') == text.trim_start_matches('0');
    Tags::of(&Ilst::from(alone).into()).texts().iter().any(is_same).then_some(item)
}

/// A tag as a frame of its own, if ID3 has one for that name which can hold that text.
fn id3_item(key: &str, text: &str) -> Option<TagItem> {
    let mut comment = VorbisComments::new();
    comment.push(key.replace("LYRICS", "UNSYNCEDLYRICS"), text.into());
    let by_own_name = || Some(TagItem::new(ItemKey::from_key(TagType::Id3v2, key)?, ItemValue::Text(text.into())));
    let item = Tag::from(comment).items().next().cloned().or_else(by_own_name)?;
    let mut alone = Tag::new(TagType::Id3v2);
    (alone.push(item.clone()) && id3_holds(Id3v2Tag::from(alone))).then_some(item)
}

/// Adds an item if all texts then read back as they were given. A frame may hold only a date's year, or one of two names.
fn add_if_kept(tag: &mut Tag, item: &TagItem) -> bool {
    let mut tried = tag.clone();
    tried.push(item.clone());
    let texts = |tag: &Tag| {
        let mut texts =
            Vec::from_iter(Tags::of(tag).texts().into_iter().map(|(_, text)| text.trim_start_matches('0').to_owned()));
        texts.sort();
        texts
    };
    let read_back = || {
        // The reader wants room for the tags that may end a file.
        let file = [bytes_of(&Id3v2Tag::from(tried.clone()), options())?, vec![0; 256]].concat();
        let probe = Probe::with_file_type(Cursor::new(file), FileType::Mpeg);
        anyhow::Ok(probe.options(ParseOptions::new().read_properties(false)).read()?.primary_tag().map(texts))
    };
    let is_kept = read_back().is_ok_and(|back| back == Some(texts(&tried)));
    if is_kept {
        *tag = tried;
    }
    is_kept
}

/// The library drops in silence what this version of ID3 has no place for, so it is tried.
pub fn id3_holds(frames: impl IntoIterator<Item = Frame<'static>>) -> bool {
    bytes_of(&id3_of(frames), options().preferred_padding(0)).is_ok_and(|bytes| bytes.len() > ID3_HEADER_BYTES)
}

fn id3_of(frames: impl IntoIterator<Item = Frame<'static>>) -> Id3v2Tag {
    let mut tag = Id3v2Tag::new();
    for frame in frames {
        tag.insert(frame);
    }
    tag
}

fn bytes_of(tag: &impl TagExt, options: WriteOptions) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !tag.is_empty() {
        tag.dump_to(&mut bytes, options)?;
    }
    Ok(bytes)
}

/// Windows and many car players do not read ID3v2.4.
pub(super) fn options() -> WriteOptions {
    WriteOptions::new().use_id3v23(true)
}
