//! An estimate of the GPU memory that `m3-run` takes with the whole model resident.

use m3_quant::{Configs, DType, higgs};

use crate::architecture::{EMBEDDING, HEAD};
use crate::plan::PlannedTensor;

/// A long caption with a song's worth of lyrics.
const PROMPT_TOKENS: usize = 1000;
const WINDOW_FRAMES: usize = 200;
const GUIDANCE_ROWS: usize = 2;

/// The bytes of a tensor on a device, were it stored as `dtype`.
pub fn weights(configs: &Configs, tensor: &PlannedTensor, dtype: DType) -> usize {
    let lm = &configs.language_model;
    let values = match tensor.name.as_str() {
        // Only the rows that a song reads.
        EMBEDDING | HEAD => (lm.semantic_vocab_size + 1) * lm.hidden_size,
        _ => tensor.shape.iter().product(),
    };
    // On a card, each of these types' twelve bytes of scales takes sixteen.
    let unpacked = if matches!(dtype, DType::Q4K | DType::Q5K) { 4 * values / dtype.block_len() } else { 0 };
    dtype.row_bytes(values) + unpacked
}

pub fn cache(configs: &Configs, seconds: f64) -> usize {
    let (lm, rates) = (&configs.language_model, &configs.condition_encoder);
    let frames = (seconds * rates.input_sampling_rate as f64 / rates.input_hop_length as f64).ceil() as usize;
    let keys_and_values = 2 * lm.num_hidden_layers * lm.num_key_value_heads * lm.head_dim;
    DType::F16.row_bytes(GUIDANCE_ROWS * (PROMPT_TOKENS + frames + 1) * keys_and_values)
}

/// The activations of the prompt pass, the DiT and the vocoder, rounded well up.
pub fn working(configs: &Configs) -> usize {
    let Configs { language_model: lm, condition_encoder: rates, transformer: dit, vocoder, .. } = configs;
    let samples = WINDOW_FRAMES * rates.input_hop_length * rates.output_sampling_rate / rates.input_sampling_rate;
    let latents = samples / rates.output_hop_length + 2;
    let per_row = |hidden: usize, inner: usize| 8 * hidden + 2 * inner;
    let prompt = PROMPT_TOKENS * per_row(lm.hidden_size, lm.intermediate_size);
    let flow = GUIDANCE_ROWS * latents * per_row(dit.num_attention_heads * dit.attention_head_dim, dit.ff_inner_dim);
    let widen = |(width, widest): (usize, usize), ratio: &usize| (width * ratio / 2, widest.max(width * ratio / 2));
    let first = vocoder.decoder_hidden_dim;
    let (_, widest) = vocoder.upsampling_ratios.iter().fold((first, first.max(vocoder.decoder_input_dim)), widen);
    size_of::<f32>() * (prompt + flow + 2 * latents * widest + 2 * samples)
}

pub fn total<'a>(configs: &Configs, tensors: impl IntoIterator<Item = &'a PlannedTensor>, seconds: f64) -> usize {
    let weights: usize = tensors.into_iter().map(|tensor| weights(configs, tensor, tensor.dtype)).sum();
    weights + cache(configs, seconds) + working(configs)
}

/// For Higgs Audio, which keeps its text embedding in the file, and loads its encoders only for a reference clip.
pub fn speech<'a>(configs: &higgs::Configs, tensors: impl Iterator<Item = &'a PlannedTensor>, seconds: f64) -> usize {
    let (lm, stays_away) = (&configs.language_model, [EMBEDDING, "hubert.", "acoustic_encoder.", "encoder_semantic."]);
    let resident = tensors.filter(|tensor| !stays_away.iter().any(|start| tensor.name.starts_with(start)));
    let positions = PROMPT_TOKENS + (seconds * configs.codec.frame_rate() as f64).ceil() as usize;
    let keys_and_values = 2 * lm.num_hidden_layers * lm.num_key_value_heads * lm.head_dim;
    let working = size_of::<f32>() * PROMPT_TOKENS * (8 * lm.hidden_size + 2 * lm.intermediate_size);
    resident.map(PlannedTensor::bytes).sum::<usize>() + DType::F16.row_bytes(positions * keys_and_values) + working
}
