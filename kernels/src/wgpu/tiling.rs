//! How products are cut into workgroups. Every choice adds in the same order, so only the speed depends on it.

use serde::{Deserialize, Serialize};

use crate::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tiling {
    /// The rows and the columns of a GEMM's tile, when there are many rows.
    pub gemm: [usize; 2],
    /// The strips of weights that a thread of a GEMV takes, if it has room for their sums: 1 or 2.
    pub gemv_strips: usize,
    /// The most rows that share one read of the weights in a GEMV.
    pub gemv_rows: usize,
}

impl Tiling {
    /// What AMD's compiler makes the fewest instructions of, and is the likeliest to suit others too.
    pub const USUAL: Self = Self { gemm: [128, 128], gemv_strips: 2, gemv_rows: 16 };
    /// Its threads have up to 256 registers, and so room for the sums of 16 takes.
    pub const AMD: Self = Self { gemv_rows: 32, ..Self::USUAL };
    /// Its threads have 128. As in MLX, each of four subgroups takes 32 by 32 of a GEMM's tile.
    pub const APPLE: Self = Self { gemm: [64, 64], ..Self::USUAL };

    /// This one, and then those that may be faster at a workload.
    pub fn rivals(self, workload: Workload) -> Vec<Self> {
        let all =
            match workload {
                Workload::Bulk => [[128, 128], [128, 64], [64, 128], [64, 64]].map(|gemm| Self { gemm, ..self }),
                // Of those that are alike for the rows that are timed, the first counts.
                Workload::Step => [(1, self.gemv_rows), (2, 32), (2, 16), (1, 8)]
                    .map(|(gemv_strips, gemv_rows)| Self { gemv_strips, gemv_rows, ..self }),
            };
        [self].into_iter().chain(all.into_iter().filter(|&other| other != self)).collect()
    }
}
