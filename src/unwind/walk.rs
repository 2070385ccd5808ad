//! A thread's frames one after another, with no loop and a bound on the work.

use std::rc::Rc;
use std::time::Instant;

use super::code::Unwinder;
use super::cursor::Cursor;
use super::deep::RecentRows;
use super::guess::PROOF_DEPTH;
use super::row::Row;
use super::step::{Stepper, Stop};
use super::window::Window;
use super::{Bridge, FoundBy, RawFrame};
use crate::process::{self, Address, Registers};

/// The work allowed for one thread, in ordinary steps. Frames that `deep` skips are free, since
/// each climbs readable memory.
const MOST_WORK: u64 = 1 << 20;
const OUTER_END_WORK: u64 = 1 << 17;
/// Interpreting this much of a table costs as much as one step.
const TABLE_BYTES_PER_STEP: u64 = 32;
/// Signals, coroutines and JITs move to other stacks, which may lie lower.
const MOST_DESCENTS: usize = 256;

/// The clock is read after this much work, or this many skipped frames.
const WORK_BETWEEN_CLOCKS: u64 = 256;
const SKIPS_BETWEEN_CLOCKS: u64 = 1 << 16;
/// How much of a stack's outer end is walked when the middle is given up: enough for a thread's local storage and
/// the frames that led into a recursion. Less if the time is up.
const OUTER_END_BYTES: u64 = 256 << 10;
const LATE_OUTER_END_BYTES: u64 = 32 << 10;
const LATE_OUTER_END_WORK: u64 = 1 << 13;

pub(super) const OUT_OF_TIME: &str =
    "there was no time to walk all of it, so counts are lower bounds; see LASTGASP_DEADLINE";

/// A place in a walk, to which it can be taken back.
#[derive(Clone)]
pub(super) struct Position {
    /// The frame to be given next, or why there is none and the frame that had no caller.
    next: Result<Cursor, (Stop, RawFrame)>,
    /// The pc and sp after each step that did not go up the stack. A repeated one is a loop.
    descents: Vec<(Address, Address)>,
    work: u64,
    /// Set if the work or the time ran out, and the walk went on near the outer end.
    gave_up_middle: Option<Stop>,
    /// Whether a frame given so far was a guess.
    pub guessed: bool,
}

pub(super) struct Walk<'w, 'a> {
    pub stepper: Stepper<'w, 'a>,
    pub position: Position,
    recent: RecentRows,
    deadline: Option<Instant>,
    is_late: bool,
}

impl<'w, 'a> Walk<'w, 'a> {
    pub fn new(
        code: &'w Unwinder<'a>,
        registers: &Registers,
        bridge: Option<&'w dyn Bridge>,
        deadline: Option<Instant>,
    ) -> Self {
        let first = Cursor::interrupted(registers, code.masks, FoundBy::Registers);
        Self {
            stepper: Stepper {
                code,
                stack: Window::new(code.memory),
                bridge,
                work: 0,
                proof_depth: PROOF_DEPTH,
            },
            position: Position {
                next: Ok(first),
                descents: Vec::new(),
                work: 0,
                gave_up_middle: None,
                guessed: false,
            },
            recent: Vec::new(),
            deadline,
            is_late: false,
        }
    }

    /// This walk, giving no more frames.
    pub fn stopped(mut self) -> Self {
        self.position.next = self.position.next.and_then(|at| Err((Stop::OutOfTime, at.frame)));
        self
    }

    fn read_clock(&mut self) {
        self.is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
    }

    pub fn has_ended(&self) -> bool {
        self.position.next.is_err()
    }

    /// Passes over whole rounds of a cycle, and returns how many.
    pub fn skip_rounds(&mut self, cycle: &[(Address, Rc<Row>)]) -> u64 {
        self.read_clock();
        let Ok(cursor) = &mut self.position.next else { return 0 };
        self.stepper.skip_rounds(cursor, cycle, SKIPS_BETWEEN_CLOCKS / cycle.len() as u64)
    }

    /// Passes over `limit` frames or all that are left, and returns how many.
    pub fn skip_frames(&mut self, limit: u64) -> u64 {
        self.read_clock();
        let mut count = 0;
        while count < limit && self.next().is_some() {
            count += 1;
            if let Ok(cursor) = &mut self.position.next
                && cursor.frame.found_by == FoundBy::UnwindTable
            {
                count += self.stepper.skip_frames(cursor, &mut self.recent, limit - count);
            }
        }
        count
    }

    /// Why the walk ended before the thread's first frame.
    pub fn cut_short(&self) -> Option<String> {
        let &(stop, frame) = self.position.next.as_ref().err()?;
        let RawFrame { pc, sp, .. } = frame;
        let code = self.stepper.code;
        let place = match process::module_at(code.modules, frame.code_address()) {
            Some(module) => format!("{}+{:#x}", module.name(), pc - module.base),
            None => pc.to_string(),
        };
        Some(match stop {
            _ if self.position.gave_up_middle == Some(Stop::OutOfTime) => OUT_OF_TIME.into(),
            Stop::OutOfTime => OUT_OF_TIME.into(),
            Stop::Outermost => return None,
            Stop::NoTable => format!("no unwind table covers {place}"),
            Stop::NotCode => format!("{place} is not in any code"),
            Stop::Unreadable if code.memory.read_u64(sp).is_none() => {
                format!("the stack at {sp} cannot be read")
            }
            Stop::Unreadable => format!("the return address of {place} cannot be read"),
            Stop::NullReturn => format!("the return address of {place} is zero"),
            Stop::Loop => format!("the callers of {place} go round in a loop"),
            Stop::TooLong => "it is too deep to walk to its end, so counts are lower bounds".into(),
        })
    }
}

impl Iterator for Walk<'_, '_> {
    type Item = RawFrame;

    fn next(&mut self) -> Option<RawFrame> {
        let Position { next, descents, work, gave_up_middle, guessed } = &mut self.position;
        let callee = next.as_ref().ok()?;
        let frame = callee.frame;
        *guessed |= frame.found_by.is_guess();
        let table_bytes = self.stepper.code.table_bytes_read();
        let work_before = *work;
        let caller = match *gave_up_middle {
            Some(stop) if *work >= MOST_WORK => Err(stop),
            None if self.is_late || *work >= MOST_WORK => {
                let (stop, bytes, allowed) = match self.is_late {
                    true => (Stop::OutOfTime, LATE_OUTER_END_BYTES, LATE_OUTER_END_WORK),
                    false => (Stop::TooLong, OUTER_END_BYTES, OUTER_END_WORK),
                };
                (*gave_up_middle, *work) = (Some(stop), MOST_WORK - allowed);
                self.stepper.near_outer_end(&frame, bytes).ok_or(stop)
            }
            _ => self.stepper.caller(callee),
        };
        *work += std::mem::take(&mut self.stepper.work);
        *work += (self.stepper.code.table_bytes_read() - table_bytes) / TABLE_BYTES_PER_STEP;
        let caller = caller.and_then(|caller| {
            let place = (caller.frame.pc, caller.frame.sp);
            // A leaf on aarch64 shares its caller's sp.
            let is_leaf = frame.is_interrupted() && !caller.frame.is_interrupted();
            if caller.frame.sp < frame.sp || (caller.frame.sp == frame.sp && !is_leaf) {
                let stuck = place == (frame.pc, frame.sp) || descents.contains(&place);
                if stuck || descents.len() == MOST_DESCENTS {
                    return Err(Stop::Loop);
                }
                descents.push(place);
            }
            Ok(caller)
        });
        *next = caller.map_err(|stop| (stop, frame));
        if *work / WORK_BETWEEN_CLOCKS != work_before / WORK_BETWEEN_CLOCKS {
            self.read_clock();
        }
        Some(frame)
    }
}
