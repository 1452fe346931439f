// A Linear of a few rows, bound by reading the weights. It reads them once for ROWS rows, and keeps all in f32.
//
// Each team of 64 lanes takes STRIPS strips, and under SwiGLU half the teams take the gate's and half its partner's. Lane l
// takes patches l, l + 64, and so on, so that a team reads 1 KiB at a time. The order of a sum depends on nothing else, so
// every ROWS, STRIPS and number of teams gives a row the same bits. An RMS norm scales the finished sums.

#include "reduce.wgsl"
#include "weights.wgsl"
#include "finish.wgsl"

#set slots = ROWS * STRIPS
#set round = [slots, 512 * CLUSTER // THREADS] | min
const LANES = 64u;
const TEAMS = THREADS / LANES;
const TEAM_CLUSTERS = LANES / CLUSTER;
const ALL_STRIPS = TEAMS * STRIPS;
// Of each matrix.
const GROUP_STRIPS = ALL_STRIPS >> GATED;

var<workgroup> squares: array<f32, ROWS * TEAM_CLUSTERS>;
// At most 8 KiB, so many rows take several rounds.
var<workgroup> partial: array<vec4<f32>, {{ round }} * CLUSTERS>;
// By row, then by strip.
var<workgroup> totals: array<vec4<f32>, ROWS * ALL_STRIPS>;

fn add_squares(sum: f32, x: vec4<f32>) -> f32 {
    return fma(x.w, x.w, fma(x.z, x.z, fma(x.y, x.y, fma(x.x, x.x, sum))));
}

fn run(group: vec3<u32>, thread: u32) {
    let team = thread / LANES;
    let lane = thread % LANES;
    let first_row = group.x * ROWS;
    let last_run = p.octets / 4 - 1;

    var product = 0u;
    var first_strip = group.y * GROUP_STRIPS;
    #for later in range(1, PRODUCTS)
    if group.y >= p.first_group_{{ later }} {
        product = {{ later }}u;
        first_strip = (group.y - p.first_group_{{ later }}) * GROUP_STRIPS;
    }
    #endfor
    let matrix = product + team * STRIPS / GROUP_STRIPS;
    let own_strip = first_strip + team * STRIPS % GROUP_STRIPS;

    #for slot in range(slots)
    var sums_{{ slot }} = vec4(0.0);
    #endfor
    #set normalized = range(ROWS) if "gain" in names else []
    #for row in normalized
    var squares_{{ row }} = 0.0;
    #endfor
    #for name, format in formats
    if matrix == {{ loop.index0 }} {
        #for strip in range(STRIPS)
        let strip_{{ strip }} = start_of_{{ name }}(own_strip + {{ strip }});
        var next_{{ strip }} = fetch_{{ name }}(strip_{{ strip }}, min(lane / 4, last_run), lane % 4);
        #endfor
        for (var octet = lane; octet < p.octets; octet += LANES) {
            #if normalized
            let gains = mat2x4(gain(0, 2 * octet), gain(0, 2 * octet + 1));
            #endif
            #for strip in range(STRIPS)
            let raw_{{ strip }} = next_{{ strip }};
            #endfor
            #for some in range(ROWS) | batch(4)
            #for row in some
            // Past the edge the last row repeats, and is dropped.
            let row_{{ row }} = min(first_row + {{ row }}, p.rows - 1);
            var x_{{ row }} = mat2x4(input(row_{{ row }}, 2 * octet), input(row_{{ row }}, 2 * octet + 1));
            #endfor
            // Loads return in order, so an input that was asked for later would have to wait for these.
            #for strip in range(STRIPS) if some[-1] == ROWS - 1
            next_{{ strip }} = fetch_{{ name }}(strip_{{ strip }}, min((octet + LANES) / 4, last_run), lane % 4);
            #endfor
            #for row in some if normalized
            squares_{{ row }} = add_squares(add_squares(squares_{{ row }}, x_{{ row }}[0]), x_{{ row }}[1]);
            x_{{ row }} = mat2x4(x_{{ row }}[0] * gains[0], x_{{ row }}[1] * gains[1]);
            #endfor
            #for strip in range(STRIPS)
            #if some[0] == 0
            let patch_{{ strip }} = decode_{{ format.name }}(raw_{{ strip }}, lane % 4);
            #endif
            #for quad in range(2)
            #for row in some
            #set sums = "sums_" ~ (row * STRIPS + strip)
            {{ sums }} = accumulate({{ sums }}, patch_{{ strip }}[{{ quad }}], x_{{ row }}[{{ quad }}]);
            #endfor
            #endfor
            #endfor
            #endfor
        }
    }
    #endfor

    #for row in normalized
    squares_{{ row }} = cluster_sum(vec4(squares_{{ row }})).x;
    if team == 0 && lane % CLUSTER == 0 {
        squares[{{ row }} * TEAM_CLUSTERS + lane / CLUSTER] = squares_{{ row }};
    }
    #endfor

    #for first in range(0, slots, round)
    #for slot in range(first, first + round)
    sums_{{ slot }} = cluster_sum(sums_{{ slot }});
    #endfor
    if thread % CLUSTER == 0 {
        #for slot in range(round)
        partial[{{ slot }} * CLUSTERS + thread / CLUSTER] = sums_{{ first + slot }};
        #endfor
    }
    workgroupBarrier();
    if thread < {{ round }} * TEAMS {
        var total = vec4(0.0);
        for (var i = 0u; i < TEAM_CLUSTERS; i++) {
            total += partial[thread * TEAM_CLUSTERS + i];
        }
        let slot = {{ first }} + thread / TEAMS;
        totals[slot / STRIPS * ALL_STRIPS + thread % TEAMS * STRIPS + slot % STRIPS] = total;
    }
    workgroupBarrier();
    #endfor

    if thread < ROWS * GROUP_STRIPS {
        let row = thread / GROUP_STRIPS;
        let strip = thread % GROUP_STRIPS;
        #if normalized
        var total = 0.0;
        for (var i = 0u; i < TEAM_CLUSTERS; i++) {
            total += squares[row * TEAM_CLUSTERS + i];
        }
        let scale = inverse_deviation(total, 8 * p.octets, p.eps);
        #else
        let scale = 1.0;
        #endif
        let sums = scale * totals[ALL_STRIPS * row + strip];
        let up = scale * totals[ALL_STRIPS * row + strip + GROUP_STRIPS * GATED];
        #for product in range(PRODUCTS)
        if product == {{ product }} {
            finish_{{ product }}(first_row + row, first_strip + strip, sums, up);
        }
        #endfor
    }
}
