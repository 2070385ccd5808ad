//! Live bytes by stack, whichever file they came from.

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;

use crate::report::{Frame, HeapStack, frame_name, is_standard};

/// The limit for all stacks together, counting inlined calls.
const MOST_FRAMES: usize = 20_000_000;
/// Beyond any real heap, and small enough that no sum or difference overflows.
const MOST_BYTES: u64 = 1 << 61;

/// Stacks are matched by names and lines, so two runs with different load addresses compare.
#[derive(Default)]
pub(super) struct Profile {
    pub calls: Vec<Call>,
    /// Indexes into `calls`, innermost first, never empty.
    pub stacks: BTreeMap<Vec<u32>, Amount>,
    /// A base was subtracted, so amounts may be negative.
    pub is_growth: bool,
    indexes: HashMap<Call, u32>,
    frames: usize,
    magnitude: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Call {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// In the standard library, which holds memory for its caller.
    pub plumbing: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Amount {
    pub bytes: i64,
    pub allocations: i64,
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.allocations += other.allocations;
    }
}

/// Whether a file is added or subtracted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Now,
    Base,
}

impl Profile {
    pub fn call(&mut self, frame: &Frame) -> u32 {
        let name = match (&frame.function, frame.address) {
            (None, None) => format!("({})", frame.note.as_deref().unwrap_or("no stack")),
            _ => frame_name(frame),
        };
        let plumbing = is_standard(frame);
        let call = Call { name, file: frame.file.clone(), line: frame.line, plumbing };
        *self.indexes.entry(call).or_insert_with_key(|call| {
            self.calls.push(call.clone());
            self.calls.len() as u32 - 1
        })
    }

    pub fn add(
        &mut self,
        mut calls: Vec<u32>,
        bytes: u64,
        allocations: u64,
        side: Side,
    ) -> Result<(), String> {
        self.frames += calls.len();
        if self.frames > MOST_FRAMES {
            return Err(format!("the profile is too large: the limit is {MOST_FRAMES} frames"));
        }
        self.magnitude = self.magnitude.saturating_add(bytes.max(allocations));
        if self.magnitude > MOST_BYTES {
            return Err("the profile claims more memory than any machine has".to_owned());
        }
        if calls.is_empty() {
            calls.push(self.call(&Frame::default()));
        }
        let sign = if side == Side::Base { -1 } else { 1 };
        let amount = Amount { bytes: sign * bytes as i64, allocations: sign * allocations as i64 };
        *self.stacks.entry(calls).or_default() += amount;
        Ok(())
    }

    pub fn add_report(&mut self, stacks: &[HeapStack], side: Side) -> Result<(), String> {
        stacks.iter().try_for_each(|stack| {
            let calls = stack.frames.iter().map(|frame| self.call(frame)).collect();
            self.add(calls, stack.bytes, stack.allocations, side)
        })
    }

    pub fn total(&self) -> Amount {
        let mut total = Amount::default();
        self.stacks.values().for_each(|&amount| total += amount);
        total
    }

    /// What the amounts are, to head a list or a graph.
    pub fn subject(&self) -> &'static str {
        if self.is_growth { "Growth" } else { "Live heap" }
    }
}
