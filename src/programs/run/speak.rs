//! `m3-run speak`: text in, speech out.

mod args;

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use m3_model::files::{check_writable, list};
use serde_json::json;
use tempfile::TempDir;

pub use self::args::Args;
use self::args::{Drawing, Output, Speaking};
use super::args::Model;
use super::destinations::{all_differ, container, is_stream};
use super::interrupt::{catch_interrupts, stop_if_interrupted};
use super::progress::Progress;
use super::{metrics, misuse, print, text, usage};
use crate::audio::{Container, Format};
use crate::internal::demo;
use crate::internal::terminal::{inform, note, say, show_loading, warn};
use crate::serve::{CONSENT, SPEECH_LICENCE};
use crate::speech::{self, Event, Overrides, Recipe, Report, Request, Speaker, SpeechFiles, Voice, Voices};

const DEMO_TEXT: &str = "This is only a toy. It hums for as long as these words would take to say.";
const DEMO_OUT: &str = "speech.wav";

impl Args {
    fn out(&self) -> Result<PathBuf> {
        match (&self.output.out, &self.text.replay) {
            (Some(out), _) => Ok(out.clone()),
            (None, Some(recipe)) => Some(recipe.with_extension(""))
                .filter(|audio| Recipe::path_for(audio) == *recipe && container(audio).is_ok())
                .ok_or_else(|| {
                    usage("the recipe's name is not that of an audio file with .jsonl after it; give --out")
                }),
            (None, None) => {
                let names = (2..).map(|number| DEMO_OUT.replace('.', &format!("-{number}.")));
                let mut names = [DEMO_OUT.into()].into_iter().chain(names).map(PathBuf::from);
                Ok(names.find(|name| name.symlink_metadata().is_err()).expect("the names never run out"))
            }
        }
    }

    /// The one that was asked for. `--redo` alone means that of `--out`.
    fn recipe(&self, out: &Path) -> Result<Option<Recipe>> {
        let beside = (!self.text.redo.is_empty()).then(|| Recipe::path_for(out));
        self.text.replay.clone().or(beside).map(Recipe::read).transpose()
    }

    fn overrides(&self) -> Overrides {
        let mut overrides = Overrides::default();
        overrides.seed = self.drawing.seed;
        overrides.temperature = self.drawing.temperature;
        overrides.top_k = self.drawing.top_k;
        overrides.top_p = self.drawing.top_p;
        overrides.max_rows = self.drawing.max_rows;
        overrides.piece_size = self.drawing.piece_size;
        overrides.speed = self.voice.speed;
        overrides
    }

    fn has_text(&self) -> bool {
        self.text.text.is_some() || self.text.text_file.is_some()
    }

    fn new_request(&self) -> Result<Request> {
        let Speaking { voice, voices, voice_ref, reference_text, .. } = &self.voice;
        let mut overrides = self.overrides();
        overrides.text = text::given("--text", &self.text.text, &self.text.text_file)?.unwrap_or(DEMO_TEXT.into());
        overrides.reference_text = text::given("--reference-text", reference_text, &None)?;
        overrides.voice = voice.clone();
        let read =
            |path: &PathBuf| Voice::read(path).with_context(|| format!("cannot use --voice-ref {}", path.display()));
        let voices = voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
        overrides.request_among(&voices, voice_ref.as_ref().map(read).transpose()?).map_err(misuse)
    }

    fn request_of(&self, recipe: &Recipe) -> Result<Request> {
        let Speaking { voice, voices, voice_ref, .. } = &self.voice;
        if !self.has_text() && (voice.is_some() || voices.is_some() || voice_ref.is_some()) {
            return Err(usage("--redo keeps the recipe's voices; leave out --voice, --voices and --voice-ref"));
        }
        let Drawing { seed, temperature, top_k, top_p, max_rows, .. } = self.drawing;
        let sets_drawing = seed.is_some() || temperature.or(top_p).is_some() || top_k.is_some() || max_rows.is_some();
        if sets_drawing && recipe.is_finished() && self.text.redo.is_empty() {
            say(
                "note: every piece is saved, so the seed and the sampling change nothing; name pieces to draw with --redo",
            );
        }
        let request = recipe.redo(self.text.redo.iter().cloned().flatten());
        request.and_then(|request| self.overrides().apply(request)).map_err(misuse)
    }

    /// Also finds now what would keep the outputs from being written later.
    fn format(&self, out: &Path, subtitles: Option<&Path>, recipe: Option<&Recipe>) -> Result<Format> {
        let Output { metrics, sample_format, .. } = &self.output;
        let saved = Recipe::path_for(out);
        let inputs = [&self.voice.voice_ref, &self.text.text_file, &self.finishing.cover].into_iter().flatten();
        let reports = metrics.as_deref().into_iter().chain(subtitles);
        all_differ(reports.clone().chain([out, &saved]).filter(|path| !is_stream(path)), inputs)?;
        all_differ(reports.clone(), self.text.replay.iter())?;
        let clips = self.voice.voices.iter().flat_map(|folder| list(folder).unwrap_or_default());
        all_differ([out].into_iter(), Vec::from_iter(clips).iter())?;
        reports.clone().try_for_each(check_writable)?;
        subtitles.into_iter().try_for_each(SpeechFiles::check_subtitles).map_err(misuse)?;
        is_stream(out).then(|| self.finishing.check_for_stream()).transpose()?;
        let mut format = self.finishing.format(Format::default());
        format.container = container(out)?;
        // As it was released, this option is ignored for MP3.
        format.samples = sample_format.filter(|_| format.container != Container::Mp3);
        let format = recipe.filter(|_| !is_stream(out)).map_or(format, |recipe| recipe.complete(format));
        format.validate().map_err(misuse).map(|()| format)
    }

    /// A recipe's variant and arithmetic are the defaults. The demo's package lasts as long as its folder is held.
    fn speaker(&self, request: &Request, recipe: Option<&Recipe>) -> Result<(Speaker, Option<TempDir>)> {
        let Model { model, variant, demo } = &self.model;
        let mut options = self.hardware.options(variant);
        if let Some(recipe) = recipe {
            options.preferred_variant = Some(recipe.variant().into());
            options.precision = self.hardware.precision.unwrap_or(recipe.precision());
            options.kv_type = self.hardware.kv_type.unwrap_or(recipe.kv_type());
        }
        let is_demo = *demo || model.is_none() && recipe.is_some_and(|recipe| recipe.variant() == demo::SPEECH_VARIANT);
        let demo = is_demo.then(demo::speech_package).transpose()?;
        let name = demo.as_ref().map(|folder| folder.path().to_owned()).or(model.clone());
        let dir = Speaker::locate(name.unwrap_or_else(speech::default_model_dir), &mut options, show_loading())?;
        catch_interrupts();
        Ok((Speaker::load_for(dir, &options, request, note)?, demo))
    }

    /// The recipe beside `out`, if this same command began it and did not finish.
    fn unfinished(&self, speaker: &Speaker, request: &Request, out: &Path) -> Result<Option<Recipe>> {
        let is_open =
            |recipe: &Recipe| !recipe.is_finished() && self.drawing.seed.is_none_or(|it| it == recipe.replay().seed);
        let Some(recipe) = Recipe::read(Recipe::path_for(out)).ok().filter(is_open) else { return Ok(None) };
        Ok(speaker.began(&recipe, request)?.then_some(recipe))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let started = Instant::now();
    let out = args.out()?;
    let recipe = args.recipe(&out)?;
    let is_in_place = args.text.replay.as_ref().is_none_or(|path| *path == Recipe::path_for(&out));
    let own_subtitles = recipe.as_ref().and_then(Recipe::subtitles).filter(|_| is_in_place);
    let subtitles = args.output.subtitles.clone().or(own_subtitles);
    let format = args.format(&out, subtitles.as_deref(), recipe.as_ref())?;
    let mut request = recipe.as_ref().map_or_else(|| args.new_request(), |recipe| args.request_of(recipe))?;
    let tags = args.finishing.tags()?.map(|given| request.tags(&given, format)).transpose()?.flatten();

    let (mut speaker, _demo) = args.speaker(&request, recipe.as_ref())?;
    let pieces = speaker.prompter().pieces(&request).map_err(misuse)?;
    if pieces.is_empty() {
        return Err(usage("the text has no words; give something to say"));
    }
    if let Some(recipe) = &recipe
        && args.has_text()
        && !speaker.began(recipe, &args.new_request()?)?
    {
        let path = Recipe::path_for(&out);
        return Err(usage(format!(
            "{} was made from another text, voice or model; to redo its pieces, give it to --replay",
            path.display()
        )));
    }
    inform(format_args!("variant {} on {}", speaker.variant(), speaker.device()));
    match speaker.toy_notice() {
        Some(notice) => say(notice),
        None => inform(SPEECH_LICENCE),
    }
    if args.voice.voice_ref.is_some() || args.voice.voices.is_some() {
        inform(CONSENT);
    }
    if recipe.is_none()
        && !is_stream(&out)
        && let Some(recipe) = args.unfinished(&speaker, &request, &out)?
    {
        inform(format_args!("going on from {} of {} pieces that were saved", recipe.saved_pieces(), recipe.pieces()));
        let speed = request.speed;
        request = recipe.replay();
        request.speed = speed;
    }
    inform(format_args!("seed {}", request.seed));
    request.batch = args.drawing.batch;
    request.live = is_stream(&out);

    let mut files = match is_stream(&out) {
        true => SpeechFiles::stream(stdout(), format, speaker.signal())?,
        false => SpeechFiles::create(&out, format, speaker.signal(), &request)?,
    };
    tags.iter().try_for_each(|tags| files.set_tags(tags))?;
    subtitles.iter().try_for_each(|path| files.set_subtitles(path))?;
    SpeechFiles::check_length(&pieces, &request, format, speaker.signal())
        .iter()
        .filter(|_| !is_stream(&out))
        .for_each(warn);
    drop(pieces);
    let opening = started.elapsed();
    let report = speak(&mut speaker, &request, files)?;

    if let Some(path) = &args.output.metrics {
        let run = json!({
            "backend": speaker.backend(),
            "variant": speaker.variant(),
            "seed": request.seed,
            "samples": report.samples,
            "frames": report.pieces.iter().map(|piece| piece.frames).sum::<usize>(),
            "stop_reason": report.stop_reason(),
            "pieces": report.pieces,
        });
        metrics::write(path, [run, json!(report.times)], report.peak_device_bytes, started, opening)?;
    }
    let seconds = report.samples as f64 / f64::from(speaker.sample_rate());
    inform(format_args!("{seconds:.1} s of speech in {:.1} s", started.elapsed().as_secs_f64()));
    if is_stream(&out) { Ok(()) } else { print(out.display()) }
}

fn speak(speaker: &mut Speaker, request: &Request, mut files: SpeechFiles) -> Result<Report> {
    let mut progress = Progress::default();
    let outcome = speaker.speak(request, |event| {
        match event {
            Event::Message(notice) => progress.tell("warning", notice),
            Event::Progress { piece, pieces, rows } => progress.speaking(piece, pieces, rows),
            _ => files.write(&event)?,
        }
        stop_if_interrupted()
    });
    drop(progress);
    let report = outcome.inspect_err(|_| files.remains().iter().for_each(note))?;
    files.finish()?.iter().for_each(warn);
    Ok(report)
}
