//! Lean as it lies in a Mac's memory. No package has a Mac's Lean, so a small library has its names.

use harness::build;
use object::{Object, ObjectSymbol};

use super::fuzz::{STACK, WORDS, at, small_heap};
use super::interpreter::Interpreter;
use super::runtime::Runtime;
use crate::process::{Address, Arch, Mapping, Module, Os, Process, Regions};
use crate::symbols::Symbolizer;

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn the_runtime_is_found_in_a_mach_o_library() {
    let (dir, base) = (harness::tempdir().unwrap(), Address(0x1_2000_0000));
    let path = dir.path().join("libleanshared.dylib");
    let source = "tests/support/fixtures/lean/runtime_names.c";
    let Some(()) = build::mach_o("aarch64", source, &path, &[]) else { return };
    let bytes = std::fs::read(&path).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let place = |name| base + file.symbol_by_name(name).unwrap().address();
    let mut memory = Regions::of(Address(at(0)), bytes_of(&small_heap()));
    memory.insert(place("_l_Lean_versionString"), bytes_of(&[at(4)]));
    let build_id = file.mach_uuid().unwrap().unwrap().into();
    let module = Module { base, path, build_id, ..Module::default() };

    let runtime = Runtime::find(&[module], &memory, &Symbolizer::default()).unwrap();
    assert_eq!(runtime.version.as_deref(), Some("interpreter"));
    assert_eq!(runtime.internal_panic, place("_lean_internal_panic")..place("_lean_eval_const"));
    assert_eq!(runtime.interpreter.unwrap().curry, place("__ZN4lean5curryEPvjPP11lean_object"));
}

#[test]
fn the_current_interpreter_is_found_behind_a_key_and_another_threads_is_passed_over() {
    let (thread_pointer, variables) = (Address(0x1_7000_0000), Address(0x6000_0000_0000));
    let (own, other) = (at(STACK + 2), at(WORDS));
    let mut heap = small_heap();
    heap.extend_from_within(STACK + 2..);
    let mut memory = Regions::of(Address(at(0)), bytes_of(&heap));
    let mut keys = [0; 768];
    keys[300] = variables.0;
    memory.insert(thread_pointer, bytes_of(&keys));
    memory.insert(variables, bytes_of(&[0, other, own]));
    let stack = Mapping { range: Address(at(STACK))..Address(at(WORDS)), ..Mapping::default() };
    let process = Process {
        os: Os::MacOs,
        arch: Arch::Aarch64,
        modules: &[],
        mappings: &[stack],
        memory: &memory,
        has_heap: true,
        command_line: &[],
    };
    let current = Interpreter::current(&process, thread_pointer, Address(at(STACK)));
    assert_eq!(current.unwrap().address, Address(own));
}
