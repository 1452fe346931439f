//! The float kernels: a register-tiled GEMM for many rows, and dot products for few.

use super::simd::{Element, Simd};

/// The depth that one call of [`gemm`] should cover, so that its panel stays in the near caches.
pub const DEPTH_BLOCK: usize = 256;

/// Added to the stride of staged rows, so that rows of a power-of-two width do not compete for cache sets.
pub const ROW_PADDING: usize = 16;

/// A row-major operand. `stride` counts elements.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    pub data: T,
    pub stride: usize,
}

/// `c[rows, cols] += a[rows, depth] · b[depth, cols]`, where `b` is a panel of `E`s, `S::TILE_COLS` wide, and `cols` is
/// a whole number of vectors up to that.
///
/// Each element of `c` takes its products one by one, in order, so its value does not depend on the tiling.
pub fn gemm<S: Simd, E: Element>(
    simd: S,
    [rows, cols, depth]: [usize; 3],
    a: Strided<&[f32]>,
    b: &[E],
    c: Strided<&mut [f32]>,
) {
    let b = bytemuck::cast_slice(&b[..depth * S::TILE_COLS]);
    match cols / S::LANES {
        4 if S::TILE_VECTORS >= 4 => tiles::<S, E, 4>(simd, rows, a, b, c),
        3 if S::TILE_VECTORS >= 3 => tiles::<S, E, 3>(simd, rows, a, b, c),
        2 => tiles::<S, E, 2>(simd, rows, a, b, c),
        _ => tiles::<S, E, 1>(simd, rows, a, b, c),
    }
}

fn tiles<S: Simd, E: Element, const VECTORS: usize>(
    simd: S,
    rows: usize,
    a: Strided<&[f32]>,
    b: &[u8],
    c: Strided<&mut [f32]>,
) {
    let mut row = 0;
    while row < rows {
        let a = Strided { data: &a.data[row * a.stride..], ..a };
        let c = Strided { data: &mut c.data[row * c.stride..], stride: c.stride };
        row += match rows - row {
            6.. => tile::<S, E, 6, VECTORS>(simd, a, b, c),
            4.. => tile::<S, E, 4, VECTORS>(simd, a, b, c),
            _ => tile::<S, E, 1, VECTORS>(simd, a, b, c),
        };
    }
}

/// One tile, summed in registers. Returns its rows.
#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn tile<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: Strided<&[f32]>,
    b: &[u8],
    c: Strided<&mut [f32]>,
) -> usize {
    simd.run(
        #[inline(always)]
        move || {
            let row_bytes = S::TILE_COLS * E::BYTES;
            let depth = b.len() / row_bytes;
            let mut a_rows = [&a.data[..depth]; ROWS];
            let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
            for row in 0..ROWS {
                a_rows[row] = &a.data[row * a.stride..][..depth];
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.load(&c.data[row * c.stride + vector * S::LANES..]);
                }
            }
            // Four steps at a time, so that the loop's own instructions do not crowd out the arithmetic.
            for (quad, b_rows) in b.chunks_exact(4 * row_bytes).enumerate() {
                let mut a_quads = a_rows;
                for row in 0..ROWS {
                    a_quads[row] = &a_rows[row].as_chunks::<4>().0[quad];
                }
                for k in 0..4 {
                    add_products::<S, E, ROWS, VECTORS>(simd, &a_quads, k, &b_rows[k * row_bytes..], &mut sums);
                }
            }
            for k in depth / 4 * 4..depth {
                add_products::<S, E, ROWS, VECTORS>(simd, &a_rows, k, &b[k * row_bytes..], &mut sums);
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    simd.store(sums[row][vector], &mut c.data[row * c.stride + vector * S::LANES..]);
                }
            }
        },
    );
    ROWS
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn add_products<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: &[&[f32]; ROWS],
    k: usize,
    b: &[u8],
    sums: &mut [[S::Floats; VECTORS]; ROWS],
) {
    let mut b_vectors = [simd.splat(0.0); VECTORS];
    for vector in 0..VECTORS {
        b_vectors[vector] = E::load(simd, &b[vector * S::LANES * E::BYTES..]);
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            sums[row][vector] = simd.pin(simd.mul_add(simd.splat(a[row][k]), b_vectors[vector], sums[row][vector]));
        }
    }
}

/// Turns row-major weights `[outputs, depth]` into the `b` of a [`gemm`]: `[depth, S::TILE_COLS]`.
/// Columns beyond the weights' outputs keep what they held.
pub fn pack_panel<S: Simd>(weights: Strided<&[f32]>, outputs: usize, panel: &mut [f32]) {
    // Sixteen steps of depth at a time, so that each cache line of either side is visited once.
    for (block, panel) in panel.chunks_mut(16 * S::TILE_COLS).enumerate() {
        for output in 0..outputs {
            let values = &weights.data[output * weights.stride + 16 * block..];
            for (panel_row, value) in panel.chunks_exact_mut(S::TILE_COLS).zip(values) {
                panel_row[output] = *value;
            }
        }
    }
}

/// The dot products of two rows of inputs with four rows of weights, which hold `E`s.
#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
pub fn dots<S: Simd, E: Element>(simd: S, inputs: [&[f32]; 2], weights: [&[u8]; 4]) -> [[f32; 4]; 2] {
    simd.run(
        #[inline(always)]
        move || {
            let mut sums = [[simd.splat(0.0); 4]; 2];
            for k in (0..inputs[0].len()).step_by(S::LANES) {
                let x = [simd.load(&inputs[0][k..]), simd.load(&inputs[1][k..])];
                for output in 0..4 {
                    let bytes = &weights[output][k * E::BYTES..];
                    // The same place in the next four rows.
                    simd.prefetch(bytes.as_ptr().wrapping_add(4 * weights[0].len()));
                    let weight = E::load(simd, bytes);
                    for row in 0..2 {
                        sums[row][output] = simd.mul_add(x[row], weight, sums[row][output]);
                    }
                }
            }
            let mut results = [[0.0; 4]; 2];
            for row in 0..2 {
                for output in 0..4 {
                    results[row][output] = simd.sum(sums[row][output]);
                }
            }
            results
        },
    )
}
