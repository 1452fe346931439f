//! The command line.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use m3_model::Family;
use tempfile::TempDir;

use crate::audio::{Container, SampleFormat};
use crate::internal::bench::Part;
use crate::internal::terminal::show_loading;
use crate::internal::{locate, locate_to_run};
use crate::{Adapter, Backend, DitArithmetic, KvType, Options, Precision, Preset, parse_time};

pub const PRESETS: [(&str, Preset); 3] =
    [("reference", Preset::Reference), ("fast", Preset::Fast), ("draft", Preset::Draft)];

pub const DIT_ARITHMETICS: [(&str, DitArithmetic); 3] =
    [("auto", DitArithmetic::Auto), ("int8", DitArithmetic::Int8), ("stored", DitArithmetic::Stored)];

pub const KV_TYPES: [(&str, KvType); 2] = [("f16", KvType::F16), ("q8_0", KvType::Q8_0)];

/// Turns a caption and lyrics into a song with MiniMax-Music3, or text into speech with Higgs Audio.
#[derive(Parser)]
#[command(name = "m3-run", version = crate::internal::VERSION, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, allow_negative_numbers = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Print no progress: only notes, warnings, errors and the names of the files
    #[arg(short, long, global = true)]
    pub quiet: bool,
    #[command(flatten)]
    pub song: Song,
}

#[derive(Subcommand)]
pub enum Command {
    /// Keep the model loaded, and serve a page, a job queue and the official speech route
    Serve(super::serve::Args),
    /// Make many songs from JSON lines, or answer another program line by line
    Batch(super::batch::Args),
    /// Turn text into speech with Higgs Audio v3, in any voice or in that of a recording
    Speak(Box<super::speak::Args>),
    /// Change a finished file's format, loudness or tags, without running the model
    Export(Box<super::export::Args>),
    /// List the GPUs and the CPU with their memory, and say which would be used
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        hardware: Hardware,
    },
    /// Check every kernel against a reference, and print a report fit for a bug ticket
    Selftest {
        /// Leave out the real model's widths
        #[arg(long)]
        quick: bool,
        #[command(flatten)]
        hardware: Hardware,
    },
    /// Measure each stage against the device's limits, on full-size synthetic weights; needs no files
    Bench(Bench),
    /// Measure how far one variant or preset is from another, on the same codes and noise
    Eval(super::eval::Args),
    /// Measure how much each column of each matrix matters, for m3-convert --imatrix
    Calibrate(super::calibrate::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Bench {
    /// Songs, or speech
    #[arg(long, default_value = "music3", value_parser = choice(Family::ALL.map(|family| (family.name(), family))))]
    pub family: Family,
    /// A type, or any spec that m3-convert knows
    #[arg(long = "type", value_name = "T", default_value = "q4_0")]
    pub spec: String,
    /// Seconds of audio [default: 60 on a GPU; on the CPU, 2 of song or 1 of speech]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub duration: Option<f64>,
    /// Denoising steps [default: 30 on a GPU, 1 on the CPU]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
    /// Songs at once; or pieces of speech, which are timed both at once and one at a time
    #[arg(long, value_name = "K", default_value_t = 1)]
    pub takes: usize,
    /// Only this part at full size, and the others tiny
    #[arg(long, value_parser = choice([("ar", Part::Ar), ("dit", Part::Dit), ("vocoder", Part::Vocoder)]))]
    pub only: Option<Part>,
    /// At most this many layers in the language model and in the DiT, for a small machine
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub layers: Option<usize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(Args)]
pub struct Song {
    #[command(flatten)]
    pub text: Text,
    #[command(flatten)]
    pub editing: Editing,
    #[command(flatten)]
    pub model: Model,
    #[command(flatten)]
    pub adapters: Adapters,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub finishing: super::finishing::Args,
    #[command(flatten)]
    pub composing: Composing,
    #[command(flatten)]
    pub rendering: Rendering,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub inspect: Inspect,
}

#[derive(Args)]
#[command(next_help_heading = "Text")]
pub struct Text {
    /// The music: genre, mood, tempo, voice, instruments; --help shows the best form
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "caption_file")]
    #[arg(required_unless_present_any = ["caption_file", "replay", "resume", "replace", "demo"])]
    pub caption: Option<String>,
    /// The caption, from a file (- for standard input)
    #[arg(long, value_name = "FILE")]
    pub caption_file: Option<PathBuf>,
    /// The words, under section tags such as [verse] and [chorus]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["lyrics_file", "instrumental"])]
    #[arg(required_unless_present_any = ["lyrics_file", "instrumental", "replay", "resume", "replace", "demo"])]
    pub lyrics: Option<String>,
    /// The lyrics, from a file (- for standard input)
    #[arg(long, value_name = "FILE", conflicts_with = "instrumental")]
    pub lyrics_file: Option<PathBuf>,
    /// No words
    #[arg(long)]
    pub instrumental: bool,
    /// Keep time stamps, headings and the like in the lyrics, where the model sings them
    #[arg(long)]
    pub literal_lyrics: bool,
}

#[derive(Args)]
#[command(next_help_heading = "From an earlier song")]
pub struct Editing {
    /// Render a song again from its recipe; other options override the recipe's
    #[arg(long, value_name = "RECIPE", conflicts_with_all = ["resume", "replace", "seed", "takes", "prefix_frames"])]
    pub replay: Option<PathBuf>,
    /// Keep a song up to --from (or all of it), and go on with a new seed
    #[arg(long = "continue", value_name = "RECIPE", conflicts_with = "replace")]
    pub resume: Option<PathBuf>,
    /// Draw the span between --from and --to again, with any new text, and keep the rest
    #[arg(long, value_name = "RECIPE")]
    pub replace: Option<PathBuf>,
    /// Where the new part begins, such as 45 or 1:05
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub from: Option<f64>,
    /// Where the replaced span ends
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub to: Option<f64>,
    /// How much --continue adds; with a longer --duration, the least that it adds
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub extend: Option<f64>,
    /// The versions of the span that --replace draws, and ranks by how well the song goes on after each [default: 8]
    #[arg(long, value_name = "N")]
    pub candidates: Option<usize>,
}

impl Editing {
    pub fn recipe(&self) -> Option<&PathBuf> {
        self.replay.as_ref().or(self.resume.as_ref()).or(self.replace.as_ref())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Model {
    /// A package's folder, or a hub model to fetch: OWNER/NAME[@REVISION][:VARIANT] or its page's address
    /// [default: where m3-convert writes]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<PathBuf>,
    /// The variant [default: the last converted; of a hub model, the best that fits]
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Convert and run a built-in toy model, a music box; needs no files and no network
    #[arg(long, conflicts_with_all = ["model", "variant"])]
    pub demo: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Adapters")]
pub struct Adapters {
    /// Use a LoRA or LoKr for this run, at one strength, or as FILE:LM:DIT at one in each network; repeatable
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    pub lora: Vec<Adapter>,
    /// Leave out a recipe's adapters
    #[arg(long, conflicts_with = "lora")]
    pub no_lora: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// A .wav, .flac, .mp3, .opus or .aac file, or - to stream WAV [default: song.wav, never replacing a file]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out_dir", "format"])]
    pub out: Option<PathBuf>,
    /// A folder for take_01.wav, take_02.wav, ...
    #[arg(long, value_name = "DIR")]
    pub out_dir: Option<PathBuf>,
    /// The kind of file when there is no --out [default: wav]
    #[arg(long, value_parser = choice(Container::FILES.iter().map(|&kind| (kind.extension(), kind))))]
    pub format: Option<Container>,
    /// The samples of a WAV or FLAC file [default: s16]
    #[arg(long, value_name = "FORMAT", value_parser = sample_formats())]
    pub sample_format: Option<SampleFormat>,
    /// Write synced lyrics beside the song; their timing is unverified. With --replay and --out NAME.lrc, only those
    #[arg(long)]
    pub lrc: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Composing")]
pub struct Composing {
    /// Cut the song, with a fade, at this time [default: its end, at most 6:00 or what memory holds]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub duration: Option<f64>,
    /// Do not let the song end before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub min_duration: Option<f64>,
    /// Decides the song [default: drawn, and printed]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Make this many songs at once, up to 16; with --replace, keep the best so many
    #[arg(long, value_name = "K")]
    pub takes: Option<usize>,
    /// The opening frames, 25 a second, that takes share or that --continue keeps
    #[arg(long, value_name = "N")]
    pub prefix_frames: Option<usize>,
    /// How closely the codes follow the text [default: 1.5]
    #[arg(long, value_name = "X")]
    pub ar_guidance: Option<f32>,
    /// The candidates for each code [default: 50]
    #[arg(long, value_name = "N")]
    pub top_k: Option<u32>,
}

#[derive(Args)]
#[command(next_help_heading = "Rendering")]
pub struct Rendering {
    /// Sets --steps, --shift, --uncond-interval and --hop-frames together [default: reference]
    #[arg(long, value_parser = choice(PRESETS))]
    pub preset: Option<Preset>,
    /// Denoising steps for each window [default: 30]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
    /// Above 1, spend more steps at high noise; for few steps [default: 1]
    #[arg(long, value_name = "X")]
    pub shift: Option<f64>,
    /// How closely the sound follows the codes [default: 1.7]
    #[arg(long, value_name = "X")]
    pub guidance: Option<f32>,
    /// Run the unconditional half of guidance only every N steps [default: 1]
    #[arg(long, value_name = "N")]
    pub uncond_interval: Option<usize>,
    /// Frames from one 200-frame window to the next [default: 100]
    #[arg(long, value_name = "N")]
    pub hop_frames: Option<usize>,
    /// Decides the rendering's noise [default: the take's seed]
    #[arg(long, value_name = "N")]
    pub noise_seed: Option<u64>,
}

#[derive(Args)]
#[command(next_help_heading = "Hardware")]
pub struct Hardware {
    /// auto takes CUDA, then another GPU through wgpu, then the CPU; the others never fall back
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = choice([("auto", Backend::Auto), ("cpu", Backend::Cpu), ("cuda", Backend::Cuda), ("wgpu", Backend::Wgpu)]))]
    pub backend: Backend,
    /// exact is the reference's f32 arithmetic, and much slower [default: fast]
    #[arg(long, value_parser = choice([("fast", Precision::Fast), ("exact", Precision::Exact)]))]
    pub precision: Option<Precision>,
    /// int8 rotates the DiT's weights and activations and rounds them to 8 bits; auto takes it for a quantized DiT,
    /// where it is faster [default: auto]
    #[arg(long, value_name = "KIND", value_parser = choice(DIT_ARITHMETICS))]
    pub dit_arithmetic: Option<DitArithmetic>,
    /// The language model's KV cache; q8_0 takes half the memory [default: f16]
    #[arg(long, value_name = "T", value_parser = choice(KV_TYPES))]
    pub kv_type: Option<KvType>,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub threads: Option<usize>,
    /// The GPU to use, as `m3-run devices` numbers those of its back end [default: 0]
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
    /// A second GPU, to render on while the first composes
    #[arg(long, value_name = "N")]
    pub flow_device: Option<usize>,
    /// The most memory to use on each device, such as 7.5GiB
    #[arg(long, value_name = "SIZE", value_parser = crate::internal::terminal::parse_size)]
    pub memory_limit: Option<u64>,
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
    /// What to look for. The demo's package lasts as long as its folder is held.
    pub fn name(&self) -> Result<(PathBuf, Option<TempDir>)> {
        let demo = self.demo.then(crate::internal::demo::package).transpose()?;
        let name = demo.as_ref().map(|folder| folder.path().to_owned()).or(self.model.clone());
        Ok((name.unwrap_or_else(crate::default_model_dir), demo))
    }

    /// Finds a package of speech if it `speaks`, and otherwise of either family.
    pub fn locate_either(&self, speaks: bool, options: &mut Options) -> Result<(PathBuf, Option<TempDir>)> {
        if !speaks {
            let (name, demo) = self.name()?;
            return Ok((locate_to_run(&name, None, options, show_loading())?, demo));
        }
        let demo = self.demo.then(crate::internal::demo::speech_package).transpose()?;
        let name = demo.as_ref().map(|folder| folder.path().to_owned()).or(self.model.clone());
        let name = name.unwrap_or_else(crate::speech::default_model_dir);
        let package = locate(&name, Some(Family::Higgs), options, show_loading())?;
        if package.exists() && m3_model::package::family(&package) != Family::Higgs {
            let other = format!("{} holds no Higgs Audio package, which --speech and --voices need", package.display());
            return Err(super::usage(other));
        }
        Ok((package, demo))
    }
}

impl Hardware {
    pub fn options(&self, variant: &Option<String>) -> Options {
        Options {
            variant: variant.clone(),
            backend: self.backend,
            precision: self.precision.unwrap_or_default(),
            dit_arithmetic: self.dit_arithmetic.unwrap_or_default(),
            kv_type: self.kv_type.unwrap_or_default(),
            threads: self.threads,
            device: self.device,
            flow_device: self.flow_device,
            memory_limit: self.memory_limit,
            ..Options::default()
        }
    }
}

/// A parser of names, for a type that knows nothing of clap.
pub fn choice<T: Copy + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    let names = PossibleValuesParser::new(choices.iter().map(|choice| choice.0));
    names.map(move |name: String| choices.iter().find(|choice| choice.0 == name).expect("a listed name").1)
}

pub fn sample_formats() -> impl TypedValueParser<Value = SampleFormat> {
    choice(SampleFormat::ALL.iter().map(|&format| (format.name(), format)))
}
