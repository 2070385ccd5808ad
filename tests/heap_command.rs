//! `lastgasp heap` on dumps from a real jemalloc, checked against jeprof and pprof, and on bad input.
#![cfg(all(feature = "cli", target_os = "linux"))]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Outcome, Run, TempDir, build, fuzz, hosts};

const LASTGASP: &str = env!("CARGO_BIN_EXE_lastgasp");

/// A directory with `app`, `lib dir/libheld.so`, `early.heap` and `late.heap`.
fn real_dumps(library_dir: &str) -> Option<TempDir> {
    let jemalloc = hosts::library("libjemalloc.so.2")?;
    let dir = harness::tempdir().unwrap();
    let (app, library) = (dir.path().join("app"), dir.path().join(library_dir).join("libheld.so"));
    fs::create_dir(library.parent()?).unwrap();
    let source = "tests/support/fixtures/jemalloc_app.c";
    build::compile(source, &library, &["-DLIBRARY", "-shared", "-fPIC"]);
    build::compile(source, &app, &[library.to_str()?]);
    let mut run =
        Run::new(app).env("LD_PRELOAD", jemalloc).env("MALLOC_CONF", "prof:true,lg_prof_sample:14");
    run.command.current_dir(dir.path());
    assert_eq!(run.finish().ending, Ending::Exit(0));
    Some(dir)
}

fn heap(dir: &Path, arguments: &[&str]) -> Outcome {
    let mut run = Run::new(LASTGASP).arg("heap").args(arguments);
    run.command.current_dir(dir);
    run.finish()
}

#[track_caller]
fn output(dir: &Path, arguments: &[&str]) -> String {
    let outcome = heap(dir, arguments);
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    outcome.stdout
}

/// The bytes of each innermost function.
fn folded(dir: &Path, arguments: &[&str]) -> BTreeMap<String, f64> {
    let mut held = BTreeMap::new();
    for line in output(dir, &[arguments, &["--format", "folded"]].concat()).lines() {
        let (stack, bytes) = line.rsplit_once(' ').unwrap();
        *held.entry(stack.rsplit(';').next().unwrap().to_owned()).or_default() +=
            bytes.parse::<f64>().unwrap();
    }
    held
}

fn jeprof(program: &Path, dir: &Path, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    build::succeed(
        command.args(["--text", "--show_bytes", "./app"]).args(arguments).current_dir(dir),
    )
}

/// The first number on the line of a table that names `function`.
#[track_caller]
fn first_number(table: &str, function: &str) -> f64 {
    let line = table.lines().find(|line| line.split_whitespace().any(|word| word == function));
    let mut words =
        line.unwrap_or_else(|| panic!("no {function} in:\n{table}")).split([' ', '(', 'B']);
    words.find_map(|word| word.parse().ok()).unwrap()
}

#[track_caller]
fn assert_close(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= tolerance,
        "{found} is not within {tolerance} of {expected}"
    );
}

#[test]
fn totals_agree_with_jeprof_and_with_the_truth() {
    let (Some(program), Some(dir)) = (hosts::tool("jeprof"), real_dumps("lib")) else { return };
    let theirs = jeprof(&program, dir.path(), &["late.heap"]);
    let ours = folded(dir.path(), &["late.heap"]);
    // Each stack's estimate is rounded on its own.
    assert_close(ours.values().sum(), first_number(&theirs, "Total:"), 10.0);
    for (function, truth) in [("hold_small", 32e6), ("inlined_in_library", 20_000.0 * 3072.0)] {
        assert_close(ours[function], first_number(&theirs, function), 2.0);
        assert_close(ours[function], truth, truth * 0.15);
    }

    let growth = output(dir.path(), &["late.heap", "--base", "early.heap"]);
    let theirs = jeprof(&program, dir.path(), &["--base=early.heap", "late.heap"]);
    let bytes = growth.split_once('(').unwrap().1;
    assert_close(first_number(bytes, "bytes)"), first_number(&theirs, "Total:"), 10.0);
    let rows: Vec<_> = growth.lines().skip(3).collect();
    assert!(
        rows[0].contains("inlined_in_library") && rows[0].ends_with("jemalloc_app.c:7"),
        "{growth}"
    );
    assert!(rows.last().unwrap().trim_start().starts_with("-8 MiB"), "{growth}");
    assert!(!growth.contains("hold_small"), "{growth}");
}

#[test]
fn jeprof_gives_the_same_table_with_lastgasp_as_its_addr2line() {
    let (Some(program), Some(dir)) = (hosts::tool("jeprof"), real_dumps("lib")) else { return };
    let link = dir.path().join("addr2line");
    std::os::unix::fs::symlink(LASTGASP, &link).unwrap();
    let rows = |tools: &[&str]| {
        let table = jeprof(&program, dir.path(), &[tools, &["--lines", "late.heap"]].concat());
        let of_app = table.lines().filter(|line| line.contains("jemalloc_app.c"));
        let mut rows: Vec<_> = of_app
            .filter_map(|row| row.split(" (discriminator").next())
            .map(str::to_owned)
            .collect();
        rows.sort();
        rows
    };
    let ours = rows(&[&format!("--tools=addr2line:{},/usr/bin/", link.display())]);
    assert!(ours.iter().any(|row| row.contains("inlined_in_library")), "{ours:?}");
    assert_eq!(ours, rows(&[]));
}

#[test]
fn pprof_reads_the_profile() {
    let (Some(go), Some(dir)) = (hosts::tool("go"), real_dumps("lib")) else { return };
    output(dir.path(), &["late.heap", "-o", "heap.pb.gz"]);
    let mut pprof = Command::new(go);
    pprof.args(["tool", "pprof", "-top", "-unit=B", "heap.pb.gz"]).current_dir(dir.path());
    let table = build::succeed(&mut pprof);
    let ours = folded(dir.path(), &["late.heap"]);
    for function in ["hold_small", "inlined_in_library"] {
        assert_eq!(first_number(&table, function), ours[function]);
    }
}

#[test]
fn a_library_that_has_moved_is_found_with_symbols() {
    let Some(dir) = real_dumps("lib dir") else { return };
    output(dir.path(), &["late.heap", "-o", "heap.svg"]);
    let svg = fs::read_to_string(dir.path().join("heap.svg")).unwrap();
    assert!(svg.contains("<title>hold_in_library (") && !svg.contains("libjemalloc"));

    fs::rename(dir.path().join("lib dir"), dir.path().join("elsewhere")).unwrap();
    let outcome = heap(dir.path(), &["late.heap"]);
    assert!(outcome.stdout.contains("libheld.so+0x"), "{}", outcome.stdout);
    assert!(outcome.stderr.contains("libheld.so"), "{}", outcome.stderr);
    assert!(output(dir.path(), &["late.heap", "--symbols", "."]).contains("inlined_in_library"));
}

const SMALL_DUMP: &str = "heap_v2/0\n  t*: 3: 300 [0: 0]\n@ 0x1100 0x1200\n  t*: 3: 300 [0: 0]\n  t0: 3: 300 [0: 0]\n\n\
    MAPPED_LIBRARIES:\n1000-2000 r-xp 00000000 fe:00 1 /gone/libx.so\n";

fn file_with(contents: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let dir = harness::tempdir().unwrap();
    let path = dir.path().join("input");
    fs::write(&path, contents).unwrap();
    (dir, path)
}

#[test]
fn a_dump_with_crlf_reads_alike_and_no_growth_is_no_error() {
    let (dir, _) = file_with(SMALL_DUMP.replace('\n', "\r\n"));
    assert_eq!(
        output(dir.path(), &["input", "--format", "FOLDED"]),
        "libx.so+0x200;libx.so+0x100 300\n"
    );
    assert!(
        output(dir.path(), &["input", "--base", "input", "--format", "svg"])
            .contains("Growth: none")
    );
    assert!(heap(dir.path(), &["input", "-o", "./input"]).stderr.contains("would overwrite"));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let cases = [
        (String::new(), "empty"),
        ("\x7fELF".to_owned(), "a program or library"),
        ("heap profile: 1: 2 [3: 4] @ heapprofile\n".to_owned(), "heap_v2"),
        (SMALL_DUMP[..40].to_owned(), "cut off"),
        (SMALL_DUMP.trim_end().to_owned(), "cut off"),
        (SMALL_DUMP.replace("v2/0", "v2/often"), "line 1: the sampling period"),
        (SMALL_DUMP.replace("0x1200", "main"), "line 3: not a list of addresses"),
        (SMALL_DUMP.replace("3: 300", "3: -1"), "line 2: not a pair of counts"),
        (SMALL_DUMP.replace("300", &u64::MAX.to_string()), "more memory than any machine"),
        (report_with(&[]), "lastgasp::Allocator"),
    ];
    for (contents, cause) in cases {
        let (dir, _) = file_with(contents);
        let outcome = heap(dir.path(), &["input", "-o", "out.svg"]);
        assert_eq!(outcome.ending, Ending::Exit(1), "{cause}");
        assert!(
            outcome.stderr.contains("input: ") && outcome.stderr.contains(cause),
            "{cause}: {}",
            outcome.stderr
        );
        assert!(!dir.path().join("out.svg").exists());
    }

    let (dir, path) = file_with(SMALL_DUMP);
    fs::File::options().write(true).open(path).unwrap().set_len(1 << 40).unwrap();
    assert!(heap(dir.path(), &["input"]).stderr.contains("too large"));
}

#[test]
fn no_damage_to_a_dump_makes_it_panic() {
    fuzz(60, |random| {
        let (dir, _) = file_with(random.garble(SMALL_DUMP.as_bytes()));
        let format = random.pick(&["top", "svg", "pprof"]);
        let outcome = heap(dir.path(), &["input", "--format", format]);
        assert!(matches!(outcome.ending, Ending::Exit(0 | 1)), "{}", outcome.stderr);
    });
}

/// A report in which each function holds 1000 bytes.
fn report_with(functions: &[&str]) -> String {
    let stack = |name| serde_json::json!({ "bytes": 1000, "allocations": 1, "frames": [{ "function": name }] });
    let heap: Vec<_> = functions.iter().map(stack).collect();
    let report = serde_json::json!({
        "format": 1, "kind": "snapshot", "message": "", "signature": "", "missing": [], "written_by": "exec",
        "threads": [{ "id": 1, "name": null, "crashed": true, "frames": [] }], "memory": { "heap": heap },
    });
    report.to_string()
}

#[test]
fn markup_and_control_characters_stay_text() {
    let Some(python) = hosts::tool("python3") else { return };
    let markup = "]]></title><script>alert(\"&\")</script>";
    let (dir, _) =
        file_with(report_with(&[markup, "red\x1b[31m\nnext 5", "<[u8; 4]>::f", "# not a comment"]));
    for format in ["top", "folded", "svg"] {
        assert!(!output(dir.path(), &["input", "--format", format]).contains('\x1b'));
    }
    assert_eq!(folded(dir.path(), &["input"]).into_values().collect::<Vec<_>>(), [1000.0; 4]);

    output(dir.path(), &["input", "-o", "heap.svg"]);
    let list_titles = "import xml.etree.ElementTree as tree
for title in tree.parse('heap.svg').iterfind('.//{*}title'): print(title.text)";
    let titles =
        build::succeed(Command::new(python).args(["-c", list_titles]).current_dir(dir.path()));
    assert!(titles.contains(&format!("{markup} (1,000 bytes, 25.00%)")), "{titles}");
    assert_eq!(titles.matches("(1,000 bytes, 25.00%)").count(), 4, "{titles}");
}
