//! What `-h` and `--help` say beside the options.

use std::ffi::OsString;

use clap::{Command, CommandFactory};

use super::commands::Cli;

/// The options that `-h` shows.
const ESSENTIAL: &str =
    "caption lyrics_file instrumental replay resume replace from to model demo out duration seed takes preset quiet";

/// The library's options under their headings, in order. A song's others are of rendering, and those of speech of drawing.
const OF_SONGS: &[(&str, &str)] = &[
    ("Text", "caption caption_file lyrics lyrics_file instrumental literal_lyrics"),
    ("From an earlier song", "replay resume replace section from to extend candidates"),
    ("Adapters", "lora"),
    ("Output", "out out_dir format lrc"),
    ("Composing", "duration min_duration seed takes prefix_frames ar_guidance top_k"),
];
const OF_SPEECH: &[(&str, &str)] = &[("Text", "text"), ("Voice", "voice voices voice_ref reference_text speed")];

/// The commands that it leaves out.
const FOR_EXPERTS: [&str; 5] = ["selftest", "bench", "eval", "calibrate", "completions"];

const SHORT: &str = "Try:
  m3-run --demo
  m3-run caption --genre \"indie folk\" --bpm 84 --vocal \"female, warm\" > caption.txt
  m3-run --caption-file caption.txt --lyrics-file lyrics.txt --out song.flac
  m3-run speak --text \"Hello.\" --out hello.wav
--help has every command and option, and how to write a caption.";

const LONG: &str = "A TIME is seconds, or minutes and seconds: 75.5 or 1:15.5.

Captions:
  One line of prose works, but users report that it often misses the genre. The model knows captions in this form, of a
  few hundred words. `m3-run caption` begins one for you, and --caption-file reads it:

    Global Metadata
    Basic Attributes: bpm is 84. key is G, and scale is major. Indie Folk.
    Global Emotional Progression: Hushed at first, opening up in each chorus.
    Sonics & Production Profile: A small wooden room, close microphones, little compression.
    Vocal Details
    Vocal Gender & Timbre: Singer A (Female), low and warm.
    Vocal Style: Nearly spoken in the verses, held notes in the chorus.
    Arrangement
    Primary: Fingerpicked guitar throughout.
    Secondary: Upright bass from the first chorus, fiddle in the bridge.
    Groove & Foundation Progression: Brushed snare from the second verse.

Examples:
  m3-run --model audio-cpp/MiniMax-Music3-GGUF --caption \"Ambient piano\" --instrumental
  m3-run --caption-file caption.txt --lyrics-file lyrics.txt --takes 4 --preset draft --out-dir drafts
  m3-run --replace drafts/take_03.json --section chorus:1 --from 0:45 --to 1:05 --lyrics-file new.txt --out fixed.wav
  m3-run --replay fixed.json --preset standard --loudness -14 --title \"Tin Roof\" --lrc --out final.flac
  m3-run --replay song.json --out song.lrc
  m3-run --demo";

pub fn command(words: &[OsString]) -> Command {
    let command = under_headings(Cli::command(), OF_SONGS)
        .mut_subcommand("speak", |speak| under_headings(speak, OF_SPEECH))
        .after_help(SHORT)
        .after_long_help(LONG)
        .override_usage("m3-run [OPTIONS]\n       m3-run <COMMAND>");
    // So few options need no headings.
    let is_long = words.iter().any(|word| word == "--help" || word == "help");
    let command =
        FOR_EXPERTS.iter().fold(command, |command, name| command.mut_subcommand(name, |it| it.hide(!is_long)));
    command.mut_args(|arg| match ESSENTIAL.split(' ').position(|name| arg.get_id() == name) {
        Some(_) if is_long => arg,
        Some(place) => arg.help_heading(None).display_order(place),
        None => arg.hide_short_help(true),
    })
}

fn under_headings(command: Command, headings: &'static [(&str, &str)]) -> Command {
    command.mut_args(|arg| {
        let place = |&(heading, names): &(&'static str, &str)| {
            Some((heading, names.split(' ').position(|name| arg.get_id() == name)?))
        };
        match headings.iter().find_map(place) {
            Some((heading, place)) => arg.help_heading(heading).display_order(place),
            None => arg,
        }
    })
}
