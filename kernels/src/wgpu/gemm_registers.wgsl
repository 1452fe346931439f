// The multiplication of gemm.wgsl in registers. A thread takes every 16th row of the tile and two of its strips, so that
// in a full tile 16 reads of workgroup memory feed 256 multiply-adds.

const ACROSS = STRIPS / 2;
#set rows = range(ROWS // 16)
var<workgroup> inputs: array<vec4<Operand>, ROWS * QUADS>;
var<workgroup> weights: array<vec4<Operand>, DEPTH * STRIPS>;
#for row in rows
var<private> sums_{{ row }}: mat2x4<f32>;
#endfor

fn inputs_place(row: u32, quad: u32) -> u32 {
    return row * QUADS + quad;
}

// A thread's two strips are a gate's and its partner's.
fn weights_place(matrix: u32, strip: u32, quad: u32) -> u32 {
    return 4 * quad * STRIPS + ACROSS * matrix + strip;
}

fn put_inputs(place: u32, values: vec4<Operand>) {
    inputs[place] = values;
}

fn put_weights(place: u32, values: mat4x4<f32>) {
    #for col in range(4)
    weights[place + {{ col }} * STRIPS] = vec4<Operand>(values[{{ col }}]);
    #endfor
}

fn weights_at(quad: u32, strip: u32) -> mat4x4<f32> {
    return mat4x4(
        #for col in range(4)
        vec4<f32>(weights[(4 * quad + {{ col }}) * STRIPS + strip]),
        #endfor
    );
}

fn multiply(thread: u32) {
    for (var quad = 0u; quad < QUADS; quad++) {
        let first = weights_at(quad, thread % ACROSS);
        let second = weights_at(quad, thread % ACROSS + ACROSS);
        #for row in rows
        let x_{{ row }} = vec4<f32>(inputs[({{ 16 * row }} + thread / ACROSS) * QUADS + quad]);
        sums_{{ row }} =
            mat2x4(accumulate(sums_{{ row }}[0], first, x_{{ row }}), accumulate(sums_{{ row }}[1], second, x_{{ row }}));
        #endfor
    }
}

fn finish_tile(thread: u32, first_row: u32, first_strip: u32) {
    var all = array(
        #for row in rows
        sums_{{ row }}[0], sums_{{ row }}[1],
        #endfor
    );
    for (var i = 0u; i < ROWS / 8; i += 1 + GATED) {
        let row = first_row + i / 2 * 16 + thread / ACROSS;
        finish(row, first_strip + i % 2 * ACROSS + thread % ACROSS, all[i], all[i + GATED]);
    }
}
