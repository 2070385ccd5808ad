//! Callers that no table proves. A guess must follow a call instruction, and the tables of the
//! frames above it must give return addresses too.

use super::code::{Rule, Unwinder};
use super::cursor::{Cursor, Pointers};
use super::instructions::Call;
use super::step::{Stepper, Stop};
use super::{FoundBy, MachineCode, RawFrame};
use crate::process::{self, Address, Arch, Layout, Os};

/// How far above sp a scan looks.
const SCAN_BYTES: u64 = 64 << 10;
/// How many callers of a candidate are checked.
pub(super) const PROOF_DEPTH: usize = 8;
/// How many must hold when an odd frame further up has failed the full check.
const SHORT_PROOF_DEPTH: usize = 2;
/// How far into a function with no table a program counter is taken to be, at most.
const LONGEST_FUNCTION: u64 = 64 << 10;
/// How large a frame is searched for the call that made it, and how near that call must land.
const OWN_FRAME_BYTES: u64 = 8 << 10;
const OWN_CALL_REACH: u64 = 2 << 10;
/// How many code addresses in it are tried. Each costs reads of the process.
const OWN_CALL_TRIES: u32 = 24;
/// The smallest piece of a stack that is looked for beyond a gap, and the widest gap.
const PROBE_BYTES: u64 = 4096;
const WIDEST_GAP: u64 = 16 << 30;

impl Stepper<'_, '_> {
    pub fn guess_caller(&mut self, callee: &Cursor, stop: Stop) -> Result<Cursor, Stop> {
        let frame = &callee.frame;
        // On macOS every function that calls another keeps a frame record, and the first is zeros.
        if self.code.os == Os::MacOs
            && !frame.is_interrupted()
            && self.is_last_frame_record(frame.fp)
        {
            return Err(Stop::Outermost);
        }
        if stop == Stop::NoTable && self.code.is_in_first_call(frame) {
            return Err(Stop::Outermost);
        }
        let lacks_table = matches!(stop, Stop::NoTable | Stop::NotCode);
        let nearby = match stop {
            _ if lacks_table => self
                .as_leaf(callee)
                .or_else(|| self.by_call_or_record(frame))
                .or_else(|| self.with_short_proof(|this| this.by_call_or_record(frame))),
            _ if frame.fp.0 == 0 => self.without_frame_pointer(frame),
            _ => self.by_frame_pointer(frame),
        };
        let scan =
            |this: &mut Self| this.by_scan(frame.sp, SCAN_BYTES, frame.fp, &mut |_| Some(true));
        nearby
            .or_else(|| scan(self))
            .or_else(|| self.past_gap(frame))
            .or_else(|| lacks_table.then(|| self.with_short_proof(scan))?)
            .ok_or_else(|| match stop {
                // The ABIs mark a thread's first frame so, and musl's have no table.
                Stop::NoTable
                    if frame.fp.0 == 0
                        && !frame.is_interrupted()
                        && self.code.may_be_unmarked_start(frame) =>
                {
                    Stop::Outermost
                }
                _ => stop,
            })
    }

    fn with_short_proof(
        &mut self,
        guess: impl FnOnce(&mut Self) -> Option<Cursor>,
    ) -> Option<Cursor> {
        self.proof_depth = SHORT_PROOF_DEPTH;
        let caller = guess(self);
        self.proof_depth = PROOF_DEPTH;
        caller
    }

    fn by_call_or_record(&mut self, frame: &RawFrame) -> Option<Cursor> {
        let by_record = self.by_frame_pointer(frame);
        let size = if by_record.is_some() { frame.fp - frame.sp } else { u64::MAX };
        self.by_own_call(frame, size.min(OWN_FRAME_BYTES)).or(by_record)
    }

    fn is_last_frame_record(&mut self, fp: Address) -> bool {
        fp.0 == 0 || [fp, fp + 8].into_iter().all(|place| self.stack.word(place) == Some(0))
    }

    fn as_leaf(&mut self, callee: &Cursor) -> Option<Cursor> {
        let mut caller = self.as_if_just_called(callee, FoundBy::Scan)?;
        let (pc, return_address) = (callee.frame.pc, caller.frame.pc);
        if self.code.arch == Arch::Aarch64 {
            // The link register outlives its use: it may be saved already, or be from a call since.
            let saved = self.stack.word(callee.frame.fp + 8).map(|word| self.code.masks.code(word));
            let from_elsewhere = match self.code.call_returning_to(return_address) {
                Some(Call::To(target)) if pc - target < LONGEST_FUNCTION => {
                    !(target..=pc).contains(&return_address)
                }
                // One from a call since would be in this very function.
                _ if self.code.os == Os::MacOs
                    && pc.0.abs_diff(return_address.0) > LONGEST_FUNCTION =>
                {
                    true
                }
                _ => !matches!(self.code.rule_on_return(return_address), Rule::Unknown),
            };
            if saved == Some(return_address) || !from_elsewhere {
                return None;
            }
        }
        let target = MachineCode { arch: self.code.arch, memory: self.code }.callee(&caller.frame);
        if is_own_call(self.code, &callee.frame, target) {
            caller.frame.found_by = FoundBy::OwnCall;
        }
        self.has_plausible_callers(&caller).then_some(caller)
    }

    fn by_frame_pointer(&mut self, frame: &RawFrame) -> Option<Cursor> {
        let sp_is_wild = self.stack.word(frame.sp).is_none();
        if !frame.fp.0.is_multiple_of(8) || (frame.fp < frame.sp && !sp_is_wild) {
            return None;
        }
        let (pc, fp) = (self.stack.word(frame.fp + 8)?, self.stack.word(frame.fp)?);
        let caller = Pointers { pc: Address(pc), sp: frame.fp + 16, fp: Address(fp) };
        self.candidate(self.code.masks.strip(caller), FoundBy::FramePointer)
    }

    /// The return from a call that went to where `frame` is running. A function that keeps no frame
    /// record, as musl's keep none, leaves fp pointing past its caller.
    fn by_own_call(&mut self, frame: &RawFrame, size: u64) -> Option<Cursor> {
        let code = self.code;
        process::module_at(code.modules, frame.pc)?;
        let mut caller = self.by_call_to(frame, size, |target| is_own_call(code, frame, target))?;
        caller.frame.found_by = FoundBy::OwnCall;
        Some(caller)
    }

    /// Of a thread that was read without being woken, only pc and sp are known, and a table may need
    /// fp. Stale return addresses lie in the frame, so calls to other functions are passed over.
    fn without_frame_pointer(&mut self, frame: &RawFrame) -> Option<Cursor> {
        let code = self.code;
        self.by_call_to(frame, OWN_FRAME_BYTES, |target| {
            target.is_none_or(|target| code.is_in_function(frame, target))
        })
    }

    /// Scans `size` bytes for the return from a call whose target, `None` if indirect, `is_wanted`.
    fn by_call_to(
        &mut self,
        frame: &RawFrame,
        size: u64,
        is_wanted: impl Fn(Option<Address>) -> bool,
    ) -> Option<Cursor> {
        let calls = MachineCode { arch: self.code.arch, memory: self.code };
        let mut tries = OWN_CALL_TRIES;
        self.by_scan(frame.sp, size, frame.fp, &mut |pc| {
            tries = tries.checked_sub(1)?;
            Some(is_wanted(calls.callee(&RawFrame { pc, found_by: FoundBy::Scan, ..*frame })))
        })
    }

    /// The first plausible return address that `is_wanted`, in `size` bytes of stack. An answer of
    /// `None` ends the search.
    #[inline(never)]
    fn by_scan(
        &mut self,
        from: Address,
        size: u64,
        fp: Address,
        is_wanted: &mut dyn FnMut(Address) -> Option<bool>,
    ) -> Option<Cursor> {
        let from = Address(from.0 & !7);
        let slots = (0..size).step_by(8).map(|offset| from + offset);
        // After an overflow, sp is in the guard page below the stack.
        let end = self.stack_end(from).unwrap_or(Address(u64::MAX));
        let mut below = None;
        for slot in slots.take_while(|&slot| slot < end) {
            self.work += u64::from(slot.0.is_multiple_of(64));
            let word = match (self.stack.word(slot), below) {
                (Some(word), _) => word,
                (None, None) if slot - from < PROBE_BYTES => continue,
                (None, _) => break,
            };
            // The callee either pushed the caller's fp next to the return address, or left it alone.
            let pushed = below.replace(word).map(|word| self.code.masks.data(word));
            let pc = self.code.masks.code(word);
            if !self.code.is_executable(pc) {
                continue;
            }
            if !is_wanted(pc)? {
                self.work += 2;
                continue;
            }
            let pushed = pushed.filter(|&pushed| pushed > slot).unwrap_or(fp);
            let kept_first = self.code.arch == Arch::X86_64 && fp > slot;
            for fp in if kept_first { [fp, pushed] } else { [pushed, fp] } {
                if let Some(caller) =
                    self.candidate(Pointers { pc, sp: slot + 8, fp }, FoundBy::Scan)
                {
                    return Some(caller);
                }
            }
        }
        None
    }

    /// A dump holds only the two ends of a long stack. This finds a frame in the outer one.
    fn past_gap(&mut self, frame: &RawFrame) -> Option<Cursor> {
        let length = (self.stack_end(frame.sp)? - frame.sp).min(WIDEST_GAP);
        let memory = self.code.memory;
        let held = |address: &Address| memory.read_u64(*address).is_some();
        let start = Address(frame.sp.0 & !7);
        let mut probes = (0..length).step_by(PROBE_BYTES as usize).map(|offset| start + offset);
        // Only a gap that the scan ran into explains why the walk stopped.
        probes.by_ref().take((SCAN_BYTES / PROBE_BYTES) as usize).find(|probe| !held(probe))?;
        self.work += length / PROBE_BYTES / 4;
        let inside = probes.find(held)?;
        let piece = (0..PROBE_BYTES / 8).rev().map(|back| inside - 8 * back).find(held)?;
        self.resume_at(piece, frame)
    }

    /// A frame in the outermost `bytes` of a stack that is too long to walk.
    pub fn near_outer_end(&mut self, frame: &RawFrame, bytes: u64) -> Option<Cursor> {
        let start = self.stack_end(frame.sp)? - bytes;
        self.resume_at(start.max(frame.sp), frame)
    }

    fn resume_at(&mut self, start: Address, frame: &RawFrame) -> Option<Cursor> {
        let mut caller = self.by_scan(start, SCAN_BYTES, Address(0), &mut |_| Some(true))?;
        caller.frame.found_by = FoundBy::PastGap { bytes: caller.frame.sp - frame.sp };
        Some(caller)
    }

    /// The end of the stack that `sp` is in, or has just run off.
    #[inline(never)]
    fn stack_end(&self, sp: Address) -> Option<Address> {
        let mut mappings = [sp, sp + PROBE_BYTES, sp + SCAN_BYTES]
            .into_iter()
            .filter_map(|address| process::mapping_at(self.code.mappings, address));
        mappings.find(|mapping| mapping.writable).map(|mapping| mapping.range.end)
    }

    /// The frame `found`, if it is plausible. Its sp is just above where its pc was read.
    fn candidate(&mut self, found: Pointers, by: FoundBy) -> Option<Cursor> {
        self.work += 1;
        if !self.code.is_return_address(found.pc) {
            return None;
        }
        let caller = self.above_record(found, by);
        self.has_plausible_callers(&caller).then_some(caller)
    }

    /// The frame `found`, with its sp raised to where it really is.
    ///
    /// An aarch64 frame record can lie anywhere in its frame, so it does not give the caller's sp. The
    /// caller's own record does, with its table.
    pub fn above_record(&self, mut found: Pointers, by: FoundBy) -> Cursor {
        if self.code.arch == Arch::Aarch64
            && let Rule::Table(row) = self.code.rule_on_return(found.pc)
            && let Some(Layout { from_fp: false, size, fp_at: Some(fp_at), .. }) = row.layout()
            && found.fp >= found.sp
        {
            found.sp = found.sp.max(found.fp - fp_at as u64 - size as u64);
        }
        Cursor::bare(found, by)
    }

    /// Whether the tables, followed from `start`, give only return addresses for as long as they last.
    fn has_plausible_callers(&mut self, start: &Cursor) -> bool {
        let mut at = start.clone();
        for depth in 0..self.proof_depth {
            match self.proved_caller(&at) {
                // A stale signal frame, partly overwritten, leads to no code.
                Ok(caller)
                    if caller.frame.is_interrupted()
                        && !self.code.is_executable(caller.frame.pc) =>
                {
                    return self.proved_caller(&caller).is_ok();
                }
                Ok(caller) if caller.frame.found_by != FoundBy::UnwindTable => return true,
                Ok(caller) if self.code.is_return_address(caller.frame.pc) => at = caller,
                Err(Stop::Outermost | Stop::NoTable) => return true,
                // A dump's piece of the stack may end here.
                Err(Stop::Unreadable) => return depth > 1,
                Ok(_) | Err(_) => return false,
            }
        }
        true
    }
}

/// Whether a call to `target` can be the one that made `frame`, which has no table.
fn is_own_call(code: &Unwinder<'_>, frame: &RawFrame, target: Option<Address>) -> bool {
    target.is_some_and(|target| {
        target.0.abs_diff(frame.pc.0) < OWN_CALL_REACH
            && matches!(code.rule_on_return(target + 1), Rule::Unknown)
    })
}
