//! From what people type and paste to the text that the model was trained on.
//!
//! [`caption`] and [`lyrics`] give what the diffusers pipeline gives, character for character, except where it would
//! lose words, miss a section tag, or sing what is no lyric. Whitespace matters: it changes the tokens, and so the song.

use anyhow::{Result, ensure};
use fancy_regex::Captures;
use m3_message::{Field, Message, message};

use super::pasted;
use super::patterns::{regex, replace};

/// Far above the 5,000 tokens of a prompt, and small enough to refuse a wrong file at once.
pub const MAX_BYTES: usize = 200_000;

/// Each level of nested bold costs a pass over the line.
const DEEPEST_BOLD: usize = 32;

/// The lyrics of a song with no singing.
pub const INSTRUMENTAL: &str = "[intro]\n[instrumental]\n[solo]\n[instrumental]\n[outro]";

/// What all lyrics begin with.
pub(super) const START: &str = "[start]\n";

fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Where Python's `splitlines` breaks.
fn is_line_break(character: char) -> bool {
    matches!(character, '\n' | '\r' | '\x0b' | '\x0c' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

/// Takes out what differs only by the editor that saved the text.
fn portable(text: &str, what: &str, field: Field) -> Result<String> {
    let too_long = || format!("the {what} has {} bytes, and the limit is {MAX_BYTES}; shorten it", text.len());
    ensure!(text.len() <= MAX_BYTES, message!(Invalid, too_long()).about(field));
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Strips Markdown, and spells out `<|key value|>` as "key is value".
pub fn caption(text: &str) -> Result<String> {
    let text = portable(text, "caption", Field::Caption)?;
    let empty = "the caption is empty; describe the music: genre, mood, voice, instruments";
    ensure!(!text.chars().all(is_space), message!(Invalid, empty).about(Field::Caption));
    let text = replace(&text, regex!(r"<\|([^|]*)\|>"), |tag: &Captures| {
        let inner = tag[1].trim_matches(is_space);
        let spelled = |(key, value): (&str, &str)| format!("{key} is {}", value.trim_start_matches(is_space));
        inner.split_once(is_space).map_or_else(|| inner.to_owned(), spelled)
    })?;
    let lines = text.split_terminator(is_line_break).map(without_markdown).collect::<Result<Vec<_>>>()?;
    let text = replace(&lines.join("\n"), regex!(r"(?m)^\s*[-*_]{3,}\s*$"), "")?;
    replace(&text.replace("• ", "").replace("    ", ""), regex!(r"\n\n+"), "\n")
}

fn without_markdown(line: &str) -> Result<String> {
    let mut line = replace(line, regex!(r"^(\s{0,3}#{1,6}\s+)?(\s*[*+-]\s+)?(\s*\*\s+)?"), "")?;
    let bold = regex!(r"\*\*([^*]+)\*\*");
    for depth in 0.. {
        if !bold.is_match(&line)? {
            break;
        }
        let too_deep = || format!("the caption has over {DEEPEST_BOLD} levels of `**`; take them out");
        ensure!(depth < DEEPEST_BOLD, message!(Invalid, too_deep()).about(Field::Caption));
        line = replace(&line, bold, "$1")?;
    }
    Ok(replace(&line, regex!(r"(?<!\*)\*([^*]+)\*(?!\*)"), "$1")?.trim_end_matches(is_space).to_owned())
}

/// Puts each section tag on a line of its own, in lower case, and unless `literal` takes out what is no lyric. Also
/// returns what the user should know.
pub fn lyrics(text: &str, literal: bool) -> Result<(String, Vec<Message>)> {
    let text = portable(text, "lyrics text", Field::Lyrics)?;
    let (numbered, mut notices) = match literal {
        true => ((1..).zip(text.split('\n').map(String::from)).collect(), Vec::new()),
        false => pasted::tidy(&text)?,
    };
    let empty = "the lyrics are empty; for a song with no words, use ";
    let is_empty = numbered.iter().all(|(_, line)| line.chars().all(is_space));
    ensure!(!is_empty, message!(Invalid, empty, Field::Instrumental).about(Field::Lyrics));
    let (mut lines, mut moved) = (Vec::new(), Vec::new());
    for &(number, ref line) in &numbered {
        let line = replace(line, regex!(r"^[ \t]*#{1,6}[ \t]*(?=[*_]*\[[^\]]+\])"), "")?;
        let line = replace(&line, regex!(r"^[ \t]*([*_]{1,3})((?:\[[^\]]+\][ \t]*)+):?\1"), "$2")?;
        let Some(tags) = regex!(r"^[ \t]*(\[[^\]]+\][ \t]*)+").find(&line)? else {
            lines.push(line);
            continue;
        };
        lines.push(tags.as_str().trim_matches(is_space).to_owned());
        let words = line[tags.end()..].trim_start_matches(':').trim_start_matches(is_space);
        if words.chars().any(char::is_alphanumeric) {
            lines.push(words.to_owned());
            moved.push(number);
        }
    }
    let text = lines.join("\n").replace("] ", "]\n").replace(" [", "\n[").replace(" ^ ", "\n");
    let text = replace(&text, regex!(r"\[[^\]]+\]"), |tag: &Captures| tag[0].to_lowercase())?;
    if !moved.is_empty() {
        // The reference would drop them.
        let notice =
            format!("words after a section tag were moved to a line of their own ({})", pasted::lines_named(&moved));
        notices.push(message!(Text, notice).about(Field::Lyrics));
    }
    Ok((format!("{START}{text}"), notices))
}

/// The lines of cleaned lyrics that have words to sing, each with its first byte.
pub(super) fn sung_lines(lyrics: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines =
        lyrics.split('\n').scan(0, |next, line| Some((std::mem::replace(next, *next + line.len() + 1), line.trim())));
    lines.filter(|(_, line)| is_sung(line))
}

pub(super) fn is_tag(line: &str) -> bool {
    line.starts_with('[') && line.ends_with(']')
}

pub(super) fn is_sung(line: &str) -> bool {
    line.contains(char::is_alphanumeric) && !is_tag(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lyrics(text: &str) -> Result<(String, Vec<Message>)> {
        super::lyrics(text, false)
    }

    const CLEAN: &str = "[Verse]\ncafé lights\n[Chorus]\nla";

    #[test]
    fn words_on_a_tags_line_move_to_the_next() {
        let expected = lyrics(CLEAN).unwrap().0;
        assert_eq!(expected, "[start]\n[verse]\ncafé lights\n[chorus]\nla");
        let (text, notices) = lyrics("[Verse] café lights\n [Chorus]: la").unwrap();
        assert!(text == expected && notices[0].to_string().ends_with("(lyrics line 1, 2)"));
    }

    #[test]
    fn pasted_text_equals_clean_text() {
        for pasted in [
            "**[Verse]**\ncafé lights\n## [Chorus]\nla",
            "### **[Verse]** \ncafé lights\n_[Chorus]:_\nla",
            "\u{feff}[Verse]\r\ncafé lights\r\n[Chorus]\r\nla",
            "[Verse]\rcafé lights\r[Chorus]\rla",
        ] {
            assert_eq!(lyrics(pasted).unwrap(), lyrics(CLEAN).unwrap(), "{pasted:?}");
        }
        assert_eq!(caption("\u{feff}# Folk\r\n- slow\r\n").unwrap(), "Folk\nslow");
    }
}
