//! The main command: options in, songs out, and an account of it on standard error.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use m3::internal::demo;
use m3::internal::terminal::{note, say, show_loading};
use m3::{
    Backend, DitArithmetic, Event, Field, Kind, Model, Overrides, Recipe, Report, Request, SongFiles, Start, StopReason,
};
use serde_json::json;

use crate::args::Song;
use crate::interrupt::{catch_interrupts, stop_if_interrupted};
use crate::progress::Progress;
use crate::{destinations, inspect, metrics, misuse, print, text, usage};

const DEMO_CAPTION: &str = "A music box, slow, in a major key";

pub fn run(args: &Song) -> Result<()> {
    let started = Instant::now();
    let recipe = args.text.replay.as_ref().or(args.text.resume.as_ref()).map(Recipe::read).transpose()?;
    let request = request(args, recipe.as_ref())?;
    let format = destinations::format(args, request.takes, recipe.as_ref())?;
    let probes = inspect::Probes::read(&args.inspect, &request)?;

    let mut options = args.hardware.options(&args.model.variant);
    options.preferred_variant = recipe.as_ref().map(|recipe| recipe.variant.clone());
    options.precision = args.hardware.precision.or(recipe.as_ref().map(Recipe::arithmetic)).unwrap_or_default();
    options.no_download = args.inspect.dry_run || args.inspect.print_prompt;
    if args.inspect.print_prompt {
        // The text needs no GPU, and should not wait for its self-test.
        (options.backend, options.device, options.flow_device) = (Backend::Cpu, None, None);
    } else if !args.inspect.dry_run {
        destinations::check(args)?;
    }
    let (name, _demo) = args.model.name()?;
    let dir = Model::locate(&name, &mut options, show_loading())?;
    if args.inspect.print_prompt {
        let prompt = Model::load(dir, &options)?.prompt(&request)?;
        prompt.messages.iter().for_each(note);
        return print(format_args!("{}\n\n{} tokens", prompt.text, prompt.ids[0].len()));
    }
    catch_interrupts();
    let mut model = Model::load_for(dir, &options, &request, note)?;
    if let Some(recipe) = recipe.as_ref().filter(|recipe| !model.made(recipe)) {
        let variant = &recipe.variant;
        say(format_args!("note: the recipe was made with other weights (variant {variant}), so the sound will differ"));
    } else if let Some(other) = recipe.as_ref().map(|recipe| &recipe.backend).filter(|it| *it != model.backend()) {
        say(format_args!("note: the recipe was made with --backend {other}, so the samples will differ slightly"));
    }
    let keeps_int8 = args.hardware.dit_arithmetic.is_none() && request.dit_arithmetic == Some(DitArithmetic::Int8);
    if keeps_int8 && recipe.as_ref().is_some_and(|it| it.arithmetic() != options.precision || !model.made(it)) {
        say("note: the DiT multiplies in int8, as the recipe says; --dit-arithmetic stored is more accurate");
    }
    say(format_args!("variant {} on {}", model.variant(), model.device()));
    if args.inspect.dry_run {
        return print(model.plan(&request)?).and_then(|()| model.ensure_fits(&request));
    }

    let mut files = destinations::open(args, request.takes, format, model.signal())?;
    if let Some((path, recipe)) = args.text.replay.as_deref().zip(recipe.as_ref()) {
        files[0].expect(recipe, Some(path));
    }
    say(if args.model.demo { demo::NOTICE } else { m3::serve::SONG_LICENCE });
    match request.takes as u64 {
        1 => say(format_args!("seed {}", request.seed)),
        takes => say(format_args!("seeds {} to {}", request.seed, request.seed.wrapping_add(takes - 1))),
    }

    let opening = started.elapsed();
    let verify = format!("m3-convert verify \"{}\" --variant {}", name.display(), model.variant());
    let report = generate(&mut model, &request, &probes, &mut files, &verify);
    let report = report.inspect_err(|_| files.iter().flat_map(SongFiles::remains).for_each(|notice| note(&notice)))?;
    if let Some(path) = &args.inspect.metrics {
        let describe = |m3::Song { recipe, samples, .. }: &m3::Song| json!({"seed": recipe.seed, "frames": recipe.frames(), "samples": samples, "stop_reason": recipe.stop_reason});
        let Recipe { backend, variant, precision, dit_arithmetic, kv_type, .. } = &report.songs[0].recipe;
        let takes = Vec::from_iter(report.songs.iter().map(describe));
        let run = json!({
            "backend": backend, "variant": variant, "precision": precision, "dit_arithmetic": dit_arithmetic,
            "kv_type": kv_type, "takes": takes
        });
        // The top level describes the first take.
        metrics::write(
            path,
            [run, describe(&report.songs[0]), json!(report.times)],
            report.peak_device_bytes,
            started,
            opening,
        )?;
    }
    say(format_args!("done in {:.1} s", started.elapsed().as_secs_f64()));
    files.iter().filter_map(SongFiles::audio_path).try_for_each(|path| print(path.display()))
}

fn request(args: &Song, recipe: Option<&Recipe>) -> Result<Request> {
    let Song { text: given, composing, rendering, .. } = args;
    if [&given.caption_file, &given.lyrics_file].iter().all(|path| path.as_deref() == Some(Path::new("-"))) {
        return Err(usage("only one of --caption-file and --lyrics-file can be standard input"));
    }
    let mut overrides = Overrides::default();
    overrides.caption = text::given("--caption", &given.caption, &given.caption_file)?;
    overrides.lyrics = text::given("--lyrics", &given.lyrics, &given.lyrics_file)?;
    overrides.instrumental = given.instrumental;
    overrides.duration = composing.duration;
    overrides.min_duration = composing.min_duration;
    overrides.seed = composing.seed;
    overrides.takes = composing.takes;
    overrides.prefix_frames = composing.prefix_frames;
    overrides.ar_guidance = composing.ar_guidance;
    overrides.top_k = composing.top_k;
    overrides.preset = rendering.preset;
    overrides.steps = rendering.steps;
    overrides.shift = rendering.shift;
    overrides.guidance = rendering.guidance;
    overrides.uncond_interval = rendering.uncond_interval;
    overrides.hop_frames = rendering.hop_frames;
    overrides.noise_seed = rendering.noise_seed;
    overrides.dit_arithmetic = args.hardware.dit_arithmetic;
    overrides.kv_type = args.hardware.kv_type;

    let has_text = overrides.caption.is_some() || overrides.lyrics.is_some() || overrides.instrumental;
    let start = match recipe {
        Some(recipe) if given.replay.is_some() => Start::Replay(recipe),
        Some(recipe) => Start::Continue(recipe),
        None => {
            // Only the demo may leave the text out.
            overrides.caption.get_or_insert(DEMO_CAPTION.into());
            overrides.instrumental = overrides.lyrics.is_none();
            Start::Afresh
        }
    };
    // A song takes too long for this to be found out by ear.
    if given.replay.is_some() && (has_text || overrides.ar_guidance.is_some() || overrides.top_k.is_some()) {
        say(
            "note: --replay keeps the recipe's codes, whatever the text, --ar-guidance and --top-k; to draw new ones, \
             use --continue with --prefix-frames",
        );
    }
    overrides.request(start).map_err(misuse)
}

fn generate(
    model: &mut Model,
    request: &Request,
    probes: &inspect::Probes,
    files: &mut [SongFiles],
    verify: &str,
) -> Result<Report> {
    let mut progress = Progress::default();
    let sample_rate = f64::from(model.sample_rate());
    probes.generate(model, request, |event| {
        match event {
            Event::Message(notice) => progress.tell("note", notice),
            Event::Progress { stage, done, total } => {
                stop_if_interrupted()?;
                progress.update(stage, done, total);
            }
            Event::Recipe { take, recipe } => files[take].save(recipe)?,
            Event::Audio { take, samples } => files[take].write(samples)?,
            Event::Finished { take, song } => {
                let notices = files[take].finish(&song.recipe)?;
                let name = files[take].audio_path().unwrap_or(Path::new("the stream")).display();
                let why = match (song.recipe.stop_reason, request.settings.duration) {
                    (Some(StopReason::End), _) => "the model ended the song",
                    _ if probes.is_forced() => "the trace ended there, so it fades out",
                    (_, Some(_)) => "--duration cut the song, so it fades out",
                    (_, None) => "the limit of 360 s cut the song, so it fades out",
                };
                let (seconds, recipe) = (song.samples as f64 / sample_rate, files[take].recipe_path().display());
                progress.say(format_args!("{name}: {seconds:.1} s; {why}; recipe in {recipe}"));
                for notice in notices {
                    match notice.kind() {
                        Kind::Mismatch => {
                            progress.say(format_args!("warning: {}:\n  {verify}", notice.worded(Field::as_flag)))
                        }
                        _ => progress.tell("note", &notice),
                    }
                }
                song.messages.iter().for_each(|warning| progress.tell(&format!("warning: {name}"), warning));
            }
            _ => {}
        }
        Ok(())
    })
}
