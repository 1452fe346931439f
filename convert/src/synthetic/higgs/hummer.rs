//! The demo model for speech: Higgs Audio's networks with weights that are wired by hand, and not trained.
//!
//! It cannot speak. It hums notes at random for about as long as its text would take, over a drone that stands for its
//! voice: it picks one if it is given no clip, and otherwise the nearest to the clip's pitch. So all that m3 does around
//! the model can be heard at work, with nothing to download or to store.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::Result;
use m3_model::config::LanguageModel;
use m3_model::design::higgs::CONTROL_TOKENS;
use m3_model::higgs::{Codec, Configs};
use m3_model::inventory::EMBEDDING;
use m3_model::inventory::higgs::AUDIO_TABLE;
use m3_model::{Component, tokenizer};

use super::{tiny_configs, write_checkpoint_with};

/// Some of the released model's. The toy takes them, and ignores them.
const TAGS: [&str; 12] = [
    "<|emotion:elation|>",
    "<|emotion:awe|>",
    "<|emotion:anger|>",
    "<|emotion:sadness|>",
    "<|style:whispering|>",
    "<|style:shouting|>",
    "<|sfx:laughter|>",
    "<|sfx:sigh|>",
    "<|prosody:speed_slow|>",
    "<|prosody:speed_fast|>",
    "<|prosody:pause|>",
    "<|prosody:long_pause|>",
];

/// In Hz, for the codes of the first codebook and of the second. Each has whole periods in a frame, and 0 is a rest.
const NOTES: [f32; 10] = [0.0, 300.0, 350.0, 400.0, 450.0, 500.0, 600.0, 700.0, 800.0, 900.0];
const DRONES: [f32; 6] = [100.0, 125.0, 150.0, 175.0, 200.0, 225.0];
/// The amplitude below which a frame of a clip is a pause.
const FAINTEST_TONE: f32 = 0.004;
const ROWS_A_BYTE: f32 = 1.6;
/// For the shortest text.
const SPARE_ROWS: f32 = 8.0;

// The features of the residual stream. The first is so large that a norm changes hardly anything.
const ONE: usize = 0;
// A token sets these.
const IS_TEXT_MARK: usize = 1;
const IS_BYTE: usize = 2;
const IS_ROW: usize = 3;
const IS_PAUSE: usize = 4;
const HAS_DRONE: usize = 5;
const HAS_NOTE: usize = HAS_DRONE + DRONES.len();
// Attention sets these, and the head reads all but the first.
const IS_PAST_MARK: usize = HAS_NOTE + NOTES.len();
const BIAS: usize = IS_PAST_MARK + 1;
const OVERDUE: usize = BIAS + 1;
const DRONE_SHARE: usize = OVERDUE + 1;

const HIDDEN: usize = 64;
const HEAD: usize = 32;
/// The value of `ONE`, of a feature that is set, and of the head's weights, which the tied table also adds to the input.
const LARGE: f32 = 8.0;
const SET: f32 = 0.25;
const FAINT: f32 = 1.0 / 64.0;
/// The part of a query or a key that RoPE turns too slowly to matter.
const STILL: usize = HEAD / 2 - 1;

fn configs() -> Configs {
    let Configs { language_model, codec } = tiny_configs();
    Configs {
        language_model: LanguageModel {
            hidden_size: HIDDEN,
            intermediate_size: 32,
            num_hidden_layers: 2,
            num_attention_heads: 2,
            num_key_value_heads: 2,
            head_dim: HEAD,
            ..language_model
        },
        codec: Codec {
            ratios: vec![30, 32],
            encoder_hidden_size: 8,
            decoder_hidden_size: 64,
            acoustic_size: 16,
            ..codec
        },
    }
}

pub fn write_checkpoint(dir: &Path) -> Result<()> {
    let (configs, tokenizer) = (configs(), tokenizer::of_bytes(CONTROL_TOKENS.into_iter().chain(TAGS)));
    let text_mark = tokenizer::added_tokens(&tokenizer)?.0["<|text|>"];
    write_checkpoint_with(dir, &configs, &tokenizer, |component, name, shape| {
        let mut values = vec![0.0; shape.iter().product()];
        let mut set = |place: &[usize], value| {
            values[place.iter().zip(shape).fold(0, |at, (index, len)| at * len + index)] = value;
        };
        match component {
            Component::LanguageModel => wire_language_model(&configs, text_mark, name, &mut set),
            // Nothing reads its output, but its weight norm would divide zeros.
            _ if name.starts_with("hubert.") => return crate::synthetic::draw(0, component, name, shape),
            _ => {
                wire_encoder(&configs.codec, name, &mut set);
                wire_decoder(&configs.codec, name, &mut set);
            }
        }
        values
    })
}

fn wire_language_model(configs: &Configs, text_mark: usize, name: &str, set: &mut impl FnMut(&[usize], f32)) {
    match name {
        EMBEDDING => {
            (0..configs.language_model.vocab_size).for_each(|id| set(&[id, ONE], LARGE));
            (0..256).for_each(|byte| set(&[byte, IS_BYTE], SET));
            set(&[text_mark, IS_TEXT_MARK], SET);
        }
        AUDIO_TABLE => wire_table(&configs.codec, set),
        // Each is the logit that its feature gives when it is set.
        "model.norm.weight" => {
            set(&[BIAS], 60.0 / (SET * FAINT));
            set(&[OVERDUE], 400.0 / (SET * SET));
            (0..DRONES.len()).for_each(|drone| set(&[DRONE_SHARE + drone], 30.0 / (SET * FAINT)));
            (0..NOTES.len()).for_each(|note| set(&[HAS_NOTE + note], 2.6 / (FAINT * FAINT)));
        }
        _ if name.ends_with("layernorm.weight") => (0..HIDDEN).for_each(|feature| set(&[feature], 1.0)),
        // A head then attends evenly to the tokens that have a key, or to all if none has.
        _ if name.ends_with("q_norm.weight") || name.ends_with("k_norm.weight") => set(&[STILL], 2.0),
        _ if name.ends_with("q_proj.weight") => (0..2).for_each(|head| set(&[head * HEAD + STILL, ONE], 1.0)),
        // One head finds whether the text has begun. The other finds each drone's share of the rows so far.
        "model.layers.0.self_attn.k_proj.weight" => {
            set(&[STILL, IS_TEXT_MARK], 1.0);
            (0..DRONES.len()).for_each(|drone| set(&[HEAD + STILL, HAS_DRONE + drone], 1.0));
        }
        "model.layers.0.self_attn.v_proj.weight" => {
            set(&[0, IS_TEXT_MARK], 1.0);
            set(&[1, ONE], SET / LARGE);
            // A pause has no key, so this counts only in a clip with no low tone at all, which gets the highest.
            set(&[HEAD + DRONES.len() - 1, IS_PAUSE], 1.0);
            (0..DRONES.len()).for_each(|drone| set(&[HEAD + drone, HAS_DRONE + drone], 1.0));
        }
        "model.layers.0.self_attn.o_proj.weight" => {
            set(&[IS_PAST_MARK, 0], 1.0);
            set(&[BIAS, 1], 1.0);
            (0..DRONES.len()).for_each(|drone| set(&[DRONE_SHARE + drone, HEAD + drone], 1.0));
        }
        // This weighs the rows that were drawn against the text's bytes.
        "model.layers.1.self_attn.k_proj.weight" => set(&[STILL, IS_PAST_MARK], 1.0),
        "model.layers.1.self_attn.v_proj.weight" => {
            set(&[0, IS_ROW], 1.0);
            set(&[0, IS_BYTE], -ROWS_A_BYTE);
            set(&[0, IS_TEXT_MARK], -SPARE_ROWS);
        }
        "model.layers.1.self_attn.o_proj.weight" => set(&[OVERDUE, 0], 1.0),
        _ => {}
    }
}

fn wire_table(codec: &Codec, set: &mut impl FnMut(&[usize], f32)) {
    let end = codec.choices() - 1;
    for codebook in 0..codec.num_codebooks {
        let used = [NOTES.len(), DRONES.len()].get(codebook).copied().unwrap_or(1);
        for code in 0..codec.choices() {
            let mut set = |feature: usize, value: f32| set(&[codebook * codec.choices() + code, feature], value);
            set(ONE, LARGE / codec.num_codebooks as f32);
            set(IS_ROW, if codebook == 0 { SET } else { 0.0 });
            match codebook {
                0 if code == end => set(OVERDUE, SET),
                // The note just drawn is the likeliest to come next.
                0 if code < used => set(HAS_NOTE + code, FAINT),
                1 if code < used => set(DRONE_SHARE + code, FAINT),
                _ if code < used => {}
                _ => set(BIAS, -FAINT),
            }
            if codebook == 1 && code < codec.codebook_size {
                set(if code == silence(codec) { IS_PAUSE } else { HAS_DRONE + code % used }, SET);
            }
        }
    }
}

/// The second codebook's one code with no drone, so that a clip's pauses have no say in its voice.
fn silence(codec: &Codec) -> usize {
    codec.codebook_size - 1
}

/// The first block keeps the low frequencies, and the second finds each drone's two phases in them, with either sign.
/// The snakes of x and of -x add up to about 2x², so a frame is each drone's power, and its code the strongest.
fn wire_encoder(codec: &Codec, name: &str, set: &mut impl FnMut(&[usize], f32)) {
    let triangle = |block: usize| {
        let stride = codec.ratios[block] as f32;
        (0..2 * codec.ratios[block]).map(move |tap| (tap, (1.0 - (tap as f32 + 0.5 - stride).abs() / stride) / stride))
    };
    let channels = 0..4 * DRONES.len();
    match name {
        "acoustic_encoder.conv1.weight" => set(&[0, 0, 3], 1.0),
        "acoustic_encoder.block.0.conv1.weight" => triangle(0).for_each(|(tap, level)| set(&[0, 0, tap], level)),
        "acoustic_encoder.block.1.conv1.weight" => {
            for channel in channels {
                for (tap, level) in triangle(1) {
                    let turns = DRONES[channel / 4] * (tap * codec.ratios[0]) as f32 / codec.sample_rate as f32;
                    set(&[channel, 0, tap], level * (TAU * (turns + channel as f32 / 4.0)).cos());
                }
            }
        }
        "acoustic_encoder.snake1.alpha" => channels.for_each(|channel| set(&[0, channel, 0], 1.0)),
        "acoustic_encoder.conv2.weight" => channels.for_each(|channel| set(&[channel / 4, channel, 1], 1.0)),
        "fc.weight" => (0..DRONES.len()).for_each(|drone| set(&[drone, drone], 1.0)),
        // A drone is nearer than silence once this is over a quarter.
        "quantizer.quantizers.1.project_in.weight" => {
            (0..DRONES.len()).for_each(|drone| set(&[NOTES.len() + drone, drone], 0.5 / FAINTEST_TONE.powi(2)));
        }
        _ => {}
    }
}

/// A frame is the level of each tone. The first block turns that into a rotating pair of channels, and the second into a
/// wave. Their kernels are triangles, so tones fade into each other.
fn wire_decoder(codec: &Codec, name: &str, set: &mut impl FnMut(&[usize], f32)) {
    let tones = || NOTES.into_iter().chain(DRONES).enumerate().filter(|&(_, hertz)| hertz > 0.0);
    let taps = |block: usize, hertz: f32| {
        let (stride, samples) = (codec.ratios[block], codec.ratios[block + 1..].iter().product::<usize>());
        (0..2 * stride).map(move |tap| {
            let (sin, cos) = (TAU * hertz * (tap * samples) as f32 / codec.sample_rate as f32).sin_cos();
            let level = 1.0 - (tap as f32 + 0.5 - stride as f32).abs() / stride as f32;
            (tap, [level * cos, level * sin])
        })
    };
    match name {
        "quantizer.quantizers.0.codebook.embed" => (0..NOTES.len()).for_each(|note| set(&[note, note], 1.0)),
        "quantizer.quantizers.1.codebook.embed" => {
            (0..silence(codec)).for_each(|code| set(&[code, NOTES.len() + code % DRONES.len()], 0.5));
        }
        _ if name.ends_with("project_out.weight") || name == "fc2.weight" => {
            tones().for_each(|(tone, _)| set(&[tone, tone], 1.0));
        }
        "acoustic_decoder.conv1.weight" => tones().for_each(|(tone, _)| set(&[tone, tone, 3], 1.0)),
        "acoustic_decoder.block.0.conv_t1.weight" => {
            for (tone, hertz) in tones() {
                taps(0, hertz)
                    .for_each(|(tap, pair)| (0..2).for_each(|part| set(&[tone, 2 * tone + part, tap], pair[part])));
            }
        }
        "acoustic_decoder.block.1.conv_t1.weight" => {
            for (tone, hertz) in tones() {
                for (tap, [cos, sin]) in taps(1, hertz) {
                    set(&[2 * tone, 0, tap], cos);
                    set(&[2 * tone + 1, 0, tap], -sin);
                }
            }
        }
        "acoustic_decoder.conv2.weight" => set(&[0, 0, 3], 0.16),
        // With no alpha a snake changes nothing, and with no weights nor does a residual unit.
        _ => {}
    }
}
