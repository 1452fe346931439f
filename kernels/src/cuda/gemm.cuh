// Matrix products for many rows, bound by the tensor cores.
//
// A block of WARPS warps takes 32 WARPS rows of weights against 8 GROUPS rows of input. The input streams through
// STAGES of shared memory. Each warp has two bands to itself (under SwiGLU, one of each matrix), so weights go straight
// to registers, one tile ahead, and are decoded once. Every shape sums in the same order, and so gives the same bits.
//
// `Sum` is float for operands of f16, or int for 8-bit codes. Two codes travel as one half would, and need no decoding.
#pragma once
#include "attention.cuh"
#include "linear.cuh"

struct Gemm : Linear {
    // If it has `queries`, the outputs are its heads, and are prepared for it in place of being stored.
    Attention attention;
};

constexpr int STAGES = IS_TURING ? 2 : 3;

// 64 halves of each row, as eight pieces. Odd rows swap neighbouring pieces, which keeps readers in different banks.
template <int GROUPS>
using Stage = uint4[8 * GROUPS][8];

// The input buffer has spare rows at its end, so the last block needs no guard.
template <int THREADS, int GROUPS>
DEVICE void fill_stage(const Linear& op, Stage<GROUPS>& stage, u32 tile) {
    if (tile < op.input_tiles) {
        const u32 row = threadIdx.x / 8, piece = threadIdx.x % 8;
        const u8* block = op.input[blockIdx.x * 8 * GROUPS];
        const u32 stride = op.input.stride, offset = row * stride + 128 * tile + 16 * piece;
        UNROLL for (int first = 0; first < 8 * GROUPS; first += THREADS / 8) {
            if (first + THREADS / 8 <= 8 * GROUPS || first + row < 8 * GROUPS) {
                copy_async(&stage[first + row][piece ^ row % 2], block + (offset + first * stride));
            }
        }
    }
    commit_copies();
}

template <class T, int THREADS, int GROUPS, class Sum>
DEVICE void accumulate(const Linear& op, const u8* const (&bands)[2], u32 band_tiles, Stage<GROUPS> (&stages)[STAGES],
                       Sum (&sums)[2][GROUPS][4]) {
    const u32 lane = lane_id();
    T tiles[2];
    typename T::Header headers[2];
    const auto fetch = [&](u32 tile) {
        UNROLL for (int band = 0; band < 2; band++) {
            headers[band].load(bands[band], band_tiles, tile, lane);
            tiles[band].load(bands[band] + tile * T::BYTES, lane);
        }
    };
    fetch(0);
    ROLLED for (u32 tile = 0, stage = 0; tile < op.input_tiles; tile++, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        await_copies<STAGES - 2>();
        fill_stage<THREADS, GROUPS>(op, stages[stage == 0 ? STAGES - 1 : stage - 1], tile + STAGES - 1);
        u32 operands[2][4][4];
        UNROLL for (int band = 0; band < 2; band++) tiles[band].decode(headers[band], lane, operands[band]);
        fetch(min(tile + 1, op.input_tiles - 1));
        UNROLL for (int half = 0; half < 2; half++) {
            const uint4* column = &stages[stage][lane / 4][(lane % 4 * 2 + half) ^ lane / 4 % 2];
            UNROLL for (int group = 0; group < GROUPS; group++) {
                const uint4 x = column[64 * group];
                mma(sums[0][group], operands[0][2 * half], x.x, x.y);
                mma(sums[1][group], operands[1][2 * half], x.x, x.y);
                mma(sums[0][group], operands[0][2 * half + 1], x.z, x.w);
                mma(sums[1][group], operands[1][2 * half + 1], x.z, x.w);
            }
        }
    }
}

// Does the work of `store_tokens`, to the same bits. A lane's outputs are 8 apart from `column`, so with a rotary width of
// 32 it holds both halves of two pairs.
template <class EachRow>
DEVICE void store_heads(const Attention& op, u32 rows, u32 column, EachRow each_row) {
    const u32 head = column / op.dim, first = column % op.dim;
    if (first < op.rotary && head < op.heads + op.cache_heads) {
        each_row([&](u32 row, float* (&values)[4]) {
            row = min(row, rows - 1);
            const float* angles = op.rope[op.spans[row / op.tokens].past() + row % op.tokens] + first;
            UNROLL for (int i = 0; i < 2; i++) {
                const float low = *values[i], high = *values[i + 2], cos = angles[8 * i], sin = angles[16 + 8 * i];
                *values[i] = fmaf(low, cos, -high * sin), *values[i + 2] = fmaf(high, cos, low * sin);
            }
        });
    }
    each_row([&](u32 row, float* (&values)[4]) {
        if (row >= rows) return;
        u16* target = op.prepared<u16>(row, head) + first;
        UNROLL for (int i = 0; i < 4; i++) store_cached(target + 8 * i, *values[i]);
    });
}

// A lane holds outputs `first` and `first + 8` of each band, for two rows of each group. All loads come before any
// store, so that they can be in flight together although the residual may be the output.
template <bool INT8, int GROUPS>
DEVICE void finish(const Gemm& op, const Projection& projection, u32 first, float (&sums)[2][GROUPS][4]) {
    const bool gated = op.activation == SWIGLU;
    const u32 first_row = blockIdx.x * 8 * GROUPS + lane_id() % 4 * 2, column = projection.first_column + first;
    const auto each_row = [&](auto body) {
        UNROLL for (int group = 0; group < GROUPS; group++) {
            UNROLL for (int odd = 0; odd < 2; odd++) {
                float *low = sums[0][group] + odd, *high = sums[1][group] + odd;
                float* values[4] = {low, low + 2, high, high + 2};
                body(first_row + 8 * group + odd, values);
            }
        }
    };
    float bias[4], weight_scale[4];
    bool wanted[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const bool second = gated && i >= 2;
        const Projection& own = second ? op.projections[1] : projection;
        const u32 output = first + 8 * (second ? i - 2 : i);
        bias[i] = bias_of(own, output);
        if constexpr (INT8) weight_scale[i] = output < own.outputs ? own.weights.row_scales[output] : 0.0f;
        wanted[i] = !second && first + 8 * i < projection.outputs;
    }

    const float* scales = op.row_scales + first_row;
    each_row([&](u32 row, float* (&values)[4]) {
        const float scale = op.row_scales && row < op.rows ? scales[row - first_row] : HANDOVER_HEADROOM;
        UNROLL for (int i = 0; i < 4; i++) {
            // In int8 it rounds as the CPU does, and so gives the same bits.
            if constexpr (INT8) *values[i] = *values[i] * (scale * weight_scale[i]) + bias[i];
            else *values[i] = fmaf(*values[i], scale, bias[i]);
        }
    });
    if (gated) {
        each_row([&](u32 row, float* (&values)[4]) {
            UNROLL for (int i = 0; i < 2; i++) {
                const float value = silu(*values[i]) * *values[i + 2];
                if (wanted[i] && row < op.rows) op.output.store_for_gemm(row, column + 8 * i, value);
            }
        });
        return;
    }
    if (op.attention.queries) {
        if constexpr (INT8) {
            // NVRTC gives other PTX from run to run if it may share these rows with the code above. In f16 it does not,
            // and there is no register for this.
            u32 base = first_row;
            asm volatile("" : "+r"(base));
            const auto each_row_anew = [&](auto body) {
                each_row([&](u32 row, float* (&values)[4]) { body(base + (row - first_row), values); });
            };
            if (wanted[0]) store_heads(op.attention, op.rows, column, each_row_anew);
        } else if (wanted[0]) {
            store_heads(op.attention, op.rows, column, each_row);
        }
        return;
    }
    if (op.residual.data) {
        // Rows come in steps of 1 and 7, which saves a division for each.
        const u32 period = op.residual_rows, leap = 7 % period;
        u32 at = first_row % period;
        each_row([&](u32 row, float* (&values)[4]) {
            const float* added = op.residual[at] + column;
            UNROLL for (int i = 0; i < 4; i++) *values[i] += wanted[i] && row < op.rows ? added[8 * i] : 0.0f;
            at += (row - first_row) % 2 ? leap : 1;
            at -= at >= period ? period : 0;
        });
    }
    each_row([&](u32 row, float* (&values)[4]) {
        float* output = op.output.values[row] + column;
        UNROLL for (int i = 0; i < 4; i++) {
            if (wanted[i] && row < op.rows) output[8 * i] = *values[i];
        }
    });
}

template <class Sum, int WARPS, int GROUPS>
DEVICE void gemm(const Gemm& op) {
    constexpr int THREADS = 32 * WARPS;
    constexpr bool INT8 = Sum(0.5) == 0;
    __shared__ Stage<GROUPS> stages[STAGES];
    UNROLL for (int tile = 0; tile < STAGES - 1; tile++) fill_stage<THREADS, GROUPS>(op, stages[tile], tile);

    const bool gated = op.activation == SWIGLU;
    const Projection& projection = op.projections[op.projection_of_block()];
    const u32 band = (WARPS * (blockIdx.y - projection.first_block) + warp_id()) * (gated ? 1 : 2);
    const u32 last = projection.bands - 1;
    const u8* const bands[2] = {
        projection.weights.band(min(band, last)),
        gated ? op.projections[1].weights.band(min(band, last)) : projection.weights.band(min(band + 1, last)),
    };
    float sums[2][GROUPS][4] = {};
    const u32 tiles = projection.weights.tiles;
    if constexpr (INT8) {
        int whole[2][GROUPS][4] = {};
        accumulate<Tile<F16>, THREADS, GROUPS>(op, bands, tiles, stages, whole);
        UNROLL for (int i = 0; i < 8 * GROUPS; i++) sums[i % 2][i / 8][i / 2 % 4] = whole[i % 2][i / 8][i / 2 % 4];
    } else {
        with_fast_type(projection.weights.type,
                       [&](auto tile) { accumulate<decltype(tile), THREADS, GROUPS>(op, bands, tiles, stages, sums); });
    }
    finish<INT8, GROUPS>(op, projection, 16 * band + lane_id() / 4, sums);
}
