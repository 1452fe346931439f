//! The list of `m3-run devices`.

use anyhow::Result;
use m3_kernels::Device;
use m3_message::{Message, message};

use super::choice::Place;
use super::{Options, adapters, cards};

/// One way to run.
pub struct Processor {
    /// As `Model::backend` names it.
    pub backend: &'static str,
    /// Its number for `Options::device`. The CPU has none.
    pub device: Option<usize>,
    /// `cpu`, `cuda`, `discrete`, `integrated` or `software`.
    pub kind: &'static str,
    /// What its driver calls it.
    pub name: String,
    /// The memory that is free for m3, if that is known; or why it cannot be used.
    pub free_bytes: Result<Option<u64>>,
    /// Whether the options come to it, if the model fits on it and it passes its first run's checks.
    pub chosen: bool,
}

/// `notify` hears why a GPU is passed over.
pub fn survey(options: &Options, mut notify: impl FnMut(&Message)) -> Vec<Processor> {
    let chosen = options.choose(&mut notify, |place, _| options.open_at(place).map(|_| place));
    let chosen = chosen.inspect_err(|error| notify(&message!(Backend, "nothing is chosen").because(error)));
    let chosen =
        chosen.ok().map(|place| if let Place::Candidate(number) = place { Place::Adapter(number) } else { place });
    let found = |place, backend, device, kind, name: &str| {
        let opened = options.open_at(place);
        let name = opened.as_ref().map_or(name.into(), |device| device.backend().description());
        let free_bytes = opened.and_then(|device: Device| device.backend().free_bytes());
        Processor { backend, device, kind, name, free_bytes, chosen: chosen == Some(place) }
    };
    // A driver that cannot count its cards says why when the first is opened.
    let cards = if cards::driver_is_present() { cards::count(options).unwrap_or(0).max(1) } else { 0 };
    let cards = (0..cards).map(|number| found(Place::Card(number), "cuda", Some(number), "cuda", "an NVIDIA card"));
    let adapters = adapters::list().into_iter().enumerate();
    let adapters =
        adapters.map(|(number, (name, kind))| found(Place::Adapter(number), "wgpu", Some(number), kind, &name));
    cards.chain(adapters).chain([found(Place::Cpu, "cpu", None, "cpu", "the CPU")]).collect()
}
