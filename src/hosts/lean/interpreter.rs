//! The call stacks of Lean's interpreters: `class interpreter` in library/ir_interpreter.cpp (4.33, 4.35).
//!
//! An interpreter is a local variable, and a thread nests a new one whenever it calls a closure from
//! another environment. Nothing links them, so they are found on the native stack by their shape.

use std::ops::Range;

use serde::Serialize;

use super::name::Name;
use super::objects::{Object, words};
use super::runtime::is_toolchain_module;
use crate::base::darwin;
use crate::process::{Address, Memory, Os, Process, mapping_at};

/// Three `std::vector`s (variables, join points, calls), then references to the environment and options.
const HEADER_WORDS: usize = 11;
/// A call is a name and an index into each of the other two vectors.
const CALL_SIZE: u64 = 24;
/// Ten times what fits on Lean's default stack of 1 GiB.
const MOST_CALLS: u64 = 8 << 20;
const CALLS_PER_READ: u64 = 1 << 15;
/// How many checks an interpreter may fail while one of its vectors grows. Either its first and last
/// call are already freed, or the vector has its new start but its old capacity.
const FAILED_CHECKS_WHILE_GROWING: usize = 2;
/// How far from the thread pointer the thread-local variables of Lean's library may be.
pub(super) const THREAD_LOCAL_REACH: u64 = 4096;

/// What an interpreter has called.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(super) struct Function {
    pub name: Name,
    /// It is part of Lean's own library, and so not the user's.
    #[serde(default)]
    pub in_toolchain: bool,
}

impl Function {
    /// The spelling of a name does not tell whose it is: Lean has `Nat.decEq`, and users add to
    /// `Lean.Elab.Tactic`. But an imported name lies in the mapped file of the module that declares it.
    pub fn read(process: &Process<'_>, name: u64) -> Option<Self> {
        let file = mapping_at(process.mappings, Address(name)).map(|mapping| &mapping.name);
        Some(Self {
            name: Object::new(process.memory, name).name()?,
            in_toolchain: file.is_some_and(|file| is_toolchain_module(file)),
        })
    }
}

/// An interpreter that is running something.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Interpreter {
    pub address: Address,
    calls: Range<Address>,
}

impl Interpreter {
    /// Those in `size` bytes of stack, innermost first.
    pub fn all_in(memory: &dyn Memory, start: Address, size: u64) -> Vec<Self> {
        let words = words(memory, start, size);
        let headers = words.windows(HEADER_WORDS).zip(0..);
        headers
            .filter_map(|(header, index)| Self::parse(memory, start + index * 8, header, 0))
            .collect()
    }

    /// The innermost one, which the thread-local variable `g_interpreter` points to. It alone may
    /// have been stopped while it changed one of its vectors.
    pub fn current(process: &Process<'_>, thread_pointer: Address, sp: Address) -> Option<Self> {
        let memory = process.memory;
        let (variables, stack) = match process.os {
            Os::Linux => (
                words(memory, thread_pointer - THREAD_LOCAL_REACH, 2 * THREAD_LOCAL_REACH),
                sp..Address(u64::MAX),
            ),
            // They are on the heap, where another thread's may follow them.
            Os::MacOs => {
                let Range { start, end } = darwin::KEY_VALUES;
                let blocks = words(memory, thread_pointer + start, end - start).into_iter();
                let read = |block| words(memory, Address(block), THREAD_LOCAL_REACH);
                let variables = blocks.filter(|&block| block != 0).flat_map(read).collect();
                (variables, sp..mapping_at(process.mappings, sp)?.range.end)
            }
        };
        let pointers = variables.into_iter().map(Address).filter(|word| stack.contains(word));
        let headers: Vec<_> = pointers
            .map(|address| (address, words(memory, address, HEADER_WORDS as u64 * 8)))
            .filter(|(_, header)| header.len() == HEADER_WORDS)
            .collect();
        (0..=FAILED_CHECKS_WHILE_GROWING).find_map(|tolerance| {
            headers
                .iter()
                .find_map(|(address, header)| Self::parse(memory, *address, header, tolerance))
        })
    }

    fn parse(
        memory: &dyn Memory,
        address: Address,
        header: &[u64],
        tolerance: usize,
    ) -> Option<Self> {
        let length = |start: u64, end: u64, element: u64| {
            let size = end.checked_sub(start)?;
            (start.is_multiple_of(8) && size % element == 0).then_some(size / element)
        };
        let misshapen = [(0, 8), (3, 8), (6, CALL_SIZE)].into_iter().filter(|&(at, element)| {
            let (used, spare) = ((header[at], header[at + 1]), (header[at + 1], header[at + 2]));
            length(used.0, used.1, element).and(length(spare.0, spare.1, element)).is_none()
        });
        length(header[6], header[7], CALL_SIZE).filter(|calls| (1..=MOST_CALLS).contains(calls))?;
        let tolerance = tolerance.checked_sub(misshapen.count())?;
        (header[9] != 0 && header[10] != 0).then_some(())?;

        let calls = Address(header[6])..Address(header[7]);
        let is_call = |at, variables: u64, join_points: u64| {
            matches!(words(memory, at, CALL_SIZE)[..], [name, variable, join_point]
                if variable <= variables
                    && join_point <= join_points
                    && Object::new(memory, name).name().is_some())
        };
        let count = |at: usize| length(header[at], header[at + 1], 8).unwrap_or(u64::MAX);
        let ends = [is_call(calls.start, 0, 0), is_call(calls.end - CALL_SIZE, count(0), count(3))];
        (ends.iter().filter(|&&is_sound| !is_sound).count() <= tolerance)
            .then_some(Self { address, calls })
    }

    /// The address of each running function's name, innermost first.
    pub fn functions(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let (mut names, mut start) = (Vec::new(), self.calls.start);
        while start < self.calls.end {
            let size = (self.calls.end - start).min(CALLS_PER_READ * CALL_SIZE);
            let calls =
                Some(words(memory, start, size)).filter(|calls| calls.len() as u64 * 8 == size)?;
            names.extend(calls.as_chunks().0.iter().map(|&[name, _, _]| name));
            start = start + size;
        }
        names.reverse();
        Some(names)
    }
}
