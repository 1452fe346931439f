//! Every shader, through naga, to the languages of Metal, DX12 and Vulkan.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use m3_kernels::ops::CopyCache;
use m3_kernels::suite::{Scope, cases};
use m3_kernels::wgpu::paper::{on_paper, probes};
use m3_kernels::wgpu::{Form, Variant};
use m3_kernels::{Precision, Program, Workload};
use m3_model::Family;
use m3_quant::DType;
use m3_test_support::paper::{APPLE, RADEON, programs, song_programs};
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

/// Those of both released models with every type of weights, of the other tilings, of the self-test, and of the probes.
fn variants(form: Form) -> HashSet<Variant> {
    let (device, ledger) = on_paper(form);
    // With no results, each case fails after it has planned its op.
    cases(Scope::Quick).iter().for_each(|case| drop(case.run(&device)));
    for quantized in [false, true] {
        let [from, to] = [(); 2].map(|()| device.cache(8, 1, 64, quantized).unwrap());
        let mut copy = Program::new(Workload::Bulk);
        copy.push(CopyCache { from, from_cell: 0, to, to_cell: 0, cells: 8 });
        device.run_once(copy).unwrap();
    }
    let models =
        DType::GGML.into_iter().flat_map(|dtype| [Family::Music3, Family::Higgs].map(|family| (family, dtype)));
    let all = models.flat_map(|(family, dtype)| programs(form, family, dtype, 60.0)).chain(ledger.take());
    let tilings = [Workload::Step, Workload::Bulk].into_iter().flat_map(|workload| form.tiling.rivals(workload));
    let retiled = tilings.flat_map(|tiling| song_programs(Form { tiling, ..form }, DType::Q4_0, |_| ()));
    let all = all.chain(retiled);
    all.flat_map(|(_, counts)| counts).map(|count| count.variant).chain(probes(&form)).collect()
}

/// To each language in which wgpu offers what the shader uses. HLSL has no cooperative matrices, and MSL only 8 by 8.
fn translate(variant: &Variant, form: &Form) -> Result<()> {
    let text = variant.wgsl()?;
    let module = naga::front::wgsl::parse_str(&text).map_err(|error| anyhow!(error.emit_to_string(&text)))?;
    let mut allowed = Capabilities::empty();
    allowed.set(Capabilities::SHADER_FLOAT16, form.halves);
    allowed.set(Capabilities::SUBGROUP, form.subgroups.is_some());
    allowed.set(Capabilities::COOPERATIVE_MATRIX, form.matrices.is_some());
    let info = Validator::new(ValidationFlags::all(), allowed).validate(&module)?;
    // A device counts only what the entry point uses.
    let used = module.global_variables.iter().filter(|(handle, _)| !info.get_entry_point(0)[*handle].is_empty());
    let shared = used.filter(|(_, it)| it.space == naga::AddressSpace::WorkGroup);
    let bytes: u32 = shared.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()).next_multiple_of(16)).sum();
    ensure!(bytes as usize <= form.bounds.workgroup_bytes, "it takes {bytes} bytes of workgroup memory");

    let uses = |side: &str| text.contains(&format!("coop_mat{side}"));
    spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None)?;
    if !uses("16") {
        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
        written.entry_point_names.into_iter().next().context("MSL has no entry point")??;
    }
    if !uses("") {
        // The compiler that Windows ships stops at 5.1.
        let shader_model = if form.subgroups.is_some() { hlsl::ShaderModel::V6_2 } else { hlsl::ShaderModel::V5_1 };
        let (options, pipeline) = (hlsl::Options { shader_model, ..Default::default() }, Default::default());
        let written = hlsl::Writer::new(String::new(), &options, &pipeline).write(&module, &info, None)?;
        written.entry_point_names.into_iter().next().context("HLSL has no entry point")??;
    }
    Ok(())
}

/// Translates the shaders of each form that the forms before it lack.
fn all_translate(forms: &[Form]) {
    let mut seen = HashSet::new();
    for form in forms {
        for variant in variants(*form).into_iter().filter(|variant| seen.insert(variant.clone())) {
            translate(&variant, form).unwrap_or_else(|error| panic!("{variant:?}: {error:?}"));
        }
    }
    let kernels = BTreeSet::from_iter(seen.iter().map(Variant::kernel));
    println!("{} variants of {kernels:?}", seen.len());
    assert_eq!(kernels.len(), 22 + usize::from(forms.iter().any(|form| form.matrices.is_some())), "{kernels:?}");
}

#[test]
fn the_plain_shaders_translate() {
    all_translate(&[Precision::Fast, Precision::Exact].map(Form::plain));
}

#[test]
fn the_shaders_with_f16_subgroups_and_matrices_translate() {
    let without_matrices = Form { matrices: None, ..RADEON };
    let exact = Form { precision: Precision::Exact, halves: false, ..without_matrices };
    all_translate(&[exact, without_matrices, APPLE, RADEON]);
}
