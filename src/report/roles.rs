//! Whose code each frame is: the user's, a library's, or plumbing that the summary folds away.

use super::{Frame, Language, Module, Report};

/// The C library's and the C++ runtime's ways to end a process, and to start one or a thread.
const C_MACHINERY: &str = "raise gsignal abort pthread_kill pthread_kill_implementation \
    pthread_kill_internal assert_fail assert_fail_base assert_rtn libc_message libc_message_impl \
    libc_message_wrapper libc_fatal malloc_printerr fortify_fail stack_chk_fail chk_fail exit \
    run_exit_handlers cxa_throw cxa_rethrow cxa_call_terminate gxx_personality_v0 restore_rt \
    kernel_rt_sigreturn sigtramp start libc_start_main libc_start_main_impl libc_start_call_main \
    start_thread thread_start pthread_start clone clone3";

/// How the names of Rust's and C++'s own plumbing begin.
const MACHINERY_PREFIXES: &str = "std::panicking:: std::panic:: core::panicking:: core::panic:: \
    std::rt:: std::sys::backtrace:: std::sys_common::backtrace:: std::process::abort \
    std::process::exit std::sys::pal::unix::abort_internal std::sys::pal::unix::os::exit \
    std::sys::exit:: std::thread::lifecycle:: std::thread::Builder::spawn \
    std::sys::thread::unix::Thread::new std::sys::pal::unix::thread::Thread::new \
    std::sys::thread::unix::Thread>::new std::thread::Builder>::spawn \
    std::alloc::rust_oom std::alloc::default_alloc_error_hook alloc::alloc::handle_alloc_error \
    alloc::raw_vec::handle_error core::ops::function:: core::result::unwrap_failed \
    core::option::unwrap_failed core::option::expect_failed panic_abort:: panic_unwind:: \
    rust_begin_unwind rust_panic __rust_start_panic __rust_abort __rust_try __rustc:: _Unwind_ \
    __rust_alloc_error_handler std::terminate __cxxabiv1:: __gnu_cxx::__verbose_terminate_handler";

/// The same plumbing by its file in Rust's `library/`, since an inlined call may have a bare name.
const MACHINERY_FILES: &str = "std/src/panicking.rs std/src/panic.rs std/src/rt.rs \
    std/src/sys/backtrace.rs std/src/thread/lifecycle.rs core/src/panicking.rs core/src/panic.rs \
    core/src/panic/unwind_safe.rs core/src/ops/function.rs";

const LIBRARY_CRATES: &str = "std core alloc hashbrown compiler_builtins rustler __gnu_cxx";
const LIBRARY_PATHS: &str = "/rustc/ /rust/deps/ /rustlib/src/ /registry/src/ /git/checkouts/ \
    /usr/include/ /include/c++/ /include/lean/";

const SYSTEM_MODULES: &str = "libc. libc- libm. libdl. libpthread librt. ld-linux ld-musl \
    libgcc_s. libstdc++. libc++ libunwind. libjemalloc. linux-vdso linux-gate [vdso] libsystem_ \
    libdyld. dyld";
const SYSTEM_DIRS: &str = "/lib /lib64 /usr/lib /usr/lib64 /usr/lib/system";
const RUNTIME_MODULES: &str = "beam. libleanshared libInit_shared libLake_shared libgmp. libuv. \
    libjvm.";
const HOSTS_DEPENDENCIES: &str = "libz. libzstd. libtinfo";
const RUNTIME_PROGRAMS: &str = "lean lake java";
/// How the functions of the runtime that a compiled Lean program links statically begin.
const LEAN_RUNTIME: &str = "lean_ lean:: mi_ _mi_ __gmp";

/// The modules of OTP and Elixir that most often stand between a user's code and a NIF.
const ERLANG_LIBRARY: &str = "erlang erts_internal init code_server erl_eval escript shell lists \
    maps timer proc_lib gen gen_server gen_statem gen_event supervisor application_master rpc erpc \
    elixir elixir_compiler Elixir.Enum Elixir.Stream Elixir.Code Elixir.Kernel.CLI Elixir.Task \
    Elixir.Task.Supervised Elixir.Agent.Server Elixir.Mix.Task Elixir.ExUnit.Runner \
    Elixir.IEx Elixir.Module.ParallelChecker Elixir.Kernel.ParallelCompiler elixir_module \
    elixir_lexical elixir_dispatch elixir_expand elixir_erl_compiler";

const MIX: &str = "Elixir.Mix.CLI Elixir.Mix.Tasks.Run Elixir.Mix.Tasks.Test";

fn words(list: &'static str) -> impl Iterator<Item = &'static str> {
    list.split_ascii_whitespace()
}

#[inline(never)]
fn is_among(name: &str, list: &'static str) -> bool {
    words(list).any(|word| word == name)
}

#[inline(never)]
fn starts_with_any(name: &str, list: &'static str) -> bool {
    words(list).any(|word| name.starts_with(word))
}

/// Adds to the `machinery` and `own_code` marks that the hosts have set.
pub(super) fn assign(report: &mut Report) {
    let system = SystemModules::of(&report.modules);
    report.change_stacks(&|frames| mark(frames, &system));
}

fn mark(frames: &mut [Frame], system: &SystemModules) {
    // Outermost first, so that an inlined call knows the function that it is part of.
    let (mut within_lastgasp, mut within_machinery) = (false, false);
    for frame in frames.iter_mut().rev() {
        if frame.language != Language::Native {
            // Only the Lean host can tell whose a Lean function is: its name does not say.
            let is_erlang = frame.language == Language::Erlang;
            frame.own_code |= is_erlang && !frame.machinery && !is_erlang_library(frame);
            continue;
        }
        let in_system = system.contains(frame);
        within_lastgasp = is_lastgasp(frame) || (frame.inlined && within_lastgasp);
        let library = in_system || is_library(frame);
        frame.machinery |= within_lastgasp
            || is_machinery(frame, in_system)
            || (frame.inlined && within_machinery && library);
        within_machinery = frame.machinery;
        frame.own_code |= !frame.machinery && !library;
    }
    fold_callees_of_machinery(frames, system);
    fold_glue(frames);
    fold_nif_wrapper(frames);
}

/// Folds the frames that `#[rustler::nif]` generates. They all have the attribute's line.
fn fold_nif_wrapper(frames: &mut [Frame]) {
    let is_entry =
        |frame: &Frame| frame.function.as_ref().is_some_and(|f| f.ends_with("::nif_func"));
    let Some(entry) = frames.iter().position(is_entry) else { return };
    let place = (frames[entry].file.clone(), frames[entry].line);
    let is_wrapper =
        |frame: &Frame| frame.line.is_some() && (&frame.file, frame.line) == (&place.0, place.1);
    // It stays where it is all there is: the NIF's body may have been inlined without a trace.
    let Some(body) = frames[..entry].iter().position(|frame| frame.own_code && !is_wrapper(frame))
    else {
        return;
    };
    for frame in frames[body..=entry].iter_mut().filter(|frame| is_wrapper(frame)) {
        (frame.machinery, frame.own_code) = (true, false);
    }
}

/// Folds iterators and the like, inlined between two of the user's calls, and the `main` that rustc writes.
fn fold_glue(frames: &mut [Frame]) {
    let first_own = frames.iter().position(|frame| frame.own_code).unwrap_or(frames.len());
    let mut starts_rust = false;
    for frame in frames.iter_mut().skip(first_own) {
        let name = frame.function.as_deref().unwrap_or_default();
        if (frame.inlined && is_standard(frame)) || (starts_rust && name == "main") {
            (frame.machinery, frame.own_code) = (true, false);
        }
        starts_rust = name.starts_with("std::rt::lang_start");
    }
}

/// What `abort` or a panic calls is plumbing too, even where it has no name.
fn fold_callees_of_machinery(frames: &mut [Frame], system: &SystemModules) {
    let is_support =
        |frame: &Frame| frame.machinery || system.contains(frame) || is_standard(frame);
    let top = frames.iter().take_while(|frame| is_support(frame)).count();
    // A fault inside `malloc` stays in view, though our allocator called it.
    let ends_process = |frame: &Frame| {
        let name = frame.function.as_deref().unwrap_or_default();
        let marks = ["abort", "raise", "panic_fmt", "assert_fail", "terminate", "snapshot"];
        frame.machinery && marks.iter().any(|mark| name.contains(mark))
    };
    if let Some(last) = frames[..top].iter().rposition(ends_process) {
        frames[..last].iter_mut().for_each(|frame| frame.machinery = true);
    }
}

fn is_lastgasp(frame: &Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default().trim_start_matches('<');
    let in_our_sources = |file: &str| {
        let package = file.split_once("/src/").map_or("", |(package, _)| package);
        package.ends_with("/lastgasp") && frame.inlined && !name.contains("::")
    };
    name.starts_with("lastgasp::")
        || frame
            .module
            .as_deref()
            .is_some_and(|module| super::is_plugin(module) || module == super::UNLOADED_COPY)
        || frame.file.as_deref().is_some_and(in_our_sources)
}

fn is_machinery(frame: &Frame, in_system: bool) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    let c_name = name.trim_start_matches("__GI_").trim_start_matches('_');
    let c_name = c_name.split(['@', '.']).next().unwrap_or_default();
    let standard_file = frame.file.as_deref().and_then(|file| file.rsplit_once("/library/"));
    // A user's function may well be called `start` or `raise`.
    (in_system && is_among(c_name, C_MACHINERY))
        || name == "_start"
        || starts_with_any(name.trim_start_matches('<'), MACHINERY_PREFIXES)
        || standard_file.is_some_and(|(_, file)| is_among(file, MACHINERY_FILES))
}

/// In a library without symbols every frame counts as the user's: nothing says otherwise.
fn is_library(frame: &Frame) -> bool {
    let in_runtime = |module: &str| {
        starts_with_any(module, RUNTIME_MODULES) || is_among(module, RUNTIME_PROGRAMS)
    };
    let in_dependency = |file: &str| words(LIBRARY_PATHS).any(|path| file.contains(path));
    frame.module.as_deref().is_none_or(in_runtime)
        || frame.file.as_deref().is_some_and(in_dependency)
        || is_standard(frame)
        || is_linked_lean_runtime(frame)
}

/// A user's FFI functions often start with `lean_` too, but may have lines or a library of their own.
fn is_linked_lean_runtime(frame: &Frame) -> bool {
    frame.file.is_none()
        && frame
            .module
            .as_ref()
            .is_some_and(|module| !module.contains(".so") && !module.ends_with(".dylib"))
        && frame.function.as_ref().is_some_and(|name| starts_with_any(name, LEAN_RUNTIME))
}

/// Whether the frame is native code of the user's, or of a dependency: not the host's or the C runtime's.
pub(crate) fn is_guest_code(frame: &Frame) -> bool {
    let is_hosts = |module: &str| {
        let lists = [RUNTIME_MODULES, SYSTEM_MODULES, HOSTS_DEPENDENCIES];
        lists.iter().any(|list| starts_with_any(module, list)) || is_among(module, RUNTIME_PROGRAMS)
    };
    let is_plumbing = frame.machinery
        || frame.inlined
        || frame.module.as_deref().is_none_or(is_hosts)
        || frame.file.as_ref().is_some_and(|file| file.contains("/include/lean/"))
        || is_standard(frame)
        || is_linked_lean_runtime(frame);
    frame.language == Language::Native && (frame.own_code || !is_plumbing)
}

/// The modules that may hold the user's code: not the system's, a host's or our plugin.
pub(crate) fn guest_modules(modules: &[crate::process::Module]) -> Vec<crate::process::Module> {
    let system = SystemModules::of(&modules.iter().map(Module::from).collect::<Vec<_>>());
    let is_guest = |module: &&crate::process::Module| {
        let frame = Frame { module: Some(module.name()), ..Frame::default() };
        !(system.contains(&frame) || is_library(&frame) || is_lastgasp(&frame))
    };
    modules.iter().filter(is_guest).cloned().collect()
}

/// Whether the frame is in Lean's `instantiateMVars`, by its name in Lean or in C++.
pub(crate) fn instantiates_metavariables(frame: &Frame) -> bool {
    const STARTS: &str = "Lean.instantiateMVars Lean.instantiateExprMVars \
        Lean.instantiateLevelMVars lean_instantiate_expr_mvars lean_instantiate_level_mvars \
        lean::instantiate_mvars lean::instantiate_lmvars";
    frame.function.as_ref().is_some_and(|name| starts_with_any(name, STARTS))
}

/// Whether the frame is in Rust's or C++'s standard library.
pub(crate) fn is_standard(frame: &Frame) -> bool {
    frame.file.as_deref().is_some_and(|file| file.starts_with("/rustc/"))
        || frame.function.as_deref().is_some_and(has_library_name)
}

/// `<Type as Trait>::method` is the user's if either the type or the trait is.
fn has_library_name(name: &str) -> bool {
    let in_library = |path: &str| {
        let path = path.trim_start_matches(['<', '&', '*', '[', '(']);
        let path =
            ["mut ", "const ", "dyn "].iter().fold(path, |p, word| p.trim_start_matches(word));
        path.split_once("::").map(|(root, _)| is_among(root, LIBRARY_CRATES))
    };
    match name.strip_prefix('<').and_then(|name| name.split_once(" as ")) {
        Some((kind, interface)) => {
            in_library(kind) != Some(false) && in_library(interface) == Some(true)
        }
        None => in_library(name) == Some(true) || name.starts_with("__rdl_"),
    }
}

fn is_erlang_library(frame: &Frame) -> bool {
    let Some(name) = frame.function.as_deref() else { return true };
    let module = name.split(':').next().unwrap_or_default().trim_matches('\'');
    is_among(module, ERLANG_LIBRARY) || module.starts_with("Elixir.IEx.") || is_among(module, MIX)
}

/// The names of the operating system's own libraries in one process.
pub(super) struct SystemModules(Vec<String>);

impl SystemModules {
    pub fn of(modules: &[Module]) -> Self {
        let is_system = |module: &&Module| {
            let dir = module.path.rsplit_once('/').map_or("", |(dir, _)| dir);
            is_among(dir, SYSTEM_DIRS)
                || dir.ends_with("-linux-gnu")
                || dir.contains("/System/Library/")
        };
        Self(modules.iter().filter(is_system).map(|module| module.name.clone()).collect())
    }

    #[inline(never)]
    pub fn contains(&self, frame: &Frame) -> bool {
        frame.module.as_ref().is_some_and(|module| {
            starts_with_any(module, SYSTEM_MODULES) || self.0.contains(module)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, native, unnamed};
    use super::*;

    /// One letter a frame: `m` for machinery, `o` for own code, `-` for neither.
    fn roles(mut frames: Vec<Frame>) -> String {
        mark(&mut frames, &SystemModules(Vec::new()));
        let letter = |frame: &Frame| match (frame.machinery, frame.own_code) {
            (true, _) => 'm',
            (_, true) => 'o',
            _ => '-',
        };
        frames.iter().map(letter).collect()
    }

    #[test]
    fn abort_is_folded_even_where_libc_has_no_names() {
        let libc = |name| native(name, "libc.so.6");
        let frames = vec![
            unnamed("libc.so.6", 0x8aeec),
            libc("raise"),
            libc("__GI_abort"),
            libc("free"),
            native("start", "libmy_nif.so"),
            native("erts_call_nif", "beam.smp"),
            libc("start_thread"),
        ];
        assert_eq!(roles(frames), "mmm-o-m");
    }

    #[test]
    fn a_dependency_is_a_guest_though_it_is_not_the_users_code() {
        let in_crate = at(native("tokio::run", "libmy_nif.so"), "/c/registry/src/tokio/lib.rs", 1);
        assert!(is_guest_code(&in_crate) && is_guest_code(&native("Flush", "librocksdb.so.7")));
        assert!(["beam.smp", "libc.so.6"].iter().all(|it| !is_guest_code(&native("run", it))));
    }

    #[test]
    fn a_pools_threads_get_the_same_marks_and_keep_their_stack_pointers() {
        use crate::process::Address;
        let names = ["my_nif::work", "my_nif::work", "my_nif::work", "std::rt::lang_start"];
        let thread = |(id, name)| {
            let frame = Frame { stack_pointer: Some(Address(id)), ..native(name, "libmy_nif.so") };
            crate::report::Thread { id, frames: vec![frame], ..Default::default() }
        };
        let mut report =
            Report { threads: (0..).zip(names).map(thread).collect(), ..Report::default() };
        assign(&mut report);
        for thread in &report.threads {
            assert_eq!(thread.frames[0].stack_pointer, Some(Address(thread.id)));
            assert_eq!(thread.frames[0].own_code, thread.id < 3);
        }
    }

    #[test]
    fn a_fault_below_our_allocator_stays_in_view() {
        let ours = "<lastgasp::Allocator as core::alloc::GlobalAlloc>::alloc";
        let frames = vec![native("_int_malloc", "libc.so.6"), native(ours, "libmy_nif.so")];
        assert_eq!(roles(frames), "-m");
    }

    #[test]
    fn a_stripped_library_is_the_users_and_a_stripped_host_is_not() {
        let frames = vec![unnamed("libmy_nif.so", 16), unnamed("beam.smp", 32), Frame::default()];
        assert_eq!(roles(frames), "o--");
    }

    #[test]
    fn rustlers_wrapper_is_folded_unless_it_is_the_only_place_known() {
        let own = |name, line| at(native(name, "libmy_nif.so"), "/app/src/lib.rs", line);
        let wrapper = [own("wrapper", 25), own("my_nif::_::nif_func", 25)];
        assert_eq!(roles([&[own("my_nif::merge", 27)], &wrapper[..]].concat()), "omm");
        assert_eq!(roles(wrapper.into()), "oo");
    }

    #[test]
    fn either_half_of_a_trait_impl_makes_it_the_users() {
        let names = [
            "<alloc::vec::Vec<T> as core::ops::Drop>::drop",
            "<&mut T as core::fmt::Debug>::fmt",
            "<my_nif::Cell as core::ops::Drop>::drop",
            "<alloc::vec::Vec<T> as my_nif::Store>::put",
            "lastgasp_demo::run",
        ];
        assert_eq!(roles(names.map(|name| native(name, "libmy_nif.so")).into()), "--ooo");
    }

    #[test]
    fn the_users_closure_inlined_into_plumbing_stays_the_users() {
        let inlined = |name, file: &str| Frame {
            inlined: true,
            file: Some(file.into()),
            ..native(name, "libmy_nif.so")
        };
        let frames = vec![
            inlined("{closure#0}", "/app/src/lib.rs"),
            inlined("map<u8>", "/rustc/5980761/library/core/src/option.rs"),
            native("std::panicking::catch_unwind", "libmy_nif.so"),
        ];
        assert_eq!(roles(frames), "omm");
    }
}
