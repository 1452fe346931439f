//! Chapters, which Vorbis comments hold as `CHAPTER001=00:01:30.000` and `CHAPTER001NAME=Title`, and ID3 as frames.

use std::borrow::Cow;
use std::collections::BTreeMap;

use lofty::TextEncoding;
use lofty::id3::v2::{
    ChapterFrame, ChapterTableOfContentsFrame, CtocFlags, Frame, FrameId, FrameList, TextInformationFrame,
};

/// Its start in milliseconds, and its title.
pub type Chapter = (u32, Option<String>);

pub fn as_text(mut chapters: Vec<Chapter>) -> Vec<(String, String)> {
    chapters.sort_by_key(|&(start, _)| start);
    let texts = |(number, (start, title)): (u32, Chapter)| {
        let seconds = start / 1000;
        let time = format!("{:02}:{:02}:{:02}.{:03}", seconds / 3600, seconds / 60 % 60, seconds % 60, start % 1000);
        let title = title.map(|title| (format!("CHAPTER{number:03}NAME"), title));
        [(format!("CHAPTER{number:03}"), time)].into_iter().chain(title)
    };
    (1..).zip(chapters).flat_map(texts).collect()
}

/// Takes the chapters out of some tags, with their numbers.
pub fn take(texts: &mut Vec<(String, String)>) -> BTreeMap<u32, Chapter> {
    let number = |key: &str| key.strip_prefix("CHAPTER")?.parse::<u32>().ok();
    let millis = |time: &str| {
        let seconds = time.split(':').try_fold(0.0, |sum, part| Some(60.0 * sum + part.trim().parse::<f64>().ok()?));
        seconds.map(|seconds| (1000.0 * seconds).round() as u32)
    };
    let mut chapters = BTreeMap::<u32, Chapter>::new();
    texts.retain(|(key, time)| {
        number(key).zip(millis(time)).map(|(at, start)| chapters.insert(at, (start, None))).is_none()
    });
    texts.retain(|(key, title)| {
        let chapter = key.strip_suffix("NAME").and_then(number).and_then(|at| chapters.get_mut(&at));
        chapter.map(|chapter| chapter.1 = Some(title.clone())).is_none()
    });
    chapters
}

/// The same as ID3's frames. The last chapter lasts until `end`.
pub fn take_frames(texts: &mut Vec<(String, String)>, end: u32) -> Vec<Frame<'static>> {
    let chapters = take(texts);
    let ids = Vec::from_iter(chapters.keys().map(|number| Cow::from(format!("ch{number}"))));
    let ends = chapters.values().skip(1).map(|&(start, _)| start).chain([end]);
    let frame = |((id, (start, title)), end): ((&Cow<'static, str>, &Chapter), u32)| {
        let mut children = FrameList::new();
        if let Some(title) = title.clone() {
            children
                .insert(TextInformationFrame::new(FrameId::Valid("TIT2".into()), TextEncoding::UTF16, title).into());
        }
        ChapterFrame::new(id.clone(), *start..end.max(*start), u32::MAX..u32::MAX, children).into()
    };
    let mut frames: Vec<Frame> = ids.iter().zip(chapters.values()).zip(ends).map(frame).collect();
    // A table counts its entries in one byte, and players do without one.
    if (1..=255).contains(&ids.len()) {
        let flags = CtocFlags { top_level: true, ordered: true };
        frames.push(ChapterTableOfContentsFrame::new("toc", flags, ids, FrameList::new()).into());
    }
    frames
}
