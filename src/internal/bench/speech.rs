//! The same for Higgs Audio.

use anyhow::Result;
use m3_convert::synthetic::higgs as synthetic;
use m3_kernels::profile::Profile;
use m3_kernels::random;
use m3_model::higgs::{Configs, Weights};
use m3_runtime::higgs::{Engine, Event, Probe, Request, Voice};
use m3_runtime::music3::Devices;

use super::{PROMPT_TOKENS, Results, fill, kernels, stage};
use crate::Options;

/// The released model's sizes, with a byte-level tokenizer and at most `layers` layers.
pub fn configs(layers: Option<usize>) -> Configs {
    let mut configs = synthetic::released_configs();
    let lm = &mut configs.language_model;
    (lm.vocab_size, lm.num_hidden_layers) = (512, lm.num_hidden_layers.min(layers.unwrap_or(usize::MAX)));
    configs
}

pub fn synthetic_weights(configs: &Configs, spec: &str) -> Result<Weights> {
    Ok(fill(Weights::new(spec, configs.clone(), synthetic::tiny_tokenizer())?, synthetic::tensors(configs, spec)?))
}

/// Clones a clip of 10 s on a GPU, and of 1 s on the CPU.
pub fn run(
    weights: Weights,
    options: &Options,
    duration: Option<f64>,
    notify: impl FnMut(&crate::Message),
) -> Result<Results> {
    let fits = |it: Devices| {
        Engine::new(weights.clone(), it.compose, it.memory_limit)?
            .with_kv_type(it.kv_type)
            .ensure_fits(&Request::new("a"))
    };
    let device = options.open_devices_for(fits, notify)?.compose;
    let limits = device.backend().measure_limits()?;
    let (codec, gpu) = (weights.configs().codec.clone(), device.backend().is_asynchronous());
    let profile = if gpu { Profile::counting() } else { Profile::timing() };
    let mut engine =
        Engine::new(weights, device.profiled(&profile), options.memory_limit)?.with_kv_type(options.kv_type);

    let (duration_s, clip_s) = (duration.unwrap_or(if gpu { 60.0 } else { 1.0 }), if gpu { 10 } else { 1 });
    // The end is held back.
    let mut script = [vec![0.0; codec.num_codebooks * codec.choices()]];
    script[0][codec.choices() - 1] = -1e4;
    let mut speak = |seed: u64, seconds: f64, has_voice: bool| {
        let mut request =
            Request::new(seed.to_string().repeat(if has_voice { PROMPT_TOKENS[usize::from(gpu)] / 2 } else { 1 }));
        request.max_rows = ((seconds * codec.frame_rate() as f64) as usize + codec.num_codebooks - 1).max(16);
        let noise = (0..clip_s * codec.sample_rate).map(|index| 0.1 * random::normal(seed, 0, index)).collect();
        request.voice = has_voice.then(|| Voice::new(noise, codec.sample_rate as u32)).transpose()?;
        engine.speak(&request, Probe { script: &script, ..Probe::default() }, &mut |_: Event| Ok(()))
    };

    // The first request loads the weights, and has a GPU compile its kernels and choose its tiles.
    speak(0, 0.0, gpu)?;
    profile.take();
    let report = speak(1, duration_s, true)?;
    let (times, piece, tallies) = (report.times, &report.pieces[0], profile.take_with_times()?);
    let stages = vec![
        stage(&tallies, "second of a clip", &["encoder"], Some(times.encode_s), clip_s),
        stage(
            &tallies,
            "prompt token",
            &["prompt"],
            Some(times.prefill_s),
            piece.prompt_tokens - piece.kept_tokens - 1,
        ),
        stage(&tallies, "row", &["LM"], Some(times.ar_s), piece.rows),
        stage(&tallies, "codec frame", &["codec"], Some(times.codec_s), piece.frames),
    ];
    Ok(Results {
        m3_bench: 1,
        device: device.backend().description(),
        variant: engine.weights().name().to_owned(),
        dit_arithmetic: None,
        kv_type: options.kv_type,
        duration_s: piece.frames as f64 / codec.frame_rate() as f64,
        steps: 0,
        takes: 1,
        limit_gb_per_s: limits.bytes_per_second / 1e9,
        limit_gflop_per_s: limits.flops_per_second / 1e9,
        stages,
        kernels: kernels(tallies),
        wall_s: times.wall_s,
    })
}
