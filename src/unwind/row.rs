//! One row of a DWARF unwind table, and its meaning in full: any register, any expression.

use gimli::{
    BaseAddresses, CfaRule, Encoding, EvaluationResult, Expression, FrameDescriptionEntry,
    LittleEndian, Location, Register, RegisterRule, UnwindContext, UnwindContextStorage,
    UnwindExpression, UnwindSection, UnwindTableRow, Value,
};

use super::FoundBy;
use super::cursor::{Cursor, Masks, Numbers, REGISTER_COUNT, Slot};
use super::elf::{Bytes, Section};
use super::hop::{Core, Hop};
use super::ordinary::Framehop;
use super::tables::Slice;
use super::window::Window;
use crate::process::{Address, Arch};

/// An expression can loop. Real ones have about ten operations.
const MOST_OPERATIONS: u32 = 64;
/// The largest real entries, of generated code, are some tens of kilobytes.
const LARGEST_ENTRY: usize = 1 << 20;

/// Room for a rule for every aarch64 register, and for deeply nested `DW_CFA_remember_state`.
pub(super) struct Roomy;

impl UnwindContextStorage<usize> for Roomy {
    type Rules = [(Register, RegisterRule<usize>); 128];
    type Stack = Box<[UnwindTableRow<usize, Self>; 32]>;
}

/// What reading rows needs, and how much of it has been done.
#[derive(Default)]
pub(super) struct Scratch {
    context: UnwindContext<usize, Roomy>,
    pub bytes_read: u64,
}

pub(super) struct Row {
    numbers: Numbers,
    cfa: CfaRule<usize>,
    /// `None` in a thread's first function.
    return_address: Option<RegisterRule<usize>>,
    /// For the other general registers. Rules for vector registers and signing state are dropped.
    saved: Vec<(u16, RegisterRule<usize>)>,
    /// Expressions are offsets into this.
    section: Bytes,
    encoding: Encoding,
    /// Where the table entry begins, as linked.
    pub function: u64,
    pub is_signal_trampoline: bool,
    pub hop: Option<Hop>,
    /// Set if the row is an ordinary one.
    pub framehop: Option<Framehop>,
}

impl Row {
    pub fn read<'s>(
        arch: Arch,
        section: &Section,
        table: &impl UnwindSection<Slice<'s>>,
        bases: &BaseAddresses,
        entry: &FrameDescriptionEntry<Slice<'s>>,
        linked: u64,
        scratch: &mut Scratch,
    ) -> Option<Self> {
        let size = entry.entry_len() + entry.cie().entry_len();
        if size > LARGEST_ENTRY {
            return None;
        }
        scratch.bytes_read += size as u64;
        let rules =
            entry.unwind_info_for_address(table, bases, &mut scratch.context, linked).ok()?;
        let column = entry.cie().return_address_register();
        let return_address = match (rules.register(column), arch) {
            (Some(RegisterRule::Undefined), _) | (None, Arch::X86_64) => None,
            (None | Some(RegisterRule::SameValue), Arch::Aarch64) => {
                Some(RegisterRule::Register(column))
            }
            (Some(RegisterRule::SameValue), Arch::X86_64) => return None,
            (rule, _) => rule,
        };
        let saved = rules.registers().filter(|(register, rule)| {
            *register != column
                && usize::from(register.0) < REGISTER_COUNT
                && *rule != RegisterRule::SameValue
        });
        let mut row = Self {
            numbers: Numbers::of(arch),
            cfa: rules.cfa().clone(),
            return_address,
            saved: saved.map(|(register, rule)| (register.0, rule.clone())).collect(),
            section: section.bytes.clone(),
            encoding: entry.cie().encoding(),
            function: entry.initial_address(),
            is_signal_trampoline: entry.is_signal_trampoline(),
            hop: None,
            framehop: None,
        };
        row.hop = row.as_hop().filter(|_| column.0 == row.numbers.return_address);
        Some(row)
    }

    /// A row with no expression, for one address: the frame's base is a register plus an offset.
    pub fn plain(
        arch: Arch,
        linked: u64,
        (base, offset): (u16, i64),
        return_address: RegisterRule<usize>,
        saved: Vec<(u16, RegisterRule<usize>)>,
    ) -> Self {
        let mut row = Self {
            function: linked,
            numbers: Numbers::of(arch),
            cfa: CfaRule::RegisterAndOffset { register: Register(base), offset },
            return_address: Some(return_address),
            saved,
            section: Bytes::default(),
            encoding: Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 },
            is_signal_trampoline: false,
            hop: None,
            framehop: None,
        };
        row.hop = row.as_hop();
        row
    }

    /// Whether the table says that this function has no caller.
    pub fn is_outermost(&self) -> bool {
        self.return_address.is_none()
    }

    fn rule(&self, number: u16) -> Option<&RegisterRule<usize>> {
        self.saved.iter().find(|(register, _)| *register == number).map(|(_, rule)| rule)
    }

    fn as_hop(&self) -> Option<Hop> {
        let offset = |rule: &_| match *rule {
            RegisterRule::Offset(offset) => i32::try_from(offset).ok(),
            _ => None,
        };
        let CfaRule::RegisterAndOffset { register: Register(base), offset: size } = self.cfa else {
            return None;
        };
        let Numbers { fp, sp, .. } = self.numbers;
        if (base != fp && base != sp) || self.rule(sp).is_some() || self.is_signal_trampoline {
            return None;
        }
        let fp_at = match self.rule(fp) {
            Some(rule) => Some(offset(rule)?),
            None => None,
        };
        let pc_at = offset(self.return_address.as_ref()?)?;
        Some(Hop { from_fp: base == fp, size: size.try_into().ok()?, pc_at, fp_at })
    }

    /// The caller's pc, sp and fp, still signed and tagged.
    pub fn evaluate(&self, callee: &Cursor, masks: Masks, stack: &mut Window) -> Option<Core> {
        let cfa = masks.data(match self.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                callee.register(register.0, self.numbers).value(stack)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => self.run(expression, None, callee, masks, stack)?,
        });
        let mut value =
            |rule| self.apply(rule, cfa, callee, masks, stack).value(stack).map(Address);
        let pc = value(self.return_address.as_ref()?)?;
        // `longjmp` and its kind give sp a rule of its own.
        let sp = self.rule(self.numbers.sp).and_then(&mut value).unwrap_or(cfa);
        // An epilogue's rule can point below sp, which a dump may not hold, once fp is restored.
        let fp = self.rule(self.numbers.fp).and_then(&mut value).unwrap_or(callee.frame.fp);
        Some(Core { pc, sp, fp })
    }

    /// The caller, with all the registers that this row recovers.
    pub fn complete(
        &self,
        core: Core,
        callee: &Cursor,
        masks: Masks,
        stack: &mut Window,
    ) -> Cursor {
        let (pc, sp, fp) = (masks.code(core.pc.0), masks.data(core.sp.0), masks.data(core.fp.0));
        let mut caller = Cursor::bare(pc, sp, fp, FoundBy::UnwindTable);
        // Where sp has its own rule it is not the frame's base, which the other rules start from.
        if self.rule(self.numbers.sp).is_none() {
            caller.slots = callee.slots;
            for (register, rule) in &self.saved {
                caller.slots[usize::from(*register)] = self.apply(rule, sp, callee, masks, stack);
            }
            caller.slots[usize::from(self.numbers.return_address)] = Slot::Unknown;
        }
        caller
    }

    fn apply(
        &self,
        rule: &RegisterRule<usize>,
        cfa: Address,
        callee: &Cursor,
        masks: Masks,
        stack: &mut Window,
    ) -> Slot {
        let mut run = |expression| self.run(expression, Some(cfa), callee, masks, stack);
        match *rule {
            RegisterRule::Offset(offset) => Slot::SavedAt(cfa + offset as u64),
            RegisterRule::ValOffset(offset) => Slot::Value((cfa + offset as u64).0),
            RegisterRule::Register(other) => callee.register(other.0, self.numbers),
            RegisterRule::Expression(expression) => {
                run(expression).map_or(Slot::Unknown, |address| Slot::SavedAt(masks.data(address)))
            }
            RegisterRule::ValExpression(expression) => {
                run(expression).map_or(Slot::Unknown, Slot::Value)
            }
            _ => Slot::Unknown,
        }
    }

    fn run(
        &self,
        expression: UnwindExpression<usize>,
        cfa: Option<Address>,
        callee: &Cursor,
        masks: Masks,
        stack: &mut Window,
    ) -> Option<u64> {
        let program = self.section.get(expression.offset..)?.get(..expression.length)?;
        let mut machine = Expression(Slice::new(program, LittleEndian)).evaluation(self.encoding);
        machine.set_max_iterations(MOST_OPERATIONS);
        if let Some(cfa) = cfa {
            machine.set_initial_value(cfa.0);
        }
        let mut state = machine.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    let value = callee.register(register.0, self.numbers).value(stack)?;
                    machine.resume_with_register(Value::Generic(value))
                }
                EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. } => {
                    let value = stack.word(masks.data(address))? & (u64::MAX >> (64 - 8 * size));
                    machine.resume_with_memory(Value::Generic(value))
                }
                _ => return None,
            };
        }
        match machine.as_result().last()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}
