//! Resources. The NIF is given a checked block in place of the VM's object, and each call and callback
//! that passes one translates it.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError, RwLock};

use super::allocator::{ALIGNMENT, Caller, block_around, live_block};
use super::arena::owns;
use super::binaries;
use super::block::{Family, Placed, State};
use crate::base::Address;
use crate::check::redirect::{self, Real, Row, row};
use crate::check::stacks;
use crate::check::stop::note;

const STUBS: usize = 256;
/// So many are kept for new versions of the types that are checked already.
const SPARE_STUBS: usize = 64;
/// Marks a destructor among the [`CALLBACKS`]. With no address, it is one that the type does not have.
const DESTRUCTOR: usize = 1 << 63;
const WORD: usize = size_of::<usize>();

static SIZEOF: Real = Real::new();
/// The types whose callbacks all come through us.
static TYPES: RwLock<BTreeSet<usize>> = RwLock::new(BTreeSet::new());
static IS_CROWDED: AtomicBool = AtomicBool::new(false);
static NAMES: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
/// What each stub goes on to. The VM tells a callback nothing of its type, and an upgrade that fails
/// leaves the old callbacks in place, so each function has a stub of its own.
static CALLBACKS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];

type Callback = unsafe extern "C-unwind" fn(usize, usize, usize, usize);

/// An `ErlNifResourceTypeInit`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Callbacks {
    /// The destructor, `stop` and `down`.
    first: [usize; 3],
    members: c_int,
    dynamic_call: usize,
}

unsafe extern "C-unwind" fn stub<const ROW: usize, const COLUMN: usize>(
    env: usize,
    object: usize,
    third: usize,
    fourth: usize,
) {
    // SAFETY: the VM calls it as it would the callback.
    unsafe { call_back(env, object, third, fourth, 16 * ROW + COLUMN) }
}

macro_rules! stubs {
    ($($row:literal)*) => { [$(stubs!(@ $row: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
    (@ $row:literal: $($column:literal)*) => { [$(stub::<$row, $column>),*] };
}
static STUB_TABLE: [[Callback; 16]; 16] = stubs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// # Safety
/// The arguments are those of the callback numbered `stub`.
#[inline(never)]
unsafe fn call_back(env: usize, theirs: usize, third: usize, fourth: usize, stub: usize) {
    let callback = CALLBACKS[stub].load(SeqCst);
    // SAFETY: every callback takes its environment, its object, and at most two integers.
    let ours = unsafe {
        let ours = block_for(theirs);
        if let Some(function) =
            std::mem::transmute::<usize, Option<Callback>>(callback & !DESTRUCTOR)
        {
            function(env, ours.map_or(theirs, |it| it.start), third, fourth);
        }
        ours
    };
    if let Some((ours, mut caller)) =
        ours.filter(|_| callback & DESTRUCTOR != 0).zip(Caller::here())
    {
        // The VM destroys it later, but with no term left to collect, the last release was the cause.
        if !ours.block.has_term {
            caller.origin = ours.block.freed;
        }
        caller.free(ours.start, "the destructor", State::Freed, |_| {});
    }
}

/// Our block for the VM's object, which holds its address.
///
/// # Safety
/// `theirs` is a live resource.
unsafe fn block_for(theirs: usize) -> Option<Placed> {
    // SAFETY: this is the function's type, and the word is read only if the object has one.
    let ours = unsafe {
        let size: unsafe extern "C" fn(usize) -> usize = std::mem::transmute(SIZEOF.get());
        (size(theirs) >= WORD).then(|| (theirs as *const usize).read_volatile())?
    };
    let Placed { block, .. } = block_around(ours)?;
    let is_its =
        block.state == State::Live && block.family == Family::Resource && block.link == theirs;
    block_around(ours).filter(|_| is_its)
}

/// The VM's object for what the NIF passes.
fn theirs(object: usize, function: &str) -> usize {
    let ours = owns(object).then(|| live_block(object, function));
    ours.filter(|it| it.block.family == Family::Resource).map_or(object, |it| it.block.link)
}

/// The same, when the VM is about to take a reference of its own.
fn shared(object: usize, function: &str) -> usize {
    let theirs = theirs(object, function);
    block_around(object).inspect(|ours| ours.slot.record().with(|block| block.has_term = true));
    theirs
}

/// Replaces the callbacks with stubs, and says whether it could.
fn wrap(name: &CStr, callbacks: &mut Callbacks) -> bool {
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let is_free = |stub: &AtomicUsize| match stub.load(SeqCst) {
        0 => true,
        DESTRUCTOR => false,
        function => stacks::module_at(Address((function & !DESTRUCTOR) as u64)).is_none(),
    };
    let needed = if names.contains(name) { 4 } else { SPARE_STUBS };
    if CALLBACKS.iter().filter(|stub| is_free(stub)).count() < needed {
        IS_CROWDED.store(true, SeqCst);
        note("checks of some resources: there are too many resource types");
        return false;
    }
    names.insert(name.to_owned());
    callbacks.first[0] |= DESTRUCTOR;
    for callback in
        callbacks.first.iter_mut().chain([&mut callbacks.dynamic_call]).filter(|it| **it != 0)
    {
        let same = CALLBACKS.iter().position(|stub| stub.load(SeqCst) == *callback);
        let index = same.or_else(|| CALLBACKS.iter().position(is_free)).unwrap_or_default();
        CALLBACKS[index].store(*callback, SeqCst);
        *callback = STUB_TABLE[index / 16][index % 16] as usize;
    }
    true
}

/// # Safety
/// `name` is a C string.
unsafe fn open_type(
    name: *const c_char,
    mut callbacks: Callbacks,
    open: impl FnOnce(&Callbacks) -> usize,
) -> usize {
    // SAFETY: the caller vouches for it.
    let is_wrapped = wrap(unsafe { CStr::from_ptr(name) }, &mut callbacks);
    let kind = open(&callbacks);
    let mut types = TYPES.write().unwrap_or_else(PoisonError::into_inner);
    if is_wrapped {
        types.insert(kind)
    } else {
        types.remove(&kind)
    };
    kind
}

pub(super) fn rows() -> Option<Vec<Row>> {
    SIZEOF.set(redirect::definition(c"enif_sizeof_resource")?.1);
    Some(vec![
        row!(Guests, c"enif_alloc_resource", |real, kind: usize, size: usize| -> usize {
            let is_checked = TYPES.read().is_ok_and(|types| types.contains(&kind));
            if !is_checked && !IS_CROWDED.load(SeqCst) {
                note(
                    "heap checks of resources whose type was opened before init: preload the plugin",
                );
            }
            let caller = Caller::here().filter(|_| is_checked);
            let Some(ours) = caller.and_then(|it| it.allocate(size, ALIGNMENT, Family::Resource))
            else {
                return real(kind, size);
            };
            // At its full size, by which the VM decides when to collect.
            let theirs = real(kind, size.max(WORD));
            (theirs as *mut usize).write(ours.start);
            ours.slot.record().with(|block| block.link = theirs);
            ours.start
        }),
        row!(Guests, c"enif_get_resource", |real,
                                            env: usize,
                                            term: usize,
                                            kind: usize,
                                            object: *mut usize|
         -> c_int {
            let result = real(env, term, kind, object);
            if result != 0
                && let Some(ours) = block_for(*object)
            {
                *object = ours.start;
            }
            result
        }),
        row!(Guests, c"enif_release_resource", |real, object: usize| {
            let theirs = theirs(object, "enif_release_resource");
            if let Some(ours) = block_around(object).filter(|it| !it.block.has_term)
                && let Some(caller) = Caller::here()
            {
                ours.slot.record().with(|block| block.freed = caller.origin);
            }
            real(theirs)
        }),
        row!(Guests, c"enif_keep_resource", |real, object: usize| -> usize {
            real(theirs(object, "enif_keep_resource"))
        }),
        row!(Guests, c"enif_sizeof_resource", |real, object: usize| -> usize {
            if owns(object) {
                live_block(object, "enif_sizeof_resource").size()
            } else {
                real(object)
            }
        }),
        row!(Guests, c"enif_make_resource", |real, env: usize, object: usize| -> usize {
            real(env, shared(object, "enif_make_resource"))
        }),
        row!(Guests, c"enif_make_resource_binary", |real,
                                                    env: usize,
                                                    object: usize,
                                                    data: usize,
                                                    size: usize|
         -> usize {
            real(env, shared(object, "enif_make_resource_binary"), data, size)
        }),
        row!(Guests, c"enif_monitor_process", |real,
                                               env: usize,
                                               object: usize,
                                               pid: usize,
                                               monitor: usize|
         -> c_int {
            real(env, theirs(object, "enif_monitor_process"), pid, monitor)
        }),
        row!(Guests, c"enif_demonitor_process", |real,
                                                 env: usize,
                                                 object: usize,
                                                 monitor: usize|
         -> c_int {
            real(env, theirs(object, "enif_demonitor_process"), monitor)
        }),
        row!(Guests, c"enif_select", |real,
                                      env: usize,
                                      event: c_int,
                                      flags: c_int,
                                      object: usize,
                                      pid: usize,
                                      term: usize|
         -> c_int {
            real(env, event, flags, shared(object, "enif_select"), pid, term)
        }),
        row!(Guests, c"enif_select_x", |real,
                                        env: usize,
                                        event: c_int,
                                        flags: c_int,
                                        object: usize,
                                        pid: usize,
                                        term: usize,
                                        from: usize|
         -> c_int {
            let (object, mut result) = (shared(object, "enif_select"), 0);
            binaries::end_terms(from, "when it was sent", || {
                result = real(env, event, flags, object, pid, term, from);
                result >= 0
            });
            result
        }),
        row!(Guests, c"enif_open_resource_type", |real,
                                                  env: usize,
                                                  module: usize,
                                                  name: *const c_char,
                                                  destructor: usize,
                                                  flags: c_int,
                                                  tried: usize|
         -> usize {
            let callbacks = Callbacks { first: [destructor, 0, 0], ..Callbacks::default() };
            open_type(name, callbacks, |it| real(env, module, name, it.first[0], flags, tried))
        }),
        row!(Guests, c"enif_open_resource_type_x", |real,
                                                    env: usize,
                                                    name: *const c_char,
                                                    given: *const Callbacks,
                                                    flags: c_int,
                                                    tried: usize|
         -> usize {
            let callbacks = Callbacks { first: (*given).first, ..Callbacks::default() };
            open_type(name, callbacks, |it| real(env, name, it, flags, tried))
        }),
        row!(Guests, c"enif_init_resource_type", |real,
                                                  env: usize,
                                                  name: *const c_char,
                                                  given: *const Callbacks,
                                                  flags: c_int,
                                                  tried: usize|
         -> usize {
            let members = (*given).members;
            if !(0..=4).contains(&members) {
                let kind = real(env, name, given, flags, tried);
                TYPES.write().unwrap_or_else(PoisonError::into_inner).remove(&kind);
                return kind;
            }
            let first =
                std::array::from_fn(
                    |nth| if nth < members as usize { (*given).first[nth] } else { 0 },
                );
            let dynamic_call = if members == 4 { (*given).dynamic_call } else { 0 };
            open_type(name, Callbacks { first, members: members.max(1), dynamic_call }, |it| {
                real(env, name, it, flags, tried)
            })
        }),
    ])
}
