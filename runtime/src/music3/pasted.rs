//! Lyrics that were not typed for this model: subtitles and other timed text, a chatbot's answer, or a request.
//!
//! The model would sing the stamps and the headings. Text that has none of them passes unchanged.

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use serde_json::Value;

use super::text::{regex, replace};
use crate::time::parse_time;

/// Of the lines that a notice is about.
const MOST_NAMED: usize = 20;
/// Of one line of LRC.
const MOST_STAMPS: usize = 64;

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

/// The words and the section tags, and what the user should know. Lines keep their numbers, unless the text is timed.
pub fn tidy(text: &str) -> Result<(Vec<(usize, String)>, Vec<String>)> {
    refuse_json(text)?;
    let mut notices = Vec::new();
    let untimed = untimed(text)?;
    notices.extend(untimed.as_ref().map(|_| "the lyrics are timed text; only their words are used".to_owned()));
    let lines = Vec::from_iter(untimed.as_deref().unwrap_or(text).split('\n'));

    let is_fence = |line: &&str| ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
    // A chatbot's own remarks stand around its block.
    let block = match [lines.iter().position(is_fence), lines.iter().rposition(is_fence)] {
        [Some(first), Some(last)]
            if 2 * (last - first) >= lines.iter().filter(|line| !line.trim().is_empty()).count() =>
        {
            first..last
        }
        _ => 0..lines.len(),
    };
    let (mut kept, mut tagged, mut dropped) = (Vec::new(), Vec::new(), Vec::new());
    let mut is_first = true;
    for (index, &line) in lines.iter().enumerate() {
        if !block.contains(&index) || is_fence(&line) {
            dropped.extend((!line.trim().is_empty()).then_some(index + 1));
        } else if line.trim().is_empty() {
            kept.push((index + 1, line.to_owned()));
        } else if let Some(heading) = heading(line)? {
            tagged.push(index + 1);
            kept.push((index + 1, heading));
            is_first = false;
        } else if is_furniture(line, is_first)? {
            dropped.push(index + 1);
        } else {
            kept.push((index + 1, line.to_owned()));
            is_first = false;
        }
    }
    for (numbers, what) in
        [(tagged, "headings became section tags"), (dropped, "fences, rules, titles and remarks were left out")]
    {
        notices.extend((!numbers.is_empty()).then(|| format!("{what} ({})", lines_named(&numbers))));
    }
    Ok((kept, notices))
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
    let request = "the lyrics are JSON, which would be sung; give only the words, or send the request to `m3-run serve`, \
                   at POST /v1/jobs";
    ensure!(!is_object, message!(Invalid, request).about(Field::Lyrics));
    Ok(())
}

/// A line that is a section's heading, as a tag and any words that followed it. None for one that is a tag already.
fn heading(line: &str) -> Result<Option<String>> {
    let bare = line.trim_matches(|it: char| !it.is_alphanumeric() && !"[]()（）【】".contains(it));
    let is_marked = line.trim().starts_with(['#', '*', '_']) || line.trim_end().ends_with([':', '：']);
    if let Some(tag) = regex!(r"^(?:\[([^\[\]]+)\]|【([^【】]+)】)(.*)$").captures(bare)? {
        let (is_square, rest) = (tag.get(1).is_some(), &tag[3]);
        let name = tag.get(1).or(tag.get(2)).map_or("", |name| name.as_str());
        let has_ornament =
            line[..line.find(['[', '【']).unwrap_or(0)].contains(|it: char| it > '\u{2100}' && !it.is_whitespace());
        // How it is to be sung, such as "– soft", and not words to sing.
        let is_direction = regex!(r"^[*_]*\s+[-–—]\s+(\S+\s*){1,3}$").is_match(rest)?
            || (is_marked
                && !rest.trim().is_empty()
                && !rest.contains(['*', '_', '['])
                && line.trim_end().ends_with(['*', '_']));
        let name = if is_square { name.to_owned() } else { section(name, true)?.unwrap_or(name.into()) };
        let words = if is_direction { "" } else { rest.trim_start_matches(['*', '_']) };
        return Ok((!is_square || has_ornament || is_direction).then(|| format!("[{name}]{words}")));
    }
    if let Some(inside) = regex!(r"^[(（]([^()（）]+)[)）]$").captures(bare)? {
        return Ok(section(
            &inside[1],
            is_marked
                || inside[1].to_lowercase().contains("instrumental")
                || inside[1].to_lowercase().ends_with(" solo"),
        )?
        .map(|name| format!("[{name}]")));
    }
    if let Some(name) = section(bare, is_marked)? {
        return Ok(Some(format!("[{name}]")));
    }
    let Some(parts) = regex!(r"^[\s#*_]*([^:：*_]+)[*_]*[:：][*_\s]*(.+)$").captures(line)? else { return Ok(None) };
    Ok(section(&parts[1], false)?.map(|name| format!("[{name}] {}", &parts[2])))
}

/// A section's name with its number, from a label such as `Final Chorus (x2)`.
fn section(label: &str, is_marked: bool) -> Result<Option<String>> {
    let label = label.trim().to_lowercase();
    let form = regex!(
        r"^(?:(?:first|second|third|final|last|guitar|piano|drum|sax|synth) )?([^0-9(（–—]+?) ?([0-9]{1,2}|(?<= )(?:i{1,3}|iv|one|two|three|four))?(?: ?[(（][^()]*[)）]| ?[x×][0-9]| [-–—] (?:\S+ ?){1,3})?$"
    );
    let Some(parts) = (label.len() <= 80).then(|| form.captures(&label)).transpose()?.flatten() else {
        return Ok(None);
    };
    let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&&parts[1])).map(|(name, _)| *name);
    let listed = SECTIONS.iter().chain(MARKED_SECTIONS.iter().filter(|_| is_marked)).find(|name| **name == &parts[1]);
    let number = parts.get(2).map(|number| format!(" {}", number.as_str())).unwrap_or_default();
    Ok(synonym.or(listed.copied()).map(|name| format!("{name}{number}")))
}

/// A rule, or a heading that is no section. A line in bold is a title only if it comes first.
fn is_furniture(line: &str, is_first: bool) -> Result<bool> {
    let is_rule_or_heading = regex!(r"^\s*(?:(?:[-*_=─━—]\s*){3,}|#{1,6}\s+[^\[]+)$").is_match(line)?;
    let title = regex!(r"(?i)^\s*(?:\*\*[^*\[]+\*\*|[*_]*(?:song title|title|lyrics)[*_]*:.*)\s*$");
    Ok(is_rule_or_heading || (is_first && title.is_match(line)?))
}

/// The words of SRT, WebVTT, SBV, ASS, TTML, LRC or a transcript, if it is one of those.
fn untimed(text: &str) -> Result<Option<String>> {
    let captured = |regex: &fancy_regex::Regex| {
        regex.captures_iter(text).map(|found| Ok(found?[1].to_owned())).collect::<Result<Vec<_>>>()
    };
    let mut cues = captured(regex!(r"(?m)^Dialogue:(?:[^,\n]*,){9}(.*)$"))?;
    cues.extend(captured(regex!(r"(?s)<p\s[^>]*begin=[^>]*>(.*?)</p>"))?);
    // A cue runs from its times to a blank line. Its number or name, and any header, stand outside that.
    cues.extend(captured(regex!(
        r"(?m)^[ \t]*[\d:]+:\d\d[.,]\d+(?: *-+> *|,)[\d:]+:\d\d[.,]\d+.*\n((?:(?!.*-+>|\d+\n.*-+>).*\S.*\n?)*)"
    ))?);
    if cues.is_empty() {
        cues = stamped_lines(text)?;
    }
    if cues.is_empty() {
        return Ok(None);
    }
    let words = replace(&cues.join("\n"), regex!(r"\\[Nn]|<br\s*/?>"), "\n")?;
    let words = replace(&words, regex!(r"</?[a-zA-Z][^<>\n]*>|<[\d:.]+>|\{\\[^{}\n]*\}|[♪♫]"), "")?;
    let entities = [
        ("&nbsp;", " "),
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&apos;", "'"),
        ("&#39;", "'"),
        ("&amp;", "&"),
    ];
    let words = entities.iter().fold(words, |words, (entity, plain)| words.replace(entity, plain));
    let lines = words.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    Ok(Some(Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")))
}

/// The lines of LRC or of a transcript, in the order in which they are sung. One with two stamps is sung twice.
fn stamped_lines(text: &str) -> Result<Vec<String>> {
    let stamp = regex!(
        r"^\s*(?:[\[(](\d+:\d\d(?::\d\d)?(?:[.,]\d+)?)(?: *(?:-+>|[-–]) *[\d:.,]+)?[\])]|(\d+:\d\d(?::\d\d)?(?:[.,]\d+)?)(?:\s+[-–](?=\s))?(?=\s|$))"
    );
    let header = regex!(r"(?i)^\s*\[(?:ti|ar|al|au|lr|by|re|ve|id|la|offset|length|tool|#):.*\]\s*$");
    let (mut lines, mut now, mut has_repeats) = (Vec::new(), 0.0, false);
    let (mut bracketed, mut bare, mut worded) = (0, 0, 0);
    for mut line in text.lines() {
        if header.is_match(line)? {
            continue;
        }
        let mut times = Vec::new();
        while let Some(found) = stamp.captures(line)?.filter(|found| times.is_empty() || found.get(1).is_some()) {
            *if found.get(1).is_some() { &mut bracketed } else { &mut bare } += 1;
            let time = found.get(1).or(found.get(2)).map_or("", |time| time.as_str());
            times.push(parse_time(&time.replace(',', ".")).unwrap_or(now));
            line = &line[found[0].len()..];
            let too_many = || format!("a line of the lyrics has over {MOST_STAMPS} time stamps; give the words alone");
            ensure!(times.len() <= MOST_STAMPS, message!(Invalid, too_many()).about(Field::Lyrics));
        }
        worded += usize::from(line.contains(char::is_alphanumeric) && !line.trim_start().starts_with('['));
        // A line with no stamp follows the one before it.
        has_repeats |= times.len() > 1;
        now = times.first().copied().unwrap_or(now);
        let times = if times.is_empty() { vec![now] } else { times };
        lines.extend(times.into_iter().map(|time| (time, line.to_owned())));
    }
    // A song may well begin a line with the time of a train.
    let is_timed = bracketed > 0 || (bare >= 2 && 3 * bare >= 2 * worded);
    if has_repeats {
        lines.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
    Ok(lines.into_iter().filter(|_| is_timed).map(|(_, line)| line).collect())
}
