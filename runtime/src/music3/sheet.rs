//! Lyrics as a list of sections, and the names that people call those by.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use m3_message::{Field, Message, message};

use super::lrc::SyncedLyrics;
use super::{pasted, text};

/// The `section` that says that the new lyrics are the whole song's, however short.
pub const ALL: &str = "all";
/// Of the places that a refusal lists.
pub const MOST_LISTED: usize = 24;
/// Placing takes time by their square, or worse.
const MOST_SECTIONS: usize = 200;

#[derive(Clone, Default)]
pub struct Section {
    /// None for what stands before the first tag.
    pub tag: Option<String>,
    pub lines: Vec<String>,
}

impl Section {
    pub fn sung(&self) -> impl Iterator<Item = &str> {
        self.lines.iter().map(|line| line.trim()).filter(|line| text::is_sung(line))
    }

    pub fn label(&self) -> Label {
        Label::of(self.tag.as_deref().unwrap_or_default())
    }
}

/// What a tag or a user calls a section: `[Verse 2: softly]`, `verse 2` and `verse:2` are the same.
pub struct Label {
    name: String,
    number: Option<usize>,
}

impl Label {
    pub fn of(text: &str) -> Self {
        let text = text.trim().trim_matches(['[', ']']).to_lowercase().replace(" - ", ":");
        let (name, rest) =
            text.split_at(text.find(|it: char| it.is_numeric() || ":(,".contains(it)).unwrap_or(text.len()));
        let digits = rest.trim_start_matches([':', ' ']).split(|it: char| !it.is_ascii_digit()).next();
        Self { name: name.trim().replace(['_', ' '], "-"), number: digits.and_then(|digits| digits.parse().ok()) }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.name.replace('-', "") == other.name.replace('-', "")
    }
}

/// Cleaned lyrics.
#[derive(Default)]
pub struct Sheet(pub Vec<Section>);

impl Sheet {
    pub fn parse(lyrics: &str, is_literal: bool) -> Result<(Self, Vec<Message>)> {
        let (cleaned, notices) = text::lyrics(lyrics, is_literal)?;
        let mut sections = vec![Section::default()];
        for line in cleaned[text::START.len()..].split('\n') {
            let last = sections.last_mut().expect("there is always one");
            // Within a section, a tag such as `[softly]` is a direction, unless a blank line sets it apart.
            let is_within = last.tag.is_some() && last.lines.last().is_none_or(|line| !line.trim().is_empty());
            let names_one = |tag: &str| pasted::names_a_section(&Label::of(tag).name);
            let own = last.tag.as_deref().unwrap_or_default();
            match text::is_tag(line.trim()) && !(is_within && names_one(own)? && !names_one(line)?) {
                true => sections.push(Section { tag: Some(line.trim().into()), lines: Vec::new() }),
                false => last.lines.push(line.into()),
            }
        }
        sections.retain(|section| section.tag.is_some() || section.sung().next().is_some());
        let many = format!("the lyrics have over {MOST_SECTIONS} sections; give them whole, with ");
        ensure!(sections.len() <= MOST_SECTIONS, message!(Invalid, many, (Field::Section, ALL)).about(Field::Lyrics));
        Ok((Self(sections), notices))
    }

    pub fn text(&self) -> String {
        Vec::from_iter(self.0.iter().flat_map(|it| it.tag.iter().chain(&it.lines)).map(String::as_str)).join("\n")
    }

    pub fn sung(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(Section::sung)
    }

    pub fn has_tags(&self) -> bool {
        self.0.iter().any(|section| section.tag.is_some())
    }

    pub fn worded(&self) -> usize {
        self.0.iter().filter(|section| section.sung().next().is_some()).count()
    }

    /// Whether it is plainly less than lyrics for the whole of a `song`.
    pub fn is_part_of(&self, song: &Self) -> bool {
        let (lines, all_lines) = (self.sung().count(), song.sung().count());
        match (self.has_tags(), song.has_tags()) {
            (true, true) => self.0.len() < song.0.len() && song.worded() > 0 && 2 * self.worded() <= song.worded(),
            (false, true) if song.worded() > 1 => lines < all_lines,
            _ => 2 * lines <= all_lines,
        }
    }

    /// Whether it has all the sections with words of a `song` that has several, in their order.
    pub fn spans(&self, song: &Self) -> bool {
        let (mut own, mut wanted) = (self.0.iter(), song.0.iter().filter(|section| section.sung().next().is_some()));
        self.0.len() > 1 && wanted.all(|section| own.any(|it| it.label().is_like(&section.label())))
    }

    /// The number in a section's tag, if those of its name all have their own. Otherwise which of them it is, from 1.
    fn turn(&self, index: usize) -> usize {
        let label = self.0[index].label();
        let namesakes = |sections: &[Section]| {
            Vec::from_iter(sections.iter().map(Section::label).filter(|it| it.is_like(&label)).map(|it| it.number))
        };
        let all = namesakes(&self.0);
        let are_distinct = BTreeSet::from_iter(all.iter().flatten()).len() == all.len();
        label.number.filter(|_| are_distinct).unwrap_or_else(|| namesakes(&self.0[..=index]).len())
    }

    /// The sections that a `part` stands for if it goes at `index`: that one, and those around it that the part has too.
    pub fn around(&self, index: usize, part: &Self) -> Range<usize> {
        let are_alike = |(old, new): &(&Section, &Section)| old.label().is_like(&new.label());
        let own = part.0.iter().position(|section| are_alike(&(&self.0[index], section))).unwrap_or(0);
        let before = self.0[..index].iter().rev().zip(part.0[..own].iter().rev()).take_while(are_alike).count();
        let after = self.0[index + 1..].iter().zip(&part.0[own + 1..]).take_while(are_alike).count();
        index - before..index + 1 + after
    }

    pub fn answers_to(&self, index: usize, wanted: &Label) -> bool {
        self.0[index].label().is_like(wanted) && wanted.number.is_none_or(|number| number == self.turn(index))
    }

    pub fn name(&self, index: usize) -> String {
        format!("{}:{}", self.0[index].label().name, self.turn(index))
    }

    /// Some places, each with its first words.
    pub fn list(&self, places: impl IntoIterator<Item = usize>) -> String {
        let place = |index: usize| match self.0[index].sung().next() {
            Some(line) => format!("{} (\"{}\")", self.name(index), String::from_iter(line.chars().take(32))),
            None => self.name(index),
        };
        let tagged = places.into_iter().filter(|&index| self.0[index].tag.is_some());
        Vec::from_iter(tagged.take(MOST_LISTED).map(place)).join(", ")
    }

    /// From the first line of some sections to the next line after them, or to the song's `end`. None if they have no
    /// line that the `synced` lyrics reach, or those are of other words.
    pub fn times(&self, sections: Range<usize>, synced: &SyncedLyrics, end: f64) -> Option<Range<f64>> {
        let letters = |line: &str| String::from_iter(line.chars().filter(|it| it.is_alphanumeric()));
        let agree = self.sung().zip(&synced.lines).all(|(own, (_, line))| letters(own) == letters(line));
        let before = |index: usize| self.0[..index].iter().flat_map(Section::sung).count();
        let (first, next) = (before(sections.start), before(sections.end));
        let start = synced.lines.get(first).filter(|_| agree && first < next)?.0;
        Some(start..synced.lines.get(next).map_or(end, |line| line.0))
    }

    pub fn replace(&mut self, place: Range<usize>, mut part: Self) {
        if let ([first, ..], [.., last]) = (&self.0[place.clone()], &self.0[place.clone()]) {
            part.0[0].tag = part.0[0].tag.take().or(first.tag.clone());
            // The blank lines between sections are the song's own.
            let is_blank = |line: &&String| line.trim().is_empty();
            let lines = &mut part.0.last_mut().expect("a part is never empty").lines;
            lines.truncate(lines.len() - lines.iter().rev().take_while(is_blank).count());
            lines.extend(last.lines.iter().rev().take_while(is_blank).cloned());
        }
        self.0.splice(place, part.0);
    }
}
