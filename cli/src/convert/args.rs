//! The command line of `m3-convert`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{ArgGroup, CommandFactory, Parser, Subcommand, value_parser};
use m3_convert::{Budget, DType, Fit, KeepType, Layout, Lora, Options, VariantName};

const EXAMPLES: &str = "Examples:
  m3-convert ComfyUI/models --spec ar-q8 --dry-run    what would be written, from files that you have
  m3-convert --type q4_0 --slim-head                  download the released model and convert it
  m3-convert bosonai/higgs-tts-3-4b                   the same for Higgs Audio, for `m3-run speak`";

/// Repacks MiniMax Music 3 and Higgs Audio v3 checkpoints into quantized component GGUFs.
#[derive(Parser)]
#[command(name = "m3-convert", after_help = EXAMPLES)]
#[command(group = ArgGroup::new("budget").conflicts_with_all(["dtype", "spec", "lm_type", "depth_type", "dit_type"]))]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Folders, files or a hub id (OWNER/NAME[@REVISION][:VARIANT]): diffusers, Comfy-Org, the original release, or GGUFs
    /// [default: MiniMaxAI/MiniMax-Music3]
    #[arg(value_name = "SOURCE")]
    sources: Vec<PathBuf>,

    /// Convert the built-in toy model; needs no files and no network
    #[arg(long, conflicts_with = "sources")]
    pub demo: bool,

    #[arg(long, value_name = "DIR", help = out_help())]
    out: Option<PathBuf>,

    /// Use the shipped spec of this type; several, such as q8_0,q6_k,q4_0, make a variant each [default: q8_0]
    #[arg(long = "type", value_name = "T", value_parser = types(), ignore_case = true, conflicts_with = "spec")]
    #[arg(value_delimiter = ',')]
    dtype: Vec<DType>,

    #[arg(long, value_name = "NAME_OR_FILE", help = spec_help())]
    spec: Option<String>,

    /// Keep only the 16,385 rows of the language model's head that can be sampled; no song changes
    #[arg(long)]
    slim_head: bool,

    /// The language model's type, whatever the spec says
    #[arg(long, value_name = "T", value_parser = types(), ignore_case = true, hide_possible_values = true)]
    lm_type: Option<DType>,

    /// The depth decoder's type, whatever the spec says
    #[arg(long, value_name = "T", value_parser = types(), ignore_case = true, hide_possible_values = true)]
    depth_type: Option<DType>,

    /// The DiT's type, whatever the spec says; it can also be q8_r, which int8 arithmetic runs as it is
    #[arg(long, value_name = "T", value_parser = one_of(DType::all()), ignore_case = true, hide_possible_values = true)]
    dit_type: Option<DType>,

    /// Store the tensors whose name, or component/name, matches GLOB as T; repeatable, and the first match wins
    #[arg(long, value_name = "GLOB=T")]
    keep_type: Vec<KeepType>,

    /// Merge an adapter before quantizing; repeatable
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<Lora>,

    /// Round for the least error in each layer's output, by a file from `m3-run calibrate`
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,

    /// Choose each tensor's type for the least error within this much GPU memory, such as 11GiB
    #[arg(long, value_name = "SIZE", value_parser = m3_api::order::parse_size)]
    #[arg(group = "budget")]
    fit: Option<u64>,

    /// The same, for the size of the variant's GGUFs together
    #[arg(long, value_name = "SIZE", value_parser = m3_api::order::parse_size, group = "budget")]
    fit_size: Option<u64>,

    /// The length of song that must fit, in seconds or as m:ss
    #[arg(long, value_name = "TIME", requires = "fit", default_value_t = 60, value_parser = whole_seconds)]
    #[arg(conflicts_with = "fit_size")]
    fit_duration: u16,

    /// Where to write the chosen types, as a spec [default: fit-<MiB>MiB-<S>s.toml, or fit-size-<SIZE>.toml]
    #[arg(long, value_name = "FILE", requires = "budget")]
    fit_spec: Option<PathBuf>,

    /// Whose files, names and keys to write; audio.cpp reads m3's too
    #[arg(long, value_name = "RUNTIME", default_value = "m3", value_parser = layouts(), requires_if("minimaxmusic.cpp", "out"))]
    layout: Layout,

    /// The variant's name [default: the spec's, plus a part for each option that changes a tensor]
    #[arg(long, value_name = "VARIANT")]
    name: Option<VariantName>,

    /// Threads to use; the output does not depend on it [default: all cores]
    #[arg(long, value_name = "N", global = true, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Check the source, and print each tensor group's type and rule, the sizes and the GPU memory; write nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check a package: hashes, structure, shapes against the configs, finite values and slim heads
    Verify {
        /// A package's folder, or a hub model that has been fetched
        dir: PathBuf,

        /// Check only this variant; the files of the others need not be there
        #[arg(long, value_name = "NAME")]
        variant: Option<String>,

        /// Also require exactly the files and hashes in this list
        #[arg(long, value_name = "SHA256SUMS")]
        against: Option<PathBuf>,

        /// Also require the variants of this package, with the same tensors; only the headers may differ
        #[arg(long, value_name = "DIR")]
        same_tensors: Option<PathBuf>,
    },

    /// Make a package again from its recorded source and options; fail unless every byte is the same
    Rebuild {
        /// The package's folder, with its `builds` folder
        package: PathBuf,

        /// A new folder for the copy
        #[arg(long, value_name = "DIR")]
        out: PathBuf,

        /// Where the source is, if it was local or you have a copy; repeatable [default: the recorded commit on the hub]
        #[arg(long, value_name = "SOURCE")]
        source: Vec<PathBuf>,

        /// An adapter that is merged in; repeatable [default: by its name, here or beside the package or the source]
        #[arg(long, value_name = "FILE")]
        lora: Vec<PathBuf>,

        /// Rebuild only this variant; the files of the others need not be there
        #[arg(long, value_name = "NAME")]
        variant: Option<String>,
    },

    /// List a package's variants [default: those of the default packages, and all that were fetched]
    List {
        dir: Option<PathBuf>,

        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    /// Delete a variant, and the files that only it uses
    Remove {
        /// Its name, or OWNER/NAME:VARIANT for one that was fetched
        variant: String,

        /// The package's folder [default: the default package that has it]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },

    /// Describe a source or a package from its headers, or show an importance file's costs
    Inspect {
        path: PathBuf,

        /// Also draw an importance file's costs in this new file
        #[arg(long, value_name = "FILE")]
        svg: Option<PathBuf>,

        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn layouts() -> impl TypedValueParser<Value = Layout> {
    PossibleValuesParser::new(["m3", "minimaxmusic.cpp"]).try_map(|name| name.parse::<Layout>())
}

fn types() -> impl TypedValueParser<Value = DType> {
    one_of(DType::GGML)
}

fn one_of(types: impl IntoIterator<Item = DType>) -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(types.into_iter().map(DType::name)).try_map(|name| name.parse::<DType>())
}

fn spec_help() -> String {
    let names: Vec<_> = m3_convert::shipped_specs().filter(|name| name.parse::<DType>().is_err()).collect();
    format!("Your own spec file, or a shipped spec: any type, {}", names.join(", "))
}

fn out_help() -> String {
    let default = m3_api::default_model_dir();
    format!("The package's folder, which may hold other variants [default: {}, or higgs beside it]", default.display())
}

impl Args {
    /// Those of each variant.
    pub fn options(self) -> Result<Vec<Options>, clap::Error> {
        let mut specs = Vec::from_iter(self.spec.into_iter().chain(self.dtype.iter().map(DType::to_string)));
        let mut seen = BTreeSet::new();
        specs.retain(|spec| seen.insert(spec.clone()));
        if specs.len() > 1 && self.name.is_some() {
            let conflict = "--name is for one variant, and --type asks for several; leave it out";
            return Err(Self::command().error(ErrorKind::ArgumentConflict, conflict));
        }
        // The toy must not take the real model's place.
        let default = || match self.demo {
            true => m3_api::demo::default_dir(),
            false => m3_convert::default_folder(&self.sources),
        };
        let mut options = Options::new(&self.sources, self.out.unwrap_or_else(default));
        options.spec_is_default = specs.is_empty();
        options.slim_head = self.slim_head;
        options.lm_type = self.lm_type;
        options.depth_type = self.depth_type;
        options.dit_type = self.dit_type;
        options.keep_types = self.keep_type;
        options.loras = self.lora;
        options.imatrix = self.imatrix;
        let for_memory = self.fit.map(|bytes| {
            let named = format!("fit-{}MiB-{}s.toml", bytes >> 20, self.fit_duration);
            (bytes, Budget::Memory { seconds: self.fit_duration.into() }, named)
        });
        let for_files = self.fit_size.map(|bytes| {
            // To the kilobyte for a toy, as a spec of the same name would be in the way.
            let size = if bytes >> 30 > 0 { format!("{}MiB", bytes >> 20) } else { format!("{}KiB", bytes >> 10) };
            (bytes, Budget::Files, format!("fit-size-{size}.toml"))
        });
        options.fit = for_memory.or(for_files).map(|(bytes, budget, named)| Fit {
            bytes,
            budget,
            spec_file: self.fit_spec.unwrap_or(named.into()),
        });
        options.layout = self.layout;
        options.name = self.name;
        if specs.is_empty() {
            return Ok(vec![options]);
        }
        let with_spec = |spec| {
            let mut options = options.clone();
            options.spec = spec;
            options
        };
        Ok(specs.into_iter().map(with_spec).collect())
    }
}

fn whole_seconds(text: &str) -> anyhow::Result<u16> {
    let seconds = m3_api::parse_time(text)?;
    anyhow::ensure!((1.0..=360.0).contains(&seconds), "give a length in 1..=360 seconds");
    Ok(seconds.ceil() as u16)
}
