// Attention for many tokens, bound by arithmetic, in f32. A workgroup takes 64 queries of one head, and goes through
// the positions 32 at a time with a running softmax, so that no score is ever stored.
//
// Queries, keys and values pass through workgroup memory in slices of 32 columns, and each is fetched while the one before
// is multiplied. Eight threads share four queries, which are the lanes of a vector. Of each tile a thread scores four
// positions, and of each slice of the values it sums one quad.

#include "cache.wgsl"

const TILE = 32u;
#set slices = range(DIM // 32)

// A slice of the queries by column, or the weights by position; then by bundle of queries. Here and in the next, a spare
// column puts a bundle's eight threads in different banks.
var<workgroup> bundles: array<vec4<f32>, TILE * 17>;
// A slice of the keys or the values, by position and then by quad.
var<workgroup> cached: array<vec4<f32>, TILE * 9>;
var<workgroup> of_threads: array<vec4<f32>, THREADS>;

fn put_cached(thread: u32, raw: Raw) {
    let at = thread % TILE * 9 + thread / TILE * 2;
    cached[at] = decode(raw)[0];
    cached[at + 1] = decode(raw)[1];
}

fn four_queries(rows: vec4<u32>, quad: u32) -> mat4x4<f32> {
    return transpose(mat4x4(queries(rows.x, quad), queries(rows.y, quad), queries(rows.z, quad), queries(rows.w, quad)));
}

fn run(group: vec3<u32>, thread: u32) {
    let span = span_of(group.z);
    let head = group.y / p.sharing;
    let bundle = thread / 8;
    let lane = thread % 8;
    // Work past the last token or position repeats it, and is dropped.
    let first_token = 64 * group.x + 4 * bundle;
    let tokens = min(first_token + vec4(0u, 1, 2, 3), vec4(p.tokens - 1));
    let rows = group.z * p.tokens + tokens;
    let seen = vec4(seen_by(span, tokens.x), seen_by(span, tokens.y), seen_by(span, tokens.z), seen_by(span, tokens.w));
    let end = seen_by(span, min(64 * group.x + 64, p.tokens) - 1);
    let first_quad = group.y * DIM / 4 + lane;
    let first_octet = thread / TILE;

    var highest = vec4(MASKED);
    var total = vec4(0.0);
    #for slice in slices
    #for i in range(4)
    var sums_{{ slice }}_{{ i }} = vec4(0.0);
    #endfor
    #endfor
    var cell = cell_of(span, min(thread % TILE, end - 1));
    var next = fetch(head, key_place(cell, first_octet));
    var next_queries = four_queries(rows, first_quad);
    for (var first = 0u; first < end; first += TILE) {
        #for i in range(4)
        var scores_{{ i }} = vec4(0.0);
        #endfor
        for (var slice = 1u; slice <= p.slices; slice++) {
            put_cached(thread, next);
            #for i in range(4)
            bundles[(4 * lane + {{ i }}) * 17 + bundle] = next_queries[{{ i }}];
            #endfor
            workgroupBarrier();
            let place =
                select(value_place(cell, first_octet), key_place(cell, first_octet + 4 * slice), slice < p.slices);
            next = fetch(head, place);
            next_queries = four_queries(rows, first_quad + 8 * (slice % (DIM / 32)));
            for (var quad = 0u; quad < 8; quad++) {
                let at = 4 * quad * 17 + bundle;
                let columns = mat4x4(bundles[at], bundles[at + 17], bundles[at + 34], bundles[at + 51]);
                #for i in range(4)
                scores_{{ i }} = accumulate(scores_{{ i }}, columns, cached[({{ 8 * i }} + lane) * 9 + quad]);
                #endfor
            }
            workgroupBarrier();
        }

        var higher = highest;
        #for i in range(4)
        let is_seen_{{ i }} = vec4(first + {{ 8 * i }} + lane) < seen;
        scores_{{ i }} *= p.scale;
        higher = max(higher, select(vec4(MASKED), scores_{{ i }}, is_seen_{{ i }}));
        #endfor
        of_threads[thread] = higher;
        workgroupBarrier();
        for (var other = 0u; other < 8; other++) {
            higher = max(higher, of_threads[8 * bundle + other]);
        }
        let faded = fade(highest, higher);
        highest = higher;
        total *= faded;
        #for i in range(4)
        let weights_{{ i }} = weigh(scores_{{ i }}, highest, is_seen_{{ i }});
        bundles[({{ 8 * i }} + lane) * 17 + bundle] = weights_{{ i }};
        total += weights_{{ i }};
        #endfor

        #for slice in slices
        put_cached(thread, next);
        workgroupBarrier();
        #if loop.last
        cell = cell_of(span, min(first + TILE + thread % TILE, end - 1));
        next = fetch(head, key_place(cell, first_octet));
        #else
        next = fetch(head, value_place(cell, first_octet + {{ 4 * slice + 4 }}));
        #endif
        #for i in range(4)
        sums_{{ slice }}_{{ i }} *= faded;
        #endfor
        for (var at = 0u; at < min(p.tile, end - first); at += 8) {
            #for step in range(8)
            let weight_{{ step }} = bundles[(at + {{ step }}) * 17 + bundle];
            let value_{{ step }} = cached[(at + {{ step }}) * 9 + lane];
            #for i in range(4)
            sums_{{ slice }}_{{ i }} = fma(weight_{{ step }}, vec4(value_{{ step }}[{{ i }}]), sums_{{ slice }}_{{ i }});
            #endfor
            #endfor
        }
        workgroupBarrier();
        #endfor
    }

    of_threads[thread] = total;
    workgroupBarrier();
    total = vec4(0.0);
    for (var other = 0u; other < 8; other++) {
        total += of_threads[8 * bundle + other];
    }
    let scale = p.headroom / total;
    #for slice in slices
    let by_query_{{ slice }} = transpose(mat4x4(
        #for i in range(4)
        sums_{{ slice }}_{{ i }} * scale,
        #endfor
    ));
    #endfor
    #for i in range(4)
    if first_token + {{ i }} < p.tokens {
        #for slice in slices
        set_output(rows[{{ i }}], first_quad + {{ 8 * slice }}, by_query_{{ slice }}[{{ i }}]);
        #endfor
    }
    #endfor
}
