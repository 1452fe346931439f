//! The one layout of weights that every kernel reads: the file's own integers and scales, in another order.
//!
//! A matrix is a series of bands of 16 rows. A band is its tiles of 64 columns, then a K-quant's headers. In a tile,
//! lane `4g + t` owns columns `16t..16t + 16` of rows `g` and `g + 8`, and a warp reads each part in one request:
//!
//! | Part | Bytes | Content |
//! |---|---|---|
//! | planes | 512 each | 16 bytes of each lane's values, row `g` first. Of 5- and 6-bit codes, the low four bits |
//! | high bits | 128 a bit | a word or two for each lane |
//! | scales | 64 | a word for each pair of lanes: two `d`s, or a K-quant's four small scales |
//!
//! Neighbouring columns lie 16 bits apart in a word, so one mask yields a pair of halves. A header holds `d` for rows
//! `g` and `g + 8`, then `dmin`, for four tiles. Rows and columns are padded with zeros.
//!
//! q8_r lies as an f16 matrix of half its width would, followed by its rows' scales. Each 256 codes of a row are
//! transposed as a square, which is the order in which `quantize` in `int8.cu` has a row of activations.
//!
//! Nothing is quantized again. q4_k grows by 2.8% and q5_k by 2.3%, because their 6-bit scales take a byte each. In the
//! fast precision, f32 and bf16 are held as f16.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use half::f16;
use half::slice::HalfFloatSliceExt;
use m3_quant::unpack::{RUN, Run, Scales, Unpack};
use m3_quant::{DType, Tensor, with_format};
use rayon::prelude::*;

use crate::packing::{PIECE_BYTES, gather};

pub const BAND: usize = 16;
pub const TILE: usize = 64;
const PLANE: usize = 512;
const SQUARE: usize = 256;

/// `Weights` in `weights.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Weights {
    pub address: u64,
    row_scales: u64,
    band_bytes: u64,
    dtype: u32,
    tiles: u32,
}

#[derive(Clone, Copy)]
pub struct Layout {
    dtype: DType,
    pub bands: usize,
    pub tiles: usize,
    /// Of tiles, in a band.
    pub chunks: usize,
    tile_bytes: usize,
    /// For four tiles.
    header_bytes: usize,
}

impl Layout {
    pub fn new(dtype: DType, rows: usize, cols: usize) -> Self {
        let (bits, header_bytes) = match dtype {
            DType::F32 => (32, 0),
            DType::F16 | DType::BF16 => (16, 0),
            DType::Q8R => return Self { dtype, ..Self::new(DType::F16, rows, cols.next_multiple_of(SQUARE) / 2) },
            DType::Q8_0 => (8, 0),
            DType::Q6K => (6, 32),
            DType::Q5K => (5, 64),
            DType::Q5_0 => (5, 0),
            DType::Q4K => (4, 64),
            DType::Q4_0 => (4, 0),
        };
        // `Tile::CHUNK`: the tiles that a warp reads at once.
        let chunk = 16_usize.div_ceil(bits).next_power_of_two();
        let tile_bytes = BAND * TILE * bits / 8 + if dtype.is_quantized() { 64 } else { 0 };
        let tiles = cols.div_ceil(TILE).next_multiple_of(chunk);
        Self { dtype, bands: rows.div_ceil(BAND), tiles, chunks: tiles / chunk, tile_bytes, header_bytes }
    }

    /// The columns, with their padding.
    pub fn width(&self) -> usize {
        self.tiles * TILE * if self.dtype == DType::Q8R { 2 } else { 1 }
    }

    fn band_bytes(&self) -> usize {
        self.tiles * self.tile_bytes + self.tiles / 4 * self.header_bytes
    }

    /// Without the scales of q8_r.
    fn tiled_bytes(&self) -> usize {
        self.bands * self.band_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.tiled_bytes() + if self.dtype == DType::Q8R { 4 * BAND * self.bands } else { 0 }
    }

    pub fn at(&self, address: u64) -> Weights {
        // The kernels for q8_r take no other type, and do not look.
        let dtype = DType::GGML.iter().position(|dtype| *dtype == self.dtype).unwrap_or_default() as u32;
        let row_scales = address + self.tiled_bytes() as u64;
        Weights { address, row_scales, band_bytes: self.band_bytes() as u64, dtype, tiles: self.tiles as u32 }
    }

    /// Packs a tensor on every core, and hands each piece to `send` with its offset.
    pub fn pack(&self, tensor: &Tensor, mut send: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let source = tensor.dtype();
        let band_bytes = self.band_bytes();
        let row_bytes = source.row_bytes(tensor.shape()[1]);
        let bands_at_once = PIECE_BYTES.div_ceil(band_bytes).min(self.bands);
        let mut piece = vec![0; bands_at_once * band_bytes];
        for (index, rows) in tensor.bytes().chunks(bands_at_once * BAND * row_bytes).enumerate() {
            let piece = &mut piece[..rows.len().div_ceil(BAND * row_bytes) * band_bytes];
            piece.par_chunks_mut(band_bytes).zip(rows.par_chunks(BAND * row_bytes)).for_each(|(band, rows)| {
                band.fill(0);
                for (index, row) in rows.chunks(row_bytes).enumerate() {
                    if source == DType::Q8R {
                        self.pack_rotated(row, Place::of(index), band);
                    } else if source.is_quantized() {
                        with_format!(source, pack_blocks(self, row, Place::of(index), band));
                    } else {
                        self.pack_floats(source, row, Place::of(index), band);
                    }
                }
            });
            send(index * bands_at_once * band_bytes, piece)?;
        }
        if source == DType::Q8R { send(self.tiled_bytes(), tensor.scale_bytes()) } else { Ok(()) }
    }

    fn pack_rotated(&self, row: &[u8], place: Place, band: &mut [u8]) {
        for (codes, tiles) in row.chunks(SQUARE).zip(band.chunks_mut(2 * self.tile_bytes)) {
            let mut square = [0; SQUARE];
            codes.iter().enumerate().for_each(|(index, &code)| square[index % 16 * 16 + index / 16] = code);
            for (index, codes) in square.chunks(32).enumerate() {
                place.put_planes(&mut tiles[index / 4 * self.tile_bytes..], index % 4, 2, codes);
            }
        }
    }

    fn pack_floats(&self, source: DType, row: &[u8], place: Place, band: &mut [u8]) {
        let converted = (source != self.dtype).then(|| {
            let mut values = vec![0.0; row.len() / source.block_bytes()];
            source.dequantize(row, &mut values);
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            halves
        });
        let row = converted.as_deref().map_or(row, bytemuck::cast_slice);
        for (index, values) in row.chunks(16 * self.dtype.block_bytes()).enumerate() {
            let tile = &mut band[index / 4 * self.tile_bytes..];
            let planes = self.dtype.block_bytes();
            place.put_planes(tile, index % 4, planes, values);
        }
    }
}

/// Where a row of a band lies: in which group of four lanes, and whether it is their first row or their second.
#[derive(Clone, Copy)]
struct Place {
    group: usize,
    second: usize,
}

impl Place {
    fn of(row: usize) -> Self {
        Self { group: row % 8, second: row / 8 }
    }

    /// Stores a lane's 16 values of this row, which take `planes` times 16 bytes.
    #[inline(always)]
    fn put_planes(self, tile: &mut [u8], quarter: usize, planes: usize, bytes: &[u8]) {
        for (plane, bytes) in (self.second * planes..).zip(bytes.chunks(16)) {
            put(tile, plane * PLANE + 16 * (4 * self.group + quarter), bytes);
        }
    }
}

#[inline(always)]
fn put(target: &mut [u8], at: usize, bytes: &[u8]) {
    target[at..at + bytes.len()].copy_from_slice(bytes);
}

fn pack_blocks<F: Unpack>(layout: &Layout, row: &[u8], place: Place, band: &mut [u8]) {
    let (tiles, headers) = band.split_at_mut(layout.tiles * layout.tile_bytes);
    let Place { group, second } = place;
    for (index, block) in row.chunks_exact(layout.dtype.block_bytes()).enumerate() {
        let d = &block[F::D_AT..][..2];
        for run in 0..F::RUNS {
            let Run(codes, small_scales) = F::run(block, run);
            let column = (index * F::RUNS + run) * RUN;
            let tile = &mut tiles[column / TILE * layout.tile_bytes..];
            let pair = column / RUN % 2;
            for (quarter, codes) in (2 * pair..).zip(codes.as_chunks().0) {
                pack_codes::<F>(codes, place, quarter, tile);
            }
            let scales = match F::SCALES {
                Scales::Block => [d[0], d[1]],
                Scales::ScaleAndMin => small_scales,
                Scales::Halves => small_scales.map(|scale| scale ^ 0x80),
            };
            put(tile, 128 * F::BITS + 4 * (2 * group + pair) + 2 * second, &scales);
        }
        let words = layout.header_bytes / 32;
        for (word, scale) in block[F::D_AT..].chunks(2).take(words).enumerate() {
            put(headers, 4 * ((8 * index + group) * words + word) + 2 * second, scale);
        }
    }
}

#[inline(always)]
fn pack_codes<F: Unpack>(codes: &[u8; 16], place: Place, quarter: usize, tile: &mut [u8]) {
    if F::BITS == 8 {
        return place.put_planes(tile, quarter, 1, &codes.map(|code| code ^ 0x80));
    }
    let lane = 4 * place.group + quarter;
    let eights: [u64; 2] = bytemuck::cast(*codes);
    put(tile, 16 * lane + 8 * place.second, bytemuck::bytes_of(&eights.map(|eight| gather(eight, 4))));
    let high_bits = F::BITS - 4;
    if high_bits > 0 {
        let [first, last] = eights.map(|eight| gather(eight >> 4, high_bits));
        let word = (first | last << (4 * high_bits)).to_le_bytes();
        if high_bits == 2 {
            put(tile, PLANE + 8 * lane + 4 * place.second, &word);
        } else {
            tile[PLANE + 4 * lane + place.second] = word[0];
            tile[PLANE + 4 * lane + place.second + 2] = word[2];
        }
    }
}
