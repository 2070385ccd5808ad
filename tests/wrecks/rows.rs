//! Each thing that the crash path assumes about a process, broken.

use crate::row::{Left, Row, row};

const RECURSION: &[&str] = &["descend", "enter_recursion", "by_name"];

/// Makes each row a test of that name.
macro_rules! wrecks {
    ($($name:ident: $row:expr,)*) => {
        pub(super) const ROWS: &[Row] = &[$($row),*];
        $(#[test] fn $name() { crate::holds_and_is_in_the_docs(&$row) })*
    };
}

wrecks! {
    // Memory.
    double_free: row("Double free, with malloc's lock held", "idle_threads=1 load init double_free").dies("abort", &["step_double_free", "main"]).needing_glibc(),
    double_free_and_exec_denied: row("The same, and exec denied", "load init deny=execve new_thread=double_free").dies("abort", &["step_double_free", "take_on_thread"]).leaves(Left::Fork, "exec was denied").needing_glibc(),
    whole_heap_overwritten: row("The whole heap overwritten, so that our handler faults", "load init wipe_heap null_write").needing_glibc(),
    loader_lock_held: row("The loader's lock held", "load init holding_loader_lock=new_thread=null_write"),
    loader_lock_held_and_exec_denied: row("The loader's lock held, and exec denied", "load init deny=execve holding_loader_lock=new_thread=null_write").leaves(Left::Fork, "exec was denied"),
    loader_list_of_modules_corrupt: row("The loader's list of modules corrupt", "load init break_loader_list null_write"),
    environ_wild: row("`environ` wild", "load init break_environment null_write"),
    wild_stack_pointer: row("A wild stack pointer", "load init wild_stack_pointer").dies("segfault", &["step_wild_stack_pointer"]),
    smashed_stack: row("A smashed stack", "load init smash_stack").dies("segfault", &["step_smash_stack"]),
    thread_locals_and_control_block_overwritten: row("A thread's locals and control block overwritten", "load init new_thread=smash_thread").dies("segfault", &["step_smash_thread"]),
    coroutine_stack_overflowed: row("A coroutine's stack overflowed", "load init in_coroutine=overflow").dies("stack_overflow", RECURSION).needing_glibc(),
    call_through_null: row("A call through null", "load init call_null").dies("segfault", &["call_at", "by_name"]),
    call_into_unloaded_library: row("A call into an unloaded library", "load init call_unloaded=./libplain.so").dies("segfault", &["step_call_unloaded", "main"]).needing_glibc(),
    // Size.
    thousands_of_threads: row("2,000 threads", "load init idle_threads=2000 null_write"),
    gigabytes_resident: row("4 GiB resident", "load init fill_memory=4096 null_write"),
    many_mappings: row("60,000 mappings", "load init make_mappings=60000 null_write"),
    huge_stack_overflowed: row("A 1 GiB stack overflowed", "load init huge_thread=overflow").dies("stack_overflow", RECURSION),
    // Threads, and the point in the process's life.
    many_crash_at_once: row("16 threads crash at once", "load init all_at_once=null_write"),
    many_crash_under_a_handler_that_exits: row("The same, under a handler that calls `exit`", "load init handler=exit all_at_once=null_write"),
    many_crash_under_a_handler_that_exits_at_once: row("The same, under a handler that calls `_exit`", "load init handler=_exit all_at_once=null_write"),
    two_threads_call_exit_0_meanwhile: row("Two threads call `exit(0)` meanwhile, and ptrace is denied", "make_reports idle_threads=1 load init deny=ptrace during_report=exit during_report=exit null_write").lacks("ptrace was denied"),
    another_thread_aborts_meanwhile: row("Another thread aborts meanwhile", "make_reports load init during_report=abort null_write"),
    thread_cancelled_and_exec_denied: row("The thread has been cancelled, and exec is denied", "load init deny=execve cancel_self null_write").leaves(Left::Fork, "exec was denied"),
    main_thread_ended: row("The main thread has ended", "load init after_main_thread=null_write"),
    inside_exit: row("Inside `exit`", "load at_exit=null_write init"),
    inside_thread_destructors: row("Inside a thread's destructors", "load init new_thread=at_thread_exit=null_write"),
    forked_child: row("A forked child", "load init in_child=overflow").dies("stack_overflow", RECURSION),
    child_of_vfork: row("A child of `vfork`", "load init in_vfork_child=null_write"),
    daemon_with_every_descriptor_closed: row("A daemon, with every descriptor closed", "load init in_child=daemonise=null_write"),
    // Signals.
    inside_another_signal_handler: row("Inside another signal's handler", "load init in_signal_handler=null_write"),
    sigsegv_ignored: row("SIGSEGV ignored", "load init ignore_signal=11 null_write").leaves(Left::Nothing, ""),
    sigabrt_ignored: row("SIGABRT ignored", "load init ignore_signal=6 abort").dies("abort", &["give_up"]),
    sigabrt_handled_and_handler_returns: row("SIGABRT handled, and the handler returns", "load init abort_handler=nothing abort").dies("abort", &["give_up"]).needing_glibc(),
    sigchld_ignored: row("SIGCHLD ignored", "load init ignore_signal=17 null_write"),
    thread_started_with_every_signal_blocked: row("A thread started with every signal blocked", "load init block_signals new_thread=null_write").leaves(Left::Nothing, ""),
    thread_that_blocked_every_signal_itself_faults: row("A thread that blocked every signal itself faults", "load init block_signals null_write").leaves(Left::Nothing, ""),
    abort_with_every_signal_blocked: row("The same thread aborts", "load init block_signals abort").dies("abort", &["give_up"]),
    timer_signal_pending: row("A timer's signal is pending", "load init timer_pending null_write"),
    timer_goes_off_meanwhile: row("A timer goes off meanwhile", "make_reports idle_threads=1 load init deny=ptrace during_report=kill_self=14 null_write").lacks("ptrace was denied"),
    sigterm_comes_meanwhile: row("SIGTERM comes meanwhile", "make_reports idle_threads=1 load init deny=ptrace during_report=kill_self=15 null_write").lacks("ptrace was denied"),
    sigsegv_sent_by_kill: row("SIGSEGV sent by `kill`", "load init kill_self=11").dies("segfault", &["main"]),
    small_alternate_stack: row("An 8 KiB alternate stack of the host's", "load init small_signal_stack overflow").dies("stack_overflow", RECURSION),
    overflow_under_handler_without_alternate_stack: row("Overflow under a handler that has no alternate stack", "load init handler=abort overflow").dies("stack_overflow", RECURSION),
    // The reporter.
    reporter_crashes: row("The reporter crashes", "load init hide_filters kill_for=pread64 null_write").leaves(Left::Handler, "the reporter crashed"),
    reporter_killed: row("The reporter is killed", "load init kill_reporter null_write").leaves(Left::Handler, "the reporter was killed"),
    reporter_stuck: row("The reporter is stuck", "load init stall_reporter null_write").leaves(Left::Handler, "missed its deadline"),
    // Descriptors and limits.
    no_free_descriptor: row("No free descriptor", "load init use_all_descriptors null_write"),
    every_descriptor_closed_and_reused: row("Every descriptor closed and reused", "load init reuse_descriptors null_write"),
    hard_limit_of_no_descriptors: row("A hard limit of no descriptors", "load init forbid_descriptors null_write").leaves(Left::StandardError, ""),
    file_size_limit_of_0: row("A file size limit of 0", "load init limit_file_size null_write"),
    hard_file_size_limit_of_4_kib: row("A hard file size limit of 4 KiB", "load init cap_file_size null_write").leaves(Left::StandardError, ""),
    no_address_space_left: row("No address space left", "load init use_all_address_space null_write"),
    no_signal_can_be_queued: row("No signal can be queued", "old_thread limit_signals load init panic=lost").dies("panic", &["check_index"]),
    limit_on_cpu_time_reached_meanwhile: row("The limit on CPU time is reached meanwhile", "make_reports idle_threads=1 load init deny=ptrace during_report=use_all_time null_write").lacks("ptrace was denied"),
    small_stack_limit: row("A 16 KiB stack limit", "load init limit_stack null_write").leaves(Left::Fork, "exec was denied"),
    // Permissions.
    ptrace_denied_by_seccomp: row("ptrace denied by seccomp", "idle_threads=1 load init deny=ptrace null_write").lacks("ptrace was denied"),
    ptrace_fatal_under_seccomp: row("ptrace fatal under seccomp", "idle_threads=1 load init kill_for=ptrace null_write").lacks("ptrace is forbidden"),
    strace_attached: row("strace attached", "strace idle_threads=1 load init null_write").lacks("a debugger or tracer, is attached"),
    exec_denied: row("exec denied", "load init deny=execve null_write").leaves(Left::Fork, "exec was denied"),
    exec_fatal_under_seccomp: row("exec fatal under seccomp", "load init kill_for=execve null_write").leaves(Left::Fork, "exec was denied"),
    no_new_process_by_seccomp: row("No new process, by seccomp", "load init deny=clone null_write").leaves(Left::Handler, "no new process"),
    under_landlock: row("Under Landlock", "load landlock init null_write"),
    new_process_raises_sigsys: row("A new process raises SIGSYS", "load init trap=clone null_write").leaves(Left::Handler, "no new process"),
    sigaction_denied: row("`sigaction` denied", "load init deny=rt_sigaction null_write"),
    no_new_process_by_rlimit_nproc: row("No new process, by `RLIMIT_NPROC`", "load start_as_nobody init limit_processes null_write").leaves(Left::Handler, "no new process").needing_root(),
    ordinary_user: row("An ordinary user", "idle_threads=1 load start_as_nobody init null_write").needing_root(),
    ordinary_user_with_closed_umask: row("An ordinary user whose umask is 0777", "load start_as_nobody close_umask init null_write").needing_root(),
    ordinary_user_not_dumpable: row("An ordinary user, not dumpable", "idle_threads=1 load become_nobody init null_write").leaves(Left::Fork, "not dumpable").needing_root(),
    root_dropped_after_init: row("Root dropped after `init`", "load init become_nobody null_write").falls_back().leaves(Left::Fork, "the usual directory").needing_root(),
    real_and_effective_user_differ: row("Real and effective user differ", "load effective_nobody init null_write").leaves(Left::Fork, "exec was denied").needing_root(),
    setuid_executable: row("A setuid executable", "restart_setuid load init_in=own null_write").under("own", ", where its code says").leaves(Left::Fork, "exec was denied").needing_root(),
    // Namespaces.
    no_proc: row("No `/proc`", "hide_proc idle_threads=1 load init null_write").leaves(Left::Fork, "/proc is not mounted").needing_root(),
    chroot_after_init: row("`chroot` after `init`", "load_by_full_path init enter_jail null_write").leaves(Left::Unnamed, "/proc is not mounted").under("jail", ", inside the new root").needing_root(),
    new_user_mount_and_network_namespaces: row("New user, mount and network namespaces", "load init in_child=unshare_all=null_write").leaves(Left::Fork, "exec was denied").needing_root(),
    new_pid_namespace_for_its_children: row("A new PID namespace for its children", "idle_threads=1 load init unshare_pids null_write").leaves(Left::Handler, "no new process").needing_root(),
    pid_1_of_namespace: row("PID 1 of a namespace", "become_pid_1 mount_proc idle_threads=1 load init null_write").needing_root(),
    pid_1_with_its_parent_proc: row("PID 1, with its parent's `/proc`", "become_pid_1 old_thread load init on_old_thread=overflow").dies("stack_overflow", RECURSION).needing_root(),
    pid_1_aborts: row("PID 1 aborts", "become_pid_1 mount_proc load init abort").dies("abort", &["give_up"]).needing_root(),
    pid_1_meets_breakpoint: row("PID 1 meets a breakpoint", "become_pid_1 mount_proc load init breakpoint").dies("trap", &["breakpoint"]).needing_root(),
    // Names and paths.
    library_deleted: row("The library deleted", "load init delete=libvictim.so null_write"),
    library_replaced: row("The library replaced", "load init replace_library=libplain.so null_write"),
    library_replaced_for_ordinary_user: row("The library replaced, for an ordinary user", "load start_as_nobody init replace_library=libplain.so null_write").needing_root(),
    library_replaced_before_init: row("The library replaced before `init`", "load start_as_nobody replace_library=libplain.so init null_write").dies("segfault", &["main"]).leaves(Left::Fork, "libvictim.so").needing_root(),
    library_overwritten_in_place: row("The library overwritten in place", "own_copy=libvictim.so load init empty_in_place=libvictim.so null_write").leaves(Left::Nothing, ""),
    another_library_on_stack_overwritten_in_place: row("Another library on the stack overwritten in place", "own_copy=libplain.so load init overwrite_caller=null_write").dies("segfault", &["store_cell", "by_name"]).lacks("overwritten in place").needing_glibc(),
    library_disk_remounted_noexec: row("The library's disk remounted `noexec`", "own_mount load init forbid_exec null_write").leaves(Left::Fork, "exec was denied").needing_root(),
    paths_with_newline_and_not_utf_8: row("Paths with a newline, and not UTF-8", "move_to=odd load init null_write").under("moved", ""),
    long_library_path: row("The library's path is 3,000 bytes long", "move_to=deep load init null_write"),
    executable_deleted: row("The executable deleted", "load init delete=host null_write").dies("segfault", &["store_cell", "main"]),
    started_by_naming_loader: row("Started by naming the loader", "restart_by_loader load init null_write").needing_glibc(),
    working_directory_deleted: row("The working directory deleted", "load init change_directory null_write"),
    environment_cleared: row("The environment cleared", "load init clear_environment null_write"),
    control_characters_in_thread_name: row("Control characters in the thread's name", "load init odd_thread_name null_write"),
    // The disk and standard error.
    report_directory_removed: row("The report directory removed", "load init remove_reports null_write"),
    report_directory_is_a_symlink: row("A symlink planted in its place", "load init plant_symlink null_write").falls_back(),
    full_disk: row("A full disk", "make_reports load init full_disk null_write").falls_back().needing_root(),
    read_only_disk: row("A read-only disk", "make_reports load init read_only_disk null_write").falls_back().needing_root(),
    nothing_writable: row("Nothing writable", "load init nothing_writable null_write").leaves(Left::StandardError, "").needing_root(),
    standard_error_closed: row("Standard error closed", "close_stderr load init null_write"),
    standard_error_broken_pipe: row("Standard error a broken pipe", "broken_stderr load init null_write"),
    standard_error_full_pipe: row("Standard error a full pipe", "full_stderr load init null_write"),
}
