// The small ops, bound by latency. The grid's x is the row; where a row needs several blocks, they lie along y.
#include "output.cuh"
#include "weights.cuh"

constexpr int MAX_TERMS = 16;

DEVICE u32 column_id() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct Normalize {
    Rows<const float> input;
    Rows<float> output;   // or halves, if there are `row_scales`
    const float* weight;  // null for no norm
    const float* bias;    // null but for a layer norm
    float* row_scales;    // what each row of halves is divided by
    float eps;
    u32 width;
    u32 padded_width;  // of the output, which is filled up with zeros
    u32 padding;
};

// Gives every thread the block's sum of `sum`, and its maxima of `a` and `b`.
DEVICE void reduce(float (&scratch)[3][32], float& sum, float& a, float& b) {
    sum = lanes_sum(sum), a = lanes_max(a), b = lanes_max(b);
    if (blockDim.x == 32) return;
    if (lane_id() == 0) scratch[0][warp_id()] = sum, scratch[1][warp_id()] = a, scratch[2][warp_id()] = b;
    __syncthreads();
    const bool filled = lane_id() < blockDim.x / 32;
    sum = lanes_sum(filled ? scratch[0][lane_id()] : 0.0f);
    a = lanes_max(filled ? scratch[1][lane_id()] : 0.0f);
    b = lanes_max(filled ? scratch[2][lane_id()] : 0.0f);
}

// Normalises a row, or stages it for a GEMM or the exact GEMV, or both.
KERNEL(1024) normalize(ARGUMENTS Normalize op) {
    __shared__ float scratch[2][3][32];
    take_turn();
    const float* input = op.input[blockIdx.x];
    float mean = 0.0f;
    // Calls `body(column, centred value, weight, bias)`, with four columns' loads in flight at a time.
    const auto each_column = [&](u32 width, auto body) {
        ROLLED for (u32 first = threadIdx.x; first < width; first += 4 * blockDim.x) {
            float x[4], weight[4], bias[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 column = first + i * blockDim.x;
                x[i] = column < op.width ? input[column] : mean;
                weight[i] = column < op.width && op.weight ? op.weight[column] : 1.0f;
                bias[i] = column < op.width && op.bias ? op.bias[column] : 0.0f;
            }
            UNROLL for (int i = 0; i < 4; i++) body(first + i * blockDim.x, x[i] - mean, weight[i], bias[i]);
        }
    };

    float squares = 0.0f, peak = 0.0f, peak_bias = 0.0f;
    if (op.bias) {
        float sum = 0.0f, ignored[2] = {};
        each_column(op.width, [&](u32, float x, float, float) { sum += x; });
        reduce(scratch[0], sum, ignored[0], ignored[1]);
        mean = sum / op.width;
    }
    each_column(op.width, [&](u32, float x, float weight, float bias) {
        squares = fmaf(x, x, squares), peak = fmaxf(peak, fabsf(x * weight)), peak_bias = fmaxf(peak_bias, fabsf(bias));
    });
    reduce(scratch[1], squares, peak, peak_bias);
    const float gain = op.weight ? norm_gain(squares / op.width, op.eps) : 1.0f;

    const float scale = scale_for(fmaf(peak, gain, peak_bias));
    if (op.row_scales && threadIdx.x == 0) op.row_scales[blockIdx.x] = scale;
    const u64 row = blockIdx.x * op.output.stride;
    each_column(op.padded_width, [&](u32 column, float x, float weight, float bias) {
        if (column >= op.padded_width) return;
        const float value = fmaf(x * gain, weight, bias);
        if (op.row_scales) ((u16*)op.output.data)[row + column] = to_half(value * inverse_of_scale(scale));
        else op.output.data[row + column] = value;
    });
}

struct StageRuns {
    Rows<const float> input;
    Staged output;
    u32 width, padding;
};

// Stages a GEMV's input where no kernel has handed it over, with the same bits as if one had.
KERNEL(32) stage_runs(ARGUMENTS StageRuns op) {
    const u32 column = column_id();
    const float weight = column < op.width ? op.output.weight_of(column) : 1.0f;
    take_turn();
    op.output.store_run(blockIdx.x, column, column < op.width ? op.input[blockIdx.x][column] : 0.0f, weight);
}

struct Activate {
    Rows<const float> input;
    Rows<float> output;
    u32 is_gelu, width;
};

// As in cpu/math.rs.
DEVICE float gelu(float x) {
    const float t = __fdividef(1.0f, fmaf(fabsf(x), 0.2316419f, 1.0f));
    const float series =
        t * fmaf(t, fmaf(t, fmaf(t, fmaf(t, 1.3302745f, -1.8212559f), 1.7814779f), -0.35656378f), 0.31938153f);
    const float tail = 0.3989423f * series * fast_exp2(-0.5f * LOG2_E * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

DEVICE float elu(float x) { return x > 0.0f ? x : fmaf(x, 0.0f, fast_exp2(LOG2_E * x) - 1.0f); }

KERNEL(256) activate(ARGUMENTS Activate op) {
    take_turn();
    ROLLED for (u32 column = column_id(); column < op.width; column += gridDim.y * blockDim.x) {
        const float x = op.input[blockIdx.x][column];
        op.output[blockIdx.x][column] = op.is_gelu ? gelu(x) : elu(x);
    }
}

struct Gate {
    Rows<const float> gate, up;
    Rows<float> output;
    u32 width, padding;
};

KERNEL(256) gate(ARGUMENTS Gate op) {
    take_turn();
    ROLLED for (u32 column = column_id(); column < op.width; column += gridDim.y * blockDim.x) {
        op.output[blockIdx.x][column] = silu(op.gate[blockIdx.x][column]) * op.up[blockIdx.x][column];
    }
}

struct Lookup {
    Weights table;
    Rows<const u32> indices;
    u32 first_row, last_row;
};

struct Embed {
    Lookup lookups[MAX_TERMS];
    Output output;
    float scale;
    u32 width;
};

// A block takes 32 columns, and has a warp for each term, so that all the terms are in flight at once.
KERNEL(32 * MAX_TERMS) embed(ARGUMENTS Embed op) {
    __shared__ float terms[MAX_TERMS][32];
    const u32 column = 32 * blockIdx.y + lane_id(), first = 32 * blockIdx.y + 16 * lane_id();
    const float weight = op.output.handover.weight_of(column);
    take_turn();
    // Sixteen columns are one lane's share of a tile.
    if (lane_id() < 2 && first < op.width) {
        const Lookup& lookup = op.lookups[warp_id()];
        const u32 row = lookup.first_row + min(*lookup.indices[blockIdx.x], lookup.last_row - lookup.first_row);
        float values[2][16];
        read_exact(lookup.table, row / 16, first / 64, row % 8 * 4 + first / 16 % 4, values);
        UNROLL for (int i = 0; i < 16; i++) terms[warp_id()][first % 32 + i] = row & 8 ? values[1][i] : values[0][i];
    }
    __syncthreads();
    if (warp_id() > 0) return;
    float sum = 0.0f;
    for (u32 term = 0; term < blockDim.x / 32 && column < op.width; term++) sum += terms[term][lane_id()];
    op.output.store_for_gemv(blockIdx.x, column, op.scale * sum, weight, column < op.width);
}

struct Blend {
    Rows<const float> terms[MAX_TERMS];
    Rows<float> output;
    const float* weights;
    u32 count, width;
};

KERNEL(256) blend(ARGUMENTS Blend op) {
    take_turn();
    for (u32 column = column_id(); column < op.width; column += gridDim.y * blockDim.x) {
        float sum = 0.0f;
        _Pragma("unroll 4") for (u32 term = 0; term < op.count; term++) {
            sum += op.weights[term] * op.terms[term][blockIdx.x][column];
        }
        op.output[blockIdx.x][column] = sum;
    }
}

struct Copy {
    Rows<const u32> input;
    Rows<u32> output;
    Rows<const u32> steps;    // if not null, row r goes to slot steps[r] % slots of its row of the output
    Rows<const u32> indices;  // if not null, row r comes from row indices[r] of the input
    u32 slots, width, last_row, padding;
};

KERNEL(256) copy(ARGUMENTS Copy op) {
    take_turn();
    u32* output = op.output[blockIdx.x] + (op.steps.data ? u64(*op.steps[blockIdx.x] % op.slots) * op.width : 0);
    const u32* input = op.input[op.indices.data ? min(*op.indices[blockIdx.x], op.last_row) : blockIdx.x];
    for (u32 column = column_id(); column < op.width; column += gridDim.y * blockDim.x) {
        output[column] = input[column];
    }
}

KERNEL(32) increment(ARGUMENTS Rows<u32> counters) {
    take_turn();
    if (threadIdx.x == 0) ++*counters[blockIdx.x];
}

struct Correlate {
    Rows<const float> input;
    Rows<float> sums;
    u32 rows, width;
};

// The grid's x is the run of 256 columns. A block takes LINES lines of its triangle, and a thread one place in each.
KERNEL(256) correlate(ARGUMENTS Correlate op) {
    constexpr u32 RUN = 256, LINES = 8;
    take_turn();
    const u32 first = blockIdx.x * RUN, width = min(op.width - first, RUN), top = blockIdx.y * LINES, j = threadIdx.x;
    if (top >= width || j >= min(top + LINES, width)) return;
    float sums[LINES] = {};
    ROLLED for (u32 row = 0; row < op.rows; row++) {
        const float* x = op.input[row] + first;
        UNROLL for (u32 i = 0; i < LINES; i++) sums[i] = fmaf(x[min(top + i, width - 1)], x[j], sums[i]);
    }
    UNROLL for (u32 i = 0; i < LINES; i++) {
        const u32 line = top + i;
        if (j <= line && line < width) op.sums[blockIdx.x][line * (line + 1) / 2 + j] += sums[i];
    }
}
