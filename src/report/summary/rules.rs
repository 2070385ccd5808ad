//! The diagnosis: one table, from evidence to cause and advice.

use super::diagnosis::{Crash, Rule, advise};
use super::{beam, lean, lean_overflow, memory, overflow};
use crate::report::abort::FailedCheck;
use crate::report::{Bytes, Kind, Pattern};

const NEAR_NULL: u64 = 64 << 10;

/// The first rule that applies decides, so one with stronger evidence goes above a general one.
pub(super) const RULES: &[Rule] = &[
    Rule { when: super::stuck::applies, then: super::stuck::diagnose },
    Rule {
        when: |c| c.is(Kind::Snapshot),
        then: |_| advise("Take another snapshot and compare: a stack that has not moved is stuck."),
    },
    Rule { when: lean_overflow::on_metavariables, then: lean_overflow::cyclic_metavariable },
    Rule { when: lean_overflow::in_leans_code, then: lean_overflow::deep_input },
    Rule {
        when: |c| lacks_memory(c) && lean::is_in_phase(c, "kernel"),
        then: lean::kernel_computes,
    },
    Rule { when: |c| c.is(Kind::StackOverflow), then: overflow::diagnose },
    Rule {
        when: |c| !c.was_sent() && c.report.signal.is_some() && c.overwritten_library().is_some(),
        then: |c| {
            let path = c.overwritten_library().unwrap_or_default();
            advise("Replace a loaded library with `mv` or `install`, which make a new file. `cp` writes into the old one.")
                .because(format!("{path} was overwritten while it was loaded."))
                .in_innermost_frame()
        },
    },
    Rule { when: lean::faults, then: lean::fault },
    Rule { when: lean::gives_up, then: lean::gave_up },
    Rule {
        when: |c| c.is(Kind::OutOfMemory) && memory::absurd_request(&c.report.memory).is_some(),
        then: |c| {
            let size = Bytes(memory::absurd_request(&c.report.memory).unwrap_or_default());
            advise("Check how this size is computed: look for a negative, overflowed or unchecked length.")
                .because(format!("One request was for {size}, which could never fit. This is not a leak."))
        },
    },
    Rule {
        when: |c| c.is(Kind::OutOfMemory) && memory::is_far_from_limit(&c.report.memory),
        then: |_| {
            advise("Check the size that this code asks for.").because(
                "The process was far from its limit, so suspect one large request, not a leak. Its size is not known.",
            )
        },
    },
    Rule {
        when: |c| lacks_memory(c) && !c.report.memory.heap.is_empty(),
        then: |_| {
            advise("See who holds the memory under Heap below, or draw it with `lastgasp heap`.")
        },
    },
    Rule {
        when: lacks_memory,
        then: |_| {
            advise("Look for something in this code that grows without bound, or raise the limit.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Panic),
        then: |_| {
            advise("Handle this case, or stop the panic with `catch_unwind` before it leaves Rust.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Exit),
        then: |_| advise("Return an error to the caller instead: `exit` ends the whole host."),
    },
    Rule {
        when: |c| c.report.message.starts_with(crate::report::UNCAUGHT_EXCEPTION),
        then: |_| advise("Catch it before it leaves your C++ code, and return an error instead."),
    },
    Rule {
        when: |c| c.instruction(|it| it.family.is_some()),
        then: |_| {
            advise(
                "Rebuild for the CPU that runs it, without `-C target-cpu=native` or `-march=native`.",
            )
        },
    },
    Rule {
        when: |c| c.exiting_thread().is_some() && !c.was_sent(),
        then: |c| {
            let id = c.exiting_thread().unwrap_or_default();
            advise("Stop and join this thread before the exit, or never destroy the statics that it uses.")
                .because(format!("The process was exiting: thread {id} is in `exit`, which destroys statics."))
        },
    },
    Rule {
        when: |c| c.instruction(|it| it.trap) && !c.is_in_runtime(),
        then: |_| {
            advise("Look for a failed check, an abort, or code marked unreachable at this line.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Segfault) && c.is_memory_fault() && beam::faulting_part(c).is_some(),
        then: beam::earlier_damage,
    },
    Rule {
        when: |c| c.pointer_looks(Pattern::Text),
        then: |_| {
            advise("Look for a string copied past the end of its buffer, or into freed memory.")
        },
    },
    Rule {
        when: |c| c.pointer_looks(Pattern::Freed),
        then: |_| {
            advise("Look for a use after free of the object that this pointer was read from.")
        },
    },
    Rule {
        when: |c| c.pointer_looks(Pattern::Uninitialized),
        then: |_| advise("Look for a pointer that is read before it is set."),
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::Heap),
        then: |c| {
            let elsewhere = "Run the same input under valgrind or ASan.";
            advise(if c.is_under("beam") { beam::USE_ASAN } else { elsewhere })
                .because("The heap was damaged before this point.")
        },
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::StackCanary),
        then: |_| advise("Look for a write past the end of a local array."),
    },
    Rule {
        when: |c| c.is_memory_fault() && c.is_in_runtime() && c.fact("nif").is_some(),
        then: |_| {
            advise("Look at the NIF's last call and at what it returns, and for a write past a local array.")
                .because("A NIF was running but has no frame here: it made a tail call, had just returned, or lost its return address.")
                .in_innermost_frame()
        },
    },
    Rule {
        when: |c| {
            c.is(Kind::Segfault) && c.is_memory_fault() && c.is_in_runtime() && c.is_under("beam")
        },
        then: beam::earlier_damage,
    },
    Rule {
        when: |c| c.is_in_runtime() && (!c.was_sent() || c.is(Kind::Abort)),
        then: |_| {
            advise(
                "No native code of yours is on this stack. Suspect earlier damage, or a bug in the runtime.",
            )
        },
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::Assertion),
        then: |_| advise("Find out why the asserted condition was false."),
    },
    Rule {
        when: |c| c.is(Kind::Abort),
        then: |_| advise("Read what the process wrote to standard error just before it ended."),
    },
    Rule {
        when: |c| c.was_sent(),
        then: |_| {
            advise("The signal was sent, not caused by an instruction. Find out who sent it.")
        },
    },
    Rule {
        when: |c| (c.is(Kind::Segfault) || c.is(Kind::BusError)) && c.is_bad_jump(),
        then: |_| {
            advise(
                "Look for a function pointer that is null or stale, or an overwritten return address.",
            )
        },
    },
    Rule {
        when: |c| c.is(Kind::Segfault) && c.address.is_some_and(|address| address.0 < NEAR_NULL),
        then: |_| {
            advise(
                "Look for a null pointer here. A small address is the offset of a field or an element.",
            )
        },
    },
    Rule {
        when: |c| c.is(Kind::Segfault) && c.is_under("beam"),
        then: |_| {
            advise("Look for a dangling pointer or an index out of bounds.").then(beam::USE_ASAN)
        },
    },
    Rule {
        when: |c| c.is(Kind::Segfault),
        then: |_| {
            advise(
                "Look for a dangling pointer or an index out of bounds; valgrind or ASan can find it.",
            )
        },
    },
    Rule {
        when: |c| c.is(Kind::BusError),
        then: |_| advise("Check whether a mapped file was truncated, or its disk is full."),
    },
    Rule {
        when: |c| c.is(Kind::IllegalInstruction),
        then: |_| {
            advise(
                "Look for code marked unreachable, or a build that needs a newer CPU than this one.",
            )
        },
    },
    Rule {
        when: |c| c.is(Kind::Arithmetic),
        then: |_| advise("Look for an integer division by zero, or of the least integer by -1."),
    },
    Rule {
        when: |c| c.is(Kind::Trap),
        then: |_| advise("Look for a breakpoint left in the code, or a check that ends in a trap."),
    },
    Rule {
        when: |c| c.is(Kind::BadSyscall),
        then: |_| advise("Allow this system call in the seccomp filter, or avoid it."),
    },
];

fn lacks_memory(crash: &Crash<'_>) -> bool {
    crash.is(Kind::OutOfMemory) || crash.is(Kind::MemoryPressure)
}
