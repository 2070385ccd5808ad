//! Every bad file gets status 1 and an error that names it and the cause, under a cap on memory.

use std::fs::File;
use std::process::{Command, Stdio};

use harness::{Random, fuzz};
use serde_json::Value;

use super::fake_dump::{FakeDump, LINUX, WINDOWS, X86, X86_64};
use super::*;

#[track_caller]
fn assert_fails(run: Run, parts: &[&str]) {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(1), "{parts:?}: {}", outcome.stderr);
    assert_has(&outcome.stderr, parts);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.lines().count()), ("", 1));
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    let dir = harness::tempdir().unwrap();
    let fake = FakeDump::segfault(LINUX, X86_64);
    let (dump, report) = (fake.bytes(), minimal_report("abort", "f").to_string());
    let later = br#"{"format": 2, "kind": {"new": "shape"}}"#.to_vec();
    let with_stream =
        |kind, bytes: &[u8]| FakeDump { streams: vec![(kind, bytes.into())], ..fake.clone() };
    let later_evidence = [&b"{\"facts\":"[..], &later, b"}"].concat();
    let cases: Vec<(Vec<u8>, &str)> = vec![
        (vec![], "empty"),
        (b"hello".into(), "not a minidump"),
        (b"MD".into(), "cut off"),
        (dump[..20].into(), "cut off"),
        (dump[..dump.len() - 1].into(), "cut off"),
        ([&dump[..8], &[0xff; 24]].concat(), "damaged"),
        (FakeDump::segfault(WINDOWS, X86_64).bytes(), "only Linux and macOS"),
        (FakeDump::segfault(LINUX, X86).bytes(), "only x86_64 and aarch64"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x04\0".into(), "core file is cut off"),
        (b"=erl_crash_dump:0.5\n".into(), "crashdump_viewer"),
        (b"\x1f\x8b\x08".into(), "unpack it"),
        (report[..report.len() / 2].into(), "cut off"),
        (br#"{"name": "some-package"}"#.into(), "not a lastgasp report"),
        (report.replace("abort", "mishap").into(), "mishap"),
        (report.replace(r#""format":1"#, r#""format":2"#).into(), "upgrade with `cargo install"),
        (later.clone(), "format 2"),
        (with_stream(0x4c47_0002, &later).bytes(), "format 2"),
        (with_stream(0x4c47_0001, &later_evidence).bytes(), "format 2"),
        (r#"{"facts":"#.repeat(100_000).into(), "cut off"),
        (
            report
                .replace(r#""frames":["#, &format!(r#""frames":[{}"#, "{},".repeat(5_000_000)))
                .into(),
            "too large",
        ),
    ];
    for (bytes, cause) in cases {
        fs::write(dir.path().join("input"), bytes).unwrap();
        assert_fails(show(dir.path().join("input")), &["input: ", cause]);
    }
}

#[test]
fn a_bad_path_is_named_with_its_cause() {
    let dir = harness::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    assert_fails(show(dir.path()), &["no reports in"]);
    assert_fails(lastgasp("show"), &["no reports in", "/reports"]);
    assert_fails(show(path("absent")), &["absent: No such file"]);
    assert_fails(lastgasp("list").arg(path("absent")), &["absent: No such file"]);
    assert_fails(show("/dev/zero"), &["not a regular file"]);
    build::succeed(Command::new("mkfifo").arg(path("pipe")));
    assert_fails(show(path("pipe")), &["not a regular file"]);
    for (name, start, size) in [("huge.json", "{", 1 << 30), ("huge.dmp", "MDMP", 65 << 30)] {
        fs::write(path(name), start).unwrap();
        File::options().write(true).open(path(name)).unwrap().set_len(size).unwrap();
        assert_fails(show(path(name)), &["too large"]);
    }

    let report = store(dir.path(), 1, minimal_report("abort", "f"));
    assert_fails(show(&report).arg("--symbols").arg(path("typo")), &["typo: No such file"]);
    assert_fails(show(&report).arg("--symbols").arg(dir.path()), &["crash.dmp: No such file"]);
    assert_fails(show(&report).arg("-o").arg(path("absent/page")), &["absent/page: No such file"]);
    assert_eq!(show(&report).args(["--json", "--html"]).finish().ending, Ending::Exit(2));
}

#[test]
fn a_real_dump_cut_or_damaged_anywhere_never_crashes_the_reader() {
    let dir = harness::tempdir().unwrap();
    let whole = fs::read(super::foreign::dump_by_minidump_writer(dir.path(), true)).unwrap();
    // Without names to look up, each run is quick.
    fs::remove_file(dir.path().join("dumped")).unwrap();
    let (path, mut random) = (dir.path().join("damaged.dmp"), Random(8));
    for _ in 0..30 {
        fs::write(&path, &whole[..4 + random.below(whole.len() - 4)]).unwrap();
        assert_fails(show(&path), &["cut off"]);
    }
    let small = FakeDump::segfault(LINUX, X86_64).bytes();
    fuzz(200, |random| {
        let mut bytes = if random.below(20) == 0 { whole.clone() } else { small.clone() };
        for _ in 0..1 + bytes.len() / 200 {
            let at = random.below(bytes.len() / 4) * 4;
            let word = [u32::MAX, 0, random.word() as u32, random.below(bytes.len()) as u32];
            bytes[at..at + 4].copy_from_slice(&word[random.below(4)].to_le_bytes());
        }
        harness::rewrite(&path, bytes);
        let outcome = show(&path).finish();
        assert!(matches!(outcome.ending, Ending::Exit(0 | 1)), "{}", outcome.stderr);
    });
}

/// Gives some values another of the same type, so that most of the results still parse.
fn damage_values(random: &mut Random, value: &mut Value, rarity: usize) {
    let is_chosen = random.below(rarity) == 0;
    match value {
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| damage_values(random, field, rarity));
        }
        Value::Array(items) if is_chosen => items.truncate(random.below(2)),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| damage_values(random, item, rarity))
        }
        _ if !is_chosen => {}
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(_) => *value = (*random.pick(&[0, 1, 2, u32::MAX.into(), u64::MAX])).into(),
        Value::String(text) if text.starts_with("0x") => {
            *text = format!("{:#x}", random.pick(&[0, 1, u64::MAX]));
        }
        Value::String(text) => {
            *text = String::from_utf8_lossy(&random.garble(text.as_bytes())).into()
        }
        Value::Null => {}
    }
}

#[test]
fn damage_to_the_streams_of_our_own_never_crashes_the_reader() {
    let stored = include_bytes!("format-1/crash.dmp");
    let word = |at: usize| u32::from_le_bytes(stored[at..at + 4].try_into().unwrap()) as usize;
    let entries = (0..word(8)).map(|index| word(12) + 12 * index);
    let ours = entries.filter(|&entry| word(entry) >> 16 == 0x4c47).map(|entry| {
        let json = &stored[word(entry + 8)..][..word(entry + 4)];
        (word(entry) as u32, serde_json::from_slice(json).unwrap())
    });
    let (ours, dir) = (ours.collect::<Vec<(u32, Value)>>(), harness::tempdir().unwrap());
    let (path, mut shown) = (dir.path().join("damaged.dmp"), 0);
    fuzz(30, |random| {
        let (mut fake, rarity) = (FakeDump::segfault(LINUX, X86_64), 16 << random.below(5));
        for (kind, mut value) in ours.iter().take(1 + random.below(2)).cloned() {
            damage_values(random, &mut value, rarity);
            fake.streams.push((kind, value.to_string().into()));
        }
        harness::rewrite(&path, fake.bytes());
        let outcome =
            show(&path).arg(random.pick(&["--all-frames", "--markdown", "--html"])).finish();
        assert!(matches!(outcome.ending, Ending::Exit(0 | 1)), "{}", outcome.stderr);
        shown += usize::from(outcome.ending == Ending::Exit(0));
    });
    assert!(ours.len() == 2 && shown > 0, "the damage never got past the parser");
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_disk_is() {
    let dir = harness::tempdir().unwrap();
    let report = store(dir.path(), 1, minimal_report("abort", "f"));
    for mut run in
        [show(&report), lastgasp("list").arg(dir.path()), lastgasp("completions").arg("Bash")]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        run.command.stdout(writer);
        assert_eq!(succeed(run).stderr, "");
    }
    let mut run = show(&report);
    run.command.stdout(Stdio::from(File::create("/dev/full").unwrap()));
    assert_fails(run, &["No space left"]);
}

#[test]
fn no_command_writes_over_the_report_however_it_is_named() {
    let dir = harness::tempdir().unwrap();
    let report = store(dir.path(), 1, minimal_report("abort", "f"));
    let (file, id) = (report.join("report.json"), Path::new(report.file_name().unwrap()));
    for command in ["show", "heap"] {
        for input in [Some(&*report), Some(&file), Some(id), Some(dir.path()), None] {
            let run = lastgasp(command).env("LASTGASP_DIR", dir.path()).args(input);
            assert_fails(run.arg("-o").arg(&file), &["would overwrite"]);
        }
    }
    assert_has(&succeed(show(&report).args(["-o", "-"])).stdout, &["trouble in f"]);
}

#[test]
fn a_summary_stands_for_its_report_and_alone_is_called_what_it_is() {
    let dir = harness::tempdir().unwrap();
    let stored = build::root().join("tests/cli/format-1");
    let copy = |name| fs::copy(stored.join(name), dir.path().join(name)).unwrap();
    copy("summary.txt");
    assert_fails(show(dir.path().join("summary.txt")), &["a summary", "crash.dmp"]);
    copy("crash.dmp");
    assert_eq!(as_json(show(dir.path().join("summary.txt")))["kind"], "segfault");
}
