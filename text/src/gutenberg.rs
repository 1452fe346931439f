//! Project Gutenberg puts a header before each book and a licence after it, in every format, and marks where they meet.

use regex::Regex;

use crate::{Block, pattern};

/// A long title wraps onto a second line. Before 2003, the small print came first.
fn start() -> &'static Regex {
    pattern!(
        r"(?imx) ^\ * (?: \*{3,}\ *START\ OF\ TH(?:E|IS)\ (?:COPYRIGHTED\ )?PROJECT\ GUTENBERG
                          (?:[^*\n]*\n[^*\n]+\*{3})?
                        | \*END[*\ ]+THE\ SMALL\ PRINT ) .*"
    )
}

fn end() -> &'static Regex {
    pattern!(
        r"(?imx) ^\ * (?: \*{3,}\ *END\ OF\ TH(?:E|IS)\ (?:COPYRIGHTED\ )?PROJECT\ GUTENBERG
                        | End\ of\ (?:the\ |this\ )?Project\ Gutenberg (?:['’]s|\ E-?(?:book|text)) )"
    )
}

pub fn has_marker(text: &str) -> bool {
    start().is_match(text) || end().is_match(text)
}

/// What is between the markers, of each book if several were joined. None if there are no markers.
pub fn book(blocks: &[Block]) -> Option<Vec<Block>> {
    let first = blocks.iter().map(Block::words).find(|words| has_marker(words))?;
    let credits = pattern!(r"^(?:Produced|E-?text prepared|This e-?(?:text|[bB]ook) was (?:produced|prepared)) by ");
    // Someone may have cut off the header already.
    let mut is_inside = !start().is_match(first);
    let mut is_first = false;
    let mut book = Vec::new();
    for block in blocks {
        let mut words = block.words();
        if let Some(marker) = start().find(words) {
            words = &words[marker.end()..];
            is_inside = true;
            is_first = true;
        }
        let marker = end().find(words);
        let kept = block.with(&words[..marker.map_or(words.len(), |marker| marker.start())]).filter(|_| is_inside);
        book.extend(kept.filter(|block| !(std::mem::take(&mut is_first) && credits.is_match(block.words()))));
        is_inside &= marker.is_none();
    }
    Some(book)
}
