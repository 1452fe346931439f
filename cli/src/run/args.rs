//! The options of a song, and those that the commands share.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use m3_api::audio::Container;
use m3_api::order::{Edit, LoadOptions};
use m3_api::session::{ModelName, Package};
use m3_api::speech::Voices;
use m3_api::{Family, Overrides};

use super::flags::{Flags, choice};
use crate::terminal::show_loading;

pub type Hardware = Flags<LoadOptions>;

#[derive(Args)]
#[command(mut_arg("caption", |arg| arg.allow_hyphen_values(true).required_unless_present_any(["caption_file", "replay", "resume", "replace", "demo"])))]
#[command(mut_arg("lyrics", |arg| arg.allow_hyphen_values(true).conflicts_with("instrumental").required_unless_present_any(["lyrics_file", "instrumental", "replay", "resume", "replace", "demo"])))]
pub struct Song {
    #[command(flatten)]
    pub text: Text,
    #[command(flatten)]
    pub editing: Editing,
    #[command(flatten)]
    pub model: Model,
    /// Leave out a recipe's adapters
    #[arg(long, conflicts_with = "lora", help_heading = "Adapters")]
    pub no_lora: bool,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub finishing: super::finishing::Args,
    #[command(flatten, next_help_heading = "Hardware")]
    pub hardware: Hardware,
    #[command(flatten, next_help_heading = "Rendering")]
    pub overrides: Flags<Overrides>,
    #[command(flatten)]
    pub inspect: Inspect,
}

#[derive(Args)]
#[command(next_help_heading = "Text")]
pub struct Text {
    /// The caption, from a file (- for standard input); --help shows its best form
    #[arg(long, value_name = "FILE", conflicts_with = "caption")]
    pub caption_file: Option<PathBuf>,
    /// The lyrics, from a file (- for standard input)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["lyrics", "instrumental"])]
    pub lyrics_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "From an earlier song")]
pub struct Editing {
    /// Render a song again from its recipe; other options override the recipe's
    #[arg(long, value_name = "RECIPE", conflicts_with_all = ["resume", "replace"])]
    pub replay: Option<PathBuf>,
    /// Keep a song up to --from (or all of it), and go on with a new seed
    #[arg(long = "continue", value_name = "RECIPE", conflicts_with = "replace")]
    pub resume: Option<PathBuf>,
    /// Draw the span between --from and --to again, with any new text, and keep the rest
    #[arg(long, value_name = "RECIPE")]
    pub replace: Option<PathBuf>,
}

impl Editing {
    pub fn source(&self) -> Option<(Edit, &PathBuf)> {
        Edit::one_of([&self.replay, &self.resume, &self.replace].map(Option::as_ref)).ok()?
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Model {
    /// A package's folder, or a hub model to fetch: OWNER/NAME[@REVISION][:VARIANT] or its page's address
    /// [default: a recipe's, or where m3-convert writes]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<PathBuf>,
    /// The variant [default: a recipe's, or the last converted; of a hub model, the best that fits]
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Convert and run a built-in toy model, a music box; needs no files and no network
    #[arg(long, conflicts_with_all = ["model", "variant"])]
    pub demo: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// A .wav, .flac, .mp3, .opus, .aac or .m4a file, - to stream WAV, or a replay's .lrc alone [default: song.wav, never replacing a file]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out_dir", "format"])]
    pub out: Option<PathBuf>,
    /// A folder for take_01.wav, take_02.wav, ...
    #[arg(long, value_name = "DIR")]
    pub out_dir: Option<PathBuf>,
    /// The kind of file when there is no --out [default: wav]
    #[arg(long, value_parser = choice::<Container>())]
    pub format: Option<Container>,
}

impl Output {
    pub fn is_stream(&self) -> bool {
        self.out.as_deref().is_some_and(super::destinations::is_stream)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Looking inside")]
pub struct Inspect {
    /// Print the cleaned prompt and its token count, and stop
    #[arg(long)]
    pub print_prompt: bool,
    /// Print the memory plan, the variant, the size of any download and the estimated time, and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask before a song that would take over an hour
    #[arg(short, long)]
    pub yes: bool,
    /// Time each op by itself, and print where the time went
    #[arg(long)]
    pub profile: bool,
    /// Write times and peak memory as JSON
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
    /// Take the codes, the frame count and the noise from a trace
    #[arg(long, value_name = "TRACE", conflicts_with_all = ["replay", "resume", "replace"])]
    pub force: Option<PathBuf>,
    /// Write the values at every seam as safetensors
    #[arg(long, value_name = "FILE", conflicts_with_all = ["replay", "resume", "replace"])]
    pub trace: Option<PathBuf>,
}

impl Model {
    /// `hub` is where a recipe's weights came from.
    pub fn name_or<'a>(&'a self, hub: Option<&'a Path>) -> ModelName<'a> {
        if self.demo {
            ModelName::Demo
        } else {
            self.model.as_deref().or(hub).map_or(ModelName::Default, ModelName::Named)
        }
    }

    pub fn load_options(&self, hardware: &Hardware) -> LoadOptions {
        let mut load = hardware.0.clone();
        load.variant = self.variant.clone();
        load
    }
}

/// A model that stays loaded for many orders.
#[derive(Args)]
pub struct Resident {
    /// Make Higgs Audio's speech, and not songs; with --model, its package decides
    #[arg(long)]
    speech: bool,
    /// A folder of clips, NAME.wav or the like, each with any words in NAME.txt; it implies --speech
    #[arg(long, value_name = "DIR")]
    voices: Option<PathBuf>,
    /// The most takes to make at once, if memory allows; it changes no sample
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(32))]
    pub batch: usize,
    #[command(flatten)]
    pub model: Model,
    #[command(flatten, next_help_heading = "Hardware")]
    pub hardware: Hardware,
}

impl Resident {
    pub fn find(&self, no_download: bool) -> Result<(Package, Voices)> {
        let voices = self.voices.as_ref().map(Voices::open).transpose()?.unwrap_or_default();
        let family = (self.speech || self.voices.is_some()).then_some(Family::Higgs);
        let mut load = self.model.load_options(&self.hardware);
        load.no_download = no_download;
        let package = Package::find(self.model.name_or(None), family, &load, show_loading())?;
        let dir = &package.dir;
        if family.is_some() && dir.exists() && Package::new(dir, LoadOptions::default()).family == Family::Music3 {
            let other = format!("{} holds no Higgs Audio package, which --speech and --voices need", dir.display());
            return Err(super::usage(other));
        }
        Ok((package, voices))
    }
}

pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}
