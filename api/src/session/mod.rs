//! A model that stays loaded and runs jobs, of either family.

pub mod answers;
mod events;
#[cfg(feature = "convert")]
mod located;
mod package;

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};
use m3_audio::Signal;
use m3_runtime::higgs as speech;

use self::events::Relay;
pub use self::events::{Event, Part, Progress, Summary, Take};
#[cfg(feature = "convert")]
pub use self::located::{Located, ModelName};
pub use self::package::Package;
#[cfg(feature = "hub")]
pub use crate::locate::locate;
use crate::order::{Job, Source, Work};
use crate::speaker::Speaker;
use crate::{DitArithmetic, Family, Field, Message, Model, Options, Report, Request, message};

/// The loaded model of either family.
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Loaded {
    Songs(Model),
    Speech(Speaker),
}

/// What a model is, in words for the user.
#[derive(Clone, serde::Serialize)]
#[allow(missing_docs)]
pub struct About {
    pub variant: String,
    pub backend: &'static str,
    pub device: String,
    pub sample_rate: u32,
}

impl Loaded {
    /// With some `work`, on a device that it fits.
    fn new(package: &Package, options: &Options, work: Option<&Work>, notify: impl FnMut(&Message)) -> Result<Self> {
        let dir = &package.dir;
        Ok(match (work, package.family) {
            (Some(Work::Song(request)), _) => Self::Songs(Model::load_for(dir, options, request, notify)?),
            (Some(Work::Speech(request)), _) => Self::Speech(Speaker::load_for(dir, options, request, notify)?),
            (None, Family::Music3) => Self::Songs(Model::load_with(dir, options, notify)?),
            (None, Family::Higgs) => Self::Speech(Speaker::load_with(dir, options, notify)?),
        })
    }

    /// Its variant and its device.
    pub fn about(&self) -> About {
        let (variant, backend, device) = match self {
            Self::Songs(model) => (model.variant(), model.backend(), model.device()),
            Self::Speech(speaker) => (speaker.variant(), speaker.backend(), speaker.device()),
        };
        About { variant: variant.into(), backend, device, sample_rate: self.signal().sample_rate }
    }

    /// The rate and the channels of its audio.
    pub fn signal(&self) -> Signal {
        match self {
            Self::Songs(model) => model.signal(),
            Self::Speech(speaker) => speaker.signal(),
        }
    }

    /// Fails if it could not do some work: if that does not fit in memory, or has nothing to say.
    pub fn ensure_able(&self, work: &Work) -> Result<()> {
        match (self, work) {
            (Self::Songs(model), Work::Song(request)) => model.ensure_fits(request),
            (Self::Speech(speaker), Work::Speech(request)) => speaker.prompter().pieces_to_say(request).map(drop),
            _ => bail!(OTHER_FAMILY),
        }
    }

    /// What the user should know before a job, such as that its recipe was made with other weights.
    fn notices(&self, job: &Job) -> Vec<Message> {
        let mut notices = job.notices.clone();
        // The speaker compares for itself, as it has the recipe.
        let (Self::Songs(model), Work::Song(request), Some(Source { recipe, .. })) = (self, &job.work, &job.source)
        else {
            return notices;
        };
        let made_with = message!(Mismatch, "the recipe was made with ");
        let is_alike = model.made(recipe) && recipe.precision == job.options.precision;
        if !model.made(recipe) {
            let hub = recipe.hub.as_ref().map(|hub| format!(" of {hub}")).unwrap_or_default();
            let other = format!("other weights (variant {}{hub}), so the sound will differ", recipe.variant);
            notices.push(made_with.then(other));
        } else if !is_alike {
            notices.push(made_with.then((Field::Precision, recipe.precision)).then(", so the samples will differ"));
        } else if recipe.backend.to_string() != model.backend() {
            notices
                .push(made_with.then((Field::Backend, recipe.backend)).then(", so the samples will differ slightly"));
        }
        if !is_alike && [request.dit_arithmetic, recipe.dit_arithmetic] == [Some(DitArithmetic::Int8); 2] {
            let stored = (Field::DitArithmetic, DitArithmetic::Stored);
            notices.push(message!(
                Quality,
                "the DiT multiplies in int8, as the recipe says; ",
                stored,
                " is more accurate"
            ));
        }
        let tolerance = recipe.settings.step_tolerance;
        let is_exact = job.options.precision == crate::Precision::Exact;
        if !is_alike && is_exact && request.settings.step_tolerance == tolerance && tolerance > Some(0.0) {
            let every_step = (Field::named("step_tolerance"), 0);
            notices.push(message!(Quality, "the DiT skips steps, as the recipe says; ", every_step, " runs them all"));
        }
        notices
    }
}

const OTHER_FAMILY: &str = "the job is for the other family of model";

/// Runs the jobs of one package. It holds one variant at a time, and loads another when a job needs it.
pub struct Session {
    package: Package,
    loaded: Option<(Loaded, Options)>,
}

impl Session {
    /// Loads the package's default variant, which then stays the default whatever is converted later.
    pub fn open(mut package: Package, notify: impl FnMut(&Message)) -> Result<Self> {
        let model = Loaded::new(&package, &package.default_options(), None, notify)?;
        package.variant = Some(model.about().variant);
        Ok(Self { loaded: Some((model, package.default_options())), package })
    }

    /// Loads what one job needs, on a device that it fits.
    pub fn open_for(package: Package, job: &Job, notify: impl FnMut(&Message)) -> Result<Self> {
        let model = Loaded::new(&package, &job.options, Some(&job.work), notify)?;
        Ok(Self { package, loaded: Some((model, job.options.clone())) })
    }

    /// It turns orders into jobs for this session.
    pub fn package(&self) -> &Package {
        &self.package
    }

    /// The model that is loaded now.
    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.as_ref().map(|(model, _)| model)
    }

    /// Whether that is the one that these options come to.
    pub fn holds(&self, wanted: &Options) -> bool {
        let key = |options: &Options| (options.variant.clone(), options.precision, options.kv_type);
        self.loaded.as_ref().is_some_and(|(_, held)| key(held) == key(wanted))
    }

    /// The model for a job's options. Any other goes before it comes.
    pub fn load(&mut self, options: &Options, notify: impl FnMut(&Message)) -> Result<&mut Loaded> {
        if !self.holds(options) {
            self.unload();
            self.loaded = Some((Loaded::new(&self.package, options, None, notify)?, options.clone()));
        }
        Ok(&mut self.loaded.as_mut().expect("it was just loaded").0)
    }

    /// Frees the device's memory. The next job loads the model again.
    pub fn unload(&mut self) {
        self.loaded = None;
    }

    /// Fails if a GPU has had a fault, after which its driver refuses all work until the process ends.
    pub fn check(&self) -> Result<()> {
        match self.loaded() {
            Some(Loaded::Songs(model)) => model.check(),
            Some(Loaded::Speech(speaker)) => speaker.check(),
            None => Ok(()),
        }
    }

    /// Runs a job. An error from `listener` stops it, and is returned.
    pub fn run(&mut self, job: &Job, listener: impl FnMut(Event) -> Result<()>) -> Result<Summary> {
        self.run_through(job, |model, request, listener| model.generate(request, listener), listener)
    }

    /// The same, with `generate` in the place of [`Model::generate`], for a tool that traces or times a song.
    pub fn run_through(
        &mut self,
        job: &Job,
        generate: impl FnOnce(&mut Model, &Request, &mut dyn FnMut(crate::Event) -> Result<()>) -> Result<Report>,
        mut listener: impl FnMut(Event) -> Result<()>,
    ) -> Result<Summary> {
        let model = self.load(&job.options, |notice| drop(listener(Event::Notice(notice))))?;
        let mut relay = Relay::new(job, listener, drop);
        relay.tell(&model.notices(job))?;
        match (model, &job.work) {
            (Loaded::Songs(model), Work::Song(request)) => {
                generate(model, request, &mut |event| crate::Listener::event(&mut relay, event)).map(Summary::from)
            }
            (Loaded::Speech(speaker), Work::Speech(request)) => {
                speaker.prompter().pieces_to_say(request)?;
                let report = speaker.speak(request, |event| speech::Listener::event(&mut relay, event))?;
                relay.spoken(report)
            }
            _ => bail!(OTHER_FAMILY),
        }
    }

    /// For speech, a second session on the loaded weights, with the memory that a `group` leaves. The listeners of that
    /// group may run in it the jobs that [`can_join`](Self::can_join) it.
    pub fn beside(&mut self, group: &[&Job]) -> Option<Self> {
        let (Loaded::Speech(speaker), options) = self.loaded.as_mut()? else { return None };
        let running = group.iter().filter_map(|job| if let Work::Speech(it) = &job.work { Some(it) } else { None });
        let second = Loaded::Speech(speaker.beside(&Vec::from_iter(running)).ok()?);
        Some(Self { package: self.package.clone(), loaded: Some((second, options.clone())) })
    }

    /// Whether a job can run with a `group` on the loaded model, at no cost in memory that would slow the others.
    pub fn can_join(&self, group: &[&Job], job: &Job, most_takes: usize) -> bool {
        let all = [group, &[job]].concat();
        let is_alike =
            self.holds(&job.options) && all.iter().map(|job| job.work.seeds().len()).sum::<usize>() <= most_takes;
        let model = match (self.loaded().filter(|_| is_alike), &job.work) {
            (Some(Loaded::Songs(model)), _) => model,
            // A speaker draws only as many pieces at once as fit.
            (Some(Loaded::Speech(speaker)), Work::Speech(request)) => return speaker.fits(request),
            _ => return false,
        };
        let residency = |group: &[&Job]| {
            let songs =
                group.iter().filter_map(|job| if let Work::Song(request) = &job.work { Some(request) } else { None });
            model.plan_batch(songs).ok()?.residency
        };
        residency(&all).is_some_and(|together| residency(group) == Some(together))
    }

    /// Runs jobs that need the same model, in one pass over its weights. Each gives the samples that it gives alone, and
    /// ends, fails or is cancelled by itself. Ask [`can_join`](Self::can_join) first.
    ///
    /// It fails, before any job has begun, only if the model cannot be loaded.
    pub fn run_group(&mut self, group: &mut [(Job, impl Listener)], notify: impl FnMut(&Message)) -> Result<()> {
        let Some((first, _)) = group.first() else { return Ok(()) };
        self.load(&first.options.clone(), notify)?;
        let is_alike = |job: &Job| self.holds(&job.options) && job.work.family() == self.package.family;
        ensure!(group.iter().all(|(job, _)| is_alike(job)), "the jobs of a group need the same model");
        let (model, _) = self.loaded.as_mut().expect("it was just loaded");

        let group = Vec::from_iter(group.iter_mut().map(|(job, listener)| (&*job, RefCell::new(listener))));
        let mut songs = Vec::new();
        let mut speeches: Vec<(speech::Request, _)> = Vec::new();
        for (job, listener) in &group {
            let on_outcome = |outcome| listener.borrow_mut().outcome(outcome);
            let mut relay = Relay::new(job, |event: Event| listener.borrow_mut().event(event), on_outcome);
            match (relay.tell(&model.notices(job)), &job.work) {
                (Err(error), _) => on_outcome(Err(error)),
                (Ok(()), Work::Song(request)) => songs.push((request.clone(), relay)),
                (Ok(()), Work::Speech(request)) => speeches.push((request.clone(), relay)),
            }
        }
        match model {
            Loaded::Songs(model) => model.generate_batch(&mut songs),
            Loaded::Speech(speaker) => speaker.speak_batch(&mut speeches),
        }
        Ok(())
    }
}

/// Hears of one job of a group.
pub trait Listener {
    /// An error stops this job, and no other, and becomes its outcome.
    fn event(&mut self, event: Event) -> Result<()>;

    /// Called once, as soon as the job is over.
    fn outcome(&mut self, outcome: Result<Summary>);
}
