// A Linear of many rows, bound by arithmetic. A workgroup takes a tile of ROWS by COLS, and goes through the inputs in
// steps. It fetches a step, multiplies the one before meanwhile, and then decodes it into workgroup memory. It multiplies
// with cooperative matrices of SIDE by SIDE, or in registers if SIDE is 0. Sums are f32, and in the order of the inputs.

#include "weights.wgsl"
#include "finish.wgsl"

alias Operand = {{ "f16" if HALVES else "f32" }};
// The inputs of a step, which are 64 bytes of a row.
const DEPTH = 16u << HALVES;
const QUADS = DEPTH / 4;
const RUN_STEPS = 32 / DEPTH;
const STRIPS = COLS / 4;
// Of each matrix.
const GROUP_STRIPS = STRIPS >> GATED;

#include "gemm_matrices.wgsl" if SIDE else "gemm_registers.wgsl"

fn finish(row: u32, quad: u32, sums: vec4<f32>, up: vec4<f32>) {
    #if HALVES
    let scale = row_scale(min(row, p.rows - 1), 0);
    finish_0(row, quad, scale * sums, scale * up);
    #else
    finish_0(row, quad, sums, up);
    #endif
}

fn run(group: vec3<u32>, thread: u32) {
    let first_row = group.x * ROWS;
    let first_strip = group.y * GROUP_STRIPS;
    #if SIDE
    start(thread);
    #endif

    // With halves every thread has one patch of a step. Neighbours fetch those of a gate and its partner together, and
    // then each takes its own: a branch around a load makes Mesa wait for it.
    let quad = thread % QUADS;
    let matrix = thread / QUADS % (1 + GATED);
    let strip = ((thread / QUADS) >> GATED) % GROUP_STRIPS;
    #for name, format in formats
    let start_{{ name }} = start_of_{{ name }}(first_strip + strip);
    #endfor
    // Mesa moves no arithmetic out of a loop, so places are worked out here.
    let own_weights = weights_place(matrix, strip, quad);
    let own_inputs = inputs_place(thread / 4, (thread % 4) << HALVES);
    #set turns = range(0, ROWS, THREADS // 4)
    #for turn in turns
    // Past the edge the last row repeats, and is dropped.
    let row_{{ turn }} = min(first_row + {{ turn }} + thread / 4, p.rows - 1);
    #if HALVES
    let start_{{ turn }} = row_{{ turn }} * p.input_stride + thread % 4;
    #endif
    #endfor

    let steps = 8 * p.octets / DEPTH;
    for (var step = 0u; step <= steps; step++) {
        #for name, format in formats
        var next_{{ name }} = Raw_{{ format.name }}();
        #endfor
        #for turn in turns
        var next_{{ turn }} = {{ "vec4<u32>" if HALVES else "vec4<f32>" }}();
        #endfor
        // Mesa would wait for these loads at once if they were carried round the loop, and without the branch it would
        // move them past the multiplication.
        if step < steps {
            #for name, _ in formats
            next_{{ name }} = fetch_{{ name }}(start_{{ name }}, step / RUN_STEPS, step % RUN_STEPS * QUADS + quad);
            #endfor
            #for turn in turns
            #if HALVES
            next_{{ turn }} = input(0, start_{{ turn }} + 4 * step);
            #else
            next_{{ turn }} = input(row_{{ turn }}, 4 * step + thread % 4);
            #endif
            #endfor
        }
        if step > 0 {
            multiply(thread);
        }
        workgroupBarrier();
        if QUADS * STRIPS == THREADS || thread < QUADS * STRIPS {
            let at = step % RUN_STEPS * QUADS + quad;
            #set gate_type, partner_type = formats[0][1].name, formats[-1][1].name
            var raw = next_matrix_0;
            #if GATED and gate_type == partner_type
            if matrix == 1 {
                raw = next_matrix_1;
            }
            #endif
            var decoded = decode_{{ gate_type }}(raw, at);
            #if gate_type != partner_type
            if matrix == 1 {
                decoded = decode_{{ partner_type }}(next_matrix_1, at);
            }
            #endif
            put_weights(own_weights, decoded[0]);
        }
        #for turn in turns
        #if HALVES
        put_inputs(own_inputs + inputs_place({{ turn }}, 0), vec4<f16>(unpack_halves(next_{{ turn }}.xy)));
        put_inputs(own_inputs + inputs_place({{ turn }}, 1), vec4<f16>(unpack_halves(next_{{ turn }}.zw)));
        #else
        put_inputs(own_inputs + inputs_place({{ turn }}, 0), next_{{ turn }});
        #endif
        #endfor
        workgroupBarrier();
    }
    finish_tile(thread, first_row, first_strip);
}
