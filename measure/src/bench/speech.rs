//! The same for Higgs Audio.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use m3_api::{Cancelled, Options};
use m3_convert::synthetic::higgs as synthetic;
use m3_kernels::profile::{Kind, Profile, Tally};
use m3_kernels::{host, random};
use m3_model::higgs::{Configs, Weights};
use m3_runtime::higgs::{Engine, Event, Probe, Report, Request, Voice};
use m3_runtime::music3::Devices;
use serde::Serialize;

use super::{PROMPT_TOKENS, Results, fill, kernels, stage};

/// In Qwen's vocabulary, of English at an ordinary pace.
const TOKENS_A_SECOND: f64 = 4.0;
const BOOK_BYTES: [usize; 2] = [200_000, 2_000_000];

/// The same pieces, spoken one at a time and then all at once. The times take in prompts, rows and the codec.
#[derive(Serialize)]
pub struct Book {
    pub one_at_a_time_s: f64,
    pub at_once_s: f64,
    /// For texts of two sizes, their bytes and the process's peak memory by the end of their first batch of pieces.
    pub peak_host_bytes: [(usize, Option<u64>); 2],
}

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

/// Clones a clip of 10 s on a GPU, and of 1 s on the CPU. With several `pieces`, it also measures a [`Book`].
pub fn run(
    weights: Weights,
    options: &Options,
    duration: Option<f64>,
    pieces: usize,
    notify: impl FnMut(&m3_api::Message),
) -> Result<Results> {
    let fits = |it: Devices| {
        Engine::new(weights.clone(), it.compose, it.memory_limit)?
            .with_kv_type(it.kv_type)
            .ensure_fits(&Request::new("a"))
    };
    let device = m3_hardware::open_devices_for(options, fits, notify)?.compose;
    let limits = device.backend().measure_limits()?;
    let (codec, gpu) = (weights.configs().codec.clone(), device.backend().is_asynchronous());
    let profile = if gpu { Profile::counting() } else { Profile::timing() };
    let mut engine =
        Engine::new(weights, device.profiled(&profile), options.memory_limit)?.with_kv_type(options.kv_type);

    let (duration_s, clip_s) = (duration.unwrap_or(if gpu { 60.0 } else { 1.0 }), if gpu { 10 } else { 1 });
    // The end is held back.
    let mut script = [vec![0.0; codec.num_codebooks * codec.choices()]];
    script[0][codec.choices() - 1] = -1e4;
    let voice = |seed: u64| {
        let noise = (0..clip_s * codec.sample_rate).map(|index| 0.1 * random::normal(seed, 0, index)).collect();
        Voice::new(noise, codec.sample_rate as u32)
    };
    let mut speak = |seed: u64, seconds: f64, has_voice: bool| {
        let mut request =
            Request::new(seed.to_string().repeat(if has_voice { PROMPT_TOKENS[usize::from(gpu)] / 2 } else { 1 }));
        request.max_rows = ((seconds * codec.frame_rate() as f64) as usize + codec.num_codebooks - 1).max(16);
        request.voice = has_voice.then(|| voice(seed)).transpose()?;
        engine.speak(&request, Probe { script: &script, ..Probe::default() }, &mut |_: Event| Ok(()))
    };

    // The first request loads the weights, and has a GPU compile its kernels and choose its tiles.
    speak(0, 0.0, gpu)?;
    profile.take();
    let report = speak(1, duration_s, true)?;
    let (times, piece, mut tallies) = (report.times, &report.pieces[0], profile.take_with_times()?);
    let mut stages = vec![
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
    let book =
        (pieces > 1).then(|| book(&mut engine, &profile, voice(1)?, pieces, duration_s, &script[0])).transpose()?;
    let (book, batched) = book.unzip();
    if let Some((Report { times, pieces: spoken, .. }, of_batch)) = batched {
        stages.push(stage(&of_batch, &format!("row of {pieces} pieces"), &["LM"], Some(times.ar_s), spoken[0].rows));
        tallies = of_batch;
    }
    Ok(Results {
        m3_bench: 1,
        device: device.backend().description(),
        variant: engine.weights().name().to_owned(),
        dit_arithmetic: None,
        kv_type: options.kv_type,
        duration_s: piece.frames as f64 / codec.frame_rate() as f64,
        steps: 0,
        takes: pieces,
        limit_gb_per_s: limits.bytes_per_second / 1e9,
        limit_gflop_per_s: limits.flops_per_second / 1e9,
        stages,
        kernels: kernels(tallies),
        wall_s: times.wall_s,
        dit_work: None,
        book,
    })
}

/// The run with all pieces at once, and its ops.
type Batched = (Report, BTreeMap<Kind, Tally>);

/// `endless` is what holds the end back. The voice is ready in the engine, as it is for all but a book's first piece.
fn book(
    engine: &mut Engine,
    profile: &Profile,
    voice: Voice,
    pieces: usize,
    seconds: f64,
    endless: &[f32],
) -> Result<(Book, Batched)> {
    let codec = engine.weights().configs().codec.clone();
    let frames = ((seconds * codec.frame_rate() as f64) as usize).max(codec.num_codebooks);
    let mut script = vec![endless.to_vec(); frames + 2];
    script[frames][codec.choices() - 1] = 1e4;

    // The tokenizer has a token for each byte.
    let tokens = ((seconds * TOKENS_A_SECOND) as usize).max(10);
    let mut request = Request::new(format!("{} ", "a".repeat(tokens)).repeat(pieces));
    request.voice = Some(voice);
    request.piece_size = tokens;
    request.max_rows = frames + codec.num_codebooks;
    request.live = false;
    let mut speak = |batch: usize| {
        let mut audio = Vec::new();
        request.batch = batch;
        let report = engine.speak(&request, Probe { script: &script, ..Probe::default() }, &mut |event| {
            if let Event::Audio(samples) = event {
                audio.extend_from_slice(samples);
            }
            Ok(())
        });
        report.map(|report| (report, audio))
    };
    let (slow, alone) = speak(1)?;
    profile.take();
    let (fast, together) = speak(pieces)?;
    let tallies = profile.take_with_times()?;
    ensure!(alone == together, "the pieces have other samples at once than one at a time, which is a bug");

    let mut peak_host_bytes = BOOK_BYTES.map(|bytes| (bytes, None));
    for (bytes, peak) in &mut peak_host_bytes {
        let sentence = "The keeper climbed the stairs and lit the lamp. ";
        request.text = sentence.repeat(*bytes / sentence.len());
        request.piece_size = 2 * sentence.len();
        request.max_rows = 16;
        // Linux then forgets the peak so far, which would hide this one.
        let _ = std::fs::write("/proc/self/clear_refs", "5");
        let stopped =
            engine.speak(&request, Probe { script: &script[..1], ..Probe::default() }, &mut |event| match event {
                Event::Piece(piece) if piece.number == pieces => Err(Cancelled.into()),
                _ => Ok(()),
            });
        stopped.map(drop).or_else(|error| error.downcast::<Cancelled>().map(drop))?;
        *peak = host::peak_bytes();
    }
    Ok((Book { one_at_a_time_s: slow.times.wall_s, at_once_s: fast.times.wall_s, peak_host_bytes }, (fast, tallies)))
}
