//! The configs of Higgs Audio v3: a Qwen3 that draws a row of codes at a time, and the codec that has those codes.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Component;
use crate::config::{LanguageModel, Validate, check_multiples, check_sizes, typed};

pub type Weights = crate::Weights<Configs>;

#[derive(Clone, Debug, PartialEq)]
pub struct Configs {
    /// Its `semantic_vocab_size` counts the rows of the table that both embeds and predicts codes.
    pub language_model: LanguageModel,
    pub codec: Codec,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Codec {
    pub sample_rate: usize,
    pub num_codebooks: usize,
    pub codebook_size: usize,
    pub codebook_dim: usize,
    /// The strides of the acoustic encoder and, in the same order, of the decoder.
    pub ratios: Vec<usize>,
    pub encoder_hidden_size: usize,
    pub decoder_hidden_size: usize,
    /// The acoustic part of a frame. HuBERT's width is the rest.
    pub acoustic_size: usize,
    pub hubert: Hubert,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hubert {
    pub conv_dim: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_conv_pos_embeddings: usize,
    pub num_conv_pos_embedding_groups: usize,
}

impl Hubert {
    pub const SAMPLE_RATE: usize = 16_000;
    pub const STEPS_PER_SECOND: usize = 50;
    /// The taps and stride of each convolution over the waveform.
    pub const CONVS: [[usize; 2]; 7] = [[10, 5], [3, 2], [3, 2], [3, 2], [3, 2], [2, 2], [2, 2]];
}

impl Codec {
    /// The samples of a frame.
    pub fn hop(&self) -> usize {
        self.ratios.iter().product()
    }

    pub fn frame_rate(&self) -> usize {
        self.sample_rate / self.hop()
    }

    /// The width of a frame before it is quantized.
    pub fn hidden_size(&self) -> usize {
        self.acoustic_size + self.hubert.hidden_size
    }

    /// What the language model can draw for one codebook: its codes, then marks for their beginning and end.
    pub fn choices(&self) -> usize {
        self.codebook_size + 2
    }
}

impl Configs {
    /// Reads and validates the JSON that `source` gives for each component.
    pub fn from_json(mut source: impl FnMut(Component) -> Result<Value>) -> Result<Self> {
        let language_model = LanguageModel::from_json(source(Component::LanguageModel)?)?;
        let configs = Self { language_model, codec: typed(Component::Codec, source(Component::Codec)?)? };
        configs.validate()?;
        Ok(configs)
    }

    pub fn to_json(&self, component: Component) -> Value {
        if component == Component::Codec { json!(self.codec) } else { self.language_model.to_json() }
    }
}

impl Validate for Configs {
    fn validate(&self) -> Result<()> {
        let Self { language_model: lm, codec: codec @ Codec { ratios, hubert, .. } } = self;
        lm.validate()?;
        [json!(codec), json!(hubert)].iter().try_for_each(|json| check_sizes(Component::Codec, json))?;
        ensure!(
            (1..=8).contains(&ratios.len()) && ratios.iter().all(|ratio| (2..=64).contains(ratio)),
            "codec config: ratios must be 1 to 8 numbers from 2 to 64, not {ratios:?}"
        );
        ensure!((2..=16).contains(&codec.num_codebooks), "codec config: num_codebooks is outside 2 to 16");
        check_multiples(&[
            ("codec sample_rate", codec.sample_rate, codec.hop()),
            ("codec codebook_dim", codec.codebook_dim, 32),
            ("codec decoder_hidden_size", codec.decoder_hidden_size, 1 << ratios.len()),
            ("HuBERT hidden_size", hubert.hidden_size, hubert.num_attention_heads),
            ("HuBERT hidden_size", hubert.hidden_size, hubert.num_conv_pos_embedding_groups),
        ])?;
        check_multiples(&[("HuBERT's frame rate", Hubert::STEPS_PER_SECOND, codec.frame_rate())])?;
        let (rows, choices) = (lm.semantic_vocab_size, codec.num_codebooks * codec.choices());
        ensure!(rows == choices, "the configs disagree: the language model has {rows} codes, but the codec {choices}");
        Ok(())
    }
}
