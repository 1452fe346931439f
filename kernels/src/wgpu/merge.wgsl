// Joins the splits of attend.wgsl. A workgroup takes one head of one row, and a thread one column.

#include "cache.wgsl"

fn run(group: vec3<u32>, col: u32) {
    let row = group.y;
    let tiles = (seen_by(span_of(row / p.tokens), row % p.tokens) + TILE - 1) / TILE;
    let first = group.x * p.splits * (DIM + 2);
    let end = first + min(tiles, p.splits) * (DIM + 2);

    var highest = MASKED;
    for (var start = first; start < end; start += DIM + 2) {
        highest = max(highest, partial(row, start + DIM));
    }
    var sum = 0.0;
    var total = 0.0;
    for (var start = first; start < end; start += DIM + 2) {
        let faded = fade(vec4(partial(row, start + DIM)), vec4(highest)).x;
        sum = fma(partial(row, start + col), faded, sum);
        total = fma(partial(row, start + DIM + 1), faded, total);
    }
    set_output(row, group.x * DIM + col, sum / total * p.headroom);
}
