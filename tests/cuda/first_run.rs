//! The self-test before a card's first song, on cards with a feature that does not work.

use m3_cuda_sim::{Config, Defect, Report, skips_on_a_card};
use m3_test_support::common::{Folder, contains, says};

use crate::command_line::{FIRST_RUN, on};

/// A card with a cache of its own.
struct Machine {
    folder: Folder,
    config: Config,
}

impl Machine {
    fn new(defect: Defect) -> Self {
        let folder = Folder::new();
        Self {
            config: Config { defect: Some(defect), report: Some(folder.path("counts.json")), ..Config::default() },
            folder,
        }
    }

    #[track_caller]
    fn song(&self, status: i32) -> String {
        says(status, on(&self.folder.path(""), &self.config, self.folder.command("--backend cuda --duration 0.04")))
    }

    /// Whether the last process launched a graph, and an overlapped kernel.
    fn used(&self) -> [bool; 2] {
        let [report]: [Report; 1] = serde_json::from_value(self.folder.json("counts.json")).unwrap();
        [report.graph_launches > 0, report.grids.iter().any(|launch| launch.overlapped)]
    }
}

#[test]
fn wrong_results_are_tried_without_overlap_then_without_graphs_and_the_pass_is_remembered() {
    if skips_on_a_card() {
        return;
    }
    let machine = Machine::new(Defect::Graphs);
    let said = machine.song(0);
    assert!(said.contains("checking the kernels: ") && said.contains("only without graphs"), "{said}");

    let said = machine.song(0);
    assert!(said.contains("passes its self-test only without graphs") && !said.contains(FIRST_RUN), "{said}");
    assert_eq!(machine.used(), [false, false]);
}

#[test]
fn after_a_fault_or_a_crash_the_same_run_goes_on_without_overlap_and_keeps_graphs() {
    if skips_on_a_card() {
        return;
    }
    for (defect, why) in [(Defect::OverlapFaults, "launch failure"), (Defect::OverlapCrashes, "the driver crashed")] {
        let machine = Machine::new(defect);
        let said = machine.song(0);
        let notices =
            Vec::from_iter(said.lines().filter(|line| line.contains("self-test") || line.contains("cuda-sim")));
        assert!(matches!(notices[..], [it] if it.contains("only without overlapped") && it.contains(why)), "{said}");
        assert_eq!(machine.used(), [true, false]);
    }
}

#[test]
fn a_driver_that_crashes_as_it_starts_is_an_error_with_its_last_words() {
    if skips_on_a_card() {
        return;
    }
    let machine = Machine::new(Defect::StartCrashes);
    let devices = on(&machine.folder.path(""), &machine.config, machine.folder.bare("devices"));
    for said in [machine.song(1), says(0, devices)] {
        contains(&said, "the driver crashed");
        contains(&said, "an assertion failed");
    }
}

#[test]
fn a_card_that_fails_in_every_way_is_tested_from_the_top_next_time() {
    if skips_on_a_card() {
        return;
    }
    let mut machine = Machine::new(Defect::Overlap);
    machine.config.dry = true;
    for _ in 0..2 {
        let said = machine.song(1);
        assert!(said.contains(FIRST_RUN) && said.contains("bug ticket"), "{said}");
    }
}
