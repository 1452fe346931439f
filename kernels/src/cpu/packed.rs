//! Quantized weights as the integer GEMM reads them: the same integers and scales, interleaved across 32 outputs.
//!
//! With an output in each vector lane, one broadcast activation feeds many sums, nothing is summed across lanes, and
//! a matrix is read as one forward stream. A panel of 32 outputs holds, for each of ggml's blocks:
//!
//! - 32 f16 scales, and for [`Scales::ScaleAndMin`] 32 f16 scales of the minimums;
//! - for each run of 32 weights, `BITS` planes of 32 four-byte words, then for a K-quant two planes of 32 bytes.
//!
//! Byte `b` of a word belongs to weight `4 i + b`. Eight-bit weights have plane `i` to themselves. Narrower ones keep
//! their low nibble in plane `i % 4`, and their high bits in the planes after those, in order of `i`.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use m3_quant::{DType, Tensor};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::simd::Simd;

/// The outputs of a panel.
pub const PANEL: usize = 32;
/// The weights of a run, which share an activation scale.
pub const RUN: usize = 32;
/// The bytes of a plane of words.
pub const PLANE: usize = 4 * PANEL;

/// How a format scales its integers `q`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scales {
    /// `d * (q - offset)`, in blocks of one run.
    Block,
    /// `d * scale * q - dmin * min`, with a scale and a min for each of eight runs.
    ScaleAndMin,
    /// `d * scale * (q - offset)`, with a scale for each half of eight runs.
    Halves,
}

/// One run of a ggml block: its integers, and a K-quant's two small scales.
pub struct Run(pub [u8; RUN], pub [u8; 2]);

pub trait Format: 'static {
    const BITS: usize;
    const SCALES: Scales;
    /// Where the block has `d`; `dmin` follows it.
    const D_AT: usize = 0;

    const RUNS: usize = if matches!(Self::SCALES, Scales::Block) { 1 } else { 8 };
    const HEADER_BYTES: usize = if matches!(Self::SCALES, Scales::ScaleAndMin) { 4 * PANEL } else { 2 * PANEL };
    const RUN_BYTES: usize = Self::BITS * PLANE + if Self::RUNS > 1 { 2 * PANEL } else { 0 };
    const BLOCK_BYTES: usize = Self::HEADER_BYTES + Self::RUNS * Self::RUN_BYTES;

    fn run(block: &[u8], run: usize) -> Run;

    /// What the stored integers exceed the signed ones by.
    fn offset<S: Simd>() -> i32 {
        match (Self::SCALES, Self::BITS) {
            (Scales::ScaleAndMin, _) => 0,
            (_, 8) => S::Q8_OFFSET,
            (_, bits) => 1 << (bits - 1),
        }
    }
}

/// Calls a function that is generic over `<S, F: Format>`, or over `F` alone, with the format of a quantized type.
macro_rules! with_format {
    ($dtype:expr, $function:ident $(::<$simd:ty>)? ($($argument:expr),*)) => {{
        use $crate::cpu::packed::*;
        match $dtype {
            m3_quant::DType::Q8_0 => $function::<$($simd,)? Q8_0>($($argument),*),
            m3_quant::DType::Q6K => $function::<$($simd,)? Q6K>($($argument),*),
            m3_quant::DType::Q5K => $function::<$($simd,)? Q5K>($($argument),*),
            m3_quant::DType::Q5_0 => $function::<$($simd,)? Q5_0>($($argument),*),
            m3_quant::DType::Q4K => $function::<$($simd,)? Q4K>($($argument),*),
            m3_quant::DType::Q4_0 => $function::<$($simd,)? Q4_0>($($argument),*),
            float => unreachable!("{float} has no blocks"),
        }
    }};
}
pub(crate) use with_format;

macro_rules! format_of {
    ($name:ident, $bits:literal, $scales:ident $(, d at $d_at:literal)?, |$block:ident, $run:pat_param| $body:expr) => {
        pub struct $name;

        impl Format for $name {
            const BITS: usize = $bits;
            const SCALES: Scales = Scales::$scales;
            $(const D_AT: usize = $d_at;)?

            #[inline(always)]
            fn run($block: &[u8], $run: usize) -> Run {
                $body
            }
        }
    };
}

format_of!(Q8_0, 8, Block, |block, _| Run(field(&block[2..], 0, 255), [0; 2]));
format_of!(Q4_0, 4, Block, |block, _| Run(split_nibbles(&block[2..]), [0; 2]));
format_of!(Q5_0, 5, Block, |block, _| {
    let high = std::array::from_fn(|i| block[2 + i / 8] >> (i % 8) & 1);
    Run(join(split_nibbles(&block[6..]), high), [0; 2])
});
format_of!(Q4K, 4, ScaleAndMin, |block, run| {
    Run(field(&block[16 + run / 2 * RUN..], 4 * (run % 2), 15), scale_and_min(&block[4..], run))
});
format_of!(Q5K, 5, ScaleAndMin, |block, run| {
    let low = field(&block[48 + run / 2 * RUN..], 4 * (run % 2), 15);
    Run(join(low, field(&block[16..], run, 1)), scale_and_min(&block[4..], run))
});
format_of!(Q6K, 6, Halves, d at 208, |block, run| {
    let (half, quarter) = (run / 4, run % 4);
    let low = field(&block[64 * half + RUN * (quarter % 2)..], 4 * (quarter / 2), 15);
    Run(join(low, field(&block[128 + RUN * half..], 2 * quarter, 3)), [block[192 + 2 * run], block[193 + 2 * run]])
});

#[inline(always)]
fn field(bytes: &[u8], shift: usize, mask: u8) -> [u8; RUN] {
    let bytes = &bytes[..RUN];
    std::array::from_fn(|i| bytes[i] >> shift & mask)
}

#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; RUN] {
    let mut values = [0; RUN];
    for (i, byte) in bytes[..RUN / 2].iter().enumerate() {
        (values[i], values[i + RUN / 2]) = (byte & 15, byte >> 4);
    }
    values
}

#[inline(always)]
fn join(low: [u8; RUN], high: [u8; RUN]) -> [u8; RUN] {
    std::array::from_fn(|i| low[i] | high[i] << 4)
}

/// The six-bit scale and minimum of a run, from a K-quant's twelve bytes of them.
#[inline(always)]
fn scale_and_min(bytes: &[u8], run: usize) -> [u8; 2] {
    if run < 4 {
        [bytes[run] & 63, bytes[run + 4] & 63]
    } else {
        [bytes[run + 4] & 15 | bytes[run - 4] >> 6 << 4, bytes[run + 4] >> 4 | bytes[run] >> 6 << 4]
    }
}

/// The plane that holds the high bits of the weights `4 i..4 i + 4`, and the bit of each byte at which they start.
pub const fn high_bits(bits: usize, i: usize) -> (usize, i32) {
    let bit = i * (bits - 4);
    (4 + bit / 8, (bit % 8) as i32)
}

#[inline(always)]
fn planes<S: Simd, F: Format>(values: [u8; RUN]) -> [u32; 8] {
    let quads: [u32; 8] = bytemuck::cast(values);
    if F::BITS == 8 {
        return quads.map(|quad| quad ^ u32::from_le_bytes([S::Q8_OFFSET as u8; 4]));
    }
    let mut planes = [0; 8];
    for (i, quad) in quads.into_iter().enumerate() {
        planes[i % 4] |= (quad & 0x0f0f_0f0f) << (i / 4 * 4);
        if F::BITS > 4 {
            let (plane, bit) = high_bits(F::BITS, i);
            planes[plane] |= (quad >> 4 & 0x0f0f_0f0f) << bit;
        }
    }
    planes
}

/// Packs up to [`PANEL`] rows of ggml blocks.
#[inline(always)]
fn pack_panel<S: Simd, F: Format>(rows: &[u8], row_bytes: usize, block_bytes: usize, panel: &mut [u8]) {
    for (index, packed) in panel.chunks_exact_mut(F::BLOCK_BYTES).enumerate() {
        let (header, runs) = packed.split_at_mut(F::HEADER_BYTES);
        for (lane, row) in (0..PANEL).zip(rows.chunks_exact(row_bytes)) {
            let block = &row[index * block_bytes..][..block_bytes];
            for (scale, plane) in header.chunks_exact_mut(2 * PANEL).enumerate() {
                plane[2 * lane..][..2].copy_from_slice(&block[F::D_AT + 2 * scale..][..2]);
            }
            for (run, packed) in runs.chunks_exact_mut(F::RUN_BYTES).enumerate() {
                let Run(values, scales) = F::run(block, run);
                let (words, bytes) = packed.split_at_mut(F::BITS * PLANE);
                for (plane, word) in words.chunks_exact_mut(PLANE).zip(planes::<S, F>(values)) {
                    plane[4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
                }
                for (plane, scale) in bytes.chunks_exact_mut(PANEL).zip(scales) {
                    plane[lane] = scale;
                }
            }
        }
    }
}

fn panel_bytes_of<F: Format>(inputs: usize) -> usize {
    inputs / (F::RUNS * RUN) * F::BLOCK_BYTES
}

/// The bytes of one packed panel.
pub fn panel_bytes(dtype: DType, inputs: usize) -> usize {
    with_format!(dtype, panel_bytes_of(inputs))
}

fn pack<S: Simd, F: Format>(simd: S, tensor: &Tensor, packed: &mut [u8]) {
    let (dtype, inputs) = (tensor.dtype(), tensor.shape()[1]);
    let (row_bytes, block_bytes) = (dtype.row_bytes(inputs), dtype.block_bytes());
    let panels = packed.par_chunks_exact_mut(panel_bytes(dtype, inputs));
    panels.zip(tensor.bytes().par_chunks(PANEL * row_bytes)).for_each(|(panel, rows)| {
        simd.run(
            #[inline(always)]
            || pack_panel::<S, F>(rows, row_bytes, block_bytes, panel),
        )
    });
}

/// Zeroed memory, in huge pages if the system will give them: they fill faster, and spare the TLB.
pub fn large_pages(bytes: usize) -> std::io::Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// A matrix's weights: mapped from their file, and packed when the integer GEMM first wants them.
pub struct Weights {
    pub tensor: Tensor,
    packed: OnceLock<MmapMut>,
}

impl Weights {
    pub fn new(tensor: Tensor) -> Self {
        Self { tensor, packed: OnceLock::new() }
    }

    pub fn packed<S: Simd>(&self, simd: S) -> Result<&[u8]> {
        if let Some(packed) = self.packed.get() {
            return Ok(packed);
        }
        let (dtype, shape) = (self.tensor.dtype(), self.tensor.shape());
        let bytes = shape[0].div_ceil(PANEL) * panel_bytes(dtype, shape[1]);
        let mut packed = large_pages(bytes).context("out of memory for the weights; use a smaller variant")?;
        with_format!(dtype, pack::<S>(simd, &self.tensor, &mut packed));
        self.tensor.release();
        Ok(self.packed.get_or_init(|| packed))
    }
}
