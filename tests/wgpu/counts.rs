//! What the released models would dispatch, counted on paper.

use std::collections::BTreeSet;

use m3_kernels::ops::Op;
use m3_kernels::wgpu::Form;
use m3_kernels::wgpu::paper::{Count, on_paper};
use m3_kernels::{Precision, Program, Workload};
use m3_model::Family;
use m3_quant::DType;
use m3_test_support::paper::{APPLE, RADEON, programs, song_programs};

fn forms() -> [Form; 3] {
    [APPLE, RADEON, Form::plain(Precision::Fast)]
}

/// The program that makes one frame of a minute of song.
fn frame(form: Form, dtype: DType) -> (Program, Vec<Count>) {
    let steps = programs(form, Family::Music3, dtype, 60.0).into_iter().filter(|it| it.0.workload() == Workload::Step);
    steps.max_by_key(|(program, _)| program.ops().len()).unwrap()
}

fn dispatches(form: Form, ops: &[Op]) -> Vec<Count> {
    let ((device, ledger), mut program) = (on_paper(form), Program::new(Workload::Step));
    ops.iter().for_each(|op| program.push(op.clone()));
    device.prepare(program).unwrap();
    ledger.take().remove(0).1
}

#[test]
fn a_decoding_layer_takes_at_most_7_dispatches_and_a_frame_is_one_submission() {
    for (form, dtype) in forms().into_iter().flat_map(|form| [(form, DType::Q4_0), (form, DType::F16)]) {
        let (program, counts) = frame(form, dtype);
        // A layer is a product, attention and three more products.
        let layers = program.ops().windows(5).filter(|ops| matches!(ops[1], Op::Attention(_)));
        let layers = Vec::from_iter(layers.map(|ops| dispatches(form, ops).len()));
        println!("{dtype}: {} dispatches in a frame, {:?} in a layer", counts.len(), BTreeSet::from_iter(&layers));
        assert!(layers.len() == 36 + 7 * 4 && layers.iter().all(|&count| count <= 7), "{form:?}: {layers:?}");
        // A slow GPU's watchdog would not wait for a frame of f16 weights.
        if dtype == DType::Q4_0 || form != Form::plain(Precision::Fast) {
            assert!(counts.iter().all(|count| count.submission == 0), "{form:?}, {dtype}");
        }
    }
}

#[test]
fn a_gemv_reads_at_most_5_percent_more_than_its_weights_take_in_the_file() {
    for dtype in DType::GGML.into_iter().filter(|&dtype| dtype != DType::F32) {
        let mut worst = 0.0_f64;
        for op in frame(APPLE, dtype).0.ops() {
            let Op::Linear(linear) = op else { continue };
            let matrices = linear.projections.iter().map(|projection| &projection.matrix);
            let weights: usize = matrices.map(|it| it.outputs * it.dtype.row_bytes(it.inputs)).sum();
            // Each workgroup along the first side takes some rows, and reads the weights for itself.
            let counts = dispatches(APPLE, std::slice::from_ref(op));
            let read: u64 = counts.iter().map(|count| count.read_bytes * count.groups[0] as u64).sum();
            worst = worst.max(read as f64 / weights as f64);
        }
        println!("{dtype}: {worst:.3}");
        assert!((1.0..=1.05).contains(&worst), "{dtype}: {worst}");
    }
}

#[test]
fn on_a_radeon_the_language_model_reads_its_weights_once_for_sixteen_takes() {
    let programs = song_programs(RADEON, DType::Q4_0, |request| request.takes = 16);
    let frame = programs.iter().find(|(program, _)| program.section(0) == "LM").unwrap();
    let layer = dispatches(RADEON, &frame.0.ops()[..6]);
    let products = Vec::from_iter(layer.iter().filter(|count| count.variant.kernel() == "gemv"));
    assert!(products.len() >= 4 && products.iter().all(|it| it.groups[0] == 1 && it.variant.constant("ROWS") == 32));
}

#[test]
fn the_longest_audio_keeps_within_the_limits_of_bindings_dispatches_and_submissions() {
    let cases = forms().into_iter().flat_map(|form| [(form, DType::Q4_0), (form, DType::BF16)]);
    for (form, dtype) in cases.chain([(Form::plain(Precision::Exact), DType::F32)]) {
        for (family, seconds) in [(Family::Music3, 360.0), (Family::Higgs, 120.0)] {
            for (_, counts) in programs(form, family, dtype, seconds) {
                for submission in counts.chunk_by(|a, b| a.submission == b.submission) {
                    let work: u64 = submission.iter().map(|count| count.work).sum();
                    assert!(work <= form.bounds.submission_work, "{family:?}, {dtype}, {form:?}: {work}");
                }
                for Count { variant, groups, largest_binding, bindings, .. } in counts {
                    let fits = largest_binding <= form.bounds.binding_bytes && bindings <= form.bounds.bindings;
                    assert!(fits && groups.iter().all(|side| (1..65_536).contains(side)), "{form:?}: {variant:?}");
                }
            }
        }
    }
}
