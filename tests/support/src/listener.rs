//! A listener for batches, and checks that hold on every back end.

use m3::{Cancelled, Event, Listener, Report, Request, Result, Stage};
use m3_model::{Component, Weights};
use m3_runtime::music3::{Engine, Probe};

use crate::common::{edit, generate, request, weights};

#[derive(Default)]
pub struct Heard {
    pub audio: Vec<Vec<f32>>,
    cancel_in: Option<Stage>,
    pub outcome: Option<Result<Report>>,
}

impl Listener for Heard {
    fn event(&mut self, event: Event) -> Result<()> {
        assert!(self.outcome.is_none(), "{event:?} came after the outcome");
        match event {
            Event::Progress { stage, done: 1.., .. } if Some(stage) == self.cancel_in => return Err(Cancelled.into()),
            Event::Audio { take, samples } => self.audio[take].extend_from_slice(samples),
            _ => {}
        }
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        assert!(self.outcome.replace(outcome).is_none(), "a second outcome");
    }
}

pub fn entry(request: Request, cancel_in: Option<Stage>) -> (Request, Heard) {
    let heard = Heard { audio: vec![Vec::new(); request.takes], cancel_in, outcome: None };
    (request, heard)
}

#[track_caller]
pub fn equals_a_run_alone(engine: &mut Engine, (request, heard): (Request, Heard)) {
    let (audio, report) = generate(engine, &request);
    let recipes = |report: Report| Vec::from_iter(report.songs.into_iter().map(|song| song.recipe));
    assert_eq!(recipes(heard.outcome.unwrap().unwrap()), recipes(report));
    assert!(heard.audio == audio, "{request:?}");
}

/// Requests that differ in text, length, sampler, rendering, takes and what is already known of their codes.
pub fn a_batch_equals_runs_alone(engine: &mut Engine, frames: usize) {
    let recipe = generate(engine, &request(frames)).1.songs.remove(0).recipe;
    let (mut sampler, mut takes, mut continued) =
        (request(frames + 3), request(frames), crate::common::continued(&recipe, 1, 9));
    (sampler.caption, sampler.seed) = ("loud jazz".into(), 3);
    (sampler.settings.top_k, sampler.settings.ar_guidance, sampler.settings.guidance) = (5, 4.0, 1.0);
    (takes.lyrics, takes.takes, takes.prefix_frames) = ("oh".into(), 2, 1);
    continued.settings = request(frames + 1).settings;

    let mut batch = [request(2), recipe.replay(), sampler, takes, continued].map(|request| entry(request, None));
    engine.generate_batch(&mut batch);
    batch.into_iter().for_each(|entry| equals_a_run_alone(engine, entry));
}

/// Jobs A, B, a C that is cancelled in each stage, then A again.
pub fn jobs_do_not_hear_each_other(engine: &mut Engine, frames: usize) {
    let (a, mut b) = (request(frames), request(frames + 2));
    (b.caption, b.takes, b.settings.guidance) = ("folk rock, loud".into(), 2, 3.0);
    let first = generate(engine, &a).0;
    generate(engine, &b);
    for cancelled_in in [Stage::Prompt, Stage::Compose, Stage::Flow] {
        b.lyrics += " and more";
        let cancelled = engine.generate(&b, Probe::default(), &mut |event| match event {
            Event::Progress { stage, done: 1.., .. } if stage == cancelled_in => Err(Cancelled.into()),
            _ => Ok(()),
        });
        assert!(cancelled.unwrap_err().is::<Cancelled>());
        assert!(generate(engine, &a).0 == first, "after a job that was cancelled in {cancelled_in:?}");
    }
}

/// A tensor of each stage, and the stage's name in an error.
const STAGES: [(Component, &str, &str); 7] = [
    (Component::LanguageModel, "model.layers.0.post_attention_layernorm.weight", "language model"),
    (Component::DepthDecoder, "layers.1.input_layernorm.weight", "depth decoder"),
    (Component::ConditionEncoder, "layer_scale", "condition encoder"),
    (Component::ConditionEncoder, "proj.bias", "condition encoder"),
    (Component::Transformer, "transformer_blocks.0.ff_in.bias", "DiT"),
    (Component::Vocoder, "blocks.1.conv_t1.bias", "vocoder"),
    (Component::Vocoder, "conv_out.bias", "vocoder"),
];

pub fn a_non_finite_value_names_its_stage(engine: fn(Weights) -> Engine, frames: usize) {
    for (component, name, stage) in STAGES {
        for value in [f32::NAN, f32::INFINITY] {
            let mut weights = weights("q4_0-slim");
            edit(&mut weights, component, name, |values| values[0] = value);
            let error = engine(weights).generate(&request(frames), Probe::default(), &mut |_| Ok(())).unwrap_err();
            assert!(error.to_string().starts_with(&format!("the {stage} gave a non-finite")), "{name}: {error}");
        }
    }
}
