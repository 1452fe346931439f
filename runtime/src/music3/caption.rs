//! The structured form of caption that the model was trained on, from a few fields.

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::patterns::regex;

const SLOWEST: u32 = 20;
const FASTEST: u32 = 400;

/// What a caption is made of. All but the genre may be left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Caption {
    /// The style, such as "indie folk".
    pub genre: Option<String>,
    /// Beats a minute.
    #[schemars(range(min = SLOWEST, max = FASTEST))]
    pub bpm: Option<u32>,
    /// Such as G, "F# minor" or Bbm.
    pub key: Option<String>,
    /// The feeling, and how it moves through the song.
    pub mood: Option<String>,
    /// Who sings, and how, such as "female, low and warm".
    pub vocal: Option<String>,
    /// Those that carry the song.
    pub instruments: Option<String>,
}

impl Caption {
    /// Of a genre alone.
    pub fn new(genre: impl Into<String>) -> Self {
        Self { genre: Some(genre.into()), ..Self::default() }
    }

    /// The caption, with no heading for what was left out.
    pub fn text(&self) -> Result<String> {
        let [genre, mood, vocal, instruments] = [&self.genre, &self.mood, &self.vocal, &self.instruments].map(given);
        let genre = genre.ok_or(message!(Invalid, "a caption needs a ", Field::named("genre")))?;
        self.bpm.map(|bpm| Field::named("bpm").check(bpm, SLOWEST..=FASTEST)).transpose()?;
        let key = given(&self.key).map(|it| key(&it)).transpose()?;
        let basics = [self.bpm.map(|bpm| format!("bpm is {bpm}.")), key, Some(sentence(&genre))];
        let parts = [
            Some(format!(
                "Global Metadata\nBasic Attributes: {}",
                Vec::from_iter(basics.into_iter().flatten()).join(" ")
            )),
            mood.map(|mood| format!("Global Emotional Progression: {}", sentence(&mood))),
            vocal.map(|vocal| format!("Vocal Details\nVocal Gender & Timbre: {}", singer(&vocal))),
            instruments.map(|instruments| format!("Arrangement\nPrimary: {}", sentence(&instruments))),
        ];
        Ok(Vec::from_iter(parts.into_iter().flatten()).join("\n"))
    }
}

/// On one line, as a second could pass for a heading. A form sends an empty field for none.
fn given(field: &Option<String>) -> Option<String> {
    field.as_deref().map(|text| m3_files::one_line(text).trim().to_owned()).filter(|text| !text.is_empty())
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    let stop = (!text.ends_with(['.', '!', '?', '。', '！', '？'])).then_some('.');
    first.chain(letters).chain(stop).collect()
}

/// The model knows one singer as `Singer A (Female)`. Words that name none, or several, stand as they are.
fn singer(text: &str) -> String {
    let lower = text.to_lowercase();
    let names = |names: &[&str]| lower.split(|it: char| !it.is_alphabetic()).any(|word| names.contains(&word));
    let is_plain = !lower.starts_with("singer a") && !names(&["no", "not", "without", "duet", "choir"]);
    match [names(&["female", "woman"]), names(&["male", "man"])] {
        [true, false] if is_plain => format!("Singer A (Female). {}", sentence(text)),
        [false, true] if is_plain => format!("Singer A (Male). {}", sentence(text)),
        _ => sentence(text),
    }
}

fn key(text: &str) -> Result<String> {
    let form = regex!(r"^(?i:([a-g])[ -]?(?:(#|♯|sharp)|(b|♭|flat))?)[ -]?(?:(m|(?i:min|minor))|M|(?i:maj|major))?$");
    let parts = form.captures(text)?;
    let unknown = format!(" is {text:?}; give a note and major or minor, such as G or \"F# minor\"");
    ensure!(parts.is_some(), message!(Invalid, Field::named("key"), unknown));
    let part = |index| parts.as_ref().and_then(|parts| parts.get(index)).map(|part| part.as_str());
    let accidental = part(2).map(|_| "#").or(part(3).map(|_| "b")).unwrap_or_default();
    let scale = part(4).map_or("major", |_| "minor");
    Ok(format!("key is {}{accidental}, and scale is {scale}.", part(1).unwrap_or_default().to_uppercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_the_models_form_which_cleaning_leaves_alone() {
        let mut caption = Caption::new(" indie folk ");
        caption.mood = Some(String::new());
        assert_eq!(caption.text().unwrap(), "Global Metadata\nBasic Attributes: Indie folk.");
        let [key, mood, vocal, instruments] =
            ["g", "hushed,\r\nthen wide open!", "warm female singer", "12-string guitar."].map(|it| Some(it.into()));
        let text = Caption { bpm: Some(84), key, mood, vocal, instruments, ..caption }.text().unwrap();
        let expected = "Global Metadata\nBasic Attributes: bpm is 84. key is G, and scale is major. Indie folk.\n\
                        Global Emotional Progression: Hushed, then wide open!\n\
                        Vocal Details\nVocal Gender & Timbre: Singer A (Female). Warm female singer.\n\
                        Arrangement\nPrimary: 12-string guitar.";
        assert_eq!([&text, &super::super::text::caption(&text).unwrap()], [expected; 2]);
        assert_eq!(["male and female duet", "no male voice"].map(singer), ["Male and female duet.", "No male voice."]);
        assert!(Caption::new(" ").text().is_err() && Caption { bpm: Some(0), ..Caption::new("pop") }.text().is_err());
    }

    #[test]
    fn keys_are_read_as_musicians_write_them() {
        for (texts, note, scale) in [
            (["Bbm", "bb minor", "B♭ Min", "B-flat minor"], "Bb", "minor"),
            (["F#", "f♯M", "F sharp major", "F# MAJ"], "F#", "major"),
            (["Bm", "b m", "B minor", "bmin"], "B", "minor"),
        ] {
            assert_eq!(
                texts.map(|text| key(text).unwrap()),
                [(); 4].map(|()| format!("key is {note}, and scale is {scale}."))
            );
        }
        assert!(["H", "minor", "D dorian", "8A"].iter().all(|text| key(text).is_err()));
    }
}
