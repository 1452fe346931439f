//! Turns a caption and lyrics into a song with MiniMax Music 3, on a GPU or the CPU.
//!
//! [`Model::load`] opens a package that `m3-convert` wrote. [`Model::generate`] makes the song and hands its progress,
//! its recipe and its audio to a listener, which can cancel it by returning an error. [`SongFiles`] saves them.
//!
//! ```no_run
//! use m3::{Event, Model, Options, Request, SongFiles};
//!
//! m3::isolate_drivers();
//! let mut model = Model::load(m3::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Slow indie folk, warm female vocal", "[verse]\nPaper boats along the gutter");
//! request.settings.duration = Some(30.0);
//!
//! let mut files = SongFiles::create("song.wav", Default::default(), model.signal())?;
//! model.generate(&request, |event| match event {
//!     Event::Recipe { recipe, .. } => files.save(recipe),
//!     Event::Audio { samples, .. } => files.write(samples),
//!     Event::Finished { song, .. } => files.finish_song(song).map(drop),
//!     _ => Ok(()),
//! })?;
//! # Ok::<(), m3::Error>(())
//! ```
//!
//! A front end goes a level higher: an [`Order`] is what a user asked for, a [`Session`] runs the [`Job`] that comes of it, and
//! [`TakeFiles`] writes the results. That is one path for songs and speech.
//!
//! [`speech`] does for text to speech what `Model` does for songs. An error that a program can act on holds a [`Message`], which has a
//! [`Kind`] and names the [`Field`] at fault.
//!
//! ```no_run
//! use m3::Options;
//! use m3::speech::{Request, Speaker, SpeechFiles, Voice};
//!
//! m3::isolate_drivers();
//! let mut speaker = Speaker::load(m3::speech::default_model_dir(), &Options::default())?;
//! let mut request = Request::new("Good morning.");
//! request.voice = Some(Voice::read("me.m4a")?);
//! request.live = false;
//!
//! let mut files = SpeechFiles::create("morning.wav", Default::default(), speaker.signal(), &request)?;
//! speaker.speak(&request, |event| files.write(&event))?;
//! files.finish()?;
//! # Ok::<(), m3::Error>(())
//! ```
//!
//! What this page documents stays compatible in later releases. The crates behind it are internal.

#![forbid(unsafe_code)]

pub use m3_api::*;
#[cfg(feature = "server")]
pub use m3_server as server;

/// The version and, where it is known, the commit: `0.1.0 (abc1234)`.
pub const VERSION: &str = env!("M3_VERSION");
