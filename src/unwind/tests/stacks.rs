//! Recursion, signals, and stacks that are broken or partly absent.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::recording::{
    ARCHES, Recording, Sample, Toolchain, addresses, has_guess, process, unfold,
};
use super::tables::STEPPED;
use crate::process::{
    Address, Arch, Isolation, Mapping, Memory, Module, Numbers, Os, Process, Regions, Registers,
};
use crate::symbols::Symbolizer;
use crate::unwind::{Bridge, FoundBy, RawFrame, Stack, Unwinder};

static WHOLE: LazyLock<Vec<(Recording, Toolchain)>> = LazyLock::new(|| {
    let record = |tools: Toolchain| {
        let signing = (tools.arch == Arch::Aarch64).then_some("-mbranch-protection=standard");
        let program = tools.compile("stepper", &["stepper.c", signing.unwrap_or("-O2")]);
        (Recording::of(tools.arch, tools.run(&program)), tools)
    };
    ARCHES.into_iter().filter_map(Toolchain::find).map(record).collect()
});

pub fn recordings() -> impl Iterator<Item = &'static Recording> {
    WHOLE.iter().map(|(recording, _)| recording)
}

fn counts(stack: &Stack) -> Vec<u64> {
    stack.frames.iter().map(|frame| frame.repeat).filter(|&repeat| repeat > 1).collect()
}

#[test]
fn recursion_is_one_cycle_with_its_exact_count() {
    let cases: [(_, &[u64]); 3] =
        [("simple", &[100_000]), ("nested", &[10_000; 5]), ("twins", &[50, 49])];
    for recording in recordings() {
        for (label, expected) in cases {
            let sample = recording.sample(label);
            let stack = recording.walk(sample);
            assert!(addresses(&stack) == sample.truth, "{label}: {stack:?}");
            assert!(stack.frames.len() < 20 && !has_guess(&stack), "{label}: {stack:?}");
            // Two cycles with one count are parted only if nothing else lies between them.
            let parted = label == "twins" && counts(&stack) == [50, 50];
            assert!(counts(&stack) == expected || parted, "{label}: {stack:?}");
        }
    }
}

#[test]
fn irregular_recursion_keeps_both_ends_and_counts_the_middle() {
    for recording in recordings() {
        let sample = recording.sample("irregular");
        let stack = recording.walk(sample);
        let all = unfold(&stack);
        assert_eq!(all.len(), sample.truth.len());
        assert!(all.iter().zip(&sample.truth).all(|(found, &pc)| found.is_none_or(|it| it == pc)));
        assert!(all[..300].iter().chain(&all[all.len() - 100..]).all(Option::is_some));
        assert!(stack.frames.len() < 1700 && !has_guess(&stack) && stack.cut_short.is_none());
    }
}

#[test]
fn one_odd_frame_in_a_recursion_is_not_counted_into_it() {
    for recording in recordings() {
        let mut sample = recording.sample("simple").clone();
        let stack = recording.walk(&sample);
        let at = stack.frames.iter().position(|frame| frame.repeat > 1).unwrap();
        // The call that ends the recursion is in the same function, so the frames are of one size.
        let (odd, usual) = (stack.frames[at - 1].pc, stack.frames[at].pc);
        let slot = return_slots(&sample, usual).nth(60_000).unwrap();
        sample.stack[slot..slot + 8].copy_from_slice(&odd.0.to_le_bytes());
        assert_eq!(counts(&recording.walk(&sample)), [60_000, 39_999]);
    }
}

/// The offsets in the sample's stack at which `pc` is saved.
fn return_slots(sample: &Sample, pc: Address) -> impl Iterator<Item = usize> {
    let first = (sample.registers.sp() - sample.stack_start) as usize;
    let unsigned = pc.0.to_le_bytes();
    (first..sample.stack.len())
        .step_by(8)
        .filter(move |&at| sample.stack[at..at + 6] == unsigned[..6])
}

#[test]
fn signal_frames_are_crossed_and_their_contexts_found() {
    for recording in recordings() {
        let sample = recording.sample("signals");
        let mut without_vdso = recording.clone();
        without_vdso.code = Regions::default();
        for stack in [recording.walk(sample), without_vdso.walk(sample)] {
            assert_eq!(addresses(&stack), sample.truth, "{stack:?}");
            assert!(!has_guess(&stack));
            let pc_at = if recording.arch == Arch::X86_64 { 168 } else { 440 };
            let saved = stack.frames.iter().filter_map(|frame| match frame.found_by {
                FoundBy::SignalFrame { context } => {
                    Some(sample.stack().read_address(context + pc_at) == Some(frame.pc))
                }
                _ => None,
            });
            assert_eq!(saved.collect::<Vec<_>>(), [true, true]);
        }
    }
}

#[test]
fn the_walk_goes_on_beyond_the_part_that_a_dump_lacks() {
    const KEPT: usize = 32 << 10;
    for recording in recordings() {
        for label in ["simple", "nested", "irregular"] {
            let sample = recording.sample(label);
            let (mut ends, outer) = (Regions::default(), sample.stack.len() - KEPT);
            ends.insert(sample.stack_start, sample.stack[..KEPT].into());
            ends.insert(sample.stack_start + outer as u64, sample.stack[outer..].into());
            let stack = recording.unwinding(|it| it.walk_over(&sample.registers, ends, None));

            let gap = stack.frames.iter().position(|frame| frame.found_by.is_guess()).expect(label);
            let marked = |frame: &RawFrame| matches!(frame.found_by, FoundBy::PastGap { .. });
            assert!(marked(&stack.frames[gap]), "{label}: {:?}", stack.frames[gap]);
            let found = unfold(&stack);
            let mut from_the_end = found.iter().rev().zip(sample.truth.iter().rev()).take(100);
            assert!(from_the_end.all(|(&found, &pc)| found == Some(pc)), "{label}");
        }
    }
}

/// For each architecture: a recording, and a sample at the first instruction of a function.
fn just_called() -> impl Iterator<Item = (&'static Recording, Sample)> {
    STEPPED.iter().map(|stepped| (&stepped.eh_frame, stepped.eh_frame.sample("realigned").clone()))
}

fn set(sample: &mut Sample, pick: fn(Numbers) -> u16, value: u64) {
    sample.registers.values[usize::from(pick(Numbers::of(sample.registers.arch)))] = value;
}

#[test]
fn a_call_to_a_bad_address_keeps_its_caller() {
    for (recording, mut sample) in just_called() {
        for target in [0, 0x18, 0x1234_5678_0000, sample.stack_start.0] {
            set(&mut sample, |numbers| numbers.pc, target);
            let stack = recording.walk(&sample);
            assert_eq!(addresses(&stack)[1..], sample.truth[1..]);
            assert_eq!(stack.frames[1].found_by, FoundBy::BadCall);
            assert!(!has_guess(&stack));
        }
    }
}

#[test]
fn a_wild_stack_pointer_is_named_or_got_round() {
    for stepped in STEPPED.iter() {
        let recording = &stepped.eh_frame;
        // Well into a function that has a frame pointer.
        let inside = |it: &&Sample| it.label == "no_table_frame_pointer";
        let mut sample = recording.samples.iter().filter(inside).nth(3).unwrap().clone();
        for wild in [0, 0x10, 0xdead_beef_0000, u64::MAX] {
            set(&mut sample, |numbers| numbers.sp, wild);
            assert_eq!(addresses(&recording.walk(&sample)), sample.truth, "{wild:#x}");
        }
    }
    for (recording, mut sample) in just_called() {
        set(&mut sample, |numbers| numbers.sp, 0x10);
        set(&mut sample, |numbers| numbers.fp, 0);
        let stack = recording.walk(&sample);
        assert!(sample.truth.starts_with(&addresses(&stack)));
        assert_eq!(stack.cut_short.unwrap(), "the stack at 0x10 cannot be read");
    }
}

#[test]
fn a_thread_of_which_only_pc_and_sp_are_known_is_walked_and_its_guesses_marked() {
    for recording in STEPPED.iter().map(|stepped| &stepped.eh_frame) {
        let mut right_guesses = 0;
        recording.unwinding(|walker| {
            for sample in &recording.samples {
                let Sample { registers, label, truth, .. } = sample;
                let known = Registers::at(registers.arch, registers.pc(), registers.sp());
                let stack = walker.walk_over(&known, sample.stack(), None);
                let found = addresses(&stack);
                assert_eq!(found.last(), truth.last(), "{label}: {stack:?}");
                assert!(has_guess(&stack) || found == *truth, "{label}: {stack:?}");
                // On aarch64 a return address that is only in the link register is lost. What a
                // realigned frame leaves unwritten varies from run to run, and can mislead a guess.
                let is_exact = label == "no_table_frame_pointer" && recording.arch == Arch::X86_64;
                let needs_only_fp = label == "realigned" || label == "no_table_frame_pointer";
                assert!(!is_exact || found == *truth, "{label}: {stack:?}");
                right_guesses += usize::from(needs_only_fp && has_guess(&stack) && found == *truth);
            }
        });
        assert!(right_guesses >= 10, "{right_guesses}");
    }
}

#[test]
fn a_module_that_breaks_the_unwinder_costs_only_its_own_table() {
    struct Breaks<'a>(&'a Module, Regions);
    impl Memory for Breaks<'_> {
        fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
            assert_ne!(address, self.0.base, "reading this module's header fails");
            self.1.read_some(address, buffer)
        }
    }
    for (recording, sample) in just_called() {
        let Recording { arch, modules, mappings, mut code, .. } = recording.without_files();
        code.insert(sample.stack_start, sample.stack.clone());
        let memory = Breaks(crate::process::module_at(&modules, sample.truth[0]).unwrap(), code);
        let process =
            Process { mappings: &mappings, ..process(Os::Linux, arch, &modules, &memory) };
        let deadline = Instant::now() + Duration::from_secs(600);
        let guard = |_, step: &mut dyn FnMut()| drop(catch_unwind(AssertUnwindSafe(step)));
        let (threads, isolation) = ([Some(sample.registers); 2], Isolation { guard, deadline });
        let files = Symbolizer::default();
        for stack in Unwinder::new(process, &files).walk(&threads, None, isolation, deadline) {
            assert_eq!(addresses(&stack), sample.truth);
            assert_eq!(stack.frames.iter().filter(|it| it.found_by.is_guess()).count(), 1);
        }
    }
}

#[test]
fn the_frames_above_a_smashed_one_are_guessed() {
    for recording in recordings() {
        for filler in [0x41, 0] {
            let mut sample = recording.sample("twins").clone();
            let slot = return_slots(&sample, sample.truth[20]).nth(10).unwrap();
            sample.stack[slot - 8..slot + 200].fill(filler);
            let stack = recording.walk(&sample);
            let found = addresses(&stack);
            assert_eq!(found[..10], sample.truth[..10]);
            assert_eq!(found[found.len() - 60..], sample.truth[sample.truth.len() - 60..]);
            assert!(has_guess(&stack));
        }
    }
}

#[test]
fn a_host_bridges_its_own_code_and_cannot_make_a_loop() {
    const JIT: Address = Address(0x1000_0000);
    struct Host(RawFrame);
    impl Bridge for Host {
        fn caller(&self, frame: &RawFrame, _: &dyn Memory) -> Option<RawFrame> {
            assert_eq!(frame.pc, JIT);
            Some(RawFrame { found_by: FoundBy::Host, ..self.0 })
        }
    }
    for (recording, mut sample) in just_called() {
        let caller = recording.walk(&sample).frames[1];
        let mut recording = recording.clone();
        let jit = Mapping { range: JIT..JIT + 4096, executable: true, ..Mapping::default() };
        recording.mappings.insert(0, jit);
        set(&mut sample, |numbers| numbers.pc, JIT.0);
        let walk = |caller| {
            let host = Host(caller);
            recording.unwinding(|it| it.walk_over(&sample.registers, sample.stack(), Some(&host)))
        };
        let stack = walk(caller);
        assert_eq!(addresses(&stack)[1..], sample.truth[1..]);
        assert!(!has_guess(&stack));
        let looped = walk(RawFrame { pc: JIT, ..caller });
        assert!(looped.frames.len() < 4 && looped.cut_short.unwrap().contains("loop"));
    }
}
