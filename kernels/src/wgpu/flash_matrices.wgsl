// flash.wgsl with cooperative matrices, for a cache of halves. A workgroup takes 64 queries of one head, in blocks of 16,
// and goes through the positions 32 at a time. For the softmax, two threads share a query.
//
// A matrix's rows can be scaled only by a trip through workgroup memory. So a query keeps the score that its weights are
// relative to until another passes it by SLACK, which after the first tile is rare.

#include "cache.wgsl"
#include "matrices.wgsl"

#set rows, across, turns = range(16 // SIDE), 32 // SIDE, range(TURNS)
#set load = "coopLoadT" if SIDE == 8 else "coopLoad"
const TILE = 32u;
// In units of ln 2. Weights are lifted by the rest of the halves' range, so that small ones keep their bits.
const SLACK = 8.0;
const LIFT = 128.0;
// Far below every score, and yet many can be added up.
const UNSEEN = -1e30;
const KEYS = vec2(DIM, TILE);
const VALUES = vec2(TILE, DIM);
const SCORE_STRIDE = TILE + 4;
const WEIGHT_STRIDE = TILE + 8;

var<workgroup> keys: array<f16, (TILE + 8) * DIM>;
var<workgroup> values: array<f16, (TILE + 8) * DIM>;
// The sums also pass through here, and the queries through the next, in slices of 32 columns.
var<workgroup> scores: array<f32, 64 * SCORE_STRIDE>;
var<workgroup> weights: array<f16, 64 * WEIGHT_STRIDE>;
// The first position of the last tile in which a query's sums had to fade. It fills 16 bytes, or Mesa would read the
// arrays after it in small pieces.
var<workgroup> faded_at: array<atomic<u32>, 4>;

// A thread's 16 of its query's 32 columns.
fn own_scores(thread: u32) -> mat4x4<f32> {
    let at = thread / 2 * SCORE_STRIDE + thread % 2 * 16;
    return mat4x4(
        #for i in range(16)
        scores[at + {{ i }}],
        #endfor
    );
}

#for name, stride, type in [("scores", "SCORE_STRIDE", "f32"), ("weights", "WEIGHT_STRIDE", "f16")]
fn put_{{ name }}(thread: u32, own: mat4x4<f32>) {
    let at = thread / 2 * {{ stride }} + thread % 2 * 16;
    #for i in range(16)
    {{ name }}[at + {{ i }}] = {{ type }}(own[{{ i // 4 }}][{{ i % 4 }}]);
    #endfor
}

// Where a matrix of a turn's block starts.
fn in_{{ name }}(turn: u32, row: u32, col: u32) -> u32 {
    return (16 * block_of(turn) + row * SIDE) * {{ stride }} + col * SIDE;
}
#endfor

fn in_keys(position: u32, col: u32) -> u32 {
    return right_place(KEYS, col, position);
}

fn in_values(position: u32, col: u32) -> u32 {
    return right_place(VALUES, position, col);
}

// A thread brings one octet of two neighbouring positions.
#for name, one in [("keys", "key"), ("values", "value")]
fn fetch_{{ name }}(thread: u32, head: u32, span: Span, first: u32, end: u32) -> array<Raw, 2> {
    return array(
        #for i in range(2)
        fetch(head, {{ one }}_place(cell_of(span, min(first + thread % 16 * 2 + {{ i }}, end - 1)), thread / 16 % OCTETS)),
        #endfor
    );
}

fn put_{{ name }}(thread: u32, raw: array<Raw, 2>) {
    if 16 * OCTETS == THREADS || thread < 16 * OCTETS {
        let first = in_{{ name }}(thread % 16 * 2, thread / 16 * 8);
        #for position in range(2)
        let octet_{{ position }} = decode(raw[{{ position }}]);
        #for i in range(8)
        {{ name }}[first + in_{{ name }}({{ position }}, {{ i }})] = f16(octet_{{ position }}[{{ i // 4 }}][{{ i % 4 }}]);
        #endfor
        #endfor
    }
}
#endfor

// Writes a statement for each matrix of 32 columns of the subgroup's blocks.
#macro each_matrix(slice)
#for turn in turns
if has_turn({{ turn }}) {
    #for row in rows
    #for col in range(across)
    {{ caller(turn ~ "_" ~ row ~ "_" ~ (slice * across + col), "(" ~ turn ~ ", " ~ row ~ ", " ~ col ~ ")") }}
    #endfor
    #endfor
}
#endfor
#endmacro

#for turn in turns
#for row in rows
#for col in range(DIM // SIDE)
var<private> queries_{{ turn }}_{{ row }}_{{ col }}: Left;
var<private> sums_{{ turn }}_{{ row }}_{{ col }}: Sums;
#endfor
#endfor
#endfor
// Metal does not say what an empty matrix holds, so they are loaded.
var<private> zeros: Sums;

// Brings the queries into the halves' range, and gives what their scores must be multiplied by.
fn start(thread: u32, row: u32, first_quad: u32) -> f32 {
    var largest = vec4(0.0);
    #for quad in range(DIM // 8)
    let quad_{{ quad }} = queries(row, first_quad + {{ quad // 4 * 8 + quad % 4 }});
    largest = max(largest, abs(quad_{{ quad }}));
    #endfor
    let scales = scales_for_halves(max(largest, subgroupShuffleXor(largest, 1u)));
    put_scores(thread, mat4x4<f32>());
    if thread == 0 {
        atomicStore(&faded_at[0], 0);
    }
    #for slice in range(DIM // 32)
    put_weights(thread, mat4x4(
        #for quad in range(4 * slice, 4 * slice + 4)
        unpack_halves(pack_halves(scales.x * quad_{{ quad }})),
        #endfor
    ));
    workgroupBarrier();
    zeros = coopLoadT<Sums>(&scores[0], SCORE_STRIDE);
    #call(name, place) each_matrix(slice)
    queries_{{ name }} = coopLoadT<Left>(&weights[in_weights{{ place }}], WEIGHT_STRIDE);
    sums_{{ name }} = zeros;
    #endcall
    workgroupBarrier();
    #endfor
    return scales.y * p.scale;
}

fn score() {
    #for col in range(across)
    if has_turn(0) {
        #for turn in turns
        #for row in rows
        var scores_{{ turn }}_{{ row }} = zeros;
        #endfor
        #endfor
        #for depth in range(DIM // SIDE)
        let keys_{{ depth }} =
            {{ load }}<Right>(&keys[right_place(KEYS, {{ depth * SIDE }}, {{ col * SIDE }})], right_stride(KEYS));
        #for turn in turns
        if has_turn({{ turn }}) {
            #for row in rows
            #set name = turn ~ "_" ~ row
            scores_{{ name }} = coopMultiplyAdd(queries_{{ name }}_{{ depth }}, keys_{{ depth }}, scores_{{ name }});
            #if depth == DIM // SIDE - 1
            coopStoreT(scores_{{ name }}, &scores[in_scores({{ turn }}, {{ row }}, {{ col }})], SCORE_STRIDE);
            #endif
            #endfor
        }
        #endfor
        #endfor
    }
    #endfor
}

fn add_values() {
    #for depth in range(across)
    if has_turn(0) {
        #for col in range(DIM // SIDE)
        let values_{{ col }} =
            {{ load }}<Right>(&values[right_place(VALUES, {{ depth * SIDE }}, {{ col * SIDE }})], right_stride(VALUES));
        #endfor
        #for turn in turns
        if has_turn({{ turn }}) {
            #for row in rows
            let weights_{{ row }} = coopLoadT<Left>(&weights[in_weights({{ turn }}, {{ row }}, {{ depth }})], WEIGHT_STRIDE);
            #for col in range(DIM // SIDE)
            #set sums = "sums_" ~ turn ~ "_" ~ row ~ "_" ~ col
            {{ sums }} = coopMultiplyAdd(weights_{{ row }}, values_{{ col }}, {{ sums }});
            #endfor
            #endfor
        }
        #endfor
    }
    #endfor
}

#for slice in range(DIM // 32)
// Every thread must call it.
fn own_sums_{{ slice }}(thread: u32) -> mat4x4<f32> {
    #call(name, place) each_matrix(slice)
    coopStoreT(sums_{{ name }}, &scores[in_scores{{ place }}], SCORE_STRIDE);
    #endcall
    workgroupBarrier();
    return own_scores(thread);
}
#endfor

fn scale_sums(thread: u32, factor: f32) {
    #for slice in range(DIM // 32)
    put_scores(thread, own_sums_{{ slice }}(thread) * factor);
    workgroupBarrier();
    #call(name, place) each_matrix(slice)
    sums_{{ name }} = coopLoadT<Sums>(&scores[in_scores{{ place }}], SCORE_STRIDE);
    #endcall
    workgroupBarrier();
    #endfor
}

fn run(group: vec3<u32>, thread: u32) {
    let span = span_of(group.z);
    let head = group.y / p.sharing;
    // Work past the last token or position repeats it, and is dropped.
    let token = min(64 * group.x + thread / 2, p.tokens - 1);
    let row = group.z * p.tokens + token;
    let seen = seen_by(span, token);
    let end = seen_by(span, min(64 * group.x + 64, p.tokens) - 1);
    let first_quad = group.y * DIM / 4 + thread % 2 * 4;

    put_keys(thread, fetch_keys(thread, head, span, 0, end));
    let scale = start(thread, row, first_quad);
    var base = MASKED;
    var total = vec4(0.0);
    // It is finite if every score is.
    var witness = vec4(0.0);
    for (var first = 0u; first < end; first += TILE) {
        let own_values = fetch_values(thread, head, span, first, end);
        let next_keys = fetch_keys(thread, head, span, first + TILE, end);
        score();
        workgroupBarrier();

        var own = own_scores(thread) * scale;
        if first + TILE > seen {
            #for i in range(4)
            own[{{ i }}] = select(vec4(UNSEEN), own[{{ i }}], first + thread % 2 * 16 + {{ 4 * i }} + vec4(0u, 1, 2, 3) < vec4(seen));
            #endfor
        }
        witness += (own[0] + own[1]) + (own[2] + own[3]);
        let tops = max(max(own[0], own[1]), max(own[2], own[3]));
        var top = max(max(tops.x, tops.y), max(tops.z, tops.w));
        top = max(top, subgroupShuffleXor(top, 1u));
        var faded = 1.0;
        if top - base > SLACK {
            faded = fade(vec4(base), vec4(top)).x;
            total *= faded;
            base = top;
            atomicStore(&faded_at[0], first);
        }
        #for i in range(4)
        own[{{ i }}] = LIFT * fade(own[{{ i }}], vec4(base));
        total += own[{{ i }}];
        #endfor
        put_weights(thread, own);
        put_values(thread, own_values);
        put_keys(thread, next_keys);

        if workgroupUniformLoad(&faded_at[0]) == first && first > 0 {
            scale_sums(thread, faded);
        }
        add_values();
    }

    let all = unless_broken(vec4(sum_of(witness)), vec4(sum_of(total))).x;
    let factor = p.headroom / (all + subgroupShuffleXor(all, 1u));
    #for slice in range(DIM // 32)
    let sums_{{ slice }} = own_sums_{{ slice }}(thread) * factor;
    if 64 * group.x + thread / 2 < p.tokens {
        #for i in range(4)
        set_output(row, first_quad + {{ 8 * slice + i }}, sums_{{ slice }}[{{ i }}]);
        #endfor
    }
    workgroupBarrier();
    #endfor
}
