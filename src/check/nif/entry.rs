//! Wraps each NIF, and `load` and `upgrade`, so that the checks know when a call begins and ends.
//!
//! The VM learns a library's functions from the table that its `nif_init` returns. It is given a copy of
//! the table, whose functions are stubs of ours.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::call::Call;
use super::judge::{Home, Judge};
use super::lent::Ring;
use super::misuse::Verdict;
use super::vm::{Env, NO_VALUE, Term};
use super::{libraries, lock};
use crate::check::{heap, thread};
use crate::report::misuse::Problem;

const STUBS: usize = 4096;
const STUB_SIZE: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Init,
    Load,
    Upgrade,
    Nif,
}

/// What each stub stands for: the function's address times four, plus its role.
static TARGETS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];

/// Each stub goes on to [`dispatch`] with an address inside itself as the fifth argument.
#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".cfi_startproc; .rept {count}",
        // The long form of `jmp`, so that every stub has the same size.
        "lea r8, [rip]; .byte 0xe9; .long 2f - . - 4",
        ".endr; 2: jmp {dispatch}; .cfi_endproc",
        count = const STUBS,
        dispatch = sym dispatch,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        ".cfi_startproc", ".rept {count}",
        "bti c", "adr x4, .", "b {dispatch}",
        ".endr", ".cfi_endproc",
        count = const STUBS,
        dispatch = sym dispatch,
    );
}

/// A function that does as `function` does, with checks. It is `function` itself if no stub is left.
pub(super) fn wrap(function: usize, role: Role) -> usize {
    static ADDING: Mutex<()> = Mutex::new(());
    let (first, target) = (stubs as *const () as usize, function << 2 | role as usize);
    if function == 0 || function.wrapping_sub(first) < STUBS * STUB_SIZE {
        return function;
    }
    let _turn = lock(&ADDING);
    let mut order = (function >> 4..).take(STUBS).map(|index| index % STUBS);
    match order.find(|&index| [0, target].contains(&TARGETS[index].load(Acquire))) {
        Some(index) => {
            TARGETS[index].store(target, Release);
            first + index * STUB_SIZE
        }
        None => {
            libraries::miss_one(
                "checks of some NIFs' terms: more than 4096 functions have been loaded",
            );
            function
        }
    }
}

type Function = unsafe extern "C-unwind" fn(*mut Env, usize, usize, usize) -> usize;

unsafe extern "C-unwind" fn dispatch(
    env: *mut Env,
    a: usize,
    b: usize,
    c: usize,
    stub: usize,
) -> usize {
    let target = TARGETS[(stub - stubs as *const () as usize) / STUB_SIZE].load(Acquire);
    let role = [Role::Init, Role::Load, Role::Upgrade, Role::Nif][target & 3];
    // SAFETY: the VM has called the stub as the function that it stands for, all of whose arguments are words.
    unsafe {
        let function = std::mem::transmute::<usize, Function>(target >> 2);
        let terms = match role {
            Role::Init => return wrap_entry(function(env, a, b, c) as _) as usize,
            Role::Load => &[b],
            Role::Upgrade => &[c],
            Role::Nif if a as c_int == 0 => &[][..],
            Role::Nif => std::slice::from_raw_parts(b as *const Term, a as c_int as usize),
        };
        let Some(mut open) = Open::begin(env, terms, role) else {
            return function(env, a, b, c);
        };
        // The heap checks follow one call on each thread.
        let for_heap = thread::current().filter(|_| open.outer.is_none());
        for_heap.inspect(|thread| heap::call_begins(thread, open.lent as usize));
        let result = function(open.lent, a, b, c);
        if let Err(misuse) = open.judge.thread().call.binaries.verify() {
            misuse.stop_after(target >> 2, "while the NIF ran,");
        }
        if let Err(misuse) = if role == Role::Nif { open.check_result(result) } else { Ok(()) } {
            misuse.stop_after(target >> 2, "the NIF returned");
        }
        for_heap.inspect(|thread| heap::call_returns(thread));
        *env = open.end();
        result
    }
}

/// A call that is under way.
struct Open {
    judge: Judge,
    ring: &'static Ring,
    lent: *mut Env,
    /// A tracer is called from inside another NIF's `enif_send`.
    outer: Option<Box<Call>>,
}

impl Open {
    /// # Safety
    /// `env` and `terms` are what the VM has passed to a function in this role.
    #[inline]
    unsafe fn begin(env: *mut Env, terms: &[Term], role: Role) -> Option<Self> {
        let mut judge = Judge::new()?;
        let thread = judge.thread();
        let ring = thread.ring.or_else(|| thread.take_ring())?;
        // SAFETY: the caller vouches for it.
        let lent = ring.lend(unsafe { *env })?;
        let outer = thread.call.is_open().then(|| set_aside(&mut thread.call));
        thread.has_met_stranger &= outer.is_some();
        // SAFETY: the copy is valid until it is taken back.
        unsafe { thread.call.begin(lent, terms, role != Role::Nif) };
        judge.home = Home::Call;
        Some(Self { judge, ring, lent, outer })
    }

    #[inline]
    fn check_result(&mut self, result: Term) -> Verdict {
        let call = &self.judge.thread().call;
        match call.is_rescheduled {
            // The VM does not look at the result.
            _ if call.env().has_exception != 0 || call.is_tracer => Ok(()),
            true if result == NO_VALUE => Ok(()),
            true => Err(Problem::NotRescheduled.into()),
            false => self.judge.keep(result),
        }
    }

    /// Gives the environment as the call left it.
    #[inline]
    fn end(mut self) -> Env {
        let call = &mut self.judge.thread().call;
        match self.outer {
            Some(outer) => put_back(call, outer),
            None => call.end(),
        }
        // SAFETY: this ring lent it.
        unsafe { self.ring.take_back(self.lent) }
    }
}

/// These two are apart so that a call's state takes no room on the NIF's stack.
#[cold]
#[inline(never)]
fn set_aside(call: &mut Call) -> Box<Call> {
    Box::new(std::mem::take(call))
}

#[cold]
#[inline(never)]
#[allow(clippy::boxed_local)]
fn put_back(call: &mut Call, outer: Box<Call>) {
    *call = *outer;
}

/// An `ErlNifEntry` of version 2.14 or later, which OTP 21 brought.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    version: [c_int; 2],
    name: usize,
    count: c_int,
    nifs: *const Nif,
    load: usize,
    reload: usize,
    upgrade: usize,
    rest: [usize; 5],
}

/// An `ErlNifFunc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Nif {
    name: usize,
    arity: u32,
    function: usize,
    flags: u32,
}

/// The copy is never freed: the VM reads it for as long as the library is loaded.
///
/// # Safety
/// `entry` is what a `nif_init` has returned.
#[inline(never)]
unsafe fn wrap_entry(entry: *const Entry) -> *const Entry {
    // SAFETY: every version begins with its number, and then has what its number says.
    unsafe {
        if entry.is_null() || !matches!(*entry.cast::<[c_int; 2]>(), [2, 14..=c_int::MAX]) {
            libraries::miss_one(
                "checks of a NIF library's terms: it was built for a VM older than OTP 21",
            );
            return entry;
        }
        let entry = *entry;
        let nifs = (0..entry.count.max(0) as usize).map(|index| *entry.nifs.add(index));
        let nifs = nifs.map(|nif| Nif { function: wrap(nif.function, Role::Nif), ..nif });
        Box::leak(Box::new(Entry {
            nifs: nifs.collect::<Vec<_>>().leak().as_ptr(),
            load: wrap(entry.load, Role::Load),
            upgrade: wrap(entry.upgrade, Role::Upgrade),
            ..entry
        }))
    }
}
