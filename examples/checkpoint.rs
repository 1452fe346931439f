//! Writes a small diffusers checkpoint of seeded, untrained weights, wide enough for every block format.
//!
//! `cargo run --example checkpoint -- DIR`

use std::path::PathBuf;

use anyhow::Context;
use m3_convert::synthetic;
use m3_test_support::checkpoints;

fn main() -> anyhow::Result<()> {
    let dir = std::env::args_os().nth(1).map(PathBuf::from).context("give the folder to write")?;
    let mut configs = synthetic::tiny_configs();
    let (lm, depth, dit) = (&mut configs.language_model, &mut configs.depth_decoder, &mut configs.transformer);
    (lm.hidden_size, lm.intermediate_size, lm.head_dim) = (256, 256, 64);
    (depth.hidden_size, depth.intermediate_size, depth.num_layers) = (256, 256, 1);
    (dit.num_attention_heads, dit.attention_head_dim, dit.ff_inner_dim, dit.num_layers) = (4, 64, 256, 1);
    configs.condition_encoder.condition_hidden_dim = 256;
    (configs.vocoder.decoder_input_dim, configs.vocoder.decoder_hidden_dim) = (16, 32);
    checkpoints::write_checkpoint(&dir, &configs, &synthetic::tiny_tokenizer(), 0)
}
