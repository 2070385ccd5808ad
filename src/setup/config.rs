//! Settings, from code and from the environment.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use super::error::Error;
use super::{parse, signal};
use crate::base::{Check, Settings};

/// Settings for [`init`](crate::init). Each has a `LASTGASP_*` environment variable, which wins.
///
/// ```
/// # let dir = std::env::temp_dir().join(format!("lastgasp-doc-{}", std::process::id()));
/// lastgasp::Config::new().dir(&dir).max_reports(10).init()?;
/// # std::fs::remove_dir(dir).ok();
/// # Ok::<(), lastgasp::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a Config does nothing until `init` is called"]
pub struct Config {
    pub(crate) dir: Option<PathBuf>,
    pub(crate) settings: Settings,
    /// The keys, separated by commas.
    pub(crate) logger_metadata: String,
}

/// Room for the crashed thread and the module list.
const SMALLEST_DUMP: u64 = 256 << 10;
/// Offsets in a minidump have 32 bits.
const LARGEST_DUMP: u64 = 1 << 30;
/// The list is kept as an annotation.
const LONGEST_KEY_LIST: usize = 256;
const LONGEST_DEADLINE: Duration = Duration::from_secs(3600);

impl Config {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where reports go (`LASTGASP_DIR`). It is created if need be, and must not be a symlink. The
    /// default is `$XDG_STATE_HOME/lastgasp`, or `~/.local/state/lastgasp`.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// How long a report may delay the end of the process (`LASTGASP_DEADLINE`): 10 s by default,
    /// an hour at most.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.settings.deadline = deadline;
        self
    }

    /// The cap on `crash.dmp` in bytes (`LASTGASP_MAX_DUMP_SIZE`): 16 MiB by default, from 256 KiB
    /// to 1 GiB.
    pub fn max_dump_size(mut self, bytes: u64) -> Self {
        self.settings.max_dump_size = bytes;
        self
    }

    /// How many reports the directory keeps (`LASTGASP_MAX_REPORTS`): 50 by default.
    pub fn max_reports(mut self, count: usize) -> Self {
        self.settings.max_reports = count;
        self
    }

    /// How many bytes of reports the directory keeps (`LASTGASP_MAX_TOTAL_SIZE`): 256 MiB by default.
    pub fn max_total_size(mut self, bytes: u64) -> Self {
        self.settings.max_total_size = bytes;
        self
    }

    /// Keeps the whole environment in reports, secrets included (`LASTGASP_KEEP_ENVIRONMENT`).
    pub fn keep_environment(mut self, keep: bool) -> Self {
        self.settings.keep_environment = keep;
        self
    }

    /// Keeps the whole command line in reports, secrets included (`LASTGASP_KEEP_COMMAND_LINE`).
    pub fn keep_command_line(mut self, keep: bool) -> Self {
        self.settings.keep_command_line = keep;
        self
    }

    /// Zeroes all stack memory in `crash.dmp` but addresses of code and of the stack
    /// (`LASTGASP_SCRUB_STACKS`).
    pub fn scrub_stacks(mut self, scrub: bool) -> Self {
        self.settings.scrub_stacks = scrub;
        self
    }

    /// Keeps the Erlang terms that a NIF was called with (`LASTGASP_KEEP_NIF_ARGUMENTS`).
    pub fn keep_nif_arguments(mut self, keep: bool) -> Self {
        self.settings.keep_nif_arguments = keep;
        self
    }

    /// Keeps these keys of the crashed Erlang process's `logger` metadata
    /// (`LASTGASP_LOGGER_METADATA`): none by default. Unlike the other settings, it has effect even
    /// if another copy of lastgasp started first.
    pub fn logger_metadata(mut self, keys: &[&str]) -> Self {
        self.logger_metadata = keys.join(",");
        self
    }

    /// Has no effect, since Lean frames are looked for in every release
    /// (`LASTGASP_ANY_LEAN_VERSION`).
    pub fn any_lean_version(self, _any: bool) -> Self {
        self
    }

    /// Whether to write a report ahead of the kernel's OOM killer (`LASTGASP_WATCH_MEMORY`): on by
    /// default.
    pub fn watch_memory(mut self, watch: bool) -> Self {
        self.settings.watch_memory = watch;
        self
    }

    /// Reports and aborts when the process holds more than this many bytes (`LASTGASP_MEMORY_LIMIT`).
    /// There is no limit by default.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.settings.memory_limit = Some(bytes);
        self
    }

    /// Takes a snapshot whenever the process gets this signal (`LASTGASP_SNAPSHOT_SIGNAL`), in place
    /// of what the signal did before. It can be SIGUSR1, SIGUSR2, SIGHUP, SIGQUIT, SIGURG, SIGWINCH,
    /// a real-time signal, or 0 for none. The default is SIGUSR1 in `lean`, and elsewhere none.
    pub fn snapshot_signal(mut self, signal: i32) -> Self {
        self.settings.snapshot_signal = Some(signal);
        self
    }

    /// Stops the process at a heap error or a misuse of the NIF API in a guest library
    /// (`LASTGASP_CHECK`): off by default. It needs Linux and the Cargo feature `check`. Without
    /// them `init` installs the rest, and then returns an error. If only the variable asks for
    /// checks, `init` succeeds and reports say that there were none.
    pub fn check(mut self, check: Check) -> Self {
        self.settings.check = check;
        self
    }

    /// Adds to reports the stacks that hold what guest libraries got from `malloc`, `new` and
    /// `enif_alloc` (`LASTGASP_HEAP_PROFILE`): off by default. It needs what [`Self::check`] needs,
    /// and fails in the same way.
    pub fn heap_profile(mut self, profile: bool) -> Self {
        self.settings.heap_profile = profile;
        self
    }

    /// Reports a NIF call or a Lean declaration that has run this long (`LASTGASP_HANG`), on Linux.
    /// The process lives on. It is off by default, and for a limit of zero.
    pub fn hang(mut self, limit: Duration) -> Self {
        self.settings.hang = Some(limit).filter(|limit| !limit.is_zero());
        self
    }

    /// Installs the crash reporter with these settings. See [`init`](crate::init).
    ///
    /// # Errors
    /// As for [`init`](crate::init).
    pub fn init(self) -> Result<(), Error> {
        let lookup = |name: &str| std::env::var_os(name);
        if is_disabled(&lookup)? {
            #[cfg(backend)]
            crate::watch::allocator::trace::stop();
            return Ok(());
        }
        // The caller of a setuid program must not choose where it writes, or what it keeps.
        #[cfg(backend)]
        let lookup = |name: &str| lookup(name).filter(|_| !super::system::is_setuid());
        let wanted_by_code = self.settings.needs_wrappers();
        let config = self.resolve(&lookup)?;
        let lacks_checks = !cfg!(checks) && config.settings.needs_wrappers().is_some();
        super::install(config, &lookup)?;
        // The variable may be set for a whole fleet, and must not fail the load of each NIF.
        match wanted_by_code.filter(|_| lacks_checks) {
            Some(name) => Err(Error::Setting { name, problem: Check::UNAVAILABLE.into() }),
            None => Ok(()),
        }
    }

    /// For the plugin, which has no caller to mend an unusable directory. Returns the one it took.
    #[doc(hidden)]
    pub fn init_in_default_dir(self) -> Result<PathBuf, Error> {
        let lookup = |name: &str| std::env::var_os(name);
        #[cfg(backend)]
        let lookup = |name: &str| lookup(name).filter(|_| !super::system::is_setuid());
        let config = Self { dir: None, ..self.resolve(&lookup)? };
        let dir = super::report_dir(&config, &lookup)?;
        super::install(config, &lookup).map(|()| dir)
    }

    /// What `LASTGASP_CHECK` will ask of `init`.
    #[cfg(checks)]
    pub(super) fn check_in_environment() -> Option<Check> {
        let (lookup, mut check) = (|name: &str| std::env::var_os(name), Check::Off);
        read(&lookup, "LASTGASP_CHECK", &mut check, parse::check).ok()?;
        (check == Check::Off || !is_disabled(&lookup).ok()?).then_some(check)
    }

    /// For the BEAM package: sets what `variable` would, unless the environment does. Says whether
    /// there is such a variable.
    #[doc(hidden)]
    pub fn set(&mut self, variable: &str, value: &OsStr) -> Result<bool, Error> {
        let is_overridden = std::env::var_os(variable).and_then(parse::path).is_some();
        let is_known = Cell::new(false);
        let lookup = |name: &str| {
            is_known.set(is_known.get() || name == variable);
            (name == variable && !is_overridden).then(|| value.to_owned())
        };
        *self = self.clone().resolve(&lookup)?;
        Ok(is_known.get())
    }

    /// Lays the environment's settings over these, and checks the result.
    pub(crate) fn resolve(mut self, lookup: Lookup<'_>) -> Result<Self, Error> {
        if let Some(dir) = lookup("LASTGASP_DIR").and_then(parse::path) {
            self.dir = Some(dir);
        }
        // Not through `read`, since the keys' letter case matters.
        let name = "LASTGASP_LOGGER_METADATA";
        if let Some(keys) = lookup(name).and_then(parse::path) {
            self.logger_metadata = keys.to_string_lossy().into_owned();
        }
        if self.logger_metadata.len() > LONGEST_KEY_LIST {
            return Err(Error::Setting { name, problem: "must be at most 256 bytes long".into() });
        }
        let s = &mut self.settings;
        read(lookup, "LASTGASP_DEADLINE", &mut s.deadline, parse::duration)?;
        read(lookup, "LASTGASP_MAX_DUMP_SIZE", &mut s.max_dump_size, parse::size)?;
        read(lookup, "LASTGASP_MAX_REPORTS", &mut s.max_reports, parse::count)?;
        read(lookup, "LASTGASP_MAX_TOTAL_SIZE", &mut s.max_total_size, parse::size)?;
        read(lookup, "LASTGASP_KEEP_ENVIRONMENT", &mut s.keep_environment, parse::switch)?;
        read(lookup, "LASTGASP_KEEP_COMMAND_LINE", &mut s.keep_command_line, parse::switch)?;
        read(lookup, "LASTGASP_SCRUB_STACKS", &mut s.scrub_stacks, parse::switch)?;
        read(lookup, "LASTGASP_KEEP_NIF_ARGUMENTS", &mut s.keep_nif_arguments, parse::switch)?;
        // It has no effect, but a bad value is still an error.
        read(lookup, "LASTGASP_ANY_LEAN_VERSION", &mut false, parse::switch)?;
        read(lookup, "LASTGASP_WATCH_MEMORY", &mut s.watch_memory, parse::switch)?;
        read(lookup, "LASTGASP_MEMORY_LIMIT", &mut s.memory_limit, parse::limit)?;
        read(lookup, "LASTGASP_SNAPSHOT_SIGNAL", &mut s.snapshot_signal, |text| {
            signal::parse(text).map(Some)
        })?;
        read(lookup, "LASTGASP_CHECK", &mut s.check, parse::check)?;
        read(lookup, "LASTGASP_HEAP_PROFILE", &mut s.heap_profile, parse::switch)?;
        read(lookup, "LASTGASP_HANG", &mut s.hang, parse::time_limit)?;
        s.check()?;
        Ok(self)
    }
}

impl Settings {
    fn check(&self) -> Result<(), Error> {
        let require = |holds: bool, name, problem: &str| {
            let problem = problem.to_owned();
            holds.then_some(()).ok_or(Error::Setting { name, problem })
        };
        let deadline_fits = !self.deadline.is_zero() && self.deadline <= LONGEST_DEADLINE;
        require(deadline_fits, "LASTGASP_DEADLINE", "must be above zero and at most an hour")?;
        let dump_fits = (SMALLEST_DUMP..=LARGEST_DUMP).contains(&self.max_dump_size);
        require(dump_fits, "LASTGASP_MAX_DUMP_SIZE", "must be between 256 KiB and 1 GiB")?;
        let signal_fits = self.snapshot_signal.is_none_or(signal::is_usable);
        require(signal_fits, "LASTGASP_SNAPSHOT_SIGNAL", &format!("must be {}", signal::EXPECTED))?;
        require(self.max_reports > 0, "LASTGASP_MAX_REPORTS", "must be at least 1")?;
        require(self.max_total_size > 0, "LASTGASP_MAX_TOTAL_SIZE", "must be above zero")?;
        require(self.memory_limit != Some(0), "LASTGASP_MEMORY_LIMIT", "must be above zero")
    }
}

/// Reads one environment variable. Tests pass their own.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// Whether `LASTGASP_DISABLE` is on.
pub(crate) fn is_disabled(lookup: Lookup<'_>) -> Result<bool, Error> {
    let mut disabled = false;
    read(lookup, "LASTGASP_DISABLE", &mut disabled, parse::switch)?;
    Ok(disabled)
}

/// Leaves `setting` alone when the variable is unset or blank.
fn read<T>(
    lookup: Lookup<'_>,
    name: &'static str,
    setting: &mut T,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<(), Error> {
    read_with(lookup, name, &mut |value| parse(value).map(|value| *setting = value))
}

#[inline(never)]
fn read_with(
    lookup: Lookup<'_>,
    name: &'static str,
    set: &mut dyn FnMut(&str) -> Result<(), &'static str>,
) -> Result<(), Error> {
    let value = lookup(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let value = value.trim();
    if !value.is_empty() {
        set(&value.to_ascii_lowercase()).map_err(|expected| Error::Setting {
            name,
            problem: format!("{value:?} is not {expected}"),
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_changes_or_lifts_a_memory_limit_set_in_code() {
        for (value, limit) in [("", Some(7)), ("1K\r", Some(1024)), ("Off", None), ("none", None)] {
            let lookup = |name: &str| (name == "LASTGASP_MEMORY_LIMIT").then(|| value.into());
            let config = Config::new().memory_limit(7).resolve(&lookup).unwrap();
            assert_eq!(config.settings.memory_limit, limit, "{value}");
        }
    }
}
