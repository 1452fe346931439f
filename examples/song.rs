//! Makes a song through the library, and gives up if it takes more than an hour.
//!
//! `cargo run --release --example song -- [PACKAGE]`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use m3::{Cancelled, Event, Model, Options, Preset, Request, SongFiles};

fn main() -> m3::Result<()> {
    m3::isolate_drivers();
    let package = std::env::args_os().nth(1).map_or_else(m3::default_model_dir, PathBuf::from);
    let mut model = Model::load(package, &Options::default())?;

    let mut request = Request::new("Slow indie folk, warm female vocal", "[verse]\nPaper boats along the gutter");
    request.seed = 7;
    request.settings.duration = Some(20.0);
    request.settings.apply(Preset::Fast);
    eprintln!("{} on {}, {}", model.variant(), model.backend(), model.plan(&request)?);

    let mut files = SongFiles::create("example.wav", Default::default(), model.signal())?;
    let deadline = Instant::now() + Duration::from_secs(3600);

    let report = model.generate(&request, |event| {
        match event {
            Event::Progress { .. } if Instant::now() > deadline => return Err(Cancelled.into()),
            Event::Progress { stage, done, total } if done == total => eprintln!("{stage:?}: {done}"),
            Event::Recipe { recipe, .. } => files.save(recipe)?,
            Event::Audio { samples, .. } => files.write(samples)?,
            Event::Finished { song, .. } => files.finish_song(song)?.iter().for_each(|notice| eprintln!("{notice}")),
            _ => {}
        }
        Ok(())
    })?;
    println!("example.wav: {} samples, in {:.1} s", report.songs[0].samples, report.times.wall_s);
    Ok(())
}
