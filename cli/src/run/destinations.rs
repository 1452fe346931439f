//! From the output options to open files, checked before the slow part starts.

use std::fs;
use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_api::audio::{Container, Signal};
use m3_api::{Destination, Family, Job, TakeFiles};
use m3_files::{check_writable, resolved};

use super::args::Song;
use super::{misuse, usage};

pub fn is_stream(out: &Path) -> bool {
    out == Path::new("-")
}

/// The kind of file that `--out` names. Also finds now, before any download, what would keep it from being written.
pub fn container(out: &Path) -> Result<Container> {
    match is_stream(out) {
        true if stdout().is_terminal() => {
            Err(usage("--out - writes audio to standard output; pipe it to a player, such as `| ffplay -`"))
        }
        true => Ok(Container::Wav),
        false => Container::of(out).map_err(misuse).and_then(|container| check_writable(out).map(|()| container)),
    }
}

/// The file for synced lyrics, if they are all that is wanted.
pub fn lyrics_alone(args: &Song) -> Result<Option<&Path>> {
    let out =
        args.output.out.as_deref().filter(|out| out.extension().is_some_and(|end| end.eq_ignore_ascii_case("lrc")));
    let Some(out) = out else { return Ok(None) };
    if args.editing.replay.is_none() {
        return Err(usage("--out NAME.lrc syncs the lyrics of a finished song; give its recipe with --replay"));
    }
    let Song { text, overrides, inspect, .. } = args;
    let has_text = overrides.caption.is_some()
        || overrides.lyrics.is_some()
        || text.caption_file.is_some()
        || text.lyrics_file.is_some();
    if has_text || overrides.instrumental || inspect.dry_run || inspect.print_prompt || inspect.metrics.is_some() {
        return Err(usage(
            "--out NAME.lrc times the recipe's own words; leave out any text, --dry-run, --print-prompt and --metrics",
        ));
    }
    all_differ([out].into_iter(), args.editing.source().map(|(_, path)| path).into_iter())?;
    check_writable(out).map(|()| Some(out))
}

/// The kind of file that the options ask for.
pub fn container_of_song(args: &Song) -> Result<Container> {
    let Some(out) = &args.output.out else { return Ok(args.output.format.unwrap_or_default()) };
    if args.overrides.takes.is_some_and(|takes| takes > 1) {
        return Err(usage("--out names one file; for several --takes, use --out-dir"));
    }
    match args.inspect.dry_run || args.inspect.print_prompt {
        false => container(out),
        true if is_stream(out) => Ok(Container::Wav),
        true => Container::of(out).map_err(misuse),
    }
}

/// `song.wav`, `song-2.wav`, ...
pub fn numbered(stem: &str, extension: &str) -> impl Iterator<Item = PathBuf> {
    let later = (2u32..).map(move |number| format!("{stem}-{number}.{extension}"));
    [format!("{stem}.{extension}")].into_iter().chain(later).map(PathBuf::from)
}

/// Finds what would keep `--out-dir` from being created. Returns the first of its folders that is missing.
pub fn check_folder(folder: &Path) -> Result<Option<&Path>> {
    let missing = folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.is_dir()).last();
    if let Some(missing) = missing {
        let cannot_create = || format!("cannot create --out-dir {}", folder.display());
        ensure!(!missing.exists(), "{}: {} is a file", cannot_create(), missing.display());
        check_writable(missing).with_context(cannot_create)?;
    }
    Ok(missing)
}

/// Finds, before any download, what would keep the folder or a report from being written. Creates nothing.
pub fn check(args: &Song) -> Result<()> {
    let missing = check_folder(args.output.out_dir.as_deref().unwrap_or(Path::new("")))?;
    let mut reports = [&args.inspect.metrics, &args.inspect.trace].into_iter().flatten();
    reports
        .try_for_each(|path| if missing.is_some_and(|it| path.starts_with(it)) { Ok(()) } else { check_writable(path) })
}

/// Each take's files.
pub fn open(args: &Song, job: &Job, signal: Signal) -> Result<Vec<TakeFiles>> {
    let extension = job.format.container.extension();
    let takes = job.work.seeds().len();
    let out = args.output.out.as_deref();
    let destinations = match (out.filter(|out| !is_stream(out)), &args.output.out_dir) {
        (Some(path), _) => vec![Destination::new(Family::Music3, path, args.finishing.overwrite)?],
        (None, None) if takes == 1 => vec![Destination::unused(Family::Music3, numbered("song", extension))?],
        (None, folder) => {
            let folder = folder.clone().unwrap_or_default();
            fs::create_dir_all(&folder).with_context(|| format!("cannot create --out-dir {}", folder.display()))?;
            let names = || (1u32..).map(|number| folder.join(format!("take_{number:02}.{extension}")));
            (0..takes).map(|_| Destination::unused(Family::Music3, names())).collect::<Result<_>>()?
        }
    };
    let songs = Vec::from_iter(destinations.iter().flat_map(|destination| TakeFiles::names(job, destination.audio())));
    let reports = [&args.inspect.metrics, &args.inspect.trace].into_iter().flatten().map(PathBuf::as_path);
    let outputs = songs.iter().map(PathBuf::as_path).chain(reports.clone());
    outputs.clone().try_for_each(check_writable)?;
    let inputs = [&args.text.caption_file, &args.text.lyrics_file, &args.inspect.force, &args.finishing.cover];
    all_differ(outputs, inputs.into_iter().flatten())?;
    // A song may replace the recipe that it comes from, but a report may not.
    all_differ(reports, args.editing.source().map(|(_, path)| path).into_iter())?;

    let open = |destination| match args.output.is_stream() {
        true => TakeFiles::stream(stdout(), Some(destination), job, signal),
        false => TakeFiles::create(destination, job, signal),
    };
    destinations.into_iter().map(open).collect()
}

pub fn all_differ<'a>(
    outputs: impl Iterator<Item = &'a Path>,
    inputs: impl Iterator<Item = &'a PathBuf>,
) -> Result<()> {
    let mut seen: Vec<PathBuf> = inputs.map(|path| resolved(path)).collect();
    for path in outputs {
        if seen.contains(&resolved(path)) {
            return Err(usage(format!(
                "{} would be written over another of this run's files; rename one",
                path.display()
            )));
        }
        seen.push(resolved(path));
    }
    Ok(())
}
