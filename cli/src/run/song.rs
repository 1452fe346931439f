//! The main command: options in, songs out, and an account of it on standard error.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use m3_api::order::json::Fault;
use m3_api::order::{Content, SongOrder, Source, Work};
use m3_api::session::{Event, Loaded, Located, Package, Part, Take};
use m3_api::{
    Backend, Destination, Family, Field, Job, Kind, Message, Model, Order, Recipe, Request, Session, TakeFiles,
};
use m3_measure::Probes;

use super::args::Song;
use super::progress::Progress;
use super::{bench, destinations, metrics, misuse, preview, print, text, usage};
use crate::interrupt::{catch_interrupts, stop_if_interrupted};
use crate::terminal::{inform, note, say, show_loading};

const DEMO_CAPTION: &str = "A music box, slow, in a major key";
const UNVERIFIED: &str = "the lyrics' timing is unverified on the real model; check it by ear";
const UNHEARD: &str = "a replaced span's seams have not been heard on the real model; listen at both ends";

pub fn run(args: &Song) -> Result<()> {
    let started = Instant::now();
    let inspect = &args.inspect;
    let lyrics_alone = destinations::lyrics_alone(args)?;
    let mut order = order(args)?;
    order.file.format = lyrics_alone.is_none().then(|| destinations::container_of_song(args)).transpose()?;
    let mut load = args.model.load_options(&args.hardware);
    load.no_download = inspect.dry_run || inspect.print_prompt;
    if inspect.print_prompt {
        // The text needs no GPU, and should not wait for its self-test.
        (load.backend, load.device, load.flow_device) = (Some(Backend::Cpu), None, None);
    }
    if let (Content::Song(song), false) = (&order.content, load.no_download) {
        // The order would fetch them too, but could show no progress.
        song.overrides.lora.iter().flatten().try_for_each(|adapter| adapter.fetch(show_loading()))?;
    }
    let mut job = order.resolve(&load).map_err(|error| if error.is::<Fault>() { error } else { misuse(error) })?;
    let Work::Song(request) = job.work.clone() else { unreachable!("the order is for a song") };
    if request.takes > 1 && (inspect.force.is_some() || inspect.trace.is_some()) {
        return Err(usage("--force and --trace work on one take; leave out --takes"));
    }
    let probes = Probes::read(inspect.force.as_deref(), inspect.trace.as_deref(), inspect.profile)?;
    if !load.no_download {
        destinations::check(args)?;
    }

    // So that its folder is removed. Otherwise Ctrl-C ends a download or a question at once, and nothing is left behind.
    if args.model.demo {
        catch_interrupts();
    }
    let hub = job.hub();
    let located =
        Located::find(args.model.name_or(hub.as_deref()), Some(Family::Music3), &job.options, show_loading())?;
    let verify = format!("m3-convert verify \"{}\"", located.name.display());
    // A device is opened before a download and again after it, and says the same each time.
    let mut said = Vec::new();
    let mut note_once = |notice: &Message| {
        if notice.count().is_some() || !said.contains(notice) {
            note(notice);
            said.push(notice.clone());
        }
    };
    let is_previewed = !inspect.print_prompt
        && lyrics_alone.is_none()
        && preview::before_download(&located, &job.options, &request, inspect, &mut note_once)?;
    if is_previewed && inspect.dry_run {
        return Ok(());
    }
    let package = located.fetch(&load, &mut job.options, show_loading())?;
    if inspect.print_prompt {
        let prompt = Model::load(&package.dir, &job.options)?.prompt(&request)?;
        prompt.messages.iter().for_each(note);
        return print(format_args!("{}\n\n{} tokens", prompt.text, prompt.ids[0].len()));
    }
    if let Some((out, Source { recipe, .. })) = lyrics_alone.zip(job.source.as_ref()) {
        return sync_lyrics(&package, &job, recipe.clone(), request, out, args.finishing.overwrite);
    }

    let mut session = Session::open_for(package, &job, note_once)?;
    let Some(Loaded::Songs(model)) = session.loaded() else { unreachable!("the package is of songs") };
    inform(format_args!("variant {} on {}", model.variant(), model.device()));
    if !is_previewed && (inspect.dry_run || inspect.force.is_none()) {
        preview::before_song(model, &request, inspect)?;
    }
    if inspect.dry_run {
        return Ok(());
    }

    catch_interrupts();
    let signal = model.signal();
    let takes = destinations::open(args, &job, signal)?;
    inform(model.toy_notice().unwrap_or(m3_api::licence(Family::Music3)));
    match job.work.seeds()[..] {
        _ if args.editing.replace.is_some() => inform(format_args!("seeds from {}\n{UNHEARD}", request.seed)),
        [first, .., last] => inform(format_args!("seeds {first} to {last}")),
        _ => inform(format_args!("seed {}", request.seed)),
    }
    let verify = format!("{verify} --variant {}", model.variant());
    let mut account = Account {
        args,
        request: &request,
        takes,
        progress: Progress::default(),
        verify,
        sample_rate: signal.sample_rate,
    };
    let opening = started.elapsed();
    let generate = |model: &mut _, request: &_, listener: &mut dyn FnMut(m3_api::Event) -> _| {
        probes.generate(model, request, args.finishing.overwrite, listener)
    };
    let summary = session.run_through(&job, generate, |event| account.hear(event));
    let Account { takes, .. } = { account };
    let summary =
        summary.inspect_err(|_| takes.iter().flat_map(TakeFiles::remains).for_each(|notice| note(&notice)))?;
    if let Some(kernels) = probes.profile() {
        say(bench::table(&kernels, None));
    }
    if let Some(path) = &inspect.metrics {
        metrics::write(path, &session, &summary, started, opening)?;
    }
    inform(format_args!("done in {:.1} s", started.elapsed().as_secs_f64()));
    let mut files = takes.iter().filter_map(TakeFiles::destination).filter(|_| !args.output.is_stream());
    files.try_for_each(|destination| print(destination.audio().display()))
}

fn order(args: &Song) -> Result<Order> {
    let Song { text: given, editing, .. } = args;
    if [&given.caption_file, &given.lyrics_file].iter().all(|path| path.as_deref() == Some(Path::new("-"))) {
        return Err(usage("only one of --caption-file and --lyrics-file can be standard input"));
    }
    let source = editing.source().map(|(edit, path)| Source::read(edit, path)).transpose()?;
    let mut overrides = args.overrides.0.clone();
    overrides.caption = text::given("caption", overrides.caption, given.caption_file.as_deref())?;
    overrides.lyrics = text::given("lyrics", overrides.lyrics, given.lyrics_file.as_deref())?;
    overrides.lora = overrides.lora.or(args.no_lora.then(Vec::new));
    if source.is_none() {
        // Only the demo may leave the text out.
        overrides.caption.get_or_insert(DEMO_CAPTION.into());
        overrides.instrumental = overrides.lyrics.is_none();
    }
    let file = args.finishing.read(args.output.is_stream())?;
    let content = Content::Song(SongOrder { overrides, source, offered_adapters: None });
    Ok(Order { content, weights: Default::default(), file })
}

fn sync_lyrics(
    package: &Package,
    job: &Job,
    mut recipe: Recipe,
    request: Request,
    out: &Path,
    overwrite: bool,
) -> Result<()> {
    let mut model = Model::load_for(&package.dir, &job.options, &request, note)?;
    recipe.adapters = request.adapters;
    let mut progress = Progress::default();
    let lyrics = model.sync_lyrics(&recipe, |event| {
        if let m3_api::Event::Progress { stage, done, total } = event {
            progress.count(stage, done, total);
        }
        stop_if_interrupted()
    })?;
    drop(progress);
    Destination::replace(out, lyrics.to_string().as_bytes(), overwrite)?.iter().for_each(note);
    inform(UNVERIFIED);
    print(out.display())
}

/// Writes a song's takes, and tells the user of them.
struct Account<'a> {
    args: &'a Song,
    request: &'a Request,
    takes: Vec<TakeFiles>,
    progress: Progress,
    /// The command that checks the weights.
    verify: String,
    sample_rate: u32,
}

impl Account<'_> {
    fn hear(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Notice(notice) => self.progress.aside(|| note(notice)),
            Event::Progress(progress) => {
                stop_if_interrupted()?;
                self.progress.update(progress);
            }
            Event::Take(number, part) => {
                let notices = self.takes[number].write(part)?;
                if let Part::Finished(take) = part {
                    self.progress.aside(|| self.tell_of(&self.takes[number], take, &notices));
                }
            }
        }
        Ok(())
    }

    fn tell_of(&self, files: &TakeFiles, take: &Take, notices: &[Message]) {
        let args = self.args;
        let Some(destination) = files.destination() else { return };
        let name = if args.output.is_stream() { Path::new("the stream") } else { destination.audio() }.display();
        let recipe = destination.recipe();
        let why = match self.request.settings.duration {
            _ if take.stop_reason == "end" => "the model ended the song",
            _ if args.inspect.force.is_some() => "the trace ended there, so it fades out",
            _ if args.overrides.extend.is_some() && args.overrides.duration.is_none() => {
                "--extend ends there, so it fades out"
            }
            Some(_) => "--duration cut the song, so it fades out",
            None if take.recipe.as_ref().is_some_and(|it| it.settings.duration.is_some()) => {
                "memory cut the song, so it fades out"
            }
            None => "the limit of 360 s cut the song, so it fades out",
        };
        let seconds = take.samples as f64 / f64::from(self.sample_rate);
        inform(format_args!("{name}: {seconds:.1} s; {why}; recipe in {}", recipe.display()));
        if let Some(score) = take.log_likelihood {
            inform(format_args!("{name}: seed {}; what follows the span scores {score:.2} nats a frame", take.seed));
        }
        if take.lrc.is_some() {
            inform(format_args!("{}: {UNVERIFIED}", recipe.with_extension("lrc").display()));
        }
        for notice in notices.iter().chain(&take.warnings) {
            match notice.kind() {
                Kind::Mismatch => say(format_args!("warning: {}:\n  {}", notice.worded(Field::as_flag), self.verify)),
                Kind::Quality => say(format_args!("warning: {name}: {}", notice.worded(Field::as_flag))),
                _ => note(notice),
            }
        }
    }
}
