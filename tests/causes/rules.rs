//! Every sentence in the table of rules is held to a real crash, and advice to a cure.

use std::fs;
use std::process::Command;

use super::*;

/// A mistake of mistakes.cpp, and what its head must say. Words after `!` must be absent.
type Case = (&'static str, &'static [&'static str]);

/// Each is rebuilt from the public report above it.
const REPORTED: [Case; 11] = [
    // github.com/davisp/jiffy/pull/245
    ("name_clash", &["mistakes.so defines hash_get", "the one in beam.smp", "!null pointer"]),
    // github.com/basho/erlang_js/pull/25
    ("thread_destructor", &["was unloaded", "`pthread_key_create`", "nodelete", "!VM has a bug"]),
    // github.com/HdrHistogram/hdr_histogram_erl/pull/25
    ("free_in_unload", &["In      unload", "not from `malloc`", "needs `enif_free`"]),
    // github.com/erlang/otp/issues/11221
    ("closed_port", &["Inside  enif_port_command", "does not decide", "!null pointer"]),
    // github.com/elixir-nx/emlx/issues/58
    ("stale_term", &["In      stale_term", "An argument is bad", "`enif_make_copy`"]),
    // github.com/elixir-explorer/explorer/issues/472
    ("rewritten_file", &["table.parquet", "cut short", "rename"]),
    // github.com/rusterlium/rustler/pull/580
    ("misaligned", &["In      scale", "misaligned address; rdi is", "8 bytes only", "!dangling"]),
    // github.com/elixir-sqlite/exqlite/issues/161
    ("closed_twice", &["In      close_connection", "freed already", "!damaged"]),
    // github.com/facebook/rocksdb/issues/829
    ("pure_virtual", &["In      Comparator::flush", "pure virtual", "!standard error"]),
    // github.com/erlang/otp/issues/7098
    ("used_at_halt", &["The process was exiting", "Let NIF calls end", "!join"]),
    // github.com/elixir-circuits/circuits_spi/pull/24
    ("handmade_binary", &["In      handmade_binary", "An argument is bad", "!dangling"]),
];

const IN_THE_VM: &[Case] = &[
    ("orphan_thread", &["was unloaded while its code was still in use"]),
    ("heap_overrun", &["damaged before this point", "LASTGASP_CHECK=on"]),
    ("wild_free", &["not from `malloc`"]),
    ("huge_array", &["Stack overflow", "clear(unsigned long) takes"]),
    ("bad_tag", &["bad tag", "damaged earlier", "mistakes.so", "!In      mistakes:"]),
    ("busy_mutex", &["Inside  erl_drv_mutex_destroy", "Destroy a lock once"]),
    ("unjoined_thread", &["no exception was found", "`join`"]),
    ("high_descriptor", &["1024 or above", "`poll`"]),
    ("long_copy", &["In      long_copy", "size of the buffer"]),
    ("smashed_stack", &["In      smashed_stack", "local array"]),
    ("thread_at_halt", &["Stop and join"]),
    ("asserts_at_halt", &["engine.state", "The process was exiting"]),
    ("null_string", &["In      null_string", "null pointer"]),
    ("null_call", &["In      null_call", "function pointer", "!unloaded"]),
    ("dangling", &["dangling pointer", "LASTGASP_CHECK=on"]),
    ("text_pointer", &["looks like text", "a string copied"]),
    ("freed_pointer", &["use after free"]),
    ("unset_pointer", &["before it is set"]),
    ("read_only", &["a literal"]),
    ("division", &["division by zero"]),
    ("assertion", &["zero > 0", "asserted condition"]),
    ("gives_up", &["standard error"]),
    ("raised", &["who sent it"]),
    ("watchdog", &["sent by process", "who sent it", "!damage"]),
    ("halt_abort", &["`halt(abort)`"]),
    ("atoms", &["table of atoms", "!damage"]),
    ("trap", &["deliberate trap", "unreachable"]),
    ("breakpoint", &["breakpoint left"]),
    ("other_cpu", &["AVX-512ER", "target-cpu"]),
    ("no_such_instruction", &["newer CPU"]),
    ("generated_code", &["No native code of yours"]),
    ("forbidden_call", &["seccomp filter, or avoid"]),
    ("thrown", &["std::out_of_range: vector::_M_range_check", "Catch it", "!no exception"]),
    ("huge_new", &["One request was for 1 PiB"]),
    ("huge_vector", &["One request was for 1 PiB"]),
    ("own_bad_alloc", &["Its size is not known"]),
    ("calls_err", &["exit status 3", "In      calls_err", "Return an error"]),
    ("calls_errx", &["exit status 4", "In      calls_errx"]),
    ("calls_error", &["exit status 5", "In      calls_error"]),
    ("calls_error_at_line", &["exit status 6", "In      calls_error_at_line"]),
    ("tail_call", &["has no frame here", "nif: mistakes:normal/2"]),
    ("bad_return", &["No native code of yours", "not OTP's: mistakes.so"]),
    ("overwritten", &["mistakes.so was overwritten"]),
];

/// In a program of their own, under `ulimit -s 1024` and `-v 524288`.
const IN_A_PROGRAM: &[Case] = &[
    ("interior_free", &["freed once", "LASTGASP_CHECK=on", "!enif_free"]),
    ("write_after_free", &["The allocator faulted"]),
    ("large_new", &["Its size is 500 MiB"]),
    ("leak", &["grows without bound"]),
    ("wild_frame_pointer", &["Bus error", "rbp is", "dangling pointer"]),
    ("alignment_check", &["In      alignment_check", "misaligned"]),
    ("recursion", &["The stack's limit is 1 MiB", "`ulimit -s 2048`"]),
];

/// A directory with mistakes.cpp as a NIF, as one linked with the advised flags, and as a program.
fn built() -> Option<&'static Path> {
    static BUILT: OnceLock<Option<PathBuf>> = OnceLock::new();
    let compile = || {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mistakes");
        fs::create_dir_all(&dir).unwrap();
        let source = "tests/support/fixtures/beam/mistakes";
        // A library with a unique symbol is never unloaded.
        let flags = "-c -w -fno-stack-clash-protection -fPIC -fno-gnu-unique -D_FORTIFY_SOURCE=2 -fstack-protector-strong";
        let headers = headers()?;
        let flags: Vec<_> = flags.split(' ').chain([&*headers]).collect();
        build::compile(&format!("{source}.cpp"), &dir.join("a.o"), &flags);
        for link in [
            "a.o -shared -o mistakes.so -Wl,-z,lazy",
            "a.o -shared -o cured.so -Wl,-Bsymbolic,-z,nodelete",
            "-o program -L. -l:mistakes.so -Wl,--allow-shlib-undefined,-rpath,$ORIGIN",
        ] {
            let mut command = Command::new("c++");
            build::succeed(command.arg("-pthread").args(link.split(' ')).current_dir(&dir));
        }
        let module = build::root().join(format!("{source}.erl"));
        build::succeed(Command::new("erlc").arg(module).current_dir(&dir));
        Some(dir)
    };
    BUILT.get_or_init(compile).as_deref()
}

fn in_vm(dir: &Path, library: &str, mistake: &str) -> Run {
    let script = format!(
        "mistakes:run(\"./mistakes\", {mistake}) =:= unload andalso \
         begin code:delete(mistakes), code:purge(mistakes), timer:sleep(2000) end"
    );
    // With no cache of segments, a dead process's heap is unmapped at once.
    let run = Beam::system().unwrap().eval(&script).args(["+MMmcs", "0", "-pa"]).arg(dir);
    fs::copy(dir.join(library), run.scratch().join("mistakes.so")).unwrap();
    let run = if mistake == "atoms" { run.args(["+t", "16384"]) } else { run };
    run.env("LD_PRELOAD", plugin()).env("ERL_CRASH_DUMP_SECONDS", "0")
}

fn limited(program: &Path, stack: u32, arguments: &str) -> Run {
    let script = format!("ulimit -s {stack} && ulimit -v 524288 && exec \"$0\" {arguments}");
    Run::new("sh").args(["-c", &script]).arg(program)
}

/// The fixed parts of each sentence in the table. A rule whose crash is in another suite says so in a
/// comment that begins "Tested in".
fn sentences() -> Vec<String> {
    let table = fs::read_to_string(build::root().join("src/report/summary/rules.rs")).unwrap();
    let rules = table.split("    Rule {").skip(1).filter(|rule| !rule.contains("// Tested in "));
    let literals = rules.flat_map(|rule| rule.split('"').skip(1).step_by(2));
    let parts = literals.flat_map(|text| text.split(['{', '}']));
    parts.filter(|part| part.split(' ').count() > 3).map(String::from).collect()
}

#[test]
fn each_sentence_is_said_of_a_real_crash_that_it_fits() {
    let Some(dir) = built() else { return };
    let under_vm = REPORTED.iter().chain(IN_THE_VM).map(|it| (it, in_vm(dir, "mistakes.so", it.0)));
    let alone = |it: &Case| limited(&dir.join("program"), 1024, it.0).env("LD_PRELOAD", plugin());
    let in_rust: [(Case, _); 3] = [
        (("init panic=boom", &["catch_unwind"]), "victim"),
        (("init snapshot", &["another snapshot"]), "victim"),
        (("exhaust", &["`lastgasp heap`"]), "holder"),
    ];
    let runs = under_vm
        .chain(IN_A_PROGRAM.iter().map(|it| (it, alone(it))))
        .chain(in_rust.iter().map(|(it, name)| (it, limited(&build::fixture(name), 8192, it.0))));
    let (mut heads, mut faults) = (String::new(), Vec::new());
    for ((name, words), run) in runs {
        let outcome = run.finish();
        let report = outcome.reports().pop();
        let head =
            report.as_ref().map_or(&*outcome.stderr, |it| it.summary.split("\n\n").next().unwrap());
        let fits =
            |it: &&str| it.strip_prefix('!').map_or(head.contains(it), |it| !head.contains(it));
        if report.is_none() || !words.iter().all(fits) || head.lines().count() > 14 {
            faults.push(format!("{name} should have {words:?}: {:?}\n{head}", outcome.ending));
        }
        heads += head;
    }
    let unseen = sentences().into_iter().filter(|it| !heads.contains(it));
    faults.extend(unseen.map(|it| format!("no crash here got {it:?}")));
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn the_advice_cures() {
    let Some(dir) = built() else { return };
    let relinked = ["name_clash", "thread_destructor", "orphan_thread", "renamed_file"];
    let runs = relinked.map(|mistake| in_vm(dir, "cured.so", mistake)).into_iter().chain([
        in_vm(dir, "mistakes.so", "atoms").args(["+t", "100000"]),
        limited(&dir.join("program"), 2048, "recursion"),
    ]);
    for running in runs.map(Run::start).collect::<Vec<_>>() {
        let outcome = running.finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{outcome:?}");
    }
}
