//! The words of subtitles, synced lyrics and transcripts.

use anyhow::{Result, ensure};
use fancy_regex::Regex;
use m3_message::{Field, message};

use super::patterns::{regex, replace};
use crate::time::parse_time;

/// Of one line of LRC.
const MOST_STAMPS: usize = 64;

/// The words of SRT, WebVTT, SBV, ASS, TTML, LRC or a transcript, if it is one of those.
pub fn words(text: &str) -> Result<Option<String>> {
    let captured =
        |regex: &Regex| regex.captures_iter(text).map(|found| Ok(found?[1].to_owned())).collect::<Result<Vec<_>>>();
    let mut cues = captured(regex!(r"(?m)^Dialogue:(?:[^,\n]*,){9}(.*)$"))?;
    cues.extend(captured(regex!(r"(?s)<p\s[^>]*begin=[^>]*>(.*?)</p>"))?);
    // A cue runs from its times to a blank line. Its number or name, and any header, stand outside that.
    cues.extend(captured(regex!(
        r"(?m)^[ \t]*[\d:]+:\d\d[.,]\d+(?: *-+> *|,)[\d:]+:\d\d[.,]\d+.*\n((?:(?!.*-+>|\d+\n.*-+>).*\S.*\n?)*)"
    ))?);
    if cues.is_empty() {
        cues = stamped_lines(
            text,
            regex!(r"^\s*\[(\d+:\d\d(?::\d\d)?(?:[.,]\d+)?)(?: *(?:-+>|[-–]) *[\d:.,]+)?\]"),
            true,
        )?;
    }
    if cues.is_empty() {
        let loose = regex!(r"^\s*\(?(\d+:\d\d(?::\d\d)?(?:[.,]\d+)?)(?:(?: *[-–] *[\d:.,]+)?\)|(?:\s+[-–])?(?=\s|$))");
        cues = stamped_lines(text, loose, false)?;
    }
    if cues.is_empty() {
        return Ok(None);
    }
    let words = replace(&cues.join("\n"), regex!(r"\\[Nn]|<br\s*/?>"), "\n")?;
    let words =
        replace(&words, regex!(r"</?[a-zA-Z][^<>\n]*>|<[\d:.]+>|\[\d+:\d\d[\d:.,]*\]|\{\\[^{}\n]*\}|[♪♫]"), "")?;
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

/// The lines that begin with a `stamp`, and those between, in the order in which they are sung. None if too few have one.
/// In LRC, a line with two stamps is sung twice.
fn stamped_lines(text: &str, stamp: &Regex, is_lrc: bool) -> Result<Vec<String>> {
    let header = regex!(r"(?i)^\s*\[(?:ti|ar|al|au|lr|by|re|ve|id|la|offset|length|tool|#):.*\]\s*$");
    let credit = regex!(
        r"(?i)^\s*(?:作?[词詞曲]|[编編]曲|[制製]作人?|演唱|작사|작곡|(?:lyrics|music|written|composed|produced) by)\s*[:：]"
    );
    let (mut lines, mut now, mut has_repeats) = (Vec::new(), 0.0, false);
    let (mut stamped, mut worded) = (0, 0);
    for mut line in text.lines() {
        let mut times = Vec::new();
        while let Some(found) = stamp.captures(line)?.filter(|_| is_lrc || times.is_empty()) {
            times.push(parse_time(&found[1].replace(',', ".")).unwrap_or(now));
            line = &line[found[0].len()..];
            let too_many = || format!("a line of the lyrics has over {MOST_STAMPS} time stamps; give the words alone");
            ensure!(times.len() <= MOST_STAMPS, message!(Invalid, too_many()).about(Field::Lyrics));
        }
        if header.is_match(line)? || credit.is_match(line)? {
            continue;
        }
        stamped += times.len().min(1);
        worded += usize::from(line.contains(char::is_alphanumeric) && !line.trim_start().starts_with('['));
        has_repeats |= times.len() > 1;
        // A line with no stamp follows the one before it.
        now = times.first().copied().unwrap_or(now);
        times.resize(times.len().max(1), now);
        lines.extend(times.into_iter().map(|time| (time, line.to_owned())));
    }
    if has_repeats {
        lines.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
    // A song may well begin a line or two with the time of a train.
    let is_timed = if is_lrc { stamped > 0 } else { stamped >= 2 && 4 * stamped >= 3 * worded };
    Ok(lines.into_iter().filter(|_| is_timed).map(|(_, line)| line).collect())
}
