//! The settings, once the code and the environment have both had their say.

use core::time::Duration;

/// They travel to the reporter as plain bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub deadline: Duration,
    pub max_dump_size: u64,
    pub max_reports: usize,
    pub max_total_size: u64,
    pub keep_environment: bool,
    pub keep_command_line: bool,
    pub scrub_stacks: bool,
    pub keep_nif_arguments: bool,
    pub watch_memory: bool,
    pub memory_limit: Option<u64>,
    pub snapshot_signal: Option<i32>,
    pub check: Check,
    pub heap_profile: bool,
    pub hang: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(10),
            max_dump_size: 16 << 20,
            max_reports: 50,
            max_total_size: 256 << 20,
            keep_environment: false,
            keep_command_line: false,
            scrub_stacks: false,
            keep_nif_arguments: false,
            watch_memory: true,
            memory_limit: None,
            snapshot_signal: None,
            check: Check::Off,
            heap_profile: false,
            hang: None,
        }
    }
}

impl Settings {
    /// The first variable that asks for code of the feature `check`.
    pub fn needs_wrappers(&self) -> Option<&'static str> {
        let check = (self.check != Check::Off).then_some("LASTGASP_CHECK");
        check.or(self.heap_profile.then_some("LASTGASP_HEAP_PROFILE"))
    }
}

/// How much of what guest libraries do is checked. See [`Config::check`](crate::Config::check).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// Nothing.
    #[default]
    Off,
    /// A small random share of allocations, for production.
    Sample,
    /// Every allocation and every call of the NIF API, for tests.
    On,
}

impl Check {
    /// Why a build has no checks.
    pub(crate) const UNAVAILABLE: &str = match cfg!(target_os = "linux") {
        true => "lastgasp was built without its Cargo feature `check`",
        false => "it is for Linux only",
    };
}
