//! What each element means to a listener.

use html5gum::StartTag;

use super::css;
use crate::marks::Setting;
use crate::pattern;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Inline,
    /// A term of a formula, which must not join the next.
    Term,
    Code,
    LineBreak,
    Cell,
    Block,
    Preformatted,
    Heading,
    Rule,
    Silent,
    /// It is silent, and a `<` in it begins no tag.
    Raw,
}

impl Role {
    /// None for a name that HTML lacks.
    pub fn of(name: &str) -> Option<Self> {
        Some(match name {
            "a" | "abbr" | "acronym" | "area" | "audio" | "b" | "base" | "bdi" | "bdo" | "big" | "cite" | "col"
            | "colgroup" | "del" | "dfn" | "em" | "embed" | "font" | "i" | "img" | "input" | "ins" | "label"
            | "link" | "mark" | "math" | "meta" | "mfrac" | "mrow" | "msub" | "msup" | "nobr" | "object" | "param"
            | "picture" | "q" | "rb" | "ruby" | "s" | "semantics" | "small" | "source" | "span" | "strike"
            | "strong" | "sub" | "sup" | "time" | "track" | "tt" | "u" | "var" | "video" | "wbr" => Self::Inline,
            "circle" | "defs" | "ellipse" | "g" | "image" | "line" | "path" | "polygon" | "polyline" | "rect"
            | "svg" | "tspan" | "use" => Self::Inline,
            "mi" | "mn" | "mo" => Self::Term,
            "code" | "kbd" | "samp" => Self::Code,
            "br" => Self::LineBreak,
            "td" | "th" => Self::Cell,
            "address" | "article" | "aside" | "blockquote" | "body" | "button" | "caption" | "center" | "dd"
            | "details" | "div" | "dl" | "dt" | "fieldset" | "figcaption" | "figure" | "footer" | "form" | "head"
            | "header" | "hgroup" | "html" | "legend" | "li" | "main" | "menu" | "ol" | "option" | "p" | "section"
            | "summary" | "table" | "tbody" | "text" | "tfoot" | "thead" | "tr" | "ul" => Self::Block,
            "pre" => Self::Preformatted,
            "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => Self::Heading,
            "hr" => Self::Rule,
            "annotation" | "annotation-xml" | "desc" | "nav" | "rp" | "rt" | "template" => Self::Silent,
            "iframe" | "noscript" | "script" | "style" | "title" => Self::Raw,
            _ => return None,
        })
    }

    pub fn is_block(self) -> bool {
        matches!(self, Self::Block | Self::Preformatted | Self::Heading | Self::Rule)
    }
}

/// Whether it never has contents.
pub fn is_void(name: &str) -> bool {
    ["area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"]
        .contains(&name)
}

/// Whether it needs no end tag.
pub fn may_stay_open(name: &str) -> bool {
    is_void(name) || ends_before(name, name)
}

/// Whether an `open` element, whose end tag may be left out, ends where `next` starts.
pub fn ends_before(open: &str, next: &str) -> bool {
    match open {
        "p" => Role::of(next).is_some_and(|role| role.is_block() || role == Role::Cell),
        "li" | "tr" | "option" => next == open,
        "dd" | "dt" => ["dd", "dt"].contains(&next),
        "td" | "th" => ["td", "th", "tr"].contains(&next),
        "rp" | "rt" => ["rb", "rp", "rt"].contains(&next),
        _ => false,
    }
}

pub struct Tag {
    pub name: String,
    token: StartTag<()>,
}

impl Tag {
    pub fn new(token: StartTag<()>) -> Self {
        Self { name: String::from_utf8_lossy(&token.name).into(), token }
    }

    pub fn get(&self, attribute: &str) -> Option<&str> {
        self.token.attributes.get(attribute.as_bytes()).and_then(|value| str::from_utf8(value).ok())
    }

    /// XHTML may close any element at once.
    pub fn is_empty(&self) -> bool {
        self.token.self_closing || is_void(&self.name)
    }

    /// What its author says that it is.
    fn kinds(&self) -> impl Iterator<Item = &str> {
        ["epub:type", "role", "class"].into_iter().filter_map(|attribute| self.get(attribute))
    }

    pub fn is_hidden(&self) -> bool {
        self.get("hidden").is_some_and(|until| until != "until-found")
            || self.get("style").is_some_and(|style| pattern!(r"(?i)display\s*:\s*none").is_match(style))
    }

    pub fn is_of_notes(&self) -> bool {
        self.kinds().any(|kind| pattern!(r"(?i)(?:foot|end|rear)-?note|^references$").is_match(kind))
    }

    /// How it sets its text off, if that may be as a mark.
    pub fn setting(&self, is_raised_class: impl Fn(&str) -> bool) -> Option<Setting> {
        let apparatus =
            pattern!(r"(?i)noteref|(?:foot|end)-?note|backlink|\bfn\b|fn-?(?:anchor|ref)|page-?(?:break|num|no\b)");
        let is_raised = self.name == "sup"
            || self.kinds().any(|kind| pattern!(r"(?i)\bsup(?:er|erscript)?\b").is_match(kind))
            || self.get("style").is_some_and(css::raises)
            || self.get("class").is_some_and(|classes| classes.split_whitespace().any(is_raised_class));
        let target = self.get("href").filter(|_| self.name == "a");
        let leads_to_note = target.is_some_and(|target| pattern!(r"(?i)#.*(?:f[ot]?n|edn|note)").is_match(target));
        match () {
            _ if self.kinds().any(|kind| apparatus.is_match(kind)) => Some(Setting::Apparatus),
            _ if is_raised && target.is_some() => Some(Setting::Apparatus),
            _ if is_raised => Some(Setting::Raised),
            _ if leads_to_note => Some(Setting::NoteLink),
            _ => target.map(|_| Setting::Link),
        }
    }
}
