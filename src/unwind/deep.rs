//! Counts the millions of frames of an overflowed stack without keeping them, or any register but pc,
//! sp and fp. Every return address is still read, so a count is never an estimate.

use std::rc::Rc;

use super::code::Rule;
use super::cursor::{Cursor, Pointers};
use super::row::Row;
use super::step::Stepper;
use super::{FoundBy, RawFrame};
use crate::process::{Address, Layout};

/// The rows of recent return addresses, one to a bucket. A hash map would cost more than the step.
pub(super) type RecentRows = Vec<Option<(Address, Rc<Row>)>>;
const BUCKETS: usize = 1024;

impl Stepper<'_, '_> {
    /// The row of each frame of `cycle`, if all have a fixed layout.
    pub fn rows_of(&self, cycle: &[RawFrame]) -> Option<Vec<(Address, Rc<Row>)>> {
        let row = |frame: &RawFrame| match frame.found_by {
            // On aarch64 a frame record does not give the sp that a table starts from.
            other if other != cycle[0].found_by => None,
            FoundBy::UnwindTable => self.fixed_row(frame.pc),
            FoundBy::FramePointer => Some(Row::of(self.code.arch, 0, Layout::FRAME_RECORD).into()),
            _ => None,
        };
        cycle.iter().map(|frame| Some((frame.pc, row(frame)?))).collect()
    }

    /// Moves `at` over at most `limit` whole rounds of `cycle`, and returns how many.
    ///
    /// Most rounds are copies of the one before, further up the stack. Comparing the words that were
    /// read for that one is several times quicker than unwinding them.
    pub fn skip_rounds(
        &mut self,
        at: &mut Cursor,
        cycle: &[(Address, Rc<Row>)],
        limit: u64,
    ) -> u64 {
        let needs_fp = cycle.iter().any(|(_, row)| row.layout().is_some_and(|it| it.from_fp));
        let (mut frame, mut rounds) = (Pointers::from(&at.frame), 0);
        let (mut pcs, mut fps, masks) = (Vec::new(), Vec::new(), self.code.masks);
        while rounds < limit
            && let Some(next) = cycle.iter().try_fold(frame, |frame, (pc, row)| {
                let (caller, layout) = (self.climb(frame, row)?, row.layout()?);
                pcs.push((caller.sp + layout.pc_at? as u64, caller.pc));
                fps.extend(
                    layout.fp_at.filter(|_| needs_fp).map(|at| (caller.sp + at as u64, caller.fp)),
                );
                (frame.pc == *pc).then_some(caller)
            })
        {
            let stride = next.sp - frame.sp;
            let repeats = next.pc == frame.pc && (!needs_fp || next.fp - frame.fp == stride);
            let is_copy = |round: &u64| {
                let shift = round.wrapping_mul(stride);
                let mut word = |place: Address| self.stack.word(place + shift);
                pcs.iter().all(|&(place, pc)| word(place).map(|it| masks.code(it)) == Some(pc))
                    && fps.iter().all(|&(place, fp)| {
                        word(place).map(|it| masks.data(it)) == Some(fp + shift)
                    })
            };
            let copies = if repeats { (1..limit - rounds).take_while(is_copy).count() } else { 0 };
            // The last copy is left to be unwound, which restores an fp that was not compared.
            let passed = copies.saturating_sub(1) as u64;
            let shift = passed.wrapping_mul(stride);
            frame = Pointers {
                pc: next.pc,
                sp: next.sp + shift,
                fp: next.fp + shift * u64::from(needs_fp),
            };
            rounds += 1 + passed;
            pcs.clear();
            fps.clear();
        }
        if rounds > 0 {
            *at = Cursor::bare(frame, at.frame.found_by);
        }
        rounds
    }

    /// Moves `at` over at most `limit` frames of fixed layout, in any order, and returns how many.
    pub fn skip_frames(&mut self, at: &mut Cursor, recent: &mut RecentRows, limit: u64) -> u64 {
        let (mut frame, mut count) = (Pointers::from(&at.frame), 0);
        recent.resize(BUCKETS, None);
        while count < limit {
            let bucket = &mut recent[(frame.pc.0 ^ (frame.pc.0 >> 10)) as usize % BUCKETS];
            if bucket.as_ref().is_none_or(|(pc, _)| *pc != frame.pc) {
                *bucket = self.fixed_row(frame.pc).map(|row| (frame.pc, row));
            }
            let Some(next) = bucket.as_ref().and_then(|(_, row)| self.climb(frame, row)) else {
                break;
            };
            (frame, count) = (next, count + 1);
        }
        if count > 0 {
            *at = Cursor::bare(frame, FoundBy::UnwindTable);
        }
        count
    }

    fn fixed_row(&self, return_address: Address) -> Option<Rc<Row>> {
        match self.code.rule_on_return(return_address) {
            Rule::Table(row) if row.layout().is_some() => Some(row),
            _ => None,
        }
    }

    /// `None` unless the caller is readable and further up the stack. A call of framehop would take
    /// several times as long.
    #[inline(always)]
    fn climb(&mut self, frame: Pointers, row: &Row) -> Option<Pointers> {
        let caller = row.evaluate(frame, &[], self.code.masks, &mut self.stack)?;
        (caller.sp > frame.sp && caller.pc.0 != 0).then_some(caller)
    }
}
