//! framehop, which steps over every ordinary frame.
//!
//! Where it cannot read a table it follows the frame pointer without saying so, and it runs DWARF
//! expressions without a limit. So it is given only the rows that it is known to understand.

use std::rc::Rc;

use framehop::aarch64::{CacheAarch64, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder};
use gimli::{BaseAddresses, CallFrameInstruction, FrameDescriptionEntry, UnwindSection};

use super::RawFrame;
use super::elf::{Bytes, Section};
use super::hop::Core;
use super::row::Row;
use super::tables::Slice;
use super::window::Window;
use crate::process::{Address, Arch, Module, READS_AARCH64, READS_X86_64};

/// framehop's stack of remembered states has four places, two of which may be taken already.
pub(crate) const MOST_REMEMBERED: i32 = 2;

/// Stage 0's, so that the two share one copy of framehop's code.
type Policy = framehop::MustNotAllocateDuringUnwind;

/// One module's tables, in framehop's hands.
#[derive(Clone)]
pub(super) enum Framehop {
    X86_64(Rc<UnwinderX86_64<Bytes, Policy>>),
    Aarch64(Rc<UnwinderAarch64<Bytes, Policy>>),
}

/// framehop's rules for the addresses it has seen, shared by all modules and threads.
#[derive(Default)]
pub(super) struct Caches {
    x86_64: Option<CacheX86_64<Policy>>,
    aarch64: Option<CacheAarch64<Policy>>,
}

/// framehop's rule for one address. Offsets are from the caller's sp, which is `size` above sp or fp.
pub(super) struct Probe {
    pub from_fp: bool,
    pub size: i64,
    /// `None` while the return address is in the link register.
    pub pc_at: Option<i64>,
    pub fp_at: Option<i64>,
}

impl Framehop {
    pub fn for_elf(
        arch: Arch,
        module: &Module,
        linked_base: u64,
        header: &Section,
        eh_frame: &Section,
    ) -> Self {
        let range = |section: &Section| {
            Some(section.linked_at..section.linked_at.saturating_add(section.bytes.len() as u64))
        };
        let sections = ExplicitModuleSectionInfo {
            base_svma: linked_base,
            eh_frame_hdr_svma: range(header),
            eh_frame_hdr: Some(header.bytes.clone()),
            eh_frame_svma: range(eh_frame),
            eh_frame: Some(eh_frame.bytes.clone()),
            ..Default::default()
        };
        Self::new(arch, module, sections)
    }

    pub fn new(arch: Arch, module: &Module, sections: ExplicitModuleSectionInfo<Bytes>) -> Self {
        fn holding<U: Unwinder + Default>(module: U::Module) -> Rc<U> {
            let mut unwinder = U::default();
            unwinder.add_module(module);
            Rc::new(unwinder)
        }
        let range = module.base.0..module.range().end.0;
        let module = framehop::Module::new(String::new(), range, module.base.0, sections);
        match arch {
            Arch::X86_64 => Self::X86_64(holding(module)),
            Arch::Aarch64 => Self::Aarch64(holding(module)),
        }
    }

    /// Whether framehop 0.16 reads `entry` and makes an exact rule of `row`.
    pub fn understands<'s>(
        arch: Arch,
        row: &Row,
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
                    CallFrameInstruction::NegateRaState => return false,
                    CallFrameInstruction::RememberState if depth == MOST_REMEMBERED => {
                        return false;
                    }
                    CallFrameInstruction::RememberState => depth += 1,
                    CallFrameInstruction::RestoreState => depth -= 1,
                    _ => {}
                }
            }
        }
        row.hop.is_some_and(|hop| hop.fits_framehop(arch))
    }

    /// The caller's registers, still signed and tagged.
    pub fn caller(
        &self,
        frame: &RawFrame,
        caches: &mut Caches,
        stack: &mut Window,
    ) -> Option<Core> {
        let read = &mut |address| stack.word(Address(address));
        self.step(frame.into(), 0, frame.is_interrupted(), caches, read)
    }

    /// The rule for the instruction at `address`. framehop keeps its rules to itself, so it is given
    /// registers that lie far apart, and a stack whose words say where they were read.
    pub fn probe(&self, address: u32, interrupted: bool) -> Option<Probe> {
        const SP: Address = Address(1 << 40);
        const FP: Address = Address(2 << 40);
        const LINK: u64 = 3 << 40;
        const WAS_READ: u64 = 4 << 40;
        let frame = Core { pc: Address(address.into()) + u64::from(!interrupted), sp: SP, fp: FP };
        let read = &mut |address| Some(address | WAS_READ);
        let caller = self.step(frame, LINK, interrupted, &mut Caches::default(), read)?;
        let from_fp = caller.sp >= FP;
        let place =
            |word: Address| (word.0 & WAS_READ != 0).then(|| (word - WAS_READ - caller.sp) as i64);
        let size = (caller.sp - if from_fp { FP } else { SP }) as i64;
        Some(Probe { from_fp, size, pc_at: place(caller.pc), fp_at: place(caller.fp) })
    }

    fn step(
        &self,
        frame: Core,
        link: u64,
        interrupted: bool,
        caches: &mut Caches,
        read: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Option<Core> {
        let address = match interrupted {
            true => FrameAddress::from_instruction_pointer(frame.pc.0),
            false => FrameAddress::from_return_address(frame.pc.0)?,
        };
        let read = &mut |address| read(address).ok_or(());
        let (pc, sp, fp) = match self {
            Self::X86_64(unwinder) if READS_X86_64 => {
                let mut registers = UnwindRegsX86_64::new(frame.pc.0, frame.sp.0, frame.fp.0);
                let cache = caches.x86_64.get_or_insert_default();
                let pc = unwinder.unwind_frame(address, &mut registers, cache, read).ok()??;
                (pc, registers.sp(), registers.bp())
            }
            Self::Aarch64(unwinder) if READS_AARCH64 => {
                let mut registers = UnwindRegsAarch64::new(link, frame.sp.0, frame.fp.0);
                let cache = caches.aarch64.get_or_insert_default();
                let pc = unwinder.unwind_frame(address, &mut registers, cache, read).ok()??;
                (pc, registers.sp(), registers.fp())
            }
            _ => return None,
        };
        Some(Core { pc: Address(pc), sp: Address(sp), fp: Address(fp) })
    }
}
