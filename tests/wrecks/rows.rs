//! Each thing that the crash path assumes about a process, broken.

use super::{Left, Row};

const NULL_WRITE: &[&str] = &["store_cell", "update_table", "by_name"];
const RECURSION: &[&str] = &["descend", "enter_recursion", "by_name"];
const DOUBLE_FREE: &[&str] = &["step_double_free", "main"];

const fn row(state: &'static str, steps: &'static str) -> Row {
    Row {
        state,
        steps,
        kind: "segfault",
        calls: NULL_WRITE,
        left: Left::Exec,
        missing: "",
        fallback: "",
        needs_root: false,
    }
}

impl Row {
    const fn dies(self, kind: &'static str, calls: &'static [&'static str]) -> Self {
        Self { kind, calls, ..self }
    }

    const fn leaves(self, left: Left, missing: &'static str) -> Self {
        Self { left, missing, ..self }
    }

    const fn lacks(self, missing: &'static str) -> Self {
        Self { missing, ..self }
    }

    const fn falls_back(self, fallback: &'static str) -> Self {
        Self { fallback, missing: "the usual directory", ..self }
    }

    const fn needing_root(self) -> Self {
        Self { needs_root: true, ..self }
    }
}

#[rustfmt::skip]
pub(super) const ROWS: &[Row] = &[
    // Memory.
    row("Double free, with malloc's lock held", "idle_threads=1 load init double_free").dies("abort", DOUBLE_FREE),
    row("The same, and exec denied", "idle_threads=1 load init deny=execve double_free").dies("abort", DOUBLE_FREE).leaves(Left::Fork, "exec was denied"),
    row("The whole heap overwritten, so that our handler faults", "load init wipe_heap null_write"),
    row("The loader's lock held", "load init holding_loader_lock=new_thread=null_write"),
    row("The loader's list of modules corrupt", "load init break_loader_list null_write"),
    row("`environ` wild", "load init break_environment null_write"),
    row("A wild stack pointer", "load init wild_stack_pointer").dies("segfault", &["step_wild_stack_pointer"]),
    row("A smashed stack", "load init smash_stack").dies("segfault", &["step_smash_stack"]),
    row("A call through null", "load init call_null").dies("segfault", &["call_at", "by_name"]),
    row("A call into an unloaded library", "load init call_unloaded=./libplain.so").dies("segfault", &["step_call_unloaded", "main"]),
    // Size.
    row("2,000 threads", "load init idle_threads=2000 null_write"),
    row("4 GiB resident", "load init fill_memory=4096 null_write"),
    row("A 1 GiB stack overflowed", "load init huge_thread=overflow").dies("stack_overflow", RECURSION),
    // Threads, and the point in the process's life.
    row("16 threads crash at once", "load init all_at_once=null_write"),
    row("Another thread calls `exit(0)` meanwhile, and ptrace is denied", "make_reports load init deny=ptrace race_to_exit null_write").lacks("ptrace was denied"),
    row("The main thread has ended", "load init after_main_thread=null_write"),
    row("Inside `exit`", "load at_exit=null_write init"),
    row("Inside a thread's destructors", "load init new_thread=at_thread_exit=null_write"),
    row("A forked child", "load init in_child=overflow").dies("stack_overflow", RECURSION),
    // Signals.
    row("Inside another signal's handler", "load init in_signal_handler=null_write"),
    row("SIGSEGV ignored", "load init ignore_signal=11 null_write"),
    row("SIGABRT ignored", "load init ignore_signal=6 abort").dies("abort", &["give_up"]),
    row("SIGABRT handled, and the handler returns", "load init abort_handler=nothing abort").dies("abort", &["give_up"]),
    row("SIGCHLD ignored", "load init ignore_signal=17 null_write"),
    row("A thread started with every signal blocked", "load init block_signals new_thread=null_write"),
    row("SIGSEGV sent by `kill`", "load init kill_self=11").dies("segfault", &["main"]),
    row("An 8 KiB alternate stack of the host's", "load init small_signal_stack overflow").dies("stack_overflow", RECURSION),
    row("Overflow under a handler that has no alternate stack", "load init handler=abort overflow").dies("stack_overflow", RECURSION),
    // The reporter.
    row("The reporter crashes", "load init kill_for=pread null_write").leaves(Left::Handler, "the reporter crashed"),
    row("The reporter is killed", "load init kill_reporter null_write").leaves(Left::Handler, "the reporter was killed"),
    row("The reporter is stuck", "load init stall_reporter null_write").leaves(Left::Handler, "missed its deadline"),
    // Descriptors and limits.
    row("No free descriptor", "load init use_all_descriptors null_write"),
    row("Our descriptor closed and reused", "load init reuse_descriptors null_write"),
    row("A hard limit of no descriptors", "load init forbid_descriptors null_write").leaves(Left::StandardError, ""),
    row("A file size limit of 0", "load init limit_file_size null_write"),
    row("A 16 KiB stack limit", "load init limit_stack null_write").leaves(Left::Fork, "exec was denied"),
    // Permissions.
    row("ptrace denied by seccomp", "idle_threads=1 load init deny=ptrace null_write").lacks("ptrace was denied"),
    row("ptrace fatal under seccomp", "idle_threads=1 load init kill_for=ptrace null_write").lacks("ptrace is forbidden"),
    row("strace attached", "strace idle_threads=1 load init null_write").lacks("a debugger or tracer, is attached"),
    row("exec denied", "load init deny=execve null_write").leaves(Left::Fork, "exec was denied"),
    row("exec fatal under seccomp", "load init kill_for=execve null_write").leaves(Left::Fork, "exec was denied"),
    row("No new process, by seccomp", "load init deny=clone null_write").leaves(Left::Handler, "no new process"),
    row("A new process raises SIGSYS", "load init trap=clone null_write").leaves(Left::Handler, "no new process"),
    row("No new process, by `RLIMIT_NPROC`", "load start_as_nobody init limit_processes null_write").leaves(Left::Handler, "no new process").needing_root(),
    row("An ordinary user", "idle_threads=1 load start_as_nobody init null_write").needing_root(),
    row("An ordinary user, not dumpable", "idle_threads=1 load become_nobody init null_write").leaves(Left::Fork, "not dumpable").needing_root(),
    row("Root dropped after `init`", "load init become_nobody null_write").falls_back("state/lastgasp").leaves(Left::Fork, "the usual directory").needing_root(),
    row("Real and effective user differ", "load effective_nobody init null_write").leaves(Left::Fork, "exec was denied").needing_root(),
    // Namespaces.
    row("No `/proc`", "hide_proc idle_threads=1 load init null_write").leaves(Left::Fork, "/proc is not mounted").needing_root(),
    row("PID 1 of a namespace", "become_pid_1 mount_proc idle_threads=1 load init null_write").needing_root(),
    row("PID 1, with its parent's `/proc`", "become_pid_1 old_thread load init on_old_thread=overflow").dies("stack_overflow", RECURSION).needing_root(),
    row("PID 1 aborts", "become_pid_1 mount_proc load init abort").dies("abort", &["give_up"]).needing_root(),
    row("PID 1 meets a breakpoint", "become_pid_1 mount_proc load init breakpoint").dies("trap", &["breakpoint"]).needing_root(),
    // Names and paths.
    row("The library deleted", "load init delete=libvictim.so null_write"),
    row("The library replaced", "load init replace_library=libplain.so null_write"),
    row("The library replaced, for an ordinary user", "load start_as_nobody init replace_library=libplain.so null_write").needing_root(),
    row("The library replaced before `init`", "load start_as_nobody replace_library=libplain.so init null_write").dies("segfault", &["main"]).leaves(Left::Fork, "libvictim.so").needing_root(),
    row("The executable deleted", "load init delete=host null_write").dies("segfault", &["store_cell", "main"]),
    row("The working directory deleted", "load init change_directory null_write"),
    row("The environment cleared", "load init clear_environment null_write"),
    row("Control characters in the thread's name", "load init odd_thread_name null_write"),
    // The disk and standard error.
    row("The report directory removed", "load init remove_reports null_write"),
    row("A symlink planted in its place", "load init plant_symlink null_write").falls_back("state/lastgasp"),
    row("A full disk", "make_reports load init full_disk null_write").falls_back("state/lastgasp").needing_root(),
    row("A read-only disk", "make_reports load init read_only_disk null_write").falls_back("state/lastgasp").needing_root(),
    row("Nothing writable", "load init nothing_writable null_write").leaves(Left::StandardError, "").needing_root(),
    row("Standard error closed", "close_stderr load init null_write"),
    row("Standard error a broken pipe", "load init broken_stderr null_write"),
    row("Standard error a full pipe", "load init full_stderr null_write"),
];
