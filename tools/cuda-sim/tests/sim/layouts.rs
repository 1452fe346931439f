//! Matrix products whose fragment layouts come from CuTe and Triton; `tools/make-sim-fixtures.py` compiles them.

use std::ffi::CStr;

use half::f16;
use m3_cuda_sim::{Config, Gpu};

use crate::rig::{Rig, SHAPE, Shape};

const CUTE: &str = include_str!("../fixtures/cute.ptx");
const TRITON: &str = include_str!("../fixtures/triton.ptx");

/// Small integers in no pattern, so that every sum is exact and any misplaced element shows.
fn value(index: usize) -> f32 {
    ((index as u32).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b) >> 27) as f32 - 16.0
}

/// `b_at(k, n)` is where B holds an element. Triton's kernels take two more pointers, which these do not use.
fn multiplies(ptx: &str, name: &CStr, shape: Shape, [m, n, k]: [usize; 3], b_at: impl Fn(usize, usize) -> usize) {
    let gpu = Gpu::new(&Config::default());
    let rig = Rig::new(gpu.as_ref());
    let upload = |range: std::ops::Range<usize>| {
        rig.upload(bytemuck::cast_slice(&range.map(|index| f16::from_f32(value(index))).collect::<Vec<_>>()))
    };
    let arguments = [upload(0..m * k), upload(m * k..(m + n) * k), rig.allocate(4 * m * n).unwrap(), 0, 0];
    rig.launch(rig.load(ptx, name).unwrap(), shape, &arguments[..if ptx == TRITON { 5 } else { 3 }]).unwrap();
    let sum = |at: usize| (0..k).map(|i| value(at / n * k + i) * value(m * k + b_at(i, at % n))).sum();
    let found: Vec<f32> = rig.read(arguments[2], m * n).unwrap().into_iter().map(f32::from_bits).collect();
    assert_eq!(found, (0..m * n).map(sum).collect::<Vec<f32>>(), "{name:?}");
}

#[test]
fn cute() {
    for name in [c"m16n8k16", c"m16n8k8", c"ldmatrix"] {
        multiplies(CUTE, name, Shape { grid: [1, 1], threads: 32, ..SHAPE }, [32, 16, 32], |k, n| 32 * n + k);
    }
}

#[test]
fn triton() {
    let shape = Shape { grid: [1, 1], threads: 128, shared_bytes: 16384, ..SHAPE };
    multiplies(TRITON, c"matmul", shape, [64, 64, 128], |k, n| 64 * k + n);
}

#[test]
fn cute_with_bytes() {
    let ([m, n, k], byte) = ([32, 16, 32], |index| (8.0 * value(index)) as i8 + (index % 7) as i8);
    for name in [c"m16n8k32", c"m8n8k16"] {
        let gpu = Gpu::new(&Config::default());
        let rig = Rig::new(gpu.as_ref());
        let upload = |range: std::ops::Range<usize>| rig.upload(&Vec::from_iter(range.map(|index| byte(index) as u8)));
        let arguments = [upload(0..m * k), upload(m * k..(m + n) * k), rig.allocate(4 * m * n).unwrap()];
        rig.launch(rig.load(CUTE, name).unwrap(), Shape { grid: [1, 1], threads: 32, ..SHAPE }, &arguments).unwrap();
        let product = |at: usize, i: usize| i32::from(byte(at / n * k + i)) * i32::from(byte((m + at % n) * k + i));
        let expected = Vec::from_iter((0..m * n).map(|at| (0..k).map(|i| product(at, i)).sum::<i32>() as u32));
        assert_eq!(rig.read(arguments[2], m * n).unwrap(), expected, "{name:?}");
        if let Some(gpu) = &gpu {
            assert_eq!(gpu.take_report().kernels[name.to_str().unwrap()].int8_products, (m * n * k) as u64);
        }
    }
}
