//! The op suite, in each form that the shaders can take. The self-test in `command_line` is its quick part.

use m3_kernels::Precision::{self, Exact, Fast};
use m3_kernels::suite::{Case, Scope, cases};
use m3_kernels::wgpu::{self, Bounds, Form, Kind, Matrices, Tiling};
use m3_test_support::wgpu::adapter;

/// In the adapter's own form, after a `change`.
fn passes(precision: Precision, change: impl FnOnce(Form) -> Form) {
    some_pass(cases(Scope::Full), precision, change);
}

fn some_pass(cases: Vec<Case>, precision: Precision, change: impl FnOnce(Form) -> Form) {
    let Some(adapter) = adapter() else { return };
    let form = change(adapter.form(precision).unwrap());
    println!("{adapter}: {form:?}");
    let device = wgpu::open(&adapter, form).unwrap();
    let failed = |case: &Case| Some(format!("{}: {:#}", case.name, case.run(&device).err()?));
    let failures = Vec::from_iter(cases.iter().filter_map(failed));
    assert!(!cases.is_empty() && failures.is_empty() && device.live_bytes() == 0, "{}", failures.join("\n"));
}

/// Lavapipe lists only 8 by 8, but multiplies 16 by 16 as well.
fn with_matrices_of_16(cases: Vec<Case>, doubled: bool, change: impl FnOnce(Form) -> Form) {
    let is_able = |it: wgpu::GpuAdapter| it.kind == Kind::Software && it.form(Fast).unwrap().matrices.is_some();
    let matrices = Some(Matrices { side: 16, doubled });
    match adapter().map(is_able) {
        Some(true) => some_pass(cases, Fast, |form| change(Form { matrices, ..form })),
        Some(false) => m3_cuda_sim::skip("only a recent lavapipe runs matrices of every shape"),
        None => {}
    }
}

fn mirrored(form: Form) -> Form {
    Form { mirrored: true, ..form }
}

macro_rules! forms {
    ($($name:ident: $test:expr;)*) => {$(
        #[test]
        #[ignore = "takes minutes on lavapipe; tools/check-wgpu runs it"]
        fn $name() {
            $test;
        }
    )*};
}

forms! {
    own_fast: passes(Fast, |form| form);
    own_exact: passes(Exact, |form| form);
    matrices_of_16: with_matrices_of_16(cases(Scope::Full), false, |form| form);
    matrices_of_16_doubled_and_mirrored: with_matrices_of_16(cases(Scope::Full), true, mirrored);
    // Lavapipe takes a minute to compile each of these.
    matrices_of_16_as_on_a_radeon: {
        let mut cases = cases(Scope::Quick);
        cases.retain(|case| case.name.contains("Bulk 531x"));
        with_matrices_of_16(cases, true, |form| Form { tiling: Tiling::AMD, ..form })
    };
    mirrored_fast: some_pass(cases(Scope::Quick), Fast, mirrored);
    mirrored_without_matrices: some_pass(cases(Scope::Quick), Fast, |form| mirrored(Form { matrices: None, ..form }));
    mirrored_plain: some_pass(cases(Scope::Quick), Exact, |_| mirrored(Form::plain(Exact)));
    without_matrices: passes(Fast, |form| Form { matrices: None, tiling: Tiling::AMD, ..form });
    without_f16: passes(Fast, |form| Form { matrices: None, halves: false, ..form });
    without_subgroups: passes(Fast, |form| Form { matrices: None, subgroups: None, ..form });
    plain_fast: passes(Fast, |_| Form::plain(Fast));
    plain_exact: passes(Exact, |_| Form::plain(Exact));
    // So that the suite's small ops are split as a large model's are.
    split: passes(Fast, |form| {
        Form { bounds: Bounds { binding_bytes: 8 << 20, bindings: 8, submission_work: 1 << 21, ..form.bounds }, ..form }
    });
}
