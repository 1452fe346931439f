//! From the output options to open files, checked before the slow part starts.

use std::fs;
use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_model::files::check_writable;

use super::args::Song;
use super::{misuse, usage};
use crate::audio::{Container, Format, Signal};
use crate::{Recipe, SongFiles};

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
    let (text, inspect) = (&args.text, &args.inspect);
    let has_text =
        text.caption.is_some() || text.lyrics.is_some() || text.caption_file.is_some() || text.lyrics_file.is_some();
    if has_text || text.instrumental || inspect.dry_run || inspect.print_prompt || inspect.metrics.is_some() {
        return Err(usage(
            "--out NAME.lrc times the recipe's own words; leave out any text, --dry-run, --print-prompt and --metrics",
        ));
    }
    all_differ([out].into_iter(), args.editing.recipe().into_iter())?;
    check_writable(out).map(|()| Some(out))
}

/// The format that the options ask for. A recipe's is the default where it can be.
pub fn format(args: &Song, takes: usize, recipe: Option<&Recipe>) -> Result<Format> {
    let output = &args.output;
    let is_stream = output.out.as_deref().is_some_and(is_stream);
    if output.out.is_some() && takes > 1 {
        return Err(usage("--out names one file; for several --takes, use --out-dir"));
    }
    if is_stream {
        args.finishing.check_for_stream()?;
    }
    let mut format = args.finishing.format(Format::default());
    let is_written = !(args.inspect.dry_run || args.inspect.print_prompt);
    let kind = |out| match is_written {
        true => container(out),
        false if is_stream => Ok(Container::Wav),
        false => Container::of(out).map_err(misuse),
    };
    format.container = output.out.as_deref().map(kind).transpose()?.or(output.format).unwrap_or_default();
    format.samples = output.sample_format;
    format = recipe.map_or(format, |recipe| recipe.complete(format));
    format.validate().map_err(misuse)?;
    if is_stream {
        (format.normalize, format.loudness, format.true_peak) = (None, None, None);
    }
    Ok(format)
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
pub fn open(args: &Song, takes: usize, format: Format, signal: Signal) -> Result<Vec<SongFiles>> {
    let extension = format.container.extension();
    let name = |number| if number == 1 { format!("song.{extension}") } else { format!("song-{number}.{extension}") };
    let spares_lyrics = |audio: &PathBuf| !(args.output.lrc && audio.with_extension("lrc").exists());
    let songs = (1u32..).map(|number| name(number).into()).filter(spares_lyrics);
    let files = match (&args.output.out, &args.output.out_dir) {
        (Some(path), _) if is_stream(path) => vec![SongFiles::stream(stdout(), songs, format, signal)?],
        (Some(path), _) => vec![SongFiles::create(path, format, signal)?],
        (None, None) if takes == 1 => vec![SongFiles::create_unused(songs, format, signal)?],
        (None, folder) => {
            let folder = folder.clone().unwrap_or_default();
            fs::create_dir_all(&folder).with_context(|| format!("cannot create --out-dir {}", folder.display()))?;
            let names =
                || (1u32..).map(|number| folder.join(format!("take_{number:02}.{extension}"))).filter(spares_lyrics);
            (0..takes).map(|_| SongFiles::create_unused(names(), format, signal)).collect::<Result<_>>()?
        }
    };
    let lyrics = Vec::from_iter(files.iter().filter(|_| args.output.lrc).map(SongFiles::lrc_path));
    lyrics.iter().try_for_each(|path| check_writable(path))?;
    let reports = [&args.inspect.metrics, &args.inspect.trace].into_iter().flatten().map(PathBuf::as_path);
    reports.clone().try_for_each(check_writable)?;

    let (text, songs) =
        (&args.text, files.iter().flat_map(|files| files.audio_path().into_iter().chain([files.recipe_path()])));
    let inputs =
        [&text.caption_file, &text.lyrics_file, &args.inspect.force, &args.finishing.cover].into_iter().flatten();
    // A song may replace the recipe that it comes from, but a report may not.
    all_differ(songs.chain(lyrics.iter().map(PathBuf::as_path)).chain(reports.clone()), inputs)?;
    all_differ(reports, args.editing.recipe().into_iter())?;
    Ok(files)
}

pub fn all_differ<'a>(
    outputs: impl Iterator<Item = &'a Path>,
    inputs: impl Iterator<Item = &'a PathBuf>,
) -> Result<()> {
    let resolve = |path: &Path| {
        let in_folder = || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.into())
    };
    let mut seen: Vec<PathBuf> = inputs.map(|path| resolve(path)).collect();
    for path in outputs {
        if seen.contains(&resolve(path)) {
            return Err(usage(format!(
                "{} would be written over another of this run's files; rename one",
                path.display()
            )));
        }
        seen.push(resolve(path));
    }
    Ok(())
}
