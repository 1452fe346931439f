//! Turns Markdown into HTML, so that one reader knows both. Plain text goes this way too, and must keep all its words.

use std::ops::Range;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd, TextMergeWithOffset};

use crate::html::escape;
use crate::{gutenberg, pattern};

/// `is_name` knows what may stand in brackets as a speaker.
pub fn to_html(text: &str, is_name: impl Fn(&str) -> bool) -> String {
    let source = disambiguate(text, is_name);
    let options = Options::ENABLE_TABLES
        | Options::ENABLE_FOOTNOTES
        | Options::ENABLE_STRIKETHROUGH
        | Options::ENABLE_TASKLISTS
        | Options::ENABLE_GFM;
    // As in 2*3*4, or in "s**t and d**n".
    let is_spelling = |span: &Range<usize>| match source[..span.start].chars().next_back() {
        Some(before) => before.is_ascii_digit() || (before.is_ascii_alphabetic() && source[span.clone()].contains(' ')),
        None => false,
    };
    let mut html = String::new();
    let mut is_in_code = false;
    for (event, span) in TextMergeWithOffset::new(Parser::new_ext(&source, options).into_offset_iter()) {
        match event {
            Event::Text(text) if is_in_code => html += &escape(&text),
            Event::Text(text) => html += &without_left_overs(&escape(&text)),
            Event::Code(code) => html.extend(["<code>", &escape(&code), "</code>"]),
            Event::Html(markup) | Event::InlineHtml(markup) => html += &markup,
            Event::SoftBreak | Event::HardBreak => html.push('\n'),
            Event::Rule => html += "<hr>",
            Event::FootnoteReference(_) => html += "<sup>*</sup>",
            Event::Start(Tag::Item) if source[span.clone()].starts_with(|c: char| c.is_ascii_digit()) => {
                html.extend(["<li data-typed=\"", source[span].split_whitespace().next().unwrap_or_default(), "\">"]);
            }
            Event::Start(Tag::Link { dest_url, .. }) => {
                html.extend(["<a href=\"", &escape(&dest_url).replace('"', "&quot;"), "\">"]);
            }
            Event::Start(Tag::Emphasis | Tag::Strong) | Event::End(TagEnd::Emphasis | TagEnd::Strong)
                if is_spelling(&span) =>
            {
                html.extend(source[span].chars().take_while(|&c| c == '*'));
            }
            Event::Start(Tag::CodeBlock(_)) | Event::End(TagEnd::CodeBlock) => {
                is_in_code = !is_in_code;
                html += if is_in_code { "<pre><code>" } else { "</code></pre>" };
            }
            // An element that it opens may go on through later blocks.
            Event::Start(Tag::HtmlBlock) | Event::End(TagEnd::HtmlBlock) => html += "<p/>",
            Event::Start(tag) => html.extend(element(tag.to_end()).into_iter().flat_map(|name| ["<", name, ">"])),
            Event::End(tag) => html.extend(element(tag).into_iter().flat_map(|name| ["</", name, ">"])),
            _ => {}
        }
    }
    html
}

fn element(tag: TagEnd) -> Option<&'static str> {
    match tag {
        TagEnd::Paragraph => Some("p"),
        TagEnd::Heading(_) => Some("h1"),
        TagEnd::List(_) => Some("ul"),
        TagEnd::Item => Some("li"),
        TagEnd::TableHead | TagEnd::TableRow => Some("tr"),
        TagEnd::TableCell => Some("td"),
        TagEnd::Link => Some("a"),
        _ => None,
    }
}

/// Marks that the parser leaves: a heading's id, bold that touches Chinese or a space, and pandoc's `19^th^`.
fn without_left_overs(text: &str) -> String {
    let text = pattern!(r" ?\{#[\w-]+\}$|(^|[^A-Za-z0-9*])\*\*([^*\n]*\w[^*\n]*)\*\*").replace_all(text, "$1$2");
    pattern!(r"\^([\w,*†‡]{1,8})\^").replace_all(&text, "<sup>$1</sup>").into()
}

/// Settles what prose means by things that Markdown reads otherwise: an indented paragraph is not code, tildes and a lone
/// `*` are a scene break, and neither `[Ann]: Hello` nor `[Ann](softly)` is a link.
fn disambiguate(text: &str, is_name: impl Fn(&str) -> bool) -> String {
    let lines = Vec::from_iter(text.lines().map(str::trim_start));
    let is_tildes = |line: &str| line.starts_with("~~~") && line.trim_end().bytes().all(|byte| byte == b'~');
    let last_tildes = lines.iter().rposition(|line| is_tildes(line));
    let (mut source, mut fence) = (String::with_capacity(text.len()), None);
    for (index, &line) in lines.iter().enumerate() {
        let names_language = |info: &str| !info.is_empty() && info.bytes().all(|byte| byte.is_ascii_lowercase());
        let opens_tildes = line.strip_prefix("~~~").is_some_and(names_language) && last_tildes > Some(index);
        let opens_ticks = line.starts_with("```") && !line.trim_start_matches('`').contains('`');
        if let Some(mark) = fence {
            fence = (!line.starts_with(mark)).then_some(mark);
        } else if opens_tildes || opens_ticks {
            fence = Some(&line[..3]);
        } else if line.starts_with("~~~") || line.trim_end() == "*" {
            source.extend(["***\n", line.trim_matches(['~', '*', ' ']), "\n"]);
            continue;
        } else if gutenberg::has_marker(line) {
            source.extend([&line.replace('*', "\\*"), "\n"]);
            continue;
        } else if let Some((label, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
            let is_path = ["/", "#", "./", "../", "</"]
                .iter()
                .any(|start| rest.trim_start_matches([':', ' ']).starts_with(start));
            let is_speech = is_name(label.trim()) || (rest.starts_with(':') && !label.starts_with('^') && !is_path);
            if is_speech && (!rest.contains("://") || rest.contains("<|")) {
                source.push('\\');
            }
        }
        source.extend([line, "\n"]);
    }
    source
}
