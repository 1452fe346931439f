//! Control tags, such as `<|emotion:elation|>`, in users' text.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use fancy_regex::Regex;
use m3_message::{Field, Message, message};

const KINDS: &str = "(?i:emotion|style|sfx|prosody)";

/// What can only have been meant for a tag.
static MISTYPED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"[<＜]\s*(?:[|｜]\s*{KINDS}|{KINDS}\s*[:：=])[^>＞]{{0,40}}[>＞]?")).expect("a valid pattern")
});

/// What may have been.
static DOUBTFUL: LazyLock<Regex> = LazyLock::new(|| {
    let bracketed = format!(r"[\[({{|]\s*{KINDS}\s*[:：=]\s*[\w-]+\s*[\])}}|]");
    Regex::new(&format!(r"[<＜][|｜][^>＞]{{0,40}}[>＞]?|[\w:|]{{0,40}}[|｜][>＞]|{bracketed}"))
        .expect("a valid pattern")
});

/// The tag that `text` starts with, if it has the form `<|kind:name|>`.
pub fn leading(text: &str) -> Option<&str> {
    let inner = text.strip_prefix("<|")?;
    let len = inner.find(|c: char| !c.is_ascii_alphanumeric() && !"_-:".contains(c))?;
    (inner[..len].contains(':') && inner[len..].starts_with("|>")).then(|| &text[..len + 4])
}

/// Each tag of a text, and where it starts.
pub fn all(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices("<|").filter_map(|(at, _)| Some((at, leading(&text[at..])?)))
}

/// The text, with what `instead` gives in the place of each tag.
pub fn replace(text: &str, instead: impl Fn(&str) -> String) -> String {
    let (mut replaced, mut done) = (String::new(), 0);
    for (at, tag) in all(text) {
        replaced.extend([&text[done..at], &instead(tag)]);
        done = at + tag.len();
    }
    replaced + &text[done..]
}

pub fn without(text: &str) -> String {
    replace(text, |_| " ".into())
}

pub fn is_sound(tag: &str) -> bool {
    tag.starts_with("<|sfx:")
}

/// Such a tag sets the delivery of all that follows. Sounds and pauses happen only where they are.
pub fn is_delivery(tag: &str) -> bool {
    !is_sound(tag) && !tag.contains("pause")
}

/// The delivery tags among those that lead `text`, and what follows them all.
pub fn delivery(mut text: &str) -> (String, &str) {
    let mut tags = String::new();
    while let Some(tag) = leading(text) {
        tags += if is_delivery(tag) { tag } else { "" };
        text = text[tag.len()..].trim_start();
    }
    (tags, text)
}

/// The last run of delivery tags in `text`, wherever it is.
pub fn last_delivery(mut text: &str) -> Option<String> {
    let mut last = None;
    while let Some(at) = text.find("<|") {
        let (tags, after) = delivery(&text[at..]);
        last = Some(tags).filter(|tags| !tags.is_empty()).or(last);
        text = if leading(&text[at..]).is_some() { after } else { &after[1..] };
    }
    last
}

/// What is nearly a tag would be read aloud. This refuses it, or gives a notice of the first that may be meant as text.
pub fn check_form(text: &str) -> Result<Option<Message>> {
    let mut notice = None;
    for (number, line) in (1..).zip(text.lines()) {
        let line = without(line);
        let found = |pattern: &Regex| {
            let near = pattern.find(&line).ok()??.as_str();
            Some(format!("line {number} has `{near}`, which is not a control tag"))
        };
        let form = "a tag has the form <|kind:name|>, with no spaces";
        if let Some(fault) = found(&MISTYPED) {
            bail!(message!(Invalid, format!("{fault}; {form}")).about(Field::Text));
        }
        notice = notice.or_else(|| found(&DOUBTFUL).map(|doubt| format!("{doubt}, and so is read as text; {form}")));
    }
    Ok(notice.map(|notice| message!(Text, notice).about(Field::Text)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn higgs_what_is_nearly_a_tag_is_refused_or_noticed() {
        for text in [
            "<|emotion: elation|>Hi",
            "Hi <| sfx:sigh |>",
            "<|emotion:elation>Hi",
            "<|emotion:elation|Hi",
            "<style:whispering>Hi",
            "<|Prosody=pause|>",
            "＜｜emotion：elation｜＞你好",
        ] {
            assert!(check_form(&format!("One\n{text}")).unwrap_err().to_string().starts_with("line 2 has"), "{text}");
        }
        for text in ["<|elation|>Hi", "|emotion:elation|>Hi", "[emotion: elation] Hi", "<|emotoin: awe|>", "<|audio|>"]
        {
            assert!(check_form(text).unwrap().unwrap().to_string().contains("not a control tag"), "{text}");
        }
        for text in ["<|emotion:elation|>Hi <|sfx:sigh|>", "a < b | c > d", "Her style: plain.", "<style>"] {
            assert_eq!(check_form(text).unwrap(), None, "{text}");
        }
    }
}
