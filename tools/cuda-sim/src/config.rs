//! What card and driver to imitate.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The simulated machine. Each field can be set by a variable: `arch` by `M3_SIM_ARCH`, and so on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// Compute capability times ten: 75, 80, 86, 89, 90, 120 or 121, or less for a card that is too old.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub sms: u32,
    /// Bytes of memory on each device.
    pub memory: u64,
    /// Fail this allocation, counting from 1, with "out of memory".
    pub fail_alloc: Option<u64>,
    /// Make this launch fault, counting from 1, and so every later call fail.
    pub fail_launch: Option<u64>,
    /// Validate and record launches, but run nothing, and move only small copies.
    pub dry: bool,
    /// The driver's CUDA version, as 12000 for 12.0. This and the fields below hold for a whole process.
    pub driver: u32,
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
            fail_alloc: None,
            fail_launch: None,
            dry: false,
            driver: 12030,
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
            fail_alloc: number("M3_SIM_FAIL_ALLOC")?,
            fail_launch: number("M3_SIM_FAIL_LAUNCH")?,
            dry: number("M3_SIM_DRY")?.is_some_and(|flag: u32| flag != 0),
            driver: number("M3_SIM_DRIVER")?.unwrap_or(default.driver),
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
            ("M3_SIM_FAIL_ALLOC", self.fail_alloc),
            ("M3_SIM_FAIL_LAUNCH", self.fail_launch),
            ("M3_SIM_DRY", Some(self.dry.into())),
            ("M3_SIM_DRIVER", Some(self.driver.into())),
            ("M3_SIM_DEVICES", Some(self.devices.into())),
            ("M3_SIM_STUB", Some(self.stub.into())),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, value)| Some((name, value?.to_string().into())));
        numbers.chain(self.report.iter().map(|path| ("M3_SIM_REPORT", path.into()))).collect()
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
