//! Hands the shaders of real songs and speech to `tools/check-shaders`.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use m3::{DitArithmetic, KvType, Precision};
use m3_kernels::Workload;
use m3_kernels::wgpu::{Form, Tiling, Variant, Wgpu, adapters};
use m3_model::Family;
use m3_quant::DType;
use m3_runtime::estimate::Usage;
use m3_test_support::paper::{APPLE, RADEON, programs, programs_for, song_programs};
use naga::back::hlsl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

#[derive(Parser)]
struct Args {
    /// Only those of one take of a song in q4_0 and q8_0, with the defaults
    #[arg(long)]
    quick: bool,
    /// Only those whose description has this text
    #[arg(long, default_value = "")]
    only: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Has the first adapter's driver compile those of its form, and names each on standard error before it does
    Compile,
    /// Writes the WGSL of each form's into a folder of its own
    Write { folder: PathBuf },
    /// Writes beside each WGSL file the HLSL that wgpu would give to Microsoft's compiler
    Hlsl {
        /// For DXC, which wgpu takes in place of FXC if it is on the PATH
        #[arg(long)]
        dxc: bool,
        files: Vec<PathBuf>,
    },
}

/// By their descriptions.
fn variants(args: &Args, own: Form) -> BTreeMap<String, HashSet<Variant>> {
    let mut all = Vec::new();
    for dtype in [DType::Q4_0, DType::Q8_0] {
        all.extend(song_programs(own, dtype, |_| ()));
    }
    // The estimates for Macs are scaled from these.
    all.extend(song_programs(Form { tiling: Tiling::APPLE, ..own }, DType::Q4_0, |_| ()));
    if !args.quick {
        let exact = Form { precision: Precision::Exact, halves: false, matrices: None, ..own };
        let usage = Usage { seconds: 60.0, dit_arithmetic: DitArithmetic::Int8, kv_type: KvType::Q8_0 };
        for family in [Family::Music3, Family::Higgs] {
            for dtype in DType::GGML {
                all.extend([own, exact].into_iter().flat_map(|form| programs(form, family, dtype, 60.0)));
            }
            all.extend(programs_for(own, family, DType::Q4_0, usage));
        }
        for dtype in DType::GGML {
            for takes in [1, 2, 4, 8, 16] {
                all.extend(song_programs(own, dtype, |request| request.takes = takes));
            }
            for tiling in [Workload::Step, Workload::Bulk].into_iter().flat_map(|it| own.tiling.rivals(it)) {
                let form = Form { tiling, ..own };
                all.extend(song_programs(form, dtype, |it| it.dit_arithmetic = Some(DitArithmetic::Stored)));
                for takes in [2, 4, 8, 16].into_iter().filter(|_| dtype == DType::Q4_0) {
                    all.extend(song_programs(form, dtype, |request| request.takes = takes));
                }
            }
        }
    }
    let mut variants = BTreeMap::<_, HashSet<_>>::new();
    for variant in HashSet::<Variant>::from_iter(all.into_iter().flat_map(|it| it.1).map(|count| count.variant)) {
        variants.entry(variant.to_string()).or_default().insert(variant);
    }
    variants.retain(|description, _| description.contains(&args.only));
    variants
}

fn compile(args: &Args) -> Result<()> {
    let adapter = adapters().into_iter().next().context("there is no adapter")?;
    let form = adapter.form(Precision::Fast)?;
    let gpu = Wgpu::open(&adapter, form)?;
    eprintln!("{adapter}");
    for (description, variants) in variants(args, form) {
        for variant in variants {
            eprintln!("== {description}");
            gpu.compile(&variant).context(description.clone())?;
        }
    }
    Ok(())
}

fn write(args: &Args, folder: &Path) -> Result<()> {
    // DX12 has the plain form, with the compiler that Windows ships.
    let without_matrices = Form { matrices: None, ..RADEON };
    let forms =
        [("plain", Form::plain(Precision::Fast)), ("halves", without_matrices), ("radeon", RADEON), ("apple", APPLE)];
    let mut seen = HashSet::new();
    for (name, form) in forms {
        fs::create_dir_all(folder.join(name))?;
        for (description, variants) in variants(args, form) {
            for variant in variants {
                let file = folder.join(name).join(format!("{}-{}.wgsl", variant.kernel(), seen.len()));
                if seen.insert(variant.clone()) {
                    fs::write(file, format!("// {description}\n{}", variant.wgsl()?))?;
                }
            }
        }
    }
    Ok(())
}

fn hlsl(file: &Path, shader_model: hlsl::ShaderModel) -> Result<()> {
    let module = naga::front::wgsl::parse_str(&fs::read_to_string(file)?)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP)
        .validate(&module)?;
    // The checks are off, as in `Gpu::compile`.
    let options = hlsl::Options {
        shader_model,
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut text = String::new();
    hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None)?;
    Ok(fs::write(file.with_extension("hlsl"), text)?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    match &args.command {
        Command::Compile => compile(&args),
        Command::Write { folder } => write(&args, folder),
        Command::Hlsl { dxc, files } => {
            let model = if *dxc { hlsl::ShaderModel::V6_6 } else { hlsl::ShaderModel::V5_1 };
            files.iter().try_for_each(|file| hlsl(file, model).context(file.display().to_string()))
        }
    }
}
