// Reads and writes the KV cache that attention.rs describes, eight values at a time, and finds a sequence's cells.

const OCTETS = DIM / 8;
// The 16-byte vectors of eight values.
const PLANES = 2 - CACHE_HALVES;
// Below every score. WGSL has no infinity.
const MASKED = -3e38;

struct Span {
    shared_start: u32,
    shared_len: u32,
    own_start: u32,
    own_len: u32,
}

fn span_of(sequence: u32) -> Span {
    return Span(spans(sequence, 0), spans(sequence, 1), spans(sequence, 2), spans(sequence, 3));
}

fn cell_of(span: Span, position: u32) -> u32 {
    return select(span.own_start + position - span.shared_len, span.shared_start + position, position < span.shared_len);
}

// How many positions one of the new tokens sees.
fn seen_by(span: Span, token: u32) -> u32 {
    return span.shared_len + span.own_len + select(p.tokens, token + 1, p.causal != 0);
}

#if CACHE_CODES
// Of a key or a value.
const WORDS = DIM / 4 + (DIM + 63) / 64;
// The octet's two words of codes, the word that has its scale, and which half of that.
alias Place = vec4<u32>;

fn place_of(first: u32, step: u32, octet: u32) -> Place {
    return vec4(first + step * vec3(2 * octet, 2 * octet + 1, DIM / 4 + octet / 8), octet / 4 % 2);
}

fn key_place(cell: u32, octet: u32) -> Place {
    return place_of(cell, p.cells, octet);
}

fn value_place(cell: u32, octet: u32) -> Place {
    return place_of((p.cells + cell) * WORDS, 1, octet);
}
#else
// Where the octet's first vector is, and how much later any second one.
alias Place = vec2<u32>;

fn key_place(cell: u32, octet: u32) -> Place {
    return vec2(octet * PLANES * p.cells + cell, p.cells);
}

fn value_place(cell: u32, octet: u32) -> Place {
    return vec2(((p.cells + cell) * OCTETS + octet) * PLANES, 1);
}
#endif

#if "cache" in names
// An octet as it is stored, so that a kernel can work on one while the next is on its way.
struct Raw {
    first: vec4<u32>,
    second: vec4<u32>,
}

fn fetch(head: u32, place: Place) -> Raw {
    #if CACHE_CODES
    return Raw(vec4(cache(head, place.x), cache(head, place.y), cache(head, place.z), place.w), vec4(0u));
    #else
    return Raw(cache(head, place.x), {{ "vec4(0u)" if CACHE_HALVES else "cache(head, place.x + place.y)" }});
    #endif
}

fn decode(raw: Raw) -> mat2x4<f32> {
    #if CACHE_CODES
    let scale = 127.0 * unpack2x16float(raw.first.z)[raw.first.w];
    return mat2x4(unpack4x8snorm(raw.first.x), unpack4x8snorm(raw.first.y)) * scale;
    #elif CACHE_HALVES
    return mat2x4(unpack_halves(raw.first.xy), unpack_halves(raw.first.zw));
    #else
    return mat2x4(bitcast<vec4<f32>>(raw.first), bitcast<vec4<f32>>(raw.second));
    #endif
}
#endif

// The weights of scores that are in units of ln 2. One that is not finite gives NaN, though max may have dropped it.
fn weigh(scores: vec4<f32>, highest: vec4<f32>, is_seen: vec4<bool>) -> vec4<f32> {
    return select(vec4(0.0), unless_broken(scores, fade(scores, highest)), is_seen);
}

fn fade(scores: vec4<f32>, highest: vec4<f32>) -> vec4<f32> {
    return exp2(max(scores - highest, vec4(-126.0)));
}
