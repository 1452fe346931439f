//! Which processor the options come to on a machine.

use anyhow::{Result, bail, ensure};
use m3_message::{Field, Kind, Message, message};

use super::{Backend, Notify, Options};

/// A processor, with its number among its back end's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Cpu,
    Card(usize),
    Adapter(usize),
    /// An adapter that nobody asked for. It must hold the work, and be faster than the CPU.
    Candidate(usize),
}

/// The error of a child that was ended from outside, with its status. It is no reason to turn to another processor.
#[derive(Debug, thiserror::Error)]
#[error("the process that was trying the GPU's driver was stopped ({0})")]
pub struct Stopped(pub String);

pub struct Machine {
    pub has_cuda_driver: fn() -> bool,
    /// The numbers of the adapters that are not the CPU in disguise. Looking for them takes a moment.
    pub hardware_adapters: fn(Notify) -> Result<Vec<usize>>,
}

/// What `open` gives for the first place that will do.
pub fn choose<T>(
    options: &Options,
    machine: &Machine,
    notify: Notify,
    mut open: impl FnMut(Place, Notify) -> Result<T>,
) -> Result<T> {
    let (number, is_named) = (options.device.unwrap_or(0), options.device.or(options.flow_device).is_some());
    match options.backend {
        Backend::Cpu => {
            let cure = (Field::Backend, "cpu");
            let both = message!(Invalid, Field::Device, " and ", Field::FlowDevice, " name GPUs; leave out ", cure);
            ensure!(!is_named, both);
            return open(Place::Cpu, notify);
        }
        Backend::Cuda => return open(Place::Card(number), notify),
        Backend::Wgpu => return open(Place::Adapter(number), notify),
        Backend::Auto if is_named => {
            let adapters = if (machine.has_cuda_driver)() { Vec::new() } else { (machine.hardware_adapters)(notify)? };
            if adapters.is_empty() {
                return open(Place::Card(number), notify);
            }
            if let Some(other) = [number].iter().chain(&options.flow_device).find(|it| !adapters.contains(it)) {
                bail!(message!(Backend, format!("there is no GPU {other}; `m3-run devices` lists them")));
            }
            return open(Place::Adapter(number), notify);
        }
        _ => {}
    }

    let broken_cuda = match (machine.has_cuda_driver)().then(|| open(Place::Card(0), notify)) {
        Some(Err(error)) if Message::kind_of(&error) == Some(Kind::Backend) => Some(error),
        Some(outcome) => return outcome,
        None => None,
    };
    let candidates = (machine.hardware_adapters)(notify)?;
    if let Some(error) = broken_cuda.as_ref().filter(|_| !candidates.is_empty()) {
        notify(&message!(Backend, "CUDA cannot be used, so this tries wgpu").because(error));
    }
    for &number in &candidates {
        match open(Place::Candidate(number), notify) {
            Ok(opened) => return Ok(opened),
            Err(error) if error.is::<Stopped>() => return Err(error),
            Err(error) => notify(&message!(Backend, format!("wgpu device {number} is passed over")).because(&error)),
        }
    }
    // A driver that is there but cannot be used is an error: the CPU would take hours, and nobody asked for that.
    broken_cuda.map_or(Ok(()), Err)?;
    notify(&match candidates.is_empty() {
        true => message!(Backend, "no GPU was found, so this runs on the CPU"),
        false => message!(
            Backend,
            "no GPU will do, so this runs on the CPU; ",
            (Field::Backend, "wgpu"),
            " would insist on one"
        ),
    });
    open(Place::Cpu, notify)
}

#[cfg(test)]
mod tests {
    use super::Place::*;
    use super::*;

    const AMD: Machine = Machine { has_cuda_driver: || false, hardware_adapters: |_| Ok(vec![0, 1]) };
    const NVIDIA: Machine = Machine { has_cuda_driver: || true, ..AMD };
    const BARE: Machine = Machine { hardware_adapters: |_| Ok(Vec::new()), ..AMD };

    /// The place that is taken if those in `failing` are not to be had, and all that is said on the way.
    fn taken(options: &Options, machine: &Machine, failing: &[Place]) -> (Result<Place>, String) {
        let mut said = String::new();
        let place = choose(options, machine, &mut |notice| said += &format!("{notice}\n"), |place, _| {
            ensure!(!failing.contains(&place), message!(Backend, format!("{place:?} is broken")));
            Ok(place)
        });
        (place, said)
    }

    #[test]
    fn auto_takes_cuda_then_an_adapter_then_the_cpu_and_says_why() {
        for (machine, failing, expected, words) in [
            (&NVIDIA, &[][..], Card(0), ""),
            (&NVIDIA, &[Card(0)], Candidate(0), "tries wgpu: Card(0) is broken"),
            (&AMD, &[], Candidate(0), ""),
            (&AMD, &[Candidate(0)], Candidate(1), "wgpu device 0 is passed over: Candidate(0) is broken"),
            (&AMD, &[Candidate(0), Candidate(1)], Cpu, "so this runs on the CPU"),
            (&BARE, &[], Cpu, "no GPU was found"),
        ] {
            let (place, said) = taken(&Options::default(), machine, failing);
            assert!(
                place.unwrap() == expected && said.contains(words) && said.is_empty() == words.is_empty(),
                "{said}"
            );
        }
    }

    #[test]
    fn a_broken_cuda_driver_never_leads_to_the_cpu() {
        let (place, _) = taken(&Options::default(), &NVIDIA, &[Card(0), Candidate(0), Candidate(1)]);
        assert_eq!(place.unwrap_err().to_string(), "Card(0) is broken");
    }

    #[test]
    fn a_self_test_that_was_stopped_does_not_lead_to_the_cpu() {
        let open = |place, _: Notify| if place == Cpu { Ok(()) } else { Err(Stopped("by Ctrl-C".into()).into()) };
        assert!(choose(&Options::default(), &AMD, &mut |_| (), open).is_err());
    }

    #[test]
    fn what_is_asked_for_is_taken_or_is_an_error() {
        for (machine, backend, device, expected) in [
            (&NVIDIA, Backend::Auto, Some(1), Card(1)),
            (&AMD, Backend::Auto, Some(1), Adapter(1)),
            (&BARE, Backend::Auto, Some(0), Card(0)),
            (&BARE, Backend::Wgpu, None, Adapter(0)),
            (&AMD, Backend::Cuda, None, Card(0)),
        ] {
            let options = Options { backend, device, ..Options::default() };
            assert_eq!(taken(&options, machine, &[]).0.unwrap(), expected);
            assert!(taken(&options, machine, &[expected]).0.is_err());
        }
        let software = Options { flow_device: Some(2), ..Options::default() };
        assert!(taken(&software, &AMD, &[]).0.unwrap_err().to_string().contains("there is no GPU 2"));
    }
}
