//! The songs that `eval` and `calibrate` run: built-in prompts, or the user's recipes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use m3_api::{Event, Family, Loading, Options, Recipe, Report, Request, session};
use m3_model::Weights;
use m3_runtime::music3::{Engine, Probe, Trace};

use crate::{Listener, Step, misuse};

#[derive(clap::Args)]
pub struct Material {
    /// A package's folder, or a hub model to fetch: OWNER/NAME[@REVISION][:VARIANT] or its page's address
    /// [default: where m3-convert writes]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<PathBuf>,
    /// Use these songs' text and codes, in place of the built-in prompts
    #[arg(long = "recipe", value_name = "RECIPE", num_args = 1..)]
    pub recipes: Vec<PathBuf>,
    /// The most seconds of each song [default: 15, but for one long song of calibrate's own]
    #[arg(long, value_name = "TIME", value_parser = m3_api::parse_time)]
    pub duration: Option<f64>,
    /// Denoising steps for each window [default: for eval, the recipe's or the preset's; for calibrate, 8]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
}

pub struct Song {
    pub request: Request,
    /// With none, the model draws them.
    pub codes: Option<Trace>,
    name: String,
    /// A recipe's own request, which holds its codes in the form that a plan checks.
    replay: Option<Request>,
}

impl Material {
    /// The folder of the variant that `options` name, once it has been fetched.
    pub fn locate(
        &self,
        family: Option<Family>,
        options: &mut Options,
        listener: impl FnMut(Loading),
    ) -> Result<PathBuf> {
        session::locate(&self.model(), family, options, listener)
    }

    pub fn model(&self) -> PathBuf {
        self.model.clone().unwrap_or_else(m3_api::default_model_dir)
    }

    pub fn seconds(&self) -> f64 {
        self.duration.unwrap_or(15.0)
    }

    pub fn songs(&self, built_in: Vec<Request>, weights: &Weights) -> Result<Vec<Song>> {
        let frames = (self.seconds() * weights.configs().condition_encoder.frame_rate()) as usize;
        let from_recipe = |path: &PathBuf| {
            let (recipe, name) = (Recipe::read(path)?, path.display().to_string());
            ensure!(recipe.frames() > 0, "cannot use {name}: it has no frames; give the recipe of a finished song");
            let mut replay = recipe.replay();
            (replay.dit_arithmetic, replay.kv_type) = (None, None);
            let mut request = Request::new(&recipe.caption, &recipe.lyrics);
            (request.settings, request.noise_seed) = (recipe.settings, Some(recipe.noise_seed));
            (request.literal_lyrics, request.adapters) = (recipe.literal_lyrics, recipe.adapters);
            let codes = Trace::of_codes(&recipe.codes[..recipe.codes.len().min(frames.saturating_add(1))]);
            Ok(Song {
                request,
                codes: Some(codes.with_context(|| format!("cannot use {name}"))?),
                name,
                replay: Some(replay),
            })
        };
        let mut songs: Vec<Song> = match self.recipes.is_empty() {
            true => built_in.into_iter().map(Song::of).collect(),
            false => self.recipes.iter().map(from_recipe).collect::<Result<_>>()?,
        };
        for Song { request, .. } in &mut songs {
            request.settings.duration = Some(self.seconds());
            request.settings.steps = self.steps.unwrap_or(request.settings.steps);
            request.validate().map_err(misuse)?;
        }
        Ok(songs)
    }
}

impl Song {
    pub fn of(request: Request) -> Self {
        Self { name: format!("\"{}\"", request.caption), request, codes: None, replay: None }
    }

    /// To at most so many `seconds`, before which it may not stop unless it has its codes.
    pub fn shorten(&mut self, seconds: f64, weights: &Weights) -> Result<()> {
        let settings = &mut self.request.settings;
        let seconds = settings.duration.map_or(seconds, |own| own.min(seconds));
        (settings.duration, settings.min_duration) =
            (Some(seconds), self.codes.is_none().then_some((seconds - 0.04).max(0.0)));
        if let Some(trace) = &mut self.codes {
            let (codes, frames) = (trace.codes()?, seconds * weights.configs().condition_encoder.frame_rate());
            *trace = Trace::of_codes(&codes[..codes.len().min(frames as usize + 1)])?;
        }
        Ok(())
    }

    /// Finds what is wrong with a song, before those ahead of it take minutes.
    pub fn check_all(songs: &[Self], engine: &Engine) -> Result<()> {
        songs.iter().try_for_each(|song| {
            let fits = engine.ensure_fits(song.replay.as_ref().unwrap_or(&song.request));
            fits.with_context(|| format!("cannot use {}", song.name))
        })
    }

    pub fn run(&self, engine: &mut Engine, trace: bool, listener: Listener) -> Result<Report> {
        listener(Step::Begin(format!("{}: {}", engine.weights().name(), self.name)));
        let report = engine.generate(&self.request, Probe { force: self.codes.as_ref(), trace }, &mut |event| {
            if let Event::Progress { stage, done, total } = event {
                listener(Step::Progress(stage, done, total));
            }
            Ok(())
        });
        report.with_context(|| format!("running {}", self.name))
    }
}
