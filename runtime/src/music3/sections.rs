//! New words for one part of a song go into their place, and do not become the whole song's.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use m3_message::{Field, Message, message};
use schemars::JsonSchema;
use serde::Serialize;

use super::Recipe;
use super::lrc::SyncedLyrics;
use super::options::Overrides;
use super::overrides::Start;
use super::sheet::{ALL, Label, MOST_LISTED, Section, Sheet};
use super::text;
use crate::time::Clock;

/// A section of a song that an edit can name.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SongSection {
    /// For `section`, such as `chorus:2`.
    pub name: String,
    /// With its tag.
    pub lyrics: String,
    /// In seconds, if synced lyrics say when it is sung.
    pub from: Option<f64>,
    /// Likewise.
    pub to: Option<f64>,
}

impl Recipe {
    /// Those of its lyrics that have a tag, with their times by the song's `synced` lyrics.
    pub fn sections(&self, synced: Option<&SyncedLyrics>) -> Result<Vec<SongSection>> {
        let (song, _) = Sheet::parse(&self.lyrics, self.literal_lyrics)?;
        let section = |index: usize| {
            let times = synced.and_then(|synced| song.times(index..index + 1, synced, self.seconds()));
            let (from, to) = times.map(|times| (times.start, times.end)).unzip();
            let lyrics = Sheet(vec![song.0[index].clone()]).text().trim_end().into();
            SongSection { name: song.name(index), lyrics, from, to }
        };
        Ok((0..song.0.len()).filter(|&index| song.0[index].tag.is_some()).map(section).collect())
    }
}

/// An edit, and what is known of where in the song it is.
struct Placing<'a> {
    song: Sheet,
    asked: &'a Overrides,
    synced: Option<&'a SyncedLyrics>,
    seconds: f64,
}

impl Placing<'_> {
    fn times(&self, sections: Range<usize>) -> Option<Range<f64>> {
        self.song.times(sections, self.synced?, self.seconds)
    }

    /// Of some `places` for so many `sections`, the one that the edit's span has most of, if the song's times are known.
    fn by_time(&self, places: &[usize], sections: usize) -> Option<usize> {
        let (from, to) = (self.asked.from?, self.asked.to.unwrap_or(self.seconds));
        let shared =
            |&place: &usize| self.times(place..place + sections).map_or(0.0, |it| it.end.min(to) - it.start.max(from));
        // Two that the span runs through are as ambiguous as ever.
        let most = places.iter().map(shared).fold(0.0, f64::max);
        only(places.iter().copied().filter(|place| most > 0.0 && 2.0 * shared(place) > most))
    }

    fn named(&self, name: &str) -> Result<usize> {
        let (song, wanted) = (&self.song, Label::of(name));
        let is_it = |&index: &usize| song.0[index].tag.is_some() && song.answers_to(index, &wanted);
        let places = Vec::from_iter((0..song.0.len()).filter(is_it));
        let has = match song.list(0..song.0.len()) {
            all if all.is_empty() => "its lyrics have no tags".into(),
            all => format!("it has {all}"),
        };
        ensure!(
            !places.is_empty(),
            message!(Invalid, Field::Section, format!(" is {name}, which the song lacks; {has}"))
        );
        let several = format!(" is {name}, and the song has several; name one of {}", song.list(places.clone()));
        Ok(only(places.iter().copied()).or(self.by_time(&places, 1)).ok_or(message!(
            Invalid,
            Field::Section,
            several
        ))?)
    }

    /// By its tags, or else by the edit's times, or else by the lines that it keeps.
    fn of_part(&self, part: &Sheet) -> Result<usize> {
        let (song, count) = (&self.song, part.0.len());
        let fits = |&first: &usize| {
            part.0.iter().zip(first..).all(|(section, index)| match section.tag {
                Some(_) => song.answers_to(index, &section.label()),
                None => song.0[index].tag.is_some() && song.0[index].sung().next().is_some(),
            })
        };
        let places = Vec::from_iter((0..(song.0.len() + 1).saturating_sub(count)).filter(fits));
        let keeps_a_line = |&first: &usize| {
            song.0[first..first + count].iter().flat_map(Section::sung).any(|line| part.sung().any(|new| new == line))
        };
        let by_words = || only(places.iter().copied().filter(keeps_a_line));
        if let Some(place) = only(places.iter().copied()).or(self.by_time(&places, count)).or_else(by_words) {
            return Ok(place);
        }
        let listed = song.list(if places.is_empty() { Vec::from_iter(0..song.0.len()) } else { places });
        let unplaced = "the new lyrics are only a part of the song's, and do not say which; give the whole lyrics";
        let refusal = match listed.is_empty() {
            true => message!(Invalid, unplaced),
            false => message!(Invalid, unplaced, ", or with ", Field::Section, format!(" one of {listed}")),
        };
        bail!(refusal.then("; to make them the whole song's, give ").then((Field::Section, ALL)).about(Field::Section))
    }
}

fn only(mut places: impl Iterator<Item = usize>) -> Option<usize> {
    places.next().filter(|_| places.next().is_none())
}

impl Overrides {
    /// For an edit: makes new lyrics for a part into the whole song's, and takes any missing `from` and `to` of a
    /// `section` from the song's `synced` lyrics. Gives what the user should know. Doing it again changes nothing.
    pub fn place(&mut self, start: Start, synced: Option<&SyncedLyrics>) -> Result<Vec<Message>> {
        let (Start::Replay(recipe) | Start::Continue(recipe) | Start::Replace(recipe)) = start else {
            ensure!(self.section.is_none(), message!(Invalid, Field::Section, " needs a recipe to ", Field::Replace));
            return Ok(Vec::new());
        };
        let name = self.section.clone();
        let new = self.lyrics.as_ref().filter(|new| !new.lines().eq(recipe.lyrics.lines()));
        if name.as_ref().map_or(new.is_none(), |name| name.eq_ignore_ascii_case(ALL)) {
            return Ok(Vec::new());
        }
        let (song, _) = Sheet::parse(&recipe.lyrics, recipe.literal_lyrics)?;
        let (new, mut notices) = new.map(|new| Sheet::parse(new, self.literal_lyrics)).transpose()?.unwrap_or_default();
        let is_part = !new.0.is_empty() && if name.is_some() { !new.spans(&song) } else { new.is_part_of(&song) };
        let loose = "the new lyrics have words before their first tag; put those under a tag, or take them out";
        ensure!(!is_part || !new.has_tags() || new.0[0].tag.is_some(), message!(Invalid, loose).about(Field::Lyrics));
        if !is_part {
            // The prompt will say how they were cleaned.
            let short =
                message!(Text, "the new lyrics have fewer sections than the song's, and replace them all; give ");
            let short = short.then(Field::Section).then(" if they are a part").about(Field::Lyrics);
            notices = Vec::from_iter((1..song.worded()).contains(&new.worded()).then_some(short));
        }
        let lacks_times = match start {
            Start::Replace(_) => self.from.is_none() || self.to.is_none(),
            Start::Continue(_) => self.from.is_none() && self.prefix_frames.is_none(),
            _ => false,
        };

        let placing = Placing { song, asked: self, synced, seconds: recipe.seconds() };
        let end = placing.song.0.len();
        let place = match &name {
            Some(name) if is_part => placing.song.around(placing.named(name)?, &new),
            Some(name) => placing.named(name).map(|index| index..index + 1)?,
            None if !is_part => return Ok(notices),
            // What follows the whole of a song is added to it.
            None if matches!(start, Start::Continue(_)) && lacks_times => end..end,
            None => placing.of_part(&new).map(|first| first..first + new.0.len())?,
        };
        let (times, Placing { mut song, .. }) = (placing.times(place.clone()), placing);
        let names = Vec::from_iter(place.clone().map(|index| song.name(index))).join(" and ");
        if name.is_some() && lacks_times {
            notices.push(self.take_times(&names, times, matches!(start, Start::Replace(_)))?);
        }
        if is_part {
            let inner = song.0[place.clone()].iter().flat_map(|section| &section.lines).filter(|it| text::is_tag(it));
            let inner = String::from_iter(inner.take(MOST_LISTED).map(|tag| format!(", with its {tag}")));
            let went = match place.is_empty() {
                true => "follow the song's own".into(),
                false => format!("take the place of {names}{inner}, and the rest stay"),
            };
            notices.push(message!(Text, format!("the new lyrics {went}")).about(Field::Lyrics));
            song.replace(place, new);
            self.lyrics = Some(song.text());
            self.literal_lyrics |= recipe.literal_lyrics;
        }
        self.section = Some(ALL.into());
        Ok(notices)
    }

    fn take_times(&mut self, name: &str, times: Option<Range<f64>>, has_end: bool) -> Result<Message> {
        let Some(times) = times else {
            let unknown = format!("no synced lyrics beside the recipe say when {name} is sung; give ");
            let refusal = message!(Invalid, unknown, Field::From);
            bail!(if has_end { refusal.then(" and ").then(Field::To) } else { refusal })
        };
        self.from.get_or_insert(times.start);
        self.to = self.to.or(has_end.then_some(times.end));
        let [from, to] = [times.start, times.end].map(Clock);
        let told = format!("by the synced lyrics, whose timing is unverified, {name} runs from {from:.1} to {to:.1}");
        Ok(message!(Text, told).about(Field::Section))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SONG: &str = "[Intro]\n\n[Verse 1]\n[female vocal]\nboats\nboots\n\n[Chorus]\nsun\nshine\n\n[Verse 2]\nkettle\nmaps\n\n\
                        [Chorus]\nsun\nshine\n\n[Bridge]\nwait\n";
    const LRC: &str = "[by:m3]\n[00:01.00]boats\n[00:02.00]boots\n[00:03.00]sun\n[00:04.00]shine\n[00:05.00]kettle\n\
                       [00:06.00]maps\n[00:07.00]sun\n[00:08.00]shine\n[00:09.00]wait\n";

    fn recipe(lyrics: &str) -> Recipe {
        let codes = vec![[0]; 251];
        let json = serde_json::json!({
            "m3_recipe": 4, "made_by": "", "caption": "folk", "lyrics": lyrics, "settings": {}, "seed": 1, "noise_seed": 1,
            "variant": "", "files": {}, "backend": "cpu", "precision": "fast", "stop_reason": "end", "codes": codes,
        });
        serde_json::from_value(json).unwrap()
    }

    /// The sung lines and the span that a replacement comes to, or its refusal.
    fn replaced(song: &str, lyrics: &str, section: &str, span: Option<[f64; 2]>, lrc: &str) -> String {
        let (recipe, synced) = (recipe(song), SyncedLyrics::parse(lrc));
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let [from, to] = [0, 1].map(|end| span.map(|span| span[end]));
        let mut asked = Overrides { lyrics: given(lyrics), section: given(section), from, to, ..Default::default() };
        if let Err(error) = asked.place(Start::Replace(&recipe), Some(&synced)) {
            return error.to_string();
        }
        let request = asked.request(Start::Replace(&recipe)).unwrap();
        assert_eq!(&request.lyrics, asked.lyrics.as_ref().unwrap_or(&recipe.lyrics), "placing twice changed them");
        let sung = Vec::from_iter(text::sung_lines(&request.lyrics).map(|(_, line)| line)).join(" ");
        format!("{sung} {:.0}-{:.0}", asked.from.unwrap(), asked.to.unwrap())
    }

    #[test]
    fn a_part_goes_where_its_tag_its_time_or_its_words_say() {
        let span = Some([7.0, 9.0]);
        for (lyrics, section, span, lrc, expected) in [
            ("[bridge]\ngo", "", span, "", "boats boots sun shine kettle maps sun shine go 7-9"),
            ("**Verse 2:**\r\ntea\r\n", "", span, "", "boats boots sun shine tea sun shine wait 7-9"),
            ("[verse]\nboats\nshoes", "", span, "", "boats shoes sun shine kettle maps sun shine wait 7-9"),
            ("[chorus]\nrain", "", span, LRC, "boats boots sun shine kettle maps rain wait 7-9"),
            ("rain", "", Some([2.9, 5.2]), LRC, "boats boots rain kettle maps sun shine wait 3-5"),
            ("[chorus]\nrain\n[bridge]\ngo", "", span, "", "boats boots sun shine kettle maps rain go 7-9"),
            ("rain", "Chorus:1", span, "", "boats boots rain kettle maps sun shine wait 7-9"),
            ("[solo]", "chorus 2", None, LRC, "boats boots sun shine kettle maps wait 7-9"),
            ("ooh", "intro", span, "", "ooh boats boots sun shine kettle maps sun shine wait 7-9"),
            ("", "bridge", None, LRC, "boats boots sun shine kettle maps sun shine wait 9-10"),
            ("[chorus]\nrain", "all", span, "", "rain 7-9"),
            ("[verse]\na\n[chorus]\nb\n[verse]\nc", "", span, "", "a b c 7-9"),
            ("[verse]\na\n[chorus]\nb\n[verse]\nc", "verse:1", None, LRC, "a b c sun shine wait 1-7"),
            ("[verse]\na\n[chorus]\nb\n[bridge]\nc", "chorus:2", span, "", "boats boots sun shine a b c 7-9"),
            (
                "[chorus]\nrain\n[softly]\nrun",
                "chorus:1",
                span,
                "",
                "boats boots rain run kettle maps sun shine wait 7-9",
            ),
            (&SONG.replace("maps", "tea"), "verse:2", None, LRC, "boats boots sun shine kettle tea sun shine wait 5-7"),
        ] {
            assert_eq!(replaced(SONG, lyrics, section, span, lrc), expected, "{lyrics:?} at {section:?}");
        }
        for song in ["[verse]\nold\nwords", text::INSTRUMENTAL, "one line"] {
            assert_eq!(replaced(song, "[verse]\nnew", "", span, ""), "new 7-9");
        }
        for (song, lyrics, expected) in [
            ("[verse]\na\n[chorus]\nb\n[softly]\nc\n\n[build-up]\nd", "[chorus]\nx", "a x d 7-9"),
            ("[verse 1]\na\n[verse 3]\nb\n[verse 2]\nc", "[verse 2]\nx", "a b x 7-9"),
            ("[part a]\na\n[part b]\nb", "[part b]\nx", "a x 7-9"),
        ] {
            assert_eq!(replaced(song, lyrics, "", span, ""), expected);
        }
    }

    #[test]
    fn each_listed_section_can_be_replaced_by_its_name() {
        let sections = recipe(SONG).sections(Some(&SyncedLyrics::parse(LRC))).unwrap();
        let names = Vec::from_iter(sections.iter().map(|section| section.name.as_str()));
        assert_eq!(names, ["intro:1", "verse:1", "chorus:1", "verse:2", "chorus:2", "bridge:1"]);
        let SongSection { name, lyrics, from, to } = &sections[4];
        assert_eq!((sections[0].from, *from, *to), (None, Some(7.0), Some(9.0)));
        let edited = replaced(SONG, &lyrics.replace("sun", "moon"), name, None, LRC);
        assert_eq!(edited, "boats boots sun shine kettle maps moon shine wait 7-9");
    }

    #[test]
    fn a_doubt_is_a_refusal_that_lists_the_places() {
        let (span, other_words) = (Some([3.0, 9.0]), LRC.replace("boots", "socks"));
        for (song, lyrics, section, span, lrc, expected) in [
            (SONG, "[chorus]\nrain", "", span, "", "one of chorus:1 (\"sun\"), chorus:2 (\"sun\");"),
            (SONG, "[chorus]\nrain", "", span, LRC, "one of chorus:1"),
            (SONG, "[outro]\nbye", "", span, "", "one of intro:1, verse:1 (\"boats\"), chorus:1"),
            (SONG, "rain", "chorus", span, "", "has several; name one of chorus:1"),
            (SONG, "rain", "chorus:3", span, "", "which the song lacks; it has intro:1"),
            (SONG, "rain", "bridge", None, "", "when bridge:1 is sung; give"),
            (SONG, "rain", "bridge", None, &other_words, "when bridge:1 is sung; give"),
            (SONG, "rain", "intro", None, LRC, "when intro:1 is sung; give"),
            (SONG, SONG, "nonsense", span, "", "which the song lacks"),
            (SONG, "My chorus\n[chorus]\nrain", "chorus:1", span, "", "words before their first tag"),
            (SONG, "a\nb\nc\nd\ne\nf", "", span, "", "one of verse:1"),
            ("a\nb\nc\nd", "e", "", span, "", "give the whole lyrics; to make"),
        ] {
            let said = replaced(song, lyrics, section, span, lrc);
            assert!(said.contains(expected), "{lyrics:?} at {section:?}: {said}");
        }
    }

    #[test]
    fn any_edit_is_refused_or_keeps_its_new_words() {
        let lines =
            ["[verse]", "[Verse 2]", "[chorus]", "[softly]", "[]", "[é:9", "Bridge:", "", "sun", "boats", "雨", "-"];
        let names = [None, None, Some("verse"), Some("chorus:2"), Some("verse:0"), Some(":"), Some("softly")];
        let (mut placed, synced) = (0, SyncedLyrics::parse("[00:01]sun\n[00:03]boats\n[99:00]sun\n[x]\n[-1]sun"));
        for seed in 0..3000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut text =
                |most| Vec::from_iter((0..random.usize(1..most)).map(|_| random.choice(lines).unwrap())).join("\n");
            let (recipe, lyrics) = (recipe(&text(16)), Some(text(5)));
            let section = random.choice(names).unwrap().map(Into::into);
            let [from, to] = [2.0, 4.0].map(|time| random.bool().then_some(time));
            let start = if random.bool() { Start::Replace(&recipe) } else { Start::Continue(&recipe) };
            let mut asked = Overrides { lyrics: lyrics.clone(), section, from, to, ..Default::default() };
            if asked.place(start, Some(&synced)).is_ok() {
                let count = |text: &Option<String>| text.iter().flat_map(|text| text.matches("sun")).count();
                assert!(count(&asked.lyrics) >= count(&lyrics), "{lyrics:?} in {:?}", recipe.lyrics);
                placed += usize::from(asked.lyrics != lyrics);
            }
        }
        assert!(placed > 200, "{placed}");
    }

    #[test]
    fn the_rest_keeps_its_tags_and_blank_lines_and_a_continuation_is_added() {
        let recipe = recipe("[verse]\na\n\n[chorus]\nb\n\n[verse]\nc");
        let mut asked = Overrides { lyrics: Some("[Chorus]\nx\ny\n\n\n".into()), ..Default::default() };
        let added = asked.request(Start::Continue(&recipe)).unwrap().lyrics;
        assert_eq!(added.trim_end(), "[verse]\na\n\n[chorus]\nb\n\n[verse]\nc\n[chorus]\nx\ny");
        asked.from = Some(2.0);
        assert_eq!(
            asked.request(Start::Continue(&recipe)).unwrap().lyrics,
            "[verse]\na\n\n[chorus]\nx\ny\n\n[verse]\nc"
        );
    }
}
