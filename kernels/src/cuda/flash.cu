// Flash attention for many tokens, bound by the tensor cores. The queries and the cache are prepared already.
//
// A block of four warps takes 64 BANDS tokens of one head. Keys and values stream through STAGES of shared memory,
// in tiles that start at multiples of KEYS positions, so a result does not depend on how a sequence was divided.
#include "attention.cuh"

constexpr int THREADS = 128, STAGES = IS_TURING ? 1 : 2;

// Loads four 8x8 matrices of halves. Lanes 8m to 8m + 7 point at the rows of matrix m.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&m)[4], const u16* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
    }
}

// One warp's BANDS bands of 16 tokens. A lane holds two rows of each: g and g + 8.
template <int DIM, int BANDS, int KEYS>
struct Flash {
    // Eight halves of padding put a matrix's rows in different banks.
    using Tile = u16[KEYS][DIM + 8];

    u32 queries[BANDS][DIM / 16][4];
    float scores[BANDS][KEYS / 8][4];
    float sums[BANDS][DIM / 8][4] = {};
    float highest[BANDS][2], totals[BANDS][2] = {};

    static DEVICE u32 token(int band, int row) {
        return 16 * (BANDS * (4 * blockIdx.y + warp_id()) + band) + 8 * row + lane_id() / 4;
    }

    DEVICE void load_queries(const Attention& op) {
        UNROLL for (int i = 0; i < 2 * BANDS; i++) {
            const u64 row = blockIdx.x * op.tokens + min(token(i / 2, i % 2), op.tokens - 1);
            const u32* pairs = (const u32*)(op.queries + (row * op.heads + blockIdx.z) * DIM) + lane_id() % 4;
            UNROLL for (int j = 0; j < DIM / 8; j++) queries[i / 2][j / 2][j % 2 * 2 + i % 2] = pairs[4 * j];
            highest[i / 2][i % 2] = minus_infinity();
        }
    }

    // Positions from `length` on are filled with zeros: their cells may hold anything.
    static DEVICE void fill(const Attention& op, const Span& span, Tile (&stage)[2], u32 start, u32 length) {
        constexpr int PIECES = DIM / 8;
        const u32 head = blockIdx.z / (op.heads / op.cache_heads), column = threadIdx.x % PIECES * 8;
        UNROLL for (int first = 0; first < KEYS; first += THREADS / PIECES) {
            const u32 key = first + threadIdx.x / PIECES;
            const u64 at = u64(span.cell(min(start + key, length - 1))) * DIM + column;
            copy_async(&stage[0][key][column], op.cached<u16>(head) + at, start + key < length);
            copy_async(&stage[1][key][column], op.cached<u16>(op.cache_heads + head) + at, start + key < length);
        }
        commit_copies();
    }

    DEVICE void score(const Tile& keys) {
        const u16* rows = &keys[lane_id() % 8][lane_id() / 8 * 8];
        UNROLL for (int i = 0; i < BANDS * KEYS / 2; i++) scores[i % BANDS][i / BANDS / 4][i / BANDS % 4] = 0.0f;
        UNROLL for (int step = 0; step < DIM / 32; step++) {
            UNROLL for (int group = 0; group < KEYS / 8; group++) {
                u32 b[4];
                load_matrices<false>(b, rows + 8 * group * (DIM + 8) + 32 * step);
                UNROLL for (int half = 0; half < 2; half++) {
                    UNROLL for (int band = 0; band < BANDS; band++) {
                        mma(scores[band][group], queries[band][2 * step + half], b[2 * half], b[2 * half + 1]);
                    }
                }
            }
        }
    }

    DEVICE void mask(const Attention& op, u32 past, u32 start, u32 length) {
        UNROLL for (int i = 0; i < 2 * BANDS; i++) {
            const u32 limit = op.causal ? min(past + token(i / 2, i % 2) + 1, length) : length;
            const int visible = int(limit - start - lane_id() % 4 * 2);
            UNROLL for (int key = 0; key < KEYS / 4; key++) {
                if (key / 2 * 8 + key % 2 >= visible) scores[i / 2][key / 2][i % 2 * 2 + key % 2] = minus_infinity();
            }
        }
    }

    // Turns scores into weights, and fades what came before to match.
    DEVICE void soften(float scale) {
        UNROLL for (int i = 0; i < 2 * BANDS; i++) {
            const int band = i / 2, row = i % 2;
            float top = minus_infinity();
            UNROLL for (int key = 0; key < KEYS / 4; key++) top = fmaxf(top, scores[band][key / 2][2 * row + key % 2]);
            top = fmaxf(highest[band][row], lanes_max<4>(top) * scale);
            const float fade = fast_exp2(highest[band][row] - top);
            highest[band][row] = top;
            totals[band][row] *= fade;
            UNROLL for (int j = 0; j < DIM / 4; j++) sums[band][j / 2][2 * row + j % 2] *= fade;
            UNROLL for (int key = 0; key < KEYS / 4; key++) {
                float& score = scores[band][key / 2][2 * row + key % 2];
                // Not fused: the highest score must give exactly 1, however large it is.
                totals[band][row] += score = fast_exp2(score * scale - top);
            }
        }
    }

    DEVICE void add_values(const Tile& values) {
        const u16* rows = &values[lane_id() % 16][lane_id() / 16 * 8];
        UNROLL for (int step = 0; step < KEYS / 16; step++) {
            u32 weights[BANDS][4];
            UNROLL for (int i = 0; i < 4 * BANDS; i++) {
                const float* pair = scores[i / 4][2 * step + i / 2 % 2] + i % 2 * 2;
                weights[i / 4][i % 4] = to_halves(pair[0], pair[1]);
            }
            UNROLL for (int j = 0; j < DIM / 16; j++) {
                u32 b[4];
                load_matrices<true>(b, rows + 16 * step * (DIM + 8) + 16 * j);
                UNROLL for (int band = 0; band < BANDS; band++) {
                    mma(sums[band][2 * j], weights[band], b[0], b[1]);
                    mma(sums[band][2 * j + 1], weights[band], b[2], b[3]);
                }
            }
        }
    }

    DEVICE void store(const Attention& op) {
        UNROLL for (int i = 0; i < 2 * BANDS; i++) {
            const float gain = CACHE_HEADROOM / lanes_sum<4>(totals[i / 2][i % 2]);
            if (token(i / 2, i % 2) >= op.tokens) continue;
            const u32 row = blockIdx.x * op.tokens + token(i / 2, i % 2), column = blockIdx.z * DIM + lane_id() % 4 * 2;
            float* values = op.output.values[row] + column;
            u32* pairs = (u32*)(op.output.handover.halves[row] + column);
            UNROLL for (int j = 0; j < DIM / 8; j++) {
                const float even = sums[i / 2][j][i % 2 * 2] * gain, odd = sums[i / 2][j][i % 2 * 2 + 1] * gain;
                if (op.output.values.data) values[8 * j] = even, values[8 * j + 1] = odd;
                const u32 pair = to_halves(even * (1.0f / HANDOVER_HEADROOM), odd * (1.0f / HANDOVER_HEADROOM));
                if (op.output.handover.halves.data) pairs[4 * j] = pair;
            }
        }
    }

    DEVICE void run(const Attention& op) {
        __shared__ __align__(16) Tile stages[STAGES][2];
        const Span span = op.spans[blockIdx.x];
        const u32 past = span.past(), first = 64 * BANDS * blockIdx.y;
        const u32 length = past + (op.causal ? min(first + 64 * BANDS, op.tokens) : op.tokens);
        const u32 seen_by_all = op.causal ? past + first + 1 : length;
        const bool idle = first + 16 * BANDS * warp_id() >= op.tokens;
        fill(op, span, stages[0], 0, length);
        load_queries(op);
        ROLLED for (u32 start = 0, stage = 0; start < length; start += KEYS, stage ^= STAGES - 1) {
            if (STAGES == 1 && start > 0) {
                __syncthreads();
                fill(op, span, stages[0], start, length);
            }
            await_copies<0>();
            if (STAGES == 2 && start + KEYS < length) fill(op, span, stages[stage ^ 1], start + KEYS, length);
            if (idle) continue;
            score(stages[stage][0]);
            if (start + KEYS > seen_by_all) mask(op, past, start, length);
            soften(op.scale * (CACHE_HEADROOM * CACHE_HEADROOM));
            add_values(stages[stage][1]);
        }
        store(op);
    }
};

KERNEL(THREADS, 2) flash_32(ARGUMENTS Attention op) { Flash<32, 2, 64>().run(op); }
KERNEL(THREADS, 2) flash_64(ARGUMENTS Attention op) { Flash<64, 2, 64>().run(op); }
KERNEL(THREADS, 2) flash_128(ARGUMENTS Attention op) { Flash<128, 1, 32>().run(op); }
