//! The main command: options in, songs out, and an account of it on standard error.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail};
use m3_model::Family;
use serde_json::json;

use super::args::Song;
use super::interrupt::{catch_interrupts, stop_if_interrupted};
use super::progress::Progress;
use super::{destinations, inspect, metrics, misuse, preview, print, text, usage};
use crate::audio::Tags;
use crate::internal::locate;
use crate::internal::terminal::{inform, note, say, show_loading};
use crate::{
    Backend, DitArithmetic, Event, Field, Kind, Message, Model, Options, Overrides, Recipe, Report, Request, SongFiles,
    Start, StopReason, order,
};

const DEMO_CAPTION: &str = "A music box, slow, in a major key";
const UNVERIFIED: &str = "the lyrics' timing is unverified on the real model; check it by ear";
const UNHEARD: &str = "a replaced span's seams have not been heard on the real model; listen at both ends";

pub fn run(args: &Song) -> Result<()> {
    let started = Instant::now();
    let recipe = args.editing.recipe().map(Recipe::read).transpose()?;
    let start = match &recipe {
        Some(recipe) if args.editing.replay.is_some() => Start::Replay(recipe),
        Some(recipe) if args.editing.replace.is_some() => Start::Replace(recipe),
        Some(recipe) => Start::Continue(recipe),
        None => Start::Afresh,
    };
    let mut request = request(args, start)?;
    for (adapter, path) in request.adapters.iter_mut().zip(args.editing.recipe().into_iter().cycle()) {
        adapter.look_in(m3_model::files::folder_of(path));
    }
    if let Some((out, recipe)) = destinations::lyrics_alone(args)?.zip(recipe.as_ref()) {
        return sync_lyrics(args, recipe.clone(), request, out);
    }
    let format = destinations::format(args, request.takes, recipe.as_ref())?;
    let tags = given_tags(args, start)?;
    let probes = inspect::Probes::read(&args.inspect, &request)?;

    let mut options = options(args, recipe.as_ref());
    options.no_download = args.inspect.dry_run || args.inspect.print_prompt;
    if args.inspect.print_prompt {
        // The text needs no GPU, and should not wait for its self-test.
        (options.backend, options.device, options.flow_device) = (Backend::Cpu, None, None);
    } else if !args.inspect.dry_run {
        destinations::check(args)?;
    }
    let (name, demo) = args.model.name()?;
    // So that its folder is removed. Otherwise Ctrl-C ends a download or a question at once, and nothing is left behind.
    if demo.is_some() {
        catch_interrupts();
    }
    let found = locate::find(&name, Some(Family::Music3), &options, show_loading())?;
    // A device is opened before a download and again after it, and says the same each time.
    let mut said = Vec::new();
    let mut note_once = |notice: &Message| {
        if notice.count().is_some() || !said.contains(notice) {
            note(notice);
            said.push(notice.clone());
        }
    };
    let is_previewed = !args.inspect.print_prompt
        && preview::before_download(&found, &options, &request, &args.inspect, &mut note_once)?;
    if is_previewed && args.inspect.dry_run {
        return Ok(());
    }
    let dir = locate::fetch(found, &mut options, show_loading())?;
    if args.inspect.print_prompt {
        let prompt = Model::load(dir, &options)?.prompt(&request)?;
        prompt.messages.iter().for_each(note);
        return print(format_args!("{}\n\n{} tokens", prompt.text, prompt.ids[0].len()));
    }
    let mut model = Model::load_for(dir, &options, &request, note_once)?;
    recipe.iter().filter_map(|recipe| order::difference(&model, recipe)).for_each(|notice| note(&notice));
    let keeps_int8 = args.hardware.dit_arithmetic.is_none() && request.dit_arithmetic == Some(DitArithmetic::Int8);
    if keeps_int8 && recipe.as_ref().is_some_and(|it| it.arithmetic() != options.precision || !model.made(it)) {
        say("note: the DiT multiplies in int8, as the recipe says; --dit-arithmetic stored is more accurate");
    }
    inform(format_args!("variant {} on {}", model.variant(), model.device()));
    if !is_previewed && (args.inspect.dry_run || !probes.is_forced()) {
        preview::before_song(&model, &request, &args.inspect)?;
    }
    if args.inspect.dry_run {
        return Ok(());
    }

    catch_interrupts();
    let mut files = destinations::open(args, request.takes, format, model.signal())?;
    if let Some((path, recipe)) = args.editing.replay.as_deref().zip(recipe.as_ref()) {
        files[0].expect(recipe, Some(path));
    }
    if let Some(tags) = &tags {
        files.iter_mut().try_for_each(|files| files.tag(tags, &request, recipe.as_ref()))?;
    }
    inform(model.toy_notice().unwrap_or(crate::serve::SONG_LICENCE));
    match request.takes as u64 {
        _ if args.editing.replace.is_some() => inform(format_args!("seeds from {}", request.seed)),
        1 => inform(format_args!("seed {}", request.seed)),
        takes => inform(format_args!("seeds {} to {}", request.seed, request.seed.wrapping_add(takes - 1))),
    }
    args.editing.replace.iter().for_each(|_| inform(UNHEARD));

    let opening = started.elapsed();
    let verify = format!("m3-convert verify \"{}\" --variant {}", name.display(), model.variant());
    let is_extended = args.editing.extend.is_some() && args.composing.duration.is_none();
    let report = generate(&mut model, &request, &probes, &mut files, &verify, is_extended);
    let report = report.inspect_err(|_| files.iter().flat_map(SongFiles::remains).for_each(|notice| note(&notice)))?;
    if let Some(path) = &args.inspect.metrics {
        let describe = |crate::Song { recipe, samples, log_likelihood, .. }: &crate::Song| {
            json!({
                "seed": recipe.seed, "frames": recipe.frames(), "samples": samples, "stop_reason": recipe.stop_reason,
                "log_likelihood": log_likelihood
            })
        };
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
    inform(format_args!("done in {:.1} s", started.elapsed().as_secs_f64()));
    files.iter().filter_map(SongFiles::audio_path).try_for_each(|path| print(path.display()))
}

/// The weights and the precision are by default the recipe's.
fn options(args: &Song, recipe: Option<&Recipe>) -> Options {
    let mut options = args.hardware.options(&args.model.variant);
    options.preferred_variant = recipe.map(|recipe| recipe.variant.clone());
    options.precision = args.hardware.precision.or(recipe.map(Recipe::arithmetic)).unwrap_or_default();
    options
}

fn given_tags(args: &Song, start: Start) -> Result<Option<Tags>> {
    let Some(mut given) = args.finishing.tags()? else { return Ok(None) };
    if let Some((recipe, path)) = start.recipe().zip(args.editing.recipe()) {
        order::inherit_cover(&mut given, recipe, Some(path)).iter().for_each(note);
    }
    Ok(Some(given))
}

fn sync_lyrics(args: &Song, mut recipe: Recipe, request: Request, out: &Path) -> Result<()> {
    let mut options = options(args, Some(&recipe));
    let (name, _demo) = args.model.name()?;
    let mut model = Model::load_for(Model::locate(&name, &mut options, show_loading())?, &options, &request, note)?;
    recipe.adapters = request.adapters;
    let mut progress = Progress::default();
    let lyrics = model.sync_lyrics(&recipe, |event| {
        if let Event::Progress { stage, done, total } = event {
            progress.update(stage, done, total);
        }
        Ok(())
    })?;
    drop(progress);
    m3_quant::atomic::write(out, lyrics.to_string())?;
    inform(UNVERIFIED);
    print(out.display())
}

fn request(args: &Song, start: Start) -> Result<Request> {
    let Song { text: given, editing, adapters, composing, rendering, .. } = args;
    if [&given.caption_file, &given.lyrics_file].iter().all(|path| path.as_deref() == Some(Path::new("-"))) {
        return Err(usage("only one of --caption-file and --lyrics-file can be standard input"));
    }
    let mut overrides = Overrides::default();
    overrides.caption = text::given("--caption", &given.caption, &given.caption_file)?;
    overrides.lyrics = text::given("--lyrics", &given.lyrics, &given.lyrics_file)?;
    overrides.instrumental = given.instrumental;
    overrides.literal_lyrics = given.literal_lyrics;
    overrides.from = editing.from;
    overrides.to = editing.to;
    overrides.extend = editing.extend;
    overrides.candidates = editing.candidates;
    overrides.lora = (adapters.no_lora || !adapters.lora.is_empty()).then(|| adapters.lora.clone());
    overrides.lrc = args.output.lrc;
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
    if start.recipe().is_none() {
        // Only the demo may leave the text out.
        overrides.caption.get_or_insert(DEMO_CAPTION.into());
        overrides.instrumental = overrides.lyrics.is_none();
    }
    // A song takes too long for this to be found out by ear.
    if editing.replay.is_some() && (has_text || overrides.ar_guidance.is_some() || overrides.top_k.is_some()) {
        say(
            "note: --replay keeps the recipe's codes, whatever the text, --ar-guidance and --top-k; to draw new ones, \
             use --replace, or --continue with --from",
        );
    }
    // Before any download.
    if let Some(missing) = adapters.lora.iter().find(|adapter| !adapter.path.exists()) {
        bail!(
            "cannot use --lora {}: there is no such file; a strength follows a colon, as in :0.8",
            missing.path.display()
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
    is_extended: bool,
) -> Result<Report> {
    let mut progress = Progress::default();
    let sample_rate = f64::from(model.sample_rate());
    probes.generate(model, request, |event| {
        match event {
            Event::Message(notice) => progress.tell("note", notice),
            Event::Progress { stage, .. } => {
                stop_if_interrupted()?;
                progress.enter(stage);
            }
            Event::Outlook(outlook) => progress.song(&outlook),
            Event::Recipe { take, recipe } => files[take].save(recipe)?,
            Event::Audio { take, samples } => files[take].write(samples)?,
            Event::Finished { take, song } => {
                let notices = files[take].finish_song(song)?;
                let name = files[take].audio_path().unwrap_or(Path::new("the stream")).display();
                let why = match (song.recipe.stop_reason, request.settings.duration) {
                    (Some(StopReason::End), _) => "the model ended the song",
                    _ if probes.is_forced() => "the trace ended there, so it fades out",
                    _ if is_extended => "--extend ends there, so it fades out",
                    (_, Some(_)) => "--duration cut the song, so it fades out",
                    _ if song.recipe.settings.duration.is_some() => "memory cut the song, so it fades out",
                    (_, None) => "the limit of 360 s cut the song, so it fades out",
                };
                let (seconds, recipe) = (song.samples as f64 / sample_rate, files[take].recipe_path().display());
                progress.inform(format_args!("{name}: {seconds:.1} s; {why}; recipe in {recipe}"));
                if let Some(score) = song.log_likelihood {
                    let seed = song.recipe.seed;
                    progress.inform(format_args!(
                        "{name}: seed {seed}; what follows the span scores {score:.2} nats a frame"
                    ));
                }
                if song.lyrics.is_some() {
                    progress.inform(format_args!("{}: {UNVERIFIED}", files[take].lrc_path().display()));
                }
                for notice in notices {
                    match notice.kind() {
                        Kind::Mismatch => {
                            progress.say(format_args!("warning: {}:\n  {verify}", notice.worded(Field::as_flag)))
                        }
                        Kind::Quality => progress.tell(&format!("warning: {name}"), &notice),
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
