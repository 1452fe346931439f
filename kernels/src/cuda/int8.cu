// Matrix products with q8_r weights: one pass makes the rows' 8-bit codes, and the GEMM sums in integers.
#include "gemm.cuh"

KERNEL(128, 2) int8_96(ARGUMENTS Gemm op) { gemm<int, 4, 12>(op); }
KERNEL(128, 2) int8_88(ARGUMENTS Gemm op) { gemm<int, 4, 11>(op); }
// With 2,048 outputs, a window's rows then fill 170 multiprocessors.
KERNEL(128, 2) int8_72(ARGUMENTS Gemm op) { gemm<int, 4, 9>(op); }
// Integer products are so quick that L2 may bound those. This reads a third less from it, in fewer and larger blocks.
KERNEL(256, 1) int8_120(ARGUMENTS Gemm op) { gemm<int, 8, 15>(op); }

struct Quantize {
    Rows<const float> input;
    Rows<const u16> halves;  // in place of `input`, if the op before has handed it over
    Rows<uint4> codes;
    float* row_scales;
    const float* weight;  // null for no norm
    const float* bias;    // null but for a layer norm
    float eps;
    u32 width;
    u32 group;   // 16, 64 or 256
    float gain;  // of the rotation
};

// Gives every thread the block's result. `join` reduces a warp.
template <class Join>
DEVICE float across_block(float (&scratch)[32], float value, Join join) {
    value = join(value);
    if (lane_id() == 0) scratch[warp_id()] = value;
    __syncthreads();
    return join(lane_id() < blockDim.x / 32 ? scratch[lane_id()] : 0.0f);
}

// One pass of the rotation, between registers that are STRIDE apart. It adds in the order of rotated.rs.
template <int STRIDE>
DEVICE void spread_registers(float (&x)[16]) {
    UNROLL for (int i = 0; i < 4; i++) {
        float* at = x + i * (4 / STRIDE);
        const float a = at[0], b = at[STRIDE], c = at[2 * STRIDE], d = at[3 * STRIDE];
        at[0] = (a + b) + (c - d), at[STRIDE] = (a + b) - (c - d);
        at[2 * STRIDE] = (c + d) + (a - b), at[3 * STRIDE] = (c + d) - (a - b);
    }
}

template <int STRIDE>
DEVICE void spread_lanes(float (&x)[16]) {
    UNROLL for (float& own : x) {
        const float partner = __shfl_xor_sync(WARP, own, STRIDE);
        own = (own + partner) + __shfl_xor_sync(WARP, own - partner, 2 * STRIDE);
    }
}

// A block normalises, rotates and quantizes one row, which it reads once and keeps in registers.
//
// Half a warp takes 256 columns, and a lane every 16th of them. It stores its codes side by side, so each 256 codes
// are transposed. weights.rs does the same to the weights.
KERNEL(1024) quantize(ARGUMENTS Quantize op) {
    __shared__ float scratch[3][32];
    const u32 first = threadIdx.x / 16 * 256 + threadIdx.x % 16;
    float x[16] = {};
    const auto each_column = [&](auto body) {
        UNROLL for (int i = 0; i < 16; i++) {
            if (first + 16 * i < op.width) body(x[i], first + 16 * i);
        }
    };
    if (op.halves.data) {
        const u16* halves = op.halves[blockIdx.x];
        each_column([&](float& value, u32 column) { value = from_half(halves[column]) * HANDOVER_HEADROOM; });
    } else {
        const float* input = op.input[blockIdx.x];
        each_column([&](float& value, u32 column) { value = input[column]; });
    }

    const auto add = [](float value) { return lanes_sum(value); };
    if (op.bias) {
        float sum = 0.0f;
        UNROLL for (float value : x) sum += value;
        const float mean = across_block(scratch[0], sum, add) / op.width;
        each_column([&](float& value, u32) { value -= mean; });
    }
    if (op.weight) {
        float squares = 0.0f;
        UNROLL for (float value : x) squares = fmaf(value, value, squares);
        const float gain = norm_gain(across_block(scratch[1], squares, add) / op.width, op.eps);
        each_column([&](float& value, u32 column) {
            value = fmaf(value * gain, op.weight[column], op.bias ? op.bias[column] : 0.0f);
        });
    }

    spread_lanes<1>(x);
    spread_lanes<4>(x);
    if (op.group >= 64) spread_registers<1>(x);
    if (op.group >= 256) spread_registers<4>(x);

    float peak = 0.0f;
    UNROLL for (float value : x) peak = larger_magnitude(peak, value);
    const float step = across_block(scratch[2], peak, [](float value) { return lanes_peak(value); }) * (1.0f / 127);
    const float inverse = step > 1e-30f ? 1.0f / step : 0.0f;
    u32 words[4] = {};
    UNROLL for (int i = 0; i < 16; i++) words[i / 4] |= (__float_as_uint(x[i] * inverse + ROUNDER) & 255) << i % 4 * 8;
    if (threadIdx.x < op.codes.stride) op.codes[blockIdx.x][threadIdx.x] = {words[0], words[1], words[2], words[3]};
    if (threadIdx.x == 0) op.row_scales[blockIdx.x] = step * op.gain;
}
