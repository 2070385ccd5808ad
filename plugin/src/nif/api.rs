//! The little of `erl_nif.h` (2.16, OTP 24) that the NIF needs. The functions are looked up when the VM
//! loads us, so the library still loads in a process that has none of them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Term(usize);

/// Only the VM makes one, for the length of a call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Env(*mut c_void);

/// `ErlNifFunc`.
#[repr(C)]
pub(super) struct Function {
    name: *const c_char,
    arity: c_uint,
    call: *const c_void,
    flags: c_uint,
}

pub(super) const QUICK: c_uint = 0;
pub(super) const DIRTY_IO: c_uint = 2;

impl Function {
    pub const fn new<const N: usize>(
        name: &'static CStr,
        call: extern "C" fn(Env, c_int, *const [Term; N]) -> Term,
        flags: c_uint,
    ) -> Self {
        Self { name: name.as_ptr(), arity: N as c_uint, call: call as *const c_void, flags }
    }
}

/// `ErlNifEntry`.
#[repr(C)]
pub(super) struct Entry {
    version: [c_int; 2],
    module: *const c_char,
    function_count: c_int,
    functions: *const Function,
    load_and_reload: [usize; 2],
    upgrade: extern "C" fn(Env, usize, usize, Term) -> c_int,
    unload: usize,
    vm_variant: *const c_char,
    options: c_uint,
    resource_type_init_size: usize,
    oldest_erts: *const c_char,
}

// SAFETY: it is constant, and so is all that it points to.
unsafe impl Sync for Entry {}

impl Entry {
    pub const fn new(module: &'static CStr, functions: &'static [Function]) -> Self {
        /// Without this callback the VM refuses to reload the module.
        extern "C" fn upgrade(_: Env, _: usize, _: usize, _: Term) -> c_int {
            0
        }
        Self {
            version: [2, 16],
            module: module.as_ptr(),
            function_count: functions.len() as c_int,
            functions: functions.as_ptr(),
            load_and_reload: [0; 2],
            upgrade,
            unload: 0,
            vm_variant: c"beam.vanilla".as_ptr(),
            options: 1,
            resource_type_init_size: 5 * size_of::<usize>(),
            oldest_erts: c"erts-12.0".as_ptr(),
        }
    }
}

/// `ErlNifBinary`.
#[repr(C)]
struct Binary {
    size: usize,
    data: *const u8,
    private: [usize; 3],
}

macro_rules! vm_functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        struct Vm {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Vm {
            fn find() -> Option<Self> {
                // SAFETY: each name ends in a NUL, and each type is that of `erl_nif_api_funcs.h`.
                unsafe {
                    Some(Self {$($name: {
                        type Found = Option<unsafe extern "C" fn($($parameter),*) -> $result>;
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        std::mem::transmute::<*mut c_void, Found>(libc::dlsym(libc::RTLD_DEFAULT, name))?
                    },)*})
                }
            }
        }
    };
}

vm_functions! {
    enif_inspect_binary(Env, Term, *mut Binary) -> c_int;
    enif_get_list_cell(Env, Term, *mut Term, *mut Term) -> c_int;
    enif_make_atom(Env, *const c_char) -> Term;
    enif_make_ulong(Env, std::ffi::c_ulong) -> Term;
    enif_make_new_binary(Env, usize, *mut Term) -> *mut u8;
    enif_make_list_from_array(Env, *const Term, c_uint) -> Term;
    enif_make_tuple_from_array(Env, *const Term, c_uint) -> Term;
}

static VM: OnceLock<Option<Vm>> = OnceLock::new();

/// Says whether this process is an Erlang VM.
pub(super) fn connect() -> bool {
    VM.get_or_init(Vm::find).is_some()
}

fn vm() -> &'static Vm {
    VM.get()
        .and_then(Option::as_ref)
        .expect("nif_init gives out no function until it has connected")
}

impl Env {
    /// Empty unless the term is a binary.
    pub fn bytes(&self, term: Term) -> &[u8] {
        let mut binary = Binary { size: 0, data: std::ptr::null(), private: [0; 3] };
        // SAFETY: the VM keeps the bytes until the call returns.
        unsafe {
            match (vm().enif_inspect_binary)(*self, term, &mut binary) != 0 && binary.size > 0 {
                true => std::slice::from_raw_parts(binary.data, binary.size),
                false => &[],
            }
        }
    }

    pub fn elements(self, mut list: Term) -> impl Iterator<Item = Term> {
        std::iter::from_fn(move || {
            let mut head = list;
            // SAFETY: both places outlive the call.
            let found = unsafe { (vm().enif_get_list_cell)(self, list, &mut head, &mut list) };
            (found != 0).then_some(head)
        })
    }

    pub fn atom(self, name: &CStr) -> Term {
        // SAFETY: the name is a C string.
        unsafe { (vm().enif_make_atom)(self, name.as_ptr()) }
    }

    pub fn boolean(self, value: bool) -> Term {
        self.atom(if value { c"true" } else { c"false" })
    }

    pub fn number(self, value: usize) -> Term {
        // SAFETY: it only needs the environment.
        unsafe { (vm().enif_make_ulong)(self, value as _) }
    }

    pub fn binary(self, bytes: impl AsRef<[u8]>) -> Term {
        let (bytes, mut term) = (bytes.as_ref(), Term(0));
        // SAFETY: the VM gives room for that many bytes.
        unsafe {
            let room = (vm().enif_make_new_binary)(self, bytes.len(), &mut term);
            room.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        term
    }

    pub fn list(self, elements: impl IntoIterator<Item = Term>) -> Term {
        let all: Vec<_> = elements.into_iter().collect();
        // SAFETY: the array is as long as stated.
        unsafe { (vm().enif_make_list_from_array)(self, all.as_ptr(), all.len() as c_uint) }
    }

    pub fn tuple(self, all: &[Term]) -> Term {
        // SAFETY: the array is as long as stated.
        unsafe { (vm().enif_make_tuple_from_array)(self, all.as_ptr(), all.len() as c_uint) }
    }
}
