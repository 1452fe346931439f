//! Which of an adapter's features the shaders use, and the limits that they keep to. Planning needs nothing else.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::tiling::Tiling;
use crate::{Accuracy, Arithmetic, Capabilities, Operand, Precision, Queues};

/// A desktop can take memory back at any time, and a driver may then move ours to the host without a word.
const SPARE_BYTES: u64 = 512 << 20;
/// A binding starts at a multiple of 256 bytes.
pub(super) const BINDING_ALIGNMENT: usize = 64;
/// The workgroups along one side of a dispatch.
pub(super) const MOST_GROUPS: usize = 65_535;
/// The operations that a slow GPU does in the time that it reads a byte.
pub(super) const WORK_OF_A_BYTE: usize = 6;

/// How the shaders are written for one adapter. Its precision and its features decide the bits of a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Form {
    pub precision: Precision,
    /// Whether the GEMM holds its tiles as f16.
    pub halves: bool,
    pub subgroups: Option<Subgroups>,
    /// They need `halves`, `subgroups` and 32 KiB of workgroup memory.
    pub matrices: Option<Matrices>,
    /// Whether it has an instruction for dot products of four bytes.
    pub packed_dots: bool,
    pub bounds: Bounds,
    pub tiling: Tiling,
    /// Numbers a workgroup's threads from the last. Lavapipe takes each subgroup from one barrier to the next in turn, so
    /// there a missing barrier gives a wrong result in one order or the other.
    pub mirrored: bool,
}

/// The sizes between which a driver chooses, for each shader anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subgroups {
    pub smallest: usize,
    pub largest: usize,
}

/// Square cooperative matrices, with f16 operands and f32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matrices {
    /// 8 or 16.
    pub side: usize,
    /// Gives a subgroup two blocks, as one of 64 threads has, whatever its size.
    pub doubled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bounds {
    pub buffer_bytes: u64,
    /// Smaller buffers share blocks of this size. Metal has none.
    pub block_bytes: u64,
    pub binding_bytes: usize,
    /// The storage buffers of one dispatch.
    pub bindings: usize,
    pub workgroup_bytes: usize,
    /// The floating-point operations of one submission. Systems reset a GPU that takes about 2 s over one.
    pub submission_work: u64,
}

impl Bounds {
    /// WebGPU's default limits, and 0.7 s of work for an integrated GPU that reaches 150 GFLOP/s.
    pub const LEAST: Self = Self {
        buffer_bytes: 256 << 20,
        // The least that wgpu's allocator takes. Larger blocks would have larger gaps.
        block_bytes: 4 << 20,
        binding_bytes: 128 << 20,
        bindings: 8,
        workgroup_bytes: 16 << 10,
        submission_work: 100_000_000_000,
    };
}

impl Form {
    /// What every adapter can run.
    pub const fn plain(precision: Precision) -> Self {
        Self {
            precision,
            halves: false,
            subgroups: None,
            matrices: None,
            packed_dots: false,
            bounds: Bounds::LEAST,
            tiling: Tiling::USUAL,
            mirrored: false,
        }
    }

    /// This form and those with fewer features, each with what it leaves out, in words that follow a verb.
    pub fn fallbacks(self) -> Vec<(Self, &'static str)> {
        let plain = Self { halves: false, subgroups: None, matrices: None, ..self };
        let mut forms = vec![
            (self, ""),
            (Self { matrices: None, ..self }, " without cooperative matrices"),
            (plain, " with plain shaders"),
        ];
        forms.dedup_by_key(|(form, _)| *form);
        forms
    }

    /// The threads that are sure to be in one subgroup.
    pub(super) fn cluster(&self) -> usize {
        self.subgroups.map_or(1, |sizes| sizes.smallest.min(64))
    }

    pub(super) fn binding_words(&self) -> usize {
        self.bounds.binding_bytes / 4
    }

    /// How many things of `words` each go into one part of a resource: a power of two, so that the parts of two
    /// resources end together.
    pub(super) fn per_part(&self, words: usize) -> usize {
        1 << (self.binding_words() / words).clamp(1, MOST_GROUPS).ilog2()
    }

    /// The most rows that one dispatch may take, if each spans `words` of a binding and is so much `work`.
    pub(super) fn most_rows(&self, words: usize, work: u64) -> usize {
        let bound = (self.binding_words() - 2 * BINDING_ALIGNMENT) / words;
        bound.min((self.bounds.submission_work / work.max(1)) as usize).max(1)
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            largest_buffer: self.bounds.buffer_bytes,
            spare_bytes: SPARE_BYTES,
            uses_host_memory: false,
            queues: Queues::Shared,
            arithmetic: Arithmetic {
                step_products: Operand::F32,
                bulk_products: if self.halves { Operand::F16 } else { Operand::F32 },
                emulates_matrix_units: false,
                // wgpu has no cooperative matrices of integers.
                int8_is_faster: self.packed_dots && self.matrices.is_none(),
            },
            accuracy: if self.precision == Precision::Fast { Accuracy::F16 } else { Accuracy::F32 },
        }
    }
}

/// `0..len` in pieces of at most `most`, about equal, and where it is possible a multiple of `tile`.
pub(super) fn pieces(len: usize, most: usize, tile: usize) -> impl Iterator<Item = Range<usize>> {
    let tile = if most < tile { 1 } else { tile };
    let size = if len <= most { len } else { len.div_ceil(len.div_ceil(most / tile * tile)).next_multiple_of(tile) };
    runs(len, size)
}

/// `0..len` in runs of `size`, of which the last may be shorter.
pub(super) fn runs(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}
