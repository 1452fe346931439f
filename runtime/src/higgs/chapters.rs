//! The chapters of some speech: one for each heading, from where it is spoken.

use m3_message::{Message, message};

use super::report::Piece;
use super::tags;

/// Vorbis comments number them with three digits.
const MOST_CHAPTERS: usize = 999;
/// In characters.
const LONGEST_TITLE: usize = 200;

#[derive(Default)]
pub struct Chapters {
    /// Each one's start in seconds, and its heading.
    found: Vec<(f64, String)>,
    /// Where the last heading ended.
    end_s: Option<f64>,
}

impl Chapters {
    /// Takes each piece in turn.
    pub fn add(&mut self, piece: &Piece) {
        if !piece.heading {
            return;
        }
        match self.found.last_mut() {
            // A long heading has several pieces, with no pause between them.
            Some((_, heading)) if self.end_s == Some(piece.start_s) => heading.extend([" ", &piece.text]),
            _ => self.found.push((piece.start_s, piece.text.clone())),
        }
        self.end_s = Some(piece.end_s);
    }

    /// Each one's start in milliseconds and its title, and a warning if there are more than a file holds.
    pub fn finish(self) -> (Vec<(u32, Option<String>)>, Option<Message>) {
        let chapter = |(start_s, heading): &(f64, String)| {
            let words = Vec::from_iter(tags::without(heading).split_whitespace().map(m3_files::one_line)).join(" ");
            let title = String::from_iter(words.chars().take(LONGEST_TITLE));
            ((start_s * 1e3).round() as u32, Some(title).filter(|title| !title.is_empty()))
        };
        let warning = format!("only the first {MOST_CHAPTERS} of the {} headings are chapters", self.found.len());
        let warning = (self.found.len() > MOST_CHAPTERS).then(|| message!(Output, warning, "; split the text"));
        (self.found.iter().take(MOST_CHAPTERS).map(chapter).collect(), warning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heading(text: &str, start_s: f64) -> Piece {
        let piece = serde_json::json!({
            "text": text, "heading": true, "start_s": start_s, "end_s": start_s + 1.0,
            "prompt_tokens": 0, "kept_tokens": 0, "rows": 0, "frames": 0, "ended": true, "number": 1, "draws": 1,
        });
        serde_json::from_value(piece).unwrap()
    }

    #[test]
    fn higgs_a_heading_is_one_chapter_up_to_the_most_that_a_file_holds() {
        let mut chapters = Chapters::default();
        chapters.add(&heading("<|emotion:awe|>I.\nThe", 0.25));
        chapters.add(&heading("<|emotion:awe|>Mill", 1.25));
        (2..=1000).for_each(|number| chapters.add(&heading("More", 2.0 * f64::from(number))));
        let (chapters, warning) = chapters.finish();
        assert_eq!(chapters[..2], [(250, Some("I. The Mill".into())), (4000, Some("More".into()))]);
        assert!(chapters.len() == 999 && warning.unwrap().to_string().contains("999 of the 1000"));
    }
}
