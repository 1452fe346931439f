//! Instructions that a whole warp runs together: tensor-core products, matrix loads, shuffles and votes.
//!
//! A register of packed halves is an 8x8 matrix: lane `4r + c` holds elements `2c` and `2c + 1` of row `r`. One of
//! bytes is an 8x16 matrix, in the same way.

use std::array::from_fn;

use super::decode::{Form, Place};
use super::lanewise::{on_registers, operation, widen};
use crate::fault::Result;
use crate::machine::{ALL_LANES, Operation, Slot, Warp};

pub fn decode(form: &Form) -> Result<Operation> {
    match form.words[..] {
        ["mma", "sync", "aligned", "m16n8k8", "row", "col", "f32", "f16", "f16", "f32"] => multiply::<1>(form),
        ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", "f16", "f16", "f32"] => multiply::<2>(form),
        ["mma", "sync", "aligned", "m8n8k16", "row", "col", "s32", "s8", "s8", "s32"] => multiply_bytes(form, 1),
        ["mma", "sync", "aligned", "m16n8k32", "row", "col", "s32", "s8", "s8", "s32"] => multiply_bytes(form, 2),
        ["ldmatrix", "sync", "aligned", ref rest @ .., "shared", "b16"] => {
            let known = rest.iter().all(|word| ["m8n8", "x1", "x2", "x4", "trans"].contains(word));
            if known { load_matrices(form, rest.contains(&"trans")) } else { form.unsupported() }
        }
        ["shfl", "sync", "bfly", "b32"] => shuffle(form, |lane, b, _| lane ^ b),
        ["shfl", "sync", "down", "b32"] => shuffle(form, |lane, b, _| lane + b),
        ["shfl", "sync", "idx", "b32"] => shuffle(form, |lane, b, segment| lane & segment | b & !segment),
        ["vote", "sync", "ballot", "b32"] => {
            let [d, predicate, _] = form.scalars()?;
            Ok(on_registers(move |warp, mask| warp.set(d, &[warp.lanes_where(predicate); 32], mask)))
        }
        ["bar", "warp", "sync"] => Ok(operation(|warp, block, _| {
            block.shared.synchronize_warp(warp.index);
            Ok(())
        })),
        _ => form.unsupported(),
    }
}

/// `D = A B + C` for a 16 by `8 K` matrix A. Its registers go down, then across; those of B hold it transposed.
fn multiply<const K: usize>(form: &Form) -> Result<Operation> {
    let [d, a, b, c] = &form.places[..] else { return form.unsupported() };
    let (Ok(d), Ok(b), Ok(c)) =
        (<[Slot; 4]>::try_from(d.slots()), <[Slot; K]>::try_from(b.slots()), <[Slot; 4]>::try_from(c.slots()))
    else {
        return form.unsupported();
    };
    let Ok(a) = <[[Slot; 2]; K]>::try_from(a.slots().as_chunks::<2>().0) else { return form.unsupported() };
    Ok(operation(
        #[inline(always)]
        move |warp, block, _| {
            block.f16_products += 16 * 8 * 8 * K as u64;
            let mut sums = [accumulator(warp, c[0], c[1]), accumulator(warp, c[2], c[3])];
            for step in 0..K {
                // Rows of B, with their columns in the order of the sums'.
                let columns: &[[u16; 8]; 8] = bytemuck::cast_ref(warp.get(b[step]));
                let rows: [u16; 64] = from_fn(|i| columns[i % 4 * 2 + i / 4 % 2][i / 8]);
                let b: [[f32; 8]; 8] = bytemuck::cast(widen(&bytemuck::cast(rows)));
                for (half, sums) in sums.iter_mut().enumerate() {
                    add_product(sums, &widen(warp.get(a[step][half])), &b);
                }
            }
            for (index, slot) in d.into_iter().enumerate() {
                let lanes = from_fn(|lane| sums[index / 2][lane / 4][index % 2 * 4 + lane % 4].to_bits());
                warp.set(slot, &lanes, ALL_LANES);
            }
            Ok(())
        },
    ))
}

/// The same in integers, for an A that is `size` registers down and as many across.
fn multiply_bytes(form: &Form, size: usize) -> Result<Operation> {
    let [d, a, b, c] = &form.places[..] else { return form.unsupported() };
    let [d, a, b, c] = [d, a, b, c].map(|place| place.slots().to_vec());
    if [&d, &a, &b, &c].map(Vec::len) != [2 * size, size * size, size, 2 * size] {
        return form.unsupported();
    }
    Ok(operation(
        #[inline(always)]
        move |warp, block, _| {
            block.int8_products += (8 * 8 * 16 * size * size) as u64;
            let mut sums = [[0; 32]; 4];
            sums.iter_mut().zip(&c).for_each(|(sums, slot)| *sums = *warp.get(*slot));
            for (index, slot) in a.iter().enumerate() {
                let [rows, columns]: [[[i8; 16]; 8]; 2] =
                    bytemuck::cast([*warp.get(*slot), *warp.get(b[index / size])]);
                for (odd, sums) in sums[index % size * 2..][..2].iter_mut().enumerate() {
                    for (lane, sum) in sums.iter_mut().enumerate() {
                        let pairs = rows[lane / 4].iter().zip(&columns[lane % 4 * 2 + odd]);
                        *sum = sum.wrapping_add_signed(pairs.map(|(&a, &b)| i32::from(a) * i32::from(b)).sum());
                    }
                }
            }
            d.iter().zip(&sums).for_each(|(slot, sums)| warp.set(*slot, sums, ALL_LANES));
            Ok(())
        },
    ))
}

/// Eight rows of sums, each with its even columns first, as the two registers hold them.
#[inline(always)]
fn accumulator(warp: &Warp, even: Slot, odd: Slot) -> [[f32; 8]; 8] {
    let (even, odd) = (warp.get(even).as_chunks::<4>().0, warp.get(odd).as_chunks::<4>().0);
    from_fn(|row| bytemuck::cast([even[row], odd[row]]))
}

#[inline(always)]
fn add_product(sums: &mut [[f32; 8]; 8], a: &[f32; 64], b: &[[f32; 8]; 8]) {
    for (k, b) in b.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            *sums = multiply_add(a[8 * row + k], *b, *sums);
        }
    }
}

/// Spelt out for x86-64, where the optimiser would vectorise across rows and spend its time shuffling.
#[inline(always)]
fn multiply_add(factor: f32, row: [f32; 8], sums: [f32; 8]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: no kernel runs before `cuInit`, which fails on a host without AVX2 and FMA.
    unsafe {
        use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps};
        bytemuck::cast(_mm256_fmadd_ps(_mm256_set1_ps(factor), bytemuck::cast(row), bytemuck::cast(sums)))
    }
    #[cfg(not(target_arch = "x86_64"))]
    from_fn(|column| factor.mul_add(row[column], sums[column]))
}

/// Lanes `8m` to `8m + 7` give the addresses of matrix `m`'s rows.
fn load_matrices(form: &Form, transposed: bool) -> Result<Operation> {
    let [matrices, Place::Address(base, offset)] = &form.places[..] else { return form.unsupported() };
    let (matrices, base, offset) = (matrices.slots().to_vec(), *base, *offset);
    let suppliers = ALL_LANES >> (32 - 8 * matrices.len());
    Ok(operation(
        #[inline(always)]
        move |warp, block, _| {
            let rows = block.shared.load::<16>(warp.index, &warp.addresses(base, offset), suppliers)?;
            for (slot, rows) in matrices.iter().zip(rows.as_chunks::<8>().0) {
                let matrix: [[u16; 8]; 8] = bytemuck::cast(*rows);
                let matrix = if transposed { from_fn(|row| from_fn(|column| matrix[column][row])) } else { matrix };
                warp.set(*slot, &bytemuck::cast(matrix), ALL_LANES);
            }
            Ok(())
        },
    ))
}

/// `source` gets the lane, the lane operand and the segment mask. Past its segment's end, a lane keeps its own value.
fn shuffle(form: &Form, source: impl Fn(u32, u32, u32) -> u32 + Send + Sync + 'static) -> Result<Operation> {
    let [results, a, b, c, _] = &form.places[..] else { return form.unsupported() };
    let (d, in_range) = (results.slots()[0], results.slots().get(1).copied());
    let [a, b, c] = [a, b, c].map(|place| place.slots()[0]);
    Ok(on_registers(
        #[inline(always)]
        move |warp, mask| {
            let (a, b, c) = (warp.get(a), warp.get(b), warp.get(c));
            let (mut values, mut valid) = ([0; 32], [0; 32]);
            for i in 0..32 {
                let (lane, segment) = (i as u32, c[i] >> 8 & 31);
                let from = source(lane, b[i] & 31, segment);
                let inside = from <= lane & segment | c[i] & 31 & !segment;
                values[i] = a[(if inside { from } else { lane }) as usize & 31];
                valid[i] = if inside { u32::MAX } else { 0 };
            }
            warp.set(d, &values, mask);
            if let Some(predicate) = in_range {
                warp.set(predicate, &valid, mask);
            }
        },
    ))
}
