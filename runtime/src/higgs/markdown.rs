//! Takes Markdown's marks out of a text. Plain text goes through the same reader, and must come out with all its words.

use std::ops::Range;
use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// Comments, and the elements that writers use. Anything else in angle brackets, such as `<sighs>`, is text.
static HTML: LazyLock<Regex> = LazyLock::new(|| {
    let spacing = "br|hr|p|div|center|blockquote|h[1-6]|ul|ol|li|table|tr|td|th|details|summary|pre";
    let inline = "a|b|i|u|s|em|strong|span|sup|sub|small|mark|del|code|font|img";
    Regex::new(&format!(r"(?is)<!--.*?-->|</?(?:({spacing})|{inline})(?:\s[^<>]*=[^<>]*)?\s*/?>"))
        .expect("a valid pattern")
});

/// Marks that the parser leaves: a footnote with no text, a heading's id, and bold that touches Chinese or a space.
static LEFT_OVER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[\^\w{1,20}\]| ?\{#[\w-]+\}$|(^|[^A-Za-z0-9*])\*\*([^*\n]*\w[^*\n]*)\*\*").expect("a valid pattern")
});

#[derive(Debug)]
pub enum Block<'a> {
    Paragraph(&'a str),
    Heading(&'a str),
    Break,
}

/// Hands each block of a [clean](super::pieces::clean) text to `take`. `is_name` knows the voices' names.
pub fn read(text: &str, is_name: impl Fn(&str) -> bool, mut take: impl FnMut(Block)) {
    let source = disambiguate(without_front_matter(text), is_name);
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
    let (mut words, mut has_html) = (String::new(), false);
    for (event, span) in Parser::new_ext(&source, options).into_offset_iter() {
        if is_between_blocks(&event) {
            if std::mem::take(&mut has_html) {
                words = HTML.replace_all(&words, |tag: &Captures| tag.get(1).map_or("", |_| " ")).into();
            }
            words = LEFT_OVER.replace_all(&words, "$1$2").into();
            let is_heading = matches!(event, Event::End(TagEnd::Heading(_)));
            match words.trim() {
                // Manuscripts mark a scene break with a lone `#`.
                "" if is_heading => take(Block::Break),
                "" => {}
                words if is_heading => take(Block::Heading(words)),
                words => take(Block::Paragraph(words)),
            }
            words.clear();
        }
        match event {
            Event::Text(text) | Event::Code(text) => words += &text,
            Event::Html(html) | Event::InlineHtml(html) => {
                words += &html;
                has_html = true;
            }
            Event::SoftBreak | Event::HardBreak => words.push('\n'),
            Event::Rule => take(Block::Break),
            // An item's number is said, and may well be a year.
            Event::Start(Tag::Item) if source[span.clone()].starts_with(|c: char| c.is_ascii_digit()) => {
                words.extend([source[span].split_whitespace().next().unwrap_or_default(), " "]);
            }
            Event::Start(Tag::TableCell) if !words.is_empty() => words += ", ",
            Event::Start(Tag::Emphasis | Tag::Strong) | Event::End(TagEnd::Emphasis | TagEnd::Strong)
                if is_spelling(&span) =>
            {
                words.extend(source[span].chars().take_while(|&c| c == '*'));
            }
            _ => {}
        }
    }
}

fn is_between_blocks(event: &Event) -> bool {
    use TagEnd::{CodeBlock, Heading, HtmlBlock, Item, Paragraph, TableHead, TableRow};
    matches!(
        event,
        Event::Rule
            | Event::Start(Tag::Item | Tag::Heading { .. } | Tag::CodeBlock(_))
            | Event::End(Paragraph | Heading(_) | Item | CodeBlock | HtmlBlock | TableHead | TableRow)
    )
}

/// A story may also begin with a rule, so this takes only lines such as `title: ...` for YAML.
fn without_front_matter(text: &str) -> &str {
    let is_key = |key: &str| {
        (key.starts_with(char::is_lowercase) || ["Title", "Author", "Date"].contains(&key)) && !key.contains(' ')
    };
    let is_entry = |line: &str| line.split_once(':').is_some_and(|(key, _)| is_key(key));
    let is_yaml = |matter: &str| {
        let mut lines = matter.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.next().is_some_and(is_entry) && lines.all(|line| line.starts_with([' ', '-']) || is_entry(line))
    };
    let parts = ["\n---\n", "\n...\n"].into_iter().filter_map(|end| text.strip_prefix("---\n")?.split_once(end));
    parts.min_by_key(|(matter, _)| matter.len()).filter(|(matter, _)| is_yaml(matter)).map_or(text, |(_, rest)| rest)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(text: &str) -> String {
        let mut blocks = Vec::new();
        read(
            text,
            |name| name == "Ann",
            |block| {
                blocks.push(match block {
                    Block::Paragraph(words) => words.into(),
                    Block::Heading(words) => format!("H {words}"),
                    Block::Break => "BREAK".into(),
                });
            },
        );
        blocks.join("/")
    }

    #[test]
    fn higgs_markdown_loses_its_marks() {
        for (text, expected) in [
            ("# One *two*\nA **b** _c_ ~~d~~ `e`.\n\nTwo\n===", "H One two/A b c d e./H Two"),
            ("> Said [so](https://a.example).[^1]\n\n[^1]: A note.", "Said so./A note."),
            ("- a\n  - b\n- [x] c\n\n7. d\n8. e", "a/b/c/7. d/8. e"),
            ("a\n\n* * *\nb\n\n~~~\n*c*\n\n```rust\nd\n```\n~~~sh\ne\n~~~", "a/BREAK/b/BREAK/c/d/e"),
            ("| a | b |\n|---|---|\n| 1 | 2 |", "a, b/1, 2"),
            ("---\ntitle: A\ntags:\n  - b\n---\nc &amp; d", "c & d"),
            ("<!-- draft -->\n\n<p align=\"center\">a<br>b</p>\n\n<i>c</i>d", "a b/cd"),
            ("See [it][1].\n\n[1]: https://a.example", "See it."),
            ("\tShe *ran*.", "She ran."),
            ("a\n\n~~~*~~~\n\n*b*\n\n~~~ Two ~~~\n\n*c*\n\n*\n\nd", "a/BREAK/b/BREAK/Two/c/BREAK/d"),
            (
                "# One {#one}\n他说**“你好”**了, **hello **there.[^3]\n\n> [!NOTE]\n> b",
                "H One/他说“你好”了, hello there./b",
            ),
            ("---\n# Mine\nTitle: A\n...\nb", "b"),
        ] {
            assert_eq!(blocks(text), expected);
        }
    }

    #[test]
    fn higgs_plain_text_keeps_its_words() {
        for text in [
            "2*3*4 is 24, and 2 * 3 is 6.",
            "1984. It was cold.",
            "[Ann]: Hello",
            "[Ann]: ...maybe.\n[Ann] Yes.\n[Ann](whispering) Go.",
            "[Tom]: <sighs>\n[Tom] No.",
            "s**t and d**n",
            "[Ann] <sighs> If a <b and c> d, #1 is snake_case_name.",
            "<|prosody:speed_very_slow|>One\ntwo <|prosody:long_pause|>",
        ] {
            assert_eq!(blocks(text), text);
        }
        assert_eq!(blocks("---\nShe left: alone.\n\n---\nThen"), "BREAK/She left: alone./BREAK/Then");
    }
}
