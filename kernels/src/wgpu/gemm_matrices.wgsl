// The multiplication of gemm.wgsl with cooperative matrices. The blocks of the tile are two abreast, so a subgroup's
// turns share their weights.

#include "matrices.wgsl"

#set rows, cols, turns = range(ROWS * 64 // THREADS // SIDE), range(COLS // 2 // SIDE), range(TURNS)
const BLOCK = vec2(2 * ROWS / BLOCKS, COLS / 2);
const INPUT_STRIDE = DEPTH + 8;
const WEIGHTS = vec2(DEPTH, COLS);

var<workgroup> inputs: array<f16, ROWS * INPUT_STRIDE>;
var<workgroup> weights: array<f16, DEPTH * COLS + 8 * {{ "COLS" if SIDE == 16 else "DEPTH" }}>;
// One matrix of each block. Nothing says which thread holds which sum, so they come out through here.
var<workgroup> results: array<f32, BLOCKS * SIDE * SIDE>;
// Where the subgroup's inputs and weights start.
var<private> own: vec2<u32>;
#for turn in turns
#for row in rows
#for col in cols
var<private> sums_{{ turn }}_{{ row }}_{{ col }}: Sums;
#endfor
#endfor
#endfor

fn corner_of(block: u32) -> vec2<u32> {
    return vec2(block / 2, block % 2) * BLOCK;
}

fn inputs_place(row: u32, quad: u32) -> u32 {
    return row * INPUT_STRIDE + 4 * quad;
}

// The strips of a gate and its partner alternate, so that every matrix holds both.
fn weights_place(matrix: u32, strip: u32, quad: u32) -> u32 {
    return right_place(WEIGHTS, 4 * quad, 4 * ((strip << GATED) + matrix));
}

fn put_inputs(place: u32, values: vec4<f16>) {
    #for i in range(4)
    inputs[place + {{ i }}] = values[{{ i }}];
    #endfor
}

fn put_weights(place: u32, values: mat4x4<f32>) {
    #for i in range(16)
    weights[place + right_place(WEIGHTS, {{ i // 4 }}, {{ i % 4 }})] = f16(values[{{ i // 4 }}][{{ i % 4 }}]);
    #endfor
}

fn start(thread: u32) {
    own = vec2(corner_of(subgroup).x * INPUT_STRIDE, right_place(WEIGHTS, 0, corner_of(subgroup).y));
    // Metal does not say what an empty matrix holds, so the zeros are loaded.
    for (var at = thread; at < SIDE * SIDE; at += THREADS) {
        results[at] = 0.0;
    }
    workgroupBarrier();
    let zeros = coopLoadT<Sums>(&results[0], SIDE);
    #for turn in turns
    #for row in rows
    #for col in cols
    sums_{{ turn }}_{{ row }}_{{ col }} = zeros;
    #endfor
    #endfor
    #endfor
}

fn multiply(thread: u32) {
    if !has_turn(0) {
        return;
    }
    for (var depth = 0u; depth < DEPTH; depth += SIDE) {
        #for col in cols
        let weights_{{ col }} = coopLoad{{ "T" if SIDE == 8 else "" }}<Right>(
            &weights[own.y + right_place(WEIGHTS, depth, {{ col * SIDE }})], right_stride(WEIGHTS));
        #endfor
        #for turn in turns
        if has_turn({{ turn }}) {
            let first = own.x + {{ turn }} * (ROWS / 2) * INPUT_STRIDE + depth;
            #for row in rows
            let inputs_{{ row }} = coopLoadT<Left>(&inputs[first + {{ row * SIDE }} * INPUT_STRIDE], INPUT_STRIDE);
            #for col in cols
            #set sums = "sums_" ~ turn ~ "_" ~ row ~ "_" ~ col
            {{ sums }} = coopMultiplyAdd(inputs_{{ row }}, weights_{{ col }}, {{ sums }});
            #endfor
            #endfor
        }
        #endfor
    }
}

fn results_at(quad: u32) -> vec4<f32> {
    return vec4(results[4 * quad], results[4 * quad + 1], results[4 * quad + 2], results[4 * quad + 3]);
}

fn finish_tile(thread: u32, first_row: u32, first_strip: u32) {
    const ACROSS = {{ cols | length }}u;
    const MATRIX_QUADS = SIDE * SIDE / 4;
    for (var round = 0u; round < {{ rows | length }} * ACROSS; round++) {
        #for turn in turns
        if has_turn({{ turn }}) {
            let at = block_of({{ turn }}) * SIDE * SIDE;
            #for row in rows
            #for col in cols
            if round == {{ row }} * ACROSS + {{ col }} {
                coopStoreT(sums_{{ turn }}_{{ row }}_{{ col }}, &results[at], SIDE);
            }
            #endfor
            #endfor
        }
        #endfor
        workgroupBarrier();
        for (var quad = thread << GATED; quad < BLOCKS * MATRIX_QUADS; quad += THREADS << GATED) {
            let within = vec2(quad % MATRIX_QUADS / (SIDE / 4), quad % (SIDE / 4) * 4);
            let at = corner_of(quad / MATRIX_QUADS) + vec2(round / ACROSS, round % ACROSS) * SIDE + within;
            finish(first_row + at.x, first_strip + ((at.y / 4) >> GATED), results_at(quad), results_at(quad + GATED));
        }
        workgroupBarrier();
    }
}
