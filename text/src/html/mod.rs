//! The blocks of HTML or XHTML, however badly it is formed. It builds no tree, so nesting costs neither stack nor time.

mod brackets;
pub mod css;
mod elements;

use std::collections::{HashSet, VecDeque};

use anyhow::{Result, ensure};
use encoding_rs::{Encoding, UTF_8};
use html5gum::{State, Token, Tokenizer};

pub use self::elements::Tag;
use self::elements::{Role, ends_before, may_stay_open};
use crate::marks::{self, Setting};
use crate::{Block, pattern};

/// Past this depth, the outermost elements are forgotten.
const MOST_OPEN: usize = 256;
/// In bytes. An element with more text is no mark.
const LONGEST_MARK: usize = 24;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Document,
    /// It was made of text or Markdown. Its lines stay as they are, and what only resembles a tag is words.
    Prose,
}

/// Whether it is a whole page, and not Markdown that begins with an element.
pub fn is_document(text: &str) -> bool {
    pattern!(r"(?is)\A(?:[\s\x{feff}]|<\?xml[^>]*>|<!--.*?-->)*<(?:!doctype\s+html|html|head|body)[\s>]").is_match(text)
}

/// The text of a file, in the charset that it declares if it is a page. Editors save UTF-8 and leave the declaration as
/// it was, so that overrules it.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]);
    let declaration = pattern!(r#"(?i)<(?:\?xml[^>]*encoding|meta[^>]*charset)\s*=\s*["']?([\w-]+)"#);
    let declared = declaration.captures(&head).and_then(|it| Encoding::for_label(it[1].as_bytes()));
    // A page whose declaration could be read as ASCII is not in UTF-16, whatever it says.
    let legacy = declared.map(Encoding::output_encoding).filter(|&charset| charset != UTF_8);
    match legacy.filter(|_| is_document(&head) && str::from_utf8(bytes).is_err()) {
        Some(charset) => {
            let (text, charset, is_malformed) = charset.decode(bytes);
            ensure!(!is_malformed, "it is damaged, or not in {} as it declares", charset.name());
            Ok(text.into())
        }
        None => m3_files::decode_text(bytes),
    }
}

pub fn blocks(html: &str, dialect: Dialect) -> Vec<Block> {
    styled_blocks(html, dialect, &HashSet::new())
}

/// `raised` has the classes that style sheets outside the page raise.
pub fn styled_blocks(html: &str, dialect: Dialect, raised: &HashSet<String>) -> Vec<Block> {
    let html = brackets::settle(html, dialect);
    let raised = [raised, &css::raised_classes_of_page(&html)];
    let is_raised = |class: &str| raised.iter().any(|classes| classes.contains(class));
    let root = Style { keeps_lines: dialect == Dialect::Prose, ..Style::default() };
    let first = read(&html, is_raised, Reader { root, ..Reader::default() });
    // A silent element that lacks its end tag would take the rest of the page with it, and only the end shows which do.
    match first.unclosed.is_empty() {
        true => first.blocks,
        false => read(&html, is_raised, Reader { root, unsilenced: first.unclosed, ..Reader::default() }).blocks,
    }
}

fn read(html: &str, is_raised: impl Fn(&str) -> bool, mut reader: Reader) -> Reader {
    let mut tokens = Tokenizer::new(html);
    while let Some(Ok(token)) = tokens.next() {
        match token {
            Token::StartTag(tag) => {
                let tag = Tag::new(tag);
                if Role::of(&tag.name) == Some(Role::Raw) && !tag.is_empty() {
                    tokens.set_state(State::RawText);
                }
                reader.start(&tag, tag.setting(&is_raised));
            }
            Token::EndTag(tag) => reader.end(&String::from_utf8_lossy(&tag.name)),
            Token::String(text) => reader.text(&String::from_utf8_lossy(&text)),
            _ => {}
        }
    }
    reader.close_to(0);
    reader.end_block();
    reader
}

/// The least HTML that has these blocks. Control tags, which begin with `<|`, stay as they are typed.
pub fn write(blocks: &[Block]) -> String {
    let lines = |words: &str| escape(words).replace("&lt;|", "<|").replace("|&gt;", "|>").replace('\n', "<br>");
    let element = |block: &Block| match block {
        Block::Paragraph(words) => format!("<p>{}\n", lines(words)),
        Block::Heading(words) => format!("<h1>{}</h1>\n", lines(words)),
        Block::Break => "<hr>\n".into(),
    };
    blocks.iter().fold("<html>".into(), |html, block| html + &element(block))
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// What an element passes on to those inside it.
#[derive(Clone, Copy, Default)]
struct Style {
    is_silent: bool,
    is_heading: bool,
    is_code: bool,
    is_note: bool,
    keeps_lines: bool,
}

/// An element that may turn out to be a mark.
#[derive(Clone, Copy)]
struct Candidate {
    setting: Setting,
    /// The block that it begins in, and where in its words.
    block: usize,
    at: usize,
}

struct Element {
    /// Its place among the page's start tags.
    index: usize,
    name: String,
    role: Role,
    style: Style,
    candidate: Option<Candidate>,
    /// Of a numbered list.
    next_number: Option<i64>,
}

#[derive(Default)]
struct Reader {
    root: Style,
    open: VecDeque<Element>,
    blocks: Vec<Block>,
    /// Those of the block that is being read.
    words: String,
    /// The numbers of list items, which wait for their first words.
    numbers: String,
    /// What a heading's picture shows, in case it has no words.
    picture: String,
    follows_mark: bool,
    start_tags: usize,
    /// The silent elements that still need an end tag.
    unclosed: HashSet<usize>,
    /// Those that an earlier reading left unclosed.
    unsilenced: HashSet<usize>,
}

impl Reader {
    fn style(&self) -> Style {
        self.open.back().map_or(self.root, |element| element.style)
    }

    fn start(&mut self, tag: &Tag, setting: Option<Setting>) {
        while self.open.back().is_some_and(|open| ends_before(&open.name, &tag.name)) {
            self.close_to(self.open.len() - 1);
        }
        let role = Role::of(&tag.name).unwrap_or(Role::Inline);
        let index = self.start_tags;
        self.start_tags += 1;
        let is_silent =
            role == Role::Raw || (role == Role::Silent || tag.is_hidden()) && !self.unsilenced.contains(&index);
        if is_silent && !tag.is_empty() && !may_stay_open(&tag.name) {
            self.unclosed.insert(index);
        }
        let outer = self.style();
        let style = Style {
            is_silent: outer.is_silent || is_silent,
            is_heading: outer.is_heading || role == Role::Heading,
            is_code: outer.is_code || role == Role::Code,
            is_note: outer.is_note || tag.is_of_notes(),
            keeps_lines: outer.keeps_lines || role == Role::Preformatted,
        };
        if !style.is_silent {
            self.begin(tag, role, style);
        }
        if !tag.is_empty() {
            if self.open.len() == MOST_OPEN {
                self.open.pop_front();
            }
            let first_number = tag.get("start").and_then(|number| number.parse().ok()).unwrap_or(1);
            self.open.push_back(Element {
                index,
                name: tag.name.clone(),
                role,
                style,
                candidate: self.candidate(setting).filter(|_| role == Role::Inline),
                next_number: (tag.name == "ol" && !style.is_note).then_some(first_number),
            });
        }
    }

    fn candidate(&self, own: Option<Setting>) -> Option<Candidate> {
        let at = self.words.len();
        let setting = match (self.setting_here(), own) {
            (Some(outer), Some(own)) if outer != own => Setting::Apparatus,
            // A style sheet may raise any element, in more ways than are read here.
            (None, None) if marks::last_number(&self.words).is_some() => Setting::Plain,
            (_, own) => own?,
        };
        Some(Candidate { setting, block: self.blocks.len(), at })
    }

    /// How the innermost element sets off its text, if it does and has none yet.
    fn setting_here(&self) -> Option<Setting> {
        let Candidate { setting, at, .. } = self.open.back()?.candidate?;
        (at == self.words.len() && setting != Setting::Plain).then_some(setting)
    }

    /// Does what a start tag calls for.
    fn begin(&mut self, tag: &Tag, role: Role, style: Style) {
        match role {
            Role::Rule => {
                self.end_block();
                self.blocks.push(Block::Break);
            }
            Role::Cell => self.separate(", "),
            // Two of these part paragraphs in many old pages.
            Role::LineBreak if !self.root.keeps_lines && self.words.ends_with('\n') => self.divide(),
            Role::LineBreak if !self.root.keeps_lines => self.separate("\n"),
            Role::LineBreak | Role::Term => self.text(" "),
            _ if role.is_block() => self.divide(),
            _ if tag.name == "sub" && self.words.ends_with(char::is_numeric) => self.text(" "),
            _ if tag.name == "img" && style.is_heading => self.picture = tag.get("alt").unwrap_or_default().into(),
            _ => {}
        }
        if tag.name == "li" {
            self.number_item(tag);
        }
    }

    /// Markdown gives an item's number as it was typed, which may well be a year.
    fn number_item(&mut self, tag: &Tag) {
        if let Some(typed) = tag.get("data-typed") {
            self.numbers.extend([typed, " "]);
        } else if let Some(next) = self.open.back_mut().and_then(|list| list.next_number.as_mut()) {
            let number = tag.get("value").and_then(|number| number.parse().ok()).unwrap_or(*next);
            *next = number.saturating_add(1);
            self.numbers += &format!("{number}. ");
        }
    }

    fn end(&mut self, name: &str) {
        let role = Role::of(name);
        let is_ended = |open: &Element| open.name == name || role == Some(Role::Heading) && open.role == Role::Heading;
        match self.open.iter().rposition(is_ended) {
            Some(depth) => {
                self.unclosed.remove(&self.open[depth].index);
                self.close_to(depth);
            }
            None if role.is_some_and(Role::is_block) && !self.style().is_silent => self.divide(),
            None => {}
        }
    }

    /// Closes elements until so many are open.
    fn close_to(&mut self, depth: usize) {
        while self.open.len() > depth {
            let element = &self.open[self.open.len() - 1];
            match (element.role, element.candidate) {
                _ if element.style.is_silent => {}
                (Role::Heading, _) => self.end_heading(),
                (Role::Block, _) if element.name == "li" => {
                    self.words += &std::mem::take(&mut self.numbers);
                    self.end_block();
                }
                (role, _) if role.is_block() => self.divide(),
                (_, Some(candidate)) if candidate.block == self.blocks.len() => self.judge(candidate),
                _ => {}
            }
            self.open.pop_back();
        }
    }

    /// Takes out the words of an element that has ended, if they are a mark.
    fn judge(&mut self, Candidate { setting, at, .. }: Candidate) {
        let Some((before, text)) = self.words.split_at_checked(at) else { return };
        if (1..=LONGEST_MARK).contains(&text.len()) {
            let said = marks::said(before, text, setting).into_owned();
            self.follows_mark = said.is_empty();
            self.words.replace_range(at.., &said);
        }
    }

    fn text(&mut self, mut text: &str) {
        let style = self.style();
        if style.is_silent {
            return;
        }
        let may_be_mark = text.starts_with(char::is_numeric) && self.setting_here().is_some();
        if std::mem::take(&mut self.follows_mark) && !may_be_mark {
            if self.words.is_empty() {
                // The rest of a note's label, as in "1. ".
                text = text.strip_prefix(". ").unwrap_or(text);
            } else if marks::would_join(&self.words, text) {
                self.words.push(' ');
            }
        }
        for c in if style.is_code { marks::guarded(text) } else { text.into() }.chars() {
            match c {
                // These only guide the breaking of lines.
                '\u{ad}' | '\u{200b}' | '\u{2060}' | '\u{feff}' => {}
                _ if c.is_whitespace() && self.words.is_empty() => {}
                '\u{a0}' if style.keeps_lines => self.words.push(' '),
                _ if c.is_whitespace() && style.keeps_lines => self.words.push(c),
                _ if c.is_whitespace() => self.words.extend((!self.words.ends_with([' ', '\n'])).then_some(' ')),
                _ if c.is_control() => {}
                _ => {
                    self.words.extend(self.numbers.drain(..));
                    self.words.push(c);
                }
            }
        }
    }

    /// Puts something in place of the space after the words, if there are any.
    fn separate(&mut self, separator: &str) {
        if !self.words.is_empty() {
            self.words.truncate(self.words.trim_end().len());
            self.words += separator;
        }
    }

    /// Ends a block, but only a line of a heading.
    fn divide(&mut self) {
        if self.style().is_heading { self.separate("\n") } else { self.end_block() }
    }

    fn end_heading(&mut self) {
        let picture = std::mem::take(&mut self.picture);
        if self.words.is_empty() {
            self.text(&picture);
        }
        // Manuscripts mark a scene break with a lone `#`.
        self.blocks.push(Block::Heading(String::new()).with(&self.words).unwrap_or(Block::Break));
        self.words.clear();
    }

    fn end_block(&mut self) {
        self.blocks.extend(Block::Paragraph(String::new()).with(&self.words));
        self.words.clear();
    }
}
