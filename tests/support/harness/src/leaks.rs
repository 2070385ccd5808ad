//! Erlang nodes that leak beside honest work and a large cache, and whether a report says who did.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::beam::{Beam, nif_path, workshop};
use crate::{Cgroup, Run, build, hosts};

/// The memory limit of a leaking node, in MiB.
pub const LIMIT: u64 = 256;

/// Each way to leak in `leaks.erl`, and what the head's line on the holder must have.
pub const WAYS: [(&str, &str); 10] = [
    ("ets", "ETS table leaky_table"),
    ("ets_binaries", "ETS table leaky_table"),
    ("mailbox", "mailbox of process slow_consumer"),
    ("off_heap", "mailbox of process slow_consumer"),
    ("state", "heap of process leaker"),
    ("binaries", "binaries of process leaker"),
    ("processes", "processes started as leaks:init/1"),
    ("enif_alloc", "native memory (enif_alloc"),
    ("malloc", "native memory (malloc"),
    ("resource", "native memory (NIF resources"),
];

/// How a node leaks.
#[derive(Clone, Copy)]
pub struct Pace {
    /// The MiB in stable caches.
    pub cache: u64,
    /// The MiB that leak each second.
    pub rate: u64,
}

/// The limit is reached within a second.
pub const FAST: Pace = Pace { cache: 50, rate: 200 };
/// The leak takes few of the page faults, and stays smaller than the cache.
pub const SLOW: Pace = Pace { cache: 120, rate: 25 };

/// What the head of a killed node's report said.
#[derive(Debug)]
pub struct Verdict {
    /// It names the true holder.
    pub is_right: bool,
    /// It names a bystander.
    pub blames_innocent: bool,
    /// Empty if there was no report.
    pub summary: String,
}

/// Runs a node with the plugin in a cgroup of [`LIMIT`], until the kernel kills it.
pub fn judge(beam: &Beam, cgroup: &Cgroup, (way, holder): (&str, &str), pace: Pace) -> Verdict {
    let run = with_module(beam.plain(&format!("leaks:leak({way}, {}, {})", pace.cache, pace.rate)));
    let run = run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"));
    // OTP 27 raised the default, and its table alone would take 12 MiB.
    let outcome = cgroup.confine(run.args(["+P", "262144"])).finish();
    cgroup.wait_until_empty();
    let summary = outcome.reports().pop().map(|report| report.summary).unwrap_or_default();
    let head = summary.split("\n\n").next().unwrap_or_default();
    let line = head.lines().find(|line| line.starts_with("  Holder")).unwrap_or_default();
    let is_right = line.contains(holder);
    let names_another = !(is_right || line.is_empty() || line.contains("Holder  not known"));
    Verdict { is_right, blames_innocent: names_another || head.contains("honest"), summary }
}

/// Lets a VM call the module `leaks`.
pub fn with_module(run: Run) -> Run {
    let dir = built();
    run.arg("-pa").arg(dir).env("LEAKS_LIBRARY", nif_path(&dir.join("leaks.so")))
}

fn built() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let earlier = std::env::var_os("LASTGASP_TEST_FIXTURES").map(PathBuf::from);
        if let Some(dir) = earlier.filter(|dir| dir.join("leaks.beam").exists()) {
            return dir;
        }
        let (dir, source) = (workshop(), "tests/support/fixtures/beam/leaks");
        let headers = Beam::system().expect("the system's OTP").root().join("usr/include");
        let flags = ["-shared", "-fPIC", &format!("-I{}", headers.display())];
        build::compile(&format!("{source}.c"), &dir.join("leaks.so"), &flags);
        let mut erlc = Command::new(hosts::tool("erlc").expect("the system's OTP"));
        build::succeed(
            erlc.current_dir(build::root()).arg("-o").arg(&dir).arg(format!("{source}.erl")),
        );
        dir
    })
}
