//! A small model of seeded weights, with what trained ones add to them: outlier channels and massive activations.
//!
//! Whatever reads an outlier channel has a weight that is smaller by as much. So an outlier coarsens its neighbours, and
//! adds no signal that would hide their error.

use m3_convert::{PlannedTensor, synthetic};
use m3_model::{Component, Configs, Weights};
use m3_quant::Tensor;
use m3_runtime::music3::Tokenizer;

/// Of every residual stream and MLP: the least that the K types and the whole rotation of int8 take.
pub const WIDTH: usize = 256;
const HEAD_DIM: usize = 128;

/// The channels that are outliers wherever a product's input has any, with their constant parts in the residual stream.
const OUTLIERS: [(usize, f32); 2] = [(7, -3.0), (150, 2.0)];
/// How much larger they are. With the constant parts, that makes them some 15 to 60 times the median channel.
const GAIN: f32 = 12.0;
/// The same in the states that leave the language model and the depth decoder.
const STATE_GAIN: f32 = 18.0;

/// The channel that sets apart a sequence's first token: the prompt's opening one, or the DiT's time.
const MARK: usize = 40;
/// The neuron of the first MLP that fires for that token alone, and the channel that it makes massive.
const NEURON: usize = 70;
const MASSIVE: usize = 200;

/// The channel of the DiT's stream that gives the first latent channel its mean.
const LEVEL: usize = 100;

fn configs() -> Configs {
    let mut configs = m3_test_support::common::configs();
    let lm = &mut configs.language_model;
    lm.hidden_size = WIDTH;
    lm.intermediate_size = WIDTH;
    lm.num_attention_heads = WIDTH / HEAD_DIM;
    lm.num_key_value_heads = 1;
    lm.head_dim = HEAD_DIM;
    let depth = &mut configs.depth_decoder;
    depth.hidden_size = WIDTH;
    depth.intermediate_size = WIDTH;
    depth.num_attention_heads = WIDTH / 256;
    depth.num_layers = 1;
    configs.condition_encoder.condition_hidden_dim = WIDTH;
    let dit = &mut configs.transformer;
    dit.attention_head_dim = 64;
    dit.num_attention_heads = WIDTH / 64;
    dit.ff_inner_dim = WIDTH;
    configs
}

pub fn weights(spec: &str) -> Weights {
    let configs = configs();
    let mut weights = Weights::new(spec, configs.clone(), synthetic::tiny_tokenizer()).unwrap();
    let opening = Tokenizer::load(&weights).unwrap().prompt("a", "a", false).unwrap().ids[0][0] as usize;
    for PlannedTensor { component, name, shape, dtype, .. } in synthetic::tensors(&configs, spec, true).unwrap() {
        let values = synthetic::draw(0, component, &name, &shape);
        let mut grid = Grid { cols: values.len() / shape[0], values };
        add_outliers(component, &name, &mut grid);
        match component {
            Component::LanguageModel => make_the_opening_massive(&name, &mut grid, opening),
            Component::Transformer => make_the_time_massive(&name, &mut grid),
            _ => {}
        }
        set_levels(component, &name, &mut grid);
        weights.insert(component, name, Tensor::encode(dtype, &shape, &grid.values));
    }
    weights
}

fn add_outliers(component: Component, name: &str, grid: &mut Grid) {
    let is = |ends: &[&str]| ends.iter().any(|end| name.ends_with(&format!("{end}.weight")));
    let reads_states = name.contains("head") || is(&["projection"]);
    for (channel, constant) in OUTLIERS {
        if is(&["embed_tokens", "pos_embedding", "audio_embeddings"]) {
            grid.set_col(channel, constant);
        } else if is(&["layernorm", "norm1", "norm2"]) {
            grid.set_row(channel, GAIN);
        } else if is(&["q_norm", "k_norm"]) {
            // Both values of a pair that RoPE turns together.
            for value in [0, HEAD_DIM / 2].map(|half| half + channel % (HEAD_DIM / 2)) {
                grid.scale_row(value, if is(&["k_norm"]) { GAIN } else { GAIN.recip() });
            }
        } else if is(&["norm"]) {
            grid.set_row(channel, STATE_GAIN);
        } else if reads_states {
            grid.scale_col(channel, STATE_GAIN.recip());
        } else if component == Component::ConditionEncoder && is(&["proj"]) {
            for tap in 0..3 {
                grid.scale_col(3 * channel + tap, STATE_GAIN.recip());
            }
        } else if is(&["q_proj", "k_proj", "to_q", "to_k", "gate_proj", "down_proj", "ff_out"]) {
            grid.scale_col(channel, GAIN.recip());
        } else if is(&["v_proj", "to_v", "up_proj", "ff_in"]) {
            grid.scale_col(channel, GAIN.recip());
            if channel < grid.rows() {
                grid.scale_row(channel, GAIN);
            }
        } else if is(&["o_proj"]) {
            // Its heads share one head of values.
            if channel < HEAD_DIM {
                for col in (channel..WIDTH).step_by(HEAD_DIM) {
                    grid.scale_col(col, GAIN.recip());
                }
            }
        } else if is(&["to_out", "to_out.0"]) {
            grid.scale_col(channel, GAIN.recip());
        }
    }
}

fn make_the_opening_massive(name: &str, grid: &mut Grid, opening: usize) {
    match name {
        "model.embed_tokens.weight" => {
            grid.set_col(MARK, 0.0);
            grid.set(opening, MARK, 100.0);
        }
        "model.layers.0.self_attn.o_proj.weight" => grid.set_row(MARK, 0.0),
        "model.layers.0.post_attention_layernorm.weight" => grid.set_row(MARK, 1.0),
        "model.layers.0.mlp.gate_proj.weight" | "model.layers.0.mlp.up_proj.weight" => {
            grid.set_row(NEURON, 0.0);
            grid.set(NEURON, MARK, 25.0);
        }
        "model.layers.0.mlp.down_proj.weight" => {
            grid.set_col(NEURON, 0.0);
            grid.set(MASSIVE, NEURON, 0.6);
        }
        _ => {}
    }
}

/// The gates are the second half of `ff_in`. Here a bias keeps the neuron shut for the other tokens.
fn make_the_time_massive(name: &str, grid: &mut Grid) {
    match name {
        "time_embed.linear_2.bias" => grid.set_row(MARK, 100.0),
        "transformer_blocks.0.norm2.weight" => grid.set_row(MARK, 1.0),
        "transformer_blocks.0.ff_in.weight" => {
            for row in [NEURON, WIDTH + NEURON] {
                grid.set_row(row, 0.0);
                grid.set(row, MARK, 35.0);
            }
        }
        "transformer_blocks.0.ff_in.bias" => grid.set_row(WIDTH + NEURON, -280.0),
        "transformer_blocks.0.ff_out.weight" => {
            grid.set_col(NEURON, 0.0);
            grid.set(MASSIVE, NEURON, 0.6);
        }
        _ => {}
    }
}

/// The condition and the latents each have channels whose mean is far from zero.
fn set_levels(component: Component, name: &str, grid: &mut Grid) {
    match (component, name) {
        (Component::ConditionEncoder, "proj.bias") => {
            grid.set_row(0, -8.5);
            grid.set_row(1, 6.0);
        }
        (Component::Transformer, "transformer_blocks.1.ff_out.bias") => grid.set_row(LEVEL, 100.0),
        (Component::Transformer, "proj_out.weight") => {
            grid.scale(0.57);
            grid.set_col(LEVEL, 0.0);
            grid.set(0, LEVEL, 0.15);
        }
        (Component::Transformer, "postprocess_conv.weight") => grid.set_col(0, 0.0),
        _ => {}
    }
}

/// A tensor's values by its first dimension, so that a vector is one column.
struct Grid {
    values: Vec<f32>,
    cols: usize,
}

impl Grid {
    fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    fn set(&mut self, row: usize, col: usize, value: f32) {
        self.values[row * self.cols + col] = value;
    }

    fn set_row(&mut self, row: usize, value: f32) {
        self.values[row * self.cols..][..self.cols].fill(value);
    }

    fn set_col(&mut self, col: usize, value: f32) {
        for row in self.values.chunks_mut(self.cols) {
            row[col] = value;
        }
    }

    fn scale(&mut self, factor: f32) {
        for value in &mut self.values {
            *value *= factor;
        }
    }

    fn scale_row(&mut self, row: usize, factor: f32) {
        for value in &mut self.values[row * self.cols..][..self.cols] {
            *value *= factor;
        }
    }

    fn scale_col(&mut self, col: usize, factor: f32) {
        for row in self.values.chunks_mut(self.cols) {
            row[col] *= factor;
        }
    }
}
