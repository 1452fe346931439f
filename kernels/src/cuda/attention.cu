// Attention for a few tokens, bound by reading the cache. It also serves the exact precision and the q8_0 cache.
//
// A block takes four queries that share a cache head, so grouped heads read their keys once, and one split of the
// positions. Each key goes to dim / 8 lanes, which keep a running softmax. Positions are dealt to splits and lanes by
// their number alone, so a result does not depend on the batch or on where its cells lie. The split that ends last
// merges them all, in order.
#include "attention.cuh"
#include "split.cuh"

constexpr int THREADS = 256, QUERIES = 4, KEYS = 4, MAX_DIM = 256, MAX_SPLITS = 16;
// A split's share of a query is its sums, then its highest score and its total weight.
constexpr int SHARE_EXTRA = 2;

// Eight floats for each of `COUNT` lanes and each query, split and padded so that lanes meet in no bank.
template <int COUNT>
struct Octets {
    float4 quads[QUERIES][2][COUNT + 4];

    DEVICE float& at(u32 query, u32 lane, u32 i) { return ((float*)&quads[query][i / 4][lane])[i % 4]; }
};
using Queries = Octets<MAX_DIM / 8>;

// Where one head of a new token goes in the cache. `head` counts keys, then values.
template <class T>
DEVICE T* new_cell(const Attention& op, const Span& span, u32 token, u32 head) {
    return op.cached<T>(head, span.cell(span.past() + token));
}

// What a block works on. Queries are numbered token by token, through the heads of a group.
struct Work {
    u32 sequence, head, group, first, count, chunk, length;
    Span span;

    DEVICE Work(const Attention& op) {
        group = op.heads / op.cache_heads;
        const u32 blocks = (op.tokens * group + QUERIES - 1) / QUERIES;
        sequence = blockIdx.x / blocks, head = blockIdx.y, first = blockIdx.x % blocks * QUERIES;
        count = min(QUERIES, op.tokens * group - first);
        span = op.spans[sequence];
        chunk = THREADS * 8 / op.dim * KEYS;
        length = limit(op, count - 1);
    }

    DEVICE u32 token(u32 query) const { return (first + min(query, count - 1)) / group; }
    DEVICE u32 query_head(u32 query) const { return head * group + (first + min(query, count - 1)) % group; }
    DEVICE u32 limit(const Attention& op, u32 query) const {
        return span.past() + (op.causal ? token(query) + 1 : op.tokens);
    }
};

// Prepares the block's queries and, if no earlier launch did, the new keys and values that fall to this split.
template <class T>
DEVICE void prepare(const Attention& op, const Work& work, Queries& queries) {
    ROLLED for (u32 job = warp_id(); job < QUERIES + (op.stores_tokens ? 2 * op.tokens : 0); job += THREADS / 32) {
        const bool is_query = job < QUERIES;
        const u32 token = is_query ? work.token(job) : (job - QUERIES) / 2, position = work.span.past() + token;
        if (!is_query && position / work.chunk % gridDim.z != blockIdx.z) continue;
        const u32 cache_head = job % 2 * op.cache_heads + work.head;
        T* cell = new_cell<T>(op, work.span, token, cache_head);
        const u32 head = is_query ? work.query_head(job) : op.heads + cache_head;
        op.prepare_head(work.sequence * op.tokens + token, head, position, [&](u32 i, float value) {
            if (is_query) queries.at(job, i / 8, i % 8) = value * (op.scale * Eight<T>::SCALE);
            else store_in_cell(cell, op.dim, i, value);
        });
    }
    __syncthreads();
}

// A lane's running softmax over its keys, for its eight values of the head.
struct Running {
    float highest[QUERIES], total[QUERIES], sums[QUERIES][8];
};

template <class T>
DEVICE void scan(const Attention& op, const Work& work, const Queries& queries, Running& state) {
    const u32 lanes = op.dim / 8, piece = threadIdx.x % lanes, slot = threadIdx.x / lanes, slots = THREADS / lanes;
    const T* keys = op.cached<T>(work.head);
    const T* values = op.cached<T>(op.cache_heads + work.head);
    u32 limits[QUERIES];
    UNROLL for (int q = 0; q < QUERIES; q++) limits[q] = work.limit(op, q);

    ROLLED for (u32 start = blockIdx.z * work.chunk; start < work.length; start += gridDim.z * work.chunk) {
        Eight<T> key[KEYS], value[KEYS];
        UNROLL for (int k = 0; k < KEYS; k++) {
            // Past the end, the last cell stands in, and gets no weight.
            const u32 cell = work.span.cell(min(start + k * slots + slot, work.length - 1));
            key[k] = Eight<T>::load(keys, cell, piece, op.dim, op.cell_bytes);
            value[k] = Eight<T>::load(values, cell, piece, op.dim, op.cell_bytes);
        }
        // Without this the assembler puts the values' loads off until the scores are done.
        __syncwarp();
        float scores[QUERIES][KEYS] = {};
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const float4 low = queries.quads[q][0][piece], high = queries.quads[q][1][piece];
            const float query[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            UNROLL for (int k = 0; k < KEYS; k++) {
                UNROLL for (int i = 0; i < 8; i++) scores[q][k] = fmaf(query[i], key[k][i], scores[q][k]);
            }
        }
        ROLLED for (u32 step = lanes / 2; step > 0; step /= 2) {
            UNROLL for (int i = 0; i < QUERIES * KEYS; i++) {
                scores[i / KEYS][i % KEYS] += __shfl_xor_sync(WARP, scores[i / KEYS][i % KEYS], step);
            }
        }
        UNROLL for (int q = 0; q < QUERIES; q++) {
            float highest = state.highest[q];
            UNROLL for (int k = 0; k < KEYS; k++) {
                if (start + k * slots + slot >= limits[q]) scores[q][k] = minus_infinity();
                highest = fmaxf(highest, scores[q][k]);
            }
            const float fade = fast_exp2(state.highest[q] - highest);
            state.highest[q] = highest;
            state.total[q] *= fade;
            UNROLL for (int i = 0; i < 8; i++) state.sums[q][i] *= fade;
            UNROLL for (int k = 0; k < KEYS; k++) state.total[q] += scores[q][k] = fast_exp2(scores[q][k] - highest);
        }
        UNROLL for (int k = 0; k < KEYS; k++) {
            UNROLL for (int i = 0; i < 8; i++) {
                UNROLL for (int q = 0; q < QUERIES; q++) {
                    state.sums[q][i] = fmaf(scores[q][k], value[k][i], state.sums[q][i]);
                }
            }
        }
    }
}

// The lanes' softmaxes, brought to a common highest score so that they can be added.
struct Pooled {
    // On Turing, two threads that have the same values of the head share a place.
    static constexpr int PLACES = IS_TURING ? THREADS / 2 : THREADS;

    float highest[QUERIES][THREADS / 32];
    float totals[QUERIES][THREADS / 32];
    Octets<PLACES> sums;

    DEVICE float highest_of(u32 q) const { return fold(highest[q], [](float a, float b) { return fmaxf(a, b); }); }
    DEVICE float total_of(u32 q) const { return fold(totals[q], [](float a, float b) { return a + b; }); }

    DEVICE float sum_of(u32 q, u32 i, u32 lanes) {
        float sum = 0.0f;
        _Pragma("unroll 8") for (u32 at = i / 8; at < PLACES; at += lanes) sum += sums.at(q, at, i % 8);
        return sum;
    }

    DEVICE void gather(const Running& state, u32 lanes) {
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const float top = lanes_max(state.highest[q]);
            if (lane_id() == 0) highest[q][warp_id()] = top;
        }
        __syncthreads();
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const float fade = fast_exp2(state.highest[q] - highest_of(q));
            const float total = lanes_sum(threadIdx.x % lanes == 0 ? state.total[q] * fade : 0.0f);
            if (lane_id() == 0) totals[q][warp_id()] = total;
            UNROLL for (int half = 0; half < 2; half++) {
                const float* own = state.sums[q] + 4 * half;
                if (PLACES < THREADS && threadIdx.x >= PLACES) continue;
                sums.quads[q][half][threadIdx.x] = {own[0] * fade, own[1] * fade, own[2] * fade, own[3] * fade};
            }
        }
        __syncthreads();
        if constexpr (PLACES < THREADS) {
            if (threadIdx.x >= PLACES) add(state, threadIdx.x - PLACES);
            __syncthreads();
        }
    }

    DEVICE void add(const Running& state, u32 place) {
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const float fade = fast_exp2(state.highest[q] - highest_of(q));
            UNROLL for (int half = 0; half < 2; half++) {
                const float* own = state.sums[q] + 4 * half;
                const float4 sum = sums.quads[q][half][place];
                sums.quads[q][half][place] = {fmaf(own[0], fade, sum.x), fmaf(own[1], fade, sum.y),
                                              fmaf(own[2], fade, sum.z), fmaf(own[3], fade, sum.w)};
            }
        }
    }

    template <class Join>
    static DEVICE float fold(const float (&values)[THREADS / 32], Join join) {
        float result = values[0];
        UNROLL for (int warp = 1; warp < THREADS / 32; warp++) result = join(result, values[warp]);
        return result;
    }
};

DEVICE float merge_splits(const float* shares, u32 splits, u32 i, u32 dim) {
    float highest[MAX_SPLITS], totals[MAX_SPLITS], sums[MAX_SPLITS], top = LOWEST, total = 0.0f, sum = 0.0f;
    UNROLL for (int split = 0; split < MAX_SPLITS; split++) {
        const float* share = shares + min(split, splits - 1) * QUERIES * (dim + SHARE_EXTRA);
        sums[split] = load_coherent(share + i);
        highest[split] = load_coherent(share + dim);
        totals[split] = load_coherent(share + dim + 1);
    }
    UNROLL for (int split = 0; split < MAX_SPLITS; split++) top = fmaxf(top, highest[split]);
    UNROLL for (int split = 0; split < MAX_SPLITS; split++) {
        const float fade = split < splits ? fast_exp2(highest[split] - top) : 0.0f;
        total = fmaf(totals[split], fade, total);
        sum = fmaf(sums[split], fade, sum);
    }
    return sum / total;
}

template <class T>
DEVICE void attend(const Attention& op) {
    __shared__ Queries queries;
    __shared__ Pooled pooled;
    take_turn();
    const Work work(op);
    const u32 splits = min(gridDim.z, (work.length + work.chunk - 1) / work.chunk), lanes = op.dim / 8;
    if (blockIdx.z >= splits) return;

    prepare<T>(op, work, queries);
    Running state = {{LOWEST, LOWEST, LOWEST, LOWEST}};
    scan<T>(op, work, queries, state);
    pooled.gather(state, lanes);

    const auto each_value = [&](auto body) {
        ROLLED for (u32 at = threadIdx.x; at < work.count * op.dim; at += THREADS) body(at / op.dim, at % op.dim);
    };
    const auto store = [&](u32 q, u32 i, float value) {
        const u32 row = work.sequence * op.tokens + work.token(q), column = work.query_head(q) * op.dim + i;
        op.output.store_for_gemv(row, column, value * Eight<T>::SCALE, op.output.handover.weight_of(column));
    };
    if (splits == 1) {
        each_value([&](u32 q, u32 i) { store(q, i, pooled.sum_of(q, i, lanes) / pooled.total_of(q)); });
        return;
    }

    const u32 unit = blockIdx.x * gridDim.y + blockIdx.y, width = op.dim + SHARE_EXTRA;
    float* shares = op.shares + u64(unit) * gridDim.z * QUERIES * width;
    each_value([&](u32 q, u32 i) {
        float* share = shares + (blockIdx.z * QUERIES + q) * width;
        share[i] = pooled.sum_of(q, i, lanes);
        if (i == 0) share[op.dim] = pooled.highest_of(q), share[op.dim + 1] = pooled.total_of(q);
    });
    if (!arrives_last(op.arrivals + unit, splits)) return;
    each_value([&](u32 q, u32 i) { store(q, i, merge_splits(shares + q * width, splits, i, op.dim)); });
}

KERNEL(THREADS, 2) attend_f16(ARGUMENTS Attention op) { attend<u16>(op); }
KERNEL(THREADS, 2) attend_q8(ARGUMENTS Attention op) { attend<u8>(op); }
KERNEL(THREADS, 1) attend_f32(ARGUMENTS Attention op) { attend<float>(op); }

// Fills the cache ahead of a launch with several blocks to a sequence, and `queries` too if there are any. A warp takes
// one head of one row.
template <class T>
DEVICE void store_tokens(const Attention& op) {
    take_turn();
    const u32 row = blockIdx.x, token = row % op.tokens;
    const u32 head = (op.queries ? 0 : op.heads) + blockIdx.y * (blockDim.x / 32) + warp_id();
    if (head >= op.heads + 2 * op.cache_heads) return;
    const u32 position = op.spans[row / op.tokens].past() + token;
    T* target = op.prepared<T>(row, head);
    op.prepare_head(row, head, position, [&](u32 i, float x) { store_in_cell(target, op.dim, i, x); });
}

KERNEL(THREADS) store_tokens_f16(ARGUMENTS Attention op) { store_tokens<u16>(op); }
KERNEL(THREADS) store_tokens_q8(ARGUMENTS Attention op) { store_tokens<u8>(op); }
KERNEL(THREADS) store_tokens_f32(ARGUMENTS Attention op) { store_tokens<float>(op); }
