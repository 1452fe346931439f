//! All that the server must know of a family of models.

mod songs;
mod speech;
mod stored;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

pub use self::songs::SONG_LICENCE;
pub use self::speech::{CONSENT, SPEECH_LICENCE};
pub use self::stored::COVER_FILE;
use super::Sources;
use super::job::Job;
use super::page::Files;
use super::queue::Queue;
use crate::audio::Tags;
use crate::order::Arithmetic;
pub use crate::order::Common;
use crate::order::fields::{self, Object};
use crate::{Message, Options, Precision, Recipe, Residency};

type Notify<'a> = &'a mut dyn FnMut(&Message);

pub struct About {
    /// On the hub, and in `/v1/models`.
    pub id: &'static str,
    /// Where its jobs are, below the server's folder.
    pub subfolder: Option<&'static str>,
    /// The file, in a job's folder, of what came with the job.
    pub attachment: &'static str,
    pub max_body_bytes: usize,
    /// Its part of the OpenAPI description.
    pub schemas: &'static str,
    pub page: Files,
    pub load: fn(&Sources, &Options, Notify) -> Result<Box<dyn Loaded>>,
}

pub fn of(package: &Path) -> &'static About {
    match m3_model::package::family(package) {
        m3_model::Family::Music3 => &songs::ABOUT,
        m3_model::Family::Higgs => &speech::ABOUT,
    }
}

/// Reads requests, on any thread, while the model is busy.
pub trait Desk: Send + Sync {
    /// The fields of the job that a body for the speech route stands for.
    fn job_for_speech(&self, body: Object) -> Result<Object>;

    /// The fields of such a body that it ignores, though a client might expect them to matter.
    fn ignored(&self) -> &'static [&'static str] {
        &[]
    }

    /// The entries of `/v1/audio/voices`.
    fn voices(&self) -> Result<Vec<Value>> {
        Ok(vec![json!({"id": "default", "name": "default", "cloned": false})])
    }

    /// Checks a new job's own fields, and fills in what depends on chance, so that it runs the same after a restart.
    fn admit(&self, fields: Object, queue: &Queue) -> Result<Admitted>;

    /// More fields for its entry in `/v1/models`.
    fn extras(&self) -> Object {
        Object::new()
    }

    /// Text as the model will see it.
    fn prompt(&self, body: &Object) -> Result<Value>;
}

/// One variant, on the worker's thread.
pub trait Loaded: Send {
    /// Makes a moment of audio, and says what clients can have.
    fn try_out(&mut self) -> Result<Offer>;

    /// Fails if the GPU is lost.
    fn check(&self) -> Result<()>;

    /// How some jobs would share memory as one batch, or none if they cannot be one.
    fn residency(&self, jobs: &[Arc<Job>]) -> Option<Residency>;

    /// Brings each job to its end, or puts it back in line.
    fn run(&mut self, jobs: Vec<Arc<Job>>);
}

pub struct Admitted {
    pub fields: Object,
    /// One for each take.
    pub seeds: Vec<u64>,
    pub attachment: Option<Vec<u8>>,
    /// Its weights and its format come before the server's.
    pub recipe: Option<Recipe>,
    /// Those of the job that it comes from, and in the end its own.
    pub tags: Tags,
}

/// What the server has to offer.
pub struct Offer {
    pub about: &'static About,
    pub desk: Box<dyn Desk>,
    /// The first, and the precision, are for jobs that name none.
    pub variants: Vec<String>,
    pub precision: Precision,
    pub backend: &'static str,
    pub sample_rate: u32,
    /// What users must know about the model.
    pub notice: Option<&'static str>,
}

impl Offer {
    pub fn admit(&self, mut common: Common, own: Object, queue: &Queue) -> Result<Admitted> {
        let given = common.given_tags()?;
        let mut admitted = self.desk.admit(own, queue)?;
        admitted.tags = given.or(admitted.tags);
        admitted.tags.validate()?;
        common.keep(&admitted.tags);
        let recipe = admitted.recipe.as_ref();
        recipe.map_or(common.format(), |recipe| recipe.complete(common.format())).validate()?;
        let (variant, precision) = common.weights(recipe, &self.variants)?;
        common.variant = variant.or_else(|| self.variants.first().cloned());
        let is_exact = precision.unwrap_or(self.precision) == Precision::Exact;
        common.precision = Some(if is_exact { Arithmetic::Exact } else { Arithmetic::Fast });
        admitted.fields.extend(fields::object(common));
        Ok(admitted)
    }
}
