//! A stand-in cannot be told from the real function: a seeded sequence of signal calls, faults, threads
//! and processes (`tests/support/fixtures/differential`) prints the same with lastgasp as without.
//!
//! `LASTGASP_TEST_SEED` is the first seed, and `LASTGASP_TEST_SEEDS` how many are run.

#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, io, mem, process, ptr};

use harness::{Ending, Outcome, Run, build, hosts};

const SEEDS: u64 = 200;
/// A sequence takes milliseconds, and each of its reports a fraction of a second.
const HANG: Duration = Duration::from_secs(20);

static PLUGIN: LazyLock<PathBuf> = LazyLock::new(|| build::fixture("liblastgasp_plugin.so"));

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    if hosts::is_musl() {
        return build::fixture("differential");
    }
    let dir = build::target_dir().join("c-fixtures");
    fs::create_dir_all(&dir).unwrap();
    let parts = ["calls", "delivery", "observe"].map(|part| {
        format!("{}/tests/support/fixtures/differential/{part}.c", build::root().display())
    });
    let flags: Vec<_> = parts.iter().map(String::as_str).chain(["-ldl"]).collect();
    // Renamed into place, since another test process may be running the earlier build.
    let unfinished = dir.join(format!("differential.{}", process::id()));
    build::compile("tests/support/fixtures/differential/main.c", &unfinished, &flags);
    fs::rename(unfinished, dir.join("differential")).unwrap();
    dir.join("differential")
});

fn seeds() -> Range<u64> {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().expect(name));
    let first = setting("LASTGASP_TEST_SEED", 0);
    first..first + setting("LASTGASP_TEST_SEEDS", SEEDS)
}

fn sequence(seed: u64) -> Run {
    let mut run = Run::new(&*PROGRAM).arg(seed.to_string());
    // The flags of an alternate stack outlive `exec`. Unless they say that it is disabled, the kernel
    // fails to undo a `sigaltstack` as its handler returns, so the output would depend on the parent.
    let disable_stack = || {
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: `none` outlives the call.
        match unsafe { libc::sigaltstack(&none, ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: it makes one system call.
    unsafe { run.command.pre_exec(disable_stack) };
    run.env("LASTGASP_WATCH_MEMORY", "1")
}

/// Kills a run that hangs, so that it is a difference like any other, with its seed.
fn finish(run: Run) -> Outcome {
    let (running, start) = (run.start(), Instant::now());
    let pid = running.child.id();
    // SAFETY: zeros are a valid `siginfo_t`, and the child, whose group it is, is left unreaped.
    running.wait_until("its end", || unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        libc::waitid(libc::P_PID, pid, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        let is_over = info.si_pid() != 0 || start.elapsed() > HANG;
        is_over.then(|| libc::kill(-(pid as i32), libc::SIGKILL))
    });
    running.finish()
}

fn transcript(outcome: &Outcome) -> Vec<String> {
    let ending = match outcome.ending {
        Ending::Signal(libc::SIGKILL) => "ending: it hung".to_owned(),
        ending => format!("ending: {ending:?}"),
    };
    outcome.stdout.lines().map(str::to_owned).chain([ending]).collect()
}

/// Where two runs part.
struct Difference {
    seed: u64,
    line: usize,
    /// The expected line's words up to its first value, which like differences share.
    topic: String,
    excerpt: String,
}

fn first_difference(seed: u64, without: &Outcome, with: &Outcome) -> Option<Difference> {
    let (expected, found) = (transcript(without), transcript(with));
    let line = expected.iter().zip(&found).position(|(expected, found)| expected != found)?;
    let topic = expected[line].split(|c: char| c.is_ascii_digit() || ":(".contains(c)).next()?;
    let before = expected[line.saturating_sub(12)..line].join("\n         ");
    let excerpt =
        format!("         {before}\nwithout: {}\n   with: {}", expected[line], found[line]);
    Some(Difference { seed, line, topic: topic.trim().to_owned(), excerpt })
}

/// Runs each seed with and without `change`, and panics with the shortest example of each kind of
/// difference. `check` gets the changed runs that had none.
fn compare(change: impl Fn(Run) -> Run, check: impl Fn(&Outcome)) {
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    for seed in seeds() {
        let (without, with) = (finish(sequence(seed)), finish(change(sequence(seed))));
        let is_broken = matches!(without.ending, Ending::Exit(99) | Ending::Signal(libc::SIGKILL));
        assert!(!is_broken, "seed {seed} fails without lastgasp: {without:?}");
        match first_difference(seed, &without, &with) {
            Some(found) => by_topic.entry(found.topic.clone()).or_default().push(found),
            None => check(&with),
        }
    }
    let describe = |alike: &Vec<Difference>| {
        let Difference { seed, line, excerpt, .. } = alike.iter().min_by_key(|it| it.line).unwrap();
        format!("\n{} like seed {seed}, line {}:\n{excerpt}\n", alike.len(), line + 1)
    };
    assert!(
        by_topic.is_empty(),
        "sequences differ. `{} SEED [PLUGIN]` runs one.\n{}",
        PROGRAM.display(),
        by_topic.values().map(describe).collect::<String>()
    );
}

/// `init` makes the directory, so no run passes for lastgasp's absence.
fn assert_started(outcome: &Outcome) {
    assert!(outcome.report_dir().exists(), "lastgasp did not start: {}", outcome.stderr);
}

#[test]
fn the_preloaded_plugin_changes_nothing() {
    compare(|run| run.env("LD_PRELOAD", &*PLUGIN), assert_started);
}

#[test]
fn the_plugin_loaded_part_way_changes_nothing() {
    let check = |outcome: &Outcome| {
        if outcome.stdout.contains("lastgasp may be loaded") {
            assert_started(outcome);
        }
    };
    compare(|run| run.arg(&*PLUGIN), check);
}

#[test]
fn a_sequence_depends_on_its_seed_alone() {
    compare(|run| run, |outcome| assert!(!outcome.stdout.contains("FOREIGN"), "{outcome:?}"));
}

#[test]
fn the_usual_seeds_reach_every_kind_of_event() {
    let all: String =
        (0..SEEDS).map(|seed| transcript(&finish(sequence(seed))).join("\n") + "\n").collect();
    let events = [
        "repairs",
        "jumps out",
        "returns without a repair",
        "runs on stack: alternate",
        "runs on stack: ordinary",
        "ran on stack: alternate",
        "fault: overflow",
        "fault: abort",
        "sigaction gave -1 errno 22",
        "sigaltstack gave -1 errno 1\n",
        "sigaltstack gave -1 errno 12",
        "sigaltstack gave -1 errno 14",
        "sigaltstack gave -1 errno 22",
        "thread older than lastgasp",
        "after vfork",
        "new image",
        "child died of signal 11",
        "ending: Signal(",
        "ending: Exit(0)",
    ];
    for event in events {
        assert!(all.matches(event).count() >= 3, "too few of {event:?}");
    }
}
