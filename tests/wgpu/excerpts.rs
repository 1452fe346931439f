//! The part of the self-test that comes from a song's own plan.

use std::collections::{BTreeSet, HashSet};

use m3_kernels::Program;
use m3_kernels::suite::Excerpt;
use m3_kernels::wgpu::paper::{Count, on_paper};
use m3_kernels::wgpu::{Variant, excerpts};
use m3_runtime::music3::{Devices, Engine};
use m3_test_support::common::{engine, generate, request, weights};

use crate::{APPLE, RADEON};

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
