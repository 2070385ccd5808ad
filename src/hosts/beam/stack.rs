//! The calls on an Erlang stack, found as `process_info(Pid, current_stacktrace)` finds them.

use std::collections::HashMap;
use std::ops::Range;

use super::code::Code;
use super::words;
use crate::process::{Address, Memory};
use crate::report::Frame;

/// Of a stack too deep to read whole, this much of its outer end is read too, in words.
const OUTERMOST_WORDS: u64 = 512;
const LONGEST_CYCLE: usize = 16;
const MOST_FRAMES: usize = 256;

/// Innermost first, with each recursion listed once. Reads `limit` words, and the outer end.
pub(super) fn walk(
    code: &mut Code<'_>,
    memory: &dyn Memory,
    stack: Range<Address>,
    limit: u64,
) -> Vec<Frame> {
    let depth = (stack.end - stack.start) / 8;
    let mut part = |start, count| frames(code, &words::read_up_to(memory, start, count as usize));
    if depth <= limit + OUTERMOST_WORDS {
        return part(stack.start, depth);
    }
    let mut inner = part(stack.start, limit);
    let mut outer = part(stack.end - OUTERMOST_WORDS * 8, OUTERMOST_WORDS);
    if let Some(first) = outer.first_mut() {
        let skipped = depth - limit - OUTERMOST_WORDS;
        first.note = Some(format!("{skipped} words of the stack are left out above this frame"));
    }
    inner.append(&mut outer);
    inner
}

/// No term has two clear low bits, so such a word in loaded code is a return address.
fn frames(code: &mut Code<'_>, stack: &[u64]) -> Vec<Frame> {
    let mut known = HashMap::new();
    let mut calls = Vec::new();
    for &word in stack.iter().filter(|&word| word & 3 == 0) {
        let resolve = || code.caller(Address(word));
        if calls.last() == Some(&word) || known.entry(word).or_insert_with(resolve).is_some() {
            calls.push(word);
        }
    }
    let named = fold(&calls).into_iter().filter_map(|(call, repeat)| {
        Some(Frame { repeat, address: Some(Address(call)), ..known.get(&call)?.clone()? })
    });
    let mut frames: Vec<_> = named.collect();
    if let Some(extra @ 1..) = frames.len().checked_sub(MOST_FRAMES) {
        let cut = MOST_FRAMES * 3 / 4;
        frames.drain(cut..cut + extra);
        frames[cut].note = Some(format!("{extra} frames are left out above this one"));
    }
    frames
}

/// Each call with the number of times its cycle went round.
fn fold(mut calls: &[u64]) -> Vec<(u64, u64)> {
    let mut folded = Vec::new();
    while !calls.is_empty() {
        let rounds = |period| {
            let repeated = calls[period..].iter().zip(calls).take_while(|(a, b)| a == b).count();
            (period, 1 + repeated / period)
        };
        let cycles = (1..=LONGEST_CYCLE.min(calls.len() / 2)).rev().map(rounds);
        // Two rounds are often not a recursion, unless of one call: the VM merges those too.
        let cycles = cycles.filter(|&(period, rounds)| rounds > period.min(2));
        // The cycle that saves the most frames.
        let (period, rounds) =
            cycles.max_by_key(|(period, rounds)| period * (rounds - 1)).unwrap_or((1, 1));
        folded.extend(calls[..period].iter().map(|&call| (call, rounds as u64)));
        calls = &calls[period * rounds..];
    }
    folded
}

#[cfg(test)]
mod tests {
    use super::fold;

    #[test]
    fn a_recursion_is_listed_once() {
        assert_eq!(fold(&[1, 2, 2, 2, 2, 3]), [(1, 1), (2, 4), (3, 1)]);
        assert_eq!(fold(&[1, 2, 1, 2, 1, 2, 1, 3]), [(1, 3), (2, 3), (1, 1), (3, 1)]);
        assert_eq!(fold(&[1, 1, 2, 1, 1, 2]), [(1, 2), (2, 1), (1, 2), (2, 1)]);
    }
}
