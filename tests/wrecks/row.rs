//! One row of the table: how it is stated, run and judged.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use harness::victim::{host, host_under};
use harness::{Ending, Outcome, Report, hosts};

pub struct Row {
    pub state: &'static str,
    steps: &'static str,
    kind: &'static str,
    /// Frames that must be there, innermost first.
    calls: &'static [&'static str],
    left: Left,
    /// What `missing` must say.
    missing: &'static str,
    /// The directory that the report must be under, and how the table puts that.
    place: (&'static str, &'static str),
    needs_root: bool,
    needs_glibc: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Left {
    Exec,
    Fork,
    /// By a fork that could open no module's file.
    Unnamed,
    Handler,
    StandardError,
    Nothing,
}

/// By default the steps end in a null write, which leaves a full report.
pub const fn row(state: &'static str, steps: &'static str) -> Row {
    Row {
        state,
        steps,
        kind: "segfault",
        calls: &["store_cell", "update_table", "by_name"],
        left: Left::Exec,
        missing: "",
        place: ("reports", ""),
        needs_root: false,
        needs_glibc: false,
    }
}

impl Row {
    pub const fn dies(self, kind: &'static str, calls: &'static [&'static str]) -> Self {
        Self { kind, calls, ..self }
    }

    pub const fn leaves(self, left: Left, missing: &'static str) -> Self {
        Self { left, missing, ..self }
    }

    pub const fn lacks(self, missing: &'static str) -> Self {
        Self { missing, ..self }
    }

    pub const fn under(self, dir: &'static str, in_words: &'static str) -> Self {
        Self { place: (dir, in_words), ..self }
    }

    pub const fn falls_back(self) -> Self {
        self.under("state/lastgasp", ", in the next directory").lacks("the usual directory")
    }

    pub const fn needing_root(self) -> Self {
        Self { needs_root: true, ..self }
    }

    pub const fn needing_glibc(self) -> Self {
        Self { needs_glibc: true, ..self }
    }

    pub fn can_run(&self) -> bool {
        !(self.needs_glibc && hosts::is_musl())
            && (!self.needs_root || hosts::is_root())
            && (!self.steps.starts_with("strace") || hosts::tool("strace").is_some())
    }

    pub fn ending_without_us(&self) -> Ending {
        self.run("1").ending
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
    pub fn check(&self, ending: Ending) {
        let outcome = self.run("0");
        let (scratch, stderr) = (outcome.scratch.path(), &outcome.stderr);
        assert_eq!(outcome.ending, ending, "{stderr}");
        assert!(!scratch.join("main_ran_again").exists() && !stderr.contains('\x1b'));
        match (self.left, reports_under(scratch).as_slice()) {
            (Left::Nothing, []) => assert_eq!(stderr, ""),
            (Left::StandardError, []) => {
                assert!(stderr.contains("near null") && stderr.contains("libvictim.so"), "{stderr}")
            }
            (_, [report]) => {
                assert!(report.dir.starts_with(scratch.join(self.place.0)), "{:?}", report.dir);
                self.check_report(report);
            }
            (_, reports) => panic!("{} reports:\n{stderr}", reports.len()),
        }
    }

    fn check_report(&self, report: &Report) {
        let (summary, missing) = (&report.summary, report.missing());
        let rung = match self.left {
            Left::Exec => "exec",
            Left::Fork | Left::Unnamed => "fork",
            Left::Handler => "handler",
            Left::StandardError | Left::Nothing => "nobody",
        };
        let written_by = report.json["written_by"].as_str().unwrap();
        assert_eq!((report.kind(), written_by), (self.kind, rung), "{summary}");
        assert!(missing.contains(self.missing) && !summary.contains('\x1b'), "{summary}");
        assert!(!self.missing.is_empty() || !missing.contains("the stacks of other"), "{summary}");
        assert!(!missing.contains("did not finish"), "{summary}");
        assert!(fs::metadata(report.dump()).unwrap().len() <= 16 << 20);
        // Only the files that take a library's place have such names.
        assert!(!report.functions().concat().contains("plain_"), "the new file's name:\n{summary}");
        match self.left {
            Left::Handler | Left::Unnamed => self.check_raw_frames(report),
            _ => report.assert_calls(self.calls),
        }
        let idle = self.steps.split(' ').find_map(|step| step.strip_prefix("idle_threads="));
        if let Some(idle) = idle.filter(|_| self.left == Left::Exec) {
            assert!(report.host_threads() > idle.parse().unwrap(), "{summary}");
        }
        if self.kind == "stack_overflow" {
            assert_holds_both_ends(report);
        }
    }

    /// The frames have no names until `lastgasp show` reads the dump.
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
            let json = harness::build::succeed(show.args(["show", "--json"]).arg(&report.dir));
            let shown = Report {
                dir: report.dir.clone(),
                json: serde_json::from_str(&json).unwrap(),
                summary: json,
            };
            shown.assert_calls(self.calls);
        }
    }

    /// The row's line in the table.
    pub fn describe(&self, ending: Ending) -> String {
        let left = match self.left {
            Left::Exec => "Full report",
            Left::Fork => "Full report, by a fork",
            Left::Unnamed => "A fork's report; `show` adds names",
            Left::Handler => "The handler's files; `show` adds names",
            Left::StandardError => "Cause and frames on standard error",
            Left::Nothing => "[Nothing](#where-there-is-no-report)",
        };
        let missing =
            if self.missing.is_empty() { String::new() } else { format!("“{}”", self.missing) };
        let ending = match ending {
            Ending::Signal(libc::SIGSEGV) => "SIGSEGV",
            Ending::Signal(libc::SIGABRT) => "SIGABRT",
            Ending::Signal(libc::SIGBUS) => "SIGBUS",
            Ending::Signal(libc::SIGTRAP) => "SIGTRAP",
            Ending::Exit(0) => "The parent lives on",
            Ending::Exit(7) => "The handler's status",
            other => panic!("{}: the steps themselves failed, with {other:?}", self.state),
        };
        format!("| {} | {left}{} | {missing} | {ending} |\n", self.state, self.place.1)
    }
}

/// Wherever they went.
fn reports_under(dir: &Path) -> Vec<Report> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    let dirs = entries.filter(|entry| entry.file_type().unwrap().is_dir()).map(|it| it.path());
    dirs.flat_map(|dir| match dir.join("crash.dmp").exists() {
        true => vec![Report::open(&dir)],
        false => reports_under(&dir),
    })
    .collect()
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
