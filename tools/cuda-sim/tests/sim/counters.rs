//! The counters, on kernels whose figures follow from NVIDIA's programming guide.

use m3_cuda_sim::{Config, KernelCounters};

use crate::rig::{SHAPE, Shape, cu, simulated};

const WARP: Shape = Shape { grid: [1, 1], threads: 32, ..SHAPE };

fn count(body: &str, verdict: impl FnOnce(&KernelCounters)) {
    simulated(&Config::default(), |rig| {
        rig.run(WARP, body).unwrap();
        verdict(&rig.report().kernels["test"]);
    });
}

#[test]
fn sectors() {
    for (stride, offset, bytes) in [(4, 0, 128), (4, 4, 160), (0, 0, 32), (16, 0, 512), (-8, 248, 256)] {
        let address = format!("mad.wide.s32 %wide, %thread, {stride}, %data; add.s64 %wide, %wide, {offset};");
        count(&format!("{address} ld.global.u32 %r1, [%wide]; st.global.u32 [%wide], 0;"), |counters| {
            assert_eq!([counters.bytes_read, counters.weight_bytes_read, counters.bytes_written], [bytes, 0, bytes]);
        });
    }
    count("ld.global.L1::no_allocate.u32 %r1, [%own];", |counters| assert_eq!(counters.weight_bytes_read, 128));
}

#[test]
fn bank_conflicts() {
    let (word, quad) = ("st.shared.u32 [%r1], 0;", "st.shared.v4.u32 [%r1], {0, 0, 0, 0};");
    let cases = [(word, 4, 0), (word, 0, 0), (word, 12, 0), (word, 8, 1), (word, 32, 7), (quad, 16, 0), (quad, 32, 4)];
    for (store, stride, conflicts) in cases {
        count(&format!("mad.lo.u32 %r1, %thread, {stride}, tile; {store}"), |counters| {
            assert_eq!([counters.shared_requests, counters.bank_conflicts], [1, conflicts], "at a stride of {stride}");
        });
    }
    // Eight rows 128 bytes apart lie in the same four banks.
    let rows = format!("rem.u32 %r1, %thread, 8; mad.lo.u32 %r1, %r1, 128, tile; {quad} bar.sync 0;");
    let load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [%r1];";
    count(&format!("{rows} {load}"), |counters| assert_eq!(counters.bank_conflicts, 4 * 7 + 7));
}

#[test]
fn coverage() {
    // The rig adds seven instructions, and the parser a last `ret`, which nothing reaches here.
    let body = |taken| format!("setp.lt.u32 %p, %thread, {taken}; @%p bra END; mov.u32 %r1, 0; END:");
    count(&body(16), |counters| assert_eq!((11.0 * counters.coverage).round(), 10.0));
    count(&body(32), |counters| assert_eq!((11.0 * counters.coverage).round(), 9.0));
}

#[test]
fn calls_and_memory() {
    simulated(&Config::default(), |rig| {
        rig.report();
        cu!(cuMemFree_v2(rig.allocate(1000).unwrap())).unwrap();
        (0..2).for_each(|_| rig.run(SHAPE, "").unwrap());
        rig.read(rig.data, 1).unwrap();
        let report = rig.report();
        assert_eq!([report.allocations, report.peak_bytes, report.allocated_bytes], [1, 1512, 512]);
        assert_eq!([report.launches, report.host_waits, report.grids[0].blocks], [2, 2, 2]);
    });
}

#[test]
fn a_device_is_busy_until_the_host_waits() {
    simulated(&Config::default(), |rig| {
        rig.run(SHAPE, "").unwrap();
        rig.other_stream().wait().unwrap();
        assert!(rig.report().busy);
        rig.wait().unwrap();
        assert!(!rig.report().busy);
    });
}

#[test]
fn a_dry_device_records_launches_and_runs_none() {
    simulated(&Config { dry: true, ..Config::default() }, |rig| {
        rig.run(Shape { grid: [1 << 30, 9], ..SHAPE }, "st.global.u32 [%own], 1;").unwrap();
        assert_eq!(rig.read(rig.data, 1).unwrap(), [0]);
        assert_eq!(rig.report().grids[0].blocks, 9 << 30);
    });
}
