//! Puts interpreted calls among native frames, and folds the result by Lean's names.
//!
//! The unwinder folds by address, and to it every interpreted call looks the same.

use std::collections::HashMap;
use std::ops::Range;
use std::slice;

use serde::Serialize;

use super::calls::{Calls, Entry, frame_groups};
use super::interpreter::Function;
use crate::process::Address;
use crate::unwind::RawFrame;

/// The longest cycle of Lean calls that is folded, in rounds of the native cycle.
const LONGEST_PERIOD: usize = 48;
/// Fewer rounds than this read better written out.
const FEWEST_FOLDED: usize = 3;
/// How many frames are kept at each end of a recursion that does not repeat itself.
const KEPT_FRAMES: usize = 256;

/// One frame of the interleaved stack.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    /// The native frame with these addresses. `copy` marks a later round of a folded one.
    Native {
        pc: Address,
        sp: Address,
        repeat: u64,
        copy: bool,
    },
    Lean {
        #[serde(flatten)]
        function: Function,
        compiled: bool,
        repeat: u64,
    },
    LeftOut {
        calls: u64,
    },
}

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(super) struct Interleaved {
    pub steps: Vec<Step>,
    /// The places of the Lean frames are not proved.
    pub guess: bool,
    /// Calls through the interpreter that got no name.
    pub unnamed: u64,
}

pub(super) fn interleave(
    frames: &[RawFrame],
    calls: &Calls,
    read_name: &dyn Fn(u64) -> Option<Function>,
) -> Interleaved {
    let is_unplaced = calls.entries.iter().all(Option::is_none);
    let unnamed = if is_unplaced { calls.inner.len() as u64 } else { 0 };
    let interleaved = Interleaved { guess: calls.guess, unnamed, ..Interleaved::default() };
    let mut interleaver = Interleaver {
        frames,
        entries: &calls.entries,
        read_name,
        names: HashMap::new(),
        interleaved,
        written: 0,
    };
    let outer_sites =
        (calls.outer_from..frames.len()).filter(|&index| calls.entries[index].is_some());
    let outer_count: u64 = outer_sites.map(|index| frames[index].repeat).sum();
    let outer =
        calls.outer.len().checked_sub(outer_count as usize).map(|start| &calls.outer[start..]);
    let (mut inner, mut outer) = (&calls.inner[..], outer.unwrap_or_default());
    for group in frame_groups(frames) {
        if frames[group.start].skipped > 0 {
            inner = &[];
        }
        let names = if group.start < calls.outer_from { &mut inner } else { &mut outer };
        interleaver.group(group, names);
    }
    interleaver.interleaved
}

struct Interleaver<'a> {
    frames: &'a [RawFrame],
    entries: &'a [Option<Entry>],
    read_name: &'a dyn Fn(u64) -> Option<Function>,
    names: HashMap<u64, Option<Function>>,
    interleaved: Interleaved,
    /// How many of `frames` have been written at least once.
    written: usize,
}

impl Interleaver<'_> {
    /// Writes one native frame or recursion, and takes the names it needs from `names`.
    fn group(&mut self, cycle: Range<usize>, names: &mut &[u64]) {
        let rounds = self.frames[cycle.start].repeat;
        let width = self.entries[cycle.clone()].iter().flatten().count();
        if width == 0 {
            return self.run(cycle, &[], rounds);
        }
        let named_rounds = (names.len() / width).min(rounds as usize);
        let named;
        (named, *names) = names.split_at(named_rounds * width);
        let runs = fold(named, width);
        let frames_in = |run: &Run| run.cycle.len() / width * cycle.len();
        let head = within_budget(runs.iter().map(frames_in));
        let tail = runs.len() - within_budget(runs[head..].iter().rev().map(frames_in));
        for (index, run) in runs.iter().enumerate() {
            if !(head..tail).contains(&index) {
                self.run(cycle.clone(), run.cycle, run.repeat);
            } else if index == head {
                let calls = runs[head..tail].iter().map(|run| run.cycle.len() as u64 * run.repeat);
                self.interleaved.steps.push(Step::LeftOut { calls: calls.sum() });
            }
        }
        let unnamed_rounds = rounds - named_rounds as u64;
        if unnamed_rounds > 0 {
            *names = &[];
            self.interleaved.unnamed += unnamed_rounds * width as u64;
            self.run(cycle, &[], unnamed_rounds);
        }
    }

    /// Writes the native cycle as often as it takes to use up `names`, and at least once.
    fn run(&mut self, cycle: Range<usize>, names: &[u64], mut repeat: u64) {
        // Adjacent cycles with the same count would read as one, so one round is listed unfolded.
        if matches!(self.interleaved.steps.last(), Some(Step::Native { repeat: last, .. }) if repeat > 1 && *last == repeat)
        {
            self.run(cycle.clone(), names, 1);
            repeat -= 1;
        }
        let mut names = names.iter();
        self.round(cycle.clone(), &mut names, repeat);
        while names.len() > 0 {
            self.round(cycle.clone(), &mut names, repeat);
        }
    }

    fn round(&mut self, cycle: Range<usize>, names: &mut slice::Iter<'_, u64>, repeat: u64) {
        for index in cycle {
            if let Some(entry) = self.entries[index]
                && let Some(&address) = names.next()
            {
                let compiled = entry == Entry::Compiled;
                match self.names.entry(address).or_insert_with(|| (self.read_name)(address)).clone()
                {
                    Some(function) => {
                        self.interleaved.steps.push(Step::Lean { function, compiled, repeat })
                    }
                    None => self.interleaved.unnamed += repeat,
                }
            }
            let RawFrame { pc, sp, .. } = self.frames[index];
            self.interleaved.steps.push(Step::Native {
                pc,
                sp,
                repeat,
                copy: index < self.written,
            });
            self.written = self.written.max(index + 1);
        }
    }
}

/// How many of the leading `sizes` are kept, including the one that exceeds the budget.
fn within_budget(sizes: impl Iterator<Item = usize>) -> usize {
    let starts = sizes.scan(0, |total, size| Some(std::mem::replace(total, *total + size)));
    starts.take_while(|&start| start < KEPT_FRAMES).count()
}

#[derive(Debug, PartialEq)]
struct Run<'a> {
    cycle: &'a [u64],
    repeat: u64,
}

/// Splits `names` into repeated cycles, each a multiple of `width` long.
fn fold(mut names: &[u64], width: usize) -> Vec<Run<'_>> {
    let mut runs = Vec::new();
    while !names.is_empty() {
        let (mut length, mut repeat) = (width, 1);
        for period in (width..=names.len() / FEWEST_FOLDED).step_by(width).take(LONGEST_PERIOD) {
            // A longer cycle covers more only if it still repeats where the best so far ends.
            let end = length * repeat;
            if end >= period && names.get(end) != names.get(end - period) {
                continue;
            }
            let matching = names.iter().zip(&names[period..]).take_while(|(a, b)| a == b).count();
            let rounds = 1 + matching / period;
            if rounds >= FEWEST_FOLDED && rounds * period > end {
                (length, repeat) = (period, rounds);
            }
        }
        runs.push(Run { cycle: &names[..length], repeat: repeat as u64 });
        names = &names[length * repeat..];
    }
    runs
}

#[cfg(test)]
mod tests {
    use harness::Random;

    use super::super::name::{Name, Part};
    use super::*;
    use crate::unwind::FoundBy;

    #[test]
    fn a_mutual_recursion_folds_to_its_whole_cycle() {
        let names = [[1, 1, 1, 2].repeat(1000), vec![3]].concat();
        let expected = [Run { cycle: &[1, 1, 1, 2], repeat: 1000 }, Run { cycle: &[3], repeat: 1 }];
        assert_eq!(fold(&names, 1), expected);
    }

    #[test]
    fn folding_loses_nothing() {
        let mut random = Random(6);
        for _ in 0..2000 {
            let width = 1 + random.below(3);
            let names: Vec<_> =
                (0..width * random.below(60)).map(|_| random.word() % 5 / 4).collect();
            let runs = fold(&names, width);
            assert!(runs.iter().all(|run| run.cycle.len() % width == 0));
            let unfolded: Vec<_> =
                runs.iter().flat_map(|run| run.cycle.repeat(run.repeat as usize)).collect();
            assert_eq!(unfolded, names);
        }
    }

    #[test]
    fn a_recursion_without_a_cycle_keeps_both_ends_and_counts_the_rest() {
        let (pc, sp) = (Address(1), Address(2));
        let frame =
            RawFrame { pc, sp, fp: sp, found_by: FoundBy::UnwindTable, repeat: 9000, skipped: 0 };
        let calls = Calls {
            entries: vec![Some(Entry::Interpreted)],
            inner: (0..9000).collect(),
            outer: Vec::new(),
            outer_from: 1,
            guess: false,
        };
        let named =
            |number| Function { name: Name(vec![Part::Number(number)]), in_toolchain: false };
        let steps = interleave(&[frame], &calls, &|number| Some(named(number))).steps;
        let call = |number| Step::Lean { function: named(number), compiled: false, repeat: 1 };
        assert_eq!(steps[0], call(0));
        assert_eq!(steps[2 * KEPT_FRAMES], Step::LeftOut { calls: 9000 - 2 * KEPT_FRAMES as u64 });
        assert_eq!(steps[steps.len() - 2], call(8999));
    }
}
