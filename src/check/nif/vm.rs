//! What the checks know of the VM's insides, and the experiment that proves it of the running one.
//!
//! The layouts are those of `global.h`, `erl_message.h` and `erl_term.h` in OTP 25 to 29.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;

use crate::handler::mapped::Mapped;
use crate::handler::modules::ElfImage;

/// An `ERL_NIF_TERM`.
pub(super) type Term = usize;

/// What `enif_make_badarg` and `enif_schedule_nif` return.
pub(super) const NO_VALUE: Term = 0;
pub(super) const WORD: usize = size_of::<Term>();
/// The tags in a term's two low bits.
const LIST: usize = 1;
pub(super) const BOXED: usize = 2;
const NEWEST_RELEASE: u32 = 29;

pub(super) enum Shape {
    /// An atom, a small integer, a local pid or port, or `[]`. It is valid in every environment.
    Immediate,
    /// Its data is at this address, in its environment's memory.
    At(usize),
    NotATerm,
}

#[inline]
pub(super) fn shape(term: Term) -> Shape {
    match term & 3 {
        0 => Shape::NotATerm,
        3 => Shape::Immediate,
        _ => Shape::At(term & !7),
    }
}

/// The words of a list's cell, the elements of a tuple, or nothing.
///
/// # Safety
/// The term is valid, and stays so while they are read.
#[inline(always)]
pub(super) unsafe fn parts<'a>(term: Term) -> &'a [Term] {
    let start = (term & !7) as *const Term;
    // SAFETY: a boxed term has a header, which for a tuple is its arity above six zero bits.
    unsafe {
        match term & 3 {
            LIST => std::slice::from_raw_parts(start, 2),
            BOXED if *start & 63 == 0 => std::slice::from_raw_parts(start.add(1), *start >> 6),
            _ => &[],
        }
    }
}

/// An `ErlNifEnv`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Env {
    /// Zero in an environment from `enif_alloc_env`.
    pub library: usize,
    process: usize,
    /// The room in which the next term is made: in `fragment`, or without one in the process's heap.
    pub top: usize,
    pub end: usize,
    pub fragment: usize,
    temporaries: usize,
    pub has_exception: c_int,
    /// Set when the VM calls a tracer.
    pub tracee: usize,
    exiting: usize,
}

/// The header of an `ErlHeapFragment`.
#[repr(C)]
struct Fragment {
    older: usize,
    off_heap: [usize; 2],
    words: usize,
    used: usize,
}

impl Env {
    /// The newest fragment's memory.
    #[inline]
    pub fn newest_fragment(&self) -> Range<usize> {
        if self.fragment == 0 { 0..0 } else { self.fragment + size_of::<Fragment>()..self.end }
    }

    /// The memory of each fragment that is newer than `known`.
    ///
    /// # Safety
    /// The environment is valid, and no other thread is making terms in it.
    pub unsafe fn fragments_since(&self, known: usize) -> impl Iterator<Item = Range<usize>> {
        let mut next = self.fragment;
        std::iter::from_fn(move || {
            // SAFETY: the VM frees an environment's fragments only with the environment.
            let fragment =
                unsafe { (next as *const Fragment).as_ref() }.filter(|_| next != known)?;
            let start = std::mem::replace(&mut next, fragment.older) + size_of::<Fragment>();
            Some(start..start + fragment.words * WORD)
        })
    }
}

/// An `ErlNifBinary`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Binary {
    pub size: usize,
    pub data: usize,
    /// Zero unless the NIF owns the binary.
    pub owned: usize,
    spare: [usize; 2],
}

/// An `ErlNifMapIterator`, with room to spare.
type MapIterator = [usize; 16];

macro_rules! api {
    ($($field:ident = $name:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The VM's own functions, for our own use.
        #[derive(Clone, Copy)]
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// # Safety
            /// `find` gives the address of the VM's function with that name.
            pub unsafe fn find(find: impl Fn(&CStr) -> Option<usize>) -> Option<Self> {
                // SAFETY: the types are those of `erl_nif_api_funcs.h`.
                Some(Self { $($field: unsafe { std::mem::transmute_copy(&find($name)?) },)* })
            }
        }
    };
}

api! {
    alloc_env = c"enif_alloc_env": fn() -> *mut Env;
    clear_env = c"enif_clear_env": fn(*mut Env);
    free_env = c"enif_free_env": fn(*mut Env);
    make_badarg = c"enif_make_badarg": fn(*mut Env) -> Term;
    make_int = c"enif_make_int": fn(*mut Env, c_int) -> Term;
    make_list = c"enif_make_list_from_array": fn(*mut Env, *const Term, c_uint) -> Term;
    make_tuple = c"enif_make_tuple_from_array": fn(*mut Env, *const Term, c_uint) -> Term;
    get_list_cell = c"enif_get_list_cell": fn(*mut Env, Term, *mut Term, *mut Term) -> c_int;
    get_tuple = c"enif_get_tuple": fn(*mut Env, Term, *mut c_int, *mut *const Term) -> c_int;
    iterate = c"enif_map_iterator_create": fn(*mut Env, Term, *mut MapIterator, c_int) -> c_int;
    get_pair = c"enif_map_iterator_get_pair": fn(*mut Env, *mut MapIterator, *mut Term, *mut Term) -> c_int;
    next_pair = c"enif_map_iterator_next": fn(*mut Env, *mut MapIterator) -> c_int;
    end_iteration = c"enif_map_iterator_destroy": fn(*mut Env, *mut MapIterator);
    inspect_binary = c"enif_inspect_binary": fn(*mut Env, Term, *mut Binary) -> c_int;
    term_type = c"enif_term_type": fn(*mut Env, Term) -> c_int;
    thread_type = c"enif_thread_type": fn() -> c_int;
    system_info = c"enif_system_info": fn(*mut c_void, usize);
}

/// A VM whose layouts are proved.
pub(super) struct Vm {
    pub api: Api,
    /// Where the constants of modules and `persistent_term` are. Any environment may point there.
    pub literals: Range<usize>,
}

impl Vm {
    /// The VM must have started. An error is the note for reports.
    pub fn prove(api: Api, image: &ElfImage) -> Result<Self, &'static str> {
        // A later release may have ways to make an environment that we would not see.
        if release(&api).is_none_or(|release| release > NEWEST_RELEASE) {
            return Err("checks of the NIF API: this VM is newer than OTP 29");
        }
        // SAFETY: the environment is ours until it is freed here.
        let (is_known, literal) = unsafe {
            let env = (api.alloc_env)();
            let found = (has_known_layout(&api, env), (api.make_tuple)(env, std::ptr::null(), 0));
            (api.free_env)(env);
            found
        };
        is_known
            .then_some(())
            .ok_or("checks of the NIF API: this VM's environments have an unknown layout")?;
        let literals = literal_area(image, literal)
            .ok_or("checks of the NIF API: this VM's literals were not found")?;
        Ok(Self { api, literals })
    }

    /// Visits the terms that a NIF can take out of `term`.
    ///
    /// # Safety
    /// `term` is valid in `env`.
    pub unsafe fn each_part(&self, env: *mut Env, term: Term, mut visit: impl FnMut(Term)) {
        const FIRST: c_int = 1;
        let (api, mut first, mut second) = (&self.api, 0, 0);
        let (mut arity, mut elements, mut pairs) = (0, std::ptr::null(), [0; 16]);
        // SAFETY: these calls only read the term.
        unsafe {
            if (api.get_list_cell)(env, term, &mut first, &mut second) != 0 {
                [second, first].into_iter().for_each(visit);
            } else if (api.get_tuple)(env, term, &mut arity, &mut elements) != 0 {
                (0..arity as usize).for_each(|index| visit(*elements.add(index)));
            } else if (api.iterate)(env, term, &mut pairs, FIRST) != 0 {
                while (api.get_pair)(env, &mut pairs, &mut first, &mut second) != 0 {
                    [first, second].into_iter().for_each(&mut visit);
                    (api.next_pair)(env, &mut pairs);
                }
                (api.end_iteration)(env, &mut pairs);
            }
        }
    }
}

fn release(api: &Api) -> Option<u32> {
    // An `ErlNifSysInfo`, whose third word is `otp_release`.
    let mut info = [0usize; 16];
    // SAFETY: the VM fills no more than the size given, and the release is a C string.
    unsafe {
        (api.system_info)(info.as_mut_ptr().cast(), size_of_val(&info));
        CStr::from_ptr(info[2] as _).to_str().ok()?.parse().ok()
    }
}

/// Makes two terms too large to share a fragment, and an exception, and sees where they went.
///
/// # Safety
/// `env` is fresh from `enif_alloc_env`.
unsafe fn has_known_layout(api: &Api, env: *mut Env) -> bool {
    const MANY: usize = 1000;
    // SAFETY: a fragment is read only once a term is known to lie just after its header.
    unsafe {
        let (fresh, number) = (*env, (api.make_int)(env, 7));
        let elements = vec![number; MANY];
        let list = (api.make_list)(env, elements.as_ptr(), MANY as _);
        let first = (*env).newest_fragment();
        let tuple = (api.make_tuple)(env, elements.as_ptr(), MANY as _);
        let second = (*env).newest_fragment();
        // The VM puts a stand-in for a process right after the environment, which gives its size.
        fresh.process == env.add(1) as usize
            && (fresh.library, fresh.fragment, fresh.has_exception, fresh.tracee) == (0, 0, 0, 0)
            && matches!(shape(number), Shape::Immediate)
            && [list, tuple] == [first.start + LIST, second.start + BOXED]
            && parts(list) == [number, list + 2 * WORD]
            && parts(tuple) == elements
            && (*env).top == second.start + (MANY + 1) * WORD
            && (*env).fragments_since(0).take(3).eq([second, first])
            && (api.make_badarg)(env) == NO_VALUE
            && (*env).has_exception == 1
    }
}

/// The range around `literal` that `erts_literals_start` and `erts_literals_size` describe (`erl_mmap.c`).
/// OTP 29 exports neither, so they are found as neighbours whose sum the area's allocator holds too.
fn literal_area(image: &ElfImage, literal: Term) -> Option<Range<usize>> {
    let is_paged = |word: usize| word != 0 && word.is_multiple_of(4096);
    let mut paged = Vec::new();
    let mut candidates = Vec::new();
    for data in image.segments(&Mapped, libc::PT_LOAD).filter(|it| it.p_flags & libc::PF_W != 0) {
        let start = image.start_of(&data).0 as usize;
        let mut last = 0;
        for at in
            (start.next_multiple_of(WORD)..=start + data.p_memsz as usize - WORD).step_by(WORD)
        {
            // SAFETY: it is an aligned word of the VM's data.
            let word = unsafe { (at as *const usize).read_volatile() };
            paged.extend(is_paged(word).then_some(word));
            if is_paged(word) && is_paged(last) {
                candidates.push(word.max(last)..word.saturating_add(last));
            }
            last = word;
        }
    }
    candidates.retain(|area| area.contains(&literal) && paged.contains(&area.end));
    candidates.into_iter().max_by_key(Range::len)
}
