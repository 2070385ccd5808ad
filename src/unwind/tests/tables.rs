//! Every instruction of functions with unusual tables, or none.

use std::sync::LazyLock;

use super::recording::{ARCHES, Recording, Toolchain, addresses, has_guess};
use crate::process::{Address, Arch};
use crate::unwind::{FoundBy, Stack};

const WITH_TABLES: [&str; 9] = [
    "early_returns",
    "realigned",
    "probed",
    "lazily_bound",
    "restores_untracked",
    "remembers_deeply",
    "base_in_other_register",
    "base_by_expression",
    "return_address_in_register",
];
const WITHOUT_TABLES: [(&str, FoundBy); 5] = [
    ("endless_expression", FoundBy::FramePointer),
    ("no_table_frame_pointer", FoundBy::FramePointer),
    ("no_table_scan", FoundBy::Scan),
    ("no_table_no_record", FoundBy::Scan),
    ("no_table_leaf", FoundBy::Scan),
];

/// One architecture's functions, stepped through once for each place that their tables can be in.
pub struct Stepped {
    _files: Toolchain,
    pub eh_frame: Recording,
    pub no_search_table: Recording,
    pub debug_frame: Recording,
}

pub static STEPPED: LazyLock<Vec<Stepped>> =
    LazyLock::new(|| ARCHES.into_iter().filter_map(Toolchain::find).map(step).collect());

fn step(tools: Toolchain) -> Stepped {
    let stepper = tools.compile("stepper", &["stepper.c"]);
    let record = |name: &str, flags: &[&str]| {
        let assembly = format!("{}.S", tools.arch.name());
        let mut arguments = vec!["-shared", "-fPIC", "-fstack-clash-protection", "-Wl,-z,lazy"];
        arguments.extend(["compiled.c", &assembly].iter().chain(flags));
        arguments.extend((tools.arch == Arch::Aarch64).then_some("-mbranch-protection=standard"));
        let run = tools.run(&stepper).arg(tools.compile(name, &arguments));
        Recording::of(tools.arch, run.args(WITH_TABLES).args(WITHOUT_TABLES.map(|(name, _)| name)))
    };
    let debug_frame = ["-DDEBUG_FRAME", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
    Stepped {
        eh_frame: record("cases.so", &[]),
        no_search_table: record("cases-unsorted.so", &["-Wl,--no-eh-frame-hdr"]),
        debug_frame: record("cases-debug.so", &debug_frame),
        _files: tools,
    }
}

fn assert_exact(recording: &Recording) {
    recording.unwinding(|walker| {
        for label in WITH_TABLES {
            let samples = recording.samples.iter().filter(|sample| sample.label == label);
            assert!(samples.clone().count() > 5, "{label} was not stepped through");
            let shallowest = recording.sample(label).truth.len();
            for sample in samples {
                let stack = walker.walk(sample);
                let found = recording.describe(&addresses(&stack));
                let context = format!("{:?} {label}: {stack:?}", recording.arch);
                assert_eq!(found, recording.describe(&sample.truth), "{context}");
                // The linker gives its PLT a table only in `.eh_frame`.
                let in_plt = label == "lazily_bound" && sample.truth.len() > shallowest;
                assert!(!has_guess(&stack) || in_plt, "{found:?} {context}");
                assert_eq!(stack.cut_short, None, "{context}");
            }
        }
    });
}

#[test]
fn eh_frame_is_exact_at_every_instruction() {
    STEPPED.iter().for_each(|stepped| assert_exact(&stepped.eh_frame));
}

#[test]
fn tables_are_read_from_memory_when_files_are_gone() {
    STEPPED.iter().for_each(|stepped| assert_exact(&stepped.eh_frame.without_files()));
}

#[test]
fn eh_frame_needs_no_search_table() {
    STEPPED.iter().for_each(|stepped| assert_exact(&stepped.no_search_table));
}

#[test]
fn debug_frame_alone_is_enough() {
    STEPPED.iter().for_each(|stepped| assert_exact(&stepped.debug_frame));
}

#[test]
fn the_emulator_really_signs_return_addresses() {
    for stepped in STEPPED.iter().filter(|stepped| stepped.eh_frame.arch == Arch::Aarch64) {
        assert!(stepped.eh_frame.samples.iter().any(|sample| sample.registers.lr().0 >> 48 != 0));
    }
}

fn proved(stack: &Stack) -> Vec<Address> {
    let frames = stack.frames.iter().take_while(|frame| !frame.found_by.is_guess());
    frames.map(|frame| frame.pc).collect()
}

#[test]
fn code_without_a_table_is_passed_by_a_marked_guess() {
    for Stepped { eh_frame: recording, .. } in STEPPED.iter() {
        for (label, method) in WITHOUT_TABLES {
            let samples = recording.samples.iter().filter(|sample| sample.label == label);
            // In the function's callee, where the frame is complete.
            let deepest = samples.clone().max_by_key(|sample| sample.truth.len()).unwrap();
            let stack = recording.walk(deepest);
            let found = recording.describe(&addresses(&stack));
            assert_eq!(found, recording.describe(&deepest.truth), "{label}: {stack:?}");
            let found_by = match stack.frames[proved(&stack).len()].found_by {
                FoundBy::OwnCall => FoundBy::Scan,
                other => other,
            };
            assert_eq!(found_by, method, "{label}");

            // A prologue can mislead a guess, but the walk still reaches the thread's start.
            for sample in samples.filter(|_| label != "endless_expression") {
                let stack = recording.walk(sample);
                assert!(has_guess(&stack) && sample.truth.starts_with(&proved(&stack)), "{label}");
                assert_eq!(addresses(&stack).last(), sample.truth.last(), "{label}: {stack:?}");
            }
        }
    }
}
