//! Tells a `<` that begins markup from one that is text, as in `n <a while k> 1`. A browser would drop those words.

use std::collections::HashMap;

use regex::Captures;

use super::elements::{Role, is_void, may_stay_open};
use super::{Dialect, escape};
use crate::pattern;

/// The same HTML, in which each `<` begins markup, and nothing that hides text runs on to the end.
pub fn settle(html: &str, dialect: Dialect) -> String {
    let html = pattern!(r"(?s)<!\[CDATA\[(.*?)\]\]>").replace_all(html, |data: &Captures| escape(&data[1]));
    let end_tags = pattern!(r"</[A-Za-z][\w:.-]*\s*>").find_iter(&html);
    let last_ends: HashMap<_, _> =
        end_tags.map(|tag| (tag.as_str().trim_matches(['<', '/', '>']).trim().to_lowercase(), tag.start())).collect();
    let last_comment_end = html.rfind("-->");

    let brackets = pattern!(
        r#"(?x) (?<comment> <!-- )
        | (?<declaration> <!(?i:doctype)[^<>\[]* (?:\[(?:\s|<![^<>]*>)*\]\s*)? >
                        | <\?xml[^<>]*> | <\?[^<>]*\?> | <!\[(?:end)?if[^<>]*> )
        | < (?<end>/)? (?<name>[A-Za-z][\w:.-]*) (?<rest> (?: =\s*"[^"]*"+ | =\s*'[^']*' | [^<>"'] )* ) >
        | <"#
    );
    let settled = brackets.replace_all(&html, |found: &Captures| {
        let whole = found.get_match();
        let is_markup = match found.name("name").map(|name| name.as_str().to_lowercase()) {
            Some(name) => is_tag(&name, found, last_ends.get(&name) >= Some(&whole.start()), dialect),
            None if found.name("declaration").is_some() => return String::new(),
            None => found.name("comment").is_some() && last_comment_end >= Some(whole.end()),
        };
        if is_markup { whole.as_str().into() } else { whole.as_str().replace('<', "&lt;") }
    });
    settled.into()
}

fn is_tag(name: &str, found: &Captures, is_closed: bool, dialect: Dialect) -> bool {
    let rest = found["rest"].trim_end();
    let role = Role::of(name);
    let is_evident = is_closed || !rest.is_empty() || found.name("end").is_some();
    let is_expected = dialect == Dialect::Document || is_closed || is_void(name) || rest.ends_with('/');
    let has_quoted_value = || pattern!(r#"=\s*["']"#).is_match(rest);
    (begins_with_known_attribute(rest)
        || is_expected && are_assignments(rest)
        || (is_closed || is_void(name)) && has_quoted_value())
        && match (role, dialect) {
            (Some(Role::Raw), _) => is_closed || rest.ends_with('/'),
            (Some(_), Dialect::Document) => true,
            (None, Dialect::Document) => is_evident,
            (Some(Role::Silent), Dialect::Prose) => is_closed || may_stay_open(name),
            // Not in `Vec<U>`, or in `Dear <address>`.
            (Some(_), Dialect::Prose) => is_evident || may_stay_open(name),
            (None, Dialect::Prose) => false,
        }
}

/// Or has none at all.
fn begins_with_known_attribute(text: &str) -> bool {
    pattern!(
        r#"(?ix)
          ^ (?: \s+ (?: allowfullscreen | amp | async | autoplay | checked | compact | controls | crossorigin | defer
                      | disabled | download | hidden | itemscope | loop | muted | nomodule | noshade | nowrap | open
                      | readonly | required | reversed | selected | alt | border | (?:data|aria|ng|v)-[\w-]+ ) )*
            (?: \s*/?$ | \b\s*= | \s+ (?: v?align | (?:bg)?color | cell(?:padding|spacing) | class | (?:col|row)span | content
                                      | face | height | href | id | lang | name | size | src | style | title | width ) \s*= )"#
    )
    .is_match(text)
}

/// Whether it begins with a quoted value, or has nothing but `name=value`. Not so `max=2 and m`.
fn are_assignments(text: &str) -> bool {
    pattern!(r#"^(?:\s+[\w:-]+=[^\s"']+)*(?:\s*/?$|\s+[\w:-]+\s*=\s*["'])"#).is_match(text)
}
