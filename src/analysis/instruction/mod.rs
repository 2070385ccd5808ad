//! What the faulting instruction tells: a wild pointer's register, a deliberate trap, or a CPU feature.

mod aarch64;
mod x86_64;

use crate::process::{
    self, Address, Arch, Mapping, Memory, MemoryExt, READS_AARCH64, READS_X86_64, Registers,
};
use crate::report::{Instruction, Kind, Pattern, Report};

const NEAR_NULL: u64 = 64 << 10;
/// An address this close to a register's value is a field of what that points to.
const LARGEST_OFFSET: u64 = 4096;

/// An extension of the instruction set, and the flag that Linux gives it in `/proc/cpuinfo`.
type Family = (&'static str, &'static str);

/// What an instruction's encoding says.
#[derive(Default)]
struct Decoded {
    /// The registers that its address is made from, as indexes into [`Registers::values`].
    address_from: Vec<usize>,
    /// It takes its target from the top of the stack.
    returns: bool,
    /// It may require its address to be aligned.
    is_vector: bool,
    /// The name of an instruction that exists to fault.
    trap: Option<&'static str>,
    family: Option<Family>,
}

/// Sets `report.instruction` and adds to the message. `cpu_info` gives the crashed machine's
/// `/proc/cpuinfo`.
pub(crate) fn explain(
    report: &mut Report,
    memory: &dyn Memory,
    mappings: &[Mapping],
    registers: &Registers,
    cpu_info: impl FnOnce() -> Option<String>,
) {
    let Some(signal) = report.signal.as_ref().filter(|signal| signal.code > 0) else { return };
    let (pc, address) = (registers.pc(), signal.address);
    // After a wild jump the bytes are data, and may be private.
    let is_code = match process::mapping_at(mappings, pc) {
        Some(mapping) => mapping.executable,
        None => mappings.is_empty() && (address != Some(pc) || report.kind != Kind::Segfault),
    };
    // x86 reports these once the instruction is over.
    let is_past = report.kind == Kind::BadSyscall
        || (report.kind == Kind::Trap && registers.arch == Arch::X86_64);
    let longest = if registers.arch == Arch::X86_64 { 15 } else { 4 };
    let bytes = memory.read_up_to(pc, longest);
    if !is_code || is_past || bytes.is_empty() {
        return;
    }
    let decoded = match registers.arch {
        Arch::X86_64 if READS_X86_64 => x86_64::decode(&bytes),
        Arch::Aarch64 if READS_AARCH64 => aarch64::decode(&bytes),
        _ => None,
    };
    let decoded = decoded.unwrap_or_default();
    let mut found = Instruction { bytes: process::hex(&bytes), ..Instruction::default() };
    let addition = match report.kind {
        Kind::Segfault | Kind::BusError if address != Some(pc) => {
            wild_pointer(&mut found, &decoded, address, memory, registers)
        }
        Kind::IllegalInstruction | Kind::Trap => illegal(&mut found, &decoded, cpu_info),
        _ => None,
    };
    report.message.extend(addition);
    if report.kind == Kind::Segfault && address.is_none() && found.value.is_none() {
        report.message =
            misaligned(&mut found, &decoded, registers).unwrap_or(report.message.clone());
    }
    report.instruction = Some(found);
}

fn wild_pointer(
    found: &mut Instruction,
    decoded: &Decoded,
    address: Option<Address>,
    memory: &dyn Memory,
    registers: &Registers,
) -> Option<String> {
    // x86 gives no address for one that is not canonical, and aarch64 drops its top byte.
    let is_culprit = |value: u64| match address {
        Some(address) => {
            address.0 >= NEAR_NULL && (address.0 << 8).abs_diff(value << 8) >> 8 <= LARGEST_OFFSET
        }
        None => !matches!(value as i64 >> 47, 0 | -1),
    };
    let named = decoded.address_from.iter().filter_map(|&index| registers.nth(index));
    let returned = memory.read_u64(registers.sp()).filter(|_| decoded.returns);
    let mut candidates = named.chain(returned.map(|value| ("the return address", value)));
    let (holder, value) = candidates.find(|&(_, value)| is_culprit(value))?;
    found.register = (!decoded.returns).then(|| holder.to_owned());
    found.value = Some(Address(value));
    found.pattern = pattern(value);
    let look = match found.pattern {
        Some(Pattern::Text) => ", which looks like text",
        Some(Pattern::Freed) => ", which looks like an allocator's fill for freed memory",
        Some(Pattern::Uninitialized) => ", which looks like the fill for uninitialized memory",
        None => "",
    };
    Some(format!("; {holder} is {value:#x}{look}"))
}

/// x86 gives no address for this either. With one that can exist, it is the only reason left.
fn misaligned(found: &mut Instruction, decoded: &Decoded, registers: &Registers) -> Option<String> {
    const LARGEST_INDEX: u64 = 1 << 40;
    let mut named = decoded.address_from.iter().filter_map(|&index| registers.nth(index));
    let (holder, value) = named.next().filter(|_| decoded.is_vector)?;
    named.all(|(_, index)| (index as i64).unsigned_abs() < LARGEST_INDEX).then_some(())?;
    found.misaligned = true;
    (found.register, found.value) = (Some(holder.to_owned()), Some(Address(value)));
    Some(format!("a vector instruction used a misaligned address; {holder} is {value:#x}"))
}

fn pattern(value: u64) -> Option<Pattern> {
    let bytes = value.to_le_bytes();
    // The low byte may have had a field's offset added.
    let fill = bytes[2..].iter().all(|&byte| byte == bytes[1]).then_some(bytes[1]);
    match fill {
        // The junk of jemalloc, macOS's MallocScribble, mimalloc's debug build and Firefox.
        Some(0x5a | 0x55 | 0xdf | 0xe5) => Some(Pattern::Freed),
        // The same allocators' for new blocks, and that of `-ftrivial-auto-var-init=pattern`.
        Some(0xa5 | 0xaa | 0xd0 | 0xfe) => Some(Pattern::Uninitialized),
        _ if value >> 32 == 0xdead_beef => Some(Pattern::Freed),
        // Six printable bytes would also fit an ordinary address in the heap.
        _ => (bytes[..7].iter().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t'))
            && bytes[7].is_ascii())
        .then_some(Pattern::Text),
    }
}

fn illegal(
    found: &mut Instruction,
    decoded: &Decoded,
    cpu_info: impl FnOnce() -> Option<String>,
) -> Option<String> {
    if let Some(trap) = decoded.trap {
        found.trap = true;
        return Some(format!(": {trap}, a deliberate trap"));
    }
    let (family, flag) = decoded.family?;
    let info = cpu_info().unwrap_or_default();
    let field = |name: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let flags = field("flags").or_else(|| field("Features"));
    found.family = Some(family.to_owned());
    found.cpu_has_family = flags.map(|flags| flags.split(' ').any(|it| it == flag));
    let model = field("model name").map_or(String::new(), |model| format!(" ({model})"));
    Some(match found.cpu_has_family {
        Some(false) => format!(": it needs {family}, which this CPU{model} lacks"),
        Some(true) => format!(
            ": it is encoded as {family}, which this CPU{model} has, but may need a later extension"
        ),
        None => format!(": it needs {family}; whether this CPU has that is not known"),
    })
}
