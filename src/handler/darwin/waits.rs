//! Which threads can take a signal without the host noticing.

use core::ops::Range;

use crate::base::{Address, Arch, Memory, Registers, darwin};

/// `psynch_mutexwait`, `psynch_cvwait` and both `ulock_wait`s (XNU 11417, syscalls.master).
/// libSystem waits again after a signal.
const LOCK_WAITS: [u64; 4] = [301, 305, 515, 544];
/// `select`, `kevent` and `select_nocancel`, which a signal fails with EINTR. The Erlang VM's idle
/// threads take that for an early wake-up (`ethr_event.c` and `erl_check_io.c`). A NIF may not.
const EVENT_WAITS: [u64; 3] = [93, 363, 407];

/// Whether the thread is in no system call, or in one whose caller waits again after a signal.
/// `erlang_vm` is the VM's own code, and empty in any other host.
pub(crate) fn can_take_signal(
    memory: &dyn Memory,
    registers: &Registers,
    erlang_vm: &Range<Address>,
) -> bool {
    const UNIX_CLASS: u64 = 2 << 24;
    let Some(before) = memory.read_u32(registers.pc() - 4) else { return false };
    if !before.to_le_bytes().ends_with(darwin::system_call(registers.arch)) {
        return true;
    }
    // The wrapper of a system call pushes nothing.
    let (number, caller) = match registers.arch {
        Arch::X86_64 => (registers.values[0] ^ UNIX_CLASS, memory.read_address(registers.sp())),
        Arch::Aarch64 => (registers.values[16], Some(registers.lr())),
    };
    LOCK_WAITS.contains(&number)
        || EVENT_WAITS.contains(&number) && caller.is_some_and(|it| erlang_vm.contains(&it))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Regions;

    const VM: Range<Address> = Address(0x1_0000_0000)..Address(0x1_0040_0000);
    const NIF: Address = Address(0x1_2000_0000);
    const WRAPPER: Address = Address(0x1_8000_0000);
    const STACK: Address = Address(0x1_7000_0000);
    const READ: u64 = 3;

    /// The verdict on a thread that is `offset` bytes past the instruction of a system call.
    fn verdict(arch: Arch, number: u64, offset: u64, caller: Address, vm: &Range<Address>) -> bool {
        let call = darwin::system_call(arch);
        let mut memory = Regions::of(WRAPPER, [&[0; 4], call, &[0; 8]].concat());
        memory.insert(STACK, caller.0.to_le_bytes().into());
        let pc = (WRAPPER + 4 + call.len() as u64 + offset).0;
        let named = [("rip", pc), ("rsp", STACK.0), ("rax", 2 << 24 | number)];
        let named = named.into_iter().chain([("pc", pc), ("lr", caller.0), ("x16", number)]);
        let mut registers = Registers { arch, values: [0; 34] };
        for (name, value) in named {
            let index = arch.register_names().iter().position(|other| *other == name);
            index.into_iter().for_each(|index| registers.values[index] = value);
        }
        can_take_signal(&memory, &registers, vm)
    }

    #[test]
    fn only_the_vms_own_select_and_kevent_are_interrupted() {
        let (in_vm, no_vm) = (VM.start + 0x31_6c60, Address(0)..Address(0));
        for arch in [Arch::X86_64, Arch::Aarch64] {
            for number in EVENT_WAITS {
                assert!(verdict(arch, number, 0, in_vm, &VM));
                assert!(!verdict(arch, number, 0, NIF, &VM), "a NIF's own wait");
                assert!(!verdict(arch, number, 0, in_vm, &no_vm), "another host's");
            }
            assert!(LOCK_WAITS.iter().all(|&number| verdict(arch, number, 0, NIF, &no_vm)));
            assert!(!verdict(arch, READ, 0, in_vm, &VM));
            assert!(verdict(arch, READ, 4, NIF, &VM), "the call has returned");
            assert!(!verdict(arch, READ, 1 << 20, NIF, &VM), "the code cannot be read");
        }
    }
}
