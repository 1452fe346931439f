// A Linear with q8_r matrices, summed in integers by packed dot products. naga writes those out in plain arithmetic
// for an adapter that has no such instruction.
//
// A workgroup takes a tile of ROWS by 32 strips, and goes through the inputs 32 at a time. Threads form a square of 16
// by 16. Each takes every 16th row and two strips, which under SwiGLU are a gate's and its partner's.

#include "finish.wgsl"

// The words of a row in one step.
const WORDS = 8u;
const STRIPS = 32u;
#set rows = range(ROWS // 16)

var<workgroup> inputs: array<vec4<u32>, 2 * ROWS>;
var<workgroup> weights: array<vec4<u32>, WORDS * STRIPS>;

// Vector `at` of one of the tile's strips. Past an edge the last strip repeats, and its results are dropped.
fn strip_vector(tile: u32, place: u32, at: u32) -> vec4<u32> {
    let strip = min(tile * (STRIPS >> GATED) + place % (STRIPS >> GATED), p.matrix_0_rows - 1);
    #if GATED
    if place >= STRIPS / 2 {
        return matrix_1(strip, at);
    }
    #endif
    return matrix_0(strip, at);
}

fn dots(strip: vec4<u32>, x: u32) -> vec4<i32> {
    return vec4(dot4I8Packed(strip.x, x), dot4I8Packed(strip.y, x), dot4I8Packed(strip.z, x), dot4I8Packed(strip.w, x));
}

fn run(group: vec3<u32>, thread: u32) {
    let first_row = group.x * ROWS;
    let own_row = min(first_row + thread / 2 % ROWS, p.rows - 1);
    var next_inputs = input(own_row, thread % 2);
    var next_weights = strip_vector(group.y, thread / WORDS, thread % WORDS);
    #for row in rows
    var first_{{ row }} = vec4(0);
    var second_{{ row }} = vec4(0);
    #endfor

    let steps = p.octets / 4;
    for (var step = 0u; step < steps; step++) {
        if thread < 2 * ROWS {
            inputs[thread] = next_inputs;
        }
        weights[thread % WORDS * STRIPS + thread / WORDS] = next_weights;
        let after = min(step + 1, steps - 1);
        next_inputs = input(own_row, 2 * after + thread % 2);
        next_weights = strip_vector(group.y, thread / WORDS, WORDS * after + thread % WORDS);
        workgroupBarrier();
        for (var half = 0u; half < 2; half++) {
            #for word in range(4)
            let left_{{ word }} = weights[(4 * half + {{ word }}) * STRIPS + thread % 16];
            let right_{{ word }} = weights[(4 * half + {{ word }}) * STRIPS + thread % 16 + 16];
            #endfor
            #for row in rows
            let x_{{ row }} = inputs[2 * ({{ 16 * row }} + thread / 16) + half];
            #for word in range(4)
            first_{{ row }} += dots(left_{{ word }}, x_{{ row }}[{{ word }}]);
            second_{{ row }} += dots(right_{{ word }}, x_{{ row }}[{{ word }}]);
            #endfor
            #endfor
        }
        workgroupBarrier();
    }

    var sums = array(
        #for row in rows
        first_{{ row }}, second_{{ row }},
        #endfor
    );
    var scales = array(
        bitcast<vec4<f32>>(strip_vector(group.y, thread % 16, WORDS * steps)),
        bitcast<vec4<f32>>(strip_vector(group.y, thread % 16 + 16, WORDS * steps)),
    );
    for (var i = 0u; i < ROWS / 8; i += 1 + GATED) {
        let row = first_row + i / 2 * 16 + thread / 16;
        let scale = row_scale(min(row, p.rows - 1), 0);
        let own = vec4<f32>(sums[i]) * (scale * scales[i % 2]);
        let up = vec4<f32>(sums[i + GATED]) * (scale * scales[1]);
        finish_0(row, group.y * (STRIPS >> GATED) + i % 2 * 16 + thread % 16, own, up);
    }
}
