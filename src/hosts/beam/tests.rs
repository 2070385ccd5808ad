//! A small VM made by hand is read rightly, and any damage to it is read without a panic or a hang.

use harness::fuzz;

use super::code::Code;
use super::globals::{Globals, IdTable};
use super::process::ErlangProcess;
use super::scheduler::Scheduler;
use super::terms::{NIL, Terms};
use super::{arguments, stack};
use crate::process::{Address, Regions};

const BASE: u64 = 1 << 32;
const ATOMS: [&str; 4] = ["false", "shop", "buy", "till"];
// Where things are, in words.
const ATOM_TABLE: usize = 0;
const RANGES: usize = 60;
const MODULE: usize = 70;
const FUNCTION: usize = 90;
const LINES: usize = 110;
const PROCESS: usize = 130;
const HEAP: usize = 210;
const SLOTS: usize = 230;

fn at(word: usize) -> u64 {
    BASE + 8 * word as u64
}

fn atom(index: u64) -> u64 {
    index << 6 | 0xb
}

/// As OTP 27 lays things out: the process `till` is in `shop:buy/1`, at line 7 of "s".
fn small_vm() -> Vec<u64> {
    let mut vm = vec![0; 256];
    let mut put = |start: usize, words: &[u64]| vm[start..][..words.len()].copy_from_slice(words);
    put(ATOM_TABLE + 14, &[4 << 32, at(16), at(17)]);
    for (index, name) in ATOMS.into_iter().enumerate() {
        let (record, text) =
            (24 + 6 * index, name.bytes().rfold(0, |all, byte| all << 8 | u64::from(byte)));
        put(17 + index, &[at(record)]);
        put(record, &[0, 0, index as u64, name.len() as u64, at(record + 5), text]);
    }
    put(RANGES, &[at(RANGES + 4), 1, 1, at(RANGES + 4), at(MODULE), at(LINES)]);
    put(MODULE, &[1, 0, 0, 0, 0, 0, 0, 0, 0, at(LINES), 0, 0, at(FUNCTION), at(LINES)]);
    put(FUNCTION + 2, &[atom(1), atom(2), 1]);
    put(LINES, &[at(LINES + 8), 2, at(LINES + 7), at(LINES + 5), at(LINES + 6)]);
    put(
        LINES + 5,
        &[at(FUNCTION), at(LINES), 7, at(LINES + 9) | 1, u64::from(b's') << 4 | 0xf, NIL],
    );
    put(PROCESS, &[1 << 4 | 3, 0, 0, 0, at(SLOTS + 16)]);
    put(PROCESS + 10, &[at(HEAP), at(HEAP + 7)]);
    // `arg_reg` and old arguments, which enclose the heap as its own bounds do.
    put(PROCESS + 17, &[at(PROCESS + 18), at(SLOTS + 24), NIL, NIL]);
    put(PROCESS + 24, &[at(HEAP), at(HEAP + 10), 0, 10]);
    put(PROCESS + 50, &[atom(1), atom(2), 0, at(FUNCTION + 2)]);
    put(HEAP + 7, &[at(FUNCTION + 8), at(FUNCTION + 2), NIL]);
    put(SLOTS + 1, &[at(PROCESS)]);
    put(SLOTS + 18, &[at(PROCESS), 0, atom(3)]);
    vm
}

fn read(vm: &[u64]) -> Option<String> {
    let memory =
        Regions::of(Address(BASE), vm.iter().flat_map(|word| word.to_le_bytes()).collect());
    let globals = Globals {
        atoms: Some(Address(at(ATOM_TABLE))),
        code_ranges: vec![Address(at(RANGES))],
        id_tables: vec![IdTable { slots: Address(at(SLOTS)), size: 16 }],
        node: None,
        registry: None,
    };
    let (terms, address) = (Terms::new(&memory, 27, &globals)?, Address(at(PROCESS)));
    arguments::describe(&terms, true, Address(BASE), address, 255);
    let process = ErlangProcess::read(&terms, address)?;
    let frames = stack::walk(&mut Code::new(&terms, &globals), &memory, process.stack(), 64);
    let frames: Vec<_> =
        frames.into_iter().map(|frame| (frame.function, frame.file, frame.line)).collect();
    let facts =
        [process.pid(), process.registered_name(), process.initial_call(), process.started_as()];
    Some(format!("{facts:?} {:?} {frames:?}", process.current_function()).replace("Some", ""))
}

#[test]
fn a_whole_vm_is_read_and_a_pointer_to_a_function_header_is_no_frame() {
    let facts = r#"[("<0.2.0>"), ("till"), ("shop:buy/0"), None] (("shop:buy/1", 1))"#;
    assert_eq!(read(&small_vm()).unwrap(), format!(r#"{facts} [(("shop:buy/1"), ("s"), (7))]"#));
}

#[test]
fn a_scheduler_is_found_above_its_stack_and_another_threads_is_passed_over() {
    let (other, own, above_stack) = (0, 32, 64);
    let mut words = vec![0; 128];
    for (data, pthread, number) in [(other, BASE + (1 << 20), 1), (own, at(100), 2)] {
        (words[data + 4], words[data + 21], words[data + 23]) = (pthread, number, number);
    }
    (words[above_stack + 1], words[above_stack + 2]) = (at(other), at(own));
    let memory =
        Regions::of(Address(BASE), words.iter().flat_map(|word| word.to_le_bytes()).collect());
    let scheduler = Scheduler::above_stack(&memory, Address(at(above_stack))).unwrap();
    assert_eq!(scheduler.process, Some(Address(2)));
}

#[test]
fn damage_anywhere_is_survived() {
    let whole = small_vm();
    let mut changed = 0;
    fuzz(2000, |random| {
        let mut vm = whole.clone();
        for _ in 0..=random.below(24) {
            let pointer = at(random.below(vm.len())) + random.below(3) as u64;
            let choices = [pointer, pointer, random.word(), u64::MAX, random.word() % 300, 0];
            vm[random.below(whole.len())] = choices[random.below(choices.len())];
        }
        changed += usize::from(read(&vm) != read(&whole));
    });
    assert!(changed > 1000, "the damage reached too little: {changed}");
}
