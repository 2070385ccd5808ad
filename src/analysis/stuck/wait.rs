//! What one thread is waiting for, by its system call and the functions that made it.

use super::call;
use super::locks::Futex;
use crate::process::{self, Address, Os, Process, Thread};
use crate::report::{Awaited, Wait};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{RawFrame, Stack};

/// The function that says what a wait is for is within this many frames of the top.
const NEAR_TOP: usize = 8;
/// glibc 2.41 makes a call through three functions of its own.
const NEAR_CALL: usize = 5;

/// Parts of the names of functions that wait on a futex. A row wins over those that it may be built on.
const FUTEX_USERS: [(Awaited, &str); 8] = [
    (Awaited::LeanTask, "lean_task_get lean_io_wait task_manager::wait"),
    (Awaited::Mutex, "Mutex::lock_contended Mutex>::lock_contended RawMutex::lock RawMutex>::lock"),
    (
        Awaited::RwLock,
        "pthread_rwlock_ :read_contended :write_contended RawRwLock ethr_rwmutex_ rwmutex_normal_ \
         write_lock_wait lean_io_basesharedmutex_",
    ),
    (Awaited::Channel, "::mpmc:: crossbeam_channel::"),
    (Awaited::Condition, "pthread_cond_ Condvar::wait Condvar>::wait pthread_barrier_wait"),
    (Awaited::Semaphore, "sem_wait sem_timedwait sem_clockwait"),
    (Awaited::Thread, "pthread_join pthread_clockjoin pthread_timedjoin"),
    (Awaited::Lock, "pthread_mutex_ lll_lock_wait Once::call Once>::call __cxa_guard_acquire"),
];

/// The C library's functions for the other calls that wait, without their underscores.
const CALLS: [(Awaited, &str); 13] = [
    (Awaited::Read, "read readv pread pread64 read_nocancel recv recvfrom recvmsg recvmmsg"),
    (Awaited::Write, "write writev pwrite pwrite64 send sendto sendmsg sendfile fsync fdatasync"),
    (Awaited::Connection, "accept accept4 connect"),
    (Awaited::FileLock, "flock lockf lockf64 fcntl fcntl64"),
    (Awaited::Poll, "poll ppoll select pselect epoll_wait epoll_pwait epoll_pwait2 kevent"),
    (Awaited::Sleep, "clock_nanosleep nanosleep usleep sleep semwait_signal"),
    (Awaited::Child, "wait wait4 waitpid waitid"),
    (Awaited::Signal, "pause sigsuspend sigwait sigtimedwait sigwaitinfo"),
    (Awaited::Nothing, "sched_yield"),
    // macOS has a system call for each of these.
    (Awaited::Mutex, "psynch_mutexwait"),
    (Awaited::RwLock, "psynch_rw_rdlock psynch_rw_wrlock"),
    (Awaited::Condition, "psynch_cvwait"),
    (Awaited::Futex, "ulock_wait ulock_wait2 semaphore_wait_trap"),
];

pub(super) struct Waits<'a> {
    pub process: &'a Process<'a>,
    pub threads: &'a [Thread],
    pub symbols: &'a Symbolizer,
}

impl Waits<'_> {
    pub fn is_running(&self, thread: &Thread) -> bool {
        thread.registers.is_some() && self.arguments(thread).is_none()
    }

    /// `None` for a thread whose registers are not known.
    pub fn of(&self, thread: &Thread, stack: &Stack) -> Option<Wait> {
        thread.registers?;
        let wait = |on| Wait { thread: thread.id, on, ..Wait::default() };
        let Some(arguments) = self.arguments(thread) else { return Some(wait(Awaited::Nothing)) };
        let names: Vec<_> = stack.frames.iter().take(NEAR_TOP).map(|it| self.name(it)).collect();
        if let Some(futex) = Futex::of(arguments, self.process.memory) {
            return Some(Wait { thread: thread.id, ..self.on_futex(futex, &names, stack) });
        }
        let by_call = names.iter().take(NEAR_CALL).find_map(|name| {
            let name = bare(name);
            CALLS.iter().find(|(_, calls)| calls.split(' ').any(|call| call == name))
        });
        let on = by_call.map(|&(on, _)| on).or_else(|| futex_user(&names)).unwrap_or_default();
        let has_descriptor = arguments != [0; 3]
            && matches!(
                on,
                Awaited::Read | Awaited::Write | Awaited::Connection | Awaited::FileLock
            );
        let descriptor = u32::try_from(arguments[0]).ok().filter(|_| has_descriptor);
        Some(Wait { descriptor, ..wait(on) })
    }

    /// For a thread that sleeps: whether it asked for a second or more, or until a set time.
    pub fn sleeps_long(&self, thread: &Thread) -> bool {
        // The time is the first argument of `nanosleep`, and the third of `clock_nanosleep`.
        let time =
            self.arguments(thread).map(|[first, _, third]| if first < 16 { third } else { first });
        time.and_then(|at| self.process.memory.read_u64(Address(at)))
            .is_some_and(|seconds| seconds > 0)
    }

    fn on_futex(&self, futex: Futex, names: &[String], stack: &Stack) -> Wait {
        let memory = self.process.memory;
        let named = futex_user(names);
        // Rust and the BEAM wait through `syscall`. What follows their word is the user's data.
        let module = stack.frames.first().map(|top| self.module_name(top)).unwrap_or_default();
        let top = names.first().map_or("", |name| bare(name));
        let has = |part| names.iter().any(|name| name.contains(part));
        let is_musl = module.contains("musl") || module == "libc.so" || has("__timedwait");
        let is_glibc = ["libc.so.", "libc-", "libpthread"].iter().any(|it| module.starts_with(it));
        let is_static = ["lll_", "futex_", "pthread_"].iter().any(|it| top.starts_with(it));
        let by_c_library = top != "syscall" && (is_glibc || is_musl || is_static);
        let may_be = |kind| by_c_library && named.is_none_or(|named| named == kind);
        let is_there = |id: &u64| self.threads.iter().any(|thread| thread.id == *id);

        let lock =
            |on, (address, owner)| Wait { on, address: Some(address), owner, ..Wait::default() };
        if let Some(mutex) = futex.mutex(memory).filter(|_| may_be(Awaited::Lock)) {
            return lock(Awaited::Mutex, mutex);
        }
        if let Some(id) = futex.joined_thread().filter(|id| may_be(Awaited::Thread) && is_there(id))
        {
            return Wait { on: Awaited::Thread, owner: Some(id), ..Wait::default() };
        }
        match named.unwrap_or(Awaited::Futex) {
            Awaited::RwLock if by_c_library && !is_musl && has("pthread_rwlock_") => {
                lock(Awaited::RwLock, futex.glibc_rwlock(memory))
            }
            // parking_lot and the BEAM give each thread a word of its own, which says nothing of the lock.
            on if on.is_lock() && (by_c_library || has("_contended")) => {
                lock(on, (futex.address, None))
            }
            on => Wait { on, ..Wait::default() },
        }
    }

    fn arguments(&self, thread: &Thread) -> Option<[u64; 3]> {
        let registers = thread.registers.as_ref()?;
        match self.process.os {
            Os::Linux => call::arguments(registers, self.process.memory),
            Os::MacOs => process::module_at(self.process.modules, registers.pc())
                .filter(|module| module.name().starts_with("libsystem_kernel"))
                .map(|_| [0; 3]),
        }
    }

    fn name(&self, frame: &RawFrame) -> String {
        let address = frame.code_address();
        let module = process::module_at(self.process.modules, address);
        let symbol = module.and_then(|it| self.symbols.resolve(it, address, Detail::Names).pop());
        symbol.and_then(|symbol| symbol.function).unwrap_or_default()
    }

    fn module_name(&self, frame: &RawFrame) -> String {
        let module = process::module_at(self.process.modules, frame.code_address());
        module.map(process::Module::name).unwrap_or_default()
    }
}

fn futex_user(names: &[String]) -> Option<Awaited> {
    let is_called = |part: &str| names.iter().any(|name| name.contains(part));
    let row = FUTEX_USERS.iter().find(|(_, parts)| parts.split_ascii_whitespace().any(is_called));
    row.map(|&(on, _)| on)
}

/// `read` for `__GI___libc_read`, and for `read@@GLIBC_2.2.5`.
fn bare(name: &str) -> &str {
    let name = name.trim_start_matches("__GI_").trim_start_matches('_').trim_start_matches("libc_");
    name.split(['@', '.', '$']).next().unwrap_or_default()
}
