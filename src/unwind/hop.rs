//! The simplest kind of table row, in a form quick enough for the tens of millions of frames of an
//! overflowed stack. Every return address is still read, so a count is never an estimate.

use super::RawFrame;
use super::cursor::Masks;
use super::window::Window;
use crate::process::{Address, Arch};

/// The three registers that an ordinary frame needs.
#[derive(Clone, Copy)]
pub(super) struct Core {
    pub pc: Address,
    pub sp: Address,
    pub fp: Address,
}

impl From<&RawFrame> for Core {
    fn from(frame: &RawFrame) -> Self {
        Self { pc: frame.pc, sp: frame.sp, fp: frame.fp }
    }
}

/// The caller's sp is a fixed way above sp or fp, and its pc and fp are saved a fixed way from that.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    pub from_fp: bool,
    pub size: i32,
    pub pc_at: i32,
    pub fp_at: Option<i32>,
}

impl Hop {
    /// Over a frame record: the caller's fp, then its pc, at fp.
    pub const FRAME_POINTER: Self = Self { from_fp: true, size: 16, pc_at: -8, fp_at: Some(-16) };

    /// `None` unless the caller is readable and further up the stack.
    #[inline(always)]
    pub fn caller(self, frame: Core, masks: Masks, stack: &mut Window) -> Option<Core> {
        let sp = if self.from_fp { frame.fp } else { frame.sp } + self.size as u64;
        if sp <= frame.sp {
            return None;
        }
        let pc = masks.code(stack.word(sp + self.pc_at as u64)?);
        let fp = match self.fp_at {
            Some(offset) => masks.data(stack.word(sp + offset as u64)?),
            None => frame.fp,
        };
        (pc.0 != 0).then_some(Core { pc, sp, fp })
    }

    /// Whether this is one of framehop's cached rules, whose offsets are 16-bit counts of words.
    pub fn fits_framehop(self, arch: Arch) -> bool {
        let fits = |offset: i32| offset % 8 == 0 && offset.unsigned_abs() < 1 << 17;
        let shape = match (arch, self.from_fp) {
            (Arch::X86_64, false) => self.pc_at == -8,
            (Arch::X86_64, true) => (self.size, self.pc_at, self.fp_at) == (16, -8, Some(-16)),
            (Arch::Aarch64, false) => self.size % 16 == 0,
            (Arch::Aarch64, true) => self.fp_at.is_some(),
        };
        shape && self.size > 0 && fits(self.size) && fits(self.pc_at) && self.fp_at.is_none_or(fits)
    }
}

/// Moves `frame` over at most `limit` whole rounds of `cycle`, and returns how many.
pub(super) fn over_rounds(
    frame: &mut Core,
    cycle: &[(Address, Hop)],
    limit: u64,
    masks: Masks,
    stack: &mut Window,
) -> u64 {
    let (mut at, mut rounds) = (*frame, 0);
    while rounds < limit
        && let Some(next) =
            cycle.iter().try_fold(
                at,
                |at, &(pc, hop)| {
                    if at.pc == pc { hop.caller(at, masks, stack) } else { None }
                },
            )
    {
        at = next;
        rounds += 1;
    }
    *frame = at;
    rounds
}

/// The hops of recent return addresses, one to a bucket.
pub(super) struct Recent(Box<[Option<(Address, Hop)>; Self::BUCKETS]>);

impl Recent {
    const BUCKETS: usize = 1024;

    pub fn new() -> Self {
        Self(Box::new([None; Self::BUCKETS]))
    }

    /// Moves `frame` over at most `limit` frames in any order, and returns how many.
    pub fn over_frames(
        &mut self,
        frame: &mut Core,
        limit: u64,
        masks: Masks,
        stack: &mut Window,
        find: &mut dyn FnMut(Address) -> Option<Hop>,
    ) -> u64 {
        let (mut at, mut count) = (*frame, 0);
        while count < limit {
            let bucket = &mut self.0[(at.pc.0 ^ (at.pc.0 >> 10)) as usize % Self::BUCKETS];
            let hop = match *bucket {
                Some((pc, hop)) if pc == at.pc => hop,
                _ => match find(at.pc) {
                    Some(hop) => bucket.insert((at.pc, hop)).1,
                    None => break,
                },
            };
            let Some(caller) = hop.caller(at, masks, stack) else { break };
            at = caller;
            count += 1;
        }
        *frame = at;
        count
    }
}
