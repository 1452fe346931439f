//! What there is to say in a book: its paragraphs, headings and scene breaks. It knows no model.
//!
//! ```text
//! EPUB, HTML file ─ read_file ─┬─ HTML ────────────┬─ html ─ gutenberg ─ marks ─ chapters ─ blocks
//!                       text ──┴─ markdown ─ HTML ─┘
//! ```
//!
//! Where something could be markup or words, it is words.

#![forbid(unsafe_code)]

mod chapters;
#[cfg(feature = "epub")]
mod epub;
mod front_matter;
mod gutenberg;
mod html;
mod markdown;
mod marks;

use std::borrow::Cow;
use std::io::Read;

use anyhow::Result;
use m3_files::read_up_to;

use self::html::Dialect;

/// Of a file of text or HTML, and of all that is unpacked from an EPUB. A long novel has a tenth of this.
const MOST_TEXT_BYTES: u64 = 64_000_000;

/// A pattern that is compiled when it is first used.
macro_rules! pattern {
    ($source:expr) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new(&$source).expect("a valid pattern"));
        &*PATTERN
    }};
}
use pattern;

#[derive(Clone, Debug, PartialEq)]
pub enum Block {
    /// It may have several lines.
    Paragraph(String),
    Heading(String),
    Break,
}

impl Block {
    fn words(&self) -> &str {
        match self {
            Self::Paragraph(words) | Self::Heading(words) => words,
            Self::Break => "",
        }
    }

    /// One of its kind with other words, if there are any.
    fn with(&self, words: &str) -> Option<Self> {
        match (self, words.trim()) {
            (Self::Break, _) => Some(Self::Break),
            (_, "") => None,
            (Self::Paragraph(_), words) => Some(Self::Paragraph(words.into())),
            (Self::Heading(_), words) => Some(Self::Heading(words.into())),
        }
    }
}

#[derive(Debug)]
pub struct Book {
    pub blocks: Vec<Block>,
    /// Whether Project Gutenberg's header or licence was left out.
    pub is_from_gutenberg: bool,
}

impl Book {
    /// Reads plain text, Markdown or HTML whose lines end in `\n`. `is_name` knows what may stand in brackets as a speaker.
    pub fn parse(text: &str, is_name: impl Fn(&str) -> bool) -> Self {
        let blocks = match html::is_document(text) {
            true => html::blocks(text, Dialect::Document),
            false => html::blocks(&markdown::to_html(front_matter::skip(text), &is_name), Dialect::Prose),
        };
        let book = gutenberg::book(&blocks);
        let is_from_gutenberg = book.is_some();
        let unmarked = |block: Block| block.with(&marks::remove(block.words(), &is_name));
        let blocks = Vec::from_iter(book.unwrap_or(blocks).into_iter().filter_map(unmarked));
        Self { blocks: chapters::find(&blocks), is_from_gutenberg }
    }
}

/// The same text to [`Book::parse`]. A page of HTML is cut down to its words, a block to a line.
pub fn condensed(text: &str) -> Cow<'_, str> {
    if html::is_document(text) { html::write(&html::blocks(text, Dialect::Document)).into() } else { text.into() }
}

/// The [condensed] text of a file or a pipe. Its contents say what kind it is, and not its name.
pub fn read_file(mut file: impl Read) -> Result<String> {
    let mut start = Vec::new();
    file.by_ref().take(4).read_to_end(&mut start)?;
    let whole = start.chain(file);
    if start == b"PK\x03\x04" {
        #[cfg(feature = "epub")]
        return Ok(html::write(&epub::blocks(whole)?));
        #[cfg(not(feature = "epub"))]
        anyhow::bail!("it is an archive; to read EPUB, build m3 with its `epub` feature");
    }
    Ok(condensed(&html::decode(&read_up_to(whole, MOST_TEXT_BYTES)?)?).into())
}
