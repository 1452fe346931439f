//! Errors and notices that name options. A library cannot know whether its user typed `--top-k` or sent `top_k`, so
//! it mentions a [`Field`], and each front end words that in its own way.
//!
//! ```
//! use m3_message::{Field, Kind, message};
//!
//! let refusal = message!(Invalid, Field::TopK, " is 0; try ", (Field::TopK, 50));
//! assert_eq!((refusal.kind(), refusal.field()), (Kind::Invalid, Some(Field::TopK)));
//! assert_eq!(refusal.to_string(), "top_k is 0; try top_k 50");
//! assert_eq!(refusal.worded(Field::as_flag), "--top-k is 0; try --top-k 50");
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod plain;

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use anyhow::Error;

pub use self::plain::plainly;

/// What a [`Message`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A request or an option cannot be used as it is.
    Invalid,
    /// The model, or the variant, is not there.
    NotFound,
    /// The memory plan is larger than the device's memory.
    DoesNotFit,
    /// The device refused an allocation that the plan had allowed for.
    OutOfMemory,
    /// The back end cannot be used, or cannot do this.
    Backend,
    /// A network gave NaN or infinity.
    NonFinite,
    /// A file of the model was written over while it was in use. Load the model again.
    Overwritten,
    /// The output cannot go where it was meant to.
    Output,
    /// The text was read in a way that may not have been meant.
    Text,
    /// The audio is, or may turn out, silent, clipped, stuck or cut short.
    Quality,
    /// A replay with nothing changed gave other bytes than the recipe's own.
    Mismatch,
    /// Anything else.
    Other,
}

impl Kind {
    /// As JSON spells it, such as `does_not_fit`.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// An option of a request, of an audio file, or of how a model is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(&'static str);

macro_rules! fields {
    ($($field:ident $name:literal,)*) => {
        #[allow(non_upper_case_globals, reason = "they are used as an enum's variants are")]
        impl Field {
            $(#[doc = concat!("`", $name, "`")] pub const $field: Self = Self($name);)*
        }
    };
}

fields! {
    Caption "caption",
    Lyrics "lyrics",
    Instrumental "instrumental",
    LiteralLyrics "literal_lyrics",
    Replay "replay",
    Continue "continue",
    Replace "replace",
    From "from",
    To "to",
    Section "section",
    Extend "extend",
    Candidates "candidates",
    Lora "lora",
    Lrc "lrc",
    Duration "duration",
    MinDuration "min_duration",
    Seed "seed",
    Takes "takes",
    PrefixFrames "prefix_frames",
    TopK "top_k",
    Steps "steps",
    Guidance "guidance",
    Text "text",
    ReferenceText "reference_text",
    TopP "top_p",
    MaxRows "max_rows",
    Voice "voice",
    Voices "voices",
    VoiceRef "voice_ref",
    KeepVoices "keep_voices",
    Speed "speed",
    Subtitles "subtitles",
    Redo "redo",
    Out "out",
    SampleFormat "sample_format",
    SampleRate "sample_rate",
    Normalize "normalize",
    Loudness "loudness",
    TruePeak "true_peak",
    Title "title",
    Artist "artist",
    Album "album",
    Cover "cover",
    Tag "tag",
    Model "model",
    Variant "variant",
    Backend "backend",
    Precision "precision",
    Threads "threads",
    Device "device",
    FlowDevice "flow_device",
    MemoryLimit "memory_limit",
    DitArithmetic "dit_arithmetic",
    KvType "kv_type",
}

impl Field {
    /// Any option, by its [`name`](Self::name). Only those that other messages mention need a constant.
    pub const fn named(name: &'static str) -> Self {
        Self(name)
    }

    /// As JSON spells it, such as `top_k`.
    pub fn name(self) -> &'static str {
        self.0
    }

    /// Refuses a value of this field that is out of its range.
    pub fn check<T: PartialOrd + Display>(self, value: T, range: RangeInclusive<T>) -> anyhow::Result<()> {
        let outside = || format!(" is {value}; give a value from {} to {}", range.start(), range.end());
        anyhow::ensure!(range.contains(&value), crate::message!(Invalid, self, outside()));
        Ok(())
    }

    /// Words a field, and any value for it, by its [`name`](Self::name): `top_k 50`.
    pub fn as_name(self, value: Option<&str>) -> String {
        value.map_or_else(|| self.name().into(), |value| format!("{} {value}", self.name()))
    }

    /// Words it as an option of a command line: `--top-k 50`.
    pub fn as_flag(self, value: Option<&str>) -> String {
        format!("--{}{}", self.name().replace('_', "-"), value.map(|value| format!(" {value}")).unwrap_or_default())
    }
}

/// A piece of a [`Message`].
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Words that every front end shows as they are.
    Text(String),
    /// An option, and any value that is proposed for it.
    Field(Field, Option<String>),
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Field> for Part {
    fn from(field: Field) -> Self {
        Self::Field(field, None)
    }
}

impl<T: Display> From<(Field, T)> for Part {
    fn from((field, value): (Field, T)) -> Self {
        Self::Field(field, Some(value.to_string()))
    }
}

/// A [`Message`] of some [`Kind`], from pieces of text, fields, and pairs of a field and a value.
#[macro_export]
macro_rules! message {
    ($kind:ident $(, $part:expr)* $(,)?) => {
        $crate::Message::new($crate::Kind::$kind)$(.then($part))*
    };
}

/// An error or a notice. `error.downcast_ref::<Message>()` finds it in an error.
///
/// It displays with fields under their [names](Field::name).
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    kind: Kind,
    field: Option<Field>,
    parts: Vec<Part>,
    count: Option<(usize, usize)>,
}

impl Message {
    /// With no text yet. [`message!`] is shorter.
    pub fn new(kind: Kind) -> Self {
        Self { kind, field: None, parts: Vec::new(), count: None }
    }

    /// The first field that a message mentions is its own, unless [`about`](Self::about) says otherwise.
    pub fn then(mut self, part: impl Into<Part>) -> Self {
        let part = part.into();
        if let Part::Field(field, _) = part {
            self.field.get_or_insert(field);
        }
        self.parts.push(part);
        self
    }

    /// Goes on with an error and its causes, whose fields stay fields.
    pub fn because(self, error: &Error) -> Self {
        // One that was given as context is found only through the error itself.
        let context = |cause: String| error.downcast_ref::<Self>().filter(|it| it.to_string() == cause);
        error.chain().fold(self, |message, cause| match cause.downcast_ref().or_else(|| context(cause.to_string())) {
            Some(inner) => inner.parts.iter().cloned().fold(message.then(": "), Self::then),
            None => message.then(format!(": {}", plainly(&cause.to_string()))),
        })
    }

    /// Names the option that is at fault.
    pub fn about(self, field: Field) -> Self {
        Self { field: Some(field), ..self }
    }

    /// Marks a notice that only tells how far the self-test has come, for front ends that have a progress bar.
    pub fn counting(self, done: usize, total: usize) -> Self {
        Self { count: Some((done, total)), ..self }
    }

    /// What is done, and the total, if it is such a notice.
    pub fn count(&self) -> Option<(usize, usize)> {
        self.count
    }

    /// What it is about.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The option that is at fault, or else the first that could be changed to help.
    pub fn field(&self) -> Option<Field> {
        self.field
    }

    /// The text, with `wording` deciding how each field reads, along with any value that is proposed for it.
    pub fn worded(&self, wording: impl Fn(Field, Option<&str>) -> String) -> String {
        let word = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Field(field, value) => wording(*field, value.as_deref()),
        };
        self.parts.iter().map(word).collect()
    }

    /// Does the same for an error and its causes.
    pub fn word_error(error: &Error, wording: impl Fn(Field, Option<&str>) -> String) -> String {
        Self::new(Kind::Other).because(error).worded(wording).split_off(": ".len())
    }

    /// An error again, for a second listener.
    pub fn copy_of(error: &Error) -> Error {
        error.downcast_ref::<Self>().cloned().unwrap_or_else(|| format!("{error:#}").into()).into()
    }

    /// The kind of the message in an error, if it has one.
    pub fn kind_of(error: &Error) -> Option<Kind> {
        error.downcast_ref::<Self>().map(Self::kind)
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        message!(Other, text)
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        message!(Other, text)
    }
}

impl Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.worded(Field::as_name))
    }
}

impl std::error::Error for Message {}
