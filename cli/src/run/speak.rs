//! `m3-run speak`: text in, speech out.

mod args;

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use m3_api::order::{Content, SpeechOrder, Work};
use m3_api::session::{Event, Loaded, Located, ModelName, Summary};
use m3_api::speech::{CONSENT, Recipe, Request, Speaker, SubtitleFormat, Voice, Voices};
use m3_api::{Destination, Family, Job, Order, Session, TakeFiles, demo};
use m3_files::{check_writable, list};

pub use self::args::Args;
use super::destinations::{all_differ, container, is_stream, numbered};
use super::progress::Progress;
use super::{metrics, misuse, print, text, usage};
use crate::interrupt::{catch_interrupts, stop_if_interrupted};
use crate::terminal::{inform, note, say, show_loading, tell, warn};

const DEMO_TEXT: &str = "This is only a toy. It hums for as long as these words would take to say.";

impl Args {
    fn out(&self) -> Result<PathBuf> {
        match (&self.out, &self.replay) {
            (Some(out), _) => Ok(out.clone()),
            (None, Some(recipe)) => Some(recipe.with_extension(""))
                .filter(|audio| Recipe::path_for(audio) == *recipe && container(audio).is_ok())
                .ok_or_else(|| {
                    usage("the recipe's name is not that of an audio file with .jsonl after it; give --out")
                }),
            (None, None) => Ok(Destination::unused(Family::Higgs, numbered("speech", "wav"))?.audio().into()),
        }
    }

    fn has_text(&self) -> bool {
        self.text.is_some() || self.text_file.is_some()
    }

    /// The order that the options make by themselves, or one that goes on from `replay`.
    fn order(&self, replay: Option<Recipe>, out: &Path) -> Result<Order> {
        let mut speech = SpeechOrder { overrides: self.overrides.0.clone(), ..SpeechOrder::default() };
        let overrides = &mut speech.overrides;
        let read =
            |path: &PathBuf| Voice::read(path).with_context(|| format!("cannot use --voice-ref {}", path.display()));
        overrides.reference_text = text::given("reference-text", overrides.reference_text.take(), None)?;
        speech.voices = self.voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
        speech.clip = self.voice_ref.as_ref().map(read).transpose()?;
        if let Some(recipe) = &replay {
            // With a text, the options only say which recipe is meant.
            overrides.piece_size = None;
            if self.has_text() && !recipe.lacks_own_voice() {
                (overrides.voice, overrides.reference_text, speech.clip) = Default::default();
            }
            speech.redo = self.redo.clone();
        } else {
            overrides.text =
                text::given("text", self.text.clone(), self.text_file.as_deref())?.unwrap_or(DEMO_TEXT.into());
        }
        speech.replay = replay;
        let mut file = self.finishing.read(is_stream(out))?;
        file.format = Some(container(out)?);
        Ok(Order { content: Content::Speech(speech), weights: Default::default(), file })
    }

    /// Finds now what would keep the outputs from being written later.
    fn check_outputs(&self, out: &Path, subtitles: Option<&Path>) -> Result<()> {
        let saved = Recipe::path_for(out);
        let inputs = [&self.voice_ref, &self.text_file, &self.finishing.cover].into_iter().flatten();
        let reports = self.metrics.as_deref().into_iter().chain(subtitles);
        all_differ(reports.clone().chain([out, &saved]).filter(|path| !is_stream(path)), inputs)?;
        all_differ(reports.clone(), self.replay.iter())?;
        let clips = self.voices.iter().flat_map(|folder| list(folder).unwrap_or_default());
        all_differ([out].into_iter(), Vec::from_iter(clips).iter())?;
        reports.clone().try_for_each(check_writable)?;
        subtitles.map(SubtitleFormat::of).transpose().map(drop).map_err(misuse)
    }
}

fn request(job: &Job) -> &Request {
    let Work::Speech(request) = &job.work else { unreachable!("the order is for speech") };
    request
}

/// The recipe beside `out`, if this same command began it, and it is unfinished or the user has worked on it since.
fn earlier_work(speaker: &Speaker, job: &Job, out: &Path, overwrite: bool) -> Result<Option<Recipe>> {
    let is_open = |recipe: &Recipe| {
        (job.has_drawn_seed || request(job).seed == recipe.seed())
            && (!recipe.is_finished() || !overwrite && recipe.is_revised(request(job)))
    };
    let Some(recipe) = Recipe::read(Destination::recipe_of(Family::Higgs, out)).ok().filter(is_open) else {
        return Ok(None);
    };
    Ok((speaker.likeness(&recipe, request(job))? == (true, true)).then_some(recipe))
}

pub fn run(args: &Args) -> Result<()> {
    let started = Instant::now();
    let out = args.out()?;
    // `--redo` alone means the recipe of `--out`.
    let source = args.replay.clone().or((!args.redo.is_empty()).then(|| Destination::recipe_of(Family::Higgs, &out)));
    let recipe = source.as_ref().map(Recipe::read).transpose()?;
    let own_subtitles = recipe
        .as_ref()
        .filter(|recipe| recipe.is_at(&Destination::recipe_of(Family::Higgs, &out)))
        .and_then(Recipe::subtitles);
    let subtitles = args.subtitles.clone().or(own_subtitles);
    args.check_outputs(&out, subtitles.as_deref())?;
    let load = args.model.load_options(&args.hardware);
    let mut job = args.order(recipe.clone(), &out)?.resolve(&load).map_err(misuse)?;

    let hub = job.hub();
    let name = match args.model.name_or(hub.as_deref()) {
        ModelName::Default if recipe.as_ref().is_some_and(|it| it.variant() == demo::SPEECH_VARIANT) => ModelName::Demo,
        name => name,
    };
    let located = Located::find(name, Some(Family::Higgs), &job.options, show_loading())?;
    let package = located.fetch(&load, &mut job.options, show_loading())?;
    catch_interrupts();
    let mut session = Session::open_for(package, &job, note)?;
    let Some(Loaded::Speech(speaker)) = session.loaded() else { unreachable!("the package is of speech") };
    let pieces = speaker.prompter().pieces_to_say(request(&job)).map_err(misuse)?;
    if let Some((recipe, path)) = recipe.as_ref().zip(source).filter(|_| args.has_text())
        && speaker.likeness(recipe, request(&args.order(None, &out)?.resolve(&load).map_err(misuse)?))? != (true, true)
    {
        let other = "was made from another text, voice or model; to redo its pieces, give it to --replay";
        return Err(usage(format!("{} {other}", path.display())));
    }
    inform(format_args!("variant {} on {}", speaker.variant(), speaker.device()));
    match speaker.toy_notice() {
        Some(notice) => say(notice),
        None => inform(m3_api::licence(Family::Higgs)),
    }
    if args.voice_ref.is_some() || args.voices.is_some() {
        inform(CONSENT);
    }

    let destination =
        (!is_stream(&out)).then(|| Destination::new(Family::Higgs, &out, args.finishing.overwrite)).transpose()?;
    if recipe.is_none()
        && destination.is_some()
        && let Some(recipe) = earlier_work(speaker, &job, &out, args.finishing.overwrite)?
    {
        inform(format_args!("going on from {} of {} pieces that were saved", recipe.saved_pieces(), recipe.pieces()));
        job.take_up(&recipe);
    }
    if let Work::Speech(request) = &mut job.work {
        inform(format_args!("seed {}", request.seed));
        request.batch = args.batch;
        request.live = destination.is_none();
    }
    let signal = speaker.signal();
    let mut files = match destination {
        None => TakeFiles::stream(stdout(), None, &job, signal)?,
        Some(destination) => {
            TakeFiles::check_length(&job, signal, request(&job).likely_seconds(&pieces)).iter().for_each(warn);
            TakeFiles::create(destination, &job, signal)?
        }
    };
    subtitles.map_or(Ok(()), |path| files.set_subtitles(&path))?;
    drop(pieces);
    let opening = started.elapsed();
    let summary = speak(&mut session, &job, files)?;

    if let Some(path) = &args.metrics {
        metrics::write(path, &session, &summary, started, opening)?;
    }
    let seconds = summary.takes[0].samples as f64 / f64::from(signal.sample_rate);
    inform(format_args!("{seconds:.1} s of speech in {:.1} s", started.elapsed().as_secs_f64()));
    if is_stream(&out) { Ok(()) } else { print(out.display()) }
}

fn speak(session: &mut Session, job: &Job, mut files: TakeFiles) -> Result<Summary> {
    let mut progress = Progress::default();
    let outcome = session.run(job, |event| {
        match event {
            Event::Notice(notice) => progress.aside(|| tell(notice)),
            Event::Progress(now) => return stop_if_interrupted().map(|()| progress.update(now)),
            Event::Take(_, part) => files.write(part)?.iter().for_each(|notice| progress.aside(|| tell(notice))),
        }
        Ok(())
    });
    drop(progress);
    outcome.inspect_err(|_| files.remains().iter().for_each(note))
}
