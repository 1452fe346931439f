//! `job.json`: what is known of a job, on disk and to clients.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use m3_api::order::json::Object;
use m3_files::read_up_to;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const FORMAT: u32 = 3;
const MAX_BYTES: u64 = 16 << 20;

/// The files in a job's folder of what came with it: a song's recipe, a voice's clip, and a cover.
pub const SOURCE_FILE: &str = "source.json";
/// A notice on each line, of what was decided for an edit that its fields no longer show.
pub const NOTES_FILE: &str = "notes.txt";
pub const CLIP_FILE: &str = "voice_ref";
pub const COVER_FILE: &str = "cover";

/// A new job that has been checked.
pub struct Admitted {
    pub fields: Object,
    /// One for each take.
    pub seeds: Vec<u64>,
    /// The names and the bytes of those files.
    pub attachments: Vec<(&'static str, Vec<u8>)>,
    /// As in a [`Record`].
    pub submission: Option<String>,
    /// The song that it is a version of, if its fields may no longer tell.
    pub song: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl Status {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// The version of this format.
    m3_job: u32,
    /// In seconds since 1970.
    created: u64,
    pub status: Status,
    /// How often it has begun to run.
    pub starts: u32,
    pub error: Option<String>,
    pub notices: Vec<String>,
    #[schemars(extend("$ref" = "#/components/schemas/Submission"))]
    pub request: Object,
    pub takes: Vec<Take>,
    /// Its stages' seconds, once it is done.
    pub times: Option<Value>,
    /// The id of the first version of its song: its own, unless it is an edit.
    #[serde(default)]
    pub song: String,
    #[serde(default)]
    pub trashed: bool,
    /// The SHA-256 of its Idempotency-Key and its fields, if it came with a key.
    #[serde(default)]
    pub submission: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Take {
    pub seed: u64,
    /// The audio so far.
    pub seconds: f64,
    /// Whether its file is whole.
    pub done: bool,
    /// `end`; or `duration` for a song that was cut, and `limit` for speech.
    #[schemars(extend("enum" = ["end", "duration", "limit", null]))]
    pub stop_reason: Option<String>,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub favourite: bool,
    /// Whether it has synced lyrics.
    #[serde(default)]
    pub lrc: bool,
}

impl Record {
    pub const FILE: &str = "job.json";

    pub fn new(request: Object, seeds: Vec<u64>, created: u64) -> Self {
        let takes = seeds.into_iter().map(|seed| Take { seed, ..Take::default() }).collect();
        Self { m3_job: FORMAT, created, request, takes, ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.takes.iter().all(|take| take.done)
    }

    /// The job that it is an edit of.
    pub fn parent(&self) -> Option<&str> {
        ["replay", "continue", "replace"].iter().find_map(|&edit| self.request.get(edit)?["job"].as_str())
    }

    /// Forgets what an unfinished run left, but for whole takes.
    pub fn rewind(&mut self) {
        self.notices.clear();
        self.takes.iter_mut().filter(|take| !take.done).for_each(|take| take.seconds = 0.0);
    }

    /// Puts it back in line, as if its last start had not been.
    pub fn undo_start(&mut self) {
        self.rewind();
        self.starts -= u32::from(self.status == Status::Running);
        self.status = Status::Queued;
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        m3_files::atomic::write(&folder.join(Self::FILE), serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let json = read_up_to(File::open(folder.join(Self::FILE))?, MAX_BYTES)?;
        match serde_json::from_slice::<Value>(&json)?["m3_job"].as_u64() {
            Some(1..=3) => Ok(Self { m3_job: FORMAT, ..serde_json::from_slice(&json)? }),
            Some(format) => bail!("it has job format {format}, and this release reads up to {FORMAT}; update m3"),
            None => bail!("it is not a job"),
        }
    }
}
