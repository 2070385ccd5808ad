//! One row of a DWARF unwind table, and the evaluator for the rows that framehop cannot take.

use gimli::{
    BaseAddresses, CfaRule, Encoding, EvaluationResult, Expression, FrameDescriptionEntry,
    LittleEndian, Location, Register, RegisterRule, UnwindContext, UnwindContextStorage,
    UnwindExpression, UnwindSection, UnwindTableRow, Value,
};

use super::FoundBy;
use super::binary::{Bytes, Section};
use super::cursor::{Cursor, Masks, Pointers, REGISTER_COUNT, Slot};
use super::framehop::Framehop;
use super::tables::Slice;
use super::window::Window;
use crate::process::{Address, Arch, Layout, Numbers};

/// An expression can loop. Real ones have about ten operations.
const MOST_OPERATIONS: u32 = 64;
/// The largest real entries, of generated code, are some tens of kilobytes.
const LARGEST_ENTRY: usize = 1 << 20;

/// Room for a rule for every aarch64 register, and for deeply nested `DW_CFA_remember_state`.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 128];
    type Stack = Box<[UnwindTableRow<usize, Self>; 32]>;
}

/// What reading rows needs, and how much of it has been done.
#[derive(Default)]
pub(super) struct Scratch {
    context: UnwindContext<usize, Storage>,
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
        Some(Self {
            numbers: Numbers::of(arch),
            cfa: rules.cfa().clone(),
            return_address,
            saved: saved.map(|(register, rule)| (register.0, rule.clone())).collect(),
            section: section.bytes.clone(),
            encoding: entry.cie().encoding(),
            function: entry.initial_address(),
            is_signal_trampoline: entry.is_signal_trampoline(),
            framehop: None,
        })
    }

    /// A row for a layout that came from no DWARF table. It loses the other callee-saved registers.
    pub fn of(arch: Arch, function: u64, layout: Layout) -> Self {
        let numbers = Numbers::of(arch);
        let lost: &[u16] = match arch {
            Arch::X86_64 => &[3, 12, 13, 14, 15],
            Arch::Aarch64 => &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
        };
        let lost = lost.iter().map(|&register| (register, RegisterRule::Undefined));
        let fp = layout.fp_at.map(|offset| (numbers.fp, RegisterRule::Offset(offset)));
        let base = Register(if layout.from_fp { numbers.fp } else { numbers.sp });
        let link = RegisterRule::Register(Register(numbers.return_address));
        Self {
            function,
            numbers,
            cfa: CfaRule::RegisterAndOffset { register: base, offset: layout.size },
            return_address: Some(layout.pc_at.map_or(link, RegisterRule::Offset)),
            saved: fp.into_iter().chain(lost).collect(),
            section: Bytes::File(&[]),
            encoding: Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 },
            is_signal_trampoline: false,
            framehop: None,
        }
    }

    /// Whether the table says that this function has no caller.
    pub fn is_outermost(&self) -> bool {
        self.return_address.is_none()
    }

    fn rule(&self, number: u16) -> Option<&RegisterRule<usize>> {
        self.saved.iter().find(|(register, _)| *register == number).map(|(_, rule)| rule)
    }

    /// `None` unless the frame has a fixed shape, with its return address on the stack.
    pub fn layout(&self) -> Option<Layout> {
        let offset = |rule: &_| match *rule {
            RegisterRule::Offset(offset) => Some(offset),
            _ => None,
        };
        let CfaRule::RegisterAndOffset { register: Register(base), offset: size } = self.cfa else {
            return None;
        };
        let Numbers { fp, sp, .. } = self.numbers;
        if (base != fp && base != sp) || self.rule(sp).is_some() || self.is_signal_trampoline {
            return None;
        }
        let fp_at = self.rule(fp).map_or(Some(None), |rule| offset(rule).map(Some))?;
        let pc_at = Some(offset(self.return_address.as_ref()?)?);
        Some(Layout { from_fp: base == fp, size, pc_at, fp_at })
    }

    /// The caller's pc, sp and fp.
    pub fn caller(&self, callee: &Cursor, masks: Masks, stack: &mut Window) -> Option<Pointers> {
        let (frame, interrupted) = (Pointers::from(&callee.frame), callee.frame.is_interrupted());
        let read = |address| stack.word(address);
        match self.framehop.as_ref().and_then(|it| it.caller(frame, 0, interrupted, read)) {
            Some(caller) => Some(masks.strip(caller)),
            // framehop also gives up at a saved fp of zero, and at a move to a lower stack.
            None => self.evaluate(frame, &callee.slots, masks, stack),
        }
    }

    /// The same, without framehop.
    #[inline(always)]
    pub fn evaluate(
        &self,
        frame: Pointers,
        slots: &[Slot],
        masks: Masks,
        stack: &mut Window,
    ) -> Option<Pointers> {
        Evaluator { row: self, frame, slots, masks, stack }.caller().map(|it| masks.strip(it))
    }

    /// Adds the other registers that this row recovers, in case a later row needs one.
    pub fn complete(
        &self,
        caller: Pointers,
        callee: &Cursor,
        masks: Masks,
        stack: &mut Window,
    ) -> Cursor {
        let mut cursor = Cursor::bare(caller, FoundBy::UnwindTable);
        // Where sp has its own rule it is not the frame's base, which the other rules start from.
        if self.rule(self.numbers.sp).is_none() {
            let (frame, slots) = (Pointers::from(&callee.frame), &callee.slots);
            let mut evaluator = Evaluator { row: self, frame, slots, masks, stack };
            cursor.slots = callee.slots;
            for (register, rule) in &self.saved {
                cursor.slots[usize::from(*register)] = evaluator.apply(rule, caller.sp);
            }
            cursor.slots[usize::from(self.numbers.return_address)] = Slot::Unknown;
        }
        cursor
    }
}

/// Applies a row to one frame: any register, any expression.
struct Evaluator<'e, 'a> {
    row: &'e Row,
    frame: Pointers,
    slots: &'e [Slot],
    masks: Masks,
    stack: &'e mut Window<'a>,
}

impl Evaluator<'_, '_> {
    #[inline(always)]
    fn caller(mut self) -> Option<Pointers> {
        let Self { row, frame, masks, .. } = self;
        let cfa = masks.data(match row.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(register).value(self.stack)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => self.run(expression, None)?,
        });
        let pc = Address(self.apply(row.return_address.as_ref()?, cfa).value(self.stack)?);
        let mut value = |rule| self.apply(rule, cfa).value(self.stack).map(Address);
        // `longjmp` and its kind give sp a rule of its own.
        let sp = row.rule(row.numbers.sp).and_then(&mut value).unwrap_or(cfa);
        // An epilogue's rule can point below sp, which a dump may not hold, once fp is restored.
        let fp = row.rule(row.numbers.fp).and_then(&mut value).unwrap_or(frame.fp);
        Some(Pointers { pc, sp, fp })
    }

    fn register(&self, Register(number): Register) -> Slot {
        match self.row.numbers {
            Numbers { pc, .. } if number == pc => Slot::Value(self.frame.pc.0),
            Numbers { sp, .. } if number == sp => Slot::Value(self.frame.sp.0),
            Numbers { fp, .. } if number == fp => Slot::Value(self.frame.fp.0),
            _ => self.slots.get(usize::from(number)).copied().unwrap_or(Slot::Unknown),
        }
    }

    #[inline(always)]
    fn apply(&mut self, rule: &RegisterRule<usize>, cfa: Address) -> Slot {
        match *rule {
            RegisterRule::Offset(offset) => Slot::SavedAt(cfa + offset as u64),
            RegisterRule::ValOffset(offset) => Slot::Value((cfa + offset as u64).0),
            RegisterRule::Register(other) => self.register(other),
            RegisterRule::Expression(expression) => {
                let address = self.run(expression, Some(cfa));
                address.map_or(Slot::Unknown, |address| Slot::SavedAt(self.masks.data(address)))
            }
            RegisterRule::ValExpression(expression) => {
                self.run(expression, Some(cfa)).map_or(Slot::Unknown, Slot::Value)
            }
            _ => Slot::Unknown,
        }
    }

    fn run(&mut self, expression: UnwindExpression<usize>, cfa: Option<Address>) -> Option<u64> {
        let program = self.row.section.get(expression.offset..)?.get(..expression.length)?;
        let mut machine =
            Expression(Slice::new(program, LittleEndian)).evaluation(self.row.encoding);
        machine.set_max_iterations(MOST_OPERATIONS);
        if let Some(cfa) = cfa {
            machine.set_initial_value(cfa.0);
        }
        let mut state = machine.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    let value = self.register(register).value(self.stack)?;
                    machine.resume_with_register(Value::Generic(value))
                }
                EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. } => {
                    let value =
                        self.stack.word(self.masks.data(address))? & (u64::MAX >> (64 - 8 * size));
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
