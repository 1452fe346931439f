//! What card and driver to imitate.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A bug in the card or its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Defect {
    /// Overlapped launches compute nothing.
    Overlap,
    /// An overlapped launch faults, and so every later call fails.
    OverlapFaults,
    /// Graphs compute nothing.
    Graphs,
    /// The driver prints a complaint and ends the process, at an overlapped launch.
    OverlapCrashes,
    /// It does the same as it starts.
    StartCrashes,
}

impl Defect {
    const NAMES: [(Defect, &str); 5] = [
        (Self::Overlap, "overlap"),
        (Self::OverlapFaults, "overlap-faults"),
        (Self::Graphs, "graphs"),
        (Self::OverlapCrashes, "overlap-crashes"),
        (Self::StartCrashes, "start-crashes"),
    ];

    fn named(name: String) -> Result<Self, String> {
        let found = Self::NAMES.into_iter().find_map(|(defect, known)| (known == name).then_some(defect));
        found.ok_or_else(|| format!("M3_SIM_DEFECT must be one of {:?}, not `{name}`", Self::NAMES.map(|it| it.1)))
    }
}

/// The simulated machine. Each field can be set by a variable: `arch` by `M3_SIM_ARCH`, and so on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// Compute capability times ten: 75, 80, 86, 89, 90, 120 or 121, or less for a card that is too old.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub sms: u32,
    /// Bytes of memory on each device.
    pub memory: u64,
    /// The card's name, in place of one made from `arch`.
    pub name: Option<String>,
    /// Bytes that are reported as free, and yet cannot be allocated.
    pub withheld: u64,
    /// The most bytes that stream-ordered allocation can hold.
    pub pool: Option<u64>,
    /// Keep freed memory in the pool until it is trimmed, as PyTorch has the driver do.
    pub pool_keeps: bool,
    /// Grant any allocation, and put what does not fit in the host's memory, as the driver does on Windows.
    pub spills: bool,
    pub defect: Option<Defect>,
    /// Fail this allocation, counting from 1, with "out of memory", and its retries up to one with `cuMemAlloc`.
    pub fail_alloc: Option<u64>,
    /// Fail this loading of a module or a graph, counting from 1, with "out of memory".
    pub fail_load: Option<u64>,
    /// Make this launch fault, counting from 1, and so every later call fail.
    pub fail_launch: Option<u64>,
    /// Validate and record launches, but run nothing, and move only small copies.
    pub dry: bool,
    /// On a dry device, run a few blocks of each launch, only to count what the whole grid would do.
    pub sampled: bool,
    /// The driver's CUDA version, as 12000 for 12.0. This and the fields below hold for a whole process.
    pub driver: u32,
    /// The status of a failed launch, in place of 719.
    pub fault_status: Option<u32>,
    /// Devices present at the start.
    pub devices: u32,
    /// Answer like the toolkit's stub library.
    pub stub: bool,
    /// Where to write a JSON array with each device's [`Report`](crate::Report) when the process ends.
    pub report: Option<PathBuf>,
}

impl Default for Config {
    /// An H100 under the oldest driver that can overlap the launches of a graph.
    fn default() -> Self {
        Config {
            arch: 90,
            sms: 132,
            memory: 80 << 30,
            name: None,
            withheld: 0,
            pool: None,
            pool_keeps: false,
            spills: false,
            defect: None,
            fail_alloc: None,
            fail_load: None,
            fail_launch: None,
            dry: false,
            sampled: false,
            driver: 12030,
            fault_status: None,
            devices: 1,
            stub: false,
            report: None,
        }
    }
}

impl Config {
    pub(crate) fn from_environment() -> Result<Self, String> {
        fn number<T: std::str::FromStr>(name: &str) -> Result<Option<T>, String> {
            let Ok(text) = std::env::var(name) else { return Ok(None) };
            text.parse().map(Some).map_err(|_| format!("{name} must be a whole number, not `{text}`"))
        }
        let default = Config::default();
        Ok(Config {
            arch: number("M3_SIM_ARCH")?.unwrap_or(default.arch),
            sms: number("M3_SIM_SMS")?.unwrap_or(default.sms),
            memory: number("M3_SIM_MEMORY")?.unwrap_or(default.memory),
            name: std::env::var("M3_SIM_NAME").ok(),
            withheld: number("M3_SIM_WITHHELD")?.unwrap_or(default.withheld),
            pool: number("M3_SIM_POOL")?,
            pool_keeps: number("M3_SIM_POOL_KEEPS")?.is_some_and(|flag: u32| flag != 0),
            spills: number("M3_SIM_SPILLS")?.is_some_and(|flag: u32| flag != 0),
            defect: std::env::var("M3_SIM_DEFECT").ok().map(Defect::named).transpose()?,
            fail_alloc: number("M3_SIM_FAIL_ALLOC")?,
            fail_load: number("M3_SIM_FAIL_LOAD")?,
            fail_launch: number("M3_SIM_FAIL_LAUNCH")?,
            dry: number("M3_SIM_DRY")?.is_some_and(|flag: u32| flag != 0),
            sampled: number("M3_SIM_SAMPLED")?.is_some_and(|flag: u32| flag != 0),
            driver: number("M3_SIM_DRIVER")?.unwrap_or(default.driver),
            fault_status: number("M3_SIM_FAULT_STATUS")?,
            devices: number("M3_SIM_DEVICES")?.unwrap_or(default.devices),
            stub: number("M3_SIM_STUB")?.is_some_and(|flag: u32| flag != 0),
            report: std::env::var_os("M3_SIM_REPORT").map(PathBuf::from),
        })
    }

    pub(crate) fn to_environment(&self) -> Vec<(&'static str, std::ffi::OsString)> {
        let numbers = [
            ("M3_SIM_ARCH", Some(self.arch.into())),
            ("M3_SIM_SMS", Some(self.sms.into())),
            ("M3_SIM_MEMORY", Some(self.memory)),
            ("M3_SIM_WITHHELD", Some(self.withheld)),
            ("M3_SIM_POOL", self.pool),
            ("M3_SIM_POOL_KEEPS", Some(self.pool_keeps.into())),
            ("M3_SIM_SPILLS", Some(self.spills.into())),
            ("M3_SIM_FAULT_STATUS", self.fault_status.map(u64::from)),
            ("M3_SIM_FAIL_ALLOC", self.fail_alloc),
            ("M3_SIM_FAIL_LOAD", self.fail_load),
            ("M3_SIM_FAIL_LAUNCH", self.fail_launch),
            ("M3_SIM_DRY", Some(self.dry.into())),
            ("M3_SIM_SAMPLED", Some(self.sampled.into())),
            ("M3_SIM_DRIVER", Some(self.driver.into())),
            ("M3_SIM_DEVICES", Some(self.devices.into())),
            ("M3_SIM_STUB", Some(self.stub.into())),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, value)| Some((name, value?.to_string().into())));
        let defect = Defect::NAMES.into_iter().find(|(defect, _)| Some(*defect) == self.defect);
        let texts = [
            self.name.as_ref().map(|name| ("M3_SIM_NAME", name.into())),
            defect.map(|(_, name)| ("M3_SIM_DEFECT", name.into())),
            self.report.as_ref().map(|path| ("M3_SIM_REPORT", path.into())),
        ];
        numbers.chain(texts.into_iter().flatten()).collect()
    }

    /// The blocks of this size that a multiprocessor's threads and shared memory hold.
    pub(crate) fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> u32 {
        let most_threads = match self.arch {
            75 => 1024,
            ..=80 | 90..120 => 2048,
            _ => 1536,
        };
        // From sm_80, the driver keeps a kibibyte for each block.
        let kept = if self.arch >= 80 { 1024 } else { 0 };
        (most_threads / threads).min((self.shared_limit() + kept) / (shared_bytes + kept).max(1))
    }

    /// The most shared memory that a block can opt in to.
    pub(crate) fn shared_limit(&self) -> u32 {
        1024 * match self.arch {
            ..70 => 48,
            70..75 => 96,
            75 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        }
    }
}
