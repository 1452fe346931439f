//! Our side of `tools/compare_kl.py`: `feedback TYPE COLUMNS SAMPLES`.
//!
//! Reads a layer's moments and then its rows, as f32, and writes the blocks that the converter makes of them.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail};
use m3_quant::feedback::Factor;
use m3_quant::{DType, moments};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [dtype, cols, samples] = &args[..] else { bail!("usage: feedback TYPE COLUMNS SAMPLES") };
    let (dtype, cols, samples): (DType, _, _) = (dtype.parse()?, cols.parse()?, samples.parse()?);
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let input: Vec<f32> = bytemuck::pod_collect_to_vec(&input);
    let (moments, values) = input.split_at_checked(moments::len(cols)).context("the input is too short")?;
    let factors: Option<Vec<_>> = moments::runs(moments).map(|run| Factor::new(run, samples)).collect();
    let mut blocks = vec![0; dtype.row_bytes(values.len())];
    dtype.quantize_with_feedback(values, &factors.context("no inputs have these moments")?, &mut blocks);
    Ok(io::stdout().write_all(&blocks)?)
}
