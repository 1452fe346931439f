//! Subtitles, as SRT or WebVTT.
//!
//! The model tells only where a piece starts and ends. A long piece is cut into cues that a screen has room for, and
//! they share its time by their letters.

use std::path::Path;

use anyhow::Result;
use m3_message::{Field, message};

use super::pieces::{letters, split};
use super::report::Piece;
use super::tags;

/// In characters, as broadcasters have it. A cue has two lines.
const LINE: usize = 42;

/// A kind of subtitle file.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SubtitleFormat {
    Srt,
    Vtt,
}

impl SubtitleFormat {
    /// By a file's extension.
    pub fn of(path: &Path) -> Result<Self> {
        let is_named = |kind: &Self| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(kind.extension()));
        let unknown = || message!(Invalid, Field::Subtitles, format!(": {} must end in .srt or .vtt", path.display()));
        Ok([Self::Srt, Self::Vtt].into_iter().find(is_named).ok_or_else(unknown)?)
    }

    /// Without the dot.
    pub fn extension(self) -> &'static str {
        if self == Self::Srt { "srt" } else { "vtt" }
    }
}

pub struct Subtitles {
    is_vtt: bool,
    cues: usize,
}

impl Subtitles {
    pub fn new(format: SubtitleFormat) -> Self {
        Self { is_vtt: format == SubtitleFormat::Vtt, cues: 0 }
    }

    pub fn header(&self) -> &'static str {
        if self.is_vtt { "WEBVTT\n\n" } else { "" }
    }

    pub fn cues(&mut self, piece: &Piece) -> String {
        let (words, mut file, mut said) = (m3_files::one_line(&tags::without(&piece.text)), String::new(), 0);
        let texts = split(&words, 2 * LINE, &mut String::new());
        let total = texts.iter().map(|text| letters(text).max(1)).sum::<usize>() as f64;
        for text in texts.iter().filter(|_| letters(&words) > 0) {
            let [start, end] = [said, said + letters(text).max(1)]
                .map(|share| self.time(piece.start_s + (piece.end_s - piece.start_s) * share as f64 / total));
            said += letters(text).max(1);
            self.cues += 1;
            file += &format!("{}\n{start} --> {end}\n{}\n\n", self.cues, self.escape(&wrap(text)));
        }
        file
    }

    fn time(&self, seconds: f64) -> String {
        let (millis, point) = ((seconds * 1e3).round() as u64, if self.is_vtt { '.' } else { ',' });
        format!(
            "{:02}:{:02}:{:02}{point}{:03}",
            millis / 3_600_000,
            millis / 60_000 % 60,
            millis / 1000 % 60,
            millis % 1000
        )
    }

    /// SRT has no escapes, so what its readers would take for a time or a style is broken up by a word joiner.
    fn escape(&self, text: &str) -> String {
        match self.is_vtt {
            true => text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            false => text.replace("-->", "--\u{2060}>").replace('<', "<\u{2060}").replace("{\\", "{\u{2060}\\"),
        }
    }
}

/// One line, or two that are broken at the space nearest the middle.
fn wrap(text: &str) -> String {
    let mut text = Vec::from_iter(text.split_whitespace()).join(" ");
    let middle = text.match_indices(' ').map(|(at, _)| at).min_by_key(|at| at.abs_diff(text.len() / 2));
    if let Some(at) = middle.filter(|_| text.chars().count() > LINE) {
        text.replace_range(at..=at, "\n");
    }
    text
}
