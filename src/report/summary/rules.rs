//! The diagnosis: one table, from evidence to cause and advice.

use super::checks::find_damage;
use super::diagnosis::{Crash, Rule, advise};
use super::{beam, holders, lean, lean_overflow, memory, native, overflow};
use crate::report::abort::FailedCheck;
use crate::report::{Bytes, Kind, Pattern, misuse};

const NEAR_NULL: u64 = 64 << 10;

/// The first rule that applies decides, so one with stronger evidence goes above a general one.
pub(super) const RULES: &[Rule] = &[
    Rule { when: |c| c.is(Kind::MemoryError), then: super::checks::diagnose },
    Rule { when: super::stuck::applies, then: super::stuck::diagnose },
    Rule {
        when: |c| c.is(Kind::Snapshot),
        then: |_| advise("Take another snapshot and compare: a stack that has not moved is stuck."),
    },
    Rule {
        when: |c| c.is(Kind::NifMisuse) && misuse::advice(&c.report.message).is_some(),
        then: |c| advise(misuse::advice(&c.report.message).unwrap_or_default()),
    },
    Rule { when: |c| c.report.memory.is_held_outside(), then: holders::advice },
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
        then: |c| {
            let size = c.report.memory.failed_allocation.map(|it| Bytes(it).to_string());
            let size = size.as_deref().unwrap_or("not known");
            advise("Check the size that this code asks for.").because(format!(
                "The process was far from its limit, so suspect one large request, not a leak. Its size is {size}.",
            ))
        },
    },
    Rule {
        when: |c| lacks_memory(c) && memory::heaviest_site(&c.report.memory).is_some(),
        then: |_| {
            advise("See who holds the memory under Heap below, or draw it with `lastgasp heap`.")
        },
    },
    Rule {
        when: |c| {
            let memory = &c.report.memory;
            memory.blamed().is_some() || (memory.thread_in_doubt && !memory.holders.is_empty())
        },
        then: holders::advice,
    },
    Rule {
        // Tested in tests/memory/holders.rs.
        when: |c| c.report.memory.thread_in_doubt,
        then: |_| {
            advise("Find what grows with a heap profile.").because(
                "The thread that took the most pages gave most of them back, and others took enough to explain the growth.",
            )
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
        when: |c| c.exiting_thread().is_some() && (!c.was_sent() || c.aborted_itself()),
        then: |c| {
            let id = c.exiting_thread().unwrap_or_default();
            let advice = match c.fact("nif") {
                Some(_) => {
                    "Let NIF calls end before the VM halts, or never destroy the statics that they use."
                }
                None => {
                    "Stop and join this thread before the exit, or never destroy the statics that it uses."
                }
            };
            advise(advice).because(format!(
                "The process was exiting: thread {id} is in `exit`, which destroys statics."
            ))
        },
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
        when: |c| c.fact("name_clash").is_some(),
        then: |c| {
            advise("Make the function static, compile with -fvisibility=hidden, or link with -Wl,-Bsymbolic.")
                .because(format!("Two functions have one name: {}.", c.fact("name_clash").unwrap_or_default()))
        },
    },
    Rule {
        when: native::jumps_to_former_library,
        then: |c| {
            let user = match native::is_inside(c, &["__nptl_deallocate_tsd"]) {
                true => "its destructor for a `pthread_key_create` key was still set",
                false => "its code was still in use",
            };
            advise("Join its threads and delete its keys and callbacks before it is unloaded, or link it with -Wl,-z,nodelete.")
                .because(format!("The address is among the libraries. Probably one was unloaded while {user}."))
        },
    },
    Rule {
        when: |c| {
            (c.instruction(|it| it.misaligned) || c.says("which is misaligned"))
                && !c.is_in_runtime()
        },
        then: |c| {
            let found = advise(
                "Get this memory from `aligned_alloc`, or use a type that needs less alignment.",
            );
            match c.is_under("beam") {
                true => found.because("The VM aligns `enif_alloc` blocks and resources to 8 bytes only, and binaries to 1."),
                false => found,
            }
        },
    },
    Rule {
        when: |c| c.is(Kind::BusError) && c.says("past the end of a mapped file"),
        then: |c| {
            let found = advise("If something rewrites the file, have it write a new one and rename that over the old.")
                .because("The file was cut short while it was mapped, was mapped beyond its end, or its disk is full.");
            if c.is_bad_jump() { found.in_innermost_frame() } else { found }
        },
    },
    Rule {
        when: |c| c.is(Kind::Abort) && native::is_inside(c, &["__cxa_pure_virtual"]),
        then: |_| {
            advise("Look for a virtual call from a constructor or destructor, or on an object that another thread destroys.")
                .because("A pure virtual method was called: the object is not built yet, or is being destroyed.")
        },
    },
    Rule {
        when: native::terminates_without_exception,
        then: |_| {
            advise("Look for a `std::thread` that is destroyed or assigned to before `join` or `detach`.")
                .because("`std::terminate` was called, and no exception was found.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Abort) && c.says("no more index entries in atom_tab"),
        then: |_| {
            advise("Stop making atoms from input, as `list_to_atom` does, or raise `erl +t`.")
                .because("The table of atoms is full: they are never freed. Other code may have made most of them.")
        },
    },
    Rule {
        when: |c| c.instruction(|it| it.trap) && !c.is_in_runtime(),
        then: |_| {
            advise("Look for a failed check, an abort, or code marked unreachable at this line.")
        },
    },
    Rule {
        when: |c| {
            let is_fault = c.is(Kind::Segfault) && c.is_memory_fault();
            (is_fault || c.aborted_itself()) && beam::faulting_part(c).is_some()
        },
        then: beam::earlier_damage,
    },
    Rule {
        when: |c| native::faults_in(c, &["malloc", "calloc", "realloc", "memalign"]),
        then: |c| {
            advise(find_damage(c)).because(
                "The allocator faulted: the heap was most likely damaged earlier, perhaps by other code.",
            )
        },
    },
    Rule {
        when: |c| c.is_memory_fault() && beam::is_in_api(c),
        then: |_| {
            advise("Check each argument against the erl_nif manual. A term that is kept between calls needs `enif_make_copy`.")
                .because("The VM faulted in a call from this code. An argument is bad, or the VM has a bug: the evidence does not decide.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Abort) && beam::is_in_api(c) && c.says("_destroy()"),
        then: |_| {
            advise("Destroy a lock once, and only when no thread holds it or waits for it.")
                .because("The VM refused to destroy a lock.")
        },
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
        when: |c| c.check == Some(FailedCheck::Heap) && c.says("double free detected"),
        then: |c| {
            advise("Find the earlier `free` of this block, and clear the pointer there.")
                .then(find_damage(c))
                .because("This block had been freed already.")
        },
    },
    Rule {
        when: |c| {
            let is_refused = FailedCheck::blames_argument(&c.report.message);
            (c.check == Some(FailedCheck::Heap) && is_refused)
                || native::faults_in(c, &["free", "cfree"])
        },
        then: |c| {
            let advice = match c.is_under("beam") {
                true => {
                    "Check where this pointer came from: a block from `enif_alloc` needs `enif_free`."
                }
                false => "Check where this pointer came from, and that it is freed once.",
            };
            advise(advice).then(find_damage(c)).because(
                "The block is not from `malloc`, was freed already, or had its header overwritten.",
            )
        },
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::Heap),
        then: |c| {
            advise(find_damage(c))
                .because("The heap was damaged before this point, perhaps by other code.")
        },
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::Bounds) && native::is_inside(c, &["__fdelt_"]),
        then: |_| {
            advise("Use `poll` in place of `select`.")
                .because("An `fd_set` was given a descriptor that is negative, or 1024 or above.")
        },
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::Bounds),
        then: |_| advise("Compare the length given at this line with the size of the buffer."),
    },
    Rule {
        when: |c| c.check == Some(FailedCheck::StackCanary),
        then: |_| advise("Look for a write past the end of a local array."),
    },
    Rule {
        when: |c| {
            c.report.signal.is_some()
                && !c.was_sent()
                && c.is_in_runtime()
                && c.fact("nif").is_some()
        },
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
        when: |c| c.was_sent() && !c.aborted_itself(),
        then: |_| {
            advise("The signal was sent, not caused by an instruction. Find out who sent it.")
        },
    },
    Rule {
        when: |c| c.is(Kind::Abort) && c.is_in_runtime() && c.is_under("beam"),
        then: |_| {
            advise("Look for a call of `halt(abort)`. Otherwise suspect earlier damage by a NIF, or a bug in the VM.")
                .because("The VM ended itself, with no native code of yours on this stack.")
        },
    },
    Rule {
        when: |c| c.is_in_runtime(),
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
        when: |c| c.is_protected() && c.says("write to"),
        then: |_| {
            advise(
                "Look for a write to a literal, a constant or a read-only mapping, or past the end of a block.",
            )
        },
    },
    Rule {
        // x86 gives a bus error for a wild address in rbp or rsp.
        when: |c| c.is_memory_fault(),
        then: |c| {
            advise("Look for a dangling pointer or an index out of bounds.").then(find_damage(c))
        },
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
