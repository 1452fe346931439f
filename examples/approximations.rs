//! Renders one song under each approximation, and prints the DiT's work and the audio's distance from the reference's.
//!
//! `cargo run --release --example approximations -- [PACKAGE]`

use std::path::PathBuf;

use m3::{Event, Options, Preset, Request, Settings};
use m3_kernels::profile::Profile;
use m3_kernels::suite::snr_db;
use m3_runtime::music3::{Engine, Probe};

const SECONDS: f64 = 60.0;

type Change = fn(&mut Settings);

const CHANGES: [(&str, Change); 9] = [
    ("--preset reference", |_| ()),
    ("--preset standard", |settings| settings.apply(Preset::Standard)),
    ("--step-tolerance 0.02", |settings| settings.step_tolerance = Some(0.02)),
    ("--preset fast", |settings| settings.apply(Preset::Fast)),
    ("--preset draft", |settings| settings.apply(Preset::Draft)),
    ("--uncond-interval 2", |settings| settings.uncond_interval = 2),
    ("--guidance 1", |settings| settings.guidance = 1.0),
    ("--steps 16 --shift 2", |settings| (settings.steps, settings.shift) = (16, 2.0)),
    ("--steps 8 --shift 3", |settings| (settings.steps, settings.shift) = (8, 3.0)),
];

fn main() -> m3::Result<()> {
    let package = std::env::args_os().nth(1).map_or_else(m3::default_model_dir, PathBuf::from);
    let profile = Profile::counting();
    let devices = m3_hardware::open_devices(&Options::default(), |notice| eprintln!("{notice}"))?.profiled(&profile);
    let mut engine = Engine::new(m3_model::package::open(&package, None)?, devices)?;
    // Another hop gives later windows other noise, so only the opening of the first can be compared.
    let opening = 2 * 4 * engine.weights().configs().vocoder.sampling_rate;

    let mut request = Request::new("Slow indie folk, warm female vocal", "[verse]\nPaper boats along the gutter");
    (request.settings.duration, request.settings.min_duration) = (Some(SECONDS), Some(SECONDS));
    request.settings.apply(Preset::Reference);
    let mut reference = None;
    println!("{:24} {:>8} {:>10} {:>10}", "", "DiT work", "first 4 s", "whole song");
    for (name, change) in CHANGES {
        let (mut changed, mut audio) = (request.clone(), Vec::new());
        change(&mut changed.settings);
        engine.generate(&changed, Probe::default(), &mut |event| {
            if let Event::Audio { samples, .. } = event {
                audio.extend_from_slice(samples);
            }
            Ok(())
        })?;
        let tallies = profile.take().into_iter().filter(|(kind, _)| kind.section == "DiT");
        let work: f64 = tallies.map(|(_, tally)| tally.flops as f64).sum();
        let (full_work, exact) = reference.get_or_insert_with(|| (work, audio.clone()));
        let [first, whole] = [opening, audio.len().min(exact.len())].map(|len| snr_db(&exact[..len], &audio[..len]));
        println!("{name:24} {:7.0}% {first:7.1} dB {whole:7.1} dB", 100.0 * work / *full_work);
    }
    Ok(())
}
