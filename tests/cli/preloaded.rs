//! What the command and other readers make of the reports of a preloaded C program.

use minidump::{Minidump, MinidumpCrashpadInfo};

use super::*;

fn crashing(dir: &Path) -> Run {
    let plugin = build::fixture("liblastgasp_plugin.so");
    let include = format!("-I{}", build::root().join("plugin/include").display());
    let flags = [&include, plugin.to_str().unwrap()];
    build::compile("tests/support/fixtures/plugin_user.c", &dir.join("user"), &flags);
    Run::new(dir.join("user")).env("LD_PRELOAD", plugin)
}

#[test]
fn show_disassembles_and_other_readers_see_the_cause_and_annotations() {
    let dir = harness::tempdir().unwrap();
    let outcome = crashing(dir.path()).arg("reports").finish();
    let report = outcome.reports().pop().unwrap();
    let store = if cfg!(target_arch = "x86_64") { "disassembly  mov" } else { "disassembly  st" };
    assert_has(&succeed(show(report.dump())).stdout, &[store]);
    assert_eq!(as_json(show(&report.dir))["instruction"], report.json["instruction"]);
    assert_fit_the_schema(std::slice::from_ref(&report.json));

    let info: MinidumpCrashpadInfo =
        Minidump::read_path(report.dump()).unwrap().get_stream().unwrap();
    assert_eq!(info.simple_annotations["lastgasp.cause"], report.message());
    assert_eq!(report.json["annotations"]["tenant"], info.simple_annotations["tenant"]);
}

#[test]
fn listing_raw_records_takes_no_more_memory_for_each() {
    let dir = harness::tempdir().unwrap();
    let hurried = || crashing(dir.path()).env("LASTGASP_DEADLINE", "1ms").finish();
    let is_raw = |outcome: &Outcome| outcome.report().json["written_by"] == "handler";
    let outcome = std::iter::repeat_with(hurried).take(20).find(is_raw).expect("a raw record");
    let (raw, copies) = (outcome.report().dir, harness::tempdir().unwrap());
    let peak_with = |count: u32| {
        for index in 0..count {
            let copy = copies.path().join(format!("20260101T000000.{index:06}Z-1"));
            fs::create_dir_all(&copy).unwrap();
            for name in ["crash.dmp", "report.json"] {
                fs::copy(raw.join(name), copy.join(name)).unwrap();
            }
        }
        let measure = "import resource as r, subprocess as s, sys; s.check_output(sys.argv[1:]); \
            print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)";
        let run = Run::new("python3").args(["-c", measure, LASTGASP, "list"]).arg(copies.path());
        succeed(run).stdout.trim().parse::<u64>().unwrap()
    };
    let (few, many) = (peak_with(2), peak_with(12));
    assert!(many < few + 8192, "{few} KiB, then {many} KiB");
}

#[test]
fn an_unusable_directory_gives_one_warning_and_a_report_elsewhere() {
    let dir = harness::tempdir().unwrap();
    let (state, file) = (dir.path().join("state"), dir.path().join("user"));
    let run = || crashing(dir.path()).env("LASTGASP_DIR", &file).env("XDG_STATE_HOME", &state);
    let stderr = run().finish().stderr + &run().finish().stderr;
    assert_eq!(stderr.matches("cannot keep reports in").count(), 1, "{stderr}");
    assert_eq!(harness::Report::all_in(&state.join("lastgasp")).len(), 2);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn symbols_whose_tables_lead_to_an_odd_frame_cost_no_caller() {
    let dir = harness::tempdir().unwrap();
    let [leaf, program, symbols] = ["leaf.o", "program", "symbols"].map(|it| dir.path().join(it));
    // The only tables are in `.debug_frame`, so the stripped program has none to check its guesses by.
    let flags = ["-O0", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-Wl,--build-id"];
    let fixture = |name| format!("tests/support/fixtures/unwind/{name}.c");
    build::compile(&fixture("no_table"), &leaf, &[&flags[..], &["-c", "-g0"]].concat());
    let own_start = ["-nostartfiles", "-DOWN_START", leaf.to_str().unwrap()];
    build::compile(&fixture("own_start"), &program, &[&flags[..], &own_start].concat());
    fs::create_dir(&symbols).unwrap();
    fs::copy(&program, symbols.join("program")).unwrap();
    build::succeed(std::process::Command::new("strip").arg("--strip-debug").arg(&program));
    let crash =
        |it| Run::new(it).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so")).finish();
    let outcomes = [program, symbols.join("program")].map(crash);
    let [stripped, whole] = outcomes.each_ref().map(|it| it.report().dump());
    for run in [show(&stripped), show(&stripped).arg("--symbols").arg(&symbols), show(&whole)] {
        let frames = as_json(run)["threads"][0]["frames"].clone();
        let names: Vec<_> = frames.as_array().unwrap().iter().map(|it| &it["function"]).collect();
        assert_eq!(names, ["leaf", "middle", "outer", "_start"]);
    }
}
