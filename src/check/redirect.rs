//! Sends calls of named functions to wrappers of ours.
//!
//! The function's symbol is changed in the module that defines it. So the loader itself gives the
//! wrapper to each library that is loaded later, before its constructors run, and to `dlsym`; neither
//! that nor `dlopen` is wrapped. Then the modules that are already loaded are put right.

use std::ffi::{CStr, OsStr, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::guests::is_guest;
use super::thread::is_readable;
use crate::base::Address;
use crate::handler::cpu;
use crate::handler::modules::{self, ElfImage};
use crate::handler::walk::{self, Reach};
use crate::loader::{imports, loaded};

/// Whose calls reach a wrapper.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callers {
    Guests,
    Everyone,
    /// Only the executable's imports are changed.
    Executable,
}

/// One function to wrap. [`row!`] makes it.
pub(crate) struct Row {
    pub name: &'static CStr,
    pub callers: Callers,
    pub wrapper: usize,
    pub real: &'static Real,
}

/// The function that a wrapper goes on to. It is kept inverted, since [`apply`] replaces the copies of
/// the address that it finds in a guest's data, and our own module may be a guest.
pub(crate) struct Real(AtomicUsize);

impl Real {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(!0))
    }

    /// 0 until it is set.
    #[inline]
    pub fn get(&self) -> usize {
        !self.0.load(Acquire)
    }

    pub fn set(&self, address: usize) {
        self.0.store(!address, Release);
    }
}

/// `row!(Guests, c"malloc", |real, size: usize| -> usize { real(size) })`. The body is unsafe code,
/// whose caller keeps the contract of the function. `real` has the wrapper's own type.
macro_rules! row {
    ($callers:ident, $name:expr, |$real:ident $(, $arg:ident: $kind:ty)*| $(-> $result:ty)? $body:block) => {{
        static REAL: $crate::check::redirect::Real = $crate::check::redirect::Real::new();
        #[allow(unsafe_op_in_unsafe_fn, clippy::missing_transmute_annotations)]
        unsafe extern "C-unwind" fn wrapper($($arg: $kind),*) $(-> $result)? {
            let $real: $crate::handler::host_fn!(($($kind),*) $(-> $result)?) =
                std::mem::transmute(REAL.get());
            $body
        }
        $crate::check::redirect::Row {
            name: $name,
            callers: $crate::check::redirect::Callers::$callers,
            wrapper: wrapper as *const () as usize,
            real: &REAL,
        }
    }};
}
pub(crate) use row;

/// The module that gives the process `name`, and the address. `None` if it could be unloaded.
pub(crate) fn definition(name: &CStr) -> Option<(ElfImage, usize)> {
    let (image, (address, _)) =
        loaded::find_map(|_, image| Some((*image, imports::defined_in(image, name)?)))?;
    (modules::is_permanent(image.base) && !imports::is_indirect(&image, name))
        .then_some((image, address.0 as usize))
}

/// Puts the wrappers in place. A row whose function this process lacks is passed over.
///
/// A name may be in one table only once. If a later table has it too, that wrapper is called first, and
/// its `real` is the earlier wrapper.
pub(crate) fn apply(rows: &[Row]) {
    apply_to(rows, is_guest);
}

/// The same, with a narrower choice of guests among the modules that are loaded already.
pub(super) fn apply_to(rows: &[Row], is_guest: fn(&OsStr, &ElfImage) -> bool) {
    let found = rows.iter().filter_map(|row| Some((row, definition(row.name)?)));
    let found: Vec<_> = found.collect();
    found.iter().for_each(|(row, (_, real))| row.real.set(*real));
    let rows: Vec<_> = found.iter().map(|(row, _)| *row).collect();

    // A host's import that is not bound yet would get the wrapper once the symbol has changed.
    loaded::each(|path, image| {
        if !is_guest(path, image) {
            rebind_host(image, &rows);
        }
    });
    loaded::each(|_, image| {
        let own = found.iter().filter(|(row, (definer, _))| {
            definer.base == image.base && row.callers != Callers::Executable
        });
        let swaps = own.map(|(row, (_, real))| (row.name, Address(*real as u64), row.wrapper));
        imports::redefine(image, &swaps.collect::<Vec<_>>());
    });
    loaded::wait_for_loading();
    let mut rows = rows;
    rows.retain(|row| row.callers != Callers::Executable);
    rows.sort_unstable_by_key(|row| row.real.get());
    loaded::each(|path, image| {
        if is_guest(path, image) {
            rebind_guest(image, &rows);
        }
    });
}

fn rebind_host(image: &ElfImage, rows: &[&Row]) {
    let is_executable = image.base == loaded::executable();
    imports::rebind(image, |bound, name| {
        let name = name();
        let row = rows.iter().find(|row| row.name == name)?;
        let is_lazy = image.contains(Address(bound as u64));
        match row.callers {
            Callers::Guests => is_lazy.then(|| row.real.get()),
            Callers::Executable if !is_executable => None,
            _ => (is_lazy || bound == row.real.get()).then_some(row.wrapper),
        }
    });
}

/// `rows` are in the order of their real functions, and two names may share one.
fn rebind_guest(image: &ElfImage, rows: &[&Row]) {
    let leading_to = |address: usize| {
        let rest = &rows[rows.partition_point(|row| row.real.get() < address)..];
        &rest[..rest.iter().take_while(|row| row.real.get() == address).count()]
    };
    imports::rebind(image, |bound, name| {
        leading_to(bound).iter().find(|row| row.name == name()).map(|row| row.wrapper)
    });
    // What it has looked up already, as Rustler does, and its variables that hold `free` and the like.
    imports::repoint_data(image, is_readable, |word| Some(leading_to(word).first()?.wrapper));
}

/// The callers of `init` may hold a function's address in a register, to call it again afterwards. So
/// the registers are pushed, and put right along with the frames that may have saved them.
pub(super) fn repoint_callers(rows: &[Row]) {
    struct Search<'a> {
        rows: &'a [Row],
        start: usize,
        end: usize,
    }
    unsafe extern "C" fn search(search: *mut c_void) {
        // SAFETY: it is the value below, and the words are this thread's stack above our own frame.
        unsafe {
            let Search { rows, start, end } = search.cast::<Search<'_>>().read();
            for word in (start..end).step_by(8).map(|at| at as *mut usize) {
                let value = word.read_volatile();
                if let Some(row) = rows.iter().find(|row| value != 0 && row.real.get() == value) {
                    word.write_volatile(row.wrapper);
                }
            }
        }
    }
    let outermost = walk::frames(&cpu::current_registers(), Reach::Safe).take(64).last();
    let mut found = Search { rows, start: 0, end: outermost.map_or(0, |it| it.sp.0 as usize) };
    // SAFETY: the stack stays the same, and nothing gives up.
    unsafe { cpu::call_recoverably(search, (&raw mut found).cast(), 0, &raw mut found.start) };
}
