//! A report from any wreck, with the ending that the process has without us.
//!
//! The table in `docs/dependability.md` is this test's output. `UPDATE_DOCS=1` rewrites it.

mod rows;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use harness::victim::{host, host_under};
use harness::{Ending, Outcome, Report, build, hosts};
use rows::ROWS;

struct Row {
    state: &'static str,
    steps: &'static str,
    kind: &'static str,
    /// Frames that must be there, innermost first.
    calls: &'static [&'static str],
    left: Left,
    /// What `missing` must say.
    missing: &'static str,
    /// The directory that the report must be in, if not the usual one.
    fallback: &'static str,
    needs_root: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Left {
    Exec,
    Fork,
    Handler,
    StandardError,
}

impl Row {
    fn can_run(&self) -> bool {
        (!self.needs_root || hosts::is_root())
            && (!self.steps.starts_with("strace") || hosts::tool("strace").is_some())
    }

    fn run(&self, disable: &str) -> Outcome {
        let mut run = match self.steps.strip_prefix("strace") {
            Some(steps) => host_under(&["strace", "-f", "-o", "trace"], steps),
            None => host(self.steps),
        };
        fs::set_permissions(run.scratch(), fs::Permissions::from_mode(0o777)).unwrap();
        if self.steps.contains("stall_reporter") {
            run = run.env("LASTGASP_DEADLINE", "300ms");
        }
        run.env("LASTGASP_DISABLE", disable).finish()
    }

    /// Panics unless the row holds.
    fn check(&self, ending: Ending) {
        let outcome = self.run("0");
        assert_eq!(outcome.ending, ending, "{}", outcome.stderr);
        let dirs = ["reports", "state/lastgasp", "trap"];
        let found = dirs.iter().flat_map(|dir| Report::all_in(&outcome.scratch.path().join(dir)));
        let found: Vec<_> = found.collect();
        if self.left == Left::StandardError {
            assert!(found.is_empty() && outcome.stderr.contains("near null"), "{}", outcome.stderr);
            return assert!(outcome.stderr.contains("libvictim.so"), "{}", outcome.stderr);
        }
        let [report] = found.as_slice() else {
            panic!("{} reports:\n{}", found.len(), outcome.stderr)
        };
        let dir = if self.fallback.is_empty() { "reports" } else { self.fallback };
        assert!(
            report.dir.starts_with(outcome.scratch.path().join(dir)),
            "{}",
            report.dir.display()
        );
        assert_eq!(
            (report.kind(), report.json["written_by"].as_str().unwrap()),
            (self.kind, self.left.rung()),
            "{}",
            report.summary
        );
        assert!(report.missing().contains(self.missing), "{}", report.summary);
        assert!(fs::metadata(report.dump()).unwrap().len() <= 16 << 20);
        assert!(!report.summary.contains('\x1b') && !outcome.stderr.contains('\x1b'));
        assert!(
            !report.json.to_string().contains("plain_"),
            "a name from the wrong file:\n{}",
            report.summary
        );
        match self.left {
            Left::Handler => self.check_raw_frames(report),
            _ => report.assert_calls(self.calls),
        }
        if self.kind == "stack_overflow" {
            assert_holds_both_ends(report);
        }
        if self.missing.is_empty() {
            assert!(
                !report.missing().contains("the stacks of other threads"),
                "{}",
                report.summary
            );
        }
    }

    /// The handler's frames have no names until `lastgasp show` reads the dump.
    fn check_raw_frames(&self, report: &Report) {
        let proved = report.frames().iter().filter(|frame| frame["guess"] == false);
        let modules: Vec<_> = proved.filter_map(|frame| frame["module"].as_str()).collect();
        assert!(
            modules.starts_with(&["libvictim.so"; 2]) && modules.contains(&"host"),
            "{}",
            report.summary
        );
        #[cfg(feature = "cli")]
        {
            let mut show = std::process::Command::new(env!("CARGO_BIN_EXE_lastgasp"));
            let json = build::succeed(show.args(["show", "--json"]).arg(&report.dir));
            let shown = Report {
                dir: report.dir.clone(),
                json: serde_json::from_str(&json).unwrap(),
                summary: json,
            };
            shown.assert_calls(self.calls);
        }
    }

    fn describe(&self, ending: Ending) -> String {
        let left = match self.left {
            Left::Exec => "Full report",
            Left::Fork => "Full report, by a fork",
            Left::Handler => "The handler's files; `show` adds names",
            Left::StandardError => "Cause and frames on standard error",
        };
        let place = if self.fallback.is_empty() { "" } else { ", in the next directory" };
        let missing =
            if self.missing.is_empty() { String::new() } else { format!("“{}”", self.missing) };
        let ending = match ending {
            Ending::Signal(libc::SIGSEGV) => "SIGSEGV".to_owned(),
            Ending::Signal(libc::SIGABRT) => "SIGABRT".to_owned(),
            Ending::Signal(libc::SIGTRAP) => "SIGTRAP".to_owned(),
            Ending::Exit(0) => "The parent lives on".to_owned(),
            other => format!("{other:?}"),
        };
        format!("| {} | {left}{place} | {missing} | {ending} |\n", self.state)
    }
}

/// The dump has the stack of the innermost frames and of the outermost.
fn assert_holds_both_ends(report: &Report) {
    const MEMORY_LIST: usize = 5;
    let dump = fs::read(report.dump()).unwrap();
    let word = |at: usize| u32::from_le_bytes(dump[at..at + 4].try_into().unwrap()) as usize;
    let mut streams = (0..word(8)).map(|index| word(12) + 12 * index);
    let list = word(streams.find(|&entry| word(entry) == MEMORY_LIST).unwrap() + 8);
    for frame in [report.frame("descend"), report.frame("enter_recursion")] {
        let sp = frame["stack_pointer"].as_str().unwrap().trim_start_matches("0x");
        // The innermost stack pointer may be just inside the guard.
        let sp = usize::from_str_radix(sp, 16).unwrap() + 64;
        let mut regions = (0..word(list)).map(|index| list + 4 + 16 * index);
        assert!(regions.any(|at| sp.wrapping_sub(word(at) | word(at + 4) << 32) < word(at + 8)));
    }
}

impl Left {
    fn rung(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Fork => "fork",
            Self::Handler | Self::StandardError => "handler",
        }
    }
}

/// Checks each row `times` times, and returns the table's lines. `ONLY_ROW` picks rows by their text.
fn check_all(times: usize) -> Vec<String> {
    let only = std::env::var("ONLY_ROW").unwrap_or_default();
    let (mut lines, mut failed) = (Vec::new(), Vec::new());
    for row in ROWS.iter().filter(|row| row.state.contains(&only) && row.can_run()) {
        let ending = row.run("1").ending;
        let holds = || {
            let check = || (0..times).for_each(|_| row.check(ending));
            std::thread::scope(|scope| {
                std::thread::Builder::new()
                    .name(row.state.into())
                    .spawn_scoped(scope, check)
                    .unwrap()
                    .join()
            })
        };
        match holds() {
            Ok(()) => lines.push(row.describe(ending)),
            Err(_) => failed.push(row.state),
        }
    }
    assert!(failed.is_empty(), "these rows failed: {failed:#?}");
    lines
}

#[test]
fn every_row_holds_and_is_in_the_docs() {
    const HEADER: &str = "| State of the process | What is left | `missing` says | Ending, as without lastgasp |\n|---|---|---|---|\n";
    let lines = check_all(1);
    let mut page = include_str!("../../docs/dependability.md").to_owned();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        let (before, table) = page.split_once(HEADER).unwrap();
        let after: String =
            table.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
        page = [before, HEADER, &lines.concat(), &after].concat();
        fs::write(build::root().join("docs/dependability.md"), &page).unwrap();
    }
    // The table records the endings on x86_64.
    for line in lines.iter().filter(|_| cfg!(target_arch = "x86_64")) {
        assert!(
            page.contains(line),
            "docs/dependability.md lacks this; run with UPDATE_DOCS=1:\n{line}"
        );
    }
}

#[test]
#[ignore = "the soak takes many minutes"]
fn soak() {
    static DONE: AtomicBool = AtomicBool::new(false);
    for _ in 0..std::thread::available_parallelism().unwrap().get() {
        std::thread::spawn(|| {
            while !DONE.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let rows = check_all(100).len();
    DONE.store(true, Ordering::Relaxed);
    println!("{rows} rows held 100 times in a row with every core busy");
}
