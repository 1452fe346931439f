// An op's output, and the copy of it that saves the next matrix product a staging pass. staging.rs plans both.
#pragma once
#include "common.cuh"

// The power of two that brings `peak` to just under 2^15. Dividing by it rounds nothing.
DEVICE float scale_for(float peak) { return __uint_as_float((max(__float_as_uint(peak) >> 23 & 255, 30u) - 14) << 23); }
DEVICE float inverse_of_scale(float scale) { return __uint_as_float((254u << 23) - __float_as_uint(scale)); }

// What a norm multiplies by. A square that overflowed must not pass for a row of zeros, so it gives NaN.
DEVICE float norm_gain(float mean_square, float eps) { return fmaf(mean_square, 0.0f, rsqrtf(mean_square + eps)); }

// Halves that are handed to a GEMM are divided by this. That holds values up to 4e6; a larger one becomes an infinity,
// which the runtime reports.
constexpr float HANDOVER_HEADROOM = 64.0f;

// A GEMV takes its input in runs of 16 columns, which half a warp can write without seeing the rest of the row. So the
// kernel before does the part of an RMS norm that belongs to a column, and the GEMV the part that belongs to the row.
//
// This describes the four runs that one lane of a GEMV reads from four tiles, so there are four to 256 columns.
struct alignas(16) Runs {
    float scales[4];   // that each one's halves were divided by
    float squares[4];  // the sum of its values' squares, before the norm's weights
};

struct Staged {
    Rows<u16> halves;     // null if nothing is handed over
    Runs* runs;           // for a GEMV, whose rows of halves lie a multiple of 256 apart
    const float* weight;  // of the GEMV's norm, if it has one

    DEVICE float weight_of(u32 column) const { return weight ? weight[column] : 1.0f; }

    // For a kernel that has no register to hold it in until the end.
    DEVICE void prefetch_weight(u32 column) const {
        if (weight) asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + column));
    }

    // Called by a whole warp, with a run to each half.
    DEVICE void store_run(u32 row, u32 column, float value, float weight, bool wanted = true) const {
        if (!halves.data) return;
        const float weighted = value * weight;
        const float scale = scale_for(lanes_max<16>(fabsf(weighted))), squares = lanes_sum<16>(value * value);
        if (!wanted) return;
        halves[row][column] = to_half(weighted * inverse_of_scale(scale));
        Runs& own = runs[row * (halves.stride / 64) + column / 256 * 4 + column / 16 % 4];
        if (column % 16 == 0) own.scales[column / 64 % 4] = scale, own.squares[column / 64 % 4] = squares;
    }
};

struct Output {
    Rows<float> values;  // null if only a GEMM reads them, and has them handed over
    Staged handover;

    DEVICE void store_for_gemm(u32 row, u32 column, float value) const {
        if (values.data) values[row][column] = value;
        if (handover.halves.data) handover.halves[row][column] = to_half(value * (1.0f / HANDOVER_HEADROOM));
    }

    // Called as `store_run` is.
    DEVICE void store_for_gemv(u32 row, u32 column, float value, float weight, bool wanted = true) const {
        if (wanted) values[row][column] = value;
        handover.store_run(row, column, value, weight, wanted);
    }
};
