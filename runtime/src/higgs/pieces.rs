//! Cuts a long text into pieces that the model can say in one go, at sentence ends where it can.
//!
//! Unicode's rules find the ends, and `sakurs` knows the common abbreviations. A piece needs only one good end, so a
//! stop that may be an unknown abbreviation's is passed over while there is a better one.

use std::sync::LazyLock;

use fancy_regex::Regex;
use sakurs_core::{Config, Input, SentenceProcessor};
use unicode_segmentation::{GraphemeCursor, UnicodeSegmentation};

use super::tags;

const PAUSES: &str = ",;:—";
/// These need no space after them.
const WIDE_PAUSES: &str = "，、；：،";
/// Unicode's rules give a sentence the marks that follow it, even those that open the next.
const OPENERS: &str = "([“‘「『（【《";
const CLOSERS: &str = "\"')]”’»」』）】》";
/// The characters past a place that decide what it is.
const LOOKAHEAD: usize = 40;
/// In letters. `Messrs` is among the longest.
const LONGEST_TITLE: usize = 6;

static SENTENCES: LazyLock<SentenceProcessor> = LazyLock::new(|| {
    let config = Config::builder().threads(Some(1)).build();
    config.and_then(SentenceProcessor::with_config).expect("a valid configuration")
});

/// Text that is piped from a terminal program may have these.
static COLOURS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*[A-Za-z]").expect("a valid pattern"));

/// The number or letter of a list's item, at the end of a text: first on its line, or after a sentence or a colon.
static ITEM_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"(?:[0-9]+(?:\.[0-9]+)*|[a-zA-Z]|[ivx]{2,5}|[IVX]{2,5})";
    let first_on_line = format!(r"(?:^|\n)(?:<\|[^|]*\|>|[ \t])*[(（]?{number}[.)．）、]");
    Regex::new(&format!(r"(?:{first_on_line}|(?:[.:;!?]\s+|[。：；])[(（]?(?:[0-9]{{1,2}}[.．、]|{number}[)）]))$"))
        .expect("a valid pattern")
});

/// How good a place is for a cut.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    InsideCharacter,
    AfterItemNumber,
    BeforePunctuation,
    InsideWord,
    Word,
    Clause,
    LikelySentence,
    Sentence,
}

/// Takes out what differs only by the editor that saved the text.
pub fn clean(text: &str) -> String {
    let plain = |c: char| match c {
        '\r' | '\u{b}' | '\u{c}' | '\u{85}' | '\u{2028}' | '\u{2029}' => Some('\n'),
        '\n' | '\t' => Some(c),
        _ => Some(c).filter(|c| !c.is_control() && *c != '\u{feff}'),
    };
    COLOURS
        .replace_all(text, "")
        .trim_start_matches('\u{feff}')
        .trim()
        .replace("\r\n", "\n")
        .chars()
        .filter_map(plain)
        .collect()
}

/// Each of these scripts' characters is a syllable, and takes as long as three letters.
fn width(c: char) -> usize {
    if matches!(c, '\u{2e80}'..='\u{d7ff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}') { 3 } else { 1 }
}

/// How much there is to say, in letters.
pub fn letters(text: &str) -> usize {
    tags::without(text).chars().filter(|c| c.is_alphanumeric()).map(width).sum()
}

/// Whether it has at most a delivery, and nothing to deliver.
pub fn is_blank(mut piece: &str) -> bool {
    while let Some(tag) = tags::leading(piece).filter(|tag| tags::is_delivery(tag)) {
        piece = piece[tag.len()..].trim_start();
    }
    piece.is_empty()
}

/// A piece that no delivery leads gets the last one before it, which is `carried` from one text to the next.
pub fn split(text: &str, size: usize, carried: &mut String) -> Vec<String> {
    let (mut rest, mut pieces) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        let (piece, after) = rest.split_at(first_piece_len(rest, size));
        if !is_blank(piece) {
            let lead = if tags::delivery(piece).0.is_empty() { &carried[..] } else { "" };
            pieces.push([lead, piece.trim_end()].concat());
        }
        tags::last_delivery(piece).into_iter().for_each(|last| *carried = last);
        rest = after;
    }
    pieces
}

/// The last of the best places within `size`.
fn first_piece_len(text: &str, size: usize) -> usize {
    let (mut at, mut used, mut places) = (0, 0, Vec::new());
    loop {
        let Some(next) = text[at..].chars().next() else { return at };
        used += width(next);
        if at > 0 && !next.is_whitespace() {
            places.push(at);
            if used > size {
                break;
            }
        }
        at += tags::leading(&text[at..]).map_or(next.len_utf8(), str::len);
    }
    let window = &text[..text[at..].char_indices().nth(LOOKAHEAD).map_or(text.len(), |(more, _)| at + more)];
    let starts = sentence_starts(window);
    let mut best = (Place::InsideCharacter, at);
    for &at in places.iter().rev() {
        best = best.max((place(window, at, starts.binary_search(&at).is_ok()), at));
        if best.0 == Place::Sentence {
            break;
        }
    }
    best.1
}

/// By Unicode's rules, to which tags and opening marks look like capitals here, and a line's end like a space.
fn sentence_starts(text: &str) -> Vec<usize> {
    let mut masked = String::new();
    for c in tags::replace(text, |tag| "X".repeat(tag.len())).chars() {
        match c {
            '\n' => masked.push(' '),
            _ if OPENERS.contains(c) => masked += &"XXXX"[..c.len_utf8()],
            _ => masked.push(c),
        }
    }
    masked.split_sentence_bound_indices().map(|(at, _)| at).collect()
}

fn place(text: &str, at: usize, starts_sentence: bool) -> Place {
    let (before, after) = text.split_at(at);
    let gap = &before[before.trim_end().len()..];
    let words = before.trim_end().trim_end_matches(|c| CLOSERS.contains(c));
    let ends_in = |marks: &str| words.ends_with(|c| marks.contains(c));
    let is_spaced = !gap.is_empty();
    if ITEM_NUMBER.is_match(before.trim_end()).is_ok_and(|is_match| is_match) {
        Place::AfterItemNumber
    } else if gap.matches('\n').count() > 1 {
        Place::Sentence
    } else if is_spaced && ends_in(".") {
        after_full_stop(&words[..words.len() - 1], after, starts_sentence)
    } else if is_spaced && (starts_sentence || ends_in("…")) {
        if after.starts_with(char::is_lowercase) { Place::LikelySentence } else { Place::Sentence }
    } else if starts_sentence && !(words.ends_with(|c: char| c.is_ascii()) && after.starts_with(|c: char| c.is_ascii()))
    {
        Place::Sentence
    } else if !is_spaced && GraphemeCursor::new(at, text.len(), true).is_boundary(text, 0) == Ok(false) {
        Place::InsideCharacter
    } else if !is_spaced && !after.starts_with(|c: char| c.is_alphanumeric() || c == '<' || OPENERS.contains(c)) {
        Place::BeforePunctuation
    } else if ends_in(WIDE_PAUSES) || is_spaced && ends_in(PAUSES) || gap.contains('\n') {
        Place::Clause
    } else if is_spaced {
        Place::Word
    } else {
        Place::InsideWord
    }
}

/// A full stop ends a sentence, or an abbreviation.
fn after_full_stop(before: &str, after: &str, starts_sentence: bool) -> Place {
    let word = before.rsplit(|c: char| !c.is_alphanumeric() && c != '.').next().unwrap_or_default().trim_matches('.');
    let is_short = (1..=LONGEST_TITLE).contains(&word.chars().take(LONGEST_TITLE + 1).count());
    let is_known = || {
        let next = String::from_iter(after.chars().take(LOOKAHEAD));
        let found = SENTENCES.process(Input::from_text(format!("{word}. {next}")));
        found.is_ok_and(|found| found.boundaries.iter().all(|end| end.offset != word.len() + 1))
    };
    let is_initial = word.chars().count() == 1 && word.starts_with(|c: char| c.is_uppercase() || c.is_lowercase());
    let may_be_unknown =
        word.starts_with(char::is_uppercase) || word.contains('.') || after.starts_with(char::is_numeric);
    if is_initial || is_short && is_known() {
        Place::Word
    } else if !starts_sentence || is_short && may_be_unknown {
        Place::LikelySentence
    } else {
        Place::Sentence
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(text: &str, size: usize) -> Vec<String> {
        split(&clean(text), size, &mut String::new())
    }

    #[test]
    fn higgs_text_is_cut_at_the_best_place() {
        for (size, text, expected) in [
            (20, "\u{feff} One. Two!\r\nThree is longer. ", "One. Two!/Three is longer."),
            (20, "\x1b[1;32mGreen.\x1b[0m", "Green."),
            (10, "Fits just. And more.", "Fits just./And more."),
            (34, "Yes. Dr. J. Doe paid 3.50, e.g. cash.", "Yes./Dr. J. Doe paid 3.50, e.g. cash."),
            (20, "He said \"go.\" She went away.", "He said \"go.\"/She went away."),
            (20, "A heading\n\nand words, and more", "A heading/and words, and more"),
            (16, "No stop, but a comma here", "No stop,/but a comma here"),
            (10, "aaaa bbbb cccccccccccc", "aaaa bbbb/cccccccccc/cc"),
            (30, "今天天气很好。我们去公园吧！好的。", "今天天气很好。/我们去公园吧！好的。"),
            (27, "「行こう。」と彼は言った、そして出た", "「行こう。」/と彼は言った、/そして出た"),
            (12, "一二三四。五", "一二三/四。五"),
            (12, "One <|prosody:pause|> two. Three four.", "One <|prosody:pause|> two./Three four."),
            (34, "It was late. We then met Sgt. Ames there.", "It was late./We then met Sgt. Ames there."),
            (34, "It was late. We then met Rev. Ames there.", "It was late./We then met Rev. Ames there."),
            (34, "Es war spät. Dann kam Hr. Amsel zu uns.", "Es war spät./Dann kam Hr. Amsel zu uns."),
            (34, "It was late. It cost approx. 30 pounds.", "It was late./It cost approx. 30 pounds."),
            (34, "It was late. \"Is it?\" he asked her then.", "It was late./\"Is it?\" he asked her then."),
            (26, "It was late. It was\nDark in the hall.", "It was late./It was\nDark in the hall."),
            (20, "all lower. and more, and more", "all lower./and more, and more"),
            (20, "It faded… Then, at last, rain.", "It faded…/Then, at last, rain."),
            (30, "今日は晴れでした．円周率は３．１４です．", "今日は晴れでした．/円周率は３．１４です．"),
            (20, "他走了。“你好吗？”", "他走了。/“你好吗？”"),
            (14, "वह घर गया। फिर वह सो गया।", "वह घर गया।/फिर वह सो गया।"),
            (14, "Նա գնաց։ Հետո նա քնեց։", "Նա գնաց։/Հետո նա քնեց։"),
            (10, "aaaaaaaaae\u{301}bb", "aaaaaaaaa/e\u{301}bb"),
        ] {
            assert_eq!(pieces(text, size).join("/"), expected);
        }
    }

    #[test]
    fn higgs_no_piece_ends_on_the_number_of_an_item() {
        for (first, second, gap) in [
            ("1. ", "2. ", "\n\n"),
            ("1.\n\n", "2.\n\n", "\n\n"),
            ("11. ", "12. ", " "),
            ("1) ", "2) ", "\n"),
            ("(a) ", "(b) ", " "),
            ("iii. ", "iv. ", "\n"),
            ("4.1. ", "4.2. ", "\n"),
            ("1、", "2、", "\n"),
        ] {
            let text = format!("Do this:{gap}{first}Mix the flour.{gap}{second}Bake it until it is brown.");
            for size in 10..text.len() {
                let pieces = pieces(&text, size);
                let ends_on = |number: &str| pieces.iter().any(|piece| piece.ends_with(number.trim()));
                assert!(!ends_on(first) && !ends_on(second), "{pieces:?}");
            }
        }
        assert_eq!(pieces("He was 42. Then he left the mill.", 24), ["He was 42.", "Then he left the mill."]);
    }

    #[test]
    fn higgs_delivery_tags_carry_on_until_others_come() {
        for (text, expected) in [
            ("<|a:x|>One. <|b:y|> <|c:z|>Go. Third one.", "<|a:x|>One. <|b:y|> <|c:z|>Go./<|b:y|><|c:z|>Third one."),
            ("<|a:x|>A <|b <|sfx:y|>c. Third one.", "<|a:x|>A <|b <|sfx:y|>c./<|a:x|>Third one."),
            ("<|a:x|>\n\nNo stop in all of this", "<|a:x|>No stop in/<|a:x|>all of this"),
            ("Twelve long. <|a:x|>", "Twelve long."),
        ] {
            assert_eq!(pieces(text, 12).join("/"), expected);
        }
        let pieces = pieces("<|emotion:awe|><|sfx:sigh|>First. Second one. <|style:x|>Third. Fourth one.", 12);
        let expected =
            "<|emotion:awe|><|sfx:sigh|>First./<|emotion:awe|>Second one./<|style:x|>Third./<|style:x|>Fourth one.";
        assert_eq!(pieces.join("/"), expected);
    }

    #[test]
    fn higgs_pieces_lose_nothing_and_keep_to_their_size() {
        let alphabet = Vec::from_iter("ab  \n.,!\"。、日é<|>😀".chars());
        for seed in 0..300 {
            let pick =
                |index| alphabet[(m3_kernels::random::normal(seed, 0, index).abs() * 1e4) as usize % alphabet.len()];
            let text = String::from_iter((0..200).map(pick));
            let pieces = pieces(&text, 10);
            assert_eq!(pieces.concat().replace(char::is_whitespace, ""), text.replace(char::is_whitespace, ""));
            assert!(pieces.iter().all(|piece| (1..=10).contains(&piece.chars().count())), "{pieces:?}");
        }
    }
}
