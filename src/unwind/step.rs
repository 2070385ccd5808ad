//! From one frame to its caller, by the most trustworthy method that works.

use super::code::{Rule, Unwinder};
use super::cursor::{Cursor, Slot};
use super::row::Row;
use super::window::Window;
use super::{Bridge, FoundBy, RawFrame, signal_linux, signal_macos};
use crate::process::{self, Address, Arch, Numbers, Os, Registers};

/// Why a frame has no caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stop {
    Outermost,
    NoTable,
    NotCode,
    Unreadable,
    NullReturn,
    Loop,
    TooLong,
    OutOfTime,
}

pub(super) struct Stepper<'w, 'a> {
    pub code: &'w Unwinder<'a>,
    pub stack: Window<'a>,
    pub bridge: Option<&'w dyn Bridge>,
    /// Roughly, in ordinary steps.
    pub work: u64,
    /// How many callers of a guess are checked.
    pub proof_depth: usize,
}

impl Unwinder<'_> {
    /// The value that a callee-saved register, by its DWARF number, has in one of the innermost frames.
    pub fn register_in(&self, frame: &RawFrame, top: &Registers, number: usize) -> Option<u64> {
        const DEEPEST: usize = 32;
        let stack = Window::new(self.memory);
        let mut stepper = Stepper { code: self, stack, bridge: None, work: 0, proof_depth: 0 };
        let first = Cursor::interrupted(top, self.masks, FoundBy::Registers);
        let mut cursors =
            std::iter::successors(Some(first), |it| stepper.proved_caller(it).ok()).take(DEEPEST);
        let found = cursors.find(|it| (it.frame.pc, it.frame.sp) == (frame.pc, frame.sp))?;
        found.slots.get(number)?.value(&mut stepper.stack)
    }
}

impl Stepper<'_, '_> {
    pub fn caller(&mut self, callee: &Cursor) -> Result<Cursor, Stop> {
        self.proved_caller(callee).or_else(|stop| match stop {
            Stop::Outermost => Err(stop),
            _ => self.guess_caller(callee, stop),
        })
    }

    pub fn proved_caller(&mut self, callee: &Cursor) -> Result<Cursor, Stop> {
        self.work += 1;
        let frame = &callee.frame;
        let Unwinder { os, arch, modules, masks, .. } = *self.code;
        if os == Os::MacOs
            && let Some((context, registers)) =
                signal_macos::interrupted(arch, frame, modules, &mut self.stack)
        {
            return Ok(Cursor::interrupted(&registers, masks, FoundBy::SignalFrame { context }));
        }
        match self.code.rule(frame) {
            Rule::Table(row) => self.by_table(&row, callee),
            Rule::SignalReturn => self.by_signal_frame(frame),
            Rule::Unknown => {
                if let Some(caller) = self.after_bad_call(callee).or_else(|| self.by_bridge(frame))
                {
                    Ok(caller)
                } else if self.code.is_executable(frame.pc)
                    && signal_linux::is_frame_at(self.code.arch, frame.sp, &mut self.stack)
                {
                    self.by_signal_frame(frame)
                } else if self.code.is_executable(frame.code_address()) {
                    Err(Stop::NoTable)
                } else {
                    Err(Stop::NotCode)
                }
            }
        }
    }

    fn by_table(&mut self, row: &Row, callee: &Cursor) -> Result<Cursor, Stop> {
        /// What a row that framehop does not take can cost, in ordinary steps.
        const UNUSUAL_ROW: u64 = 4;
        let masks = self.code.masks;
        let caller = row.caller(callee, masks, &mut self.stack);
        self.work += if row.framehop.is_some() { 0 } else { UNUSUAL_ROW };
        // A runtime may bring its own trampoline, known only by the mark on its table.
        if row.is_signal_trampoline
            && let Ok(interrupted) = self.by_signal_frame(&callee.frame)
            && caller.is_some_and(|caller| caller.pc == interrupted.frame.pc)
        {
            return Ok(interrupted);
        }
        if row.is_outermost() {
            return Err(Stop::Outermost);
        }
        let caller = row.complete(caller.ok_or(Stop::Unreadable)?, callee, masks, &mut self.stack);
        match (caller.frame.pc.0, caller.frame.fp.0) {
            // Compact unwind info has no mark for a first function, so its frame record is zeros.
            (0, 0) if self.code.os == Os::MacOs => Err(Stop::Outermost),
            // A program's own `_start` may not be marked as the first, and `argc` is above it.
            (..0x1_0000, _) if self.code.is_in_entry_point(&callee.frame) => Err(Stop::Outermost),
            (0, _) => Err(Stop::NullReturn),
            _ => Ok(caller),
        }
    }

    fn by_signal_frame(&mut self, trampoline: &RawFrame) -> Result<Cursor, Stop> {
        let context = signal_linux::context_at(self.code.arch, trampoline.sp);
        let registers = signal_linux::registers(self.code.arch, context, &mut self.stack);
        let found_by = FoundBy::SignalFrame { context };
        Ok(Cursor::interrupted(&registers.ok_or(Stop::Unreadable)?, self.code.masks, found_by))
    }

    fn by_bridge(&self, frame: &RawFrame) -> Option<Cursor> {
        if process::module_at(self.code.modules, frame.pc).is_some() {
            return None;
        }
        let caller = self.bridge?.caller(frame, self.code.memory)?;
        Some(self.above_record((&caller).into(), caller.found_by))
    }

    /// No instruction has run at an address that holds no code, so the return address is still in place.
    fn after_bad_call(&mut self, callee: &Cursor) -> Option<Cursor> {
        /// Never mapped, so bad even where there is no memory map to say so.
        const NEAR_NULL: Address = Address(0x1_0000);
        let pc = callee.frame.pc;
        let proved = pc < NEAR_NULL || !self.code.mappings.is_empty();
        if !proved || self.code.is_executable(pc) {
            return None;
        }
        self.as_if_just_called(callee, FoundBy::BadCall)
    }

    /// The caller of an interrupted function that has not touched the stack.
    pub fn as_if_just_called(&mut self, callee: &Cursor, found_by: FoundBy) -> Option<Cursor> {
        let frame = &callee.frame;
        if !frame.is_interrupted() {
            return None;
        }
        let link = usize::from(Numbers::of(self.code.arch).return_address);
        let (pc, sp) = match self.code.arch {
            Arch::X86_64 => (Slot::SavedAt(frame.sp), frame.sp + 8),
            Arch::Aarch64 => (callee.slots[link], frame.sp),
        };
        let pc = self.code.masks.code(pc.value(&mut self.stack)?);
        let mut caller = Cursor { frame: RawFrame { pc, sp, found_by, ..*frame }, ..*callee };
        caller.slots[link] = Slot::Unknown;
        self.code.is_return_address(pc).then_some(caller)
    }
}
