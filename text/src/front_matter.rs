//! The YAML or TOML that editors and site generators put before a text.

use crate::pattern;

pub fn skip(text: &str) -> &str {
    let yaml = pattern!(r"(?s)\A---[ \t]*\n(.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\z)").captures(text);
    let toml = || pattern!(r"(?s)\A\+\+\+[ \t]*\n(.*?)\n\+\+\+[ \t]*(?:\n|\z)").captures(text);
    let matter = yaml.filter(|it| is_yaml(&it[1])).or_else(|| toml().filter(|it| is_toml(&it[1])));
    &text[matter.map_or(0, |matter| matter[0].len())..]
}

fn lines(matter: &str) -> impl Iterator<Item = &str> {
    matter.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
}

/// A story may also begin with a rule, and `Ann: Hello` is YAML too, so some key must be one that no speaker has.
fn is_yaml(matter: &str) -> bool {
    let entry = pattern!(r#"^["']?\w[\w ./-]*["']?:"#);
    let telling = pattern!(
        r#"(?x) ^["']? (?: \p{Ll}+ [_-] [\w-]+ | (?i:
            (?:sub)?title | authors? | creator | date | created | updated | modified | lang | language | tags | keywords
            | categor(?:y|ies) | description | publisher | rights | isbn | series | genre | aliases | status | draft
            | layout | template | slug | permalink | url | id | type | published | summary | abstract | cover | image
            | toc | weight | order | css(?:class(?:es)?)? | bibliography | documentclass | geometry | output | format
        )) ["']? :"#
    );
    lines(matter).next().is_some_and(|line| entry.is_match(line))
        && lines(matter).all(|line| line.starts_with([' ', '\t', '-', ']', '}']) || entry.is_match(line))
        && lines(matter).any(|line| telling.is_match(line))
}

fn is_toml(matter: &str) -> bool {
    lines(matter).next().is_some_and(|line| pattern!(r#"^(?:[\w."-]+ *=|\[[\w.-]+\]$)"#).is_match(line))
}
