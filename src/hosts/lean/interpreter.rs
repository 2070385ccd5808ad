//! The call stacks of Lean's interpreters: `class interpreter` in library/ir_interpreter.cpp (4.33).
//!
//! An interpreter is a local variable, and a thread nests a new one whenever it calls a closure from
//! another environment. Nothing links them, so they are found on the native stack by their shape.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::objects::{Object, words};
use super::runtime::is_toolchain_module;
use crate::process::{Address, Memory, Process, mapping_at};

/// Three `std::vector`s (variables, join points, calls), then references to the environment and options.
const HEADER_WORDS: usize = 11;
/// A call is a name and an index into each of the other two vectors.
const CALL_SIZE: u64 = 24;
/// Ten times what fits on Lean's default stack of 1 GiB.
const MOST_CALLS: u64 = 8 << 20;
const CALLS_PER_READ: u64 = 1 << 15;
/// How far from the thread pointer the thread-local variables of Lean's library may be.
const THREAD_LOCAL_REACH: u64 = 4096;

/// What an interpreter has called.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
            .filter_map(|(header, index)| Self::parse(memory, start + index * 8, header))
            .collect()
    }

    /// The innermost one, which the thread-local variable `g_interpreter` points to.
    pub fn current(
        memory: &dyn Memory,
        thread_pointer: Address,
        stack: &Range<Address>,
    ) -> Option<Self> {
        let variables = words(memory, thread_pointer - THREAD_LOCAL_REACH, 2 * THREAD_LOCAL_REACH);
        let mut pointers = variables.into_iter().map(Address).filter(|word| stack.contains(word));
        pointers.find_map(|address| Self::all_in(memory, address, HEADER_WORDS as u64 * 8).pop())
    }

    fn parse(memory: &dyn Memory, address: Address, header: &[u64]) -> Option<Self> {
        let length = |vector: &[u64], element: u64| {
            let (used, spare) =
                (vector[1].checked_sub(vector[0])?, vector[2].checked_sub(vector[1])?);
            (vector[0].is_multiple_of(8) && used % element == 0 && spare % element == 0)
                .then_some(used / element)
        };
        length(&header[6..], CALL_SIZE).filter(|calls| (1..=MOST_CALLS).contains(calls))?;
        let (variables, join_points) = (length(header, 8)?, length(&header[3..], 8)?);
        (header[9] != 0 && header[10] != 0).then_some(())?;
        let calls = Address(header[6])..Address(header[7]);
        let [outermost, 0, 0] = words(memory, calls.start, CALL_SIZE)[..] else { return None };
        let [innermost, variable, join_point] = words(memory, calls.end - CALL_SIZE, CALL_SIZE)[..]
        else {
            return None;
        };
        let named = |word| Object::new(memory, word).name().is_some();
        (variable <= variables && join_point <= join_points && named(outermost) && named(innermost))
            .then_some(Self { address, calls })
    }

    pub fn depth(&self) -> usize {
        ((self.calls.end - self.calls.start) / CALL_SIZE) as usize
    }

    /// The address of each running function's name, innermost first.
    pub fn functions(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let mut names = Vec::with_capacity(self.depth());
        let mut before = (0, 0);
        while names.len() < self.depth() {
            let start = self.calls.start + names.len() as u64 * CALL_SIZE;
            let size = (self.calls.end - start).min(CALLS_PER_READ * CALL_SIZE);
            let calls =
                Some(words(memory, start, size)).filter(|calls| calls.len() as u64 * 8 == size)?;
            for &[name, variable, join_point] in calls.as_chunks().0 {
                (variable >= before.0 && join_point >= before.1).then_some(())?;
                before = (variable, join_point);
                names.push(name);
            }
        }
        names.reverse();
        Some(names)
    }
}
