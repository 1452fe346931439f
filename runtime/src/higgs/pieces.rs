//! Cuts a long text into pieces that the model can say in one go, at sentence ends where it can.

const STOPS: &str = ".!?…";
const PAUSES: &str = ",;:—";
/// These need no space after them.
const WIDE_STOPS: &str = "。！？｡।؟۔";
const WIDE_PAUSES: &str = "，、；：،";
const CLOSERS: &str = "\"')]”’»」』）】》";
const TITLES: [&str; 9] = ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "vs", "No"];

/// How good a place is for a cut.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    BeforePunctuation,
    InsideWord,
    Word,
    Clause,
    Sentence,
}

/// Takes out what differs only by the editor that saved the text.
pub fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n").replace('\r', "\n")
}

/// The tag that `text` starts with, if it has the form `<|kind:name|>`.
pub fn leading_tag(text: &str) -> Option<&str> {
    let inner = text.strip_prefix("<|")?;
    let len = inner.find(|c: char| !c.is_ascii_alphanumeric() && !"_-:".contains(c))?;
    (inner[..len].contains(':') && inner[len..].starts_with("|>")).then(|| &text[..len + 4])
}

/// Such a tag sets the delivery of all that follows. Sounds and pauses happen only where they are.
fn is_delivery(tag: &str) -> bool {
    !tag.starts_with("<|sfx:") && !tag.contains("pause")
}

/// The delivery tags among those that lead `text`, and what follows them all.
fn delivery(mut text: &str) -> (String, &str) {
    let mut tags = String::new();
    while let Some(tag) = leading_tag(text) {
        tags += if is_delivery(tag) { tag } else { "" };
        text = text[tag.len()..].trim_start();
    }
    (tags, text)
}

/// The last run of delivery tags in `text`, wherever it is.
fn last_delivery(mut text: &str) -> Option<String> {
    let mut last = None;
    while let Some(at) = text.find("<|") {
        let (tags, after) = delivery(&text[at..]);
        last = Some(tags).filter(|tags| !tags.is_empty()).or(last);
        text = if leading_tag(&text[at..]).is_some() { after } else { &after[1..] };
    }
    last
}

/// Whether it has at most a delivery, and nothing to deliver.
fn is_blank(mut piece: &str) -> bool {
    while let Some(tag) = leading_tag(piece).filter(|tag| is_delivery(tag)) {
        piece = piece[tag.len()..].trim_start();
    }
    piece.is_empty()
}

/// A piece that no delivery leads gets the last one before it.
pub fn split(text: &str, size: usize) -> Vec<String> {
    let text = clean(text);
    let (mut rest, mut carried, mut pieces) = (text.as_str(), String::new(), Vec::new());
    while !rest.is_empty() {
        let (piece, after) = rest.split_at(first_piece_len(rest, size));
        if !is_blank(piece) {
            pieces.push(format!("{}{}", if delivery(piece).0.is_empty() { &carried } else { "" }, piece.trim_end()));
        }
        (rest, carried) = (after, last_delivery(piece).unwrap_or(carried));
    }
    pieces
}

/// The last of the best places within `size`.
fn first_piece_len(text: &str, size: usize) -> usize {
    let (mut at, mut used, mut best) = (0, 0, None);
    while let Some(next) = text[at..].chars().next() {
        if at > 0 && !next.is_whitespace() {
            best = best.max(Some((place(&text[..at], next), at)));
        }
        // Each of these scripts' characters is a syllable, and takes as long as three letters.
        let is_wide = matches!(next, '\u{2e80}'..='\u{d7ff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}');
        used += if is_wide { 3 } else { 1 };
        if let Some((_, cut)) = best.filter(|_| used > size && !next.is_whitespace()) {
            return cut;
        }
        at += leading_tag(&text[at..]).map_or(next.len_utf8(), str::len);
    }
    at
}

fn place(before: &str, next: char) -> Place {
    let gap = &before[before.trim_end().len()..];
    let words = before.trim_end().trim_end_matches(|c| CLOSERS.contains(c));
    let (ends_in, is_spaced) = (|marks: &str| words.ends_with(|c| marks.contains(c)), !gap.is_empty());
    let is_abbreviation = || {
        let word = words.strip_suffix('.').and_then(|words| words.rsplit(|c: char| !c.is_alphanumeric()).next());
        word.is_some_and(|word| TITLES.contains(&word) || word.len() == 1 && word.starts_with(char::is_alphabetic))
    };
    if !is_spaced && [STOPS, PAUSES, WIDE_STOPS, WIDE_PAUSES, CLOSERS].iter().any(|marks| marks.contains(next)) {
        Place::BeforePunctuation
    } else if ends_in(WIDE_STOPS) || gap.matches('\n').count() > 1 || is_spaced && ends_in(STOPS) && !is_abbreviation()
    {
        Place::Sentence
    } else if ends_in(WIDE_PAUSES) || is_spaced && ends_in(PAUSES) || gap.contains('\n') {
        Place::Clause
    } else if is_spaced {
        Place::Word
    } else {
        Place::InsideWord
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn higgs_text_is_cut_at_the_best_place() {
        for (size, text, expected) in [
            (20, "\u{feff} One. Two!\r\nThree is longer. ", "One. Two!/Three is longer."),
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
        ] {
            assert_eq!(split(text, size).join("/"), expected);
        }
    }

    #[test]
    fn higgs_delivery_tags_carry_on_until_others_come() {
        for (text, expected) in [
            ("<|a:x|>One. <|b:y|> <|c:z|>Go. Third one.", "<|a:x|>One. <|b:y|> <|c:z|>Go./<|b:y|><|c:z|>Third one."),
            ("<|a:x|>A <|b <|sfx:y|>c. Third one.", "<|a:x|>A <|b <|sfx:y|>c./<|a:x|>Third one."),
            ("<|a:x|>\n\nNo stop in all of this", "<|a:x|>No stop in/<|a:x|>all of this"),
            ("Twelve long. <|a:x|>", "Twelve long."),
        ] {
            assert_eq!(split(text, 12).join("/"), expected);
        }
        let pieces = split("<|emotion:awe|><|sfx:sigh|>First. Second one. <|style:x|>Third. Fourth one.", 12);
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
            let pieces = split(&text, 10);
            assert_eq!(pieces.concat().replace(char::is_whitespace, ""), text.replace(char::is_whitespace, ""));
            assert!(pieces.iter().all(|piece| (1..=10).contains(&piece.chars().count())), "{pieces:?}");
        }
    }
}
