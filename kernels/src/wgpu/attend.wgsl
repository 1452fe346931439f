// Attention for decoding, bound by reading the cache. A workgroup takes one row and up to four query heads that share
// their keys, as the four lanes of a vector. Positions come in tiles of THREADS, and split s takes tiles s, s + splits,
// and so on: the host need not know the position, and the order of a sum depends on nothing else.
//
// With `partial` it leaves each split's sums for merge.wgsl, followed by their highest score and their total weight.

#include "cache.wgsl"
#include "reduce.wgsl"

// For values, a thread takes eight columns of every SLICES-th position.
const SLICES = THREADS / OCTETS;

var<workgroup> query_columns: array<vec4<f32>, DIM>;
// A tile's weights; at the end, the slices' sums.
var<workgroup> exchange: array<vec4<f32>, 4 * THREADS>;

fn columns(quad: u32) -> mat4x4<f32> {
    let at = 4 * quad;
    return mat4x4(query_columns[at], query_columns[at + 1], query_columns[at + 2], query_columns[at + 3]);
}

fn run(group: vec3<u32>, thread: u32) {
    let row = group.z;
    let span = span_of(row / p.tokens);
    let seen = seen_by(span, row % p.tokens);
    if group.x * THREADS >= seen {
        return;
    }
    let bundles = (p.sharing + 3) / 4;
    let head = group.y / bundles;
    let first_query = head * p.sharing + group.y % bundles * 4;
    let count = min(4, (head + 1) * p.sharing - first_query);

    if thread < DIM / 4 {
        let quads = (first_query + min(vec4(0u, 1, 2, 3), vec4(count - 1))) * (DIM / 4) + thread;
        let turned = transpose(mat4x4(
            queries(row, quads.x), queries(row, quads.y), queries(row, quads.z), queries(row, quads.w),
        ));
        #for i in range(4)
        query_columns[4 * thread + {{ i }}] = turned[{{ i }}];
        #endfor
    }
    workgroupBarrier();

    var highest = vec4(MASKED);
    var total = vec4(0.0);
    #for i in range(8)
    var sums_{{ i }} = vec4(0.0);
    #endfor
    for (var first = group.x * THREADS; first < seen; first += p.splits * THREADS) {
        let is_seen = first + thread < seen;
        var scores = vec4(0.0);
        if is_seen {
            let cell = cell_of(span, first + thread);
            // Four loads are under way at once.
            for (var octet = 0u; octet < OCTETS; octet += 4) {
                #for i in range(4)
                let key_{{ i }} = decode(fetch(head, key_place(cell, octet + {{ i }})));
                #endfor
                #for i in range(8)
                scores = accumulate(scores, columns(2 * octet + {{ i }}), key_{{ i // 2 }}[{{ i % 2 }}]);
                #endfor
            }
        }
        scores *= p.scale;
        let higher = max(highest, workgroup_max(select(vec4(MASKED), scores, is_seen), thread));
        let faded = fade(highest, higher);
        let weights = weigh(scores, higher, vec4(is_seen));
        highest = higher;
        total = fma(total, faded, weights);
        exchange[thread] = weights;
        workgroupBarrier();

        #for i in range(8)
        sums_{{ i }} *= faded;
        #endfor
        // Past the last position the weights are zero, and that one is read again.
        for (var at = thread / OCTETS; at < min(THREADS, seen - first); at += 4 * SLICES) {
            #for turn in range(4)
            let cell_{{ turn }} = cell_of(span, min(first + at + {{ turn }} * SLICES, seen - 1));
            let value_{{ turn }} = decode(fetch(head, value_place(cell_{{ turn }}, thread % OCTETS)));
            #endfor
            let weights = mat4x4(exchange[at], exchange[at + SLICES], exchange[at + 2 * SLICES], exchange[at + 3 * SLICES]);
            #for i in range(8)
            #set col = "[" ~ i // 4 ~ "][" ~ i % 4 ~ "]"
            sums_{{ i }} =
                accumulate(sums_{{ i }}, weights, vec4(value_0{{ col }}, value_1{{ col }}, value_2{{ col }}, value_3{{ col }}));
            #endfor
        }
    }

    total = workgroup_sum(total, thread);
    #for half in range(2)
    #for i in range(4)
    exchange[4 * thread + {{ i }}] = sums_{{ 4 * half + i }};
    #endfor
    workgroupBarrier();
    if thread < 4 * OCTETS {
        var sums = vec4(0.0);
        for (var slice = 0u; slice < SLICES; slice++) {
            sums += exchange[4 * OCTETS * slice + thread];
        }
        let col = thread / 4 * 8 + {{ 4 * half }} + thread % 4;
        for (var i = 0u; i < count; i++) {
            #if "partial" in names
            let start = ((first_query + i) * p.splits + group.x) * (DIM + 2);
            set_partial(row, start + col, sums[i]);
            if col < 2 {
                set_partial(row, start + DIM + col, select(total[i], highest[i], col == 0));
            }
            #else
            set_output(row, (first_query + i) * DIM + col, sums[i] / total[i] * p.headroom);
            #endif
        }
    }
    workgroupBarrier();
    #endfor
}
