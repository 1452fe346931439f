//! The options of `m3-run speak`.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use m3_api::speech::{Overrides, Request};

use crate::run::args::{Hardware, Model, count};
use crate::run::finishing;
use crate::run::flags::Flags;

const DEMO: &str = "Run a built-in toy that hums and cannot speak; needs no files and no network";

const EXAMPLES: &str = "Examples:
  m3-run speak --text \"<|emotion:elation|>Welcome aboard.\" --voice nova --out hello.wav
  m3-run speak --text-file chapter.md --voices voices --voice ann --subtitles chapter.srt --out chapter.flac
  m3-run speak --replay chapter.flac.jsonl --redo 18
  m3-run speak --demo";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("demo", |demo| demo.help(DEMO)))]
#[command(mut_arg("reference_text", |arg| arg.allow_hyphen_values(true).requires("voice_ref")))]
pub struct Args {
    /// What to say, as plain text, Markdown or HTML, with any control tags
    #[arg(long, allow_hyphen_values = true, required_unless_present_any = ["text_file", "replay", "redo", "demo"])]
    pub text: Option<String>,
    /// The text, from such a file or an EPUB, with up to 5 MB of words (- for standard input)
    #[arg(long, value_name = "FILE", conflicts_with = "text", help_heading = "Text")]
    pub text_file: Option<PathBuf>,
    /// Finish a recipe, or write its audio again; other options override the recipe's
    #[arg(long, value_name = "RECIPE", help_heading = "Text")]
    #[arg(conflicts_with_all = ["text", "text_file", "piece_size"])]
    pub replay: Option<PathBuf>,
    /// Draw these pieces of the recipe anew, such as 18 or 3,20-22, and keep all others
    #[arg(long, value_name = "PIECES", value_delimiter = ',', value_parser = pieces, help_heading = "Text")]
    pub redo: Vec<RangeInclusive<usize>>,
    /// A folder of clips, NAME.wav or the like, each with any words in NAME.txt; [NAME] in the text changes to one
    #[arg(long, value_name = "DIR", help_heading = "Voice")]
    pub voices: Option<PathBuf>,
    /// A recording of the voice to clone, up to 100 s; you need the speaker's consent
    #[arg(long, value_name = "AUDIO", conflicts_with = "voice", help_heading = "Voice")]
    pub voice_ref: Option<PathBuf>,
    /// A .wav, .flac, .mp3, .opus, .aac or .m4a file, which gets a recipe beside it; or - to stream WAV
    #[arg(long, value_name = "FILE", required_unless_present_any = ["replay", "demo"], help_heading = "Output")]
    pub out: Option<PathBuf>,
    /// Also write subtitles, as .srt or .vtt
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub subtitles: Option<PathBuf>,
    /// Write times, pieces and peak memory as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub metrics: Option<PathBuf>,
    #[command(flatten)]
    pub finishing: finishing::Args,
    #[command(flatten)]
    pub model: Model,
    #[command(flatten, next_help_heading = "Drawing")]
    pub overrides: Flags<Overrides>,
    /// The most pieces to draw at once, if memory allows; it changes no sample
    #[arg(long, value_name = "N", default_value_t = Request::default().batch, value_parser = count(32))]
    pub batch: usize,
    #[command(flatten, next_help_heading = "Hardware")]
    pub hardware: Hardware,
}

fn pieces(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("give a piece's number, such as 18, or a range, such as 20-22")
}
