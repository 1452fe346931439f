//! Footnote marks, which are not said. A power, an index and an ordinal's ending look much the same, and are.

use std::borrow::Cow;

use regex::Captures;

use crate::pattern;

/// Stands before a character of code, which begins no mark. Unicode sets it aside for such uses.
const GUARD: char = '\u{fdd0}';
const PUNCTUATION: &str = ".,;:!?…\"”’»。，！？";
const UNITS: [&str; 12] = ["km", "cm", "mm", "dm", "µm", "nm", "ft", "yd", "mi", "mc", "sin", "cos"];
const ARRAYS: [&str; 12] = ["arr", "args", "argv", "buf", "idx", "lst", "nums", "obj", "ptr", "str", "tmp", "vec"];
/// In digits. A longer number is seldom raised to a power, and is often a year or a count with a note.
const LONGEST_BASE: usize = 2;

/// Code, in a form that [`remove`] gives back whole.
pub fn guarded(code: &str) -> Cow<'_, str> {
    pattern!(r"[\[\]{(^*]").replace_all(code, format!("{GUARD}$0"))
}

/// A text without the marks that are typed into it. `is_name` knows what may stand in brackets as a speaker.
pub fn remove(text: &str, is_name: impl Fn(&str) -> bool) -> String {
    let candidates = pattern!(
        r"(?x) \x{fdd0}(?<code>.)
        | (?<note> \[(?i:footnote)[^\]:\n]{0,6}: | \^\[ ) \s*
        | (?<sure> \[\^[^\s\[\]]{1,60}\] | \[[*†‡§]{1,3}\] | \[(?i:(?:pg\.?|page)\ ?(?:[0-9]{1,4}|[ivxlc]{1,8}))\] )
        | (?<number> \[(?i:note|fn|nb)\ ?[0-9]{1,3}\] | [\[{［〔][1-9][0-9]{0,2}[\]}］〕] )
        | (?<numbers> \[[1-9][0-9]{0,2}(?:[,–-]\ ?[0-9]{1,3}){1,9}\] )
        | (?<letter> \[(?:[A-Za-z]|[ivx]{2,5})\] )
        | (?<doubtful> \([1-9][0-9]?\) | \^[1-9][0-9]?\b )
        | (?<raised> ⁽?[⁺⁻]?[⁰¹²³⁴-⁹]+(?:[,–-][⁰¹²³⁴-⁹]+)*[⁺⁻]?⁾? )
        | (?<raised_letters> [ᵃ-ᵛᶜᶠᶻʰʲʳʷʸˡˢˣⁱⁿ]+ )
        | (?<circled> [①-⒇⓵-⓾❶-➓㉑-㉟㊱-㊿]+ )
        | (?<daggers> [†‡]+ )
        | (?<stars> \*+ )
        | [\[\]]"
    );
    let mut kept = String::new();
    let mut done = 0;
    // What to put for the end of each bracket that is open.
    let mut closers = Vec::new();
    for found in candidates.captures_iter(text) {
        let whole = found.get_match();
        kept += &text[done..whole.start()];
        done = whole.end();
        let after = &text[done..];
        let begins_line = kept.is_empty() || kept.ends_with('\n');
        if let Some(code) = found.name("code") {
            kept += code.as_str();
        } else if found.name("note").is_some() {
            let (opener, closer) = if begins_line { ("", "") } else { (" (", ")") };
            kept.truncate(kept.trim_end_matches(' ').len());
            kept += opener;
            closers.push(closer);
        } else if whole.as_str() == "[" {
            kept.push('[');
            closers.push("]");
        } else if whole.as_str() == "]" {
            kept += closers.pop().unwrap_or("]");
        } else if begins_line && is_name(whole.as_str().trim_matches(['[', ']'])) || !is_mark(&kept, &found, after) {
            kept += whole.as_str();
        } else if begins_line {
            done = text.len() - after.trim_start_matches([':', ' ']).len();
        } else if !after.starts_with(char::is_alphanumeric) {
            kept.truncate(kept.trim_end_matches(' ').len());
        } else if would_join(&kept, after) {
            kept.push(' ');
        }
    }
    kept += &text[done..];
    kept.extend(closers.into_iter().filter(|&closer| closer == ")"));
    kept
}

fn is_mark(before: &str, found: &Captures, after: &str) -> bool {
    let is = |kind| found.name(kind).is_some();
    let mark = &found[0];
    let base = last_word(before);
    let follows_punctuation = before.ends_with(|c| PUNCTUATION.contains(c));
    let is_attached = follows_punctuation || !base.is_empty();
    match () {
        _ if is("number") => !is_word(before, after) && !is_index(before, after),
        _ if is("numbers") => is_attached && !is_index(before, after),
        // An editor's brackets, as in "[T]he mill[s]", hold a part of a word.
        _ if is("letter") => {
            let is_ending = before.ends_with(char::is_alphabetic) && mark.contains(char::is_lowercase);
            let is_beginning = after.starts_with(char::is_alphanumeric);
            is_attached && !is_beginning && !is_ending && !is_variable(base) && !before.ends_with('"')
        }
        // Not in "section 5(1)" or in "2^8".
        _ if is("doubtful") => follows_punctuation && !before.ends_with([':', ';', '"']) || ends_in_year(before),
        _ if is("raised") => !is_notation(before, mark, after),
        _ if is("raised_letters") => {
            is_attached && mark.chars().count() == 1 && !takes_ending(base) && !after.starts_with(char::is_lowercase)
        }
        // Not in a list, as in "Take: ① oil".
        _ if is("circled") => is_attached && !before.ends_with([':', ';']),
        // A year of death keeps its cross.
        _ if is("daggers") => is_attached || !after.trim_start().starts_with(char::is_numeric),
        // Not in "C*", in "s***" or in "100*(a+b)".
        _ if is("stars") => {
            let ends_phrase = after.chars().next().is_none_or(|c| c.is_whitespace() || PUNCTUATION.contains(c));
            mark.len() <= 2 && ends_phrase && (follows_punctuation || base.chars().count() > 2)
        }
        _ => true,
    }
}

/// Whether what stands here is a word of its sentence, as in "See [1] and [2].", and not between sentences.
fn is_word(before: &str, after: &str) -> bool {
    let is_continued = || pattern!(r"^(?:[.,;]| \p{Ll})").is_match(after);
    match stands_free(before) {
        true => !pattern!(r#"[.!?…]["”’»]? {1,2}$"#).is_match(before) || is_continued(),
        false => before.is_empty() && is_continued(),
    }
}

/// Whether what follows touches no word, and is not the label at the start of a note.
fn stands_free(before: &str) -> bool {
    pattern!(r"(?:[ (]|[\p{Ll},]\n)$").is_match(before)
}

/// Only the name tells `arr[1]` from `mill[1]`.
fn is_index(before: &str, after: &str) -> bool {
    let base = last_word(before);
    is_variable(base)
        || ARRAYS.contains(&base)
        || pattern!(r"(?:_[A-Za-z0-9]{1,20}|\[(?:[0-9]{1,3}|[a-z])\])$").is_match(before)
        || is_in_formula(base, after)
}

fn is_in_formula(base: &str, after: &str) -> bool {
    !base.is_empty() && pattern!(r"^ ?(?:[=+−×]|(?:is|equals) [0-9])").is_match(after)
}

/// As in "2ᵉ", "XIXᵉ", "nᵒ" and "xⁿ".
fn takes_ending(word: &str) -> bool {
    pattern!(r"^(?:[0-9]{1,3}|\p{Lu}{1,5}|\p{Ll})$").is_match(word)
}

/// Whether raised digits are a power, a charge, an isotope's mass, cents or the top of a fraction.
fn is_notation(before: &str, digits: &str, after: &str) -> bool {
    let base = last_word(before.strip_suffix(')').unwrap_or(before));
    let is_base =
        is_variable(base) || UNITS.contains(&base) || (1..=LONGEST_BASE).contains(&base.len()) && is_number(base);
    let is_price = before.strip_suffix(base).is_some_and(|sign| sign.ends_with(['$', '€', '£']));
    digits.contains(['⁺', '⁻'])
        || is_price && digits.chars().count() == 2
        || after.starts_with(['/', '⁄'])
        || base.is_empty() && pattern!(r"^[B-HJ-Z](?-u:\b)").is_match(after)
        || (is_base || is_in_formula(base, after)) && digits != "¹"
}

/// How an element sets its text off.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// In no way that is known, but it follows a number.
    Plain,
    Link,
    /// Only its address says that it leads to a note, so it may be a reference in a sentence.
    NoteLink,
    Raised,
    /// Its attributes say that it belongs to a note or numbers a page, or it is both raised and a link.
    Apparatus,
}

/// What to say for the short text of an element, which follows `before`.
pub fn said<'a>(before: &str, text: &'a str, setting: Setting) -> Cow<'a, str> {
    let label = text.trim();
    let base = last_word(before);
    let is_symbol = pattern!(r"^(?:[*∗†‡§¶‖↩↑^①-⑳][\x{fe0e}\x{fe0f}]?)+$").is_match(label);
    let is_numbered =
        pattern!(r"^[\[({]?(?:[*※注]|(?i:note|fn|n\.) ?)?[1-9][0-9]{0,3}[a-z]?(?:[,–-] ?[0-9]{1,4})*[\])}.,]?$")
            .is_match(label);
    let is_lettered = pattern!(r"^[\[(]?(?:[A-Za-z]|[ivxl]{2,7})[\]).]?$").is_match(label);
    let is_bracketed = label.starts_with('[') && label.ends_with(']');
    let is_label = is_symbol || is_numbered || is_lettered || is_bracketed;
    let is_free = stands_free(before) || !before.is_empty() && text.starts_with(' ');
    let is_mark = match setting {
        Setting::Apparatus => is_label,
        Setting::Plain => {
            let digits = text.bytes().take_while(u8::is_ascii_digit).count();
            let is_outweighed = |number: &str| number.len() > digits.max(LONGEST_BASE);
            is_numbered && digits > 0 && last_number(before).is_some_and(is_outweighed)
        }
        Setting::Link | Setting::NoteLink if is_free => is_symbol,
        // "Note 3" may begin a sentence.
        Setting::NoteLink => is_label && !(before.is_empty() && label.contains(' ')),
        Setting::Link => {
            let is_attached = before.ends_with(|c| PUNCTUATION.contains(c) && c != '"') || is_spaced_script(base);
            is_symbol || is_numbered && is_attached || is_lettered && is_bracketed
        }
        // Whether it is a power depends on what follows too, so `remove` decides.
        Setting::Raised if pattern!(r"^(?:[-−+]?[0-9]+|[0-9]+[-−+])$").is_match(label) => {
            return String::from_iter(text.chars().map(raised)).into();
        }
        Setting::Raised if is_lettered && label.len() == 1 => !takes_ending(base),
        Setting::Raised => is_label || label == ",",
    };
    let stays_apart = match setting {
        // Not the rest of a year that begins with a drop cap.
        Setting::Plain => is_numbered && !(before.len() == 1 && label.len() == 3),
        _ => before.ends_with(char::is_numeric),
    };
    match is_mark {
        true => text[text.trim_end().len()..].into(),
        false if stays_apart && text.starts_with(char::is_numeric) => format!(" {text}").into(),
        false => text.into(),
    }
}

/// Whether two words would become one, if the mark between them just went.
pub fn would_join(before: &str, after: &str) -> bool {
    let ends_word = before.ends_with(|c| ".,;:!?".contains(c)) || is_spaced_script(last_word(before));
    ends_word && after.starts_with(char::is_alphanumeric)
}

fn raised(c: char) -> char {
    "0123456789+-−".chars().zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻".chars()).find(|&(plain, _)| plain == c).map_or(c, |(_, raised)| raised)
}

/// No rule needs more than the end of a long one.
fn last_word(text: &str) -> &str {
    let letters = text.char_indices().rev().take(8).take_while(|&(_, c)| c.is_alphanumeric() || "'’".contains(c));
    &text[letters.last().map_or(text.len(), |(at, _)| at)..]
}

/// Whether it is a word, of a script that comes before those of East Asia and so has spaces between words.
fn is_spaced_script(word: &str) -> bool {
    word.ends_with(|c| c < '\u{2e80}')
}

fn is_variable(word: &str) -> bool {
    word.chars().count() == 1 && word.starts_with(|c: char| c.is_lowercase() || c.is_uppercase() && c != 'I')
}

fn is_number(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// The number that a text ends in, but for a stop and a quotation mark.
pub fn last_number(text: &str) -> Option<&str> {
    let bare = (0..2).fold(text, |text, _| text.strip_suffix(|c| PUNCTUATION.contains(c)).unwrap_or(text));
    let word = last_word(bare);
    Some(&word[word.trim_end_matches(|c: char| c.is_ascii_digit()).len()..]).filter(|digits| !digits.is_empty())
}

fn ends_in_year(text: &str) -> bool {
    let word = last_word(text);
    word.len() == 4 && is_number(word) && ("1000".."2100").contains(&word)
}
