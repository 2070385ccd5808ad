//! Shortens a stack: a recursion becomes one cycle and a count, and of what is still too long only
//! the two ends are kept.

use std::mem::discriminant;

use super::walk::Walk;
use super::{FoundBy, RawFrame, Stack};

const LONGEST_CYCLE: usize = 128;
/// Two rounds are often not a recursion, and a host may give them different names.
const FEWEST_ROUNDS: usize = 3;
const LOOKAHEAD: usize = LONGEST_CYCLE * (FEWEST_ROUNDS + 1);
/// How many frames are kept at the inner and the outer end, after folding. Lean is some 250
/// frames deep when it enters a tactic, and each one nested in that adds some 80.
const INNER_FRAMES: usize = 384;
const OUTER_FRAMES: usize = 1024;
/// The middle is counted in stretches of this many frames. The last two are walked again, and a
/// stack that has no more is kept whole.
const STRETCH: u64 = 2048;

pub(super) fn stack(walk: Walk) -> Stack {
    let mut folder = Folder { walk, ahead: Vec::new(), frames: Vec::new() };
    folder.fold_until(INNER_FRAMES);
    let mut frames = std::mem::take(&mut folder.frames);
    let (mut skipped, mut guessed) = folder.skip_middle();
    folder.fold_until(usize::MAX);

    let outer = &mut folder.frames;
    let mut cut = if skipped > 0 { outer.len().saturating_sub(OUTER_FRAMES) } else { 0 };
    while cut > 0 && outer[cut].repeat > 1 && outer[cut - 1].repeat == outer[cut].repeat {
        cut -= 1;
    }
    for frame in outer.drain(..cut) {
        skipped += frame.repeat;
        guessed |= frame.found_by.is_guess();
    }
    if let Some(first) = outer.first_mut() {
        first.skipped = skipped;
        // What follows a guess is a guess, even when the guess itself is left out.
        if guessed && !first.found_by.is_guess() {
            first.found_by = FoundBy::Scan;
        }
    }
    frames.append(outer);
    Stack { frames, cut_short: folder.walk.cut_short() }
}

/// Folds frames that were all walked already.
pub(super) fn frames(walk: Walk, frames: &[RawFrame]) -> Vec<RawFrame> {
    let mut folder = Folder { walk: walk.stopped(), ahead: frames.to_vec(), frames: Vec::new() };
    folder.fold_until(usize::MAX);
    folder.frames
}

struct Folder<'w, 'a> {
    walk: Walk<'w, 'a>,
    /// Walked, and not yet folded.
    ahead: Vec<RawFrame>,
    frames: Vec<RawFrame>,
}

impl Folder<'_, '_> {
    fn look_ahead(&mut self, count: usize) {
        let wanted = count.saturating_sub(self.ahead.len());
        self.ahead.extend(self.walk.by_ref().take(wanted));
    }

    fn fold_until(&mut self, limit: usize) {
        while self.frames.len() < limit {
            self.look_ahead(LOOKAHEAD);
            match cycle_length(&self.ahead) {
                Some(length) => self.fold(length),
                None if self.ahead.is_empty() => break,
                None => self.frames.push(self.ahead.remove(0)),
            }
        }
    }

    fn fold(&mut self, length: usize) {
        let mut cycle: Vec<_> = self.ahead.drain(..length).collect();
        let second_round = self.ahead[..length].to_vec();
        let rows = self.walk.stepper.rows_of(&cycle);
        let mut repeat = 1;
        while self.ahead.len() >= length && common_length(&self.ahead, &cycle) == length {
            self.ahead.drain(..length);
            repeat += 1;
            if self.ahead.is_empty()
                && let Some(rows) = &rows
            {
                repeat += self.walk.skip_rounds(rows);
            }
            self.look_ahead(length);
        }
        // Adjacent cycles with the same count would read as one, so one round is listed unfolded.
        if self.frames.last().is_some_and(|last| last.repeat == repeat) {
            self.frames.append(&mut cycle);
            (cycle, repeat) = (second_round, repeat - 1);
        }
        self.frames.extend(cycle.into_iter().map(|frame| RawFrame { repeat, ..frame }));
    }

    /// Leaves the walk near its end. Returns how many frames that passed over, and whether any
    /// frame so far was a guess.
    fn skip_middle(&mut self) -> (u64, bool) {
        let mut older = (0, self.walk.position.clone());
        let mut newer = older.clone();
        let mut count = 0;
        while !self.walk.has_ended() {
            older = std::mem::replace(&mut newer, (count, self.walk.position.clone()));
            count += self.walk.skip_frames(STRETCH);
        }
        let (passed, position) = older;
        let guessed = position.guessed;
        self.walk.position = position;
        match passed {
            0 => (0, false),
            _ => (passed + self.ahead.drain(..).len() as u64, guessed),
        }
    }
}

/// The length of the cycle at the start of `frames` that covers most of them.
fn cycle_length(frames: &[RawFrame]) -> Option<usize> {
    let lengths = 1..=LONGEST_CYCLE.min(frames.len() / FEWEST_ROUNDS);
    let covers = lengths.map(|length| (length, length + common_length(frames, &frames[length..])));
    let cycles = covers.filter(|&(length, covered)| covered >= length * FEWEST_ROUNDS);
    // Of equals, `max_by_key` takes the last, which is then the shortest.
    cycles.rev().max_by_key(|&(_, covered)| covered).map(|(length, _)| length)
}

fn common_length(left: &[RawFrame], right: &[RawFrame]) -> usize {
    let same = |(left, right): &(&RawFrame, &RawFrame)| {
        left.pc == right.pc && discriminant(&left.found_by) == discriminant(&right.found_by)
    };
    left.iter().zip(right).take_while(same).count()
}
