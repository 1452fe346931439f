//! The five networks that make up the model.

use std::fmt;

/// One of the model's networks. Each has a config and a weight file of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Component {
    LanguageModel,
    DepthDecoder,
    ConditionEncoder,
    Transformer,
    Vocoder,
}

impl Component {
    /// In the order in which a song passes through them.
    pub const ALL: [Self; 5] =
        [Self::LanguageModel, Self::DepthDecoder, Self::ConditionEncoder, Self::Transformer, Self::Vocoder];

    /// Its folder in a diffusers checkpoint, and the stem of its files in a package.
    pub fn name(self) -> &'static str {
        match self {
            Self::LanguageModel => "language_model",
            Self::DepthDecoder => "rvq_depth_decoder",
            Self::ConditionEncoder => "condition_encoder",
            Self::Transformer => "transformer",
            Self::Vocoder => "vocoder",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|component| component.name() == name)
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
