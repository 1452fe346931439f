//! The ops. Each is as wide as a fused GPU kernel can be; a back end may spend one kernel on it, or three.
//!
//! An op's output is in another buffer than its inputs, except where its text says otherwise. No op hides a
//! non-finite value: one that goes in comes out, so the runtime can find it at the end of a stage.

use bytemuck::{Pod, Zeroable};
use m3_quant::DType;
use serde::{Deserialize, Serialize};

use crate::{Cache, Filter, Matrix, Table, View};

/// The most terms of an [`Embed`] or a [`Blend`].
pub const MAX_TERMS: usize = 16;

/// The most projections of a [`Linear`].
pub const MAX_PROJECTIONS: usize = 3;

/// The most inputs of a q8_r matrix. A GPU holds a row in the registers of one block of threads.
pub const MAX_INT8_INPUTS: usize = 16_384;

/// An f16 cache holds keys and values divided by this, which takes its range from 65,504 to a million.
pub const CACHE_HEADROOM: f32 = 16.0;

macro_rules! ops {
    ($($op:ident),*) => {
        /// One step of a [`Program`](crate::Program).
        #[derive(Clone, Serialize, Deserialize)]
        #[allow(clippy::large_enum_variant, reason = "programs are short, and built once")]
        pub enum Op {
            $($op($op)),*
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self {
                Self::$op(op)
            }
        })*
    };
}

ops!(
    Linear, Normalize, Activate, Gate, Attention, Conv, Embed, Gather, Blend, Sample, Record, Increment, CopyCache,
    Correlate
);

/// A normalisation of each row. No op may write its weights: a kernel can fetch them before its turn.
#[derive(Clone, Serialize, Deserialize)]
pub enum Norm {
    /// `x / sqrt(mean(x²) + eps) * weight`
    Rms { weight: View, eps: f32 },
    /// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`
    Layer { weight: View, bias: View, eps: f32 },
}

/// `x · matrixᵀ + bias`
#[derive(Clone, Serialize, Deserialize)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<View>,
}

/// What a [`Linear`] makes of its projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    /// The projections, side by side.
    None,
    /// The SiLU of the projections, side by side.
    Silu,
    /// `silu(first) * second`, of two projections of one width.
    SwiGlu,
}

/// `output = activation(projections(norm(input))) + residual`. The matrices may differ in type.
///
/// If one is q8_r, all are, and the normalised input is [quantized](m3_quant::rotated::quantize) as they were, in either
/// precision. Such an op has a residual or SwiGLU or neither, and no other activation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Linear {
    pub input: View,
    pub norm: Option<Norm>,
    pub projections: Vec<Projection>,
    pub activation: Activation,
    /// May be `output` itself. If it has fewer rows they repeat: row `r` takes row `r % residual.rows`.
    pub residual: Option<View>,
    pub output: View,
    /// Says that this product never has more than a few rows, even in a [`Bulk`](crate::Workload::Bulk) program. A back
    /// end may then run it as in a step.
    pub few_rows: bool,
    /// Says that only the next op reads `output`. A back end that hands it over in another way need not write it.
    pub transient: bool,
}

impl Linear {
    /// The projections of `input`, with nothing before or after.
    pub fn new<'a>(input: &View, projections: impl IntoIterator<Item = &'a Projection>, output: &View) -> Self {
        let projections = projections.into_iter().cloned().collect();
        let (input, output) = (input.clone(), output.clone());
        let activation = Activation::None;
        Self { input, norm: None, projections, activation, residual: None, output, few_rows: false, transient: false }
    }

    pub fn norm(self, norm: &Norm) -> Self {
        Self { norm: Some(norm.clone()), ..self }
    }

    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub fn plus(self, residual: &View) -> Self {
        Self { residual: Some(residual.clone()), ..self }
    }

    pub fn few_rows(self) -> Self {
        Self { few_rows: true, ..self }
    }

    pub fn transient(self) -> Self {
        Self { transient: true, ..self }
    }

    pub fn is_int8(&self) -> bool {
        self.projections[0].matrix.dtype == DType::Q8R
    }
}

/// `output = norm(input)`
#[derive(Clone, Serialize, Deserialize)]
pub struct Normalize {
    pub input: View,
    pub norm: Norm,
    pub output: View,
}

/// A function of each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Function {
    /// `x Φ(x)`, with the normal distribution's own `Φ` and not the tanh form.
    Gelu,
    /// `x` above zero, and `exp(x) - 1` below.
    Elu,
}

/// `output = function(input)`. The input may be `output` itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Activate {
    pub input: View,
    pub function: Function,
    pub output: View,
}

/// `output = silu(gate) * up`: a [`Linear`]'s SwiGLU, for when something must be added before it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gate {
    pub gate: View,
    pub up: View,
    pub output: View,
}

/// Where one sequence's earlier tokens are in a [`Cache`]: first the cells that it shares with other sequences, such
/// as a prompt, then its own. New tokens go into the cells after its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Span {
    pub shared_start: u32,
    pub shared_len: u32,
    pub own_start: u32,
    pub own_len: u32,
}

impl Span {
    /// The width of a buffer of spans.
    pub const WORDS: usize = 4;
    /// The column of `own_len`, which an [`Increment`] advances.
    pub const OWN_LEN: usize = 3;

    /// A sequence that shares nothing and has `len` tokens from cell `start`.
    pub fn own(start: usize, len: usize) -> Self {
        Self { own_start: start as u32, own_len: len as u32, ..Self::default() }
    }
}

/// Normalises and rotates the new tokens' queries and keys, stores their keys and values, then attends with a scale
/// of `1 / sqrt(head_dim)`. Query head `h` reads cache head `h / (heads / cache.heads)`.
///
/// Each sequence has `tokens = qkv.rows / spans.rows` new tokens, in consecutive rows. Token `t` has the position
/// `shared_len + own_len + t` and the cell `own_start + own_len + t`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attention {
    /// `[rows, (heads + 2 * cache.heads) * head_dim]`: queries, keys, values. The op may overwrite it.
    pub qkv: View,
    /// A norm over each query head and one over each key head, both RMS.
    pub qk_norm: Option<[Norm; 2]>,
    /// `[positions, rotary_dim]`: cosines, then sines. Value `i` of a head turns with value `i + rotary_dim / 2`;
    /// those from `rotary_dim` on stay as they are.
    pub rope: Option<View>,
    pub cache: Cache,
    /// One [`Span`] for each sequence, contiguous.
    pub spans: View,
    /// Whether a token sees only the positions up to its own, rather than all the new tokens.
    pub causal: bool,
    /// `[rows, heads * head_dim]`
    pub output: View,
    /// See [`Linear::transient`].
    pub transient: bool,
}

impl Attention {
    /// The query heads.
    pub fn heads(&self) -> usize {
        self.output.cols / self.cache.head_dim
    }

    /// The new tokens of each sequence.
    pub fn tokens(&self) -> usize {
        self.qkv.rows / self.spans.rows
    }
}

/// A convolution along rows: `output[t] = bias + Σₖ filter[:, k] · snake(input[origin + t + k * dilation]) + residual[t]`.
/// Rows outside `input` count as zeros. Its values keep f32's range and at least 19 bits in either precision.
#[derive(Clone, Serialize, Deserialize)]
pub struct Conv {
    pub input: View,
    /// The `alpha` of each input channel in `snake(x) = x + sin²(alpha x) / (alpha + 1e-9)`.
    pub snake: Option<View>,
    pub filter: Filter,
    pub bias: View,
    pub origin: isize,
    pub dilation: usize,
    /// May be `output` itself.
    pub residual: Option<View>,
    pub output: View,
}

/// One term of an [`Embed`]: the rows `first_row + indices[r]` of a table.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lookup {
    pub table: Table,
    pub first_row: usize,
    /// `[rows, 1]`, integers.
    pub indices: View,
}

/// `output = scale * Σ lookups`
#[derive(Clone, Serialize, Deserialize)]
pub struct Embed {
    pub lookups: Vec<Lookup>,
    pub scale: f32,
    pub output: View,
}

/// `output[r] = input[indices[r]]`, bit for bit.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gather {
    pub input: View,
    /// `[rows, 1]`, integers.
    pub indices: View,
    pub output: View,
}

/// `output = Σᵢ weights[i] * terms[i]`, summed in order. A term may be `output` itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Blend {
    pub terms: Vec<View>,
    /// `[1, terms]`: a buffer, so that one program serves every step of a schedule.
    pub weights: View,
    pub output: View,
}

/// The logits whose `top_k` highest, with their ties, are a [`Sample`]'s candidates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TopK {
    Conditional,
    Guided,
    /// A take has one row, not two, and its logits divided by `temperature` stand for the guided ones. Of the
    /// candidates, only the likeliest stay, down to the one with which they pass `top_p` of the probability.
    Unguided {
        temperature: f32,
        top_p: f32,
    },
}

impl TopK {
    /// The rows of logits, and of codes, for each take.
    pub fn rows(self) -> usize {
        if matches!(self, Self::Unguided { .. }) { 1 } else { 2 }
    }
}

/// What a [`Sample`] knows about one take.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Sampler {
    /// Low word, high word.
    pub seed: [u32; 2],
    pub step: u32,
    /// Before this step the stop code is left out, as if the head had no row for it.
    pub first_stop: u32,
    /// At least 1. It may exceed the number of codes.
    pub top_k: u32,
    pub guidance: f32,
    /// The step at which the stop code was first drawn, or [`Sampler::NONE`].
    pub stopped_at: u32,
    /// The first codebook that had a non-finite logit before the take stopped, or [`Sampler::NONE`].
    pub fault: u32,
}

impl Sampler {
    /// The width of a buffer of samplers.
    pub const WORDS: usize = 8;
    /// The column of `step`.
    pub const STEP: usize = 2;
    /// No step, codebook or forced code.
    pub const NONE: u32 = u32::MAX;

    /// At step 0, with no guidance.
    pub fn new(seed: u64, top_k: u32) -> Self {
        let seed = [seed as u32, (seed >> 32) as u32];
        Self { seed, step: 0, first_stop: 0, top_k, guidance: 1.0, stopped_at: Self::NONE, fault: Self::NONE }
    }
}

/// Draws one code for each take from `guided = unconditional + (conditional - unconditional) * guidance`.
///
/// The draw is the candidate with the highest `guided + `[`gumbel`](crate::random::gumbel), the lowest among equals.
/// That is a draw from the candidates' softmax, and needs no sort and no sum whose order would matter.
/// The stop code and a fault are noted in the take's [`Sampler`] and give code 0, so that the take can run on
/// harmlessly until the host looks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    /// `[2 * takes, codes]`: for each take, the conditional row, then the unconditional one.
    pub logits: View,
    pub top_k: TopK,
    /// Whether the last column is the stop code.
    pub has_stop: bool,
    pub codebook: u32,
    /// One [`Sampler`] for each take, contiguous.
    pub samplers: View,
    /// `[takes, 1]`: a code to take in place of the draw, or [`Sampler::NONE`]. Faults are still noted.
    pub forced: View,
    /// `[2 * takes, 1]`: the code, for both of a take's rows.
    pub codes: View,
}

/// Copies the words of each row into slot `steps[r] % slots` of that row of a ring, so that the host can collect
/// several runs' results at once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub input: View,
    /// `[rows, 1]`, integers.
    pub steps: View,
    /// `[rows, slots * input.cols]`
    pub ring: View,
}

/// Adds one to each integer of a column.
#[derive(Clone, Serialize, Deserialize)]
pub struct Increment {
    /// `[rows, 1]`
    pub counters: View,
}

/// Copies `cells` keys and values, bit for bit, from one cache to another of its kind.
#[derive(Clone, Serialize, Deserialize)]
pub struct CopyCache {
    pub from: Cache,
    pub from_cell: usize,
    pub to: Cache,
    pub to_cell: usize,
    pub cells: usize,
}

/// Adds the products of each row's values, two at a time, to their [moments](m3_quant::moments). It is for calibration.
#[derive(Clone, Serialize, Deserialize)]
pub struct Correlate {
    pub input: View,
    /// A row for each run of the input's columns, as wide as the first run's triangle.
    pub sums: View,
}
