//! Lyrics that were not typed for this model: subtitles and other timed text, a chatbot's answer, or a request.
//!
//! The model would sing the stamps and the headings. Text that has none of them passes unchanged.

use std::ops::Range;

use anyhow::{Result, ensure};
use fancy_regex::Regex;
use m3_message::{Field, Message, message};
use serde_json::Value;

use super::patterns::regex;
use super::timed_text;

/// Of the lines that a notice is about.
const MOST_NAMED: usize = 20;

/// Names that mean a section even on a bare line.
const SECTIONS: [&str; 8] = ["intro", "verse", "pre-chorus", "chorus", "post-chorus", "bridge", "outro", "refrain"];
/// Those that could be a sung word, and so need a heading's marks.
const MARKED_SECTIONS: [&str; 8] = ["hook", "solo", "instrumental", "interlude", "breakdown", "drop", "coda", "rap"];
/// Spellings, and the names in Chinese, Japanese and Korean lyric sheets.
const SYNONYMS: [(&str, &[&str]); 8] = [
    ("intro", &["前奏", "イントロ", "인트로"]),
    ("verse", &["主歌", "aメロ", "벌스"]),
    ("pre-chorus", &["prechorus", "pre chorus", "预副歌", "預副歌", "导歌", "導歌", "bメロ"]),
    ("chorus", &["副歌", "サビ", "후렴"]),
    ("post-chorus", &["postchorus", "post chorus"]),
    ("bridge", &["桥段", "橋段", "cメロ", "브릿지"]),
    ("instrumental", &["间奏", "間奏", "간주"]),
    ("outro", &["尾奏", "尾声", "尾聲", "アウトロ", "아웃트로"]),
];

/// A line that stays, with its number.
pub type Line = (usize, String);

/// The words and the section tags, and what the user should know. Lines keep their numbers, unless the text is timed.
pub fn tidy(text: &str) -> Result<(Vec<Line>, Vec<Message>)> {
    refuse_json(text)?;
    let untimed = timed_text::words(text)?;
    let lines = Vec::from_iter(untimed.as_deref().unwrap_or(text).split('\n'));
    let headings = lines.iter().map(|line| heading(line)).collect::<Result<Vec<_>>>()?;
    let is_tag = |line: &str| line.trim_start_matches([' ', '\t', '#', '*', '_']).starts_with('[');
    let begins_section = Vec::from_iter(lines.iter().zip(&headings).map(|(line, it)| it.is_some() || is_tag(line)));
    let is_song = song_lines(&lines, &begins_section)?;

    let bold = regex!(r"^\s*(?:#{1,6}\s+[*_]*|\*\*)([^*#\[\]]+?)[:：]?[*_]*[:：]?\s*$");
    let is_worded = |line: &&&str| line.contains(char::is_alphanumeric);
    let is_all_bold =
        3 * lines.iter().filter(|line| line.starts_with("**")).count() > 2 * lines.iter().filter(is_worded).count();
    let (mut kept, mut tagged, mut dropped) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (&line, heading)) in lines.iter().zip(headings).enumerate() {
        // A short heading that is no section that we know, in any language.
        let is_heading = |name: &String| {
            name.split_whitespace().count() <= 3 && line.trim_end().ends_with(['*', ':']) && !is_all_bold
        };
        let other = bold
            .captures(line)?
            .map(|found| found[1].to_owned())
            .filter(|name| is_heading(name) || line.starts_with('#'));
        if !is_song[index] {
            dropped.extend((!line.trim().is_empty()).then_some(index + 1));
        } else if let Some(tag) = heading.or(other.map(|name| format!("[{name}]"))) {
            tagged.push(index + 1);
            kept.push((index + 1, tag));
        } else {
            kept.push((index + 1, line.to_owned()));
        }
    }

    let example = dropped.iter().map(|number| &lines[number - 1]).find(|line| is_worded(line) && !line.contains("```"));
    let example = example.map(|line| format!(", such as `{}`", String::from_iter(line.trim().chars().take(40))));
    let changes = [
        untimed.as_ref().map(|_| "the lyrics are timed text, so only their words are used".to_owned()),
        (!tagged.is_empty()).then(|| format!("headings became section tags ({})", lines_named(&tagged))),
        (!dropped.is_empty()).then(|| {
            format!(
                "fences, rules, titles and remarks were left out ({}){}",
                lines_named(&dropped),
                example.unwrap_or_default()
            )
        }),
    ];
    let notice = |change: String| message!(Text, change, "; ", Field::LiteralLyrics, " keeps the text as it is");
    Ok((kept, changes.into_iter().flatten().map(|change| notice(change).about(Field::Lyrics)).collect()))
}

/// Which lines belong to the song, and not to what a chatbot puts around it.
fn song_lines(lines: &[&str], begins_section: &[bool]) -> Result<Vec<bool>> {
    let matching = |regex: &Regex| lines.iter().map(|line| Ok(regex.is_match(line)?)).collect::<Result<Vec<bool>>>();
    let is_rule = matching(regex!(r"^\s*(?:[-*_=~─━—]\s*){3,}$"))?;
    let is_fence = matching(regex!(r"^\s*(?:```|~~~\w)"))?;
    let mut is_song = Vec::from_iter(is_rule.iter().zip(&is_fence).map(|(rule, fence)| !rule && !fence));
    let worded =
        |range: Range<usize>| range.filter(|&at| !is_fence[at] && lines[at].contains(char::is_alphanumeric)).count();

    // Code blocks are the song if they have all of its sections, or with none, most of its words.
    let fences = Vec::from_iter((0..lines.len()).filter(|&at| is_fence[at]));
    let sections = |range: Range<usize>| begins_section[range].iter().filter(|&&begins| begins).count();
    let count: &dyn Fn(Range<usize>) -> usize = if sections(0..lines.len()) > 0 { &sections } else { &worded };
    let blocks =
        Vec::from_iter(fences.chunks_exact(2).map(|pair| pair[0]..pair[1]).filter(|block| count(block.clone()) > 0));
    let (inside, all) = (blocks.iter().cloned().map(count).sum::<usize>(), count(0..lines.len()));
    if inside > 0 && (inside == all || (sections(0..lines.len()) == 0 && 3 * inside >= 2 * all)) {
        let mut is_inside = vec![false; lines.len()];
        blocks.into_iter().for_each(|block| is_inside[block].fill(true));
        is_song.iter_mut().zip(is_inside).for_each(|(is_song, is_inside)| *is_song &= is_inside);
    }

    // Before the first section: a greeting, a title, and facts about the song.
    let preamble = regex!(
        r"(?i)^\s*(?:#{1,6}\s.*|\*\*[^*]+\*\*|[*_]*(?:song title|title|lyrics|genre|style|mood|tempo|bpm|key|artist)[*_]*:.*|(?:sure|certainly|of course|okay|absolutely|here|below)\b.*\b(?:song|lyrics)\b.*)\s*$"
    );
    let first = begins_section.iter().position(|&begins| begins);
    for at in 0..first.unwrap_or(usize::from(lines[0].starts_with("# "))) {
        is_song[at] &= !preamble.is_match(lines[at])?;
    }
    // After the last rule: an offer of more help.
    let offer = regex!(
        r"(?i)^[\s*_]*(?:let me know if|would you like|i hope (?:you|this)|hope (?:you|this)|feel free|want me to)\b"
    );
    let after = is_rule.iter().rposition(|&is| is).filter(|&rule| sections(rule..lines.len()) == 0);
    if let Some(at) = after.and_then(|rule| (rule..lines.len()).find(|&at| worded(at..at + 1) > 0))
        && offer.is_match(lines[at])?
    {
        is_song[at..].fill(false);
    }
    Ok(is_song)
}

pub fn lines_named(numbers: &[usize]) -> String {
    let named = Vec::from_iter(numbers.iter().take(MOST_NAMED).map(usize::to_string)).join(", ");
    format!("lyrics line {named}{}", if numbers.len() > MOST_NAMED { ", and more" } else { "" })
}

fn refuse_json(text: &str) -> Result<()> {
    let is_object = regex!(r#"^\s*(```\w*\s*)?(\[\s*)?\{\s*["'][^"'\n]+["']\s*:"#).is_match(text)?;
    let is_recipe = text.parse::<Value>().is_ok_and(|json| json.get("m3_recipe").is_some());
    let recipe = message!(Invalid, "the lyrics are a song's recipe; give that with ", Field::Replay);
    ensure!(!is_recipe, recipe.about(Field::Lyrics));
    let request = "the lyrics are JSON, which would be sung; give only the words, or run the request with `m3-run batch`, \
                   or send it to `m3-run serve` at POST /v1/jobs";
    ensure!(!is_object, message!(Invalid, request).about(Field::Lyrics));
    Ok(())
}

/// A line that is a section's heading, as a tag and any words that followed it. None for one that is a plain tag already.
fn heading(line: &str) -> Result<Option<String>> {
    let is_ornament = |it: char| it > '\u{2100}' && !it.is_alphanumeric() && !"（）【】！？。，".contains(it);
    let bare = line
        .trim_matches(|it: char| it.is_whitespace() || "#*_:：".contains(it) || is_ornament(it) || it == '\u{200d}');
    // As a whole, so that all of it is the heading's.
    let is_marked = line.trim_start().starts_with('#') || line.trim_end().ends_with([':', '：', '*', '_']);
    if let Some(tag) = regex!(r"^(?:\[([^\[\]]+)\]|【([^【】]+)】)(.*)$").captures(bare)? {
        let (is_square, rest) = (tag.get(1).is_some(), &tag[3]);
        let name = tag.get(1).or(tag.get(2)).map_or("", |name| name.as_str());
        let has_ornament =
            line[..line.find(['[', '【']).unwrap_or(0)].contains(|it: char| is_ornament(it) && !it.is_whitespace());
        // How or when it is to be sung, and not words to sing.
        let is_direction = regex!(r"^[*_\s]*\(?\d+:\d\d *[-–] *\d+:\d\d\)?$").is_match(rest)?
            || (is_marked && regex!(r"^\s*(?:[-–—]\s[^*_\[]+|\([^()]*\))$").is_match(rest)?);
        let name = if is_square { name.to_owned() } else { section(name, true)?.unwrap_or(name.into()) };
        let words = if is_direction { "" } else { rest.trim_start_matches(['*', '_']) };
        return Ok((!is_square || has_ornament || is_direction).then(|| format!("[{name}]{words}")));
    }
    if let Some(inside) = regex!(r"^[(（]([^()（）]+)[)）]$").captures(bare)? {
        let is_played = regex!(r"(?i)instrumental|interlude| solo$").is_match(&inside[1])?;
        return Ok(section(&inside[1], is_marked || is_played)?.map(|name| format!("[{name}]")));
    }
    if let Some(name) = section(bare, is_marked)? {
        return Ok(Some(format!("[{name}]")));
    }
    let Some(parts) = regex!(r"^[\s#*_]*([^:：*_]+)[*_]*[:：][*_\s]*(.+)$").captures(line)? else { return Ok(None) };
    Ok(section(&parts[1], false)?.map(|name| format!("[{name}] {}", &parts[2])))
}

/// A section's name with its number, from a label such as `Final Chorus (x2)`. Only one that `is_marked` as a heading
/// may go on with a direction, since `Bridge - over troubled water` is a lyric.
fn section(label: &str, is_marked: bool) -> Result<Option<String>> {
    let label = label.trim().to_lowercase();
    let form = regex!(
        r"^(?:(?:first|second|third|final|last|repeat|guitar|piano|drum|sax|synth) )?([^0-9(（–—]+?) ?([0-9]{1,2}|(?<= )(?:i{1,3}|iv|one|two|three|four))?(?: reprise| break)?(?: ?\(?(?:[x×][0-9]|[0-9][x×]|repeat)\)?|( ?[(（][^()]*[)）]| [-–—] .+))?$"
    );
    let parts = (label.len() <= 80).then(|| form.captures(&label)).transpose()?.flatten();
    let Some(parts) = parts.filter(|parts| is_marked || parts.get(3).is_none()) else { return Ok(None) };
    let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&&parts[1])).map(|(name, _)| *name);
    let listed = SECTIONS.iter().chain(MARKED_SECTIONS.iter().filter(|_| is_marked)).find(|name| **name == &parts[1]);
    let number = parts.get(2).map(|number| format!(" {}", number.as_str())).unwrap_or_default();
    Ok(synonym.or(listed.copied()).map(|name| format!("{name}{number}")))
}

pub fn names_a_section(name: &str) -> Result<bool> {
    Ok(section(name, true)?.is_some() || section(&name.replace('-', " "), true)?.is_some())
}
