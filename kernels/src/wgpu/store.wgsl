// The first pass of attention: normalises and rotates the new queries in place, and puts the new keys and values into
// the cache. A thread takes eight values of one head of one row.

#include "cache.wgsl"

var<workgroup> squares: array<f32, THREADS>;
var<workgroup> normalized: array<f32, 8 * THREADS>;

#if CACHE_CODES
// The bits of each thread's largest magnitude. Compared as bits, NaN is the largest.
var<workgroup> peaks: array<u32, THREADS>;

fn note_peak(x: mat2x4<f32>, thread: u32) {
    let bits = max(bitcast<vec4<u32>>(x[0]) & vec4(0x7fffffffu), bitcast<vec4<u32>>(x[1]) & vec4(0x7fffffffu));
    peaks[thread] = max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn peak_of(first: u32) -> f32 {
    return bitcast<f32>(max(max(peaks[first], peaks[first + 1]), max(peaks[first + 2], peaks[first + 3])));
}
#endif

fn put(head: u32, place: Place, x: mat2x4<f32>, thread: u32) {
    #if CACHE_CODES
    // Four threads share a scale, and up to eight the word that holds it.
    let first = thread / min(OCTETS, 8) * min(OCTETS, 8);
    let both = vec4(peak_of(first), peak_of(first + min(OCTETS, 8) - 4), 0.0, 0.0);
    let scales = pack_halves(unless_broken(both, both / 127.0)).x;
    let largest = max(127.0 * unpack2x16float(scales)[place.w], 1e-30);
    set_cache(head, place.x, pack4x8snorm(x[0] / largest));
    set_cache(head, place.y, pack4x8snorm(x[1] / largest));
    if thread == first {
        set_cache(head, place.z, scales);
    }
    #elif CACHE_HALVES
    set_cache(head, place.x, vec4(pack_halves(x[0] / p.headroom), pack_halves(x[1] / p.headroom)));
    #else
    set_cache(head, place.x, bitcast<vec4<u32>>(x[0]));
    set_cache(head, place.x + place.y, bitcast<vec4<u32>>(x[1]));
    #endif
}

fn run(group: vec3<u32>, thread: u32) {
    let row = group.y;
    let span = span_of(row / p.tokens);
    let position = span.shared_len + span.own_len + row % p.tokens;
    let octet = thread % OCTETS;

    // Query heads come first, then those of keys, then those of values.
    let slot = (group.x * THREADS + thread) / OCTETS;
    let heads = p.cache_rows * p.sharing;
    let is_query = slot < heads;
    let is_key = !is_query && slot < heads + p.cache_rows;
    let is_value = !is_query && !is_key && slot < heads + 2 * p.cache_rows;
    let head = select((slot - heads) % p.cache_rows, slot, is_query);
    let quad = 2 * (head * OCTETS + octet);
    var x: mat2x4<f32>;
    if is_query {
        x = mat2x4(queries(row, quad), queries(row, quad + 1));
    } else if is_key {
        x = mat2x4(keys(row, quad), keys(row, quad + 1));
    } else if is_value {
        x = mat2x4(values(row, quad), values(row, quad + 1));
    }

    #if "query_gain" in names
    squares[thread] = sum_of(fma(x[0], x[0], x[1] * x[1]));
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < OCTETS; i++) {
        total += squares[thread - octet + i];
    }
    #for kind in ["query", "key"]
    if is_{{ kind }} {
        let scale = inverse_deviation(total, DIM, p.{{ kind }}_eps);
        x = mat2x4(x[0] * scale * {{ kind }}_gain(0, 2 * octet), x[1] * scale * {{ kind }}_gain(0, 2 * octet + 1));
    }
    #endfor
    #endif

    #if "rope" in names
    #for i in range(8)
    normalized[8 * thread + {{ i }}] = x[{{ i // 4 }}][{{ i % 4 }}];
    #endfor
    workgroupBarrier();
    let half = p.rope_cols / 2;
    #for i in range(8)
    if !is_value && 8 * octet + {{ i }} < p.rope_cols {
        let is_first = 8 * octet + {{ i }} < half;
        let angle = 8 * octet + {{ i }} - select(half, 0, is_first);
        let other = normalized[8 * (thread - octet) + angle + select(0, half, is_first)];
        let turned = select(other, -other, is_first) * rope(position, half + angle);
        x[{{ i // 4 }}][{{ i % 4 }}] = fma(x[{{ i // 4 }}][{{ i % 4 }}], rope(position, angle), turned);
    }
    #endfor
    #endif

    #if CACHE_CODES
    note_peak(x, thread);
    workgroupBarrier();
    #endif

    let cell = cell_of(span, position);
    if is_query {
        set_queries(row, quad, x[0]);
        set_queries(row, quad + 1, x[1]);
    } else if is_key || is_value {
        put(head, select(value_place(cell, octet), key_place(cell, octet), is_key), x, thread);
    }
}
