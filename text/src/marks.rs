//! Footnote marks, which are not said. A power, an index and an ordinal's ending look much the same, and are.

use std::borrow::Cow;

use regex::Captures;

use crate::pattern;

/// Stands before a character of code, which begins no mark. Unicode sets it aside for such uses.
const GUARD: char = '\u{fdd0}';
const PUNCTUATION: &str = ".,;:!?…\"”’»。，！？";
const UNITS: [&str; 12] = ["km", "cm", "mm", "dm", "µm", "nm", "ft", "yd", "mi", "mc", "sin", "cos"];

/// Code, in a form that [`remove`] gives back whole.
pub fn guarded(code: &str) -> Cow<'_, str> {
    pattern!(r"[\[{(^*]").replace_all(code, format!("{GUARD}$0"))
}

/// A text without the marks that are typed into it. `is_name` knows what may stand in brackets as a speaker.
pub fn remove(text: &str, is_name: impl Fn(&str) -> bool) -> String {
    let candidates = pattern!(
        r"(?x) \x{fdd0}(?<code>.)
        | (?: \[(?i:footnote)[^\]:\n]{0,6}: | \^\[ ) \s* (?<note>[^\[\]]*) \]?
        | (?<sure> \[\^[^\s\[\]]{1,60}\] | \[(?:[*†‡§]{1,3}|(?i:note|fn|nb)\ ?[0-9]{1,3})\] )
        | (?<number> [\[{［〔][1-9][0-9]{0,2}[\]}］〕] )
        | (?<numbers> \[[1-9][0-9]{0,2}(?:[,–-]\ ?[0-9]{1,3}){1,9}\] )
        | (?<letter> \[(?:[A-Za-z]|[ivx]{2,5})\] )
        | (?<doubtful> \([1-9][0-9]?\) | \^[1-9][0-9]?\b )
        | (?<raised> ⁽?[⁺⁻]?[⁰¹²³⁴-⁹]+(?:[,–-][⁰¹²³⁴-⁹]+)*[⁺⁻]?⁾? )
        | (?<daggers> [†‡]+ )
        | (?<stars> \*+ )"
    );
    let mut kept = String::new();
    let mut done = 0;
    for found in candidates.captures_iter(text) {
        let whole = found.get_match();
        kept += &text[done..whole.start()];
        done = whole.end();
        let after = &text[done..];
        let begins_line = kept.is_empty() || kept.ends_with('\n');
        if let Some(code) = found.name("code") {
            kept += code.as_str();
        } else if let Some(note) = found.name("note") {
            kept.extend(if begins_line { ["", note.as_str(), ""] } else { [" (", note.as_str(), ")"] });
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
    kept + &text[done..]
}

fn is_mark(before: &str, found: &Captures, after: &str) -> bool {
    let is = |kind| found.name(kind).is_some();
    let mark = &found[0];
    let base = last_word(before);
    let follows_punctuation = before.ends_with(|c| PUNCTUATION.contains(c));
    let is_attached = follows_punctuation || !base.is_empty();
    match () {
        _ if is("number") => !is_variable(base),
        _ if is("numbers") => is_attached && !is_variable(base),
        // An editor's brackets, as in "[T]he mill[s]", hold a part of a word.
        _ if is("letter") => {
            let is_ending = before.ends_with(char::is_alphabetic) && mark.contains(char::is_lowercase);
            let is_beginning = after.starts_with(char::is_alphanumeric);
            is_attached && !is_beginning && !is_ending && !is_variable(base) && !before.ends_with('"')
        }
        // Not in "section 5(1)" or in "2^8".
        _ if is("doubtful") => follows_punctuation && !before.ends_with([':', ';', '"']) || ends_in_year(before),
        _ if is("raised") => !is_notation(before, mark, after),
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

/// Whether raised digits are a power, a charge, an isotope's mass, cents or the top of a fraction.
fn is_notation(before: &str, digits: &str, after: &str) -> bool {
    let base = last_word(before.strip_suffix(')').unwrap_or(before));
    let is_base = is_variable(base) || UNITS.contains(&base) || base == "10" || base.len() == 1 && is_number(base);
    let is_in_formula = after.trim_start().starts_with(['=', '+', '−', '×']) && !base.is_empty();
    let is_price = before.strip_suffix(base).is_some_and(|sign| sign.ends_with(['$', '€', '£']));
    digits.contains(['⁺', '⁻'])
        || is_price && digits.chars().count() == 2
        || after.starts_with(['/', '⁄'])
        || base.is_empty() && pattern!(r"^[B-HJ-Z](?-u:\b)").is_match(after)
        || (is_base || is_in_formula) && digits != "¹"
}

/// How an element sets its text off.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Link,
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
    let is_mark = match setting {
        Setting::Apparatus => is_symbol || is_numbered || is_lettered || is_bracketed,
        Setting::Link => {
            let is_attached = before.ends_with(|c| PUNCTUATION.contains(c) && c != '"') || is_spaced_script(base);
            is_symbol || is_numbered && is_attached && text.starts_with(label) || is_lettered && is_bracketed
        }
        // Whether it is a power depends on what follows too, so `remove` decides.
        Setting::Raised if pattern!(r"^(?:[-−+]?[0-9]+|[0-9]+[-−+])$").is_match(label) => {
            return String::from_iter(text.chars().map(raised)).into();
        }
        // As in "2ᵉ", "XIXᵉ", "nᵒ" and "xⁿ".
        Setting::Raised if is_lettered && label.len() == 1 => {
            !pattern!(r"^(?:[0-9]{1,3}|\p{Lu}{1,5}|\p{Ll})$").is_match(base)
        }
        Setting::Raised => is_symbol || is_numbered || is_lettered || is_bracketed || label == ",",
    };
    match is_mark {
        true => text[text.trim_end().len()..].into(),
        false if before.ends_with(char::is_numeric) && text.starts_with(char::is_numeric) => format!(" {text}").into(),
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

pub fn ends_in_year(text: &str) -> bool {
    let word = last_word(text);
    word.len() == 4 && is_number(word) && ("1000".."2100").contains(&word)
}
