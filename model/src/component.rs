//! The families of models, and the networks that make them up.

/// A kind of model: its components, their configs, and a way to run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Music3,
    Higgs,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Music3, Self::Higgs];

    /// As files and options spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub const fn credit(self) -> Credit {
        match self {
            Self::Music3 => Credit {
                name: "MiniMax-Music3",
                repository: "MiniMaxAI/MiniMax-Music3",
                licence: "MiniMax-Music3 Community License",
                terms: "Among its terms, a commercial product must show the name \"MiniMax-Music3\".",
            },
            Self::Higgs => Credit {
                name: "Higgs TTS 3",
                repository: "bosonai/higgs-tts-3-4b",
                licence: "Boson Higgs TTS 3 Research and Non-Commercial License",
                terms: "They are for research and non-commercial use only, and cloning a voice needs the speaker's \
                        consent. Derived from Higgs TTS 3, licensed from Boson AI USA, Inc.",
            },
        }
    }

    /// The language model is the first.
    pub fn components(self) -> &'static [Component] {
        match self {
            Self::Music3 => &Component::ALL,
            Self::Higgs => &[Component::LanguageModel, Component::Codec],
        }
    }
}

/// Where a family's released weights come from, and under what terms.
pub struct Credit {
    pub name: &'static str,
    /// On the hub.
    pub repository: &'static str,
    pub licence: &'static str,
    /// What a package's readers must be told of the licence.
    pub terms: &'static str,
}

impl Credit {
    pub fn url(&self) -> String {
        format!("https://huggingface.co/{}", self.repository)
    }

    pub fn licence_url(&self) -> String {
        format!("{}/blob/main/LICENSE", self.url())
    }
}

/// One of a model's networks. Each has a config and a weight file of its own.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Component {
    LanguageModel,
    #[strum(serialize = "rvq_depth_decoder")]
    DepthDecoder,
    ConditionEncoder,
    Transformer,
    Vocoder,
    Codec,
}

impl Component {
    /// All of Music 3's, in the order in which a song passes through them. See also [`Family::components`].
    pub const ALL: [Self; 5] =
        [Self::LanguageModel, Self::DepthDecoder, Self::ConditionEncoder, Self::Transformer, Self::Vocoder];

    /// Its folder in a diffusers checkpoint, and the stem of its files in a package.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn from_name(name: &str) -> Option<Self> {
        name.parse().ok()
    }
}
