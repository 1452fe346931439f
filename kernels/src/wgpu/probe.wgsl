// Loops that do nothing but read memory or multiply, to measure an adapter's limits. Each stores its result only if
// that has a value which it never has, so that the compiler cannot drop the work.

#if SIDE
alias Sums = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;
var<workgroup> operands: array<f16, SIDE * SIDE>;
var<workgroup> results: array<f32, SIDE * SIDE>;
#endif

fn run(group: vec3<u32>, thread: u32) {
    var result = vec4(0.0);
    #if kernel == "read"
    #for turn in range(TURNS)
    result += data(group.x, {{ turn }} * THREADS + thread);
    #endfor

    #elif SIDE
    if thread < SIDE * SIDE {
        operands[thread] = f16(data(0, thread).x);
        results[thread] = 0.0;
    }
    workgroupBarrier();
    let left = coopLoadT<coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>>(&operands[0], SIDE);
    let right = coopLoadT<coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>>(&operands[0], SIDE);
    // Each starts from the one before, or the compiler would see that they are all alike.
    var sums_0 = coopLoadT<Sums>(&results[0], SIDE);
    #for turn in range(1, TURNS)
    var sums_{{ turn }} = coopMultiplyAdd(left, right, sums_{{ turn - 1 }});
    #endfor
    // Every subgroup makes whole products, so one of twice the size makes twice as many.
    for (var round = 0u; round < p.rounds * subgroupAdd(1u); round++) {
        #for turn in range(TURNS)
        sums_{{ turn }} = coopMultiplyAdd(left, right, sums_{{ turn }});
        #endfor
    }
    #for turn in range(TURNS)
    workgroupBarrier();
    coopStoreT(sums_{{ turn }}, &results[0], SIDE);
    workgroupBarrier();
    result.x += results[thread % (SIDE * SIDE)];
    #endfor

    #else
    let x = data(0, thread);
    #for turn in range(TURNS)
    var sums_{{ turn }} = x + {{ turn }}.0;
    #endfor
    for (var round = 0u; round < p.rounds; round++) {
        #for turn in range(TURNS)
        sums_{{ turn }} = fma(sums_{{ turn }}, x, x);
        #endfor
    }
    #for turn in range(TURNS)
    result += sums_{{ turn }};
    #endfor
    #endif

    if sum_of(result) == p.never {
        set_sink(0, 0, result);
    }
}
