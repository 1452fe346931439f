//! Estimates a song's time in wgpu, from its planned dispatches, from the main loops that AMD's compiler makes of their
//! shaders, and from the GPUs' published limits. `docs/dev/performance.md` describes the method.
//!
//! ```sh
//! cargo run --example estimate_wgpu -- [--every-step]
//! ```

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use clap::Parser;
use m3_kernels::wgpu::paper::Count;
use m3_kernels::wgpu::{Form, Tiling};
use m3_quant::DType;
use m3_test_support::paper::{RADEON, song_programs};

// What a dispatch is assumed to reach of the limit that bounds it, and what it adds. The first three are as for CUDA.
const OF_BANDWIDTH: f64 = 0.85;
const OF_ARITHMETIC: f64 = 0.65;
const L2_BYTES_A_CLOCK: f64 = 16.0;
const DISPATCH_SECONDS: f64 = 5e-6;

struct Gpu {
    name: &'static str,
    tiling: Tiling,
    cores: usize,
    ghz: f64,
    gb_per_s: f64,
    /// What a core does in a clock: instructions of single threads, or else multiply-adds of matrices.
    lanes: f64,
    matrix_products: f64,
}

const M4_PRO: Gpu = Gpu {
    name: "M4 Pro",
    tiling: Tiling::APPLE,
    cores: 20,
    ghz: 1.58,
    gb_per_s: 273.0,
    lanes: 128.0,
    matrix_products: 128.0,
};
const GPUS: [Gpu; 3] = [
    M4_PRO,
    Gpu { name: "M4 Max", cores: 40, gb_per_s: 546.0, ..M4_PRO },
    // With no two instructions issued together.
    Gpu {
        name: "RX 7900 XTX",
        tiling: Tiling::AMD,
        cores: 96,
        ghz: 2.5,
        gb_per_s: 960.0,
        lanes: 64.0,
        matrix_products: 256.0,
    },
];

#[derive(Parser)]
struct Args {
    /// As --step-tolerance 0
    #[arg(long)]
    every_step: bool,
}

/// What a shader's main loop takes for each multiply-add of its product.
struct Cost {
    instructions: f64,
    /// Those of the vector unit, other than products of matrices.
    vector: f64,
    uses_matrices: bool,
}

/// Those for RDNA 3, by the shaders' descriptions.
fn costs() -> Result<HashMap<&'static str, Cost>> {
    let mut lines = include_str!("../tools/shaders/figures.tsv").lines().map(|line| Vec::from_iter(line.split('\t')));
    let heading = lines.next().context("there are no figures")?;
    let cost = |row: Vec<&'static str>| {
        let figure = |name: &str| {
            anyhow::Ok(row[heading.iter().position(|it| *it == name).context("a column is missing")?].parse::<f64>()?)
        };
        let share = figure("wave")? / figure("products")?;
        let [instructions, vector] = [figure("instructions")? * share, figure("vector")? * share];
        Ok((row[row.len() - 1], Cost { instructions, vector, uses_matrices: figure("matrix")? > 0.0 }))
    };
    lines.filter(|row| row[0] == "RDNA 3").map(cost).collect()
}

/// What a dispatch does, with whole tiles at the edges.
struct Work {
    /// Each operand once.
    memory_bytes: f64,
    /// Once for each workgroup that reads it.
    l2_bytes: f64,
    products: f64,
}

impl Work {
    fn of(count: &Count) -> Self {
        let named = |prefix: &'static str| count.operands.iter().filter(move |(name, _)| name.starts_with(prefix));
        let bytes = |prefix| named(prefix).map(|(_, [rows, cols])| 4 * rows * cols).sum::<usize>();
        let input_cols = named("input").next().map_or(0, |(_, [_, cols])| *cols);
        let [across, down, _] = count.groups;
        let tile = |name| count.variant.constant(name);
        // Of a product, `across` workgroups read each weight and `down` each input.
        let again = bytes("matrix") * (across - 1) + (bytes("input") + bytes("gain")) * (down - 1);
        let (again, products) = match count.variant.kernel() {
            "gemm" => (again, across * tile("ROWS") * down * tile("COLS") * 2 * input_cols),
            "gemv" => (again, across * tile("ROWS") * down * tile("THREADS") / 16 * tile("STRIPS") * input_cols),
            "conv" => (bytes("input") * (across - 1) + bytes("taps") * (down - 1), count.work as usize / 2),
            "flash" | "flash_matrices" => (bytes("cache") * (across - 1), count.work as usize / 2),
            _ => (0, 0),
        };
        // These touch only a row or two of their largest operand.
        let once = match count.variant.kernel() {
            "store" => 2 * (bytes("queries") + bytes("keys") + bytes("values")),
            "gather" | "embed" => 2 * bytes("output"),
            "record" => 2 * bytes("input"),
            _ => bytes(""),
        };
        Self { memory_bytes: once as f64, l2_bytes: (once + again) as f64, products: products as f64 }
    }
}

impl Gpu {
    /// The longest of the traffic to memory, that to L2 and the arithmetic, and which it is. The last two take as long
    /// as the core with the most workgroups does.
    fn seconds(&self, count: &Count, costs: &HashMap<&str, Cost>) -> Result<(f64, &'static str)> {
        let work = Work::of(count);
        let mut clocks = 0.0;
        if work.products > 0.0 {
            let description = count.variant.to_string();
            let cost = costs.get(&description[..]).with_context(|| format!("{description} has no figures"))?;
            let matrices = if cost.uses_matrices { 1.0 / self.matrix_products } else { 0.0 };
            clocks = work.products * f64::max(cost.vector / self.lanes + matrices, cost.instructions / self.lanes);
        }
        let groups: usize = count.groups.iter().product();
        let core_clocks_per_s = 1e9 * self.ghz * groups as f64 / groups.div_ceil(self.cores) as f64;
        let limits = [
            (work.memory_bytes / (1e9 * self.gb_per_s * OF_BANDWIDTH), "memory"),
            (work.l2_bytes / (L2_BYTES_A_CLOCK * OF_BANDWIDTH * core_clocks_per_s), "L2"),
            (clocks / (OF_ARITHMETIC * core_clocks_per_s), "arithmetic"),
        ];
        Ok(limits.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are three"))
    }
}

/// A line's title, and how often a minute of song runs each program of a section, from the smallest to the largest.
fn stages(args: &Args) -> [(&'static str, &'static str, Vec<f64>); 6] {
    const WINDOWS: f64 = 14.0;
    // With one row and with both, as in the estimates for CUDA.
    let dit_runs = if args.every_step { [0.0, 30.0] } else { [2.0, 12.0] };
    [
        ("Prompt", "prompt", vec![2.0 * 1000.0 / 512.0]),
        ("Tables", "tables", vec![1.0]),
        ("Decoding", "LM", vec![1501.0]),
        ("Condition", "condition", vec![WINDOWS]),
        ("DiT", "DiT", dit_runs.map(|runs| WINDOWS * runs).to_vec()),
        ("Vocoder", "vocoder", vec![WINDOWS]),
    ]
}

fn main() -> Result<()> {
    let (args, costs) = (Args::parse(), costs()?);
    println!("Estimates, not measurements, for 60 s in q4_0.");
    for gpu in &GPUS {
        let programs = song_programs(Form { tiling: gpu.tiling, ..RADEON }, DType::Q4_0, |_| ());
        println!("\n{}", gpu.name);
        let mut total = 0.0;
        for (title, section, runs) in stages(&args) {
            let mut own = Vec::from_iter(programs.iter().filter(|(program, _)| program.section(0) == section));
            own.sort_by_key(|(_, counts)| counts.iter().map(|count| count.work).sum::<u64>());
            anyhow::ensure!(own.len() == runs.len(), "the plan has {} programs for {title}", own.len());
            let mut by_limit = BTreeMap::<_, f64>::new();
            for ((_, counts), runs) in own.into_iter().zip(runs) {
                for count in counts {
                    let (seconds, limit) = gpu.seconds(count, &costs)?;
                    *by_limit.entry(limit).or_default() += runs * seconds;
                    *by_limit.entry("dispatches").or_default() += runs * DISPATCH_SECONDS;
                }
            }
            let seconds: f64 = by_limit.values().sum();
            let limits = Vec::from_iter(by_limit.iter().map(|(limit, seconds)| format!("{limit} {seconds:.1}")));
            println!("  {title:10}{seconds:6.1} s: {}", limits.join(", "));
            total += seconds;
        }
        println!("  {:10}{total:6.1} s", "All");
    }
    Ok(())
}
