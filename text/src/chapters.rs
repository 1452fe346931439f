//! Finds the headings that nothing marks as such: lines like `CHAPTER IV.` or `第三章 磨坊`.

use std::collections::HashMap;

use crate::{Block, pattern};

/// In characters.
const LONGEST_LINE: usize = 100;
const LONGEST_TITLE_LINE: usize = 50;
/// Of a title that ends as a sentence does, and is not in capitals.
const MOST_WORDS_WITH_STOP: usize = 4;

const DIVISIONS: &str = "\
    chapter|chap\\.|part|book|volume|act|scene|canto|stave|letter|appendix|kapitel|teil|buch|chapitre|partie|\
    livre|cap[ií]tulo|capitolo|parte|libro|hoofdstuk|rozdział|глава|часть";
const UNNUMBERED: &str = "\
    prologue|epilogue|preface|foreword|afterword|introduction|conclusion|interlude|appendix|prolog|epilog|\
    vorwort|nachwort|préface|épilogue|pr[oó]logo|ep[ií]logo|пролог|эпилог|序章|楔子|尾声|终章|プロローグ|エピローグ";
const NUMBER_WORDS: &str = "\
    one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|first|second|third|fifth|eighth|ninth|twelfth|\
    (?:four|six|seven|ten|eleven)th|(?:thir|four|fif|six|seven|eigh|nine)teen(?:th)?|(?:twen|thir|for|fif|six|\
    seven|eigh|nine)t(?:y|ieth)|hundred|last|premier|primero|primo|первая";

pub fn find(blocks: &[Block]) -> Vec<Block> {
    let entry = |index: Option<usize>| match blocks.get(index?)? {
        Block::Paragraph(words) => words.lines().next().filter(|line| line.len() == words.len() || is_wrapped(line)),
        _ => None,
    };
    let kind = |words: &str| kind_of(words.lines().next()?, true);
    let mut counts = HashMap::<_, usize>::new();
    for kind in blocks.iter().filter_map(|block| kind(block.words())) {
        *counts.entry(kind).or_default() += 1;
    }
    // "Chapter 11. That was all they had left." is a heading only in a book that has other chapters.
    let is_stray = |words: &str| {
        pattern!(r"^\S+ [0-9]+\. .*\.$").is_match(words)
            && kind_of(words, false).is_none()
            && kind(words).is_some_and(|kind| counts[&kind] == 1)
    };
    let mut found = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        match block {
            Block::Paragraph(words) if !is_stray(words) => {
                divide(words, [index.checked_sub(1), Some(index + 1)].map(entry), &mut found)
            }
            _ => found.push(block.clone()),
        }
    }
    found
}

/// Some texts have no blank lines at all, so a heading may be any line of a paragraph. `around` has the first lines of
/// the paragraphs before and after it, if those could be entries of a table of contents.
fn divide(paragraph: &str, around: [Option<&str>; 2], blocks: &mut Vec<Block>) {
    let lines = Vec::from_iter(paragraph.lines());
    let as_paragraph = |lines: &[&str]| Block::Paragraph(String::new()).with(&lines.join("\n"));
    let mut done = 0;
    for (at, line) in lines.iter().enumerate() {
        let Some(kind) = kind_of(line, lines.len() == 1).filter(|_| at >= done) else { continue };
        let has_title = matches!(lines[at..], [_, next] if is_wrapped(line) || is_title_line(next));
        let end = at + 1 + usize::from(has_title);
        let is_mid_sentence = at > done && !ends_sentence(lines[at - 1])
            || lines.get(end).is_some_and(|next| next.starts_with(char::is_lowercase));

        // In a table of contents, one such line follows another. So may the first chapter follow the last of them.
        let is_alike = |other: Option<&str>| other.and_then(|other| kind_of(other, true)).as_ref() == Some(&kind);
        let is_listed = is_alike(lines.get(end).copied().or(around[1]))
            || is_alike(lines[..at].last().copied())
            || lines.len() == end - at && is_alike(around[0]) && !is_numbered_one(line);
        if !is_mid_sentence && !is_listed {
            blocks.extend(as_paragraph(&lines[done..at]));
            blocks.push(Block::Heading(lines[at..end].join("\n").trim().into()));
            done = end;
        }
    }
    blocks.extend(as_paragraph(&lines[done..]));
}

/// What a line that reads as a heading is the heading of, such as `chapter`.
fn kind_of(line: &str, is_alone: bool) -> Option<String> {
    let line = line.trim();
    if line.chars().nth(LONGEST_LINE).is_some() || line.starts_with(char::is_lowercase) {
        return None;
    }
    if is_alone && pattern!(r"^(?:X{0,3}(?:I[XV]|V?I{1,3}|V)|X{1,3})\.?$").is_match(line) {
        return Some("numeral".into());
    }
    let western = pattern!(format!(
        r"(?x) ^(?:
            (?<kind>(?i:{DIVISIONS})) \s+
            (?: \d+(?:\.\d+)* | [IVXLC]+ | [ivxlc]+ | [A-Z]
              | (?i: (?:the\ )? (?:{NUMBER_WORDS}) (?:[-\ ](?:{NUMBER_WORDS}))* ) )
            (?: (?<divider> \s*[.:][–—-]*\s+ | \.[–—-]+ | \s+[–—-]+\s+ ) | \s*[.:–—-]+\s* | \s+ | $ )
          | (?<alone>(?i:{UNNUMBERED})) (?: \.?$ | \s*[:–—]\s* )
        ) (?<title>.*)$"
    ));
    let eastern = pattern!(
        r"(?x) ^[第제] \s? [\d〇零一二三四五六七八九十百千两]+ \s? (?<kind>[章回卷部节節話话幕장])
          (?: $ | [\s:：、.]+ (?<title>[^。]*)$ )"
    );
    let parts = [western, eastern].into_iter().find(|pattern| pattern.is_match(line))?.captures(line)?;
    let kind = parts.name("kind").or(parts.name("alone"))?.as_str();
    let title = parts.name("title").map_or("", |title| title.as_str());
    // As in "Chapter 3 was the hardest". A title may read so too, if it is set off from its number and from the text.
    let is_set_off = is_alone && parts.name("divider").is_some();
    let is_unfinished = title.ends_with([',', ';']) && has_lowercase(kind);
    let is_sentence = title.starts_with(char::is_lowercase)
        || title.ends_with('.') && has_lowercase(kind) && title.split_whitespace().count() > MOST_WORDS_WITH_STOP;
    (!is_unfinished && (is_set_off || !is_sentence)).then(|| kind.to_lowercase())
}

fn is_numbered_one(line: &str) -> bool {
    pattern!(r"(?i)^\s*(?:\S+\s+)?(?:1|i|one)(?-u:\b)|^第[1一][章回]").is_match(line)
}

/// Whether it begins in capitals, as no sentence does, and is too long to have all of its title.
fn is_wrapped(line: &str) -> bool {
    line.chars().count() > LONGEST_TITLE_LINE && !ends_sentence(line) && pattern!(r"^\p{Lu}{2}").is_match(line)
}

fn is_title_line(line: &str) -> bool {
    line.chars().count() <= LONGEST_TITLE_LINE
        && !line.starts_with(char::is_lowercase)
        && !(ends_sentence(line) && (has_lowercase(line) || !line.contains(char::is_uppercase)))
        && !line.starts_with('[')
        && kind_of(line, false).is_none()
}

fn ends_sentence(line: &str) -> bool {
    line.trim_end().ends_with(|c| ".!?…\"'”’»。！？」』".contains(c)) || line.trim().is_empty()
}

fn has_lowercase(text: &str) -> bool {
    text.contains(char::is_lowercase)
}
