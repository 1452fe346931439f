//! The memory that a model would take, from its design alone: the engines' own dry runs, on weights that are not there.

use anyhow::{Context, Result};
use m3_kernels::Device;
use m3_model::design::higgs::CONTROL_TOKENS as SPEECH_TOKENS;
use m3_model::design::{Design, Music3};
use m3_model::inventory::{self, Form, Inventory, Types};
use m3_model::{Weights, tokenizer};
use m3_quant::{Bytes, Tensor};

use crate::arithmetic::{DitArithmetic, KvType};
use crate::music3::MAX_TOKENS;
use crate::{higgs, music3};

/// A long caption with a song's worth of lyrics. The stand-in tokenizer has a token for each byte.
const PROMPT_TOKENS: usize = 1024;

/// Room for that tokenizer. The rows for text stay in their file, so their number makes no difference.
const TEXT_ROWS: usize = 512;

/// What is asked of the model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub seconds: f64,
    pub dit_arithmetic: DitArithmetic,
    pub kv_type: KvType,
}

/// The least memory in which `device` keeps the whole model resident for a `usage`.
pub fn peak_bytes(device: &Device, design: &Design, types: &Types, usage: Usage) -> Result<u64> {
    Ok(stage_bytes(device, design, types, usage)?.iter().sum())
}

/// The shares of that which compose and which render. Speech has only the first.
pub fn stage_bytes(device: &Device, design: &Design, types: &Types, usage: Usage) -> Result<[u64; 2]> {
    let Usage { seconds, dit_arithmetic, kv_type } = usage;
    match design {
        Design::Music3(music) => {
            let weights = hollow_music3("", music, types)?;
            // With no memory to spare, the plan leaves out what only adds speed.
            let devices = music3::Devices { memory_limit: Some(0), ..music3::Devices::on(device.dry_run())? };
            let mut request = music3::Request::new("a".repeat(PROMPT_TOKENS), "a");
            request.settings.duration = Some(seconds);
            (request.dit_arithmetic, request.kv_type) = (Some(dit_arithmetic), Some(kv_type));
            let plan = music3::Engine::new(weights, devices)?.plan(&request)?;
            Ok([plan.compose_bytes, plan.render_bytes])
        }
        Design::Higgs(speech) => {
            let mut configs = speech.configs.clone();
            configs.language_model.vocab_size = TEXT_ROWS;
            let mut request = higgs::Request::new("a".repeat(PROMPT_TOKENS));
            request.piece_size = PROMPT_TOKENS;
            request.max_rows = (seconds * configs.codec.frame_rate() as f64) as usize;
            let tensors = inventory::higgs::inventory(&configs);
            let weights = hollow(Weights::new("", configs, tokenizer::of_bytes(SPEECH_TOKENS))?, tensors, types)?;
            Ok([higgs::Engine::new(weights, device.dry_run(), None)?.with_kv_type(kv_type).plan(&request)?.0, 0])
        }
    }
}

/// A variant that can be planned for, though it has not been fetched. Its tokenizer has a token for each byte.
pub fn hollow_music3(name: &str, design: &Music3, types: &Types) -> Result<Weights> {
    let mut configs = design.configs.clone();
    configs.language_model.vocab_size = configs.language_model.semantic_vocab_size + TEXT_ROWS;
    let tensors = inventory::inventory(&configs, Form { slim_head: true, folded_vocoder: false });
    let tokenizer = tokenizer::of_bytes(tokenizer::CONTROL_TOKENS.map(|(token, _)| token));
    hollow(Weights::new(name, configs, tokenizer)?, tensors, types)
}

/// A request for [`hollow_music3`]'s weights that takes about as much memory and time as `request` would on the real ones.
pub fn stand_in(request: &music3::Request) -> Result<music3::Request> {
    let (lyrics, _) = music3::text::lyrics(&request.lyrics, request.literal_lyrics)?;
    // The real tokenizer has a token for about every four bytes, in English and in Chinese. Only a text that is twice too long
    // by that count is sure to be refused.
    let tokens = (music3::text::caption(&request.caption)?.len() + lyrics.len()).div_ceil(4);
    let tokens = if tokens > 2 * MAX_TOKENS { tokens } else { tokens.min(MAX_TOKENS - 100) };
    Ok(music3::Request {
        caption: "a".repeat(tokens),
        lyrics: "a".into(),
        adapters: Vec::new(),
        earlier_text: Vec::new(),
        lrc: false,
        ..request.clone()
    })
}

/// All tensors view the same zeros, of which a dry run reads so few that the system provides hardly any.
fn hollow<C>(mut weights: Weights<C>, inventory: Inventory, types: &Types) -> Result<Weights<C>> {
    let mut tensors = Vec::new();
    for (component, list) in inventory {
        for (name, shape) in list {
            let dtype = types(component, &name, &shape);
            tensors.push((Tensor::size_of(dtype, &shape)?, component, name, dtype, shape));
        }
    }
    let zeros = Bytes::zeros(tensors.iter().map(|tensor| tensor.0).max().unwrap_or(0))?;
    for (len, component, name, dtype, shape) in tensors {
        let bytes = zeros.slice(0, len).context("the zeros are as long as the largest tensor")?;
        weights.insert(component, name, Tensor::from_bytes(dtype, &shape, bytes)?);
    }
    Ok(weights)
}
