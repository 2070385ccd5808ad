//! A small heap made by hand is read rightly, and any damage to it is read without a panic or a hang.

use harness::fuzz;

use super::elaboration::Elaboration;
use super::interpreter::Interpreter;
use super::mangling::demangle;
use super::objects::Object;
use crate::process::{Address, Regions};
use crate::unwind::{FoundBy, RawFrame};

pub(super) const WORDS: usize = 80;
pub(super) const STACK: usize = 60;

pub(super) fn at(word: usize) -> u64 {
    (1 << 32) + 8 * word as u64
}

/// As Lean 4.33 lays things out. Every name and string is `interpreter`.
pub(super) fn small_heap() -> Vec<u64> {
    let header = |tag: u64, fields: u64| tag << 56 | fields << 48;
    let [name, text, info, atom, array, node, map, core, some, closure, term, calls] =
        [0, 4, 10, 13, 16, 20, 24, 27, 42, 44, 45, 54].map(at);
    let [start, end] = [b"interpre", b"ter\0\0\0\0\0"].map(|bytes| u64::from_le_bytes(*bytes));
    let objects: [(u64, &[u64]); 13] = [
        (name, &[header(1, 2), 1, text, 15543695762065283380]),
        (text, &[header(249, 0), 12, 12, 11, start, end]),
        (info, &[header(1, 2), 3 << 1 | 1, 5 << 1 | 1]),
        (atom, &[header(2, 2), info, text]),
        (array, &[header(246, 0), 1, 1, atom]),
        (node, &[header(1, 3), 1, name, array]),
        (map, &[header(0, 2), text, array]),
        (core, &[header(0, 14), text, map, 1, 1, 1, node]),
        (some, &[header(1, 1), name]),
        (closure, &[header(245, 0)]),
        (term, &[header(0, 8), some, 1, 1, closure, 1, 1, 1, array]),
        (calls, &[name, 0, 0, name, 0, 0]),
        (at(STACK), &[core, term, 0, 0, 0, 0, 0, 0, calls, calls + 48, calls + 48, 1, 1]),
    ];
    let mut heap = vec![0; WORDS];
    for (address, words) in objects {
        heap[(address - at(0)) as usize / 8..][..words.len()].copy_from_slice(words);
    }
    heap
}

fn read(heap: &[u64]) -> Vec<String> {
    let memory =
        Regions::of(Address(at(0)), heap.iter().flat_map(|word| word.to_le_bytes()).collect());
    let frames = [STACK, WORDS]
        .map(|word| Address(at(word)))
        .map(|sp| RawFrame::new(sp, sp, sp, FoundBy::UnwindTable));
    let facts = Elaboration::read(&memory, &frames).facts.into_iter().map(|fact| fact.value);
    let interpreters = Interpreter::all_in(&memory, frames[0].sp, frames[1].sp - frames[0].sp);
    let calls = interpreters.iter().filter_map(|found| found.functions(&memory)).flatten();
    let names = calls.filter_map(|call| Some(Object::new(&memory, call).name()?.to_string()));
    facts.chain(names).collect()
}

#[test]
fn contexts_are_read_in_the_layouts_of_other_releases() {
    let (sound, fields) = (read(&small_heap()), |count: u64| count << 48);
    let [text, node, map, core, some, closure] = [4, 20, 24, 27, 42, 44].map(at);
    let layouts: [(usize, &[u64]); 4] = [
        // `Core.Context` with fewer fields, and as `Context.Cold`, `currRecDepth` and `ref`.
        (27, &[fields(12), text, map, 1, 1, 1, node]),
        (27, &[fields(3), core + 32, 1, node, fields(13), text, map]),
        // `Term.Context` without `fixedTermElabs`, and with `auxDeclToFullName`.
        (45, &[fields(7), some, 1, 1, closure, 1, 1, 1, 0]),
        (45, &[fields(8), some, 1, 1, 1, closure, 1, 1, 1]),
    ];
    for (start, words) in layouts {
        let mut heap = small_heap();
        heap[start..][..words.len()].copy_from_slice(words);
        assert_eq!(read(&heap), sound, "{words:x?}");
    }
}

#[test]
fn objects() {
    let (whole, mut changed) = (small_heap(), 0);
    let sound = read(&whole);
    let first_words: Vec<_> = sound.iter().filter_map(|text| text.split(' ').next()).collect();
    assert_eq!(first_words, ["interpreter:1:3", "interpreter", "interpreter", "interpreter"]);
    fuzz(1000, |random| {
        let mut heap = whole.clone();
        for _ in 0..=random.below(12) {
            let (pointer, other) = (at(random.below(WORDS)), *random.pick(&whole));
            let choices = [pointer, other, random.word(), u64::MAX, random.word() % 40];
            heap[random.below(WORDS)] = *random.pick(&choices);
        }
        changed += usize::from(read(&heap) != sound);
    });
    assert!(changed > 500, "the damage reached too little: {changed}");
}

#[test]
fn symbols() {
    let pieces = ["_", "__", "_x", "_u03b1", "_U0011ffff", "00", "7", "a", "_at__", "_lam__0", "é"];
    let mut accepted = 0;
    fuzz(2000, |random| {
        let rest: String = (0..random.below(8)).map(|_| *random.pick(&pieces)).collect();
        let symbol = format!("{}{rest}", random.pick(&["l_", "lp_", "_init_l___private_A_0__"]));
        accepted += usize::from(demangle(&symbol).map(|(name, _)| name.origin()).is_some());
    });
    assert!(accepted > 0, "no symbol was a name");
}
