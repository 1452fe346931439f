// The arguments of every matrix product.
#pragma once
#include "output.cuh"
#include "weights.cuh"

enum Activation : u32 { NONE, SILU, SWIGLU };

struct Projection {
    Weights weights;
    const float* bias;
    u32 outputs;
    u32 bands;
    u32 first_column;  // of the op's output
    u32 first_block;   // along the grid's y; beyond the grid if the projection has no blocks of its own
};

struct Linear {
    Projection projections[3];
    // Aligned, and padded with zeros to the width of the matrices: halves, 8-bit codes, or in the exact precision floats.
    Rows<const u8> input;
    // For the GEMM: what each row was divided by. Null for an input that was handed over.
    const float* row_scales;
    // For the GEMV.
    const Runs* runs;
    float2* shares;  // [splits][rows][the grid's outputs]
    u32* arrivals;
    const u8* next_weights;  // the start of the next GEMV's, of which it fetches `next_bytes`
    u64 next_bytes;
    u32 norm_width;  // zero if the GEMV has no norm to finish
    float eps;
    Rows<const float> residual;
    Output output;
    u32 rows;
    u32 residual_rows;
    u32 input_tiles;  // that are not all padding
    Activation activation;

    DEVICE u32 projection_of_block() const {
        return (blockIdx.y >= projections[1].first_block) + (blockIdx.y >= projections[2].first_block);
    }
};

DEVICE float bias_of(const Projection& projection, u32 output) {
    return projection.bias && output < projection.outputs ? projection.bias[output] : 0.0f;
}
