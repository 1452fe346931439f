//! Writing a card again, around what its publisher has added or changed.
//!
//! A card's last line lists the hash of each paragraph that we wrote. Any other paragraph is the publisher's.

/// A table is a paragraph of its own, and a block of code is not split.
fn split(text: &str) -> Vec<&str> {
    let mut paragraphs = Vec::new();
    let (mut start, mut at, mut is_code, mut was_row) = (0, 0, false, false);
    for line in text.split_inclusive('\n') {
        if !is_code && (line == "\n" || line.starts_with('|') != was_row) {
            paragraphs.push(&text[std::mem::replace(&mut start, at)..at]);
        }
        is_code ^= line.starts_with("```");
        was_row = line.starts_with('|');
        at += line.len();
    }
    paragraphs.push(&text[start..]);
    paragraphs.into_iter().map(|paragraph| paragraph.trim_matches('\n')).filter(|it| !it.is_empty()).collect()
}

/// Whether [`update`] can tell our paragraphs for certain.
pub fn has_hashes(card: &str, mark: &str) -> bool {
    card.lines().any(|line| line.starts_with(mark) && line.contains(": "))
}

fn hash(paragraph: &str) -> String {
    m3_files::sha256(paragraph)[..8].into()
}

/// For a card that lists no hashes: whether a paragraph is `ours` with other figures, and has nothing added.
fn is_like(paragraph: &str, ours: &str) -> bool {
    let ends = |text: &str| (String::from_iter(text.chars().take(12)), String::from_iter(text.chars().rev().take(12)));
    let is_all = |test: fn(&str) -> bool| [paragraph, ours].iter().all(|text| text.lines().all(test));
    let same_header = paragraph.lines().next() == ours.lines().next();
    paragraph == ours
        || is_all(|line| line.starts_with('|')) && same_header
        || is_all(|line| line.ends_with("` was quantized with calibration.") || line.contains("` merged in, at "))
        || is_all(|line| line.starts_with("```") || line.starts_with("m3-run") && line.contains(" --model "))
            && paragraph.rsplit(" --").next() == ours.rsplit(" --").next()
        || paragraph.lines().count() == 1 && ends(paragraph) == ends(ours)
}

/// `ours` takes the place of what we wrote in `earlier`. `mark` begins the comment with the hashes.
pub fn update(earlier: &str, ours: &str, mark: &str) -> String {
    let is_mark = |line: &&str| line.starts_with(mark);
    let listed = earlier.lines().find(is_mark).and_then(|line| line.split_once(": "));
    let listed = listed.map(|(_, hashes)| Vec::from_iter(hashes.split(' ')));
    let earlier = Vec::from_iter(earlier.lines().filter(|line| !is_mark(line))).join("\n");
    let ours = split(ours);
    let was_ours = |paragraph: &str| match &listed {
        Some(listed) => listed.contains(&&*hash(paragraph)),
        None => ours.iter().any(|own| is_like(paragraph, own)),
    };
    let earlier = split(&earlier);
    // One that has not changed and is no longer there was edited or deleted, which stands. So does edited front matter.
    let is_wanted = |own: &&str| match &listed {
        _ if own.starts_with("---") => earlier.first().is_none_or(|first| !first.starts_with("---") || was_ours(first)),
        Some(listed) => !listed.contains(&&*hash(own)) || earlier.contains(own),
        None => true,
    };
    let mut waiting = Vec::from_iter(ours.iter().copied().filter(is_wanted));
    let mut card = Vec::new();
    for &paragraph in &earlier {
        if !was_ours(paragraph) {
            card.push(paragraph);
        } else if let Some(place) = waiting.iter().position(|own| *own == paragraph || is_like(paragraph, own)) {
            card.extend(waiting.drain(..=place));
        } else if listed.is_none() {
            card.push(paragraph);
        }
    }
    card.extend(waiting);
    let hashes = Vec::from_iter(ours.iter().map(|own| hash(own))).join(" ");
    format!("{}\n\n{mark}, which updates these paragraphs and keeps yours: {hashes} -->\n", card.join("\n\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_publisher_added_or_changed_stays_where_it_is() {
        let card =
            |figure| format!("---\ntags: a\n---\n\n# Title\n\nAn opening.\n\n| KL |\n| {figure} |\n\n## Licence\n");
        let body = |text: String| text.split("\n\n<!--").next().unwrap().to_owned();
        let edit = |text: &str| {
            text.replace("tags: a", "tags: b").replace("opening.", "opening. More.").replace("## L", "Mine\n\n## L")
        };
        let first = update("", &card(1), "<!-- ours");
        assert_eq!(body(first.clone()), card(1).trim_end());
        let second = update(&edit(&first).replace('\n', "\r\n"), &card(2), "<!-- ours");
        assert_eq!(body(second.clone()), edit(&card(2)).trim_end());
        assert_eq!(update(&second, &card(2), "<!-- ours"), second);

        let unlisted = card(1).replace("---\n\n#", "---\n<!-- ours, which replaces it -->\n\n#") + "\nThanks\n";
        assert_eq!(body(update(&unlisted, &card(2), "<!-- ours")), card(2) + "\nThanks");
    }

    #[test]
    fn what_only_looks_like_ours_stays_too() {
        let card = |figure| {
            format!(
                "```sh\nm3-run --model . --out song.flac\n```\n\n- `a` was quantized with calibration.\n\n| KL |\n| {figure} |\n"
            )
        };
        let theirs = "```sh\nm3-run --model me/x --caption mine\n\n\nls\n```\n\n```sh\nm3-run --model me/x\n```\n\n- `a` sounds best";
        for earlier in [card(1), update("", &card(1), "<!-- ours")] {
            let earlier = format!("{theirs}\n\n{}", earlier.replace("| 1 |\n", "| 1 |\nA note\n"));
            let now = update(&earlier, &card(2), "<!-- ours");
            assert!(now.starts_with(&format!("{theirs}\n\n{}\nA note\n\n<!--", card(2))), "{now}");
        }
    }
}
