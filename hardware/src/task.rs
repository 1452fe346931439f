//! What is asked of a GPU's driver before it is trusted. A child process does it wherever there is one.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Error, Result, anyhow};
#[cfg(feature = "cuda")]
use m3_kernels::cuda;
use m3_kernels::suite::{self, Excerpt, RoundsDifferently, Scope};
#[cfg(feature = "wgpu")]
use m3_kernels::wgpu::{Api, Contest, Form, Wgpu};
use m3_kernels::{Device, Pace};
use m3_message::{Field, Kind, Message};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

/// One way to open a GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Setup {
    #[cfg(feature = "cuda")]
    Card(cuda::Options),
    /// `index` counts the adapters of `api`.
    #[cfg(feature = "wgpu")]
    Adapter { api: Api, index: usize, form: Form },
}

impl Setup {
    pub fn open(&self) -> Result<Device> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Card(options) => cuda::open(options.clone()),
            #[cfg(feature = "wgpu")]
            Self::Adapter { .. } => self.open_adapter().map(|adapter| adapter.device()),
        }
    }

    #[cfg(feature = "wgpu")]
    fn open_adapter(&self) -> Result<Wgpu> {
        let (api, index, form) = self.adapter();
        Wgpu::open(api.adapters().get(index).ok_or_else(|| anyhow!("the adapter has gone"))?, form)
    }

    #[cfg(feature = "wgpu")]
    pub fn adapter(&self) -> (Api, usize, Form) {
        match *self {
            Self::Adapter { api, index, form } => (api, index, form),
            #[cfg(feature = "cuda")]
            Self::Card(_) => unreachable!("only an adapter's setup is asked"),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    /// Gives each adapter's name and kind.
    #[cfg(feature = "wgpu")]
    List(Api),
    Open(Setup),
    /// Gives the device's pace.
    Time(Setup),
    /// Gives the fastest tiling.
    #[cfg(feature = "wgpu")]
    Tune(Setup, Contest),
    /// Runs each excerpt in two tilings, in which it must have the same bits.
    #[cfg(feature = "wgpu")]
    Compare([Setup; 2], Vec<Excerpt>),
    /// Runs the quick suite if asked to, and then the excerpts. Gives whether a row's last bits depend on the rows that
    /// go with it, which passes only if it is tolerated.
    Test {
        setup: Setup,
        suite: bool,
        excerpts: Vec<Excerpt>,
        tolerates_rounding: bool,
    },
}

/// What is heard from whoever does a task.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Began { case: String, done: usize, total: usize },
    Ended(Result<Value, Failure>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    #[serde(serialize_with = "as_text", deserialize_with = "from_text")]
    pub error: Error,
    /// The cases of a test that had not passed, the first of which is at fault.
    pub cases_left: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The device did not open, which in another process it may.
    Closed,
    /// Memory was short. Like the next, that says nothing of the kernels.
    Shortage,
    /// The work was stopped from outside.
    Stopped,
    /// A wrong result, an error or a crash.
    Fault,
    /// A hang, or a fault after which its process could not use the device any more.
    Lost,
}

impl Cause {
    pub fn of(self, error: Error) -> Failure {
        let is_short = Message::kind_of(&error) == Some(Kind::OutOfMemory);
        Failure { cause: if is_short { Self::Shortage } else { self }, error, cases_left: None }
    }
}

fn as_text<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    Message::word_error(error, Field::as_name).serialize(serializer)
}

fn from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    String::deserialize(deserializer).map(|text| anyhow!(text))
}

impl Task {
    /// Tells what it is done to from any other device, or way to open one.
    pub fn subject(&self) -> String {
        match self {
            #[cfg(feature = "wgpu")]
            Self::List(api) => format!("{api:?}"),
            #[cfg(feature = "wgpu")]
            Self::Tune(setup, contest) => format!("{setup:?} {}", contest.key),
            #[cfg(feature = "wgpu")]
            Self::Compare(setups, _) => format!("{setups:?}"),
            Self::Open(setup) | Self::Time(setup) | Self::Test { setup, .. } => format!("{setup:?}"),
        }
    }

    /// Its last reply is `Ended`.
    pub fn perform(self, reply: &dyn Fn(Reply)) {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.outcome(reply)));
        reply(Reply::Ended(outcome.unwrap_or_else(|_| Err(Cause::Fault.of(anyhow!("it panicked"))))));
    }

    fn outcome(self, reply: &dyn Fn(Reply)) -> Result<Value, Failure> {
        match self {
            #[cfg(feature = "wgpu")]
            Self::List(api) => Ok(api.adapters().iter().map(|it| json!([it.to_string(), it.kind])).collect()),
            #[cfg(feature = "wgpu")]
            Self::Tune(setup, contest) => {
                let adapter = setup.open_adapter().map_err(|error| Cause::Closed.of(error))?;
                let begin = |done, total| reply(Reply::Began { case: "timing".into(), done, total });
                contest.winner(&adapter, &begin).map(|tiling| json!(tiling)).map_err(|error| Cause::Fault.of(error))
            }
            #[cfg(feature = "wgpu")]
            Self::Compare([first, second], excerpts) => {
                let other = second.open().map_err(|error| Cause::Closed.of(error))?;
                on(&first, |device| {
                    for (done, excerpt) in excerpts.iter().enumerate() {
                        reply(Reply::Began { case: "other tiles".into(), done, total: excerpts.len() });
                        excerpt.ensure_alike_on([device, &other])?;
                    }
                    Ok(Value::Null)
                })
            }
            Self::Open(setup) => on(&setup, |_| Ok(Value::Null)),
            Self::Time(setup) => on(&setup, |device| Ok(json!(Pace::measure(device)?))),
            Self::Test { setup, suite, excerpts, tolerates_rounding } => on(&setup, |device| {
                // Whole programs come last in the suite, and are what graphs and overlap can break.
                let mut cases = if suite { suite::cases(Scope::Quick) } else { Vec::new() };
                cases.reverse();
                cases.extend(excerpts.into_iter().map(Excerpt::into_case));
                let mut rounds_differently = false;
                for (done, case) in cases.iter().enumerate() {
                    reply(Reply::Began { case: case.name.clone(), done, total: cases.len() });
                    match case.run(device) {
                        Err(error) if tolerates_rounding && error.is::<RoundsDifferently>() => {
                            rounds_differently = true
                        }
                        outcome => drop(outcome?),
                    }
                }
                Ok(json!(rounds_differently))
            }),
        }
    }
}

fn on(setup: &Setup, work: impl FnOnce(&Device) -> Result<Value>) -> Result<Value, Failure> {
    let device = setup.open().map_err(|error| Cause::Closed.of(error))?;
    // After a kernel's fault, CUDA refuses every call until the process ends.
    work(&device).map_err(|error| if device.finish().is_ok() { Cause::Fault } else { Cause::Lost }.of(error))
}
