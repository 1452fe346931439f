//! The options of `m3-run speak`.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

use crate::audio::SampleFormat;
use crate::programs::run::args::{Hardware, Model, sample_formats};
use crate::programs::run::finishing;
use crate::speech::Request;

const DEMO: &str = "Run a built-in toy that hums and cannot speak; needs no files and no network";

const EXAMPLES: &str = "Examples:
  m3-run speak --text \"<|emotion:elation|>Welcome aboard.\" --voice nova --out hello.wav
  m3-run speak --text-file chapter.md --voices voices --voice ann --subtitles chapter.srt --out chapter.flac
  m3-run speak --replay chapter.flac.jsonl --redo 18
  m3-run speak --demo";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("demo", |demo| demo.help(DEMO)))]
pub struct Args {
    #[command(flatten)]
    pub text: Text,
    #[command(flatten)]
    pub voice: Speaking,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub finishing: finishing::Args,
    #[command(flatten)]
    pub model: Model,
    #[command(flatten)]
    pub drawing: Drawing,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub struct Text {
    /// What to say, as plain text or Markdown, with any control tags
    #[arg(long, allow_hyphen_values = true, conflicts_with = "text_file")]
    #[arg(required_unless_present_any = ["text_file", "replay", "redo", "demo"])]
    pub text: Option<String>,
    /// The text, from a file of up to 5 MB (- for standard input)
    #[arg(long, value_name = "FILE")]
    pub text_file: Option<PathBuf>,
    /// Finish a recipe, or write its audio again; other options override the recipe's
    #[arg(long, value_name = "RECIPE")]
    #[arg(conflicts_with_all = ["text", "text_file", "voice", "voices", "voice_ref", "piece_size"])]
    pub replay: Option<PathBuf>,
    /// Draw these pieces of the recipe anew, such as 18 or 3,20-22, and keep all others
    #[arg(long, value_name = "PIECES", value_delimiter = ',', value_parser = pieces)]
    pub redo: Vec<RangeInclusive<usize>>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Voice")]
pub struct Speaking {
    /// A voice of --voices, or a stock one: default, alloy, nova, ... [default: the seed decides]
    #[arg(long, value_name = "NAME")]
    pub voice: Option<String>,
    /// A folder of clips, NAME.wav or the like, each with any words in NAME.txt; [NAME] in the text changes to one
    #[arg(long, value_name = "DIR")]
    pub voices: Option<PathBuf>,
    /// A recording of the voice to clone, up to 100 s; you need the speaker's consent
    #[arg(long, value_name = "AUDIO", conflicts_with = "voice")]
    pub voice_ref: Option<PathBuf>,
    /// What that recording says
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "voice_ref")]
    pub reference_text: Option<String>,
    /// From 0.25 to 4, at the same pitch [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub speed: Option<f32>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// A .wav, .flac, .mp3, .opus or .aac file, which gets a recipe beside it; or - to stream WAV
    #[arg(long, value_name = "FILE", required_unless_present_any = ["replay", "demo"])]
    pub out: Option<PathBuf>,
    /// Also write subtitles, as .srt or .vtt
    #[arg(long, value_name = "FILE")]
    pub subtitles: Option<PathBuf>,
    /// The samples of a WAV or FLAC file [default: s16]
    #[arg(long, value_name = "FORMAT", value_parser = sample_formats())]
    pub sample_format: Option<SampleFormat>,
    /// Write times, pieces and peak memory as JSON
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Drawing")]
pub struct Drawing {
    /// Decides the delivery and, if none is given, the voice [default: drawn, and printed]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// 0 takes the likeliest code [default: 0.8]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// The candidates for each code; 0 for all [default: 30]
    #[arg(long, value_name = "N")]
    pub top_k: Option<u32>,
    /// The share of their probability that stays [default: 0.8]
    #[arg(long, value_name = "X")]
    pub top_p: Option<f32>,
    /// The most rows of codes, 25 a second, for each piece of the text [default: 2048]
    #[arg(long, value_name = "N")]
    pub max_rows: Option<usize>,
    /// The most characters in a piece; a Chinese, Japanese or Korean one counts as three [default: 600]
    #[arg(long, value_name = "N")]
    pub piece_size: Option<usize>,
    /// The most pieces to draw at once, if memory allows; it changes no sample
    #[arg(long, value_name = "N", default_value_t = Request::new("").batch)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=32))]
    pub batch: usize,
}

fn pieces(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("give a piece's number, such as 18, or a range, such as 20-22")
}
