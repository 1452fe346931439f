//! Quantized weights as the integer GEMM reads them: the same integers and scales, interleaved across 32 outputs.
//!
//! With an output in each vector lane, one broadcast activation feeds many sums, and nothing is summed across lanes. A
//! matrix is several streams that are read side by side, which memory serves faster than one. Each goes panel by panel,
//! and a panel has 32 outputs:
//!
//! - `BITS` streams have a plane of 32 four-byte words for each run of 32 weights.
//! - The last has a header for each of ggml's blocks: 32 f16 scales, for [`Scales::ScaleAndMin`] 32 f16 scales of the
//!   minimums, and for each run of a K-quant two times 32 bytes.
//!
//! Byte `b` of a word belongs to weight `4 i + b`. Eight-bit weights have plane `i` to themselves. Narrower ones keep
//! their low nibble in plane `i % 4`, and their high bits in the planes after those, in order of `i`.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use m3_quant::unpack::{RUN, Run, Scales, Unpack};
use m3_quant::{DType, Tensor, with_format};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::simd::Simd;

/// The outputs of a panel.
pub const PANEL: usize = 32;
/// The bytes of a plane of words.
pub const PLANE: usize = 4 * PANEL;

/// Lies between streams, so that they do not compete for cache sets.
pub const STREAM_GAP: usize = 3 * PLANE;

/// A format as it lies in a panel.
pub trait Format: Unpack {
    const BLOCK_SCALE_BYTES: usize = if matches!(Self::SCALES, Scales::ScaleAndMin) { 4 * PANEL } else { 2 * PANEL };
    const RUN_SCALE_BYTES: usize = if Self::RUNS > 1 { 2 * PANEL } else { 0 };
    const HEADER_BYTES: usize = Self::BLOCK_SCALE_BYTES + Self::RUNS * Self::RUN_SCALE_BYTES;

    /// What the stored integers exceed the signed ones by.
    fn offset<S: Simd>() -> i32 {
        match (Self::SCALES, Self::BITS) {
            (Scales::ScaleAndMin, _) => 0,
            (_, 8) => S::Q8_OFFSET,
            (_, bits) => 1 << (bits - 1),
        }
    }
}

impl<F: Unpack> Format for F {}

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

/// One panel's part of each stream. Only the first `BITS` planes count.
pub struct Panel<'a> {
    pub planes: [&'a [[u8; PLANE]]; 8],
    pub headers: &'a [u8],
}

/// The sizes of a packed matrix's parts.
#[derive(Clone, Copy)]
pub struct Layout {
    panels: usize,
    runs: usize,
    bits: usize,
    header_bytes: usize,
}

impl Layout {
    pub fn new(dtype: DType, outputs: usize, inputs: usize) -> Self {
        fn of<F: Format>(panels: usize, runs: usize) -> Layout {
            Layout { panels, runs, bits: F::BITS, header_bytes: runs / F::RUNS * F::HEADER_BYTES }
        }
        with_format!(dtype, of(outputs.div_ceil(PANEL), inputs / RUN))
    }

    fn stream_bytes(self) -> usize {
        self.panels * self.runs * PLANE + STREAM_GAP
    }

    pub fn bytes(self) -> usize {
        self.bits * self.stream_bytes() + self.panels * self.header_bytes
    }

    pub fn panel(self, packed: &[u8], index: usize) -> Panel<'_> {
        let (streams, headers) = packed.split_at(self.bits * self.stream_bytes());
        let plane = |bit: usize| streams[bit % self.bits * self.stream_bytes()..].as_chunks().0;
        Panel {
            planes: std::array::from_fn(|bit| &plane(bit)[index * self.runs..][..self.runs]),
            headers: &headers[index * self.header_bytes..][..self.header_bytes],
        }
    }
}

/// Packs up to [`PANEL`] rows of ggml blocks.
#[inline(always)]
fn pack_panel<S: Simd, F: Format>(rows: &[u8], [row_bytes, block_bytes]: [usize; 2], parts: &mut [&mut [u8]]) {
    let (headers, streams) = parts.split_last_mut().expect("the headers come last");
    for (index, header) in headers.chunks_exact_mut(F::HEADER_BYTES).enumerate() {
        let (block_scales, run_scales) = header.split_at_mut(F::BLOCK_SCALE_BYTES);
        for (lane, row) in (0..PANEL).zip(rows.chunks_exact(row_bytes)) {
            let block = &row[index * block_bytes..][..block_bytes];
            for (scale, plane) in block_scales.chunks_exact_mut(2 * PANEL).enumerate() {
                plane[2 * lane..][..2].copy_from_slice(&block[F::D_AT + 2 * scale..][..2]);
            }
            for run in 0..F::RUNS {
                let Run(values, scales) = F::run(block, run);
                for (stream, word) in streams[..F::BITS].iter_mut().zip(planes::<S, F>(values)) {
                    stream[(index * F::RUNS + run) * PLANE + 4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
                }
                for (plane, scale) in run_scales[run * F::RUN_SCALE_BYTES..].chunks_exact_mut(PANEL).zip(scales) {
                    plane[lane] = scale;
                }
            }
        }
    }
}

fn pack<S: Simd, F: Format>(simd: S, tensor: &Tensor, layout: Layout, packed: &mut [u8]) {
    let row_bytes = tensor.dtype().row_bytes(tensor.shape()[1]);
    let (streams, headers) = packed.split_at_mut(layout.bits * layout.stream_bytes());
    let streams = streams.chunks_mut(layout.stream_bytes()).map(|stream| stream.chunks_mut(layout.runs * PLANE));
    let mut streams = Vec::from_iter(streams.chain([headers.chunks_mut(layout.header_bytes)]));
    let panels =
        Vec::from_iter((0..layout.panels).map(|_| Vec::from_iter(streams.iter_mut().flat_map(Iterator::next))));
    panels.into_par_iter().zip(tensor.bytes().par_chunks(PANEL * row_bytes)).for_each(|(mut parts, rows)| {
        simd.run(
            #[inline(always)]
            || pack_panel::<S, F>(rows, [row_bytes, tensor.dtype().block_bytes()], &mut parts),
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

    pub fn layout(&self) -> Layout {
        Layout::new(self.tensor.dtype(), self.tensor.shape()[0], self.tensor.shape()[1])
    }

    pub fn packed<S: Simd>(&self, simd: S) -> Result<&[u8]> {
        if let Some(packed) = self.packed.get() {
            return Ok(packed);
        }
        let layout = self.layout();
        let mut packed = large_pages(layout.bytes()).context("out of memory for the weights; use a smaller variant")?;
        with_format!(self.tensor.dtype(), pack::<S>(simd, &self.tensor, layout, &mut packed));
        self.tensor.release();
        Ok(self.packed.get_or_init(|| packed))
    }
}
