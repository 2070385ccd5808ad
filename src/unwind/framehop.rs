//! framehop, which steps over every ordinary frame that is not merely counted.
//!
//! Where it cannot read a table it follows the frame pointer without saying so, and it runs DWARF
//! expressions without a limit. So it is given only the rows that it is known to understand.

use std::cell::RefCell;
use std::rc::Rc;

use framehop::aarch64::{CacheAarch64, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder};
use gimli::{BaseAddresses, CallFrameInstruction, FrameDescriptionEntry, UnwindSection};

use super::binary::Bytes;
use super::cursor::Pointers;
use super::tables::Slice;
use crate::process::{Address, Arch, Layout, Module, READS_AARCH64, READS_X86_64};

/// framehop's stack of remembered states has four places, two of which may be taken already.
pub(crate) const MOST_REMEMBERED: i32 = 2;

/// framehop's unwinder for one module, with its cache of rules.
#[derive(Clone)]
pub(super) enum Framehop {
    X86_64(Rc<(UnwinderX86_64<Bytes>, RefCell<CacheX86_64>)>),
    Aarch64(Rc<(UnwinderAarch64<Bytes>, RefCell<CacheAarch64>)>),
}

impl Framehop {
    pub fn new(arch: Arch, module: &Module, sections: ExplicitModuleSectionInfo<Bytes>) -> Self {
        fn with_cache<U: Unwinder + Default, C: Default>(module: U::Module) -> Rc<(U, C)> {
            let mut unwinder = U::default();
            unwinder.add_module(module);
            Rc::new((unwinder, C::default()))
        }
        let range = module.base.0..module.range().end.0;
        let module = framehop::Module::new(String::new(), range, module.base.0, sections);
        match arch {
            Arch::X86_64 => Self::X86_64(with_cache(module)),
            Arch::Aarch64 => Self::Aarch64(with_cache(module)),
        }
    }

    /// Whether framehop 0.16 can read `entry`, and has an exact rule for a frame with this layout.
    pub fn understands<'s>(
        &self,
        layout: Layout,
        table: &impl UnwindSection<Slice<'s>>,
        bases: &BaseAddresses,
        entry: &FrameDescriptionEntry<Slice<'s>>,
    ) -> bool {
        let mut depth = 0;
        for mut program in
            [entry.cie().instructions(table, bases), entry.instructions(table, bases)]
        {
            while let Ok(Some(instruction)) = program.next() {
                match instruction {
                    CallFrameInstruction::RememberState if depth < MOST_REMEMBERED => depth += 1,
                    CallFrameInstruction::RestoreState => depth -= 1,
                    CallFrameInstruction::RememberState | CallFrameInstruction::NegateRaState => {
                        return false;
                    }
                    _ => {}
                }
            }
        }
        let Layout { from_fp, size, pc_at, fp_at } = layout;
        let has_rule = match (self, from_fp) {
            (Self::X86_64(_), false) => pc_at == Some(-8),
            (Self::X86_64(_), true) => layout == Layout::FRAME_RECORD,
            (Self::Aarch64(_), false) => size % 16 == 0,
            (Self::Aarch64(_), true) => fp_at.is_some(),
        };
        // Its rules hold offsets as 16-bit counts of words.
        let fits = |offset: i64| offset % 8 == 0 && offset.unsigned_abs() < 1 << 17;
        has_rule && size > 0 && fits(size) && pc_at.is_some_and(fits) && fp_at.is_none_or(fits)
    }

    /// The layout of the frame at `address`. framehop does not expose its rules, so it is given
    /// registers that lie far apart, and a stack whose words say where they were read.
    pub fn layout_at(&self, address: u32, interrupted: bool) -> Option<Layout> {
        const SP: Address = Address(1 << 40);
        const FP: Address = Address(2 << 40);
        const LINK: u64 = 3 << 40;
        const WAS_READ: u64 = 4 << 40;
        let pc = Address(address.into()) + u64::from(!interrupted);
        let frame = Pointers { pc, sp: SP, fp: FP };
        let caller = self.caller(frame, LINK, interrupted, |address| Some(address.0 | WAS_READ))?;
        let from_fp = caller.sp >= FP;
        let place =
            |word: Address| (word.0 & WAS_READ != 0).then(|| (word - WAS_READ - caller.sp) as i64);
        let size = (caller.sp - if from_fp { FP } else { SP }) as i64;
        Some(Layout { from_fp, size, pc_at: place(caller.pc), fp_at: place(caller.fp) })
    }

    /// The caller's registers, still signed and tagged.
    pub fn caller(
        &self,
        frame: Pointers,
        link: u64,
        interrupted: bool,
        mut read: impl FnMut(Address) -> Option<u64>,
    ) -> Option<Pointers> {
        let address = match interrupted {
            true => FrameAddress::from_instruction_pointer(frame.pc.0),
            false => FrameAddress::from_return_address(frame.pc.0)?,
        };
        let read = &mut |address| read(Address(address)).ok_or(());
        // A cache is still borrowed if a walk was abandoned while using it.
        let (pc, sp, fp) = match self {
            Self::X86_64(module) if READS_X86_64 => {
                let mut registers = UnwindRegsX86_64::new(frame.pc.0, frame.sp.0, frame.fp.0);
                let cache = &mut *module.1.try_borrow_mut().ok()?;
                let pc = module.0.unwind_frame(address, &mut registers, cache, read).ok()??;
                (pc, registers.sp(), registers.bp())
            }
            Self::Aarch64(module) if READS_AARCH64 => {
                let mut registers = UnwindRegsAarch64::new(link, frame.sp.0, frame.fp.0);
                let cache = &mut *module.1.try_borrow_mut().ok()?;
                let pc = module.0.unwind_frame(address, &mut registers, cache, read).ok()??;
                (pc, registers.sp(), registers.fp())
            }
            _ => return None,
        };
        Some(Pointers { pc: Address(pc), sp: Address(sp), fp: Address(fp) })
    }
}
