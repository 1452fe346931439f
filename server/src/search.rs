//! What a search of the library finds.

use m3_api::order::json::Object;
use unicode_normalization::UnicodeNormalization;

const FIELDS: [&str; 6] = ["title", "artist", "album", "caption", "lyrics", "text"];

/// Words, and phrases in quotes, which must all be there.
pub struct Terms(Vec<String>);

impl Terms {
    pub fn parse(query: &str) -> Self {
        let query = plain(query);
        let parts = query.split('"').enumerate();
        let terms = parts.flat_map(|(index, part)| part.split(move |it| it == ' ' && index % 2 == 0));
        Self(terms.map(str::trim).filter(|term| !term.is_empty()).map(Into::into).collect())
    }

    pub fn are_in(&self, text: &Searchable) -> bool {
        self.0.iter().all(|term| text.0.contains(term))
    }
}

/// A job's text, a line for each field. It is kept, as making it for a whole library takes too long for each search.
#[derive(Default)]
pub struct Searchable(String);

impl Searchable {
    pub fn of(request: &Object) -> Self {
        Self(Vec::from_iter(FIELDS.iter().filter_map(|&name| request.get(name)?.as_str()).map(plain)).join("\n"))
    }
}

/// In lower case on one line, with no accents, and with the straight quotes that a phone's keyboard curls.
fn plain(text: &str) -> String {
    let letter = |it| match it {
        '\u{300}'..='\u{36f}' => None,
        'ς' => Some('σ'),
        // Their strokes are no marks of their own.
        'ø' => Some('o'),
        'ł' => Some('l'),
        'đ' => Some('d'),
        '‘' | '’' => Some('\''),
        '“' | '”' | '„' | '«' | '»' => Some('"'),
        _ => Some(it),
    };
    let letters = String::from_iter(text.nfkd().flat_map(char::to_lowercase).filter_map(letter).nfc());
    Vec::from_iter(letters.split_whitespace()).join(" ")
}
