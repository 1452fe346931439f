//! A text as it is to be spoken: its pieces, each with its voice and the pause before it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use m3_message::{Field, Message, message};
use m3_text::{Block, Book};
use serde::{Deserialize, Serialize};

use super::pieces::{clean, is_blank, letters, split};
use super::tags;
use super::voices::{DEFAULT, Folder};

/// In seconds.
const BREAK: f32 = 1.5;
const BEFORE_HEADING: f32 = 1.5;
const AFTER_HEADING: f32 = 0.8;
const AT_NEW_VOICE: f32 = 0.3;

/// About three seconds of speech.
const LEAD_LETTERS: usize = 40;

/// In characters. What is longer in brackets is no name.
const LONGEST_NAME: usize = 60;
const MOST_NAMES_LISTED: usize = 5;

/// The name of one of the folder's voices, or none for the request's own.
pub type Role = Option<String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Passage {
    pub text: String,
    pub voice: Role,
    /// The silence before it.
    pub pause_s: f32,
    pub heading: bool,
}

impl Passage {
    /// Lower for one that makes a better clip of its voice.
    pub fn unfitness_to_lead(&self) -> (bool, bool) {
        (self.heading, letters(&self.text) < LEAD_LETTERS)
    }
}

#[derive(Debug, Default)]
pub struct Script {
    pub pieces: Vec<Passage>,
    pub end_pause_s: f32,
    pub notices: Vec<Message>,
}

impl Script {
    pub fn parse(text: &str, piece_size: usize, folder: &Folder) -> Result<Self> {
        let text = clean(&m3_text::condensed(text));
        let blank = message!(Invalid, "the text is empty, or only sets a delivery; give something to say");
        ensure!(!is_blank(&text), blank.about(Field::Text));
        let mut writer = Writer::new(piece_size, folder);
        writer.script.notices.extend(tags::check_form(&text)?);
        let book = Book::parse(&text, |name| folder.name(name).is_some());
        if book.is_from_gutenberg {
            let notice = message!(Text, "Project Gutenberg's header and licence are left out");
            writer.script.notices.push(notice.about(Field::Text));
        }
        book.blocks.iter().for_each(|block| writer.add(block));
        Ok(writer.finish())
    }

    /// With no voice given, the piece that is drawn first and serves as the clip for the rest. A heading or a byline is too short.
    pub fn lead(&self) -> Option<usize> {
        let own = self.pieces.iter().enumerate().filter(|(_, piece)| piece.voice.is_none());
        own.min_by_key(|(_, piece)| piece.unfitness_to_lead()).map(|(index, _)| index)
    }
}

/// Whether a text gives the model anything to make a sound of.
fn is_audible(text: &str) -> bool {
    letters(text) > 0 || tags::all(text).any(|(_, tag)| tags::is_sound(tag))
}

struct Writer<'a> {
    script: Script,
    piece_size: usize,
    folder: &'a Folder,
    /// The next piece as far as it is known. Its text runs on to the next pause, and is cut then.
    next: Passage,
    /// The delivery tags that hold for each voice.
    deliveries: BTreeMap<Role, String>,
    unknown_names: BTreeSet<String>,
}

impl<'a> Writer<'a> {
    fn new(piece_size: usize, folder: &'a Folder) -> Self {
        let (script, next, deliveries, unknown_names) = Default::default();
        Self { script, piece_size, folder, next, deliveries, unknown_names }
    }

    fn add(&mut self, block: &Block) {
        match block {
            Block::Break => self.pause(BREAK),
            Block::Paragraph(text) => self.add_lines(text),
            Block::Heading(text) => {
                self.cut();
                self.pause(if self.script.pieces.is_empty() { 0.0 } else { BEFORE_HEADING });
                self.next.heading = true;
                self.add_lines(text);
                self.pause(AFTER_HEADING);
                self.next.heading = false;
            }
        }
    }

    fn add_lines(&mut self, text: &str) {
        let is_verse = text.contains('\n');
        for mut line in text.lines() {
            if let Some((voice, rest)) = self.change_of_voice(line) {
                if voice != self.next.voice {
                    self.cut();
                    self.pause(if self.script.pieces.is_empty() { 0.0 } else { AT_NEW_VOICE });
                    self.next.voice = voice;
                }
                line = rest;
            }
            // Such as `* * *` or `⁂`. Within a paragraph, it may instead be a mark that was wrapped onto the next line.
            let is_ornament = !is_audible(line) && tags::all(line).next().is_none() && !line.trim().is_empty();
            match is_ornament && (!is_verse || line.chars().count() > 2 || line.starts_with(['#', '⁂', '§'])) {
                true => self.pause(BREAK),
                false => self.next.text.extend([line, "\n"]),
            }
        }
        self.next.text.push('\n');
    }

    /// The voice that a line begins by naming, and the rest of it.
    fn change_of_voice<'l>(&mut self, line: &'l str) -> Option<(Role, &'l str)> {
        let (name, rest) = line.strip_prefix('[')?.split_once(']').filter(|_| !self.folder.is_empty())?;
        let (name, rest) = (name.trim(), rest.strip_prefix([':', '：']).unwrap_or(rest).trim_start());
        if let Some(known) = self.folder.name(name) {
            return Some((Some(known.into()), rest));
        }
        if name.eq_ignore_ascii_case(DEFAULT) {
            return Some((None, rest));
        }
        if name.starts_with(char::is_alphabetic) && name.chars().count() <= LONGEST_NAME {
            self.unknown_names.insert(format!("[{name}]"));
        }
        None
    }

    /// Pauses that meet do not add up.
    fn pause(&mut self, seconds: f32) {
        self.cut();
        self.next.pause_s = self.next.pause_s.max(seconds);
    }

    fn cut(&mut self) {
        let delivery = self.deliveries.entry(self.next.voice.clone()).or_default();
        for text in split(&std::mem::take(&mut self.next.text), self.piece_size, delivery) {
            if is_audible(&text) {
                self.script.pieces.push(Passage { text, ..self.next.clone() });
                self.next.pause_s = 0.0;
            } else {
                self.next.pause_s = self.next.pause_s.max(AFTER_HEADING);
            }
        }
    }

    fn finish(mut self) -> Script {
        self.cut();
        if !self.unknown_names.is_empty() {
            let names = Vec::from_iter(self.unknown_names.into_iter().take(MOST_NAMES_LISTED)).join(", ");
            let notice = format!(" has no voice for {names}, so that is read as text");
            self.script.notices.push(message!(Text, "the folder of ", Field::Voices, notice));
        }
        if self.script.pieces.is_empty() {
            self.next.pause_s = self.next.pause_s.max(AFTER_HEADING);
            self.script.notices.push(message!(Text, "the text has no words, so it is only a pause").about(Field::Text));
        }
        Script { end_pause_s: self.next.pause_s, ..self.script }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(text: &str) -> (String, Script) {
        let script = Script::parse(text, 600, &Folder::of(["Ann.wav".into(), "Old Tom.m4a".into()])).unwrap();
        let show =
            |piece: &Passage| format!("{} {} {}", piece.pause_s, piece.voice.as_deref().unwrap_or("-"), piece.text);
        (Vec::from_iter(script.pieces.iter().map(show)).join("/"), script)
    }

    #[test]
    fn higgs_headings_and_scene_breaks_of_any_form_become_pauses() {
        for mark in ["* * *", "***", "---", "___", "#", "⁂", "~~~", "~ ~ ~", "= = =", "◆◇◆", "＊＊＊", "• • •", "..."]
        {
            let (shown, script) = script(&format!("{mark}\n\nOne.\n\n{mark}\n\n{mark}\n\nTwo.\n\n{mark}"));
            assert_eq!((&shown[..], script.end_pause_s > 0.0), ("1.5 - One./1.5 - Two.", true), "{mark}");
        }
        assert_eq!(script("One.\n~ ~ ~\nTwo\n.").0, "0 - One./1.5 - Two\n.");
        let (shown, script) = script("# A\nOne.\n\nTwo.\n## B\nThree.");
        assert_eq!((&shown[..], script.lead()), ("0 - A/0.8 - One.\n\nTwo./1.5 - B/0.8 - Three.", Some(1)));
        assert_eq!(
            self::script("# A\nby Ann\n## B\nThe keeper climbed the stairs, and he lit the lamp.").1.lead(),
            Some(3)
        );
    }

    #[test]
    fn higgs_a_name_changes_the_voice_if_the_folder_has_it() {
        let (shown, script) = script(
            "<|a:x|>One.\n[ANN] Two.\nThree [Ann].\n\n**[old tom]:** Four.\n[Bob] Five.\n\n[Ann]\n\nSix.\n[default] End.",
        );
        let expected =
            "0 - <|a:x|>One./0.3 Ann Two.\nThree [Ann]./0.3 Old Tom Four.\n[Bob] Five./0.3 Ann Six./0.3 - <|a:x|>End.";
        assert_eq!(shown, expected);
        assert!(script.notices[0].to_string().contains("no voice for [Bob],"));
    }

    #[test]
    fn higgs_html_keeps_control_tags_and_voices() {
        let page = "<html><script>a = '<|'</script><h2>One</h2><p>&lt;|a:x|&gt;Two,<br>[Ann] three <|sfx:y|>.";
        let (shown, script) = script(page);
        assert_eq!(shown, "0 - One/0.8 - <|a:x|>Two,/0.3 Ann three <|sfx:y|>.");
        assert_eq!(script.notices, []);
    }

    #[test]
    fn higgs_no_text_panics_or_gives_a_piece_without_words() {
        let parts = [
            "word", " ", "\n", "\n\n", ". ", "*", "#", "- ", "[Ann]", "]:", "`", "~~~", "|", "<|a:x|>", "。", "é", "1.",
        ];
        let (mut random, folder) = (fastrand::Rng::with_seed(0), Folder::of(["Ann.wav".into()]));
        for _ in 0..500 {
            let text = String::from_iter((0..40).map(|_| *random.choice(&parts).unwrap()));
            let pieces = Script::parse(&text, 20, &folder).unwrap().pieces;
            assert!(pieces.iter().all(|piece| letters(&piece.text) > 0), "{text:?}");
        }
    }
}
