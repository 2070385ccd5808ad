//! 64 addresses in a library with 2.5 GiB of DWARF 5, against the other symbolizers; then a crash in it.
//!
//! `cargo bench --features cli --bench huge_debug_info`. It needs clang, lld and 3 GiB under `target/`.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use harness::{Ending, Outcome, Random, Run, build, hosts};

const DEBUG_INFO_BYTES: u64 = 2560 << 20;
const ADDRESSES: usize = 64;
const RUNS: usize = 5;
/// A program slower than this runs once.
const SLOW: Duration = Duration::from_secs(3);
/// The shape of one unit: about 600 KB, most of it types, as in a large C++ program.
const TYPES: usize = 1200;
const FIELDS: usize = 50;
const FUNCTIONS: usize = 100;

fn main() {
    let dir = tempfile_in_target();
    let library = generate(dir.path());
    let addresses = addresses(&library);
    compare(&library, &addresses, "with .debug_aranges");
    crash(dir.path());
    hide_aranges(&library);
    compare(&library, &addresses, "without .debug_aranges");
    crash(dir.path());
}

/// Not under `/tmp`, which is often memory.
fn tempfile_in_target() -> harness::TempDir {
    harness::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn unit_source() -> String {
    let mut source = String::new();
    for number in 0..TYPES {
        let fields: String = (0..FIELDS).map(|field| format!("int f{field}; ")).collect();
        writeln!(source, "struct T{number} {{ {fields} }};").unwrap();
    }
    for n in 0..FUNCTIONS {
        let inline = "static inline __attribute__((always_inline))";
        writeln!(
            source,
            "{inline} void put{n}(volatile struct T{n} *t) {{ t->f1 = t->f2 + {n}; }}"
        )
        .unwrap();
        writeln!(
            source,
            "{inline} void fill{n}(struct T{n} *t) {{\nput{n}(t);\nput{n}(t + 1);\n}}"
        )
        .unwrap();
        writeln!(source, "static __attribute__((used)) void work{n}(void *t) {{ fill{n}(t); }}")
            .unwrap();
    }
    source
}

/// Links one compiled unit thousands of times, and the code that crashes after them all.
fn generate(dir: &Path) -> PathBuf {
    let clang = |arguments: &str, source: &str| {
        let mut clang = Command::new("clang");
        clang.args(["-O2", "-gdwarf-5", "-gdwarf-aranges", "-fPIC"]).current_dir(dir);
        build::succeed(clang.arg(build::root().join(source)).args(arguments.split(' ')));
    };
    fs::write(dir.join("unit.c"), unit_source()).unwrap();
    let unit = dir.join("unit.c");
    clang("-fno-eliminate-unused-debug-types -c -o unit.o", unit.to_str().unwrap());
    let copies = DEBUG_INFO_BYTES.div_ceil(section(&dir.join("unit.o"), ".debug_info").1);
    fs::write(dir.join("units"), "unit.o\n".repeat(copies as usize) + "last.o").unwrap();
    clang("-c -o last.o", "tests/support/fixtures/symbols.c");
    let link = ["-shared", "-fuse-ld=lld", "-Wl,--build-id=uuid,@units", "-o", "libhuge.so"];
    build::succeed(Command::new("clang").args(link).current_dir(dir));
    clang("-L. -lhuge -Wl,-rpath,$ORIGIN -o main", "tests/support/fixtures/symbols_main.c");

    let library = dir.join("libhuge.so");
    let gibibytes = section(&library, ".debug_info").1 as f64 / f64::from(1 << 30);
    println!("{gibibytes:.2} GiB of .debug_info in {} units", copies + 1);
    library
}

/// The address, size and file offset of a section.
fn section(file: &Path, name: &str) -> (u64, u64, u64) {
    let table = build::succeed(Command::new("llvm-readelf").arg("-SW").arg(file));
    let words = table.split_whitespace().skip_while(|&word| word != name).skip(2).take(3);
    let numbers: Vec<_> = words.map(|word| u64::from_str_radix(word, 16).unwrap()).collect();
    (numbers[0], numbers[2], numbers[1])
}

/// Renames the section in place, which saves writing the file again.
fn hide_aranges(library: &Path) {
    let (_, size, offset) = section(library, ".shstrtab");
    let file = File::options().read(true).write(true).open(library).unwrap();
    let mut names = vec![0; size as usize];
    file.read_exact_at(&mut names, offset).unwrap();
    let place = String::from_utf8(names).unwrap().find(".debug_aranges").unwrap();
    file.write_all_at(b".spare", offset + place as u64).unwrap();
}

fn addresses(library: &Path) -> Vec<String> {
    let symbols = build::succeed(Command::new("llvm-nm").arg("--no-sort").arg(library));
    let functions: Vec<_> = symbols.lines().filter(|line| line.contains(" t work")).collect();
    let mut random = Random(64);
    (0..ADDRESSES)
        .map(|_| format!("0x{}", &functions[random.below(functions.len())][..16]))
        .collect()
}

fn compare(library: &Path, addresses: &[String], title: &str) {
    let programs = [
        (env!("CARGO_BIN_EXE_lastgasp"), "symbolize -fCi -e"),
        ("llvm-symbolizer", "--output-style=GNU --inlines -e"),
        ("blazecli", "symbolize elf --path"),
        ("addr2line", "-fCi -e"),
    ];
    println!(
        "\n{title:<24} {:>10} {:>20} {:>8} {:>12}",
        "median ms", "range", "ratio", "private MiB"
    );
    let mut ours = None;
    for (program, flags) in programs {
        let Some(program) = hosts::tool(program) else { continue };
        let command = || {
            let run = Run::new(&program).args(flags.split(' ')).arg(library).args(addresses);
            run.env("DEBUGINFOD_URLS", "").deadline(Duration::from_secs(900))
        };
        let (first, private) = watch_memory(command());
        assert_eq!(first.ending, Ending::Exit(0), "{}", first.stderr);
        let times = match first.elapsed < SLOW {
            true => sorted((0..RUNS).map(|_| command().finish().elapsed)),
            false => sorted([first.elapsed].into_iter()),
        };
        let (median, name) = (times[times.len() / 2], program.file_name().unwrap().display());
        let (our_median, our_answers) = ours.get_or_insert((median, first.stdout.clone()));
        if program.ends_with("llvm-symbolizer") {
            assert_eq!(*our_answers, first.stdout, "the answers differ");
        }
        let inlined = first.stdout.matches("put").count();
        let remark = if inlined < ADDRESSES { "  (missed inlined calls)" } else { "" };
        let range = format!("{:.1} to {:.1}", times[0], times[times.len() - 1]);
        let (name, ratio) = (name.to_string(), median / *our_median);
        println!("{name:<24} {median:>10.1} {range:>20} {ratio:>8.1} {private:>12}{remark}");
    }
}

/// Also gives the peak of the anonymous resident memory, in MiB, sampled every 2 ms.
fn watch_memory(run: Run) -> (Outcome, u64) {
    let (running, mut peak) = (run.start(), 0);
    running.wait_until("the end", || {
        let status = fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
        let field = status.split("RssAnon:").nth(1).and_then(|it| it.split_whitespace().next());
        peak = peak.max(field.map_or(0, |kibibytes| kibibytes.parse().unwrap()));
        status.contains("State:\tZ").then_some(())
    });
    (running.finish(), peak >> 10)
}

/// In milliseconds.
fn sorted(times: impl Iterator<Item = Duration>) -> Vec<f64> {
    let mut times: Vec<_> = times.map(|time| time.as_secs_f64() * 1e3).collect();
    times.sort_by(f64::total_cmp);
    times
}

/// The code that crashes is in the last unit, which is the worst case without `.debug_aranges`.
fn crash(dir: &Path) {
    let plugin = build::fixture("liblastgasp_plugin.so");
    let bare = sorted((0..RUNS).map(|_| Run::new(dir.join("main")).finish().elapsed));
    let reported = sorted((0..RUNS).map(|_| {
        let outcome = Run::new(dir.join("main")).env("LD_PRELOAD", &plugin).finish();
        let report = outcome.report();
        report.assert_calls(&["store_cell", "hidden_step", "entry", "main"]);
        assert!(report.frames()[0]["line"].is_u64(), "{}", report.summary);
        outcome.elapsed
    }));
    let (bare, reported) = (bare[RUNS / 2], reported[RUNS / 2]);
    println!(
        "a crash in it, start to exit: {reported:.1} ms with lines; {bare:.1} ms with no report"
    );
}
