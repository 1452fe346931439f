//! Measures the CPU's limits.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::packed::{PLANE, STREAM_GAP, large_pages};
use super::qgemm::PREFETCH;
use super::simd::Simd;
use crate::Limits;

const STREAM_BYTES: usize = (1 << 21) + STREAM_GAP;
/// Many times any last-level cache.
const STREAMED_BYTES: usize = 512 * STREAM_BYTES;
/// Enough independent sums to fill two FMA pipelines.
const SUMS: usize = 12;
const ROUNDS: usize = 10_000_000;

/// The best of several tries, in about a second.
pub fn measure_limits<S: Simd>(simd: S, pool: &ThreadPool) -> Result<Limits> {
    let mut memory = large_pages(STREAMED_BYTES).context("out of memory for measuring the bandwidth")?;
    let best = |work: &(dyn Fn() + Sync)| {
        let time = |_| pool.install(|| (Instant::now(), work()).0.elapsed().as_secs_f64());
        (0..7).map(time).fold(f64::INFINITY, f64::min)
    };
    pool.install(|| memory.par_chunks_mut(1 << 21).for_each(|page| page.fill(0x3c)));
    let reading = best(&|| memory.par_chunks(8 * STREAM_BYTES).for_each(|part| read(simd, part)));
    let multiplying = best(&|| drop(rayon::broadcast(|_| multiply(simd))));
    let flops = 2 * pool.current_num_threads() * ROUNDS * SUMS * S::LANES;
    Ok(Limits { bytes_per_second: STREAMED_BYTES as f64 / reading, flops_per_second: flops as f64 / multiplying })
}

/// In eight streams, as the weights of q8_0 are read.
fn read<S: Simd>(simd: S, bytes: &[u8]) {
    simd.run(
        #[inline(always)]
        || {
            let mut bits = simd.splat_int(0);
            let streams: [_; 8] = std::array::from_fn(|index| &bytes[index * STREAM_BYTES..][..STREAM_BYTES]);
            for plane in (0..STREAM_BYTES).step_by(PLANE) {
                for stream in streams {
                    for line in stream[plane..][..PLANE].chunks_exact(64) {
                        simd.prefetch(line.as_ptr().wrapping_add(PREFETCH / streams.len()));
                        for vector in line.chunks_exact(4 * S::LANES) {
                            bits = simd.or(bits, simd.load_ints(vector));
                        }
                    }
                }
            }
            black_box(bits);
        },
    )
}

fn multiply<S: Simd>(simd: S) {
    simd.run(
        #[inline(always)]
        || {
            let (mut sums, half) = (black_box([simd.splat(1.0); SUMS]), simd.splat(0.5));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = simd.mul_add(*sum, half, half);
                }
            }
            for sum in sums {
                black_box(simd.sum(sum));
            }
        },
    )
}
