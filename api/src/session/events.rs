//! What a job tells while it runs, in the same terms for songs and speech.

use anyhow::Result;
use m3_runtime::higgs::{self as speech, Piece};
use serde_json::{Value, json};

use crate::order::Job;
use crate::{Message, Outlook, Recipe, Report, Song, Stage};

/// What a job's listener hears.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// Something that the user should know.
    Notice(&'a Message),
    /// It comes at least once for each frame and each denoising step.
    Progress(Progress),
    /// Something for the [`TakeFiles`](crate::TakeFiles) of a take, which counts from 0.
    Take(usize, Part<'a>),
}

/// How far a job is.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Progress {
    pub stage: Stage,
    /// Of the stage.
    pub done: usize,
    pub total: usize,
    /// Of speech, the rows that have been drawn for the next piece.
    pub rows: usize,
    /// Of a song, all its stages in one figure.
    pub outlook: Option<Outlook>,
}

impl Progress {
    /// Of all the work, once that is known.
    pub fn fraction(&self) -> Option<f64> {
        match self.outlook {
            // Composing and rendering count half each, so that it also moves while they take turns.
            Some(Outlook { made, composed, length, .. }) => length.map(|length| (made + composed) / (2.0 * length)),
            None => Some(self.done as f64 / self.total as f64),
        }
    }
}

/// A take, bit by bit.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    /// Its next samples, with the channels in turn.
    Audio(&'a [f32]),
    /// A song's recipe so far.
    Recipe(&'a Recipe),
    /// Lines to add to the recipe of speech.
    Lines(&'a str),
    /// A piece of speech whose audio has all come.
    Piece(&'a Piece),
    /// It has had all its audio.
    Finished(&'a Take),
}

/// A finished take, without its audio.
#[derive(Clone, Default)]
pub struct Take {
    /// It decided the codes.
    pub seed: u64,
    /// Of each channel.
    pub samples: usize,
    /// `end`; or `duration` for a song that was cut, and `limit` for speech.
    pub stop_reason: &'static str,
    /// Signs that it is not music.
    pub warnings: Vec<Message>,
    /// A song's.
    pub recipe: Option<Recipe>,
    /// The text of a song's LRC file, if that was asked for.
    pub lrc: Option<String>,
    /// See [`Song::log_likelihood`].
    pub log_likelihood: Option<f64>,
    /// See [`Song::dit_work`].
    pub dit_work: f64,
    /// Those of speech.
    pub pieces: Vec<Piece>,
}

impl From<&Song> for Take {
    fn from(song: &Song) -> Self {
        Self {
            seed: song.recipe.seed,
            samples: song.samples,
            stop_reason: song.recipe.stop_reason.map_or("", |reason| reason.name()),
            warnings: song.messages.clone(),
            recipe: Some(song.recipe.clone()),
            lrc: song.lyrics.as_ref().map(ToString::to_string),
            log_likelihood: song.log_likelihood,
            dit_work: song.dit_work,
            pieces: Vec::new(),
        }
    }
}

/// A finished job.
pub struct Summary {
    /// In their order.
    pub takes: Vec<Take>,
    /// The seconds of each stage, by name.
    pub times: Value,
    /// The most memory that was held on a GPU.
    pub peak_device_bytes: u64,
}

impl From<Report> for Summary {
    fn from(report: Report) -> Self {
        let takes = report.songs.iter().map(Take::from).collect();
        Self { takes, times: json!(report.times), peak_device_bytes: report.peak_device_bytes }
    }
}

/// Passes on what either engine says.
pub(super) struct Relay<E, O> {
    on_event: E,
    on_outcome: O,
    seed: u64,
    /// A song's last, which waits for the outlook that follows it.
    progress: Progress,
}

impl<E: FnMut(Event) -> Result<()>, O> Relay<E, O> {
    pub fn new(job: &Job, on_event: E, on_outcome: O) -> Self {
        let progress = Progress { stage: Stage::Load, done: 0, total: 0, rows: 0, outlook: None };
        Self { on_event, on_outcome, seed: job.work.seeds()[0], progress }
    }

    pub fn tell(&mut self, notices: &[Message]) -> Result<()> {
        notices.iter().try_for_each(|notice| (self.on_event)(Event::Notice(notice)))
    }

    pub fn spoken(&mut self, report: speech::Report) -> Result<Summary> {
        let stop_reason = report.stop_reason();
        let take =
            Take { seed: self.seed, samples: report.samples, stop_reason, pieces: report.pieces, ..Take::default() };
        (self.on_event)(Event::Take(0, Part::Finished(&take)))?;
        Ok(Summary { takes: vec![take], times: json!(report.times), peak_device_bytes: report.peak_device_bytes })
    }
}

impl<'a> Part<'a> {
    pub(crate) fn of_speech(event: &speech::Event<'a>) -> Option<Self> {
        match *event {
            speech::Event::Audio(samples) => Some(Self::Audio(samples)),
            speech::Event::Recipe(lines) => Some(Self::Lines(lines)),
            speech::Event::Piece(piece) => Some(Self::Piece(piece)),
            _ => None,
        }
    }
}

impl<E: FnMut(Event) -> Result<()>, O: FnMut(Result<Summary>)> crate::Listener for Relay<E, O> {
    fn event(&mut self, event: crate::Event) -> Result<()> {
        match event {
            crate::Event::Message(notice) => (self.on_event)(Event::Notice(notice)),
            crate::Event::Progress { stage, done, total } => {
                self.progress = Progress { stage, done, total, ..self.progress };
                Ok(())
            }
            crate::Event::Outlook(it) => {
                (self.on_event)(Event::Progress(Progress { outlook: Some(it), ..self.progress }))
            }
            crate::Event::Recipe { take, recipe } => (self.on_event)(Event::Take(take, Part::Recipe(recipe))),
            crate::Event::Audio { take, samples } => (self.on_event)(Event::Take(take, Part::Audio(samples))),
            crate::Event::Finished { take, song } => (self.on_event)(Event::Take(take, Part::Finished(&song.into()))),
            _ => Ok(()),
        }
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        (self.on_outcome)(outcome.map(Summary::from));
    }
}

impl<E: FnMut(Event) -> Result<()>, O: FnMut(Result<Summary>)> speech::Listener for Relay<E, O> {
    fn event(&mut self, event: speech::Event) -> Result<()> {
        match event {
            speech::Event::Message(notice) => (self.on_event)(Event::Notice(notice)),
            speech::Event::Progress { piece: done, pieces: total, rows } => {
                (self.on_event)(Event::Progress(Progress { stage: Stage::Speak, done, total, rows, outlook: None }))
            }
            _ => Part::of_speech(&event).map_or(Ok(()), |part| (self.on_event)(Event::Take(0, part))),
        }
    }

    fn outcome(&mut self, outcome: Result<speech::Report>) {
        let summary = outcome.and_then(|report| self.spoken(report));
        (self.on_outcome)(summary);
    }
}
