//! The part of the self-test that comes from a song's own plan.

use std::collections::{BTreeSet, HashSet};

use m3_kernels::suite::Excerpt;
use m3_kernels::wgpu::paper::{Count, on_paper};
use m3_kernels::wgpu::{Variant, excerpts};
use m3_kernels::{Precision, Program};
use m3_model::Family;
use m3_quant::DType;
use m3_runtime::music3::{Devices, Engine};
use m3_test_support::common::{engine, generate, request, weights};
use m3_test_support::paper::{APPLE, RADEON, programs};

fn variants(programs: &[(Program, Vec<Count>)]) -> HashSet<Variant> {
    programs.iter().flat_map(|(_, counts)| counts).map(|count| count.variant.clone()).collect()
}

#[test]
fn sent_to_another_process_they_run_the_very_shaders_of_the_song_and_can_fail() {
    let recipe = generate(&mut engine(weights("q4_0-slim")), &request(4)).1.songs.remove(0).recipe;
    for (form, request) in [(APPLE, request(300)), (RADEON, recipe.replace(0.04, 0.08, 1, None).unwrap())] {
        let (device, ledger) = on_paper(form);
        Engine::new(weights("q4_0-slim"), Devices::on(device.clone()).unwrap()).unwrap().plan(&request).unwrap();
        let song = ledger.take();
        let programs = || song.iter().map(|(program, _)| program);
        let mut seen = BTreeSet::new();
        let sent = serde_json::to_string(&excerpts(&form, programs(), &mut seen)).unwrap();
        assert!(excerpts(&form, programs(), &mut seen).is_empty());

        let mut tested = HashSet::new();
        for case in serde_json::from_str::<Vec<Excerpt>>(&sent).unwrap().into_iter().map(Excerpt::into_case) {
            // A device on paper gives zeros. Only a copy between caches has no output to compare.
            let outcome = case.run(&device);
            let ran = ledger.take();
            let is_copy = ran.iter().flat_map(|(_, counts)| counts).all(|it| it.variant.kernel() == "copy_cache");
            assert!(outcome.is_err() || is_copy, "{}", case.name);
            tested.extend(variants(&ran));
        }
        assert!(tested == variants(&song) && tested.len() > 30, "{} of {}", tested.len(), variants(&song).len());
    }
}

/// A case that failed on right kernels would keep every user's GPU from the real models.
#[test]
#[ignore = "takes minutes on lavapipe; tools/check-wgpu runs it"]
fn those_of_the_released_models_pass_at_their_full_size() {
    let Some(adapter) = m3_test_support::wgpu::adapter() else { return };
    let form = adapter.form(Precision::Fast).unwrap();
    let device = m3_kernels::wgpu::open(&adapter, form).unwrap();
    let planned = [Family::Music3, Family::Higgs].map(|family| programs(form, family, DType::Q4_0, 60.0));
    for excerpt in excerpts(&form, planned.iter().flatten().map(|(program, _)| program), &mut BTreeSet::new()) {
        let (case, start) = (excerpt.into_case(), std::time::Instant::now());
        let db = case.run(&device).unwrap_or_else(|error| panic!("{}: {error:#}", case.name));
        println!("{db:5.1} dB in {:.1?}: {}", start.elapsed(), case.name);
    }
}
